"""A machine that repairs do not cure is parked, and tried again after ever longer rests."""

from fleetwatch.model.event import Change
from fleetwatch.model.record import Parking
from fleetwatch.model.text import span
from fleetwatch.policy import idle, plan
from fleetwatch.util.backoff import backoff

_FIRST_REST = 3600
_LONGEST_REST = 24 * 3600


def review(change: Change, now: float) -> Change:
    record, parking = change.record, change.record.parking
    attempts = plan.recent_attempts(record, now)
    if record.is_fit:
        if parking:
            change = change.set(parking=None).log("machine.unparked", f"it is {record.verdict}")
        return change if attempts else change.set(times_parked=0)
    spent = parking.tried if parking else len(attempts) >= plan.BUDGET_REPAIRS
    if not (record.faults and spent and idle.is_due(record)):
        return change
    why = (
        "one more try did not cure it"
        if parking
        else f"it has had {len(attempts)} repairs in {span(plan.BUDGET_WINDOW)}"
    )
    return _park(change, why, record.faults[0].code, record.faults[0].message, now, off=False)


def park_off(change: Change, now: float) -> Change:
    """For a machine that we stopped, and that will not stay on."""
    why = "it goes off again whenever it is started"
    return _park(change, why, "stays_off", why, now, off=True)


def _park(change: Change, why: str, code: str, finding: str, now: float, *, off: bool) -> Change:
    times = change.record.times_parked
    rest = round(backoff(times, first=_FIRST_REST, longest=_LONGEST_REST))
    return change.set(parking=Parking(now + rest, off), times_parked=times + 1).log(
        "machine.parked",
        f"{why}; it gets one more try in {span(rest)}",
        code=code,
        evidence={"rest_s": rest, "finding": finding},
    )

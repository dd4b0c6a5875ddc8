"""A machine that repairs do not cure is parked, and tried again after ever longer rests."""

from fleetwatch.model.event import Change
from fleetwatch.model.record import Parking
from fleetwatch.model.text import span
from fleetwatch.policy import plan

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
    if not record.faults or not spent:
        return change

    rest = min(_FIRST_REST * 2 ** min(record.times_parked, 16), _LONGEST_REST)
    why = (
        "one more try did not cure it"
        if parking
        else f"it has had {len(attempts)} repairs in {span(plan.BUDGET_WINDOW)}"
    )
    change = change.set(parking=Parking(now + rest), times_parked=record.times_parked + 1)
    return change.log(
        "machine.parked",
        f"{why}; it gets one more in {span(rest)}",
        code=record.faults[0].code,
        evidence={"rest_s": rest, "finding": record.faults[0].message},
    )

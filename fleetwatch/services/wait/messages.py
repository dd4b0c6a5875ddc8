"""What `wait` says."""

from collections.abc import Iterator, Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.record import Record
from fleetwatch.model.text import count, plain, span
from fleetwatch.policy import listing
from fleetwatch.policy.gate import Tally
from fleetwatch.services import targets
from fleetwatch.services.wait.fleet_view import View
from fleetwatch.services.wait.host_list import lacks

_MOST_LACKS_SHOWN = 3


def advice(fleet: Fleet, may_repair: bool, seconds: float) -> str | None:
    if not may_repair:
        return (
            f"Fleet {fleet.name} is in observe mode, so wait may not reboot a machine "
            "that offers no SSH; --repair allows that."
        )
    if seconds <= fleet.boot_grace:
        grace = span(fleet.boot_grace)
        return f"This wait may end before a silent machine has had its boot_grace of {grace}."
    return None


def grounds(order: Order, fleet: Fleet) -> str:
    silence = f"it has offered no SSH for {span(fleet.boot_grace)}"
    again = " since its reboot" if order.kind is OrderKind.MOVE else ""
    return f"{targets.person()} waits for the fleet, which orders a {order.kind}: {silence}{again}"


def state(tally: Tally, view: View) -> str:
    lines = [] if view.trouble else lacks(tally)
    more = ["More besides"] if len(lines) > _MOST_LACKS_SHOWN else []
    return ". ".join([_score(tally, view), *lines[:_MOST_LACKS_SHOWN], *more]) + "."


def summary(ending: str, tally: Tally, view: View, code: ExitCode) -> str:
    unconfirmed = tally.is_enough and code is ExitCode.ATTENTION
    caveat = ", but not confirmed in time" if unconfirmed else ""
    return f"{ending}: {_score(tally, view)}{caveat}."


def left_behind(records: Sequence[Record], is_alone: bool) -> Iterator[str]:
    who = "run `fleetwatch sweep` to see to it" if is_alone else "the other fleetwatch sees to it"
    for record in records:
        name = plain(record.machine.name)
        if record.owed_start:
            yield f"{name} was stopped by fleetwatch, and is owed a start; {who}."
        elif record.is_drained:
            yield f"{name} was drained by fleetwatch, and takes no work; {who}."
        elif record.order and not record.repair:
            yield f"{name} has an order that still stands ({record.order.kind}); {who}."


def _score(tally: Tally, view: View) -> str:
    if view.trouble:
        return plain(f"the fleet cannot be read: {view.trouble}", 1000).rstrip(".")
    score = f"{len(tally.good):,} good, of {tally.needed:,} needed"
    if view.state.listed_at is None and not view.records:
        return f"{score}; the cloud has not listed the fleet"
    if not (tally.good or tally.missing):
        return f"{score}; {listing.EMPTY}"
    listed = count(tally.needed - tally.unlisted, "machine")
    return f"{score}; the fleet has only {listed}" if tally.unlisted else score

"""Whether a vacancy may be filled now, and with what."""

from collections.abc import Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.launch import Launch
from fleetwatch.model.machine import Machine
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import Call
from fleetwatch.model.text import span
from fleetwatch.model.vacancy import Loss, Vacancy
from fleetwatch.policy import calls, limit
from fleetwatch.policy.situation import Situation
from fleetwatch.policy.staleness import LISTING_LAG
from fleetwatch.policy.vacancies import SUCCESSOR_DUE, is_ours_to_fill, token_of

REASONS = {
    Loss.EVICTED: "it was evicted and deleted",
    Loss.PLATFORM: "the cloud deleted it",
    Loss.REPLACED: "fleetwatch gave it up for a new machine",
    Loss.REQUESTED: "a person deleted it",
    Loss.UNKNOWN: "it is gone, and the cloud has not said why",
    Loss.UNRECORDED: "it is gone, and the cloud's records name nobody",
    Loss.FORSAKEN: "it is gone, and the service that owned it has sent no other",
    Loss.SHORT: "the fleet is below its size",
}
_CURE = "`fleetwatch up` on the fleet has it replaced"
# Blocks that are the owner's own wish.
CHOSEN = (BlockCode.DELETED, BlockCode.DOWN, BlockCode.HOLD, BlockCode.RESTART_IF)


def is_due(vacancy: Vacancy, situation: Situation) -> bool:
    fleet, state = situation.fleet, situation.state
    if not is_ours_to_fill(vacancy, fleet) or situation.now < vacancy.retry_at:
        return False
    if is_mislaid(vacancy, situation):
        return _is_ordered(vacancy.called_at, situation)
    if fleet.launches:
        return vacancy.call is not Call.ACCEPTED  # its token makes a repeat harmless
    # A command that failed may still have made a machine, so wait for a listing that shows it.
    lag = LISTING_LAG if vacancy.failure and not _is_ordered(vacancy.called_at, situation) else 0
    return vacancy.call is Call.NONE and (state.listed_at or 0) > vacancy.called_at + lag


def block(vacancy: Vacancy, situation: Situation) -> Block | None:
    fleet, order = situation.fleet, situation.state.order
    if order and order.kind is OrderKind.DOWN:
        return Block(BlockCode.DOWN, f"{order.by} ordered the fleet down; {_CURE}")
    if not (_is_wanted(vacancy, fleet) or _is_ordered(vacancy.since, situation)):
        code = BlockCode.DELETED if vacancy.loss is Loss.REQUESTED else BlockCode.CAUSE_UNKNOWN
        return Block(code, f"{REASONS[vacancy.loss]}; {_CURE}")
    if fleet.launches and not fleet.allow_replace:
        return Block(BlockCode.CANNOT, "a launch needs allow_replace = true")
    if fleet.launches and not fleet.selects(likeness(vacancy, fleet)):
        return Block(
            BlockCode.CANNOT, "the fleet's names would not match a new machine; remove them"
        )
    return (
        limit.ordered_hold(situation)
        or limit.overlap(situation.rivals)
        or limit.observe(situation, ordered=vacancy.ordered)
    )


def concern(vacancy: Vacancy, situation: Situation) -> str | None:
    if not is_ours_to_fill(vacancy, situation.fleet):
        return None
    if is_mislaid(vacancy, situation):
        waited = span(situation.now - vacancy.called_at)
        return (
            f"a successor to {vacancy.name} was asked for {waited} ago, and none is listed; "
            "look for one in the cloud, and if there is none, run `fleetwatch up` on the fleet"
        )
    if vacancy.call is Call.ACCEPTED or vacancy.block in CHOSEN:
        return None
    obstacle = block(vacancy, situation)
    why = obstacle.reason if obstacle else vacancy.failure.message if vacancy.failure else None
    return f"{vacancy.name} has no successor yet: {why or REASONS[vacancy.loss]}"


def is_under_way(vacancy: Vacancy, situation: Situation) -> bool:
    if vacancy.call is Call.ACCEPTED or vacancy.owner:
        return not vacancy.owner and not is_mislaid(vacancy, situation)
    failure = vacancy.failure
    passing = failure is None or calls.may_pass_soon(failure, vacancy.tries)
    soon = (passing and situation.fleet.launches) or vacancy.retry_at <= situation.now
    return soon and not vacancy.block and is_due(replace(vacancy, retry_at=0), situation)


def choices(vacancy: Vacancy, fleet: Fleet) -> Sequence[Launch]:
    is_nameless = vacancy.name == vacancy.machine_id  # the cloud showed its id for want of a name
    return fleet.launch_choices(token_of(vacancy), None if is_nameless else vacancy.name)


def request(vacancy: Vacancy, fleet: Fleet) -> Launch:
    launches = choices(vacancy, fleet)
    return launches[vacancy.choice % len(launches)]


def likeness(vacancy: Vacancy, fleet: Fleet) -> Machine:
    """The machine that a launch would make, as far as selectors can tell."""
    return fleet.machine_from(request(vacancy, fleet))


def _is_wanted(vacancy: Vacancy, fleet: Fleet) -> bool:
    if vacancy.loss is Loss.UNRECORDED and not fleet.launches:
        return fleet.restart == "always" or (fleet.restart == "spot" and vacancy.spot)
    return not vacancy.loss.may_be_meant


def _is_ordered(since: float, situation: Situation) -> bool:
    order = situation.state.order
    return order is not None and order.kind is OrderKind.UP and order.at > since


def is_mislaid(vacancy: Vacancy, situation: Situation) -> bool:
    """A machine may have been made, and none has shown. To make another could make two."""
    unsure = vacancy.call is Call.SENT and not situation.fleet.launches
    patience = situation.fleet.command_timeout if unsure else SUCCESSOR_DUE
    overdue = (situation.state.listed_at or 0) > vacancy.called_at + patience
    return overdue and (unsure or vacancy.call is Call.ACCEPTED)

"""The third question before any repair: can the fleet afford it?"""

from collections.abc import Iterable
from dataclasses import replace

from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Need, Remedy
from fleetwatch.model.rules.rule import Source
from fleetwatch.model.text import count, span
from fleetwatch.policy import census, idle
from fleetwatch.policy.findings import is_first_hand, rule_of
from fleetwatch.policy.situation import Situation

_AFTER_A_FAILED_START = 15 * 60


def slot(record: Record, need: Need, situation: Situation) -> Block | None:
    """The limit protects working capacity."""
    limit = census.slots(situation.census)
    if not need.remedy.is_limited or _ahead(record, need, situation) < limit:
        return None
    return Block(
        BlockCode.LIMIT, f"at most {count(limit, 'machine')} may be out of work for repairs"
    )


def capacity(record: Record, need: Need, situation: Situation) -> Block | None:
    """A machine that can work is not given up while its like cannot be started."""
    is_mild = need.urgency is Urgency.IDLE and not idle.computes_nothing(record)
    can_work = is_mild or record.verdict is Verdict.REBOOT
    gives_up_host = need.remedy.is_limited and need.remedy is not Remedy.REBOOT
    if need.order or not (can_work and gives_up_host):
        return None
    for size in (record.machine.size, ""):
        failed_at = situation.state.failed_starts.get(size)
        failed_lately = failed_at and situation.now < failed_at + _AFTER_A_FAILED_START
        if failed_lately or situation.census[census.START_FAILS + size]:
            lately = span(_AFTER_A_FAILED_START)
            return Block(
                BlockCode.CAPACITY, f"it can still work, and a start has failed within {lately}"
            )
    return None


def with_failed_starts(state: FleetRecord, labels: Iterable[str], now: float) -> FleetRecord:
    """`labels` are those that the machines and vacancies which have just changed now wear."""
    prefix = census.START_FAILS
    failed = {label.removeprefix(prefix): now for label in labels if label.startswith(prefix)}
    return replace(state, failed_starts={**state.failed_starts, **failed}) if failed else state


def _ahead(record: Record, need: Need, situation: Situation) -> int:
    """How many machines count against this one's repair."""
    counts = situation.census
    if any(map(census.spoils_work, record.faults)):
        return counts[census.REPAIRING_NOW]  # it does no work, so there is none to protect
    if census.is_out(record):
        return counts[census.REPAIRING]  # or two that are out would wait for each other
    # What is set aside may never come back, so it holds up only repairs that can wait for ever.
    coming_back = counts[census.OUT] - counts[census.SET_ASIDE]
    if need.order or rule_of(need.code).source is Source.ABSENCE or idle.computes_nothing(record):
        return coming_back
    if need.urgency is Urgency.NOW and is_first_hand(need.code):  # the user's own check or rule
        return coming_back - counts[census.REPAIRING_IDLE]
    return counts[census.OUT]

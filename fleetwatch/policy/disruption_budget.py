"""The repair limit, `at_once`: by default 20% of a fleet's machines in use, and at least one.

A repair is blocked once that many machines count against it. An ordinary repair counts every
machine that is out of work for repairs. One that risks less work counts fewer (`_count_against`),
so the total that is out can pass the limit. docs/safety.md has the table.

`check_limit` is the guard, and `budget_categories` says where each machine is counted.
`check_capacity` adds that a machine which can still work is not stopped while starts are failing.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block, BlockCode, Need, Remedy, Repair, RepairEnding, RepairStep
from fleetwatch.model.rules import EvidenceSource
from fleetwatch.model.vacancies import Vacancy
from fleetwatch.policy import idle
from fleetwatch.policy.findings import has_work_spoiling_fault, is_first_hand, rule_of
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration, plural

_PAUSE_AFTER_FAILED_START = 15 * 60
_MANY_STARTS = 20

# The categories that the budget counts. A machine may be in several.
IN_USE = "in use"  # the base of a share; leaves out machines that are off and staying off
OUT_OF_WORK = "out of work"  # we took it out and have not returned it, whatever it waits for
# Out of work, and unable to work anyway. It is parked, beyond our repair or `unknown`, so it may
# never come back.
SET_ASIDE = "set aside"
REPAIRING = "repairing"  # out of work, with a repair under way
REPAIRING_IDLE = "repairing an idle fault"  # or cordoned, and waiting to
REPAIRING_URGENT = "repairing an urgent fault"  # and not waiting for capacity, nor on hold
AWAITING_CAPACITY = "awaiting capacity"
BEING_STARTED = "being started"  # other than in a repair
START_FAILS = "start fails:"  # followed by a size, or by nothing if that is not known


def repair_limit(counts: Counter[str], fleet: Fleet) -> int:
    """How many machines may count against a repair before it is blocked."""
    return fleet.limits.at_once.of(counts[IN_USE])


def check_limit(record: MachineRecord, need: Need, situation: Situation) -> Block | None:
    """Block a repair if the machines that count against it have reached the limit."""
    limit = repair_limit(situation.counts, situation.fleet)
    if not need.remedy.is_limited or _count_against(record, need, situation.counts) < limit:
        return None
    return Block(
        BlockCode.LIMIT, f"at most {plural(limit, 'machine')} may be out of work for repairs"
    )


def _count_against(record: MachineRecord, need: Need, counts: Counter[str]) -> int:
    """How many machines count against this repair. The less work it risks, the fewer count."""
    if has_work_spoiling_fault(record):
        return counts[REPAIRING_URGENT]  # the machine does no useful work, so none is at risk
    if is_out_of_work(record):
        return counts[REPAIRING]  # otherwise two that are out would wait for each other
    # A SET_ASIDE machine may never come back, so it blocks only repairs that can wait for ever.
    coming_back = counts[OUT_OF_WORK] - counts[SET_ASIDE]
    if (
        need.order
        or rule_of(need.code).source is EvidenceSource.ABSENCE
        or idle.computes_nothing(record)
    ):
        return coming_back
    if need.urgency is Urgency.NOW and is_first_hand(need.code):  # the user's own check or rule
        return coming_back - counts[REPAIRING_IDLE]
    return counts[OUT_OF_WORK]


def check_capacity(record: MachineRecord, need: Need, situation: Situation) -> Block | None:
    """Block stopping a machine that can still work, while others of its size cannot be started."""
    is_mild = need.urgency is Urgency.IDLE and not idle.computes_nothing(record)
    can_work = is_mild or record.verdict is Verdict.REBOOT
    gives_up_host = need.remedy.is_limited and need.remedy is not Remedy.REBOOT
    if need.order or not (can_work and gives_up_host):
        return None
    if has_many_starts(situation.counts):
        return Block(BlockCode.CAPACITY, "it can still work, and many starts may yet fail")
    for size in (record.machine.size, ""):
        failed_at = situation.state.failed_starts.get(size)
        failed_lately = failed_at and situation.now < failed_at + _PAUSE_AFTER_FAILED_START
        if failed_lately or situation.counts[START_FAILS + size]:
            lately = duration(_PAUSE_AFTER_FAILED_START)
            return Block(
                BlockCode.CAPACITY, f"it can still work, and a start has failed within {lately}"
            )
    return None


def has_many_starts(counts: Counter[str]) -> bool:
    """Whether so many starts are under way that the engine may learn late of one that fails."""
    return counts[BEING_STARTED] >= _MANY_STARTS


def with_failed_starts(state: FleetRecord, categories: Iterable[str], now: float) -> FleetRecord:
    """Record when each size last failed to start. `categories` are those of changed records."""
    failed = {
        category.removeprefix(START_FAILS): now
        for category in categories
        if category.startswith(START_FAILS)
    }
    return replace(state, failed_starts={**state.failed_starts, **failed}) if failed else state


def budget_categories(record: MachineRecord) -> set[str]:
    """Where the budget counts this machine."""
    categories = set()
    if record.outage is None or record.repair or record.owed_start:
        categories.add(IN_USE)
    if awaits_capacity(record):
        categories.add(AWAITING_CAPACITY)
    if record.repair and record.repair.is_accepted_start:
        categories.add(BEING_STARTED)
    if _start_fails(record):
        categories.add(START_FAILS + record.machine.size)
    if not is_out_of_work(record):
        return categories

    categories.add(OUT_OF_WORK)
    repair = record.repair
    if repair and repair.need.remedy.is_limited:
        categories.add(REPAIRING)
        if repair.need.urgency is Urgency.IDLE:
            categories.add(REPAIRING_IDLE)
        elif _is_urgent_and_moving(record, repair):
            categories.add(REPAIRING_URGENT)
    elif _is_set_aside(record):
        categories.add(SET_ASIDE)
    elif record.cordon and record.urgency is Urgency.IDLE:
        categories.add(REPAIRING_IDLE)
    return categories


def vacancy_budget_categories(vacancy: Vacancy) -> set[str]:
    """A machine that we replaced counts as under repair until its successor has been judged."""
    categories = set()
    if _is_lasting(vacancy.failure) and not vacancy.block:
        categories.add(START_FAILS)
    if vacancy.holds_slot:
        no_capacity = vacancy.failure is not None and vacancy.failure.kind is ErrorKind.CAPACITY
        categories |= {OUT_OF_WORK, REPAIRING}
        categories.add(AWAITING_CAPACITY if no_capacity else REPAIRING_URGENT)
    return categories


def is_out_of_work(record: MachineRecord) -> bool:
    """Whether we took the machine out of work, and it is not back yet."""
    remedy = record.repair.need.remedy if record.repair else None
    is_under_repair = remedy is not None and (remedy.is_limited or remedy is Remedy.RESUME)
    if is_under_repair or record.owed_start or _is_parked_without_work(record):
        return True
    if record.machine.power is not Power.RUNNING or remedy is Remedy.DOWN:
        return False  # it is off, or going off, for some other cause than a repair
    if record.cordon and (record.cordon.for_repair or record.faults):
        return True
    if record.unready and record.unready.drained:
        return not record.unready.for_notice  # a drain ahead of an eviction is no repair
    return _is_lost_since_last_repair(record)


def _is_parked_without_work(record: MachineRecord) -> bool:
    if record.parking is None or record.is_fit or record.busy:
        return False
    stopped_by_another = record.outage is not None and record.repair is None
    return not stopped_by_another


def _is_lost_since_last_repair(record: MachineRecord) -> bool:
    """Whether an undrained machine is still out after a repair that did not succeed.

    It counts as back once a probe can judge it, unless an order for it is pending.
    """
    last = record.attempts[-1] if record.attempts else None
    if last is None or last.ending is RepairEnding.SUCCEEDED:
        return False
    has_never_answered = record.booted_at is None
    was_fit_since = record.is_fit or (record.well_until or 0) >= max(last.began, last.ended)
    if has_never_answered or was_fit_since:
        return False
    cannot_be_judged = record.verdict is Verdict.UNKNOWN or record.is_unreachable
    return cannot_be_judged or record.order is not None


def _is_set_aside(record: MachineRecord) -> bool:
    """Whether a machine that is out was doing no work anyway, and may never come back.

    A parked or `unknown` machine is not set aside if it could work before our repair. Otherwise bad
    repairs could break one machine after another without reaching the limit.
    """
    is_beyond_our_repair = record.block is not None and record.block.code is BlockCode.CANNOT
    if is_beyond_our_repair:
        return has_work_spoiling_fault(record)

    # The repairs since the last that succeeded, latest first.
    failed = list(
        takewhile(
            lambda attempt: attempt.ending is not RepairEnding.SUCCEEDED, reversed(record.attempts)
        )
    )
    if record.parking:
        could_work = record.urgency is Urgency.IDLE or (failed and failed[0].could_work)
        return not could_work

    verdict_is_due = record.repair or record.booting_since
    if record.verdict is not Verdict.UNKNOWN or verdict_is_due or not failed:
        return False
    return not any(attempt.could_work for attempt in failed)


def _is_urgent_and_moving(record: MachineRecord, repair: Repair) -> bool:
    is_urgent = repair.spoiled_work or not repair.need.order
    is_held = record.block is not None and record.block.code is BlockCode.HOLD
    return is_urgent and not (is_held or awaits_capacity(record))


def awaits_capacity(record: MachineRecord) -> bool:
    """Whether its start found no capacity, or has passed its deadline."""
    repair = record.repair
    if repair is None or repair.step is not RepairStep.START or repair.failure is None:
        return False
    return repair.failure.kind is ErrorKind.CAPACITY or repair.is_overdue


def _start_fails(record: MachineRecord) -> bool:
    repair = record.repair
    if repair is None or repair.step is not RepairStep.START or record.block:
        return False
    return _is_lasting(repair.failure)


def _is_lasting(failure: CloudFailure | None) -> bool:
    """Whether a similar machine's start would fail too, as with capacity, quota or credentials."""
    return failure is not None and failure.kind not in (ErrorKind.THROTTLED, ErrorKind.WRONG_STATE)

"""Each machine wears labels, and the fleet's census counts them. So no limit needs a scan."""

from collections import Counter
from collections.abc import Collection
from itertools import takewhile

from fleetwatch.model.block import BlockCode
from fleetwatch.model.health import Finding, Urgency, Verdict
from fleetwatch.model.machine import Power
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Attempt, Ending, Remedy, Repair, Step
from fleetwatch.model.vacancy import Vacancy
from fleetwatch.policy import idle, log_lines
from fleetwatch.policy.findings import is_first_hand, rule_of

IN_USE = "in use"  # shares of a fleet are of these, or machines long off would dilute them
RUNNING = "running"
IN_DOUBT = "in doubt"  # a direct read is about to say whether it runs
ANSWERING = "answering"
SILENT = "silent"
SILENT_SINCE_BOOT = "silent since a boot that is still young"

OUT = "out"  # we took it out of work and have not returned it, whatever it waits for
SET_ASIDE = "set aside"  # of those: it could not work before, and may never come back
REPAIRING = "repairing"  # of those: with a repair in hand
REPAIRING_IDLE = "repairing an idle fault"
REPAIRING_NOW = "repairing an urgent fault"  # and waiting neither for capacity nor for a person
AWAITING_CAPACITY = "awaiting capacity"
START_FAILS = "start fails:"  # followed by a size, or by nothing if that is not known

SHOWS = "shows:"  # followed by a fault's code
FAULT = "fault:"  # likewise, if its repair is due or under way
UNDER_REPAIR = "under repair:"  # likewise
ON_PROBATION = "on probation:"  # likewise

FLEET_PERCENT = 20
_CROWD_PERCENT = 30
_CROWD_AT_LEAST = 3


def labels(record: Record) -> set[str]:
    if record.departed:
        return set()
    found = {*_of_faults(record), *log_lines.labels(record)}
    if record.outage is None or record.repair or record.owed_start:
        found.add(IN_USE)
    if record.machine.power is Power.RUNNING:
        found.add(RUNNING)
        if record.is_unreachable:
            found.add(SILENT_SINCE_BOOT if record.booting_since else SILENT)
        elif record.boot_id and record.findings is not None and not record.machine.is_windows:
            found.add(ANSWERING)
    if record.in_doubt:
        found.add(IN_DOUBT)
    if awaits_capacity(record):
        found.add(AWAITING_CAPACITY)
    if start_fails(record):
        found.add(START_FAILS + record.machine.size)
    return found | _of_limit(record) if is_out(record) else found


def vacancy_labels(vacancy: Vacancy) -> set[str]:
    """A machine that we gave up is under repair until its successor has been judged."""
    found = {START_FAILS} if _is_lasting(vacancy.failure) and not vacancy.block else set()
    awaits_room = vacancy.failure is not None and vacancy.failure.kind is Trouble.CAPACITY
    if vacancy.holds_slot:
        found |= {OUT, REPAIRING, AWAITING_CAPACITY if awaits_room else REPAIRING_NOW}
        found |= _prefixed(vacancy.codes, SHOWS, FAULT, UNDER_REPAIR)
    return found


def is_out(record: Record) -> bool:
    """Whether we have taken it out of work, and it is not back."""
    repair, unready = record.repair, record.unready
    if repair and (repair.need.remedy.is_limited or repair.need.remedy is Remedy.RESUME):
        return True
    if record.owed_start:
        return True
    if record.parking and not (record.is_fit or record.busy or (record.outage and not repair)):
        return True
    if record.machine.power is not Power.RUNNING or (repair and repair.need.remedy is Remedy.DOWN):
        return False
    if unready and unready.drained:
        return not unready.for_notice
    # With no drain to hold it back, it is out only if it used to answer and cannot be judged now.
    last = record.attempts[-1] if record.attempts else None
    if last is None or not _did_not_cure(last) or record.booted_at is None or record.is_fit:
        return False
    was_fit_since = (record.well_until or 0) >= max(last.began, last.ended)
    is_unjudged = record.verdict is Verdict.UNKNOWN or record.is_unreachable
    return not was_fit_since and (is_unjudged or record.order is not None)


def spoils_work(fault: Finding) -> bool:
    """Whether our own rules show, first-hand, that its machine does no useful work."""
    is_ours = rule_of(fault.code).verdict.is_fault and is_first_hand(fault.code)
    return is_ours and fault.urgency is Urgency.NOW


def awaits_capacity(record: Record) -> bool:
    repair = record.repair
    if repair is None or repair.failure is None:
        return False
    no_room = repair.failure.kind is Trouble.CAPACITY or repair.is_overdue
    return repair.step is Step.START and no_room


def start_fails(record: Record) -> bool:
    """For want of capacity, quota, rights or keys, so that a like machine's would fail too."""
    repair = record.repair
    if repair is None or repair.step is not Step.START or record.block:
        return False
    return _is_lasting(repair.failure)


def slots(census: Counter[str]) -> int:
    return max(1, census[IN_USE] * FLEET_PERCENT // 100)


def is_crowd(machines: int, of: int) -> bool:
    return machines >= _CROWD_AT_LEAST and machines * 100 > of * _CROWD_PERCENT


def peers_answer(census: Counter[str]) -> bool:
    silent = census[SILENT] + census[SILENT_SINCE_BOOT]
    return census[ANSWERING] > 0 and silent * 2 <= census[RUNNING]


def _is_lasting(failure: Failure | None) -> bool:
    return failure is not None and failure.kind not in (Trouble.THROTTLED, Trouble.WRONG_STATE)


def _did_not_cure(attempt: Attempt) -> bool:
    return attempt.ending is not Ending.SUCCEEDED


def _is_automatic(repair: Repair) -> bool:
    return repair.need.remedy.is_limited and not repair.need.order


def _of_faults(record: Record) -> set[str]:
    codes = {fault.code for fault in record.faults}
    found = {SHOWS + code for code in codes}
    # One that is about to be due counts too, or a storm would show only after its first repairs.
    if found and (idle.is_due(record) or idle.awaits_second_probe(record)):
        found |= {FAULT + code for code in codes}
    if record.repair and _is_automatic(record.repair):
        found |= _prefixed(record.repair.codes, SHOWS, FAULT, UNDER_REPAIR)
    if record.probation and record.machine.power is Power.RUNNING:
        found |= _prefixed(record.probation.codes, SHOWS, FAULT, ON_PROBATION)
    return found


def _prefixed(codes: Collection[str], *prefixes: str) -> set[str]:
    return {prefix + code for prefix in prefixes for code in codes}


def _is_set_aside(record: Record) -> bool:
    """Whether a machine that is out was doing no work anyway, and may never come back.

    One that could work until we touched it is not, or we might lose one after another.
    """
    failed = list(takewhile(_did_not_cure, reversed(record.attempts)))
    if record.block and record.block.code is BlockCode.CANNOT:
        return any(map(spoils_work, record.faults))
    if record.parking:
        return record.urgency is not Urgency.IDLE and not (failed and failed[0].could_work)
    is_unjudged = record.verdict is Verdict.UNKNOWN and not (record.repair or record.booting_since)
    return is_unjudged and bool(failed) and not any(attempt.could_work for attempt in failed)


def _of_limit(record: Record) -> set[str]:
    repair, block = record.repair, record.block.code if record.block else None
    if repair is None or not repair.need.remedy.is_limited:
        return {OUT, SET_ASIDE} if _is_set_aside(record) else {OUT}
    if repair.need.urgency is Urgency.IDLE:
        return {OUT, REPAIRING, REPAIRING_IDLE}
    is_urgent = repair.spoiled_work or not repair.need.order
    is_stalled = awaits_capacity(record) or block is BlockCode.HOLD
    return {OUT, REPAIRING, REPAIRING_NOW} if is_urgent and not is_stalled else {OUT, REPAIRING}

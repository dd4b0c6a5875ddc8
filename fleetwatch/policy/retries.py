"""How a repair's calls are logged, and how long to wait before one is made again."""

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.events import Change
from fleetwatch.model.repair import Need, Remedy, Repair, RepairStep
from fleetwatch.policy.repair_conditions import is_stop_forced
from fleetwatch.util.backoff import backoff

_FIRST_WAIT = 15
_LONGEST_WAIT = 5 * 60
_SHORT_FIRST_WAIT = 2  # for a state that is about to pass

_PATIENCE = 6  # tries


def retry_delay(tries: int, first: float = _FIRST_WAIT) -> float:
    return backoff(tries - 1, first=first, longest=_LONGEST_WAIT)


def may_pass_soon(failure: CloudFailure, tries: int) -> bool:
    return failure.is_own_rate_limit or (failure.kind.is_transient and tries < _PATIENCE)


def planned(change: Change, need: Need, mode: str) -> Change:
    return change.log(
        "action.planned",
        need.reason,
        action=need.remedy.actions[0],
        remedy=need.remedy,
        urgency=need.urgency,
        code=need.code,
        evidence={**need.evidence, "mode": mode},
    )


def started(change: Change) -> Change:
    repair = change.record.repair
    assert repair
    need = repair.need
    second_half = repair.step is RepairStep.START and need.remedy is Remedy.MOVE
    return change.log(
        "action.started",
        "fleetwatch stopped it to reach new hardware" if second_half else need.reason,
        action=repair.step.action,
        remedy=need.remedy,
        urgency=need.urgency,
        code=need.code,
        evidence={**need.evidence, "forced": True}
        if is_stop_forced(change.record)
        else need.evidence,
    )


def delay_after_failure(failure: CloudFailure, tries: int, jitter: float) -> float:
    """`jitter` is a random number from 0 to 1."""
    passing = failure.kind in (ErrorKind.WRONG_STATE, ErrorKind.THROTTLED)
    wait = retry_delay(tries, _SHORT_FIRST_WAIT if passing else _FIRST_WAIT)
    return max(wait * (1 - jitter / 5), failure.retry_after or 0)


def log_failure(change: Change, repair: Repair, failure: CloudFailure) -> Change:
    if repair.step is RepairStep.START and repair.failure and repair.failure.code == failure.code:
        return change
    return change.log(
        "action.failed",
        failure.message,
        action=repair.step.action,
        remedy=repair.need.remedy,
        code=failure.kind,
        evidence={"cloud_code": failure.code, "tries": repair.tries},
    )

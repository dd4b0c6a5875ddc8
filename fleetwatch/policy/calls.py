"""Take in a cloud's answer to a call. `jitter` is a random number from 0 to 1."""

from dataclasses import replace

from fleetwatch.model.event import Change
from fleetwatch.model.operation import Failure, Operation, Progress, Trouble
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Call, Refusal, Repair, Step

_FIRST_WAIT = 15
_LONGEST_WAIT = 5 * 60
_SHORT_FIRST_WAIT = 2  # for a state that is about to pass
_FUTILE_WAIT = 3600  # for what only a person can change

_PATIENCE = 6  # tries


def back_off(tries: int, first: float = _FIRST_WAIT) -> float:
    return min(first * 2.0 ** min(tries - 1, 16), _LONGEST_WAIT)


def may_pass_soon(failure: Failure, tries: int) -> bool:
    return failure.kind.is_passing and tries < _PATIENCE


def accepted(record: Record, token: str | None) -> Change:
    if record.repair is None:  # the machine was deleted meanwhile
        return Change(record)
    return Change(record).set(refusal=None).set_repair(call=Call.ACCEPTED, token=token)


def rejected(record: Record, failure: Failure, now: float, jitter: float) -> Change:
    repair = record.repair
    if repair is None:
        return Change(record)
    if failure.kind is Trouble.UNCERTAIN:
        # It stays SENT: the power state will show whether it arrived.
        return _log_failure(Change(record), repair, failure).set_repair(failure=failure)
    if repair.step is Step.START or repair.tries > 1:
        return failed(Change(record), failure, now, jitter)
    # Nothing has been done to the machine, so nothing is owed or spent. Decide anew, later.
    times = record.refusal.times + 1 if record.refusal else 1
    futile = failure.kind in (Trouble.UNSUPPORTED, Trouble.PROTECTED)
    wait = _FUTILE_WAIT if futile else _wait(failure, times, jitter)
    change = _log_failure(Change(record), repair, failure)
    return change.set(repair=None, refusal=Refusal(failure, times, now + wait))


def polled(record: Record, operation: Operation, now: float, jitter: float) -> Change:
    if record.repair is None or operation.progress is Progress.RUNNING:
        return Change(record)
    if operation.failure:
        return failed(Change(record), operation.failure, now, jitter)
    return Change(record).set_repair(token=None)


def failed(change: Change, failure: Failure, now: float, jitter: float = 0) -> Change:
    repair = change.record.repair
    assert repair
    retry_at = now + _wait(failure, repair.tries, jitter)
    change = _log_failure(change, repair, failure)
    return change.set_repair(call=Call.NONE, token=None, failure=failure, retry_at=retry_at)


def resumed(record: Record) -> Change:
    """A new run tries once without delay, since its owner may just have mended the cause."""
    change, repair, refusal = Change(record), record.repair, record.refusal
    if repair and repair.failure and not repair.failure.retry_after:
        change = change.set_repair(retry_at=0)
    if refusal and not refusal.failure.retry_after:
        change = change.set(refusal=replace(refusal, retry_at=0))
    return change


def _wait(failure: Failure, tries: int, jitter: float) -> float:
    passing = failure.kind in (Trouble.WRONG_STATE, Trouble.THROTTLED)
    wait = back_off(tries, _SHORT_FIRST_WAIT if passing else _FIRST_WAIT)
    return max(wait * (1 - jitter / 5), failure.retry_after or 0)


def _log_failure(change: Change, repair: Repair, failure: Failure) -> Change:
    if repair.step is Step.START and repair.failure and repair.failure.code == failure.code:
        return change
    return change.log(
        "action.failed",
        failure.message,
        action=repair.step.action,
        remedy=repair.need.remedy,
        code=failure.kind,
        evidence={"cloud_code": failure.code, "tries": repair.tries},
    )

"""Move a repair through its steps, going by what the cloud and the guest now show."""

from collections.abc import Callable, Mapping

from fleetwatch.model.event import Change
from fleetwatch.model.health import Verdict
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.record import Record
from fleetwatch.model.repair import STEPS, Attempt, Call, Remedy, Repair, Step
from fleetwatch.model.text import span
from fleetwatch.policy import calls, limit, plan
from fleetwatch.policy.limit import Situation

_SETTLE = 20  # how long a call may take to show in the power state
_STALE_READS = 60  # how long EC2 may go on showing a state that has passed
_CALL_DEADLINE = 30 * 60
_STOP_TRIES = 3

_OFF = (Power.STOPPED, Power.HALTED)


def advance(change: Change, situation: Situation) -> Change:
    while repair := change.record.repair:
        change = _HANDLERS[repair.step](change, repair, situation)
        if change.record.repair and change.record.repair.step is repair.step:
            break
    return change


def call_due(record: Record, now: float) -> Action | None:
    repair, power = record.repair, record.machine.power
    if repair is None or repair.call is not Call.NONE or now < repair.retry_at:
        return None
    if repair.step is Step.START and power in _OFF:
        return Action.START
    still_bad = record.verdict in (Verdict.MOVE, Verdict.REBOOT)
    if repair.step is Step.STOP and (still_bad or power is Power.HALTED):
        return Action.STOP
    return None


def _stop(change: Change, repair: Repair, situation: Situation) -> Change:
    record, now = change.record, situation.now
    power = record.machine.power
    overdue = now > repair.step_began + _CALL_DEADLINE
    if power is Power.STOPPED and (repair.token is None or overdue):
        return _next_step(change, "it is off", now)
    if power is Power.RUNNING and not repair.token and record.boot_id not in (None, repair.boot_id):
        # Someone else took it through a new boot. Stopping it again would be a second blow.
        return change.set_repair(step=Step.VERIFY, step_began=now, failure=None)

    change = _check_call(change, repair, now, unmoved=power in (Power.RUNNING, Power.HALTED))
    assert change.record.repair
    wanted = situation.fleet.selects(record.machine) and not (record.verdict or Verdict.MOVE).is_fit
    spent = repair.tries >= _STOP_TRIES or overdue or not wanted
    if change.record.repair.call is Call.NONE and spent:
        if power is Power.HALTED:
            return _enter(change, Step.START, now)
        if power is Power.RUNNING and now >= change.record.repair.retry_at:
            return _end(change, "repair.failed", "the stop never took effect", now)
    return change


def _start(change: Change, repair: Repair, situation: Situation) -> Change:
    record, fleet, now = change.record, situation.fleet, situation.now
    power = record.machine.power
    if power is Power.RUNNING:
        if repair.call is Call.NONE and not repair.owes_start:
            return _end(change, "repair.cancelled", "someone else started it", now)
        return _next_step(change, "it is running", now)
    change = _check_call(change, repair, now, unmoved=power in _OFF)
    if repair.call is Call.NONE and not repair.owes_start:
        if not fleet.selects(record.machine):
            return _end(change, "repair.cancelled", "the fleet no longer selects it", now)
        if plan.restart(record, fleet) is None:
            stop = record.outage and record.outage.stop
            reason = stop.detail if stop else f'restart = "{fleet.restart}" leaves it off'
            return _end(change, "repair.cancelled", reason, now)
    return change


def _one_call(change: Change, repair: Repair, situation: Situation) -> Change:
    """A reboot or a redeploy leaves no trace in the power state, so it is never sent twice."""
    now = situation.now
    if repair.token and now < repair.step_began + _CALL_DEADLINE:
        return change
    if repair.call is Call.ACCEPTED and repair.token is None:
        return _next_step(change, "the cloud has taken the request", now)
    return _enter(change, Step.VERIFY, now)


def _verify(change: Change, repair: Repair, situation: Situation) -> Change:
    record, now = change.record, situation.now
    if record.machine.power is Power.STOPPED:
        return _off_again(change, repair, now)
    new_boot = record.boot_id not in (None, repair.boot_id)
    if new_boot and record.verdict and record.verdict.is_fit:
        took = span(now - repair.began)
        return _end(change, "repair.succeeded", f"it is {record.verdict} after {took}", now)
    if new_boot and record.findings and record.verdict is not Verdict.UNKNOWN:
        return _end(change, "repair.failed", f"still faulty: {record.findings[0].message}", now)
    if situation.fresh and now > repair.step_began + situation.fleet.boot_grace:
        reason = f"no new boot could be probed within {span(situation.fleet.boot_grace)}"
        return _end(change, "repair.failed", reason, now)
    return change


def _off_again(change: Change, repair: Repair, now: float) -> Change:
    cause = change.record.outage.cause if change.record.outage else None
    never_started = repair.call is not Call.ACCEPTED or cause is StopCause.PLATFORM
    if repair.need.remedy is Remedy.MOVE and never_started:
        return _enter(change, Step.START, now)
    if cause is StopCause.REQUESTED and now < repair.step_began + _STALE_READS:
        return change  # this may be our own stop, read late
    return _end(change, "repair.cancelled", "it went off before it could be probed", now)


_HANDLERS: Mapping[Step, Callable[[Change, Repair, Situation], Change]] = {
    Step.STOP: _stop,
    Step.START: _start,
    Step.REBOOT: _one_call,
    Step.REDEPLOY: _one_call,
    Step.VERIFY: _verify,
}


def _check_call(change: Change, repair: Repair, now: float, unmoved: bool) -> Change:
    """Give up on a call that has come to nothing, so that it can be made again."""
    if repair.call is Call.NONE:
        return change
    waited = now - repair.called_at
    if waited > _CALL_DEADLINE:
        message = f"it is still {change.record.machine.power} after {span(_CALL_DEADLINE)}"
        return calls.failed(change, Failure(Trouble.UNCERTAIN, "Overdue", message), now)
    if unmoved and repair.token is None and waited > _SETTLE:
        stop = change.record.machine.stop
        message = stop.detail if stop and stop.cause is StopCause.PLATFORM else "it had no effect"
        failure = Failure(Trouble.UNCERTAIN, "NoEffect", message)
        return calls.failed(change, failure, now).set_repair(retry_at=_retry_at(repair))
    return change


def _retry_at(repair: Repair) -> float:
    # The wait for an effect counts towards the back-off.
    return repair.called_at + calls.back_off(repair.tries)


def _next_step(change: Change, reason: str, now: float) -> Change:
    repair = change.record.repair
    assert repair
    remedy = repair.need.remedy
    change = change.log(
        "action.succeeded",
        reason,
        action=repair.step.action,
        remedy=remedy,
        evidence={"took_s": round(now - repair.step_began, 1), "tries": repair.tries},
    )
    rest = STEPS[remedy][STEPS[remedy].index(repair.step) + 1 :]
    return _enter(change, rest[0], now) if rest else change.set(repair=None)


def _enter(change: Change, step: Step, now: float) -> Change:
    change = change.set_repair(step=step, step_began=now, token=None, failure=None, retry_at=0)
    # Verifying keeps the last call's state: it tells whether a start that we owe was accepted.
    return change if step is Step.VERIFY else change.set_repair(call=Call.NONE, tries=0)


def _end(change: Change, event: str, reason: str, now: float) -> Change:
    record = change.record
    assert record.repair
    repair, remedy = record.repair, record.repair.need.remedy
    change = change.set(repair=None, refusal=None, block=None)
    change = change.log(event, reason, remedy=remedy, verdict=record.verdict)
    if remedy is Remedy.START:
        return change
    attempt = Attempt(
        remedy,
        repair.began,
        cured=event == "repair.succeeded",
        same_hardware=bool(repair.cards) and repair.cards == record.cards,
    )
    return change.set(attempts=(*limit.recent_attempts(record, now), attempt))

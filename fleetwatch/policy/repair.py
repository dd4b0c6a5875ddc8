"""The repair as a state machine. Nothing else changes a `Repair`.

Its state is a step, and where that step's call stands. `model.repair.STEPS` gives each remedy's
steps in order. TRANSITIONS holds every way out of a state: for a trigger, the first row that fits
the step, the call, the machine's power and all of the row's conditions is taken. With no such row,
the repair stays as it is. The conditions are in `steps`, and what a transition means for the rest
of the machine's record is in `outcomes`.

A call can be made again, and a machine that goes off while it is verified is started again. Those
are the only cycles, and BUDGETS bounds each.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from enum import Enum, StrEnum
from typing import Any

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, Operation, OperationProgress
from fleetwatch.model.events import Change
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import (
    OVERDUE,
    STEPS,
    CallState,
    Need,
    Repair,
    RepairEnding,
    RepairStep,
)
from fleetwatch.policy import gpus, repair_effects, retries
from fleetwatch.policy.findings import has_work_spoiling_fault
from fleetwatch.policy.repair_conditions import CallAnswer, RepairFacts
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration


class Trigger(StrEnum):
    OBSERVED = "observed"  # the machine has been read or probed
    DRAINING = "draining"  # likewise, while its drain hook runs
    ALLOWED = "allowed"  # no limit stands in the way of the step's call or hook
    ANSWERED = "answered"  # the cloud has taken the call, or the hook has ended
    REJECTED = "rejected"
    OPERATION_DONE = "operation done"
    OPERATION_FAILED = "operation failed"


class Target(Enum):
    NEXT = "next"  # to the remedy's next step; after its last, the repair is over
    DROP = "drop"  # as if it had never begun: nothing is owed, and no budget is spent


@dataclass(frozen=True, slots=True)
class RetryLimit:
    tries: int
    # Where to give up could leave the machine off, it is tried at this interval from then on.
    then_every: float | None = None


RETRY_LIMITS: Mapping[RepairStep, RetryLimit] = {
    RepairStep.DRAIN: RetryLimit(2),  # a crash can cut it short
    RepairStep.STOP: RetryLimit(3, then_every=3600),  # only if it is stuck stopping
    RepairStep.START: RetryLimit(6, then_every=300),
    RepairStep.REBOOT: RetryLimit(
        1
    ),  # these two leave no trace in the power state, so are never repeated
    RepairStep.REDEPLOY: RetryLimit(1),
    RepairStep.REPLACE: RetryLimit(3),
    RepairStep.VERIFY: RetryLimit(3),  # starts after which the machine went off again
}

Condition = Callable[[RepairFacts], bool]
Effect = Callable[[Change, RepairFacts], Change]


@dataclass(frozen=True, slots=True)
class Transition:
    trigger: Trigger
    steps: Collection[RepairStep]
    calls: Collection[CallState]
    powers: Collection[Power]
    when: Collection[Condition]
    to: RepairStep | CallState | Target | RepairEnding
    reason: str = ""  # for the log; its fields are those of `Facts`
    effect: Effect | None = None


def is_spent(facts: RepairFacts) -> bool:
    return facts.repair.tries >= RETRY_LIMITS[facts.repair.step].tries


def keeps_going_off(facts: RepairFacts) -> bool:
    """A parked machine's one more try is one start."""
    starts = facts.repair.restarts + max(facts.repair.tries, 1)
    return starts >= (1 if facts.record.parking else RETRY_LIMITS[RepairStep.VERIFY].tries)


def _sent(change: Change, facts: RepairFacts) -> Change:
    return _set(change, called_at=facts.now, token=None, tries=facts.repair.tries + 1)


def _accepted(change: Change, facts: RepairFacts) -> Change:
    change = _announce(change).set(refusal=None)
    return _set(change, called_at=facts.now, token=facts.answer.token)


def _unanswered(change: Change, facts: RepairFacts) -> Change:
    """The power state will show whether it arrived."""
    assert facts.answer.failure
    change = retries.log_failure(_announce(change), facts.repair, facts.answer.failure)
    return _set(change, failure=facts.answer.failure, called_at=facts.now)


def _paced(change: Change, facts: RepairFacts) -> Change:
    assert facts.answer.failure
    wait = (facts.answer.failure.retry_after or 0) + facts.answer.jitter
    return _set(change, retry_at=facts.now + wait)


def _failed(change: Change, facts: RepairFacts) -> Change:
    failure = facts.answer.failure
    assert failure
    wait = retries.delay_after_failure(failure, facts.repair.tries, facts.answer.jitter)
    return _retry(change, facts, failure, facts.now + wait)


def _finished(change: Change, facts: RepairFacts) -> Change:
    return _set(change, token=None)


def _overdue(change: Change, facts: RepairFacts) -> Change:
    message = f"it is still {facts.record.machine.power} after {duration(facts.call_deadline)}"
    return _given_up(change, facts, OVERDUE, message)


def _no_effect(change: Change, facts: RepairFacts) -> Change:
    stop = facts.record.machine.stop
    message = stop.detail if stop and stop.cause is StopCause.PLATFORM else "it had no effect"
    return _given_up(change, facts, "NoEffect", message)


def _given_up(change: Change, facts: RepairFacts, code: str, message: str) -> Change:
    # The wait for an effect counts towards the back-off.
    retry_at = facts.repair.called_at + retries.retry_delay(facts.repair.tries)
    change = _retry(change, facts, CloudFailure(ErrorKind.UNCERTAIN, code, message), retry_at)
    return repair_effects.call_given_up(change, facts)


def _retry(change: Change, facts: RepairFacts, failure: CloudFailure, retry_at: float) -> Change:
    repair, then_every = facts.repair, RETRY_LIMITS[facts.repair.step].then_every
    is_stuck = repair.step is RepairStep.START or facts.record.machine.power is Power.STOPPING
    if then_every and is_stuck and is_spent(facts):
        retry_at = max(retry_at, repair.called_at + then_every * (1 - facts.answer.jitter / 5))
    change = retries.log_failure(change, repair, failure)
    return _set(change, token=None, failure=failure, retry_at=retry_at)


def _restarted(change: Change, facts: RepairFacts) -> Change:
    return _set(change, restarts=facts.repair.restarts + max(facts.repair.tries, 1))


_ANY_STEP, _ANY_CALL, _ANY_POWER = tuple(RepairStep), tuple(CallState), tuple(Power)
_DRAIN, _STOP, _START = (RepairStep.DRAIN,), (RepairStep.STOP,), (RepairStep.START,)
_REPLACE, _VERIFY = (RepairStep.REPLACE,), (RepairStep.VERIFY,)
_ONE_CALL = (RepairStep.REBOOT, RepairStep.REDEPLOY)
_DISRUPTIVE = (*_STOP, *_ONE_CALL, *_REPLACE)
_FIRST, _CALLING = (*_DRAIN, *_DISRUPTIVE), (*_DISRUPTIVE, *_START)
_NONE, _SENT, _ACCEPTED = (CallState.NONE,), (CallState.SENT,), (CallState.ACCEPTED,)
_MADE = (*_SENT, *_ACCEPTED)
_RUNNING, _STOPPED, _HALTED = (Power.RUNNING,), (Power.STOPPED,), (Power.HALTED,)
_OFF, _ON_HOST = (*_STOPPED, *_HALTED), (*_RUNNING, *_HALTED)
_GOING = (Power.STOPPING, Power.STOPPED)
_CANCELLED, _FAILED, _NEXT = RepairEnding.CANCELLED, RepairEnding.FAILED, Target.NEXT
_SEEN, _DRAINING, _ALLOWED = Trigger.OBSERVED, Trigger.DRAINING, Trigger.ALLOWED
_T, _F = Transition, RepairFacts

_WENT_OFF, _REBOOTED = "it went off by itself", "it has rebooted by itself"
_WORSE = "a worse fault has shown: {0.worse_fault.message}"
_STAYS_OFF = "it goes off again whenever it is started"
_NOT_STOPPED, _NOT_TAKEN = "the stop never took effect", "{0.owner} has not taken it away"
_ON_ITS_HOST = "it is off, but still on its host"

# fmt: off
TRANSITIONS: tuple[Transition, ...] = (
    _T(_SEEN, _ANY_STEP, _ANY_CALL, (*_RUNNING, *_STOPPED), [_F.is_overruled],
       _CANCELLED, "{0.record.order.by} has ordered otherwise"),

    # Until its first call, a repair is given up as soon as its grounds are gone.
    _T(_SEEN, _FIRST, _ANY_CALL, _ANY_POWER, [_F.is_untouched, _F.runs_fleetwatch],
       _CANCELLED, "{0.own_machine}"),
    _T(_SEEN, _FIRST, _ANY_CALL, _ANY_POWER, [_F.is_untouched, _F.is_wanted_on],
       _CANCELLED, "it is wanted running after all"),
    _T(_SEEN, _FIRST, _ANY_CALL, _GOING, [_F.is_untouched], _CANCELLED, _WENT_OFF),
    _T(_SEEN, _FIRST, _ANY_CALL, _HALTED, [_F.is_untouched, _F.has_no_order],
       _CANCELLED, _WENT_OFF),
    _T(_SEEN, _FIRST, _ANY_CALL, _RUNNING, [_F.is_untouched, _F.has_rebooted],
       _CANCELLED, _REBOOTED),
    _T(_SEEN, _FIRST, _ANY_CALL, _RUNNING, [_F.is_untouched, _F.is_automatic, _F.has_worse_fault],
       _CANCELLED, _WORSE),
    _T(_SEEN, _FIRST, _ANY_CALL, _RUNNING, [_F.is_untouched, _F.is_automatic, _F.has_work_again],
       _CANCELLED, "work has begun on it, which survives this fault"),
    _T(_SEEN, _FIRST, _ANY_CALL, _RUNNING, [_F.is_untouched, _F.fault_is_gone],
       _CANCELLED, "the fault no longer shows"),

    # Drain. Whether the hook fails or not, the repair goes on.
    _T(_ALLOWED, _DRAIN, _ANY_CALL, _RUNNING, [], CallState.SENT, effect=_sent),
    _T(_DRAINING, _DRAIN, _SENT, _GOING, [], _CANCELLED, _WENT_OFF),
    _T(_DRAINING, _DRAIN, _SENT, _RUNNING, [_F.has_rebooted], _CANCELLED, _REBOOTED),
    _T(_DRAINING, _DRAIN, _SENT, _RUNNING, [_F.is_automatic, _F.has_worse_fault],
       _CANCELLED, _WORSE),
    _T(_DRAINING, _DRAIN, _SENT, _RUNNING, [_F.is_ordered, _F.has_worse_fault], _NEXT),
    _T(Trigger.ANSWERED, _DRAIN, _ANY_CALL, _ANY_POWER, [], CallState.ACCEPTED),
    _T(_SEEN, _DRAIN, _ACCEPTED, _ANY_POWER, [], _NEXT),
    _T(_SEEN, _DRAIN, _ANY_CALL, _ANY_POWER, [is_spent], _NEXT),
    _T(_SEEN, _DRAIN, _ANY_CALL, _ANY_POWER, [_F.has_no_drain], _NEXT),
    _T(_SEEN, _DRAIN, _ANY_CALL, _HALTED, [], _NEXT),

    # A call is stored as sent before it goes out.
    _T(_ALLOWED, _DISRUPTIVE, _NONE, _RUNNING, [_F.may_retry, _F.has_grounds, _F.has_no_worker],
       CallState.SENT, effect=_sent),
    _T(_ALLOWED, _STOP, _NONE, (Power.HALTED, Power.STOPPING), [_F.may_retry],
       CallState.SENT, effect=_sent),
    _T(_ALLOWED, _START, _NONE, _OFF, [_F.may_retry], CallState.SENT, effect=_sent),
    _T(_ALLOWED, _START, _NONE, (Power.STARTING,), [_F.may_retry, _F.was_overdue],
       CallState.SENT, effect=_sent),
    _T(Trigger.ANSWERED, _CALLING, _ANY_CALL, _ANY_POWER, [], CallState.ACCEPTED, effect=_accepted),
    _T(Trigger.REJECTED, _CALLING, _ANY_CALL, _ANY_POWER, [_F.is_uncertain],
       CallState.SENT, effect=_unanswered),
    _T(Trigger.REJECTED, _CALLING, _ANY_CALL, _ANY_POWER, [_F.must_go_on, _F.was_paced],
       CallState.NONE, effect=_paced),
    _T(Trigger.REJECTED, _CALLING, _ANY_CALL, _ANY_POWER, [_F.must_go_on],
       CallState.NONE, effect=_failed),
    _T(Trigger.REJECTED, _CALLING, _ANY_CALL, _ANY_POWER, [], Target.DROP, effect=repair_effects.refused),
    _T(Trigger.OPERATION_DONE, _CALLING, _ACCEPTED, _ANY_POWER, [],
       CallState.ACCEPTED, effect=_finished),
    _T(Trigger.OPERATION_FAILED, _CALLING, _ACCEPTED, _ANY_POWER, [], CallState.NONE, effect=_failed),

    # Stop.
    _T(_SEEN, _STOP, _ANY_CALL, _STOPPED, [_F.has_finished], _NEXT, "it is off"),
    _T(_SEEN, _STOP, _ANY_CALL, _STOPPED, [_F.step_is_overdue], _NEXT, "it is off"),
    _T(_SEEN, _STOP, _ANY_CALL, _RUNNING, [_F.was_started_by_another],
       _CANCELLED, "someone else has started it", repair_effects.stop_overtaken),
    _T(_SEEN, _STOP, _MADE, _ANY_POWER, [_F.call_is_overdue], CallState.NONE, effect=_overdue),
    _T(_SEEN, _STOP, _MADE, _ON_HOST, [_F.had_no_effect], CallState.NONE, effect=_no_effect),
    _T(_SEEN, _STOP, _NONE, _HALTED, [is_spent, _F.is_to_start_again], _NEXT, _ON_ITS_HOST),
    _T(_SEEN, _STOP, _NONE, _HALTED, [_F.is_touched, _F.is_needless, _F.is_to_start_again],
       _NEXT, _ON_ITS_HOST),
    _T(_SEEN, _STOP, _NONE, _ON_HOST, [is_spent, _F.may_retry],
       _FAILED, _NOT_STOPPED, repair_effects.stop_given_up),
    _T(_SEEN, _STOP, _NONE, _ON_HOST, [_F.is_touched, _F.is_needless, _F.may_retry],
       _FAILED, _NOT_STOPPED, repair_effects.stop_given_up),

    # Start.
    _T(_SEEN, _START, _NONE, _RUNNING, [_F.is_not_owed], _CANCELLED, "someone else started it"),
    _T(_SEEN, _START, _SENT, _RUNNING, [_F.cloud_shows_new_start], CallState.ACCEPTED),
    _T(_SEEN, _START, _ANY_CALL, _RUNNING, [], _NEXT, "it is running"),
    _T(_SEEN, _START, _ACCEPTED, _OFF, [_F.had_no_effect, _F.halted_itself, keeps_going_off],
       _FAILED, _STAYS_OFF, repair_effects.stays_off),
    _T(_SEEN, _START, _MADE, _ANY_POWER, [_F.call_is_overdue], CallState.NONE, effect=_overdue),
    _T(_SEEN, _START, _MADE, _OFF, [_F.had_no_effect], CallState.NONE, effect=_no_effect),
    _T(_SEEN, _START, _NONE, _ANY_POWER, [_F.is_owed, _F.a_person_stopped_it],
       _CANCELLED, "{0.why_off}", repair_effects.start_forgiven),
    _T(_SEEN, _START, _NONE, _ANY_POWER, [_F.is_not_owed, _F.is_deselected],
       _CANCELLED, "the fleet no longer selects it"),
    _T(_SEEN, _START, _NONE, _ANY_POWER, [_F.is_not_owed, _F.is_to_stay_off],
       _CANCELLED, "{0.why_off}"),

    # Reboot and redeploy.
    _T(_SEEN, _ONE_CALL, _ACCEPTED, _ANY_POWER, [_F.has_finished],
       _NEXT, "the cloud has taken the request", repair_effects.boot_awaited),
    _T(_SEEN, _ONE_CALL, _ANY_CALL, _ANY_POWER, [is_spent, _F.is_past_waiting],
       RepairStep.VERIFY, effect=repair_effects.boot_awaited),

    # Replace. It ends well when the machine is gone, and its vacancy follows up the successor.
    _T(_SEEN, _REPLACE, _ANY_CALL, _ANY_POWER, [_F.is_touched, _F.step_is_overdue],
       _FAILED, _NOT_TAKEN),
    _T(_SEEN, _REPLACE, _NONE, _ANY_POWER, [is_spent], _FAILED, _NOT_TAKEN),
    _T(_SEEN, _REPLACE, _NONE, _ANY_POWER, [_F.is_touched, _F.is_fit], _FAILED, _NOT_TAKEN),
    _T(_SEEN, _REPLACE, _SENT, _ANY_POWER, [_F.had_no_effect], CallState.NONE, effect=_no_effect),

    # Verify.
    _T(_SEEN, _VERIFY, _ANY_CALL, _OFF, [_F.is_off_for_sure, _F.start_was_undone, keeps_going_off],
       _FAILED, _STAYS_OFF, repair_effects.stays_off),
    _T(_SEEN, _VERIFY, _ANY_CALL, _OFF, [_F.is_off_for_sure, _F.start_was_undone],
       RepairStep.START, effect=_restarted),
    _T(_SEEN, _VERIFY, _ANY_CALL, _OFF, [_F.is_off_for_sure, _F.redeploy_left_it_off],
       _FAILED, "the redeploy left it off", repair_effects.start_owed),
    _T(_SEEN, _VERIFY, _ANY_CALL, _OFF, [_F.is_off_for_sure, _F.was_stopped_by_another],
       _CANCELLED, "it went off before it could be probed"),
    _T(_SEEN, _VERIFY, _ANY_CALL, _RUNNING, [_F.has_new_boot, _F.is_fit],
       RepairEnding.SUCCEEDED, "it is fit for work after {0.took}"),
    _T(_SEEN, _VERIFY, _ANY_CALL, _RUNNING, [_F.has_new_boot, _F.is_faulty],
       _FAILED, "still faulty: {0.record.faults[0].message}"),
    _T(_SEEN, _VERIFY, _ANY_CALL, [power for power in Power if power not in _OFF],
       [_F.boot_is_overdue], _FAILED, "{0.unverified}"),
)
# fmt: on


def find(trigger: Trigger, facts: RepairFacts) -> Transition | None:
    repair, power = facts.repair, facts.record.machine.power
    for row in TRANSITIONS:
        fits = row.trigger is trigger and repair.step in row.steps and repair.call in row.calls
        if fits and power in row.powers and all(condition(facts) for condition in row.when):
            return row
    return None


def fire(
    change: Change, trigger: Trigger, situation: Situation, answer: CallAnswer | None = None
) -> Change:
    """Take one transition. Returns the very same change if there is none to take."""
    record = change.record
    if record.repair is None:  # the machine was deleted meanwhile
        return change
    facts = RepairFacts(record, record.repair, situation, answer or CallAnswer())
    row = find(trigger, facts)
    if row is None:
        return change
    change = _move(change, row.to, row.reason.format(facts), facts)
    return row.effect(change, facts) if row.effect else change


def begin(change: Change, need: Need, now: float, *, drains: bool) -> Change:
    record = change.record
    steps = [step for step in STEPS[need.remedy] if drains or step is not RepairStep.DRAIN]
    repair = Repair(
        need,
        began=now,
        boot_id=record.boot_id,
        cards=record.cards,
        codes=tuple(fault.code for fault in record.faults),
        suspects=gpus.suspect_cards(record),
        started_at=record.machine.started_at,
        spoiled_work=has_work_spoiling_fault(record),
        step=steps[0],
        step_began=now,
        unannounced=record.refusal is not None and not need.order,
    )
    return change.set(repair=repair)


def advance(change: Change, situation: Situation) -> Change:
    """Go as far as what has been observed allows."""
    while (moved := fire(change, Trigger.OBSERVED, situation)) is not change:
        change = moved
    return change


def is_due(record: MachineRecord, situation: Situation) -> bool:
    """Whether the step's call, or its hook, should be made now if the limits allow."""
    assert record.repair
    return (
        find(Trigger.ALLOWED, RepairFacts(record, record.repair, situation, CallAnswer()))
        is not None
    )


def after_call(record: MachineRecord, answer: CallAnswer, situation: Situation) -> Change:
    trigger = Trigger.REJECTED if answer.failure else Trigger.ANSWERED
    return fire(Change(record), trigger, situation, answer)


def after_poll(
    record: MachineRecord, operation: Operation, situation: Situation, jitter: float
) -> Change:
    if operation.progress is OperationProgress.RUNNING:
        return Change(record)
    trigger = Trigger.OPERATION_FAILED if operation.failure else Trigger.OPERATION_DONE
    return fire(Change(record), trigger, situation, CallAnswer(None, operation.failure, jitter))


def abandon(change: Change) -> Change:
    return change.set(repair=None)


def note_boot(change: Change, booted_at: float) -> Change:
    """A boot that was found faulty before it ever answered must not pass for its successor."""
    repair = change.record.repair
    if repair and repair.boot_id is None and booted_at < repair.began and not repair.has_moved:
        return _set(change, boot_id=change.record.boot_id)
    return change


def retry_now(change: Change) -> Change:
    repair = change.record.repair
    if repair is None or (repair.failure and repair.failure.retry_after):
        return change
    return _set(change, retry_at=0)


def _move(
    change: Change,
    to: RepairStep | CallState | Target | RepairEnding,
    reason: str,
    facts: RepairFacts,
) -> Change:
    match to:
        case CallState():
            return _set(change, call=to)
        case RepairStep():
            return _enter(change, to, facts.now)
        case RepairEnding():
            return repair_effects.ended(change.set(repair=None), facts, to, reason)
        case Target.DROP:
            return change.set(repair=None)
    step, steps = facts.repair.step, STEPS[facts.repair.need.remedy]
    change = repair_effects.step_done(_announce(change) if step.action else change, facts, reason)
    if step is steps[-1]:
        return repair_effects.finished(change.set(repair=None), facts, reason)
    return _enter(change, steps[steps.index(step) + 1], facts.now)


def _enter(change: Change, step: RepairStep, now: float) -> Change:
    change = _set(change, step=step, step_began=now, token=None, failure=None, retry_at=0)
    # Verifying keeps the last call's state: it tells whether a start that we owe was accepted.
    return change if step is RepairStep.VERIFY else _set(change, call=CallState.NONE, tries=0)


def _announce(change: Change) -> Change:
    """Log a retry of a refused call, now that it has turned out otherwise."""
    repair = change.record.repair
    if repair is None or not repair.unannounced:
        return change
    change = _set(change.set(refusal=None), unannounced=False)
    return retries.started(retries.planned(change, repair.need, "repair"))


def _set(change: Change, **fields: Any) -> Change:
    assert change.record.repair
    return change.set(repair=replace(change.record.repair, **fields))

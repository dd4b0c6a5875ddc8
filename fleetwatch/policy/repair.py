"""The repair as a state machine. Nothing else changes a `Repair`.

Its state is a step, and where that step's call stands. `model.repair.STEPS` gives each remedy's
steps in order. TRANSITIONS, at the end of this file, holds every way out of a state: for a trigger,
the first row that fits the step, the call, the machine's power and all of the row's conditions is
taken. With no such row, the repair stays as it is. The conditions are in `repair_conditions`, and
what a transition means for the rest of the machine's record is in `repair_effects`.

A call can be made again, and a machine that goes off while it is verified is started again. Those
are the only cycles, and `retries.RETRY_LIMITS` bounds each.
"""

from collections.abc import Callable, Collection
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
from fleetwatch.policy.plan import DRILL_LAPSED, OFF
from fleetwatch.policy.repair_conditions import CallAnswer, RepairFacts
from fleetwatch.policy.retries import RETRY_LIMITS
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration


class Trigger(StrEnum):
    """What has just happened to a repair."""

    OBSERVED = "observed"  # the machine has been read or probed
    DRAINING = "draining"  # the same, but while its drain hook runs
    ALLOWED = "allowed"  # no guard blocks the step's call or hook
    ANSWERED = "answered"  # the cloud has taken the call, or the hook has ended
    REJECTED = "rejected"  # the call has failed, or got no answer
    OPERATION_DONE = "operation done"  # a poll shows that an accepted call has ended
    OPERATION_FAILED = "operation failed"


class Destination(Enum):
    """Where a transition leads, if not to a named step, call state or ending."""

    NEXT = "next"  # to the remedy's next step; after its last, the repair is over
    DROP = "drop"  # as if it had never begun: nothing is owed, and it counts as no attempt


Condition = Callable[[RepairFacts], bool]
Effect = Callable[[Change, RepairFacts], Change]


@dataclass(frozen=True, slots=True, kw_only=True)
class Transition:
    """One row of the table. A row that leaves out `steps`, `calls` or `powers` fits any."""

    on: Trigger = Trigger.OBSERVED
    steps: Collection[RepairStep] = tuple(RepairStep)
    calls: Collection[CallState] = tuple(CallState)
    powers: Collection[Power] = tuple(Power)
    when: Collection[Condition] = ()  # all must hold
    to: RepairStep | CallState | Destination | RepairEnding
    reason: str = ""  # for the log; {0} is the `RepairFacts`
    effect: Effect | None = None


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
        physical_host=record.physical_host,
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
    """Whether the step's call, or its hook, should be made now if the guards allow."""
    assert record.repair
    facts = RepairFacts(record, record.repair, situation, CallAnswer())
    return _find(Trigger.ALLOWED, facts) is not None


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


def fire(
    change: Change, trigger: Trigger, situation: Situation, answer: CallAnswer | None = None
) -> Change:
    """Take one transition. Returns the very same change if there is none to take."""
    record = change.record
    if record.repair is None:  # the machine was deleted meanwhile
        return change
    facts = RepairFacts(record, record.repair, situation, answer or CallAnswer())
    row = _find(trigger, facts)
    if row is None:
        return change
    change = _move(change, row.to, row.reason.format(facts), facts)
    return row.effect(change, facts) if row.effect else change


def abandon(change: Change) -> Change:
    """End the repair of a machine that is gone."""
    return change.set(repair=None)


def note_boot(change: Change, booted_at: float) -> Change:
    """Store the faulty boot's id if it first answers now, or it would be taken for the new boot."""
    repair = change.record.repair
    if repair and repair.boot_id is None and booted_at < repair.began and not repair.has_moved:
        return _set(change, boot_id=change.record.boot_id)
    return change


def retry_now(change: Change) -> Change:
    """End the wait before its next call, unless the cloud asked for that wait."""
    repair = change.record.repair
    if repair is None or (repair.failure and repair.failure.retry_after):
        return change
    return _set(change, retry_at=0)


def _find(trigger: Trigger, facts: RepairFacts) -> Transition | None:
    repair, power = facts.repair, facts.record.machine.power
    for row in TRANSITIONS:
        fits = row.on is trigger and repair.step in row.steps and repair.call in row.calls
        if fits and power in row.powers and all(condition(facts) for condition in row.when):
            return row
    return None


def _move(
    change: Change,
    to: RepairStep | CallState | Destination | RepairEnding,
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
        case Destination.DROP:
            return change.set(repair=None)
    step, steps = facts.repair.step, STEPS[facts.repair.need.remedy]
    change = repair_effects.step_done(_announce(change) if step.action else change, facts, reason)
    if step is steps[-1]:
        return repair_effects.finished(change.set(repair=None), facts, reason)
    return _enter(change, steps[steps.index(step) + 1], facts.now)


def _enter(change: Change, step: RepairStep, now: float) -> Change:
    change = _set(change, step=step, step_began=now, token=None, failure=None, retry_at=0)
    # VERIFY keeps the last call's state, which shows whether a start that we owe was accepted.
    return change if step is RepairStep.VERIFY else _set(change, call=CallState.NONE, tries=0)


def _announce(change: Change) -> Change:
    """Log the start of a repair that retried a refused call, now that it was not refused again."""
    repair = change.record.repair
    if repair is None or not repair.unannounced:
        return change
    change = _set(change.set(refusal=None), unannounced=False)
    return repair_effects.log_started(repair_effects.log_planned(change, repair.need, "repair"))


def _set(change: Change, **fields: Any) -> Change:
    assert change.record.repair
    return change.set(repair=replace(change.record.repair, **fields))


# Effects on the repair itself. Those on the rest of the record are in `repair_effects`.


def _sent(change: Change, facts: RepairFacts) -> Change:
    return _set(change, called_at=facts.now, token=None, tries=facts.repair.tries + 1)


def _accepted(change: Change, facts: RepairFacts) -> Change:
    change = _announce(change).set(refusal=None)
    return _set(change, called_at=facts.now, token=facts.answer.token)


def _unanswered(change: Change, facts: RepairFacts) -> Change:
    """The call got no answer. The power state will show whether it arrived."""
    assert facts.answer.failure
    change = repair_effects.log_failure(_announce(change), facts.repair, facts.answer.failure)
    return _set(change, failure=facts.answer.failure, called_at=facts.now)


def _rate_limited(change: Change, facts: RepairFacts) -> Change:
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
    message = f"it is still {facts.record.machine.power} after {duration(facts.call_timeout)}"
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
    if then_every and is_stuck and facts.is_out_of_tries():
        retry_at = max(retry_at, repair.called_at + then_every * (1 - facts.answer.jitter / 5))
    change = repair_effects.log_failure(change, repair, failure)
    return _set(change, token=None, failure=failure, retry_at=retry_at)


def _restarted(change: Change, facts: RepairFacts) -> Change:
    return _set(change, restarts=facts.repair.restarts + max(facts.repair.tries, 1))


_REBOOT_OR_REDEPLOY = (RepairStep.REBOOT, RepairStep.REDEPLOY)
_DISRUPTIVE_STEPS = (RepairStep.STOP, *_REBOOT_OR_REDEPLOY, RepairStep.REPLACE)
_OPENING_STEPS = (RepairStep.DRAIN, *_DISRUPTIVE_STEPS)
_STEPS_WITH_A_CALL = (*_DISRUPTIVE_STEPS, RepairStep.START)
_SENT_OR_ACCEPTED = (CallState.SENT, CallState.ACCEPTED)
_STOPPING_OR_STOPPED = (Power.STOPPING, Power.STOPPED)
_ON_HOST = (Power.RUNNING, Power.HALTED)
_NOT_OFF = tuple(power for power in Power if power not in OFF)

_WENT_OFF = "it went off by itself"
_REBOOTED = "it has rebooted by itself"
_WORSE = "a worse fault has shown: {0.worse_fault.message}"
_MODE_LOWERED = "{0.mode_block.reason}"
_STAYS_OFF = "it goes off again whenever it is started"
_NOT_STOPPED = "the stop never took effect"
_NOT_TAKEN = "{0.owner} has not taken it away"
_ON_ITS_HOST = "it is off, but still on its host"

# Each row reads: in this state, when these conditions hold, go there. A row with no `on` is tried
# whenever the machine has been read or probed.
# fmt: off
TRANSITIONS: tuple[Transition, ...] = (
    Transition(
        powers=[Power.RUNNING, Power.STOPPED],
        when=[RepairFacts.is_overruled],
        to=RepairEnding.CANCELLED, reason="{0.record.order.why_it_overrules}"),

    # Until its first call, a repair is cancelled as soon as the reason for it is gone.
    Transition(
        steps=_OPENING_STEPS,
        when=[RepairFacts.is_untouched, RepairFacts.runs_fleetwatch],
        to=RepairEnding.CANCELLED, reason="{0.own_machine}"),
    Transition(
        steps=_OPENING_STEPS,
        when=[RepairFacts.is_untouched, RepairFacts.is_wanted_on],
        to=RepairEnding.CANCELLED, reason="it should now keep running"),
    Transition(
        steps=_OPENING_STEPS,
        when=[RepairFacts.is_untouched, RepairFacts.drill_has_lapsed],
        to=RepairEnding.CANCELLED, reason=DRILL_LAPSED),
    Transition(
        steps=_OPENING_STEPS, powers=_STOPPING_OR_STOPPED,
        when=[RepairFacts.is_untouched],
        to=RepairEnding.CANCELLED, reason=_WENT_OFF),
    Transition(
        steps=_OPENING_STEPS, powers=[Power.HALTED],
        when=[RepairFacts.is_untouched, RepairFacts.has_no_order],
        to=RepairEnding.CANCELLED, reason=_WENT_OFF),
    Transition(
        steps=_OPENING_STEPS, powers=[Power.RUNNING],
        when=[RepairFacts.is_untouched, RepairFacts.has_rebooted],
        to=RepairEnding.CANCELLED, reason=_REBOOTED),
    Transition(
        steps=_OPENING_STEPS, powers=[Power.RUNNING],
        when=[RepairFacts.is_untouched, RepairFacts.is_automatic, RepairFacts.has_worse_fault],
        to=RepairEnding.CANCELLED, reason=_WORSE),
    Transition(
        steps=_OPENING_STEPS, powers=[Power.RUNNING],
        when=[RepairFacts.is_untouched, RepairFacts.is_automatic, RepairFacts.has_work_again],
        to=RepairEnding.CANCELLED, reason="work has begun on it, which survives this fault"),
    Transition(
        steps=_OPENING_STEPS, powers=[Power.RUNNING],
        when=[RepairFacts.is_untouched, RepairFacts.is_idle_stop_unwanted],
        to=RepairEnding.CANCELLED, reason="it is no longer to be stopped for idleness"),
    Transition(
        steps=_OPENING_STEPS, powers=[Power.RUNNING],
        when=[RepairFacts.is_untouched, RepairFacts.fault_is_gone],
        to=RepairEnding.CANCELLED, reason="the fault no longer shows"),

    # So is one that the mode no longer allows, unless a call is out or the machine is going off.
    Transition(
        steps=_OPENING_STEPS, powers=[Power.RUNNING],
        when=[RepairFacts.is_untouched, RepairFacts.mode_forbids_it],
        to=RepairEnding.CANCELLED, reason=_MODE_LOWERED),
    Transition(
        steps=[RepairStep.STOP], calls=[CallState.NONE], powers=[Power.RUNNING],
        when=[RepairFacts.mode_forbids_it],
        to=RepairEnding.CANCELLED, reason=_MODE_LOWERED, effect=repair_effects.stop_given_up),
    Transition(
        steps=(*_REBOOT_OR_REDEPLOY, RepairStep.REPLACE), calls=[CallState.NONE],
        powers=[Power.RUNNING],
        when=[RepairFacts.mode_forbids_it],
        to=RepairEnding.CANCELLED, reason=_MODE_LOWERED),

    # Drain. Whether the hook fails or not, the repair goes on.
    Transition(
        on=Trigger.ALLOWED, steps=[RepairStep.DRAIN], powers=[Power.RUNNING],
        to=CallState.SENT, effect=_sent),
    Transition(
        on=Trigger.DRAINING, steps=[RepairStep.DRAIN], calls=[CallState.SENT],
        powers=_STOPPING_OR_STOPPED,
        to=RepairEnding.CANCELLED, reason=_WENT_OFF),
    Transition(
        on=Trigger.DRAINING, steps=[RepairStep.DRAIN], calls=[CallState.SENT],
        powers=[Power.RUNNING],
        when=[RepairFacts.has_rebooted],
        to=RepairEnding.CANCELLED, reason=_REBOOTED),
    Transition(
        on=Trigger.DRAINING, steps=[RepairStep.DRAIN], calls=[CallState.SENT],
        powers=[Power.RUNNING],
        when=[RepairFacts.is_automatic, RepairFacts.has_worse_fault],
        to=RepairEnding.CANCELLED, reason=_WORSE),
    Transition(
        on=Trigger.DRAINING, steps=[RepairStep.DRAIN], calls=[CallState.SENT],
        powers=[Power.RUNNING],
        when=[RepairFacts.is_ordered, RepairFacts.has_worse_fault],
        to=Destination.NEXT),
    Transition(
        on=Trigger.ANSWERED, steps=[RepairStep.DRAIN],
        to=CallState.ACCEPTED),
    Transition(
        steps=[RepairStep.DRAIN], calls=[CallState.ACCEPTED],
        to=Destination.NEXT),
    Transition(
        steps=[RepairStep.DRAIN],
        when=[RepairFacts.is_out_of_tries],
        to=Destination.NEXT),
    Transition(
        steps=[RepairStep.DRAIN],
        when=[RepairFacts.has_no_drain],
        to=Destination.NEXT),
    Transition(
        steps=[RepairStep.DRAIN], powers=[Power.HALTED],
        to=Destination.NEXT),

    # A call is stored as sent before it goes out.
    Transition(
        on=Trigger.ALLOWED, steps=_DISRUPTIVE_STEPS, calls=[CallState.NONE],
        powers=[Power.RUNNING],
        when=[RepairFacts.may_retry, RepairFacts.has_grounds, RepairFacts.worker_has_ended],
        to=CallState.SENT, effect=_sent),
    Transition(
        on=Trigger.ALLOWED, steps=[RepairStep.STOP], calls=[CallState.NONE],
        powers=[Power.HALTED, Power.STOPPING],
        when=[RepairFacts.may_retry],
        to=CallState.SENT, effect=_sent),
    Transition(
        on=Trigger.ALLOWED, steps=[RepairStep.START], calls=[CallState.NONE], powers=OFF,
        when=[RepairFacts.may_retry],
        to=CallState.SENT, effect=_sent),
    Transition(
        on=Trigger.ALLOWED, steps=[RepairStep.START], calls=[CallState.NONE],
        powers=[Power.STARTING],
        when=[RepairFacts.may_retry, RepairFacts.was_overdue],
        to=CallState.SENT, effect=_sent),
    Transition(
        on=Trigger.ANSWERED, steps=_STEPS_WITH_A_CALL,
        to=CallState.ACCEPTED, effect=_accepted),
    Transition(
        on=Trigger.REJECTED, steps=_STEPS_WITH_A_CALL,
        when=[RepairFacts.is_uncertain],
        to=CallState.SENT, effect=_unanswered),
    Transition(
        on=Trigger.REJECTED, steps=_STEPS_WITH_A_CALL,
        when=[RepairFacts.must_go_on, RepairFacts.was_rate_limited],
        to=CallState.NONE, effect=_rate_limited),
    Transition(
        on=Trigger.REJECTED, steps=_STEPS_WITH_A_CALL,
        when=[RepairFacts.must_go_on],
        to=CallState.NONE, effect=_failed),
    Transition(
        on=Trigger.REJECTED, steps=_STEPS_WITH_A_CALL,
        to=Destination.DROP, effect=repair_effects.refused),
    Transition(
        on=Trigger.OPERATION_DONE, steps=_STEPS_WITH_A_CALL, calls=[CallState.ACCEPTED],
        to=CallState.ACCEPTED, effect=_finished),
    Transition(
        on=Trigger.OPERATION_FAILED, steps=_STEPS_WITH_A_CALL, calls=[CallState.ACCEPTED],
        to=CallState.NONE, effect=_failed),

    # Stop.
    Transition(
        steps=[RepairStep.STOP], powers=[Power.STOPPED],
        when=[RepairFacts.has_finished],
        to=Destination.NEXT, reason="it is off"),
    Transition(
        steps=[RepairStep.STOP], powers=[Power.STOPPED],
        when=[RepairFacts.step_is_overdue],
        to=Destination.NEXT, reason="it is off"),
    Transition(
        steps=[RepairStep.STOP], powers=[Power.RUNNING],
        when=[RepairFacts.was_started_by_another],
        to=RepairEnding.CANCELLED, reason="someone else has started it",
        effect=repair_effects.stop_overtaken),
    Transition(
        steps=[RepairStep.STOP], calls=_SENT_OR_ACCEPTED,
        when=[RepairFacts.awaits_eviction, RepairFacts.call_is_overdue],
        to=RepairEnding.FAILED, reason="the eviction never took effect",
        effect=repair_effects.stop_given_up),
    Transition(
        steps=[RepairStep.STOP], calls=_SENT_OR_ACCEPTED,
        when=[RepairFacts.call_is_overdue],
        to=CallState.NONE, effect=_overdue),
    Transition(
        steps=[RepairStep.STOP], calls=_SENT_OR_ACCEPTED, powers=_ON_HOST,
        when=[RepairFacts.had_no_effect],
        to=CallState.NONE, effect=_no_effect),
    Transition(
        steps=[RepairStep.STOP], calls=[CallState.NONE], powers=[Power.HALTED],
        when=[RepairFacts.is_out_of_tries, RepairFacts.is_to_start_again],
        to=Destination.NEXT, reason=_ON_ITS_HOST),
    Transition(
        steps=[RepairStep.STOP], calls=[CallState.NONE], powers=[Power.HALTED],
        when=[RepairFacts.is_touched, RepairFacts.stop_is_needless, RepairFacts.is_to_start_again],
        to=Destination.NEXT, reason=_ON_ITS_HOST),
    Transition(
        steps=[RepairStep.STOP], calls=[CallState.NONE], powers=_ON_HOST,
        when=[RepairFacts.is_out_of_tries, RepairFacts.may_retry],
        to=RepairEnding.FAILED, reason=_NOT_STOPPED, effect=repair_effects.stop_given_up),
    Transition(
        steps=[RepairStep.STOP], calls=[CallState.NONE], powers=_ON_HOST,
        when=[RepairFacts.is_touched, RepairFacts.stop_is_needless, RepairFacts.may_retry],
        to=RepairEnding.FAILED, reason=_NOT_STOPPED, effect=repair_effects.stop_given_up),

    # Start.
    Transition(
        steps=[RepairStep.START], calls=[CallState.NONE], powers=[Power.RUNNING],
        when=[RepairFacts.is_not_owed],
        to=RepairEnding.CANCELLED, reason="someone else started it"),
    Transition(
        steps=[RepairStep.START], calls=[CallState.SENT], powers=[Power.RUNNING],
        when=[RepairFacts.cloud_shows_new_start],
        to=CallState.ACCEPTED),
    Transition(
        steps=[RepairStep.START], powers=[Power.RUNNING],
        to=Destination.NEXT, reason="it is running"),
    Transition(
        steps=[RepairStep.START], calls=[CallState.ACCEPTED], powers=OFF,
        when=[RepairFacts.had_no_effect, RepairFacts.halted_itself, RepairFacts.keeps_going_off],
        to=RepairEnding.FAILED, reason=_STAYS_OFF, effect=repair_effects.stays_off),
    Transition(
        steps=[RepairStep.START], calls=_SENT_OR_ACCEPTED,
        when=[RepairFacts.call_is_overdue],
        to=CallState.NONE, effect=_overdue),
    Transition(
        steps=[RepairStep.START], calls=_SENT_OR_ACCEPTED, powers=OFF,
        when=[RepairFacts.had_no_effect],
        to=CallState.NONE, effect=_no_effect),
    Transition(
        steps=[RepairStep.START], calls=[CallState.NONE],
        when=[RepairFacts.is_owed, RepairFacts.a_person_stopped_it],
        to=RepairEnding.CANCELLED, reason="{0.why_off}",
        effect=repair_effects.start_no_longer_owed),
    Transition(
        steps=[RepairStep.START], calls=[CallState.NONE],
        when=[RepairFacts.is_not_owed, RepairFacts.is_deselected],
        to=RepairEnding.CANCELLED, reason="the fleet no longer selects it"),
    Transition(
        steps=[RepairStep.START], calls=[CallState.NONE],
        when=[RepairFacts.is_not_owed, RepairFacts.is_to_stay_off],
        to=RepairEnding.CANCELLED, reason="{0.why_off}"),

    # Reboot and redeploy.
    Transition(
        steps=_REBOOT_OR_REDEPLOY, calls=[CallState.ACCEPTED],
        when=[RepairFacts.has_finished],
        to=Destination.NEXT, reason="the cloud has accepted the request",
        effect=repair_effects.boot_awaited),
    Transition(
        steps=_REBOOT_OR_REDEPLOY,
        when=[RepairFacts.is_out_of_tries, RepairFacts.is_past_waiting],
        to=RepairStep.VERIFY, effect=repair_effects.boot_awaited),

    # Replace. It succeeds when the machine is gone, and a vacancy then tracks the successor.
    Transition(
        steps=[RepairStep.REPLACE],
        when=[RepairFacts.is_touched, RepairFacts.step_is_overdue],
        to=RepairEnding.FAILED, reason=_NOT_TAKEN),
    Transition(
        steps=[RepairStep.REPLACE], calls=[CallState.NONE],
        when=[RepairFacts.is_out_of_tries],
        to=RepairEnding.FAILED, reason=_NOT_TAKEN),
    Transition(
        steps=[RepairStep.REPLACE], calls=[CallState.NONE],
        when=[RepairFacts.is_touched, RepairFacts.is_fit],
        to=RepairEnding.FAILED, reason=_NOT_TAKEN),
    Transition(
        steps=[RepairStep.REPLACE], calls=[CallState.SENT],
        when=[RepairFacts.had_no_effect],
        to=CallState.NONE, effect=_no_effect),

    # Verify.
    Transition(
        steps=[RepairStep.VERIFY], powers=OFF,
        when=[RepairFacts.is_off_for_sure, RepairFacts.start_was_undone,
              RepairFacts.keeps_going_off],
        to=RepairEnding.FAILED, reason=_STAYS_OFF, effect=repair_effects.stays_off),
    Transition(
        steps=[RepairStep.VERIFY], powers=OFF,
        when=[RepairFacts.is_off_for_sure, RepairFacts.start_was_undone],
        to=RepairStep.START, effect=_restarted),
    Transition(
        steps=[RepairStep.VERIFY], powers=OFF,
        when=[RepairFacts.is_off_for_sure, RepairFacts.redeploy_left_it_off],
        to=RepairEnding.FAILED, reason="the redeploy left it off",
        effect=repair_effects.start_owed),
    Transition(
        steps=[RepairStep.VERIFY], powers=OFF,
        when=[RepairFacts.is_off_for_sure, RepairFacts.was_stopped_by_another],
        to=RepairEnding.CANCELLED, reason="it went off before it could be probed"),
    Transition(
        steps=[RepairStep.VERIFY], powers=[Power.RUNNING],
        when=[RepairFacts.has_new_boot, RepairFacts.is_fit],
        to=RepairEnding.SUCCEEDED, reason="it is fit for work after {0.took}"),
    Transition(
        steps=[RepairStep.VERIFY], powers=[Power.RUNNING],
        when=[RepairFacts.has_new_boot, RepairFacts.is_faulty],
        to=RepairEnding.FAILED, reason="still faulty: {0.record.faults[0].message}"),
    Transition(
        steps=[RepairStep.VERIFY], powers=_NOT_OFF,
        when=[RepairFacts.boot_is_overdue],
        to=RepairEnding.FAILED, reason="{0.unverified}"),
)
# fmt: on

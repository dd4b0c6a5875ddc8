"""When the user's hooks are due, and what their results mean."""

from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.events import Change, Entry
from fleetwatch.model.health import Urgency
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord, PendingReady, RestartCheck
from fleetwatch.model.repair import Block, BlockCode, Need, Remedy, RepairStep
from fleetwatch.policy import cordons, guards, plan, retries, slurm
from fleetwatch.policy import repair as repairs
from fleetwatch.policy.findings import has_work_spoiling_fault
from fleetwatch.policy.situation import Situation

# Seconds for which an answer of `restart_if` allows a call. One that forbids it lasts an interval.
_ANSWER_LASTS = 15


def outside_repairs(change: Change, situation: Situation) -> Change:
    """Drain ahead of an eviction, and run `ready` on a machine that is fit for work."""
    record, fleet = change.record, situation.fleet
    unready, evicting = record.unready, record.faces_eviction
    ordered = unready is not None and unready.ordered and not evicting
    withheld = guards.check_hold(record, situation) or guards.check_observe_mode(situation, ordered)
    if withheld or situation.overlapping_fleets or (situation.orders_only and not ordered):
        return change
    if evicting:
        due = fleet.drain and not (is_drained_now(record) or record.machine.is_windows)
        return drain(change, for_notice=True) if due else change
    if unready is None or not record.is_fit:
        return change
    if not fleet.ready or record.machine.is_windows:
        # With no hook to undo a drain, only a new boot does.
        return change if is_drained_now(record) else change.set(unready=None)
    return replace(change, hook=Hook.READY) if situation.now >= unready.retry_at else change


def drain_if_spoiling(change: Change, situation: Situation) -> Change:
    """Drain a machine that can do no useful work at once, even while its repair is blocked."""
    record, fleet = change.record, situation.fleet
    waits = record.block and not (record.repair or change.hook or situation.orders_only)
    if not (waits and has_work_spoiling_fault(record) and can_drain(record, fleet)):
        return change
    if record.unready and is_drained_now(record) and not record.unready.drains_left:
        return change
    is_another_controllers = record.machine.owner and not plan.allowed_actions(
        record.machine, fleet
    )
    withheld = (
        guards.check_hold(record, situation)
        or guards.check_may_repair(situation)
        or situation.overlapping_fleets
        or slurm.is_left_to_power_saving(record, fleet)
    )
    return change if withheld or is_another_controllers else drain(change)


def drain(change: Change, *, ordered: bool = False, for_notice: bool = False) -> Change:
    """Ask for `drain`. A `ready` is owed from now on, since even a failed drain may take effect."""
    record, tries = change.record, retries.RETRY_LIMITS[RepairStep.DRAIN].tries
    if record.unready and is_drained_now(record):
        tries = record.unready.drains_left
    unready = PendingReady(
        drained=True,
        drained_boot=record.boot_id,
        drains_left=max(tries - 1, 0),
        for_notice=for_notice,
        ordered=ordered,
    )
    return replace(change.set(unready=unready), hook=Hook.DRAIN)


def can_drain(record: MachineRecord, fleet: Fleet) -> bool:
    machine = record.machine
    is_up = machine.power is Power.RUNNING and not record.is_unreachable
    return bool(fleet.drain) and is_up and not machine.is_windows


def is_drained_now(record: MachineRecord) -> bool:
    """Whether the machine's current boot has been drained."""
    unready = record.unready
    return bool(unready and unready.drained and unready.drained_boot == record.boot_id)


def check_restart_if(
    record: MachineRecord, need: Need, situation: Situation
) -> Hook | Block | None:
    """Return the hook if it must run first, a block if it said no, or None to go ahead."""
    if need.is_idle_stop and situation.fleet.restart_if:
        # Any answer but a no has already ended the need. The no must be recent.
        is_recent = record.consent and situation.now < record.consent.at + _ANSWER_LASTS
        return None if is_recent else Hook.RESTART_IF
    if need.remedy is not Remedy.START or need.order or not situation.fleet.restart_if:
        return None
    consent = record.consent
    lasts = _ANSWER_LASTS if consent and consent.given else situation.fleet.interval
    if consent is None or situation.now >= consent.at + lasts:
        return Hook.RESTART_IF
    return None if consent.given else Block(BlockCode.RESTART_IF, "restart_if said no")


def while_running(record: MachineRecord, hook: Hook, situation: Situation) -> Change:
    """Update the record after a probe that was made while a hook runs on the guest."""
    if record.unready and _ends_ready(record, hook):
        # The interrupted `ready` may have partly undone the drain, so another drain is needed.
        return Change(record).set(unready=replace(record.unready, drained_boot=None))
    need = None if record.repair else plan.find_need(record, situation.fleet, situation.now)
    if need and guards.check_before_repair(record, need, situation) is None:
        return Change(record).set(block=None)  # its repair now waits only for this hook
    return repairs.fire(Change(record), repairs.Trigger.DRAINING, situation)


def is_still_awaited(hook: Hook, before: MachineRecord, record: MachineRecord) -> bool:
    """Whether to go on waiting for a hook on the guest. `before` is from when it began."""
    has_moved_on = (record.repair and record.repair.step) != (before.repair and before.repair.step)
    return not (record.departed or has_moved_on or _ends_ready(record, hook))


def _ends_ready(record: MachineRecord, hook: Hook) -> bool:
    """A fault that cannot wait cuts `ready` short."""
    return hook is Hook.READY and record.urgency is Urgency.NOW


def hook_context(record: MachineRecord, hook: Hook) -> Entry:
    """The health and repair details that a hook gets, besides the machine's description."""
    need = record.repair.need if record.repair else None
    fault = plan.first_fault(record)
    worst = fault or (record.findings[0] if record.findings else None)
    facts: Entry = {
        "verdict": record.verdict,
        "urgency": record.urgency,
        "fault": fault and fault.code,
        "finding": fault and fault.message,
        "remedy": need and need.remedy,
        "code": need.code if need else worst and worst.code,
        "reason": need.reason if need else worst and worst.message,
    }
    if (cordon := record.cordon) and hook is Hook.CORDON:
        facts |= {"urgency": cordon.urgency, "code": cordon.code, "reason": cordon.reason}
    if hook in (Hook.CORDON, Hook.UNCORDON):
        facts |= slurm.hook_facts(record)
    return facts


def after_hook(
    record: MachineRecord, hook: Hook, result: HookResult, situation: Situation
) -> Change:
    """Apply a hook's result. A repeat of the last `restart_if` or failed `ready` is not logged."""
    if hook in (Hook.CORDON, Hook.UNCORDON):
        return cordons.after_hook(record, hook, result, situation)
    change, unready = Change(record), record.unready
    if hook is Hook.RESTART_IF:
        answer = RestartCheck(result.succeeded, situation.now, result.status not in (0, 1))
        change = change.set(consent=answer)
        if record.consent and replace(record.consent, at=answer.at) == answer:
            return change
    elif hook is Hook.DRAIN:
        if unready and result.succeeded:
            change = change.set(unready=replace(unready, drains_left=0))
        if record.repair and record.repair.step is RepairStep.DRAIN:
            change = repairs.fire(change, repairs.Trigger.ANSWERED, situation)
    elif result.succeeded:  # this branch and the next are for `ready`
        change = change.set(unready=None)
    elif unready:
        tries = unready.tries + 1
        retry_at = situation.now + retries.retry_delay(tries)
        change = change.set(
            unready=replace(unready, tries=tries, retry_at=retry_at, failure=result.summary)
        )
        if unready.failure == result.summary:
            return change
    return change.log(*describe_result(hook, result), hook=hook, evidence=evidence_of(result))


def describe_result(hook: Hook, result: HookResult) -> tuple[str, str]:
    """The event's name and reason."""
    return f"hook.{'succeeded' if result.succeeded else 'failed'}", f"{hook} {result.summary}"


def evidence_of(result: HookResult) -> dict[str, object]:
    return {"status": result.status, "output": result.output}

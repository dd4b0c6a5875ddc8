"""The one entry point for deciding what to do next with a machine.

`plan` says what it needs, `guards` whether that may be done, and `repair` which step is next. The
result is a `Change`. The engine stores it, and only then makes its call or runs its hook.
"""

from dataclasses import replace

from fleetwatch.model.events import Change
from fleetwatch.model.hooks import Hook
from fleetwatch.model.idleness import IDLE, IdleStop
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.machine_record import MachineRecord, PendingReady
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import Block, BlockCode, Need, Remedy, Repair
from fleetwatch.policy import (
    approvals,
    causes,
    cordons,
    guards,
    hooks,
    on_idle,
    plan,
    repair_effects,
)
from fleetwatch.policy import repair as repairs
from fleetwatch.policy.situation import Situation


def decide(record: MachineRecord, situation: Situation) -> Change:
    """A repair under way comes first, then a person's order, then what we judge it to need."""
    change = Change(record)
    if record.repair:
        change = repairs.advance(change, situation)
        repair = change.record.repair
        return _continue(change, repair, situation) if repair else change
    if not record.order:
        change = approvals.review(change, situation)
    change = cordons.outside_repairs(change, situation)
    if change.hook:
        return change
    if record.order:
        return hooks.drain_if_spoiling(_obey(change, record.order, situation), situation)

    if change.record.approval or not situation.orders_only:
        change = _act_on_need(change, situation)
    if change.record.repair or change.hook:
        return change
    return hooks.outside_repairs(change, situation)


def _act_on_need(change: Change, situation: Situation) -> Change:
    fleet, machine = situation.fleet, change.record.machine
    # Restart mode parks nothing, but may have to unpark what a higher mode has parked.
    reviews_parking = fleet.mode.may_repair or (fleet.mode.acts and change.record.is_fit)
    if reviews_parking and not guards.check_hold(change.record, situation):
        change = plan.review_parking(change, fleet, situation.now)
    need = plan.find_need(change.record, fleet, situation.now)
    if need is None:
        if on_idle.is_restart_if_due(change.record, situation):
            return replace(change, hook=Hook.RESTART_IF)
        if on_idle.is_answer_outdated(change.record, situation):
            change = change.set(consent=None)
        need = on_idle.find_need(change.record, situation)
    # A machine that the fleet no longer selects stays with us only for a start that we owe it.
    if need is None or not (need.remedy is Remedy.RESUME or fleet.selects(machine)):
        return change.set(block=None, refusal=None)
    return hooks.drain_if_spoiling(_begin(change, need, situation), situation)


def _obey(change: Change, order: Order, situation: Situation) -> Change:
    if order.drill and situation.now > order.drill.begin_by:
        return plan.fail_order(change, order, plan.DRILL_LAPSED)
    settled = plan.settle_order(change, order, situation.fleet)
    if settled.record.order is None and (situation.cloud_failure or not situation.fresh):
        return change  # a listing alone never ends an order
    change = settled
    record, need = change.record, plan.need_for_order(order, change.record, situation.fleet)
    power = record.machine.power
    if record.order is None or power not in (Power.RUNNING, *plan.OFF):
        return change
    if order.kind is OrderKind.DOWN and power is Power.STOPPED:
        reason = "the cloud will start it again by itself; a running fleetwatch then stops it"
        return _blocked(change, need, Block(BlockCode.COMES_BACK, reason))
    if block := guards.check_forbidden(record, need, situation):
        return plan.fail_order(change, order, block.reason)
    return _begin(change, need, situation)


def _begin(change: Change, need: Need, situation: Situation) -> Change:
    record, now = change.record, situation.now
    # Until every machine has been probed once, the counts cannot show a storm or a full limit.
    is_too_early = need.remedy.is_limited and not need.order and situation.first_round_at is None
    block = guards.check_before_repair(record, need, situation)
    if is_too_early and (block is None or block.code.is_queued):
        return change
    obstacle = block or hooks.check_restart_if(record, need, situation)
    if obstacle or not situation.fresh:
        return _wait(change, need, obstacle)

    drains = hooks.can_drain(record, situation.fleet) and not hooks.is_drained_now(record)
    change = repairs.begin(change, need, now, drains=drains)
    if record.idle_wait and record.idle_wait.has_worker and not record.is_drained:
        # Ending the worker takes the machine out of work, even if other work then delays the
        # repair.
        change = change.set(unready=PendingReady(drained=True))
    if need.order:
        change = change.set(down=False)
    elif need.remedy is Remedy.START and need.code != IDLE and not plan.may_be_evicted(record):
        change = change.set(restarts=(*plan.recent_restarts(record, now), now))
    if need.order or record.refusal is None:
        change = repair_effects.log_planned(change, need, "order" if need.order else "repair")
    return _intend(change, situation) if repairs.is_due(change.record, situation) else change


def _continue(change: Change, repair: Repair, situation: Situation) -> Change:
    record = change.record
    if not repairs.is_due(record, situation):
        return change.set(block=None)
    block = guards.check_before_step(record, repair.step.action, situation)
    obstacle = block or hooks.check_restart_if(record, repair.need, situation)
    if obstacle or not situation.fresh:
        return _wait(change, repair.need, obstacle)
    return _intend(change, situation)


def _wait(change: Change, need: Need, obstacle: Block | Hook | None) -> Change:
    """Make no call yet: a guard blocks it, a hook must run first, or a fresh read is due."""
    if isinstance(obstacle, Block):
        return _blocked(change, need, obstacle)
    block = change.record.block
    if block and block.code.is_queued:
        change = change.set(block=None)  # its turn has come, so it leaves the queue
    return replace(change, hook=obstacle)


def _blocked(change: Change, need: Need, block: Block) -> Change:
    """Store the block, and log it once."""
    if block.code is BlockCode.CONFIRMING:
        return change
    logged, repair = change.record.block, change.record.repair
    change = change.set(block=block)
    if logged and logged.code == block.code:
        return change
    if block.code is BlockCode.OBSERVE and not repair:
        return repair_effects.log_planned(change, need, "observe")
    if block.code in (BlockCode.REFUSED, BlockCode.PARKED):
        return change  # action.failed or machine.parked has already reported it
    return change.log(
        "action.blocked",
        block.reason,
        action=(repair and repair.step.action) or need.remedy.actions[0],
        remedy=need.remedy,
        urgency=need.urgency,
        code=block.code,
        evidence={**need.evidence, "need": need.reason},
    )


def _intend(change: Change, situation: Situation) -> Change:
    """Mark the step's call or hook as sent, and ask the engine for it."""
    repair, now = change.record.repair, situation.now
    assert repair
    change = cordons.before_step(change.set(block=None), situation)
    if change.hook:
        return change
    change = repairs.fire(change, repairs.Trigger.ALLOWED, situation)
    action = repair.step.action
    if action is None:
        return hooks.drain(change, ordered=repair.need.order is not None)
    # A start can be tried for hours. The log gets its changes of state, not each try.
    if not repair.unannounced and (repair.tries == 0 or action is not Action.START):
        change = repair_effects.log_started(change)
    if action is Action.REDEPLOY and change.record.machine.ephemeral:
        change = change.set(new_key_until=now + causes.NEW_HOST_KEY_WINDOW)
    if repair.need.remedy is Remedy.DOWN:
        change = change.set(parking=None)
    if repair.need.is_idle_stop:
        change = change.set(idle_stop=IdleStop(repair.began, bool(situation.fleet.restart_if)))
    return replace(change, call=action)


def clear_retry_delays(record: MachineRecord) -> Change:
    """On a new run, retry once without delay: the user may have just fixed the cause."""
    change, refusal = repairs.retry_now(Change(record)), record.refusal
    if refusal and not refusal.failure.retry_after:
        change = change.set(refusal=replace(refusal, retry_at=0))
    if record.unready:
        change = change.set(unready=replace(record.unready, retry_at=0))
    if record.cordon:
        change = change.set(cordon=replace(record.cordon, retry_at=0))
    if record.consent:
        change = change.set(consent=replace(record.consent, at=0))
    return change

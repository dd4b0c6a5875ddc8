"""The one entry point for "what now?": plan, limit, and state the intent."""

from dataclasses import replace

from fleetwatch.model.event import Change
from fleetwatch.model.machine import Action
from fleetwatch.model.record import Block, Record
from fleetwatch.model.repair import STEPS, Call, Need, Remedy, Repair
from fleetwatch.policy import limit, plan, steps
from fleetwatch.policy.limit import Situation


def decide(record: Record, situation: Situation) -> Change:
    if record.repair is None:
        return _begin(Change(record), situation)
    change = steps.advance(Change(record), situation)
    repair = change.record.repair
    return _continue(change, repair, situation) if repair else change


def _begin(change: Change, situation: Situation) -> Change:
    record, now = change.record, situation.now
    need = plan.need(record, situation.fleet)
    if need is None:
        return change.set(block=None, refusal=None)
    first = STEPS[need.remedy][0]
    assert first.action
    if block := limit.on_beginning(record, need, situation):
        return _blocked(change, need, first.action, block)
    if not situation.fresh or not (situation.surveyed or need.remedy is Remedy.START):
        return change
    repair = Repair(need, now, record.boot_id, record.cards, step=first, step_began=now)
    change = _planned(change, need, first.action, situation.fleet.mode)
    return _intend(change.set(repair=repair), first.action, now)


def _continue(change: Change, repair: Repair, situation: Situation) -> Change:
    action = steps.call_due(change.record, situation.now)
    if action is None:
        return change.set(block=None)
    if block := limit.on_continuing(change.record, action, situation):
        return _blocked(change, repair.need, action, block)
    return _intend(change, action, situation.now) if situation.fresh else change


def _planned(change: Change, need: Need, action: Action, mode: str) -> Change:
    return change.log(
        "action.planned",
        need.reason,
        action=action,
        remedy=need.remedy,
        code=need.code,
        evidence={**need.evidence, "mode": mode},
    )


def _blocked(change: Change, need: Need, action: Action, block: Block) -> Change:
    said = change.record.block
    if said and said.code == block.code:
        return change
    change = change.set(block=block)
    if block.code == "observe" and not change.record.repair:
        return _planned(change, need, action, "observe")
    if block.code == "refused":
        return change  # action.failed has said it
    return change.log(
        "action.blocked",
        block.reason,
        action=action,
        remedy=need.remedy,
        code=block.code,
        evidence={**need.evidence, "need": need.reason},
    )


def _intend(change: Change, action: Action, now: float) -> Change:
    repair = change.record.repair
    assert repair
    change = change.set(block=None).set_repair(
        call=Call.SENT, called_at=now, token=None, tries=repair.tries + 1
    )
    # A start can be tried for hours. The log gets its changes of state, not each try.
    if repair.tries == 0 or action is not Action.START:
        need = repair.need
        owed = action is Action.START and repair.owes_start
        change = change.log(
            "action.started",
            "fleetwatch stopped it to reach new hardware" if owed else need.reason,
            action=action,
            remedy=need.remedy,
            code=need.code,
            evidence=need.evidence,
        )
    return replace(change, call=action)

"""When a machine is cordoned and uncordoned, and what those hooks' results mean.

The `Cordon` is stored before the hook runs, and only an `uncordon` that succeeds removes it. So a
machine is owed its uncordon as it is owed a start: whatever dies, and whether or not it is
repaired.
"""

from dataclasses import replace

from fleetwatch.model.cordons import STILL_WORKING, Cordon, CordonStage
from fleetwatch.model.events import Change
from fleetwatch.model.health import Urgency
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Need
from fleetwatch.model.slurm import SlurmHookResult
from fleetwatch.policy import guards, idle, idleness, plan, retries, slurm
from fleetwatch.policy.findings import spoils_work
from fleetwatch.policy.situation import Situation

_DONE_LASTS = 60  # after this long, a repair asks again before it begins
_FIRST_RETRY = 15


def outside_repairs(change: Change, situation: Situation) -> Change:
    """Ask for `cordon` or `uncordon`, if one is due on a machine that has no repair under way."""
    record, fleet = change.record, situation.fleet
    cordon = record.cordon
    if not (cordon or fleet.has_cordon) or guards.check_hold(record, situation):
        return change
    if cordon and is_ready_to_return(record):
        return _uncordon(change, cordon, situation)
    if cordon and cordon.delays_repair and not fleet.has_cordon:
        return change.set(cordon=replace(cordon, stage=CordonStage.DONE))  # nobody is left to ask
    is_ours = fleet.selects(record.machine) and not situation.overlapping_fleets
    is_asked_for = record.approval or not situation.orders_only
    if not is_asked_for or not (is_ours and _can_cordon(record, situation)):
        return change
    wanted = (
        _for_spoiled_work(record, situation)
        or _for_outage(record, situation)
        or _for_notice(record, situation)
        or _for_idle_fault(record, situation)
    )
    return _cordon(change, wanted, situation) if wanted else change


def before_step(change: Change, situation: Situation) -> Change:
    """Ask for `cordon` before a repair or an order first drains or calls."""
    repair, cordon = change.record.repair, change.record.cordon
    assert repair
    need = repair.need
    if repair.has_touched or not _can_cordon(change.record, situation):
        return change
    ordered = bool(need.order or change.record.approval)
    if cordon and ordered:
        change = change.set(cordon=replace(cordon, ordered=True))
    if need.urgency is Urgency.IDLE:
        return change  # it began only because `cordon` said that the work had ended
    if need.is_idle_stop:  # a job may hold the machine, and use none of its GPUs
        is_free = cordon and cordon.stage is CordonStage.DONE and cordon.answered_at >= repair.began
        wanted = _for_need(need, Urgency.IDLE)
        return change if is_free else _run(change, Hook.CORDON, wanted, situation)
    if cordon and cordon.urgency is Urgency.NOW and cordon.stage is CordonStage.FAILED:
        return change  # it has been tried, and no result delays the repair
    wanted = replace(_for_need(need, Urgency.NOW), ordered=ordered)
    is_running = change.record.machine.power is Power.RUNNING
    if cordon and is_running and 0 < cordon.answered_at <= repair.began - _DONE_LASTS:
        # While the repair waited, as for approval, someone may have given the machine work again.
        wanted = replace(wanted, for_repair=cordon.for_repair or wanted.for_repair)
        return _run(change, Hook.CORDON, wanted, situation)
    return _cordon(change, wanted, situation)


def is_ready_to_return(record: MachineRecord) -> bool:
    """Whether a probe has found the machine fit, and nothing but its cordon keeps it from work."""
    was_probed = not any(finding.is_ssh_failure for finding in record.findings or ())
    is_leaving = record.faces_eviction or record.order or record.down or record.undone_stop
    return record.is_fit and was_probed and not (is_leaving or record.repair or record.unready)


def _can_cordon(record: MachineRecord, situation: Situation) -> bool:
    fleet = situation.fleet
    is_slurms = slurm.is_left_to_power_saving(record, fleet)
    return fleet.has_cordon and not (is_slurms or slurm.awaits_first_reading(record, situation))


# The reasons for a cordon. Each returns the one that the machine should have, or None.


def _for_spoiled_work(record: MachineRecord, situation: Situation) -> Cordon | None:
    """It does no useful work, so it needs no slot, whatever its repair waits for."""
    fault = next(filter(spoils_work, record.faults), None)
    if fault is None or guards.check_may_repair(situation):
        return None
    if record.machine.owner and not plan.allowed_actions(record.machine, situation.fleet):
        return None
    return Cordon(Urgency.NOW, fault.code, fault.message, for_repair=True)


def _for_outage(record: MachineRecord, situation: Situation) -> Cordon | None:
    """Its next boot must get no work until a probe has judged it."""
    if record.machine.power not in plan.OFF or record.order or not situation.fresh:
        return None
    if guards.check_observe_mode(situation):
        return None
    if need := plan.find_need(record, situation.fleet, situation.now):
        return _for_need(need, Urgency.NOW)
    is_evicted = record.outage is not None and record.outage.cause is StopCause.EVICTED
    return Cordon(Urgency.NOW, "evicted", "it was evicted") if is_evicted else None


def _for_notice(record: MachineRecord, situation: Situation) -> Cordon | None:
    """Its work may use the time that is left, and the notice may be withdrawn."""
    if record.cordon or not record.faces_eviction or guards.check_observe_mode(situation):
        return None
    return Cordon(Urgency.IDLE, "notice.eviction", "it has been given notice of eviction")


def _for_idle_fault(record: MachineRecord, situation: Situation) -> Cordon | None:
    """It can still work, so it is cordoned only if that work is all that delays its repair."""
    if record.urgency is not Urgency.IDLE or record.order or situation.first_round_at is None:
        return None
    need = plan.find_need(record, situation.fleet, situation.now)
    if need is None or not need.remedy.is_limited:
        return None
    if situation.peers.jobs.get(record.machine.id) == "all":
        return None  # such a job is never ended for this fault, so the slot would be wasted
    block = guards.check_before_repair(record, need, situation, waits_for_work=False)
    if situation.fresh and not block:
        is_out_of_time = idle.has_outlasted_max_wait(record, situation)
        return _for_need(need, Urgency.NOW if is_out_of_time else Urgency.IDLE)
    is_waiting = record.cordon is not None and record.cordon.delays_repair
    keeps_asking = is_waiting and not guards.check_may_repair(situation)
    return _for_need(need, Urgency.IDLE) if keeps_asking else None


def _for_need(need: Need, urgency: Urgency) -> Cordon:
    return Cordon(urgency, need.code, need.reason, for_repair=need.remedy.is_limited)


# Running the hooks


def _cordon(change: Change, wanted: Cordon, situation: Situation) -> Change:
    """Ask for `cordon`, unless its last answer still stands."""
    cordon = change.record.cordon
    if cordon is None or cordon.stage is CordonStage.LIFTING:
        return _run(change, Hook.CORDON, wanted, situation)
    for_repair = cordon.for_repair or wanted.for_repair
    if cordon.urgency is not wanted.urgency:
        return _run(change, Hook.CORDON, replace(wanted, for_repair=for_repair), situation)
    if not _is_answer_old(change.record, cordon, situation):
        return change
    stage = CordonStage.ASKED if cordon.stage is CordonStage.DONE else cordon.stage
    return _run(change, Hook.CORDON, replace(cordon, stage=stage, for_repair=for_repair), situation)


def _is_answer_old(record: MachineRecord, cordon: Cordon, situation: Situation) -> bool:
    if cordon.stage in (CordonStage.ASKED, CordonStage.FAILED):
        return situation.now >= cordon.retry_at
    if cordon.urgency is Urgency.NOW:
        return False
    if cordon.stage is CordonStage.WORKING:
        if node := slurm.node_of(record, situation.fleet):  # all nodes are read each interval
            is_unchanged = node.has_jobs and node.is_out_of_service
            return not is_unchanged and situation.now >= cordon.retry_at
        return situation.now >= cordon.retry_at
    # Someone may have given the machine work again since then.
    return idle.is_due(record) and situation.now >= cordon.answered_at + _DONE_LASTS


def _uncordon(change: Change, cordon: Cordon, situation: Situation) -> Change:
    withheld = guards.check_observe_mode(situation, cordon.ordered)
    if withheld or not situation.fleet.has_uncordon:
        return change
    if cordon.stage is not CordonStage.LIFTING:
        cordon = replace(cordon, stage=CordonStage.LIFTING, tries=0, retry_at=0, failure=None)
    is_due = situation.now >= cordon.retry_at
    return _run(change, Hook.UNCORDON, cordon, situation) if is_due else change


def _run(change: Change, hook: Hook, cordon: Cordon, situation: Situation) -> Change:
    """Count the try before it is made, so that one which never ends is not repeated at once."""
    tries = cordon.tries + 1
    cordon = replace(cordon, tries=tries, retry_at=_retry_at(tries, situation))
    return replace(change.set(cordon=cordon), hook=hook)


def _retry_at(tries: int, situation: Situation) -> float:
    return situation.now + retries.retry_delay(tries, min(_FIRST_RETRY, situation.fleet.interval))


def after_hook(
    record: MachineRecord, hook: Hook, result: HookResult, situation: Situation
) -> Change:
    """Apply the result of `cordon` or `uncordon`. A repeat of the last one is not logged."""
    before, now = record.cordon, situation.now
    if before is None:
        return Change(record)
    is_working = hook is Hook.CORDON and result.status == STILL_WORKING
    has_failed = not (result.succeeded or is_working)
    after: Cordon | None = None
    if has_failed:
        retry_at = _retry_at(before.tries, situation)
        after = replace(before, retry_at=retry_at, failure=result.summary)
        if hook is Hook.CORDON:
            after = replace(after, stage=CordonStage.FAILED)
        else:  # whatever took it out of work, it now counts against the limit
            after = replace(after, for_repair=True)
    elif hook is Hook.CORDON:
        stage = CordonStage.WORKING if is_working else CordonStage.DONE
        retry_at = now + situation.fleet.interval
        after = replace(
            before, stage=stage, answered_at=now, tries=0, retry_at=retry_at, failure=None
        )
    change = Change(record).set(cordon=after)
    if after is None or (after.stage, after.failure) != (before.stage, before.failure):
        change = change.log(
            "hook.failed" if has_failed else "hook.succeeded",
            f"{hook} {result.summary}{'; it is still working' if is_working else ''}",
            hook=hook,
            urgency=before.urgency if hook is Hook.CORDON else None,
            evidence={"status": result.status, "output": result.output},
        )
    if record.repair and record.repair.need.is_idle_stop and not result.succeeded:
        # This cancels the stop, and puts the next try off for another `idle_after`.
        change = idleness.end_lull(change, "its cordon hook has not shown it to be free of work")
    return slurm.after_hook(change, hook, result) if isinstance(result, SlurmHookResult) else change

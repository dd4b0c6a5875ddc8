"""The effects of `repair.TRANSITIONS` on the log, and on the rest of the machine's record.

`facts` are from before the transition. Where a call of ours may yet take effect, `ours_until` is
set: a machine that goes off by then counts as stopped by us, and so is owed a start.
"""

from dataclasses import replace

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.drill import DRILL
from fleetwatch.model.events import Change
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import Parking, PendingReady
from fleetwatch.model.repair import (
    Attempt,
    CallState,
    Need,
    Refusal,
    Remedy,
    Repair,
    RepairEnding,
    RepairStep,
)
from fleetwatch.model.rules import EvidenceSource
from fleetwatch.policy import gpus, plan, repair_checks, retries, storms
from fleetwatch.policy.findings import rule_of
from fleetwatch.policy.repair_conditions import (
    STOP_TIMEOUT,
    RepairFacts,
    is_stop_forced,
    late_stop_window,
)

_LATE_EFFECT = 6 * 3600  # how long a stop that we gave up on may still land
_WAIT_FOR_A_PERSON = 3600  # after a refusal that only a person can lift
_NO_EFFECT = CloudFailure(ErrorKind.UNCERTAIN, "NoEffect", "it had no effect")


def step_done(change: Change, facts: RepairFacts, reason: str) -> Change:
    """Log a call that has worked. The cards that a move leaves behind are remembered as bad."""
    repair, need = facts.repair, facts.repair.need
    if repair.step.action:
        took = round(facts.now - repair.step_began, 1)
        evidence: dict[str, object] = {"took_s": took, "tries": repair.tries}
        if repair.step is RepairStep.STOP:
            evidence["power"] = change.record.machine.power  # a halted machine is still billed
        evidence |= _running_for(facts)
        change = change.log(
            "action.succeeded",
            reason,
            action=repair.step.action,
            remedy=need.remedy,
            evidence=evidence,
        )
    if repair.step in (RepairStep.STOP, RepairStep.REDEPLOY) and need.remedy is not Remedy.DOWN:
        change = replace(change, bad_cards=repair.suspects)
    if repair.step is RepairStep.START:
        change = _owes_checks(change, facts)
        change = _owes_ready(change.set(restarts=()) if need.order else change, facts)
    return change


def _running_for(facts: RepairFacts) -> dict[str, object]:
    """A start can be logged a while after the machine was seen running, and it was billed since."""
    record = facts.record
    if facts.repair.step is RepairStep.START and record.machine.power is Power.RUNNING:
        return {"up_for_s": round(max(facts.now - record.power_since, 0), 1)}
    return {}


def finished(change: Change, facts: RepairFacts, reason: str) -> Change:
    """Finish a remedy that has no verify step."""
    need, change = facts.repair.need, change.set(approval=None)
    if need.remedy is Remedy.PARK:
        change = change.set(parking=replace(change.record.parking or Parking(facts.now), off=True))
    if need.remedy is Remedy.DOWN:
        # An idle machine is started again, so it matters if a second stop call lands after that.
        ours_until = change.record.ours_until if need.is_idle_stop else 0
        change = change.set(down=True, ours_until=ours_until, undone_stop=None)
    return plan.complete_order(change, need.order, reason) if need.order else change


def ended(change: Change, facts: RepairFacts, ending: RepairEnding, reason: str) -> Change:
    """Log how the repair ended, end its order, and count it as an attempt."""
    record, repair, need = facts.record, facts.repair, facts.repair.need
    new_boot = repair.step is RepairStep.VERIFY and record.has_new_boot
    moved = new_boot and need.remedy is not Remedy.REBOOT
    # A card that could not be read in this boot may be any card.
    now_cards = record.cards if new_boot and not record.has("smi.failed") else ()
    hardware = gpus.compare_cards(repair.cards, now_cards)
    # The same host proves nothing, since it may have given the machine another of its cards.
    hosts = {repair.physical_host, record.physical_host}
    if hardware is gpus.Hardware.UNKNOWN and len(hosts - {None}) > 1:
        hardware = gpus.Hardware.CHANGED
    change = change.set(refusal=None, block=None).log(
        f"repair.{ending}",
        reason,
        remedy=need.remedy,
        verdict=record.verdict,
        code=DRILL if need.code == DRILL else None,
        evidence={"hardware": hardware} if moved else _running_for(facts) or None,
    )
    if repair.has_touched:
        change = change.set(approval=None)  # an approval is for one repair
    # A `down` order whose repair was cancelled is kept, so that the next decision settles it.
    if need.order and (need.remedy is not Remedy.DOWN or ending is RepairEnding.FAILED):
        conclude = plan.complete_order if ending is RepairEnding.SUCCEEDED else plan.fail_order
        change = conclude(change, need.order, reason)
    if need.is_idle_stop and record.idle_stop:
        is_off = record.machine.power in plan.OFF
        change = change.set(down=True) if is_off else change.set(idle_stop=None)
    if (need.code == plan.UNDONE_STOP or need.is_idle_stop) and ending is RepairEnding.FAILED:
        failure = replace(repair.failure or _NO_EFFECT, retry_after=_WAIT_FOR_A_PERSON)
        change = change.set(refusal=Refusal(failure, 1, facts.now + _WAIT_FOR_A_PERSON))
    if record.parking and need.remedy is Remedy.PARK and repair.has_touched:
        change = change.set(parking=replace(record.parking, stays_on=True))
    if need.code == DRILL or not (need.remedy.is_repair_attempt and repair.has_touched):
        return change

    # It counts as an attempt: towards parking, and in the choice of the next remedy.
    if record.parking and ending is not RepairEnding.CANCELLED:
        change = change.set(parking=replace(record.parking, off=False, tried=True))
    if ending is RepairEnding.SUCCEEDED:
        change = change.set(probation=storms.probation(repair, facts.situation))
    same = (
        moved
        and ending is RepairEnding.FAILED
        and hardware is not gpus.Hardware.CHANGED
        and gpus.look_like_same_cards(repair.cards, now_cards)
    )
    could_work = not repair.spoiled_work and rule_of(need.code).source is not EvidenceSource.ABSENCE
    attempt = Attempt(need.remedy, need.code, repair.began, ending, same, facts.now, could_work)
    kept = plan.attempts_to_keep(record, facts.situation.fleet, facts.now)
    return change.set(attempts=(*kept, attempt))


def refused(change: Change, facts: RepairFacts) -> Change:
    """The cloud turned down the first call, so the machine is untouched. Decide anew, later."""
    repair, last, failure = facts.repair, facts.record.refusal, facts.answer.failure
    assert failure
    times = last.times + 1 if last else 1
    needs_a_person = failure.kind in (ErrorKind.UNSUPPORTED, ErrorKind.PROTECTED)
    wait = (
        _WAIT_FOR_A_PERSON
        if needs_a_person
        else retries.delay_after_failure(failure, times, facts.answer.jitter)
    )
    if repair.step is RepairStep.REDEPLOY:
        change = change.set(new_key_until=0)
    if repair.need.is_idle_stop:
        change = change.set(idle_stop=None)
    is_news = last is None or last.failure.code != failure.code
    if is_news and not failure.is_own_rate_limit:
        change = log_failure(change, repair, failure)
    if repair.need.order and not retries.may_pass_soon(failure, times):
        change = plan.fail_order(change, repair.need.order, failure.message)
    return change.set(refusal=Refusal(failure, times, facts.now + wait))


def call_given_up(change: Change, facts: RepairFacts) -> Change:
    """A stop that got no answer may still take effect, even after its retry has."""
    repair = facts.repair
    if (
        repair.step is RepairStep.STOP
        and repair.call is CallState.SENT
        and (repair.need.remedy is Remedy.MOVE or repair.need.is_idle_stop)
    ):
        shows_by = repair.called_at + late_stop_window(facts.situation.fleet.lags)
        return change.set(ours_until=max(facts.record.ours_until, shows_by))
    return change


def stop_overtaken(change: Change, facts: RepairFacts) -> Change:
    """Someone else restarted the machine, but our stop may still land."""
    repair = facts.repair
    is_ours = repair.owes_start or repair.need.is_idle_stop
    may_land = repair.call is not CallState.NONE and is_ours
    return change.set(ours_until=repair.called_at + STOP_TIMEOUT) if may_land else change


def stop_given_up(change: Change, facts: RepairFacts) -> Change:
    failure = facts.repair.failure
    may_land = failure is None or failure.kind is ErrorKind.UNCERTAIN
    if may_land and facts.is_to_start_again():
        return change.set(ours_until=facts.now + _LATE_EFFECT)
    return change


def start_owed(change: Change, facts: RepairFacts) -> Change:
    return change.set(ours_until=facts.now)


def start_no_longer_owed(change: Change, facts: RepairFacts) -> Change:
    return change.set(parking=None, ours_until=0)


def stays_off(change: Change, facts: RepairFacts) -> Change:
    """If we stopped it, park it with its start still owed. Otherwise its restarts are used up."""
    if facts.repair.need.remedy is Remedy.START:
        return change.set(restarts=(facts.now,) * plan.MAX_RESTARTS)
    return plan.park_off(change, facts.now)


def boot_awaited(change: Change, facts: RepairFacts) -> Change:
    """After a reboot or redeploy, begin to time the new boot."""
    record = facts.record
    # A machine that has never answered gets only one reboot, and this is it, whoever asked.
    is_silent = record.booted_at is None and record.is_unreachable
    for_silence = is_silent or rule_of(facts.repair.need.code).source is EvidenceSource.ABSENCE
    return _owes_ready(_owes_checks(change, facts), facts).set(
        unanswered_since=facts.now, rebooted_for_silence=for_silence or record.rebooted_for_silence
    )


def _owes_checks(change: Change, facts: RepairFacts) -> Change:
    """A start after an eviction is no repair, so it owes none."""
    if not facts.repair.need.remedy.is_repair_attempt:
        return change
    return repair_checks.require(change, facts.repair.boot_id, facts.situation.fleet)


def _owes_ready(change: Change, facts: RepairFacts) -> Change:
    """A boot that we caused gets its `ready`, even if the mode changes before it answers."""
    record = change.record
    if not facts.situation.fleet.ready or record.machine.is_windows:
        return change
    unready = record.unready or PendingReady()
    ordered = unready.ordered or facts.is_ordered() or record.approval is not None
    return change.set(unready=replace(unready, ordered=ordered))


def log_planned(change: Change, need: Need, mode: str) -> Change:
    """`mode` is "order", "repair" for what we do by ourselves, or "observe" if nothing follows."""
    approval = change.record.approval if mode == "repair" else None
    approved = {"approved_by": approval.by} if approval else {}
    return change.log(
        "action.planned",
        need.reason,
        action=need.remedy.actions[0],
        remedy=need.remedy,
        urgency=need.urgency,
        code=need.code,
        evidence={**need.evidence, "mode": mode, **approved},
    )


def log_started(change: Change) -> Change:
    repair = change.record.repair
    assert repair
    need = repair.need
    second_half = repair.step is RepairStep.START and need.remedy is Remedy.MOVE
    forced = {"forced": True} if is_stop_forced(change.record) else {}
    return change.log(
        "action.started",
        "fleetwatch stopped it to reach new hardware" if second_half else need.reason,
        action=repair.step.action,
        remedy=need.remedy,
        urgency=need.urgency,
        code=need.code,
        evidence={**need.evidence, **forced},
    )


def log_failure(change: Change, repair: Repair, failure: CloudFailure) -> Change:
    """A start can fail for hours, so each of its errors is logged once."""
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

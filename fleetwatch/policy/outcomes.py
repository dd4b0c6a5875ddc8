"""What a transition of a repair means for the log, and for the rest of the machine's record.

`facts` are from before the transition.
"""

from dataclasses import replace

from fleetwatch.model.event import Change
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.record import Parking, Unready
from fleetwatch.model.repair import Attempt, Call, Ending, Refusal, Remedy, Step
from fleetwatch.model.rules.rule import Source
from fleetwatch.policy import calls, cards, orders, parking, plan, storms
from fleetwatch.policy.findings import rule_of
from fleetwatch.policy.steps import STOP_DEADLINE, Facts, late_arrival

_LATE_EFFECT = 6 * 3600  # how long a stop that we gave up on may still land
_FUTILE_WAIT = 3600  # for what only a person can change
_NO_EFFECT = Failure(Trouble.UNCERTAIN, "NoEffect", "it had no effect")


def step_done(change: Change, facts: Facts, reason: str) -> Change:
    repair, need = facts.repair, facts.repair.need
    if repair.step.action:
        took = round(facts.now - repair.step_began, 1)
        evidence: dict[str, object] = {"took_s": took, "tries": repair.tries}
        if repair.step is Step.STOP:
            evidence["power"] = change.record.machine.power  # a halted machine is still billed
        change = change.log(
            "action.succeeded",
            reason,
            action=repair.step.action,
            remedy=need.remedy,
            evidence=evidence,
        )
    if repair.step in (Step.STOP, Step.REDEPLOY) and need.remedy is not Remedy.DOWN:
        change = replace(change, bad_cards=repair.suspects)
    if repair.step is Step.START:
        change = _owes_ready(change.set(restarts=()) if need.order else change, facts)
    return change


def finished(change: Change, facts: Facts, reason: str) -> Change:
    """The end of a remedy that has nothing to verify."""
    need = facts.repair.need
    if need.remedy is Remedy.PARK:
        change = change.set(parking=replace(change.record.parking or Parking(facts.now), off=True))
    if need.remedy is Remedy.DOWN:
        change = change.set(down=True, ours_until=0, undone_stop=None)
    return orders.done(change, need.order, reason) if need.order else change


def ended(change: Change, facts: Facts, ending: Ending, reason: str) -> Change:
    record, repair, need = facts.record, facts.repair, facts.repair.need
    new_boot = repair.step is Step.VERIFY and record.has_new_boot
    moved = new_boot and need.remedy is not Remedy.REBOOT
    # A card that could not be read in this boot may be any card.
    now_cards = record.cards if new_boot and not record.has("smi.failed") else ()
    hardware = cards.compare(repair.cards, now_cards)
    change = change.set(refusal=None, block=None).log(
        f"repair.{ending}",
        reason,
        remedy=need.remedy,
        verdict=record.verdict,
        evidence={"hardware": hardware} if moved else None,
    )
    # A machine that is to go down and went off by itself leaves its order to be settled anew.
    if need.order and (need.remedy is not Remedy.DOWN or ending is Ending.FAILED):
        conclude = orders.done if ending is Ending.SUCCEEDED else orders.dropped
        change = conclude(change, need.order, reason)
    if need.code == plan.UNDONE_STOP and ending is Ending.FAILED:
        failure = replace(repair.failure or _NO_EFFECT, retry_after=_FUTILE_WAIT)
        change = change.set(refusal=Refusal(failure, 1, facts.now + _FUTILE_WAIT))
    if record.parking and need.remedy is Remedy.PARK and repair.has_touched:
        change = change.set(parking=replace(record.parking, stays_on=True))
    if not (need.remedy.is_cure and repair.has_touched):
        return change
    if record.parking and ending is not Ending.CANCELLED:
        change = change.set(parking=replace(record.parking, off=False, tried=True))
    if ending is Ending.SUCCEEDED:
        change = change.set(probation=storms.probation(repair, facts.situation))
    same = moved and ending is Ending.FAILED and cards.look_alike(repair.cards, now_cards)
    could_work = not repair.spoiled_work and rule_of(need.code).source is not Source.ABSENCE
    attempt = Attempt(need.remedy, need.code, repair.began, ending, same, facts.now, could_work)
    return change.set(attempts=(*plan.recent_attempts(record, facts.now), attempt))


def refused(change: Change, facts: Facts) -> Change:
    """The cloud turned down the first call, so the machine is untouched. Decide anew, later."""
    repair, last, failure = facts.repair, facts.record.refusal, facts.answer.failure
    assert failure
    times = last.times + 1 if last else 1
    futile = failure.kind in (Trouble.UNSUPPORTED, Trouble.PROTECTED)
    wait = _FUTILE_WAIT if futile else calls.wait_after(failure, times, facts.answer.jitter)
    if repair.step is Step.REDEPLOY:
        change = change.set(new_key_until=0)
    is_news = last is None or last.failure.code != failure.code
    if is_news and not failure.is_own_pacing:
        change = calls.log_failure(change, repair, failure)
    if repair.need.order and not calls.may_pass_soon(failure, times):
        change = orders.dropped(change, repair.need.order, failure.message)
    return change.set(refusal=Refusal(failure, times, facts.now + wait))


def call_given_up(change: Change, facts: Facts) -> Change:
    """A stop that got no answer may land even after its repeat."""
    repair = facts.repair
    if repair.step is Step.STOP and repair.call is Call.SENT and repair.need.remedy is Remedy.MOVE:
        shows_by = repair.called_at + late_arrival(facts.situation.fleet.lags)
        return change.set(ours_until=max(facts.record.ours_until, shows_by))
    return change


def stop_overtaken(change: Change, facts: Facts) -> Change:
    repair = facts.repair
    may_land = repair.call is not Call.NONE and repair.owes_start
    return change.set(ours_until=repair.called_at + STOP_DEADLINE) if may_land else change


def stop_given_up(change: Change, facts: Facts) -> Change:
    failure = facts.repair.failure
    may_land = failure is None or failure.kind is Trouble.UNCERTAIN
    if may_land and facts.is_to_start_again():
        return change.set(ours_until=facts.now + _LATE_EFFECT)
    return change


def start_owed(change: Change, facts: Facts) -> Change:
    return change.set(ours_until=facts.now)


def start_forgiven(change: Change, facts: Facts) -> Change:
    return change.set(parking=None, ours_until=0)


def stays_off(change: Change, facts: Facts) -> Change:
    """One that we stopped is parked, and so is still owed its start."""
    if facts.repair.need.remedy is Remedy.START:
        return change.set(restarts=(facts.now,) * plan.BUDGET_REPAIRS)
    return parking.park_off(change, facts.now)


def boot_awaited(change: Change, facts: Facts) -> Change:
    record = facts.record
    # Whoever asked for it, this is the one reboot of a machine that has never answered.
    is_silent = record.booted_at is None and record.is_unreachable
    for_silence = is_silent or rule_of(facts.repair.need.code).source is Source.ABSENCE
    return _owes_ready(change, facts).set(
        unanswered_since=facts.now, rebooted_for_silence=for_silence or record.rebooted_for_silence
    )


def _owes_ready(change: Change, facts: Facts) -> Change:
    """A boot that we caused gets its `ready`, even if the mode changes before it answers."""
    record = change.record
    if not facts.situation.fleet.ready or record.machine.is_windows:
        return change
    unready = record.unready or Unready()
    return change.set(unready=replace(unready, ordered=unready.ordered or facts.is_ordered()))

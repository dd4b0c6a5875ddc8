"""Answer open questions from the cloud's records. "Cause unknown" is said sooner than a guess."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_events import (
    UNEXPLAINED_INTERRUPTIONS,
    Actor,
    CloudEvent,
    CloudEventKind,
    InterruptionSign,
    UnexplainedInterruption,
    interruption_key,
)
from fleetwatch.model.events import INTERRUPTIONS, Change, Event, timestamp
from fleetwatch.model.health import ProbeResult
from fleetwatch.model.machine import Action, Machine, Power, StopCause, StopRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.repair import CallState, RepairStep
from fleetwatch.model.vacancies import VacancyCause
from fleetwatch.policy import evictions, gpus, plan
from fleetwatch.policy.plan import RESTART_ALWAYS

# PART reprovision
# Notice a restart, a reimage or a new host that came and went with no outage that we saw.

CLOCKS_DIFFER = 5
NEW_HOST_KEY_WINDOW = 3600  # for how long after a reimage a new host key is expected


def was_restarted(record: MachineRecord, machine: Machine) -> bool:
    """Whether the cloud dates a later start than it did, and no probe has seen that boot."""
    before, after = record.machine.started_at, machine.started_at
    if before is None or after is None or record.outage:
        return False
    # By both clocks: ours may have been set, and the first release did not store the skew.
    is_later = after + machine.skew > before + record.machine.skew + 1 and after > before + 1
    is_known = record.boot_id and (record.booted_at or 0) > after - CLOCKS_DIFFER
    return is_later and not is_known


def notice_from_cloud(change: Change, before: MachineRecord, now: float) -> Change:
    was, machine = before.machine, change.record.machine
    if was.disk and machine.disk and was.disk != machine.disk:
        change = change.set(new_key_until=now + NEW_HOST_KEY_WINDOW, boot_id=None)
        if before.doubts_key:
            return change  # its new host key has told of it already
        evidence = {"disk": machine.disk, "was": was.disk}
        return _reprovisioned(change, "it has a new OS disk", InterruptionSign.DISK, evidence)
    if machine.undergoing and machine.undergoing is not was.undergoing:
        return _shown(change, machine)
    was_up = was.power in (Power.RUNNING, Power.STOPPING) or before.boot_id
    if before.outage or not was_up:
        return change
    if machine.power is Power.STARTING:
        return log_reboot(change, "the cloud shows it starting, and fleetwatch did not restart it")
    if was_restarted(before, machine) and not before.repair:
        return log_reboot(change, "the cloud shows a new start, and fleetwatch did not restart it")
    return change


def log_reboot(change: Change, reason: str, **evidence: object) -> Change:
    change = change.set(may_have_moved=True)
    return change.log("machine.rebooted", reason, evidence=evidence).ask(InterruptionSign.BOOT)


def notice_other_gpus(change: Change, report: ProbeResult) -> Change:
    record = change.record
    if not record.may_have_moved or report.gpus is None:
        return change
    change = change.set(may_have_moved=False)
    now_cards = gpus.read_cards(report.gpus, record.cards)
    if gpus.compare_cards(record.cards, now_cards) is not gpus.Hardware.CHANGED:
        return change
    evidence = {
        "cards": [card.uuid for card in now_cards],
        "was": [card.uuid for card in record.cards],
    }
    reason = "it came back with other GPUs, so it is on another host"
    return change.log("machine.reprovisioned", reason, code="host_changed", evidence=evidence)


def notice_new_host_key(change: Change, report: ProbeResult, now: float) -> Change:
    record = change.record
    if not any(symptom.code == "ssh.host_key_changed" for symptom in report.symptoms):
        return change.set(doubts_key=False) if report.boot_id else change
    if now < record.new_key_until:
        change = change.set(new_key_until=0, doubts_key=False, boot_id=None, booting_since=now)
        return change.log(
            "machine.repinned", "the cloud shows that it has a new OS disk"
        ).unpinned()
    if record.doubts_key:
        return change
    reason = "its host key has changed, and is refused unless the cloud shows a reimage"
    return _reprovisioned(change.set(doubts_key=True), reason, InterruptionSign.HOST_KEY, {})


def _shown(change: Change, machine: Machine) -> Change:
    """The cloud tells what it is doing and since when, but not who asked for it."""
    since, teller = machine.undergoing_since, machine.owner or "the cloud"
    evidence = {"recorded": True, **({"at": timestamp(since)} if since else {})}
    if machine.undergoing is CloudEventKind.REIMAGED:
        reason = f"{teller} shows a reimage"
        return change.log("machine.reprovisioned", reason, code="reimaged", evidence=evidence)
    reason = f"{teller} shows a reboot"
    return change.log("machine.rebooted", reason, code="rebooted", evidence=evidence)


def _reprovisioned(
    change: Change, reason: str, sign: InterruptionSign, evidence: dict[str, str]
) -> Change:
    return change.log("machine.reprovisioned", reason, code=sign, evidence=evidence).ask(sign)


# PART causes

# PART causes

_GIVE_UP = 24 * 3600  # on records that cannot be read, and on a guess
_LONGEST_PAUSE = 30 * 60  # between reads for a guess
CLOUD_EVENT_SLACK = 60  # a deed can be dated a little before its effect, and clocks differ

_NEW_HOST = (CloudEventKind.MOVED, CloudEventKind.HOST_FAILED)
_NEW_BOOT = (
    CloudEventKind.EVICTED,
    CloudEventKind.STOPPED,
    CloudEventKind.REBOOTED,
    CloudEventKind.REIMAGED,
)
_EXPLAINS: Mapping[InterruptionSign, tuple[CloudEventKind, ...]] = {
    InterruptionSign.OFF: (CloudEventKind.EVICTED, CloudEventKind.STOPPED),
    InterruptionSign.GONE: (CloudEventKind.EVICTED, CloudEventKind.DELETED),
    InterruptionSign.BOOT: (*_NEW_BOOT, *_NEW_HOST),
    InterruptionSign.DISK: (CloudEventKind.REIMAGED,),
    InterruptionSign.HOST_KEY: (CloudEventKind.REIMAGED,),
}
SOMEBODY = (Actor.PERSON, Actor.CALLER)


def find_cause(
    question: UnexplainedInterruption,
    cloud_events: Sequence[CloudEvent],
    record: MachineRecord | None,
) -> CloudEvent | None:
    """`traces` are the machine's own, oldest first."""
    if question.is_recheck:
        return _stop_after_unseen_start(question, cloud_events)
    earliest = max(question.after - CLOUD_EVENT_SLACK, question.not_before)
    fits = [
        trace
        for trace in cloud_events
        if earliest <= trace.at <= question.noticed + CLOUD_EVENT_SLACK
        and _explains(trace, question, record)
    ]
    inside = [trace for trace in fits if question.after <= trace.at <= question.noticed]
    if not inside and question.sign is not InterruptionSign.GONE:
        # Just outside the window, a deed may belong to the boot before, or the one after.
        starts = [trace.at for trace in cloud_events if trace.what is CloudEventKind.STARTED]
        fits = [trace for trace in fits if not any(_parts(at, trace, question) for at in starts)]
    candidates = inside or fits
    # The platform's eviction can also be logged as a plain stop or deletion.
    telling = [trace for trace in candidates if trace.what is CloudEventKind.EVICTED] or candidates
    return telling[-1] if telling else None


def _stop_after_unseen_start(
    question: UnexplainedInterruption, cloud_events: Sequence[CloudEvent]
) -> CloudEvent | None:
    inside = [trace for trace in cloud_events if question.after <= trace.at <= question.noticed]
    starts = (trace.at for trace in inside if trace.what is CloudEventKind.STARTED)
    started_at = min(starts, default=question.noticed)
    later = [
        it for it in inside if it.at > started_at and it.what in _EXPLAINS[InterruptionSign.OFF]
    ]
    return later[-1] if later and is_persons_stop(question, later[-1]) else None


def _explains(
    trace: CloudEvent, question: UnexplainedInterruption, record: MachineRecord | None
) -> bool:
    sign, what = question.sign, trace.what
    if what is CloudEventKind.HOST_FAILED and trace.actor is Actor.UNKNOWN:
        return False  # Batch calls a node unusable for many reasons, and often after its restart
    if sign is InterruptionSign.HOST_KEY:
        # Even a redeploy of our own, if no process was there to meet the new key in time.
        loses_disk = record is not None and record.machine.ephemeral and what in _NEW_HOST
        return loses_disk or what in _EXPLAINS[sign]
    if question.was_halted and trace.actor is Actor.GUEST:
        return False
    if (
        sign is InterruptionSign.GONE
        and what is CloudEventKind.EVICTED
        and question.outlives_eviction
    ):
        return False
    return what in _EXPLAINS[sign] and trace.actor is not Actor.FLEETWATCH


def _parts(start: float, trace: CloudEvent, question: UnexplainedInterruption) -> bool:
    return trace.at < start <= question.after or question.noticed <= start < trace.at


def is_overdue(
    question: UnexplainedInterruption, now: float, *, readable: bool, timeout: float
) -> bool:
    return now >= question.opened + (timeout if readable else _GIVE_UP)


def may_yet_name_caller(question: UnexplainedInterruption, trace: CloudEvent) -> bool:
    """Resource Health names no caller. Where it may be us, the Activity Log will tell."""
    return (
        question.sign is InterruptionSign.OFF
        and question.may_be_ours
        and trace.actor is Actor.CALLER
    )


def may_undo_a_guess(
    question: UnexplainedInterruption, record: MachineRecord | None, fleet: Fleet, now: float
) -> bool:
    """Whether a late answer could still undo a start, made or yet to be made, that had none."""
    if record is None or record.departed or not fleet.has_audit_log:
        return False
    if (
        question.sign is not InterruptionSign.OFF
        or question.is_recheck
        or now >= question.opened + _GIVE_UP
    ):
        return False
    if record.outage and record.outage.since == question.opened:
        need = plan.need_to_restart(record, fleet)
        return need is not None and need.code == plan.PROBABLY_EVICTED
    return question.undone and not _is_vouched_for(question, record)


def guesses_are_due(
    overdue: Collection[UnexplainedInterruption], checked_at: float, now: float
) -> bool:
    """The older the guesses, the less often the records are read for them."""
    age = now - max(question.opened for question in overdue)
    return now >= checked_at + min(age / 8, _LONGEST_PAUSE)


def is_persons_stop(question: UnexplainedInterruption, trace: CloudEvent) -> bool:
    by_person = evictions.is_by_person(trace.actor, may_be_ours=question.may_be_ours)
    return (
        question.sign is InterruptionSign.OFF and trace.what is CloudEventKind.STOPPED and by_person
    )


def _is_vouched_for(question: UnexplainedInterruption, record: MachineRecord) -> bool:
    """A record that was made anew since has forgotten who started the machine."""
    return record.vouched_at >= question.opened or record.adopted_at > question.opened


def explained_event(
    question: UnexplainedInterruption, trace: CloudEvent | None, fleet: str, cloud: str
) -> Event:
    evidence: dict[str, object] = {"sign": question.sign, "noticed": timestamp(question.noticed)}
    if trace:
        evidence |= {"at": timestamp(trace.at), "by": trace.actor, "source": trace.source}
        evidence |= {"what": trace.what} | ({"caller": trace.caller} if trace.caller else {})
    return Event(
        "machine.explained",
        fleet,
        question.machine,
        question.machine_id,
        cloud,
        code=_code(question, trace) if trace else "unknown",
        reason=trace.detail if trace else "cause unknown",
        evidence=evidence,
    )


def apply_cause(
    change: Change,
    question: UnexplainedInterruption,
    trace: CloudEvent,
    cloud_events: Sequence[CloudEvent],
    at: Moment,
) -> Change:
    """What the answer changes for a machine that is still with us."""
    record, outage = change.record, change.record.outage
    if question.sign is InterruptionSign.HOST_KEY:
        return (
            change.set(new_key_until=at.steady + NEW_HOST_KEY_WINDOW)
            if record.doubts_key
            else change
        )
    if question.sign is not InterruptionSign.OFF:
        return change
    if outage and outage.since == question.opened:
        stop = StopRecord(_cause(trace), trace.detail, trace.at - at.skew, trace.actor)
        return change.set(outage=replace(outage, stop=stop))
    wanted_on = _is_vouched_for(question, record) or any(
        later.what is CloudEventKind.STARTED and later.actor is Actor.PERSON and later.at > trace.at
        for later in cloud_events
    )
    if question.undone and is_persons_stop(question, trace) and not wanted_on and not record.down:
        return change.set(undone_stop=trace.detail)
    return change


def vacancy_cause(trace: CloudEvent | None) -> VacancyCause:
    return VacancyCause(_cause(trace).value) if trace else VacancyCause.UNRECORDED


def _cause(trace: CloudEvent) -> StopCause:
    if trace.what is CloudEventKind.EVICTED:
        return StopCause.EVICTED
    return StopCause.PLATFORM if trace.actor is Actor.PLATFORM else StopCause.REQUESTED


def _code(question: UnexplainedInterruption, trace: CloudEvent) -> str:
    return (
        _cause(trace)
        if question.sign in (InterruptionSign.OFF, InterruptionSign.GONE)
        else trace.what
    )


# PART questions
# Date each interruption, and keep a question open for it until its cause is known.

_STOP_SHOWS_WITHIN = 5 * 60


def track_interruptions(
    change: Change,
    before: MachineRecord,
    well_at: float | None,
    running_at: float,
    asked: Mapping[str, UnexplainedInterruption],
    at: Moment,
) -> Change:
    """`well_at` is its last good probe, and `running_at` its last direct read as running."""
    well_at = well_at or before.well_until
    if before.is_fit and not change.record.is_fit:
        change = change.set(well_until=well_at)
    if any(map(_is_mishap, change.events)):
        change = _dated(change, before, well_at, at)
    if change.sign:
        change = _open(change, before, change.sign, well_at, running_at, at)
    return _follow_outage(change, before, asked, at)


def we_started(before: MachineRecord) -> bool:
    """Whether a machine that has just come up did so on a call of ours that nobody ordered."""
    repair = before.repair
    if repair is None or repair.step is not RepairStep.START:
        return False
    return repair.call is not CallState.NONE and not repair.need.order


def _is_mishap(event: Event) -> bool:
    is_fault = event.event == "machine.verdict" and event.verdict and event.verdict.is_fault
    return bool(is_fault) or event.event in INTERRUPTIONS


def _dated(change: Change, before: MachineRecord, well_at: float | None, at: Moment) -> Change:
    dates = {
        name: moment and timestamp(at.to_wall(moment))
        for name, moment in (("last_seen_well", well_at), ("up_since", before.up_since))
    }
    events = (
        replace(event, evidence={**(event.evidence or {}), **dates}) if _is_mishap(event) else event
        for event in change.events
    )
    return replace(change, events=tuple(events))


def _open(
    change: Change,
    before: MachineRecord,
    sign: InterruptionSign,
    well_at: float | None,
    running_at: float,
    at: Moment,
) -> Change:
    machine, outage = change.record.machine, change.record.outage
    adopted_at = before.adopted_at or before.power_since  # the first release did not store it
    if sign in (InterruptionSign.DISK, InterruptionSign.HOST_KEY):
        # A disk can be swapped while it is off, so go back to the last boot that we logged in to.
        up_since, booted_at = adopted_at, before.booted_at or 0
    else:
        up_since = before.up_since or adopted_at
        came_up_at = up_since if up_since > adopted_at else 0  # even if that boot never answered
        booted_at = max(before.booted_at or 0, before.booting_since or 0, came_up_at)
    if (
        sign is InterruptionSign.OFF
    ):  # a stop that it outlived was undone by a start that we did not see
        booted_at = max(booted_at, running_at - _STOP_SHOWS_WITHIN)
    question = UnexplainedInterruption(
        machine.id,
        machine.name,
        machine.ref.lower(),
        sign,
        opened=outage.since if outage and sign is InterruptionSign.OFF else at.steady,
        after=at.to_wall(max(well_at or 0, up_since)),
        noticed=at.wall,
        not_before=booted_at and at.to_wall(booted_at) - CLOCKS_DIFFER,
        may_be_ours=change.record.owed_start or evictions.may_be_ours(before),
        outlives_eviction=Action.STOP in machine.can,
        was_halted=sign is InterruptionSign.OFF and before.outage is not None,
    )
    return change.file(UNEXPLAINED_INTERRUPTIONS.put(question.key, question))


def _follow_outage(
    change: Change, before: MachineRecord, asked: Mapping[str, UnexplainedInterruption], at: Moment
) -> Change:
    outage, repair = before.outage, before.repair
    if outage is None:
        return change
    question = asked.get(interruption_key(before.machine.id, InterruptionSign.OFF, outage.since))
    if question and change.record.outage and change.record.outage.stop:
        return change.file(UNEXPLAINED_INTERRUPTIONS.drop(question.key))
    if (
        change.record.outage
        or not (repair and we_started(before))
        or repair.need.code == RESTART_ALWAYS
    ):
        return change
    if question:
        change = change.file(
            UNEXPLAINED_INTERRUPTIONS.put(question.key, replace(question, undone=True))
        )
    evicted_at = outage.cause is StopCause.EVICTED and outage.stop and outage.stop.logged_at
    after = at.to_wall(evicted_at) if evicted_at else question and question.after
    return _recheck(change, before, after, at) if after else change


def _recheck(change: Change, before: MachineRecord, after: float, at: Moment) -> Change:
    """An eviction's record can come before that of a person who has stopped the machine since."""
    machine = before.machine
    question = UnexplainedInterruption(
        machine.id,
        machine.name,
        machine.ref.lower(),
        InterruptionSign.OFF,
        opened=at.steady,
        after=after,
        noticed=at.wall,
        undone=True,
        may_be_ours=evictions.may_be_ours(before),
        overdue=True,
        is_recheck=True,
    )
    return change.file(UNEXPLAINED_INTERRUPTIONS.put(question.key, question))

"""Notice an interruption, date it, and find its cause in the cloud's audit log.

An interruption with no cause is stored until a cloud event explains it, or until its time is up:
"cause unknown" is better than a guess. `engine/controllers/causes.py` reads the log. Until the
cause is known, `evictions.py` decides whether to treat a stop as an eviction.
"""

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
from fleetwatch.model.vacancies import VacancyCause
from fleetwatch.policy import evictions, gpus, plan
from fleetwatch.policy.plan import OFF_WITH_RESTART_ALWAYS

CLOUD_EVENT_SLACK = 60  # a cloud event can be dated a little before its effect, and clocks differ
NEW_HOST_KEY_WINDOW = 3600  # for how long after a reimage a new host key is expected

_CLOCKS_DIFFER = 5  # how far our time for a boot may differ from the cloud's
# After this long, a direct read no longer shows a stopped machine as running.
_STOP_SHOWS_WITHIN = 5 * 60
_GIVE_UP = 24 * 3600  # when to stop waiting for an unreadable audit log, or checking a guess
_LONGEST_PAUSE = 30 * 60  # between reads of the audit log that only check a guess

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


# Noticing a reboot, a reimage or a new host that came with no outage


def notice_from_cloud(change: Change, before: MachineRecord, now: float) -> Change:
    """Log a new OS disk or a reboot that a cloud reading shows, when we saw no outage."""
    was, machine = before.machine, change.record.machine
    if was.disk and machine.disk and was.disk != machine.disk:
        change = change.set(new_key_until=now + NEW_HOST_KEY_WINDOW, boot_id=None)
        if before.doubts_key:
            return change  # the reimage was already logged when the host key changed
        evidence = {"disk": machine.disk, "was": was.disk}
        return _log_reprovisioned(change, "it has a new OS disk", InterruptionSign.DISK, evidence)
    if machine.undergoing and machine.undergoing is not was.undergoing:
        return _log_undergoing(change, machine)
    was_up = was.power in (Power.RUNNING, Power.STOPPING) or before.boot_id
    if before.outage or not was_up:
        return change
    if machine.power is Power.STARTING:
        return log_reboot(change, "the cloud shows it starting, and fleetwatch did not restart it")
    if was_restarted(before, machine) and not before.repair:
        return log_reboot(change, "the cloud shows a new start, and fleetwatch did not restart it")
    return change


def was_restarted(record: MachineRecord, machine: Machine) -> bool:
    """Whether the cloud now gives a later start time, and no probe has seen that boot."""
    before, after = record.machine.started_at, machine.started_at
    if before is None or after is None or record.outage:
        return False
    # Compare by both clocks: ours may have been set, and records from the first release have no
    # skew.
    is_later = after + machine.skew > before + record.machine.skew + 1 and after > before + 1
    is_known = record.boot_id and (record.booted_at or 0) > after - _CLOCKS_DIFFER
    return is_later and not is_known


def notice_other_gpus(change: Change, result: ProbeResult) -> Change:
    """After a reboot that was not ours, different GPUs show that the machine has changed hosts."""
    record = change.record
    if not record.may_have_moved or result.gpus is None:
        return change
    change = change.set(may_have_moved=False)
    now_cards = gpus.read_cards(result.gpus, record.cards)
    if gpus.compare_cards(record.cards, now_cards) is not gpus.Hardware.CHANGED:
        return change
    evidence = {
        "cards": [card.uuid for card in now_cards],
        "was": [card.uuid for card in record.cards],
    }
    reason = "it came back with other GPUs, so it is on another host"
    return change.log("machine.reprovisioned", reason, code="host_changed", evidence=evidence)


def notice_new_host_key(change: Change, result: ProbeResult, now: float) -> Change:
    """Accept a changed host key only if the cloud has recently shown a new OS disk."""
    record = change.record
    if not any(symptom.code == "ssh.host_key_changed" for symptom in result.symptoms):
        return change.set(doubts_key=False) if result.boot_id else change
    if now < record.new_key_until:
        change = change.set(new_key_until=0, doubts_key=False, boot_id=None, booting_since=now)
        reason = "the cloud shows that it has a new OS disk"
        return change.log("machine.repinned", reason).unpinned()
    if record.doubts_key:
        return change
    reason = "its host key has changed, and is refused unless the cloud shows a reimage"
    return _log_reprovisioned(change.set(doubts_key=True), reason, InterruptionSign.HOST_KEY, {})


def log_reboot(change: Change, reason: str, **evidence: object) -> Change:
    change = change.set(may_have_moved=True)
    return change.log("machine.rebooted", reason, evidence=evidence).look_for_cause(
        InterruptionSign.BOOT
    )


def _log_undergoing(change: Change, machine: Machine) -> Change:
    """Log a reimage or reboot in progress. The cloud gives its start time, but not who asked."""
    since, source = machine.undergoing_since, machine.owner or "the cloud"
    evidence: dict[str, object] = {"recorded": True}
    if since:
        evidence["at"] = timestamp(since)
    if machine.undergoing is CloudEventKind.REIMAGED:
        reason = f"{source} shows a reimage"
        return change.log("machine.reprovisioned", reason, code="reimaged", evidence=evidence)
    reason = f"{source} shows a reboot"
    return change.log("machine.rebooted", reason, code="rebooted", evidence=evidence)


def _log_reprovisioned(
    change: Change, reason: str, sign: InterruptionSign, evidence: dict[str, str]
) -> Change:
    return change.log("machine.reprovisioned", reason, code=sign, evidence=evidence).look_for_cause(
        sign
    )


# Dating an interruption, and storing it until it has a cause


def track_interruptions(
    change: Change,
    before: MachineRecord,
    well_at: float | None,
    running_at: float,
    unexplained: Mapping[str, UnexplainedInterruption],
    at: Moment,
) -> Change:
    """Date the change's interruptions, and store each that has no cause yet.

    `well_at` is the time of the machine's last good probe. `running_at` is the time of the last
    direct read that showed it running.
    """
    well_at = well_at or before.well_until
    if before.is_fit and not change.record.is_fit:
        change = change.set(well_until=well_at)
    if any(map(_interrupts_work, change.events)):
        change = _add_last_seen_well(change, before, well_at, at)
    if change.sign:
        change = _open_interruption(change, before, change.sign, well_at, running_at, at)
    return _follow_outage(change, before, unexplained, at)


def _interrupts_work(event: Event) -> bool:
    is_fault = event.event == "machine.verdict" and event.verdict and event.verdict.is_fault
    return bool(is_fault) or event.event in INTERRUPTIONS


def _add_last_seen_well(
    change: Change, before: MachineRecord, well_at: float | None, at: Moment
) -> Change:
    dates = {
        name: moment and timestamp(at.to_wall(moment))
        for name, moment in (("last_seen_well", well_at), ("up_since", before.up_since))
    }
    events = (
        replace(event, evidence={**(event.evidence or {}), **dates})
        if _interrupts_work(event)
        else event
        for event in change.events
    )
    return replace(change, events=tuple(events))


def _open_interruption(
    change: Change,
    before: MachineRecord,
    sign: InterruptionSign,
    well_at: float | None,
    running_at: float,
    at: Moment,
) -> Change:
    """Store the interruption, with the window of time in which its cause must lie."""
    machine, outage = change.record.machine, change.record.outage
    adopted_at = before.adopted_at or before.power_since  # the first release did not store it
    if sign in (InterruptionSign.DISK, InterruptionSign.HOST_KEY):
        # A disk can be swapped while the machine is off, so go back to the last boot that we logged
        # in to.
        up_since, booted_at = adopted_at, before.booted_at or 0
    else:
        up_since = before.up_since or adopted_at
        came_up_at = up_since if up_since > adopted_at else 0  # even if that boot never answered
        booted_at = max(before.booted_at or 0, before.booting_since or 0, came_up_at)
    if sign is InterruptionSign.OFF:
        # The machine was seen running after any earlier stop, so a start that we missed undid that
        # stop, and it cannot be the cause.
        booted_at = max(booted_at, running_at - _STOP_SHOWS_WITHIN)
    interruption = UnexplainedInterruption(
        machine.id,
        machine.name,
        machine.ref.lower(),
        sign,
        opened=outage.since if outage and sign is InterruptionSign.OFF else at.steady,
        after=at.to_wall(max(well_at or 0, up_since)),
        noticed=at.wall,
        not_before=booted_at and at.to_wall(booted_at) - _CLOCKS_DIFFER,
        may_be_ours=change.record.owed_start or evictions.may_be_ours(before),
        outlives_eviction=Action.STOP in machine.can,
        was_halted=sign is InterruptionSign.OFF and before.outage is not None,
    )
    return change.with_write(UNEXPLAINED_INTERRUPTIONS.put(interruption.key, interruption))


def _follow_outage(
    change: Change,
    before: MachineRecord,
    unexplained: Mapping[str, UnexplainedInterruption],
    at: Moment,
) -> Change:
    """Close an outage's interruption once it has a cause, or note that we restarted the machine."""
    outage, repair = before.outage, before.repair
    if outage is None:
        return change
    key = interruption_key(before.machine.id, InterruptionSign.OFF, outage.since)
    interruption = unexplained.get(key)
    if change.record.outage:
        is_explained = interruption and change.record.outage.stop
        return change.with_write(UNEXPLAINED_INTERRUPTIONS.drop(key)) if is_explained else change
    if not (repair and evictions.we_started(before)) or repair.need.code == OFF_WITH_RESTART_ALWAYS:
        return change
    after = None
    if interruption:
        change = change.with_write(
            UNEXPLAINED_INTERRUPTIONS.put(key, replace(interruption, undone=True))
        )
        after = interruption.after
    if outage.stop and outage.stop.cause is StopCause.EVICTED and outage.stop.logged_at:
        after = at.to_wall(outage.stop.logged_at)
    return _open_recheck(change, before, after, at) if after else change


def _open_recheck(change: Change, before: MachineRecord, after: float, at: Moment) -> Change:
    """Keep reading the audit log after we restart a machine.

    A person may have started the machine and stopped it again since its eviction.
    """
    machine = before.machine
    interruption = UnexplainedInterruption(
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
    return change.with_write(UNEXPLAINED_INTERRUPTIONS.put(interruption.key, interruption))


# Finding the cause


def find_cause(
    interruption: UnexplainedInterruption,
    cloud_events: Sequence[CloudEvent],
    record: MachineRecord | None,
) -> CloudEvent | None:
    """The event that explains the interruption. `cloud_events` are its machine's, oldest first."""
    if interruption.is_recheck:
        return _stop_after_unseen_start(interruption, cloud_events)
    after, noticed = interruption.after, interruption.noticed
    earliest = max(after - CLOUD_EVENT_SLACK, interruption.not_before)
    near = [
        event
        for event in cloud_events
        if earliest <= event.at <= noticed + CLOUD_EVENT_SLACK
        and _explains(event, interruption, record)
    ]
    inside = [event for event in near if after <= event.at <= noticed]
    if not inside and interruption.sign is not InterruptionSign.GONE:
        # Just outside the window, a cloud event may belong to the boot before, or the one after.
        starts = [event.at for event in cloud_events if event.what is CloudEventKind.STARTED]
        near = [event for event in near if not _is_in_another_boot(event, interruption, starts)]
    candidates = inside or near
    # The platform's eviction can also be logged as a plain stop or deletion.
    best = [event for event in candidates if event.what is CloudEventKind.EVICTED] or candidates
    return best[-1] if best else None


def _explains(
    event: CloudEvent, interruption: UnexplainedInterruption, record: MachineRecord | None
) -> bool:
    sign, what = interruption.sign, event.what
    if what is CloudEventKind.HOST_FAILED and event.actor is Actor.UNKNOWN:
        return False  # a cloud reports this for many reasons, and often after the restart
    if sign is InterruptionSign.HOST_KEY:
        # Our own redeploy counts too, since no process may have been running to accept the new key
        # in time.
        loses_disk = record is not None and record.machine.ephemeral and what in _NEW_HOST
        return loses_disk or what in _EXPLAINS[sign]
    if interruption.was_halted and event.actor is Actor.GUEST:
        return False  # the guest caused the halt, but not the deallocation that followed
    only_stopped_it = what is CloudEventKind.EVICTED and interruption.outlives_eviction
    if sign is InterruptionSign.GONE and only_stopped_it:
        return False
    return what in _EXPLAINS[sign] and event.actor is not Actor.FLEETWATCH


def _is_in_another_boot(
    event: CloudEvent, interruption: UnexplainedInterruption, starts: Sequence[float]
) -> bool:
    """Whether a start lies between the event and the interruption."""
    return any(
        event.at < start <= interruption.after or interruption.noticed <= start < event.at
        for start in starts
    )


def _stop_after_unseen_start(
    interruption: UnexplainedInterruption, cloud_events: Sequence[CloudEvent]
) -> CloudEvent | None:
    after, noticed = interruption.after, interruption.noticed
    inside = [event for event in cloud_events if after <= event.at <= noticed]
    starts = (event.at for event in inside if event.what is CloudEventKind.STARTED)
    started_at = min(starts, default=noticed)
    stops = [event for event in inside if event.what in _EXPLAINS[InterruptionSign.OFF]]
    later = [stop for stop in stops if stop.at > started_at]
    return later[-1] if later and is_persons_stop(interruption, later[-1]) else None


def is_persons_stop(interruption: UnexplainedInterruption, cause: CloudEvent) -> bool:
    by_person = evictions.is_by_person(cause.actor, may_be_ours=interruption.may_be_ours)
    return (
        interruption.sign is InterruptionSign.OFF
        and cause.what is CloudEventKind.STOPPED
        and by_person
    )


def may_yet_name_caller(interruption: UnexplainedInterruption, cause: CloudEvent) -> bool:
    """Whether an unnamed caller may be us, so it is worth waiting for an entry that names it."""
    return (
        interruption.sign is InterruptionSign.OFF
        and interruption.may_be_ours
        and cause.actor is Actor.CALLER
    )


def is_overdue(
    interruption: UnexplainedInterruption, now: float, *, readable: bool, timeout: float
) -> bool:
    """Whether it is time to report "cause unknown". `readable`: the audit log can be read."""
    return now >= interruption.opened + (timeout if readable else _GIVE_UP)


def may_undo_a_guess(
    interruption: UnexplainedInterruption, record: MachineRecord | None, fleet: Fleet, now: float
) -> bool:
    """Whether a late cause could still cancel or reverse a start that rests on a guess."""
    if record is None or record.departed or not fleet.has_audit_log:
        return False
    if interruption.sign is not InterruptionSign.OFF or interruption.is_recheck:
        return False
    if now >= interruption.opened + _GIVE_UP:
        return False
    if record.outage and record.outage.since == interruption.opened:
        need = plan.need_to_restart(record, fleet)
        return need is not None and need.code == plan.PROBABLY_EVICTED
    return interruption.undone and not _is_vouched_for(interruption, record)


def guesses_are_due(
    overdue: Collection[UnexplainedInterruption], checked_at: float, now: float
) -> bool:
    """The older the guesses, the less often the audit log is read for them."""
    age = now - max(interruption.opened for interruption in overdue)
    return now >= checked_at + min(age / 8, _LONGEST_PAUSE)


def _is_vouched_for(interruption: UnexplainedInterruption, record: MachineRecord) -> bool:
    """Whether a person has wanted the machine running since the interruption.

    A record created after the interruption cannot show this, so the answer is then yes.
    """
    return record.vouched_at >= interruption.opened or record.adopted_at > interruption.opened


# What follows from the cause


def explained_event(
    interruption: UnexplainedInterruption, cause: CloudEvent | None, fleet: str, cloud: str
) -> Event:
    evidence: dict[str, object] = {
        "sign": interruption.sign,
        "noticed": timestamp(interruption.noticed),
    }
    if cause:
        evidence |= {"at": timestamp(cause.at), "by": cause.actor, "source": cause.source}
        evidence["what"] = cause.what
        if cause.caller:
            evidence["caller"] = cause.caller
    return Event(
        "machine.explained",
        fleet,
        interruption.machine,
        interruption.machine_id,
        cloud,
        code=_event_code(interruption, cause) if cause else "unknown",
        reason=cause.detail if cause else "cause unknown",
        evidence=evidence,
    )


def apply_cause(
    change: Change,
    interruption: UnexplainedInterruption,
    cause: CloudEvent,
    cloud_events: Sequence[CloudEvent],
    at: Moment,
) -> Change:
    """What a cause changes for a machine that is still in the fleet."""
    record, outage = change.record, change.record.outage
    if interruption.sign is InterruptionSign.HOST_KEY and record.doubts_key:
        return change.set(new_key_until=at.steady + NEW_HOST_KEY_WINDOW)
    if interruption.sign is not InterruptionSign.OFF:
        return change
    if outage and outage.since == interruption.opened:
        stop = StopRecord(_stop_cause(cause), cause.detail, cause.at - at.skew, cause.actor)
        return change.set(outage=replace(outage, stop=stop))
    wanted_on = _is_vouched_for(interruption, record) or any(
        later.what is CloudEventKind.STARTED and later.actor is Actor.PERSON and later.at > cause.at
        for later in cloud_events
    )
    we_undid_it = interruption.undone and is_persons_stop(interruption, cause)
    if we_undid_it and not (wanted_on or record.down):
        return change.set(undone_stop=cause.detail)
    return change


def vacancy_cause(cause: CloudEvent | None) -> VacancyCause:
    return VacancyCause(_stop_cause(cause).value) if cause else VacancyCause.UNRECORDED


def _stop_cause(cause: CloudEvent) -> StopCause:
    if cause.what is CloudEventKind.EVICTED:
        return StopCause.EVICTED
    return StopCause.PLATFORM if cause.actor is Actor.PLATFORM else StopCause.REQUESTED


def _event_code(interruption: UnexplainedInterruption, cause: CloudEvent) -> str:
    is_off_or_gone = interruption.sign in (InterruptionSign.OFF, InterruptionSign.GONE)
    return _stop_cause(cause) if is_off_or_gone else cause.what

"""Notice what the cloud says has become of a machine: off, back, gone, or no longer ours."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet, Lags
from fleetwatch.model.cloud_events import Actor, InterruptionSign
from fleetwatch.model.events import Change, timestamp
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import Action, Machine, Power, StopCause, StopRecord
from fleetwatch.model.machine_record import MachineRecord, Outage
from fleetwatch.model.repair import CallState, Remedy, RepairStep
from fleetwatch.policy import (
    causes,
    evidence,
    fleet_counts,
    listings,
    plan,
    repair,
    repair_conditions,
    vacancies,
)
from fleetwatch.policy.listings import Doubt, ListedMachine
from fleetwatch.policy.plan import OFF, PROBABLY_EVICTED

# PART news
# Log what a new reading of a machine shows that we did not do ourselves.

STILL_BILLED = "shut down but not deallocated, so it is still billed; `fleetwatch down` ends that"


def _log_changes(change: Change, before: MachineRecord, fleet: Fleet, now: float) -> Change:
    after = change.record
    if after.machine.power is Power.GONE:
        change = _gone(change, before, now).file(listings.free_name(before.machine))
        change = change.file(listings.GONE_AT.put(before.machine.id, now))
        return vacancies.open_vacancy(change, before, fleet, now)
    stop = after.outage and after.outage.stop
    if stop and before.outage and stop != before.outage.stop:
        change = _recorded(change, before, before.outage, stop)
    if before.repair and before.repair.has_touched and before.repair.step is not RepairStep.VERIFY:
        return change  # the repair tells its own story
    if after.machine is not before.machine and not (before.repair and before.repair.has_touched):
        change = causes.notice_from_cloud(change, before, now)
    if before.outage and not after.outage:
        change = change.set(vouched_at=now)  # someone wants it running, whoever stopped it before
        return change.log("machine.started", "it is running again; fleetwatch did not start it")
    if after.outage and (not before.outage or before.outage.since != after.outage.since):
        return _went_off(change, after.outage)
    return change


def _recorded(change: Change, before: MachineRecord, outage: Outage, stop: StopRecord) -> Change:
    """The cloud has something new to say of an outage that we knew of."""
    machine, earlier = change.record.machine, outage.stop and outage.stop.logged_at
    if (
        earlier
        and outage.cause is stop.cause is StopCause.EVICTED
        and (stop.logged_at or 0) > earlier
    ):
        change = change.set(undone_stop=None)  # to be evicted again, it was started, and not by us
    if before.owed_start:
        by_person_since = stop.actor is Actor.PERSON and (stop.logged_at or 0) > outage.since
        if before.repair or not by_person_since:
            return change
        reason = f"{stop.detail}, so it is owed no start"
        return change.set(parking=None, ours_until=0).log(
            "machine.stopped", reason, code=stop.cause
        )
    # A halt shows its cause at once, and who did it only later.
    was_nameless = outage.stop and outage.stop.actor is Actor.UNKNOWN
    names_halter = machine.power is Power.HALTED and was_nameless
    names_caller = outage.stop and outage.stop.actor is Actor.CALLER and stop.actor is Actor.PERSON
    is_ours = before.down or (before.repair and before.repair.need.remedy is not Remedy.START)
    was_evicted = stop.cause is StopCause.EVICTED and outage.cause is StopCause.REQUESTED
    if is_ours or (outage.stop and not (names_halter or names_caller or was_evicted)):
        return change
    evidence = {"sign": InterruptionSign.OFF, **_whodunit(stop, machine)}
    return change.log("machine.explained", stop.detail, code=stop.cause, evidence=evidence)


def _whodunit(stop: StopRecord | None, machine: Machine) -> dict[str, object]:
    if stop is None:
        return {"recorded": False}
    when = {"at": timestamp(stop.logged_at + machine.skew)} if stop.logged_at else {}
    return {"recorded": True, "by": stop.actor, **when}


def _went_off(change: Change, outage: Outage) -> Change:
    machine = change.record.machine
    evidence = {"power": machine.power, "spot": machine.spot, **_whodunit(outage.stop, machine)}
    if outage.stop and outage.cause is StopCause.EVICTED:
        return change.log("machine.evicted", outage.stop.detail, evidence=evidence)
    if machine.power is Power.HALTED:
        code = outage.cause
        return change.log("machine.stopped", STILL_BILLED, code=code, evidence=evidence)
    if change.record.up_since is None:
        return change  # we never knew it running
    change = change if outage.stop else change.ask(InterruptionSign.OFF)
    if outage.stop:
        reason = outage.stop.detail
    elif outage.wait_until:
        reason = "it went off, perhaps on purpose, and the cloud has not said why"
    elif machine.spot and outage.witnessed:
        reason = "probably evicted: a spot machine went off, and the cloud has not said why"
        return change.log("machine.evicted", reason, evidence=evidence)
    else:
        reason = "it went off, and the cloud has not said why"
    return change.log("machine.stopped", reason, code=outage.cause, evidence=evidence)


def _gone(change: Change, before: MachineRecord, now: float) -> Change:
    machine = change.record.machine
    if vacancies.is_replaced_by_us(before, now):
        return _departed(_replaced(change, before))
    stop, evidence = machine.stop, _whodunit(machine.stop, machine)
    if stop and stop.cause is StopCause.EVICTED and not before.outage:
        change = change.log("machine.evicted", stop.detail, evidence=evidence)
    change = (change if stop else change.ask(InterruptionSign.GONE)).log(
        "machine.gone",
        stop.detail if stop else "the cloud no longer has it",
        code=stop.cause if stop else None,
        evidence=evidence,
    )
    if before.repair:
        remedy = before.repair.need.remedy
        change = change.log("repair.cancelled", "the machine no longer exists", remedy=remedy)
    if before.order:
        change = plan.fail_order(change, before.order, "the machine no longer exists")
    return _departed(change)


def _departed(change: Change) -> Change:
    return repair.abandon(change).set(departed=True, parking=None, block=None)


def _replaced(change: Change, before: MachineRecord) -> Change:
    change = replace(change, bad_cards=before.repair.suspects if before.repair else ())
    change = change.log(
        "action.succeeded", "it is gone", action=Action.REPLACE, remedy=Remedy.REPLACE
    )
    evidence = {"recorded": True, "by": Actor.FLEETWATCH}
    reason = "fleetwatch gave it up for a new machine"
    change = change.log("machine.gone", reason, code="replaced", evidence=evidence)
    return plan.complete_order(change, before.order, reason) if before.order else change


# PART power

_AT_ONCE = 60  # stops that are first seen within this time
# After a longer absence of ours, having seen a machine running says nothing of why it is off.
_MEMORY_OF_RUNNING = 24 * 3600
_UNDONE_STOP_STANDS = 24 * 3600  # after that, someone may well have put it to work
_YOUNG_BOOT = 3600  # an older one may have been given work, whatever we can see of it


def adopt(
    record: MachineRecord | None, machine: Machine, fleet: Fleet, now: float
) -> MachineRecord:
    """The record with which a fleet begins to watch a machine."""
    if record and not record.departed:
        return replace(record, fleet=fleet.name)
    if record and listings.has_just_changed(record, now) and not fleet.selects(record.machine):
        # It has just left the fleet, and this listing may be from before that.
        blank = adopt(None, record.machine, fleet, now)
        return replace(blank, in_doubt=True, superseded=record.superseded, attempts=record.attempts)
    running, started_at = machine.power is Power.RUNNING, machine.started_at
    young = running and started_at is not None and now - started_at < _YOUNG_BOOT
    adopted = MachineRecord(
        fleet.name,
        machine,
        adopted_at=now,
        up_since=now if running else None,
        power_since=now,
        unanswered_since=started_at if young else None,
        attempts=record.attempts if record else (),
    )
    is_booting = young and now - (started_at or 0) < evidence.allowed_boot_time(adopted, fleet)
    return replace(adopted, booting_since=started_at) if is_booting else adopted


def apply_listing(
    sightings: Sequence[ListedMachine], fleet: Fleet, state: FleetRecord, now: float
) -> Iterator[Change]:
    """Take in a fleet's listing whole, since who else went off bears on each machine."""
    unwatched_for = now - state.listed_at if state.listed_at else math.inf
    crowd_wait = _crowd_wait([(seen.record, seen.believed) for seen in sightings], now, fleet.lags)
    awaits_reads = not crowd_wait and _may_be_crowd(sightings, now, fleet.lags)
    for seen in sightings:
        record, machine = seen.record, seen.believed
        just_off = machine.power in OFF and record.machine.power not in OFF and not record.outage
        if seen.doubt is Doubt.UNCONFIRMED:
            yield Change(record)
        elif awaits_reads and just_off and not _stop_record(record, machine):
            yield _take(record, machine, now)  # the next listing will tell if it went off alone
        else:
            change = _note_power(record, machine, now, unwatched_for, fleet.lags)
            yield _log_changes(
                _await_records(change, record, state, crowd_wait, fleet.lags), record, fleet, now
            )


def off_if_confirmed(
    sightings: Sequence[ListedMachine], fleet: Fleet, now: float
) -> dict[str, Machine]:
    """Those listed as off, but in doubt, of which a direct read can tell all that is needed."""
    doubted = [seen for seen in sightings if seen.doubt and seen.listed.power in OFF]
    if _may_be_crowd(sightings, now, fleet.lags):
        doubted = [seen for seen in doubted if _stop_record(seen.record, seen.listed)]
    return {seen.listed.id: seen.listed for seen in doubted}


def apply_direct_read(
    record: MachineRecord,
    machine: Machine | None,
    listed_off: Machine | None,
    fleet: Fleet,
    state: FleetRecord,
    now: float,
) -> Change:
    """Take in a direct read of one machine. `listed_off` is from `off_if_confirmed`."""
    had_left = record.in_doubt and not fleet.selects(record.machine)
    record = replace(record, in_doubt=False) if record.in_doubt else record
    machine = machine or replace(record.machine, power=Power.GONE, stop=None)
    if machine.power is not Power.GONE and _may_leave(record, machine, fleet, now):
        return _left(_take(record, machine, now), is_news=not had_left)
    if machine.power in OFF and not record.outage and not (record.repair or record.order):
        if listed_off is None or listed_off.power is not machine.power:
            # One read cannot tell whether it went off alone. The next listing will.
            return _take(record, machine, now)
        if machine.stop is None and listed_off.stop and listed_off.stop.logged_at:
            machine = replace(machine, stop=listed_off.stop)
    change = _note_power(record, machine, now, unwatched_for=0, lags=fleet.lags)
    return _log_changes(
        _await_records(change, record, state, crowd_wait=0, lags=fleet.lags), record, fleet, now
    )


def release_unlisted(
    records: Iterable[MachineRecord], fleet: Fleet, now: float
) -> Iterator[Change]:
    """Those that the config has dropped need no direct read, which may be closed to us."""
    for record in records:
        if not (record.departed or record.in_doubt) and _may_leave(
            record, record.machine, fleet, now
        ):
            yield _left(Change(record))


def _may_leave(record: MachineRecord, machine: Machine, fleet: Fleet, now: float) -> bool:
    owed_ready = record.is_drained and fleet.ready
    is_owed = record.repair or record.owed_start or now < record.ours_until or owed_ready
    return not (is_owed or fleet.selects(machine))


def _left(change: Change, *, is_news: bool = True) -> Change:
    change = change.set(departed=True, block=None)
    return change.log("machine.left", "the fleet no longer selects it") if is_news else change


def _await_records(
    change: Change, before: MachineRecord, state: FleetRecord, crowd_wait: float, lags: Lags
) -> Change:
    outage = change.record.outage
    if outage is None or outage.stop or not outage.witnessed:
        return change
    wait = crowd_wait
    if before.repair and before.outage:  # a start that has begun gives way only to a crowd
        wait = min(wait, lags.audit_log_usually)
    elif outage.since <= state.manual_stops_until and change.record.machine.spot:
        wait = lags.audit_log
    until = max(outage.wait_until, outage.since + wait if wait else 0)
    return change.set(outage=replace(outage, wait_until=until))


def _take(record: MachineRecord, machine: Machine, now: float) -> Change:
    superseded = listings.superseded_after(record, machine, now)
    return Change(record).set(machine=machine, superseded=superseded)


def _crowd_wait(readings: Sequence[tuple[MachineRecord, Machine]], now: float, lags: Lags) -> float:
    """Machines that go off one after another look like a person's loop, so they wait longest."""
    if not _is_crowd(readings, now, lags):
        return 0
    times = [
        record.outage.since if record.outage else now
        for record, machine in readings
        if machine.power in OFF and _left_unevicted(record, machine, now, lags)
    ]
    is_one_by_one = times and max(times) - min(times) > _AT_ONCE
    return lags.audit_log if is_one_by_one else lags.audit_log_usually


def _is_crowd(readings: Sequence[tuple[MachineRecord, Machine]], now: float, lags: Lags) -> bool:
    crowd = sum(_left_unevicted(record, machine, now, lags) for record, machine in readings)
    long_off = sum(_is_long_off(record, now, lags) for record, _ in readings)
    return fleet_counts.is_widespread(crowd, len(readings) - long_off)


def _may_be_crowd(sightings: Sequence[ListedMachine], now: float, lags: Lags) -> bool:
    """Whether it is a crowd if the direct reads bear out the stops that are in doubt."""
    if not any(seen.doubt for seen in sightings):
        return False
    going_off = (*OFF, Power.STOPPING)
    readings = [
        (seen.record, seen.listed if seen.listed.power in going_off else seen.believed)
        for seen in sightings
    ]
    return _is_crowd(readings, now, lags)


def _is_long_off(record: MachineRecord, now: float, lags: Lags) -> bool:
    outage = record.outage
    return outage is not None and (
        not outage.witnessed or now - outage.since > lags.audit_log_usually
    )


def _left_unevicted(record: MachineRecord, machine: Machine, now: float, lags: Lags) -> bool:
    if machine.power not in (*OFF, Power.STOPPING) or record.up_since is None:
        # Those that we have restarted still count, or an owner could never stop them one by one.
        return now - _guessed_at(record) < lags.audit_log_usually
    if (
        record.down
        or record.owed_start
        or (record.repair and record.repair.need.remedy is Remedy.DOWN)
    ):
        return False
    if _is_long_off(record, now, lags):
        return False
    stop = _stop_record(record, machine)
    return stop is None or stop.cause is StopCause.REQUESTED


def _guessed_at(record: MachineRecord) -> float:
    """When the latest outage began that we have ended, or are ending, on a guess."""
    outage = record.outage
    is_guess = record.repair and record.repair.need.code == PROBABLY_EVICTED
    return outage.since if is_guess and outage and not outage.stop else record.guessed_at


def _stop_record(record: MachineRecord, machine: Machine) -> StopRecord | None:
    stop, outage = machine.stop, record.outage
    known = outage.stop if outage and not _was_deallocated(record, machine) else None
    if stop is None or (stop.logged_at is not None and stop.logged_at < (record.up_since or 0)):
        return known
    if known and known.actor is Actor.PERSON and stop.actor is Actor.CALLER:
        return known  # a new process may have read Resource Health, and not yet the log
    # While the log cannot be read, a halt is given with no name.
    is_nameless = stop.actor is Actor.UNKNOWN and stop.cause is StopCause.REQUESTED
    return known if known and is_nameless and machine.power is Power.HALTED else stop


def _was_deallocated(record: MachineRecord, machine: Machine) -> bool:
    """Whether a spot machine's halt, whose cause was a guess, has turned out to be something else.

    An eviction can show as a halt first, and so does a guest that powers off at its notice.
    """
    outage = record.outage
    if not (outage and outage.stop and machine.spot and machine.power is Power.STOPPED):
        return False
    was_halted = outage.halted or record.machine.power is Power.HALTED
    is_guess = outage.stop.actor in (Actor.UNKNOWN, Actor.GUEST) and not outage.stop.logged_at
    is_ours = record.repair or record.order or record.down or record.owed_start
    return was_halted and is_guess and outage.cause is StopCause.REQUESTED and not is_ours


def _outage(
    record: MachineRecord, machine: Machine, now: float, unwatched_for: float, lags: Lags
) -> Outage:
    witnessed = unwatched_for < _MEMORY_OF_RUNNING and record.up_since is not None
    outage, stop = record.outage or Outage(now, witnessed), _stop_record(record, machine)
    if stop is None and _was_deallocated(record, machine):
        halted_for = now - outage.since
        # After a long halt, it is as likely that a person has ended the bill.
        wait_until = now + lags.audit_log if halted_for > lags.audit_log_usually else 0
        witnessed = outage.witnessed and halted_for < _MEMORY_OF_RUNNING
        return Outage(now, witnessed, wait_until=wait_until)
    return replace(outage, stop=stop, halted=outage.halted or machine.power is Power.HALTED)


def _note_power(
    record: MachineRecord, machine: Machine, now: float, unwatched_for: float, lags: Lags
) -> Change:
    change = _take(record, machine, now)
    if machine.power is not record.machine.power:
        change = change.set(power_since=now)
    if machine.size != record.machine.size:
        change = change.set(most_gpus=0)
    match machine.power:
        case Power.UNKNOWN:
            return change
        case Power.RUNNING:
            was_down = record.machine.power not in (Power.RUNNING, Power.UNKNOWN)
            if causes.was_restarted(record, machine) and not record.repair:
                return _came_up(
                    _boot_ended(change), now, seen=unwatched_for < _YOUNG_BOOT, lags=lags
                )
            if record.outage or was_down:
                return _came_up(change, now, seen=unwatched_for < _YOUNG_BOOT, lags=lags)
            return _lapse(change.set(up_since=record.up_since or now), now)
        case Power.STARTING:
            return _boot_ended(change)
        case Power.STOPPING:  # the stop may fail, or be over and undone by our next look
            return _boot_ended(change).set(boot_id=record.boot_id)
    outage = _outage(record, machine, now, unwatched_for, lags)
    change = change.set(ours_until=_ours_until(record, outage))
    return _boot_ended(change).set(outage=outage, may_have_moved=False)


def _ours_until(record: MachineRecord, outage: Outage) -> float:
    """While a stop of ours is unaccounted for, a name in the records outweighs the time."""
    stop = outage.stop
    if not record.ours_until or record.repair or not (stop and stop.logged_at):
        return record.ours_until
    if stop.actor is Actor.FLEETWATCH:
        return max(record.ours_until, outage.since)
    return 0 if stop.actor is Actor.PERSON and not record.outage else record.ours_until


def _lapse(change: Change, now: float) -> Change:
    """A stop that we undid, and then could not make again, does not lie in wait for ever."""
    record = change.record
    is_stale = now > (record.up_since or now) + _UNDONE_STOP_STANDS
    return change.set(undone_stop=None) if is_stale and not record.repair else change


def _boot_ended(change: Change) -> Change:
    return change.set(findings=None, booting_since=None, unanswered_since=None, boot_id=None)


def _came_up(change: Change, now: float, seen: bool, lags: Lags) -> Change:
    record = change.record
    parking, outage = record.parking, record.outage
    change = change.set(guessed_at=_guessed_at(record), undone_stop=_undone_stop(record))
    if (
        outage
        and record.repair
        and record.repair.step is RepairStep.START
        and record.repair.call is CallState.NONE
    ):
        change = change.set(vouched_at=now)  # someone started it between our tries
    if outage and record.new_key_until > outage.since:
        change = change.set(new_key_until=now + causes.NEW_HOST_KEY_WINDOW)
    if parking and parking.off:  # whoever started it has ended its rest
        parking = replace(parking, off=False, until=min(parking.until, now))
    moved = record.repair is not None and record.repair.need.remedy is Remedy.MOVE
    return change.set(
        outage=None,
        up_since=now,
        booting_since=now,
        unanswered_since=now if seen else None,
        findings=None,
        parking=parking,
        consent=None,
        down=False,
        # A move was off for a stop of its own, so one that got no answer may still be on its way.
        ours_until=min(record.ours_until, now + repair_conditions.late_stop_window(lags))
        if moved
        else 0,
    )


def _undone_stop(record: MachineRecord) -> str | None:
    """A person's stop whose record came when our start was already on its way."""
    repair, stop = record.repair, record.outage and record.outage.stop
    if not repair or not causes.we_started(record):
        return record.undone_stop if not record.outage else None
    if stop and stop.cause is StopCause.REQUESTED and stop.actor is not Actor.FLEETWATCH:
        guessed = repair.need.code == PROBABLY_EVICTED and stop.logged_at
        if guessed or (
            repair.owes_start
            and stop.actor is Actor.PERSON
            and repair_conditions.is_stop_by_person(stop, repair)
        ):
            return stop.detail
    return record.undone_stop

"""Bring a machine's record up to date with a reading of its cloud, and log what has changed.

A reading is a listing or a direct read. It may show the machine new, off, back, gone, or no longer
selected. `listings.py` decides how much of a listing to believe, and `evictions.py` whether a stop
was an eviction.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet, Lags
from fleetwatch.model.cloud_events import Actor, InterruptionSign
from fleetwatch.model.events import Change
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import Action, Machine, Power, StopCause, StopRecord
from fleetwatch.model.machine_record import MachineRecord, Outage
from fleetwatch.model.repair import CallState, Remedy, RepairStep
from fleetwatch.policy import (
    causes,
    evictions,
    evidence,
    listings,
    plan,
    repair,
    repair_conditions,
    vacancies,
)
from fleetwatch.policy.listings import Doubt, ListedMachine
from fleetwatch.policy.plan import OFF

_UNDONE_STOP_EXPIRES = 24 * 3600  # after this long, someone may well be using the machine
_YOUNG_BOOT = 3600  # an older boot may have been given work, even if we see no sign of it


def adopt(
    record: MachineRecord | None, machine: Machine, fleet: Fleet, now: float
) -> MachineRecord:
    """The record with which a fleet begins to watch a machine."""
    if record and not record.departed:
        return replace(record, fleet=fleet.name)
    if record and listings.has_just_changed(record, now) and not fleet.selects(record.machine):
        # The machine has just left the fleet, and this listing may be from before it left.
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
    listing: Sequence[ListedMachine], fleet: Fleet, state: FleetRecord, now: float
) -> Iterator[Change]:
    """Apply a fleet's listing as a whole: how a stop is judged depends on what else went off."""
    lags = fleet.lags
    unwatched_for = now - state.listed_at if state.listed_at else math.inf
    readings = [(item.record, item.believed) for item in listing]
    mass_stop_wait = evictions.mass_stop_wait(readings, now, lags)
    awaits_reads = not mass_stop_wait and evictions.may_be_mass_stop(listing, now, lags)
    for item in listing:
        record, machine = item.record, item.believed
        just_off = machine.power in OFF and record.machine.power not in OFF and not record.outage
        if item.doubt is Doubt.UNCONFIRMED:
            yield Change(record)
        elif awaits_reads and just_off and not evictions.choose_stop_record(record, machine):
            # The next listing will show whether this machine went off alone.
            yield _store_reading(record, machine, now)
        else:
            change = _note_power(record, machine, now, unwatched_for, lags)
            change = evictions.await_audit_log(change, record, state, mass_stop_wait, lags)
            yield _log_changes(change, record, fleet, now)


def off_if_confirmed(
    listing: Sequence[ListedMachine], fleet: Fleet, now: float
) -> dict[str, Machine]:
    """The machines listed as off but in doubt, for which one direct read may open an outage.

    During a possible mass stop, only the machines whose stop has a known cause are included.
    """
    doubted = [item for item in listing if item.doubt and item.listed.power in OFF]
    if evictions.may_be_mass_stop(listing, now, fleet.lags):
        doubted = [
            item for item in doubted if evictions.choose_stop_record(item.record, item.listed)
        ]
    return {item.listed.id: item.listed for item in doubted}


def apply_direct_read(
    record: MachineRecord,
    machine: Machine | None,
    listed_off: Machine | None,
    fleet: Fleet,
    state: FleetRecord,
    now: float,
) -> Change:
    """Apply a direct read of one machine. `listed_off` is from `off_if_confirmed`."""
    had_left = record.in_doubt and not fleet.selects(record.machine)
    record = replace(record, in_doubt=False) if record.in_doubt else record
    machine = machine or replace(record.machine, power=Power.GONE, stop=None)
    if machine.power is not Power.GONE and _may_leave(record, machine, fleet, now):
        return _leave(_store_reading(record, machine, now), is_news=not had_left)
    if machine.power in OFF and not record.outage and not (record.repair or record.order):
        if listed_off is None or listed_off.power is not machine.power:
            # One read cannot show whether the machine went off alone. The next listing will.
            return _store_reading(record, machine, now)
        if machine.stop is None and listed_off.stop and listed_off.stop.logged_at:
            machine = replace(machine, stop=listed_off.stop)
    change = _note_power(record, machine, now, unwatched_for=0, lags=fleet.lags)
    change = evictions.await_audit_log(change, record, state, for_mass_stop=0, lags=fleet.lags)
    return _log_changes(change, record, fleet, now)


def release_unlisted(
    records: Iterable[MachineRecord], fleet: Fleet, now: float
) -> Iterator[Change]:
    """Release machines that the config no longer selects, without a direct read.

    We may no longer have the right to read them.
    """
    for record in records:
        if record.departed or record.in_doubt:
            continue
        if _may_leave(record, record.machine, fleet, now):
            yield _leave(Change(record))


def _may_leave(record: MachineRecord, machine: Machine, fleet: Fleet, now: float) -> bool:
    """A machine that the fleet no longer selects stays in it while we owe the machine anything."""
    owed_hook = (record.is_drained and fleet.ready) or (record.cordon and fleet.has_uncordon)
    is_owed = record.repair or record.owed_start or now < record.ours_until or owed_hook
    return not (is_owed or record.is_stopped_for_idleness or fleet.selects(machine))


def _leave(change: Change, *, is_news: bool = True) -> Change:
    change = change.set(departed=True, block=None)
    return change.log("machine.left", "the fleet no longer selects it") if is_news else change


# The record


def _store_reading(record: MachineRecord, machine: Machine, now: float) -> Change:
    superseded = listings.superseded_after(record, machine, now)
    return Change(record).set(machine=machine, superseded=superseded)


def _note_power(
    record: MachineRecord, machine: Machine, now: float, unwatched_for: float, lags: Lags
) -> Change:
    """Update the record's outage and boot to match the power state."""
    change = _store_reading(record, machine, now)
    if machine.power is not record.machine.power:
        change = change.set(power_since=now)
    if machine.size != record.machine.size:
        change = change.set(most_gpus=0)
    match machine.power:
        case Power.UNKNOWN:
            return change
        case Power.RUNNING:
            was_down = record.machine.power not in (Power.RUNNING, Power.UNKNOWN)
            is_dated = unwatched_for < _YOUNG_BOOT
            if causes.was_restarted(record, machine) and not record.repair:
                return _begin_boot(_end_boot(change), now, lags, is_dated=is_dated)
            if record.outage or was_down:
                return _begin_boot(change, now, lags, is_dated=is_dated)
            return _expire_undone_stop(change.set(up_since=record.up_since or now), now)
        case Power.STARTING:
            return _end_boot(change)
        case Power.STOPPING:  # the stop may fail, or the machine may be back by our next reading
            return _end_boot(change).set(boot_id=record.boot_id)
    outage = evictions.outage_after(record, machine, now, unwatched_for, lags)
    change = change.set(ours_until=_ours_until(record, outage))
    return _end_boot(change).set(outage=outage, may_have_moved=False)


def _begin_boot(change: Change, now: float, lags: Lags, *, is_dated: bool) -> Change:
    """`is_dated` means that we were watching, so the boot cannot have begun long before now."""
    record = change.record
    parking, outage, repair = record.parking, record.outage, record.repair
    change = change.set(
        guessed_at=evictions.last_guess_at(record), undone_stop=evictions.find_undone_stop(record)
    )
    if outage and repair and repair.step is RepairStep.START and repair.call is CallState.NONE:
        change = change.set(vouched_at=now)  # someone started it between our tries
    if outage and record.new_key_until > outage.since:
        change = change.set(new_key_until=now + causes.NEW_HOST_KEY_WINDOW)
    if parking and parking.off:  # someone has started the parked machine, which ends its parking
        parking = replace(parking, off=False, until=min(parking.until, now))
    ours_until: float = 0
    if record.idle_stop or (repair and repair.need.remedy is Remedy.MOVE):
        # One of our stop calls took effect. Another that got no answer may still arrive.
        ours_until = min(record.ours_until, now + repair_conditions.late_stop_window(lags))
    return change.set(
        outage=None,
        up_since=now,
        booting_since=now,
        unanswered_since=now if is_dated else None,
        findings=None,
        parking=parking,
        consent=None,
        down=False,
        down_because=record.order.because if record.order else "",
        idle_stop=None,
        ours_until=ours_until,
    )


def _end_boot(change: Change) -> Change:
    return change.set(findings=None, booting_since=None, unanswered_since=None, boot_id=None)


def _ours_until(record: MachineRecord, outage: Outage) -> float:
    """Until when a stop is assumed to be ours, while one of our calls is unaccounted for.

    If the audit log names who made the stop, that overrides the timing.
    """
    stop = outage.stop
    if not record.ours_until or record.repair or not (stop and stop.logged_at):
        return record.ours_until
    if stop.actor is Actor.FLEETWATCH:
        return max(record.ours_until, outage.since)
    return 0 if stop.actor is Actor.PERSON and not record.outage else record.ours_until


def _expire_undone_stop(change: Change, now: float) -> Change:
    """Forget a person's stop that we undid and could not redo, so it is not redone days later."""
    record = change.record
    is_stale = now > (record.up_since or now) + _UNDONE_STOP_EXPIRES
    return change.set(undone_stop=None) if is_stale and not record.repair else change


# The events


def _log_changes(change: Change, before: MachineRecord, fleet: Fleet, now: float) -> Change:
    """Log what the new reading shows that we did not do ourselves."""
    after = change.record
    if after.machine.power is Power.GONE:
        change = _log_gone(change, before, now).with_write(listings.free_name(before.machine))
        change = change.with_write(listings.GONE_AT.put(before.machine.id, now))
        return vacancies.open_vacancy(change, before, fleet, now)
    stop = after.outage and after.outage.stop
    if stop and before.outage and stop != before.outage.stop:
        change = _note_new_stop_record(change, before, before.outage, stop)
    if before.repair and before.repair.has_touched and before.repair.step is not RepairStep.VERIFY:
        return change  # the repair logs what it does
    if after.machine is not before.machine and not (before.repair and before.repair.has_touched):
        change = causes.notice_from_cloud(change, before, now)
    if before.outage and not after.outage:
        change = change.set(vouched_at=now)  # someone wants it running, whoever stopped it before
        return change.log("machine.started", "it is running again; fleetwatch did not start it")
    if after.outage and (not before.outage or before.outage.since != after.outage.since):
        return evictions.classify_and_log_stop(change, after.outage)
    return change


def _note_new_stop_record(
    change: Change, before: MachineRecord, outage: Outage, stop: StopRecord
) -> Change:
    """Handle a new or changed stop record for an outage that we already knew of."""
    machine, known, logged_at = change.record.machine, outage.stop, stop.logged_at or 0
    are_evictions = outage.cause is stop.cause is StopCause.EVICTED
    if are_evictions and known and known.logged_at and logged_at > known.logged_at:
        # A second eviction means that someone else started the machine in between.
        change = change.set(undone_stop=None)
    if before.owed_start:
        by_person_since = stop.actor is Actor.PERSON and logged_at > outage.since
        if before.repair or not by_person_since:
            return change
        change = change.set(parking=None, ours_until=0)
        reason = f"{stop.detail}, so it is owed no start"
        return change.log("machine.stopped", reason, code=stop.cause)
    is_ours = before.down or (before.repair and before.repair.need.remedy is not Remedy.START)
    if is_ours or (known and not _says_more(stop, known, machine)):
        return change
    evidence = {"sign": InterruptionSign.OFF, **evictions.stop_evidence(stop, machine)}
    return change.log("machine.explained", stop.detail, code=stop.cause, evidence=evidence)


def _says_more(stop: StopRecord, known: StopRecord, machine: Machine) -> bool:
    # A halt shows its cause at once, and who did it only later.
    names_halter = machine.power is Power.HALTED and known.actor is Actor.UNKNOWN
    names_caller = known.actor is Actor.CALLER and stop.actor is Actor.PERSON
    was_evicted = stop.cause is StopCause.EVICTED and known.cause is StopCause.REQUESTED
    return names_halter or names_caller or was_evicted


def _log_gone(change: Change, before: MachineRecord, now: float) -> Change:
    machine = change.record.machine
    if vacancies.is_replaced_by_us(before, now):
        return _depart(_log_replaced(change, before))
    stop, evidence = machine.stop, evictions.stop_evidence(machine.stop, machine)
    if stop and stop.cause is StopCause.EVICTED and not before.outage:
        change = change.log("machine.evicted", stop.detail, evidence=evidence)
    if not stop:
        change = change.look_for_cause(InterruptionSign.GONE)
    change = change.log(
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
    return _depart(change)


def _log_replaced(change: Change, before: MachineRecord) -> Change:
    change = replace(change, bad_cards=before.repair.suspects if before.repair else ())
    change = change.log(
        "action.succeeded", "it is gone", action=Action.REPLACE, remedy=Remedy.REPLACE
    )
    evidence = {"recorded": True, "by": Actor.FLEETWATCH}
    reason = "fleetwatch gave it up for a new machine"
    change = change.log("machine.gone", reason, code="replaced", evidence=evidence)
    return plan.complete_order(change, before.order, reason) if before.order else change


def _depart(change: Change) -> Change:
    return repair.abandon(change).set(departed=True, parking=None, block=None)

"""Whether a stop was an eviction, or may have been a person's.

1. If the cloud gives a cause, that is used (`choose_stop_record`). Each adapter reads the cause
   from its own cloud: see `clouds/*/stops.py`.
2. With no cause, a spot machine that we saw running was probably evicted
   (`classify_and_log_stop`).
3. That guess waits for the audit log while many machines go off together, or a person is known to
   be stopping machines (`await_audit_log`).

`plan.need_to_restart` decides whether to start the machine again. `causes.py` finds a cause that
arrives late, which may show that the guess was wrong.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fleetwatch.config.settings import Lags
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.cloud_events import Actor, InterruptionSign
from fleetwatch.model.events import Change, timestamp
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import Machine, Power, StopCause, StopRecord
from fleetwatch.model.machine_record import MachineRecord, Outage
from fleetwatch.model.repair import CallState, Remedy, RepairStep
from fleetwatch.policy import fleet_counts, repair_conditions
from fleetwatch.policy.listings import ListedMachine
from fleetwatch.policy.plan import OFF, PROBABLY_EVICTED

STILL_BILLED = "shut down but not deallocated, so it is still billed; `fleetwatch down` ends that"

_GOING_OFF = (*OFF, Power.STOPPING)
# If we were not watching for longer than this, having seen a machine running before says nothing
# about why it is off now.
_MEMORY_OF_RUNNING = 24 * 3600
_AT_ONCE = 60  # stops first seen within this time of each other count as simultaneous
_MANUAL_STOPS_WITHIN = 20 * 60  # two this close show that a person is stopping machines
_MANUAL_STOPS_PERIOD = 30 * 60  # for this long after that, no stop is guessed to be an eviction
_MANUAL_STOPS_KEPT = 20
_SHORTAGE_LASTS = 3600  # for this long, a recorded eviction shows that the cloud is evicting
_UNWITNESSED_WITHIN = 3600  # older stops are just the history of a newly adopted fleet


def classify_and_log_stop(change: Change, outage: Outage) -> Change:
    """Log a new outage as an eviction, a probable eviction or a plain stop."""
    machine, stop = change.record.machine, outage.stop
    evidence = {"power": machine.power, "spot": machine.spot, **stop_evidence(stop, machine)}
    if stop and stop.cause is StopCause.EVICTED:
        return change.log("machine.evicted", stop.detail, evidence=evidence)
    if machine.power is Power.HALTED:
        return change.log("machine.stopped", STILL_BILLED, code=outage.cause, evidence=evidence)
    if change.record.up_since is None:
        return change  # we never saw the machine running
    if stop:
        return change.log("machine.stopped", stop.detail, code=stop.cause, evidence=evidence)
    change = change.look_for_cause(InterruptionSign.OFF)
    if outage.wait_until:
        reason = "it went off, perhaps on purpose, and the cloud has not said why"
    elif machine.spot and outage.witnessed:
        reason = "probably evicted: a spot machine went off, and the cloud has not said why"
        return change.log("machine.evicted", reason, evidence=evidence)
    else:
        reason = "it went off, and the cloud has not said why"
    return change.log("machine.stopped", reason, evidence=evidence)


def stop_evidence(stop: StopRecord | None, machine: Machine) -> dict[str, object]:
    """An event's evidence of who made a stop, and when."""
    if stop is None:
        return {"recorded": False}
    when = {"at": timestamp(stop.logged_at + machine.skew)} if stop.logged_at else {}
    return {"recorded": True, "by": stop.actor, **when}


def outage_after(
    record: MachineRecord, machine: Machine, now: float, unwatched_for: float, lags: Lags
) -> Outage:
    """The outage of a machine that this reading shows to be off."""
    witnessed = unwatched_for < _MEMORY_OF_RUNNING and record.up_since is not None
    outage, stop = record.outage or Outage(now, witnessed), choose_stop_record(record, machine)
    if stop is None and _was_deallocated_after_halt(record, machine):
        halted_for = now - outage.since
        # After a long halt, it is just as likely that a person deallocated it to stop the bill.
        wait_until = now + lags.audit_log if halted_for > lags.audit_log_usually else 0
        witnessed = outage.witnessed and halted_for < _MEMORY_OF_RUNNING
        return Outage(now, witnessed, wait_until=wait_until)
    return replace(outage, stop=stop, halted=outage.halted or machine.power is Power.HALTED)


def choose_stop_record(record: MachineRecord, machine: Machine) -> StopRecord | None:
    """The best record of why the machine is off: the one in this reading, or the stored one."""
    stop, outage = machine.stop, record.outage
    known = outage.stop if outage and not _was_deallocated_after_halt(record, machine) else None
    if stop is None or (stop.logged_at is not None and stop.logged_at < (record.up_since or 0)):
        return known
    if known and known.actor is Actor.PERSON and stop.actor is Actor.CALLER:
        return known  # a new process may have read only a source that names no caller
    # While the audit log cannot be read, a halt is reported without who made it.
    is_nameless = stop.actor is Actor.UNKNOWN and stop.cause is StopCause.REQUESTED
    return known if known and is_nameless and machine.power is Power.HALTED else stop


def _was_deallocated_after_halt(record: MachineRecord, machine: Machine) -> bool:
    """Whether a halted spot machine is now deallocated, so our guess at the cause may be wrong.

    An eviction can show as a halt at first, as does a guest that powers off on an eviction notice.
    """
    outage = record.outage
    if not (outage and outage.stop and machine.spot and machine.power is Power.STOPPED):
        return False
    was_halted = outage.halted or record.machine.power is Power.HALTED
    is_guess = outage.stop.actor in (Actor.UNKNOWN, Actor.GUEST) and not outage.stop.logged_at
    is_ours = record.repair or record.order or record.down or record.owed_start
    return was_halted and is_guess and outage.cause is StopCause.REQUESTED and not is_ours


# When a guess must wait for the audit log


def await_audit_log(
    change: Change, before: MachineRecord, state: FleetRecord, for_mass_stop: float, lags: Lags
) -> Change:
    """If a person may have made the stop, set how long to wait before guessing at an eviction."""
    outage = change.record.outage
    if outage is None or outage.stop or not outage.witnessed:
        return change
    wait = for_mass_stop
    if before.repair and before.outage:  # once a start has begun, only a mass stop delays it
        wait = min(wait, lags.audit_log_usually)
    elif outage.since <= state.manual_stops_until and change.record.machine.spot:
        wait = lags.audit_log
    until = max(outage.wait_until, outage.since + wait if wait else 0)
    return change.set(outage=replace(outage, wait_until=until))


def mass_stop_wait(
    readings: Sequence[tuple[MachineRecord, Machine]], now: float, lags: Lags
) -> float:
    """How long to wait for the audit log, which is 0 unless many have gone off together.

    Stops that come one after another look like a person's script, so they get the longest wait.
    """
    if not _is_mass_stop(readings, now, lags):
        return 0
    times = [
        record.outage.since if record.outage else now
        for record, machine in _possible_manual_stops(readings, now, lags)
        if machine.power in OFF
    ]
    is_one_by_one = times and max(times) - min(times) > _AT_ONCE
    return lags.audit_log if is_one_by_one else lags.audit_log_usually


def may_be_mass_stop(listing: Sequence[ListedMachine], now: float, lags: Lags) -> bool:
    """Whether this will be a mass stop, if direct reads confirm the stops that are in doubt."""
    if not any(item.doubt for item in listing):
        return False
    readings = [
        (item.record, item.listed if item.listed.power in _GOING_OFF else item.believed)
        for item in listing
    ]
    return _is_mass_stop(readings, now, lags)


def _is_mass_stop(
    readings: Sequence[tuple[MachineRecord, Machine]], now: float, lags: Lags
) -> bool:
    stopped = len(_possible_manual_stops(readings, now, lags))
    long_off = sum(_is_long_off(record, now, lags) for record, _ in readings)
    return fleet_counts.is_widespread(stopped, len(readings) - long_off)


def _possible_manual_stops(
    readings: Sequence[tuple[MachineRecord, Machine]], now: float, lags: Lags
) -> list[tuple[MachineRecord, Machine]]:
    """Stops that a shortage explains are left out, or each long one would pass for a mass stop."""
    short_sizes = _sizes_in_shortage(readings, now, lags)
    return [
        (record, machine)
        for record, machine in readings
        if _may_be_manual_stop(record, machine, now, lags)
        and not (machine.size in short_sizes and _found_no_capacity(record))
    ]


def _may_be_manual_stop(record: MachineRecord, machine: Machine, now: float, lags: Lags) -> bool:
    """Whether the machine went off recently, and neither we nor the cloud is known to be why."""
    if machine.power not in _GOING_OFF or record.up_since is None:
        # Machines that we restarted on a guess still count. Otherwise an owner who stops them one
        # by one would never be noticed.
        return now - last_guess_at(record) < lags.audit_log_usually
    is_going_down = record.repair and record.repair.need.remedy is Remedy.DOWN
    if record.down or record.owed_start or is_going_down or _is_long_off(record, now, lags):
        return False
    stop = choose_stop_record(record, machine)
    return stop is None or stop.cause is StopCause.REQUESTED


def _sizes_in_shortage(
    readings: Sequence[tuple[MachineRecord, Machine]], now: float, lags: Lags
) -> set[str]:
    """The sizes of which the cloud has evicted a machine, and has no room to start it again.

    A start that finds no capacity does not show that alone, since others may take the room that a
    person's stop leaves. And no shortage explains anything while a person's stop is on record.
    """
    sizes = set()
    for record, machine in readings:
        if not (record.outage and (stop := choose_stop_record(record, machine))):
            continue
        if _may_be_manual_stop(record, machine, now, lags):
            return set()
        is_recent = now - record.outage.since < _SHORTAGE_LASTS
        if stop.cause is StopCause.EVICTED and is_recent and _found_no_capacity(record):
            sizes.add(machine.size)
    return sizes


def _found_no_capacity(record: MachineRecord) -> bool:
    failure = record.repair.failure if record.repair else None
    return failure is not None and failure.kind is ErrorKind.CAPACITY


def _is_long_off(record: MachineRecord, now: float, lags: Lags) -> bool:
    outage = record.outage
    return outage is not None and (
        not outage.witnessed or now - outage.since > lags.audit_log_usually
    )


def new_manual_stops(
    changes: Iterable[Change], before: Mapping[str, MachineRecord], now: float
) -> list[float]:
    """The times of the stops that these changes newly attribute to a person."""
    times = []
    for record in (change.record for change in changes):
        outage, earlier = record.outage, before.get(record.machine.id)
        if not (outage and outage.stop and _is_known_manual_stop(record)):
            continue
        if earlier and _is_known_manual_stop(earlier):
            continue
        logged_at = outage.stop.logged_at
        if outage.witnessed or (logged_at and now < logged_at + _UNWITNESSED_WITHIN):
            times.append(logged_at or outage.since)
    return times


def note_manual_stops(state: FleetRecord, times: Sequence[float], now: float) -> FleetRecord:
    """Record manual stops. Two close together suspend guessing, and each further one extends it."""
    if not times:
        return state
    times = sorted(times)[-_MANUAL_STOPS_KEPT:]
    known = sorted([*state.manual_stops, *times])
    if any(sum(abs(at - other) <= _MANUAL_STOPS_WITHIN for other in known) > 1 for at in times):
        state = replace(state, manual_stops_until=now + _MANUAL_STOPS_PERIOD)
    return replace(state, manual_stops=tuple(known[-_MANUAL_STOPS_KEPT:]))


def _is_known_manual_stop(record: MachineRecord) -> bool:
    stop = record.outage.stop if record.outage else None
    if stop is None or stop.cause is not StopCause.REQUESTED:
        return False
    return is_by_person(stop.actor, may_be_ours=may_be_ours(record))


def is_by_person(actor: Actor, *, may_be_ours: bool) -> bool:
    return actor is Actor.PERSON or (actor is Actor.CALLER and not may_be_ours)


def may_be_ours(record: MachineRecord) -> bool:
    """Whether a stop by an unnamed caller could have been our own call."""
    repair = record.repair
    if repair and (repair.need.remedy is not Remedy.START or repair.need.order):
        return True  # an `up` may follow our own `down` before the cloud has recorded that stop
    return record.owed_start or record.down


# Starts that were made on a guess


def last_guess_at(record: MachineRecord) -> float:
    """The start time of the latest outage that we ended, or are ending, on a guess."""
    outage = record.outage
    is_guess = record.repair and record.repair.need.code == PROBABLY_EVICTED
    if is_guess and outage and not (outage.stop or _found_no_capacity(record)):
        return outage.since
    return record.guessed_at


def find_undone_stop(record: MachineRecord) -> str | None:
    """For a machine that has just come up: the person's stop that our start undid, if any.

    That happens when the stop's record arrives after the start call has been made.
    """
    repair, stop = record.repair, record.outage and record.outage.stop
    if not repair or not we_started(record):
        return None if record.outage else record.undone_stop
    if not stop or stop.cause is not StopCause.REQUESTED or stop.actor is Actor.FLEETWATCH:
        return record.undone_stop
    guessed_wrong = repair.need.code == PROBABLY_EVICTED and stop.logged_at
    overrides_owed_start = (
        repair.owes_start
        and stop.actor is Actor.PERSON
        and repair_conditions.is_stop_by_person(stop, repair)
    )
    return stop.detail if guessed_wrong or overrides_owed_start else record.undone_stop


def we_started(before: MachineRecord) -> bool:
    """Whether the machine came up because of our own start call, made without a person's order."""
    repair = before.repair
    if repair is None or repair.step is not RepairStep.START:
        return False
    return repair.call is not CallState.NONE and not repair.need.order

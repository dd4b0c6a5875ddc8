"""Notice what the cloud says has become of a machine: off, back, gone, or no longer ours."""

from collections.abc import Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.event import Change
from fleetwatch.model.machine import Machine, Power, StopCause, StopRecord
from fleetwatch.model.record import Outage, Record
from fleetwatch.model.repair import Remedy, Step

RECORDS_LAG = 20 * 60  # how late Azure's Activity Log can be
_CROWD_SHARE = 0.3
_CROWD_AT_LEAST = 3
# After a longer absence of ours, having seen a machine running says nothing of why it is off.
_MEMORY_OF_RUNNING = 24 * 3600

_OFF = (Power.STOPPED, Power.HALTED)


def adopt(record: Record | None, machine: Machine, fleet: Fleet, now: float) -> Record:
    """The record with which a fleet begins to watch a machine."""
    if record and not record.departed:
        return replace(record, fleet=fleet.name)
    return Record(
        fleet.name,
        machine,
        up_since=now if machine.power is Power.RUNNING else None,
        attempts=record.attempts if record else (),
    )


def listed(
    sightings: Sequence[tuple[Record, Machine]], listed_before: float | None, now: float
) -> list[Change]:
    """Take in a fleet's listing whole, since who else went off bears on each machine."""
    watching = listed_before is not None and now - listed_before < _MEMORY_OF_RUNNING
    crowd = sum(_left_unevicted(record, machine, now) for record, machine in sightings)
    is_crowd = crowd >= _CROWD_AT_LEAST and crowd > _CROWD_SHARE * len(sightings)
    changes = []
    for record, machine in sightings:
        change = _note_power(record, machine, now, watching)
        outage = change.record.outage
        if is_crowd and outage and outage.witnessed and not outage.stop:
            change = change.set(outage=replace(outage, wait_until=outage.since + RECORDS_LAG))
        changes.append(_tell(change, record))
    return changes


def looked(record: Record, machine: Machine | None, fleet: Fleet, now: float) -> Change:
    """Take in a direct read of one machine."""
    machine = machine or replace(record.machine, power=Power.GONE, stop=None)
    if machine.power is not Power.GONE and not fleet.selects(machine) and not record.repair:
        return (
            Change(record)
            .set(machine=machine, departed=True, block=None)
            .log("machine.left", "the fleet no longer selects it")
        )
    if machine.power in _OFF and not record.outage and not record.repair:
        # One read cannot tell whether it went off alone. The next listing will.
        return Change(record).set(machine=machine)
    return _tell(_note_power(record, machine, now, watching=True), record)


def _left_unevicted(record: Record, machine: Machine, now: float) -> bool:
    if machine.power not in (*_OFF, Power.STOPPING) or record.up_since is None:
        return False
    if record.repair and record.repair.need.remedy is not Remedy.START:
        return False
    if record.outage and now - record.outage.since > RECORDS_LAG:
        return False
    stop = _stop_record(record, machine)
    return stop is None or stop.cause is StopCause.REQUESTED


def _stop_record(record: Record, machine: Machine) -> StopRecord | None:
    stop = machine.stop
    if stop and (stop.logged_at is None or stop.logged_at >= (record.up_since or 0)):
        return stop
    return record.outage.stop if record.outage else None


def _note_power(record: Record, machine: Machine, now: float, watching: bool) -> Change:
    change = Change(record).set(machine=machine)
    match machine.power:
        case Power.UNKNOWN:
            return change
        case Power.RUNNING:
            was_down = record.machine.power not in (Power.RUNNING, Power.UNKNOWN)
            if record.outage or was_down:
                return change.set(outage=None, up_since=now, booting_since=now, findings=None)
            return change.set(up_since=record.up_since or now)
        case Power.STARTING | Power.STOPPING:
            return change.set(findings=None, booting_since=None, boot_id=None)
    outage = record.outage or Outage(now, witnessed=watching and record.up_since is not None)
    outage = replace(outage, stop=_stop_record(record, machine))
    return change.set(outage=outage, findings=None, booting_since=None, boot_id=None)


def _tell(change: Change, before: Record) -> Change:
    after = change.record
    if after.machine.power is Power.GONE:
        return _gone(change, before)
    if before.repair and before.repair.step is not Step.VERIFY:
        return change  # the repair tells its own story
    if before.outage and not after.outage:
        return change.log("machine.started", "it is running again; fleetwatch did not start it")
    if after.outage and not before.outage:
        return _went_off(change, after.outage)
    if after.outage and before.outage and after.outage.stop and not before.outage.stop:
        stop = after.outage.stop
        return change.log("machine.explained", stop.detail, code=stop.cause)
    return change


def _went_off(change: Change, outage: Outage) -> Change:
    machine = change.record.machine
    evidence = {"power": machine.power, "spot": machine.spot, "recorded": bool(outage.stop)}
    if outage.stop and outage.cause is StopCause.EVICTED:
        return change.log("machine.evicted", outage.stop.detail, evidence=evidence)
    if not outage.witnessed:
        return change
    if outage.stop:
        reason = outage.stop.detail
    elif outage.wait_until:
        reason = "it went off with many others, and the cloud has not said why"
    elif machine.spot:
        reason = "probably evicted: a spot machine went off, and the cloud has not said why"
        return change.log("machine.evicted", reason, evidence=evidence)
    else:
        reason = "it went off, and the cloud has not said why"
    return change.log("machine.stopped", reason, code=outage.cause, evidence=evidence)


def _gone(change: Change, before: Record) -> Change:
    stop = change.record.machine.stop
    if stop and stop.cause is StopCause.EVICTED and not before.outage:
        change = change.log("machine.evicted", stop.detail, evidence={"recorded": True})
    change = change.log(
        "machine.gone",
        stop.detail if stop else "the cloud no longer has it",
        code=stop.cause if stop else None,
    )
    if before.repair:
        remedy = before.repair.need.remedy
        change = change.log("repair.cancelled", "the machine no longer exists", remedy=remedy)
    return change.set(departed=True, repair=None, block=None)

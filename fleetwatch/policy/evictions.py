"""While a person is stopping machines, wait for the records instead of guessing at evictions."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.events import Change
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Remedy

_CLOSE_TOGETHER = 20 * 60
_WINDOW = 30 * 60
_UNWITNESSED_WITHIN = 3600  # older stops are only the past of a fleet that we have just adopted
_KEPT = 20


def is_by_person(actor: Actor, *, may_be_ours: bool) -> bool:
    return actor is Actor.PERSON or (actor is Actor.CALLER and not may_be_ours)


def may_be_ours(record: MachineRecord) -> bool:
    """Whether a stop by a caller with no name could be a call of ours."""
    repair = record.repair
    if repair and (repair.need.remedy is not Remedy.START or repair.need.order):
        return True  # `up` may follow our own `down` before that is on record
    return record.owed_start or record.down


def new_manual_stops(
    changes: Iterable[Change], before: Mapping[str, MachineRecord], now: float
) -> list[float]:
    """The times of the stops that these changes first show to be a person's."""
    times = []
    for record in (change.record for change in changes):
        outage, earlier = record.outage, before.get(record.machine.id)
        if not (outage and outage.stop and _is_shown(record)) or (earlier and _is_shown(earlier)):
            continue
        logged_at = outage.stop.logged_at
        if outage.witnessed or (logged_at and now < logged_at + _UNWITNESSED_WITHIN):
            times.append(logged_at or outage.since)
    return times


def note_manual_stops(state: FleetRecord, times: Sequence[float], now: float) -> FleetRecord:
    """Two stops close together begin the wait, and each further one extends it."""
    if not times:
        return state
    times = sorted(times)[-_KEPT:]
    known = sorted([*state.manual_stops, *times])
    if any(sum(abs(at - other) <= _CLOSE_TOGETHER for other in known) > 1 for at in times):
        state = replace(state, manual_stops_until=now + _WINDOW)
    return replace(state, manual_stops=tuple(known[-_KEPT:]))


def _is_shown(record: MachineRecord) -> bool:
    stop = record.outage.stop if record.outage else None
    if stop is None or stop.cause is not StopCause.REQUESTED:
        return False
    return is_by_person(stop.actor, may_be_ours=may_be_ours(record))

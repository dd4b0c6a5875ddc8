"""Decide how much of a listing to believe, since it may be minutes old.

A record notes when each part of its machine last changed. A listing that would change such a part
again within `LISTING_LAG` may show the past, so the record stays as it is and asks for a direct
read. A listing that shows something new, such as an eviction after a long run, is taken at once.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, auto

from fleetwatch.model.machine import Machine, Power, StopRecord
from fleetwatch.model.papers import Folder
from fleetwatch.model.record import Record

LISTING_LAG = 10 * 60  # the oldest that a listing is taken to be
READS_PER_LISTING = 100  # the rest wait for another listing, or for the lag to pass

GONE_AT = Folder("gone_at", float, is_history=True)  # by machine id
# A machine that is listed for longer than this was not gone: Azure moved it to another group.
_STAYS_GONE = 3600

_CYCLE = (Power.STARTING, Power.RUNNING, Power.STOPPING, Power.HALTED, Power.STOPPED)
_GOING_OFF = (Power.STOPPING, Power.HALTED, Power.STOPPED)
# A stop record and a start time carry their own dates.
_DETAILS = tuple(
    field.name
    for field in fields(Machine)
    if field.name not in ("power", "stop", "started_at", "skew")
)


class Doubt(Enum):
    STALE = auto()  # it shows what has changed of late
    DECISIVE = auto()  # it would end an order, a repair or an owed start
    UNCONFIRMED = auto()  # it is news, but may be over already


@dataclass(frozen=True, slots=True)
class Sighting:
    """One machine in a listing."""

    record: Record
    listed: Machine
    believed: Machine
    doubt: Doubt | None = None


def sight(record: Record, listed: Machine, now: float) -> Sighting:
    known = record.machine
    if listed == known or listed.power is Power.GONE:  # ids are never reused
        return Sighting(record, listed, listed)
    recent = _recent(record.superseded, now)
    is_new_record = now < record.adopted_at + LISTING_LAG
    if _is_earlier_boot(listed, known) and (recent or is_new_record):
        return Sighting(record, listed, known, Doubt.STALE)
    if listed.power is not known.power:
        doubt = _doubt_of_power(record, listed.power, recent, now)
        return Sighting(record, listed, known if doubt else listed, doubt)
    kept = {
        name: value
        for name in _DETAILS
        if (value := getattr(known, name)) != getattr(listed, name)
        and (name in recent or (is_new_record and value))
    }
    if (recent or is_new_record) and _is_earlier_stop(listed.stop, known.stop):
        kept["stop"] = known.stop
    return Sighting(record, listed, replace(listed, **kept), Doubt.STALE if kept else None)


def ration(sightings: Sequence[Sighting]) -> list[Sighting]:
    """Mark the records that get a direct read. Thousands of changes must not cost one each."""
    doubted = [seen for seen in sightings if seen.doubt and not seen.record.in_doubt]
    stale = [seen for seen in doubted if seen.doubt is Doubt.STALE]
    stale.sort(key=lambda seen: seen.listed.power not in _GOING_OFF)  # evictions first
    unconfirmed = [seen for seen in doubted if seen.doubt is Doubt.UNCONFIRMED]
    chosen = [seen for seen in doubted if seen.doubt is Doubt.DECISIVE]
    chosen += stale[:READS_PER_LISTING]
    chosen += unconfirmed if len(unconfirmed) <= READS_PER_LISTING else []
    to_read = {seen.listed.id for seen in chosen}

    def rationed(seen: Sighting) -> Sighting:
        if seen.listed.id in to_read:
            return replace(seen, record=replace(seen.record, in_doubt=True))
        if seen.doubt is Doubt.UNCONFIRMED:  # too many, or the last listing's read never came
            return Sighting(seen.record, seen.listed, seen.listed)
        return seen

    return [rationed(seen) for seen in sightings]


def superseded(record: Record, machine: Machine, now: float) -> Mapping[str, float]:
    """The record's `superseded`, once it has taken this reading."""
    known = record.machine
    if machine == known:
        return record.superseded
    parts = [name for name in _DETAILS if getattr(machine, name) != getattr(known, name)]
    parts += _powers_passed(record, machine.power)
    parts += ["started_at"] if _is_earlier_boot(known, machine) else []
    if not parts:
        return record.superseded
    return {**_recent(record.superseded, now), **dict.fromkeys(parts, now)}


def has_just_changed(record: Record, now: float) -> bool:
    return bool(_recent(record.superseded, now))


def without_the_gone(
    machines: Iterable[Machine], gone_at: Mapping[str, float], now: float
) -> list[Machine]:
    gone = {machine_id for machine_id, at in gone_at.items() if now < at + _STAYS_GONE}
    return [
        machine for machine in machines if machine.power is Power.GONE or machine.id not in gone
    ]


def _recent(changed_at: Mapping[str, float], now: float) -> dict[str, float]:
    return {part: at for part, at in changed_at.items() if now < at + LISTING_LAG}


def _doubt_of_power(
    record: Record, power: Power, recent: Mapping[str, float], now: float
) -> Doubt | None:
    if power in recent or (power is Power.UNKNOWN and any(state in recent for state in _CYCLE)):
        return Doubt.STALE
    if record.order or record.repair or record.owed_start or record.down:
        return Doubt.DECISIVE
    was_up = record.machine.power is Power.UNKNOWN and not record.outage
    if power is Power.UNKNOWN or (power is Power.RUNNING and was_up):
        return None
    # We may not have seen the start of a young boot, nor the states before it.
    booted_at = max(record.booted_at or 0, record.machine.started_at or 0)
    is_young = record.machine.power is Power.STARTING or now < booted_at + LISTING_LAG
    return None if power in _GOING_OFF and not is_young else Doubt.UNCONFIRMED


def _powers_passed(record: Record, power: Power) -> Iterator[str]:
    """The state that it has left, and those that it may have gone through unseen."""
    was = record.machine.power
    if was is power or power is Power.GONE:
        return
    if was is Power.UNKNOWN:
        yield was
        was = Power.STOPPED if record.outage else Power.RUNNING
    if was in _CYCLE and power in _CYCLE:
        first = _CYCLE.index(was)
        onward = _CYCLE[first:] + _CYCLE[:first]
        yield from onward[: onward.index(power)]


def _is_earlier_boot(machine: Machine, other: Machine) -> bool:
    if machine.started_at is None or other.started_at is None:
        return False
    # By both clocks, since ours may have been set in between.
    earlier_by = other.started_at - machine.started_at
    return min(earlier_by, earlier_by + other.skew - machine.skew) > 1


def _is_earlier_stop(listed: StopRecord | None, known: StopRecord | None) -> bool:
    if listed is None or known is None:
        return False
    if listed.logged_at and known.logged_at:
        return listed.logged_at < known.logged_at
    return listed.cause is not known.cause and not listed.logged_at

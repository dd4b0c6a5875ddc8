"""How much of a listing to believe, since it may be minutes old, and what it says of the fleet.

A record notes when each field of its machine last changed. A listing that would change a field
again within `LISTING_LAG` may be stale, so the record keeps its value and asks for a direct read. A
listing that shows something new, such as an eviction after a long run, is believed at once.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, auto

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.documents import DocumentKind, DocumentWrite
from fleetwatch.model.events import Event
from fleetwatch.model.fleet_record import OBSERVED_PERIODS, FleetRecord, ObservedPeriod, Watcher
from fleetwatch.model.machine import Machine, Power, StopRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import CallState
from fleetwatch.model.vacancies import Vacancy

LISTING_LAG = 10 * 60  # the greatest age that a listing is assumed to have
READS_PER_LISTING = 100  # direct reads; the rest wait for another listing, or for the lag to pass
NO_MACHINE_MATCHES = (
    "no machine matches; check its selector, and that the credentials may read the machines"
)

GONE_AT = DocumentKind("gone_at", float, is_history=True)  # by machine id
FREED_NAMES = DocumentKind("freed_name", str, is_history=True)  # the id that last had each name

# A "deleted" machine that is still listed after this long was only moved within its cloud.
_STAYS_GONE = 3600
_LISTING_MAY_BE_LATE = 30  # a listing this late still extends the observed period
_CYCLE = (Power.STARTING, Power.RUNNING, Power.STOPPING, Power.HALTED, Power.STOPPED)
_GOING_OFF = (Power.STOPPING, Power.HALTED, Power.STOPPED)
# A stop record and a start time carry their own dates.
_DETAILS = tuple(
    field.name
    for field in fields(Machine)
    if field.name not in ("power", "stop", "started_at", "skew")
)


class Doubt(Enum):
    """Why a direct read must confirm what a listing says of a machine."""

    STALE = auto()  # the listing differs in something that changed recently
    DECISIVE = auto()  # believing the listing would end an order, a repair or an owed start
    UNCONFIRMED = auto()  # the listing shows a new power state, which may already be over


@dataclass(frozen=True, slots=True)
class ListedMachine:
    """One machine in a listing, and how much of that is believed."""

    record: MachineRecord  # from before this listing
    listed: Machine
    believed: Machine  # as listed, except for the fields that are in doubt
    doubt: Doubt | None = None


def check_staleness(record: MachineRecord, listed: Machine, now: float) -> ListedMachine:
    """Decide what to believe of one listed machine."""
    known = record.machine
    if listed == known or listed.power is Power.GONE:  # ids are never reused
        return ListedMachine(record, listed, listed)
    recent = _recent(record.superseded, now)
    is_new_record = now < record.adopted_at + LISTING_LAG
    if _is_earlier_boot(listed, known) and (recent or is_new_record):
        return ListedMachine(record, listed, known, Doubt.STALE)
    if listed.power is not known.power:
        is_newer = _is_earlier_boot(known, listed) or _has_come_up(known, listed)
        doubt = _doubt_of_power(record, listed.power, {} if is_newer else recent, now)
        return ListedMachine(record, listed, known if doubt else listed, doubt)
    kept = {
        name: value
        for name in _DETAILS
        if (value := getattr(known, name)) != getattr(listed, name)
        and (name in recent or (is_new_record and value))
    }
    if (recent or is_new_record) and _is_earlier_stop(listed.stop, known.stop):
        kept["stop"] = known.stop
    return ListedMachine(record, listed, replace(listed, **kept), Doubt.STALE if kept else None)


def _doubt_of_power(
    record: MachineRecord, power: Power, recent: Mapping[str, float], now: float
) -> Doubt | None:
    if power in recent or (power is Power.UNKNOWN and any(state in recent for state in _CYCLE)):
        return Doubt.STALE
    if power is Power.STARTING and record.repair and record.repair.is_accepted_start:
        return None  # it is what we expect, and ends nothing
    if record.order or record.repair or record.owed_start or record.down:
        return Doubt.DECISIVE
    was_up = record.machine.power is Power.UNKNOWN and not record.outage
    if power is Power.UNKNOWN or (power is Power.RUNNING and was_up):
        return None
    # If the boot is recent, we may have missed its start and the states before it, so the listing
    # may be showing one of those.
    booted_at = max(record.booted_at or 0, record.machine.started_at or 0)
    is_young = record.machine.power is Power.STARTING or now < booted_at + LISTING_LAG
    return None if power in _GOING_OFF and not is_young else Doubt.UNCONFIRMED


def choose_direct_reads(listing: Sequence[ListedMachine]) -> list[ListedMachine]:
    """Mark the records that get a direct read. Thousands of changes must not cost one each."""
    doubted = [item for item in listing if item.doubt and not item.record.in_doubt]
    stale = [item for item in doubted if item.doubt is Doubt.STALE]
    stale.sort(key=lambda item: item.listed.power not in _GOING_OFF)  # evictions first
    unconfirmed = [item for item in doubted if item.doubt is Doubt.UNCONFIRMED]
    chosen = [item for item in doubted if item.doubt is Doubt.DECISIVE]
    chosen += stale[:READS_PER_LISTING]
    if len(unconfirmed) <= READS_PER_LISTING:
        chosen += unconfirmed
    to_read = {item.listed.id for item in chosen}

    def marked(item: ListedMachine) -> ListedMachine:
        if item.listed.id in to_read:
            return replace(item, record=replace(item.record, in_doubt=True))
        if item.doubt is Doubt.UNCONFIRMED:  # too many, or the last listing's read never came
            return ListedMachine(item.record, item.listed, item.listed)
        return item

    return [marked(item) for item in listing]


def superseded_after(record: MachineRecord, machine: Machine, now: float) -> Mapping[str, float]:
    """When each field of the machine last changed, once this reading is applied to the record."""
    known = record.machine
    if machine == known:
        return record.superseded
    parts = [name for name in _DETAILS if getattr(machine, name) != getattr(known, name)]
    parts += _powers_passed(record, machine.power)
    if _is_earlier_boot(known, machine):
        parts.append("started_at")
    if not parts:
        return record.superseded
    return {**_recent(record.superseded, now), **dict.fromkeys(parts, now)}


def has_just_changed(record: MachineRecord, now: float) -> bool:
    return bool(_recent(record.superseded, now))


def without_deleted(
    machines: Iterable[Machine], gone_at: Mapping[str, float], now: float
) -> list[Machine]:
    """Leave out the machines that are known to be deleted, but that a stale listing still shows."""
    gone = {machine_id for machine_id, at in gone_at.items() if now < at + _STAYS_GONE}
    return [
        machine for machine in machines if machine.power is Power.GONE or machine.id not in gone
    ]


def on_our_clock(machine: Machine, skew: float) -> Machine:
    """Convert the cloud's wall-clock times to our steady clock, which is `skew` behind."""
    if not skew:
        return machine
    stop = machine.stop
    if stop and stop.logged_at:
        stop = replace(stop, logged_at=stop.logged_at - skew)
    started_at = machine.started_at and machine.started_at - skew
    return replace(machine, stop=stop, started_at=started_at, skew=skew)


def _recent(changed_at: Mapping[str, float], now: float) -> dict[str, float]:
    return {part: at for part, at in changed_at.items() if now < at + LISTING_LAG}


def _powers_passed(record: MachineRecord, power: Power) -> Iterator[str]:
    """The power state that the machine has left, and any that it may have passed through unseen."""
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
    # Compare by both clocks, since ours may have been set in between.
    earlier_by = other.started_at - machine.started_at
    return min(earlier_by, earlier_by + other.skew - machine.skew) > 1


def _has_come_up(known: Machine, listed: Machine) -> bool:
    """Whether the very boot that was starting is listed as running."""
    if known.started_at is None or listed.started_at is None or _is_earlier_boot(listed, known):
        return False
    return (known.power, listed.power) == (Power.STARTING, Power.RUNNING)


def _is_earlier_stop(listed: StopRecord | None, known: StopRecord | None) -> bool:
    if listed is None or known is None:
        return False
    if listed.logged_at and known.logged_at:
        return listed.logged_at < known.logged_at
    return listed.cause is not known.cause and not listed.logged_at


# The fleet as a whole


def note_success(
    state: FleetRecord,
    fleet: Fleet,
    machines: Sequence[Machine],
    now: float,
) -> tuple[FleetRecord, list[Event]]:
    events = []
    size = sum(machine.power is not Power.GONE for machine in machines)
    if state.failure:
        events.append(Event("fleet.reachable", fleet.name, reason="the listing worked"))
    if size == 0 and state.size != 0 and not fleet.by_api_alone:
        events.append(Event("fleet.empty", fleet.name, reason=NO_MACHINE_MATCHES))
    repairing_since = (state.repairing_since or now) if fleet.mode.acts else None
    state = replace(state, mode=fleet.mode.value, repairing_since=repairing_since)
    return replace(state, listed_at=now, size=size, failure=None), events


def note_failure(
    state: FleetRecord, fleet: Fleet, failure: CloudFailure, now: float
) -> tuple[FleetRecord, list[Event]]:
    events = []
    if state.failure is None or state.failure.kind is not failure.kind:
        events.append(
            Event(
                "fleet.unreachable",
                fleet.name,
                code=failure.kind,
                reason=failure.message,
                evidence={"cloud_code": failure.code},
            )
        )
    return replace(state, failure=failure, tried_at=now), events


def extend_observed_period(
    state: FleetRecord, fleet: Fleet, wall: float, watcher: Watcher, *, unbroken: bool
) -> tuple[FleetRecord, list[DocumentWrite]]:
    """Note a successful listing. `unbroken` means that this process also made the previous one."""
    last = state.watch
    if unbroken:
        longest_gap = 2 * fleet.interval + _LISTING_MAY_BE_LATE
    else:  # a restart breaks the period only if a listing was missed
        longest_gap = fleet.interval + min(fleet.interval, _LISTING_MAY_BE_LATE)
    if last and 0 <= wall - last.ended <= longest_gap:
        last = replace(last, ended=wall)
        if watcher in (last.watcher, Watcher.COMMAND):
            return replace(state, watch=last), []
    writes = [OBSERVED_PERIODS.put(repr(last.began), last)] if last else []
    return replace(state, watch=ObservedPeriod(wall, wall, watcher)), writes


# New machines


def new_machines(
    machines: Sequence[Machine], records: Mapping[str, MachineRecord]
) -> list[Machine]:
    return [
        machine
        for machine in machines
        if machine.id not in records and machine.power is not Power.GONE
    ]


def free_name(machine: Machine) -> DocumentWrite:
    return FREED_NAMES.put(_scoped_name(machine), machine.id)


def notice_reused_names(
    machines: Sequence[Machine],
    known: Mapping[str, MachineRecord],
    freed_names: Mapping[str, str],
    vacancies: Mapping[str, Vacancy],
    fleet: str,
) -> tuple[list[Event], list[DocumentWrite]]:
    """Log each new machine that has taken the name of one that is gone, however long ago."""
    live = {machine.id: machine for machine in machines if machine.power is not Power.GONE}
    vanished = {
        _scoped_name(record.machine): key for key, record in known.items() if key not in live
    }
    name_counts = Counter(map(_scoped_name, live.values()))
    events, writes = [], []
    for machine in new_machines(list(live.values()), known):
        name = _scoped_name(machine)
        old_id = vanished.get(name) or freed_names.get(name)
        if old_id is None or name_counts[name] > 1:
            continue  # a shared name does not show which machine replaced which
        writes.append(FREED_NAMES.drop(name))
        if old_id in vacancies and vacancies[old_id].call is not CallState.NONE:
            continue  # we asked for this replacement
        events.append(
            Event(
                "machine.reprovisioned",
                fleet,
                machine.name,
                machine.id,
                machine.cloud,
                code="replaced",
                reason="a new machine has taken the old one's name",
                evidence={"was": old_id},
            )
        )
    return events, writes


def _scoped_name(machine: Machine) -> str:
    return f"{machine.scope}/{machine.name}".lower()

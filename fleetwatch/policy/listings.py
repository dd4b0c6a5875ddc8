"""What a listing says about the fleet as a whole."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum, auto

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.documents import DocumentKind, DocumentWrite
from fleetwatch.model.events import Event
from fleetwatch.model.fleet_record import OBSERVED_PERIODS, FleetRecord, ObservedPeriod
from fleetwatch.model.machine import Machine, Power, StopRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import CallState
from fleetwatch.model.vacancies import Vacancy

# PART listing

NO_MACHINE_MATCHES = (
    "no machine matches; check its selector, and that the credentials may read the machines"
)

_LATE_LISTING = 30


def new_machines(
    machines: Sequence[Machine], records: Mapping[str, MachineRecord]
) -> list[Machine]:
    return [each for each in machines if each.id not in records and each.power is not Power.GONE]


def on_our_clock(machine: Machine, skew: float) -> Machine:
    """The cloud dates things by the wall clock, which is `skew` ahead of our steady one."""
    if not skew:
        return machine
    stop = machine.stop
    if stop and stop.logged_at:
        stop = replace(stop, logged_at=stop.logged_at - skew)
    started_at = machine.started_at and machine.started_at - skew
    return replace(machine, stop=stop, started_at=started_at, skew=skew)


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
    repairing_since = (state.repairing_since or now) if fleet.mode == "repair" else None
    state = replace(state, listed_at=now, size=size, failure=None, repairing_since=repairing_since)
    return state, events


def extend_observed_period(
    state: FleetRecord, fleet: Fleet, wall: float, *, unbroken: bool
) -> tuple[FleetRecord, list[DocumentWrite]]:
    """Note a listing that worked. `unbroken` says that this process made the one before."""
    last = state.watch
    patience = 2 * fleet.interval + (_LATE_LISTING if unbroken else 0)
    if last and 0 <= wall - last.ended <= patience:
        return replace(state, watch=ObservedPeriod(last.began, wall)), []
    writes = [OBSERVED_PERIODS.put(repr(last.began), last)] if last else []
    return replace(state, watch=ObservedPeriod(wall, wall)), writes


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


# PART staleness
# Decide how much of a listing to believe, since it may be minutes old.
#
# A record notes when each part of its machine last changed. A listing that would change such a part
# again within `LISTING_LAG` may show the past, so the record stays as it is and asks for a direct
# read. A listing that shows something new, such as an eviction after a long run, is taken at once.

LISTING_LAG = 10 * 60  # the oldest that a listing is taken to be
READS_PER_LISTING = 100  # the rest wait for another listing, or for the lag to pass

GONE_AT = DocumentKind("gone_at", float, is_history=True)  # by machine id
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
class ListedMachine:
    """One machine in a listing."""

    record: MachineRecord
    listed: Machine
    believed: Machine
    doubt: Doubt | None = None


def check_staleness(record: MachineRecord, listed: Machine, now: float) -> ListedMachine:
    known = record.machine
    if listed == known or listed.power is Power.GONE:  # ids are never reused
        return ListedMachine(record, listed, listed)
    recent = _recent(record.superseded, now)
    is_new_record = now < record.adopted_at + LISTING_LAG
    if _is_earlier_boot(listed, known) and (recent or is_new_record):
        return ListedMachine(record, listed, known, Doubt.STALE)
    if listed.power is not known.power:
        doubt = _doubt_of_power(record, listed.power, recent, now)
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


def choose_direct_reads(sightings: Sequence[ListedMachine]) -> list[ListedMachine]:
    """Mark the records that get a direct read. Thousands of changes must not cost one each."""
    doubted = [seen for seen in sightings if seen.doubt and not seen.record.in_doubt]
    stale = [seen for seen in doubted if seen.doubt is Doubt.STALE]
    stale.sort(key=lambda seen: seen.listed.power not in _GOING_OFF)  # evictions first
    unconfirmed = [seen for seen in doubted if seen.doubt is Doubt.UNCONFIRMED]
    chosen = [seen for seen in doubted if seen.doubt is Doubt.DECISIVE]
    chosen += stale[:READS_PER_LISTING]
    chosen += unconfirmed if len(unconfirmed) <= READS_PER_LISTING else []
    to_read = {seen.listed.id for seen in chosen}

    def rationed(seen: ListedMachine) -> ListedMachine:
        if seen.listed.id in to_read:
            return replace(seen, record=replace(seen.record, in_doubt=True))
        if seen.doubt is Doubt.UNCONFIRMED:  # too many, or the last listing's read never came
            return ListedMachine(seen.record, seen.listed, seen.listed)
        return seen

    return [rationed(seen) for seen in sightings]


def superseded_after(record: MachineRecord, machine: Machine, now: float) -> Mapping[str, float]:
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


def has_just_changed(record: MachineRecord, now: float) -> bool:
    return bool(_recent(record.superseded, now))


def without_deleted(
    machines: Iterable[Machine], gone_at: Mapping[str, float], now: float
) -> list[Machine]:
    gone = {machine_id for machine_id, at in gone_at.items() if now < at + _STAYS_GONE}
    return [
        machine for machine in machines if machine.power is Power.GONE or machine.id not in gone
    ]


def _recent(changed_at: Mapping[str, float], now: float) -> dict[str, float]:
    return {part: at for part, at in changed_at.items() if now < at + LISTING_LAG}


def _doubt_of_power(
    record: MachineRecord, power: Power, recent: Mapping[str, float], now: float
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


def _powers_passed(record: MachineRecord, power: Power) -> Iterator[str]:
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


# PART namesakes
# Notice a new machine that has taken the name of one that is gone, however long ago.

FREED_NAMES = DocumentKind(
    "freed_name", str, is_history=True
)  # the id of the machine that had each


def free_name(machine: Machine) -> DocumentWrite:
    return FREED_NAMES.put(_scoped_name(machine), machine.id)


def notice_reused_names(
    machines: Sequence[Machine],
    known: Mapping[str, MachineRecord],
    freed_names: Mapping[str, str],
    vacancies: Mapping[str, Vacancy],
    fleet: str,
) -> tuple[list[Event], list[DocumentWrite]]:
    live = {each.id: each for each in machines if each.power is not Power.GONE}
    vanished = {_scoped_name(each.machine): key for key, each in known.items() if key not in live}
    bearers = Counter(map(_scoped_name, live.values()))
    events, writes = [], []
    for machine in (each for each in live.values() if each.id not in known):
        name = _scoped_name(machine)
        was = vanished.get(name) or freed_names.get(name)
        if was is None or bearers[name] > 1:
            continue  # a name that many share says nothing of who replaced whom
        writes.append(FREED_NAMES.drop(name))
        if was in vacancies and vacancies[was].call is not CallState.NONE:
            continue  # we asked for it
        who = (machine.name, machine.id, machine.cloud)
        reason, evidence = "a new machine has taken the old one's name", {"was": was}
        events.append(
            Event(
                "machine.reprovisioned",
                fleet,
                *who,
                code="replaced",
                reason=reason,
                evidence=evidence,
            )
        )
    return events, writes


def _scoped_name(machine: Machine) -> str:
    return f"{machine.scope}/{machine.name}".lower()

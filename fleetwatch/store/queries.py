"""Questions about the past. They need no lease, and change nothing."""

import json
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.events import Entry, timestamp
from fleetwatch.model.fleet_record import OBSERVED_PERIODS, FleetRecord, ObservedPeriod
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.store import tables
from fleetwatch.store.database import Database, Transaction

# PART selection
# Which events are wanted, and how to find them by an index however many there are.

_CONTAINS = "replace(entry, ?, '') <> entry"


@dataclass(frozen=True, slots=True)
class EventFilter:
    """An event must pass every part that is given. Times are by the wall clock, and inclusive."""

    since: float | None = None
    until: float | None = None
    fleets: Collection[str] | None = None
    machine_ids: Collection[str] | None = None
    kinds: Collection[str] | None = None  # names, or patterns such as "machine.*"
    having: Collection[tuple[str, str]] = ()  # any of these (field, value), in evidence or not

    def matches(self, entry: Entry) -> bool:
        return (
            (self.since is None or entry["ts"] >= _ts(self.since))
            and (self.until is None or entry["ts"] <= _ts(self.until))
            and (self.fleets is None or entry["fleet"] in self.fleets)
            and (self.machine_ids is None or entry.get("machine_id") in self.machine_ids)
            and self.matches_kind(entry["event"])
            and (not self.having or any(each in json.dumps(entry) for each in _pairs(self)))
        )

    def matches_kind(self, name: str) -> bool:
        return self.kinds is None or any(fnmatchcase(name, each) for each in self.kinds)


def find(
    db: Transaction, selection: EventFilter, column: str, last: int | None, *, of_each: bool = False
) -> list[Any]:
    """That column of the selected events, or of the `last` so many by time, in the log's order."""
    tail = "" if last is None else f" ORDER BY ts DESC, seq DESC LIMIT {int(last)}"
    found = [
        row
        for where, values in _ranges(db, selection)
        for row in db.execute(f"SELECT ts, seq, {column} FROM events WHERE {where}{tail}", values)
    ]
    if last is not None and not of_each:
        found = sorted(found, reverse=True)[:last]
    return [row[2] for row in sorted(found, key=lambda row: row[1])]


def kinds_by_fleet(db: Transaction) -> list[tuple[str, str]]:
    """Hops along the index, where DISTINCT would read all of it."""
    return [
        (fleet, kind)
        for fleet in _distinct(db, "fleet", "")
        for kind in _distinct(db, "event", "fleet = ? AND", fleet)
    ]


def _distinct(db: Transaction, column: str, where: str, *values: str) -> Iterator[str]:
    query, value = f"SELECT min({column}) FROM events WHERE {where} {column} > ?", ""
    while (value := db.execute(query, (*values, value)).fetchone()[0]) is not None:
        yield value


def _ranges(db: Transaction, selection: EventFilter) -> Iterator[tuple[str, list[str]]]:
    """Conditions that are each one stretch of one index."""
    where = "ts >= ? AND ts <= ?"
    values = [_ts(selection.since or 0), "9" if selection.until is None else _ts(selection.until)]
    if pairs := _pairs(selection):
        # The two databases share no JSON functions, and SQLite's LIKE ignores case.
        where += f" AND ({' OR '.join([_CONTAINS] * len(pairs))})"
        values += pairs
    if selection.fleets is None and selection.kinds is None:
        wanted = None
    else:
        wanted = [
            (fleet, kind)
            for fleet, kind in kinds_by_fleet(db)
            if selection.matches_kind(kind)
            and (selection.fleets is None or fleet in selection.fleets)
        ]
    if selection.machine_ids is None and wanted is None:
        yield where, values
    elif selection.machine_ids is None:
        for pair in wanted or ():
            yield f"fleet = ? AND event = ? AND {where}", [*pair, *values]
    elif wanted != []:
        for place, column in enumerate(("fleet", "event") if wanted else ()):
            names = {pair[place] for pair in wanted or ()}
            # As an expression, so that the planner keeps to the machine's index.
            where += f" AND {column} || '' IN ({', '.join('?' * len(names))})"
            values += names
        for machine_id in set(selection.machine_ids):
            yield f"machine_id = ? AND {where}", [machine_id, *values]


def _pairs(selection: EventFilter) -> list[str]:
    return [json.dumps({field: value})[1:-1] for field, value in selection.having]


def _ts(seconds: float) -> str:
    return timestamp(max(seconds, 0))


# PART history

_T = TypeVar("_T")
_PAGE = 500


@dataclass(frozen=True, slots=True)
class KnownMachine:
    """A machine that some fleet has, or once had."""

    id: str
    fleet: str
    name: str
    departed: bool


class HistoryQueries:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def events(self, selection: EventFilter, *, last: int | None = None) -> list[Entry]:
        """In the log's order: all that are selected, or the latest so many."""
        found = await self._read(lambda db: find(db, selection, "entry", last))
        return [json.loads(text) for text in found]

    async def pages(
        self, selection: EventFilter, *, last: int | None = None, up_to: int | None = None
    ) -> AsyncIterator[list[Entry]]:
        """The same, up to that `seq`, for more than fit in memory. A slow reader blocks nobody."""
        numbers = await self._read(lambda db: find(db, selection, "seq", last))
        numbers = [seq for seq in numbers if up_to is None or seq <= up_to]
        for start in range(0, len(numbers), _PAGE):
            page = numbers[start : start + _PAGE]
            query = f"SELECT entry FROM events WHERE seq IN ({_marks(page)}) ORDER BY seq"
            yield [json.loads(text) for (text,) in await self._rows(query, *page)]

    async def latest_by_machine(self, selection: EventFilter) -> dict[str, Entry]:
        """By machine id: the latest selected event of each of `selection.machine_ids`."""
        found = await self._read(lambda db: find(db, selection, "entry", 1, of_each=True))
        return {entry["machine_id"]: entry for entry in map(json.loads, found)}

    async def recent_events(self, selection: EventFilter, most: int) -> list[Entry]:
        """So many events of each of `selection.machine_ids`, in the log's order."""
        found = await self._read(lambda db: find(db, selection, "entry", most, of_each=True))
        return [json.loads(text) for text in found]

    async def fleet_records(
        self, fleet: str, machine_ids: Collection[str] | None
    ) -> list[MachineRecord]:
        """Departed ones too, until they are pruned."""

        def work(db: Transaction) -> list[MachineRecord]:
            found = db.execute("SELECT id, record FROM machines WHERE fleet = ?", (fleet,))
            return [
                tables.decode(_adapter(MachineRecord), text)
                for key, text in found
                if machine_ids is None or key in machine_ids
            ]

        return await self._read(work)

    async def kinds(self) -> list[tuple[str, str]]:
        """Each pair of a fleet and an event's name that has been logged."""
        return await self._read(kinds_by_fleet)

    async def machines(self, name: str | None = None) -> list[KnownMachine]:
        """All of them, or those with that name or id. Departed ones too, until they are pruned."""
        query = "SELECT id, fleet, name, departed FROM machines"
        found = await (
            self._rows(query)
            if name is None
            else self._rows(f"{query} WHERE name = ? OR id = ?", name, name)
        )
        return [
            KnownMachine(key, fleet, name, bool(departed)) for key, fleet, name, departed in found
        ]

    async def records(self, machine_ids: Collection[str]) -> dict[str, MachineRecord]:
        """By id, departed or not."""
        wanted, records = list(machine_ids), {}
        for start in range(0, len(wanted), _PAGE):
            page = wanted[start : start + _PAGE]
            query = f"SELECT id, record FROM machines WHERE id IN ({_marks(page)})"
            for key, text in await self._rows(query, *page):
                records[key] = tables.decode(_adapter(MachineRecord), text)
        return records

    async def observed_periods(self, fleet: str) -> list[ObservedPeriod]:
        """When the fleet was watched, oldest first. The first release kept no such record."""

        def work(db: Transaction) -> list[ObservedPeriod]:
            row = db.execute("SELECT record FROM fleets WHERE name = ?", (fleet,)).fetchone()
            latest = row and tables.decode(_adapter(FleetRecord), row[0]).watch
            earlier = tables.read_documents(db, fleet, OBSERVED_PERIODS, None).values()
            return sorted([*earlier, *filter(None, [latest])], key=lambda watch: watch.began)

        return await self._read(work)

    async def keys(self, fleet: str, folder: DocumentKind[Any]) -> list[str]:
        """Of a folder's papers, without the cost of reading them."""
        query = "SELECT key FROM papers WHERE fleet = ? AND folder = ?"
        return [key for (key,) in await self._rows(query, fleet, folder.name)]

    async def _rows(self, query: str, *values: object) -> list[Any]:
        return await self._read(lambda db: db.execute(query, values).fetchall())

    async def _read(self, work: Callable[[Transaction], _T]) -> _T:
        return await self._database.run(work, write=False)


def _marks(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


# PART survey
# Reads that span a whole fleet, for its status and its report. They change nothing.


class Survey:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def clock(self) -> Callable[[], Moment]:
        return await self._database.clock()

    async def records(self, fleet: str, machine_ids: Collection[str] | None) -> list[MachineRecord]:
        """Departed ones too, until they are pruned."""

        def work(db: Transaction) -> list[MachineRecord]:
            found = db.execute("SELECT id, record FROM machines WHERE fleet = ?", (fleet,))
            return [
                tables.decode(tables.MACHINE_RECORD, text)
                for key, text in found
                if machine_ids is None or key in machine_ids
            ]

        return await self._database.run(work, write=False)

    async def latest_of_each(self, selection: EventFilter, most: int) -> list[Entry]:
        """So many events of each of `selection.machine_ids`, in the log's order."""

        def work(db: Transaction) -> list[str]:
            return find(db, selection, "entry", most, of_each=True)

        return [json.loads(text) for text in await self._database.run(work, write=False)]

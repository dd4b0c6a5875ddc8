"""Queries about the past: events, and machines that may have left. They change nothing."""

import json
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.events import Entry, timestamp
from fleetwatch.model.fleet_record import OBSERVED_PERIODS, ObservedPeriod
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.store import tables
from fleetwatch.store.database import Database, Transaction

_T = TypeVar("_T")

_CONTAINS = "replace(entry, ?, '') <> entry"
_PAGE = 500


@dataclass(frozen=True, slots=True)
class EventFilter:
    """Which events are wanted: each part that is given must match. Times are inclusive."""

    since: float | None = None  # by the wall clock
    until: float | None = None
    fleets: Collection[str] | None = None
    machine_ids: Collection[str] | None = None
    kinds: Collection[str] | None = None  # names, or patterns such as "machine.*"
    # Any one of these (field, value) pairs, whether in the event itself or in its evidence.
    having: Collection[tuple[str, str]] = ()

    def matches(self, entry: Entry) -> bool:
        return (
            (self.since is None or entry["ts"] >= _ts(self.since))
            and (self.until is None or entry["ts"] <= _ts(self.until))
            and (self.fleets is None or entry["fleet"] in self.fleets)
            and (self.machine_ids is None or entry.get("machine_id") in self.machine_ids)
            and self.matches_kind(entry["event"])
            and (not self.having or any(pair in json.dumps(entry) for pair in _json_pairs(self)))
        )

    def matches_kind(self, name: str) -> bool:
        return self.kinds is None or any(fnmatchcase(name, pattern) for pattern in self.kinds)


@dataclass(frozen=True, slots=True)
class KnownMachine:
    """A machine that some fleet has, or once had."""

    id: str
    fleet: str
    name: str
    departed: bool


class HistoryQueries:
    """`Store.history`. Events are found by an index, however many there are."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def events(self, wanted: EventFilter, *, last: int | None = None) -> list[Entry]:
        """The matching events in the log's order: all of them, or only the `last` latest."""
        found = await self._read(lambda db: _find_events(db, wanted, "entry", last))
        return [json.loads(text) for text in found]

    async def pages(
        self, wanted: EventFilter, *, last: int | None = None, up_to: int | None = None
    ) -> AsyncIterator[list[Entry]]:
        """Like `events`, but a page at a time and only up to the sequence number `up_to`.

        This is for results that do not fit in memory. A slow reader blocks nobody.
        """
        numbers = await self._read(lambda db: _find_events(db, wanted, "seq", last))
        numbers = [seq for seq in numbers if up_to is None or seq <= up_to]
        for start in range(0, len(numbers), _PAGE):
            page = numbers[start : start + _PAGE]
            query = (
                f"SELECT entry FROM events WHERE seq IN ({tables.placeholders(page)}) ORDER BY seq"
            )
            yield [json.loads(text) for (text,) in await self._rows(query, *page)]

    async def latest_by_machine(self, wanted: EventFilter) -> dict[str, Entry]:
        """By machine id: the latest selected event of each of `wanted.machine_ids`."""
        found = await self._read(lambda db: _find_events(db, wanted, "entry", 1, per_machine=True))
        return {entry["machine_id"]: entry for entry in map(json.loads, found)}

    async def recent_events(self, wanted: EventFilter, most: int) -> list[Entry]:
        """The `most` latest events of each of `wanted.machine_ids`, in the log's order."""
        found = await self._read(
            lambda db: _find_events(db, wanted, "entry", most, per_machine=True)
        )
        return [json.loads(text) for text in found]

    async def fleet_records(
        self, fleet: str, machine_ids: Collection[str] | None
    ) -> list[MachineRecord]:
        """The fleet's records, or only those in `machine_ids`. Includes unpruned departed ones."""

        def work(db: Transaction) -> list[MachineRecord]:
            found = db.execute("SELECT id, record FROM machines WHERE fleet = ?", (fleet,))
            return [
                tables.decode(tables.MACHINE_RECORD, text)
                for key, text in found
                if machine_ids is None or key in machine_ids
            ]

        return await self._read(work)

    async def kinds(self) -> list[tuple[str, str]]:
        """Each pair of a fleet and an event's name that has been logged."""
        return await self._read(_kinds_by_fleet)

    async def machines(self, name: str | None = None) -> list[KnownMachine]:
        """All machines, or those with that name or id. Includes departed ones, until pruned."""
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
        """These machines' records by id, including departed machines."""
        ids, records = list(machine_ids), {}
        for start in range(0, len(ids), _PAGE):
            page = ids[start : start + _PAGE]
            query = f"SELECT id, record FROM machines WHERE id IN ({tables.placeholders(page)})"
            for key, text in await self._rows(query, *page):
                records[key] = tables.decode(tables.MACHINE_RECORD, text)
        return records

    async def observed_periods(self, fleet: str) -> list[ObservedPeriod]:
        """When the fleet was watched, oldest first. The first release kept no such record."""

        def work(db: Transaction) -> list[ObservedPeriod]:
            latest = tables.read_fleet(db, fleet).watch
            earlier = tables.read_documents(db, fleet, OBSERVED_PERIODS, None).values()
            return sorted([*earlier, *filter(None, [latest])], key=lambda period: period.began)

        return await self._read(work)

    async def keys(self, fleet: str, kind: DocumentKind[Any]) -> list[str]:
        """The keys of a fleet's documents of one kind, without the cost of reading them."""
        query = "SELECT key FROM papers WHERE fleet = ? AND folder = ?"
        return [key for (key,) in await self._rows(query, fleet, kind.name)]

    async def _rows(self, query: str, *values: object) -> list[Any]:
        return await self._read(lambda db: db.execute(query, values).fetchall())

    async def _read(self, work: Callable[[Transaction], _T]) -> _T:
        return await self._database.run(work, write=False)


def _find_events(
    db: Transaction,
    wanted: EventFilter,
    column: str,
    last: int | None,
    *,
    per_machine: bool = False,
) -> list[Any]:
    """One column of the matching events, or of the `last` latest, in the log's order."""
    tail = "" if last is None else f" ORDER BY ts DESC, seq DESC LIMIT {int(last)}"
    found = [
        row
        for where, values in _index_ranges(db, wanted)
        for row in db.execute(f"SELECT ts, seq, {column} FROM events WHERE {where}{tail}", values)
    ]
    if last is not None and not per_machine:
        found = sorted(found, reverse=True)[:last]
    return [row[2] for row in sorted(found, key=lambda row: row[1])]


def _index_ranges(db: Transaction, wanted: EventFilter) -> Iterator[tuple[str, list[str]]]:
    """SQL conditions and their values. Each condition scans a single range of one index."""
    where = "ts >= ? AND ts <= ?"
    values = [_ts(wanted.since or 0), "9" if wanted.until is None else _ts(wanted.until)]
    if pairs := _json_pairs(wanted):
        # The two databases share no JSON functions, and SQLite's LIKE ignores case.
        where += f" AND ({' OR '.join(_CONTAINS for _ in pairs)})"
        values += pairs
    if wanted.fleets is not None or wanted.kinds is not None:
        logged = [
            (fleet, kind)
            for fleet, kind in _kinds_by_fleet(db)
            if wanted.matches_kind(kind) and (wanted.fleets is None or fleet in wanted.fleets)
        ]
        if wanted.machine_ids is None or not logged:
            for fleet, kind in logged:
                yield f"fleet = ? AND event = ? AND {where}", [fleet, kind, *values]
            return
        for place, column in enumerate(("fleet", "event")):
            names = {pair[place] for pair in logged}
            # `|| ''` makes the column an expression, so that the planner uses the machine index.
            where += f" AND {column} || '' IN ({tables.placeholders(names)})"
            values += names
    if wanted.machine_ids is None:
        yield where, values
    else:
        for machine_id in set(wanted.machine_ids):
            yield f"machine_id = ? AND {where}", [machine_id, *values]


def _kinds_by_fleet(db: Transaction) -> list[tuple[str, str]]:
    """Each logged (fleet, kind) pair. Skips through the index, where DISTINCT would scan it all."""
    return [
        (fleet, kind)
        for fleet in _distinct(db, "fleet", "")
        for kind in _distinct(db, "event", "fleet = ? AND", fleet)
    ]


def _distinct(db: Transaction, column: str, where: str, *values: str) -> Iterator[str]:
    query, value = f"SELECT min({column}) FROM events WHERE {where} {column} > ?", ""
    while (value := db.execute(query, (*values, value)).fetchone()[0]) is not None:
        yield value


def _json_pairs(wanted: EventFilter) -> list[str]:
    return [json.dumps({field: value})[1:-1] for field, value in wanted.having]


def _ts(seconds: float) -> str:
    return timestamp(max(seconds, 0))

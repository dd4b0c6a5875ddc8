"""Questions about the past. They need no lease, and change nothing."""

import json
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter

from fleetwatch.model.event import Entry
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.papers import Folder
from fleetwatch.model.record import Record
from fleetwatch.model.watch import WATCHES, Watch
from fleetwatch.store import papers, rows
from fleetwatch.store.database import Database, Transaction
from fleetwatch.store.selection import Selection as Selection
from fleetwatch.store.selection import find, kinds_by_fleet

_T = TypeVar("_T")
_PAGE = 500


@dataclass(frozen=True, slots=True)
class Known:
    """A machine that some fleet has, or once had."""

    id: str
    fleet: str
    name: str
    departed: bool


class History:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def events(self, selection: Selection, *, last: int | None = None) -> list[Entry]:
        """In the log's order: all that are selected, or the latest so many."""
        found = await self._read(lambda db: find(db, selection, "entry", last))
        return [json.loads(text) for text in found]

    async def pages(
        self, selection: Selection, *, last: int | None = None, up_to: int | None = None
    ) -> AsyncIterator[list[Entry]]:
        """The same, up to that `seq`, for more than fit in memory. A slow reader blocks nobody."""
        numbers = await self._read(lambda db: find(db, selection, "seq", last))
        numbers = [seq for seq in numbers if up_to is None or seq <= up_to]
        for start in range(0, len(numbers), _PAGE):
            page = numbers[start : start + _PAGE]
            query = f"SELECT entry FROM events WHERE seq IN ({_marks(page)}) ORDER BY seq"
            yield [json.loads(text) for (text,) in await self._rows(query, *page)]

    async def last_of_each(self, selection: Selection) -> dict[str, Entry]:
        """By machine id: the latest selected event of each of `selection.machine_ids`."""
        found = await self._read(lambda db: find(db, selection, "entry", 1, of_each=True))
        return {entry["machine_id"]: entry for entry in map(json.loads, found)}

    async def recent_events(self, selection: Selection, most: int) -> list[Entry]:
        """So many events of each of `selection.machine_ids`, in the log's order."""
        found = await self._read(lambda db: find(db, selection, "entry", most, of_each=True))
        return [json.loads(text) for text in found]

    async def fleet_records(self, fleet: str, machine_ids: Collection[str] | None) -> list[Record]:
        """Departed ones too, until they are pruned."""

        def work(db: Transaction) -> list[Record]:
            found = db.execute("SELECT id, record FROM machines WHERE fleet = ?", (fleet,))
            return [
                rows.decode(_adapter(Record), text)
                for key, text in found
                if machine_ids is None or key in machine_ids
            ]

        return await self._read(work)

    async def kinds(self) -> list[tuple[str, str]]:
        """Each pair of a fleet and an event's name that has been logged."""
        return await self._read(kinds_by_fleet)

    async def machines(self, name: str | None = None) -> list[Known]:
        """All of them, or those with that name or id. Departed ones too, until they are pruned."""
        query = "SELECT id, fleet, name, departed FROM machines"
        found = await (
            self._rows(query)
            if name is None
            else self._rows(f"{query} WHERE name = ? OR id = ?", name, name)
        )
        return [Known(key, fleet, name, bool(departed)) for key, fleet, name, departed in found]

    async def records(self, machine_ids: Collection[str]) -> dict[str, Record]:
        """By id, departed or not."""
        wanted, records = list(machine_ids), {}
        for start in range(0, len(wanted), _PAGE):
            page = wanted[start : start + _PAGE]
            query = f"SELECT id, record FROM machines WHERE id IN ({_marks(page)})"
            for key, text in await self._rows(query, *page):
                records[key] = rows.decode(_adapter(Record), text)
        return records

    async def watches(self, fleet: str) -> list[Watch]:
        """When the fleet was watched, oldest first. The first release kept no such record."""

        def work(db: Transaction) -> list[Watch]:
            row = db.execute("SELECT record FROM fleets WHERE name = ?", (fleet,)).fetchone()
            latest = row and rows.decode(_adapter(FleetRecord), row[0]).watch
            earlier = papers.read(db, fleet, WATCHES, None).values()
            return sorted([*earlier, *filter(None, [latest])], key=lambda watch: watch.began)

        return await self._read(work)

    async def keys(self, fleet: str, folder: Folder[Any]) -> list[str]:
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

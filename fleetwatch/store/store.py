"""The store's operations, in portable SQL. Each is one transaction."""

import json
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Self, TypeVar

from fleetwatch.model.documents import DocumentKind, DocumentWrite
from fleetwatch.model.events import Entry, Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.store import tables
from fleetwatch.store.database import (
    CommitInDoubt,
    Database,
    Lease,
    LeaseHolder,
    LeaseLost,
    StoreError,
    Transaction,
)
from fleetwatch.store.inbox import OrderInbox
from fleetwatch.store.queries import HistoryQueries
from fleetwatch.util.aio import Batcher

_T = TypeVar("_T")

_READ_AT_ONCE = 500

_Cached = dict[str, tuple[float, MachineRecord]]  # by id, each with when it was saved


class Store:
    """Reads need no lease. A write for a fleet is refused unless its lease is still current."""

    def __init__(self, database: Database) -> None:
        self._database, self.leases = database, database.leases
        self.inbox = OrderInbox(database)
        self.history = HistoryQueries(database)
        self._key_reads = Batcher(partial(tables.read_host_keys, database))
        self._key_pins = Batcher(partial(tables.pin_host_keys, database))

    @property
    def problem(self) -> str | None:
        """Why new writes will be lost when this process ends. None if they are safe."""
        return self._database.problem

    async def clock(self) -> Callable[[], Moment]:
        """The steady clock that all users of this store agree on."""
        return await self._database.clock()

    def close(self) -> None:
        self._database.close()

    async def acquire(self, fleet: str, holder: str) -> Lease:
        return await self.leases.acquire(fleet, holder)

    async def release(self, lease: Lease) -> None:
        lease.has_ended = True
        await self.leases.release(lease)

    async def holders(self) -> dict[str, LeaseHolder]:
        """By fleet: who holds it, or held it last. A fleet that was never held is left out."""
        return await self.leases.holders()

    async def load(self, fleet: str) -> tuple[FleetRecord, list[MachineRecord]]:
        """The fleet's record, and those of its present machines."""

        def work(db: Transaction) -> tuple[FleetRecord, list[MachineRecord]]:
            fleet_record = tables.read_fleet(db, fleet)
            found = db.execute(
                "SELECT record FROM machines WHERE fleet = ? AND departed = 0", (fleet,)
            )
            records = [tables.decode(tables.MACHINE_RECORD, text) for (text,) in found]
            return fleet_record, records

        return await self._database.run(work, write=False)

    async def claim(
        self, lease: Lease, records: Sequence[MachineRecord], at: Moment
    ) -> list[MachineRecord]:
        """Take these machines for the fleet, but none that another live fleet is watching.

        Returns the record of each machine taken: the stored one, where there is one.
        """

        def work(db: Transaction) -> list[MachineRecord]:
            tables.lock_machines(db)
            return tables.claim_machines(
                db, lease.fleet, records, at, partial(self.leases.is_watched, db)
            )

        return await self._fenced(lease, work)

    async def commit(
        self,
        lease: Lease,
        at: Moment,
        records: Sequence[MachineRecord] = (),
        events: Sequence[Event] = (),
        fleet: FleetRecord | None = None,
        bad_cards: Collection[str] = (),
        orders_taken: Collection[int] = (),
        writes: Sequence[DocumentWrite] = (),
        unpinned: Collection[str] = (),
    ) -> list[Entry]:
        """Store all of this, or nothing. Returns the events as they were logged."""

        def work(db: Transaction) -> list[Entry]:
            self.leases.ensure_a_survivor(db, lease, records)
            if self.problem and tables.intends_a_call(db, records):
                raise StoreError(self.problem)
            tables.save_machines(db, records, at)
            if fleet:
                tables.save_fleet(db, lease.fleet, fleet)
            db.executemany(
                """INSERT INTO bad_cards VALUES (?, ?)
                ON CONFLICT (identity) DO UPDATE SET left_at = excluded.left_at""",
                [(identity, at.steady) for identity in bad_cards],
            )
            db.executemany("DELETE FROM orders WHERE number = ?", [(n,) for n in orders_taken])
            db.executemany(
                "DELETE FROM host_keys WHERE machine_id = ?", [(key,) for key in unpinned]
            )
            tables.write_documents(db, lease.fleet, writes, at)
            return tables.append_events(db, events, at)

        return await self._fenced(lease, work)

    async def documents(
        self, fleet: str, kind: DocumentKind[_T], key: str | None = None
    ) -> dict[str, _T]:
        """A fleet's documents of one kind, by key: all, or the one that is asked for."""
        return await self._database.run(
            lambda db: tables.read_documents(db, fleet, kind, key), write=False
        )

    async def abandoned_records(self, fleets: Collection[str]) -> list[MachineRecord]:
        """Machines owed a start or left drained, in fleets not in `fleets` that have no holder."""

        def work(db: Transaction) -> list[MachineRecord]:
            owners = db.execute("SELECT DISTINCT fleet FROM machines").fetchall()
            return [
                record
                for (fleet,) in owners
                if fleet not in fleets and not self.leases.is_watched(db, fleet)
                for record in tables.owed_or_drained(db, fleet)
            ]

        return await self._database.run(work)

    async def events_after(self, seq: int, limit: int = 1000) -> list[Entry]:
        def work(db: Transaction) -> list[Entry]:
            query = "SELECT entry FROM events WHERE seq > ? ORDER BY seq LIMIT ?"
            return [json.loads(entry) for (entry,) in db.execute(query, (seq, limit))]

        return await self._database.run(work, write=False)

    async def last_seq(self) -> int:
        return await self._database.run(lambda db: tables.read_counter(db, "seq"), write=False)

    async def bad_cards(self, among: Collection[str], left_after: float) -> set[str]:
        """The GPUs in `among` that a machine was moved off as faulty, after `left_after`."""

        def work(db: Transaction) -> set[str]:
            query = "SELECT 1 FROM bad_cards WHERE identity = ? AND left_at > ?"
            return {card for card in among if db.execute(query, (card, left_after)).fetchone()}

        return await self._database.run(work, write=False) if among else set()

    async def prune(self, before: float, cards_before: float) -> None:
        """Delete old events, departed machines, history documents and bad cards.

        An event is kept until every log file has it.
        """

        def work(db: Transaction) -> None:
            tables.lock_machines(db)
            tables.prune_machines(db, before)
            db.execute("DELETE FROM papers WHERE is_history = 1 AND saved_at < ?", (before,))
            db.execute("DELETE FROM bad_cards WHERE left_at < ?", (cards_before,))

        await self._database.run(lambda db: tables.prune_events(db, before))
        await self._database.run(work)

    async def logged_up_to(self, log: str = tables.SQLITE_LOG_NAME) -> int:
        return await self._database.run(lambda db: tables.logged_seq(db, log), write=False)

    async def mark_logged(self, seq: int, log: str = tables.SQLITE_LOG_NAME) -> bool:
        """Note that a log file has reached `seq`. False if the file must be another state's."""
        return await self._database.run(lambda db: tables.set_logged_seq(db, log, seq))

    async def host_key(self, machine_id: str) -> str | None:
        return await self._key_reads.join(machine_id)

    async def pin_host_key(self, machine_id: str, public_key: str) -> None:
        await self._key_pins.join((machine_id, public_key))

    async def unpin_host_key(self, record: MachineRecord, event: Event, at: Moment) -> None:
        def work(db: Transaction) -> None:
            db.execute("DELETE FROM host_keys WHERE machine_id = ?", (record.machine.id,))
            tables.append_events(db, [event], at)

        await self._database.run(work)

    async def _fenced(self, lease: Lease, work: Callable[[Transaction], _T]) -> _T:
        def checked(db: Transaction) -> _T:
            if not (lease.is_valid and self.leases.is_current(db, lease)):
                raise LeaseLost(lease.fleet)
            return work(db)

        try:
            return await self._database.run(checked)
        except (LeaseLost, CommitInDoubt):
            # After a commit in doubt, memory and the store may differ. Only a new lease and a
            # reload can correct that.
            lease.has_ended = True
            raise LeaseLost(lease.fleet) from None


class CachingStore(Store):
    """For a reader that loads the same fleets over and over: it decodes only what has changed."""

    def __init__(self, database: Database) -> None:
        super().__init__(database)
        self._cache: dict[str, _Cached] = {}

    async def load(self, fleet: str) -> tuple[FleetRecord, list[MachineRecord]]:
        """A record that has not changed is the same object that the last call returned."""
        known = self._cache.get(fleet, {})

        def work(db: Transaction) -> tuple[FleetRecord, _Cached]:
            return tables.read_fleet(db, fleet), _refreshed(db, fleet, known)

        fleet_record, self._cache[fleet] = await self._database.run(work, write=False)
        return fleet_record, [record for _, record in self._cache[fleet].values()]


def _refreshed(db: Transaction, fleet: str, known: _Cached) -> _Cached:
    # Compare every row's `saved_at`, not just the newest: commits can land out of time order.
    query = "SELECT id, saved_at FROM machines WHERE fleet = ? AND departed = 0"
    saved = dict(db.execute(query, (fleet,)).fetchall())
    cached = {key: entry for key, entry in known.items() if saved.get(key) == entry[0]}
    changed = [key for key in saved if key not in cached]
    for start in range(0, len(changed), _READ_AT_ONCE):
        page = changed[start : start + _READ_AT_ONCE]
        query = f"SELECT id, record FROM machines WHERE id IN ({tables.placeholders(page)})"
        for key, text in db.execute(query, page):
            cached[key] = saved[key], tables.decode(tables.MACHINE_RECORD, text)
    return cached


class EventTail:
    """A position in the event table.

    `async for entries in tail` gives what is new, a page at a time, and ends when it has caught up.
    The next loop goes on from there.
    """

    def __init__(self, store: Store, after: int) -> None:
        self._store = store
        self.seq = after  # of the last event that was handed out

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> list[Entry]:
        entries = await self._store.events_after(self.seq)
        if not entries:
            raise StopAsyncIteration
        self.seq = entries[-1]["seq"]
        return entries

"""The store's operations, in portable SQL. Each is one transaction."""

import json
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from pydantic import TypeAdapter

from fleetwatch.model.event import Entry, Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.papers import Filing, Folder
from fleetwatch.model.record import Record
from fleetwatch.store import host_keys, logs, machines, papers, rows
from fleetwatch.store.convoy import Convoy
from fleetwatch.store.database import Database, Transaction
from fleetwatch.store.desk import Desk
from fleetwatch.store.errors import InDoubt, StoreError
from fleetwatch.store.history import History
from fleetwatch.store.leases import Holder
from fleetwatch.store.leases import Lease as Lease
from fleetwatch.store.leases import LeaseHeld as LeaseHeld
from fleetwatch.store.leases import LeaseLost as LeaseLost
from fleetwatch.store.survey import Survey

_T = TypeVar("_T")
_FLEET_RECORD = TypeAdapter(FleetRecord)


class Store:
    def __init__(self, database: Database) -> None:
        self._database, self.leases = database, database.leases
        self.desk = Desk(database)
        self.survey = Survey(database)
        self.history = History(database)
        self._key_reads = Convoy(partial(host_keys.read, database))
        self._key_pins = Convoy(partial(host_keys.pin, database))

    @property
    def problem(self) -> str | None:
        return self._database.problem

    async def clock(self) -> Callable[[], Moment]:
        """The steady clock that all who use this store agree on."""
        return await self._database.clock()

    def close(self) -> None:
        self._database.close()

    async def acquire(self, fleet: str, holder: str) -> Lease:
        return await self.leases.acquire(fleet, holder)

    async def release(self, lease: Lease) -> None:
        lease.has_ended = True
        await self.leases.release(lease)

    async def holders(self) -> dict[str, Holder]:
        """By fleet: who holds it, or held it last. A fleet that was never held is left out."""
        return await self.leases.holders()

    async def load(self, fleet: str) -> tuple[FleetRecord, list[Record]]:
        def work(db: Transaction) -> tuple[FleetRecord, list[Record]]:
            row = db.execute("SELECT record FROM fleets WHERE name = ?", (fleet,)).fetchone()
            found = db.execute(
                "SELECT record FROM machines WHERE fleet = ? AND departed = 0", (fleet,)
            )
            records = [rows.decode(machines.RECORD, text) for (text,) in found]
            return rows.decode(_FLEET_RECORD, row[0]) if row else FleetRecord(), records

        return await self._database.run(work, write=False)

    async def claim(self, lease: Lease, records: Sequence[Record], at: Moment) -> list[Record]:
        """Take these machines for the fleet, but none that another live fleet is watching.

        Returns the record of each machine taken: the stored one, where there is one.
        """

        def work(db: Transaction) -> list[Record]:
            machines.take_turn(db)
            return machines.claim(db, lease.fleet, records, at, partial(self.leases.is_watched, db))

        return await self._fenced(lease, work)

    async def commit(
        self,
        lease: Lease,
        at: Moment,
        records: Sequence[Record] = (),
        events: Sequence[Event] = (),
        fleet: FleetRecord | None = None,
        bad_cards: Collection[str] = (),
        orders_taken: Collection[int] = (),
        filings: Sequence[Filing] = (),
        unpinned: Collection[str] = (),
    ) -> list[Entry]:
        def work(db: Transaction) -> list[Entry]:
            self.leases.ensure_a_survivor(db, lease, records)
            if self.problem and machines.intends_a_call(db, records):
                raise StoreError(self.problem)
            machines.save(db, records, at)
            if fleet:
                db.execute(
                    """INSERT INTO fleets VALUES (?, ?)
                    ON CONFLICT (name) DO UPDATE SET record = excluded.record""",
                    (lease.fleet, rows.encode(_FLEET_RECORD, fleet)),
                )
            db.executemany(
                """INSERT INTO bad_cards VALUES (?, ?)
                ON CONFLICT (identity) DO UPDATE SET left_at = excluded.left_at""",
                [(identity, at.steady) for identity in bad_cards],
            )
            db.executemany("DELETE FROM orders WHERE number = ?", [(n,) for n in orders_taken])
            db.executemany(
                "DELETE FROM host_keys WHERE machine_id = ?", [(each,) for each in unpinned]
            )
            papers.file(db, lease.fleet, filings, at)
            return rows.append(db, events, at)

        return await self._fenced(lease, work)

    async def papers(self, fleet: str, folder: Folder[_T], key: str | None = None) -> dict[str, _T]:
        """By key: all in the folder, or else the one that is asked for, if it is there."""
        return await self._database.run(lambda db: papers.read(db, fleet, folder, key), write=False)

    async def debts_outside(self, fleets: Collection[str]) -> list[Record]:
        """Machines that are owed a start or left drained by some other fleet, which nobody runs."""

        def work(db: Transaction) -> list[Record]:
            owners = db.execute("SELECT DISTINCT fleet FROM machines").fetchall()
            return [
                record
                for (fleet,) in owners
                if fleet not in fleets and not self.leases.is_watched(db, fleet)
                for record in machines.owed_something(db, fleet)
            ]

        return await self._database.run(work)

    async def events_after(self, seq: int, limit: int = 1000) -> list[Entry]:
        def work(db: Transaction) -> list[Entry]:
            query = "SELECT entry FROM events WHERE seq > ? ORDER BY seq LIMIT ?"
            return [json.loads(entry) for (entry,) in db.execute(query, (seq, limit))]

        return await self._database.run(work, write=False)

    async def last_seq(self) -> int:
        return await self._database.run(lambda db: rows.counter(db, "seq"), write=False)

    async def bad_cards(self, among: Collection[str], left_after: float) -> set[str]:
        def work(db: Transaction) -> set[str]:
            query = "SELECT 1 FROM bad_cards WHERE identity = ? AND left_at > ?"
            return {each for each in among if db.execute(query, (each, left_after)).fetchone()}

        return await self._database.run(work, write=False) if among else set()

    async def prune(self, before: float, cards_before: float) -> None:
        """Forget old events, but none that a log file lacks, and machines long departed."""

        def work(db: Transaction) -> None:
            machines.take_turn(db)
            machines.prune(db, before)
            db.execute("DELETE FROM papers WHERE is_history = 1 AND saved_at < ?", (before,))
            db.execute("DELETE FROM bad_cards WHERE left_at < ?", (cards_before,))

        await self._database.run(lambda db: logs.prune(db, before))
        await self._database.run(work)

    async def logged_up_to(self, log: str = logs.SOLE) -> int:
        return await self._database.run(lambda db: logs.mark(db, log), write=False)

    async def mark_logged(self, seq: int, log: str = logs.SOLE) -> bool:
        """Note that a log file holds `seq`. Returns False if it cannot be this state's."""
        return await self._database.run(lambda db: logs.set_mark(db, log, seq))

    async def host_key(self, machine_id: str) -> str | None:
        return await self._key_reads.join(machine_id)

    async def pin_host_key(self, machine_id: str, public_key: str) -> None:
        await self._key_pins.join((machine_id, public_key))

    async def unpin_host_key(self, record: Record, event: Event, at: Moment) -> None:
        def work(db: Transaction) -> None:
            db.execute("DELETE FROM host_keys WHERE machine_id = ?", (record.machine.id,))
            rows.append(db, [event], at)

        await self._database.run(work)

    async def _fenced(self, lease: Lease, work: Callable[[Transaction], _T]) -> _T:
        def checked(db: Transaction) -> _T:
            if not (lease.stands and self.leases.is_current(db, lease)):
                raise LeaseLost(lease.fleet)
            return work(db)

        try:
            return await self._database.run(checked)
        except (LeaseLost, InDoubt):
            # In doubt, memory and the store may differ. Only a new lease and a reload mend that.
            lease.has_ended = True
            raise LeaseLost(lease.fleet) from None

"""The store's operations, in portable SQL. Each is one transaction."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from fleetwatch.model.event import Entry, Event
from fleetwatch.model.record import FleetRecord, Record
from fleetwatch.store.sqlite import Database, StoreError, Transaction

_T = TypeVar("_T")
_RECORD = TypeAdapter(Record)
_FLEET_RECORD = TypeAdapter(FleetRecord)


@dataclass(frozen=True, slots=True)
class Lease:
    fleet: str
    token: int  # grows with each new holder, and so fences off the last one


class LeaseHeld(Exception):
    """Another fleetwatch is acting on the fleet. The message names it."""


class LeaseLost(Exception):
    """Another fleetwatch has taken the fleet over. Nothing was written."""


class Store:
    def __init__(self, database: Database) -> None:
        self._database = database

    def close(self) -> None:
        self._database.close()

    async def acquire(self, fleet: str, holder: str) -> Lease:
        def work(db: Transaction) -> Lease:
            if not self._database.lock(fleet):
                row = db.execute("SELECT holder FROM leases WHERE fleet = ?", (fleet,)).fetchone()
                raise LeaseHeld(row[0] if row else "unknown")
            db.execute(
                """INSERT INTO leases VALUES (?, ?, 1) ON CONFLICT (fleet)
                DO UPDATE SET holder = excluded.holder, token = leases.token + 1""",
                (fleet, holder),
            )
            return Lease(fleet, _token(db, fleet))

        return await self._database.run(work)

    async def release(self, lease: Lease) -> None:
        await self._database.run(lambda _: self._database.unlock(lease.fleet), write=False)

    async def load(self, fleet: str) -> tuple[FleetRecord, list[Record]]:
        def work(db: Transaction) -> tuple[FleetRecord, list[Record]]:
            row = db.execute("SELECT record FROM fleets WHERE name = ?", (fleet,)).fetchone()
            rows = db.execute(
                "SELECT record FROM machines WHERE fleet = ? AND departed = 0", (fleet,)
            )
            records = [_decode(_RECORD, text) for (text,) in rows]
            return _decode(_FLEET_RECORD, row[0]) if row else FleetRecord(), records

        return await self._database.run(work, write=False)

    async def claim(self, lease: Lease, records: Sequence[Record]) -> list[Record]:
        """Take these machines for the fleet, but none that another live fleet is watching.

        Returns the record of each machine taken: the stored one, where there is one.
        """

        def work(db: Transaction) -> list[Record]:
            _check(db, lease)
            taken = []
            for record in records:
                row = db.execute(
                    "SELECT fleet, departed, record FROM machines WHERE id = ?",
                    (record.machine.id,),
                ).fetchone()
                if row is None:
                    _save(db, record)
                    taken.append(record)
                elif row[0] == lease.fleet or row[1] or not self._database.is_locked(row[0]):
                    db.execute(
                        "UPDATE machines SET fleet = ?, departed = 0 WHERE id = ?",
                        (lease.fleet, record.machine.id),
                    )
                    taken.append(_decode(_RECORD, row[2]))
            return taken

        return await self._database.run(work)

    async def commit(
        self,
        lease: Lease,
        now: float,
        records: Sequence[Record] = (),
        events: Sequence[Event] = (),
        fleet: FleetRecord | None = None,
    ) -> list[Entry]:
        def work(db: Transaction) -> list[Entry]:
            _check(db, lease)
            for record in records:
                _save(db, record)
            if fleet:
                db.execute(
                    """INSERT INTO fleets VALUES (?, ?)
                    ON CONFLICT (name) DO UPDATE SET record = excluded.record""",
                    (lease.fleet, _FLEET_RECORD.dump_json(fleet).decode()),
                )
            return [_append(db, event, now) for event in events]

        return await self._database.run(work)

    async def debts_outside(self, fleets: Collection[str]) -> list[Record]:
        """Machines that are owed a start by some other fleet, which nobody is running."""

        def work(db: Transaction) -> list[Record]:
            rows = db.execute("SELECT fleet, record FROM machines WHERE owed_start = 1").fetchall()
            return [
                _decode(_RECORD, text)
                for fleet, text in rows
                if fleet not in fleets and not self._database.is_locked(fleet)
            ]

        return await self._database.run(work)

    async def events_after(self, seq: int, limit: int = 1000) -> list[Entry]:
        def work(db: Transaction) -> list[Entry]:
            query = "SELECT entry FROM events WHERE seq > ? ORDER BY seq LIMIT ?"
            return [json.loads(entry) for (entry,) in db.execute(query, (seq, limit))]

        return await self._database.run(work, write=False)

    async def logged_up_to(self) -> int:
        return await self._database.run(lambda db: _counter(db, "logged"), write=False)

    async def mark_logged(self, seq: int) -> None:
        """Note that the log file holds `seq`. A file older than this store keeps its numbering."""
        query = "UPDATE counters SET value = ? WHERE name IN ('logged', 'seq') AND value < ?"
        await self._database.run(lambda db: db.execute(query, (seq, seq)).close())

    async def host_key(self, machine_id: str) -> str | None:
        return await self._database.run(lambda db: _host_key(db, machine_id), write=False)

    async def pin_host_key(self, machine_id: str, public_key: str) -> None:
        query = "INSERT INTO host_keys VALUES (?, ?) ON CONFLICT (machine_id) DO NOTHING"
        await self._database.run(lambda db: db.execute(query, (machine_id, public_key)).close())

    async def unpin_host_key(self, record: Record, event: Event, now: float) -> None:
        def work(db: Transaction) -> None:
            db.execute("DELETE FROM host_keys WHERE machine_id = ?", (record.machine.id,))
            _append(db, event, now)

        await self._database.run(work)


def _token(db: Transaction, fleet: str) -> int:
    return int(db.execute("SELECT token FROM leases WHERE fleet = ?", (fleet,)).fetchone()[0])


def _check(db: Transaction, lease: Lease) -> None:
    if _token(db, lease.fleet) != lease.token:
        raise LeaseLost(lease.fleet)


def _counter(db: Transaction, name: str) -> int:
    return int(db.execute("SELECT value FROM counters WHERE name = ?", (name,)).fetchone()[0])


def _host_key(db: Transaction, machine_id: str) -> str | None:
    query = "SELECT public_key FROM host_keys WHERE machine_id = ?"
    row = db.execute(query, (machine_id,)).fetchone()
    return row[0] if row else None


def _save(db: Transaction, record: Record) -> None:
    db.execute(
        """INSERT INTO machines VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        fleet = excluded.fleet, name = excluded.name, departed = excluded.departed,
        owed_start = excluded.owed_start, record = excluded.record""",
        (
            record.machine.id,
            record.fleet,
            record.machine.name,
            int(record.departed),
            int(bool(record.repair and record.repair.owes_start)),
            _RECORD.dump_json(record).decode(),
        ),
    )


def _append(db: Transaction, event: Event, now: float) -> Entry:
    db.execute("UPDATE counters SET value = value + 1 WHERE name = 'seq'")
    entry = event.entry(_counter(db, "seq"), now)
    db.execute(
        "INSERT INTO events VALUES (?, ?, ?, ?, ?, ?)",
        (entry["seq"], entry["ts"], event.event, event.fleet, event.machine_id, json.dumps(entry)),
    )
    return entry


def _decode(kind: TypeAdapter[_T], text: str) -> _T:
    try:
        return kind.validate_json(text)
    except ValidationError as error:
        raise StoreError(
            "the state holds a record that this fleetwatch cannot read. "
            "Upgrade fleetwatch, or restore the state from a backup."
        ) from error

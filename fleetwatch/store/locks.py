"""Leases on SQLite: a file lock, which the kernel frees the moment that its holder dies.

Locks are tried only in write transactions, so that a look at one never gets in a taker's way.
"""

import asyncio
import fcntl
import os
from collections.abc import Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from fleetwatch.model.alarm import Alarm
from fleetwatch.model.record import Record
from fleetwatch.model.replica import Offer
from fleetwatch.store import presence
from fleetwatch.store.database import Database, Transaction
from fleetwatch.store.leases import Holder, Lease, LeaseHeld


class FileLeases:
    pause = 2.0

    def __init__(self, database: Database, folder: Path | None) -> None:
        self._database, self._folder = database, folder
        self._locks: dict[str, int | None] = {}
        self._presence = presence.Presence(folder) if folder else None
        self.is_actor = False  # it has asked for a lease, so the state is its to keep

    @property
    def holds_any(self) -> bool:
        return bool(self._locks)

    async def acquire(self, fleet: str, holder: str) -> Lease:
        self.is_actor = True
        if self._presence:
            self._presence.announce()

        def work(db: Transaction) -> Lease:
            if not self._lock(fleet):
                row = db.execute("SELECT holder FROM leases WHERE fleet = ?", (fleet,)).fetchone()
                raise LeaseHeld(row[0] if row else "unknown")
            db.execute(
                """INSERT INTO leases (fleet, holder, token) VALUES (?, ?, 1) ON CONFLICT (fleet)
                DO UPDATE SET holder = excluded.holder, token = leases.token + 1""",
                (fleet, holder),
            )
            return Lease(fleet, _token(db, fleet))

        return await self._database.run(work)

    async def release(self, lease: Lease) -> None:
        await self._database.run(lambda _: self._unlock(lease.fleet), write=False)

    async def holders(self) -> dict[str, Holder]:
        def work(db: Transaction) -> dict[str, Holder]:
            found = db.execute("SELECT fleet, holder FROM leases").fetchall()
            return {fleet: Holder(name, self.is_watched(db, fleet)) for fleet, name in found}

        return await self._database.run(work)

    async def roster(self, offer: Offer) -> None:
        return None

    async def leave(self) -> None:
        """The locks go with the process."""

    def publish(self, alarms: Sequence[Alarm]) -> None:
        if self._presence:
            self._presence.alarms = alarms

    async def alarms(self) -> list[Alarm]:
        return await asyncio.to_thread(presence.alarms, self._folder) if self._folder else []

    def relock(self) -> bool:
        """Lock anew any file that was deleted or replaced. Returns False if another was first."""
        for fleet, descriptor in list(self._locks.items()):
            assert descriptor is not None
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), self._path(fleet).stat()):
                    continue
            if (fresh := _locked(self._path(fleet))) is None:
                return False
            self._locks[fleet] = fresh
            os.close(descriptor)
        return True

    def is_current(self, db: Transaction, lease: Lease) -> bool:
        return _token(db, lease.fleet) == lease.token

    def is_watched(self, db: Transaction, fleet: str) -> bool:
        if fleet in self._locks or not self._lock(fleet):
            return True
        self._unlock(fleet)
        return False

    def ensure_a_survivor(self, db: Transaction, lease: Lease, records: Sequence[Record]) -> None:
        """All who share the file share a machine, which none of them stops."""

    def close(self) -> None:
        for fleet in list(self._locks):
            self._unlock(fleet)
        if self._presence:
            self._presence.close()

    def _lock(self, fleet: str) -> bool:
        if self._folder is None or fleet in self._locks:
            self._locks.setdefault(fleet, None)
            return True
        if (descriptor := _locked(self._path(fleet))) is not None:
            self._locks[fleet] = descriptor
        return descriptor is not None

    def _path(self, fleet: str) -> Path:
        assert self._folder
        return self._folder / f"lease-{sha256(fleet.encode()).hexdigest()[:16]}.lock"

    def _unlock(self, fleet: str) -> None:
        descriptor = self._locks.pop(fleet, None)
        if descriptor is not None:
            os.close(descriptor)


def _locked(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _token(db: Transaction, fleet: str) -> int:
    return int(db.execute("SELECT token FROM leases WHERE fleet = ?", (fleet,)).fetchone()[0])

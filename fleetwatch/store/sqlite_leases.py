"""Leases on SQLite: a file lock, which the kernel frees the moment that its holder dies.

Locks are tried only inside write transactions, so a process that is just testing a lock never
blocks one that wants to take it.
"""

import asyncio
import fcntl
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from pydantic import TypeAdapter

from fleetwatch.model.alarms import Alarm
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.replicas import ReplicaOffer
from fleetwatch.store import tables
from fleetwatch.store.database import Database, Lease, LeaseHeld, LeaseHolder, Transaction
from fleetwatch.util.users import give_to_folder_owner

_ALARMS: TypeAdapter[Sequence[Alarm]] = TypeAdapter(Sequence[Alarm])
_MOST_PROCESSES = 16  # per state; further processes work, but others cannot find them
_SOCKET_TIMEOUT = 1.0
_LONGEST_ANSWER = 16 << 20
_CREDENTIALS = struct.Struct("iII")  # process, user, group


class FileLeases:
    """A lock file for each fleet. With no folder, the database is in memory and has one user."""

    pause = 2.0

    def __init__(self, database: Database, folder: Path | None) -> None:
        self._database, self._folder = database, folder
        self._locks: dict[str, int | None] = {}  # file descriptors, by fleet
        self._presence = _PresenceSocket(folder) if folder else None
        self.has_asked_for_a_lease = False  # if so, this process writes back a deleted state

    @property
    def holds_any(self) -> bool:
        return bool(self._locks)

    async def acquire(self, fleet: str, holder: str) -> Lease:
        self.has_asked_for_a_lease = True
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

    async def holders(self) -> dict[str, LeaseHolder]:
        def work(db: Transaction) -> dict[str, LeaseHolder]:
            found = db.execute("SELECT fleet, holder FROM leases").fetchall()
            return {fleet: LeaseHolder(name, self.is_watched(db, fleet)) for fleet, name in found}

        return await self._database.run(work)

    async def join(self, offer: ReplicaOffer) -> None:
        return None

    async def leave(self) -> None:
        """Nothing to do: the locks are freed when the process ends."""

    def publish(self, alarms: Sequence[Alarm]) -> None:
        if self._presence:
            self._presence.alarms = alarms

    async def alarms(self) -> list[Alarm]:
        return await asyncio.to_thread(_published_alarms, self._folder) if self._folder else []

    def relock(self) -> bool:
        """Retake locks whose files were deleted or replaced. False if another process has one."""
        for fleet, descriptor in list(self._locks.items()):
            assert descriptor is not None
            with suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(descriptor), self._path(fleet).stat()):
                    continue
            if (fresh := _try_lock(self._path(fleet))) is None:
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

    def ensure_a_survivor(
        self, db: Transaction, lease: Lease, records: Sequence[MachineRecord]
    ) -> None:
        """Nothing to check: all users of the file run on one machine, which none of them stops."""

    def close(self) -> None:
        for fleet in list(self._locks):
            self._unlock(fleet)
        if self._presence:
            self._presence.close()

    def _lock(self, fleet: str) -> bool:
        if self._folder is None or fleet in self._locks:
            self._locks.setdefault(fleet, None)
            return True
        if (descriptor := _try_lock(self._path(fleet))) is not None:
            self._locks[fleet] = descriptor
        return descriptor is not None

    def _path(self, fleet: str) -> Path:
        assert self._folder
        return self._folder / f"lease-{sha256(fleet.encode()).hexdigest()[:16]}.lock"

    def _unlock(self, fleet: str) -> None:
        descriptor = self._locks.pop(fleet, None)
        if descriptor is not None:
            os.close(descriptor)


def _try_lock(path: Path) -> int | None:
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o644)
    give_to_folder_owner(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def _token(db: Transaction, fleet: str) -> int:
    return int(db.execute("SELECT token FROM leases WHERE fleet = ?", (fleet,)).fetchone()[0])


class _PresenceSocket:
    """A socket by which a process that acts on a state can be found, and asked for its alarms.

    It is in Linux's abstract namespace, so it works with the folder deleted or its disk full.
    """

    def __init__(self, folder: Path) -> None:
        self.alarms: Sequence[Alarm] = ()
        self._folder = folder
        self._listener: socket.socket | None = None

    def announce(self) -> None:
        if self._listener:
            return
        listener = socket.socket(socket.AF_UNIX)
        for address in _addresses(self._folder):
            with suppress(OSError):  # the address is in use
                listener.bind(address)
                listener.listen()
                self._listener = listener
                threading.Thread(target=self._answer, args=[listener], daemon=True).start()
                return
        listener.close()

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            listener.shutdown(socket.SHUT_RDWR)
            listener.close()

    def _answer(self, listener: socket.socket) -> None:
        while self._listener is listener:
            try:
                with listener.accept()[0] as client:
                    client.settimeout(_SOCKET_TIMEOUT)
                    if _is_trusted(client):
                        client.sendall(tables.encode(_ALARMS, self.alarms).encode())
            except OSError:
                if self._listener is listener:
                    time.sleep(0.01)  # the process may be out of file descriptors


def processes_using(folder: Path) -> list[int]:
    """The ids of the processes that act on the state in that folder."""
    return [_peer(connection)[0] for connection in _connections(folder)]


def _published_alarms(folder: Path) -> list[Alarm]:
    found: list[Alarm] = []
    for connection in _connections(folder):
        with suppress(OSError, ValueError), connection.makefile("rb") as answer:
            found += _ALARMS.validate_json(answer.read(_LONGEST_ANSWER))
    return found


def _connections(folder: Path) -> Iterator[socket.socket]:
    for address in _addresses(folder):
        with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_SOCKET_TIMEOUT)
            connection.connect(address)
            if _is_trusted(connection):
                yield connection


def _addresses(folder: Path) -> list[str]:
    name = sha256(os.fsencode(os.path.realpath(folder))).hexdigest()[:32]
    return [f"\0fleetwatch/{name}/{slot}" for slot in range(_MOST_PROCESSES)]


def _is_trusted(connection: socket.socket) -> bool:
    """Whether the peer is our user, or either side is root. Any user can use these addresses."""
    ours, theirs = os.geteuid(), _peer(connection)[1]
    return theirs in (0, ours) or ours == 0


def _peer(connection: socket.socket) -> tuple[int, ...]:
    raw = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return _CREDENTIALS.unpack(raw)

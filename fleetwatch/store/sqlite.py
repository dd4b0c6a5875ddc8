"""All that is particular to SQLite: files, pragmas and its thread."""

import asyncio
import fcntl
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Self, TypeVar

from fleetwatch.model.moment import Moment
from fleetwatch.store import migrations, presence, rescue
from fleetwatch.store.clock import steady_clock
from fleetwatch.store.database import Transaction
from fleetwatch.store.errors import StoreError
from fleetwatch.store.glance import STATE_FILE as _FILE
from fleetwatch.store.locks import FileLeases

log = logging.getLogger("fleetwatch")

_T = TypeVar("_T")

_BUSY_SECONDS = 10
_RESCUE_SECONDS = 10  # to wait for the process that has a deleted state open
_RESCUE_PAUSE = 2
_DELETING_TAKES = 0.1  # `rm -r` is left to finish


class Database:
    def __init__(self, connection: sqlite3.Connection, folder: Path | None) -> None:
        self._connection = connection
        self._folder = folder
        # Memory never waits, and without a thread it also works on a virtual clock.
        self._thread = ThreadPoolExecutor(1, "store") if folder else None
        self.leases = FileLeases(self, folder)
        self.problem: str | None = None
        self._rescue_at = 0.0
        self._files = rescue.identity(folder) if folder else None

    @classmethod
    def open(cls, folder: Path, *, create: bool = True, check: bool = False) -> Self:
        with _explained(folder):
            _await_rescue(folder)
            if create:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not (folder / _FILE).exists():
                    (folder / _FILE).touch(mode=0o600)
            elif not (folder / _FILE).exists():
                raise StoreError(f"there is no state in {folder}; run `fleetwatch sweep` first")
            return cls(_open(folder, check=check), folder)

    @classmethod
    def in_memory(cls, copy_of: Path | None = None) -> Self:
        """A scratch store, which begins as a copy of the one in a folder if there is one."""
        connection = _connect(":memory:")
        with _explained(copy_of):
            if copy_of and (copy_of / _FILE).exists():
                with closing(_connect(copy_of / _FILE)) as original:
                    original.backup(connection)
            _migrate(connection, copy_of)
        return cls(connection, None)

    @classmethod
    def filled(cls, version: int, fill: Callable[[Transaction], None]) -> Self:
        """A scratch store, whose rows are given in that format."""
        connection = _connect(":memory:")
        migrations.apply(connection, 0, up_to=version)
        fill(connection)
        _migrate(connection, None)
        return cls(connection, None)

    @property
    def is_shared(self) -> bool:
        return self._folder is not None

    async def run(self, work: Callable[[Transaction], _T], *, write: bool = True) -> _T:
        def transact() -> _T:
            with _explained(self._folder):
                if self._folder and rescue.identity(self._folder) != self._files:
                    self._recover(self._folder)
                with _transaction(self._connection, write):
                    return work(self._connection)

        if self._thread is None:
            return transact()
        return await asyncio.get_running_loop().run_in_executor(self._thread, transact)

    async def clock(self) -> Callable[[], Moment]:
        return await steady_clock(self)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(cancel_futures=True)
        self._connection.close()
        self.leases.close()

    def _recover(self, folder: Path) -> None:
        """The files that are open here are no longer the ones in the folder."""
        if not self.leases.is_actor:
            _await_rescue(folder)
            if not exists(folder):
                raise StoreError(f"the state in {folder} has been deleted or moved")
        elif self.leases.holds_any or not exists(folder):
            if time.monotonic() < self._rescue_at:
                return
            try:
                self._write_back(folder)
            except (OSError, sqlite3.Error) as error:
                problem = (
                    f"the state in {folder} was deleted or replaced, and cannot be written back "
                    f"({getattr(error, 'strerror', error)}). Starts that are owed are made, and "
                    "no repair is begun. Restore the folder, or restart once no start is owed."
                )
                if problem != self.problem:
                    log.error("%s", problem)
                self.problem, self._rescue_at = problem, time.monotonic() + _RESCUE_PAUSE
                return
        old, self._connection = self._connection, _open(folder, check=False)
        old.close()
        self._files, self.problem = rescue.identity(folder), None

    def _write_back(self, folder: Path) -> None:
        if not self.problem:
            time.sleep(_DELETING_TAKES)
        # The write lock makes processes that share the old files take turns.
        with _transaction(self._connection, write=True):
            if rescue.has_been_done(self._connection, folder):
                self.leases.relock()  # a lease that another was first to take is fenced off
                return
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.leases.relock():
                raise StoreError(
                    f"the state in {folder} was replaced, and another fleetwatch is acting on the "
                    "new one. This one does nothing until that one has ended."
                )
            with _alone_in(folder):
                aside = rescue.write_back(self._connection, folder)
        log.error(
            "the state in %s was deleted, moved or replaced while in use, and has been written "
            "back%s. To begin afresh or from a backup, stop fleetwatch first.",
            folder,
            f"; what was there is now {aside.name}" if aside else "",
        )


def exists(folder: Path) -> bool:
    return os.path.exists(folder / _FILE)


def _await_rescue(folder: Path) -> None:
    """A new state beside a deleted one that is still in use would give a fleet two actors."""
    give_up_at = time.monotonic() + _RESCUE_SECONDS
    while not exists(folder) and (users := presence.processes(folder)):
        if time.monotonic() > give_up_at:
            raise StoreError(
                f"the state in {folder} was deleted or moved, but process {users[0]} is still "
                "using it and has not written it back. See that process's log, or stop it."
            )
        time.sleep(0.1)


def _open(folder: Path, *, check: bool) -> sqlite3.Connection:
    # Switching to WAL does not wait its turn, so first runs must not race.
    with _alone_in(folder):
        connection = _connect(folder / _FILE)
        try:
            _version(connection, folder)
            if check:
                _check_whole(connection)
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            _migrate(connection, folder)
        except BaseException:
            connection.close()
            raise
    return connection


@contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _connect(path: Path | str) -> sqlite3.Connection:
    return sqlite3.connect(path, _BUSY_SECONDS, isolation_level=None, check_same_thread=False)


@contextmanager
def _transaction(connection: sqlite3.Connection, write: bool) -> Iterator[None]:
    connection.execute("BEGIN IMMEDIATE" if write else "BEGIN")
    with connection:
        yield


def _version(connection: sqlite3.Connection, folder: Path | None) -> int:
    if not connection.execute("SELECT 1 FROM sqlite_master").fetchone():
        return 0
    (version,) = connection.execute("SELECT value FROM counters WHERE name = 'schema'").fetchone()
    return migrations.readable(version, folder)


def _check_whole(connection: sqlite3.Connection) -> None:
    (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
    if result != "ok":
        raise sqlite3.DatabaseError("the database is damaged")


def _migrate(connection: sqlite3.Connection, folder: Path | None) -> None:
    with _transaction(connection, write=True):
        migrations.apply(connection, _version(connection, folder))


@contextmanager
def _explained(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot keep state in {folder}: {error.strerror}. "
            "Run as that folder's owner, or set state_dir."
        ) from error
    except sqlite3.Error as error:
        raise StoreError(f"cannot use the state in {folder}: {error}. {_cure(error)}") from error


def _cure(error: sqlite3.Error) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        return "Check that the disk has room."
    if name.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY")):
        return "Run as that folder's owner, or set state_dir."
    if name.startswith("SQLITE_BUSY"):
        return f"Close whatever else holds {_FILE} open for writing."
    return (
        f"Nothing was deleted. Restore {_FILE} from a backup, or move it aside to begin afresh; "
        "then look in the event log for machines that were stopped and not started."
    )

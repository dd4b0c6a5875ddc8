"""SQLite as a store: its files, its thread, and the rescue of a state that is deleted in use.

After such a deletion, only a process that still has the state open knows which machines are owed a
start and which are on hold. So that process writes the state back.
"""

import asyncio
import fcntl
import logging
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Self, TypeVar

from fleetwatch.model.moment import Moment
from fleetwatch.store import migrations, sqlite_leases, tables
from fleetwatch.store.clock import steady_clock
from fleetwatch.store.database import StoreError, Transaction
from fleetwatch.store.sqlite_leases import FileLeases
from fleetwatch.util.users import give_to_folder_owner

log = logging.getLogger("fleetwatch")

_T = TypeVar("_T")

STATE_FILE = "state.db"
MOVED_FILE = "moved-to"  # two lines: the folder that the state has moved to, and its config

_SUFFIXES = ("", "-wal", "-shm")  # of the files that make up one database
_WRITTEN_BACK_AS = "written_back_as"  # a counter in the old state: the new file's inode

_BUSY_SECONDS = 10
_RESCUE_SECONDS = 10  # to wait for the process that has a deleted state open
_RESCUE_PAUSE = 2
_DELETING_TAKES = 0.1  # seconds to wait before writing back, so that an `rm -r` can finish


class Sqlite:
    """A SQLite database in a folder, or in memory. One thread runs its transactions in turn."""

    def __init__(self, connection: sqlite3.Connection, folder: Path | None) -> None:
        self._connection = connection
        self._folder = folder
        # An in-memory database never blocks, and without a thread it also works on a virtual clock.
        self._thread = ThreadPoolExecutor(1, "store") if folder else None
        self.leases = FileLeases(self, folder)
        self.problem: str | None = None
        self._rescue_at = 0.0
        self._files = _file_identity(folder) if folder else None

    @classmethod
    def open(cls, folder: Path, *, create: bool = True, check: bool = False) -> Self:
        with _as_store_errors(folder):
            _refuse_if_moved(folder)
            _await_rescue(folder)
            if create:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                if not (folder / STATE_FILE).exists():
                    (folder / STATE_FILE).touch(mode=0o600)
                give_to_folder_owner(folder / STATE_FILE)
            elif not (folder / STATE_FILE).exists():
                raise StoreError(f"there is no state in {folder}; run `fleetwatch sweep` first")
            return cls(_open(folder, check=check), folder)

    @classmethod
    def in_memory(cls, copy_of: Path | None = None) -> Self:
        """A scratch store, which begins as a copy of the one in a folder if there is one."""
        connection = _connect(":memory:")
        with _as_store_errors(copy_of):
            if copy_of:
                _refuse_if_moved(copy_of)
            if copy_of and (copy_of / STATE_FILE).exists():
                with closing(_connect(copy_of / STATE_FILE)) as original:
                    original.backup(connection)
            _migrate(connection, copy_of)
        return cls(connection, None)

    @classmethod
    def in_memory_from(cls, version: int, fill: Callable[[Transaction], None]) -> Self:
        """A scratch store, whose rows `fill` writes in that version of the schema."""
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
            with _as_store_errors(self._folder):
                if self._folder and _file_identity(self._folder) != self._files:
                    self._recover(self._folder)
                with _transaction(self._connection, write):
                    if self._folder and write:  # under the lock that a move also takes
                        _refuse_if_moved(self._folder)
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
        """Reopen the state, or write it back, once the open files are not those in the folder."""
        if not self.leases.has_asked_for_a_lease:
            _await_rescue(folder)
            if not state_exists(folder):
                raise StoreError(f"the state in {folder} has been deleted or moved")
        elif self.leases.holds_any or not state_exists(folder):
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
        self._files, self.problem = _file_identity(folder), None

    def _write_back(self, folder: Path) -> None:
        if not self.problem:
            time.sleep(_DELETING_TAKES)
        # The write lock makes processes that share the old files take turns.
        with _transaction(self._connection, write=True):
            if _was_written_back(self._connection, folder):
                self.leases.relock()  # if another process took a lease first, ours is fenced off
                return
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not self.leases.relock():
                raise StoreError(
                    f"the state in {folder} was replaced, and another fleetwatch is acting on the "
                    "new one. This one does nothing until that one has ended."
                )
            with _folder_lock(folder):
                aside = _write_back_state(self._connection, folder)
        log.error(
            "the state in %s was deleted, moved or replaced while in use, and has been written "
            "back%s. To begin afresh or from a backup, stop fleetwatch first.",
            folder,
            f"; what was there is now {aside.name}" if aside else "",
        )


def state_exists(folder: Path) -> bool:
    return os.path.exists(folder / STATE_FILE)


def moved_to(folder: Path) -> str | None:
    """The folder that this state has moved to, if it has."""
    if not os.path.exists(folder / MOVED_FILE):
        return None
    return (folder / MOVED_FILE).read_text().partition("\n")[0]


def _refuse_if_moved(folder: Path) -> None:
    if new := moved_to(folder):
        config_file = (folder / MOVED_FILE).read_text().partition("\n")[2].strip()
        raise StoreError(
            f"the state in {folder} has moved to {new}, for the service. Use "
            f"--config {config_file}. If `fleetwatch service install` did not finish, run it again."
        )


def machine_names(folder: Path) -> list[str]:
    """Machine names for shell completion. Gives up quickly if busy, and migrates nothing."""
    uri = f"{(folder / STATE_FILE).as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, timeout=0.2, uri=True)) as db:
        return [name for (name,) in db.execute("SELECT name FROM machines WHERE departed = 0")]
    return []


def is_intact(db: Transaction) -> bool:
    return bool(db.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok")


def _open(folder: Path, *, check: bool) -> sqlite3.Connection:
    # Switching to WAL ignores the busy timeout, so the lock keeps two first runs from racing.
    with _folder_lock(folder):
        connection = _connect(folder / STATE_FILE)
        try:
            _version(connection, folder)
            if check and not is_intact(connection):
                raise sqlite3.DatabaseError("the database is damaged")
            connection.execute("PRAGMA journal_mode = WAL")
            connection.execute("PRAGMA synchronous = FULL")
            _migrate(connection, folder)
        except BaseException:
            connection.close()
            raise
    return connection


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
    return migrations.check_readable(version, folder)


def _migrate(connection: sqlite3.Connection, folder: Path | None) -> None:
    with _transaction(connection, write=True):
        migrations.apply(connection, _version(connection, folder))


@contextmanager
def _folder_lock(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _as_store_errors(folder: Path | None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"cannot keep state in {folder}: {error.strerror}. {_rights_hint(folder)}"
        ) from error
    except sqlite3.Error as error:
        hint = _hint(error, folder)
        raise StoreError(f"cannot use the state in {folder}: {error}. {hint}") from error


def _rights_hint(folder: Path | None) -> str:
    with suppress(OSError):
        if folder and folder.stat().st_uid == (user := os.geteuid()):
            for path in folder.iterdir():
                if path.lstat().st_uid != user:
                    return f"{path.name} is another user's. Run `sudo chown -R {user} {folder}`."
    return "Run as that folder's owner, or set state_dir."


def _hint(error: sqlite3.Error, folder: Path | None) -> str:
    name = getattr(error, "sqlite_errorname", "")
    if name.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        return "Check that the disk has room."
    if name.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY")):
        return _rights_hint(folder)
    if name.startswith("SQLITE_BUSY"):
        return f"Close whatever else holds {STATE_FILE} open for writing."
    return (
        f"Nothing was deleted. Restore {STATE_FILE} from a backup, or move it aside to begin "
        "afresh; then look in the event log for machines that were stopped and not started."
    )


# The rescue of a state that was deleted, moved or replaced.


def _await_rescue(folder: Path) -> None:
    """Wait for any process that is using a deleted state to write it back.

    Creating a new state meanwhile would give a fleet two holders.
    """
    give_up_at = time.monotonic() + _RESCUE_SECONDS
    while not state_exists(folder) and (users := sqlite_leases.processes_using(folder)):
        if time.monotonic() > give_up_at:
            raise StoreError(
                f"the state in {folder} was deleted or moved, but process {users[0]} is still "
                "using it and has not written it back. See that process's log, or stop it."
            )
        time.sleep(0.1)


def _file_identity(folder: Path) -> tuple[int | None, ...]:
    return tuple(_inode(f"{folder}/{STATE_FILE}{suffix}") for suffix in _SUFFIXES)


def _was_written_back(old: Transaction, folder: Path) -> bool:
    """Whether another process with the same files open has already written the state back."""
    row = old.execute("SELECT value FROM counters WHERE name = ?", (_WRITTEN_BACK_AS,)).fetchone()
    return row is not None and row[0] == _inode(folder / STATE_FILE)


def _write_back_state(old: Transaction, folder: Path) -> Path | None:
    """Copy the open state into the folder. `old` must be a write transaction.

    If another state was in the folder, it is set aside and its new path is returned.
    """
    file, draft = folder / STATE_FILE, folder / f"{STATE_FILE}.new"
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    give_to_folder_owner(draft)
    try:
        with closing(sqlite3.connect(draft)) as new, new:
            migrations.apply(new, 0)
            tables.copy_tables(old, new, [*tables.table_names(old), "clocks"])
            new.execute("DELETE FROM counters WHERE name = ?", (_WRITTEN_BACK_AS,))
            aside = _set_aside(file)
            if aside:
                _keep_holds(aside, new)
        old.execute(
            "INSERT OR REPLACE INTO counters VALUES (?, ?)", (_WRITTEN_BACK_AS, _inode(draft))
        )
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    return aside


def _set_aside(file: Path) -> Path | None:
    """Rename a database, with its write-ahead log, which SQLite would apply to the new file."""
    aside = file.with_name(f"{file.name}.replaced-{time.time_ns()}") if file.exists() else None
    for suffix in _SUFFIXES:
        with suppress(FileNotFoundError):
            if aside:
                os.rename(f"{file}{suffix}", f"{aside}{suffix}")
            else:
                os.unlink(f"{file}{suffix}")
    return aside


def _keep_holds(aside: Path, new: Transaction) -> None:
    """Copy the holds from the set-aside state, where a person may just have placed one."""
    uri = f"{aside.as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as other:
        holds = other.execute("SELECT * FROM holds").fetchall()
        new.executemany("INSERT OR IGNORE INTO holds VALUES (?, ?, ?)", holds)
        tables.increment_counter(new, "orders")


def _inode(path: Path | str) -> int | None:
    try:
        return os.stat(path).st_ino % 2**63  # SQLite's integers are signed
    except (FileNotFoundError, NotADirectoryError):
        return None

"""Write back a SQLite state that was deleted, moved or replaced while a process had it open.

That process alone knows which machines are owed a start, and which are on hold.
"""

import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

from fleetwatch.store import migrations, rows, transfer
from fleetwatch.store.database import Transaction
from fleetwatch.store.glance import STATE_FILE

_SUFFIXES = ("", "-wal", "-shm")
_MARK = "written_back_as"  # a counter in the old state: the new file's inode


def identity(folder: Path) -> tuple[int | None, ...]:
    return tuple(_inode(f"{folder}/{STATE_FILE}{suffix}") for suffix in _SUFFIXES)


def has_been_done(old: Transaction, folder: Path) -> bool:
    """By another process that had the same files open."""
    row = old.execute("SELECT value FROM counters WHERE name = ?", (_MARK,)).fetchone()
    return row is not None and row[0] == _inode(folder / STATE_FILE)


def write_back(old: Transaction, folder: Path) -> Path | None:
    """In a write transaction. Returns where the state that was found in its place has gone."""
    file, draft = folder / STATE_FILE, folder / f"{STATE_FILE}.new"
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    try:
        with closing(sqlite3.connect(draft)) as new, new:
            migrations.apply(new, 0)
            transfer.copy(old, new, [*transfer.tables(old), "clocks"])
            new.execute("DELETE FROM counters WHERE name = ?", (_MARK,))
            aside = _set_aside(file)
            if aside:
                _keep_holds(aside, new)
        old.execute("INSERT OR REPLACE INTO counters VALUES (?, ?)", (_MARK, _inode(draft)))
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    return aside


def _set_aside(file: Path) -> Path | None:
    """With its journal, which SQLite would otherwise apply to the new file."""
    aside = file.with_name(f"{file.name}.replaced-{time.time_ns()}") if file.exists() else None
    for suffix in _SUFFIXES:
        with suppress(FileNotFoundError):
            if aside:
                os.rename(f"{file}{suffix}", f"{aside}{suffix}")
            else:
                os.unlink(f"{file}{suffix}")
    return aside


def _keep_holds(aside: Path, new: Transaction) -> None:
    """A person may have placed one there, before it was noticed."""
    uri = f"{aside.as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True)) as other:
        holds = other.execute("SELECT * FROM holds").fetchall()
        new.executemany("INSERT OR IGNORE INTO holds VALUES (?, ?, ?)", holds)
        rows.count_up(new, "orders")


def _inode(path: Path | str) -> int | None:
    try:
        return os.stat(path).st_ino % 2**63  # SQLite's integers are signed
    except (FileNotFoundError, NotADirectoryError):
        return None

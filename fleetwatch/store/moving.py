"""Move a SQLite state to another folder, so that at no moment can both copies be acted on.

The old folder is marked first, which closes it to every command. The new database is put in place
last. A move that dies in between is finished by doing it again.
"""

import fcntl
import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from fleetwatch.store import sqlite, sqlite_leases
from fleetwatch.store.database import LeaseHeld, StoreError
from fleetwatch.store.sqlite import MOVED_FILE, STATE_FILE
from fleetwatch.util.users import give_to_folder_owner

_BUSY_SECONDS = 10


def is_moved(old: Path, new: Path) -> bool:
    return sqlite.moved_to(old) == str(new) and sqlite.state_exists(new)


def refuse_if_in_use(folder: Path) -> None:
    """Raises LeaseHeld if a fleetwatch is acting on this state, or a command of its is running."""
    if processes := sqlite_leases.processes_using(folder):
        raise LeaseHeld(f"process {processes[0]}")
    for pattern, holder in (
        ("lease-*.lock", "another fleetwatch"),
        ("commands/*.lock", "a move, reboot or replace command"),
    ):
        for path in folder.glob(pattern):
            with suppress(FileNotFoundError), path.open("rb") as lock:
                try:
                    fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
                except BlockingIOError:
                    raise LeaseHeld(holder) from None


def move(old: Path, new: Path, event_log: Path, config_file: Path) -> None:
    """Nothing in `old` is removed. `config_file` is the config that will use `new`."""
    draft = new / f"{STATE_FILE}.new"
    try:
        # While this transaction lasts, nobody can take a fleet or leave a hold.
        with closing(sqlite3.connect(old / STATE_FILE, _BUSY_SECONDS)) as lock:
            lock.execute("BEGIN IMMEDIATE")
            refuse_if_in_use(old)
            try:
                _mark(old, new, config_file)
                _copy(old, new, event_log, draft)
            except BaseException:
                (old / MOVED_FILE).unlink(missing_ok=True)
                draft.unlink(missing_ok=True)
                raise
            draft.replace(new / STATE_FILE)
    except (OSError, sqlite3.Error) as error:
        raise StoreError(
            f"cannot move the state from {old} to {new}: {error}. Nothing was lost. "
            "Correct that, and run this again."
        ) from error


def close_unused(old: Path, new: Path, config_file: Path) -> None:
    """Close a folder that has no state yet, or a later sweep would begin a second one there."""
    if os.path.realpath(old) == os.path.realpath(new) or sqlite.moved_to(old):
        return
    with suppress(OSError):  # where we cannot write, this user's sweep cannot either
        if not old.exists():
            old.mkdir(mode=0o700, parents=True)
            give_to_folder_owner(old)
        _mark(old, new, config_file)


def _mark(old: Path, new: Path, config_file: Path) -> None:
    with (old / MOVED_FILE).open("w") as file:
        print(new, config_file, sep="\n", file=file, flush=True)
        os.fchmod(file.fileno(), 0o644)
        os.fsync(file.fileno())


def _copy(old: Path, new: Path, event_log: Path, draft: Path) -> None:
    new.mkdir(mode=0o700, parents=True, exist_ok=True)
    if (old / "commands").is_dir():
        shutil.copytree(old / "commands", new / "commands", dirs_exist_ok=True)
    if event_log.is_file() and not (new / "events.jsonl").exists():
        shutil.copy(event_log, draft)
        draft.replace(new / "events.jsonl")
    draft.unlink(missing_ok=True)
    draft.touch(mode=0o600)
    with (
        closing(sqlite3.connect(old / STATE_FILE)) as source,
        closing(sqlite3.connect(draft)) as target,
    ):
        source.backup(target)
        if not sqlite.is_intact(target):
            raise sqlite3.DatabaseError("the database is damaged")

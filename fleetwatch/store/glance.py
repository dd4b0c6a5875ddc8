"""Looks at a store that change nothing, not even its format."""

import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from fleetwatch.store.database import Transaction
from fleetwatch.store.migrations import may_write as may_write

STATE_FILE = "state.db"


def machine_names(folder: Path) -> list[str]:
    """Of a SQLite state, at once or not at all."""
    uri = f"{(folder / STATE_FILE).as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, timeout=0.2, uri=True)) as db:
        return [name for (name,) in db.execute("SELECT name FROM machines WHERE departed = 0")]
    return []


def is_whole(copy: Transaction) -> bool:
    """Of SQLite."""
    return bool(copy.execute("PRAGMA quick_check(1)").fetchone()[0] == "ok")

"""A config that is moved to /etc gets another default state folder. Notice the one it left."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from fleetwatch.config.load import SYSTEM_STATE_DIR
from fleetwatch.config.settings import Config
from fleetwatch.store import sqlite
from fleetwatch.store.database import StoreError

_USUAL_PLACES = ("*.state", "*/*.state", ".config/fleetwatch/*.state")


def begins_system_state(config: Config) -> bool:
    folder = config.state_dir
    return config.store is None and folder == SYSTEM_STATE_DIR and not sqlite.state_exists(folder)


def refuse_to_leave_behind(config: Config) -> None:
    """Refuse to begin a state for fleets that have one in the working folder or a home folder."""
    names = {fleet.name for fleet in config.fleet}
    for folder in _candidates():
        if not sqlite.moved_to(folder) and (shared := names & _fleets_in(folder)):
            raise StoreError(
                f"there is no state in {config.state_dir}, but {folder} has one for the fleet "
                f"{min(shared)}, with its holds and owed starts. Stop whatever uses that folder, "
                f"and move its contents to {config.state_dir}; or rename it to begin afresh."
            )


def _candidates() -> Iterator[Path]:
    homes = {os.path.expanduser(f"~{user}") for user in ("", os.environ.get("SUDO_USER", ""))}
    for top in (".", *homes):
        for pattern in _USUAL_PLACES:
            with suppress(OSError):
                yield from Path(top).absolute().glob(pattern)


def _fleets_in(folder: Path) -> set[str]:
    uri = f"{(folder / sqlite.STATE_FILE).as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(uri, timeout=1, uri=True)) as db:
        rows = db.execute("SELECT fleet FROM machines UNION SELECT fleet FROM holds")
        return {fleet for (fleet,) in rows}
    return set()

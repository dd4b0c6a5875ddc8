"""What the commands that only read have in common. They load no SSH, SDK or engine."""

import os
import sys
from contextlib import closing
from pathlib import Path

from fleetwatch.cli.process import UsageError
from fleetwatch.clouds import load_config
from fleetwatch.config import source
from fleetwatch.config.settings import Config
from fleetwatch.model.text import plain
from fleetwatch.reports import times
from fleetwatch.store import opening, sqlite
from fleetwatch.store.store import Store


def read_config(given: Path | None) -> Config:
    return load_config(source.find(given))


async def open_store(config: Config) -> Store:
    """It never makes one."""
    return Store(await opening.open_database(config, create=False, check=False))


async def store_or_blank(config: Config) -> Store:
    """Where there is none yet, an empty one in memory. One that cannot be read is an error."""
    folder = config.state_dir
    exists = sqlite.exists(folder) or _is_closed(folder)
    if config.store is not None and not exists:
        with closing(opening.postgres(config)) as database:
            exists = bool(await database.version())
    return await open_store(config) if exists else Store(sqlite.Database.in_memory())


def _is_closed(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    return not os.access(nearest, os.X_OK)


def write(output: str | bytes) -> bool:
    """Returns whether anybody still reads. A full disk is an error, unlike a reader who left."""
    try:
        if isinstance(output, bytes):
            sys.stdout.buffer.write(output)
        else:
            sys.stdout.write(output)
        sys.stdout.flush()
    except BrokenPipeError:
        return False
    except OSError as error:
        raise UsageError(f"cannot write the output: {error.strerror}") from None
    return True


def time_option(flag: str, typed: str | None, now: float) -> times.Period | None:
    if typed is None:
        return None
    try:
        return times.parse(typed, now)
    except times.BadTime as error:
        raise UsageError(f'{flag} "{plain(typed, 80)}" {error}') from None

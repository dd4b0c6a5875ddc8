"""The config and the store, for commands that only read. This loads no SSH, SDK or engine."""

import os
from contextlib import closing
from pathlib import Path

from fleetwatch.clouds import load_config
from fleetwatch.config import env_file, source
from fleetwatch.config.settings import Config
from fleetwatch.store import opening, sqlite
from fleetwatch.store.store import Store


def read_config(given: Path | None) -> Config:
    file = source.find(given)
    env_file.apply(file)
    return load_config(file)


async def open_store(config: Config) -> Store:
    """Open the store that exists, and never create one."""
    return Store(await opening.open_database(config, create=False, check=False))


async def open_store_or_empty(config: Config) -> Store:
    """Open the store, or an empty one in memory if none exists. An unreadable one is an error."""
    folder = config.state_dir
    exists = bool(sqlite.state_exists(folder) or _is_unreadable(folder) or sqlite.moved_to(folder))
    if config.store is not None and not exists:
        with closing(opening.connect_postgres(config)) as database:
            exists = bool(await database.version())
    return await open_store(config) if exists else Store(sqlite.Sqlite.in_memory())


def _is_unreadable(folder: Path) -> bool:
    """A folder that we may not enter could hold a store, so it must not count as empty."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    return not os.access(nearest, os.X_OK)

"""From a config to its database."""

from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from fleetwatch.config.settings import Config
from fleetwatch.config.source import ConfigError
from fleetwatch.model.moment import Moment
from fleetwatch.store import sqlite, tables
from fleetwatch.store.database import Database, StoreError, Transaction

if TYPE_CHECKING:
    from fleetwatch.store.postgres.database import Postgres


async def open_database(config: Config, *, create: bool, check: bool) -> Database:
    if config.store is None:
        return sqlite.Sqlite.open(config.state_dir, create=create, check=check)
    database = connect_postgres(config)
    try:
        if not await database.version():
            _refuse_to_forget(config, database.where)
            if not create:
                raise StoreError(
                    f"there is no state in {database.where}; run `fleetwatch sweep` first"
                )
        await database.migrate()
    except BaseException:
        database.close()
        raise
    return database


async def scratch_copy(config: Config) -> tuple[Database, Callable[[], Moment]]:
    """A copy in memory, and its clock. The original is only read, even if its format is old."""
    if config.store is not None:
        with closing(connect_postgres(config)) as original:
            if version := await original.version():
                clock = await original.clock(repair=False)

                def read(source: Transaction) -> Database:
                    def fill(target: Transaction) -> None:
                        names = [name for name in tables.table_names(target) if name != "events"]
                        tables.copy_tables(source, target, names)

                    return sqlite.Sqlite.filled(version, fill)

                return await original.run(read, write=False), clock
    copy = sqlite.Sqlite.in_memory(copy_of=config.state_dir)
    return copy, await copy.clock()


def connect_postgres(config: Config) -> "Postgres":
    assert config.store
    try:
        from fleetwatch.store.postgres.database import Postgres
    except ImportError:
        raise ConfigError(
            "store names PostgreSQL, which needs psycopg. Install fleetwatch with its extra: "
            "pip install 'fleetwatch[postgres]'"
        ) from None
    return Postgres(config.store, config.lease)


def _refuse_to_forget(config: Config, where: str) -> None:
    """The old state may owe a machine its start."""
    if sqlite.state_exists(config.state_dir):
        raise StoreError(
            f"{where} is empty, but there is a state in {config.state_dir}. Bring it along with "
            "`fleetwatch store copy`, or move that folder aside to begin afresh."
        )

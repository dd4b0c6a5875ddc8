"""From a config to its database: opening it, a scratch copy of it, and `store copy`."""

import logging
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from fleetwatch.config.settings import Config
from fleetwatch.config.source import ConfigError
from fleetwatch.model.moment import Moment
from fleetwatch.store import earlier_state, sqlite, tables
from fleetwatch.store.database import Database, LeaseHeld, StoreError, Transaction

if TYPE_CHECKING:
    from fleetwatch.store.postgres.database import Postgres


class TargetInUse(Exception):
    """The database already holds a state. The message names it."""


async def open_database(config: Config, *, create: bool, check: bool) -> Database:
    """`create` makes a state if there is none. `check` looks for damage in a SQLite file."""
    if create and earlier_state.begins_system_state(config):
        earlier_state.refuse_to_leave_behind(config)
        logging.getLogger("fleetwatch").warning(
            "beginning a new state in %s. If this config was moved here, its holds and owed "
            "starts are still in the .state folder beside its old place.",
            config.state_dir,
        )
    if config.store is None:
        return sqlite.Sqlite.open(config.state_dir, create=create, check=check)
    database = connect_postgres(config)
    try:
        if not await database.version():
            _refuse_to_abandon_sqlite(config, database.where)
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

                    return sqlite.Sqlite.in_memory_from(version, fill)

                return await original.run(read, write=False), clock
    copy = sqlite.Sqlite.in_memory(copy_of=config.state_dir)
    return copy, await copy.clock()


async def copy_to_postgres(config: Config) -> dict[str, int]:
    """Copy a SQLite state into PostgreSQL: all of it, or nothing.

    Returns the number of rows in each table. Raises LeaseHeld if a fleetwatch is using the source.
    """
    with (
        closing(connect_postgres(config)) as target,
        closing(sqlite.Sqlite.open(config.state_dir, create=False, check=True)) as source,
    ):
        from fleetwatch.store.postgres import clock, database

        now = await source.clock()

        def copy(old: Transaction, new: Transaction) -> dict[str, int]:
            names = tables.table_names(old)
            database.migrate_schema(new, target.where)
            new.execute(f"LOCK TABLE replicas, {', '.join(names)} IN EXCLUSIVE MODE")
            if not tables.are_tables_empty(new, [*names, "replicas"]):
                raise TargetInUse(target.where)
            counts = tables.copy_tables(old, new, names)
            new.execute(
                "UPDATE logs SET name = ? WHERE name = ''", (tables.event_log_name(config),)
            )
            clock.set_to(new, now().steady)  # so every stored deadline keeps its meaning
            return counts

        def work(old: Transaction) -> dict[str, int]:
            # For as long as this transaction lasts, nobody can take a fleet or leave a hold.
            for fleet, holder in old.execute("SELECT fleet, holder FROM leases").fetchall():
                if source.leases.is_watched(old, fleet):
                    raise LeaseHeld(holder)
            return target.run_slow(lambda new: copy(old, new))

        return await source.run(work)


def connect_postgres(config: Config) -> "Postgres":
    """psycopg is optional and slow to load, so it is imported only here."""
    assert config.store
    try:
        from fleetwatch.store.postgres.database import Postgres
    except ImportError:
        raise ConfigError(
            "store names PostgreSQL, which needs psycopg. Install fleetwatch with its extra: "
            "pip install 'fleetwatch[postgres]'"
        ) from None
    return Postgres(config.store, config.lease)


def _refuse_to_abandon_sqlite(config: Config, where: str) -> None:
    """Refuse a new, empty database while a SQLite state exists, which may hold owed starts."""
    if sqlite.state_exists(config.state_dir):
        raise StoreError(
            f"{where} is empty, but there is a state in {config.state_dir}. Bring it along with "
            "`fleetwatch store copy`, or move that folder aside to begin afresh."
        )

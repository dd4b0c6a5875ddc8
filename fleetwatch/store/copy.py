"""Move a SQLite state into PostgreSQL: all of it, or nothing."""

from contextlib import closing

from fleetwatch.config.settings import Config
from fleetwatch.store import opening, sqlite, tables
from fleetwatch.store.database import LeaseHeld, Transaction


class TargetInUse(Exception):
    """The database already holds a state. The message names it."""


async def copy_to_postgres(config: Config) -> dict[str, int]:
    """Returns the rows in each table. Raises LeaseHeld if a fleetwatch is using the source."""
    with (
        closing(opening.connect_postgres(config)) as target,
        closing(sqlite.Sqlite.open(config.state_dir, create=False, check=True)) as source,
    ):
        from fleetwatch.store.postgres import clock, database

        now = await source.clock()

        def pour(old: Transaction, new: Transaction) -> dict[str, int]:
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
            return target.run_heavy(lambda new: pour(old, new))

        return await source.run(work)

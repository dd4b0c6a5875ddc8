"""The schema, as numbered steps. Append to the list; never edit a step that was released."""

from collections.abc import Callable

from fleetwatch.store.database import StoreError, Transaction

MIGRATIONS: tuple[tuple[str, ...], ...] = (
    (
        "CREATE TABLE counters (name TEXT PRIMARY KEY, value BIGINT NOT NULL)",
        "INSERT INTO counters VALUES ('schema', 0), ('seq', 0), ('logged', 0), ('orders', 0)",
        "CREATE TABLE leases (fleet TEXT PRIMARY KEY, holder TEXT NOT NULL, token BIGINT NOT NULL)",
        "CREATE TABLE fleets (name TEXT PRIMARY KEY, record TEXT NOT NULL)",
        """CREATE TABLE machines (
            id TEXT PRIMARY KEY,
            fleet TEXT NOT NULL,
            name TEXT NOT NULL,
            departed INTEGER NOT NULL,
            owed_start INTEGER NOT NULL,
            saved_at DOUBLE PRECISION NOT NULL,
            record TEXT NOT NULL
        )""",
        "CREATE INDEX machines_by_fleet ON machines (fleet)",
        "CREATE TABLE host_keys (machine_id TEXT PRIMARY KEY, public_key TEXT NOT NULL)",
        "CREATE TABLE bad_cards (identity TEXT PRIMARY KEY, left_at DOUBLE PRECISION NOT NULL)",
        # In `holds` and `orders`, an empty machine id means the whole fleet.
        """CREATE TABLE holds (
            fleet TEXT NOT NULL, machine_id TEXT NOT NULL, record TEXT NOT NULL,
            PRIMARY KEY (fleet, machine_id)
        )""",
        """CREATE TABLE orders (
            number BIGINT PRIMARY KEY, fleet TEXT NOT NULL, machine_id TEXT NOT NULL,
            record TEXT NOT NULL
        )""",
        "CREATE TABLE clocks (boot_id TEXT PRIMARY KEY, origin DOUBLE PRECISION NOT NULL)",
        """CREATE TABLE events (
            seq BIGINT PRIMARY KEY,
            ts TEXT NOT NULL,
            event TEXT NOT NULL,
            fleet TEXT NOT NULL,
            machine_id TEXT,
            entry TEXT NOT NULL,
            at DOUBLE PRECISION NOT NULL
        )""",
    ),
    (
        # `papers` holds the documents, and `folder` is the name of a document's kind.
        """CREATE TABLE papers (
            fleet TEXT NOT NULL,
            folder TEXT NOT NULL,
            key TEXT NOT NULL,
            is_history INTEGER NOT NULL,
            saved_at DOUBLE PRECISION NOT NULL,
            record TEXT NOT NULL,
            PRIMARY KEY (fleet, folder, key)
        )""",
        "CREATE INDEX events_by_time ON events (ts)",
        "CREATE INDEX events_by_machine ON events (machine_id, ts)",
        "CREATE INDEX events_by_kind ON events (fleet, event, ts)",
    ),
    (
        "ALTER TABLE leases ADD COLUMN replica TEXT",
        """CREATE TABLE replicas (
            id TEXT PRIMARY KEY,
            lease DOUBLE PRECISION NOT NULL,
            joined DOUBLE PRECISION NOT NULL,
            expires DOUBLE PRECISION NOT NULL,
            offer TEXT NOT NULL
        )""",
        "CREATE TABLE logs (name TEXT PRIMARY KEY, seq BIGINT NOT NULL)",
        # The counter stays, for a daemon of an earlier release that is still running.
        "INSERT INTO logs SELECT '', value FROM counters WHERE name = 'logged' AND value > 0",
    ),
)


def check_readable(version: int, where: object) -> int:
    if version > len(MIGRATIONS):
        raise StoreError(
            f"the state in {where} was written by a newer fleetwatch (format {version}; this one "
            f"reads up to {len(MIGRATIONS)}). It has not been touched. Upgrade fleetwatch."
        )
    return version


def apply(
    db: Transaction, done: int, up_to: int | None = None, dialect: Callable[[str], str] = str
) -> None:
    """Run the steps after the first `done`. `dialect` may rewrite each statement."""
    for number, statements in enumerate(MIGRATIONS[done:up_to], start=done + 1):
        for statement in statements:
            db.execute(dialect(statement))
        db.execute("UPDATE counters SET value = ? WHERE name = 'schema'", (number,))


def may_migrate_postgres(db: Transaction) -> bool:
    """Whether this user may make tables, and alter those that are there."""
    (allowed,) = db.execute(
        """SELECT coalesce(has_schema_privilege(current_schema, 'CREATE'), false)
        AND NOT EXISTS (
            SELECT 1 FROM pg_tables WHERE schemaname = current_schema AND tablename = 'counters'
            AND NOT pg_has_role(tableowner, 'USAGE')
        )"""
    ).fetchone()
    return bool(allowed)

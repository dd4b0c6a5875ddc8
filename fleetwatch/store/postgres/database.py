"""A PostgreSQL database as a store. Reads, writes and renewals each have a connection."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

from fleetwatch.config.store import without_password
from fleetwatch.model.moment import Moment
from fleetwatch.store import migrations, tables
from fleetwatch.store.clock import since_boot
from fleetwatch.store.database import StoreError, Transaction
from fleetwatch.store.migrations import MIGRATIONS
from fleetwatch.store.postgres import clock
from fleetwatch.store.postgres.connection import Transactor
from fleetwatch.store.postgres.leases import LeaseRenewer, TimedLeases

_T = TypeVar("_T")

_ENCODINGS_FOR_ANY_TEXT = ("UTF8", "SQL_ASCII")
_MIGRATION_LOCK = 0x666C_6565_7477  # any number will do, if every release takes the same lock
_TIMEOUT = 30
_SLOW_LEASE, _SLOW_TIMEOUT = 60, 3600  # for migrations and copies


class Postgres:
    """A PostgreSQL database, which several hosts may share."""

    is_shared = True

    def __init__(self, url: str, lease: float) -> None:
        """It connects when it is first used."""
        self.where = without_password(url)
        self._url, self._clock = url, clock.SharedClock()
        self._workers = {  # one for writes and one for reads
            write: (
                Transactor(url, lease, max(_TIMEOUT, 2 * lease)),
                ThreadPoolExecutor(1, "store"),
            )
            for write in (True, False)
        }
        new_renewer = partial(LeaseRenewer, url, lease, self._clock, on_lapse=self._interrupt)
        self.leases = TimedLeases(self, new_renewer, lease)

    async def version(self) -> int:
        """0 if there is no state."""
        return await self.run(lambda db: schema_version(db, self.where), write=False)

    async def migrate(self) -> None:
        if await self.version() < len(MIGRATIONS):
            await asyncio.to_thread(self.run_slow, lambda db: migrate_schema(db, self.where))

    @property
    def problem(self) -> None:
        return None

    async def run(self, work: Callable[[Transaction], _T], *, write: bool = True) -> _T:
        transactor, thread = self._workers[write]
        transact = partial(transactor.run, work, write=write)
        return await asyncio.get_running_loop().run_in_executor(thread, transact)

    def run_slow(self, work: Callable[[Transaction], _T]) -> _T:
        """A write that may take very long. It blocks."""
        transactor = Transactor(self._url, _SLOW_LEASE, _SLOW_TIMEOUT)
        with closing(transactor.connection):
            return transactor.run(work)

    async def clock(self, *, repair: bool = True) -> Callable[[], Moment]:
        def read(db: Transaction) -> tuple[float, float]:
            (latest,) = db.execute("SELECT coalesce(max(saved_at), 0) FROM machines").fetchone()
            asked_at = since_boot()
            (reading,) = db.execute(f"SELECT {clock.READING}").fetchone()
            self._clock.correct(max(reading, latest), asked_at)
            return reading, latest

        reading, latest = await self.run(read, write=False)
        if repair and reading < latest - clock.SLACK:
            await self.run(lambda db: clock.keep_from_going_back(db, self._clock().steady))
        return self._clock

    def close(self) -> None:
        self.leases.close()
        self._interrupt()
        for transactor, thread in self._workers.values():
            thread.submit(transactor.connection.close)
            thread.shutdown(wait=False)

    def _interrupt(self) -> None:
        """Abort queries in flight. If renewals went unanswered for a whole lease, so will these."""
        for transactor, _ in self._workers.values():
            transactor.connection.interrupt()


def schema_version(db: Transaction, where: str) -> int:
    """0 if there is no state."""
    # Not to_regclass, whose cache can miss a table that was made while we waited for the lock.
    query = "SELECT 1 FROM pg_tables WHERE tablename = 'counters' AND schemaname = current_schema"
    if not db.execute(query).fetchone():
        return 0
    return migrations.check_readable(tables.read_counter(db, "schema"), where)


def migrate_schema(db: Transaction, where: str) -> None:
    """Bring a database to the newest format, however many replicas try at once."""
    db.execute("SELECT pg_advisory_xact_lock(?)", (_MIGRATION_LOCK,))
    done = schema_version(db, where)
    (encoding,) = db.execute("SELECT current_setting('server_encoding')").fetchone()
    # One character from a guest that the encoding cannot hold would halt the guest's fleet.
    if encoding not in _ENCODINGS_FOR_ANY_TEXT:
        raise StoreError(
            f"{where} is in {encoding}, which cannot hold all text. "
            "Create it again, with `createdb --encoding UTF8 --template template0`."
        )
    # Text must sort by its bytes, as in SQLite, whatever the server's locale.
    migrations.apply(db, done, dialect=lambda sql: sql.replace(" TEXT", ' TEXT COLLATE "C"'))
    if not done:
        clock.install(db)

"""A PostgreSQL database as a store. Reads, writes and renewals each have a connection."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import TypeVar

from fleetwatch.config.store import shown
from fleetwatch.model.moment import Moment
from fleetwatch.store.clock import since_boot
from fleetwatch.store.database import Transaction
from fleetwatch.store.migrations import MIGRATIONS
from fleetwatch.store.postgres import clock, schema
from fleetwatch.store.postgres.heartbeat import Heartbeat
from fleetwatch.store.postgres.leases import TimedLeases
from fleetwatch.store.postgres.transaction import Transactor

_T = TypeVar("_T")

_PATIENCE = 30
_HEAVY_LEASE, _HEAVY_PATIENCE = 60, 3600  # for migrations and copies


class Postgres:
    is_shared = True

    def __init__(self, url: str, lease: float) -> None:
        """It connects when it is first used."""
        self.where = shown(url)
        self._url, self._clock = url, clock.SharedClock()
        self._lanes = {
            write: (
                Transactor(url, lease, max(_PATIENCE, 2 * lease)),
                ThreadPoolExecutor(1, "store"),
            )
            for write in (True, False)
        }
        heartbeat = partial(Heartbeat, url, lease, self._clock, on_lapse=self._interrupt)
        self.leases = TimedLeases(self, heartbeat, lease)

    async def version(self) -> int:
        """0 if there is no state."""
        return await self.run(lambda db: schema.version(db, self.where), write=False)

    async def migrate(self) -> None:
        if await self.version() < len(MIGRATIONS):
            await asyncio.to_thread(self.run_heavy, lambda db: schema.migrate(db, self.where))

    @property
    def problem(self) -> None:
        return None

    async def run(self, work: Callable[[Transaction], _T], *, write: bool = True) -> _T:
        transactor, thread = self._lanes[write]
        transact = partial(transactor.run, work, write=write)
        return await asyncio.get_running_loop().run_in_executor(thread, transact)

    def run_heavy(self, work: Callable[[Transaction], _T]) -> _T:
        """A write that may take very long. It blocks."""
        transactor = Transactor(self._url, _HEAVY_LEASE, _HEAVY_PATIENCE)
        with closing(transactor.line):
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
        for transactor, thread in self._lanes.values():
            thread.submit(transactor.line.close)
            thread.shutdown(wait=False)

    def _interrupt(self) -> None:
        """If renewals got no answer for a whole lease, neither will these."""
        for transactor, _ in self._lanes.values():
            transactor.line.interrupt()

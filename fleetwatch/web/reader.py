"""Read the store when somebody asks, once for all who ask, and never for much of the time."""

import asyncio
import time
from collections.abc import Callable

from fleetwatch.config.settings import Config
from fleetwatch.jobs import ledger
from fleetwatch.model.moment import Moment
from fleetwatch.reports.status import take_snapshot
from fleetwatch.store import opening
from fleetwatch.store.errors import StoreAway, StoreError
from fleetwatch.store.mirror import Mirror
from fleetwatch.util.log import log
from fleetwatch.web.view import View

PATIENCE = 5.0  # with the store
_LEAST_REST, _MOST_REST = 1.0, 10.0
_REST_PER_WORK = 10  # this thread and the engine's share one interpreter
_USABLE_FOR = 15.0


class Reader:
    """It has its own connection, so that the engine's writes never queue behind a page."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._opened: tuple[Mirror, Callable[[], Moment]] | None = None
        self._view: View | None = None
        self._error: str | None = None
        self._read_at = self._due = 0.0
        self._reading: asyncio.Task[None] | None = None

    @property
    def store(self) -> Mirror:
        """There is one once there has been a view."""
        assert self._opened
        return self._opened[0]

    def now(self) -> Moment:
        assert self._opened
        return self._opened[1]()

    async def view(self, *, hurried: bool = False) -> View:
        """`hurried` takes a recent one rather than wait for the next. Raises StoreError."""
        reloaded = self._view and self._view.config is not self.config and not self._error
        if self._reading is None and (reloaded or time.monotonic() >= self._due):
            self._reading = asyncio.create_task(self._read())
        if self._reading and not (hurried and self._is_usable):
            await asyncio.wait([self._reading], timeout=PATIENCE)
        if self._view is None or not self._is_usable:
            raise StoreAway(self._error or "the store has not answered in time.")
        return self._view

    async def close(self) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.wait([self._reading])
        if self._opened:
            self.store.close()

    @property
    def _is_usable(self) -> bool:
        is_recent = time.monotonic() - self._read_at < _USABLE_FOR
        return self._view is not None and self._error is None and is_recent

    async def _read(self) -> None:
        began, config = time.monotonic(), self.config
        try:
            self._opened = self._opened or await _open(config)
            taken = await take_snapshot(config.fleet, self.store, self.now())
            jobs = await ledger.standings(self.store, config)
            self._view = View(config, taken, jobs, self._view)
            self._error, self._read_at = None, time.monotonic()
        except StoreError as error:
            self._error = str(error)
        except Exception:
            if self._error is None:
                log.exception("a bug kept the page from reading the store")
            self._error = "fleetwatch has a bug; its log has the details."
        finally:
            rest = 0 if self._error else (time.monotonic() - began) * _REST_PER_WORK
            self._due = time.monotonic() + min(max(rest, _LEAST_REST), _MOST_REST)
            self._reading = None


async def _open(config: Config) -> tuple[Mirror, Callable[[], Moment]]:
    database = await opening.open_database(config, create=False, check=False)
    try:
        return Mirror(database), await database.clock()
    except BaseException:
        database.close()
        raise

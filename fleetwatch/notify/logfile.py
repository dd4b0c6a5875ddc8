"""Copy committed events to a JSON Lines file: in order, once each, whoever crashed when."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from fleetwatch.notify.appender import Appender
from fleetwatch.store.errors import StoreAway, StoreError
from fleetwatch.store.event_tail import EventTail
from fleetwatch.store.logs import SOLE
from fleetwatch.store.store import Store
from fleetwatch.util.log import log

_T = TypeVar("_T")

_DISK_PATIENCE = 20
_RETRY_SECONDS = 5
_POLL_SECONDS = 0.5
_FOREIGN = "it holds another state's events; move it aside, or use another file"


class LogFile:
    def __init__(self, path: Path, store: Store, name: str = SOLE) -> None:
        self._path, self._store, self._name = path, store, name
        self.problem: str | None = None  # why it cannot be written just now
        self._news, self._turn = asyncio.Event(), asyncio.Lock()
        # A disk that hangs holds up only this thread.
        self._file, self._thread = Appender(path), ThreadPoolExecutor(1, "log")
        self._overdue: Future[None] | None = None

    def close(self) -> None:
        self._thread.submit(self._file.close)
        self._thread.shutdown(wait=False)

    def nudge(self) -> None:
        self._news.set()

    async def follow(self) -> None:
        while True:
            self._news.clear()
            try:
                await self.catch_up()
                self.problem = None
            except StoreAway:  # the fleets have said so
                await asyncio.sleep(_POLL_SECONDS)
                self.nudge()
            except StoreError as error:
                if self.problem != str(error):
                    self.problem = str(error)
                    log.error("%s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                self.nudge()
            await self._news.wait()

    async def heed_others(self) -> None:
        """Other replicas cannot nudge us, and their events belong in our file too."""
        known = None
        while True:
            with suppress(StoreError):
                if (seq := await self._store.last_seq()) != known:
                    known = seq
                    self.nudge()
            await asyncio.sleep(_POLL_SECONDS)

    async def catch_up(self) -> None:
        try:
            async with self._turn:
                try:
                    await self._on_thread(self._file.acquire)
                    await self._append()
                finally:
                    self._release()
        except OSError as error:
            raise StoreError(
                f"cannot write the event log {self._path}: {error.strerror}. Events are kept in "
                "the store until it can be written; mend that, or set event_log."
            ) from error

    async def rotate_before(self, ts: str) -> None:
        """Keep one older file, so that the log is bounded even where logrotate is not set up."""
        with suppress(OSError):
            await self._on_thread(partial(self._file.rotate_before, ts))

    async def _append(self) -> None:
        file, marked = self._file, await self._store.logged_up_to(self._name)
        last = await self._on_thread(file.resume)
        seq = last["seq"] if last else max(marked, file.written)
        ours = await self._store.events_after(seq - 1, limit=1)
        if last and ours and ours[0]["seq"] == seq and ours[0] != last:
            raise OSError(0, _FOREIGN)
        is_stalled = False
        async for entries in EventTail(self._store, seq):
            if not await self._on_thread(partial(file.write, entries)):
                is_stalled, seq = True, max(seq, file.written)
                break
            seq = entries[-1]["seq"]
        if seq > marked:
            await self._on_thread(file.sync)
            if not await self._store.mark_logged(seq, self._name):
                raise OSError(0, _FOREIGN)
        if is_stalled:
            raise OSError(0, "whatever reads it has stopped reading")

    def _release(self) -> None:
        if not self._is_stuck:
            self._thread.submit(self._file.release)

    @property
    def _is_stuck(self) -> bool:
        return self._overdue is not None and not self._overdue.done()

    async def _on_thread(self, work: Callable[[], _T]) -> _T:
        if not self._is_stuck:
            with suppress(TimeoutError):
                async with asyncio.timeout(_DISK_PATIENCE):
                    return await asyncio.wrap_future(self._thread.submit(work))
            self._overdue = self._thread.submit(self._file.release)
        raise OSError(0, "its disk does not answer")

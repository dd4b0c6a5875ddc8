"""Copy committed events to a JSON Lines file: in order, and once each, even across a crash."""

import asyncio
import errno
import fcntl
import json
import os
import select
import stat
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from fleetwatch.model.events import Entry
from fleetwatch.store.database import StoreError, StoreUnreachable
from fleetwatch.store.store import EventTail, Store
from fleetwatch.store.tables import SQLITE_LOG_NAME
from fleetwatch.util.log import log
from fleetwatch.util.users import give_to_folder_owner

_T = TypeVar("_T")

_DISK_TIMEOUT = 20
_READER_TIMEOUT_MS = 1000  # how long to wait for room in a full pipe
_BATCH_TIMEOUT = 10  # seconds for one batch, after which the rest is left for the next try
_RETRY_SECONDS = 5
_POLL_SECONDS = 0.5
_TAIL_BYTES = 1 << 20
_LINE_START = b'{"seq": '
_NO_READER = "nothing is reading it"
_FOREIGN = "it holds another state's events; move it aside, or use another file"


class EventLogLocked(StoreError):
    """Another process holds the log's lock, which usually passes by itself."""


class EventLog:
    """Keeps one file in step with the store's events."""

    def __init__(self, path: Path, store: Store, name: str = SQLITE_LOG_NAME) -> None:
        self._path, self._store, self._name = path, store, name
        self.problem: str | None = None  # why the log cannot be written just now
        self._nudged, self._writing = asyncio.Event(), asyncio.Lock()
        # A disk that hangs holds up only this thread.
        self._file, self._thread = _LogFile(path), ThreadPoolExecutor(1, "log")
        self._overdue: Future[None] | None = None  # completes when a call that timed out has ended

    def close(self) -> None:
        self._thread.submit(self._file.close)
        self._thread.shutdown(wait=False)

    def nudge(self) -> None:
        """Tell `follow` that events have been committed."""
        self._nudged.set()

    async def follow(self) -> None:
        """Keep the file up to date, for as long as the process runs."""
        while True:
            self._nudged.clear()
            try:
                await self.catch_up()
                self.problem = None
            except StoreUnreachable:  # each fleet reports that itself
                await asyncio.sleep(_POLL_SECONDS)
                self.nudge()
            except StoreError as error:
                if self.problem != str(error):
                    self.problem = str(error)
                    log.error("%s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                self.nudge()
            await self._nudged.wait()

    async def follow_other_replicas(self) -> None:
        """Other replicas cannot nudge us, and their events belong in our file too."""
        known = None
        while True:
            with suppress(StoreError):
                if (seq := await self._store.last_seq()) != known:
                    known = seq
                    self.nudge()
            await asyncio.sleep(_POLL_SECONDS)

    async def catch_up(self) -> None:
        """Write every event that the file lacks."""
        try:
            async with self._writing:
                try:
                    await self._on_thread(self._file.acquire)
                    await self._append()
                finally:
                    self._release()
        except BlockingIOError as error:
            raise EventLogLocked(
                f"cannot write the event log {self._path}: another process keeps it locked. "
                "Events are kept in the store, and written once the lock is free."
            ) from error
        except OSError as error:
            raise StoreError(
                f"cannot write the event log {self._path}: {error.strerror}. Events are kept in "
                "the store until it can be written; fix that, or set event_log."
            ) from error

    async def rotate_before(self, ts: str) -> None:
        """Rotate the log if it begins before `ts`, so that it is bounded even without logrotate.

        One older file is kept.
        """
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
                async with asyncio.timeout(_DISK_TIMEOUT):
                    return await asyncio.wrap_future(self._thread.submit(work))
            self._overdue = self._thread.submit(self._file.release)
        raise OSError(0, "its disk does not answer")


class _LogFile:
    """The log as a file, a pipe or a terminal. Any call may block, so it needs a thread."""

    def __init__(self, path: Path) -> None:
        self.written = 0  # the last `seq` sent to a pipe or terminal, which cannot be read back
        self._path = path
        self._descriptor: int | None = None
        self._is_file = True
        self._rest = b""  # the unwritten end of a line that only partly fitted in a pipe

    def acquire(self) -> None:
        """Open and lock the log, since processes that watch different fleets may share it."""
        if self._descriptor is None or not self._is_at_path(self._descriptor):
            self.close()
            self._descriptor = self._open()
            self._is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
            give_to_folder_owner(self._path)
        for _ in range(100):
            with suppress(BlockingIOError):
                return fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)
        raise BlockingIOError

    def release(self) -> None:
        """Unlock the log. Close a file, for logrotate, but not a pipe: its reader would see EOF."""
        if self._is_file:
            self.close()
        elif self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        descriptor, self._descriptor, self._rest = self._descriptor, None, b""
        if descriptor is not None:
            os.close(descriptor)

    def resume(self) -> Entry | None:
        """The last event in the file. A line cut off by a crash is removed, to be rewritten."""
        assert self._descriptor is not None
        if not self._is_file:
            return None
        size = os.fstat(self._descriptor).st_size
        with open(self._path, "rb") as reader:
            reader.seek(max(0, size - _TAIL_BYTES))
            *lines, torn = reader.read().split(b"\n")
        if torn and _LINE_START.startswith(torn[: len(_LINE_START)]):
            os.ftruncate(self._descriptor, size - len(torn))
        elif torn:
            os.write(self._descriptor, b"\n")
        for line in reversed(lines):
            with suppress(ValueError, LookupError, TypeError):
                entry: Entry = json.loads(line)
                if isinstance(entry["seq"], int):
                    return entry
        return None

    def write(self, entries: Sequence[Entry]) -> bool:
        """Returns False if the reader has stopped reading. Then resume after `written`."""
        assert self._descriptor is not None
        writable, give_up_at = select.poll(), time.monotonic() + _BATCH_TIMEOUT
        writable.register(self._descriptor, select.POLLOUT)
        for entry in entries:
            line = self._rest or f"{json.dumps(entry)}\n".encode()
            while line:
                try:
                    line = line[os.write(self._descriptor, line) :]
                except BrokenPipeError:
                    return False
                except BlockingIOError:
                    if time.monotonic() > give_up_at or not writable.poll(_READER_TIMEOUT_MS):
                        return False
                else:
                    self._rest = line
            if not self._is_file:
                self.written = entry["seq"]
        return True

    def sync(self) -> None:
        assert self._descriptor is not None
        if self._is_file:
            os.fsync(self._descriptor)

    def rotate_before(self, ts: str) -> None:
        with suppress(ValueError, LookupError, TypeError):
            if self._path.is_file() and not self._path.is_symlink():
                with open(self._path, "rb") as file:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if json.loads(file.readline(_TAIL_BYTES))["ts"] < ts:
                        self._path.rename(f"{self._path}.old")

    def _open(self) -> int:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NONBLOCK | os.O_NOCTTY
        try:
            return os.open(self._path, flags, 0o600)
        except OSError as error:
            if error.errno == errno.ENXIO and self._path.is_fifo():
                raise OSError(0, _NO_READER) from None
            raise

    def _is_at_path(self, descriptor: int) -> bool:
        with suppress(OSError):
            return os.path.samestat(os.fstat(descriptor), self._path.stat())
        return False

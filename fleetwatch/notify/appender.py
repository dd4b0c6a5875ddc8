"""The event log as a file, a pipe or a terminal. Any of this may block, so it needs a thread."""

import errno
import fcntl
import json
import os
import select
import stat
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from fleetwatch.model.event import Entry

_TAIL_BYTES = 1 << 20
_LINE_START = b'{"seq": '
_READER_PATIENCE = 1000  # milliseconds
_SLOW_READER = 10  # seconds for one batch, after which the rest is left for the next try
_NO_READER = "nothing is reading it"


class Appender:
    def __init__(self, path: Path) -> None:
        self.written = 0  # the last `seq` sent to a pipe or terminal, which cannot be read back
        self._path = path
        self._descriptor: int | None = None
        self._is_file = True
        self._rest = b""  # of a line that a pipe took only part of

    def acquire(self) -> None:
        """Processes that watch different fleets may share the file."""
        if self._descriptor is None or not self._is_at_path(self._descriptor):
            self.close()
            self._descriptor = self._open()
            self._is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)
        for _ in range(100):
            with suppress(BlockingIOError):
                return fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            time.sleep(0.02)
        raise BlockingIOError(0, "another process keeps it locked")

    def release(self) -> None:
        """A file is opened anew each time, for logrotate. A pipe's reader would see its end."""
        if self._is_file:
            self.close()
        elif self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)

    def close(self) -> None:
        descriptor, self._descriptor, self._rest = self._descriptor, None, b""
        if descriptor is not None:
            os.close(descriptor)

    def resume(self) -> Entry | None:
        """The last event in the file. A line that a crash tore is dropped, to be written again."""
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
        """Returns False if a reader has stopped taking them. Go on from `written`."""
        assert self._descriptor is not None
        writable, give_up_at = select.poll(), time.monotonic() + _SLOW_READER
        writable.register(self._descriptor, select.POLLOUT)
        for entry in entries:
            line = self._rest or f"{json.dumps(entry)}\n".encode()
            while line:
                try:
                    line = line[os.write(self._descriptor, line) :]
                except BrokenPipeError:
                    return False
                except BlockingIOError:
                    if time.monotonic() > give_up_at or not writable.poll(_READER_PATIENCE):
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

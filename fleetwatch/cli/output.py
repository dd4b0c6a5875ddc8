"""Standard output and error.

A process that acts on machines must never block on output, so its text is queued. A terminal paused
by Ctrl-S, or a full pipe, then blocks only the thread that writes.
"""

import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from fleetwatch.services import UsageError

_MOST_QUEUED = 4 << 20  # bytes


class _Queue:
    """Text that waits to be written to one file, and the thread that writes it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unwritten = bytearray()
        self._dropped = 0
        self._changed = threading.Condition()
        threading.Thread(target=self._write_all, name="output", daemon=True).start()

    def put(self, data: bytes, *, may_drop: bool) -> None:
        with self._changed:
            if may_drop and len(self._unwritten) >= _MOST_QUEUED:
                self._dropped += data.count(b"\n")
            else:
                self._note_gap()
                self._unwritten += data
                self._changed.notify_all()

    def wait_until_empty(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._unwritten, seconds)

    def _note_gap(self) -> None:
        if self._dropped:
            self._unwritten += (
                f"fleetwatch: {self._dropped:,} lines were left out here, since this output was "
                "not being read. `fleetwatch events` has every event.\n"
            ).encode()
            self._dropped = 0

    def _write_all(self) -> None:
        writable = select.poll()
        writable.register(self._descriptor, select.POLLOUT)
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._unwritten)
                chunk = self._unwritten[: 1 << 16]
            try:
                written = os.write(self._descriptor, chunk)
            except BlockingIOError:
                writable.poll()
                continue
            except OSError:  # a reader who has gone away must not stop a repair
                written = len(chunk)
            with self._changed:
                del self._unwritten[:written]
                if not self._unwritten:
                    self._note_gap()
                self._changed.notify_all()


class Output:
    """Writes to standard output and error: directly, or through a queue once `unblocked`."""

    def __init__(self) -> None:
        # By file, not by stream, so that two streams on one terminal keep their order.
        self._queues: dict[tuple[int, int], _Queue] = {}
        self._is_unblocked = False

    @contextmanager
    def unblocked(self) -> Iterator[None]:
        """In this context no write blocks. Text is dropped while the queue is full."""
        self._is_unblocked = True
        try:
            yield
        finally:
            self._is_unblocked = False

    def write(self, text: str, stream: TextIO) -> None:
        with suppress(OSError):
            if self._is_unblocked or self._queues:
                data = text.encode(stream.encoding, "backslashreplace")
                self._queue_for(stream.fileno()).put(data, may_drop=self._is_unblocked)
            else:
                print(text, end="", file=stream, flush=True)

    def wait_until_written(self, seconds: float) -> bool:
        return all(queue.wait_until_empty(seconds) for queue in list(self._queues.values()))

    def _queue_for(self, descriptor: int) -> _Queue:
        file = os.fstat(descriptor)
        key = file.st_dev, file.st_ino
        if key not in self._queues:
            self._queues[key] = _Queue(descriptor)
        return self._queues[key]


output = Output()


def say(text: str, stream: TextIO | None = None) -> None:
    output.write(f"{text}\n", stream or sys.stdout)


def write_result(result: str | bytes) -> bool:
    """Returns False if the reader has left. Any other failure, such as a full disk, is an error."""
    try:
        if isinstance(result, bytes):
            sys.stdout.buffer.write(result)
        else:
            sys.stdout.write(result)
        sys.stdout.flush()
    except BrokenPipeError:
        return False
    except OSError as error:
        raise UsageError(f"cannot write the output: {error.strerror}") from None
    return True


def reader_has_gone() -> bool:
    poller = select.poll()
    poller.register(sys.stdout, select.POLLERR)
    return bool(poller.poll(0))

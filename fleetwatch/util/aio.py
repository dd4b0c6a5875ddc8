"""Additions to asyncio: timeouts that do not raise, background tasks, daemon threads, batching."""

import asyncio
import math
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_Request = TypeVar("_Request")
_Answer = TypeVar("_Answer")

_YIELD_AFTER_SECONDS = 0.02
_ITEMS_PER_CLOCK_READ = 200


def monotonic() -> float:
    """The event loop's time, which tests can make virtual."""
    return asyncio.get_running_loop().time()


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set, or until `seconds` have passed."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def gather_or_cancel(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure ends the other calls."""
    # Not a TaskGroup: in Python 3.11 a failure there leaves the caller marked as cancelled,
    # and a timeout around it then raises CancelledError.
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_all(tasks)


async def collect_yielding(items: Iterable[T]) -> list[T]:
    """Like `list`, but lets other tasks run during a long iteration, such as over a fleet."""
    done, began = [], time.monotonic()
    for item in items:
        done.append(item)
        if (
            len(done) % _ITEMS_PER_CLOCK_READ == 0
            and time.monotonic() > began + _YIELD_AFTER_SECONDS
        ):
            await asyncio.sleep(0)
            began = time.monotonic()
    return done


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    ending = list(tasks)
    for task in ending:
        task.cancel()
    await asyncio.gather(*ending, return_exceptions=True)


@asynccontextmanager
async def background_tasks() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup whose tasks are cancelled, and waited for, when the block ends.

    An error in the block or in a task ends them all. It comes out as itself, not in an
    ExceptionGroup, so `except` clauses further up still match it.
    """
    task = asyncio.current_task()
    assert task
    errors: Sequence[BaseException] = []
    # A TaskGroup cancels its tasks only when its block raises, so raise CancelledError. With any
    # other error, Python 3.13 would cancel a caller again while it cleans up after a cancellation.
    block_ended = asyncio.CancelledError()
    try:
        async with asyncio.TaskGroup() as group:
            try:
                yield group
            finally:
                cancellations = task.cancelling()
            raise block_ended
    except BaseExceptionGroup as raised:
        errors = raised.exceptions
    except asyncio.CancelledError as error:
        if error is not block_ended:
            raise
    # TaskGroup swallows a cancellation that arrives while its tasks are ending.
    if task.cancelling() > cancellations:
        raise asyncio.CancelledError
    if errors:
        raise errors[0]


class Throttle:
    """Lets at most `at_once` tasks through in each iteration of the event loop.

    Thousands woken together would stall the loop, and the resulting timeouts would look like faults
    of the machines.
    """

    def __init__(self, at_once: int) -> None:
        self._places = asyncio.Semaphore(at_once)

    async def enter(self) -> None:
        await self._places.acquire()
        asyncio.get_running_loop().call_soon(self._places.release)


class DaemonThreads:
    """At most `size` calls at once, each on a daemon thread.

    Python waits for a ThreadPoolExecutor at exit, so one hung call would hold up a shutdown.
    On the event loop's default executor, a hung call would hold up DNS lookups too.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._slots = asyncio.Semaphore(size)

    async def run(self, call: Callable[[], T]) -> T:
        """Cancelling returns at once, but a call that has begun runs on and keeps its slot."""
        loop = asyncio.get_running_loop()
        outcome: Future[T] = Future()

        def work() -> None:
            if outcome.set_running_or_notify_cancel():
                try:
                    outcome.set_result(call())
                except Exception as problem:
                    outcome.set_exception(problem)
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(self._slots.release)

        await self._slots.acquire()
        threading.Thread(target=work, name=self._name, daemon=True).start()
        return await asyncio.wrap_future(outcome)


class Cutoff(Enum):
    """Why work was cancelled before its end."""

    TIMED_OUT = auto()
    INTERRUPTED = auto()


async def run_for(
    timeout: float,
    work: Coroutine[Any, Any, T],
    interrupted: asyncio.Event,
    *,
    meanwhile: Callable[[], Awaitable[None]] | None = None,
    every: float = math.inf,
) -> T | Cutoff:
    """The work's result, or why it was cut off. `meanwhile` is called each `every` seconds."""
    now = asyncio.get_running_loop().time
    deadline = now() + timeout
    working, interruption = asyncio.create_task(work), asyncio.create_task(interrupted.wait())
    tasks = (working, interruption)
    try:
        while (left := deadline - now()) > 0:
            done, _ = await asyncio.wait(
                tasks, timeout=min(left, every), return_when=asyncio.FIRST_COMPLETED
            )
            if done:
                break
            if meanwhile and left > every:
                await meanwhile()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if working.cancelled():
        return Cutoff.INTERRUPTED if interrupted.is_set() else Cutoff.TIMED_OUT
    return working.result()


@dataclass(slots=True)
class _Batch(Generic[_Request, _Answer]):
    requests: list[_Request]
    answers: Sequence[_Answer] = ()
    is_over: asyncio.Event = field(default_factory=asyncio.Event)


class Batcher(Generic[_Request, _Answer]):
    """Combines the requests that are waiting for a lock into one call of `work`.

    Run separately, each request would cost a thread switch and a disk sync, which are slowest just
    when thousands are waiting. If a batch fails or is cancelled, each caller tries again alone, and
    so gets its own error.
    """

    def __init__(
        self,
        work: Callable[[Sequence[_Request]], Awaitable[Sequence[_Answer]]],
        lock: asyncio.Lock | None = None,
    ) -> None:
        self._work, self._lock = work, lock or asyncio.Lock()
        self._waiting: _Batch[_Request, _Answer] | None = None

    async def join(self, request: _Request) -> _Answer:
        if batch := self._waiting:
            place = len(batch.requests)
            batch.requests.append(request)
            await batch.is_over.wait()
        else:
            batch, place = _Batch([request]), 0
            await self._lead(batch)
        if batch.answers:
            return batch.answers[place]
        async with self._lock:
            return (await self._work([request]))[0]

    async def _lead(self, batch: _Batch[_Request, _Answer]) -> None:
        self._waiting = batch
        try:
            async with self._lock:
                self._waiting = None
                batch.answers = await self._work(batch.requests)
        except Exception:
            if len(batch.requests) == 1:
                raise
        finally:
            if self._waiting is batch:
                self._waiting = None
            batch.is_over.set()

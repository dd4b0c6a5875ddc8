"""How the adapters make calls: with a time limit, side by side, and within the cloud's patience."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fleetwatch.clouds.protocol import CloudError, Listing
from fleetwatch.clouds.reporting import error
from fleetwatch.model.machine import Machine
from fleetwatch.model.operation import Trouble
from fleetwatch.model.text import span

T = TypeVar("T")

LOGIN_SECONDS = 30
REQUEST_SECONDS = 30
STEP_SECONDS = 90  # a whole get, begin or poll
LISTING_SECONDS = 300

_READ_ATTEMPTS = 3
_RETRY_PAUSE_SECONDS = 0.2
_SHORT_WAIT_SECONDS = 3
TIMED_OUT = "Timeout"


@asynccontextmanager
async def limited(seconds: float, cloud: str) -> AsyncIterator[None]:
    """Let nothing out but CloudError, and that in time."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except CloudError:
        raise
    except TimeoutError:
        raise error(
            Trouble.UNCERTAIN, TIMED_OUT, f"{cloud} did not answer within {span(seconds)}"
        ) from None
    except Exception as cause:
        # A body of the wrong shape surfaces as anything from KeyError to a parser's own class.
        detail = f"{cloud} gave an answer that cannot be used ({type(cause).__name__}: {cause})"
        raise error(Trouble.UNCERTAIN, "BadAnswer", detail) from cause


async def whole(machines: Awaitable[Sequence[Machine]], cloud: str) -> Listing:
    """All of one fleet's machines, or why not."""
    try:
        async with limited(LISTING_SECONDS, cloud):
            return await machines
    except CloudError as problem:
        return problem.failure


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure ends the other calls."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    ending = list(tasks)
    for task in ending:
        task.cancel()
    await asyncio.gather(*ending, return_exceptions=True)


class SharedReads:
    """The reads of one listing. Each is made once, however many fleets need it."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Future[Any]] = {}

    async def once(self, key: Hashable, read: Callable[[], Awaitable[T]]) -> T:
        if key not in self._tasks:
            self._tasks[key] = asyncio.ensure_future(read())
        task: asyncio.Future[T] = self._tasks[key]
        # One fleet giving up must not take the answer from the others. Unlike `shield`, `wait`
        # logs nothing if the read then fails with nobody waiting.
        await asyncio.wait([task])
        return task.result()

    async def aclose(self) -> None:
        await cancel(self._tasks.values())


class Reader:
    """Repeats reads that fail in passing, and stays away from an API that asked us to."""

    def __init__(self, cloud: str) -> None:
        self._cloud = cloud
        self._closed_until: dict[Hashable, float] = {}

    async def read(self, api: Hashable, send: Callable[[], Awaitable[T]]) -> T:
        for attempt in range(1, _READ_ATTEMPTS):
            try:
                return await self.read_once(api, send)
            except CloudError as problem:
                if not _passes_quickly(problem):
                    raise
            await asyncio.sleep(_RETRY_PAUSE_SECONDS * attempt * random.uniform(0.5, 1.5))
        return await self.read_once(api, send)

    async def read_once(self, api: Hashable, send: Callable[[], Awaitable[T]]) -> T:
        while (wait := self._closed_until.get(api, 0) - time.monotonic()) > 0:
            if wait > _SHORT_WAIT_SECONDS:
                cause = f"{self._cloud} is throttling these reads for another {span(wait)}"
                raise error(Trouble.THROTTLED, "Throttled", cause, retry_after=wait)
            await asyncio.sleep(wait)
        self._closed_until.pop(api, None)
        try:
            return await send()
        except CloudError as problem:
            if problem.failure.kind is Trouble.THROTTLED:
                until = time.monotonic() + (problem.failure.retry_after or 0)
                self._closed_until[api] = max(until, self._closed_until.get(api, 0))
            raise


def _passes_quickly(problem: CloudError) -> bool:
    failure = problem.failure
    if failure.kind is Trouble.THROTTLED:
        return (failure.retry_after or 0) <= _SHORT_WAIT_SECONDS
    return failure.kind is Trouble.UNCERTAIN and failure.code != TIMED_OUT

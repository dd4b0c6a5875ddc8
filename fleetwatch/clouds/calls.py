"""Timeouts, retries and shared reads, for the calls to every cloud."""

import asyncio
import random
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fleetwatch.clouds.protocol import CloudError, Listing, bad_answer, cloud_error
from fleetwatch.clouds.rate_limit import SHORT_WAIT_SECONDS
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Machine
from fleetwatch.util.aio import cancel_all
from fleetwatch.util.text import duration

T = TypeVar("T")

LOGIN_SECONDS = 30
REQUEST_SECONDS = 30
STEP_SECONDS = 90  # a whole get, begin or poll
LISTING_SECONDS = 300

TIMED_OUT = "Timeout"  # the code of a call that got no answer in time

_READ_ATTEMPTS = 3
_RETRY_PAUSE_SECONDS = 0.2


@asynccontextmanager
async def cloud_timeout(seconds: float, cloud: str) -> AsyncIterator[None]:
    """Bound a block by a timeout, and turn any exception in it into a CloudError."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except CloudError:
        raise
    except TimeoutError:
        raise cloud_error(
            ErrorKind.UNCERTAIN, TIMED_OUT, f"{cloud} did not answer within {duration(seconds)}"
        ) from None
    except Exception as cause:
        # A body of the wrong shape surfaces as anything from KeyError to a parser's own class.
        detail = f"{cloud} gave an answer that cannot be used ({type(cause).__name__}: {cause})"
        raise bad_answer(detail) from cause


async def listing_or_failure(machines: Awaitable[Sequence[Machine]], cloud: str) -> Listing:
    """Await one fleet's machines with a timeout. A failure is returned, not raised."""
    try:
        async with cloud_timeout(LISTING_SECONDS, cloud):
            return await machines
    except CloudError as error:
        return error.failure


async def with_retries(read: Callable[[], Awaitable[T]]) -> T:
    """Repeat a read after a brief throttle or an unusable answer. Never use it for an action."""
    for attempt in range(1, _READ_ATTEMPTS):
        try:
            return await read()
        except CloudError as error:
            if not _is_worth_retrying(error):
                raise
        await asyncio.sleep(_RETRY_PAUSE_SECONDS * attempt * random.uniform(0.5, 1.5))
    return await read()


def _is_worth_retrying(error: CloudError) -> bool:
    failure = error.failure
    if (failure.retry_after or 0) > SHORT_WAIT_SECONDS:
        return False
    return failure.kind in (ErrorKind.THROTTLED, ErrorKind.UNCERTAIN) and failure.code != TIMED_OUT


class SharedReads:
    """The reads of one listing. Each is made once, however many fleets need it."""

    def __init__(self) -> None:
        # Not a TaskGroup: a read that fails must not end those that other fleets wait for.
        self._tasks: dict[Hashable, asyncio.Future[Any]] = {}

    async def once(self, key: Hashable, read: Callable[[], Awaitable[T]]) -> T:
        if key not in self._tasks:
            self._tasks[key] = asyncio.ensure_future(read())
        task: asyncio.Future[T] = self._tasks[key]
        # Cancelling one fleet's wait must not cancel the read for the others. Unlike `shield`,
        # `wait` logs nothing if the read then fails with nobody waiting.
        await asyncio.wait([task])
        return task.result()

    async def aclose(self) -> None:
        await cancel_all(self._tasks.values())

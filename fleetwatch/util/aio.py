"""Small helpers for asyncio."""

import asyncio
import time
from collections.abc import Awaitable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

_YIELD_AFTER_SECONDS = 0.02
_ITEMS_PER_CLOCK_READ = 200


async def together(calls: Iterable[Awaitable[T]]) -> list[T]:
    """Like `gather`, but the first failure ends the other calls."""
    # Not a TaskGroup: in Python 3.11 a failure there leaves the caller marked as cancelled,
    # and a timeout around it then raises CancelledError.
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(tasks)


async def gently(items: Iterable[T]) -> list[T]:
    """Like `list`, but other tasks get their turns while a whole fleet is worked through."""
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


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    ending = list(tasks)
    for task in ending:
        task.cancel()
    await asyncio.gather(*ending, return_exceptions=True)

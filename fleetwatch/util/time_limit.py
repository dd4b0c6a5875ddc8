"""Run some work until it ends, its time runs out, or a person interrupts it."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine
from enum import Enum, auto
from typing import Any, TypeVar

T = TypeVar("T")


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
    """The work's result, or why it has none. `meanwhile` is called every so many seconds."""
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

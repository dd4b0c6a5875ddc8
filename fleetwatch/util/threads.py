"""Blocking calls, off the event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class DaemonThreads:
    """At most `size` calls at once, each on a daemon thread.

    Python waits for a ThreadPoolExecutor at exit, so one hung call would hold up a shutdown.
    On the loop's own executor it would hold up DNS too.
    """

    def __init__(self, name: str, size: int) -> None:
        self._name = name
        self._slots = asyncio.Semaphore(size)

    async def run(self, call: Callable[[], T]) -> T:
        """Cancelling returns at once. A call that has begun runs on, and keeps its slot."""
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

"""Time by the event loop's clock."""

import asyncio
from contextlib import suppress


def monotonic() -> float:
    """The event loop's time, which tests can make virtual."""
    return asyncio.get_running_loop().time()


async def wait_for(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set, but for no longer than that."""
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()

import asyncio
import inspect


async def until(condition, within=30):
    """Wait for a condition, plain or async, and return its value."""
    async with asyncio.timeout(within):
        while True:
            value = condition()
            if inspect.isawaitable(value):
                value = await value
            if value:
                return value
            await asyncio.sleep(0.02)

"""Tasks that last as long as a block."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from fleetwatch.util.aio import background_tasks


async def fail():
    raise KeyError("in a task")


async def test_the_end_of_the_block_cancels_its_tasks_and_waits_for_them():
    async with background_tasks() as tasks:
        task = tasks.create_task(asyncio.Event().wait())
    assert task.cancelled()


async def test_an_error_in_the_block_comes_out_as_itself():
    async def block():
        async with background_tasks() as tasks:
            tasks.create_task(asyncio.Event().wait())
            raise KeyError("in the block")

    with pytest.raises(KeyError, match="in the block") as raised:
        await block()
    assert raised.value.__context__ is None


async def test_an_error_in_a_task_ends_the_block_and_leaves_no_cancellation_behind():
    async def block():
        async with background_tasks() as tasks:
            tasks.create_task(fail())
            await asyncio.Event().wait()

    with pytest.raises(KeyError, match="in a task"):
        await block()
    assert asyncio.current_task().cancelling() == 0


async def test_a_cancellation_while_the_tasks_are_ending_is_not_lost():
    is_ending, may_end = asyncio.Event(), asyncio.Event()

    async def slow_to_end():
        try:
            await asyncio.Event().wait()
        finally:
            is_ending.set()
            await may_end.wait()

    async def block():
        async with background_tasks() as tasks:
            tasks.create_task(slow_to_end())
            await asyncio.sleep(0)

    parent = asyncio.create_task(block())
    await is_ending.wait()
    parent.cancel()
    may_end.set()
    await asyncio.wait([parent])
    assert parent.cancelled()


async def test_a_cancelled_caller_can_still_clean_up_after_the_block():
    cleaned_up = asyncio.Event()

    async def holder():
        stack = AsyncExitStack()
        await stack.enter_async_context(background_tasks())
        try:
            await asyncio.Event().wait()
        finally:
            await stack.aclose()
            await asyncio.sleep(0)
            cleaned_up.set()

    task = asyncio.create_task(holder())
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert cleaned_up.is_set()

"""Tasks that last as long as a block of code."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager


class _BlockEnded(Exception):
    """A TaskGroup cancels its tasks only for an error, so the end of the block raises one."""


@asynccontextmanager
async def background_tasks() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup whose tasks are cancelled, and waited for, when the block ends.

    An error in the block or in a task ends them all. It comes out as itself, not in an
    ExceptionGroup, so `except` clauses further up still match it.
    """
    task = asyncio.current_task()
    assert task
    errors: list[BaseException] = []
    try:
        async with asyncio.TaskGroup() as group:
            try:
                yield group
            finally:
                cancellations = task.cancelling()
            raise _BlockEnded
    except BaseExceptionGroup as raised:
        errors = [error for error in raised.exceptions if not isinstance(error, _BlockEnded)]
    if task.cancelling() > cancellations:  # the group drops one that comes as its tasks are ending
        raise asyncio.CancelledError
    if errors:
        raise errors[0]

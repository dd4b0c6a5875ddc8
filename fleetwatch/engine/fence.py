"""No step of a fleet's task runs once its lease has ended.

A call may wait long after its intent was stored: for its turn at the cloud's rate limit, for a
login, or in a process that was paused. So the lease is checked each time that the task resumes.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fleetwatch.store.leases import Lease

_T = TypeVar("_T")

_lease: ContextVar[Lease | None] = ContextVar("lease", default=None)


def spawn(
    lease: Lease, work: Coroutine[Any, Any, _T], group: asyncio.TaskGroup | None = None
) -> asyncio.Task[_T]:
    """A task that is cancelled at its first step after the lease."""

    async def run() -> _T:
        _lease.set(lease)
        return await _Fenced(lease, work)

    task = group.create_task(run()) if group else asyncio.create_task(run())
    task.add_done_callback(lambda _: work.close())  # it may never have begun
    return task


async def checked(call: Coroutine[Any, Any, _T]) -> _T:
    """Make a call that heeds the lease in any task that a fenced one has started.

    Such tasks are not fenced as a whole, since some of them go on to serve every fleet.
    """
    lease = _lease.get()
    return await (_Fenced(lease, call) if lease else call)


@dataclass(frozen=True, slots=True)
class _Fenced(Generic[_T]):
    lease: Lease
    work: Coroutine[Any, Any, _T]

    def __await__(self) -> Generator[Any, Any, _T]:
        resume: Callable[[Any], Any] = self.work.send
        value: object = None
        while True:
            if not self.lease.stands:
                resume, value = self.work.throw, asyncio.CancelledError()
                if task := asyncio.current_task():
                    task.cancel()  # or an `asyncio.timeout` might take this for its own
            try:
                awaited = resume(value)
            except StopIteration as end:
                result: _T = end.value
                return result
            try:
                resume, value = self.work.send, (yield awaited)
            except GeneratorExit:
                self.work.close()
                raise
            except BaseException as error:
                resume, value = self.work.throw, error

"""Confine an error to the task that raised it, show it as an alarm, and restart the task."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fleetwatch.model.alarms import Alarm, AlarmCause
from fleetwatch.store.database import LeaseLost, StoreError, StoreUnreachable
from fleetwatch.util.aio import monotonic
from fleetwatch.util.backoff import backoff
from fleetwatch.util.log import log
from fleetwatch.util.text import plain

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
# A bug's alarm stays for this many seconds after it clears, or a task that keeps failing would look
# healthy between failures.
_SHOWN_FOR = 10
# An error is cleared after this many seconds without another, since some work never returns.
_RECOVERED_AFTER = 30


class _TaskError(NamedTuple):
    cause: AlarmCause
    message: str


class TaskSupervisor:
    """Keeps each named task's current error. An error that many tasks share is logged once."""

    def __init__(self, fleet: str | None) -> None:
        """With no fleet, it supervises tasks that serve the whole process."""
        self._fleet = fleet
        self._errors: dict[str, _TaskError] = {}
        self._past_bugs: dict[str, tuple[float, _TaskError]] = {}  # with when each ended

    async def supervise(self, task: str, work: Callable[[], Awaitable[object]]) -> None:
        """Run the work until it ends without an error, backing off between tries."""
        doublings = 0
        while True:
            began = monotonic()
            with self.contained(task):
                await work()
                return
            if monotonic() > began + _LONGEST_PAUSE:
                doublings = 0
            await asyncio.sleep(backoff(doublings, first=_FIRST_PAUSE, longest=_LONGEST_PAUSE))
            doublings += 1

    @contextmanager
    def contained(self, task: str) -> Iterator[None]:
        """Report an error from the block instead of raising it. Success clears the last one."""
        recovery = None
        if self.is_failing(task):
            recovery = asyncio.get_running_loop().call_later(_RECOVERED_AFTER, self._clear, task)
        try:
            yield
        except LeaseLost:
            pass  # the lease is marked as ended, and the fleet is being given up
        except asyncio.CancelledError as error:
            current = asyncio.current_task()
            if current is None or current.cancelling():
                raise
            self.report(task, error)  # this task was not cancelled, but something it awaited was
        except Exception as error:
            self.report(task, error)
        else:
            self._clear(task)
        finally:
            if recovery:
                recovery.cancel()

    def report(self, task: str, exception: BaseException) -> None:
        error = _classify(exception)
        if error not in self._errors.values() and error not in self._shown().values():
            subject = f"fleet {self._fleet}" if self._fleet else task
            fleet_log = log.bind(fleet=self._fleet)
            if error.cause is AlarmCause.BUG:
                fleet_log.error("%s: %s", subject, error.message, exc_info=exception)
            else:  # name no machine: which one hit the error first is chance
                fleet_log.error("%s: %s", subject, error.message, machine=None)
        self._errors[task] = error

    def is_failing(self, task: str) -> bool:
        return task in self._errors

    def alarms(self, machine_ids: Container[str] = ()) -> list[Alarm]:
        """One alarm per distinct error. A bug's alarm lists the machines whose tasks hit it.

        A machine's task is one whose name is in `machine_ids`.
        """
        unwatched: dict[_TaskError, set[str]] = {}
        for task, error in self._shown().items():
            machines = unwatched.setdefault(error, set())
            if error.cause is AlarmCause.BUG and task in machine_ids:
                machines.add(task)
        return [
            Alarm(self._fleet, error.cause, error.message, frozenset(unwatched[error]))
            for error in sorted(unwatched)
        ]

    def clear_all(self) -> None:
        for task in list(self._errors):
            self._clear(task)

    def _clear(self, task: str) -> None:
        error = self._errors.pop(task, None)
        if error and error.cause is AlarmCause.BUG:
            self._past_bugs[task] = monotonic(), error

    def _shown(self) -> dict[str, _TaskError]:
        self._past_bugs = {
            task: (ended_at, error)
            for task, (ended_at, error) in self._past_bugs.items()
            if monotonic() < ended_at + _SHOWN_FOR
        }
        return {task: error for task, (_, error) in self._past_bugs.items()} | self._errors


def _classify(exception: BaseException) -> _TaskError:
    if isinstance(exception, StoreUnreachable):
        return _TaskError(AlarmCause.STORE_AWAY, str(exception))
    if isinstance(exception, StoreError):
        return _TaskError(AlarmCause.STORE, str(exception))
    return _TaskError(AlarmCause.BUG, f"a bug in fleetwatch: {plain(repr(exception))}")

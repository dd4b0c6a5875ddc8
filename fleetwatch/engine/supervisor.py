"""Contain an error to the task that met it, and start that task again."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Container, Iterator
from contextlib import contextmanager

from fleetwatch.model.alarms import Alarm, AlarmCause
from fleetwatch.store.database import LeaseLost, StoreError, StoreUnreachable
from fleetwatch.util.aio import monotonic
from fleetwatch.util.backoff import backoff
from fleetwatch.util.log import log
from fleetwatch.util.text import plain

_FIRST_PAUSE, _LONGEST_PAUSE = 1.0, 60.0
_SHOWN_FOR = 10  # seconds after a bug, or a task that keeps failing would seem well in between
_RECOVERED_AFTER = 30  # seconds without another error, for work that never ends


class TaskSupervisor:
    """The errors now standing in a fleet's tasks. Each is logged once, however many meet it."""

    def __init__(self, fleet: str | None) -> None:
        """With no fleet, they are those of tasks that serve the whole process."""
        self._fleet = fleet
        self._standing: dict[str, tuple[AlarmCause, str]] = {}
        self._past_bugs: dict[
            str, tuple[float, tuple[AlarmCause, str]]
        ] = {}  # with when each ended

    def __contains__(self, task: str) -> bool:
        return task in self._standing

    def alarms(self, machine_ids: Container[str] = ()) -> list[Alarm]:
        """A machine's task goes by the machine's id."""
        unwatched: dict[tuple[AlarmCause, str], list[str]] = defaultdict(list)
        for task, (cause, message) in self._shown().items():
            unwatched[cause, message] += [task] * (cause is AlarmCause.BUG and task in machine_ids)
        return [
            Alarm(self._fleet, cause, message, frozenset(ids))
            for (cause, message), ids in sorted(unwatched.items())
        ]

    def report(self, task: str, error: BaseException) -> None:
        if isinstance(error, StoreError):
            fault = (
                AlarmCause.STORE_AWAY if isinstance(error, StoreUnreachable) else AlarmCause.STORE,
                str(error),
            )
        else:
            fault = AlarmCause.BUG, f"a bug in fleetwatch: {plain(repr(error))}"
        if fault not in self._standing.values() and fault not in self._shown().values():
            subject = f"fleet {self._fleet}" if self._fleet else task
            named = log.bind(fleet=self._fleet)
            if fault[0] is AlarmCause.BUG:
                named.error("%s: %s", subject, fault[1], exc_info=error)
            else:  # which machine's task was first to meet it is chance
                named.error("%s: %s", subject, fault[1], machine=None)
        self._standing[task] = fault

    @contextmanager
    def contained(self, task: str) -> Iterator[None]:
        recovery = None
        if task in self._standing:
            later = asyncio.get_running_loop().call_later
            recovery = later(_RECOVERED_AFTER, self._clear, task)
        try:
            yield
        except LeaseLost:
            pass  # the arbiter has noted it, and the fleet is being given up
        except asyncio.CancelledError as error:
            if (current := asyncio.current_task()) is None or current.cancelling():
                raise
            self.report(task, error)  # it only awaited something that was cancelled
        except Exception as error:
            self.report(task, error)
        else:
            self._clear(task)
        finally:
            if recovery:
                recovery.cancel()

    async def supervise(self, task: str, work: Callable[[], Awaitable[object]]) -> None:
        """Run it until it ends without an error."""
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

    def clear_all(self) -> None:
        for task in list(self._standing):
            self._clear(task)

    def _clear(self, task: str) -> None:
        if (fault := self._standing.pop(task, None)) and fault[0] is AlarmCause.BUG:
            self._past_bugs[task] = monotonic(), fault

    def _shown(self) -> dict[str, tuple[AlarmCause, str]]:
        self._past_bugs = {
            task: bug for task, bug in self._past_bugs.items() if monotonic() < bug[0] + _SHOWN_FOR
        }
        return {task: fault for task, (_, fault) in self._past_bugs.items()} | self._standing

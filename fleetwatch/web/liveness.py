"""How the engine's loop is doing. It is written on that loop, and read from the server's thread."""

import asyncio
import itertools
import time
from collections.abc import Sequence

from prometheus_client import Histogram

from fleetwatch.engine.engine import Engine
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.model.alarms import Alarm, AlarmCause
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.policy.status import Problem, ProblemCode
from fleetwatch.util.text import duration

_BEAT = 0.25
_BEATS_PER_LOOK = 8  # for problems, which visits every machine
_STUCK_AFTER = 10.0
_LASTING = 30.0  # every engine begins with a problem: it has no listing yet.


class Liveness:
    def __init__(self, stuck_after: float = _STUCK_AFTER, lasting: float = _LASTING) -> None:
        self.engine: Engine | None = None  # None while it reloads, or waits for its database
        self.problems: Sequence[Problem] = ()  # that only the engine may know of
        self.alarms: Sequence[Alarm] = ()
        self._faults = TaskSupervisor(None)
        self.lag = Histogram(
            "fleetwatch_event_loop_lag_seconds",
            "How late the engine's loop ran a timer. It is tried four times a second.",
            buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 10),
            registry=None,
        )
        self._stuck_after, self._lasting = stuck_after, lasting
        self._beat_at, self._is_responsive = time.monotonic(), True
        self._troubled_since: dict[str | None, float] = {}

    async def beat(self) -> None:
        await self._faults.supervise("checking health", self._beat)

    async def _beat(self) -> None:
        for number in itertools.count():
            self.lag.observe(max(time.monotonic() - self._beat_at - _BEAT, 0))
            engine = self.engine
            self._is_responsive = engine is None or engine.is_responsive
            self._beat_at = time.monotonic()
            self.alarms = [*(engine.alarms() if engine else ()), *self._faults.alarms()]
            if number % _BEATS_PER_LOOK == 0:
                self._note(engine.problems() if engine else ())
            await asyncio.sleep(_BEAT)

    def _note(self, problems: Sequence[Problem]) -> None:
        now = self._beat_at
        ours = [
            problem
            for problem in problems
            # The store has the others. To a replica, a fleet that another holds is no trouble.
            if problem.code is ProblemCode.DAEMON and problem.exit_code is not ExitCode.BUSY
        ]
        since = {each.fleet: self._troubled_since.get(each.fleet, now) for each in ours}
        self.problems = [each for each in ours if now - since[each.fleet] >= self._lasting]
        self._troubled_since = since

    @property
    def failure(self) -> str | None:
        """A restart would not bring a database back, so waiting for one is none."""
        failures = (
            alarm for alarm in self.alarms if alarm.cause in (AlarmCause.BUG, AlarmCause.STORE)
        )
        return next((alarm.message for alarm in failures), None)

    @property
    def trouble(self) -> str | None:
        silence = time.monotonic() - self._beat_at
        if silence > self._stuck_after:
            return f"the engine's loop has not turned for {duration(silence)}"
        return None if self._is_responsive else "one of the engine's tasks has died or is stuck"

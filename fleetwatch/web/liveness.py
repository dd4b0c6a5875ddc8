"""The health of the engine's loop. That loop writes it, and the server's thread reads it."""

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

_TICK_INTERVAL = 0.25
_TICKS_PER_LOOK = 8  # between reads of the engine's problems, which visit every machine
_STUCK_AFTER = 10.0
_LASTING = 30.0  # seconds before a problem is shown; every engine starts with one (no listing yet)


class Liveness:
    """Ticks on the engine's loop, and keeps what /healthz and the metrics say of the engine."""

    def __init__(self, stuck_after: float = _STUCK_AFTER, lasting: float = _LASTING) -> None:
        self.engine: Engine | None = None  # None during a reload or a wait for the database
        self.problems: Sequence[Problem] = ()  # lasting problems, which the store may not show
        self.alarms: Sequence[Alarm] = ()
        self._supervisor = TaskSupervisor(None)
        self.lag = Histogram(
            "fleetwatch_event_loop_lag_seconds",
            "How late the engine's loop ran a timer. It is tried four times a second.",
            buckets=(0.005, 0.025, 0.1, 0.25, 1, 2.5, 10),
            registry=None,
        )
        self._stuck_after, self._lasting = stuck_after, lasting
        self._ticked_at, self._is_responsive = time.monotonic(), True
        self._troubled_since: dict[str | None, float] = {}

    async def run(self) -> None:
        await self._supervisor.supervise("checking health", self._tick_forever)

    async def _tick_forever(self) -> None:
        for number in itertools.count():
            self.lag.observe(max(time.monotonic() - self._ticked_at - _TICK_INTERVAL, 0))
            engine = self.engine
            self._is_responsive = engine is None or engine.is_responsive
            self._ticked_at = time.monotonic()
            self.alarms = [*(engine.alarms() if engine else ()), *self._supervisor.alarms()]
            if number % _TICKS_PER_LOOK == 0:
                self._keep_lasting(engine.problems() if engine else ())
            await asyncio.sleep(_TICK_INTERVAL)

    def _keep_lasting(self, problems: Sequence[Problem]) -> None:
        now = self._ticked_at
        ours = [
            problem
            for problem in problems
            # The store shows the other kinds. BUSY is normal: another replica holds the fleet.
            if problem.code is ProblemCode.DAEMON and problem.exit_code is not ExitCode.BUSY
        ]
        since = {problem.fleet: self._troubled_since.get(problem.fleet, now) for problem in ours}
        self.problems = [problem for problem in ours if now - since[problem.fleet] >= self._lasting]
        self._troubled_since = since

    @property
    def why_failing(self) -> str | None:
        """The first bug or store alarm. An unreachable database is not one: no restart fixes it."""
        failures = (
            alarm for alarm in self.alarms if alarm.cause in (AlarmCause.BUG, AlarmCause.STORE)
        )
        return next((alarm.message for alarm in failures), None)

    @property
    def why_stuck(self) -> str | None:
        silence = time.monotonic() - self._ticked_at
        if silence > self._stuck_after:
            return f"the engine's loop has not run for {duration(silence)}"
        return None if self._is_responsive else "one of the engine's tasks has died or is stuck"

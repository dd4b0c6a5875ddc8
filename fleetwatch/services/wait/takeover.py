"""See that somebody watches the fleet: whoever holds its lease, or else this process."""

import asyncio
import math
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.engine import Engine
from fleetwatch.engine.world import World
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import plain
from fleetwatch.services.wait import fleet_view
from fleetwatch.services.wait.fleet_view import Source, View

_LATE_LISTING = 10
_FIRST_LISTING = 30


class Takeover(AsyncExitStack):
    """Runs an engine for the fleet once nobody else holds its lease, until this stack exits."""

    def __init__(
        self, fleet: Fleet, configured: Sequence[Fleet], world: World, tell: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._fleet, self._configured, self._world, self._tell = fleet, configured, world, tell
        self._engine: Engine | None = None
        self._holder: str | None = None
        self._was_current = True

    @property
    def holds_lease(self) -> bool:
        engine = self._engine
        return bool(
            engine and all(problem.exit_code is not ExitCode.BUSY for problem in engine.problems())
        )

    async def view(self) -> View:
        source = Source.STORE
        if self._engine is None and await self._is_free():
            source = await self._take_over()
        view = await fleet_view.stored(self._world.store, self._fleet)
        if self._engine and self.holds_lease:
            return replace(view, source=source, trouble=fleet_view.trouble_of(self._engine))
        return view

    def is_current(self, view: View) -> bool:
        """A holder that is stopped, stuck or cut off keeps its lease, but lists nothing."""
        age = self._world.now() - (view.state.listed_at or -math.inf)
        current = not view.trouble and age <= 2 * self._fleet.interval + _LATE_LISTING
        if self._was_current and not current and not self.holds_lease:
            self._tell("What the other fleetwatch knows is out of date, so this one looks itself.")
        self._was_current = current
        return current

    async def holder(self) -> str | None:
        holder = (await self._world.store.holders()).get(self._fleet.name)
        return holder.name if holder and holder.alive else None

    async def _is_free(self) -> bool:
        holder = await self.holder()
        if holder and holder != self._holder:
            self._holder = holder
            self._tell(plain(f"Following {holder}."))
        return holder is None

    async def _take_over(self) -> Source:
        if self._holder:
            self._tell("The other fleetwatch has ended, so this one watches the fleet.")
        fleet = self._fleet
        # Whoever waits for a fleet may have yet to set it up, and will not see a job through.
        fleets = [
            configured.with_jobs(job.unattended() for job in configured.supervised)
            for configured in self._configured
        ]
        engine = Engine(fleets, self._world, wait_for_leases=True, only=[fleet.name])
        self._engine = await self.enter_async_context(engine)
        timeout = _FIRST_LISTING + fleet.ssh.connect_timeout + fleet.ssh.probe_timeout
        if self.holds_lease:
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await engine.settled(follow_through=False)
                return Source.FAILED_ROUND if fleet_view.trouble_of(engine) else Source.OWN_ROUND
        return Source.STORE

"""Everything outside the engine, handed in so that it can also run on a virtual clock."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Protocol

from fleetwatch.clouds.protocol import Cloud
from fleetwatch.config.settings import Fleet, QueueSettings
from fleetwatch.guest.jobs.protocol import JobLauncher
from fleetwatch.model.events import Entry
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.probe_result import ProbeResult, TripwireEnd
from fleetwatch.shell.runner import CommandRunner
from fleetwatch.store.store import Store
from fleetwatch.util.aio import monotonic as monotonic
from fleetwatch.util.aio import wait_for_event as wait_for_event


class Prober(Protocol):
    async def probe(self, record: MachineRecord, fleet: Fleet) -> ProbeResult: ...

    def forget(self, machine_id: str) -> None:
        """Let go of its connection."""

    async def close(self) -> None: ...


class Tripwire(Protocol):
    async def follow(
        self,
        record: MachineRecord,
        fleet: Fleet,
        on_trip: Callable[[], object],
        on_armed: Callable[[], object],
    ) -> TripwireEnd:
        """Call `on_trip` for each line in the guest's logs that calls for a probe, once armed."""


class Commands(Protocol):
    """The user's own. Each has a time limit, and none raises."""

    @property
    def launcher(self) -> JobLauncher: ...

    async def run_hook(
        self, hook: Hook, fleet: Fleet, machine: Machine | None, facts: Entry
    ) -> HookResult: ...

    async def read_queue(self, queue: QueueSettings) -> Mapping[str, float] | str:
        """Counts by worker, or why not."""


@dataclass(frozen=True, slots=True)
class Dependencies:
    store: Store
    connect: Callable[[Fleet], Cloud]
    prober: Prober
    commands: Commands
    clock: Callable[[], Moment]  # dates what is stored; waits use the event loop's clock
    random: Random
    holder: str  # how this process is named to others that want its fleets
    on_events: Callable[[Sequence[Entry]], None]
    tripwire: Tripwire | None = None  # for a process that stays
    runner: CommandRunner | None = None  # has the user's `move`, `reboot` and `replace` commands
    dry_run: bool = False  # not even a person's order is carried out
    orders_only: bool = False  # it serves a person's order, and begins nothing else

    def now(self) -> float:
        return self.clock().steady


class Turnstile:
    """Lets so many tasks through in one turn of the event loop.

    Thousands woken together would hold it up until our own time-outs blamed the machines.
    """

    def __init__(self, at_once: int) -> None:
        self._places = asyncio.Semaphore(at_once)

    async def enter(self) -> None:
        await self._places.acquire()
        asyncio.get_running_loop().call_soon(self._places.release)

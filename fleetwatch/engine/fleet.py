"""A fleet while we hold its lease: its arbiter, and a watcher for each machine."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import suppress

from fleetwatch.clouds.protocol import Cloud, Listing
from fleetwatch.config.settings import Fleet
from fleetwatch.engine.arbiter import Arbiter
from fleetwatch.engine.faults import Faults
from fleetwatch.engine.watcher import Watcher
from fleetwatch.engine.world import World
from fleetwatch.model.machine import Machine
from fleetwatch.model.operation import Failure
from fleetwatch.model.record import Record
from fleetwatch.policy import standing
from fleetwatch.store.sqlite import StoreError
from fleetwatch.store.store import Lease

_CALL_GRACE = 2.0  # at shutdown, for calls in flight


class FleetWatch:
    def __init__(
        self,
        arbiter: Arbiter,
        lease: Lease,
        cloud: Cloud,
        world: World,
        faults: Faults,
        on_progress: Callable[[], None],
    ) -> None:
        self.arbiter = arbiter
        self.departed: deque[Record] = deque(maxlen=1000)
        self._lease, self._cloud, self._world, self._faults = lease, cloud, world, faults
        self._on_progress = on_progress
        self._heard = False
        self._watchers: dict[str, Watcher] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting_for_slot: dict[str, None] = {}  # in order of arrival

    @classmethod
    async def open(
        cls,
        fleet: Fleet,
        others: Sequence[Fleet],
        cloud: Cloud,
        world: World,
        faults: Faults,
        on_progress: Callable[[], None],
    ) -> "FleetWatch":
        lease = await world.store.acquire(fleet.name, world.holder)
        try:
            state, records = await world.store.load(fleet.name)
        except BaseException:
            await world.store.release(lease)
            raise
        arbiter = Arbiter(fleet, others, lease, world, state)
        watch = cls(arbiter, lease, cloud, world, faults, on_progress)
        for record in records:
            arbiter.remember(record)
            if record.repair:  # it may be owed a start, so it does not wait for a listing
                watch._watch(record.machine.id)
        return watch

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        calls = [each.call for each in self._watchers.values() if each.call]
        if calls:
            await asyncio.wait(calls, timeout=_CALL_GRACE)
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        with suppress(StoreError):
            await self._world.store.release(self._lease)

    async def take(self, listings: Awaitable[Mapping[str, Listing]], asked_at: float) -> None:
        with self._faults.contained("listing"):
            listing = (await listings)[self.arbiter.fleet.name]
            if isinstance(listing, Failure):
                await self.arbiter.take_failure(listing)
            else:
                await self._take_machines(listing, asked_at)
        self._heard = True
        self._on_progress()

    def is_settled(self, *, follow_through: bool) -> bool:
        if not self._heard or (self.arbiter.listed and not self.arbiter.surveyed):
            return False
        return not any(
            watcher.has_work or (follow_through and self._is_under_way(watcher))
            for watcher in self._watchers.values()
        )

    @property
    def records(self) -> list[Record]:
        """Those that this process has been watching. The rest are only hearsay."""
        return [watcher.record for watcher in self._watchers.values()]

    @property
    def failures(self) -> list[Failure]:
        found = [each.cloud_failure for each in self._watchers.values()]
        return [each for each in (self._heard and self.arbiter.state.failure, *found) if each]

    def _is_under_way(self, watcher: Watcher) -> bool:
        failure = watcher.cloud_failure
        if watcher.id in self._faults or (failure and not failure.kind.is_passing):
            return False
        return standing.is_under_way(watcher.record)

    async def _take_machines(self, machines: Sequence[Machine], asked_at: float) -> None:
        arbiter = self.arbiter
        first, recovered = not arbiter.listed, arbiter.state.failure is not None
        changed = await arbiter.take_listing(machines, asked_at)
        listed = {machine.id for machine in machines}
        for machine_id, record in list(arbiter.records.items()):
            watcher = self._watchers.get(machine_id) or self._watch(machine_id)
            if machine_id not in listed:
                watcher.wake(look=True)  # absence from one listing is not death
            elif machine_id in changed or (recovered and record.block):
                watcher.wake()
        if first:
            self._spawn(self._survey(list(self._watchers.values())))

    async def _survey(self, watchers: Sequence[Watcher]) -> None:
        ssh = self.arbiter.fleet.ssh
        with suppress(TimeoutError):
            async with asyncio.timeout(ssh.connect_timeout + ssh.probe_timeout):
                for watcher in watchers:
                    await watcher.has_observed.wait()
        self.arbiter.surveyed = True
        for watcher in self._watchers.values():
            if watcher.record.findings:
                watcher.wake()
        self._on_progress()

    def _watch(self, machine_id: str) -> Watcher:
        watcher = Watcher(machine_id, self.arbiter, self._cloud, self._world, self._faults)
        self._watchers[machine_id] = watcher
        self._spawn(self._run(watcher))
        return watcher

    async def _run(self, watcher: Watcher) -> None:
        await watcher.run(self._after_turn)
        self.departed.append(watcher.record)
        watcher.has_observed.set()
        del self._watchers[watcher.id]
        self._waiting_for_slot.pop(watcher.id, None)
        self.arbiter.forget(watcher.id)
        self._on_progress()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _after_turn(self, watcher: Watcher) -> None:
        block = watcher.record.block
        if block and block.code == "limit" and watcher.id not in self._faults:
            self._waiting_for_slot[watcher.id] = None
        else:
            self._waiting_for_slot.pop(watcher.id, None)
        if self._waiting_for_slot and self.arbiter.has_free_slot:
            # One at a time: its own turn ends here too, and wakes the next if there is room.
            first = next(iter(self._waiting_for_slot))
            del self._waiting_for_slot[first]
            self._watchers[first].wake()
        self._on_progress()

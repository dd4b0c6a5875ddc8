"""A fleet's watchers: starting and ending them, and whose turn it is when repairs must queue."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial
from itertools import islice

from structlog.contextvars import bind_contextvars

from fleetwatch.clouds.protocol import Cloud
from fleetwatch.engine import pace
from fleetwatch.engine.arbiter import Arbiter
from fleetwatch.engine.faults import Faults
from fleetwatch.engine.sentry import Sentry
from fleetwatch.engine.watcher import Watcher
from fleetwatch.engine.world import Turnstile, World
from fleetwatch.model.health import Urgency
from fleetwatch.model.record import Record
from fleetwatch.policy import census, idle, standing
from fleetwatch.util.aio import gently

_CALL_GRACE = 2.0  # at shutdown, for calls in flight
_TURNS_AT_ONCE = 64
_PEERS_PROBED = 64
_BETWEEN_ROUNDS = 1.0
_LOOKS_AT_ONCE = 8  # for dropped connections
_ROOM = (census.OUT, census.REPAIRING, census.REPAIRING_NOW, census.AWAITING_CAPACITY)


class Crew:
    def __init__(
        self,
        arbiter: Arbiter,
        cloud: Cloud,
        world: World,
        faults: Faults,
        spawn: Callable[[Callable[[], Awaitable[None]]], asyncio.Task[None]],
        relist: Callable[[], None],
        on_progress: Callable[[], None],
    ) -> None:
        self.watchers: dict[str, Watcher] = {}
        self._arbiter, self._cloud, self._world, self._faults = arbiter, cloud, world, faults
        self._spawn, self._relist, self._on_progress = spawn, relist, on_progress
        self._departed: deque[Record] = deque(maxlen=1000)
        self._queued: set[str] = set()  # machines that wait for another's repair to end
        self._room: object = None
        self._doubtful: set[str] = set()  # machines that wait for a round of their peers' probes
        self._round: asyncio.Task[None] | None = None
        self._turnstile = Turnstile(_TURNS_AT_ONCE)
        self._looks = asyncio.Semaphore(_LOOKS_AT_ONCE)

    @property
    def records(self) -> list[Record]:
        """Those that this process has been watching. The rest are only hearsay."""
        watched, selects = (
            (each.record for each in self.watchers.values()),
            self._arbiter.fleet.selects,
        )
        return [
            each
            for each in (*watched, *self._departed)
            if not each.departed or selects(each.machine)
        ]

    def is_settled(self, *, follow_through: bool) -> bool:
        # From the end, since they begin in order, and so the last are the likeliest to have work.
        return not self._doubtful and not any(
            watcher.has_work
            or self._is_half_probed(watcher)
            or (follow_through and self._is_under_way(watcher))
            for watcher in reversed(self.watchers.values())
        )

    def watch(self, machine_id: str) -> Watcher:
        if machine_id in self.watchers:
            return self.watchers[machine_id]
        watcher = Watcher(machine_id, self._arbiter, self._cloud, self._world, self._faults)
        self.watchers[machine_id] = watcher
        self._spawn(partial(self._run, watcher))
        return watcher

    async def watch_all(self) -> None:
        records = self._arbiter.records
        await gently(self.watch(each) for each in list(records) if each in records)

    async def refresh(self, machine_ids: Collection[str]) -> set[str]:
        """Read and probe machines now. Returns the ids of those whose cloud could be read."""
        watchers = [self.watchers[each] for each in machine_ids if each in self.watchers]
        read = await asyncio.gather(*(watcher.refresh() for watcher in watchers))
        return {watcher.id for watcher, was_read in zip(watchers, read, strict=True) if was_read}

    def reprobe(self, machine_ids: Collection[str]) -> None:
        for watcher in filter(None, map(self.watchers.get, machine_ids)):
            watcher.senses.outdate(guest_only=True)
            watcher.wake()

    async def finish_calls(self) -> None:
        """Once the watchers' tasks have ended. These are in no group, so as to outlast them."""
        acts = [each.acting for each in self.watchers.values() if each.acting]
        if acts:
            await asyncio.wait(acts, timeout=_CALL_GRACE)
        for act in acts:
            act.cancel()
        await asyncio.gather(*acts, return_exceptions=True)

    def _is_half_probed(self, watcher: Watcher) -> bool:
        """Whether its first look needs another probe, which is moments away."""
        record, wait = watcher.record, watcher.record.idle_wait
        if not record.findings or watcher.id in self._faults or not pace.can_probe(record):
            return False
        # In a large fleet, some machine is always between two jobs.
        first_look = max(self._arbiter.surveyed_at or 0, wait.since) if wait else 0
        was_idle = wait and (wait.idle_since or math.inf) <= first_look
        return bool(was_idle and idle.awaits_second_probe(record)) or standing.awaits_smi(record)

    def _is_under_way(self, watcher: Watcher) -> bool:
        failure = watcher.senses.cloud_failure
        if watcher.id in self._faults or (failure and not failure.kind.is_passing):
            return False
        return standing.is_under_way(watcher.record)

    async def _run(self, watcher: Watcher) -> None:
        _bind_machine(watcher)
        guard = self._spawn(
            partial(self._faults.supervise, "tripwire", partial(self._guard, watcher))
        )
        try:
            await self._faults.supervise(watcher.id, partial(self._take_turns, watcher))
        finally:
            guard.cancel()
            self._world.prober.forget(watcher.id)
        self._departed.append(watcher.record)
        watcher.has_observed.set()
        del self.watchers[watcher.id]
        self._queued.discard(watcher.id)
        self._arbiter.forget(watcher.id)
        self._on_progress()

    async def _take_turns(self, watcher: Watcher) -> None:
        try:
            await watcher.run(self._turnstile, self._after_turn)
        finally:
            watcher.has_work = False  # or a sweep would wait for a task that keeps failing
            self._on_progress()

    async def _guard(self, watcher: Watcher) -> None:
        _bind_machine(watcher)
        fleet, tripwire = self._arbiter.fleet, self._world.tripwire
        sentry = Sentry(watcher.senses, fleet, self._world, watcher.wake, self._relist, self._looks)
        await watcher.has_observed.wait()  # till then, thousands of sentries would only poll
        if tripwire and fleet.tripwire and not fleet.by_api_alone:
            await sentry.run(tripwire)

    def _after_turn(self, watcher: Watcher) -> None:
        block = watcher.record.block
        if block and block.code.is_queued:
            self._queued.add(watcher.id)
        else:
            self._queued.discard(watcher.id)
        if watcher.record.awaits_peers and self._arbiter.surveyed_at is not None:
            self._ask_peers(watcher)
        self._admit_next()
        self._on_progress()

    def _ask_peers(self, watcher: Watcher) -> None:
        if pace.can_probe(watcher.record) and watcher.id not in self._faults:
            self._doubtful.add(watcher.id)
            if self._round is None or self._round.done():
                self._round = self._spawn(self._probe_rounds)

    async def _probe_rounds(self) -> None:
        """Probe some peers now, and then once more the machines that waited for that."""
        while self._doubtful:
            doubtful, began = set(self._doubtful), self._world.now()
            try:
                await self._probe_peers(doubtful)
                self._arbiter.peers.probed_at = began
                self.reprobe(doubtful)
            finally:
                self._doubtful -= doubtful
                self._on_progress()
            await asyncio.sleep(_BETWEEN_ROUNDS)

    async def _probe_peers(self, doubtful: Collection[str]) -> None:
        peers = (
            watcher
            for watcher in self.watchers.values()
            if watcher.id not in doubtful and watcher.senses.answered.is_set()
            if pace.can_probe(watcher.record)
        )
        probes = [peer.refresh(guest_only=True) for peer in islice(peers, _PEERS_PROBED)]
        ssh = self._arbiter.fleet.ssh
        with suppress(TimeoutError):
            async with asyncio.timeout(ssh.connect_timeout + ssh.probe_timeout):
                await asyncio.gather(*probes)

    def _admit_next(self) -> None:
        """Wake one that may now go ahead. Its turn ends here too, so the next follows it."""
        counts = self._arbiter.census
        room = (*(counts[label] for label in _ROOM), self._arbiter.state.storms)
        if room == self._room:
            return
        records = self._arbiter.records
        urgent = {key for key in self._queued if records[key].urgency is Urgency.NOW}
        for machine_id in (*sorted(urgent), *sorted(self._queued - urgent)):
            watcher = self.watchers[machine_id]
            if machine_id not in self._faults and watcher.would_act():
                self._queued.discard(machine_id)
                watcher.wake()
                return
        self._room = room


def _bind_machine(watcher: Watcher) -> None:
    """Name it in whatever the current task logs."""
    bind_contextvars(machine=watcher.record.machine.name)

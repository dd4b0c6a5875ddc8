"""Keep a task going for each fleet and channel, so that a dead channel holds up nothing else."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from fleetwatch.engine import fence
from fleetwatch.engine.arbiter import Arbiter
from fleetwatch.engine.faults import Faults
from fleetwatch.engine.mail.reporter import Reporter
from fleetwatch.engine.world import World, monotonic
from fleetwatch.model.alarm import Alarm
from fleetwatch.model.attention import Kind, Matter
from fleetwatch.model.mailbox import MAILBOXES, Mailbox
from fleetwatch.notify.channels import Channel
from fleetwatch.notify.heartbeat import Heartbeat
from fleetwatch.notify.postman import Postman
from fleetwatch.store.errors import StoreError
from fleetwatch.util.log import log

_LOOK_EVERY = (0.05, 10.0)  # half of `gather`, within these
_SWEEP_HOLDS_BACK = 60  # a short sweep says all in one message, at its end
_GRACE = 0.5  # at the end, for a message in flight, which would otherwise be sent again
_LAST_LOOK = 2.0
_LATE_LISTING = 60


class Office:
    """`since` is the last event that is no news to a new channel."""

    def __init__(
        self, channels: Sequence[Channel], fleets: Sequence[str], since: int, *, stays: bool
    ) -> None:
        self._channels, self._fleets, self._since, self._stays = channels, fleets, since, stays
        self.all_alarms: Callable[[], Sequence[Alarm]] = tuple  # the engine's, to be told of
        # Not a TaskGroup: each ends with its own lease, and has a grace period for a last message.
        self._counters: dict[str, _Counter] = {}
        self._flaws = {each.name: flaw for each in channels if (flaw := each.flaw())}
        for name, flaw in self._flaws.items():
            log.error("notifications to %s: %s", name, flaw)

    def enrol(self, arbiter: Arbiter, world: World) -> None:
        """This process has just taken the fleet's lease."""
        name = arbiter.fleet.name
        if old := self._counters.get(name):
            old.task.cancel()
        channels = [channel for channel in self._channels if channel.covers(name)]
        reporter = Reporter(arbiter, world, self._fleets if name == self._fleets[0] else ())
        hold_back = 0 if self._stays else _SWEEP_HOLDS_BACK
        self._counters[name] = _Counter(
            arbiter,
            world,
            reporter,
            channels,
            self._since,
            hold_back,
            partial(self._alarms_as_matters, name),
        )

    def alarms(self) -> list[Alarm]:
        """Of its own tasks."""
        ours = (counter for counter in self._counters.values() if counter.arbiter.lease.stands)
        return [alarm for counter in ours for alarm in counter.faults.alarms()]

    def _alarms_as_matters(self, fleet: str) -> list[Matter]:
        return [
            Matter(Kind.FLEET, alarm.cause, f"Fleet {fleet}", alarm.message)
            for alarm in {a.cause: a for a in self.all_alarms() if a.fleet == fleet}.values()
        ]

    def concerns(self, fleet: str) -> list[str]:
        """A sweep learns of its own as it signs off."""
        postmen = self._counters[fleet].postmen if self._stays else []
        return [each.obituary for each in postmen if each.obituary]

    async def close(self) -> None:
        """While the leases are still held."""
        counters = self._counters.values()
        await asyncio.gather(*(counter.close(last_look=not self._stays) for counter in counters))

    async def beat(
        self, heartbeat: Heartbeat, world: World, is_turning: Callable[[], bool]
    ) -> None:
        """Ping for each round of listings, while all of our fleets are listed and well."""
        pinged: dict[str, float | None] = {}
        while heartbeat.url:
            pause = 1.0
            ours = [each.arbiter for each in self._counters.values() if each.arbiter.lease.stands]
            listed = {each.fleet.name: each.state.listed_at for each in ours}
            is_well = all(_is_listed(each, world.now()) for each in ours)
            is_well = is_well and not any(alarm.stops_work for alarm in self.all_alarms())
            if ours and is_well and listed != pinged and is_turning():
                pinged, began = listed, monotonic()
                await heartbeat.ping()
                pause = began + min(each.fleet.interval for each in ours) - monotonic()
            await asyncio.sleep(pause)


def _is_listed(arbiter: Arbiter, now: float) -> bool:
    state, patience = arbiter.state, 2 * arbiter.fleet.interval + _LATE_LISTING
    return arbiter.listed and state.failure is None and now < (state.listed_at or 0) + patience


class _Counter:
    """One fleet's mail, until its lease ends."""

    def __init__(
        self,
        arbiter: Arbiter,
        world: World,
        reporter: Reporter,
        channels: Sequence[Channel],
        since: int,
        hold_back: float,
        alarms: Callable[[], list[Matter]],
    ) -> None:
        self.arbiter = arbiter
        self.postmen: list[Postman] = []
        self._world, self._reporter, self._alarms = world, reporter, alarms
        self.faults = Faults(arbiter.fleet.name)
        self._sends_from = monotonic() + hold_back
        self._is_open = asyncio.Event()
        work = self.faults.supervise("notifying", partial(self._run, channels, since))
        self.task = fence.spawn(arbiter.lease, work)

    async def close(self, *, last_look: bool) -> None:
        last_look = last_look and self.arbiter.lease.stands
        with suppress(TimeoutError):
            async with asyncio.timeout(_GRACE):
                while any(postman.is_sending for postman in self.postmen):
                    await asyncio.sleep(0.02)
                if last_look:
                    await self._is_open.wait()
        self.task.cancel()
        await asyncio.wait([self.task])
        for postman in self.postmen if last_look else ():
            with self.faults.contained("mail"), suppress(TimeoutError, StoreError):
                async with asyncio.timeout(_LAST_LOOK):
                    # A write that was cancelled may have landed all the same.
                    stored = await self._world.store.papers(postman.fleet, MAILBOXES)
                    postman.box = stored.get(postman.channel.name, postman.box)
                    await self._reporter.report(postman, self._dead(postman), last_call=True)

    async def _run(self, channels: Sequence[Channel], since: int) -> None:
        while self.arbiter.lease.stands:
            with self.faults.contained("mail"), suppress(StoreError):  # the fleet reports those
                await self._open(channels, since)
                break
            await asyncio.sleep(1)
        async with asyncio.TaskGroup() as group:
            for postman in self.postmen:
                name = f"following {postman.channel.name}"
                group.create_task(self.faults.supervise(name, partial(self._follow, postman)))

    async def _open(self, channels: Sequence[Channel], since: int) -> None:
        name, file = self.arbiter.fleet.name, self.arbiter.file
        stored = await self._world.store.papers(name, MAILBOXES)
        boxes = {each.name: stored.get(each.name) or Mailbox(since) for each in channels}
        filings = [MAILBOXES.drop(key) for key in stored if key not in boxes]
        filings += [MAILBOXES.put(key, box) for key, box in boxes.items() if key not in stored]
        if filings:
            await file(filings)
        clock = self._world.clock
        self.postmen = [Postman(each, name, boxes[each.name], file, clock) for each in channels]
        self._is_open.set()

    async def _follow(self, postman: Postman) -> None:
        pause = min(max(postman.channel.settings.gather / 2, _LOOK_EVERY[0]), _LOOK_EVERY[1])
        while self.arbiter.lease.stands:
            with self.faults.contained(postman.channel.name), suppress(StoreError):
                more = [*self._dead(postman), *self._alarms()]
                await self._reporter.report(postman, more, last_call=False)
                if monotonic() >= self._sends_from:
                    await postman.deliver()
                    postman.mourn()
            await asyncio.sleep(pause)

    def _dead(self, listener: Postman) -> list[Matter]:
        return [
            Matter(Kind.CHANNEL, each.channel.name, f"Fleet {each.fleet}", each.obituary)
            for each in self.postmen
            if each is not listener and each.obituary
        ]

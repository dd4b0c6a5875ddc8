"""The tasks that learn things for a fleet's jobs, and make their visits. They hold no rules."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.errands.errand import Post
from fleetwatch.engine.world import monotonic
from fleetwatch.jobs.protocol import Place
from fleetwatch.model.job import Generation, Member
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.record import Record
from fleetwatch.model.visit import Found, Visit, Word

_READS_AT_ONCE = 8  # if a whole fleet falls silent, its cloud must not be flooded
_FOLLOWED_FOR = 300  # then the listing is soon enough

Work = Callable[[], Coroutine[None, None, None]]


@dataclass(slots=True, eq=False)
class Patrol:
    """The visits to one member, while they are of one kind."""

    visit: Visit
    generation: Generation
    member: Member
    seconds: float  # that a stop allows
    has_reported: bool = False
    words: list[Word] = field(default_factory=list)

    @property
    def is_heard(self) -> bool:
        return self.has_reported and not self.words


class Scouts:
    def __init__(self, post: Post, on_news: Callable[[], None]) -> None:
        self.checked: dict[str, float] = {}
        self.departed: dict[str, Record] = {}  # members' machines that the fleet has forgotten
        self.unreadable: set[str] = set()
        self._post, self._on_news = post, on_news
        self._arbiter, self._world, self._fleet = post.arbiter, post.world, post.arbiter.fleet
        # Not a TaskGroup: each is started and cancelled by its key, and fails alone.
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        self._unended: set[asyncio.Task[None]] = set()  # with those that are being cancelled
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    def keep(self, wanted: Mapping[Hashable, Work]) -> None:
        """Have just these tasks going. One that has failed raises here, and is then begun anew."""
        for key, task in list(self._tasks.items()):
            if task.done():
                self._tasks.pop(key).result()
            elif key not in wanted:
                self._tasks.pop(key).cancel()
        for key in [key for key in wanted if key not in self._tasks]:
            self._tasks[key] = asyncio.create_task(wanted[key]())
            self._tasks[key].add_done_callback(self._ended)
            self._unended.add(self._tasks[key])

    def recall(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()

    async def close(self) -> None:
        self.recall()
        await asyncio.gather(*self._unended, return_exceptions=True)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._unended.discard(task)
        if not task.cancelled():
            self._on_news()

    async def check(self, machine_id: str) -> None:
        """Read and probe a machine, until that works."""
        began = self._world.now()
        while not await self._post.refresh([machine_id]):
            self.unreadable.add(machine_id)
            self._on_news()
            await asyncio.sleep(self._fleet.interval)
            began = self._world.now()
        self.unreadable.discard(machine_id)
        self.checked[machine_id] = began

    async def tend(self, patrol: Patrol) -> None:
        """Visit again and again. Only a word that differs from the last one is news."""
        last, since = None, monotonic()
        while True:
            began = monotonic()
            word = await self._visit(patrol, is_first=last is None or last.found is Found.SILENT)
            if last is None or (word.found, word.status) != (last.found, last.status):
                patrol.words.append(word)
                patrol.has_reported, since = True, monotonic()
                self._on_news()
                if patrol.visit is Visit.WATCH and word == Word(Found.RUNNING):
                    last = word
                    continue
            last, pause = word, self._fleet.interval
            if word.found is not Found.RUNNING or patrol.visit is not Visit.WATCH:
                pause = min(pause, max((monotonic() - since) / 4, 1))
            await asyncio.sleep(max(began + pause - monotonic(), 0))

    async def _visit(self, patrol: Patrol, is_first: bool) -> Word:
        member = patrol.member
        record = self._arbiter.records.get(member.machine_id) or self.departed.get(
            member.machine_id
        )
        machine = record.machine if record else member.seen
        assert machine
        seconds = {Visit.STOP: patrol.seconds, Visit.WATCH: 0 if is_first else self._fleet.interval}
        place = Place(self._fleet, machine, patrol.generation, member)
        word = await self._world.commands.launcher.visit(
            patrol.visit, place, seconds.get(patrol.visit, 0)
        )
        if word.found is Found.REBOOTED:
            self._post.reprobe([member.machine_id])  # its next routine probe may be far off
        # The guest is asked first, since it may hold an exit status from before its reboot.
        if word.found is Found.SILENT and record and record.boot_id not in (None, member.boot_id):
            return Word(Found.REBOOTED)
        return word

    async def follow(self, machine_id: str) -> None:
        """Read a member that is silent or going off, since the next listing is too far away."""
        began = monotonic()
        while (waited := monotonic() - began) < _FOLLOWED_FOR:
            async with self._reads:
                record, asked_at = self._arbiter.records.get(machine_id), monotonic()
                with suppress(CloudError):
                    if record and not record.repair:  # or its own watcher is reading it
                        await self._take(
                            record, await self._post.cloud.get(record.machine), asked_at
                        )
                await asyncio.sleep(_between_reads(waited))
        await asyncio.Event().wait()

    async def _take(self, record: Record, machine: Machine | None, asked_at: float) -> None:
        machine_id = record.machine.id
        changed = machine is None or machine.power is not record.machine.power
        if changed and machine_id in self._arbiter.records:
            await self._arbiter.take_look(machine_id, machine, asked_at)
            self._post.reprobe([machine_id])

    async def trace(self, machine: Machine) -> None:
        """One that has left the fleet may still run the job, so it is read until it is off."""
        while True:
            with suppress(CloudError):
                machine = await self._post.cloud.get(machine) or replace(machine, power=Power.GONE)
            self.departed[machine.id] = Record(self._fleet.name, machine, departed=True)
            self._on_news()
            await asyncio.sleep(self._fleet.interval)


def _between_reads(waited: float) -> float:
    """A machine can take a minute to go off. This leaves its restart some of Azure's reads."""
    return min(max(waited / 3, 1.5), 6) if waited < 100 else 10

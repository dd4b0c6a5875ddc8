"""Search each machine of a fleet for launches of its jobs.

Once is enough for as long as this process holds the fleet, since nothing else then launches.
"""

import asyncio
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import partial

from fleetwatch.engine.errands.errand import Post
from fleetwatch.engine.errands.job_scouts import Work
from fleetwatch.model.job import Generation, LaunchKey
from fleetwatch.model.machine import Power
from fleetwatch.model.record import Record
from fleetwatch.model.search import Sighting
from fleetwatch.policy.jobs.scene import Search

_AT_ONCE = 64
_RUNS_NOTHING = (Power.STOPPED, Power.HALTED, Power.GONE, Power.STARTING)


class Searcher:
    def __init__(self, post: Post) -> None:
        self.found: dict[str, Sequence[Sighting]] = {}  # by machine
        self.seen_running: set[LaunchKey] = set()
        self.is_begun = False  # the first round has been taken
        self._fresh: dict[str, Sequence[Sighting]] = {}  # answers that have yet to be taken
        self._pending: set[str] = set()
        self._silent: set[str] = set()
        self._failed: set[str] = set()
        self._seen_off: set[str] = set()
        self._again: set[str] = set()
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._arbiter, self._world, self._fleet = post.arbiter, post.world, post.arbiter.fleet

    @property
    def is_under_way(self) -> bool:
        return bool(self._pending or self._fresh)

    @property
    def search(self) -> Search:
        pending = frozenset(self._pending | self._fresh.keys())
        return Search(self.found.keys(), frozenset(self._silent), pending, self.seen_running)

    def plan(self, jobs: Collection[str]) -> dict[Hashable, Work]:
        """The searches that should be going on."""
        records, due = self._arbiter.records, set()
        self._pending, self._silent = set(), set()
        for key in self.found.keys() - records.keys():
            del self.found[key]
        for key, record in records.items() if jobs else ():
            if record.departed or record.machine.is_windows or key in self._fresh:
                continue
            if record.machine.power in _RUNS_NOTHING:
                self._seen_off.add(key)
                continue
            if key in self.found and key not in self._again:
                continue
            if _may_answer(record):
                due.add(key)
            if key in self.found:
                continue
            if key in due and key not in self._failed:
                self._pending.add(key)
            elif key not in self._seen_off:
                self._silent.add(key)
        self._failed &= due
        self._seen_off &= records.keys()
        return {("search", key): partial(self._search, key, jobs) for key in due}

    def take(self) -> Mapping[str, Sequence[Sighting]] | None:
        """The new answers, once no more are expected: half a round would show half a job."""
        if self._pending or (self.is_begun and not self._fresh):
            return None
        fresh, self._fresh, self.is_begun = self._fresh, {}, True
        self.found |= fresh
        self.seen_running |= {
            LaunchKey(sighting.generation, sighting.token, key, sighting.launch)
            for key, sightings in fresh.items()
            for sighting in sightings
            if sighting.is_live and not sighting.signalled
        }
        return fresh

    def forget_all_but(self, generations: Iterable[Generation | None]) -> None:
        """Of what has been seen running, keep only the members of these."""
        self.seen_running &= {
            generation.key_of(member)
            for generation in filter(None, generations)
            for member in generation.members
        }

    def repeat(self, machine_ids: Collection[str]) -> None:
        """Search these once per interval, in place of those that were named before."""
        self._again = set(machine_ids)

    async def _search(self, machine_id: str, jobs: Collection[str]) -> None:
        if machine_id in self._failed or machine_id in self.found:
            await asyncio.sleep(self._fleet.interval)
        async with self._slots:
            record, launcher = self._arbiter.records.get(machine_id), self._world.commands.launcher
            found = await launcher.search(self._fleet, record.machine, jobs) if record else None
        if found is None:
            self._failed.add(machine_id)
        else:
            self._fresh[machine_id] = found


def _may_answer(record: Record) -> bool:
    """Its probes go on trying one that does not, so no search need wait for a time-out."""
    is_unprobed_boot = record.booting_since is not None and record.findings is None
    if record.machine.power is Power.STOPPING or is_unprobed_boot:
        return False
    return not (record.is_unreachable or record.has("ssh.wrong_machine"))

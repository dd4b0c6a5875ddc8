"""A fleet's job records: which are its own, and the writes that change them."""

from collections.abc import Sequence
from dataclasses import replace

from fleetwatch.engine.errands.errand import Post
from fleetwatch.model.event import Event
from fleetwatch.model.job import ALL_FLEETS, GENERATIONS, JOB_HOMES, JOBS, Generation, JobRecord
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.policy.jobs import neighbours
from fleetwatch.policy.situation import Situation


class JobFiles:
    def __init__(self, post: Post) -> None:
        self.jobs: dict[str, JobRecord] = {}
        self.elsewhere: dict[str, str] = {}  # jobs that still run in another fleet, and the cure
        self.is_loaded = False
        self._arbiter, self._world, self._fleet = post.arbiter, post.world, post.arbiter.fleet

    def situation(self) -> Situation:
        """Of the fleet as a whole."""
        unattended = any(spec.is_unattended for spec in self._fleet.supervised)
        return replace(
            self._arbiter.fleet_situation(),
            cloud_failure=self._arbiter.state.failure,
            orders_only=self._world.orders_only or unattended,
        )

    async def load(self) -> None:
        store, fleet = self._world.store, self._fleet
        if not self.is_loaded:
            stored = await store.papers(fleet.name, JOBS)
            homes = await store.papers(ALL_FLEETS, JOB_HOMES) if stored else {}
            self.jobs = {name: job for name, job in stored.items() if homes.get(name) == fleet.name}
            self.is_loaded = True
        for spec in fleet.supervised:
            if spec.name not in self.jobs:
                await self._bring(spec.name)

    async def add(self, name: str) -> None:
        """Keep a record of a job that runs here and is not in the config, unless it is watched."""
        if name in self.jobs:
            return
        home = (await self._world.store.papers(ALL_FLEETS, JOB_HOMES, name)).get(name)
        holder = (await self._world.store.holders()).get(home or "")
        if home == self._fleet.name or not (holder and holder.alive):
            await self._bring(name)
            self.elsewhere.pop(name, None)

    async def _bring(self, name: str) -> None:
        """Take a job's record from the fleet that had it, unless it runs on that one's machines."""
        store, ours = self._world.store, self._fleet.name
        home = (await store.papers(ALL_FLEETS, JOB_HOMES, name)).get(name, ours)
        job = (await store.papers(home, JOBS, name)).get(name) or JobRecord(name, ours)
        members = job.generation.members if job.generation and job.is_live else ()
        if members and not any(each.machine_id in self._arbiter.records for each in members):
            self.elsewhere[name] = f"it still runs in fleet {home}; `fleetwatch job stop` ends that"
            return
        job = replace(job, fleet=ours, owes_down=False)
        await self._arbiter.file([JOBS.put(name, job)])
        await store.desk.leave(ALL_FLEETS, [JOB_HOMES.put(name, ours)], [], self._world.clock())
        self.jobs[name] = job
        self.elsewhere.pop(name, None)

    async def save(
        self, job: JobRecord, events: Sequence[Event] = (), ended: Sequence[Generation] = ()
    ) -> None:
        if events or job != self.jobs[job.name]:
            filings = [
                JOBS.put(job.name, job),
                *(GENERATIONS.put(each.key, each) for each in ended),
            ]
            await self._arbiter.file(filings, events)
            self.jobs[job.name] = job

    async def obey_on_done(self) -> None:
        for job in [each for each in self.jobs.values() if each.owes_down]:
            situation = self.situation()
            if forgone := neighbours.down_forgone(job, situation):
                await self.save(*forgone)
            elif neighbours.may_go_down(job, self.jobs.values(), situation):
                await self._order_down(job)

    async def _order_down(self, job: JobRecord) -> None:
        await self._arbiter.file([JOBS.put(job.name, job)])  # the desk does not check the lease
        at, kind, by = self._world.clock(), OrderKind.DOWN, f"job {job.name}"
        reason = f'{by} is done, and has on_done = "down"'
        event = Event("order.given", job.fleet, job=job.name, code=kind, reason=reason)
        await self._world.store.desk.give(
            Order(kind, by, at.steady), [(job.fleet, None)], [event], at
        )
        await self.save(replace(job, owes_down=False))
        await self._arbiter.take_orders()

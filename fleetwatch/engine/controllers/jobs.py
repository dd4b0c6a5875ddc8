"""Keep a fleet's jobs running: let policy decide, store that, and only then visit the members."""

import asyncio
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial

from fleetwatch.engine.controllers.base import Controller, ControllerContext
from fleetwatch.engine.controllers.job_polling import (
    LaunchSearcher,
    MemberPoll,
    MemberPoller,
    TaskFactory,
)
from fleetwatch.model.events import Event
from fleetwatch.model.jobs import (
    ALL_FLEETS,
    GENERATIONS,
    JOB_HOMES,
    JOB_ORDERS,
    JOBS,
    Generation,
    JobRecord,
    LaunchKey,
    LaunchState,
    Member,
    MemberCall,
)
from fleetwatch.model.machine import Power
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.policy import guards
from fleetwatch.policy.jobs import adoption, decide, placement
from fleetwatch.policy.jobs.decide import JobDecision
from fleetwatch.policy.jobs.situation import JobSituation
from fleetwatch.policy.jobs.status import job_status
from fleetwatch.policy.situation import Situation
from fleetwatch.util.aio import wait_for_event

# PART errands.job_files
# A fleet's job records: which are its own, and the writes that change them.


class JobRecords:
    def __init__(self, context: ControllerContext) -> None:
        self.jobs: dict[str, JobRecord] = {}
        self.elsewhere: dict[str, str] = {}  # jobs that still run in another fleet, and the cure
        self.is_loaded = False
        self._fleet_state, self._deps, self._fleet = (
            context.fleet_state,
            context.deps,
            context.fleet_state.fleet,
        )

    def situation(self) -> Situation:
        """Of the fleet as a whole."""
        unattended = any(spec.is_unattended for spec in self._fleet.supervised)
        return replace(
            self._fleet_state.fleet_situation(),
            cloud_failure=self._fleet_state.fleet_record.failure,
            orders_only=self._deps.orders_only or unattended,
        )

    async def load(self) -> None:
        store, fleet = self._deps.store, self._fleet
        if not self.is_loaded:
            stored = await store.documents(fleet.name, JOBS)
            homes = await store.documents(ALL_FLEETS, JOB_HOMES) if stored else {}
            self.jobs = {name: job for name, job in stored.items() if homes.get(name) == fleet.name}
            self.is_loaded = True
        for spec in fleet.supervised:
            if spec.name not in self.jobs:
                await self._bring(spec.name)

    async def add(self, name: str) -> None:
        """Keep a record of a job that runs here and is not in the config, unless it is watched."""
        if name in self.jobs:
            return
        home = (await self._deps.store.documents(ALL_FLEETS, JOB_HOMES, name)).get(name)
        holder = (await self._deps.store.holders()).get(home or "")
        if home == self._fleet.name or not (holder and holder.alive):
            await self._bring(name)
            self.elsewhere.pop(name, None)

    async def _bring(self, name: str) -> None:
        """Take a job's record from the fleet that had it, unless it runs on that one's machines."""
        store, ours = self._deps.store, self._fleet.name
        home = (await store.documents(ALL_FLEETS, JOB_HOMES, name)).get(name, ours)
        job = (await store.documents(home, JOBS, name)).get(name) or JobRecord(name, ours)
        members = job.generation.members if job.generation and job.is_live else ()
        if members and not any(each.machine_id in self._fleet_state.records for each in members):
            self.elsewhere[name] = f"it still runs in fleet {home}; `fleetwatch job stop` ends that"
            return
        job = replace(job, fleet=ours, owes_down=False)
        await self._fleet_state.write_documents([JOBS.put(name, job)])
        await store.inbox.write_documents(
            ALL_FLEETS, [JOB_HOMES.put(name, ours)], [], self._deps.clock()
        )
        self.jobs[name] = job
        self.elsewhere.pop(name, None)

    async def save(
        self, job: JobRecord, events: Sequence[Event] = (), ended: Sequence[Generation] = ()
    ) -> None:
        if events or job != self.jobs[job.name]:
            writes = [
                JOBS.put(job.name, job),
                *(GENERATIONS.put(each.key, each) for each in ended),
            ]
            await self._fleet_state.write_documents(writes, events)
            self.jobs[job.name] = job

    async def obey_on_done(self) -> None:
        for job in [each for each in self.jobs.values() if each.owes_down]:
            situation = self.situation()
            if forgone := placement.cancel_owed_down(job, situation):
                await self.save(*forgone)
            elif placement.may_go_down(job, self.jobs.values(), situation):
                await self._order_down(job)

    async def _order_down(self, job: JobRecord) -> None:
        await self._fleet_state.write_documents(
            [JOBS.put(job.name, job)]
        )  # the desk does not check the lease
        at, kind, by = self._deps.clock(), OrderKind.DOWN, f"job {job.name}"
        reason = f'{by} is done, and has on_done = "down"'
        event = Event("order.given", job.fleet, job=job.name, code=kind, reason=reason)
        await self._deps.store.inbox.give(
            Order(kind, by, at.steady), [(job.fleet, None)], [event], at
        )
        await self.save(replace(job, owes_down=False))
        await self._fleet_state.take_orders()


# PART errands.jobs

_RECHECK = 0.25  # at the records, while answers are awaited
_REST_PER_MACHINE = 0.0005  # a decision reads every record, so a large fleet's news is gathered
_WORTH_A_WAIT = 90  # a sweep leaves a longer back-off to the next one


class JobController(Controller):
    runs_on_changes = True

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._specs = {spec.name: spec for spec in self.fleet.supervised}
        self._files = JobRecords(context)
        self._scouts = MemberPoller(context, self._hear)
        self._searcher = LaunchSearcher(context)
        self._foreign: dict[str, set[str]] = {}  # by job: where another config's of its name runs
        self._patrols: dict[str, dict[LaunchKey, MemberPoll]] = {}  # by job
        self._steps: list[JobDecision] = []
        self._current: set[str] = set()  # jobs whose members this process has all asked
        self._heard = asyncio.Event()

    @property
    def is_wanted(self) -> bool:
        """Even with no job in the config, since one that has left it may still be running."""
        return not self.fleet.by_api_alone

    @property
    def is_under_way(self) -> bool:
        pause = self._pause()
        return pause is not None and pause <= _WORTH_A_WAIT

    @property
    def problems(self) -> list[str]:
        found = [job_status(job, self._specs.get(name)) for name, job in self._files.jobs.items()]
        troubles = {each.job.name: each.note for each in found if each.needs_attention}
        return [f"job {name}: {note}" for name, note in (troubles | self._files.elsewhere).items()]

    async def run_once(self) -> float | None:
        try:
            while True:
                await self._decide()
                if not self._awaits_answers():
                    break
                await wait_for_event(self._heard, _RECHECK)
        except BaseException:
            # With the store or the lease in doubt, no visit goes on, and memory is not trusted.
            self._scouts.recall()
            self._files.is_loaded, self._patrols, self._steps = False, {}, []
            self._current.clear()
            self._searcher = LaunchSearcher(self.context)
            raise
        pause = self._pause()
        return None if pause is None else min(pause, self.fleet.interval)

    async def close(self) -> None:
        await self._scouts.close()

    def _hear(self) -> None:
        self._heard.set()
        self.fleet_state.on_changes()

    def _pause(self) -> float | None:
        wakes = [step.wake_at for step in self._steps if step.wake_at]
        return max(min(wakes) - self.deps.now(), 0) if wakes else None

    def _awaits_answers(self) -> bool:
        patrols = (each for patrols in self._patrols.values() for each in patrols.values())
        unheard = not all(each.is_heard for each in patrols)
        return unheard or self._searcher.is_under_way or any(step.to_check for step in self._steps)

    async def _decide(self) -> None:
        files = self._files
        await files.load()
        if not files.jobs:
            return
        await asyncio.sleep(len(self.fleet_state.records) * _REST_PER_MACHINE)
        await self.fleet_state.take_orders()  # a person wins: a last look for holds
        orders = await self.deps.store.documents(self.fleet.name, JOB_ORDERS)
        self._heard.clear()
        searches = await self._search()
        if not self._searcher.is_begun:  # the store may be out of date, so nothing is done yet
            self._scouts.keep(searches)
            return
        steps = []
        for name, job in list(files.jobs.items()):
            patrols, spec = self._patrols.get(name, {}), self._specs.get(name)
            words = {key: patrol.words.pop(0) for key, patrol in patrols.items() if patrol.words}
            running = {key for key, word in words.items() if word.found is LaunchState.RUNNING}
            self._searcher.seen_running |= running
            if not job.may_be_running or (
                patrols and all(each.is_heard for each in patrols.values())
            ):
                self._current.add(name)
            token = f"{self.deps.random.getrandbits(48):012x}"
            step = decide.decide_job(job, spec, self._scene(job), words, orders.get(name), token)
            await files.save(step.job, step.events, step.ended)
            steps.append(step)
        self._steps = steps
        self._searcher.forget_all_but(step.job.generation for step in steps)
        self._send_scouts(steps, searches)
        await files.obey_on_done()

    async def _search(self) -> dict[Hashable, TaskFactory]:
        """Adopt what has been found. Returns the searches that should be going on."""
        searcher, jobs = self._searcher, self._files.jobs
        names = (
            list(jobs) if self._specs or any(job.may_be_running for job in jobs.values()) else []
        )
        searches = searcher.plan(names)
        if (fresh := searcher.take()) is not None:
            sightings = (sighting for found in fresh.values() for sighting in found)
            for name in placement.former_names(sightings, self._files.situation()):
                await self._files.add(name)
            if names and len(jobs) > len(names):  # its members that have no process were left out
                self._scouts.recall()
                self._searcher = LaunchSearcher(self.context)
                return self._searcher.plan(list(jobs))
            for name in names:
                await self._adopt(jobs[name], fresh)
            searcher.repeat({key for keys in self._foreign.values() for key in keys})
            searches = searcher.plan(names)
        return searches

    async def _adopt(self, job: JobRecord, fresh: Collection[str]) -> None:
        scene, found = self._scene(job), self._searcher.found
        draft = adoption.adopt(job, self._specs.get(job.name), scene, found, fresh)
        await self._files.save(draft.job, draft.events, draft.ended)
        if (draft.job.generation, draft.job.strays) != (job.generation, job.strays):
            self._current.discard(job.name)
            self._patrols.pop(job.name, None)
        self._foreign[job.name] = {
            key
            for key, sightings in found.items()
            for sighting in sightings
            if sighting.job == job.name and sighting.is_live
            if key in fresh or key in self._foreign.get(job.name, ())
            if adoption.is_foreign(sighting, job, scene)
        }

    def _scene(self, job: JobRecord) -> JobSituation:
        situation, scouts = self._files.situation(), self._scouts
        records = {**scouts.departed, **self.fleet_state.records}
        barred = {}
        for key, record in records.items():
            its = self.fleet_state.situation(record)
            if block := guards.check_hold(record, its) or guards.check_overlap(
                its.overlapping_fleets
            ):
                barred[key] = block
        spec, jobs = self._specs.get(job.name), self._files.jobs.values()
        return JobSituation(
            situation,
            self.deps.clock(),
            records,
            barred,
            scouts.checked,
            scouts.unreadable,
            placement.taken_by_others(spec, jobs, situation),
            placement.former_name(spec, jobs, situation),
            job.name in self._current,
            self._searcher.search,
            [
                key
                for key in self._foreign.get(job.name, ())
                if key in records and records[key].machine.power is Power.RUNNING
            ],
        )

    def _send_scouts(
        self, steps: Sequence[JobDecision], searches: dict[Hashable, TaskFactory]
    ) -> None:
        scouts, wanted = self._scouts, dict(searches)
        for step in steps:
            patrols = self._patrols[step.job.name] = self._patrols_for(step)
            wanted |= {each: partial(scouts.tend, each) for each in patrols.values()}
            wanted |= {("check", key): partial(scouts.check, key) for key in step.to_check}
            generation = step.job.generation
            for member in generation.members if generation and step.job.is_live else ():
                wanted |= self._reads_of(member)
            for stray in step.job.strays:
                wanted |= self._reads_of(stray.members[0])
        scouts.unreadable &= self.fleet_state.records.keys()
        scouts.checked = {
            key: at for key, at in scouts.checked.items() if key in self.fleet_state.records
        }
        wanted |= {("check", key): partial(scouts.check, key) for key in scouts.unreadable}
        for key in [key for key in scouts.departed if ("trace", key) not in wanted]:
            del scouts.departed[key]
        scouts.keep(wanted)

    def _reads_of(self, member: Member) -> dict[Hashable, TaskFactory]:
        key, record = member.machine_id, self.fleet_state.records.get(member.machine_id)
        if not member.is_live and (member.loss or member.is_finished):
            return {}
        if record is None and member.seen:
            return {("trace", key): partial(self._scouts.trace, member.seen)}
        going = record is not None and record.machine.power is Power.STOPPING
        if member.is_live and (going or member.silent_since is not None):
            return {("follow", key): partial(self._scouts.follow, key)}
        return {}

    def _patrols_for(self, step: JobDecision) -> dict[LaunchKey, MemberPoll]:
        before, patrols = self._patrols.get(step.job.name, {}), {}
        due = [(stray, stray.members[0], call) for stray, call in step.stray_visits]
        if live := step.job.generation:
            due += [(live, live.members[rank], call) for rank, call in step.visits.items()]
        for generation, member, call in due:
            patrol = before.get(generation.key_of(member))
            if patrol is None or _poll_kind(patrol.call, patrol.generation) != _poll_kind(
                call, generation
            ):
                patrol = MemberPoll(call, generation, member, step.stop_timeout)
            patrol.generation, patrol.member = generation, member
            patrols[generation.key_of(member)] = patrol
        return patrols


def _poll_kind(call: MemberCall, generation: Generation) -> Hashable:
    """A visit that is in flight is broken off when these change."""
    return call, generation.on == "head" and generation.members[0].is_live

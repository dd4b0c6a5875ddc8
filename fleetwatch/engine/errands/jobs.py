"""Keep a fleet's jobs running: let policy decide, store that, and only then visit the members."""

import asyncio
from collections.abc import Collection, Hashable, Sequence
from functools import partial

from fleetwatch.engine.errands.errand import Errand, Post
from fleetwatch.engine.errands.job_files import JobFiles
from fleetwatch.engine.errands.job_scouts import Patrol, Scouts, Work
from fleetwatch.engine.errands.job_search import Searcher
from fleetwatch.engine.world import wait_for
from fleetwatch.model.job import JOB_ORDERS, Generation, JobRecord, LaunchKey, Member
from fleetwatch.model.machine import Power
from fleetwatch.model.visit import Found, Visit
from fleetwatch.policy import limit
from fleetwatch.policy.jobs import adoption, decide, neighbours
from fleetwatch.policy.jobs.decide import Step
from fleetwatch.policy.jobs.scene import Scene
from fleetwatch.policy.jobs.standing import standing

_GLANCE = 0.25  # at the records, while answers are awaited
_REST_PER_MACHINE = 0.0005  # a decision reads every record, so a large fleet's news is gathered
_WORTH_A_WAIT = 90  # a sweep leaves a longer back-off to the next one


class JobKeeper(Errand):
    heeds_news = True

    def __init__(self, post: Post) -> None:
        super().__init__(post)
        self._specs = {spec.name: spec for spec in self.fleet.supervised}
        self._files = JobFiles(post)
        self._scouts = Scouts(post, self._hear)
        self._searcher = Searcher(post)
        self._foreign: dict[str, set[str]] = {}  # by job: where another config's of its name runs
        self._patrols: dict[str, dict[LaunchKey, Patrol]] = {}  # by job
        self._steps: list[Step] = []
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
    def concerns(self) -> list[str]:
        found = [standing(job, self._specs.get(name)) for name, job in self._files.jobs.items()]
        troubles = {each.job.name: each.note for each in found if each.needs_attention}
        return [f"job {name}: {note}" for name, note in (troubles | self._files.elsewhere).items()]

    async def turn(self) -> float | None:
        try:
            while True:
                await self._decide()
                if not self._awaits_answers():
                    break
                await wait_for(self._heard, _GLANCE)
        except BaseException:
            # With the store or the lease in doubt, no visit goes on, and memory is not trusted.
            self._scouts.recall()
            self._files.is_loaded, self._patrols, self._steps = False, {}, []
            self._current.clear()
            self._searcher = Searcher(self.post)
            raise
        pause = self._pause()
        return None if pause is None else min(pause, self.fleet.interval)

    async def close(self) -> None:
        await self._scouts.close()

    def _hear(self) -> None:
        self._heard.set()
        self.arbiter.on_changes()

    def _pause(self) -> float | None:
        wakes = [step.wake_at for step in self._steps if step.wake_at]
        return max(min(wakes) - self.world.now(), 0) if wakes else None

    def _awaits_answers(self) -> bool:
        patrols = (each for patrols in self._patrols.values() for each in patrols.values())
        unheard = not all(each.is_heard for each in patrols)
        return unheard or self._searcher.is_under_way or any(step.to_check for step in self._steps)

    async def _decide(self) -> None:
        files = self._files
        await files.load()
        if not files.jobs:
            return
        await asyncio.sleep(len(self.arbiter.records) * _REST_PER_MACHINE)
        await self.arbiter.take_orders()  # a person wins: a last look for holds
        orders = await self.world.store.papers(self.fleet.name, JOB_ORDERS)
        self._heard.clear()
        searches = await self._search()
        if not self._searcher.is_begun:  # the store may be out of date, so nothing is done yet
            self._scouts.keep(searches)
            return
        steps = []
        for name, job in list(files.jobs.items()):
            patrols, spec = self._patrols.get(name, {}), self._specs.get(name)
            words = {key: patrol.words.pop(0) for key, patrol in patrols.items() if patrol.words}
            running = {key for key, word in words.items() if word.found is Found.RUNNING}
            self._searcher.seen_running |= running
            if not job.may_run or (patrols and all(each.is_heard for each in patrols.values())):
                self._current.add(name)
            token = f"{self.world.random.getrandbits(48):012x}"
            step = decide.step(job, spec, self._scene(job), words, orders.get(name), token)
            await files.save(step.job, step.events, step.ended)
            steps.append(step)
        self._steps = steps
        self._searcher.forget_all_but(step.job.generation for step in steps)
        self._send_scouts(steps, searches)
        await files.obey_on_done()

    async def _search(self) -> dict[Hashable, Work]:
        """Adopt what has been found. Returns the searches that should be going on."""
        searcher, jobs = self._searcher, self._files.jobs
        names = list(jobs) if self._specs or any(job.may_run for job in jobs.values()) else []
        searches = searcher.plan(names)
        if (fresh := searcher.take()) is not None:
            sightings = (sighting for found in fresh.values() for sighting in found)
            for name in neighbours.former_names(sightings, self._files.situation()):
                await self._files.add(name)
            if names and len(jobs) > len(names):  # its members that have no process were left out
                self._scouts.recall()
                self._searcher = Searcher(self.post)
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

    def _scene(self, job: JobRecord) -> Scene:
        situation, scouts = self._files.situation(), self._scouts
        records = {**scouts.departed, **self.arbiter.records}
        barred = {}
        for key, record in records.items():
            its = self.arbiter.situation(record)
            if block := limit.hold(record, its) or limit.overlap(its.rivals):
                barred[key] = block
        spec, jobs = self._specs.get(job.name), self._files.jobs.values()
        return Scene(
            situation,
            self.world.clock(),
            records,
            barred,
            scouts.checked,
            scouts.unreadable,
            neighbours.taken_from(spec, jobs, situation),
            neighbours.old_self(spec, jobs, situation),
            job.name in self._current,
            self._searcher.search,
            [
                key
                for key in self._foreign.get(job.name, ())
                if key in records and records[key].machine.power is Power.RUNNING
            ],
        )

    def _send_scouts(self, steps: Sequence[Step], searches: dict[Hashable, Work]) -> None:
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
        scouts.unreadable &= self.arbiter.records.keys()
        scouts.checked = {
            key: at for key, at in scouts.checked.items() if key in self.arbiter.records
        }
        wanted |= {("check", key): partial(scouts.check, key) for key in scouts.unreadable}
        for key in [key for key in scouts.departed if ("trace", key) not in wanted]:
            del scouts.departed[key]
        scouts.keep(wanted)

    def _reads_of(self, member: Member) -> dict[Hashable, Work]:
        key, record = member.machine_id, self.arbiter.records.get(member.machine_id)
        if not member.is_live and (member.loss or member.is_finished):
            return {}
        if record is None and member.seen:
            return {("trace", key): partial(self._scouts.trace, member.seen)}
        going = record is not None and record.machine.power is Power.STOPPING
        if member.is_live and (going or member.silent_since is not None):
            return {("follow", key): partial(self._scouts.follow, key)}
        return {}

    def _patrols_for(self, step: Step) -> dict[LaunchKey, Patrol]:
        before, patrols = self._patrols.get(step.job.name, {}), {}
        due = [(stray, stray.members[0], visit) for stray, visit in step.stray_visits]
        if live := step.job.generation:
            due += [(live, live.members[rank], visit) for rank, visit in step.visits.items()]
        for generation, member, visit in due:
            patrol = before.get(generation.key_of(member))
            if patrol is None or _terms(patrol.visit, patrol.generation) != _terms(
                visit, generation
            ):
                patrol = Patrol(visit, generation, member, step.stop_timeout)
            patrol.generation, patrol.member = generation, member
            patrols[generation.key_of(member)] = patrol
        return patrols


def _terms(visit: Visit, generation: Generation) -> Hashable:
    """A visit that is in flight is broken off when these change."""
    return visit, generation.on == "head" and generation.members[0].is_live

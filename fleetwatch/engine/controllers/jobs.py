"""Keep a fleet's jobs running: let policy decide, store that, and only then call the members."""

import asyncio
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import partial

from fleetwatch.engine.controllers.base import Controller, ControllerContext
from fleetwatch.engine.controllers.job_polling import (
    LaunchSearcher,
    MemberPoll,
    MemberPoller,
    ProgressPoll,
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
    MemberStage,
)
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block
from fleetwatch.policy import guards
from fleetwatch.policy.jobs import adoption, decide, placement
from fleetwatch.policy.jobs.decide import JobDecision
from fleetwatch.policy.jobs.situation import JobSituation
from fleetwatch.policy.jobs.status import job_status
from fleetwatch.policy.situation import Situation
from fleetwatch.util.aio import wait_for_event

_RECHECK = 0.25  # seconds between decisions while answers are awaited
_PAUSE_PER_MACHINE = 0.0005  # seconds; a decision reads every record, so large fleets batch them
_LONGEST_SWEEP_WAIT = 90  # seconds; a longer back-off is left to the next sweep


class JobController(Controller):
    """Gathers what is known of each job, has `policy.jobs` decide, and starts the calls."""

    runs_on_changes = True

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._specs = {spec.name: spec for spec in self.fleet.supervised}
        self._job_store = JobStore(context)
        self._poller = MemberPoller(context, self._on_news)
        self._searcher = LaunchSearcher(context)
        # By job name: the machines on which another config runs a job of the same name.
        self._foreign: dict[str, set[str]] = {}
        self._polls: dict[str, dict[LaunchKey, MemberPoll]] = {}  # by job
        self._progress_polls: dict[str, ProgressPoll] = {}  # by job
        self._decisions: list[JobDecision] = []
        # Jobs whose state is up to date: every member has replied to this process, or none runs.
        self._current: set[str] = set()
        self._has_news = asyncio.Event()

    @property
    def is_wanted(self) -> bool:
        """Wanted even with no job in the config, since a removed job may still be running."""
        return not self.fleet.by_api_alone

    @property
    def is_under_way(self) -> bool:
        pause = self._pause()
        return pause is not None and pause <= _LONGEST_SWEEP_WAIT

    @property
    def problems(self) -> list[str]:
        jobs = self._job_store.jobs
        statuses = [job_status(job, self._specs.get(name)) for name, job in jobs.items()]
        notes = {status.job.name: status.note for status in statuses if status.needs_attention}
        return [f"job {name}: {note}" for name, note in (notes | self._job_store.elsewhere).items()]

    async def run_once(self) -> float | None:
        try:
            while True:
                await self._decide()
                if not self._awaits_answers():
                    break
                await wait_for_event(self._has_news, _RECHECK)
        except BaseException:
            # The store or the lease may have failed, so cancel all calls and drop the cached state.
            self._poller.cancel_all()
            self._job_store.is_loaded, self._polls, self._decisions = False, {}, []
            self._current.clear()
            self._progress_polls.clear()
            self._searcher = LaunchSearcher(self.context)
            raise
        pause = self._pause()
        return None if pause is None else min(pause, self.fleet.interval)

    async def close(self) -> None:
        await self._poller.close()

    def _on_news(self) -> None:
        self._has_news.set()
        self.fleet_state.on_changes()

    def _pause(self) -> float | None:
        wakes = [decision.wake_at for decision in self._decisions if decision.wake_at]
        return max(min(wakes) - self.deps.now(), 0) if wakes else None

    def _awaits_answers(self) -> bool:
        return (
            any(not poll.is_applied for polls in self._polls.values() for poll in polls.values())
            or any(not poll.is_applied for poll in self._progress_polls.values())
            or self._searcher.is_under_way
            or any(decision.to_check for decision in self._decisions)
        )

    async def _decide(self) -> None:
        job_store = self._job_store
        await job_store.load()
        if not job_store.jobs:
            self.fleet_state.peers.are_jobs_known = True
            return
        await asyncio.sleep(len(self.fleet_state.records) * _PAUSE_PER_MACHINE)
        await self.fleet_state.take_orders()  # so that a hold that was just placed is obeyed
        orders = await self.deps.store.documents(self.fleet.name, JOB_ORDERS)
        self._has_news.clear()
        searches = await self._search()
        # The store may be out of date, so nothing is done before the machines have been searched.
        if not self._searcher.has_first_round:
            self._poller.run_only(searches)
            return
        decisions = []
        for name, job in list(job_store.jobs.items()):
            polls, spec = self._polls.get(name, {}), self._specs.get(name)
            replies = {key: poll.replies.pop(0) for key, poll in polls.items() if poll.replies}
            running = {key for key, reply in replies.items() if reply.state is LaunchState.RUNNING}
            self._searcher.seen_running |= running
            have_all_replied = polls and all(poll.is_applied for poll in polls.values())
            if have_all_replied or not job.may_be_running:
                self._current.add(name)
            token = f"{self.deps.random.getrandbits(48):012x}"
            situation = self._job_situation(job)
            if progress := self._progress_polls.get(name):
                situation, progress.readings = replace(situation, readings=progress.readings), {}
            decision = decide.decide_job(job, spec, situation, replies, orders.get(name), token)
            await job_store.save(decision.job, decision.events, decision.ended)
            decisions.append(decision)
        self._decisions = decisions
        self.fleet_state.peers.are_jobs_known = True
        self._searcher.forget_all_but(decision.job.generation for decision in decisions)
        self._run_tasks(decisions, searches)
        await job_store.order_owed_downs()

    async def _search(self) -> dict[Hashable, TaskFactory]:
        """Adopt the launches found so far. Returns the searches that should be running."""
        searcher, jobs = self._searcher, self._job_store.jobs
        is_needed = self._specs or any(job.may_be_running for job in jobs.values())
        names = list(jobs) if is_needed else []
        searches = searcher.plan(names)
        if (fresh := searcher.take()) is not None:
            launches = (found for on_machine in fresh.values() for found in on_machine)
            for name in adoption.former_names(launches, self._job_store.fleet_situation()):
                await self._job_store.add(name)
            if names and len(jobs) > len(names):  # a job was added
                # The search skipped the new job's members that have no process, so start over.
                self._poller.cancel_all()
                self._searcher = LaunchSearcher(self.context)
                return self._searcher.plan(list(jobs))
            for name in names:
                await self._adopt(jobs[name], fresh)
            searcher.repeat(set().union(*self._foreign.values()))
            searches = searcher.plan(names)
        return searches

    async def _adopt(self, job: JobRecord, fresh: Collection[str]) -> None:
        situation, launches = self._job_situation(job), self._searcher.found
        update = adoption.adopt(job, self._specs.get(job.name), situation, launches, fresh)
        await self._job_store.save(update.job, update.events, update.ended)
        if (update.job.generation, update.job.strays) != (job.generation, job.strays):
            self._current.discard(job.name)
            self._polls.pop(job.name, None)
            self._progress_polls.pop(job.name, None)
        self._foreign[job.name] = {
            machine_id
            for machine_id, on_machine in launches.items()
            for found in on_machine
            if found.job == job.name and found.is_live
            if machine_id in fresh or machine_id in self._foreign.get(job.name, ())
            if adoption.is_foreign(found, job, situation)
        }

    def _job_situation(self, job: JobRecord) -> JobSituation:
        fleet_situation, poller = self._job_store.fleet_situation(), self._poller
        records = {**poller.departed, **self.fleet_state.records}
        blocks = {machine_id: self._block_on(record) for machine_id, record in records.items()}
        spec, jobs = self._specs.get(job.name), self._job_store.jobs.values()
        return JobSituation(
            fleet_situation,
            self.deps.clock(),
            records,
            blocked={machine_id: block for machine_id, block in blocks.items() if block},
            checked=poller.checked,
            unreadable=poller.unreadable,
            taken=placement.taken_by_others(spec, jobs, fleet_situation),
            former_name=adoption.former_name(spec, jobs, fleet_situation),
            is_current=job.name in self._current,
            search=self._searcher.progress,
            foreign=[
                machine_id
                for machine_id in self._foreign.get(job.name, ())
                if machine_id in records and records[machine_id].machine.power is Power.RUNNING
            ],
        )

    def _block_on(self, record: MachineRecord) -> Block | None:
        situation = self.fleet_state.situation(record)
        hold = guards.check_hold(record, situation)
        return hold or guards.check_overlap(situation.overlapping_fleets)

    def _run_tasks(
        self, decisions: Sequence[JobDecision], searches: dict[Hashable, TaskFactory]
    ) -> None:
        """Run the polls, reads and searches that these decisions need, and cancel all others."""
        poller, wanted = self._poller, dict(searches)
        for decision in decisions:
            polls = self._polls[decision.job.name] = self._polls_for(decision)
            wanted |= {poll: partial(poller.poll_member, poll) for poll in polls.values()}
            if progress := self._progress_poll_for(decision.job):
                wanted[progress] = partial(poller.poll_progress, progress)
            wanted |= self._checks_of(decision.to_check)
            generation = decision.job.generation
            for member in generation.members if generation and decision.job.is_live else ():
                wanted |= self._reads_of(member)
            for stray in decision.job.strays:
                wanted |= self._reads_of(stray.members[0])
        poller.forget_old_checks()
        wanted |= self._checks_of(poller.unreadable)
        for machine_id in list(poller.departed):
            if ("departed", machine_id) not in wanted:
                del poller.departed[machine_id]
        poller.run_only(wanted)

    def _checks_of(self, machine_ids: Collection[str]) -> dict[Hashable, TaskFactory]:
        check = self._poller.check
        return {("check", machine_id): partial(check, machine_id) for machine_id in machine_ids}

    def _reads_of(self, member: Member) -> dict[Hashable, TaskFactory]:
        """The cloud reads that would show a member's end sooner than the next listing."""
        machine_id, record = member.machine_id, self.fleet_state.records.get(member.machine_id)
        if not member.is_live and (member.loss or member.is_finished):
            return {}
        if record is None and member.seen:
            return {("departed", machine_id): partial(self._poller.read_departed, member.seen)}
        going = record is not None and record.machine.power is Power.STOPPING
        if member.is_live and (going or member.silent_since is not None):
            return {("silent", machine_id): partial(self._poller.read_silent, machine_id)}
        return {}

    def _progress_poll_for(self, job: JobRecord) -> ProgressPoll | None:
        poll, spec = self._progress_polls.pop(job.name, None), self._specs.get(job.name)
        generation = job.generation
        if not (spec and spec.stall_after and generation and generation.progress):
            return None
        working = {member.launch for member in generation.members if member.is_working}
        is_launching = any(member.stage is MemberStage.LAUNCHING for member in generation.members)
        if generation.cause or not working:
            return None
        # A new launch is read at once, or a sweep would leave before its wait had begun.
        if poll is None or (not is_launching and working - poll.launches):
            poll = ProgressPoll(generation, spec.stall_after, working)
        poll.generation, self._progress_polls[job.name] = generation, poll
        return poll

    def _polls_for(self, decision: JobDecision) -> dict[LaunchKey, MemberPoll]:
        before, polls = self._polls.get(decision.job.name, {}), {}
        due = [(stray, stray.members[0], call) for stray, call in decision.stray_calls]
        if live := decision.job.generation:
            due += [(live, live.members[rank], call) for rank, call in decision.calls.items()]
        for generation, member, call in due:
            poll = before.get(generation.key_of(member))
            kind = _poll_kind(call, generation)
            if poll is None or _poll_kind(poll.call, poll.generation) != kind:
                poll = MemberPoll(call, generation, member, decision.stop_timeout)
            poll.generation, poll.member = generation, member
            polls[generation.key_of(member)] = poll
        return polls


def _poll_kind(call: MemberCall, generation: Generation) -> Hashable:
    """A poll's identity. When this changes, the call in flight is cancelled."""
    return call, generation.on == "head" and generation.members[0].is_live


class JobStore:
    """The records of the jobs that belong to a fleet, and the writes that change them."""

    def __init__(self, context: ControllerContext) -> None:
        self.jobs: dict[str, JobRecord] = {}
        self.elsewhere: dict[str, str] = {}  # jobs that still run in another fleet, with a hint
        self.is_loaded = False
        self._fleet_state, self._deps = context.fleet_state, context.deps
        self._fleet = context.fleet_state.fleet

    def fleet_situation(self) -> Situation:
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
                await self._claim(spec.name)

    async def add(self, name: str) -> None:
        """Take on a job that runs here and is not in the config, unless a live fleet has it."""
        if name in self.jobs:
            return
        home = (await self._deps.store.documents(ALL_FLEETS, JOB_HOMES, name)).get(name)
        holder = (await self._deps.store.holders()).get(home or "")
        if home == self._fleet.name or not (holder and holder.alive):
            await self._claim(name)
            self.elsewhere.pop(name, None)

    async def _claim(self, name: str) -> None:
        """Move a job's record to this fleet, unless the job still runs only in its old fleet."""
        store, ours = self._deps.store, self._fleet.name
        home = (await store.documents(ALL_FLEETS, JOB_HOMES, name)).get(name, ours)
        job = (await store.documents(home, JOBS, name)).get(name) or JobRecord(name, ours)
        members = job.generation.members if job.generation and job.is_live else ()
        is_here = any(member.machine_id in self._fleet_state.records for member in members)
        if members and not is_here:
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
                *(GENERATIONS.put(generation.key, generation) for generation in ended),
            ]
            await self._fleet_state.write_documents(writes, events)
            self.jobs[job.name] = job

    async def order_owed_downs(self) -> None:
        for job in [job for job in self.jobs.values() if job.owes_down]:
            situation = self.fleet_situation()
            if cancelled := decide.cancel_owed_down(job, situation):
                await self.save(*cancelled)
            elif decide.may_go_down(job, self.jobs.values(), situation):
                await self._order_down(job)

    async def _order_down(self, job: JobRecord) -> None:
        # The inbox does not check the lease, so first make a write that does.
        await self._fleet_state.write_documents([JOBS.put(job.name, job)])
        at = self._deps.clock()
        order, event = decide.order_down(job, at.steady)
        await self._deps.store.inbox.give(order, [(job.fleet, None)], [event], at)
        await self.save(replace(job, owes_down=False))
        await self._fleet_state.take_orders()

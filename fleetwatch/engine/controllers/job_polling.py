"""The background tasks of a fleet's jobs: calls, cloud reads and searches. They hold no rules."""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.controllers.base import ControllerContext
from fleetwatch.guest.jobs import LaunchTarget
from fleetwatch.model.jobs import (
    FoundLaunch,
    Generation,
    LaunchKey,
    LaunchState,
    Member,
    MemberCall,
    MemberReply,
)
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.stalls import ProgressReading
from fleetwatch.policy.jobs.situation import SearchProgress
from fleetwatch.util.aio import monotonic

_READS_AT_ONCE = 8  # if a whole fleet falls silent, its cloud must not be flooded
_READ_SILENT_FOR = 300  # seconds of direct reads; after that, regular listings are enough
_SEARCHES_AT_ONCE = 64
_PROGRESS_READS_AT_ONCE = 64
_RUNS_NOTHING = (Power.STOPPED, Power.HALTED, Power.GONE, Power.STARTING)


TaskFactory = Callable[[], Coroutine[None, None, None]]


@dataclass(slots=True, eq=False)
class MemberPoll:
    """A repeated call to one job member, and its replies that policy has not yet seen."""

    call: MemberCall
    generation: Generation
    member: Member
    stop_timeout: float
    has_reported: bool = False
    replies: list[MemberReply] = field(default_factory=list)

    @property
    def is_applied(self) -> bool:
        return self.has_reported and not self.replies


@dataclass(slots=True, eq=False)
class ProgressPoll:
    """Rounds of progress readings for one job, and the round that policy has yet to see."""

    generation: Generation
    stall_after: float
    launches: set[int]  # the numbers of those that worked when it began
    readings: dict[LaunchKey, ProgressReading | None] = field(default_factory=dict)
    has_reported: bool = False

    @property
    def is_applied(self) -> bool:
        return self.has_reported and not self.readings


class MemberPoller:
    """Runs the tasks that call members and read their machines, and keeps what they learn."""

    def __init__(self, context: ControllerContext, on_news: Callable[[], None]) -> None:
        self.checked: dict[str, float] = {}  # by machine id: when its latest check began
        # Members' machines that the fleet has forgotten.
        self.departed: dict[str, MachineRecord] = {}
        self.unreadable: set[str] = set()
        self._context, self._on_news = context, on_news
        self._fleet_state, self._deps = context.fleet_state, context.deps
        self._fleet = context.fleet_state.fleet
        # Not a TaskGroup: each task is started and cancelled by its key, and fails alone.
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}
        self._unended: set[asyncio.Task[None]] = set()  # includes tasks that are being cancelled
        self._reads = asyncio.Semaphore(_READS_AT_ONCE)

    def run_only(self, wanted: Mapping[Hashable, TaskFactory]) -> None:
        """Run exactly these tasks. A failed task raises here, and the next call restarts it."""
        for key, task in list(self._tasks.items()):
            if task.done():
                self._tasks.pop(key).result()
            elif key not in wanted:
                self._tasks.pop(key).cancel()
        for key in [key for key in wanted if key not in self._tasks]:
            self._tasks[key] = asyncio.create_task(wanted[key]())
            self._tasks[key].add_done_callback(self._ended)
            self._unended.add(self._tasks[key])

    def cancel_all(self) -> None:
        while self._tasks:
            self._tasks.popitem()[1].cancel()

    async def close(self) -> None:
        self.cancel_all()
        await asyncio.gather(*self._unended, return_exceptions=True)

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._unended.discard(task)
        if not task.cancelled():
            self._on_news()

    async def check(self, machine_id: str) -> None:
        """Read and probe a machine, retrying until the cloud read succeeds."""
        began = self._deps.now()
        while not await self._context.refresh([machine_id]):
            self.unreadable.add(machine_id)
            self._on_news()
            await asyncio.sleep(self._fleet.interval)
            began = self._deps.now()
        self.unreadable.discard(machine_id)
        self.checked[machine_id] = began

    def forget_old_checks(self) -> None:
        """Forget the checks of machines that are no longer in the fleet."""
        records = self._fleet_state.records
        self.unreadable &= records.keys()
        for machine_id in self.checked.keys() - records.keys():
            del self.checked[machine_id]

    async def poll_member(self, poll: MemberPoll) -> None:
        """Call the member repeatedly. Only a reply that differs from the last is passed on."""
        last, since = None, monotonic()
        while True:
            began = monotonic()
            is_first = last is None or last.state is LaunchState.SILENT
            reply = await self._call(poll, is_first)
            if last is None or (reply.state, reply.status) != (last.state, last.status):
                poll.replies.append(reply)
                poll.has_reported, since = True, monotonic()
                self._on_news()
                if poll.call is MemberCall.WATCH and reply == MemberReply(LaunchState.RUNNING):
                    last = reply
                    continue
            last, pause = reply, self._fleet.interval
            if reply.state is not LaunchState.RUNNING or poll.call is not MemberCall.WATCH:
                pause = min(pause, max((monotonic() - since) / 4, 1))
            await asyncio.sleep(max(began + pause - monotonic(), 0))

    async def poll_progress(self, poll: ProgressPoll) -> None:
        """Read the members in rounds, so that a stall rests on one look at all of them."""
        slots = asyncio.Semaphore(_PROGRESS_READS_AT_ONCE)

        async def read(generation: Generation, member: Member) -> ProgressReading | None:
            if member.silent_since is not None:
                return None  # waiting for its time-out would make the others' readings old
            async with slots:
                target = self._target(generation, member)
                return await self._deps.commands.launcher.read_progress(target)

        while True:
            generation = poll.generation
            members = [member for member in generation.members if member.is_working]
            readings = await asyncio.gather(*(read(generation, member) for member in members))
            poll.readings = dict(zip(map(generation.key_of, members), readings, strict=True))
            poll.has_reported = True
            self._on_news()
            await asyncio.sleep(min(self._fleet.interval, max(poll.stall_after / 4, 1)))

    def _record_of(self, member: Member) -> MachineRecord | None:
        machine_id = member.machine_id
        return self._fleet_state.records.get(machine_id) or self.departed.get(machine_id)

    def _target(self, generation: Generation, member: Member) -> LaunchTarget:
        record = self._record_of(member)
        machine = record.machine if record else member.seen
        assert machine
        return LaunchTarget(self._fleet, machine, generation, member)

    async def _call(self, poll: MemberPoll, is_first: bool) -> MemberReply:
        member = poll.member
        record = self._record_of(member)
        seconds = {
            MemberCall.STOP: poll.stop_timeout,
            MemberCall.WATCH: 0 if is_first else self._fleet.interval,
        }
        target = self._target(poll.generation, member)
        reply = await self._deps.commands.launcher.call(
            poll.call, target, seconds.get(poll.call, 0)
        )
        if reply.state is LaunchState.REBOOTED:
            self._context.reprobe([member.machine_id])  # its next routine probe may be far off
        # The guest is asked first, since it may hold an exit status from before its reboot.
        has_rebooted = record and record.boot_id not in (None, member.boot_id)
        if reply.state is LaunchState.SILENT and has_rebooted:
            return MemberReply(LaunchState.REBOOTED)
        return reply

    async def read_silent(self, machine_id: str) -> None:
        """Read a member that is silent or going off, since the next listing is too far away."""
        began = monotonic()
        while (waited := monotonic() - began) < _READ_SILENT_FOR:
            async with self._reads:
                record, asked_at = self._fleet_state.records.get(machine_id), monotonic()
                with suppress(CloudError):
                    if record and not record.repair:  # during a repair, the reconciler reads it
                        machine = await self._context.cloud.get(record.machine)
                        await self._apply_read(record, machine, asked_at)
                await asyncio.sleep(_between_reads(waited))
        await asyncio.Event().wait()  # block, since `run_only` would restart a task that ended

    async def _apply_read(
        self, record: MachineRecord, machine: Machine | None, asked_at: float
    ) -> None:
        machine_id = record.machine.id
        changed = machine is None or machine.power is not record.machine.power
        if changed and machine_id in self._fleet_state.records:
            await self._fleet_state.apply_read(machine_id, machine, asked_at)
            self._context.reprobe([machine_id])

    async def read_departed(self, machine: Machine) -> None:
        """Keep reading a machine that has left the fleet, since it may still be running the job."""
        while True:
            with suppress(CloudError):
                read = await self._context.cloud.get(machine)
                machine = read or replace(machine, power=Power.GONE)
            self.departed[machine.id] = MachineRecord(self._fleet.name, machine, departed=True)
            self._on_news()
            await asyncio.sleep(self._fleet.interval)


def _between_reads(waited: float) -> float:
    """The pause between reads of a silent machine, which can take a minute to go off.

    The pause grows, so that some of Azure's read quota is left for the machine's restart.
    """
    return min(max(waited / 3, 1.5), 6) if waited < 100 else 10


class LaunchSearcher:
    """Searches each machine of a fleet for launches of its jobs.

    One search is enough while this process holds the fleet, since no other can then launch a job.
    """

    def __init__(self, context: ControllerContext) -> None:
        self.found: dict[str, Sequence[FoundLaunch]] = {}  # by machine
        self.seen_running: set[LaunchKey] = set()
        self.has_first_round = False
        self._fresh: dict[str, Sequence[FoundLaunch]] = {}  # answers not yet returned by `take`
        self._pending: set[str] = set()  # machines whose first answer is expected soon
        self._silent: set[str] = set()  # machines that may be running a job but cannot be searched
        self._failed: set[str] = set()  # machines that did not answer a search
        self._seen_off: set[str] = set()
        self._again: set[str] = set()  # see `repeat`
        self._slots = asyncio.Semaphore(_SEARCHES_AT_ONCE)
        self._fleet_state, self._deps = context.fleet_state, context.deps
        self._fleet = context.fleet_state.fleet

    @property
    def is_under_way(self) -> bool:
        return bool(self._pending or self._fresh)

    @property
    def progress(self) -> SearchProgress:
        pending = frozenset(self._pending | self._fresh.keys())
        return SearchProgress(
            self.found.keys(), frozenset(self._silent), pending, self.seen_running
        )

    def plan(self, jobs: Collection[str]) -> dict[Hashable, TaskFactory]:
        """The searches that should be going on."""
        records, due = self._fleet_state.records, set()
        self._pending, self._silent = set(), set()
        for machine_id in self.found.keys() - records.keys():
            del self.found[machine_id]
        for machine_id, record in records.items() if jobs else ():
            if record.departed or record.machine.is_windows or machine_id in self._fresh:
                continue
            if record.machine.power in _RUNS_NOTHING:
                self._seen_off.add(machine_id)
                continue
            if machine_id in self.found and machine_id not in self._again:
                continue
            if _may_answer(record):
                due.add(machine_id)
            if machine_id in self.found:
                continue
            if machine_id in due and machine_id not in self._failed:
                self._pending.add(machine_id)
            elif machine_id not in self._seen_off:
                self._silent.add(machine_id)
        self._failed &= due
        self._seen_off &= records.keys()
        return {
            ("search", machine_id): partial(self._search, machine_id, jobs) for machine_id in due
        }

    def take(self) -> Mapping[str, Sequence[FoundLaunch]] | None:
        """The new answers, or None while more are expected: a partial round may show half a job."""
        if self._pending or (self.has_first_round and not self._fresh):
            return None
        fresh, self._fresh, self.has_first_round = self._fresh, {}, True
        self.found |= fresh
        self.seen_running |= {
            LaunchKey(found.generation, found.token, machine_id, found.launch)
            for machine_id, launches in fresh.items()
            for found in launches
            if found.is_live and not found.signalled
        }
        return fresh

    def forget_all_but(self, generations: Iterable[Generation | None]) -> None:
        """Remove from `seen_running` all but the members of these generations."""
        self.seen_running &= {
            generation.key_of(member)
            for generation in filter(None, generations)
            for member in generation.members
        }

    def repeat(self, machine_ids: Collection[str]) -> None:
        """Search these machines again each interval. Replaces the set from the previous call."""
        self._again = set(machine_ids)

    async def _search(self, machine_id: str, jobs: Collection[str]) -> None:
        if machine_id in self._failed or machine_id in self.found:
            await asyncio.sleep(self._fleet.interval)
        async with self._slots:
            record = self._fleet_state.records.get(machine_id)
            launcher = self._deps.commands.launcher
            found = await launcher.search(self._fleet, record.machine, jobs) if record else None
        if found is None:
            self._failed.add(machine_id)
        else:
            self._fresh[machine_id] = found


def _may_answer(record: MachineRecord) -> bool:
    """Whether a search is worth trying. A silent machine is left to the probes to retry."""
    is_unprobed_boot = record.booting_since is not None and record.findings is None
    if record.machine.power is Power.STOPPING or is_unprobed_boot:
        return False
    return not (record.is_unreachable or record.has("ssh.wrong_machine"))

"""Keep one lister going per account. `run` and `sweep` share all of it."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies, OwnHost, this_host
from fleetwatch.engine.fence import FencedCloud
from fleetwatch.engine.fleet_controller import FleetController
from fleetwatch.engine.leases import LeaseManager
from fleetwatch.engine.notifications import NotificationDispatcher
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.model.alarms import HOLDERS_ALARMS, Alarm
from fleetwatch.model.exit_code import ExitCode, worst
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.replicas import HostIdentity
from fleetwatch.policy import status
from fleetwatch.policy.status import MachineStatus, Problem, abandoned_status, machine_status
from fleetwatch.reports.status import pass_on_holds
from fleetwatch.store.jobs import read_stranded_jobs
from fleetwatch.util.aio import background_tasks, monotonic, wait_for_event
from fleetwatch.util.text import plural

# PART outcome
# How things stand, for whoever ran the engine.


@dataclass(frozen=True, slots=True)
class EngineOutcome:
    machines: list[MachineStatus]
    problems: list[Problem]
    abandoned: list[MachineStatus]  # left off or drained by a fleet that is no longer in the config

    @property
    def is_urgent(self) -> bool:
        return bool(self.abandoned) or any(problem.urgent for problem in self.problems)

    @property
    def exit_code(self) -> ExitCode:
        codes = {problem.exit_code for problem in self.problems}
        if self.abandoned or any(machine.needs_attention for machine in self.machines):
            codes.add(ExitCode.ATTENTION)
        return worst(codes)


# PART engine

_LISTING_ALLOWANCE = 15 * 60  # longer than any cloud's own time limit


class Engine:
    """`async with Engine(...)` runs the tasks for as long as the block lasts."""

    def __init__(
        self,
        configured: Sequence[Fleet],
        deps: Dependencies,
        *,
        wait_for_leases: bool,
        only: Collection[str] | None = None,
        is_replica: bool = False,  # it takes only its share of the fleets
        host: HostIdentity | None = None,
        other_alarms: Callable[[], Sequence[Alarm]] = tuple,  # of the process's other tasks
        dispatcher: NotificationDispatcher
        | None = None,  # sends notifications, for `run` and `sweep`
    ) -> None:
        fleets = [fleet for fleet in configured if only is None or fleet.name in only]
        self._configured, self._fleets = configured, fleets
        self._deps, self._seat = deps, OwnHost(host or this_host())
        self._holdings = LeaseManager(
            fleets,
            deps,
            self._seat,
            self._open,
            self._held_changed,
            waits=wait_for_leases,
            is_replica=is_replica,
        )
        self._accounts: dict[Hashable, list[Fleet]] = defaultdict(list)
        for fleet in fleets:
            self._accounts[fleet.account].append(fleet)
        self._clouds: dict[Hashable, FencedCloud] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._due = {fleet.name: monotonic() for fleet in fleets}  # each fleet's next listing
        self._hurry = {account: asyncio.Event() for account in self._accounts}
        self._progress = asyncio.Event()
        self._supervisor, self._other_alarms = TaskSupervisor(None), other_alarms
        self._filed: dict[FleetController, list[Alarm]] = {}
        self._exit_stack = AsyncExitStack()
        self._dispatcher = dispatcher
        if dispatcher:
            dispatcher.all_alarms = self.alarms

    async def __aenter__(self) -> Self:
        self._clouds = {
            account: FencedCloud(self._deps.connect(fleets[0]))
            for account, fleets in self._accounts.items()
        }
        # Every lease first: a fleet without one would seem to have left its machines to others.
        await self._holdings.review([fleet.name for fleet in self._fleets])
        work = [self._supervisor.supervise("keeping leases", self._holdings.keep)]
        work += (
            self._supervisor.supervise(f"listing {fleets[0].name}", partial(self._list, account))
            for account, fleets in self._accounts.items()
        )
        # Undone from the last to the first: notifications need the leases, and so do the listers.
        self._exit_stack.push_async_callback(self._close)
        group = await self._exit_stack.enter_async_context(background_tasks())
        self._tasks = [group.create_task(supervised) for supervised in work]
        if self._dispatcher:
            self._exit_stack.push_async_callback(self._dispatcher.close)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    async def _close(self) -> None:
        await self._holdings.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.gather(
                    *(cloud.close() for cloud in self._clouds.values()), self._deps.prober.close()
                )

    @property
    def is_responsive(self) -> bool:
        """Whether every lister is alive, and came round when it should have."""
        on_time = all(monotonic() < due + _LISTING_ALLOWANCE for due in self._due.values())
        return on_time and not any(task.done() for task in self._tasks)

    @property
    def store_problem(self) -> str | None:
        return self._deps.store.problem

    def alarms(self) -> list[Alarm]:
        """What keeps it from watching or acting. One that is no fleet's own is given for each."""
        return [alarm for fleet in self._fleets for alarm in self._alarms_of(fleet.name)]

    async def file_alarms(self) -> None:
        """Store them, for other hosts to show."""
        self._filed = {watch: filed for watch, filed in self._filed.items() if watch.lease.stands}
        for name, watch in self._watches.items():
            if (alarms := self._alarms_of(name)) != self._filed.get(watch):
                stored = await self._deps.store.documents(name, HOLDERS_ALARMS)
                writes = [HOLDERS_ALARMS.drop(key) for key in stored]
                writes += [HOLDERS_ALARMS.put(str(n), alarm) for n, alarm in enumerate(alarms)]
                await watch.fleet_state.write_documents(writes)
                self._filed[watch] = alarms

    def _alarms_of(self, fleet: str) -> list[Alarm]:
        tenure = self._holdings.tenures.get(fleet)
        own = self._holdings.supervisor[fleet].alarms(
            tenure.watch.fleet_state.records if tenure else ()
        )
        shared = [*self._supervisor.alarms(), *self._other_alarms()]
        shared += self._dispatcher.alarms() if self._dispatcher else []
        alarms = [replace(alarm, fleet=fleet) for alarm in shared if alarm.fleet in (None, fleet)]
        return list({alarm.message: alarm for alarm in (*alarms, *own)}.values())

    @property
    def _watches(self) -> dict[str, FleetController]:
        return {name: tenure.watch for name, tenure in self._holdings.tenures.items()}

    async def settled(self, *, follow_through: bool) -> None:
        """Wait until nothing more will happen soon by itself."""
        while self._holdings.lost or not all(
            tenure.stands and tenure.watch.is_settled(follow_through=follow_through)
            for tenure in self._holdings.tenures.values()
        ):
            self._progress.clear()
            await self._progress.wait()
            await asyncio.sleep(0.02)  # thousands of turns need not mean thousands of checks

    def machine_statuses(self) -> list[MachineStatus]:
        return [
            machine_status(record, watch.fleet_state.situation(record))
            for watch in self._watches.values()
            for record in watch.records
        ]

    def records(self) -> list[MachineRecord]:
        """Those of `standings`, at a small part of the cost."""
        return [record for watch in self._watches.values() for record in watch.records]

    def problems(self) -> list[Problem]:
        return [problem for fleet in self._fleets for problem in self._problems(fleet.name)]

    async def outcome(self) -> EngineOutcome:
        found = [*self.problems(), *await self.abandoned_jobs()]
        return EngineOutcome(self.machine_statuses(), found, await self.abandoned())

    async def abandoned_jobs(self) -> list[Problem]:
        jobs = await read_stranded_jobs(
            self._deps.store, [fleet.name for fleet in self._configured]
        )
        messages = (f"job {each.job.name}: {each.note}" for each in jobs)
        return [Problem(None, message, ExitCode.ATTENTION, urgent=True) for message in messages]

    async def abandoned(self) -> list[MachineStatus]:
        debts = await self._deps.store.abandoned_records([fleet.name for fleet in self._fleets])
        return [abandoned_status(record) for record in debts]

    def _problems(self, fleet: str) -> Iterator[Problem]:
        holdings = self._holdings
        alarms = [alarm for alarm in self._alarms_of(fleet) if alarm.stops_work]
        yield from (status.alarm_problem(fleet, alarm) for alarm in alarms)
        if holder := holdings.held_by.get(fleet):
            yield Problem(fleet, f"another fleetwatch is acting on it ({holder})", ExitCode.BUSY)
        tenure = holdings.tenures.get(fleet)
        if fleet in holdings.lost or (tenure and not tenure.watch.lease.stands):
            message = holdings.outage or "its lease has ended, so nothing more was done"
            yield Problem(fleet, message, ExitCode.UNREACHABLE, urgent=True)
        if tenure is None:
            return
        watch, fleet_state = tenure.watch, tenure.watch.fleet_state
        for message in sorted({failure.message for failure in watch.failures}):
            yield Problem(fleet, message, ExitCode.UNREACHABLE)
        if not fleet_state.listed and not watch.failures and not alarms:
            message = "the cloud did not list it in time"
            yield Problem(fleet, message, ExitCode.UNREACHABLE, urgent=True)
        yield from status.fleet_problems(fleet_state.fleet, fleet_state.fleet_record)
        for concern in (
            *watch.problems,
            *(self._dispatcher.problems(fleet) if self._dispatcher else ()),
        ):
            yield Problem(fleet, concern, ExitCode.ATTENTION)
        if fleet_state.unclaimed:
            machines, name = (
                plural(len(fleet_state.unclaimed), "machine"),
                fleet_state.unclaimed[0].name,
            )
            message = f"another fleet is watching {machines} that it selects, such as {name}"
            yield Problem(fleet, message, ExitCode.ATTENTION)

    async def _open(self, fleet: Fleet, supervisor: TaskSupervisor) -> FleetController:
        others = [other for other in self._configured if other is not fleet]
        cloud = self._clouds[fleet.account]
        await pass_on_holds(self._configured, self._deps.store, self._deps.now())
        watch = await FleetController.open(
            fleet, others, cloud, self._deps, self._seat, supervisor, self._progress.set
        )
        if self._dispatcher:  # at once: it must tell of a fleet that can never be listed
            self._dispatcher.enrol(watch.fleet_state, self._deps)
        return watch

    def _held_changed(self, taken: Collection[Fleet]) -> None:
        for account in {fleet.account for fleet in taken}:
            # All of the account's, so that they go on sharing their listings.
            self._due |= {fleet.name: monotonic() for fleet in self._accounts[account]}
            self._hurry[account].set()
        self._progress.set()

    async def _list(self, account: Hashable) -> None:
        fleets, hurry = self._accounts[account], self._hurry[account]
        while True:
            hurry.clear()
            asked_at = monotonic()
            ready = [fleet for fleet in fleets if self._due[fleet.name] <= asked_at]
            self._due |= {fleet.name: asked_at + fleet.interval for fleet in ready}
            await self._list_once(self._clouds[account], ready)
            soonest = min(self._due[fleet.name] for fleet in fleets)
            await wait_for_event(hurry, max(soonest - monotonic(), 0.01))

    async def _list_once(self, cloud: FencedCloud, fleets: Sequence[Fleet]) -> None:
        tenures = [*filter(None, (self._holdings.tenures.get(each.name) for each in fleets))]
        if not tenures:
            return
        asked_at = monotonic()
        listings = asyncio.ensure_future(cloud.list([each.fleet for each in tenures]))
        with suppress(Exception):  # each fleet meets it again, and reports it
            await listings
        for tenure in tenures:
            await tenure.take(listings, asked_at)

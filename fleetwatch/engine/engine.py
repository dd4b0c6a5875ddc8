"""The engine, which `run` keeps going and `sweep` runs until it settles.

It lists each cloud account on schedule, passes the listings to the fleets whose leases it holds,
and reports their status.
"""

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
from fleetwatch.policy.situation import Situation
from fleetwatch.policy.status import MachineStatus, Problem, abandoned_status, machine_status
from fleetwatch.reports.status import pass_on_holds
from fleetwatch.store.jobs import read_stranded_jobs
from fleetwatch.util.aio import background_tasks, monotonic, wait_for_event
from fleetwatch.util.text import plural

_LISTING_TIMEOUT = 15 * 60  # longer than any cloud's own time limit


@dataclass(frozen=True, slots=True)
class EngineOutcome:
    """The status of the fleets, for the command that ran the engine."""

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


class Engine:
    """Watches fleets for as long as its `async with` block lasts."""

    def __init__(
        self,
        configured: Sequence[Fleet],
        deps: Dependencies,
        *,
        wait_for_leases: bool,
        only: Collection[str] | None = None,
        is_replica: bool = False,  # a replica takes only its share of the fleets
        host: HostIdentity | None = None,
        other_alarms: Callable[[], Sequence[Alarm]] = tuple,  # from the process's other tasks
        dispatcher: NotificationDispatcher | None = None,  # only `run` and `sweep` notify
    ) -> None:
        fleets = [fleet for fleet in configured if only is None or fleet.name in only]
        self._configured = configured
        self._fleets = fleets
        self._deps = deps
        self._own_host = OwnHost(host or this_host())
        self._leases = LeaseManager(
            fleets,
            deps,
            self._own_host,
            self._open_fleet,
            self._on_leases_changed,
            wait_for_leases=wait_for_leases,
            is_replica=is_replica,
        )
        self._accounts: dict[Hashable, list[Fleet]] = defaultdict(list)
        for fleet in fleets:
            self._accounts[fleet.account].append(fleet)
        self._clouds: dict[Hashable, FencedCloud] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._listing_due = {fleet.name: monotonic() for fleet in fleets}
        self._list_now = {account: asyncio.Event() for account in self._accounts}
        self._progress = asyncio.Event()
        self._supervisor = TaskSupervisor(None)
        self._other_alarms = other_alarms
        self._stored_alarms: dict[FleetController, list[Alarm]] = {}
        self._exit_stack = AsyncExitStack()
        self._dispatcher = dispatcher
        if dispatcher:
            dispatcher.engine_alarms = self.alarms

    async def __aenter__(self) -> Self:
        self._clouds = {
            account: FencedCloud(self._deps.connect(fleets[0]))
            for account, fleets in self._accounts.items()
        }
        # Take all leases before any listing, or a fleet not yet leased would look unwatched and
        # another fleet could claim its machines.
        await self._leases.review([fleet.name for fleet in self._fleets])
        supervise = self._supervisor.supervise
        work = [supervise("keeping leases", self._leases.run)]
        work += (
            supervise(f"listing {fleets[0].name}", partial(self._keep_listing, account))
            for account, fleets in self._accounts.items()
        )
        # The stack unwinds in reverse, so leases are released last: notifications and listers both
        # need them.
        self._exit_stack.push_async_callback(self._close)
        group = await self._exit_stack.enter_async_context(background_tasks())
        self._tasks = [group.create_task(supervised) for supervised in work]
        if self._dispatcher:
            self._exit_stack.push_async_callback(self._dispatcher.close)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    async def settled(self, *, follow_through: bool) -> None:
        """Wait until nothing more will happen soon. `follow_through` also waits for repairs."""
        while self._leases.lost or not all(
            leased.is_held and leased.controller.is_settled(follow_through=follow_through)
            for leased in self._leases.held.values()
        ):
            self._progress.clear()
            await self._progress.wait()
            await asyncio.sleep(0.02)  # so that thousands of machines' progress costs one check

    @property
    def is_responsive(self) -> bool:
        """Whether the engine's own tasks are alive, and no listing is long overdue."""
        on_time = all(monotonic() < due + _LISTING_TIMEOUT for due in self._listing_due.values())
        return on_time and not any(task.done() for task in self._tasks)

    @property
    def store_problem(self) -> str | None:
        return self._deps.store.problem

    async def outcome(self) -> EngineOutcome:
        problems = [*self.problems(), *await self.abandoned_jobs()]
        return EngineOutcome(self.machine_statuses(), problems, await self.abandoned())

    def machine_statuses(self) -> list[MachineStatus]:
        return [
            machine_status(record, controller.fleet_state.situation(record))
            for controller in self._controllers.values()
            for record in controller.records
        ]

    def situations(self) -> dict[str, tuple[MachineRecord, Situation]]:
        """By id, all that policy needs to decide about each machine that is in a fleet."""
        return {
            record.machine.id: (record, controller.fleet_state.situation(record))
            for controller in self._controllers.values()
            for record in controller.records
            if not record.departed
        }

    def records(self) -> list[MachineRecord]:
        """The records of the machines in `machine_statuses`, which are far cheaper to get."""
        controllers = self._controllers.values()
        return [record for controller in controllers for record in controller.records]

    def problems(self) -> list[Problem]:
        return [problem for fleet in self._fleets for problem in self._problems_of(fleet.name)]

    async def abandoned(self) -> list[MachineStatus]:
        """The machines that were left off or drained by a fleet that nobody runs."""
        records = await self._deps.store.abandoned_records([fleet.name for fleet in self._fleets])
        return [abandoned_status(record) for record in records]

    async def abandoned_jobs(self) -> list[Problem]:
        """A problem for each job whose fleet is no longer in the config."""
        names = [fleet.name for fleet in self._configured]
        return [
            Problem(None, f"job {job.job.name}: {job.note}", ExitCode.ATTENTION, urgent=True)
            for job in await read_stranded_jobs(self._deps.store, names)
        ]

    def alarms(self) -> list[Alarm]:
        """What keeps the engine from working. A process-wide alarm is repeated for each fleet."""
        return [alarm for fleet in self._fleets for alarm in self._alarms_of(fleet.name)]

    async def store_alarms(self) -> None:
        """Write the alarms that have changed to the store, for other hosts to show."""
        self._stored_alarms = {
            controller: alarms
            for controller, alarms in self._stored_alarms.items()
            if controller.lease.is_valid
        }
        for name, controller in self._controllers.items():
            alarms = self._alarms_of(name)
            if alarms != self._stored_alarms.get(controller):
                stored = await self._deps.store.documents(name, HOLDERS_ALARMS)
                writes = [HOLDERS_ALARMS.drop(key) for key in stored]
                writes += [HOLDERS_ALARMS.put(str(n), alarm) for n, alarm in enumerate(alarms)]
                await controller.fleet_state.write_documents(writes)
                self._stored_alarms[controller] = alarms

    @property
    def _controllers(self) -> dict[str, FleetController]:
        return {name: leased.controller for name, leased in self._leases.held.items()}

    async def _open_fleet(self, fleet: Fleet, supervisor: TaskSupervisor) -> FleetController:
        others = [other for other in self._configured if other is not fleet]
        cloud = self._clouds[fleet.account]
        await pass_on_holds(self._configured, self._deps.store, self._deps.now())
        controller = await FleetController.open(
            fleet, others, cloud, self._deps, self._own_host, supervisor, self._progress.set
        )
        if self._dispatcher:  # before any listing, so that a failed listing is notified
            self._dispatcher.add_fleet(controller.fleet_state, self._deps)
        return controller

    def _on_leases_changed(self, taken: Collection[Fleet]) -> None:
        for account in {fleet.account for fleet in taken}:
            # Make all of the account's fleets due together, so that they keep sharing listings.
            self._listing_due |= {fleet.name: monotonic() for fleet in self._accounts[account]}
            self._list_now[account].set()
        self._progress.set()

    async def _keep_listing(self, account: Hashable) -> None:
        fleets, list_now = self._accounts[account], self._list_now[account]
        while True:
            list_now.clear()
            asked_at = monotonic()
            due = [fleet for fleet in fleets if self._listing_due[fleet.name] <= asked_at]
            self._listing_due |= {fleet.name: asked_at + fleet.interval for fleet in due}
            await self._list_once(self._clouds[account], due)
            soonest = min(self._listing_due[fleet.name] for fleet in fleets)
            await wait_for_event(list_now, max(soonest - monotonic(), 0.01))

    async def _list_once(self, cloud: FencedCloud, fleets: Sequence[Fleet]) -> None:
        held = self._leases.held
        leased_fleets = [held[fleet.name] for fleet in fleets if fleet.name in held]
        if not leased_fleets:
            return
        asked_at = monotonic()
        listings = asyncio.ensure_future(cloud.list([leased.fleet for leased in leased_fleets]))
        with suppress(Exception):  # each fleet awaits it again, and reports the error as its own
            await listings
        for leased in leased_fleets:
            await leased.receive_listing(listings, asked_at)

    def _alarms_of(self, fleet: str) -> list[Alarm]:
        leased = self._leases.held.get(fleet)
        machine_ids = leased.controller.fleet_state.records if leased else ()
        own = self._leases.supervisors[fleet].alarms(machine_ids)
        shared = [*self._supervisor.alarms(), *self._other_alarms()]
        if self._dispatcher:
            shared += self._dispatcher.alarms()
        alarms = [replace(alarm, fleet=fleet) for alarm in shared if alarm.fleet in (None, fleet)]
        return list({alarm.message: alarm for alarm in (*alarms, *own)}.values())

    def _problems_of(self, fleet: str) -> Iterator[Problem]:
        leases = self._leases
        alarms = [alarm for alarm in self._alarms_of(fleet) if alarm.stops_work]
        yield from (status.alarm_problem(fleet, alarm) for alarm in alarms)
        if holder := leases.held_by_others.get(fleet):
            yield Problem(fleet, f"another fleetwatch is acting on it ({holder})", ExitCode.BUSY)
        leased = leases.held.get(fleet)
        if fleet in leases.lost or (leased and not leased.controller.lease.is_valid):
            message = leases.store_outage or "its lease has ended, so nothing more was done"
            yield Problem(fleet, message, ExitCode.UNREACHABLE, urgent=True)
        if leased is None:
            return
        controller, fleet_state = leased.controller, leased.controller.fleet_state
        for message in sorted({failure.message for failure in controller.cloud_failures}):
            yield Problem(fleet, message, ExitCode.UNREACHABLE)
        if not fleet_state.is_listed and not controller.cloud_failures and not alarms:
            message = "the cloud did not list it in time"
            yield Problem(fleet, message, ExitCode.UNREACHABLE, urgent=True)
        for problem in status.fleet_problems(fleet_state.fleet, fleet_state.fleet_record):
            # An empty listing stored by an earlier process may have used another selector.
            if fleet_state.is_listed or problem.code is not status.ProblemCode.EMPTY:
                yield problem
        failing_channels = self._dispatcher.problems(fleet) if self._dispatcher else []
        for message in (*controller.problems, *failing_channels):
            yield Problem(fleet, message, ExitCode.ATTENTION)
        if unclaimed := fleet_state.unclaimed:
            machines, name = plural(len(unclaimed), "machine"), unclaimed[0].name
            message = f"another fleet is watching {machines} that it selects, such as {name}"
            yield Problem(fleet, message, ExitCode.ATTENTION)

    async def _close(self) -> None:
        await self._leases.close()
        with suppress(TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.gather(
                    *(cloud.close() for cloud in self._clouds.values()), self._deps.prober.close()
                )

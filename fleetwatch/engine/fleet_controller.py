"""A fleet while we hold its lease: its arbiter, a watcher for each machine, and its errands."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial

from structlog.contextvars import bind_contextvars

from fleetwatch.clouds.protocol import Listing
from fleetwatch.config.settings import Fleet
from fleetwatch.engine import fence
from fleetwatch.engine.controllers import CONTROLLERS
from fleetwatch.engine.controllers.base import Controller, ControllerContext
from fleetwatch.engine.dependencies import Dependencies, OwnHost
from fleetwatch.engine.event_hook import EventHookRunner
from fleetwatch.engine.fence import FencedCloud
from fleetwatch.engine.fleet_state import FleetState, FleetUpdate
from fleetwatch.engine.reconciler import MachineReconciler, ReconcilerPool
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy.listings import note_failure
from fleetwatch.store.database import Lease, StoreError
from fleetwatch.util.aio import background_tasks, monotonic, wait_for_event

_RELIST_AFTER = 1.0  # a new machine takes a moment to be listed, and evictions come in crowds
_RELIST_REST = 4  # times as long as a listing takes, or a large fleet would do little else
_HANDSHAKES_A_SECOND = 100  # at the least
_NEWS_GATHERS = 0.05  # thousands of changes need not mean thousands of an errand's turns


class FleetController:
    """One fleet's tasks. `open` takes its lease, and `running` starts them and lets go of it."""

    _tasks: asyncio.TaskGroup  # while it is running

    def __init__(
        self,
        fleet_state: FleetState,
        lease: Lease,
        cloud: FencedCloud,
        deps: Dependencies,
        supervisor: TaskSupervisor,
        on_progress: Callable[[], None],
    ) -> None:
        self.fleet_state = fleet_state
        self.lease, self._cloud, self._deps, self._supervisor = lease, cloud, deps, supervisor
        self._on_progress = on_progress
        self._courier = EventHookRunner(fleet_state, deps)
        self._crew = crew = ReconcilerPool(
            fleet_state, cloud, deps, supervisor, self._spawn, self._relist, on_progress
        )
        context = ControllerContext(
            fleet_state, cloud, deps, crew.refresh, crew.reprobe, self._relist
        )
        errands = (kind(context) for kind in CONTROLLERS)
        self._errands = {errand: asyncio.Event() for errand in errands if errand.is_wanted}
        self._unfinished: set[object] = {"listing"}  # what a sweep awaits, besides the watchers
        self._listing_took = 0.0

    @classmethod
    async def open(
        cls,
        fleet: Fleet,
        others: Sequence[Fleet],
        cloud: FencedCloud,
        deps: Dependencies,
        seat: OwnHost,
        supervisor: TaskSupervisor,
        on_progress: Callable[[], None],
    ) -> "FleetController":
        lease = await deps.store.acquire(fleet.name, deps.holder)
        try:
            fleet_state = FleetState(
                fleet, others, lease, deps, seat, await deps.store.load(fleet.name)
            )
            await fleet_state.load_papers()
            watch = cls(fleet_state, lease, cloud, deps, supervisor, on_progress)
            await watch._prepare()
        except BaseException:
            await deps.store.release(lease)
            raise
        return watch

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with background_tasks() as self._tasks:
            self._spawn(self._start)
            try:
                yield
            finally:
                self.fleet_state.on_orders = lambda: None  # an order would start a task
        with self._supervisor.contained("closing"):
            await asyncio.gather(*(errand.close() for errand in self._errands))
        with self._supervisor.contained("last calls"):
            await self._crew.finish_calls()
        with suppress(StoreError):
            await self._deps.store.release(self.lease)

    async def take(self, listings: Awaitable[Mapping[str, Listing]], asked_at: float) -> None:
        fleet = self.fleet_state.fleet
        with self._supervisor.contained("listing"):
            found = (await listings)[fleet.name]
            self._listing_took = monotonic() - asked_at
            if isinstance(found, CloudFailure):
                now = self._deps.now()
                await self.fleet_state.update(
                    lambda fleet_record, _: FleetUpdate(
                        [], *note_failure(fleet_record, fleet, found, now)
                    )
                )
            else:
                await self._take_machines(found, asked_at)
        self._finished("listing")

    def is_settled(self, *, follow_through: bool) -> bool:
        if follow_through and any(errand.is_under_way for errand in self._errands):
            return False
        return not self._unfinished and self._crew.is_settled(follow_through=follow_through)

    @property
    def records(self) -> list[MachineRecord]:
        return self._crew.records

    @property
    def problems(self) -> list[str]:
        return [concern for errand in self._errands for concern in errand.problems]

    @property
    def failures(self) -> list[CloudFailure]:
        of_listing = (
            None if "listing" in self._unfinished else self.fleet_state.fleet_record.failure
        )
        of_machines = (each.senses.cloud_failure for each in self._crew.watchers.values())
        return [failure for failure in (of_listing, *of_machines) if failure]

    async def _prepare(self) -> None:
        self._cloud.recall(record.machine for record in self.fleet_state.records.values())
        await self._courier.begin()
        await self.fleet_state.take_orders()

    async def _start(self) -> None:
        self.fleet_state.on_orders = self._heed_orders
        self._supervise("following orders", self._follow_orders)
        if self.fleet_state.fleet.on_event:
            self.fleet_state.on_events = self._call_courier
            self._call_courier()
            self._supervise("following events", self._follow_events)
        for machine_id, record in self.fleet_state.records.items():
            if record.repair or record.owed_start or record.order:  # these wait for no listing
                self._crew.watch(machine_id)

    async def _take_machines(self, machines: Sequence[Machine], asked_at: float) -> None:
        fleet_state = self.fleet_state
        first, recovered = not fleet_state.listed, fleet_state.fleet_record.failure is not None
        changed = await fleet_state.apply_listing(machines, asked_at)
        await self._crew.watch_all()
        if first:
            self._unfinished.add("survey")
            watchers = list(self._crew.watchers.values())
            self._supervise("first round", partial(self._survey, watchers))
        listed = {machine.id for machine in machines}
        for machine_id, watcher in self._crew.watchers.items():
            if machine_id not in listed:
                watcher.senses.in_doubt = True  # absence from one listing is not death
            if (
                machine_id not in listed
                or machine_id in changed
                or (recovered and watcher.record.block)
            ):
                watcher.wake()
        fleet_state.on_changes()
        await fleet_state.take_orders()  # one for the whole fleet may have waited for this listing

    async def _survey(self, watchers: Sequence[MachineReconciler]) -> None:
        fleet, queueing = self.fleet_state.fleet, len(watchers) // _HANDSHAKES_A_SECOND
        with suppress(TimeoutError):
            async with asyncio.timeout(
                queueing + fleet.ssh.connect_timeout + fleet.ssh.probe_timeout
            ):
                for watcher in watchers:
                    await watcher.has_observed.wait()
        while not await self._end_survey():
            self._finished("survey")
            await asyncio.sleep(fleet.interval)
        for watcher in self._crew.watchers.values():
            if watcher.record.is_unreachable and watcher.record.unanswered_since:
                watcher.senses.outdate(guest_only=True)  # only now can its peers speak for it
            if watcher.record.findings:
                watcher.wake()
        self.fleet_state.on_changes = self._spread_news
        for errand, news in self._errands.items():
            self._unfinished.add(errand)
            name = f"following {type(errand).__name__}"
            self._supervise(name, partial(self._follow_errand, errand, news))
        self._finished("survey")

    async def _end_survey(self) -> bool:
        with self._supervisor.contained("survey"):
            await self.fleet_state.end_survey()
        return self.fleet_state.first_round_at is not None

    async def _follow_errand(self, errand: Controller, news: asyncio.Event) -> None:
        while True:
            news.clear()
            pause = None
            with self._supervisor.contained(type(errand).__name__):
                pause = await errand.run_once()
            if not news.is_set():
                self._finished(errand)
            await wait_for_event(news, self.fleet_state.fleet.interval if pause is None else pause)
            self._unfinished.add(errand)
            await asyncio.sleep(_NEWS_GATHERS)

    def _spread_news(self) -> None:
        for errand, news in self._errands.items():
            if errand.runs_on_changes:
                self._unfinished.add(errand)
                news.set()

    def _relist(self) -> None:
        async def soon() -> None:
            pause = max(_RELIST_AFTER, self._listing_took * _RELIST_REST)
            await asyncio.sleep(min(pause, self.fleet_state.fleet.interval))
            self._unfinished.discard("relisting")
            await self.take(self._cloud.list([self.fleet_state.fleet]), monotonic())

        if "relisting" not in self._unfinished:
            self._unfinished.add("relisting")
            self._supervise("relisting", soon)

    async def _follow_orders(self) -> None:
        while True:
            look = asyncio.ensure_future(self._deps.store.inbox.worth_a_look())
            try:
                with self._supervisor.contained("orders"):
                    await self.fleet_state.take_orders()
                await look
            finally:
                look.cancel()

    def _heed_orders(self) -> None:
        for machine_id, record in self.fleet_state.records.items():
            if record.order or record.block or record.unready:
                self._crew.watch(machine_id).wake()
        if self.fleet_state.fleet.on_event:
            self._call_courier()
        self.fleet_state.on_changes()

    def _call_courier(self) -> None:
        self._unfinished.add("courier")
        self._courier.news.set()

    async def _follow_events(self) -> None:
        while True:
            await wait_for_event(self._courier.news, self.fleet_state.fleet.interval)
            self._courier.news.clear()
            with self._supervisor.contained("courier"):
                await self._courier.deliver()
            if not self._courier.news.is_set():
                self._finished("courier")

    def _finished(self, task: object) -> None:
        self._unfinished.discard(task)
        self._on_progress()

    def _supervise(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        self._spawn(partial(self._supervisor.supervise, name, work))

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def run() -> None:
            # It inherits the names of whichever task started it, which may be a machine's.
            bind_contextvars(fleet=self.fleet_state.fleet.name, machine=None)
            try:
                await work()
            except Exception as error:  # not to the group: the fleet must be closed in order
                self._supervisor.report("an unsupervised task", error)
                self.lease.has_ended = True  # only opening the fleet anew starts that task again

        return fence.spawn(self.lease, run(), self._tasks)

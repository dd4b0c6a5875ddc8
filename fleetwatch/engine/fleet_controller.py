"""One fleet's tasks, while we hold its lease: its reconcilers, controllers and `on_event` hook."""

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
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy.listings import note_failure
from fleetwatch.store.database import StoreError
from fleetwatch.util.aio import background_tasks, monotonic, wait_for_event

_RELIST_AFTER = 1.0  # a new machine takes a moment to be listed, and evictions come in bursts
# Before a relist, wait this many times as long as a listing takes, or a large fleet would do little
# else.
_RELIST_BACKOFF = 4
_HANDSHAKES_A_SECOND = 100  # a low estimate, for the first round's timeout
_DEBOUNCE = 0.05  # so that thousands of changes cost a controller one pass
_DEBOUNCE_PER_MACHINE = 0.0001  # a pass may look at every machine, so a large fleet waits longer


class FleetController:
    """Starts and wakes one fleet's tasks. `open` takes the lease, and `running` releases it."""

    _tasks: asyncio.TaskGroup  # while it is running

    def __init__(
        self,
        fleet_state: FleetState,
        cloud: FencedCloud,
        deps: Dependencies,
        supervisor: TaskSupervisor,
        on_progress: Callable[[], None],
    ) -> None:
        self.fleet_state = fleet_state
        self.lease = fleet_state.lease
        self._fleet = fleet_state.fleet
        self._cloud = cloud
        self._deps = deps
        self._supervisor = supervisor
        self._on_progress = on_progress
        self._event_hook = EventHookRunner(fleet_state, deps)
        self._has_new_events = asyncio.Event()
        self._pool = ReconcilerPool(
            fleet_state, cloud, deps, supervisor, self._spawn, self._relist, on_progress
        )
        context = ControllerContext(
            fleet_state, cloud, deps, self._pool.refresh, self._pool.reprobe, self._relist
        )
        controllers = (kind(context) for kind in CONTROLLERS)
        self._controllers = {  # each with the event that wakes it
            controller: asyncio.Event() for controller in controllers if controller.is_wanted
        }
        self._unfinished: set[object] = {"listing"}  # what a sweep awaits, besides the reconcilers
        self._listing_took = 0.0

    @classmethod
    async def open(
        cls,
        fleet: Fleet,
        others: Sequence[Fleet],
        cloud: FencedCloud,
        deps: Dependencies,
        own_host: OwnHost,
        supervisor: TaskSupervisor,
        on_progress: Callable[[], None],
    ) -> "FleetController":
        """Take the fleet's lease and load its state. Raises `LeaseHeld` if the lease is taken."""
        lease = await deps.store.acquire(fleet.name, deps.holder)
        try:
            stored = await deps.store.load(fleet.name)
            fleet_state = FleetState(fleet, others, lease, deps, own_host, stored)
            await fleet_state.load_documents()
            controller = cls(fleet_state, cloud, deps, supervisor, on_progress)
            await controller._prepare()
        except BaseException:
            await deps.store.release(lease)
            raise
        return controller

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the fleet's tasks for as long as the block lasts, and then release the lease."""
        async with background_tasks() as self._tasks:
            self._spawn(self._start)
            try:
                yield
            finally:
                self.fleet_state.on_orders = lambda: None  # an order would start a task
        with self._supervisor.contained("closing"):
            await asyncio.gather(*(controller.close() for controller in self._controllers))
        with self._supervisor.contained("last calls"):
            await self._pool.finish_calls()
        with suppress(StoreError):
            await self._deps.store.release(self.lease)

    async def receive_listing(
        self, listings: Awaitable[Mapping[str, Listing]], asked_at: float
    ) -> None:
        """Store this fleet's part of a listing, and wake the machines that it concerns."""
        with self._supervisor.contained("listing"):
            listing = (await listings)[self._fleet.name]
            self._listing_took = monotonic() - asked_at
            if isinstance(listing, CloudFailure):
                await self._on_listing_failed(listing)
            else:
                await self._on_listed(listing, asked_at)
        self._finished("listing")

    def is_settled(self, *, follow_through: bool) -> bool:
        if follow_through and any(controller.is_under_way for controller in self._controllers):
            return False
        return not self._unfinished and self._pool.is_settled(follow_through=follow_through)

    @property
    def records(self) -> list[MachineRecord]:
        return self._pool.records

    @property
    def problems(self) -> list[str]:
        return [problem for controller in self._controllers for problem in controller.problems]

    @property
    def cloud_failures(self) -> list[CloudFailure]:
        """The failures of this process's latest listing, and of each machine's latest read."""
        failures = [] if "listing" in self._unfinished else [self.fleet_state.fleet_record.failure]
        failures += (
            reconciler.observer.cloud_failure for reconciler in self._pool.reconcilers.values()
        )
        return [failure for failure in failures if failure]

    async def _prepare(self) -> None:
        self._cloud.recall(record.machine for record in self.fleet_state.records.values())
        await self._event_hook.prepare()
        await self.fleet_state.take_orders()

    async def _start(self) -> None:
        self.fleet_state.on_orders = self._on_orders
        self._supervise("following orders", self._follow_orders)
        if self._fleet.on_event:
            self.fleet_state.on_events = self._wake_event_hook
            self._wake_event_hook()
            self._supervise("following events", self._follow_events)
        for machine_id, record in self.fleet_state.records.items():
            # These do not wait for a listing.
            if record.repair or record.owed_start or record.order or record.approval:
                self._pool.ensure_reconciler(machine_id)

    async def _on_listing_failed(self, failure: CloudFailure) -> None:
        now = self._deps.now()

        def decide(fleet_record: FleetRecord, _: list[MachineRecord]) -> FleetUpdate:
            return FleetUpdate([], *note_failure(fleet_record, self._fleet, failure, now))

        await self.fleet_state.commit_update(decide)

    async def _on_listed(self, machines: Sequence[Machine], asked_at: float) -> None:
        fleet_state = self.fleet_state
        is_first = not fleet_state.is_listed
        has_recovered = fleet_state.fleet_record.failure is not None
        changed = await fleet_state.apply_listing(machines, asked_at)
        await self._pool.ensure_reconcilers()
        if is_first:
            self._unfinished.add("first round")
            reconcilers = list(self._pool.reconcilers.values())
            self._supervise("first round", partial(self._run_first_round, reconcilers))
        listed = {machine.id for machine in machines}
        for machine_id, reconciler in self._pool.reconcilers.items():
            is_missing = machine_id not in listed
            if is_missing:
                reconciler.observer.needs_read = True  # one listing cannot prove it is gone
            if is_missing or machine_id in changed or (has_recovered and reconciler.record.block):
                reconciler.wake()
        fleet_state.on_changes()
        await fleet_state.take_orders()  # a fleet-wide order may have waited for this listing

    def _relist(self) -> None:
        """Have the fleet listed soon, ahead of its interval."""

        async def list_soon() -> None:
            pause = max(_RELIST_AFTER, self._listing_took * _RELIST_BACKOFF)
            await asyncio.sleep(min(pause, self._fleet.interval))
            self._unfinished.discard("relisting")
            await self.receive_listing(self._cloud.list([self._fleet]), monotonic())

        if "relisting" not in self._unfinished:
            self._unfinished.add("relisting")
            self._supervise("relisting", list_soon)

    async def _run_first_round(self, reconcilers: Sequence[MachineReconciler]) -> None:
        """Wait until each machine has been probed once, and then start the controllers."""
        ssh, queueing = self._fleet.ssh, len(reconcilers) // _HANDSHAKES_A_SECOND
        with suppress(TimeoutError):
            async with asyncio.timeout(queueing + ssh.connect_timeout + ssh.probe_timeout):
                for reconciler in reconcilers:
                    await reconciler.has_observed.wait()
        while not await self._try_to_end_first_round():
            self._finished("first round")
            await asyncio.sleep(self._fleet.interval)
        for reconciler in self._pool.reconcilers.values():
            if reconciler.record.is_unreachable and reconciler.record.unanswered_since:
                # Only now can the machine's silence be compared with its peers' answers.
                reconciler.observer.expire_probe()
            if reconciler.record.findings:
                reconciler.wake()
        self.fleet_state.on_changes = self._wake_controllers
        for controller, woken in self._controllers.items():
            self._unfinished.add(controller)
            name = f"following {type(controller).__name__}"
            self._supervise(name, partial(self._run_controller, controller, woken))
        self._finished("first round")

    async def _try_to_end_first_round(self) -> bool:
        with self._supervisor.contained("ending the first round"):
            await self.fleet_state.end_first_round()
        return self.fleet_state.first_round_at is not None

    async def _run_controller(self, controller: Controller, woken: asyncio.Event) -> None:
        while True:
            woken.clear()
            pause = None
            with self._supervisor.contained(type(controller).__name__):
                pause = await controller.run_once()
            if not woken.is_set():
                self._finished(controller)
            await wait_for_event(woken, self._fleet.interval if pause is None else pause)
            self._unfinished.add(controller)
            machines = len(self.fleet_state.records)
            await asyncio.sleep(max(_DEBOUNCE, machines * _DEBOUNCE_PER_MACHINE))

    def _wake_controllers(self) -> None:
        for controller, woken in self._controllers.items():
            if controller.runs_on_changes:
                self._unfinished.add(controller)
                woken.set()

    async def _follow_orders(self) -> None:
        while True:
            # The wait begins first, or an order given while the inbox is read would be missed.
            inbox_changed = asyncio.ensure_future(self._deps.store.inbox.wait_for_change())
            try:
                with self._supervisor.contained("orders"):
                    await self.fleet_state.take_orders()
                await inbox_changed
            finally:
                inbox_changed.cancel()

    def _on_orders(self) -> None:
        for machine_id, record in self.fleet_state.records.items():
            if record.order or record.approval or record.block or record.unready or record.cordon:
                self._pool.ensure_reconciler(machine_id).wake()
        if self._fleet.on_event:
            self._wake_event_hook()
        self.fleet_state.on_changes()

    async def _follow_events(self) -> None:
        while True:
            await wait_for_event(self._has_new_events, self._fleet.interval)
            self._has_new_events.clear()
            with self._supervisor.contained("event hook"):
                await self._event_hook.deliver()
            if not self._has_new_events.is_set():
                self._finished("event hook")

    def _wake_event_hook(self) -> None:
        self._unfinished.add("event hook")
        self._has_new_events.set()

    def _finished(self, task: object) -> None:
        self._unfinished.discard(task)
        self._on_progress()

    def _supervise(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        self._spawn(partial(self._supervisor.supervise, name, work))

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
        async def run() -> None:
            # A task inherits the log fields of the task that started it, which may name a machine.
            bind_contextvars(fleet=self._fleet.name, machine=None)
            try:
                await work()
            except Exception as error:  # not raised into the task group, so shutdown is orderly
                self._supervisor.report("an unsupervised task", error)
                self.lease.has_ended = True  # only reopening the fleet restarts that task

        return fence.spawn(self.lease, run(), self._tasks)

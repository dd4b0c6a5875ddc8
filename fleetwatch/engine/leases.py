"""Which fleets this process holds: taking its share, handing over, and getting back a lost one.

How a lease is kept and checked is the store's business: see `store.database.Leases`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress

from fleetwatch.clouds.protocol import Listing
from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies, OwnHost
from fleetwatch.engine.fleet_controller import FleetController
from fleetwatch.engine.supervisor import TaskSupervisor
from fleetwatch.model.events import Event
from fleetwatch.model.repair import BlockCode
from fleetwatch.model.replicas import Membership, Replica, ReplicaOffer
from fleetwatch.policy import replicas
from fleetwatch.store.database import LeaseHeld, StoreError, StoreUnreachable
from fleetwatch.util.aio import monotonic, wait_for_event
from fleetwatch.util.log import log

# After failing to open a fleet, a replica stops offering to take it for this many seconds.
_LEFT_TO_OTHERS = 30


class LeasedFleet:
    """Runs one fleet's controller for as long as this process holds the fleet's lease."""

    def __init__(
        self,
        controller: FleetController,
        own_host: OwnHost,
        supervisor: TaskSupervisor,
        review_interval: float,
        on_end: Callable[["LeasedFleet"], None],
    ) -> None:
        self.controller = controller
        self.fleet = controller.fleet_state.fleet
        self.was_lost = False
        self._own_host = own_host
        self._supervisor = supervisor
        self._review_interval = review_interval
        self._ending = asyncio.Event()
        self._listing_lock = asyncio.Lock()
        self.task = asyncio.create_task(self._run(on_end))

    @property
    def is_held(self) -> bool:
        return self.controller.lease.is_valid and not self._ending.is_set()

    def end(self, next_holder: Replica | None = None) -> None:
        """Have the fleet closed and its lease released, to that replica if one is given."""
        if not self._ending.is_set():
            self.controller.lease.next_holder = next_holder.id if next_holder else None
            self._ending.set()

    async def receive_listing(
        self, listings: Awaitable[Mapping[str, Listing]], asked_at: float
    ) -> None:
        """A listing starts reconcilers, so it is dropped once the fleet is being closed."""
        async with self._listing_lock:
            if self.is_held:
                await self.controller.receive_listing(listings, asked_at)

    async def _run(self, on_end: Callable[["LeasedFleet"], None]) -> None:
        try:
            async with self.controller.running():
                while self.is_held:
                    with self._supervisor.contained("handing over"):
                        if replica := self._replica_to_repair_our_machine():
                            self.end(replica)
                    await wait_for_event(self._ending, self._review_interval)
                self.was_lost = not self._ending.is_set()
                self.end()
                async with self._listing_lock:
                    pass  # wait for any listing in progress to finish starting reconcilers
        finally:
            on_end(self)

    def _replica_to_repair_our_machine(self) -> Replica | None:
        """A process never stops the machine that it runs on. It hands the fleet over instead."""
        own_host, records = self._own_host, self.controller.fleet_state.records.values()
        awaits_handover = own_host.membership and any(
            record.block and record.block.code is BlockCode.HANDOVER and own_host.is_on(record)
            for record in records
        )
        return own_host.next_replica(self.fleet.name, records) if awaits_handover else None


class LeaseManager:
    """Takes the leases that this process should hold, and runs a `LeasedFleet` for each."""

    def __init__(
        self,
        fleets: Sequence[Fleet],
        deps: Dependencies,
        own_host: OwnHost,
        open_fleet: Callable[[Fleet, TaskSupervisor], Awaitable[FleetController]],
        on_change: Callable[[Collection[Fleet]], None],  # called with the newly taken fleets
        *,
        wait_for_leases: bool,
        is_replica: bool,
    ) -> None:
        self.held: dict[str, LeasedFleet] = {}
        self.held_by_others: dict[str, str] = {}  # the holder's name, by fleet
        # Fleets whose lease ended, or could not be taken in a store outage, with no known holder.
        self.lost: set[str] = set()
        self.supervisors = {fleet.name: TaskSupervisor(fleet.name) for fleet in fleets}
        self.store_outage: str | None = None
        self._fleets = {fleet.name: fleet for fleet in fleets}
        self._deps = deps
        self._own_host = own_host
        self._leases = deps.store.leases
        self._open_fleet = open_fleet
        self._on_change = on_change
        self._wait_for_leases = wait_for_leases
        self._is_replica = is_replica
        self._withdrawn_until: dict[str, float] = {}

    async def run(self) -> None:
        while True:
            await asyncio.sleep(self._leases.pause)
            await self.review(self._fleets if self._wait_for_leases else self.lost)

    async def review(self, wanted: Collection[str]) -> None:
        """Try to take these fleets. A replica instead takes its share, or hands over an excess."""
        taken = []
        try:
            membership = await self._read_membership()
            wanted = replicas.fleets_to_hold(membership) if membership else set(wanted)
            for name, fleet in self._fleets.items():
                if name not in wanted:
                    if membership:
                        self._stop_waiting_for(name)
                elif name not in self.held and self._is_offered(name) and await self._take(fleet):
                    taken.append(fleet)
            if membership and not taken:
                self._rebalance(membership)
        except StoreError as error:
            self.lost |= set(wanted) - self.held.keys() - self.held_by_others.keys()
            if self.store_outage is None:
                log.error("%s Nothing is acted on until it is back.", error)
            self.store_outage, self._own_host.membership = str(error), None
        else:
            if self.store_outage is not None:
                log.warning("the database is back")
            self.store_outage = None
        self._on_change(taken)

    async def close(self) -> None:
        """Ask each fleet to end. Cancelling its task instead would not release its lease."""
        leased_fleets = list(self.held.values())
        for leased in leased_fleets:
            leased.end()
        await asyncio.gather(*(leased.task for leased in leased_fleets))
        with suppress(StoreError):
            await self._leases.leave()

    async def _read_membership(self) -> Membership | None:
        if self._is_replica:
            fleets = frozenset(filter(self._is_offered, self._fleets))
            offer = ReplicaOffer(self._deps.holder, fleets, self._own_host.identity)
            self._own_host.membership = await self._leases.join(offer)
        return self._own_host.membership

    def _is_offered(self, name: str) -> bool:
        return monotonic() >= self._withdrawn_until.get(name, 0)

    async def _take(self, fleet: Fleet) -> bool:
        name, supervisor = fleet.name, self.supervisors[fleet.name]
        # A store outage is not this fleet's error, so it is raised outside the supervisor.
        unreachable = None
        with supervisor.contained("lease"):
            try:
                controller = await self._open_fleet(fleet, supervisor)
            except LeaseHeld as holder:
                self._note_holder(name, str(holder))
            except StoreUnreachable as error:
                unreachable = error
            else:
                self.held[name] = LeasedFleet(
                    controller, self._own_host, supervisor, self._leases.pause, self._on_end
                )
                self._stop_waiting_for(name)
                if reason := controller.lease.takeover_reason:
                    event = Event("fleet.taken_over", name, reason=reason)
                    await controller.fleet_state.write_documents([], [event])
        if unreachable:
            raise unreachable
        if supervisor.is_failing("lease"):
            self.lost.discard(name)
            if self._own_host.membership and name not in self.held:
                self._withdrawn_until[name] = monotonic() + _LEFT_TO_OTHERS
        return name in self.held

    def _note_holder(self, name: str, holder: str) -> None:
        if holder == self._deps.holder and name in self.lost:
            return  # our own last lease, which is about to run out
        is_standby = self._wait_for_leases and not (
            self._deps.orders_only or self._own_host.membership
        )
        if is_standby and name not in self.held_by_others:
            log.warning("fleet %s: waiting for %s to release it", name, holder, fleet=name)
        self.held_by_others[name] = holder
        self.lost.discard(name)

    def _stop_waiting_for(self, name: str) -> None:
        self.held_by_others.pop(name, None)
        self.lost.discard(name)

    def _rebalance(self, membership: Membership) -> None:
        """Hand one fleet to a less loaded replica, choosing the one that is cheapest to move."""
        if not all(leased.is_held for leased in self.held.values()):
            return
        for leased in sorted(self.held.values(), key=_handover_cost):
            records = leased.controller.fleet_state.records.values()
            if replica := replicas.less_loaded_replica(membership, leased.fleet.name, records):
                leased.end(replica)
                return

    def _on_end(self, leased: LeasedFleet) -> None:
        name = leased.fleet.name
        del self.held[name]
        self.supervisors[name].clear_all()
        if leased.was_lost:
            self.lost.add(name)
            log.warning(
                "fleet %s: its lease has ended, so this process has stopped acting",
                name,
                fleet=name,
            )
        self._on_change(())


def _handover_cost(leased: LeasedFleet) -> tuple[int, int]:
    """A sort key: the number of repairs under way, then the number of machines."""
    records = leased.controller.fleet_state.records.values()
    return sum(record.repair is not None for record in records), len(records)

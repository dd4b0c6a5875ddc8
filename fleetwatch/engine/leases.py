"""Which fleets this process holds: taking its share, handing over, and getting back a lost one."""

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

# PART tenure
# One fleet, from taking its lease to letting go of it.


class LeasedFleet:
    def __init__(
        self,
        watch: FleetController,
        seat: OwnHost,
        supervisor: TaskSupervisor,
        pause: float,
        on_end: Callable[["LeasedFleet"], None],
    ) -> None:
        self.watch, self.fleet = watch, watch.fleet_state.fleet
        self.was_lost = False
        self._seat, self._supervisor, self._pause = seat, supervisor, pause
        self._ending = asyncio.Event()
        self._taking = asyncio.Lock()
        self.task = asyncio.create_task(self._hold(on_end))

    @property
    def stands(self) -> bool:
        return self.watch.lease.stands and not self._ending.is_set()

    def end(self, heir: Replica | None = None) -> None:
        if not self._ending.is_set():
            self.watch.lease.heir = heir.id if heir else None
            self._ending.set()

    async def take(self, listings: Awaitable[Mapping[str, Listing]], asked_at: float) -> None:
        """A listing starts watchers, so none may be taken once they are being closed."""
        async with self._taking:
            if self.stands:
                await self.watch.take(listings, asked_at)

    async def _hold(self, on_end: Callable[["LeasedFleet"], None]) -> None:
        try:
            async with self.watch.running():
                while self.stands:
                    with self._supervisor.contained("handing over"):
                        if heir := self._heir_for_our_machine():
                            self.end(heir)
                    await wait_for_event(self._ending, self._pause)
                self.was_lost = not self._ending.is_set()
                self.end()
                async with self._taking:
                    pass  # a listing that was being taken has now started its watchers
        finally:
            on_end(self)

    def _heir_for_our_machine(self) -> Replica | None:
        seat, records = self._seat, self.watch.fleet_state.records.values()
        waits = seat.roster and any(
            each.block and each.block.code is BlockCode.HANDOVER and seat.is_on(each)
            for each in records
        )
        return seat.heir(self.fleet.name, records) if waits else None


# PART holdings

_LEFT_TO_OTHERS = 30  # seconds, for a fleet that we could not open


class LeaseManager:
    def __init__(
        self,
        fleets: Sequence[Fleet],
        deps: Dependencies,
        seat: OwnHost,
        open_watch: Callable[[Fleet, TaskSupervisor], Awaitable[FleetController]],
        on_change: Callable[[Collection[Fleet]], None],  # given those that were just taken
        *,
        waits: bool,
        is_replica: bool,
    ) -> None:
        self.tenures: dict[str, LeasedFleet] = {}
        self.held_by: dict[str, str] = {}
        self.supervisor = {fleet.name: TaskSupervisor(fleet.name) for fleet in fleets}
        self.lost: set[str] = set()  # and not known to have passed to another
        self.outage: str | None = None
        self._fleets = {fleet.name: fleet for fleet in fleets}
        self._deps, self._seat, self._leases = deps, seat, deps.store.leases
        self._open_watch, self._on_change = open_watch, on_change
        self._waits, self._is_replica = waits, is_replica
        self._withdrawn_until: dict[str, float] = {}

    async def keep(self) -> None:
        while True:
            await asyncio.sleep(self._leases.pause)
            await self.review(self._fleets if self._waits else self.lost)

    async def review(self, wanted: Collection[str]) -> None:
        taken = []
        try:
            roster = await self._read_roster()
            wanted = replicas.fleets_to_hold(roster) if roster else set(wanted)
            for name, fleet in self._fleets.items():
                if name not in wanted:
                    if roster:
                        self._leave_to_others(name)
                elif (
                    name not in self.tenures and self._is_offered(name) and await self._take(fleet)
                ):
                    taken.append(fleet)
            if roster and not taken:
                self._even_out(roster)
        except StoreError as error:
            self.lost |= set(wanted) - self.tenures.keys() - self.held_by.keys()
            if self.outage is None:
                log.error("%s Nothing is acted on until it is back.", error)
            self.outage, self._seat.roster = str(error), None
        else:
            if self.outage is not None:
                log.warning("the database is back")
            self.outage = None
        self._on_change(taken)

    async def close(self) -> None:
        """Each is asked to end, since a cancelled one would not release its lease."""
        tenures = list(self.tenures.values())
        for tenure in tenures:
            tenure.end()
        await asyncio.gather(*(tenure.task for tenure in tenures))
        with suppress(StoreError):
            await self._leases.leave()

    async def _read_roster(self) -> Membership | None:
        if self._is_replica:
            fleets = frozenset(filter(self._is_offered, self._fleets))
            offer = ReplicaOffer(self._deps.holder, fleets, self._seat.host)
            self._seat.roster = await self._leases.roster(offer)
        return self._seat.roster

    def _is_offered(self, name: str) -> bool:
        return monotonic() >= self._withdrawn_until.get(name, 0)

    async def _take(self, fleet: Fleet) -> bool:
        name, supervisor, away = fleet.name, self.supervisor[fleet.name], None
        with supervisor.contained("lease"):
            try:
                watch = await self._open_watch(fleet, supervisor)
            except LeaseHeld as holder:
                self._note_holder(name, str(holder))
            except StoreUnreachable as error:
                away = error
            else:
                self.tenures[name] = LeasedFleet(
                    watch, self._seat, supervisor, self._leases.pause, self._ended
                )
                self._leave_to_others(name)
                if reason := watch.lease.succession:
                    await watch.fleet_state.write_documents(
                        [], [Event("fleet.taken_over", name, reason=reason)]
                    )
        if away:
            raise away
        if "lease" in supervisor:
            self.lost.discard(name)
            if self._seat.roster and name not in self.tenures:
                self._withdrawn_until[name] = monotonic() + _LEFT_TO_OTHERS
        return name in self.tenures

    def _note_holder(self, name: str, holder: str) -> None:
        if holder == self._deps.holder and name in self.lost:
            return  # our own last lease, which is about to run out
        stands_by = self._waits and not (self._deps.orders_only or self._seat.roster)
        if stands_by and name not in self.held_by:
            log.warning("fleet %s: waiting for %s to let go of it", name, holder, fleet=name)
        self.held_by[name] = holder
        self.lost.discard(name)

    def _leave_to_others(self, name: str) -> None:
        self.held_by.pop(name, None)
        self.lost.discard(name)

    def _even_out(self, roster: Membership) -> None:
        """One fleet at a time, and the one with the least going on."""
        if not all(tenure.stands for tenure in self.tenures.values()):
            return
        for tenure in sorted(self.tenures.values(), key=_upheaval):
            records = tenure.watch.fleet_state.records.values()
            if taker := replicas.less_loaded_replica(roster, tenure.fleet.name, records):
                tenure.end(taker)
                return

    def _ended(self, tenure: LeasedFleet) -> None:
        name = tenure.fleet.name
        del self.tenures[name]
        self.supervisor[name].clear_all()
        if tenure.was_lost:
            self.lost.add(name)
            log.warning(
                "fleet %s: its lease has ended, so this process has stopped acting",
                name,
                fleet=name,
            )
        self._on_change(())


def _upheaval(tenure: LeasedFleet) -> tuple[int, int]:
    records = tenure.watch.fleet_state.records.values()
    return sum(record.repair is not None for record in records), len(records)

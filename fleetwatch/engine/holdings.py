"""Which fleets this process holds: taking its share, handing over, and getting back a lost one."""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import suppress

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.faults import Faults
from fleetwatch.engine.fleet import FleetWatch
from fleetwatch.engine.seat import Seat
from fleetwatch.engine.tenure import Tenure
from fleetwatch.engine.world import World, monotonic
from fleetwatch.model.event import Event
from fleetwatch.model.replica import Offer, Roster
from fleetwatch.policy import placement
from fleetwatch.store.errors import StoreAway, StoreError
from fleetwatch.store.leases import LeaseHeld
from fleetwatch.util.log import log

_LEFT_TO_OTHERS = 30  # seconds, for a fleet that we could not open


class Holdings:
    def __init__(
        self,
        fleets: Sequence[Fleet],
        world: World,
        seat: Seat,
        open_watch: Callable[[Fleet, Faults], Awaitable[FleetWatch]],
        on_change: Callable[[Collection[Fleet]], None],  # given those that were just taken
        *,
        waits: bool,
        is_replica: bool,
    ) -> None:
        self.tenures: dict[str, Tenure] = {}
        self.held_by: dict[str, str] = {}
        self.faults = {fleet.name: Faults(fleet.name) for fleet in fleets}
        self.lost: set[str] = set()  # and not known to have passed to another
        self.outage: str | None = None
        self._fleets = {fleet.name: fleet for fleet in fleets}
        self._world, self._seat, self._leases = world, seat, world.store.leases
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
            wanted = placement.share(roster) if roster else set(wanted)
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

    async def _read_roster(self) -> Roster | None:
        if self._is_replica:
            fleets = frozenset(filter(self._is_offered, self._fleets))
            offer = Offer(self._world.holder, fleets, self._seat.host)
            self._seat.roster = await self._leases.roster(offer)
        return self._seat.roster

    def _is_offered(self, name: str) -> bool:
        return monotonic() >= self._withdrawn_until.get(name, 0)

    async def _take(self, fleet: Fleet) -> bool:
        name, faults, away = fleet.name, self.faults[fleet.name], None
        with faults.contained("lease"):
            try:
                watch = await self._open_watch(fleet, faults)
            except LeaseHeld as holder:
                self._note_holder(name, str(holder))
            except StoreAway as error:
                away = error
            else:
                self.tenures[name] = Tenure(
                    watch, self._seat, faults, self._leases.pause, self._ended
                )
                self._leave_to_others(name)
                if reason := watch.lease.succession:
                    await watch.arbiter.file([], [Event("fleet.taken_over", name, reason=reason)])
        if away:
            raise away
        if "lease" in faults:
            self.lost.discard(name)
            if self._seat.roster and name not in self.tenures:
                self._withdrawn_until[name] = monotonic() + _LEFT_TO_OTHERS
        return name in self.tenures

    def _note_holder(self, name: str, holder: str) -> None:
        if holder == self._world.holder and name in self.lost:
            return  # our own last lease, which is about to run out
        stands_by = self._waits and not (self._world.orders_only or self._seat.roster)
        if stands_by and name not in self.held_by:
            log.warning("fleet %s: waiting for %s to let go of it", name, holder, fleet=name)
        self.held_by[name] = holder
        self.lost.discard(name)

    def _leave_to_others(self, name: str) -> None:
        self.held_by.pop(name, None)
        self.lost.discard(name)

    def _even_out(self, roster: Roster) -> None:
        """One fleet at a time, and the one with the least going on."""
        if not all(tenure.stands for tenure in self.tenures.values()):
            return
        for tenure in sorted(self.tenures.values(), key=_upheaval):
            records = tenure.watch.arbiter.records.values()
            if taker := placement.lighter(roster, tenure.fleet.name, records):
                tenure.end(taker)
                return

    def _ended(self, tenure: Tenure) -> None:
        name = tenure.fleet.name
        del self.tenures[name]
        self.faults[name].clear_all()
        if tenure.was_lost:
            self.lost.add(name)
            log.warning(
                "fleet %s: its lease has ended, so this process has stopped acting",
                name,
                fleet=name,
            )
        self._on_change(())


def _upheaval(tenure: Tenure) -> tuple[int, int]:
    records = tenure.watch.arbiter.records.values()
    return sum(record.repair is not None for record in records), len(records)

"""One fleet, from taking its lease to letting go of it."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping

from fleetwatch.clouds.protocol import Listing
from fleetwatch.engine.faults import Faults
from fleetwatch.engine.fleet import FleetWatch
from fleetwatch.engine.seat import Seat
from fleetwatch.engine.world import wait_for
from fleetwatch.model.block import BlockCode
from fleetwatch.model.replica import Replica


class Tenure:
    def __init__(
        self,
        watch: FleetWatch,
        seat: Seat,
        faults: Faults,
        pause: float,
        on_end: Callable[["Tenure"], None],
    ) -> None:
        self.watch, self.fleet = watch, watch.arbiter.fleet
        self.was_lost = False
        self._seat, self._faults, self._pause = seat, faults, pause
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

    async def _hold(self, on_end: Callable[["Tenure"], None]) -> None:
        try:
            async with self.watch.running():
                while self.stands:
                    with self._faults.contained("handing over"):
                        if heir := self._heir_for_our_machine():
                            self.end(heir)
                    await wait_for(self._ending, self._pause)
                self.was_lost = not self._ending.is_set()
                self.end()
                async with self._taking:
                    pass  # a listing that was being taken has now started its watchers
        finally:
            on_end(self)

    def _heir_for_our_machine(self) -> Replica | None:
        seat, records = self._seat, self.watch.arbiter.records.values()
        waits = seat.roster and any(
            each.block and each.block.code is BlockCode.HANDOVER and seat.is_on(each)
            for each in records
        )
        return seat.heir(self.fleet.name, records) if waits else None

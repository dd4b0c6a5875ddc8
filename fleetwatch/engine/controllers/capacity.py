"""Bring forward the starts that wait for capacity, when `policy.capacity` says to."""

import math

from fleetwatch.engine.controllers.base import Controller
from fleetwatch.engine.fleet_state import FleetUpdate
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import capacity
from fleetwatch.policy.disruption_budget import AWAITING_CAPACITY


class CapacityController(Controller):
    """Ends the back-off of starts that may now find capacity. Their reconcilers make the calls."""

    runs_on_changes = True

    async def run_once(self) -> float | None:
        if not self.fleet_state.counts[AWAITING_CAPACITY]:
            return None
        # A sweep ends once no start is under way, which taking turns would prevent.
        is_daemon, next_at = self.deps.tripwire is not None, math.inf

        def decide(_: FleetRecord, records: list[MachineRecord]) -> FleetUpdate:
            nonlocal next_at
            changes, next_at = capacity.retry_early(records, self.deps.now(), take_turns=is_daemon)
            return FleetUpdate(changes)

        self.context.reprobe(await self.fleet_state.commit_update(decide))
        return min(next_at - self.deps.now(), self.fleet.interval)

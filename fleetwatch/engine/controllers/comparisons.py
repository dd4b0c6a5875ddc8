"""Compare a fleet's machines with each other and with their past."""

from fleetwatch.engine.controllers.base import Controller
from fleetwatch.engine.fleet_state import FleetUpdate
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import faults, slow_gpus


class ComparisonController(Controller):
    """Each interval, has policy look for slow GPUs and repeat offenders. It reads only memory."""

    @property
    def is_wanted(self) -> bool:
        return super().is_wanted and not self.fleet.by_api_alone

    async def run_once(self) -> None:
        await self.fleet_state.commit_update(self._mark_offenders)
        self.context.reprobe(await self.fleet_state.commit_update(self._compare_clocks))

    def _mark_offenders(self, _: FleetRecord, records: list[MachineRecord]) -> FleetUpdate:
        offenders = faults.find_offenders(self.fleet_state.faults.values(), self.deps.now())
        return FleetUpdate(list(faults.mark_offenders(records, offenders)))

    def _compare_clocks(self, _: FleetRecord, records: list[MachineRecord]) -> FleetUpdate:
        return FleetUpdate(list(slow_gpus.compare(records, self.fleet_state.clocks)))

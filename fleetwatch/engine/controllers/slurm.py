"""Read Slurm's nodes, and keep each machine's record up to date with its own."""

from fleetwatch.engine.controllers.base import Controller
from fleetwatch.engine.fleet_state import FleetUpdate
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import slurm


class SlurmController(Controller):
    """Reads all nodes in one call each interval, and has `policy.slurm` match them to machines."""

    @property
    def is_wanted(self) -> bool:
        return self.fleet.slurm is not None  # an order needs its machine's node too

    async def run_once(self) -> None:
        fleet_state = self.fleet_state
        before = dict(fleet_state.records)
        nodes = await self.deps.commands.read_slurm(self.fleet)

        def is_current(record: MachineRecord) -> bool:
            """A hook that ran during the reading may have changed the node since."""
            earlier = before.get(record.machine.id, record)
            return (earlier.slurm, earlier.cordon) == (record.slurm, record.cordon)

        def decide(fleet_record: FleetRecord, records: list[MachineRecord]) -> FleetUpdate:
            if isinstance(nodes, str):
                return FleetUpdate([], *slurm.note_reading(fleet_record, self.fleet.name, nodes))
            changes = slurm.apply_nodes(records, nodes, fleet_state.fleet_situation())
            return FleetUpdate(
                [new for old, new in zip(records, changes, strict=True) if is_current(old)],
                *slurm.note_reading(fleet_record, self.fleet.name, None),
            )

        changed = await fleet_state.commit_update(decide)
        is_first, fleet_state.peers.was_slurm_asked = not fleet_state.peers.was_slurm_asked, True
        self.context.reprobe(
            [
                machine_id
                for machine_id, record in fleet_state.records.items()
                if is_first or machine_id in changed
                if record.faults or record.cordon or record.outage or record.order
            ]
        )

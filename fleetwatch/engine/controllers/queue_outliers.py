"""Read the queue's counts, to find a worker that fails fast."""

from dataclasses import replace

from fleetwatch.engine.controllers.base import Controller
from fleetwatch.engine.fleet_state import FleetUpdate
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import queue_outliers


class QueueController(Controller):
    """Reads the queue's counts each interval, and has `policy.queue_outliers` judge them."""

    @property
    def is_wanted(self) -> bool:
        return super().is_wanted and self.fleet.queue is not None

    async def run_once(self) -> None:
        queue, name = self.fleet.queue, self.fleet.name
        assert queue
        counts = await self.deps.commands.read_queue(queue)

        def decide(fleet_record: FleetRecord, records: list[MachineRecord]) -> FleetUpdate:
            if isinstance(counts, str):
                changes, work, events = queue_outliers.note_unreadable(
                    counts, records, fleet_record.work, name
                )
            else:
                changes, work, events = queue_outliers.apply_counts(
                    counts, records, fleet_record.work, queue, name, self.deps.now()
                )
            return FleetUpdate(changes, replace(fleet_record, work=work), events)

        self.context.reprobe(await self.fleet_state.commit_update(decide))

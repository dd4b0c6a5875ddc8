"""Read the queue's counts, to find a worker that fails fast."""

from dataclasses import replace

from fleetwatch.engine.arbiter import Update
from fleetwatch.engine.errands.errand import Errand
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.record import Record
from fleetwatch.policy import work


class QueueReader(Errand):
    @property
    def is_wanted(self) -> bool:
        return super().is_wanted and self.fleet.queue is not None

    async def turn(self) -> None:
        queue, name = self.fleet.queue, self.fleet.name
        assert queue
        counts = await self.world.commands.read_queue(queue)

        def decide(state: FleetRecord, records: list[Record]) -> Update:
            if isinstance(counts, str):
                changes, tallies, events = work.unreadable(counts, records, state.work, name)
            else:
                changes, tallies, events = work.counted(
                    counts, records, state.work, queue, name, self.world.now()
                )
            return Update(changes, replace(state, work=tallies), events)

        self.post.reprobe(await self.arbiter.update(decide))

"""Read the serial console of each boot that offers no SSH."""

from functools import partial

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.controllers.base import Controller
from fleetwatch.model.consoles import SerialConsole
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import consoles
from fleetwatch.util.aio import gather_or_cancel
from fleetwatch.util.redaction import known_secrets

_READS_AT_ONCE = 4


class ConsoleController(Controller):
    """Reads each silent boot's console once, shortly before that boot's time is up."""

    runs_on_changes = True

    @property
    def is_wanted(self) -> bool:
        return super().is_wanted and self.context.cloud.console_source is not None

    async def run_once(self) -> float | None:
        now = self.deps.now()
        waits = [
            (due_at - now, record)
            for record in self.fleet_state.records.values()
            if (due_at := consoles.read_due_at(record, self.fleet)) is not None
        ]
        due = [record for wait, record in waits if wait <= 0]
        await gather_or_cancel(map(self._read, due[:_READS_AT_ONCE]))
        return min([self.fleet.interval, *(max(wait, 0) for wait, _ in waits)])

    async def _read(self, record: MachineRecord) -> None:
        source, machine = self.context.cloud.console_source, record.machine
        assert source
        assert record.unanswered_since is not None
        try:
            output = await source.console(machine)
        except CloudError:  # the right is optional, and Azure's boot diagnostics may be off
            output = ""
        console = SerialConsole(record.unanswered_since, consoles.end_of(output, known_secrets()))
        if machine.id in self.fleet_state.records:
            note = partial(consoles.note_reading, console=console)
            await self.fleet_state.commit_decision(machine.id, note)

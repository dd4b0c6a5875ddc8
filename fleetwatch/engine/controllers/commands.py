"""Follow up the user's `move`, `reboot` and `replace` commands that outlived their caller."""

from fleetwatch.engine.controllers.base import Controller, ControllerContext
from fleetwatch.engine.fleet_state import FleetUpdate
from fleetwatch.model.alarms import CUT_SHORT, Alarm, AlarmCause
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.events import Event
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action
from fleetwatch.model.repair import CallState, RepairStep
from fleetwatch.model.vacancies import VACANCIES, Vacancy
from fleetwatch.policy import vacancies
from fleetwatch.shell.runner import COMMAND_ACTIONS, command_failure
from fleetwatch.shell.supervisor import CommandRun

_PAUSE_WHILE_RUNNING = 1.0


class CommandController(Controller):
    """Logs how each such command ended, and raises an alarm for one that was cut short."""

    runs_on_changes = True

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._alarms: dict[str, Alarm] | None = None  # as stored

    @property
    def is_wanted(self) -> bool:
        has_commands = self.fleet.acts_by_command or bool(self.fleet.command_for(Hook.REPLACE))
        return self.deps.runner is not None and has_commands

    @property
    def problems(self) -> list[str]:
        return [alarm.message for alarm in (self._alarms or {}).values()]

    async def run_once(self) -> float | None:
        runner, records = self.deps.runner, self.fleet_state.records
        assert runner
        polled = self._being_polled()
        runs = [
            run
            for run in await runner.unawaited()
            if run.fleet == self.fleet.name or run.machine_id in records
        ]
        polled |= self._being_polled()  # a poll may have begun or ended while they were read
        alarms = {}
        for run in runs:
            if run.result is None or run.machine_id in polled:
                continue
            if not run.is_reported:
                await self._report(run)
                await runner.collect(run.id)
            if run.was_cut_short and self._is_unwell(run):
                message = f"{run.machine} may have been left off: {run.describe()}"
                alarms[run.machine_id] = Alarm(self.fleet.name, AlarmCause.COMMAND, message)
            else:
                await runner.forget(run)
        await self._store_alarms(alarms)
        return _PAUSE_WHILE_RUNNING if any(run.result is None for run in runs) else None

    def _being_polled(self) -> set[str]:
        """The machines whose own reconcilers will collect their commands."""
        return {
            machine_id
            for machine_id, record in self.fleet_state.records.items()
            if record.repair and record.repair.step in (RepairStep.REBOOT, RepairStep.REDEPLOY)
        }

    def _is_unwell(self, run: CommandRun) -> bool:
        record = self.fleet_state.records.get(run.machine_id)
        # A vacancy reports its own failure.
        if record is None or record.departed or run.key == Hook.REPLACE:
            return False
        return record.repair is not None or not record.is_fit

    async def _report(self, run: CommandRun) -> None:
        await self.fleet_state.commit_update(lambda *_: self._outcome(run))
        if run.key == Hook.REPLACE:
            self.context.relist()

    def _outcome(self, run: CommandRun) -> FleetUpdate:
        assert run.result
        failure = None if run.result.succeeded else command_failure(run)
        vacancy = self._vacancy_awaiting(run)
        if vacancy:
            if failure is None:
                vacancy, events = vacancies.note_accepted(vacancy, None, self.fleet)
            else:
                kind = ErrorKind.UNCERTAIN if run.was_cut_short else ErrorKind.REFUSED
                failure = CloudFailure(kind, failure.code, failure.message)
                now, jitter = self.deps.now(), self.deps.random.random()
                vacancy, events = vacancies.note_failed(vacancy, failure, self.fleet, now, jitter)
            return FleetUpdate(events=events, writes=[VACANCIES.put(vacancy.key, vacancy)])
        event = Event(
            "action.failed" if failure else "action.succeeded",
            self.fleet.name,
            run.machine,
            run.machine_id,
            self.fleet.cloud,
            action=COMMAND_ACTIONS.get(run.key, Action.LAUNCH),
            code=failure.kind if failure else None,
            reason=run.describe(),
        )
        return FleetUpdate(events=[event])

    def _vacancy_awaiting(self, run: CommandRun) -> Vacancy | None:
        if run.key == Hook.REPLACE:
            for vacancy in self.fleet_state.vacancies.values():
                is_its_own = (vacancy.machine_id or vacancy.name) == run.machine_id
                if is_its_own and vacancy.call is CallState.SENT:
                    return vacancy
        return None

    async def _store_alarms(self, alarms: dict[str, Alarm]) -> None:
        if self._alarms is None:
            self._alarms = await self.deps.store.documents(self.fleet.name, CUT_SHORT)
        if alarms != self._alarms:
            writes = [CUT_SHORT.drop(key) for key in self._alarms if key not in alarms]
            writes += [CUT_SHORT.put(key, alarm) for key, alarm in alarms.items()]
            await self.fleet_state.write_documents(writes)
            self._alarms = alarms

"""Follow up the user's commands that outlived whoever began them, and show those cut short."""

from fleetwatch.engine.arbiter import Update
from fleetwatch.engine.errands.errand import Errand, Post
from fleetwatch.model.alarm import CUT_SHORT, Alarm, Cause
from fleetwatch.model.event import Event
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.repair import Call, Step
from fleetwatch.model.vacancy import VACANCIES
from fleetwatch.policy import launch_calls
from fleetwatch.shell.actions import ACTIONS, failure_of
from fleetwatch.shell.runs import Run

_WHILE_RUNNING = 1.0


class CommandTracker(Errand):
    heeds_news = True

    def __init__(self, post: Post) -> None:
        super().__init__(post)
        self._alarms: dict[str, Alarm] | None = None  # as stored

    @property
    def is_wanted(self) -> bool:
        has_commands = self.fleet.acts_by_command or bool(self.fleet.command_for(Hook.REPLACE))
        return self.world.runner is not None and has_commands

    @property
    def concerns(self) -> list[str]:
        return [alarm.message for alarm in (self._alarms or {}).values()]

    async def turn(self) -> float | None:
        runner, records = self.world.runner, self.arbiter.records
        assert runner
        polled = self._being_polled()
        runs = [
            run
            for run in await runner.unattended()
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
                message = f"{run.machine} may have been left off: {run.told()}"
                alarms[run.machine_id] = Alarm(self.fleet.name, Cause.COMMAND, message)
            else:
                await runner.forget(run)
        await self._store(alarms)
        return _WHILE_RUNNING if any(run.result is None for run in runs) else None

    def _being_polled(self) -> set[str]:
        return {
            machine_id
            for machine_id, record in self.arbiter.records.items()
            if record.repair and record.repair.step in (Step.REBOOT, Step.REDEPLOY)
        }

    def _is_unwell(self, run: Run) -> bool:
        record = self.arbiter.records.get(run.machine_id)
        if record is None or record.departed or run.key == Hook.REPLACE:  # a vacancy says so itself
            return False
        return record.repair is not None or not record.is_fit

    async def _report(self, run: Run) -> None:
        await self.arbiter.update(lambda *_: self._outcome(run))
        if run.key == Hook.REPLACE:
            self.post.relist()

    def _outcome(self, run: Run) -> Update:
        assert run.result
        failure = None if run.result.succeeded else failure_of(run)
        for vacancy in self.arbiter.vacancies.values() if run.key == Hook.REPLACE else ():
            if (vacancy.machine_id or vacancy.name) == run.machine_id and vacancy.call is Call.SENT:
                if failure is None:
                    vacancy, events = launch_calls.accepted(vacancy, None, self.fleet)
                else:
                    kind = Trouble.UNCERTAIN if run.was_cut_short else Trouble.REFUSED
                    vacancy, events = launch_calls.failed(
                        vacancy,
                        Failure(kind, failure.code, failure.message),
                        self.fleet,
                        self.world.now(),
                        self.world.random.random(),
                    )
                return Update(events=events, filings=[VACANCIES.put(vacancy.key, vacancy)])
        event = Event(
            "action.failed" if failure else "action.succeeded",
            self.fleet.name,
            run.machine,
            run.machine_id,
            self.fleet.cloud,
            action=ACTIONS.get(run.key, Action.LAUNCH),
            code=failure.kind if failure else None,
            reason=run.told(),
        )
        return Update(events=[event])

    async def _store(self, alarms: dict[str, Alarm]) -> None:
        if self._alarms is None:
            self._alarms = await self.world.store.papers(self.fleet.name, CUT_SHORT)
        if alarms != self._alarms:
            filings = [CUT_SHORT.drop(key) for key in self._alarms if key not in alarms]
            filings += [CUT_SHORT.put(key, alarm) for key, alarm in alarms.items()]
            await self.arbiter.file(filings)
            self._alarms = alarms

"""Fill a fleet's vacancies, by a launch or by the user's `replace` command."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.controllers.base import Controller, ControllerContext
from fleetwatch.engine.fleet_state import FleetUpdate
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.events import Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.model.vacancies import VACANCIES, Vacancy, VacancyCause
from fleetwatch.policy import storms, vacancies
from fleetwatch.policy.situation import Situation

_AT_ONCE = 16
_VETO = Block(BlockCode.RESTART_IF, "restart_if said no")


class VacancyController(Controller):
    runs_on_changes = True

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._vetoed_at = -math.inf

    @property
    def is_wanted(self) -> bool:
        # Even a process that serves an order: `repair` can give a machine up.
        return bool(
            self.fleet.allow_replace or self.fleet.fills_vacancies or self.fleet_state.vacancies
        )

    @property
    def is_under_way(self) -> bool:
        return self._has_listing and any(
            vacancies.is_being_filled(each, self._situation(each)) for each in self._ours
        )

    @property
    def problems(self) -> list[str]:
        return [
            said
            for each in self._ours
            if (said := vacancies.vacancy_problem(each, self._situation(each)))
        ]

    async def run_once(self) -> float | None:
        if not self._has_listing:
            return None
        self.context.reprobe(await self.fleet_state.update(self._keep_books))
        due = [each for each in self._ours if vacancies.is_launch_due(each, self._situation(each))]
        free = [each for each in due if not vacancies.launch_block(each, self._situation(each))]
        vetoed = (
            any(each.loss is not VacancyCause.REPLACED for each in free) and await self._is_vetoed()
        )
        sent: list[Vacancy] = []
        if due:
            await self.fleet_state.take_orders()  # a person wins
            await self.fleet_state.update(lambda *_: self._intend(vetoed, sent))
        await asyncio.gather(*map(self._fill, sent))
        now = self.deps.now()
        waits = [each.retry_at - now for each in self._ours if each.retry_at > now]
        return 0 if sent else min([self.fleet.interval, *waits])

    @property
    def _has_listing(self) -> bool:
        return self.fleet_state.listed and not self.fleet_state.fleet_record.failure

    @property
    def _ours(self) -> list[Vacancy]:
        """Those that are still empty, and that this process may fill."""
        return [
            each
            for each in self.fleet_state.vacancies.values()
            if each.successor not in self.fleet_state.records
            and (each.loss is VacancyCause.REPLACED or not self.deps.orders_only)
        ]

    def _situation(self, vacancy: Vacancy) -> Situation:
        situation = replace(self.fleet_state.fleet_situation(), orders_only=False)
        if self.fleet.launches:
            return replace(situation, machine=vacancies.expected_machine(vacancy, self.fleet))
        return situation

    def _keep_books(self, fleet_record: FleetRecord, records: list[MachineRecord]) -> FleetUpdate:
        fleet_state, now = self.fleet_state, self.deps.now()
        books = vacancies.review_vacancies(
            fleet_state.vacancies, records, fleet_state.strangers, self.fleet, now
        )
        fleet_record, events = storms.after_replacements(
            fleet_record, self.fleet.name, fleet_state.counts, books.trials, now
        )
        writes = [VACANCIES.drop(key) for key in fleet_state.vacancies if key not in books.open]
        writes += [
            VACANCIES.put(key, vacancy)
            for key, vacancy in books.open.items()
            if vacancy != fleet_state.vacancies.get(key)
        ]
        return FleetUpdate(books.changes, fleet_record, events, writes)

    async def _is_vetoed(self) -> bool:
        if not self.fleet.restart_if:
            return False
        if self.deps.now() < self._vetoed_at + self.fleet.interval:
            return True
        result = await self.deps.commands.run_hook(Hook.RESTART_IF, self.fleet, None, {})
        self._vetoed_at = -math.inf if result.succeeded else self.deps.now()
        return not result.succeeded

    def _intend(self, vetoed: bool, sent: list[Vacancy]) -> FleetUpdate:
        events: list[Event] = []
        writes = []
        for before in self._ours:
            situation = self._situation(before)
            if not vacancies.is_launch_due(before, situation) or len(sent) >= _AT_ONCE:
                continue
            veto = _VETO if vetoed and before.loss is not VacancyCause.REPLACED else None
            if obstacle := vacancies.launch_block(before, situation) or veto:
                vacancy, said = vacancies.note_blocked(before, obstacle, self.fleet)
            else:
                vacancy, said = vacancies.begin_launch(before, situation)
                sent.append(vacancy)
            events += said
            writes += [VACANCIES.put(vacancy.key, vacancy)] if vacancy != before else []
        return FleetUpdate(events=events, writes=writes)

    async def _fill(self, vacancy: Vacancy) -> None:
        answer = await (self._launch(vacancy) if self.fleet.launches else self._command(vacancy))
        outcome: Callable[[Vacancy], vacancies._WithEvents]
        if isinstance(answer, CloudFailure):
            now, jitter = self.deps.now(), self.deps.random.random()
            outcome = partial(
                vacancies.note_failed, failure=answer, fleet=self.fleet, now=now, jitter=jitter
            )
        else:
            outcome = partial(vacancies.note_accepted, successor=answer, fleet=self.fleet)

        def record(*_: object) -> FleetUpdate:
            after, events = outcome(self.fleet_state.vacancies[vacancy.key])
            return FleetUpdate(events=events, writes=[VACANCIES.put(after.key, after)])

        await self.fleet_state.update(record)
        if not isinstance(answer, CloudFailure):
            self.context.relist()

    async def _launch(self, vacancy: Vacancy) -> str | CloudFailure:
        try:
            return await self.context.cloud.launch(vacancies.launch_request(vacancy, self.fleet))
        except CloudError as error:
            return error.failure

    async def _command(self, vacancy: Vacancy) -> CloudFailure | None:
        facts = {"machine": vacancy.name, "machine_id": vacancy.machine_id, "code": vacancy.loss}
        result = await self.deps.commands.run_hook(Hook.REPLACE, self.fleet, None, facts)
        if result.succeeded:
            return None
        # One that was cut short may have made a machine.
        kind = ErrorKind.UNCERTAIN if result.status is None else ErrorKind.REFUSED
        return CloudFailure(kind, f"Exit{result.status}", result.describe("the replace command"))

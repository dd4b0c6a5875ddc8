"""Fill a fleet's vacancies, by a launch or by the user's `replace` command."""

import asyncio
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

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

_LAUNCHES_AT_ONCE = 16
_VETO = Block(BlockCode.RESTART_IF, "restart_if said no")


class VacancyController(Controller):
    """Opens and closes vacancies, and fills those that policy allows."""

    runs_on_changes = True

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._vetoed_at = -math.inf

    @property
    def is_wanted(self) -> bool:
        # Wanted even when only carrying out an order, since `repair` can replace a machine.
        return bool(
            self.fleet.allow_replace or self.fleet.fills_vacancies or self.fleet_state.vacancies
        )

    @property
    def is_under_way(self) -> bool:
        return self._has_listing and any(
            vacancies.is_being_filled(vacancy, self._situation(vacancy))
            for vacancy in self._to_fill
        )

    @property
    def problems(self) -> list[str]:
        found = (
            vacancies.vacancy_problem(vacancy, self._situation(vacancy))
            for vacancy in self._to_fill
        )
        return [problem for problem in found if problem]

    async def run_once(self) -> float | None:
        if not self._has_listing:
            return None
        self.context.reprobe(await self.fleet_state.commit_update(self._review))
        due = [
            vacancy
            for vacancy in self._to_fill
            if vacancies.is_launch_due(vacancy, self._situation(vacancy))
        ]
        unblocked = [
            vacancy
            for vacancy in due
            if not vacancies.launch_block(vacancy, self._situation(vacancy))
        ]
        # `restart_if` is not asked about a machine that a repair chose to replace.
        needs_consent = any(vacancy.loss is not VacancyCause.REPLACED for vacancy in unblocked)
        vetoed = needs_consent and await self._is_vetoed()
        begun: list[Vacancy] = []
        if due:
            await self.fleet_state.take_orders()  # a last check for holds, which come first
            await self.fleet_state.commit_update(lambda *_: self._begin_launches(vetoed, begun))
        await asyncio.gather(*map(self._fill, begun))
        now = self.deps.now()
        waits = [vacancy.retry_at - now for vacancy in self._to_fill if vacancy.retry_at > now]
        return 0 if begun else min([self.fleet.interval, *waits])

    @property
    def _has_listing(self) -> bool:
        return self.fleet_state.is_listed and not self.fleet_state.fleet_record.failure

    @property
    def _to_fill(self) -> list[Vacancy]:
        """The vacancies that are still empty, and that this process may fill."""
        return [
            vacancy
            for vacancy in self.fleet_state.vacancies.values()
            if vacancy.successor not in self.fleet_state.records
            and (vacancy.loss is VacancyCause.REPLACED or not self.deps.orders_only)
        ]

    def _situation(self, vacancy: Vacancy) -> Situation:
        situation = replace(self.fleet_state.fleet_situation(), orders_only=False)
        if self.fleet.launches:
            return replace(situation, machine=vacancies.expected_machine(vacancy, self.fleet))
        return situation

    def _review(self, fleet_record: FleetRecord, records: list[MachineRecord]) -> FleetUpdate:
        fleet_state, now = self.fleet_state, self.deps.now()
        review = vacancies.review_vacancies(
            fleet_state.vacancies, records, fleet_state.unwatched, self.fleet, now
        )
        fleet_record, events = storms.after_replacements(
            fleet_record, self.fleet.name, fleet_state.counts, review.trials, now
        )
        writes = [VACANCIES.drop(key) for key in fleet_state.vacancies if key not in review.open]
        writes += [
            VACANCIES.put(key, vacancy)
            for key, vacancy in review.open.items()
            if vacancy != fleet_state.vacancies.get(key)
        ]
        return FleetUpdate(review.changes, fleet_record, events, writes)

    async def _is_vetoed(self) -> bool:
        if not self.fleet.restart_if:
            return False
        if self.deps.now() < self._vetoed_at + self.fleet.interval:
            return True
        result = await self.deps.commands.run_hook(Hook.RESTART_IF, self.fleet, None, {})
        self._vetoed_at = -math.inf if result.succeeded else self.deps.now()
        return not result.succeeded

    def _begin_launches(self, vetoed: bool, begun: list[Vacancy]) -> FleetUpdate:
        """Record the intent to fill each due, unblocked vacancy, and append those to `begun`."""
        events: list[Event] = []
        writes = []
        for before in self._to_fill:
            situation = self._situation(before)
            if not vacancies.is_launch_due(before, situation) or len(begun) >= _LAUNCHES_AT_ONCE:
                continue
            veto = _VETO if vetoed and before.loss is not VacancyCause.REPLACED else None
            if block := vacancies.launch_block(before, situation) or veto:
                vacancy, new_events = vacancies.note_blocked(before, block, self.fleet)
            else:
                vacancy, new_events = vacancies.begin_launch(before, situation)
                begun.append(vacancy)
            events += new_events
            if vacancy != before:
                writes.append(VACANCIES.put(vacancy.key, vacancy))
        return FleetUpdate(events=events, writes=writes)

    async def _fill(self, vacancy: Vacancy) -> None:
        call = self._launch if self.fleet.launches else self._run_replace_command
        answer = await call(vacancy)
        if isinstance(answer, CloudFailure):
            now, jitter = self.deps.now(), self.deps.random.random()
            await self._update_vacancy(
                vacancy.key,
                lambda stored: vacancies.note_failed(stored, answer, self.fleet, now, jitter),
            )
        else:
            await self._update_vacancy(
                vacancy.key, lambda stored: vacancies.note_accepted(stored, answer, self.fleet)
            )
            self.context.relist()

    async def _update_vacancy(
        self, key: str, change: Callable[[Vacancy], tuple[Vacancy, Sequence[Event]]]
    ) -> None:
        def decide(*_: object) -> FleetUpdate:
            vacancy, events = change(self.fleet_state.vacancies[key])
            return FleetUpdate(events=events, writes=[VACANCIES.put(vacancy.key, vacancy)])

        await self.fleet_state.commit_update(decide)

    async def _launch(self, vacancy: Vacancy) -> str | CloudFailure:
        try:
            return await self.context.cloud.launch(vacancies.launch_request(vacancy, self.fleet))
        except CloudError as error:
            return error.failure

    async def _run_replace_command(self, vacancy: Vacancy) -> CloudFailure | None:
        facts = {"machine": vacancy.name, "machine_id": vacancy.machine_id, "code": vacancy.loss}
        result = await self.deps.commands.run_hook(Hook.REPLACE, self.fleet, None, facts)
        if result.succeeded:
            return None
        # A command that was cut short may still have created a machine.
        kind = ErrorKind.UNCERTAIN if result.status is None else ErrorKind.REFUSED
        return CloudFailure(kind, f"Exit{result.status}", result.describe("the replace command"))

"""Fill a fleet's vacancies, by a launch or by the user's `replace` command."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.arbiter import Update
from fleetwatch.engine.errands.errand import Errand, Post
from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.event import Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.hooks import Hook
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.record import Record
from fleetwatch.model.vacancy import VACANCIES, Loss, Vacancy
from fleetwatch.policy import launch_calls, launches, storms, vacancies
from fleetwatch.policy.situation import Situation

_AT_ONCE = 16
_VETO = Block(BlockCode.RESTART_IF, "restart_if said no")


class Recruiter(Errand):
    heeds_news = True

    def __init__(self, post: Post) -> None:
        super().__init__(post)
        self._vetoed_at = -math.inf

    @property
    def is_wanted(self) -> bool:
        # Even a process that serves an order: `repair` can give a machine up.
        return bool(
            self.fleet.allow_replace or self.fleet.fills_vacancies or self.arbiter.vacancies
        )

    @property
    def is_under_way(self) -> bool:
        return self._has_listing and any(
            launches.is_under_way(each, self._situation(each)) for each in self._ours
        )

    @property
    def concerns(self) -> list[str]:
        return [
            said for each in self._ours if (said := launches.concern(each, self._situation(each)))
        ]

    async def turn(self) -> float | None:
        if not self._has_listing:
            return None
        self.post.reprobe(await self.arbiter.update(self._keep_books))
        due = [each for each in self._ours if launches.is_due(each, self._situation(each))]
        free = [each for each in due if not launches.block(each, self._situation(each))]
        vetoed = any(each.loss is not Loss.REPLACED for each in free) and await self._is_vetoed()
        sent: list[Vacancy] = []
        if due:
            await self.arbiter.take_orders()  # a person wins
            await self.arbiter.update(lambda *_: self._intend(vetoed, sent))
        await asyncio.gather(*map(self._fill, sent))
        now = self.world.now()
        waits = [each.retry_at - now for each in self._ours if each.retry_at > now]
        return 0 if sent else min([self.fleet.interval, *waits])

    @property
    def _has_listing(self) -> bool:
        return self.arbiter.listed and not self.arbiter.state.failure

    @property
    def _ours(self) -> list[Vacancy]:
        """Those that are still empty, and that this process may fill."""
        return [
            each
            for each in self.arbiter.vacancies.values()
            if each.successor not in self.arbiter.records
            and (each.loss is Loss.REPLACED or not self.world.orders_only)
        ]

    def _situation(self, vacancy: Vacancy) -> Situation:
        situation = replace(self.arbiter.fleet_situation(), orders_only=False)
        if self.fleet.launches:
            return replace(situation, machine=launches.likeness(vacancy, self.fleet))
        return situation

    def _keep_books(self, state: FleetRecord, records: list[Record]) -> Update:
        arbiter, now = self.arbiter, self.world.now()
        books = vacancies.review(arbiter.vacancies, records, arbiter.strangers, self.fleet, now)
        state, events = storms.after_successions(
            state, self.fleet.name, arbiter.census, books.trials, now
        )
        filings = [VACANCIES.drop(key) for key in arbiter.vacancies if key not in books.open]
        filings += [
            VACANCIES.put(key, vacancy)
            for key, vacancy in books.open.items()
            if vacancy != arbiter.vacancies.get(key)
        ]
        return Update(books.changes, state, events, filings)

    async def _is_vetoed(self) -> bool:
        if not self.fleet.restart_if:
            return False
        if self.world.now() < self._vetoed_at + self.fleet.interval:
            return True
        result = await self.world.commands.run_hook(Hook.RESTART_IF, self.fleet, None, {})
        self._vetoed_at = -math.inf if result.succeeded else self.world.now()
        return not result.succeeded

    def _intend(self, vetoed: bool, sent: list[Vacancy]) -> Update:
        events: list[Event] = []
        filings = []
        for before in self._ours:
            situation = self._situation(before)
            if not launches.is_due(before, situation) or len(sent) >= _AT_ONCE:
                continue
            veto = _VETO if vetoed and before.loss is not Loss.REPLACED else None
            if obstacle := launches.block(before, situation) or veto:
                vacancy, said = launch_calls.blocked(before, obstacle, self.fleet)
            else:
                vacancy, said = launch_calls.intend(before, situation)
                sent.append(vacancy)
            events += said
            filings += [VACANCIES.put(vacancy.key, vacancy)] if vacancy != before else []
        return Update(events=events, filings=filings)

    async def _fill(self, vacancy: Vacancy) -> None:
        answer = await (self._launch(vacancy) if self.fleet.launches else self._command(vacancy))
        outcome: Callable[[Vacancy], launch_calls.Outcome]
        if isinstance(answer, Failure):
            now, jitter = self.world.now(), self.world.random.random()
            outcome = partial(
                launch_calls.failed, failure=answer, fleet=self.fleet, now=now, jitter=jitter
            )
        else:
            outcome = partial(launch_calls.accepted, successor=answer, fleet=self.fleet)

        def record(*_: object) -> Update:
            after, events = outcome(self.arbiter.vacancies[vacancy.key])
            return Update(events=events, filings=[VACANCIES.put(after.key, after)])

        await self.arbiter.update(record)
        if not isinstance(answer, Failure):
            self.post.relist()

    async def _launch(self, vacancy: Vacancy) -> str | Failure:
        try:
            return await self.post.cloud.launch(launches.request(vacancy, self.fleet))
        except CloudError as error:
            return error.failure

    async def _command(self, vacancy: Vacancy) -> Failure | None:
        facts = {"machine": vacancy.name, "machine_id": vacancy.machine_id, "code": vacancy.loss}
        result = await self.world.commands.run_hook(Hook.REPLACE, self.fleet, None, facts)
        if result.succeeded:
            return None
        # One that was cut short may have made a machine.
        kind = Trouble.UNCERTAIN if result.status is None else Trouble.REFUSED
        return Failure(kind, f"Exit{result.status}", result.told("the replace command"))

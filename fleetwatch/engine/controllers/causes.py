"""Ask the cloud's records about the interruptions that have no cause yet."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.controllers.base import Controller, ControllerContext
from fleetwatch.engine.fleet_state import FleetUpdate
from fleetwatch.model.cloud_events import (
    UNEXPLAINED_INTERRUPTIONS,
    CloudEvent,
    InterruptionSign,
    UnexplainedInterruption,
)
from fleetwatch.model.events import Change
from fleetwatch.model.vacancies import VACANCIES, VacancyCause
from fleetwatch.policy import causes, evictions
from fleetwatch.util.aio import monotonic

_SHORTEST_PAUSE = 2.0


class CauseController(Controller):
    runs_on_changes = True

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._asked_at = -math.inf
        self._asked_about: set[str] = set()

    async def run_once(self) -> float | None:
        questions = self._due()
        if not questions:
            return None
        is_new = not questions.keys() <= self._asked_about
        pause = min(_SHORTEST_PAUSE, self.fleet.interval) if is_new else self.fleet.interval
        if (wait := self._asked_at + pause - monotonic()) > 0:
            return wait
        self._asked_at, self._asked_about, asked_at = monotonic(), set(questions), self.deps.now()
        cloud_events = await self._read(
            min(each.after for each in questions.values()) - causes.CLOUD_EVENT_SLACK
        )
        changed = await self.fleet_state.update(
            lambda *_: self._answer(questions, cloud_events, asked_at)
        )
        self.context.reprobe(changed)
        return None

    def _due(self) -> dict[str, UnexplainedInterruption]:
        questions, checked_at = (
            self.fleet_state.questions,
            self.fleet_state.fleet_record.guesses_checked_at,
        )
        overdue = [question for question in questions.values() if question.overdue]
        with_guesses = overdue and causes.guesses_are_due(overdue, checked_at, self.deps.now())
        return {
            key: question
            for key, question in questions.items()
            if with_guesses or not question.overdue
        }

    async def _read(self, since: float) -> Mapping[str, Sequence[CloudEvent]] | None:
        try:
            cloud_events = await self.context.cloud.cloud_events(self.fleet, since)
        except CloudError:
            return None  # the listing meets the same trouble, and reports it
        by_machine = defaultdict(list)
        for trace in cloud_events:
            by_machine[trace.ref].append(trace)
        return by_machine

    def _answer(
        self,
        asked: Mapping[str, UnexplainedInterruption],
        cloud_events: Mapping[str, Sequence[CloudEvent]] | None,
        asked_at: float,
    ) -> FleetUpdate:
        fleet_state, fleet, at = self.fleet_state, self.fleet, self.deps.clock()
        timeout = fleet.lags.audit_log if fleet.has_audit_log else 0
        changes: dict[str, Change] = {}
        events, writes, stopped_at = [], [], []
        for question in filter(None, map(fleet_state.questions.get, asked)):
            record = fleet_state.records.get(question.machine_id)
            own = (cloud_events or {}).get(question.ref, ())
            trace = causes.find_cause(question, own, record)
            readable = cloud_events is not None
            overdue = causes.is_overdue(question, asked_at, readable=readable, timeout=timeout)
            stays_open = causes.may_undo_a_guess(question, record, fleet, asked_at)
            if trace and stays_open and causes.may_yet_name_caller(question, trace):
                trace = None
            if not (trace or overdue):
                continue
            if trace or not question.overdue:
                events.append(causes.explained_event(question, trace, fleet.name, fleet.cloud))
            if trace or not stays_open:
                writes.append(UNEXPLAINED_INTERRUPTIONS.drop(question.key))
            elif not question.overdue:
                writes.append(
                    UNEXPLAINED_INTERRUPTIONS.put(question.key, replace(question, overdue=True))
                )
            if trace and causes.is_persons_stop(question, trace):
                stopped_at.append(trace.at - at.skew)
            if trace and record and not record.departed:
                change = changes.get(question.machine_id, Change(record))
                changes[question.machine_id] = causes.apply_cause(change, question, trace, own, at)
            vacancy = fleet_state.vacancies.get(question.machine_id)
            if (
                vacancy
                and vacancy.loss is VacancyCause.UNKNOWN
                and question.sign is InterruptionSign.GONE
                and readable
            ):
                writes.append(
                    VACANCIES.put(vacancy.key, replace(vacancy, loss=causes.vacancy_cause(trace)))
                )
        fleet_record = evictions.note_manual_stops(fleet_state.fleet_record, stopped_at, at.steady)
        if any(question.overdue for question in asked.values()):
            fleet_record = replace(fleet_record, guesses_checked_at=asked_at)
        return FleetUpdate(list(changes.values()), fleet_record, events, writes)

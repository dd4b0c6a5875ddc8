"""Look in the cloud's audit log for the causes of interruptions. `policy.causes` judges them."""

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
    """Reads the audit log while any interruption is unexplained, and stores what it explains."""

    runs_on_changes = True

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._asked_at = -math.inf
        self._asked_about: set[str] = set()

    async def run_once(self) -> float | None:
        due = self._due_interruptions()
        if not due:
            return None
        has_new = not due.keys() <= self._asked_about
        pause = min(_SHORTEST_PAUSE, self.fleet.interval) if has_new else self.fleet.interval
        if (wait := self._asked_at + pause - monotonic()) > 0:
            return wait
        self._asked_at, self._asked_about, asked_at = monotonic(), set(due), self.deps.now()
        earliest = min(interruption.after for interruption in due.values())
        audit_log = await self._read_audit_log(earliest - causes.CLOUD_EVENT_SLACK)
        changed = await self.fleet_state.commit_update(
            lambda *_: self._explain(due, audit_log, asked_at)
        )
        self.context.reprobe(changed)
        return None

    def _due_interruptions(self) -> dict[str, UnexplainedInterruption]:
        """The interruptions to look up now. Overdue ones have a guessed cause, and wait longer."""
        unexplained = self.fleet_state.unexplained
        checked_at = self.fleet_state.fleet_record.guesses_checked_at
        overdue = [interruption for interruption in unexplained.values() if interruption.overdue]
        with_guesses = overdue and causes.guesses_are_due(overdue, checked_at, self.deps.now())
        return {
            key: interruption
            for key, interruption in unexplained.items()
            if with_guesses or not interruption.overdue
        }

    async def _read_audit_log(self, since: float) -> Mapping[str, Sequence[CloudEvent]] | None:
        """The audit log's events by machine, or None if the log cannot be read."""
        try:
            cloud_events = await self.context.cloud.cloud_events(self.fleet, since)
        except CloudError:
            return None  # the listing meets the same error, and reports it
        by_machine = defaultdict(list)
        for cloud_event in cloud_events:
            by_machine[cloud_event.ref].append(cloud_event)
        return by_machine

    def _explain(
        self,
        asked: Mapping[str, UnexplainedInterruption],
        audit_log: Mapping[str, Sequence[CloudEvent]] | None,
        asked_at: float,
    ) -> FleetUpdate:
        fleet_state, fleet, at = self.fleet_state, self.fleet, self.deps.clock()
        timeout = fleet.lags.audit_log if fleet.has_audit_log else 0
        readable = audit_log is not None
        changes: dict[str, Change] = {}
        events, writes, manual_stops = [], [], []
        for interruption in filter(None, map(fleet_state.unexplained.get, asked)):
            machine_id = interruption.machine_id
            record = fleet_state.records.get(machine_id)
            its_events = (audit_log or {}).get(interruption.ref, ())
            cause = causes.find_cause(interruption, its_events, record)
            overdue = causes.is_overdue(interruption, asked_at, readable=readable, timeout=timeout)
            stays_open = causes.may_undo_a_guess(interruption, record, fleet, asked_at)
            if cause and stays_open and causes.may_yet_name_caller(interruption, cause):
                cause = None
            if not (cause or overdue):
                continue
            if cause or not interruption.overdue:
                events.append(causes.explained_event(interruption, cause, fleet.name, fleet.cloud))
            if cause or not stays_open:
                writes.append(UNEXPLAINED_INTERRUPTIONS.drop(interruption.key))
            elif not interruption.overdue:
                now_overdue = replace(interruption, overdue=True)
                writes.append(UNEXPLAINED_INTERRUPTIONS.put(interruption.key, now_overdue))
            if cause and causes.is_persons_stop(interruption, cause):
                manual_stops.append(cause.at - at.skew)
            if cause and record and not record.departed:
                change = changes.get(machine_id, Change(record))
                changes[machine_id] = causes.apply_cause(
                    change, interruption, cause, its_events, at
                )
            vacancy = fleet_state.vacancies.get(machine_id)
            explains_a_loss = readable and interruption.sign is InterruptionSign.GONE
            if explains_a_loss and vacancy and vacancy.loss is VacancyCause.UNKNOWN:
                explained = replace(vacancy, loss=causes.vacancy_cause(cause))
                writes.append(VACANCIES.put(vacancy.key, explained))
        fleet_record = evictions.note_manual_stops(
            fleet_state.fleet_record, manual_stops, at.steady
        )
        if any(interruption.overdue for interruption in asked.values()):
            fleet_record = replace(fleet_record, guesses_checked_at=asked_at)
        return FleetUpdate(list(changes.values()), fleet_record, events, writes)

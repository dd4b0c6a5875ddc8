"""Ask the cloud's records about the interruptions that have no cause yet."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.engine.arbiter import Update
from fleetwatch.engine.errands.errand import Errand, Post
from fleetwatch.engine.world import monotonic
from fleetwatch.model.event import Change
from fleetwatch.model.question import QUESTIONS, Question, Sign
from fleetwatch.model.trace import Trace
from fleetwatch.model.vacancy import VACANCIES, Loss
from fleetwatch.policy import causes, manual_stops

_SHORTEST_PAUSE = 2.0


class Explainer(Errand):
    heeds_news = True

    def __init__(self, post: Post) -> None:
        super().__init__(post)
        self._asked_at = -math.inf
        self._asked_about: set[str] = set()

    async def turn(self) -> float | None:
        questions = self._due()
        if not questions:
            return None
        is_new = not questions.keys() <= self._asked_about
        pause = min(_SHORTEST_PAUSE, self.fleet.interval) if is_new else self.fleet.interval
        if (wait := self._asked_at + pause - monotonic()) > 0:
            return wait
        self._asked_at, self._asked_about, asked_at = monotonic(), set(questions), self.world.now()
        traces = await self._read(min(each.after for each in questions.values()) - causes.SLACK)
        changed = await self.arbiter.update(lambda *_: self._answer(questions, traces, asked_at))
        self.post.reprobe(changed)
        return None

    def _due(self) -> dict[str, Question]:
        questions, checked_at = self.arbiter.questions, self.arbiter.state.guesses_checked_at
        overdue = [question for question in questions.values() if question.overdue]
        with_guesses = overdue and causes.guesses_are_due(overdue, checked_at, self.world.now())
        return {
            key: question
            for key, question in questions.items()
            if with_guesses or not question.overdue
        }

    async def _read(self, since: float) -> Mapping[str, Sequence[Trace]] | None:
        try:
            traces = await self.post.cloud.traces(self.fleet, since)
        except CloudError:
            return None  # the listing meets the same trouble, and reports it
        by_machine = defaultdict(list)
        for trace in traces:
            by_machine[trace.ref].append(trace)
        return by_machine

    def _answer(
        self,
        asked: Mapping[str, Question],
        traces: Mapping[str, Sequence[Trace]] | None,
        asked_at: float,
    ) -> Update:
        arbiter, fleet, at = self.arbiter, self.fleet, self.world.clock()
        patience = fleet.lags.audit_log if fleet.has_records else 0
        changes: dict[str, Change] = {}
        events, filings, stopped_at = [], [], []
        for question in filter(None, map(arbiter.questions.get, asked)):
            record = arbiter.records.get(question.machine_id)
            own = (traces or {}).get(question.ref, ())
            trace = causes.find(question, own, record)
            readable = traces is not None
            overdue = causes.is_overdue(question, asked_at, readable=readable, patience=patience)
            stays_open = causes.is_guess(question, record, fleet, asked_at)
            if trace and stays_open and causes.may_yet_be_named(question, trace):
                trace = None
            if not (trace or overdue):
                continue
            if trace or not question.overdue:
                events.append(causes.explained(question, trace, fleet.name, fleet.cloud))
            if trace or not stays_open:
                filings.append(QUESTIONS.drop(question.key))
            elif not question.overdue:
                filings.append(QUESTIONS.put(question.key, replace(question, overdue=True)))
            if trace and causes.is_persons_stop(question, trace):
                stopped_at.append(trace.at - at.skew)
            if trace and record and not record.departed:
                change = changes.get(question.machine_id, Change(record))
                changes[question.machine_id] = causes.consequence(change, question, trace, own, at)
            vacancy = arbiter.vacancies.get(question.machine_id)
            if vacancy and vacancy.loss is Loss.UNKNOWN and question.sign is Sign.GONE and readable:
                filings.append(
                    VACANCIES.put(vacancy.key, replace(vacancy, loss=causes.loss(trace)))
                )
        state = manual_stops.noted(arbiter.state, stopped_at, at.steady)
        if any(question.overdue for question in asked.values()):
            state = replace(state, guesses_checked_at=asked_at)
        return Update(list(changes.values()), state, events, filings)

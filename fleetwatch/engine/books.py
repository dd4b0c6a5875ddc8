"""A fleet's records in memory, and the one way in which they and the store change together."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.world import World
from fleetwatch.model.event import Change, Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.job import JOBS, JobRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.papers import Filing, Folder
from fleetwatch.model.question import QUESTIONS, Question
from fleetwatch.model.record import Record
from fleetwatch.model.vacancy import VACANCIES, Vacancy
from fleetwatch.policy import budget, census, questions, storms
from fleetwatch.policy.situation import Peers
from fleetwatch.store.store import Lease


@dataclass(frozen=True, slots=True)
class Update:
    """To be stored as one."""

    changes: Sequence[Change] = ()
    state: FleetRecord | None = None
    events: Sequence[Event] = ()
    filings: Sequence[Filing] = ()


class Books:
    def __init__(
        self, fleet: Fleet, lease: Lease, world: World, stored: tuple[FleetRecord, list[Record]]
    ) -> None:
        self.fleet, self.lease, self._world = fleet, lease, world
        self.state, records = stored
        self.records = {record.machine.id: record for record in records}
        self.census = Counter(label for each in records for label in census.labels(each))
        self.peers = Peers(
            self.records, watched_since=world.now(), listed_before=self.state.listed_at
        )
        self.surveyed_at: float | None = None
        self.questions: dict[str, Question] = {}
        self.vacancies: dict[str, Vacancy] = {}
        self._jobs: dict[str, JobRecord] = {}
        self.on_events: Callable[[], None] = lambda: None
        self.on_changes: Callable[[], None] = lambda: None
        # Not stored, or every probe would be a write. A stored fit record is as old as its listing.
        listed_at = self.state.listed_at
        self._well_at = {each.machine.id: listed_at for each in records if each.is_fit}
        self._running_at: dict[str, float] = {}

    async def load_papers(self) -> None:
        self.questions = await self._world.store.papers(self.fleet.name, QUESTIONS)
        self.vacancies = await self._world.store.papers(self.fleet.name, VACANCIES)
        for vacancy in self.vacancies.values():
            self.census.update(census.vacancy_labels(vacancy))
        self._jobs = await self._world.store.papers(self.fleet.name, JOBS)
        self._note_members()

    def saw_well(self, machine_id: str, at: float) -> None:
        self._well_at[machine_id] = at

    def saw_running(self, machine_id: str, at: float) -> None:
        """By a direct read, which unlike a listing is not minutes old."""
        self._running_at[machine_id] = at

    def forget(self, machine_id: str) -> None:
        del self.records[machine_id]
        self._well_at.pop(machine_id, None)
        self._running_at.pop(machine_id, None)

    async def _commit(self, update: Update, orders_taken: Sequence[int] = ()) -> set[str]:
        """Memory follows the store: if the write fails, nothing has changed."""
        at, state = self._world.clock(), update.state
        changes = [self._reviewed(change, at) for change in update.changes]
        filings = [*update.filings, *(each for change in changes for each in change.filings)]
        pairs = [(self.records.get(each.record.machine.id), each.record) for each in changes]
        pairs = [
            (before, after) for before, after in pairs if after is not before and after != before
        ]
        events = [*update.events, *(event for change in changes for event in change.events)]
        if not (pairs or events or state or filings or orders_taken):
            return set()
        counts, worn = self._census_after(pairs, filings)
        state = budget.with_failed_starts(state or self.state, worn, at.steady)
        state, trials = storms.after_trials(state, self.fleet.name, counts, pairs, at.steady)
        events += trials
        if self.surveyed_at is not None:  # half a survey would show storms come and go
            state, weather = storms.review(state, self.fleet.name, counts)
            events += weather
        if not (pairs or events or filings or orders_taken) and state == self.state:
            return set()

        entries = await self._world.store.commit(
            self.lease,
            at,
            [after for _, after in pairs],
            events,
            state if state != self.state else None,
            [identity for change in changes for identity in change.bad_cards],
            orders_taken,
            filings,
            [change.record.machine.id for change in changes if change.unpin],
        )
        self.records.update({after.machine.id: after for _, after in pairs})
        self.state, self.census = state, +counts
        _apply(filings, QUESTIONS, self.questions)
        _apply(filings, VACANCIES, self.vacancies)
        if any(filing.folder is JOBS for filing in filings):
            _apply(filings, JOBS, self._jobs)
            self._note_members()
        if entries:
            self._world.on_events(entries)
            self.on_events()
        if pairs or filings:
            self.on_changes()
        return {after.machine.id for _, after in pairs}

    def _note_members(self) -> None:
        generations = [job.generation for job in self._jobs.values() if job.generation]
        self.peers.jobs = {
            member.machine_id: generation.restart
            # A machine in both kinds of job goes by the one that is dearer to end.
            for generation in sorted(generations, key=lambda one: one.restart == "all")
            for member in generation.members
            if member.is_live
        }

    def _reviewed(self, change: Change, at: Moment) -> Change:
        machine_id = change.record.machine.id
        before = self.records.get(machine_id)
        if before is None or before is change.record:
            return change
        well_at, running_at = self._well_at.get(machine_id), self._running_at.get(machine_id, 0)
        return questions.review(change, before, well_at, running_at, self.questions, at)

    def _census_after(
        self, pairs: Sequence[tuple[Record | None, Record]], filings: Sequence[Filing]
    ) -> tuple[Counter[str], list[str]]:
        """With the labels that what has changed now wears."""
        counts, worn = self.census.copy(), list[str]()
        for before, after in pairs:
            counts.subtract(census.labels(before) if before else ())
            worn += census.labels(after)
        for key, vacancy in {f.key: f.value for f in filings if f.folder is VACANCIES}.items():
            counts.subtract(
                census.vacancy_labels(self.vacancies[key]) if key in self.vacancies else ()
            )
            worn += census.vacancy_labels(vacancy) if isinstance(vacancy, Vacancy) else ()
        counts.update(worn)
        return counts, worn


def _apply(filings: Sequence[Filing], folder: Folder[Any], papers: dict[str, Any]) -> None:
    for filing in (each for each in filings if each.folder is folder):
        if filing.value is None:
            papers.pop(filing.key, None)
        else:
            papers[filing.key] = filing.value

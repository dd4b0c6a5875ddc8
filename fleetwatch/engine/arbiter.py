"""The only writer of a fleet's records. Deciding and storing under one lock makes limits hold."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.seat import Seat
from fleetwatch.engine.world import World, monotonic
from fleetwatch.model.event import Change, Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.job import JOBS, JobRecord
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.moment import Moment
from fleetwatch.model.operation import Failure
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.papers import Filing, Folder
from fleetwatch.model.question import QUESTIONS, Question
from fleetwatch.model.record import Record
from fleetwatch.model.vacancy import VACANCIES, Vacancy
from fleetwatch.policy import (
    budget,
    census,
    listing,
    manual_stops,
    namesakes,
    orders,
    power,
    questions,
    staleness,
    storms,
)
from fleetwatch.policy.situation import Peers, Restrictions, Situation
from fleetwatch.policy.staleness import GONE_AT, Sighting
from fleetwatch.store.convoy import Convoy
from fleetwatch.store.desk import Tray
from fleetwatch.store.store import Lease
from fleetwatch.util.aio import gently


@dataclass(frozen=True, slots=True)
class Update:
    """To be stored as one."""

    changes: Sequence[Change] = ()
    state: FleetRecord | None = None
    events: Sequence[Event] = ()
    filings: Sequence[Filing] = ()


class Arbiter:
    """A fleet's records in memory, and the one way in which they and the store change together."""

    def __init__(
        self,
        fleet: Fleet,
        others: Sequence[Fleet],
        lease: Lease,
        world: World,
        seat: Seat,
        stored: tuple[FleetRecord, list[Record]],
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
        self.listed = False  # by this process
        self.unclaimed: list[Machine] = []  # selected, but watched by another fleet
        self.strangers: list[Machine] = []  # those, and the ones that were gone when first listed
        self.on_orders: Callable[[], None] = lambda: None
        self._others = others
        self._seat = seat
        self._lock = asyncio.Lock()
        self._notes = Convoy(self._take_notes, self._lock)
        self._read_at: dict[str, float] = {}
        self._listed_off: dict[str, Machine] = {}  # by the latest listing, and in doubt
        self._tray = Tray()
        self._restrictions = Restrictions(fleet, others, holds=())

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
        self._read_at.pop(machine_id, None)

    def fleet_situation(self) -> Situation:
        return Situation(
            self.fleet,
            self._world.now(),
            self.state,
            self.census,
            self.surveyed_at,
            restrictions=self._restrictions,
            dry_run=self._world.dry_run,
            peers=self.peers,
        )

    def situation(
        self, record: Record, fresh: bool = False, failure: Failure | None = None
    ) -> Situation:
        # What is under way or owed goes by direct reads, so a failed listing cannot strand it.
        # But only a debt goes ahead of an order that waits for that listing.
        in_hand = bool(record.repair or record.order) and not self._tray.slips
        direct = in_hand or record.owed_start
        is_own = self._seat.is_on(record)
        heir = self._seat.heir(self.fleet.name, self.records.values()) if is_own else None
        return Situation(
            self.fleet,
            self._world.now(),
            self.state,
            self.census,
            self.surveyed_at,
            fresh=fresh and (self.listed or direct),
            cloud_failure=failure or (None if direct else self.state.failure),
            machine=record.machine,
            restrictions=self._restrictions,
            dry_run=self._world.dry_run,
            orders_only=self._world.orders_only,
            is_own=is_own,
            next_replica=heir.offer.name if heir else None,
            peers=self.peers,
        )

    async def apply(self, machine_id: str, decide: Callable[[Record], Change]) -> Change:
        async with self._lock:
            change = self._ask(machine_id, decide)
            # A person wins: nothing goes out without a last look for holds and orders.
            if (change.call or change.hook) and await self._take_orders():
                change = self._ask(machine_id, decide)
            if change.events or change.record is not self.records[machine_id]:
                await self._commit(Update([change]))
            return change

    async def note(self, machine_id: str, decide: Callable[[Record], Change]) -> Change:
        """`apply` for a change that reserves and calls nothing, so that many can share a commit."""
        return await self._notes.join((machine_id, decide))

    async def update(self, decide: Callable[[FleetRecord, list[Record]], Update]) -> set[str]:
        """Change the fleet as a whole. Returns the ids of the machines that changed."""
        async with self._lock:
            present = [record for record in self.records.values() if not record.departed]
            return await self._commit(decide(self.state, present))

    async def file(self, filings: Sequence[Filing], events: Sequence[Event] = ()) -> None:
        async with self._lock:
            await self._commit(Update(events=events, filings=filings))

    async def end_survey(self) -> None:
        """Repairs may begin from here, so any storm must be on record first."""
        async with self._lock:
            self.surveyed_at = self._world.now()
            try:
                await self._commit(Update(state=self.state))
            except BaseException:
                self.surveyed_at = None
                raise

    async def take_orders(self) -> None:
        async with self._lock:
            await self._take_orders()

    async def take_look(self, machine_id: str, machine: Machine | None, asked_at: float) -> None:
        async with self._lock:
            record, at = self.records[machine_id], self._world.clock()
            if record.departed or self._is_outdated(machine_id, asked_at):
                return
            self._read_at[machine_id] = asked_at
            seen = machine and listing.on_our_clock(machine, at.skew)
            listed_off = self._listed_off.pop(machine_id, None)
            change = power.looked(record, seen, listed_off, self.fleet, self.state, at.steady)
            if change.events or change.record is not record:
                await self._commit(Update([change], self._state_after([change], at.steady)))

    def outdate_reads(self, machine_id: str) -> None:
        """A call has been made, so no answer to an earlier question can be trusted."""
        self._read_at[machine_id] = monotonic()

    async def take_listing(self, machines: Sequence[Machine], asked_at: float) -> set[str]:
        """Returns the ids of machines that are new or have changed."""
        async with self._lock:
            at = self._world.clock()
            machines = await gently(listing.on_our_clock(each, at.skew) for each in machines)
            if listing.newcomers(machines, self.records):
                gone_at = await self._world.store.papers(self.fleet.name, GONE_AT)
                machines = staleness.without_the_gone(machines, gone_at, at.steady)
            adopted = await self._adopt(listing.newcomers(machines, self.records))
            pairs = [
                (record, machine)
                for machine in machines
                if (record := adopted.get(machine.id) or self.records.get(machine.id))
                and not record.departed
            ]
            sightings = staleness.ration(
                await gently(self._sight(*pair, asked_at, at.steady) for pair in pairs)
            )
            changes = await gently(power.listed(sightings, self.fleet, self.state, at.steady))
            state = self._state_after(changes, at.steady)
            if state.manual_stops_until != self.state.manual_stops_until:  # it bears on these too
                changes = await gently(power.listed(sightings, self.fleet, state, at.steady))
            absent = self.records.keys() - {machine.id for machine in machines}
            changes += power.unlisted(
                (self.records[key] for key in sorted(absent)), self.fleet, at.steady
            )
            state, events = listing.succeeded(state, self.fleet, machines, at.steady)
            state, filings = listing.watched(state, self.fleet, at.wall, unbroken=self.listed)
            if adopted:
                name = self.fleet.name
                freed = await self._world.store.papers(name, namesakes.FREED_NAMES)
                news = namesakes.taken(machines, self.records, freed, self.vacancies, name)
                events, filings = events + news[0], filings + news[1]
            gone = [machine for machine in machines if machine.power is Power.GONE]
            noted = {machine.id for machine in self.strangers if machine.power is Power.GONE}
            filings += [
                GONE_AT.put(machine.id, at.steady) for machine in gone if machine.id not in noted
            ]
            changed = await self._commit(Update(changes, state, events, filings))
            for seen in sightings:
                if seen.believed.power is not seen.record.machine.power:
                    self._read_at[seen.listed.id] = asked_at  # a slow direct read must not undo it
            self._listed_off = power.off_if_confirmed(sightings, self.fleet, at.steady)
            self.strangers = [*self.unclaimed, *gone]
            if not self.listed:  # no machine was probed before this
                self.peers.watched_since = at.steady
            self.listed = True
            return changed

    def _ask(self, machine_id: str, decide: Callable[[Record], Change]) -> Change:
        record = self.records[machine_id]
        return Change(record) if record.departed else decide(record)

    async def _take_notes(
        self, notes: Sequence[tuple[str, Callable[[Record], Change]]]
    ) -> list[Change]:
        changes = await gently(self._ask(*note) for note in notes)
        if news := [
            each
            for each in changes
            if each.events
            or each.record is not self.records.get(each.record.machine.id, each.record)
        ]:
            await self._commit(Update(news))
        return changes

    async def _take_orders(self) -> bool:
        """Returns whether there was news. An order for all waits until we know who they are."""
        tray = await self._world.store.desk.tray(self.fleet.name, self._tray)
        is_news, self._tray = tray.version != self._tray.version, tray
        if is_news:
            self._restrictions = Restrictions(self.fleet, self._others, tray.holds)
        slips = list(takewhile(lambda slip: slip.machine_id or self.listed, tray.slips))
        changes = {
            key: orders.given(self.records[key], slip.order)
            for slip in slips
            for key in ([slip.machine_id] if slip.machine_id else self.records)
            if key in self.records and not self.records[key].departed
        }
        if slips:
            for_all = [slip.order for slip in slips if not slip.machine_id]
            switches = [each for each in for_all if each.kind in (OrderKind.UP, OrderKind.DOWN)]
            state = replace(self.state, order=switches[-1]) if switches else None
            await self._commit(Update([*changes.values()], state), [each.number for each in slips])
            self._tray = replace(tray, slips=tray.slips[len(slips) :])
        if is_news or slips:
            self.on_orders()
        return is_news or bool(slips)

    async def _adopt(self, machines: Sequence[Machine]) -> dict[str, Record]:
        at, fleet = self._world.clock(), self.fleet
        by_id = {machine.id: machine for machine in machines}
        blank = await gently(power.adopt(None, machine, fleet, at.steady) for machine in machines)
        stored = await self._world.store.claim(self.lease, blank, at) if blank else []
        adopted = {
            each.machine.id: power.adopt(each, by_id[each.machine.id], fleet, at.steady)
            for each in stored
        }
        self.unclaimed = [machine for machine in machines if machine.id not in adopted]
        return adopted

    def _state_after(self, changes: Sequence[Change], now: float) -> FleetRecord:
        return manual_stops.noted(self.state, manual_stops.shown(changes, self.records, now), now)

    def _sight(self, record: Record, machine: Machine, asked_at: float, now: float) -> Sighting:
        is_outdated = self._is_outdated(machine.id, asked_at)
        return staleness.sight(record, record.machine if is_outdated else machine, now)

    def _is_outdated(self, machine_id: str, asked_at: float) -> bool:
        """Whether the answer to a later question has come first, or a call has been made since."""
        return asked_at < self._read_at.get(machine_id, asked_at)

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

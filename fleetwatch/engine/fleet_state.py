"""The only writer of a fleet's records. Deciding and storing under one lock makes limits hold."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies, OwnHost
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.cloud_events import UNEXPLAINED_INTERRUPTIONS, UnexplainedInterruption
from fleetwatch.model.documents import DocumentKind, DocumentWrite
from fleetwatch.model.events import Change, Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.jobs import JOBS, JobRecord
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.vacancies import VACANCIES, Vacancy
from fleetwatch.policy import (
    causes,
    disruption_budget,
    evictions,
    fleet_counts,
    listings,
    observe_cloud,
    plan,
    storms,
)
from fleetwatch.policy.listings import GONE_AT, ListedMachine
from fleetwatch.policy.situation import Peers, Restrictions, Situation
from fleetwatch.store.database import Lease
from fleetwatch.store.inbox import InboxSnapshot
from fleetwatch.util.aio import Batcher, collect_yielding, monotonic


@dataclass(frozen=True, slots=True)
class FleetUpdate:
    """To be stored as one."""

    changes: Sequence[Change] = ()
    fleet_record: FleetRecord | None = None
    events: Sequence[Event] = ()
    writes: Sequence[DocumentWrite] = ()


class FleetState:
    """A fleet's records in memory, and the one way in which they and the store change together."""

    def __init__(
        self,
        fleet: Fleet,
        others: Sequence[Fleet],
        lease: Lease,
        deps: Dependencies,
        seat: OwnHost,
        stored: tuple[FleetRecord, list[MachineRecord]],
    ) -> None:
        self.fleet, self.lease, self._deps = fleet, lease, deps
        self.fleet_record, records = stored
        self.records = {record.machine.id: record for record in records}
        self.counts = Counter(
            label for each in records for label in fleet_counts.categories_of(each)
        )
        self.peers = Peers(
            self.records, watched_since=deps.now(), listed_before=self.fleet_record.listed_at
        )
        self.first_round_at: float | None = None
        self.questions: dict[str, UnexplainedInterruption] = {}
        self.vacancies: dict[str, Vacancy] = {}
        self._jobs: dict[str, JobRecord] = {}
        self.on_events: Callable[[], None] = lambda: None
        self.on_changes: Callable[[], None] = lambda: None
        # Not stored, or every probe would be a write. A stored fit record is as old as its listing.
        listed_at = self.fleet_record.listed_at
        self._well_at = {each.machine.id: listed_at for each in records if each.is_fit}
        self._running_at: dict[str, float] = {}
        self.listed = False  # by this process
        self.unclaimed: list[Machine] = []  # selected, but watched by another fleet
        self.strangers: list[Machine] = []  # those, and the ones that were gone when first listed
        self.on_orders: Callable[[], None] = lambda: None
        self._others = others
        self._seat = seat
        self._lock = asyncio.Lock()
        self._notes = Batcher(self._take_notes, self._lock)
        self._read_at: dict[str, float] = {}
        self._listed_off: dict[str, Machine] = {}  # by the latest listing, and in doubt
        self._tray = InboxSnapshot()
        self._restrictions = Restrictions(fleet, others, holds=())

    async def load_papers(self) -> None:
        self.questions = await self._deps.store.documents(
            self.fleet.name, UNEXPLAINED_INTERRUPTIONS
        )
        self.vacancies = await self._deps.store.documents(self.fleet.name, VACANCIES)
        for vacancy in self.vacancies.values():
            self.counts.update(fleet_counts.categories_of_vacancy(vacancy))
        self._jobs = await self._deps.store.documents(self.fleet.name, JOBS)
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
            self._deps.now(),
            self.fleet_record,
            self.counts,
            self.first_round_at,
            restrictions=self._restrictions,
            dry_run=self._deps.dry_run,
            peers=self.peers,
        )

    def situation(
        self, record: MachineRecord, fresh: bool = False, failure: CloudFailure | None = None
    ) -> Situation:
        # What is under way or owed goes by direct reads, so a failed listing cannot strand it.
        # But only a debt goes ahead of an order that waits for that listing.
        in_hand = bool(record.repair or record.order) and not self._tray.pending_orders
        direct = in_hand or record.owed_start
        is_own_machine = self._seat.is_on(record)
        heir = self._seat.heir(self.fleet.name, self.records.values()) if is_own_machine else None
        return Situation(
            self.fleet,
            self._deps.now(),
            self.fleet_record,
            self.counts,
            self.first_round_at,
            fresh=fresh and (self.listed or direct),
            cloud_failure=failure or (None if direct else self.fleet_record.failure),
            machine=record.machine,
            restrictions=self._restrictions,
            dry_run=self._deps.dry_run,
            orders_only=self._deps.orders_only,
            is_own_machine=is_own_machine,
            next_replica=heir.offer.name if heir else None,
            peers=self.peers,
        )

    async def apply(self, machine_id: str, decide: Callable[[MachineRecord], Change]) -> Change:
        async with self._lock:
            change = self._ask(machine_id, decide)
            # A person wins: nothing goes out without a last look for holds and orders.
            if (change.call or change.hook) and await self._take_orders():
                change = self._ask(machine_id, decide)
            if change.events or change.record is not self.records[machine_id]:
                await self._commit(FleetUpdate([change]))
            return change

    async def note(self, machine_id: str, decide: Callable[[MachineRecord], Change]) -> Change:
        """`apply` for a change that reserves and calls nothing, so that many can share a commit."""
        return await self._notes.join((machine_id, decide))

    async def update(
        self, decide: Callable[[FleetRecord, list[MachineRecord]], FleetUpdate]
    ) -> set[str]:
        """Change the fleet as a whole. Returns the ids of the machines that changed."""
        async with self._lock:
            present = [record for record in self.records.values() if not record.departed]
            return await self._commit(decide(self.fleet_record, present))

    async def write_documents(
        self, writes: Sequence[DocumentWrite], events: Sequence[Event] = ()
    ) -> None:
        async with self._lock:
            await self._commit(FleetUpdate(events=events, writes=writes))

    async def end_survey(self) -> None:
        """Repairs may begin from here, so any storm must be on record first."""
        async with self._lock:
            self.first_round_at = self._deps.now()
            try:
                await self._commit(FleetUpdate(fleet_record=self.fleet_record))
            except BaseException:
                self.first_round_at = None
                raise

    async def take_orders(self) -> None:
        async with self._lock:
            await self._take_orders()

    async def apply_read(self, machine_id: str, machine: Machine | None, asked_at: float) -> None:
        async with self._lock:
            record, at = self.records[machine_id], self._deps.clock()
            if record.departed or self._is_outdated(machine_id, asked_at):
                return
            self._read_at[machine_id] = asked_at
            seen = machine and listings.on_our_clock(machine, at.skew)
            listed_off = self._listed_off.pop(machine_id, None)
            change = observe_cloud.apply_direct_read(
                record, seen, listed_off, self.fleet, self.fleet_record, at.steady
            )
            if change.events or change.record is not record:
                await self._commit(FleetUpdate([change], self._state_after([change], at.steady)))

    def outdate_reads(self, machine_id: str) -> None:
        """A call has been made, so no answer to an earlier question can be trusted."""
        self._read_at[machine_id] = monotonic()

    async def apply_listing(self, machines: Sequence[Machine], asked_at: float) -> set[str]:
        """Returns the ids of machines that are new or have changed."""
        async with self._lock:
            at = self._deps.clock()
            machines = await collect_yielding(
                listings.on_our_clock(each, at.skew) for each in machines
            )
            if listings.new_machines(machines, self.records):
                gone_at = await self._deps.store.documents(self.fleet.name, GONE_AT)
                machines = listings.without_deleted(machines, gone_at, at.steady)
            adopted = await self._adopt(listings.new_machines(machines, self.records))
            pairs = [
                (record, machine)
                for machine in machines
                if (record := adopted.get(machine.id) or self.records.get(machine.id))
                and not record.departed
            ]
            sightings = listings.choose_direct_reads(
                await collect_yielding(self._sight(*pair, asked_at, at.steady) for pair in pairs)
            )
            changes = await collect_yielding(
                observe_cloud.apply_listing(sightings, self.fleet, self.fleet_record, at.steady)
            )
            fleet_record = self._state_after(changes, at.steady)
            if (
                fleet_record.manual_stops_until != self.fleet_record.manual_stops_until
            ):  # it bears on these too
                changes = await collect_yielding(
                    observe_cloud.apply_listing(sightings, self.fleet, fleet_record, at.steady)
                )
            absent = self.records.keys() - {machine.id for machine in machines}
            changes += observe_cloud.release_unlisted(
                (self.records[key] for key in sorted(absent)), self.fleet, at.steady
            )
            fleet_record, events = listings.note_success(
                fleet_record, self.fleet, machines, at.steady
            )
            fleet_record, writes = listings.extend_observed_period(
                fleet_record, self.fleet, at.wall, unbroken=self.listed
            )
            if adopted:
                name = self.fleet.name
                freed = await self._deps.store.documents(name, listings.FREED_NAMES)
                news = listings.notice_reused_names(
                    machines, self.records, freed, self.vacancies, name
                )
                events, writes = events + news[0], writes + news[1]
            gone = [machine for machine in machines if machine.power is Power.GONE]
            noted = {machine.id for machine in self.strangers if machine.power is Power.GONE}
            writes += [
                GONE_AT.put(machine.id, at.steady) for machine in gone if machine.id not in noted
            ]
            changed = await self._commit(FleetUpdate(changes, fleet_record, events, writes))
            for seen in sightings:
                if seen.believed.power is not seen.record.machine.power:
                    self._read_at[seen.listed.id] = asked_at  # a slow direct read must not undo it
            self._listed_off = observe_cloud.off_if_confirmed(sightings, self.fleet, at.steady)
            self.strangers = [*self.unclaimed, *gone]
            if not self.listed:  # no machine was probed before this
                self.peers.watched_since = at.steady
            self.listed = True
            return changed

    def _ask(self, machine_id: str, decide: Callable[[MachineRecord], Change]) -> Change:
        record = self.records[machine_id]
        return Change(record) if record.departed else decide(record)

    async def _take_notes(
        self, notes: Sequence[tuple[str, Callable[[MachineRecord], Change]]]
    ) -> list[Change]:
        changes = await collect_yielding(self._ask(*note) for note in notes)
        if news := [
            each
            for each in changes
            if each.events
            or each.record is not self.records.get(each.record.machine.id, each.record)
        ]:
            await self._commit(FleetUpdate(news))
        return changes

    async def _take_orders(self) -> bool:
        """Returns whether there was news. An order for all waits until we know who they are."""
        snapshot = await self._deps.store.inbox.snapshot(self.fleet.name, self._tray)
        is_news, self._tray = snapshot.version != self._tray.version, snapshot
        if is_news:
            self._restrictions = Restrictions(self.fleet, self._others, snapshot.holds)
        pending_orders = list(
            takewhile(lambda pending: pending.machine_id or self.listed, snapshot.pending_orders)
        )
        changes = {
            key: plan.accept_order(self.records[key], pending.order)
            for pending in pending_orders
            for key in ([pending.machine_id] if pending.machine_id else self.records)
            if key in self.records and not self.records[key].departed
        }
        if pending_orders:
            for_all = [pending.order for pending in pending_orders if not pending.machine_id]
            switches = [each for each in for_all if each.kind in (OrderKind.UP, OrderKind.DOWN)]
            fleet_record = replace(self.fleet_record, order=switches[-1]) if switches else None
            await self._commit(
                FleetUpdate([*changes.values()], fleet_record),
                [each.number for each in pending_orders],
            )
            self._tray = replace(
                snapshot, pending_orders=snapshot.pending_orders[len(pending_orders) :]
            )
        if is_news or pending_orders:
            self.on_orders()
        return is_news or bool(pending_orders)

    async def _adopt(self, machines: Sequence[Machine]) -> dict[str, MachineRecord]:
        at, fleet = self._deps.clock(), self.fleet
        by_id = {machine.id: machine for machine in machines}
        blank = await collect_yielding(
            observe_cloud.adopt(None, machine, fleet, at.steady) for machine in machines
        )
        stored = await self._deps.store.claim(self.lease, blank, at) if blank else []
        adopted = {
            each.machine.id: observe_cloud.adopt(each, by_id[each.machine.id], fleet, at.steady)
            for each in stored
        }
        self.unclaimed = [machine for machine in machines if machine.id not in adopted]
        return adopted

    def _state_after(self, changes: Sequence[Change], now: float) -> FleetRecord:
        return evictions.note_manual_stops(
            self.fleet_record, evictions.new_manual_stops(changes, self.records, now), now
        )

    def _sight(
        self, record: MachineRecord, machine: Machine, asked_at: float, now: float
    ) -> ListedMachine:
        is_outdated = self._is_outdated(machine.id, asked_at)
        return listings.check_staleness(record, record.machine if is_outdated else machine, now)

    def _is_outdated(self, machine_id: str, asked_at: float) -> bool:
        """Whether the answer to a later question has come first, or a call has been made since."""
        return asked_at < self._read_at.get(machine_id, asked_at)

    async def _commit(self, update: FleetUpdate, orders_taken: Sequence[int] = ()) -> set[str]:
        """Memory follows the store: if the write fails, nothing has changed."""
        at, fleet_record = self._deps.clock(), update.fleet_record
        changes = [self._reviewed(change, at) for change in update.changes]
        writes = [*update.writes, *(each for change in changes for each in change.writes)]
        pairs = [(self.records.get(each.record.machine.id), each.record) for each in changes]
        pairs = [
            (before, after) for before, after in pairs if after is not before and after != before
        ]
        events = [*update.events, *(event for change in changes for event in change.events)]
        if not (pairs or events or fleet_record or writes or orders_taken):
            return set()
        counts, worn = self._census_after(pairs, writes)
        fleet_record = disruption_budget.with_failed_starts(
            fleet_record or self.fleet_record, worn, at.steady
        )
        fleet_record, trials = storms.after_trials(
            fleet_record, self.fleet.name, counts, pairs, at.steady
        )
        events += trials
        if self.first_round_at is not None:  # half a survey would show storms come and go
            fleet_record, weather = storms.review(fleet_record, self.fleet.name, counts)
            events += weather
        if not (pairs or events or writes or orders_taken) and fleet_record == self.fleet_record:
            return set()

        entries = await self._deps.store.commit(
            self.lease,
            at,
            [after for _, after in pairs],
            events,
            fleet_record if fleet_record != self.fleet_record else None,
            [identity for change in changes for identity in change.bad_cards],
            orders_taken,
            writes,
            [change.record.machine.id for change in changes if change.unpin],
        )
        self.records.update({after.machine.id: after for _, after in pairs})
        self.fleet_record, self.counts = fleet_record, +counts
        _apply(writes, UNEXPLAINED_INTERRUPTIONS, self.questions)
        _apply(writes, VACANCIES, self.vacancies)
        if any(write.folder is JOBS for write in writes):
            _apply(writes, JOBS, self._jobs)
            self._note_members()
        if entries:
            self._deps.on_events(entries)
            self.on_events()
        if pairs or writes:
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
        return causes.track_interruptions(change, before, well_at, running_at, self.questions, at)

    def _census_after(
        self,
        pairs: Sequence[tuple[MachineRecord | None, MachineRecord]],
        writes: Sequence[DocumentWrite],
    ) -> tuple[Counter[str], list[str]]:
        """With the labels that what has changed now wears."""
        counts, worn = self.counts.copy(), list[str]()
        for before, after in pairs:
            counts.subtract(fleet_counts.categories_of(before) if before else ())
            worn += fleet_counts.categories_of(after)
        for key, vacancy in {f.key: f.value for f in writes if f.folder is VACANCIES}.items():
            counts.subtract(
                fleet_counts.categories_of_vacancy(self.vacancies[key])
                if key in self.vacancies
                else ()
            )
            worn += (
                fleet_counts.categories_of_vacancy(vacancy) if isinstance(vacancy, Vacancy) else ()
            )
        counts.update(worn)
        return counts, worn


def _apply(
    writes: Sequence[DocumentWrite], folder: DocumentKind[Any], documents: dict[str, Any]
) -> None:
    for write in (each for each in writes if each.folder is folder):
        if write.value is None:
            documents.pop(write.key, None)
        else:
            documents[write.key] = write.value

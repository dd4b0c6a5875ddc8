"""The only writer of a fleet's records.

Policy decides, and its decision is stored, under one lock. So a slot in the disruption budget is
taken in the same transaction as the intent to act, and two machines cannot both take the last slot.
"""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies, OwnHost
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.cloud_events import UNEXPLAINED_INTERRUPTIONS, UnexplainedInterruption
from fleetwatch.model.documents import DocumentKind, DocumentWrite
from fleetwatch.model.events import Change, Event
from fleetwatch.model.faults import FAULTS, FaultRecord
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.jobs import JOBS, JobRecord
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.vacancies import VACANCIES, Vacancy
from fleetwatch.policy import (
    approvals,
    causes,
    daily_limit,
    disruption_budget,
    evictions,
    fleet_counts,
    listings,
    observe_cloud,
    plan,
    storms,
)
from fleetwatch.policy.jobs.situation import has_unfinished_job
from fleetwatch.policy.listings import GONE_AT, ListedMachine
from fleetwatch.policy.situation import Peers, Restrictions, Situation
from fleetwatch.policy.slow_gpus import ClockReading
from fleetwatch.policy.vacancies import owe_checks_if_successor
from fleetwatch.store.database import Lease
from fleetwatch.store.inbox import InboxSnapshot, PendingOrder
from fleetwatch.util.aio import Batcher, collect_yielding, monotonic

_Decide = Callable[[MachineRecord], Change]
_BeforeAndAfter = tuple[MachineRecord | None, MachineRecord]


@dataclass(frozen=True, slots=True)
class FleetUpdate:
    """Changes to a fleet that are stored in one transaction."""

    changes: Sequence[Change] = ()
    fleet_record: FleetRecord | None = None
    events: Sequence[Event] = ()
    writes: Sequence[DocumentWrite] = ()


class FleetState:
    """A fleet's records in memory. Every change goes through here, to keep the store in step."""

    def __init__(
        self,
        fleet: Fleet,
        others: Sequence[Fleet],
        lease: Lease,
        deps: Dependencies,
        own_host: OwnHost,
        stored: tuple[FleetRecord, list[MachineRecord]],
    ) -> None:
        self.fleet = fleet
        self.lease = lease
        self._others = others
        self._deps = deps
        self._own_host = own_host
        self._lock = asyncio.Lock()
        self._observations = Batcher(self._commit_observations, self._lock)

        # Copies of what is in the store.
        self.fleet_record, records = stored
        self.records = {record.machine.id: record for record in records}
        self.unexplained: dict[str, UnexplainedInterruption] = {}
        self.vacancies: dict[str, Vacancy] = {}
        self.faults: dict[str, FaultRecord] = {}
        self._jobs: dict[str, JobRecord] = {}
        self._inbox = InboxSnapshot()

        # Derived from those copies.
        listed_at = self.fleet_record.listed_at
        self.counts = Counter(
            category for record in records for category in fleet_counts.categories_of(record)
        )
        self.peers = Peers(self.records, watched_since=deps.now(), listed_before=listed_at)
        self.peers.are_jobs_known = not fleet.supervised
        self.peers.was_slurm_asked = not fleet.slurm
        self._restrictions = Restrictions(fleet, others, holds=())

        # What this process has seen. It is not stored, or every probe would be a write.
        self.is_listed = False
        self.first_round_at: float | None = None  # when each machine had been probed once
        self.unclaimed: list[Machine] = []  # selected, but watched by another fleet
        self.unwatched: list[Machine] = []  # the unclaimed, plus those listed as gone
        # A machine stored as fit is taken to have been fit as of the last listing.
        self._fit_at = {record.machine.id: listed_at for record in records if record.is_fit}
        self._running_at: dict[str, float] = {}
        self.clocks: dict[str, ClockReading] = {}  # by machine
        # By machine: the cloud's answer to any request made before this time is out of date.
        self._read_at: dict[str, float] = {}
        # Machines that the latest listing showed as off, until a direct read confirms it.
        self._listed_off: dict[str, Machine] = {}

        # Called after a commit. The fleet's controller sets them.
        self.on_events: Callable[[], None] = lambda: None
        self.on_changes: Callable[[], None] = lambda: None
        self.on_orders: Callable[[], None] = lambda: None

    async def load_documents(self) -> None:
        store, name = self._deps.store, self.fleet.name
        self.unexplained = await store.documents(name, UNEXPLAINED_INTERRUPTIONS)
        self.vacancies = await store.documents(name, VACANCIES)
        for vacancy in self.vacancies.values():
            self.counts.update(fleet_counts.categories_of_vacancy(vacancy))
        self.faults = await store.documents(name, FAULTS)
        self._jobs = await store.documents(name, JOBS)
        self._update_job_members()

    def fleet_situation(self) -> Situation:
        """What policy needs to know to decide about the fleet as a whole."""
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
        """What policy needs to know, besides its record, to decide about one machine."""
        # A repair, order or owed start relies on direct reads, so a failed listing cannot strand
        # it. But while an order in the inbox waits for a listing, only an owed start may go ahead.
        is_under_way = bool(record.repair or record.order) and not self._inbox.pending_orders
        by_direct_reads = is_under_way or record.owed_start
        is_own_machine = self._own_host.is_on(record)
        next_replica = None
        if is_own_machine:
            next_replica = self._own_host.next_replica(self.fleet.name, self.records.values())
        return Situation(
            self.fleet,
            self._deps.now(),
            self.fleet_record,
            self.counts,
            self.first_round_at,
            fresh=fresh and (self.is_listed or by_direct_reads),
            cloud_failure=failure or (None if by_direct_reads else self.fleet_record.failure),
            machine=record.machine,
            restrictions=self._restrictions,
            dry_run=self._deps.dry_run,
            orders_only=self._deps.orders_only,
            is_own_machine=is_own_machine,
            next_replica=next_replica.offer.name if next_replica else None,
            peers=self.peers,
        )

    async def commit_decision(self, machine_id: str, decide: _Decide) -> Change:
        """Decide about a machine and store the change. The caller then makes any call or hook."""
        async with self._lock:
            change = self._decide(machine_id, decide)
            # A person's hold or order comes first, so check for new ones before any call or hook.
            if (change.call or change.hook) and await self._take_orders():
                change = self._decide(machine_id, decide)
            if change.events or change.record is not self.records[machine_id]:
                await self._commit(FleetUpdate([change]))
            return change

    async def commit_observation(self, machine_id: str, decide: _Decide) -> Change:
        """Like `commit_decision` but batched, for a change that needs no budget and no call."""
        return await self._observations.join((machine_id, decide))

    async def commit_update(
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

    async def take_orders(self) -> None:
        """Read the inbox: note its holds, and move its orders into the machines' records."""
        async with self._lock:
            await self._take_orders()

    async def end_first_round(self) -> None:
        """Mark the first round of probes as over, and store any storm before repairs can begin."""
        async with self._lock:
            self.first_round_at = self._deps.now()
            try:
                await self._commit(FleetUpdate(fleet_record=self.fleet_record))
            except BaseException:
                self.first_round_at = None
                raise

    async def apply_read(self, machine_id: str, machine: Machine | None, asked_at: float) -> None:
        """Store the result of a direct read. `machine` is None if the cloud no longer has it."""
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
                fleet_record = self._with_manual_stops([change], at.steady)
                await self._commit(FleetUpdate([change], fleet_record))

    async def apply_listing(self, machines: Sequence[Machine], asked_at: float) -> set[str]:
        """Store what a listing showed. Returns the ids of machines that are new or have changed."""
        async with self._lock:
            at, fleet, store = self._deps.clock(), self.fleet, self._deps.store
            now = at.steady
            machines = await collect_yielding(
                listings.on_our_clock(machine, at.skew) for machine in machines
            )
            if listings.new_machines(machines, self.records):
                gone_at = await store.documents(fleet.name, GONE_AT)
                machines = listings.without_deleted(machines, gone_at, now)
            adopted = await self._adopt(listings.new_machines(machines, self.records))
            listed = await self._check_staleness(machines, adopted, asked_at, now)
            changes, fleet_record = await self._changes_from_listing(listed, now)
            absent = self.records.keys() - {machine.id for machine in machines}
            changes += observe_cloud.release_unlisted(
                (self.records[machine_id] for machine_id in sorted(absent)), fleet, now
            )
            fleet_record, events = listings.note_success(fleet_record, fleet, machines, now)
            fleet_record, writes = listings.extend_observed_period(
                fleet_record, fleet, at.wall, self._deps.watcher, unbroken=self.is_listed
            )
            if adopted:
                freed = await store.documents(fleet.name, listings.FREED_NAMES)
                reuse_events, reuse_writes = listings.notice_reused_names(
                    machines, self.records, freed, self.vacancies, fleet.name
                )
                events, writes = events + reuse_events, writes + reuse_writes
            gone = [machine for machine in machines if machine.power is Power.GONE]
            was_gone = {machine.id for machine in self.unwatched if machine.power is Power.GONE}
            writes += [
                GONE_AT.put(machine.id, now) for machine in gone if machine.id not in was_gone
            ]
            changed = await self._commit(FleetUpdate(changes, fleet_record, events, writes))

            for seen in listed:
                if seen.believed.power is not seen.record.machine.power:
                    self._read_at[seen.listed.id] = asked_at  # a slow direct read must not undo it
            self._listed_off = observe_cloud.off_if_confirmed(listed, fleet, now)
            self.unwatched = [*self.unclaimed, *gone]
            if not self.is_listed:  # no machine was probed before this
                self.peers.watched_since = now
            self.is_listed = True
            return changed

    def expire_reads(self, machine_id: str) -> None:
        """After a cloud call: ignore the answers to reads and listings that began before now."""
        self._read_at[machine_id] = monotonic()

    def note_fit(self, machine_id: str, at: float) -> None:
        """Note that a probe found the machine fit. Any interruption's cause must come later."""
        self._fit_at[machine_id] = at

    def note_running(self, machine_id: str, at: float) -> None:
        """Note that a direct read found the machine running. A listing may be minutes old."""
        self._running_at[machine_id] = at

    def forget(self, machine_id: str) -> None:
        del self.records[machine_id]
        self.peers.forget_names()
        self._fit_at.pop(machine_id, None)
        self._running_at.pop(machine_id, None)
        self.clocks.pop(machine_id, None)
        self._read_at.pop(machine_id, None)

    # All that follows runs under the lock.

    def _decide(self, machine_id: str, decide: _Decide) -> Change:
        record = self.records[machine_id]
        return Change(record) if record.departed else decide(record)

    async def _commit_observations(self, batch: Sequence[tuple[str, _Decide]]) -> list[Change]:
        changes = await collect_yielding(
            self._decide(machine_id, decide) for machine_id, decide in batch
        )
        to_store = [
            change
            for change in changes
            if change.events
            or change.record is not self.records.get(change.record.machine.id, change.record)
        ]
        if to_store:
            await self._commit(FleetUpdate(to_store))
        return changes

    async def _take_orders(self) -> bool:
        """Returns whether there was any new hold, release or order."""
        inbox = await self._deps.store.inbox.snapshot(self.fleet.name, self._inbox)
        has_changed = inbox.version != self._inbox.version
        self._inbox = inbox
        if has_changed:
            self._restrictions = Restrictions(self.fleet, self._others, inbox.holds)
        # An order for the whole fleet needs a listing to name its machines. Until then it waits,
        # and so do all later orders.
        taken = list(
            takewhile(lambda pending: pending.machine_id or self.is_listed, inbox.pending_orders)
        )
        if taken:
            await self._commit(self._accept_orders(taken), [pending.number for pending in taken])
            self._inbox = replace(inbox, pending_orders=inbox.pending_orders[len(taken) :])
        if has_changed or taken:
            self.on_orders()
        return has_changed or bool(taken)

    def _accept_orders(self, taken: Sequence[PendingOrder]) -> FleetUpdate:
        """A machine's last order replaces its earlier ones. An approval replaces no order."""
        changes = {
            machine_id: plan.accept_order(self.records[machine_id], pending.order)
            for pending in taken
            if pending.order.approval is None
            for machine_id in ([pending.machine_id] if pending.machine_id else self.records)
            if machine_id in self.records and not self.records[machine_id].departed
        }
        for pending in taken:
            record, approval = self.records.get(pending.machine_id or ""), pending.order.approval
            if approval and record and not record.departed:
                change = changes.get(record.machine.id, Change(record))
                changes[record.machine.id] = approvals.accept(
                    change, approval, self.fleet, self._deps.now()
                )
        for_fleet = [
            pending.order
            for pending in taken
            if not pending.machine_id and pending.order.kind in (OrderKind.UP, OrderKind.DOWN)
        ]
        fleet_record = replace(self.fleet_record, order=for_fleet[-1]) if for_fleet else None
        return FleetUpdate([*changes.values()], fleet_record)

    async def _adopt(self, machines: Sequence[Machine]) -> dict[str, MachineRecord]:
        """Claim new machines for this fleet. Returns the claimed machines' records, by id."""
        at, fleet = self._deps.clock(), self.fleet
        by_id = {machine.id: machine for machine in machines}
        new = (observe_cloud.adopt(None, machine, fleet, at.steady) for machine in machines)
        blank = await collect_yielding(
            owe_checks_if_successor(record, self.vacancies.values(), fleet) for record in new
        )
        claimed = await self._deps.store.claim(self.lease, blank, at) if blank else []
        adopted = {
            record.machine.id: observe_cloud.adopt(
                record, by_id[record.machine.id], fleet, at.steady
            )
            for record in claimed
        }
        self.unclaimed = [machine for machine in machines if machine.id not in adopted]
        return adopted

    async def _check_staleness(
        self,
        machines: Sequence[Machine],
        adopted: Mapping[str, MachineRecord],
        asked_at: float,
        now: float,
    ) -> list[ListedMachine]:
        """Pair each listed machine with its record, and with how far to believe the listing."""

        def check(record: MachineRecord, machine: Machine) -> ListedMachine:
            latest = record.machine if self._is_outdated(machine.id, asked_at) else machine
            return listings.check_staleness(record, latest, now)

        pairs = [
            (record, machine)
            for machine in machines
            if (record := adopted.get(machine.id) or self.records.get(machine.id))
            and not record.departed
        ]
        return listings.choose_direct_reads(await collect_yielding(check(*pair) for pair in pairs))

    async def _changes_from_listing(
        self, listed: Sequence[ListedMachine], now: float
    ) -> tuple[list[Change], FleetRecord]:
        changes = await collect_yielding(
            observe_cloud.apply_listing(listed, self.fleet, self.fleet_record, now)
        )
        fleet_record = self._with_manual_stops(changes, now)
        if fleet_record.manual_stops_until != self.fleet_record.manual_stops_until:
            # This listing shows that people are stopping machines, which changes how its other
            # stops are judged. So apply it again.
            changes = await collect_yielding(
                observe_cloud.apply_listing(listed, self.fleet, fleet_record, now)
            )
        return changes, fleet_record

    def _with_manual_stops(self, changes: Sequence[Change], now: float) -> FleetRecord:
        stops = evictions.new_manual_stops(changes, self.records, now)
        return evictions.note_manual_stops(self.fleet_record, stops, now)

    def _is_outdated(self, machine_id: str, asked_at: float) -> bool:
        """Whether a later request was answered first, or a call was made, since `asked_at`."""
        return asked_at < self._read_at.get(machine_id, asked_at)

    async def _commit(self, update: FleetUpdate, orders_taken: Sequence[int] = ()) -> set[str]:
        """Store an update, with what it does to the counts and storms. Returns the changed ids.

        Memory is updated only after the store, so if the write fails, nothing has changed.
        """
        at, name = self._deps.clock(), self.fleet.name
        changes = [self._track_interruptions(change, at) for change in update.changes]
        writes = [*update.writes, *(write for change in changes for write in change.writes)]
        events = [*update.events, *(event for change in changes for event in change.events)]
        pairs = [(self.records.get(change.record.machine.id), change.record) for change in changes]
        pairs = [
            (before, after) for before, after in pairs if after is not before and after != before
        ]
        if not (pairs or events or update.fleet_record or writes or orders_taken):
            return set()

        counts, entered = self._counts_after(pairs, writes)
        fleet_record = update.fleet_record or self.fleet_record
        fleet_record = disruption_budget.with_failed_starts(fleet_record, entered, at.steady)
        fleet_record = daily_limit.with_repairs_begun(fleet_record, self.fleet, pairs, at.steady)
        fleet_record, trial_events = storms.after_trials(
            fleet_record, name, counts, pairs, at.steady
        )
        events += trial_events
        if self.first_round_at is not None:  # with only some machines probed, storms would flicker
            fleet_record, storm_events = storms.review(fleet_record, name, counts)
            events += storm_events
        if not (pairs or events or writes or orders_taken) and fleet_record == self.fleet_record:
            return set()

        entries = await self._deps.store.commit(
            self.lease,
            at,
            records=[after for _, after in pairs],
            events=events,
            fleet=fleet_record if fleet_record != self.fleet_record else None,
            bad_cards=[identity for change in changes for identity in change.bad_cards],
            orders_taken=orders_taken,
            writes=writes,
            unpinned=[change.record.machine.id for change in changes if change.unpin],
        )
        self.records.update({after.machine.id: after for _, after in pairs})
        if any(before is None or before.machine != after.machine for before, after in pairs):
            self.peers.forget_names()
        self.fleet_record, self.counts = fleet_record, +counts  # `+` drops the zeros
        _apply_writes(writes, UNEXPLAINED_INTERRUPTIONS, self.unexplained)
        _apply_writes(writes, VACANCIES, self.vacancies)
        _apply_writes(writes, FAULTS, self.faults)
        if any(write.kind is JOBS for write in writes):
            _apply_writes(writes, JOBS, self._jobs)
            self._update_job_members()
        if entries:
            self._deps.on_events(entries)
            self.on_events()
        if pairs or writes:
            self.on_changes()
        return {after.machine.id for _, after in pairs}

    def _track_interruptions(self, change: Change, at: Moment) -> Change:
        machine_id = change.record.machine.id
        before = self.records.get(machine_id)
        if before is None or before is change.record:
            return change
        fit_at, running_at = self._fit_at.get(machine_id), self._running_at.get(machine_id, 0)
        return causes.track_interruptions(change, before, fit_at, running_at, self.unexplained, at)

    def _counts_after(
        self, pairs: Sequence[_BeforeAndAfter], writes: Sequence[DocumentWrite]
    ) -> tuple[Counter[str], list[str]]:
        """The new counts, and the categories that the changed machines and vacancies are now in."""
        counts, entered = self.counts.copy(), list[str]()
        for before, after in pairs:
            if before:
                counts.subtract(fleet_counts.categories_of(before))
            entered += fleet_counts.categories_of(after)
        vacancies = {write.key: write.value for write in writes if write.kind is VACANCIES}
        for key, vacancy in vacancies.items():
            if key in self.vacancies:
                counts.subtract(fleet_counts.categories_of_vacancy(self.vacancies[key]))
            if isinstance(vacancy, Vacancy):
                entered += fleet_counts.categories_of_vacancy(vacancy)
        counts.update(entered)
        return counts, entered

    def _update_job_members(self) -> None:
        self.peers.has_unfinished_job = has_unfinished_job(self.fleet, self._jobs)
        generations = [job.generation for job in self._jobs.values() if job.generation]
        # If a machine is in several jobs, one with `restart = "all"` sorts last, and so wins.
        generations.sort(key=lambda generation: generation.restart == "all")
        self.peers.jobs = {
            member.machine_id: generation.restart
            for generation in generations
            for member in generation.members
            if member.is_live
        }


def _apply_writes(
    writes: Sequence[DocumentWrite], kind: DocumentKind[Any], documents: dict[str, Any]
) -> None:
    for write in writes:
        if write.kind is not kind:
            continue
        if write.value is None:
            documents.pop(write.key, None)
        else:
            documents[write.key] = write.value

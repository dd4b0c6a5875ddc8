"""The only writer of a fleet's records. Deciding and storing under one lock makes limits hold."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import takewhile

from fleetwatch.clouds.calls import gently
from fleetwatch.config.settings import Fleet
from fleetwatch.engine.books import Books
from fleetwatch.engine.books import Update as Update
from fleetwatch.engine.seat import Seat
from fleetwatch.engine.world import World, monotonic
from fleetwatch.model.event import Change, Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.operation import Failure
from fleetwatch.model.orders import Hold, OrderKind
from fleetwatch.model.papers import Filing
from fleetwatch.model.record import Record
from fleetwatch.policy import listing, manual_stops, namesakes, orders, power, staleness
from fleetwatch.policy.situation import Situation
from fleetwatch.policy.staleness import GONE_AT, Sighting
from fleetwatch.store.convoy import Convoy
from fleetwatch.store.desk import Tray
from fleetwatch.store.store import Lease


class Arbiter(Books):
    def __init__(
        self,
        fleet: Fleet,
        others: Sequence[Fleet],
        lease: Lease,
        world: World,
        seat: Seat,
        stored: tuple[FleetRecord, list[Record]],
    ) -> None:
        super().__init__(fleet, lease, world, stored)
        self.listed = False  # by this process
        self.unclaimed: list[Machine] = []  # selected, but watched by another fleet
        self.strangers: list[Machine] = []  # those, and the ones that were gone when first listed
        self.on_orders: Callable[[], None] = lambda: None
        self._others = [other for other in others if fleet.may_overlap(other)]
        self._seat = seat
        self._lock = asyncio.Lock()
        self._notes = Convoy(self._take_notes, self._lock)
        self._read_at: dict[str, float] = {}
        self._listed_off: dict[str, Machine] = {}  # by the latest listing, and in doubt
        self._tray = Tray()
        self._holds: dict[str | None, Hold] = {}

    def rivals_for(self, machine: Machine) -> tuple[str, ...]:
        return tuple(other.name for other in self._others if other.selects(machine))

    def fleet_situation(self) -> Situation:
        now, hold = self._world.now(), self._holds.get(None)
        return Situation(
            self.fleet,
            now,
            self.state,
            self.census,
            self.surveyed_at,
            hold=hold if hold and hold.stands(now) else None,
            dry_run=self._world.dry_run,
            peers=self.peers,
        )

    def forget(self, machine_id: str) -> None:
        super().forget(machine_id)
        self._read_at.pop(machine_id, None)

    def situation(
        self, record: Record, fresh: bool = False, failure: Failure | None = None
    ) -> Situation:
        now, machine = self._world.now(), record.machine
        holds = (self._holds.get(machine.id), self._holds.get(None))
        # What is under way or owed goes by direct reads, so a failed listing cannot strand it.
        # But only a debt goes ahead of an order that waits for that listing.
        in_hand = bool(record.repair or record.order) and not self._tray.slips
        direct = in_hand or record.owed_start
        is_own = self._seat.is_on(record)
        heir = self._seat.heir(self.fleet.name, self.records.values()) if is_own else None
        return Situation(
            self.fleet,
            now,
            self.state,
            self.census,
            self.surveyed_at,
            fresh=fresh and (self.listed or direct),
            cloud_failure=failure or (None if direct else self.state.failure),
            rivals=self.rivals_for(machine),
            hold=next((hold for hold in holds if hold and hold.stands(now)), None),
            dry_run=self._world.dry_run,
            orders_only=self._world.orders_only,
            is_own=is_own,
            heir=heir.offer.name if heir else None,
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
            self._listed_off = power.off_if_confirmed(sightings, at.steady)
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
            ours = (each for each in tray.holds if each.machine_id or each.fleet == self.fleet.name)
            self._holds = {hold.machine_id: hold for hold in ours}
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

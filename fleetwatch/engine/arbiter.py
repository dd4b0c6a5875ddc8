"""The only writer of a fleet's records. Deciding and storing under one lock makes limits hold."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.world import World, monotonic
from fleetwatch.model.event import Change, Event
from fleetwatch.model.machine import Machine
from fleetwatch.model.operation import Failure
from fleetwatch.model.record import FleetRecord, Record
from fleetwatch.policy import limit, listing, power
from fleetwatch.policy.limit import Situation
from fleetwatch.store.store import Lease, LeaseLost


class Arbiter:
    def __init__(
        self, fleet: Fleet, others: Sequence[Fleet], lease: Lease, world: World, state: FleetRecord
    ) -> None:
        self.fleet = fleet
        self.state = state
        self.records: dict[str, Record] = {}
        self.listed = False  # by this process
        self.surveyed = False
        self.unclaimed: list[Machine] = []  # selected, but watched by another fleet
        self.lease_lost = asyncio.Event()
        self._others = [other for other in others if fleet.may_overlap(other)]
        self._lease = lease
        self._world = world
        self._lock = asyncio.Lock()
        self._read_at: dict[str, float] = {}
        self._present: set[str] = set()
        self._in_slots: set[str] = set()
        self._awaiting_capacity: set[str] = set()

    def remember(self, record: Record) -> None:
        machine_id = record.machine.id
        self.records[machine_id] = record
        for group, belongs in (
            (self._present, not record.departed),
            (self._in_slots, limit.takes_slot(record)),
            (self._awaiting_capacity, limit.awaits_capacity(record)),
        ):
            (group.add if belongs else group.discard)(machine_id)

    def forget(self, machine_id: str) -> None:
        del self.records[machine_id]
        self._read_at.pop(machine_id, None)

    @property
    def has_free_slot(self) -> bool:
        return len(self._in_slots) < limit.slots(len(self._present))

    def rivals(self, machine: Machine) -> tuple[str, ...]:
        return tuple(other.name for other in self._others if other.selects(machine))

    def situation(self, record: Record, fresh: bool, failure: Failure | None) -> Situation:
        # A repair under way goes by direct reads, so a failed listing cannot strand it.
        return Situation(
            self.fleet,
            self._world.now(),
            size=len(self._present),
            slots_taken=len(self._in_slots),
            awaiting_capacity=len(self._awaiting_capacity),
            surveyed=self.surveyed,
            fresh=fresh and (self.listed or record.repair is not None),
            cloud_failure=failure or (None if record.repair else self.state.failure),
            rivals=self.rivals(record.machine),
        )

    async def apply(self, machine_id: str, decide: Callable[[Record], Change]) -> Change:
        async with self._lock:
            record = self.records[machine_id]
            change = Change(record) if record.departed else decide(record)
            await self._commit([change])
            return change

    async def take_look(self, machine_id: str, machine: Machine | None, asked_at: float) -> None:
        def decide(record: Record) -> Change:
            if not self._is_newest(machine_id, asked_at):
                return Change(record)
            return power.looked(record, machine, self.fleet, self._world.now())

        await self.apply(machine_id, decide)

    def outdate_reads(self, machine_id: str) -> None:
        """A call has been made, so no answer to an earlier question can be trusted."""
        self._read_at[machine_id] = monotonic()

    async def take_listing(self, machines: Sequence[Machine], asked_at: float) -> set[str]:
        """Returns the ids of machines that are new or have changed."""
        async with self._lock:
            now = self._world.now()
            before = dict(self.records)
            adopted = await self._adopt(listing.newcomers(machines, self.records))
            sightings = []
            for machine in machines:
                record = adopted.get(machine.id) or self.records.get(machine.id)
                if record and not record.departed:
                    is_news = self._is_newest(machine.id, asked_at)
                    sightings.append((record, machine if is_news else record.machine))
            changes = power.listed(sightings, self.state.listed_at, now)
            state, events = listing.succeeded(self.state, self.fleet, machines, before, now)
            await self._commit(changes, events, state)
            self.listed = True
            return {key for key, record in self.records.items() if record is not before.get(key)}

    async def take_failure(self, failure: Failure) -> None:
        async with self._lock:
            state, events = listing.failed(self.state, self.fleet, failure)
            await self._commit([], events, state)

    async def _adopt(self, machines: Sequence[Machine]) -> dict[str, Record]:
        now, fleet = self._world.now(), self.fleet
        by_id = {machine.id: machine for machine in machines}
        blank = [power.adopt(None, machine, fleet, now) for machine in machines]
        with self._noting_loss():
            stored = await self._world.store.claim(self._lease, blank) if blank else []
        adopted = {
            each.machine.id: power.adopt(each, by_id[each.machine.id], fleet, now)
            for each in stored
        }
        self.unclaimed = [machine for machine in machines if machine.id not in adopted]
        return adopted

    def _is_newest(self, machine_id: str, asked_at: float) -> bool:
        """A slow listing must not undo what a later direct read has shown."""
        if asked_at < self._read_at.get(machine_id, asked_at):
            return False
        self._read_at[machine_id] = asked_at
        return True

    async def _commit(
        self,
        changes: Sequence[Change],
        events: Sequence[Event] = (),
        state: FleetRecord | None = None,
    ) -> None:
        records = [c.record for c in changes if c.record != self.records.get(c.record.machine.id)]
        events = [*events, *(event for change in changes for event in change.events)]
        if not records and not events and state in (None, self.state):
            return
        with self._noting_loss():
            entries = await self._world.store.commit(
                self._lease, self._world.now(), records, events, state
            )
        for record in records:
            self.remember(record)
        self.state = state or self.state
        if entries:
            self._world.on_events(entries)

    @contextmanager
    def _noting_loss(self) -> Iterator[None]:
        try:
            yield
        except LeaseLost:
            self.lease_lost.set()
            raise

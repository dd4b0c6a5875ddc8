"""Where people leave holds and orders. It needs no lease, so it works beside a daemon."""

import asyncio
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from pydantic import TypeAdapter

from fleetwatch.model.documents import DocumentWrite
from fleetwatch.model.events import Event
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import Hold, Order
from fleetwatch.store import tables
from fleetwatch.store.database import Database, StoreError, Transaction
from fleetwatch.store.tables import HOLD, lift_hold, pass_on_fleet_hold, put_hold

_ORDER = TypeAdapter(Order)
_POLL_SECONDS = 0.5
_MOST_POLLS = 4  # after this many polls a wait ends anyway, so that a failed read is retried


@dataclass(frozen=True, slots=True)
class PendingOrder:
    """An order that its fleet has not yet taken."""

    number: int
    machine_id: str | None  # None: the whole fleet
    order: Order


@dataclass(frozen=True, slots=True)
class InboxSnapshot:
    """The holds and one fleet's pending orders, as they were at one moment."""

    version: int = -1  # grows with each hold, release and order
    holds: tuple[Hold, ...] = ()
    pending_orders: tuple[PendingOrder, ...] = ()


class OrderInbox:
    """Commands write to it, and the holder of each fleet's lease reads it."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._written = asyncio.Event()
        self._version, self._polled_at = -1, 0.0

    async def hold(self, holds: Sequence[Hold], events: Sequence[Event], at: Moment) -> None:
        def work(db: Transaction) -> None:
            for hold in holds:
                put_hold(db, hold)

        await self._write(work, events, at)

    async def release(self, holds: Sequence[Hold], events: Sequence[Event], at: Moment) -> None:
        def work(db: Transaction) -> None:
            for hold in holds:
                lift_hold(db, hold)

        await self._write(work, events, at)

    async def pass_on_hold(self, old: str, names: Collection[str], now: float) -> None:
        """Copy the hold on the fleet `old` to the fleets that have replaced it."""
        await self._database.run(
            lambda db: pass_on_fleet_hold(db, old, [(new, None) for new in names], now)
        )
        self._wake_waiters()

    async def give(
        self,
        order: Order,
        to: Sequence[tuple[str, str | None]],
        events: Sequence[Event],
        at: Moment,
    ) -> None:
        """Leave an order. `to` pairs a fleet with a machine's id, or with None for all of it."""

        def work(db: Transaction) -> None:
            for fleet, machine_id in to:
                db.execute(
                    "INSERT INTO orders VALUES (?, ?, ?, ?)",
                    (
                        tables.increment_counter(db, "orders"),
                        fleet,
                        machine_id or "",
                        tables.encode(_ORDER, order),
                    ),
                )

        await self._write(work, events, at)

    async def write_documents(
        self, fleet: str, writes: Sequence[DocumentWrite], events: Sequence[Event], at: Moment
    ) -> None:
        """Write documents that the fleet only reads, such as a job's order, and wake the fleet."""
        await self._write(lambda db: tables.write_documents(db, fleet, writes, at), events, at)

    async def snapshot(self, fleet: str, known: InboxSnapshot | None = None) -> InboxSnapshot:
        """This fleet's orders, and all holds, since a machine's hold follows it across fleets."""

        def work(db: Transaction) -> InboxSnapshot:
            version = tables.read_counter(db, "orders")
            if known and known.version == version:
                return known
            holds = [
                tables.decode(HOLD, text) for (text,) in db.execute("SELECT record FROM holds")
            ]
            query = "SELECT number, machine_id, record FROM orders WHERE fleet = ? ORDER BY number"
            pending_orders = [
                PendingOrder(number, machine_id or None, tables.decode(_ORDER, text))
                for number, machine_id, text in db.execute(query, (fleet,))
            ]
            return InboxSnapshot(version, tuple(holds), tuple(pending_orders))

        return await self._database.run(work, write=False)

    async def wait_for_change(self) -> None:
        """Returns when something may have been written."""
        written = self._written
        if not self._database.is_shared:
            await written.wait()
        for _ in range(_MOST_POLLS):
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await written.wait()
                    return
            await self._poll()

    async def _write(
        self, change: Callable[[Transaction], None], events: Sequence[Event], at: Moment
    ) -> None:
        def work(db: Transaction) -> None:
            tables.increment_counter(db, "orders")  # first, so its row lock serialises these writes
            change(db)
            tables.append_events(db, events, at)

        await self._database.run(work)
        self._wake_waiters()

    async def _poll(self) -> None:
        """Check whether the inbox has changed. One read serves every waiting fleet."""
        if time.monotonic() >= self._polled_at + _POLL_SECONDS:
            self._polled_at, seen = time.monotonic(), self._version
            with suppress(StoreError):  # the next snapshot will hit the same error
                read = partial(tables.read_counter, name="orders")
                self._version = await self._database.run(read, write=False)
            if self._version != seen:
                self._wake_waiters()

    def _wake_waiters(self) -> None:
        self._written.set()
        self._written = asyncio.Event()

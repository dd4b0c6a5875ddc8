"""Give an order through the store, and poll the store until the order is finished.

Whoever holds the fleet's lease carries it out: a daemon, a sweep, or else this process.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from fleetwatch.config.settings import Fleet
from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.engine import Engine
from fleetwatch.model.events import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.store.store import EventTail, Store

_POLL_SECONDS = 0.2

OnEvent = Callable[[Entry], None]


class OrderFollower:
    """Collects the events that concern an order, and passes each to `on_event` as it arrives."""

    def __init__(
        self, tail: EventTail, is_relevant: Callable[[Entry], bool], on_event: OnEvent
    ) -> None:
        self._tail, self._is_relevant, self._on_event = tail, is_relevant, on_event
        self.events: list[Entry] = []

    @classmethod
    async def start(
        cls, store: Store, is_relevant: Callable[[Entry], bool], on_event: OnEvent
    ) -> Self:
        """Call it before the order is given, or the first events are missed."""
        return cls(EventTail(store, await store.last_seq()), is_relevant, on_event)

    async def catch_up(self) -> None:
        async for entries in self._tail:
            for entry in filter(self._is_relevant, entries):
                self.events.append(entry)
                self._on_event(entry)

    async def until(self, is_over: Callable[[], Awaitable[bool]]) -> None:
        """Poll, collecting events, until `is_over` says that there is no more to wait for."""
        over = False
        while not over:
            await asyncio.sleep(_POLL_SECONDS)
            over = await is_over()
            await self.catch_up()


@dataclass(frozen=True, slots=True)
class OrderResult:
    """How an order stood when we stopped following it."""

    subjects: Mapping[str, Sequence[Any]]  # its machines or its job, as JSON
    events: Sequence[Entry]
    notes: Sequence[str]
    summary: str
    exit_code: ExitCode

    def as_json(self) -> dict[str, Any]:
        return {
            **self.subjects,
            "events": self.events,
            "summary": self.summary,
            "exit_code": self.exit_code,
        }

    def __str__(self) -> str:
        return "\n".join([*self.notes, self.summary])


def engine_for_orders(fleets: Sequence[Fleet], deps: Dependencies, only: Collection[str]) -> Engine:
    """An engine that only carries out orders, for the fleets in `only` whose lease is free."""
    return Engine(fleets, replace(deps, orders_only=True), wait_for_leases=True, only=only)

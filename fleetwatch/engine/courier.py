"""Run a fleet's `on_event` hook, which never delays a repair."""

import asyncio
from dataclasses import replace
from fnmatch import fnmatchcase

from fleetwatch.engine.arbiter import Arbiter, Update
from fleetwatch.engine.world import World
from fleetwatch.model.event import Entry, Event
from fleetwatch.model.hooks import Hook
from fleetwatch.policy import hooks
from fleetwatch.store.event_tail import EventTail


class Courier:
    """Hands a fleet's events to `on_event`, in order. After a crash, one may be handed twice."""

    def __init__(self, arbiter: Arbiter, world: World) -> None:
        self.news = asyncio.Event()
        self._arbiter, self._world = arbiter, world
        self._read: int | None = None

    async def begin(self) -> None:
        """A new hook starts from now, not from the beginning of history."""
        if not self._arbiter.fleet.on_event:
            await self._mark(None)
        elif self._arbiter.state.delivered is None:
            await self._mark(await self._world.store.last_seq())

    async def deliver(self) -> None:
        fleet = self._arbiter.fleet
        self._read = self._read or self._arbiter.state.delivered or 0
        async for entries in EventTail(self._world.store, self._read):
            for entry in entries:
                if entry["fleet"] == fleet.name and self._is_wanted(entry):
                    await self._hand_over(entry)
                self._read = entry["seq"]
        if self._read != self._arbiter.state.delivered:
            await self._mark(self._read)

    def _is_wanted(self, entry: Entry) -> bool:
        patterns = self._arbiter.fleet.on_event_for
        is_echo = entry.get("hook") == Hook.ON_EVENT
        return not is_echo and any(fnmatchcase(entry["event"], each) for each in patterns)

    async def _hand_over(self, entry: Entry) -> None:
        fleet = self._arbiter.fleet
        record = self._arbiter.records.get(entry.get("machine_id", ""))
        machine = record.machine if record else None
        result = await self._world.commands.run_hook(Hook.ON_EVENT, fleet, machine, entry)
        name, reason = hooks.event_for(Hook.ON_EVENT, result)
        event = Event(
            name,
            fleet.name,
            entry.get("machine"),
            entry.get("machine_id"),
            hook=Hook.ON_EVENT,
            reason=reason,
            evidence={**hooks.evidence_of(result), "for_seq": entry["seq"]},
        )
        await self._mark(entry["seq"], event)

    async def _mark(self, seq: int | None, *events: Event) -> None:
        await self._arbiter.update(
            lambda state, _: Update([], replace(state, delivered=seq), events)
        )

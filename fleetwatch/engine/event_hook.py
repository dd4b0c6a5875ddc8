"""Run a fleet's `on_event` hook, which never delays a repair."""

import asyncio
from dataclasses import replace
from fnmatch import fnmatchcase

from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.fleet_state import FleetState, FleetUpdate
from fleetwatch.model.events import Entry, Event
from fleetwatch.model.hooks import Hook
from fleetwatch.policy import hooks
from fleetwatch.store.store import EventTail


class EventHookRunner:
    """Hands a fleet's events to `on_event`, in order. After a crash, one may be handed twice."""

    def __init__(self, fleet_state: FleetState, deps: Dependencies) -> None:
        self.news = asyncio.Event()
        self._fleet_state, self._deps = fleet_state, deps
        self._read: int | None = None

    async def begin(self) -> None:
        """A new hook starts from now, not from the beginning of history."""
        if not self._fleet_state.fleet.on_event:
            await self._mark(None)
        elif self._fleet_state.fleet_record.delivered is None:
            await self._mark(await self._deps.store.last_seq())

    async def deliver(self) -> None:
        fleet = self._fleet_state.fleet
        self._read = self._read or self._fleet_state.fleet_record.delivered or 0
        async for entries in EventTail(self._deps.store, self._read):
            for entry in entries:
                if entry["fleet"] == fleet.name and self._is_wanted(entry):
                    await self._hand_over(entry)
                self._read = entry["seq"]
        if self._read != self._fleet_state.fleet_record.delivered:
            await self._mark(self._read)

    def _is_wanted(self, entry: Entry) -> bool:
        patterns = self._fleet_state.fleet.on_event_for
        is_echo = entry.get("hook") == Hook.ON_EVENT
        return not is_echo and any(fnmatchcase(entry["event"], each) for each in patterns)

    async def _hand_over(self, entry: Entry) -> None:
        fleet = self._fleet_state.fleet
        record = self._fleet_state.records.get(entry.get("machine_id", ""))
        machine = record.machine if record else None
        result = await self._deps.commands.run_hook(Hook.ON_EVENT, fleet, machine, entry)
        name, reason = hooks.describe_result(Hook.ON_EVENT, result)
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
        await self._fleet_state.update(
            lambda fleet_record, _: FleetUpdate([], replace(fleet_record, delivered=seq), events)
        )

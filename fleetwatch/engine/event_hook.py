"""Run a fleet's `on_event` hook, which never delays a repair."""

from dataclasses import replace
from fnmatch import fnmatchcase

from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.fleet_state import FleetState, FleetUpdate
from fleetwatch.model.events import Entry, Event
from fleetwatch.model.hooks import Hook
from fleetwatch.policy import hooks
from fleetwatch.store.store import EventTail


class EventHookRunner:
    """Runs `on_event` for a fleet's events, in order. After a crash, an event may be repeated."""

    def __init__(self, fleet_state: FleetState, deps: Dependencies) -> None:
        self._fleet_state, self._deps = fleet_state, deps
        self._read_up_to: int | None = None

    async def prepare(self) -> None:
        """A new hook starts from now, not from the beginning of history."""
        if not self._fleet_state.fleet.on_event:
            await self._store_position(None)
        elif self._fleet_state.fleet_record.delivered is None:
            await self._store_position(await self._deps.store.last_seq())

    async def deliver(self) -> None:
        """Run the hook for each new event that matches `on_event_for`."""
        fleet = self._fleet_state.fleet
        self._read_up_to = self._read_up_to or self._fleet_state.fleet_record.delivered or 0
        async for entries in EventTail(self._deps.store, self._read_up_to):
            for entry in entries:
                if entry["fleet"] == fleet.name and self._is_wanted(entry):
                    await self._run_hook(entry)
                self._read_up_to = entry["seq"]
        if self._read_up_to != self._fleet_state.fleet_record.delivered:
            await self._store_position(self._read_up_to)

    def _is_wanted(self, entry: Entry) -> bool:
        patterns = self._fleet_state.fleet.on_event_for
        is_echo = entry.get("hook") == Hook.ON_EVENT  # the outcome of this very hook
        return not is_echo and any(fnmatchcase(entry["event"], pattern) for pattern in patterns)

    async def _run_hook(self, entry: Entry) -> None:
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
        await self._store_position(entry["seq"], event)

    async def _store_position(self, seq: int | None, *events: Event) -> None:
        await self._fleet_state.commit_update(
            lambda fleet_record, _: FleetUpdate([], replace(fleet_record, delivered=seq), events)
        )

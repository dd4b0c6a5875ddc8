"""`events`: the stored events that pass a person's filters, and those still to come."""

import asyncio
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from fleetwatch.config.settings import Config
from fleetwatch.model.events import SENTENCES, Entry
from fleetwatch.reports.times import local_timestamp
from fleetwatch.services import UsageError
from fleetwatch.services.arguments import time_option
from fleetwatch.store.queries import EventFilter, HistoryQueries
from fleetwatch.store.store import EventTail, Store
from fleetwatch.util.text import did_you_mean, plain

_POLL_SECONDS = 0.25


@dataclass(frozen=True, slots=True)
class TypedFilters:
    """The options of `events`, as they were typed."""

    since: str | None
    until: str | None
    fleets: Sequence[str]
    machines: Sequence[str]
    kinds: Sequence[str]

    def matches_machine(self, name: str, machine_id: str) -> bool:
        return any(
            pattern in (machine_id, name) or fnmatchcase(name.lower(), pattern.lower())
            for pattern in self.machines
        )


async def event_filter(
    filters: TypedFilters, config: Config, history: HistoryQueries, now: float
) -> EventFilter:
    """Check the filters against the history. A name that matches nothing is an error."""
    since = time_option("--since", filters.since, now)
    until = time_option("--until", filters.until, now)
    if since and until and since.start > until.end:
        start, end = local_timestamp(since.start), local_timestamp(until.end)
        raise UsageError(f"--since is {start}, after --until, {end}; give their dates")
    logged = await history.kinds()
    fleets = {fleet.name for fleet in config.fleet} | {fleet for fleet, _ in logged}
    for name in filters.fleets:
        _require_known(name in fleets, "fleet", name, fleets)
    names = {*SENTENCES, *(kind for _, kind in logged)}
    kinds = [form for pattern in filters.kinds for form in _kind_patterns(pattern, names)]
    machines = await history.machines() if filters.machines else []
    for name in filters.machines:
        only_this = replace(filters, machines=[name])
        is_known = any(only_this.matches_machine(machine.name, machine.id) for machine in machines)
        _require_known(is_known, "machine", name, {machine.name for machine in machines})
    ids = {machine.id for machine in machines if filters.matches_machine(machine.name, machine.id)}
    return EventFilter(
        since.start if since else None,
        until.end if until else None,
        filters.fleets or None,
        ids or None,
        kinds or None,
    )


async def follow_events(
    store: Store, after: int, selection: EventFilter, filters: TypedFilters, stop: asyncio.Event
) -> AsyncIterator[list[Entry]]:
    """New events, a page at a time. An idle poll yields an empty page, so the caller can stop."""
    tail = EventTail(store, after)
    selection = replace(selection, machine_ids=None)  # match by name, to include new machines

    def is_wanted(entry: Entry) -> bool:
        machine = entry.get("machine", ""), entry.get("machine_id", "")
        is_named = not filters.machines or (all(machine) and filters.matches_machine(*machine))
        return is_named and selection.matches(entry)

    while not stop.is_set():
        entries: list[Entry] = await anext(tail, [])
        yield list(filter(is_wanted, entries))
        if not entries:
            await asyncio.sleep(_POLL_SECONDS)


def _kind_patterns(pattern: str, names: Collection[str]) -> list[str]:
    """Also match either half of an event's name: "machine" or "evicted" for machine.evicted."""
    forms = [form.format(pattern.lower()) for form in ("{}", "{}.*", "*.{}")]
    is_known = any(map(EventFilter(kinds=forms).matches_kind, names))
    _require_known(
        is_known, "kind of event", pattern, {*names, *(name.partition(".")[2] for name in names)}
    )
    return forms


def _require_known(is_known: bool, noun: str, typed: str, choices: Collection[str]) -> None:
    if not is_known:
        raise UsageError(plain(f"no {noun} is named {typed}{did_you_mean(typed, choices)}"))

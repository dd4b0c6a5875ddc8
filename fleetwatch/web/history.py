"""A machine's history as the page shows it: its own events, and all that happened to its holds."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from fleetwatch.model.events import Entry, timestamp
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.notify.messages import sentence
from fleetwatch.store.queries import EventFilter, HistoryQueries
from fleetwatch.util.text import plain

MOST_EVENTS = 100
_HOLD_EVENTS = ("hold.placed", "hold.released")


async def history_json(
    record: MachineRecord, events: Sequence[Entry], queries: HistoryQueries, at: Moment
) -> list[dict[str, str]]:
    """Oldest first. `events` are the machine's latest."""
    own = await queries.events(EventFilter(machine_ids=[record.machine.id], kinds=_HOLD_EVENTS))
    in_fleet = await queries.events(EventFilter(fleets=[record.fleet], kinds=_HOLD_EVENTS))
    of_fleet = [event for event in in_fleet if not event.get("machine_id")]
    now = timestamp(at.wall)
    logged = sorted([*events, *of_fleet], key=lambda event: event["seq"])
    lines = [
        *((event["ts"], sentence(event)) for event in logged),
        *_expiries(own, record.machine.name, now),
        *_expiries(of_fleet, f"fleet {record.fleet}", now),
    ]
    lines.sort(key=lambda line: line[0])
    return [{"ts": ts, "sentence": text} for ts, text in lines[-MOST_EVENTS:]]


def _expiries(events: Sequence[Entry], subject: str, now: str) -> Iterator[tuple[str, str]]:
    """When timed holds ran out. No process acts at that moment, so the log has no event for it."""
    for event, following in zip_longest(events, events[1:]):
        until = event.get("evidence", {}).get("until")
        if until and until <= (following["ts"] if following else now):
            yield until, plain(f"The hold on {subject} ran out.", 1000)

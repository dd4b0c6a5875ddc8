"""How long each machine was idle, from its `machine.idle` and `machine.idle_over` events."""

import math
from collections import defaultdict
from collections.abc import Sequence

from fleetwatch.config.settings import Fleet
from fleetwatch.model.moment import Moment
from fleetwatch.reports.timeline import Timeline, TimelineState
from fleetwatch.reports.times import Period, seconds_of
from fleetwatch.store.queries import EventFilter
from fleetwatch.store.store import Store

_KINDS = ("machine.idle", "machine.idle_over", "machine.left")


async def idle_seconds(
    fleet: Fleet, timelines: Sequence[Timeline], store: Store, at: Moment, since: float
) -> dict[str, float]:
    """By machine id. A machine is idle from when its work ended, and only while it is up."""
    periods = await _idle_periods(fleet, [timeline.id for timeline in timelines], store, at, since)
    return {
        timeline.id: sum(
            max(min(span.ended, period.end) - max(span.began, period.start), 0)
            for period in periods.get(timeline.id, ())
            for span in timeline.spans
            if span.state is TimelineState.UP
        )
        for timeline in timelines
    }


async def _idle_periods(
    fleet: Fleet, machine_ids: Sequence[str], store: Store, at: Moment, since: float
) -> dict[str, list[Period]]:
    history = store.history
    before = await history.latest_by_machine(EventFilter(None, since, None, machine_ids, _KINDS))
    # Not cut at the range's end: a machine is found idle only `idle_after` after its work ended.
    later = await history.events(EventFilter(since, None, [fleet.name], kinds=_KINDS))
    periods: dict[str, list[Period]] = defaultdict(list)
    idle_since: dict[str, float] = {}
    for event in (*before.values(), *later):
        machine_id, logged_at = event["machine_id"], seconds_of(event["ts"])
        if event["event"] == "machine.idle":
            idle_since[machine_id] = logged_at - event["evidence"]["idle_s"]
        elif machine_id in idle_since:
            periods[machine_id].append(Period(idle_since.pop(machine_id), logged_at))
    # A machine can be idle for longer than `keep_history` keeps its event.
    for record in await history.fleet_records(fleet.name, None):
        if record.idle_since and not record.departed:
            idle_since.setdefault(record.machine.id, at.to_wall(record.idle_since))
    for machine_id, began in idle_since.items():
        periods[machine_id].append(Period(began, math.inf))
    return periods

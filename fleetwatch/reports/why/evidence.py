"""All that bears on some machines over some time: from the store, and else from the cloud."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from fleetwatch.clouds.protocol import Cloud, CloudError, SupportsTasks
from fleetwatch.config.settings import CloudFleet, Fleet
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.cloud_events import UNEXPLAINED_INTERRUPTIONS, CloudEvent, CloudEventKind
from fleetwatch.model.cloud_tasks import CloudTask
from fleetwatch.model.events import INTERRUPTIONS, Entry
from fleetwatch.model.machine import Machine
from fleetwatch.policy.causes import CLOUD_EVENT_SLACK
from fleetwatch.reports.coverage import Coverage
from fleetwatch.reports.interruptions import (
    CONDITIONAL_KINDS,
    CONDITIONS,
    EPISODE,
    KINDS,
    Interruption,
    from_events,
    with_causes,
    with_cloud_events,
)
from fleetwatch.reports.times import Period
from fleetwatch.store.queries import EventFilter
from fleetwatch.store.store import Store
from fleetwatch.util.text import precise_duration

LOOK_BACK = 7 * 86400  # where nothing says how far
_CLOSING_SECONDS = 2
_RECORDS_COME_WITHIN = 25 * 3600
STATES = ("machine.verdict", "machine.started", "machine.left", "action.succeeded", *INTERRUPTIONS)


@dataclass(slots=True)
class CloudHistory:
    """What a cloud said of a fleet. With a `problem`, it is only a part."""

    since: float
    machines: Sequence[Machine] = ()
    cloud_events: Sequence[CloudEvent] = ()
    tasks: Sequence[CloudTask] = ()
    problem: str | None = None


@dataclass(slots=True)
class Sources:
    """Where answers come from: the store, and the clouds when that is not enough."""

    fleets: Sequence[Fleet]
    store: Store  # an empty one, where there is none
    now: float
    keep_history: float
    connect: Callable[[Fleet], Cloud] | None  # None: no cloud is to be asked
    timeout: float = 30  # for each cloud
    cloud_histories: dict[str, CloudHistory] = field(default_factory=dict)  # by fleet

    async def coverage(self, fleet: Fleet) -> Coverage:
        """A long watch outlives its first events, and vouches only for those that are kept."""
        observed_periods = await self.store.history.observed_periods(fleet.name)
        return Coverage(fleet, observed_periods, self.now).after(self.now - self.keep_history)

    async def met(self, machine_ids: Collection[str]) -> list[float]:
        """When we first saw each of those that we have seen."""
        records = await self.store.history.records(machine_ids)
        return [each.adopted_at + each.machine.skew for each in records.values()]

    async def ask(self, fleet: Fleet, since: float) -> CloudHistory | None:
        if self.connect is None or not fleet.has_audit_log:
            return None
        known = self.cloud_histories.get(fleet.name)
        if known is None or (since < known.since and not known.problem):
            known = await _read_cloud(self.connect(fleet), fleet, since, self.timeout)
            self.cloud_histories[fleet.name] = known
        return known


async def _read_cloud(cloud: Cloud, fleet: Fleet, since: float, timeout: float) -> CloudHistory:
    heard = CloudHistory(since)
    try:
        async with asyncio.timeout(timeout):
            listing = (await cloud.list([fleet]))[fleet.name]
            if isinstance(listing, CloudFailure):
                raise CloudError(listing)
            heard.machines = listing
            if isinstance(cloud, SupportsTasks):
                heard.tasks = await cloud.tasks(fleet, since)
            heard.cloud_events = await cloud.cloud_events(fleet, since)
    except CloudError as error:
        heard.problem = error.failure.message
    except TimeoutError:
        heard.problem = f"no answer came within {precise_duration(timeout)}; try a longer --timeout"
    with suppress(CloudError, TimeoutError):
        await asyncio.wait_for(cloud.close(), _CLOSING_SECONDS)
    return heard


@dataclass(frozen=True, slots=True)
class MachineEvidence:
    """What is known of some machines over a window of time."""

    fleet: Fleet
    ids: Collection[str] | None  # None: the whole fleet
    window: Period
    coverage: Coverage
    gaps: Sequence[Period]
    interruptions: Sequence[Interruption]  # those near the window too
    awaited: Collection[str]  # ids of machines for which the cloud's records may still come
    cloud_history: CloudHistory | None = None


async def gather(
    sources: Sources, fleet: Fleet, ids: Collection[str] | None, window: Period, coverage: Coverage
) -> MachineEvidence:
    history = sources.store.history
    # What happens while nobody looks is logged at the next look.
    until = (coverage.next_look(window.end) or window.end) + EPISODE
    wanted = EventFilter(window.start - EPISODE, until, [fleet.name], ids, KINDS)
    # Most of a large fleet's events bear on no interruption, and only the database need read them.
    struck = {
        entry.get("machine_id", "")
        for part in (
            replace(wanted, kinds=INTERRUPTIONS),
            replace(wanted, kinds=CONDITIONAL_KINDS, having=CONDITIONS),
        )
        for entry in await history.events(part)
    }
    wanted = replace(wanted, machine_ids=struck)
    late = replace(wanted, since=until + 0.001, until=until + _RECORDS_COME_WITHIN)
    entries = await history.events(wanted)
    entries += (
        entry
        for entry in await history.events(replace(late, kinds=["machine.explained"]))
        if _was_asked_by(entry, wanted)
    )
    questions = await sources.store.documents(fleet.name, UNEXPLAINED_INTERRUPTIONS)
    awaited = {each.machine_id for each in questions.values() if each.noticed <= until}
    by_machine = defaultdict(list)
    for entry in entries:
        by_machine[entry["machine_id"]].append(entry)
    found = [
        interruption
        for events in by_machine.values()
        for interruption in from_events(with_causes(events), coverage)
    ]
    return MachineEvidence(
        fleet, ids, window, coverage, coverage.gaps(window.start, window.end), found, awaited
    )


def _was_asked_by(entry: Entry, wanted: EventFilter) -> bool:
    noticed = entry.get("evidence", {}).get("noticed")
    return noticed is None or EventFilter(until=wanted.until).matches({**entry, "ts": noticed})


async def with_cloud_history(
    facts: MachineEvidence, sources: Sources, since: float
) -> MachineEvidence:
    """With what the cloud's records add, from that time on."""
    cloud_history = await sources.ask(facts.fleet, since - CLOUD_EVENT_SLACK)
    if cloud_history is None:
        return facts
    names = {trace.name.lower() for trace in cloud_history.cloud_events}
    known = await sources.store.history.machines()
    named = [m.id for m in known if m.fleet == facts.fleet.name and m.name.lower() in names]
    stored = [each.machine for each in (await sources.store.history.records(named)).values()]
    machines = sorted([*stored, *cloud_history.machines], key=lambda m: m.id in (facts.ids or ()))
    ids = {machine.ref.lower(): machine.id for machine in machines}
    found = with_cloud_events(facts.interruptions, _own(cloud_history.cloud_events, ids, facts))
    return replace(facts, interruptions=found, cloud_history=cloud_history)


def _own(
    cloud_events: Sequence[CloudEvent], ids: Mapping[str, str], facts: MachineEvidence
) -> Iterator[tuple[str, CloudEvent]]:
    """A cloud's records may cover machines outside the fleet."""
    lost = {
        each.ref
        for each in cloud_events
        if each.what in (CloudEventKind.DELETED, CloudEventKind.EVICTED)
    }
    for trace in cloud_events:
        machine_id = ids.get(trace.ref, trace.ref)
        if facts.ids is not None:
            is_ours = machine_id in facts.ids
        else:
            is_ours = trace.ref in ids or (trace.ref in lost and _would_select(facts.fleet, trace))
        if is_ours:
            yield machine_id, trace


def _would_select(fleet: Fleet, trace: CloudEvent) -> bool:
    """Of a deleted machine that we never saw, only the name is known."""
    if not isinstance(fleet, CloudFleet) or fleet.tags:
        return False
    return not fleet.names or any(fnmatchcase(trace.name.lower(), n.lower()) for n in fleet.names)


async def unseen(facts: MachineEvidence, sources: Sources) -> dict[str, str]:
    """By name: why a machine could have rebooted or hung, unseen, as the window ended."""
    history, end, lag = sources.store.history, facts.window.end, facts.coverage.lag
    fleet = [facts.fleet.name]
    doubted = EventFilter(None, end + lag, fleet, facts.ids, ["machine.verdict"])
    doubted = replace(doubted, having=[("verdict", "unknown")])
    if facts.ids is None:
        ids = [m.id for m in await history.machines() if m.fleet == facts.fleet.name]
    else:
        ids = list(facts.ids)
    before = await history.latest_by_machine(EventFilter(None, end, fleet, ids, STATES))
    after = await history.events(replace(doubted, since=end))
    return {
        entry["machine"]: entry.get("reason", "")
        for entry in (*before.values(), *after)
        if entry.get("verdict") == "unknown" or (facts.ids and entry["event"] == "machine.left")
    }

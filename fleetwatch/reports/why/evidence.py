"""Resolve a typed name, and gather the evidence about its machines over a time range.

The store is asked first, and a cloud only for what the store does not know.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Literal

from fleetwatch.clouds.protocol import Cloud, CloudError, SupportsTasks
from fleetwatch.config.settings import CloudFleet, Fleet
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.cloud_events import UNEXPLAINED_INTERRUPTIONS, CloudEvent, CloudEventKind
from fleetwatch.model.cloud_tasks import CloudTask
from fleetwatch.model.events import INTERRUPTIONS, Entry
from fleetwatch.model.jobs import JOBS
from fleetwatch.model.machine import Machine
from fleetwatch.policy.causes import CLOUD_EVENT_SLACK
from fleetwatch.policy.cloud_tasks import CLOUD_TASKS
from fleetwatch.reports.coverage import Coverage, read_coverage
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
from fleetwatch.store.queries import EventFilter, KnownMachine
from fleetwatch.store.store import Store
from fleetwatch.util.text import did_you_mean, name_list, plain, precise_duration

LOOK_BACK = 7 * 86400  # how far back to search when no time is given
_CLOSE_TIMEOUT = 2
_CAUSES_COME_WITHIN = 25 * 3600
STATE_KINDS = (
    "machine.verdict",
    "machine.started",
    "machine.left",
    "action.succeeded",
    *INTERRUPTIONS,
)

SubjectKind = Literal["fleet", "machine", "job", "task", "batch-job", "slurm-job"]


class BadName(Exception):
    """The name means nothing, or several things. The message has a hint."""


@dataclass(frozen=True, slots=True)
class Subject:
    """What `why` is asked about."""

    kind: SubjectKind
    fleet: str
    name: str  # a task's is JOB/TASK
    ids: tuple[str, ...] = ()  # of a machine, and of earlier machines that had the same name

    @property
    def in_full(self) -> str:
        """A name that cannot be ambiguous."""
        if self.kind == "fleet":
            return f"{self.fleet}/"
        return self.ids[-1] if self.ids else f"{self.kind}:{self.fleet}/{self.name}"

    def aliases(self) -> set[str]:
        names = {self.name, self.in_full}
        if self.kind != "fleet":
            names |= {f"{self.fleet}/{self.name}", f"{self.kind}:{self.name}"}
        return names | {self.name.partition("/")[2]} if self.kind == "task" else names


@dataclass(slots=True)
class CloudHistory:
    """What a cloud reported about a fleet. It is incomplete if `problem` is set."""

    since: float
    machines: Sequence[Machine] = ()
    cloud_events: Sequence[CloudEvent] = ()
    tasks: Sequence[CloudTask] = ()
    problem: str | None = None


@dataclass(slots=True)
class Sources:
    """Where answers come from: the store, and the clouds when that is not enough."""

    fleets: Sequence[Fleet]
    store: Store  # an empty store, if none exists
    now: float
    keep_history: float
    connect: Callable[[Fleet], Cloud] | None  # None: no cloud is to be asked
    timeout: float = 30  # for each cloud
    cloud_histories: dict[str, CloudHistory] = field(default_factory=dict)  # by fleet

    async def coverage(self, fleet: Fleet) -> Coverage:
        """Cut to `keep_history`: an observed period may be older than the events that are kept."""
        coverage = await read_coverage(fleet, self.store, self.now)
        return coverage.after(self.now - self.keep_history)

    async def first_seen(self, machine_ids: Collection[str]) -> list[float]:
        """When each of these machines was first seen, leaving out those never seen."""
        records = await self.store.history.records(machine_ids)
        return [record.adopted_at + record.machine.skew for record in records.values()]

    async def ask_cloud(self, fleet: Fleet, since: float) -> CloudHistory | None:
        if self.connect is None or not fleet.has_audit_log:
            return None
        known = self.cloud_histories.get(fleet.name)
        if known is None or (since < known.since and not known.problem):
            known = await _read_cloud(self.connect(fleet), fleet, since, self.timeout)
            self.cloud_histories[fleet.name] = known
        return known


@dataclass(frozen=True, slots=True)
class MachineEvidence:
    """What is known of some machines over a window of time."""

    fleet: Fleet
    ids: Collection[str] | None  # None: the whole fleet
    window: Period
    coverage: Coverage
    gaps: Sequence[Period]
    interruptions: Sequence[Interruption]  # includes those just outside the window
    awaited: Collection[str]  # ids of machines whose cause the audit log may yet show
    cloud_history: CloudHistory | None = None


async def find_subject(typed: str, sources: Sources, since: float) -> Subject:
    """The one fleet, machine, job or task that `typed` names. Raises BadName."""
    history = sources.store.history
    others = [
        subject for fleet in sources.fleets for subject in await _stored(fleet, typed, sources)
    ]
    names = {typed, typed.partition("/")[2], typed.removeprefix("machine:")} - {""}
    machines = [machine for name in names for machine in await history.machines(name)]
    found = _named(typed, others, machines, sources)
    if not found:
        machines = await history.machines()
        found = _named(typed, others, machines, sources)
    if not found:
        histories = await asyncio.gather(
            *(sources.ask_cloud(fleet, since) for fleet in sources.fleets)
        )
        for fleet, cloud_history in zip(sources.fleets, histories, strict=True):
            if cloud_history:
                others += _tasks(fleet, (task.key for task in cloud_history.tasks))
                machines += _known_to_cloud(fleet, cloud_history, machines)
        found = _named(typed, others, machines, sources)
    if len(found) == 1:
        return found[0]
    if found:
        choices = name_list([f"{subject.in_full} ({subject.kind})" for subject in found], 10)
        raise BadName(plain(f"{typed} is ambiguous; give one of {choices}", 2000))
    known = {machine.name for machine in machines} | {subject.name for subject in others}
    hint = did_you_mean(typed, known)
    raise BadName(plain(f"no machine, job, fleet or Batch task is named {typed}{hint}"))


def _named(
    typed: str, others: list[Subject], known: list[KnownMachine], sources: Sources
) -> list[Subject]:
    fleets = {fleet.name for fleet in sources.fleets}
    ours = sorted({machine for machine in known if machine.fleet in fleets}, key=_oldest_first)
    by_id = [machine for machine in ours if machine.id == typed and machine.name != typed]
    subjects = [*dict.fromkeys(others), *_machine_subjects(by_id or ours)]
    # Batch ignores case in ids, and so do Azure's names.
    return [subject for subject in subjects if typed in subject.aliases()] or [
        subject for subject in subjects if typed.lower() in map(str.lower, subject.aliases())
    ]


def _oldest_first(machine: KnownMachine) -> tuple[bool, str]:
    return not machine.departed, machine.id


def _machine_subjects(machines: Iterable[KnownMachine]) -> Iterator[Subject]:
    """One subject per name, covering deleted machines too. If live ones share it, one per id."""
    by_name = defaultdict(list)
    for machine in machines:
        by_name[machine.fleet, machine.name].append(machine)
    for (fleet, name), group in by_name.items():
        whole = Subject("machine", fleet, name, tuple(machine.id for machine in group))
        if sum(not machine.departed for machine in group) > 1:
            yield from (replace(whole, ids=(key,)) for key in whole.ids)
        else:
            yield whole


async def _stored(fleet: Fleet, typed: str, sources: Sources) -> list[Subject]:
    history = sources.store.history
    jobs = {*await history.keys(fleet.name, JOBS), *(job.name for job in fleet.supervised)}
    # There may be very many tasks, so take one of each Batch job, and those that end like the name.
    ending = typed.rpartition("/")[2].rpartition(":")[2].lower()
    keys = await history.keys(fleet.name, CLOUD_TASKS)
    near = {key.partition("/")[0]: key for key in keys}.values()
    return [
        Subject("fleet", fleet.name, fleet.name),
        *(Subject("job", fleet.name, name) for name in jobs),
        *_tasks(fleet, {*near, *(key for key in keys if key.lower().endswith(ending))}),
    ]


def _tasks(fleet: Fleet, keys: Iterable[str]) -> Iterator[Subject]:
    for key in keys:
        yield Subject("task", fleet.name, key)
        yield Subject("batch-job", fleet.name, key.partition("/")[0])


def _known_to_cloud(
    fleet: Fleet, cloud_history: CloudHistory, known: list[KnownMachine]
) -> list[KnownMachine]:
    """The machines that only the cloud knows. One found only in the audit log has its ref as id."""
    listed = [
        KnownMachine(machine.id, fleet.name, machine.name, False)
        for machine in cloud_history.machines
    ]
    names = {machine.name.lower() for machine in (*listed, *known)}
    ids = {machine.id for machine in known}
    named = {
        (event.ref, event.name)
        for event in cloud_history.cloud_events
        if event.name.lower() not in names
    }
    return [
        *(machine for machine in listed if machine.id not in ids),
        *(KnownMachine(ref, fleet.name, name, True) for ref, name in named),
    ]


async def _read_cloud(cloud: Cloud, fleet: Fleet, since: float, timeout: float) -> CloudHistory:
    history = CloudHistory(since)
    try:
        async with asyncio.timeout(timeout):
            listing = (await cloud.list([fleet]))[fleet.name]
            if isinstance(listing, CloudFailure):
                raise CloudError(listing)
            history.machines = listing
            if isinstance(cloud, SupportsTasks):
                history.tasks = await cloud.tasks(fleet, since)
            history.cloud_events = await cloud.cloud_events(fleet, since)
    except CloudError as error:
        history.problem = error.failure.message
    except TimeoutError:
        history.problem = (
            f"no answer came within {precise_duration(timeout)}; try a longer --timeout"
        )
    with suppress(CloudError, TimeoutError):
        await asyncio.wait_for(cloud.close(), _CLOSE_TIMEOUT)
    return history


async def gather_evidence(
    sources: Sources, fleet: Fleet, ids: Collection[str] | None, window: Period, coverage: Coverage
) -> MachineEvidence:
    history = sources.store.history
    # What happens while nobody is watching is logged at the next observation.
    until = (coverage.next_look(window.end) or window.end) + EPISODE
    wanted = EventFilter(window.start - EPISODE, until, [fleet.name], ids, KINDS)
    # Most of a large fleet's events are not about interruptions, so first let the database find the
    # machines that were interrupted.
    interrupted = {
        entry.get("machine_id", "")
        for part in (
            replace(wanted, kinds=INTERRUPTIONS),
            replace(wanted, kinds=CONDITIONAL_KINDS, having=CONDITIONS),
        )
        for entry in await history.events(part)
    }
    wanted = replace(wanted, machine_ids=interrupted)
    late = replace(wanted, since=until + 0.001, until=until + _CAUSES_COME_WITHIN)
    entries = await history.events(wanted)
    entries += (
        entry
        for entry in await history.events(replace(late, kinds=["machine.explained"]))
        if _explains_one_within(entry, wanted)
    )
    unexplained = await sources.store.documents(fleet.name, UNEXPLAINED_INTERRUPTIONS)
    awaited = {pending.machine_id for pending in unexplained.values() if pending.noticed <= until}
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


def _explains_one_within(entry: Entry, wanted: EventFilter) -> bool:
    noticed = entry.get("evidence", {}).get("noticed")
    return noticed is None or EventFilter(until=wanted.until).matches({**entry, "ts": noticed})


async def with_cloud_history(
    facts: MachineEvidence, sources: Sources, since: float
) -> MachineEvidence:
    """Add what the cloud's audit log has, from that time on."""
    cloud_history = await sources.ask_cloud(facts.fleet, since - CLOUD_EVENT_SLACK)
    if cloud_history is None:
        return facts
    names = {event.name.lower() for event in cloud_history.cloud_events}
    known = await sources.store.history.machines()
    named = [
        machine.id
        for machine in known
        if machine.fleet == facts.fleet.name and machine.name.lower() in names
    ]
    stored = [record.machine for record in (await sources.store.history.records(named)).values()]
    machines = sorted(
        [*stored, *cloud_history.machines], key=lambda machine: machine.id in (facts.ids or ())
    )
    ids = {machine.ref.lower(): machine.id for machine in machines}
    found = with_cloud_events(
        facts.interruptions, _of_our_machines(cloud_history.cloud_events, ids, facts)
    )
    return replace(facts, interruptions=found, cloud_history=cloud_history)


def _of_our_machines(
    cloud_events: Sequence[CloudEvent], ids: Mapping[str, str], facts: MachineEvidence
) -> Iterator[tuple[str, CloudEvent]]:
    """Each event with its machine's id. An audit log may cover machines outside the fleet."""
    lost = {
        event.ref
        for event in cloud_events
        if event.what in (CloudEventKind.DELETED, CloudEventKind.EVICTED)
    }
    for event in cloud_events:
        machine_id = ids.get(event.ref, event.ref)
        if facts.ids is not None:
            is_ours = machine_id in facts.ids
        else:
            is_ours = event.ref in ids or (event.ref in lost and _would_select(facts.fleet, event))
        if is_ours:
            yield machine_id, event


def _would_select(fleet: Fleet, event: CloudEvent) -> bool:
    """Whether the fleet would select a deleted machine of which only the name is known."""
    if not isinstance(fleet, CloudFleet) or fleet.tags:
        return False
    return not fleet.names or any(
        fnmatchcase(event.name.lower(), glob.lower()) for glob in fleet.names
    )


async def unjudged_machines(facts: MachineEvidence, sources: Sources) -> dict[str, str]:
    """Machines that could have rebooted or hung unseen at the window's end, as {name: reason}."""
    history, end, lag = sources.store.history, facts.window.end, facts.coverage.lag
    fleet = [facts.fleet.name]
    doubted = EventFilter(None, end + lag, fleet, facts.ids, ["machine.verdict"])
    doubted = replace(doubted, having=[("verdict", "unknown")])
    if facts.ids is None:
        ids = [
            machine.id for machine in await history.machines() if machine.fleet == facts.fleet.name
        ]
    else:
        ids = list(facts.ids)
    before = await history.latest_by_machine(EventFilter(None, end, fleet, ids, STATE_KINDS))
    after = await history.events(replace(doubted, since=end))
    return {
        entry["machine"]: entry.get("reason", "")
        for entry in (*before.values(), *after)
        if entry.get("verdict") == "unknown" or (facts.ids and entry["event"] == "machine.left")
    }

"""What a typed name means. The store is asked first, and the clouds only if it does not know."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from fleetwatch.config.settings import Fleet
from fleetwatch.model.jobs import JOBS
from fleetwatch.policy.cloud_tasks import CLOUD_TASKS
from fleetwatch.reports.why.evidence import CloudHistory, Sources
from fleetwatch.store.queries import KnownMachine
from fleetwatch.util.text import did_you_mean, name_list, plain

Kind = Literal["fleet", "machine", "job", "task", "batch-job"]


class BadName(Exception):
    """The name means nothing, or several things. The message has a hint."""


@dataclass(frozen=True, slots=True)
class Subject:
    """What `why` is asked about."""

    kind: Kind
    fleet: str
    name: str  # a task's is JOB/TASK
    ids: tuple[str, ...] = ()  # of a machine, and of those that bore its name before

    @property
    def in_full(self) -> str:
        if self.kind == "fleet":
            return f"{self.fleet}/"
        return self.ids[-1] if self.ids else f"{self.kind}:{self.fleet}/{self.name}"

    def goes_by(self) -> set[str]:
        names = {self.name, self.in_full}
        if self.kind != "fleet":
            names |= {f"{self.fleet}/{self.name}", f"{self.kind}:{self.name}"}
        return names | {self.name.partition("/")[2]} if self.kind == "task" else names


async def find(typed: str, sources: Sources, since: float) -> Subject:
    history = sources.store.history
    others = [each for fleet in sources.fleets for each in await _stored(fleet, typed, sources)]
    names = {typed, typed.partition("/")[2], typed.removeprefix("machine:")} - {""}
    machines = [each for name in names for each in await history.machines(name)]
    found = _named(typed, others, machines, sources)
    if not found:
        machines = await history.machines()
        found = _named(typed, others, machines, sources)
    if not found:
        heard = await asyncio.gather(*(sources.ask(each, since) for each in sources.fleets))
        for fleet, cloud_history in zip(sources.fleets, heard, strict=True):
            if cloud_history:
                others += _tasks(fleet, (task.key for task in cloud_history.tasks))
                machines += _heard_of(fleet, cloud_history, machines)
        found = _named(typed, others, machines, sources)
    if len(found) == 1:
        return found[0]
    if found:
        choices = name_list([f"{each.in_full} ({each.kind})" for each in found], 10)
        raise BadName(plain(f"{typed} is ambiguous; give one of {choices}", 2000))
    known = {each.name for each in machines} | {each.name for each in others}
    hint = did_you_mean(typed, known)
    raise BadName(plain(f"no machine, job, fleet or Batch task is named {typed}{hint}"))


def _named(
    typed: str, others: list[Subject], known: list[KnownMachine], sources: Sources
) -> list[Subject]:
    fleets = {fleet.name for fleet in sources.fleets}
    ours = sorted({each for each in known if each.fleet in fleets}, key=_oldest_first)
    by_id = [each for each in ours if each.id == typed and each.name != typed]
    subjects = [*dict.fromkeys(others), *_lineages(by_id or ours)]
    # Batch ignores case in ids, and so do Azure's names.
    return [each for each in subjects if typed in each.goes_by()] or [
        each for each in subjects if typed.lower() in map(str.lower, each.goes_by())
    ]


def _oldest_first(machine: KnownMachine) -> tuple[bool, str]:
    return not machine.departed, machine.id


def _lineages(machines: Iterable[KnownMachine]) -> Iterator[Subject]:
    """A machine that took a deleted one's name carries on its story. Two live ones are two."""
    bearers = defaultdict(list)
    for machine in machines:
        bearers[machine.fleet, machine.name].append(machine)
    for (fleet, name), group in bearers.items():
        whole = Subject("machine", fleet, name, tuple(each.id for each in group))
        if sum(not each.departed for each in group) > 1:
            yield from (replace(whole, ids=(key,)) for key in whole.ids)
        else:
            yield whole


async def _stored(fleet: Fleet, typed: str, sources: Sources) -> list[Subject]:
    history = sources.store.history
    jobs = {*await history.keys(fleet.name, JOBS), *(job.name for job in fleet.supervised)}
    # There may be a great many tasks. Those of a job that is near the name are enough.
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


def _heard_of(
    fleet: Fleet, cloud_history: CloudHistory, known: list[KnownMachine]
) -> list[KnownMachine]:
    """A machine that only the records name has no id, so its ref stands in."""
    listed = [
        KnownMachine(each.id, fleet.name, each.name, False) for each in cloud_history.machines
    ]
    names, ids = {each.name.lower() for each in (*listed, *known)}, {each.id for each in known}
    named = {
        (each.ref, each.name)
        for each in cloud_history.cloud_events
        if each.name.lower() not in names
    }
    return [
        *(each for each in listed if each.id not in ids),
        *(KnownMachine(ref, fleet.name, name, True) for ref, name in named),
    ]

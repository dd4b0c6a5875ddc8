"""A run of a job or a Batch task that failed: when, and on which machines."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from fleetwatch.model.cloud_tasks import CloudTask, TaskPlacement
from fleetwatch.model.events import Entry
from fleetwatch.model.jobs import GENERATIONS, JOBS, EndCause, JobEvent, MemberLoss
from fleetwatch.reports.times import seconds_of
from fleetwatch.store.queries import EventFilter
from fleetwatch.store.store import Store

_FOUND_OFF = (MemberLoss.EVICTED, MemberLoss.OFF, MemberLoss.GONE)
_MEMBER_KINDS = (JobEvent.MEMBER_LOST, JobEvent.MEMBER_EXITED, JobEvent.STALLED)
JOB_KINDS = (JobEvent.ENDED, *_MEMBER_KINDS)


@dataclass(frozen=True, slots=True)
class RunPart:
    """One machine's part in a run."""

    machine: str
    began: float
    loss: str = ""  # how the job's supervisor saw the machine lost; a phrase to follow its name
    off_by: float | None = None  # when the supervisor found it off, if it did


@dataclass(frozen=True, slots=True)
class FailedRun:
    """A run of a job, of one of its ranks or of a task, that failed or was cut short."""

    title: str  # "Task solver/mpi"
    noun: str  # "task" or "job"
    at: float
    parts: Mapping[str, RunPart] = field(default_factory=dict)  # by machine id
    how: str = ""
    verb: str = "failed"
    has_exited: bool = False  # its command ended with a status
    # A listing and a probe after the failure showed that no machine was lost.
    is_checked: bool = False
    source: str = "fleetwatch"  # who says when it began and ended
    launched: float | None = None  # its first launch, if its parts are later launches of its ranks
    stalled: Sequence[Entry] = ()  # the members that had stalled, as JSON

    @property
    def began(self) -> float:
        return self.launched or min((part.began for part in self.parts.values()), default=self.at)

    @property
    def node_hours(self) -> float:
        starts = (self.launched or part.began for part in self.parts.values())
        return sum(max(self.at - start, 0) for start in starts) / 3600


def of_task(task: CloudTask) -> list[FailedRun]:
    """The task's runs that failed or were cut short. Batch requeues a task that is cut short."""
    title = f"Task {task.key}"
    primaries = [
        placement for placement in task.placements if placement.subtask == 0 and placement.began
    ]
    runs = [
        FailedRun(title, "task", run.ended, _parts(task, run.began or 0), verb="was cut short")
        for run in primaries
        if run.ended and not (task.state == "completed" and run.began == task.began)
    ]
    if task.failure and task.ended:
        parts = _parts(task, task.began or task.ended)
        status = "" if task.exit_code is None else f"exit code {task.exit_code}, "
        how, exited = f"{status}{task.failure}", task.exit_code is not None
        runs.append(FailedRun(title, "task", task.ended, parts, how, has_exited=exited))
    return runs


def _parts(task: CloudTask, began: float) -> dict[str, RunPart]:
    def distance(placement: TaskPlacement) -> float:
        return abs(placement.began - began) if placement.began else math.inf

    nearest = {
        placement.subtask: placement
        for placement in sorted(task.placements, key=distance, reverse=True)
    }
    return {
        placement.machine_id: RunPart(placement.machine, placement.began or began)
        for placement in nearest.values()
    }


def is_failure(entry: Entry) -> bool:
    if entry["event"] == JobEvent.ENDED:
        return entry.get("code") in (EndCause.FAILED, EndCause.LOST)
    return bool(entry["event"] != JobEvent.MEMBER_EXITED or entry["evidence"].get("status") != 0)


async def of_job(entry: Entry, store: Store) -> FailedRun:
    """The failure that one of a job's events describes."""
    fleet, job, evidence = entry["fleet"], entry["job"], entry["evidence"]
    key, logged = f"{job}/{evidence.get('generation')}", seconds_of(entry["ts"])
    generation = (await store.documents(fleet, GENERATIONS, key)).get(key)
    if generation is None and (record := (await store.documents(fleet, JOBS, job)).get(job)):
        generation = (
            record.generation if record.generation and record.generation.key == key else None
        )
    if "members" not in evidence and not (generation and generation.restart == "all"):
        title = f"Rank {evidence['rank']} of job {job}"
        return _of_members(title, [evidence], logged, entry["reason"], is_checked=False)
    if generation:
        evidence = generation.as_json()
    title = f"Job {job} (generation {evidence['generation']})"
    how = (generation and generation.reason) or entry["reason"]
    is_checked = evidence["cause"] == EndCause.FAILED and bool(evidence["ended"])
    if evidence["restart"] == "member" and evidence["ended"]:
        # Its ranks failed and were relaunched one by one, so it failed only when the last ended.
        run = _of_members(title, evidence["members"], logged, how, is_checked=is_checked)
        began, ended = seconds_of(evidence["began"]), seconds_of(evidence["ended"])
        return replace(run, launched=began, at=ended)
    # Date the failure by the first member that failed, since stopping the rest may take minutes.
    during = EventFilter(
        seconds_of(evidence["began"]), logged, [fleet], None, _MEMBER_KINDS, [("job", job)]
    )
    for member_event in filter(is_failure, await store.history.events(during)):
        if member_event["evidence"]["generation"] == evidence["generation"]:
            logged = min(logged, seconds_of(member_event["ts"]))
    return _of_members(title, evidence["members"], logged, how, is_checked=is_checked)


def _of_members(
    title: str, members: Sequence[Entry], logged: float, how: str, *, is_checked: bool
) -> FailedRun:
    ends = [
        seconds_of(member["ended"])
        for member in members
        if member["ended"] and (member["loss"] or (member["exited"] and member["status"] != 0))
    ]
    parts = {
        member["machine_id"]: RunPart(
            member["machine"],
            seconds_of(member["began"]),
            member["detail"] if member["loss"] else "",
            seconds_of(member["ended"])
            if member["ended"] and member["loss"] in _FOUND_OFF
            else None,
        )
        for member in members
    }
    stalled = [member for member in members if member.get("stall")]
    at = min([*ends, logged])
    return FailedRun(title, "job", at, parts, how, is_checked=is_checked, stalled=stalled)

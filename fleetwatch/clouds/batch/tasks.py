"""Tasks, and the nodes that ran them."""

import math

from fleetwatch.clouds.batch.api import Json, changed_since, moment
from fleetwatch.clouds.batch.errors import JOB_GONE, TASK_GONE
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.batch.nodes import describe, lineage
from fleetwatch.clouds.batch.survey import Job, Survey
from fleetwatch.model.task import Placement, Task
from fleetwatch.util.aio import together

_TASK_FIELDS = (
    "id,state,stateTransitionTime,previousState,previousStateTransitionTime,"
    "executionInfo,nodeInfo,multiInstanceSettings"
)
_SUBTASK_FIELDS = "id,nodeInfo,startTime,endTime,exitCode,result,failureInfo"


async def read_tasks(survey: Survey, fleet: BatchFleet, since: float) -> list[Task]:
    jobs = await survey.jobs(fleet, since)
    by_job = await together(_of_job(survey, job, since) for job in jobs)
    return [task for tasks in by_job for task in tasks]


async def _of_job(survey: Survey, job: Job, since: float) -> list[Task]:
    where = f"(state eq 'running') or ({changed_since(since)})"
    path = ("jobs", job.id, "tasks")
    bodies = await survey.api.all(*path, select=_TASK_FIELDS, where=where, gone=JOB_GONE)
    # One that has only ever waited in the queue has no story yet.
    bodies = [each for each in bodies if each["state"] != "active" or each.get("previousState")]
    wide = [each for each in bodies if _instances(each) > 1]
    answers = await together(
        survey.api.all(*path, each["id"], "subtasksinfo", select=_SUBTASK_FIELDS, gone=TASK_GONE)
        for each in wide
    )
    subtasks = {each["id"]: answer for each, answer in zip(wide, answers, strict=True)}
    return [await _task(survey, job, each, subtasks.get(each["id"], [])) for each in bodies]


async def _task(survey: Survey, job: Job, body: Json, subtasks: list[Json]) -> Task:
    run = body.get("executionInfo") or {}
    primary = {**run, "id": 0, "nodeInfo": body.get("nodeInfo")}
    if body["state"] == "active" and body.get("previousState") == "running":
        # Back in the queue. Only its changes of state still date the run that was cut short.
        primary["startTime"] = body.get("previousStateTransitionTime")
        primary["endTime"] = body.get("stateTransitionTime")
    parts = {part["id"]: part for part in (*subtasks, primary)}
    placements = [await _placement(survey, job, parts[number]) for number in sorted(parts)]
    is_over = body["state"] == "completed"
    return Task(
        job=job.id,
        id=body["id"],
        pool=_pool(job, primary),
        state=body["state"],
        began=moment(primary.get("startTime")),
        ended=moment(run.get("endTime") or body.get("stateTransitionTime")) if is_over else None,
        exit_code=run.get("exitCode"),
        failure=_failure(run) if is_over else None,
        retries=run.get("retryCount") or 0,
        placements=tuple(filter(None, placements)),
    )


async def _placement(survey: Survey, job: Job, part: Json) -> Placement | None:
    name = (part.get("nodeInfo") or {}).get("nodeId")
    if not name:
        return None
    pool, began, ended = _pool(job, part), *map(moment, map(part.get, ("startTime", "endTime")))
    names = lineage(survey.api.url, pool, name)
    at = began or ended or math.inf
    known = survey.roster.bearer(names, at)
    if known is None or known.seen_at < at:
        await survey.nodes(pool)  # the name may have passed to a node that we have not met
        known = survey.roster.bearer(names, at)
    machine_id = known.id if known else names
    return Placement(
        machine_id, name, part["id"], began, ended, part.get("exitCode"), _failure(part)
    )


def _instances(task: Json) -> int:
    return int((task.get("multiInstanceSettings") or {}).get("numberOfInstances") or 1)


def _pool(job: Job, part: Json) -> str:
    """A job can be moved to another pool, so the node's own comes first."""
    return str((part.get("nodeInfo") or {}).get("poolId") or job.pool).lower()


def _failure(run: Json) -> str | None:
    failed = run.get("failureInfo") or run.get("result") == "failure"
    return describe(run.get("failureInfo") or {}) if failed else None

"""Keep what a cloud's scheduler reports of its tasks, which it forgets once their job is gone."""

from dataclasses import replace

from fleetwatch.model.cloud_tasks import CloudTask
from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.events import Event, timestamp

CLOUD_TASKS = DocumentKind("task", CloudTask, is_history=True)


def merge_task(stored: CloudTask | None, task: CloudTask) -> CloudTask:
    """Keep earlier runs: the cloud shows only the latest, and no nodes once their pool is gone."""
    runs = (*(stored.placements if stored else ()), *task.placements)
    # Once a node is gone, the cloud gives only the beginning of its id.
    ids = {(run.machine, run.began): run.machine_id for run in reversed(runs)}
    placements = {
        (run.subtask, run.machine, run.began): replace(
            run, machine_id=max(run.machine_id, ids[run.machine, run.began], key=len)
        )
        for run in runs
    }
    dated = {(subtask, machine) for subtask, machine, began in placements if began}
    kept = (
        run for run in placements.values() if run.began or (run.subtask, run.machine) not in dated
    )
    return replace(task, placements=tuple(kept))


def failure_events(stored: CloudTask | None, task: CloudTask, fleet: str) -> list[Event]:
    """One event for each run that has failed, however often the task is read."""
    if not task.failure or (stored and stored.failure and stored.ended == task.ended):
        return []
    evidence = {
        "task": task.key,
        "pool": task.pool,
        "began": task.began and timestamp(task.began),
        "ended": task.ended and timestamp(task.ended),
        "exit_code": task.exit_code,
        "machines": sorted({run.machine for run in task.placements}),
    }
    return [Event("task.failed", fleet, reason=f"{task.key} ({task.failure})", evidence=evidence)]

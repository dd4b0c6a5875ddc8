"""Keep what Batch says of its tasks, since it forgets them with their job."""

from dataclasses import replace

from fleetwatch.model.cloud_tasks import CloudTask
from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.events import Event, timestamp

CLOUD_TASKS = DocumentKind("task", CloudTask, is_history=True)


def merge_task(stored: CloudTask | None, task: CloudTask) -> CloudTask:
    """Batch shows only a task's latest run, and names no nodes once their pool is deleted."""
    runs = (*(stored.placements if stored else ()), *task.placements)
    # Once a node is gone, Batch gives only the beginning of its id.
    ids = {(each.machine, each.began): each.machine_id for each in reversed(runs)}
    placements = {
        (each.subtask, each.machine, each.began): replace(
            each, machine_id=max(each.machine_id, ids[each.machine, each.began], key=len)
        )
        for each in runs
    }
    dated = {(subtask, machine) for subtask, machine, began in placements if began}
    kept = (p for p in placements.values() if p.began or (p.subtask, p.machine) not in dated)
    return replace(task, placements=tuple(kept))


def failure_events(stored: CloudTask | None, task: CloudTask, fleet: str) -> list[Event]:
    if not task.failure or (stored and stored.failure and stored.ended == task.ended):
        return []
    evidence = {
        "task": task.key,
        "pool": task.pool,
        "began": task.began and timestamp(task.began),
        "ended": task.ended and timestamp(task.ended),
        "exit_code": task.exit_code,
        "machines": sorted({each.machine for each in task.placements}),
    }
    return [Event("task.failed", fleet, reason=f"{task.key} ({task.failure})", evidence=evidence)]

from dataclasses import replace

from fleetwatch.model.cloud_tasks import CloudTask, TaskPlacement
from fleetwatch.policy import cloud_tasks
from tests.policy.tables import table

FIRST = TaskPlacement("node1/whole-id", "node1", 0, began=100)
ENDED = replace(FIRST, ended=150)
RETRY = TaskPlacement("node2/whole-id", "node2", 0, began=200)


def task(*placements, **fields):
    return CloudTask("job", "mpi", "pool", "running", placements=placements, **fields)


@table(
    "stored, read, placements",
    {
        "a new task is taken as it is": (None, task(FIRST), (FIRST,)),
        "a run is brought up to date": (task(FIRST), task(ENDED), (ENDED,)),
        "an earlier run is kept": (task(FIRST), task(RETRY), (FIRST, RETRY)),
        "nodes outlive their pool": (task(FIRST), task(), (FIRST,)),
        "so does a node's whole id": (
            task(FIRST),
            task(replace(ENDED, machine_id="node1")),
            (ENDED,),
        ),
        "a run that gets its date is one run": (
            task(replace(FIRST, began=None)),
            task(FIRST),
            (FIRST,),
        ),
    },
)
def test_what_is_kept_of_a_task(stored, read, placements):
    assert cloud_tasks.merge_task(stored, read).placements == placements


FAILED = task(FIRST, failure="FailureExitCode", ended=150)


@table(
    "stored, read, events",
    {
        "a failure": (task(FIRST), FAILED, ["task.failed"]),
        "even at first sight": (None, FAILED, ["task.failed"]),
        "once": (FAILED, FAILED, []),
        "and again for another run": (FAILED, replace(FAILED, ended=250), ["task.failed"]),
        "not a success": (task(FIRST), task(ENDED, ended=150, exit_code=0), []),
    },
)
def test_when_a_task_is_logged(stored, read, events):
    assert [event.event for event in cloud_tasks.failure_events(stored, read, "tiles")] == events

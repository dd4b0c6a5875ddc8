"""What `job status` says."""

from dataclasses import replace

from fleetwatch.model.jobs import EndCause, JobPhase
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy.jobs.status import job_status
from tests.policy.jobs.builders import (
    DEAD,
    FAILED,
    FINISHED,
    LAUNCHING,
    LOST,
    RUNNING,
    SILENT,
    STOPPING,
    a_job,
    a_job_order,
    a_spec,
    a_stray,
    case,
    ended_job,
    running_job,
    table,
)

RUNS = running_job(RUNNING, RUNNING)
GAVE_UP = ended_job(DEAD, FAILED, cause=EndCause.FAILED, phase=JobPhase.FAILED)
SHORT = Block(BlockCode.SIZE, "too few machines")
SILENCE = Block(BlockCode.SILENT, "no answer")


@table(
    case("one that has failed", True, job=GAVE_UP),
    case("one with a stored cause for it", True, job=replace(RUNS, concern=SILENCE)),
    case("not one that has failed and left the config", False, job=GAVE_UP, spec=None),
    case("not one that only waits", False, job=a_job(block=SHORT)),
    case("not one that a person stopped", False, job=a_job(phase=JobPhase.STOPPED)),
    case("not one whose command was edited", False, job=RUNS, spec=a_spec(command="other")),
)
def test_which_jobs_need_attention(given, expected):
    assert job_status(**{"spec": a_spec()} | given).needs_attention is expected


@table(
    case("that it is new", "not launched yet", job=a_job()),
    case("what it waits for", "too few machines", job=a_job(block=SHORT)),
    case("what needs a person, before that", "no answer", job=a_job(block=SHORT, concern=SILENCE)),
    case(
        "who stopped it",
        "ann stopped it",
        job=a_job(phase=JobPhase.STOPPED, order=a_job_order("stop")),
    ),
    case("how to go on after a failure", "`job start`", job=GAVE_UP),
    case("its failures so far", "2 failures", job=ended_job(DEAD, FAILED, failures=2)),
    case("where a second copy is", "vm2", job=replace(RUNS, strays=(a_stray(0, "vm2"),))),
    case(
        "how to apply an edit",
        "`job stop` and then `job start`",
        job=RUNS,
        spec=a_spec(command="other"),
    ),
    case(
        "that the fleet is to be stopped",
        "fleet is stopped",
        job=a_job(phase=JobPhase.DONE, owes_down=True),
    ),
)
def test_what_the_note_says(given, expected):
    assert expected in job_status(**{"spec": a_spec()} | given).note


def test_a_member_counts_as_running_until_it_is_known_to_be_dead():
    job = running_job(RUNNING, LAUNCHING, STOPPING | SILENT, LOST, FINISHED)
    assert job_status(job, a_spec()).running == 3

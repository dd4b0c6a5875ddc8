"""Which machines run a job, which is its head, and when it may be launched."""

from dataclasses import replace

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.jobs import EndCause, JobPhase, UnsearchedMachine
from fleetwatch.policy.jobs import placement
from fleetwatch.policy.jobs.situation import JobUpdate, SearchProgress
from tests.policy.builders import NOW, a_failure, a_record
from tests.policy.jobs.builders import (
    BAD_GPU,
    BOOTING,
    DEAD,
    EVICTED,
    FINISHED,
    GOOD,
    IDLE_FAULT,
    LOST,
    NOTICE,
    OBSERVE,
    PUT_DOWN,
    RUNNING,
    UNREACHABLE,
    WARNED,
    a_job,
    a_job_order,
    a_job_situation,
    a_spec,
    a_stray,
    case,
    decide,
    ended_job,
    ids,
    launched,
    running_job,
    table,
    waits_for,
)


@table(
    case("by name, at first", ["vm0", "vm1"]),
    case(
        "vm2 comes before vm10",
        ["vm2", "vm10"],
        machines=[EVICTED] * 2 + [GOOD] + [EVICTED] * 7 + [GOOD],
    ),
    case("one with a warning comes last", ["vm1", "vm2"], machines=[WARNED, GOOD, GOOD]),
    case(
        "a repeat offender comes later still",
        ["vm2", "vm1"],
        machines=[a_record(repeat_faults=2), WARNED, GOOD],
    ),
    case(
        "a head that survives stays the head",
        ["vm2", "vm0"],
        job=ended_job(DEAD | {"on": "vm2"}, LOST),
    ),
    case("a spare takes a lost head's place", ["vm2", "vm1"], job=ended_job(LOST, DEAD)),
    case(
        "a lost machine is used if no other is left",
        ["vm0", "vm1"],
        job=ended_job(LOST, DEAD),
        machines=[GOOD, GOOD],
    ),
    case(
        "with no spare the ranks close up",
        ["vm1"],
        job=ended_job(LOST, DEAD),
        machines=[EVICTED, GOOD],
    ),
    case("not one with a fault", ["vm2"], machines=[BAD_GPU, IDLE_FAULT, GOOD]),
    case("not one that is unprobed or silent", ["vm2"], machines=[BOOTING, UNREACHABLE, GOOD]),
    case("not one with a notice", ["vm1", "vm2"], machines=[NOTICE, GOOD, GOOD]),
    case("not one that is held", ["vm1", "vm2"], held=["vm0"]),
    case("not another job's", ["vm1", "vm2"], taken=ids("vm0")),
    case("not another config's", ["vm1", "vm2"], foreign=ids("vm0")),
    case("not one that its cloud cannot show", ["vm1", "vm2"], unreadable=ids("vm0")),
)
def test_the_head_and_the_ranks(given, expected):
    situation = dict(given)
    update = JobUpdate(situation.pop("job", a_job()), a_spec(), a_job_situation(**situation))
    chosen = placement.choose_head_and_ranks(update, 2)
    assert [record.machine.name for record in chosen] == expected


SHORT = {"size": 3, "min_size": 2}


@table(
    case("its size, and the rest are spares", 2),
    case("with no size, the fleet's", 1, spec={"size": None}, fleet={"size": 1}),
    case("with neither, every machine", 3, spec={"size": None}),
    case("workers start on one", 1, spec={"restart": "member"}, machines=[GOOD, BOOTING]),
    case("min_size lets it start on fewer", 2, spec=SHORT, machines=[GOOD, GOOD, EVICTED]),
    case(
        "none while it waits for a booting machine", 0, spec=SHORT, machines=[GOOD, GOOD, BOOTING]
    ),
    case(
        "that wait ends after a minute",
        2,
        job=a_job(enough_since=NOW - 60),
        spec=SHORT,
        machines=[GOOD, GOOD, BOOTING],
    ),
    case("none below its size", 0, machines=[GOOD, EVICTED]),
    case("none below min_size", 0, spec=SHORT, machines=[GOOD, EVICTED, EVICTED]),
    case("none in an empty fleet", 0, spec={"size": None}, machines=[]),
    case("none before a read and a probe", 0, checked={}),
    case("none on an old read and probe", 0, checked=dict.fromkeys(ids("vm0", "vm1"), NOW - 300)),
    case("none while a second copy runs", 0, job=a_job(strays=(a_stray(0, "vm2"),))),
    case("none while a search is under way", 0, search=SearchProgress(pending=ids("vm2"))),
    case(
        "a failover does not wait for the machine that it lost",
        2,
        job=ended_job(DEAD, DEAD, LOST, retry_at=NOW),
        spec=SHORT,
        machines=[GOOD, GOOD, BOOTING],
    ),
)
def test_how_many_members_are_launched(given, expected):
    assert len(launched(decide(**given))) == expected


SILENT_SPARE = {"machines": [GOOD, GOOD, UNREACHABLE], "search": SearchProgress(silent=ids("vm2"))}


def awaiting(job, until):
    return replace(job, unsearched={"id-vm2": UnsearchedMachine(until)})


@table(
    case("observe mode", "observe", fleet=OBSERVE),
    case("a dry run", "observe", within={"dry_run": True}),
    case(
        "a cloud that cannot be read",
        "cloud",
        within={"cloud_failure": a_failure(ErrorKind.THROTTLED)},
    ),
    case("too few machines", "size", machines=[GOOD, EVICTED]),
    case("machines that a person put down", "down", machines=[GOOD, PUT_DOWN]),
    case("a hold", "hold", held=["vm0", "vm1"]),
    case("its command under its old name", "renamed", former_name="old"),
    case("another config's job of its name", "foreign", foreign=ids("vm2")),
    case("a machine that could not be searched", "unsearched", **SILENT_SPARE),
    case(
        "that one, until 5 minutes are over",
        "unsearched",
        job=awaiting(a_job(), NOW + 1),
        **SILENT_SPARE,
    ),
    case(
        "that one, for good if the store was out of date",
        "unsearched",
        job=awaiting(a_job(), None),
        **SILENT_SPARE,
    ),
)
def test_what_a_launch_waits_for(given, expected):
    decision = decide(**given)
    assert launched(decision) == []
    assert waits_for(decision) == expected


def seen_running(job):
    keys = [job.generation.key_of(member) for member in job.generation.members]
    return SILENT_SPARE | {"search": SearchProgress(silent=ids("vm2"), seen_running=keys)}


FAILING_OVER = running_job(DEAD, LOST)
ONE_WORKER_LOST = running_job(RUNNING, LOST, restart="member")
BOTH = ["vm0", "vm1"]


@table(
    case("after 5 minutes", BOTH, job=awaiting(a_job(), NOW), **SILENT_SPARE),
    case(
        "after --assume-dead",
        BOTH,
        job=awaiting(a_job(), None),
        order=a_job_order("start", assume_dead=True),
        **SILENT_SPARE,
    ),
    case("once it is off, or has answered", BOTH, job=awaiting(a_job(), None)),
    case("if the job was seen running", BOTH, job=FAILING_OVER, **seen_running(FAILING_OVER)),
    case(
        "if that rank was seen running",
        ["vm1"],
        job=ONE_WORKER_LOST,
        **seen_running(ONE_WORKER_LOST),
    ),
    case("not if only the store says that it ran", [], job=FAILING_OVER, **SILENT_SPARE),
    case("not a rank that only the store knows", [], job=ONE_WORKER_LOST, **SILENT_SPARE),
    case("not after a plain start", [], order=a_job_order("start"), **SILENT_SPARE),
)
def test_when_a_launch_goes_ahead_of_an_unsearched_machine(given, expected):
    assert launched(decide(**given)) == expected


def test_the_wait_for_an_unsearched_machine_is_5_minutes():
    assert decide(**SILENT_SPARE).wake_at == NOW + 300


def test_a_generation_is_numbered_after_the_highest_that_was_found():
    assert decide(ended_job(DEAD, LOST, last_number=7)).job.generation.number == 8


OTHER = running_job(RUNNING, RUNNING)


@table(
    case("those of a job that has a size", ids("vm0", "vm1"), other=OTHER),
    case("its survivors, as it fails over", ids("vm0"), other=ended_job(DEAD, LOST, retry_at=NOW)),
    case("none of a job that has no size", set(), other=OTHER, other_size=None),
    case("none from a job that has no size", set(), other=OTHER, size=None),
    case(
        "none of a job that is done",
        set(),
        other=ended_job(FINISHED, FINISHED, cause=EndCause.DONE, phase=JobPhase.DONE, retry_at=NOW),
    ),
)
def test_which_machines_another_job_has_taken(given, expected):
    spec = a_spec(name="ours", size=given.get("size", 1))
    specs = [spec, a_spec(size=given.get("other_size", 2))]
    situation = a_job_situation(specs=specs).fleet_situation
    assert placement.taken_by_others(spec, [given["other"]], situation) == expected

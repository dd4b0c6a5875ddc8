"""What a loss or an exit stops and relaunches, under each `restart`."""

from dataclasses import replace

from fleetwatch.model.fleet_record import FleetRecord, Storm
from fleetwatch.model.jobs import EndCause, JobPhase, LaunchState, MemberReply
from tests.policy.builders import NOW, a_record
from tests.policy.jobs.builders import (
    BAD_GPU,
    DEAD,
    EVICTED,
    FAILED,
    FINISHED,
    GOING_OFF,
    GOOD,
    IDLE_FAULT,
    IN_REPAIR,
    LOST,
    NO_ANSWER,
    NOTICE,
    OBSERVE,
    RUNNING,
    SILENT,
    STOPPING,
    UNREACHABLE,
    a_generation,
    a_job,
    a_job_order,
    case,
    decide,
    exited,
    ids,
    launched,
    running_job,
    stopped,
    table,
)

BOTH = running_job(RUNNING, RUNNING)
JUST_FAILED = FAILED | {"exit_seen_at": NOW - 9}
STORM = {"state": FleetRecord(storms={"xid.79": Storm()})}


@table(
    case("the rest, after an eviction", ["vm0"], machines=[GOOD, EVICTED]),
    case("all, for an urgent fault", ["vm0", "vm1"], machines=[GOOD, BAD_GPU]),
    case("all, for a notice", ["vm0", "vm1"], machines=[GOOD, NOTICE]),
    case("all, once a repair begins", ["vm0", "vm1"], machines=[GOOD, IN_REPAIR]),
    case("the rest, after a failure", ["vm0"], replies={"vm1": exited(1)}),
    case(
        "only the leftovers of an exit of 0",
        ["vm1"],
        replies={"vm1": MemberReply(LaunchState.RUNNING, 0)},
    ),
    case("none for an exit of 0", [], replies={"vm1": exited(0)}),
    case("none for a fault that work survives", [], machines=[GOOD, IDLE_FAULT]),
    case("none for silence", [], machines=[GOOD, UNREACHABLE], replies={"vm1": NO_ANSWER}),
    case("none for a spare's fault", [], machines=[GOOD, GOOD, BAD_GPU]),
    case("none for a fault, if any member is held", [], machines=[GOOD, BAD_GPU], held=["vm0"]),
    case("none in observe mode", [], machines=[GOOD, BAD_GPU], fleet=OBSERVE),
    case("none for an edit", [], spec={"command": "other", "size": 1}),
)
def test_restart_all_stops(given, expected):
    assert stopped(decide(BOTH, **given)) == expected


@table(
    case(
        "after a loss, on a spare",
        ["vm0", "vm2"],
        job=running_job(DEAD, LOST),
        machines=[GOOD, EVICTED, GOOD],
    ),
    case("after a failure, on the same machines", ["vm0", "vm1"], job=running_job(DEAD, FAILED)),
    case("not while a member may run", [], job=running_job(STOPPING | SILENT, LOST)),
    case("not within 10 s of a failure", [], job=running_job(DEAD, JUST_FAILED)),
    case("not before the back-off is over", [], job=a_job(a_generation(DEAD, FAILED), failures=1)),
    case("not with no retry left", [], job=running_job(DEAD, FAILED), spec={"retries": 0}),
    case("not once it is done", [], job=running_job(FINISHED, FINISHED)),
    case("not once it is stopped", [], job=running_job(DEAD, LOST, cause=EndCause.STOPPED)),
    case("not once it has left the config", [], job=running_job(DEAD, LOST), is_removed=True),
)
def test_restart_all_relaunches(given, expected):
    assert launched(decide(**given)) == expected


@table(
    case("a failure with no loss", 1),
    case("not before a read and a probe", 0, checked={}),
    case(
        "not on a check from within 10 s of the exit",
        0,
        checked=dict.fromkeys(ids("vm0", "vm1"), NOW - 1),
    ),
    case("not if a peer was evicted", 0, machines=[EVICTED, GOOD]),
    case("not if a peer has rebooted", 0, machines=[a_record(boot_id="boot-2"), GOOD]),
    case("not if a peer has stopped answering", 0, machines=[UNREACHABLE, GOOD]),
    case("not if a start has come since", 0, order=a_job_order("start")),
    case("not while the cloud cannot be read", 0, checked={}, unreadable=ids("vm0")),
)
def test_when_a_retry_is_spent(given, expected):
    assert decide(running_job(DEAD, FAILED), **given).job.failures == expected


def workers(*members, **fields):
    return running_job(*members, restart="member", **fields)


def decide_for_workers(job, spec=None, **given):
    keys = {"restart": "member", "size": job.generation.size} | (spec or {})
    return decide(job, spec=keys, **given)


SPENT = FAILED | {"exit_seen_at": None, "failures": 4}
TEN = workers(*[RUNNING] * 10)


@table(
    case("only the faulty one", ["vm1"], job=workers(RUNNING, RUNNING), machines=[GOOD, BAD_GPU]),
    case(
        "one whose repair begins",
        ["vm1"],
        job=workers(RUNNING, RUNNING),
        machines=[GOOD, IN_REPAIR],
    ),
    case(
        "all, by a person's order",
        ["vm0", "vm1"],
        job=workers(RUNNING, RUNNING),
        order=a_job_order("stop"),
    ),
    case(
        "a fifth of the fleet in a storm",
        ["vm0", "vm1"],
        job=TEN,
        machines=[BAD_GPU] * 10,
        within=STORM,
    ),
    case(
        "none for another's eviction", [], job=workers(RUNNING, RUNNING), machines=[GOOD, EVICTED]
    ),
    case(
        "none for another's failure", [], job=workers(RUNNING, RUNNING), replies={"vm1": exited(1)}
    ),
    case(
        "none for a fault that work survives",
        [],
        job=workers(RUNNING, RUNNING),
        machines=[GOOD, IDLE_FAULT],
    ),
    case(
        "none on a held machine",
        [],
        job=workers(RUNNING, RUNNING),
        machines=[GOOD, BAD_GPU],
        held=["vm1"],
    ),
    case(
        "none in observe mode",
        [],
        job=workers(RUNNING, RUNNING),
        machines=[GOOD, BAD_GPU],
        fleet=OBSERVE,
    ),
)
def test_restart_member_stops(given, expected):
    assert stopped(decide_for_workers(**given)) == expected


@table(
    case(
        "a lost rank, on a spare",
        ["vm2"],
        job=workers(RUNNING, LOST),
        machines=[GOOD, EVICTED, GOOD],
    ),
    case("a failed rank, on its own machine", ["vm1"], job=workers(RUNNING, FAILED)),
    case("a free rank, on a machine that joins", ["vm1"], job=workers(RUNNING, size=2)),
    case("with no size, every machine that joins", ["vm1", "vm2"], job=workers(RUNNING, size=None)),
    case(
        "with no size, a lost rank on its own machine",
        ["vm2", "vm1"],
        job=workers(LOST | {"on": "vm2"}, LOST, RUNNING | {"on": "vm0"}, size=None),
    ),
    case(
        "a rank with no retry left, after a start",
        ["vm1"],
        job=workers(RUNNING, SPENT),
        order=a_job_order("start"),
    ),
    case("nothing beyond its size", [], job=workers(RUNNING, RUNNING)),
    case(
        "not a rank that may still run",
        [],
        job=workers(RUNNING, SILENT),
        machines=[GOOD, GOING_OFF, GOOD],
    ),
    case("not a rank that exited 0", [], job=workers(RUNNING, FINISHED)),
    case("not a rank with no retry left", [], job=workers(RUNNING, SPENT)),
    case("not within 10 s of its failure", [], job=workers(RUNNING, JUST_FAILED)),
    case("not before its back-off is over", [], job=workers(RUNNING, FAILED | {"failures": 1})),
    case(
        "not on a machine that has a worker",
        [],
        job=workers(RUNNING, LOST),
        machines=[GOOD, EVICTED],
    ),
    case("not before a read and a probe", [], job=workers(RUNNING, LOST), checked={}),
    case("not in observe mode", [], job=workers(RUNNING, LOST), fleet=OBSERVE),
    case("not once it has left the config", [], job=workers(RUNNING, LOST), is_removed=True),
    case(
        "a rank on its last retry, after a start",
        ["vm1"],
        job=workers(RUNNING, FAILED | {"failures": 3}),
        order=a_job_order("start"),
    ),
    case("not once they are stopped", [], job=workers(DEAD, LOST), order=a_job_order("stop")),
)
def test_restart_member_launches(given, expected):
    assert launched(decide_for_workers(**given)) == expected


@table(
    case("done once every member exited 0", JobPhase.DONE, job=running_job(FINISHED, FINISHED)),
    case(
        "done once the head did, under on = head",
        JobPhase.DONE,
        job=running_job(FINISHED, DEAD, on="head"),
    ),
    case("not done while one runs", JobPhase.RUNNING, job=running_job(FINISHED, RUNNING)),
    case(
        "failed after its third retry",
        JobPhase.FAILED,
        job=replace(running_job(DEAD, FAILED), failures=3),
    ),
    case(
        "not failed with a retry left",
        JobPhase.WAITING,
        job=replace(running_job(DEAD, FAILED), failures=2),
    ),
    case("workers are done once each is", JobPhase.DONE, job=workers(FINISHED, FINISHED)),
    case("workers have failed once none is left", JobPhase.FAILED, job=workers(FINISHED, SPENT)),
    case("one worker's failure ends no other", JobPhase.RUNNING, job=workers(RUNNING, SPENT)),
    case(
        "workers are stopped once all are dead",
        JobPhase.STOPPED,
        job=workers(DEAD, DEAD, cause=EndCause.STOPPED),
    ),
)
def test_how_a_job_ends(given, expected):
    assert decide(**given).job.phase is expected

"""A person's orders, what needs attention, and `on_done`."""

from dataclasses import replace

from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.jobs import EndCause, JobPhase, UnsearchedMachine
from fleetwatch.model.orders import Hold, OrderKind
from fleetwatch.policy.jobs.decide import cancel_owed_down, may_go_down
from fleetwatch.policy.jobs.situation import SearchProgress
from tests.policy.builders import MINUTE, NOW, an_order
from tests.policy.jobs.builders import (
    BAD_GPU,
    DEAD,
    FAILED,
    FINISHED,
    GOOD,
    LOST,
    OBSERVE,
    PUT_DOWN,
    RUNNING,
    SILENT,
    STOPPING,
    a_job,
    a_job_order,
    a_job_situation,
    a_spec,
    a_stray,
    attention,
    case,
    decide,
    ended_job,
    exited,
    ids,
    launched,
    running_job,
    stopped,
    table,
)

START, STOP = a_job_order("start"), a_job_order("stop")
BOTH = ["vm0", "vm1"]
RUNS = running_job(RUNNING, RUNNING)
DONE = ended_job(
    FINISHED, FINISHED, cause=EndCause.DONE, phase=JobPhase.DONE, retry_at=NOW - MINUTE
)
GAVE_UP = ended_job(DEAD, FAILED, cause=EndCause.FAILED, phase=JobPhase.FAILED, failures=4)
STOPPED = ended_job(DEAD, DEAD, cause=EndCause.STOPPED, phase=JobPhase.STOPPED)
UNCONFIRMED = running_job(STOPPING | SILENT, LOST)
EXITS = {"vm0": exited(0, age=5), "vm1": exited(0, age=5)}


@table(
    case("a start, if it is done", BOTH, job=DONE, order=START),
    case("a start, if it has failed", BOTH, job=GAVE_UP, order=START),
    case("a start, if it is stopped", BOTH, job=STOPPED, order=START),
    case("a start, in observe mode", BOTH, order=START, fleet=OBSERVE),
    case("a start that came after its exit", BOTH, job=RUNS, order=START, replies=EXITS),
    case(
        "--assume-dead, for a silent member",
        ["vm2", "vm0"],
        job=UNCONFIRMED,
        order=a_job_order("start", assume_dead=True),
    ),
    case("not a plain start, for a silent member", [], job=UNCONFIRMED, order=START),
    case(
        "not --assume-dead, before the members are asked",
        [],
        job=UNCONFIRMED,
        order=a_job_order("start", assume_dead=True),
        is_current=False,
    ),
    case(
        "not a start that came before its exit",
        [],
        job=RUNS,
        order=a_job_order("start", NOW - 6),
        replies=EXITS,
    ),
    case("not a start, while it runs", [], job=RUNS, order=START),
    case("not a start that was carried out", [], job=replace(DONE, order=START), order=START),
    case("not a start, in a dry run", [], order=START, within={"dry_run": True}),
    case("not a start, under a hold", [], order=START, held=BOTH),
    case("not a start, once it has left the config", [], job=STOPPED, order=START, is_removed=True),
    case("not an edit, once it is done", [], job=DONE, spec={"command": "other"}),
    case("nothing, once it has failed", [], job=GAVE_UP),
    case("nothing, once it is stopped", [], job=STOPPED),
    case("nothing, after a stop that came first", [], order=STOP),
)
def test_what_launches_a_job(given, expected):
    assert launched(decide(**given)) == expected


@table(
    case("a stop", BOTH, order=STOP),
    case("a stop, in observe mode", BOTH, order=STOP, fleet=OBSERVE),
    case("a stop, once it has left the config", BOTH, order=STOP, is_removed=True),
    case("a stop, before the members are asked", BOTH, order=STOP, is_current=False),
    case("a stop, but not on a held machine", ["vm0"], order=STOP, held=["vm1"]),
    case("not a stop, in a dry run", [], order=STOP, within={"dry_run": True}),
    case("not a start", [], order=START),
    case(
        "not a start, with a fault in observe mode",
        [],
        order=START,
        fleet=OBSERVE,
        machines=[GOOD, BAD_GPU],
    ),
    case(
        "not --assume-dead, for members that answer",
        [],
        order=a_job_order("start", assume_dead=True),
    ),
    case("not leaving the config", [], is_removed=True),
)
def test_what_stops_a_running_job(given, expected):
    assert stopped(decide(RUNS, **given)) == expected


def test_a_start_gives_a_new_retry_budget():
    assert decide(GAVE_UP, order=START).job.failures == 0


def short_for(seconds):
    return a_job(short_since=NOW - seconds)


@table(
    case("short of machines for 15 minutes", "size", job=short_for(15 * MINUTE), machines=[GOOD]),
    case("it runs, and has left the config", "removed", job=RUNS, is_removed=True),
    case(
        "a stop cannot reach a machine that may run it",
        "unsearched",
        job=a_job(unsearched={"id-vm2": UnsearchedMachine(None)}),
        order=STOP,
        search=SearchProgress(silent=ids("vm2")),
    ),
    case("not short for less", None, job=short_for(15 * MINUTE - 1), machines=[GOOD]),
    case(
        "not short by a person's choice",
        None,
        job=short_for(15 * MINUTE),
        machines=[GOOD, PUT_DOWN],
    ),
    case("not one that runs", None, job=RUNS),
)
def test_what_needs_attention(given, expected):
    assert attention(decide(**given)) == expected


def test_a_wait_is_logged_once():
    first = decide(machines=[GOOD])
    assert [event.event for event in first.events] == ["job.waiting"]
    assert decide(first.job, machines=[GOOD]).events == []


@table(
    case(
        "it is done, with on_done = down",
        True,
        job=running_job(FINISHED, FINISHED),
        spec={"on_done": "down"},
    ),
    case("not by default", False, job=running_job(FINISHED, FINISHED)),
    case(
        "not if it has failed",
        False,
        job=running_job(DEAD, FAILED),
        spec={"on_done": "down", "retries": 0},
    ),
    case(
        "not if it was stopped",
        False,
        job=running_job(DEAD, DEAD, cause=EndCause.STOPPED),
        spec={"on_done": "down"},
    ),
)
def test_when_a_down_is_owed(given, expected):
    assert decide(**given).job.owes_down is expected


OWES_DOWN = replace(DONE, owes_down=True)


def fleet_situation(on_done="down", **given):
    specs = [a_spec(on_done=on_done), a_spec(name="other")]
    return a_job_situation(specs=specs, **given).fleet_situation


@table(
    case("the other job is done", True, other=DONE),
    case("the other has failed", True, other=GAVE_UP),
    case(
        "the other was stopped before",
        True,
        other=replace(STOPPED, order=a_job_order("stop", NOW - 2 * MINUTE)),
    ),
    case("not if the other was stopped since", False, other=replace(STOPPED, order=STOP)),
    case("not while the other runs", False, other=RUNS),
    case("not while the other waits", False, other=a_job()),
    case("not while a second copy runs", False, other=replace(DONE, strays=(a_stray(0, "vm2"),))),
    case("not under a hold", False, other=DONE, holds=[Hold("tiles", None, "ann")]),
)
def test_when_the_fleet_goes_down(given, expected):
    jobs = [OWES_DOWN, replace(given["other"], name="other")]
    situation = fleet_situation(within={"holds": given.get("holds", ())})
    assert may_go_down(OWES_DOWN, jobs, situation) is expected


def ordered_up(at):
    return {"state": FleetRecord(order=an_order(OrderKind.UP, at=at))}


@table(
    case("an up since it was done", False, within=ordered_up(NOW)),
    case("observe mode", False, fleet=OBSERVE),
    case("an edit of on_done", False, on_done="stay"),
    case("not an earlier up", True, within=ordered_up(NOW - 2 * MINUTE)),
)
def test_what_cancels_an_owed_down(given, expected):
    job, _ = cancel_owed_down(OWES_DOWN, fleet_situation(**given)) or (OWES_DOWN, [])
    assert job.owes_down is expected

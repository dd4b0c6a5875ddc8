"""One member: when it is lost, when it is dead, and which call it gets."""

import pytest

from fleetwatch.model.jobs import EndCause, LaunchState, MemberLoss, MemberReply
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.policy.jobs import members
from tests.policy.builders import HOUR, NOW, a_machine, a_record, an_off_record
from tests.policy.jobs.builders import (
    BAD_GPU,
    DEAD,
    EVICTED,
    GOING_OFF,
    GOOD,
    IDLE_FAULT,
    IN_REPAIR,
    LAUNCHING,
    LOST,
    NO_ANSWER,
    NOTICE,
    OBSERVE,
    OVER,
    PUT_DOWN,
    RUNNING,
    SILENT,
    STOPPING,
    UNREACHABLE,
    WARNED,
    attention,
    case,
    decide,
    exited,
    launched,
    running_job,
    stopped,
    table,
)


def second_member(decision):
    """As it is in the first generation, which the decision may have ended."""
    return [*decision.ended, decision.job.generation][0].members[1]


@table(
    case("evicted", MemberLoss.EVICTED, machine=EVICTED),
    case("off, with no cause yet", MemberLoss.OFF, machine=an_off_record()),
    case("going off", MemberLoss.OFF, machine=GOING_OFF),
    case(
        "deleted",
        MemberLoss.GONE,
        machine=a_record(machine=a_machine(power=Power.GONE), departed=True),
    ),
    case("out of the fleet", MemberLoss.GONE, machine=a_record(departed=True)),
    case("given notice", MemberLoss.NOTICE, machine=NOTICE),
    case("an urgent fault", MemberLoss.CONDEMNED, machine=BAD_GPU),
    case("under repair", MemberLoss.CONDEMNED, machine=IN_REPAIR),
    case("put down by an order", MemberLoss.DOWN, machine=PUT_DOWN),
    case("stopped through its cloud", MemberLoss.DOWN, machine=an_off_record(StopCause.REQUESTED)),
    case("rebooted", MemberLoss.REBOOTED, replies={"vm1": MemberReply(LaunchState.REBOOTED)}),
    case("not for a fault that work survives", None, machine=IDLE_FAULT),
    case("not for a warning", None, machine=WARNED),
    case("not for silence", None, machine=UNREACHABLE, replies={"vm1": NO_ANSWER}),
    case("not for a listing alone, while it answers", None, machine=EVICTED, checked={}),
    case("not for a fault of a held machine", None, machine=BAD_GPU, held=["vm1"]),
)
def test_how_a_member_is_lost(given, expected):
    situation = dict(given)
    machines = [GOOD, situation.pop("machine", GOOD)]
    decision = decide(running_job(RUNNING, RUNNING), machines=machines, **situation)
    assert second_member(decision).loss is expected


@table(
    case("SSH finds none of its processes", True, replies={"vm1": OVER}),
    case("its machine has a new boot", True, replies={"vm1": MemberReply(LaunchState.REBOOTED)}),
    case("a direct read shows it off", True, machines=[GOOD, EVICTED]),
    case(
        "it is listed as off, and silent",
        True,
        machines=[GOOD, EVICTED],
        checked={},
        replies={"vm1": NO_ANSWER},
    ),
    case("not by a listing alone, while it answers", False, machines=[GOOD, EVICTED], checked={}),
    case(
        "not while its machine is only stopping",
        False,
        machines=[GOOD, GOING_OFF],
        replies={"vm1": NO_ANSWER},
    ),
    case("not by silence", False, machines=[GOOD, UNREACHABLE], replies={"vm1": NO_ANSWER}),
    case("not by leaving the fleet", False, machines=[GOOD, a_record(departed=True)]),
    case(
        "not while a launch could still arrive",
        False,
        replies={"vm1": MemberReply(LaunchState.UNLAUNCHED)},
    ),
    case(
        "not while its command has left processes",
        False,
        replies={"vm1": MemberReply(LaunchState.RUNNING, 0)},
    ),
)
def test_when_a_member_is_dead(given, expected):
    member = second_member(decide(running_job(RUNNING, RUNNING), **given))
    assert member.is_live is not expected


@table(
    case("an exit of 0", True, member=RUNNING, reply=exited(0)),
    case(
        "an exit of 0 before a reboot",
        True,
        member=RUNNING,
        reply=MemberReply(LaunchState.REBOOTED, 0),
    ),
    case("not another status", False, member=RUNNING, reply=exited(1)),
    case("not an end with no status", False, member=RUNNING, reply=OVER),
    case("not 0 after our stop", False, member=STOPPING, reply=exited(0, signalled=True)),
    case("not 0 after another's signal", False, member=RUNNING, reply=exited(0, signalled=True)),
    case(
        "not 0 after a shutdown",
        False,
        member=RUNNING,
        reply=MemberReply(LaunchState.REBOOTED, 0, signalled=True),
    ),
)
def test_when_a_member_has_finished(given, expected):
    decision = decide(running_job(RUNNING, given["member"]), replies={"vm1": given["reply"]})
    assert second_member(decision).is_finished is expected


ORDERED = LAUNCHING | {"ordered": True}


@table(
    case("a stored launch is sent again", ["vm1"], job=running_job(RUNNING, LAUNCHING)),
    case(
        "a person's, in observe mode too", ["vm1"], job=running_job(RUNNING, ORDERED), fleet=OBSERVE
    ),
    case(
        "not once it is seen running",
        [],
        job=running_job(RUNNING, LAUNCHING),
        replies={"vm1": MemberReply(LaunchState.RUNNING)},
    ),
    case("not in observe mode", [], job=running_job(RUNNING, LAUNCHING), fleet=OBSERVE),
    case("not in a dry run", [], job=running_job(RUNNING, ORDERED), within={"dry_run": True}),
    case("not on a held machine", [], job=running_job(RUNNING, ORDERED), held=["vm1"]),
    case("not once another member is lost", [], job=running_job(LOST, LAUNCHING)),
)
def test_which_members_get_a_launch(given, expected):
    assert launched(decide(**given)) == expected


BY_ORDER = {"cause": EndCause.STOPPED}


@table(
    case("a stored stop is sent again", ["vm1"], job=running_job(LOST, STOPPING)),
    case("a launch that may have arrived", ["vm1"], job=running_job(LOST, LAUNCHING)),
    case(
        "a person's, in observe mode too",
        ["vm1"],
        job=running_job(DEAD, STOPPING, **BY_ORDER),
        fleet=OBSERVE,
    ),
    case("not in observe mode", [], job=running_job(LOST, STOPPING), fleet=OBSERVE),
    case("not on a held machine", [], job=running_job(DEAD, STOPPING, **BY_ORDER), held=["vm1"]),
    case(
        "only the head, while it can start more",
        ["vm0"],
        job=running_job(RUNNING, RUNNING, on="head", **BY_ORDER),
    ),
    case(
        "the others once the head is dead",
        ["vm1"],
        job=running_job(DEAD, RUNNING, on="head", **BY_ORDER),
    ),
)
def test_which_members_get_a_stop(given, expected):
    assert stopped(decide(**given)) == expected


@table(
    case("not for 29 s of silence", None, job=running_job(RUNNING, {"silent_since": NOW - 29})),
    case("for 30 s of silence", "silent", job=running_job(RUNNING, {"silent_since": NOW - 30})),
    case("for a stop that gets no answer", "unconfirmed", job=running_job(LOST, STOPPING | SILENT)),
    case(
        "not for a stop that takes its time",
        None,
        job=running_job(LOST, STOPPING | {"stop_since": NOW - 40}),
    ),
    case(
        "for a stop that never ends",
        "unconfirmed",
        job=running_job(LOST, STOPPING | {"stop_since": NOW - HOUR}),
    ),
)
def test_when_a_member_needs_attention(given, expected):
    assert attention(decide(**given)) == expected


@pytest.mark.parametrize(
    ("earlier", "ran_for", "failures", "delay"),
    [
        pytest.param(0, 1, 1, 10, id="10 s after the first failure"),
        pytest.param(1, 1, 2, 20, id="20 s after the second"),
        pytest.param(2, 1, 3, 40, id="40 s after the third"),
        pytest.param(20, 1, 21, 300, id="never more than 5 minutes"),
        pytest.param(2, HOUR - 1, 3, 40, id="a shorter run than an hour restores nothing"),
        pytest.param(2, HOUR, 1, 10, id="a run of an hour restores the budget"),
    ],
)
def test_when_a_failure_is_retried(earlier, ran_for, failures, delay):
    judged_at = NOW + 10
    assert members.next_try(earlier, ran_for, judged_at) == (failures, NOW + delay)

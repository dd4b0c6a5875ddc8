"""When a round of readings shows a stall, and whom it makes suspect."""

from dataclasses import replace

from fleetwatch.model.repair import BlockCode
from fleetwatch.model.stalls import ProcessState, Progress, ProgressReading
from tests.policy.builders import NOW
from tests.policy.jobs.builders import (
    FINISHED,
    OBSERVE,
    attention,
    case,
    decide,
    running_job,
    stopped,
    table,
)

BOTH = ["vm0", "vm1"]
SAME = ProgressReading("a", uptime=1600)


def quiet_for(seconds, **fields):
    """A member whose mark was first read so long ago, at an uptime of 1000."""
    progress = Progress("a", NOW - seconds, 1000, NOW - 30, NOW - seconds)
    return {"progress": replace(progress, **fields)}


QUIET = quiet_for(600)


def in_state(state):
    return replace(SAME, processes=(ProcessState(7, "python", state),))


def after_round(members=(QUIET, QUIET), readings=(SAME, SAME), spec=None, progress="", **given):
    job = running_job(*members, progress=progress)
    by_key = dict(zip(map(job.generation.key_of, job.generation.members), readings, strict=False))
    return decide(job, spec={"stall_after": "10m"} | (spec or {}), readings=by_key, **given)


@table(
    case("no member has changed its mark for stall_after", BOTH),
    case("not a second sooner", [], members=[QUIET, quiet_for(599)]),
    case("not if one has changed it", [], readings=[SAME, replace(SAME, mark="b")]),
    case("not if one does not answer", [], readings=[SAME, None]),
    case("not as soon as it answers again", [], members=[QUIET, quiet_for(600, is_read=False)]),
    case("not on stored readings alone", [], members=[quiet_for(600, quiet=600)] * 2, readings=[]),
    case("not if only our clock has leapt", [], readings=[replace(SAME, uptime=1030)] * 2),
    case(
        "not if only the guest's has",
        [],
        members=[quiet_for(30)] * 2,
        readings=[replace(SAME, uptime=9e6, age=9e6)] * 2,
    ),
    case("not just after one has finished", [], members=[QUIET, FINISHED]),
    case("not while one member is held", [], held=["vm1"]),
    case("not by the file of a command that has yet to run", [], spec={"command": "new"}),
    case("but still by its old file", BOTH, spec={"command": "new"}, progress="~/step"),
)
def test_when_it_is_stopped(given, expected):
    assert stopped(after_round(**given)) == expected


@table(
    case("under a hold", BlockCode.STALLED, held=["vm1"]),
    case("in observe mode", BlockCode.STALLED, fleet=OBSERVE),
    case(
        "the file cannot be read",
        BlockCode.PROGRESS,
        readings=[SAME, ProgressReading("", 1600, problem="Permission denied")],
    ),
)
def test_a_stall_that_cannot_be_seen_or_ended_needs_attention(given, expected):
    decision = after_round(**given)
    assert (attention(decision), stopped(decision)) == (expected, [])


@table(
    case("one is in an uninterruptible wait", [1], readings=[in_state("R"), in_state("D")]),
    case("nobody, if all are", [], readings=[in_state("D")] * 2),
    case("a stopped process outranks that", [0], readings=[in_state("T"), in_state("D")]),
    case(
        "its progress ended first",
        [0],
        members=[quiet_for(660, changes=8), quiet_for(600, changes=10)],
    ),
    case(
        "not one that only printed at its start",
        [],
        members=[quiet_for(900, changes=1), quiet_for(600, changes=10)],
    ),
)
def test_which_ranks_are_suspect(given, expected):
    members = after_round(**given).job.generation.members
    assert [member.rank for member in members if member.stall.suspicion] == expected

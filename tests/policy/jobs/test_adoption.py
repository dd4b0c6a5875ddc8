"""Launches that the store did not know: which is kept, and which are stopped."""

from dataclasses import replace

from fleetwatch.model.hostfile import HostfileFormat
from fleetwatch.model.jobs import EndCause, FoundLaunch, JobPhase, LaunchKey, LaunchSpec
from fleetwatch.policy.jobs import adoption
from fleetwatch.policy.jobs.situation import SearchProgress
from tests.policy.builders import BOOT
from tests.policy.jobs.builders import (
    DEAD,
    EVICTED,
    GOOD,
    NO_ANSWER,
    OBSERVE,
    OVER,
    RUNNING,
    UNREACHABLE,
    a_generation,
    a_job,
    a_job_order,
    a_job_situation,
    a_spec,
    a_stray,
    attention,
    case,
    decide,
    ids,
    launched,
    running_job,
    stopped,
    table,
)

SPEC = LaunchSpec("tiles", "train", "each", "all", 2, HostfileFormat.PLAIN)
WORKERS = {"spec": replace(SPEC, restart="member")}
FOREIGN = {"spec": replace(SPEC, fleet="theirs", command="other")}


def found(rank, generation=5, **fields):
    """A launch that runs. Generation 1 is the one that the builders store."""
    token = "first" if generation == 1 else f"token-{generation}"
    launch = FoundLaunch("llm", generation, token, rank + 1, rank, 2, "127.0.0.1", BOOT, True)
    return replace(launch, **{"spec": SPEC} | fields)


def search(launches, job=None, silent=(), spec=None):
    """Adopt what a search of five machines finds, and then decide. `launches` is by machine."""
    by_id = {f"id-{name}": [launch] for name, launch in launches.items()}
    seen_running = [
        LaunchKey(*launch.origin, machine_id, launch.launch)
        for machine_id, (launch,) in by_id.items()
        if launch.is_live
    ]
    names = [f"vm{number}" for number in range(5)]
    answered = ids(*names) - ids(*silent)
    given = {
        "machines": [UNREACHABLE if name in silent else GOOD for name in names],
        "search": SearchProgress(answered, ids(*silent), seen_running=seen_running),
    }
    settings = a_spec(size=2, **spec or {})
    situation = a_job_situation(specs=[settings], **given)
    update = adoption.adopt(job or a_job(), settings, situation, by_id, answered)
    return decide(update.job, spec=spec, **given)


WHOLE = {"vm2": found(0), "vm3": found(1)}
STORED = {"vm0": found(0, 1), "vm1": found(1, 1)}
RUNS = running_job(RUNNING, RUNNING)
STOPPED = a_job(
    a_generation(DEAD, DEAD, number=9, ended=1, cause=EndCause.STOPPED), phase=JobPhase.STOPPED
)
STORED_WORKERS = running_job(RUNNING, RUNNING, restart="member")
WORKER_0, WORKER_1 = found(0, 1, **WORKERS), found(1, 1, **WORKERS)
MOVED_WORKER_1 = found(1, 1, launch=3, **WORKERS)
LARGER = {f"vm{rank + 2}": found(rank, 2, size=3) for rank in range(3)}


@table(
    case("none of a whole generation", [], launches=WHOLE),
    case("none of the stored generation", [], launches=STORED, job=RUNS),
    case("part of a generation", ["vm2"], launches={"vm2": found(0)}),
    case(
        "the rest of one whose member has vanished",
        ["vm2"],
        launches=WHOLE | {"vm3": found(1, is_live=False)},
    ),
    case(
        "no part while the rest may be on a silent machine",
        [],
        launches={"vm2": found(0)},
        silent=["vm3"],
    ),
    case("no worker of a partial generation", [], launches={"vm2": found(0, **WORKERS)}),
    case("of two, the one that is not whole", ["vm0"], launches=WHOLE | {"vm0": found(0, 6)}),
    case(
        "of two whole ones, the smaller",
        ["vm0", "vm1"],
        launches=LARGER | {"vm0": found(0), "vm1": found(1)},
    ),
    case(
        "of two alike, the earlier",
        ["vm0", "vm1"],
        launches=WHOLE | {"vm0": found(0, 4), "vm1": found(1, 4)},
    ),
    case("the stored one, if it is the earlier", ["vm0", "vm1"], launches=STORED | WHOLE, job=RUNS),
    case("a remnant beside the stored one", ["vm2"], launches=STORED | {"vm2": found(0)}, job=RUNS),
    case(
        "of one rank twice, the earlier",
        ["vm0"],
        launches={"vm0": found(0, **WORKERS), "vm1": found(0, launch=3, **WORKERS)},
    ),
    case("what is older than a person's stop", ["vm2", "vm3"], launches=WHOLE, job=STOPPED),
    case("none of another config's job", [], launches={"vm2": found(0, **FOREIGN)}),
    case("none of another job", [], launches={"vm2": found(0, job="other")}),
    case(
        "a stored worker, if its rank has a later launch",
        ["vm1"],
        launches={"vm0": WORKER_0, "vm1": WORKER_1, "vm2": MOVED_WORKER_1},
        job=STORED_WORKERS,
    ),
    case(
        "none, if a worker has moved since the store was saved",
        [],
        launches={"vm0": WORKER_0, "vm2": MOVED_WORKER_1},
        job=STORED_WORKERS,
    ),
    case(
        "fewer workers beside the stored ones",
        ["vm2"],
        launches={"vm0": WORKER_0, "vm1": WORKER_1, "vm2": found(0, **WORKERS)},
        job=STORED_WORKERS,
    ),
    case(
        "none of an earlier release's generation",
        [],
        launches={"vm2": found(0, spec=None), "vm3": found(1, spec=None)},
    ),
    case(
        "none of one where only the head runs the command",
        [],
        launches={
            "vm2": found(0, spec=None),
            "vm3": found(1, spec=None, is_runner=False, is_live=False),
        },
    ),
)
def test_which_launches_are_stopped(given, expected):
    assert stopped(search(**given)) == expected


@table(
    case(
        "the job, if nothing runs",
        ["vm0", "vm1"],
        launches={"vm2": found(0, is_live=False, status=0)},
    ),
    case("the free rank of workers", ["vm0"], launches={"vm2": found(1, **WORKERS)}),
    case(
        "not a rank that exited 0",
        [],
        launches={"vm2": found(1, **WORKERS), "vm3": found(0, is_live=False, status=0, **WORKERS)},
    ),
    case(
        "not a free rank, while a machine is silent",
        [],
        launches={"vm2": found(1, **WORKERS)},
        silent=["vm3"],
    ),
    case("nothing beside a whole generation", [], launches=WHOLE),
    case("nothing until a part has been stopped", [], launches={"vm2": found(0)}),
    case(
        "not a worker that has moved",
        [],
        launches={"vm0": WORKER_0, "vm2": MOVED_WORKER_1},
        job=STORED_WORKERS,
    ),
)
def test_what_is_launched_after_a_search(given, expected):
    assert launched(search(**given)) == expected


def test_a_generation_is_adopted_with_its_number_and_ranks():
    generation = search({"vm3": found(0), "vm2": found(1)}, job=RUNS).job.generation
    assert generation.number == 5
    assert [member.machine for member in generation.members] == ["vm3", "vm2"]


@table(
    case("a generation keeps its own", "train", launches=WHOLE),
    case("later workers get the config's", "edited", launches={"vm2": found(0, **WORKERS)}),
)
def test_the_command_of_an_adopted_generation(given, expected):
    assert search(**given, spec={"command": "edited"}).job.generation.command == expected


@table(
    case("another fleet name and another command", True, **FOREIGN),
    case("not with our fleet's name", False, spec=replace(SPEC, command="other")),
    case("not with our command", False, spec=replace(SPEC, fleet="theirs")),
    case("not an earlier release's, which kept no spec", False, spec=None),
)
def test_whether_a_launch_is_another_configs(given, expected):
    situation = a_job_situation(specs=[a_spec()])
    assert adoption.is_foreign(found(0, **given), a_job(), situation) is expected


@table(
    case("our command under another name", {"old"}, job="old"),
    case("not one that has ended", set(), job="old", is_live=False),
    case("not another command", set(), job="old", **FOREIGN),
    case("not under its own name", set()),
)
def test_which_launches_are_of_a_renamed_job(given, expected):
    situation = a_job_situation(specs=[a_spec()]).fleet_situation
    assert adoption.former_names([found(0, **given)], situation) == expected


@table(
    case("a job that runs it, and has left the config", "old", job=replace(RUNS, name="old")),
    case("not one that has ended", None, job=replace(STOPPED, name="old")),
    case(
        "not one with another command",
        None,
        job=replace(running_job(RUNNING, command="other"), name="old"),
    ),
    case("not the job itself", None, job=RUNS),
)
def test_under_which_former_name_a_command_still_runs(given, expected):
    situation = a_job_situation(specs=[a_spec()]).fleet_situation
    assert adoption.former_name(a_spec(), [given["job"]], situation) == expected


STRAY = replace(RUNS, strays=(a_stray(0, "vm2"),))
ON_HEAD = {"generation": {"on": "head"}}


@table(
    case("in repair mode", ["vm2"], job=STRAY),
    case(
        "its head first, under on = head",
        ["vm2"],
        job=a_job(strays=(a_stray(0, "vm2", **ON_HEAD), a_stray(1, "vm1", **ON_HEAD))),
    ),
    case(
        "by a stop, in observe mode too",
        ["vm0", "vm1", "vm2"],
        job=STRAY,
        order=a_job_order("stop"),
        fleet=OBSERVE,
    ),
    case(
        "not by a start, in observe mode", [], job=STRAY, order=a_job_order("start"), fleet=OBSERVE
    ),
    case("not in observe mode", [], job=STRAY, fleet=OBSERVE),
    case("not on a held machine", [], job=STRAY, held=["vm2"]),
)
def test_when_a_stray_is_stopped(given, expected):
    assert stopped(decide(**given)) == expected


@table(
    case("in observe mode", "duplicate", fleet=OBSERVE),
    case("under a hold", "duplicate", held=["vm2"]),
    case("not if it can be stopped", None),
)
def test_when_a_stray_needs_attention(given, expected):
    assert attention(decide(STRAY, **given)) == expected


@table(
    case("SSH finds none of its processes", 0, replies={"vm2": OVER}),
    case("it is silent, and off", 0, replies={"vm2": NO_ANSWER}, machines=[GOOD, GOOD, EVICTED]),
    case(
        "it is silent, and a person says so",
        0,
        replies={"vm2": NO_ANSWER},
        order=a_job_order("start", assume_dead=True),
    ),
    case("not by silence", 1, replies={"vm2": NO_ANSWER}),
    case("not by a listing alone", 1, machines=[GOOD, GOOD, EVICTED]),
)
def test_when_a_stray_is_dead(given, expected):
    assert len(decide(STRAY, **given).job.strays) == expected

"""Hung jobs, on the virtual clock."""

from asyncio import sleep

import pytest

from fleetwatch.model.jobs import JobPhase
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.reports.test_why import ask
from tests.support.fake_world import HOUR, MINUTE

RESTARTS = pytest.mark.parametrize("restart", ["all", "member"])


def watched(mode="repair", **keys):
    return with_jobs(job(**{"size": 2, "stall_after": "10m"} | keys), mode=mode)


@in_job_world
async def test_a_frozen_rank_is_named_and_moves_to_a_spare_with_no_cloud_call(world):
    world.add(3)
    async with world.running_engine(watched()):
        await sleep(5 * MINUTE)
        world.hang()
        world.hang("vm1", state="T")
        await sleep(9.9 * MINUTE)
        assert len(world.runs) == 2
        await sleep(2 * MINUTE)
        answer = await ask(world, "llm")
    assert (world.where(), world.calls, (await world.record()).failures) == (["vm0", "vm2"], [], 1)
    assert (world.codes("job.stopping"), world.codes("job.ended")) == (["stalled"], ["failed"])
    assert "Rank 1, on vm1, stopped first: process 42 (python) was stopped" in answer["answer"]
    kept = [member["stall"] for member in answer["failure"]["stalled"]]
    assert [stall["processes"][0]["state"] for stall in kept] == ["S", "T"]
    assert all(stall["last_output"].startswith("step ") for stall in kept)


@pytest.mark.parametrize(
    ("lead", "says", "where"),
    [
        (0, "does not show which rank stopped first", ["vm0", "vm1"]),
        (20, "Rank 0, on vm0, stopped first: progress ended 20 s before", ["vm2", "vm1"]),
    ],
)
@in_job_world
async def test_a_rank_is_suspect_only_if_it_clearly_stopped_first(world, lead, says, where):
    world.add(3)
    async with world.running_engine(watched()):
        await sleep(5 * MINUTE)
        world.hang("vm0")
        await sleep(lead)
        world.hang()
        await sleep(13 * MINUTE)
        assert says in (await ask(world, "llm"))["answer"]
    assert (world.where(), len(world.runs)) == (where, 4)


@pytest.mark.parametrize(("machines", "where"), [(2, ["vm0", "vm1"]), (3, ["vm0", "vm2"])])
@in_job_world
async def test_under_restart_member_only_the_stalled_member_is_relaunched(world, machines, where):
    world.add(machines)
    async with world.running_engine(watched(restart="member")):
        world.hang("vm1")
        await sleep(13 * MINUTE)
        answer = await ask(world, "llm")
    assert (world.where(), len(world.runs), world.calls) == (where, 3, [])
    assert [member.failures for member in (await world.record()).generation.members] == [0, 1]
    assert answer["failure"]["reason"] == "vm1 wrote no output for 10 min"


@pytest.mark.parametrize(("keys", "hung"), [({}, ["vm0", "vm1"]), ({"stall_after": "5m"}, ["vm1"])])
@in_job_world
async def test_it_is_left_alone_without_stall_after_or_while_any_member_progresses(
    world, keys, hung
):
    world.add(2)
    async with world.running_engine(with_jobs(job(size=2, progress="~/step", **keys))):
        world.hang(*hung)
        await sleep(15 * MINUTE)
    assert (len(world.runs), world.codes("job.stalled")) == (2, [])


@in_job_world
async def test_a_member_that_cannot_be_reached_has_not_stalled(world):
    world.add(3)
    async with world.running_engine(watched()):
        world.hang()
        world.vms["vm1"].silent = True
        await sleep(13 * MINUTE)
        assert (world.codes("job.stalled"), world.calls) == ([], [])
        world.vms["vm1"].silent = False
        await sleep(2 * MINUTE)
    assert len(world.codes("job.stalled")) == 1


@RESTARTS
@pytest.mark.parametrize("jump", [0, 5 * HOUR, -5 * HOUR])
@in_job_world
async def test_sweeps_time_a_stall_whatever_the_wall_clock_does(world, restart, jump):
    world.add(2)
    fleet = watched(restart=restart)
    await world.sweep(fleet)
    world.hang()
    await world.sweep(fleet)
    world.wall_skew = jump
    await sleep(9 * MINUTE)
    await world.sweep(fleet)
    assert len(world.runs) == 2
    await sleep(2 * MINUTE)
    await world.sweep(fleet)
    assert (len(world.runs), len(world.where()), world.calls) == (4, 2, [])


@in_job_world
async def test_a_restart_of_fleetwatch_does_not_begin_the_wait_again(world):
    world.add(2)
    async with world.running_engine(watched()):
        world.hang()
        await sleep(8 * MINUTE)
    async with world.running_engine(watched()):
        await sleep(4 * MINUTE)
    assert len(world.runs) == 4


@in_job_world
async def test_progress_that_nobody_watched_is_no_stall(world):
    world.add(2)
    for _ in range(3):
        await world.sweep(watched())
        await sleep(HOUR)
    assert len(world.runs) == 2


@in_job_world
async def test_observe_mode_only_asks_for_attention(world):
    world.add(2)
    await world.sweep(watched())
    async with world.running_engine(watched(mode="observe")) as engine:
        world.hang()
        await sleep(15 * MINUTE)
        assert "wrote no output for 10 min; it would be relaunched" in engine.problems()[0].message
    assert (len(world.where()), world.codes("job.attention")) == (2, ["stalled"])


@RESTARTS
@in_job_world
async def test_time_spent_stalled_does_not_restore_the_retries(world, restart):
    world.add(1)
    fleet = watched(size=1, restart=restart, stall_after="2h", retries=1)
    for _ in range(7):
        await world.sweep(fleet)
        world.hang()
        await sleep(2.1 * HOUR)
    assert ((await world.record()).phase, len(world.runs)) == (JobPhase.FAILED, 2)

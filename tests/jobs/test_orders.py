"""`job start`, `job stop` and `on_done` go by how things stand now, not by what was stored."""

from asyncio import sleep

import pytest

from fleetwatch.model.jobs import JobPhase
from fleetwatch.model.machine import Power
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.support.fake_world import BAD, HOUR, MINUTE

RESTARTS = pytest.mark.parametrize("restart", ["all", "member"])


def powers(world):
    return {vm.power for vm in world.vms.values()}


@RESTARTS
@pytest.mark.parametrize("status", [0, 1])
@in_job_world
async def test_start_launches_a_job_that_ended_unwatched(world, restart, status):
    world.add(2)
    spec = job(restart=restart, retries=0, on_done="down")
    await world.sweep(with_jobs(spec))
    world.exit(status)
    await sleep(HOUR)
    await world.give_order("start")
    await world.sweep(with_jobs(spec, mode="observe" if status else "repair"))
    assert (world.where(), len(world.runs), world.calls) == (["vm0", "vm1"], 4, [])


@RESTARTS
@in_job_world
async def test_a_start_from_before_the_exit_0_does_not_launch_it_again(world, restart):
    world.add(2)
    fleet = with_jobs(job(restart=restart))
    await world.sweep(fleet)
    await world.give_order("start")
    await sleep(HOUR)
    world.exit(0)
    await world.sweep(fleet)
    assert (len(world.runs), (await world.record()).phase) == (2, JobPhase.DONE)


@RESTARTS
@in_job_world
async def test_start_never_ends_running_work(world, restart):
    world.add(2)
    async with world.running_engine(with_jobs(job(restart=restart), mode="observe")):
        await world.give_order("start")
        await sleep(5)
        world.vms["vm0"].gpu = BAD
        await sleep(MINUTE)
        await world.give_order("start")
        await sleep(MINUTE)
        assert world.where() == ["vm0", "vm1"]
        assert not (await world.record()).ordered


@in_job_world
async def test_assume_dead_means_those_that_are_silent_now(world):
    world.add(2)
    fleet = with_jobs(job())
    await world.sweep(fleet)
    world.vms["vm0"].silent = True
    await world.sweep(fleet)
    world.vms["vm0"].silent, world.vms["vm1"].silent = False, True
    await world.give_order("stop", assume_dead=True)
    await world.sweep(fleet)
    assert [event["machine"] for event in world.events_named("job.member_lost")] == ["vm1"]
    assert (world.where(), (await world.record()).phase) == (["vm1"], JobPhase.STOPPED)


@in_job_world
async def test_to_stop_and_start_another_job_does_not_set_off_on_done(world):
    world.add(2)
    async with world.running_engine(with_jobs(job(size=1, on_done="down"), job(name="b", size=1))):
        world.exit(0, "vm0")
        for kind in ("stop", "start"):
            await sleep(HOUR)
            await world.give_order(kind, "b")
        await sleep(MINUTE)
        assert (world.calls, len(world.where("b"))) == ([], 1)
        world.exit(0)
        await sleep(5 * MINUTE)
    assert powers(world) == {Power.STOPPED}


@in_job_world
async def test_an_up_since_it_was_done_outranks_on_done(world):
    world.add(2)
    async with world.running_engine(with_jobs(job(size=1, on_done="down"), job(name="b", size=1))):
        world.exit(0, "vm0")
        await sleep(HOUR)
        await world.order("up")
        await sleep(HOUR)
        world.exit(0)
        await sleep(HOUR)
    assert powers(world) == {Power.RUNNING}
    assert not (await world.record()).owes_down


@in_job_world
async def test_a_renamed_job_does_not_run_beside_its_old_self(world):
    world.add(2)
    await world.sweep(with_jobs(job()))
    renamed = with_jobs(job(name="new"))
    await world.sweep(renamed)
    assert world.where("new") == []
    assert "`fleetwatch job stop llm`" in (await world.record("new")).block.reason
    await world.give_order("stop")
    await world.sweep(renamed)
    assert (world.where(), world.where("new")) == ([], ["vm0", "vm1"])

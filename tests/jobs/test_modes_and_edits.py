"""Modes, holds, orders and edits of the config, on the virtual clock."""

from asyncio import sleep

import pytest

from fleetwatch.model.jobs import JobPhase, MemberCall
from fleetwatch.model.machine import Power
from fleetwatch.store import jobs
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.support.fake_world import BAD, HOUR, MINUTE

RESTARTS = pytest.mark.parametrize("restart", ["all", "member"])


@RESTARTS
@in_job_world
async def test_observe_mode_acts_only_on_what_is_typed(world, restart):
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2, restart=restart), mode="observe")):
        await sleep(HOUR)
        assert (world.member_calls, world.codes("job.planned")) == ([], ["observe"])
        await world.give_order("start")
        await sleep(5)
        world.vms["vm0"].gpu = BAD
        await sleep(MINUTE)
        world.evict("vm1")
        await sleep(HOUR)
        assert (world.where(), len(world.runs)) == (["vm0"], 2)
        await world.give_order("stop")
        await sleep(5)
    assert (world.where(), (await world.record()).phase) == ([], JobPhase.STOPPED)


@pytest.mark.parametrize("held", [None, "vm0"])
@in_job_world
async def test_a_hold_stops_launches_and_stops(world, held):
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2))):
        await world.hold(held)
        world.evict("vm1")
        await sleep(HOUR)
        assert world.where() == ["vm0"]
        assert (MemberCall.STOP, "vm0") not in world.member_calls
        assert "hold" in world.codes("job.waiting")
        await world.release(held)
        await sleep(5)
        assert [run.generation for run in world.alive()] == [2, 2]


@RESTARTS
@in_job_world
async def test_down_is_no_failure_and_up_resumes_the_job(world, restart):
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2, restart=restart, retries=0))) as engine:
        await world.order("down")
        await sleep(HOUR)
        assert {vm.power for vm in world.vms.values()} == {Power.STOPPED}
        assert (len(world.runs), engine.problems()) == (2, [])
        await world.order("up")
        await sleep(5 * MINUTE)
        assert len(world.where()) == 2
    assert world.events_named("job.attention") == world.events_named("job.failed") == []


@in_job_world
async def test_jobs_with_a_size_share_no_machine_and_down_waits_for_the_last(world):
    world.add(4)
    jobs = job(size=2, on_done="down"), job(name="b", size=1), job(name="all", restart="member")
    async with world.running_engine(with_jobs(*jobs)):
        assert (world.where(), world.where("b")) == (["vm0", "vm1"], ["vm2"])
        assert len(world.where("all")) == 4
        world.exit(0, "vm0", "vm1")
        await sleep(HOUR)
        assert world.calls == []
        world.exit(0)
        await sleep(5 * MINUTE)
        assert {vm.power for vm in world.vms.values()} == {Power.STOPPED}
        await world.order("up")
        await sleep(HOUR)
    assert ({vm.power for vm in world.vms.values()}, len(world.runs)) == ({Power.RUNNING}, 7)


@in_job_world
async def test_on_done_in_observe_mode_is_not_saved_up(world):
    world.add()
    await world.sweep(with_jobs(job(on_done="down")))
    world.exit(0)
    await world.sweep(with_jobs(job(on_done="down"), mode="observe"))
    await world.sweep(with_jobs(job(on_done="down")))
    assert (world.calls, world.codes("job.planned")) == ([], ["down"])


@in_job_world
async def test_an_edit_never_kills_or_forgets_running_work(world):
    world.add(2)
    await world.sweep(with_jobs(job(size=1)))
    await world.sweep(with_jobs(job(size=1, command="new")))
    assert [run.command for run in world.alive()] == ["train"]
    world.evict("vm0")
    await world.sweep(with_jobs(job(size=1, command="new")))
    assert [run.command for run in world.alive()] == ["new"]

    outcome = await world.sweep(with_jobs())
    assert "no longer in the config" in outcome.problems[0].message
    assert await jobs.read_stranded_jobs(world.store, [])
    await world.store.acquire("tiles", "a replica whose config has it")
    assert await jobs.read_stranded_jobs(world.store, []) == []
    assert world.where() == ["vm1"]
    await world.give_order("stop")
    assert ((await world.sweep(with_jobs())).problems, world.where()) == ([], [])


@in_job_world
async def test_a_job_follows_its_renamed_fleet_and_never_runs_in_two(world):
    world.add(2)
    await world.sweep(with_jobs(job(), names=["vm0"]))
    await world.sweep(with_jobs(job(fleet="new"), name="new", names=["vm0"]))
    assert (await world.record(of="new")).phase is JobPhase.RUNNING

    moved = with_jobs(name="new", names=["vm0"]), with_jobs(job(), names=["vm1"])
    outcome = await world.sweep(*moved)
    assert any("still runs in fleet new" in problem.message for problem in outcome.problems)
    assert len(world.runs) == 1


@in_job_world
async def test_a_job_whose_fleet_has_left_the_config_needs_attention(world):
    world.add(2)
    other = with_jobs(name="other", names=["vm1"])
    await world.sweep(with_jobs(job(), names=["vm0"]), other)
    outcome = await world.sweep(other)
    assert outcome.exit_code == 1
    assert outcome.is_urgent
    assert "job llm: it may still run, but fleet tiles" in str(outcome.problems[0])
    assert (await world.sweep(with_jobs(job(fleet="new"), name="new"))).problems == []

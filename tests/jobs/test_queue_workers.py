"""A queue's workers through a night, on the virtual clock."""

from asyncio import sleep

import pytest

from fleetwatch.model.events import timestamp
from fleetwatch.model.jobs import JobPhase
from fleetwatch.model.machine import Power
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.reports.test_why import ask
from tests.support.fake_world import MINUTE, now


def workers(**keys):
    return with_jobs(job(**{"restart": "member", "on_done": "down"} | keys))


def powers(world):
    return {vm.power for vm in world.vms.values()}


async def keep_exiting(world, status, seconds, *names, after=0):
    """For so many seconds, each worker exits once it has run for `after` seconds."""
    for _ in range(seconds):
        for run in world.alive():
            if now() >= run.began + after and (not names or run.vm in names):
                world.exit(status, run.vm)
        await sleep(1)


@in_job_world
async def test_up_after_a_finished_campaign_says_how_to_run_it_again(world):
    world.add(2)
    async with world.running_engine(workers()) as engine:
        world.exit(0)
        await sleep(5 * MINUTE)
        assert (powers(world), engine.problems()) == ({Power.STOPPED}, [])
        await world.order("up")
        await sleep(5 * MINUTE)
        assert "`fleetwatch job start llm` runs it again" in engine.problems()[0].message
        await world.give_order("start")
        await sleep(MINUTE)
        assert (world.where(), engine.problems()) == (["vm0", "vm1"], [])


@in_job_world
async def test_a_job_that_stops_its_fleet_is_not_taken_for_a_person(world):
    world.add(2)
    async with world.running_engine(workers()):
        world.exit(0)
        await sleep(5 * MINUTE)
        await world.give_order("start")
        await sleep(MINUTE)
    assert "2 were stopped because job llm is done" in (await world.record()).block.reason
    assert [event for event in world.events if "ordered" in event.get("reason", "")] == []
    outcome = await world.sweep(workers())
    assert {machine.note for machine in outcome.machines} == {"stopped because job llm is done"}


@in_job_world
async def test_a_start_that_waits_for_capacity_is_cancelled_because_the_job_is_done(world):
    world.add(2)
    async with world.running_engine(workers()):
        world.capacity = False
        world.evict("vm1")
        await sleep(2 * MINUTE)
        await keep_exiting(world, 0, 3 * MINUTE)
    (cancelled,) = world.events_named("repair.cancelled")
    assert cancelled["reason"] == "job llm is done, so its fleet is being stopped"


@in_job_world
async def test_workers_that_left_a_briefly_empty_queue_are_flagged(world):
    world.add(3)
    async with world.running_engine(workers()) as engine:
        world.exit(0, "vm0", "vm1")
        await sleep(14 * MINUTE)
        assert engine.problems() == []
        await sleep(2 * MINUTE)
        assert "it exited 0 on vm0, vm1 over 15 min ago" in engine.problems()[0].message
    assert len(world.runs) == 3


@in_job_world
async def test_with_retries_forever_they_go_back_to_work(world):
    world.add(3)
    async with world.running_engine(workers(retries="forever")):
        await sleep(MINUTE)
        world.exit(0, "vm0", "vm1")
        await sleep(MINUTE)
    assert (world.where(), len(world.runs)) == (["vm0", "vm1", "vm2"], 5)


@pytest.mark.parametrize("waits_for_work", [1, 100])
@in_job_world
async def test_workers_do_not_keep_each_other_alive_on_an_empty_queue(world, waits_for_work):
    world.add(3)
    async with world.running_engine(workers(retries="forever")):
        await keep_exiting(world, 0, 3 * MINUTE, "vm0", after=waits_for_work)
        await keep_exiting(world, 0, 10 * MINUTE, after=waits_for_work)
    assert ((await world.record()).phase, powers(world)) == (JobPhase.DONE, {Power.STOPPED})


@pytest.mark.parametrize("restart", ["all", "member"])
@in_job_world
async def test_retries_forever_outlasts_a_queue_that_is_away_and_says_so(world, restart):
    world.add(2)
    async with world.running_engine(workers(restart=restart, retries="forever")) as engine:
        await keep_exiting(world, 1, 150)
        assert engine.problems() == []
        await keep_exiting(world, 1, 15 * MINUTE)
        assert "times in a row" in engine.problems()[0].message
        await sleep(11 * MINUTE)
        assert (world.where(), engine.problems()) == (["vm0", "vm1"], [])
    assert world.codes("job.attention") == ["failing"]


@pytest.mark.parametrize("restart", ["all", "member"])
@pytest.mark.parametrize(("on_fail", "power"), [("stay", Power.RUNNING), ("down", Power.STOPPED)])
@in_job_world
async def test_on_fail_stops_the_bill_and_the_job_still_needs_attention(
    world, restart, on_fail, power
):
    world.add(2)
    async with world.running_engine(workers(restart=restart, on_fail=on_fail)) as engine:
        await keep_exiting(world, 1, 150)
        await sleep(3 * MINUTE)
        assert "no retry is left" in engine.problems()[0].message
    assert ((await world.record()).phase, powers(world)) == (JobPhase.FAILED, {power})


@in_job_world
async def test_why_dates_a_job_by_its_first_launch_and_its_last_failure(world):
    world.add(2)
    async with world.running_engine(workers()):
        await sleep(MINUTE)
        await keep_exiting(world, 1, 3 * MINUTE, after=3)
        failure = (await ask(world, "llm"))["failure"]
    assert failure["began"] == world.events_named("job.started")[0]["evidence"]["began"]
    assert failure["at"][:19] == timestamp(max(run.exited_at for run in world.runs))[:19]

"""Spend, idle hours and goodput in the report, against nights whose true values are known."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.hooks import Hook
from fleetwatch.reports.usage import export, gather_usage, text
from fleetwatch.reports.usage.page import usage_html
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.support.fake_world import (
    BROKEN,
    EPOCH,
    GOOD,
    HOUR,
    IN_USE,
    MINUTE,
    fleet,
    in_fake_world,
    now,
)

UNUSED, WORKING = replace(GOOD, utilization=0), replace(GOOD, **IN_USE)


async def gathered(world, settings, since=EPOCH, until=None):
    return await gather_usage([settings], world.store, world.clock(), since, until or now(), "EUR")


async def goodput_in_minutes(world, settings, since=EPOCH):
    (row,) = export.usage_json(await gathered(world, settings, since))["jobs"]
    minutes = {
        key.removeprefix("lost_to_").removesuffix("_hours"): round(hours * 60)
        for key, hours in row.items()
        if key.endswith("_hours")
    }
    assert row["goodput"] == pytest.approx(row["running_hours"] / row["wanted_hours"], abs=0.001)
    return {key: value for key, value in minutes.items() if value}


@in_fake_world
async def test_a_queues_night_is_billed_as_it_was(world):
    vm = world.add(gpu=WORKING)
    vm.next_gpus = [WORKING]
    settings = fleet(on_idle="down", restart_if="work-waits", idle_after="1h", hourly_price=2.0)
    async with world.running_engine(settings):
        await sleep(HOUR)
        vm.gpu, world.hook_statuses[Hook.RESTART_IF] = UNUSED, 1
        await sleep(2 * HOUR)
        world.hook_statuses[Hook.RESTART_IF] = 0
        await sleep(HOUR)
        usage = await gathered(world, settings)
    total = export.usage_json(usage)["total"]
    true = {"billed_hours": 3, "total_cost_estimate": 6, "idle_hours": 1, "idle_cost_estimate": 2}
    assert {key: total[key] for key in true} == pytest.approx(true, rel=0.02)
    assert total["evictions"] + total["stops"] + total["repairs"] == 0
    assert "1.0 h, ~2.0" in text.headline(usage)
    assert "Spent in all" in usage_html(usage)


@pytest.mark.parametrize(("since", "until"), [(0, 20), (50, 70), (80, 100)])
@in_fake_world
async def test_idle_time_is_cut_to_the_range_whenever_it_was_logged(world, since, until):
    vm = world.add(gpu=UNUSED)
    async with world.running_engine(interval="1m"):
        await sleep(100 * MINUTE)
        vm.gpu = WORKING
        await sleep(10 * MINUTE)
    usage = await gathered(world, fleet(), EPOCH + since * MINUTE, EPOCH + until * MINUTE)
    assert usage.figures.idle == pytest.approx(20 * MINUTE, abs=5)


@in_job_world
async def test_a_jobs_lost_time_goes_to_its_cause(world):
    world.add(2)
    settings = with_jobs(job(size=3), interval="20s")
    async with world.running_engine(settings):
        await sleep(5 * MINUTE)
        world.add()
        await sleep(3 * MINUTE)
        world.capacity = False
        world.evict("vm0")
        await sleep(8 * MINUTE)
        world.add()
        await sleep(3 * MINUTE)
        world.vms["vm1"].gpu = BROKEN
        await sleep(4 * MINUTE)
        world.add()
        await sleep(3 * MINUTE)
        world.exit(0)
        await sleep(3 * MINUTE)
        minutes = await goodput_in_minutes(world, settings)
    true = {"wanted": 26, "running": 9, "waiting": 5, "evictions": 8, "faults": 4}
    assert minutes == pytest.approx(true, abs=1)


@in_job_world
async def test_a_failed_job_is_still_wanted_and_a_stopped_one_is_not(world):
    world.add()
    settings = with_jobs(job(retries=1))
    async with world.running_engine(settings):
        for _ in range(2):
            await sleep(10 * MINUTE)
            world.exit(1)
        await sleep(10 * MINUTE)
        (goodput,) = (await gathered(world, settings)).fleets[0].goodputs
        assert 20 <= goodput.seconds["relaunching"] <= MINUTE
        minutes = await goodput_in_minutes(world, settings)
        assert minutes == {"wanted": 30, "running": 20, "waiting": 10}
        await world.give_order("start")
        await sleep(MINUTE)
        since = now()
        await sleep(5 * MINUTE)
        await world.give_order("stop")
        await sleep(20 * MINUTE)
        assert await goodput_in_minutes(world, settings, since) == {"wanted": 5, "running": 5}


@pytest.mark.parametrize("restart", ["all", "member"])
@in_job_world
async def test_the_time_of_a_stall_is_lost_and_not_running(world, restart):
    world.add()
    settings = with_jobs(job(restart=restart, stall_after="10m"))
    async with world.running_engine(settings):
        await sleep(5 * MINUTE)
        world.hang()
        await sleep(15 * MINUTE)
        minutes = await goodput_in_minutes(world, settings)
    assert minutes == pytest.approx({"wanted": 20, "running": 10, "stalls": 10}, abs=1)


@in_job_world
async def test_one_worker_of_four_costs_a_quarter(world):
    world.add(4)
    settings = with_jobs(job(restart="member"))
    async with world.running_engine(settings):
        await sleep(10 * MINUTE)
        world.capacity = False
        world.evict("vm0")
        await sleep(20 * MINUTE)
        minutes = await goodput_in_minutes(world, settings)
    assert minutes == {"wanted": 30, "running": 25, "evictions": 5}

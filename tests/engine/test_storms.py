"""Many machines show one fault: a trial goes first, and batches grow only if it works."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Power
from tests.support.fake_world import BAD, BROKEN, GOOD, HOUR, IN_USE, MINUTE, in_fake_world

HOOKS = {"drain": "x", "ready": "x"}
WORKING = replace(GOOD, **IN_USE)
XID = Symptom("xid.79", "fell off the bus")


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [BAD, BROKEN])
@pytest.mark.parametrize("hooks", [{}, HOOKS])
@in_fake_world
async def test_a_storm_with_no_capacity_stops_one_machine(world, gpu, hooks):
    world.add(10, gpu=gpu)
    world.capacity = False
    async with world.running_engine(interval="2m", **hooks):
        await sleep(6 * HOUR)
    assert len(world.called("stop")) == 1


@in_fake_world
async def test_a_storm_with_no_capacity_stops_one_machine_from_cron(world):
    world.add(10, gpu=BAD)
    world.capacity = False
    for _ in range(6):
        await world.sweep()
        await sleep(30 * MINUTE)
    assert len(world.called("stop")) == 1


@in_fake_world
async def test_a_trial_for_a_log_line_is_not_cured_by_its_new_boot_alone(world):
    world.add(10, gpu=WORKING)
    async with world.running_engine():
        for _ in range(3):  # the image logs it five minutes into any boot's work
            for vm in world.vms.values():
                vm.log.append(XID)
                vm.next_gpus = [WORKING]
            await sleep(5 * MINUTE)
    assert len(world.called("stop")) == 1
    assert len(world.events_named("fleet.trial_failed")) == 1


@in_fake_world
async def test_a_trial_for_a_log_line_is_cured_by_ten_minutes_of_work(world):
    world.add(10, gpu=WORKING)
    async with world.running_engine():
        for vm in world.vms.values():
            vm.log, vm.next_gpus = [XID], [WORKING]
        await sleep(11 * MINUTE)
        assert len(world.called("stop")) == 1
        await sleep(3 * MINUTE)
    assert len(world.called("stop")) == 3


@in_fake_world
async def test_a_trial_that_can_no_longer_be_judged_does_not_hold_up_its_storm(world):
    world.add(10, gpu=WORKING)
    async with world.running_engine(interval="2m"):
        for vm in world.vms.values():
            vm.log = [XID]
        while not world.events_named("repair.succeeded"):
            await sleep(5)
        world.vms[world.called("stop")[0]].silent = True
        await sleep(35 * MINUTE)
    assert len(world.called("stop")) == 2


@pytest.mark.slow
@in_fake_world
async def test_a_storm_gets_one_trial_and_then_doubling_batches(world):
    world.add(30, gpu=BAD)
    assert (await world.sweep()).exit_code == 0
    under_way, at_each_success = 0, []
    for event in world.events:
        under_way += event["event"] == "action.planned"
        if event["event"] == "repair.succeeded":
            at_each_success.append(under_way)
            under_way -= 1
    assert at_each_success[:2] == [1, 2]
    assert max(at_each_success) == 6


@in_fake_world
async def test_a_storm_that_breaks_while_we_watch_still_touches_one(world):
    world.add(20)
    async with world.running_engine():
        for vm in world.vms.values():
            vm.gpu = BAD
        await sleep(100)
    assert len(world.called("stop")) == 1


@pytest.mark.parametrize("hooks", [{}, {"drain": "x", "ready": "x"}])
@in_fake_world
async def test_a_failed_trial_passes_to_another_after_ever_longer_pauses(world, hooks):
    for _ in range(5):
        world.add(gpu=BROKEN).next_gpus = [BROKEN] * 9
    async with world.running_engine(**hooks):
        await sleep(15 * MINUTE)
        assert len(world.called("stop")) == 1
        await sleep(40 * MINUTE)
    assert len(world.called("stop")) == len(set(world.called("stop"))) == 3
    assert len(world.events_named("fleet.storm")) == 1


@pytest.mark.parametrize("case", ["storm", "owner stops all"])
@in_fake_world
async def test_machines_long_off_do_not_dilute_the_thresholds(world, case):
    world.add(6)
    world.add(24, power=Power.STOPPED)
    async with world.running_engine():
        for name in list(world.vms)[:6]:
            if case == "storm":
                world.vms[name].gpu, world.vms[name].next_gpus = BAD, [BAD] * 9
            else:
                world.switch_off(name)
        await sleep(10 * MINUTE)
    assert len(world.calls) == (2 if case == "storm" else 0)

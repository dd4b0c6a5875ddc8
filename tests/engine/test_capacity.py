"""Machines that wait for capacity learn from each other, and a shortage is not a mass stop."""

from asyncio import sleep

from fleetwatch.model.machine import Power
from tests.support.fake_world import MINUTE, in_fake_world


def running(world):
    return [name for name, vm in world.vms.items() if vm.power is Power.RUNNING]


async def evict_in_a_shortage(world, names):
    """One by one, so that their back-offs are out of step, and until those are at their longest."""
    world.capacity, world.record_lag = False, 0
    for name in names:
        world.evict(name)
        await sleep(40)
    await sleep(20 * MINUTE)


@in_fake_world
async def test_one_start_that_finds_capacity_has_the_others_of_its_size_tried_at_once(world):
    world.add(6)
    async with world.running_engine():
        await evict_in_a_shortage(world, world.vms)
        world.capacity = True
        while not running(world):
            await sleep(1)
        await sleep(world.start_takes + 45)
        assert len(running(world)) == 6


@in_fake_world
async def test_capacity_for_another_size_brings_no_start_forward(world):
    world.add()
    world.add(size="another")
    async with world.running_engine():
        await evict_in_a_shortage(world, world.vms)
        world.calls.clear()
        while "vm0" not in world.called("start"):
            await sleep(1)
        world.switch_on("vm1")
        await sleep(3 * MINUTE)
    assert world.called("start").count("vm0") == 1


@in_fake_world
async def test_evictions_that_add_up_in_a_shortage_do_not_wait_for_the_audit_log(world):
    world.add(10)
    world.capacity, world.record_lag = False, 0
    async with world.running_engine():
        for name in list(world.vms)[:6]:
            world.evict(name)
            world.record_lag = 30 * MINUTE  # only the first is recorded in time
            await sleep(2 * MINUTE)
        world.capacity = True
        await sleep(7 * MINUTE)
    assert len(running(world)) == 10


@in_fake_world
async def test_a_person_who_stops_machines_one_by_one_is_not_undone_for_want_of_capacity(world):
    world.add(10)
    world.capacity, world.record_lag = False, 19 * MINUTE
    async with world.running_engine():
        for name in list(world.vms)[:5]:
            world.switch_off(name)
            await sleep(2 * MINUTE)
        world.capacity = True
        await sleep(25 * MINUTE)
    assert [vm.hosts for vm in world.vms.values()] == [1] * 10


@in_fake_world
async def test_a_fleet_that_goes_off_at_once_in_a_shortage_still_waits_for_the_audit_log(world):
    world.add(10)
    world.capacity, world.record_lag = False, 15 * MINUTE
    async with world.running_engine():
        world.evict("vm0")
        await sleep(2 * MINUTE)
        for name in running(world):
            world.switch_off(name)
        world.capacity = True
        await sleep(40 * MINUTE)
    assert set(world.called("start")) == {"vm0"}

"""A machine that repairs or starts do not mend is left alone for ever longer."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Power, StopCause, StopRecord
from tests.support.fake_world import BAD, BROKEN, HOUR, MINUTE, in_fake_world

MOVE = [("stop", "vm0"), ("start", "vm0")]


async def halt_every_boot(world, vm, power, lasting):
    stop = StopRecord(StopCause.REQUESTED, "shut down from inside", actor=Actor.GUEST)
    world._listed = lambda vm: vm.machine
    for _ in range(int(lasting // 5)):
        if vm.power is Power.RUNNING:
            vm.set(**{"power": power, "stop": stop} if vm.boots > 1 else {})
        await sleep(5)


@pytest.mark.slow
@pytest.mark.parametrize("power", [Power.HALTED, Power.STOPPED])
@pytest.mark.parametrize("restart", ["spot", "always"])
@in_fake_world
async def test_a_guest_that_halts_itself_after_a_move_is_parked_and_still_owed(
    world, power, restart
):
    vm = world.add(gpu=BROKEN)
    async with world.running_engine(restart=restart) as engine:
        await halt_every_boot(world, vm, power, 6 * HOUR)
        assert len(world.called("start")) == 5  # three, and one after each rest
        assert "owes it a start" in engine.machine_statuses()[0].note
        await sleep(6 * HOUR)
    assert (vm.power, world.timeline("vm0")[-1]) == (Power.RUNNING, "machine.unparked")


@in_fake_world
async def test_restart_always_has_a_budget(world):
    vm = world.add()
    vm.boots = 2
    async with world.running_engine(restart="always") as engine:
        await halt_every_boot(world, vm, Power.HALTED, 5 * HOUR)
        assert (await engine.outcome()).exit_code == 1
    assert 3 <= len(world.called("start")) <= 9  # a start whose boot we miss is tried again


@in_fake_world
async def test_evictions_spend_no_budget(world):
    world.add()
    async with world.running_engine(restart="always"):
        for _ in range(10):
            world.evict("vm0")
            await sleep(10 * MINUTE)
    assert len(world.called("start")) == 10


@pytest.mark.slow
@in_fake_world
async def test_a_machine_that_is_never_repaired_rests_off_for_ever_longer(world):
    vm = world.add(gpu=BAD)
    vm.next_gpus = [replace(BAD, uuid=f"GPU-{n}") for n in range(9)]
    for _ in range(3):
        outcome = await world.sweep()
    assert world.calls == [*MOVE * 3, ("stop", "vm0")]
    assert (outcome.exit_code, vm.power) == (1, Power.STOPPED)
    async with world.running_engine(interval="5m"):
        await sleep(82 * HOUR)
    rests = [event["evidence"]["rest_s"] / HOUR for event in world.events_named("machine.parked")]
    assert rests == [1, 2, 4, 8, 16, 24, 24]
    assert (vm.power, len(world.events_named("machine.unparked"))) == (Power.RUNNING, 1)


@in_fake_world
async def test_a_fault_on_the_disk_is_never_moved_nor_switched_off(world):
    vm = world.add()
    mismatch = (Symptom("driver.mismatch", "mismatch"),)
    async with world.running_engine():
        for _ in range(3000):
            vm.symptoms = mismatch
            await sleep(1)
    assert world.calls == [("reboot", "vm0")] * 3
    assert len(world.events_named("machine.parked")) == 1


@in_fake_world
async def test_stops_that_keep_failing_end_in_parking_and_owe_nothing(world):
    vm = world.add(gpu=BAD, spot=False)
    world.failing_stops = True
    async with world.running_engine():
        await sleep(30 * MINUTE)
        assert (
            len(world.called("stop")) == 12
        )  # three tries for each of three moves, and for the parking
        world.switch_off("vm0")
        await sleep(3 * HOUR)
    assert vm.power is Power.STOPPED

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.health import Symptom
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power
from tests.support.fake_world import BAD, BROKEN, HOUR, MINUTE, PENDING, in_fake_world

HOOKS = {"drain": "x", "ready": "x"}


def made(world):
    return " ".join(call for call, _ in world.calls)


@in_fake_world
async def test_a_hold_stops_a_repair_at_its_next_step_until_it_runs_out(world):
    world.add(gpu=BROKEN)
    async with world.running_engine() as engine:
        await world.hold(lasting=HOUR)
        await sleep(59 * MINUTE)
        assert made(world) == "stop"
        assert "owed a start" in engine.machine_statuses()[0].note
        await sleep(5 * MINUTE)
    assert made(world) == "stop start"


@in_fake_world
async def test_a_release_takes_effect_within_a_second(world):
    world.add(gpu=BAD)
    await world.hold("vm0")
    async with world.running_engine():
        await sleep(12)
        await world.release("vm0")
        await sleep(1)
        assert made(world) == "stop"


@in_fake_world
async def test_down_outranks_restart_until_up(world):
    world.add(3)
    world.capacity = False
    async with world.running_engine(restart="always") as engine:
        world.evict("vm0")
        await sleep(5 * MINUTE)
        await world.order("down")
        await sleep(5 * MINUTE)
        world.capacity = True
        await sleep(6 * HOUR)
        assert {vm.power for vm in world.vms.values()} == {Power.STOPPED}
        assert (await engine.outcome()).exit_code == 0
        await world.order("up")
        await sleep(5 * MINUTE)
    assert {vm.power for vm in world.vms.values()} == {Power.RUNNING}


@in_fake_world
async def test_an_order_acts_in_observe_mode_and_leaves_nothing_drained(world):
    world.add()
    async with world.running_engine(mode="observe", **HOOKS):
        await world.order("move", "vm0")
        await sleep(HOUR)
    assert made(world) == "drain stop start ready"


@in_fake_world
async def test_down_does_not_wait_for_a_probe(world):
    world.add().silent = True
    async with world.running_engine():
        await sleep(22)  # into the next probe
        await world.order("down", "vm0")
        await sleep(1)
        assert made(world) == "stop"


@in_fake_world
async def test_down_does_not_first_start_what_was_waiting_for_capacity(world):
    world.add()
    await world.sweep()
    world.capacity = False
    world.evict("vm0")
    await world.sweep()
    await world.order("down")
    await world.sweep()
    assert made(world) == "start"


@in_fake_world
async def test_a_hold_outranks_an_order(world):
    world.add(tags={"fleetwatch": "hold"})
    await world.order("down")
    await world.sweep()
    assert (made(world), len(world.named("order.failed"))) == ("", 1)


@pytest.mark.parametrize("status", [0, 1, None])
@in_fake_world
async def test_no_drain_blocks_a_repair(world, status):
    world.add(gpu=BAD)
    world.hook_statuses[Hook.DRAIN] = status
    assert (await world.sweep(**HOOKS)).exit_code == 0
    assert made(world) == "drain stop start ready"


@in_fake_world
async def test_ready_follows_a_boot_that_we_watched_and_not_adoption(world):
    world.add(2)
    async with world.running_engine(**HOOKS):
        world.evict("vm0")
        await sleep(HOUR)
    assert world.calls == [("start", "vm0"), ("ready", "vm0")]


@in_fake_world
async def test_a_failing_ready_is_retried_and_holds_back_more_repairs(world):
    world.add(2, gpu=BAD)
    world.hook_statuses[Hook.READY] = 1
    async with world.running_engine(**HOOKS) as engine:
        await sleep(HOUR)
        assert (made(world).count("stop"), len(world.named("hook.failed"))) == (1, 1)
        assert "not ready for work" in str(engine.machine_statuses())
        world.hook_statuses.clear()
        await sleep(HOUR)
        assert (await engine.outcome()).exit_code == 0


@in_fake_world
async def test_a_drained_machine_whose_fault_passes_is_made_ready(world):
    vm = world.add()
    vm.symptoms = (Symptom("gpu.lost", "lost"),)
    world.failures[Action.STOP] = [CloudFailure(ErrorKind.DENIED, "No", "refused")] * 99
    async with world.running_engine(**HOOKS):
        await sleep(HOUR)
        vm.symptoms = ()
        await sleep(2 * MINUTE)
    assert made(world) == "drain ready"


@in_fake_world
async def test_a_notice_of_eviction_drains_and_its_withdrawal_readies(world):
    vm = world.add()
    vm.symptoms = (Symptom("notice.eviction", "soon"),)
    async with world.running_engine(**HOOKS):
        await sleep(10 * MINUTE)
        assert made(world) == "drain"
        vm.symptoms = ()
        await sleep(MINUTE)
    assert made(world) == "drain ready"


@in_fake_world
async def test_restart_if_vetoes_a_restart_but_not_a_debt(world):
    evicted, moved = world.add(), world.add(gpu=BAD)
    world.hook_statuses[Hook.RESTART_IF] = 1
    async with world.running_engine(restart_if="x"):
        world.evict("vm0")
        await sleep(HOUR)
        assert (evicted.power, moved.power) == (Power.STOPPED, Power.RUNNING)
        assert len(world.named("hook.failed")) == 1
        world.hook_statuses.clear()
        await sleep(2 * MINUTE)
    assert evicted.power is Power.RUNNING


@in_fake_world
async def test_work_that_begins_during_a_drain_cancels_a_reboot_that_can_wait(world):
    patient = world.add(gpu=PENDING)
    other = world.add()
    world.hook_statuses[Hook.DRAIN] = None
    async with world.running_engine(settle=False, **HOOKS):
        await sleep(10)
        patient.gpu, other.gpu = replace(PENDING, busy=True), BAD
        await sleep(HOUR)
    assert [call for call in world.calls if call[0] in ("stop", "reboot")] == [("stop", "vm1")]

"""The `drain`, `ready` and `restart_if` hooks."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.health import Symptom
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power
from tests.support.fake_world import BAD, BROKEN, HOUR, MINUTE, PENDING, in_fake_world

HOOKS = {"drain": "x", "ready": "x"}


def calls_made(world):
    return " ".join(call for call, _ in world.calls)


@pytest.mark.parametrize(
    ("fields", "keys", "drained"),
    [
        ({"can": frozenset()}, {}, ["vm0"]),
        ({"can": frozenset(), "owner": "Karpenter"}, {}, []),
        ({"tags": {"fleetwatch": "hold"}}, {}, []),
        ({}, {"mode": "observe"}, []),
    ],
)
@in_fake_world
async def test_one_that_is_not_repaired_is_drained_only_if_it_is_ours_to_drain(
    world, fields, keys, drained
):
    world.add(gpu=BROKEN, **fields)
    await world.sweep(**HOOKS, **keys)
    assert [name for _, name in world.calls] == drained


@in_fake_world
async def test_a_failed_drain_of_one_that_spoils_work_is_run_once_more(world):
    world.add(gpu=BROKEN, can=frozenset())
    world.hook_statuses[Hook.DRAIN] = 255
    async with world.running_engine(**HOOKS):
        await sleep(HOUR)
    assert world.calls == [("drain", "vm0")] * 2


@pytest.mark.parametrize("status", [0, 1, None])
@in_fake_world
async def test_no_drain_blocks_a_repair(world, status):
    world.add(gpu=BAD)
    world.hook_statuses[Hook.DRAIN] = status
    assert (await world.sweep(**HOOKS)).exit_code == 0
    assert calls_made(world) == "drain stop start ready"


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
        assert (calls_made(world).count("stop"), len(world.events_named("hook.failed"))) == (1, 1)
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
    assert calls_made(world) == "drain ready"


@in_fake_world
async def test_a_notice_of_eviction_drains_and_its_withdrawal_readies(world):
    vm = world.add()
    vm.symptoms = (Symptom("notice.eviction", "soon"),)
    async with world.running_engine(**HOOKS):
        await sleep(10 * MINUTE)
        assert calls_made(world) == "drain"
        vm.symptoms = ()
        await sleep(MINUTE)
    assert calls_made(world) == "drain ready"


@in_fake_world
async def test_restart_if_vetoes_a_restart_but_not_an_owed_start(world):
    evicted, moved = world.add(), world.add(gpu=BAD)
    world.hook_statuses[Hook.RESTART_IF] = 1
    async with world.running_engine(restart_if="x"):
        world.evict("vm0")
        await sleep(HOUR)
        assert (evicted.power, moved.power) == (Power.STOPPED, Power.RUNNING)
        assert len(world.events_named("hook.failed")) == 1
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

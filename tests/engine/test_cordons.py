"""The `cordon` and `uncordon` hooks."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import Symptom
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Power
from tests.support.fake_world import (
    BAD,
    BROKEN,
    GOOD,
    HOUR,
    IN_USE,
    MINUTE,
    fleet,
    in_fake_world,
)

CORDON = {"cordon": "x", "uncordon": "x"}
HOOKS = CORDON | {"drain": "x", "ready": "x"}


def calls_made(world):
    """The calls and hooks in order, with a repeated one given once."""
    calls = [call for call, _ in world.calls]
    return " ".join(call for call, last in zip(calls, [None, *calls], strict=False) if call != last)


def urgencies_told(world):
    return [facts["urgency"] for hook, facts in world.hook_facts if hook is Hook.CORDON]


@pytest.mark.parametrize(
    ("gpu", "status", "told"),
    [(BAD, 0, "idle"), (BROKEN, 0, "now"), (BROKEN, 75, "now"), (BROKEN, 1, "now")],
)
@in_fake_world
async def test_a_repair_lies_between_cordon_and_uncordon(world, gpu, status, told):
    world.add(gpu=gpu)
    world.hook_statuses[Hook.CORDON] = status
    assert (await world.sweep(**HOOKS)).exit_code == 0
    assert calls_made(world) == "cordon drain stop start ready uncordon"
    assert urgencies_told(world) == [told]


@pytest.mark.parametrize(("status", "event"), [(75, "succeeded"), (1, "failed"), (None, "failed")])
@in_fake_world
async def test_an_idle_repair_waits_until_cordon_exits_0(world, status, event):
    world.add(gpu=BAD)
    world.hook_statuses[Hook.CORDON] = status
    assert (await world.sweep(**HOOKS)).exit_code == 1
    async with world.running_engine(**HOOKS):
        await sleep(HOUR)
        assert calls_made(world) == "cordon"
        assert len(world.events_named(f"hook.{event}")) == 1
        world.hook_statuses.clear()
        await sleep(15 * MINUTE)
    assert calls_made(world) == "cordon drain stop start ready uncordon"


@in_fake_world
async def test_exit_0_does_not_end_work_that_the_gpus_show(world):
    vm = world.add(gpu=replace(BAD, **IN_USE))
    async with world.running_engine(**HOOKS):
        await sleep(HOUR)
        assert world.calls == [("cordon", "vm0")]
        vm.gpu, world.hook_statuses[Hook.CORDON] = BAD, 75  # and its old answer is not trusted
        await sleep(10 * MINUTE)
    assert calls_made(world) == "cordon"


@in_fake_world
async def test_at_max_wait_cordon_is_told_that_the_work_will_end(world):
    world.add(gpu=BAD)
    world.hook_statuses[Hook.CORDON] = 75
    async with world.running_engine(**CORDON, limits={"max_wait": "20m"}):
        await sleep(19 * MINUTE)
        assert set(urgencies_told(world)) == {"idle"}
        await sleep(10 * MINUTE)
    assert (calls_made(world), urgencies_told(world)[-1]) == ("cordon stop start uncordon", "now")


@in_fake_world
async def test_a_cordon_holds_a_slot_and_a_fault_that_spoils_work_needs_none(world):
    world.add(2, gpu=replace(BAD, **IN_USE))
    world.add(5)
    async with world.running_engine(**CORDON):
        await sleep(HOUR)
        assert len(world.calls) == 1
        world.vms["vm5"].gpu = BROKEN
        await sleep(10 * MINUTE)
    assert world.calls[1:] == [(call, "vm5") for call in ("cordon", "stop", "start", "uncordon")]


@pytest.mark.parametrize(
    ("gpu", "fields", "mode", "calls"),
    [
        (BROKEN, {}, "observe", ""),
        (BROKEN, {}, "restart", ""),
        (BROKEN, {}, "ask", "cordon"),
        (BAD, {}, "ask", ""),
        (BROKEN, {"tags": {"fleetwatch": "hold"}}, "repair", ""),
        (BROKEN, {"can": frozenset(), "owner": "Karpenter"}, "repair", ""),
        (BROKEN, {"can": frozenset()}, "repair", "cordon"),
        (BAD, {"can": frozenset()}, "repair", ""),
    ],
)
@in_fake_world
async def test_which_machines_that_are_not_repaired_are_cordoned(world, gpu, fields, mode, calls):
    world.add(gpu=gpu, **fields)
    await world.sweep(**CORDON, mode=mode)
    assert calls_made(world) == calls


@in_fake_world
async def test_an_order_cordons_a_silent_machine_in_observe_mode(world):
    world.add().silent = True
    await world.sweep(mode="observe")
    await world.order("reboot", "vm0")
    await world.sweep(**HOOKS, mode="observe")
    assert calls_made(world) == "cordon reboot ready uncordon"


@pytest.mark.parametrize("mode", ["restart", "repair"])
@in_fake_world
async def test_an_evicted_machine_is_cordoned_until_its_next_boot_is_judged(world, mode):
    vm = world.add()
    async with world.running_engine(**CORDON, mode=mode):
        vm.symptoms = (Symptom("notice.eviction", "soon"),)
        await sleep(MINUTE)
        world.evict("vm0")
        await sleep(20 * MINUTE)
    assert calls_made(world) == "cordon start uncordon"
    assert urgencies_told(world) == ["idle", "now"]


async def cordon_and_die(world):
    """Leave vm0 healthy, after a process that ended while its `cordon` ran."""
    vm = world.add(gpu=replace(BAD, **IN_USE))
    world.hook_statuses[Hook.CORDON] = None
    async with world.running_engine(settle=False, **CORDON):
        await sleep(30)
    assert (calls_made(world), world.events_named("hook.failed")) == ("cordon", [])
    vm.gpu = GOOD


@pytest.mark.parametrize("keys", [CORDON, {"uncordon": "x"}, CORDON | {"names": ["other"]}])
@in_fake_world
async def test_an_uncordon_is_owed_after_a_crash_and_a_reload(world, keys):
    await cordon_and_die(world)
    await world.sweep(**keys)
    assert calls_made(world) == "cordon uncordon"


@pytest.mark.parametrize(
    ("keys", "said", "calls"),
    [
        (CORDON | {"mode": "observe"}, "observe mode leaves it so", "cordon uncordon"),
        ({}, "with no uncordon hook", "cordon"),
    ],
)
@in_fake_world
async def test_an_uncordon_that_cannot_run_needs_attention_until_up(world, keys, said, calls):
    await cordon_and_die(world)
    outcome = await world.sweep(**keys)
    assert outcome.exit_code == 1
    assert said in outcome.machines[0].note
    await world.order("up", "vm0")
    assert (await world.sweep(**keys)).exit_code == 0
    assert calls_made(world) == calls


@in_fake_world
async def test_a_cordoned_machine_of_a_removed_fleet_is_reported(world):
    await cordon_and_die(world)
    outcome = await world.sweep(fleet(name="other", resource_group="elsewhere"))
    assert "owed an uncordon" in outcome.abandoned[0].note


@in_fake_world
async def test_a_failing_uncordon_is_retried_and_holds_back_more_repairs(world):
    world.add(2, gpu=BAD)
    world.hook_statuses[Hook.UNCORDON] = 1
    async with world.running_engine(**CORDON) as engine:
        await sleep(HOUR)
        assert (len(world.called("stop")), len(world.events_named("hook.failed"))) == (1, 1)
        assert "its uncordon hook exited 1" in str(engine.machine_statuses())
        world.hook_statuses.clear()
        await sleep(HOUR)
        assert (await engine.outcome()).exit_code == 0


@in_fake_world
async def test_a_machine_that_is_down_stays_cordoned_until_it_is_up(world):
    vm = world.add()
    await world.sweep(mode="observe")
    await world.order("down", "vm0")
    assert (await world.sweep(**CORDON)).exit_code == 0
    assert (calls_made(world), vm.power) == ("cordon stop", Power.STOPPED)
    await world.order("up", "vm0")
    await world.sweep(**CORDON)
    assert calls_made(world) == "cordon stop start uncordon"


@pytest.mark.parametrize(
    ("status", "calls"), [(0, "cordon stop"), (75, "cordon uncordon"), (1, "cordon uncordon")]
)
@in_fake_world
async def test_an_idle_machine_is_stopped_only_if_cordon_exits_0(world, status, calls):
    world.add(gpu=replace(GOOD, utilization=0))
    world.hook_statuses[Hook.CORDON] = status
    async with world.running_engine(**CORDON, on_idle="down", idle_after="10m"):
        await sleep(19 * MINUTE)
    assert [call for call, _ in world.calls] == calls.split()
    assert urgencies_told(world) == ["idle"]


@in_fake_world
async def test_a_repair_that_waited_for_approval_cordons_again(world):
    world.add(gpu=BROKEN)
    async with world.running_engine(**CORDON, mode="ask") as engine:
        await sleep(HOUR)
        await world.approve(engine.records()[0])
        await sleep(10 * MINUTE)
    assert [call for call, _ in world.calls] == ["cordon", "cordon", "stop", "start", "uncordon"]


@pytest.mark.parametrize("mode", ["observe", "restart", "ask"])
@in_fake_world
async def test_a_cordon_that_a_lower_mode_leaves_in_place_is_reported(world, mode):
    world.add(gpu=replace(BAD, **IN_USE))
    await world.sweep(**CORDON)
    outcome = await world.sweep(**CORDON, mode=mode)
    assert (calls_made(world), outcome.exit_code) == ("cordon", 1)
    assert "fleetwatch has cordoned it" in outcome.machines[0].note


@in_fake_world
async def test_a_cordon_that_no_probe_can_lift_is_reported(world):
    vm = world.add()
    async with world.running_engine(**CORDON) as engine:
        vm.silent_boots = 9
        world.evict("vm0")
        await sleep(2 * HOUR)
        assert engine.machine_statuses()[0].note == "no answer; fleetwatch has cordoned it"

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import Symptom
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.operation import Failure, Trouble
from tests.support.virtual import BAD, BROKEN, HOUR, MINUTE, PENDING, virtual

HOOKS = {"drain": "x", "ready": "x"}


def made(sky):
    return " ".join(call for call, _ in sky.calls)


@virtual
async def test_a_hold_stops_a_repair_at_its_next_step_until_it_runs_out(sky):
    sky.add(gpu=BROKEN)
    async with sky.watched() as engine:
        await sky.hold(lasting=HOUR)
        await sleep(59 * MINUTE)
        assert made(sky) == "stop"
        assert "owed a start" in engine.standings()[0].note
        await sleep(5 * MINUTE)
    assert made(sky) == "stop start"


@virtual
async def test_a_release_takes_effect_within_a_second(sky):
    sky.add(gpu=BAD)
    await sky.hold("vm0")
    async with sky.watched():
        await sleep(12)
        await sky.release("vm0")
        await sleep(1)
        assert made(sky) == "stop"


@virtual
async def test_down_outranks_restart_until_up(sky):
    sky.add(3)
    sky.capacity = False
    async with sky.watched(restart="always") as engine:
        sky.evict("vm0")
        await sleep(5 * MINUTE)
        await sky.order("down")
        await sleep(5 * MINUTE)
        sky.capacity = True
        await sleep(6 * HOUR)
        assert {vm.power for vm in sky.vms.values()} == {Power.STOPPED}
        assert (await engine.outcome()).exit_code == 0
        await sky.order("up")
        await sleep(5 * MINUTE)
    assert {vm.power for vm in sky.vms.values()} == {Power.RUNNING}


@virtual
async def test_an_order_acts_in_observe_mode_and_leaves_nothing_drained(sky):
    sky.add()
    async with sky.watched(mode="observe", **HOOKS):
        await sky.order("move", "vm0")
        await sleep(HOUR)
    assert made(sky) == "drain stop start ready"


@virtual
async def test_down_does_not_wait_for_a_probe(sky):
    sky.add().silent = True
    async with sky.watched():
        await sleep(22)  # into the next probe
        await sky.order("down", "vm0")
        await sleep(1)
        assert made(sky) == "stop"


@virtual
async def test_down_does_not_first_start_what_was_waiting_for_capacity(sky):
    sky.add()
    await sky.sweep()
    sky.capacity = False
    sky.evict("vm0")
    await sky.sweep()
    await sky.order("down")
    await sky.sweep()
    assert made(sky) == "start"


@virtual
async def test_a_hold_outranks_an_order(sky):
    sky.add(tags={"fleetwatch": "hold"})
    await sky.order("down")
    await sky.sweep()
    assert (made(sky), len(sky.named("order.failed"))) == ("", 1)


@pytest.mark.parametrize("status", [0, 1, None])
@virtual
async def test_no_drain_blocks_a_repair(sky, status):
    sky.add(gpu=BAD)
    sky.hook_statuses[Hook.DRAIN] = status
    assert (await sky.sweep(**HOOKS)).exit_code == 0
    assert made(sky) == "drain stop start ready"


@virtual
async def test_ready_follows_a_boot_that_we_watched_and_not_adoption(sky):
    sky.add(2)
    async with sky.watched(**HOOKS):
        sky.evict("vm0")
        await sleep(HOUR)
    assert sky.calls == [("start", "vm0"), ("ready", "vm0")]


@virtual
async def test_a_failing_ready_is_retried_and_holds_back_more_repairs(sky):
    sky.add(2, gpu=BAD)
    sky.hook_statuses[Hook.READY] = 1
    async with sky.watched(**HOOKS) as engine:
        await sleep(HOUR)
        assert (made(sky).count("stop"), len(sky.named("hook.failed"))) == (1, 1)
        assert "not ready for work" in str(engine.standings())
        sky.hook_statuses.clear()
        await sleep(HOUR)
        assert (await engine.outcome()).exit_code == 0


@virtual
async def test_a_drained_machine_whose_fault_passes_is_made_ready(sky):
    vm = sky.add()
    vm.symptoms = (Symptom("gpu.lost", "lost"),)
    sky.troubles[Action.STOP] = [Failure(Trouble.DENIED, "No", "refused")] * 99
    async with sky.watched(**HOOKS):
        await sleep(HOUR)
        vm.symptoms = ()
        await sleep(2 * MINUTE)
    assert made(sky) == "drain ready"


@virtual
async def test_a_notice_of_eviction_drains_and_its_withdrawal_readies(sky):
    vm = sky.add()
    vm.symptoms = (Symptom("notice.eviction", "soon"),)
    async with sky.watched(**HOOKS):
        await sleep(10 * MINUTE)
        assert made(sky) == "drain"
        vm.symptoms = ()
        await sleep(MINUTE)
    assert made(sky) == "drain ready"


@virtual
async def test_restart_if_vetoes_a_restart_but_not_a_debt(sky):
    evicted, moved = sky.add(), sky.add(gpu=BAD)
    sky.hook_statuses[Hook.RESTART_IF] = 1
    async with sky.watched(restart_if="x"):
        sky.evict("vm0")
        await sleep(HOUR)
        assert (evicted.power, moved.power) == (Power.STOPPED, Power.RUNNING)
        assert len(sky.named("hook.failed")) == 1
        sky.hook_statuses.clear()
        await sleep(2 * MINUTE)
    assert evicted.power is Power.RUNNING


@virtual
async def test_work_that_begins_during_a_drain_cancels_a_reboot_that_can_wait(sky):
    patient = sky.add(gpu=PENDING)
    other = sky.add()
    sky.hook_statuses[Hook.DRAIN] = None
    async with sky.watched(settle=False, **HOOKS):
        await sleep(10)
        patient.gpu, other.gpu = replace(PENDING, busy=True), BAD
        await sleep(HOUR)
    assert [call for call in sky.calls if call[0] in ("stop", "reboot")] == [("stop", "vm1")]

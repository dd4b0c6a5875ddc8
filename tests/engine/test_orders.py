"""Holds, and the orders `up`, `down` and `repair`."""

from asyncio import sleep

from fleetwatch.model.machine import Power
from tests.support.fake_world import BAD, BROKEN, HOUR, MINUTE, in_fake_world

HOOKS = {"drain": "x", "ready": "x"}


def calls_made(world):
    return " ".join(call for call, _ in world.calls)


@in_fake_world
async def test_a_hold_stops_a_repair_at_its_next_step_until_it_runs_out(world):
    world.add(gpu=BROKEN)
    async with world.running_engine() as engine:
        await world.hold(lasting=HOUR)
        await sleep(59 * MINUTE)
        assert calls_made(world) == "stop"
        assert "owed a start" in engine.machine_statuses()[0].note
        await sleep(5 * MINUTE)
    assert calls_made(world) == "stop start"


@in_fake_world
async def test_a_release_takes_effect_within_a_second(world):
    world.add(gpu=BAD)
    await world.hold("vm0")
    async with world.running_engine():
        await sleep(12)
        await world.release("vm0")
        await sleep(1)
        assert calls_made(world) == "stop"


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
    assert calls_made(world) == "drain stop start ready"


@in_fake_world
async def test_down_does_not_wait_for_a_probe(world):
    world.add().silent = True
    async with world.running_engine():
        await sleep(22)  # into the next probe
        await world.order("down", "vm0")
        await sleep(1)
        assert calls_made(world) == "stop"


@in_fake_world
async def test_down_does_not_first_start_what_was_waiting_for_capacity(world):
    world.add()
    await world.sweep()
    world.capacity = False
    world.evict("vm0")
    await world.sweep()
    await world.order("down")
    await world.sweep()
    assert calls_made(world) == "start"


@in_fake_world
async def test_a_hold_outranks_an_order(world):
    world.add(tags={"fleetwatch": "hold"})
    await world.order("down")
    await world.sweep()
    assert (calls_made(world), len(world.events_named("order.failed"))) == ("", 1)

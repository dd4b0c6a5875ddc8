from asyncio import sleep
from functools import partial

import pytest

from fleetwatch.model.machine import Action, Power
from tests.support import simulation
from tests.support.fake_world import HOUR, MINUTE, in_world
from tests.support.invariants import CheckedWorld
from tests.support.simulated_guest import OLD_ERRORS, PENDING_REMAP, UNCONTAINED

in_checked_world = in_world(partial(CheckedWorld, drain="drain", ready="ready", interval="2m"))


def broken_checks(world):
    """Leaving out the check for a stored intent, which a call made by hand never has."""
    return {check for check, _ in world.broken} - {"intent"}


ONCE_BROKE = (263, 692, 742, 1404, 2084, 2334, 4606, 5246, 5386, 5723, 5865, 6209, 6541, 7176, 7451)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [*(range(n, n + 20) for n in range(0, 100, 20)), ONCE_BROKE])
def test_random_histories_do_no_harm_and_heal(seeds):
    histories = {seed: simulation.run(seed) for seed in seeds}
    assert {seed: history.broken for seed, history in histories.items() if history.broken} == {}
    assert sum(len(history.calls) for history in histories.values()) > len(histories)


@in_checked_world
async def test_a_machine_that_a_failed_down_left_drained_waits_for_the_limit(world):
    first, second = world.add(), world.add()
    world.add(3)
    first.stop_hangs = True
    first.guest.close()
    async with world.running_engine(world.fleet()):
        world.inject_fault(first.name, OLD_ERRORS)
        await sleep(3 * MINUTE)
        assert first.power is Power.STOPPING

        world.failing_stops = True
        await world.order("down", second.name)
        world.inject_fault(second.name, PENDING_REMAP)
        await sleep(5 * MINUTE)
        assert world.events_named("order.failed")
        assert world.broken == []
        assert second.drained

        world.failing_stops = False
        await sleep(HOUR)
    assert first.guest.takes_work
    assert second.guest.takes_work
    assert second.guest.faults == []
    assert world.broken == []


@in_checked_world
async def test_the_checks_catch_a_job_ended_for_old_errors(world):
    vm = world.add(faults=[OLD_ERRORS])
    await world.begin(Action.STOP, vm.machine)
    assert broken_checks(world) == {"job"}


@in_checked_world
async def test_the_checks_catch_the_stop_of_a_healthy_machine(world):
    await world.begin(Action.STOP, world.add().machine)
    assert broken_checks(world) == {"healthy", "job"}


@pytest.mark.parametrize("mode", ["restart", "ask"])
@in_checked_world
async def test_the_checks_catch_a_repair_that_the_mode_does_not_allow(world, mode):
    world.keys["mode"] = mode
    vm = world.add(faults=[UNCONTAINED])
    await sleep(MINUTE)
    await world.begin(Action.STOP, vm.machine)
    assert broken_checks(world) == {mode}


@in_checked_world
async def test_the_checks_catch_one_machine_too_many(world):
    spoilt, worn = world.add(faults=[UNCONTAINED]), world.add(faults=[OLD_ERRORS])
    worn.guest.close()
    await world.begin(Action.STOP, spoilt.machine)
    assert broken_checks(world) == set()
    await world.begin(Action.STOP, worn.machine)
    assert broken_checks(world) == {"limit"}


@in_checked_world
async def test_the_checks_catch_starts_without_end(world):
    vm = world.add()
    vm.halting_boots = 1000
    world.halt(vm.name)
    for _ in range(20):
        await world.begin(Action.START, vm.machine)
        await sleep(10 * MINUTE)
    assert broken_checks(world) == {"calls"}

from asyncio import sleep
from functools import partial

import pytest

from fleetwatch.model.machine import Action, Power
from tests.support import simulation
from tests.support.harm import CheckedSky
from tests.support.slow_guest import OLD_ERRORS, PENDING_REMAP, UNCONTAINED
from tests.support.virtual import HOUR, MINUTE, virtual_in

virtual = virtual_in(partial(CheckedSky, drain="drain", ready="ready", interval="2m"))


def broken_checks(sky):
    """But for the intent, which a call made by hand never has."""
    return {check for check, _ in sky.broken} - {"intent"}


ONCE_BROKE = (263, 1404, 2084, 2334, 4606, 5246, 5386, 5723, 5865, 6209, 6541, 7176, 7451)


@pytest.mark.slow
@pytest.mark.parametrize("seeds", [*(range(n, n + 20) for n in range(0, 100, 20)), ONCE_BROKE])
def test_random_histories_do_no_harm_and_heal(seeds):
    histories = {seed: simulation.run(seed) for seed in seeds}
    assert {seed: history.broken for seed, history in histories.items() if history.broken} == {}
    assert sum(len(history.calls) for history in histories.values()) > len(histories)


@virtual
async def test_a_machine_that_a_failed_down_left_drained_waits_for_the_limit(sky):
    first, second = sky.add(), sky.add()
    sky.add(3)
    first.stop_hangs = True
    first.guest.close()
    async with sky.watched(sky.fleet()):
        sky.strike(first.name, OLD_ERRORS)
        await sleep(3 * MINUTE)
        assert first.power is Power.STOPPING

        sky.failing_stops = True
        await sky.order("down", second.name)
        sky.strike(second.name, PENDING_REMAP)
        await sleep(5 * MINUTE)
        assert sky.named("order.failed")
        assert sky.broken == []
        assert second.drained

        sky.failing_stops = False
        await sleep(HOUR)
    assert first.guest.takes_work
    assert second.guest.takes_work
    assert second.guest.faults == []
    assert sky.broken == []


@virtual
async def test_the_checks_catch_a_job_ended_for_old_errors(sky):
    vm = sky.add(faults=[OLD_ERRORS])
    await sky.begin(Action.STOP, vm.machine)
    assert broken_checks(sky) == {"job"}


@virtual
async def test_the_checks_catch_the_stop_of_a_healthy_machine(sky):
    await sky.begin(Action.STOP, sky.add().machine)
    assert broken_checks(sky) == {"healthy", "job"}


@virtual
async def test_the_checks_catch_one_machine_too_many(sky):
    spoilt, worn = sky.add(faults=[UNCONTAINED]), sky.add(faults=[OLD_ERRORS])
    worn.guest.close()
    await sky.begin(Action.STOP, spoilt.machine)
    assert broken_checks(sky) == set()
    await sky.begin(Action.STOP, worn.machine)
    assert broken_checks(sky) == {"limit"}


@virtual
async def test_the_checks_catch_starts_without_end(sky):
    vm = sky.add()
    vm.halting_boots = 1000
    sky.halt(vm.name)
    for _ in range(20):
        await sky.begin(Action.START, vm.machine)
        await sleep(10 * MINUTE)
    assert broken_checks(sky) == {"calls"}

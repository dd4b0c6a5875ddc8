"""The night of 43 spot workers in the simulated world. `pytest -s` prints the figures."""

import asyncio
from contextlib import asynccontextmanager, suppress
from functools import partial

import pytest

from fleetwatch.model.machine import Action, Power
from tests.support.fake_world import HOUR, MINUTE, in_world, now
from tests.support.invariants import CheckedWorld
from tests.support.simulated_guest import FAILING
from tests.support.simulated_world import SWEEP_EVERY

pytestmark = pytest.mark.slow

in_checked_world = in_world(partial(CheckedWorld, drain="drain", ready="ready"))
either_way = pytest.mark.parametrize("by", ["daemon", "cron"])


@asynccontextmanager
async def fleetwatch(world, by):
    process = asyncio.create_task(world.run_daemon() if by == "daemon" else world.run_cron())
    try:
        yield
    finally:
        process.cancel()
        with suppress(asyncio.CancelledError):
            await process


async def until(condition):
    async with asyncio.timeout(2 * HOUR):
        while not condition():
            await asyncio.sleep(1)


def evict_with_no_capacity(world, count):
    vms = world.ours[:count]
    for vm in vms:
        vm.has_capacity = False
        world.evict(vm.name)
    return vms


def first_stop_at(world):
    return next(at for at, _, what in world.truth if what == "CALL stop")


def stops(world):
    return [name for call, name in world.calls if call is Action.STOP]


@either_way
@in_checked_world
async def test_a_machine_that_comes_back_on_the_bad_card_is_moved_before_it_takes_a_job(world, by):
    vm = world.add(43)
    async with fleetwatch(world, by):
        await asyncio.sleep(MINUTE)
        waiting = evict_with_no_capacity(world, 5)
        await until(lambda: (Action.START, waiting[0].name) in world.calls)
        vm.next_faults, evicted_at = [FAILING], now()
        world.evict(vm.name)
        await until(lambda: vm.hosts == 2)
        bad_boot = vm.guest
        await until(lambda: vm.hosts == 3 and vm.guest and vm.guest.job)

    first_probe, stopped_at = bad_boot.probed_states[0].at, first_stop_at(world)
    print(
        f"\nBy {by}: probed {first_probe - bad_boot.up_at:.0f} s after SSH came up, stopped "
        f"{stopped_at - first_probe:.0f} s later, with {sum(job.fails for job in vm.jobs)} failed "
        f"jobs; at work on a good card {(now() - evicted_at) / MINUTE:.1f} min after its eviction."
    )
    assert first_probe - bad_boot.up_at < (MINUTE if by == "daemon" else 2 * MINUTE)
    assert stopped_at - first_probe < 30
    assert not any(job.fails for job in vm.jobs)
    assert stops(world) == [vm.name]
    assert all(other.power is not Power.RUNNING for other in waiting)
    assert world.broken == []


@either_way
@pytest.mark.parametrize("waiting", [0, 5])
@in_checked_world
async def test_a_bad_card_adopted_while_it_fails_jobs_is_moved_in_ten_minutes(world, by, waiting):
    world.add(42)
    vm = world.add(faults=[FAILING], uptime=20 * MINUTE)
    adopted_at = now()
    async with fleetwatch(world, by):
        await asyncio.sleep(MINUTE)
        evict_with_no_capacity(world, waiting)
        await until(lambda: vm.hosts == 2 and vm.guest and vm.guest.job)

    took = first_stop_at(world) - adopted_at
    print(
        f"\nBy {by}, while {waiting} wait for capacity: stopped {took / MINUTE:.1f} min after it "
        f"was adopted, with {sum(job.fails for job in vm.jobs)} failed jobs."
    )
    assert took < 11 * MINUTE + (SWEEP_EVERY if by == "cron" else 0)
    assert not vm.guest.job.fails
    assert stops(world) == [vm.name]
    assert world.broken == []

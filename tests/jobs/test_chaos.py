"""Seeded bad days. Each launch is checked: never two generations, never one rank twice."""

import asyncio
from random import Random

import pytest

from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.support.fake_world import BAD, GOOD, HOUR

KINDS = [{"on": "each"}, {"on": "head"}, {"restart": "member"}]


async def random_interruptions(world, random):
    while True:
        await asyncio.sleep(random.expovariate(1 / 25))
        name = random.choice(list(world.vms))
        vm, kind = world.vms[name], random.randrange(9)
        if vm.power != "running":
            continue
        if kind < 3:
            (world.evict, world.reboot, lambda name: world.exit(1, name))[kind](name)
        elif kind == 3:
            vm.silent = True
            asyncio.get_running_loop().call_later(
                random.uniform(1, 90), setattr, vm, "silent", False
            )
        elif kind == 4:
            vm.gpu = BAD if random.random() < 0.3 else vm.gpu
        elif kind == 5:
            await world.hold(random.choice([name, None]), lasting=random.uniform(1, 40))
        else:
            await world.give_order(random.choice(["start", "start", "stop"]))


async def recovering(world, fleet, random, folder):
    """Each process is followed by one that may have an older state, or none."""
    while True:
        async with world.running_engine(fleet, settle=False):
            await asyncio.sleep(random.expovariate(1 / 60))
        if random.random() < 0.3:
            await world.back_up(folder)
        else:
            world.recover(random.choice([folder, None]))


async def crashing(world, fleet, random):
    """Each process dies at a random moment, or just after a write that it never hears of."""
    commit, died = world.store.commit, asyncio.Event()

    async def last_commit(*arguments, **changes):
        entries = await commit(*arguments, **changes)
        if changes["writes"] and random.random() < 0.15:
            died.set()
            await asyncio.Event().wait()
        return entries

    world.store.commit = last_commit
    try:
        while True:
            died.clear()
            async with world.running_engine(fleet, settle=False):
                timer = asyncio.get_running_loop().call_later(random.expovariate(1 / 20), died.set)
                await died.wait()
                timer.cancel()
    finally:
        world.store.commit = commit


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("loses_state", [False, True])
@in_job_world
async def test_crashes_and_losses_never_make_it_run_twice(world, seed, loses_state, tmp_path):
    random = Random(seed)
    world.add(5)
    world.stopping_takes = 3
    spec = job(size=3, retries=100, **KINDS[seed % 3])
    fleet = with_jobs(spec)
    lives = (
        recovering(world, fleet, random, tmp_path)
        if loses_state
        else crashing(world, fleet, random)
    )
    tasks = [asyncio.create_task(work) for work in (random_interruptions(world, random), lives)]
    await asyncio.sleep(HOUR / 3)
    for task in tasks:
        task.cancel()
    ends = await asyncio.gather(*tasks, return_exceptions=True)
    assert all(isinstance(end, asyncio.CancelledError) for end in ends)

    for vm in world.vms.values():
        vm.gpu = GOOD
    async with world.running_engine(fleet):
        await world.order("up")
        await world.give_order("start")
        await asyncio.sleep(HOUR / 4)
    assert len(world.alive()) == (1 if spec.on == "head" else 3)
    assert len(world.runs) > 3 * len(world.alive())

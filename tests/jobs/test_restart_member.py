"""restart = "member", on the virtual clock."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.jobs import JobPhase
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.support.fake_world import HOUR, MINUTE, PENDING


@in_job_world
async def test_workers_come_and_go_with_their_machines_and_disturb_no_other(world):
    world.add(3)
    async with world.running_engine(with_jobs(job(restart="member"))):
        world.evict("vm1")
        world.add()
        await sleep(5 * MINUTE)
    assert sorted(world.where()) == ["vm0", "vm1", "vm2", "vm3"]
    assert sorted(run.vm for run in world.runs) == ["vm0", "vm1", "vm1", "vm2", "vm3"]
    assert {run.generation for run in world.runs} == {1}


@in_job_world
async def test_a_rank_moves_to_a_spare_only_once_it_is_known_to_be_dead(world):
    world.add(3)
    async with world.running_engine(with_jobs(job(restart="member", size=2))):
        world.vms["vm0"].silent = True
        await sleep(HOUR)
        assert len(world.runs) == 2
        world.evict("vm0")
        await sleep(40)
        assert (world.where(), len(world.runs)) == (["vm2", "vm1"], 3)


@in_job_world
async def test_each_rank_has_its_own_budget_and_its_own_end(world):
    world.add(3)
    async with world.running_engine(with_jobs(job(restart="member", retries=1))) as engine:
        world.exit(0, "vm0")
        for _ in range(100):
            world.exit(1, "vm1")
            await sleep(1)
        assert (world.where(), len(world.runs)) == (["vm2"], 4)
        assert "no retry is left on vm1" in engine.problems()[0].message
        await world.give_order("start")
        await sleep(5)
        assert world.where() == ["vm1", "vm2"]
        world.exit(0)
        await sleep(HOUR)
    assert ((await world.record()).phase, len(world.runs)) == (JobPhase.DONE, 5)


@pytest.mark.slow
@in_job_world
async def test_a_machine_whose_worker_was_ended_keeps_its_slot_while_other_work_goes_on(world):
    world.add(10)
    async with world.running_engine(with_jobs(job(restart="member"))):
        for vm in world.vms.values():
            vm.gpu = replace(PENDING, busy=True)
        await sleep(HOUR)
        assert (len(world.where()), world.calls) == (8, [])


@pytest.mark.slow
@in_job_world
async def test_a_fault_that_all_share_stops_only_a_fifth_of_the_workers_at_a_time(world):
    world.add(10)
    async with world.running_engine(with_jobs(job(restart="member"))):
        for vm in world.vms.values():
            vm.gpu = PENDING
        working = []
        for _ in range(HOUR):
            working.append(len(world.where()))
            await sleep(1)
    assert (min(working), working[-1]) == (8, 10)
    assert sorted(world.calls) == [("reboot", name) for name in world.vms]

"""restart = "member", on the virtual clock."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.job import Phase
from tests.jobs.hive import in_a_hive, job, with_jobs
from tests.support.virtual import HOUR, MINUTE, PENDING


@in_a_hive
async def test_workers_come_and_go_with_their_machines_and_disturb_no_other(hive):
    hive.add(3)
    async with hive.watched(with_jobs(job(restart="member"))):
        hive.evict("vm1")
        hive.add()
        await sleep(5 * MINUTE)
    assert sorted(hive.where()) == ["vm0", "vm1", "vm2", "vm3"]
    assert sorted(run.vm for run in hive.runs) == ["vm0", "vm1", "vm1", "vm2", "vm3"]
    assert {run.generation for run in hive.runs} == {1}


@in_a_hive
async def test_a_rank_moves_to_a_spare_only_once_it_is_known_to_be_dead(hive):
    hive.add(3)
    async with hive.watched(with_jobs(job(restart="member", size=2))):
        hive.vms["vm0"].silent = True
        await sleep(HOUR)
        assert len(hive.runs) == 2
        hive.evict("vm0")
        await sleep(40)
        assert (hive.where(), len(hive.runs)) == (["vm2", "vm1"], 3)


@in_a_hive
async def test_each_rank_has_its_own_budget_and_its_own_end(hive):
    hive.add(3)
    async with hive.watched(with_jobs(job(restart="member", retries=1))) as engine:
        hive.exit(0, "vm0")
        for _ in range(100):
            hive.exit(1, "vm1")
            await sleep(1)
        assert (hive.where(), len(hive.runs)) == (["vm2"], 4)
        assert "no retry is left on vm1" in engine.problems()[0].message
        await hive.say("start")
        await sleep(5)
        assert hive.where() == ["vm1", "vm2"]
        hive.exit(0)
        await sleep(HOUR)
    assert ((await hive.record()).phase, len(hive.runs)) == (Phase.DONE, 5)


@pytest.mark.slow
@in_a_hive
async def test_a_machine_whose_worker_was_ended_keeps_its_slot_while_other_work_goes_on(hive):
    hive.add(10)
    async with hive.watched(with_jobs(job(restart="member"))):
        for vm in hive.vms.values():
            vm.gpu = replace(PENDING, busy=True)
        await sleep(HOUR)
        assert (len(hive.where()), hive.calls) == (8, [])


@pytest.mark.slow
@in_a_hive
async def test_a_fault_that_all_share_stops_only_a_fifth_of_the_workers_at_a_time(hive):
    hive.add(10)
    async with hive.watched(with_jobs(job(restart="member"))):
        for vm in hive.vms.values():
            vm.gpu = PENDING
        working = []
        for _ in range(HOUR):
            working.append(len(hive.where()))
            await sleep(1)
    assert (min(working), working[-1]) == (8, 10)
    assert sorted(hive.calls) == [("reboot", name) for name in hive.vms]

"""restart = "all", on the virtual clock."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import Symptom
from fleetwatch.model.job import Phase
from fleetwatch.model.machine import Power
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.visit import Visit
from tests.jobs.hive import in_a_hive, job, with_jobs
from tests.support.virtual import BAD, HOUR, MINUTE, PENDING, now


@in_a_hive
async def test_it_starts_on_fit_machines_and_an_idle_job_is_left_alone(hive):
    hive.add(gpu=BAD, can=frozenset())
    hive.add().silent = True
    hive.add(3)
    async with hive.watched(with_jobs(job(size=2))):
        await sleep(10 * MINUTE)
        assert hive.where() == ["vm2", "vm3"]
        events, visits = len(hive.events), len(hive.visits)
        await sleep(HOUR)
    assert (len(hive.runs), len(hive.events)) == (2, events)
    assert len(hive.visits) - visits <= 2 * HOUR / 30 + 2


@pytest.mark.parametrize("on", ["each", "head"])
@in_a_hive
async def test_a_spare_takes_an_evicted_heads_place_within_seconds(hive, on):
    hive.add(4)
    async with hive.watched(with_jobs(job(size=3, on=on))):
        await sleep(35)
        hive.evict("vm0")
        lost_at = now()
        await sleep(5 * MINUTE)
    assert hive.where() == ["vm3", "vm1", "vm2"][: 3 if on == "each" else 1]
    assert hive.runs[-1].began - lost_at < 10
    (ended,) = hive.named("job.ended")
    assert (ended["code"], ended["evidence"]["head"]) == ("lost", "vm0")
    assert [each["machine"] for each in ended["evidence"]["members"] if each["loss"]] == ["vm0"]
    assert [each["evidence"]["head"] for each in hive.named("job.started")] == ["vm0", "vm3"]
    assert hive.named("job.done") == []  # the others exited 0, but only because they were told to


@in_a_hive
async def test_with_no_spare_it_waits_and_then_needs_attention(hive):
    hive.add(2)
    hive.capacity = False
    async with hive.watched(with_jobs(job(), ready="mount")) as engine:
        hive.evict("vm1")
        await sleep(10 * MINUTE)
        assert (hive.where(), engine.problems()) == ([], [])
        await sleep(10 * MINUTE)
        assert "1 of the 2 machines" in engine.problems()[0].message
        hive.capacity, hive.hook_statuses["ready"] = True, 1
        await sleep(10 * MINUTE)
        assert hive.where() == []
        hive.hook_statuses.clear()
        await sleep(10 * MINUTE)
        assert (hive.where(), engine.problems()) == (["vm0", "vm1"], [])
    assert hive.codes("job.attention") == ["size"]


@in_a_hive
async def test_min_size_lets_it_go_on_with_fewer(hive):
    hive.add(3)
    async with hive.watched(with_jobs(job(min_size=2))):
        hive.evict("vm1")
        await sleep(20)
        assert hive.where() == ["vm0", "vm2"]


@pytest.mark.slow
@pytest.mark.parametrize("proof", ["ssh", "boot", "power", "person"])
@in_a_hive
async def test_silence_is_not_death(hive, proof):
    hive.add(4)
    async with hive.watched(with_jobs(job(size=2))) as engine:
        hive.vms["vm1"].silent = True
        await sleep(HOUR)
        assert hive.where() == ["vm0", "vm1"]
        hive.exit(1, "vm0")
        await sleep(HOUR)
        assert len(hive.runs) == 2
        assert "no answer from vm1" in engine.problems()[0].message
        if proof == "person":
            hive.exit(1, "vm1")
            await hive.say("start", assume_dead=True)
        else:
            hive.vms["vm1"].silent = proof == "power"
            {"ssh": str, "boot": hive.reboot, "power": hive.evict}[proof]("vm1")
        await sleep(2 * MINUTE)
    assert [run.generation for run in hive.alive()] == [2, 2]
    assert hive.codes("job.attention") == ["silent", "unconfirmed"]


@in_a_hive
async def test_a_machine_that_is_still_stopping_is_not_dead(hive):
    hive.add(3)
    async with hive.watched(with_jobs(job(size=2))):
        hive.vms["vm1"].set(power=Power.STOPPING)
        await sleep(2 * MINUTE)
        assert hive.where() == ["vm1"]
        hive.evict("vm1")
        await sleep(12)
        assert hive.where() == ["vm0", "vm2"]


@pytest.mark.parametrize("fault", ["bad", "notice", "left"])
@in_a_hive
async def test_a_member_that_is_to_be_lost_ends_the_generation(hive, fault):
    vm = hive.add(2)
    hive.add()
    vm.set(tags={"role": "gpu"})
    for each in hive.vms.values():
        each.set(tags={"role": "gpu"})
    async with hive.watched(with_jobs(job(size=2), tags={"role": "gpu"})):
        if fault == "left":
            vm.set(tags={})
        elif fault == "notice":
            vm.symptoms = (Symptom("notice.eviction", "it is about to be evicted"),)
        else:
            vm.gpu = BAD
        await sleep(3 * MINUTE)
    assert hive.where() == ["vm0", "vm2"]
    code = {"notice": "notice", "left": "gone"}.get(fault, "condemned")
    assert hive.codes("job.member_lost") == [code]


@pytest.mark.slow
@in_a_hive
async def test_a_fault_that_work_survives_is_repaired_only_when_the_job_is_over(hive):
    hive.add(3)
    async with hive.watched(with_jobs(job(size=2, on="head"))):
        hive.vms["vm1"].gpu = PENDING
        await sleep(3 * HOUR)
        assert (hive.where(), len(hive.runs), hive.calls) == (["vm0"], 1, [])
        hive.exit(0)
        await sleep(10 * MINUTE)
    assert hive.calls == [("reboot", "vm1")]


@in_a_hive
async def test_its_own_failures_spend_a_budget_with_back_off(hive):
    hive.add(2)
    async with hive.watched(with_jobs(job(retries=2))) as engine:
        for _ in range(300):
            hive.exit(3, "vm1")
            await sleep(1)
        first, second, third = (run.began for run in hive.runs if run.rank == 0)
        assert 10 < second - first < third - second - 5
        assert "vm1 exited 3" in engine.problems()[0].message
        await hive.say("start")
        await sleep(5)
        assert (hive.where(), engine.problems()) == (["vm0", "vm1"], [])
    assert hive.codes("job.ended") == ["failed"] * 3
    assert len(hive.named("job.failed")) == 1


@in_a_hive
async def test_an_exit_just_before_the_cloud_shows_a_loss_costs_no_retry(hive):
    hive.add(3)
    async with hive.watched(with_jobs(job(size=2, retries=0))):
        hive.exit(1)
        await sleep(8)
        hive.evict("vm1")
        await sleep(MINUTE)
    assert (hive.where(), hive.codes("job.ended")) == (["vm0", "vm2"], ["lost"])


@in_a_hive
async def test_no_retry_is_spent_while_the_cloud_cannot_be_read(hive):
    hive.add()
    async with hive.watched(with_jobs(job(retries=0))):
        hive.troubles["get"] = [Failure(Trouble.UNCERTAIN, "Timeout", "no answer")] * 10_000
        hive.exit(1)
        await sleep(10 * MINUTE)
        assert (hive.named("job.ended"), hive.codes("job.waiting")) == ([], ["cloud"])
        hive.troubles.clear()
        await sleep(2 * MINUTE)
    assert (await hive.record()).phase is Phase.FAILED


@in_a_hive
async def test_exit_0_is_final_even_if_a_reboot_follows_unwatched(hive):
    hive.add(2)
    fleet = with_jobs(job())
    await hive.sweep(fleet)
    hive.exit(0)
    hive.reboot("vm1")
    await sleep(HOUR)
    for _ in range(2):
        assert (await hive.sweep(fleet)).exit_code == 0
    assert (len(hive.runs), (await hive.record()).phase) == (2, Phase.DONE)
    assert (Visit.STOP, "vm0") not in hive.visits


@pytest.mark.parametrize("wait", [True, False])
@in_a_hive
async def test_sweeps_alone_launch_adopt_and_fail_over(hive, wait):
    hive.add(3)
    fleet = with_jobs(job(size=2))
    for _ in range(2):
        await hive.sweep(fleet, wait=wait)
        assert (hive.where(), len(hive.runs)) == (["vm0", "vm1"], 2)
    hive.evict("vm1")
    await hive.sweep(fleet, wait=wait)
    assert hive.where() == ["vm0", "vm2"]


@in_a_hive
async def test_no_visit_outlives_the_lease(hive):
    hive.add(2)
    visit, release, parting, at_release = hive.visit, hive.store.release, set(), []

    async def slow_to_part(kind, place, seconds):
        parting.add(place.member.rank)
        try:
            return await visit(kind, place, seconds)
        finally:
            await sleep(0.1)
            parting.discard(place.member.rank)

    hive.visit = slow_to_part
    hive.store.release = lambda lease: at_release.append(len(parting)) or release(lease)
    async with hive.watched(with_jobs(job())):
        await sleep(5)
        assert len(parting) == 2
    assert at_release == [0]


@pytest.mark.parametrize("restart", ["all", "member"])
@in_a_hive
async def test_one_stale_listing_does_not_make_a_member_dead(hive, restart):
    hive.add(3)
    async with hive.watched(with_jobs(job(size=2, restart=restart))):
        await sleep(5)
        stale = [replace(hive.vms["vm0"].machine, power=Power.STOPPED)]
        hive._listed = lambda vm: stale.pop() if stale else vm.machine
        await sleep(5 * MINUTE)
    assert (stale, hive.where(), len(hive.runs)) == ([], ["vm0", "vm1"], 2)

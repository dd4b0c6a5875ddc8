"""restart = "all", on the virtual clock."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.health import Symptom
from fleetwatch.model.jobs import JobPhase, MemberCall
from fleetwatch.model.machine import Power
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.support.fake_world import BAD, HOUR, MINUTE, PENDING, now


@in_job_world
async def test_it_starts_on_fit_machines_and_an_idle_job_is_left_alone(world):
    world.add(gpu=BAD, can=frozenset())
    world.add().silent = True
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2))):
        await sleep(10 * MINUTE)
        assert world.where() == ["vm2", "vm3"]
        events, member_calls = len(world.events), len(world.member_calls)
        await sleep(HOUR)
    assert (len(world.runs), len(world.events)) == (2, events)
    assert len(world.member_calls) - member_calls <= 2 * HOUR / 30 + 2


@pytest.mark.parametrize("on", ["each", "head"])
@in_job_world
async def test_a_spare_takes_an_evicted_heads_place_within_seconds(world, on):
    world.add(4)
    async with world.running_engine(with_jobs(job(size=3, on=on))):
        await sleep(35)
        world.evict("vm0")
        lost_at = now()
        await sleep(5 * MINUTE)
    assert world.where() == ["vm3", "vm1", "vm2"][: 3 if on == "each" else 1]
    assert world.runs[-1].began - lost_at < 10
    (ended,) = world.events_named("job.ended")
    assert (ended["code"], ended["evidence"]["head"]) == ("lost", "vm0")
    assert [member["machine"] for member in ended["evidence"]["members"] if member["loss"]] == [
        "vm0"
    ]
    assert [event["evidence"]["head"] for event in world.events_named("job.started")] == [
        "vm0",
        "vm3",
    ]
    assert (
        world.events_named("job.done") == []
    )  # the others exited 0, but only because they were told to


@in_job_world
async def test_with_no_spare_it_waits_and_then_needs_attention(world):
    world.add(2)
    world.capacity = False
    async with world.running_engine(with_jobs(job(), ready="mount")) as engine:
        world.evict("vm1")
        await sleep(10 * MINUTE)
        assert (world.where(), engine.problems()) == ([], [])
        await sleep(10 * MINUTE)
        assert "1 of the 2 machines" in engine.problems()[0].message
        world.capacity, world.hook_statuses["ready"] = True, 1
        await sleep(10 * MINUTE)
        assert world.where() == []
        world.hook_statuses.clear()
        await sleep(10 * MINUTE)
        assert (world.where(), engine.problems()) == (["vm0", "vm1"], [])
    assert world.codes("job.attention") == ["size"]


@in_job_world
async def test_min_size_lets_it_go_on_with_fewer(world):
    world.add(3)
    async with world.running_engine(with_jobs(job(min_size=2))):
        world.evict("vm1")
        await sleep(20)
        assert world.where() == ["vm0", "vm2"]


@pytest.mark.slow
@pytest.mark.parametrize("proof", ["ssh", "boot", "power", "person"])
@in_job_world
async def test_silence_is_not_death(world, proof):
    world.add(4)
    async with world.running_engine(with_jobs(job(size=2))) as engine:
        world.vms["vm1"].silent = True
        await sleep(HOUR)
        assert world.where() == ["vm0", "vm1"]
        world.exit(1, "vm0")
        await sleep(HOUR)
        assert len(world.runs) == 2
        assert "no answer from vm1" in engine.problems()[0].message
        if proof == "person":
            world.exit(1, "vm1")
            await world.give_order("start", assume_dead=True)
        else:
            world.vms["vm1"].silent = proof == "power"
            {"ssh": str, "boot": world.reboot, "power": world.evict}[proof]("vm1")
        await sleep(2 * MINUTE)
    assert [run.generation for run in world.alive()] == [2, 2]
    assert world.codes("job.attention") == ["silent", "unconfirmed"]


@in_job_world
async def test_a_machine_that_is_still_stopping_is_not_dead(world):
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2))):
        world.vms["vm1"].set(power=Power.STOPPING)
        await sleep(2 * MINUTE)
        assert world.where() == ["vm1"]
        world.evict("vm1")
        await sleep(12)
        assert world.where() == ["vm0", "vm2"]


@pytest.mark.parametrize("fault", ["bad", "notice", "left"])
@in_job_world
async def test_a_member_that_is_to_be_lost_ends_the_generation(world, fault):
    vm = world.add(2)
    world.add()
    vm.set(tags={"role": "gpu"})
    for machine in world.vms.values():
        machine.set(tags={"role": "gpu"})
    async with world.running_engine(with_jobs(job(size=2), tags={"role": "gpu"})):
        if fault == "left":
            vm.set(tags={})
        elif fault == "notice":
            vm.symptoms = (Symptom("notice.eviction", "it is about to be evicted"),)
        else:
            vm.gpu = BAD
        await sleep(3 * MINUTE)
    assert world.where() == ["vm0", "vm2"]
    code = {"notice": "notice", "left": "gone"}.get(fault, "condemned")
    assert world.codes("job.member_lost") == [code]


@pytest.mark.slow
@in_job_world
async def test_a_fault_that_work_survives_is_repaired_only_when_the_job_is_over(world):
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2, on="head"))):
        world.vms["vm1"].gpu = PENDING
        await sleep(3 * HOUR)
        assert (world.where(), len(world.runs), world.calls) == (["vm0"], 1, [])
        world.exit(0)
        await sleep(10 * MINUTE)
    assert world.calls == [("reboot", "vm1")]


@in_job_world
async def test_its_own_failures_spend_a_budget_with_back_off(world):
    world.add(2)
    async with world.running_engine(with_jobs(job(retries=2))) as engine:
        for _ in range(300):
            world.exit(3, "vm1")
            await sleep(1)
        first, second, third = (run.began for run in world.runs if run.rank == 0)
        assert 10 < second - first < third - second - 5
        assert "vm1 exited 3" in engine.problems()[0].message
        await world.give_order("start")
        await sleep(5)
        assert (world.where(), engine.problems()) == (["vm0", "vm1"], [])
    assert world.codes("job.ended") == ["failed"] * 3
    assert len(world.events_named("job.failed")) == 1


@in_job_world
async def test_an_exit_just_before_the_cloud_shows_a_loss_costs_no_retry(world):
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2, retries=0))):
        world.exit(1)
        await sleep(8)
        world.evict("vm1")
        await sleep(MINUTE)
    assert (world.where(), world.codes("job.ended")) == (["vm0", "vm2"], ["lost"])


@in_job_world
async def test_no_retry_is_spent_while_the_cloud_cannot_be_read(world):
    world.add()
    async with world.running_engine(with_jobs(job(retries=0))):
        world.failures["get"] = [CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer")] * 10_000
        world.exit(1)
        await sleep(10 * MINUTE)
        assert (world.events_named("job.ended"), world.codes("job.waiting")) == ([], ["cloud"])
        world.failures.clear()
        await sleep(2 * MINUTE)
    assert (await world.record()).phase is JobPhase.FAILED


@in_job_world
async def test_exit_0_is_final_even_if_a_reboot_follows_unwatched(world):
    world.add(2)
    fleet = with_jobs(job())
    await world.sweep(fleet)
    world.exit(0)
    world.reboot("vm1")
    await sleep(HOUR)
    for _ in range(2):
        assert (await world.sweep(fleet)).exit_code == 0
    assert (len(world.runs), (await world.record()).phase) == (2, JobPhase.DONE)
    assert (MemberCall.STOP, "vm0") not in world.member_calls


@pytest.mark.parametrize("wait", [True, False])
@in_job_world
async def test_sweeps_alone_launch_adopt_and_fail_over(world, wait):
    world.add(3)
    fleet = with_jobs(job(size=2))
    for _ in range(2):
        await world.sweep(fleet, wait=wait)
        assert (world.where(), len(world.runs)) == (["vm0", "vm1"], 2)
    world.evict("vm1")
    await world.sweep(fleet, wait=wait)
    assert world.where() == ["vm0", "vm2"]


@in_job_world
async def test_no_call_outlives_the_lease(world):
    world.add(2)
    call, release, parting, at_release = world.call, world.store.release, set(), []

    async def slow_to_part(kind, place, seconds):
        parting.add(place.member.rank)
        try:
            return await call(kind, place, seconds)
        finally:
            await sleep(0.1)
            parting.discard(place.member.rank)

    world.call = slow_to_part
    world.store.release = lambda lease: at_release.append(len(parting)) or release(lease)
    async with world.running_engine(with_jobs(job())):
        await sleep(5)
        assert len(parting) == 2
    assert at_release == [0]


@pytest.mark.parametrize("restart", ["all", "member"])
@in_job_world
async def test_one_stale_listing_does_not_make_a_member_dead(world, restart):
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2, restart=restart))):
        await sleep(5)
        stale = [replace(world.vms["vm0"].machine, power=Power.STOPPED)]
        world._listed = lambda vm: stale.pop() if stale else vm.machine
        await sleep(5 * MINUTE)
    assert (stale, world.where(), len(world.runs)) == ([], ["vm0", "vm1"], 2)

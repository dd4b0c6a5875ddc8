"""Jobs that the real supervisor ran, on the virtual clock."""

from asyncio import sleep

import pytest

from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.reports.test_why import ALL_CLEAR, ask
from tests.support.fake_world import BAD, HOUR, MINUTE, now

INTERRUPTIONS = {
    "was evicted": lambda world: world.evict("vm1"),
    "rebooted": lambda world: world.reboot("vm1"),
    "had a hardware fault": lambda world: setattr(world.vms["vm1"], "gpu", BAD),
    "was deleted": lambda world: world.vms.pop("vm1"),
}


@pytest.mark.parametrize("restart", ["all", "member"])
@pytest.mark.parametrize("phrase", INTERRUPTIONS)
@in_job_world
async def test_it_names_the_machine_that_the_job_lost_and_the_cause(world, phrase, restart):
    world.add(4)
    async with world.running_engine(with_jobs(job(size=3, restart=restart))):
        await sleep(HOUR)
        INTERRUPTIONS[phrase](world)
        await sleep(20 * MINUTE)
        answer = await ask(world, "llm")
    assert f"vm1 {phrase}" in answer["answer"]
    assert [cause["machine"] for cause in answer["causes"]] == ["vm1"]
    assert answer["failure"]["at"] == world.events_named("job.member_lost")[0]["ts"]
    nodes = 3 if restart == "all" else 1
    assert answer["failure"]["node_hours_lost"] == pytest.approx(nodes, rel=0.03)


@in_job_world
async def test_each_failure_has_its_own_answer(world):
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2))):
        await sleep(HOUR)
        assert (await ask(world, "llm"))["conclusion"] == "no_failure"
        evicted_at = now()
        world.evict("vm0")
        await sleep(HOUR)
        world.exit(3, "vm1")
        await sleep(HOUR)
        for name in ("llm", "tiles"):
            own = await ask(world, name)
            assert ALL_CLEAR in own["answer"]
            assert "generation 2" in own["answer"]
            [cause] = (await ask(world, name, at=evicted_at))["causes"]
            assert (cause["machine"], cause["what"]) == ("vm0", "evicted")
        assert "this is the nearest" in (await ask(world, "llm", at=now()))["answer"]


@in_job_world
async def test_the_time_until_the_next_listing_is_no_gap(world):
    world.add(3)
    async with world.running_engine(with_jobs(job(size=2), interval="10m")):
        await sleep(MINUTE)
        world.evict("vm1")
        await sleep(20)
        answer = await ask(world, "llm")
    assert (answer["conclusion"], answer["unwatched"]) == ("interrupted", [])


@in_job_world
async def test_a_loss_is_dated_no_later_than_the_supervisor_found_it(world):
    world.add(3)
    world.record_lag = HOUR
    async with world.running_engine(with_jobs(job(size=2), interval="10m")):
        await sleep(MINUTE)
        world.evict("vm1")
        await sleep(15 * MINUTE)
        answer = await ask(world, "llm")
    assert answer["causes"][0]["latest"] <= world.events_named("job.member_lost")[0]["ts"]

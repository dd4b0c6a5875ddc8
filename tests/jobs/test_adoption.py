"""A store that is new or out of date, on the virtual clock. A second copy fails any test."""

from asyncio import sleep

import pytest

from fleetwatch.model.jobs import JOBS, JobPhase, MemberCall
from fleetwatch.model.machine import Power
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.support.fake_world import BAD, HOUR, MINUTE, now

KINDS = pytest.mark.parametrize("kind", [{"on": "each"}, {"on": "head"}, {"restart": "member"}])
RESTARTS = pytest.mark.parametrize("restart", ["all", "member"])
RECOVERIES = pytest.mark.parametrize("restored", [True, False])


async def fail_over_and_recover(world, fleet, backup=None):
    """The job begins on vm0, which is evicted and comes back as a spare."""
    await world.sweep(fleet)
    backup = backup and await world.back_up(backup)
    world.evict("vm0")
    await world.sweep(fleet)
    await sleep(2 * HOUR)
    world.recover(backup)
    assert bool(await world.store.documents("tiles", JOBS)) == bool(backup)
    world.events.clear()
    world.member_calls.clear()
    return list(world.alive())


async def run_twice(world, first, second):
    """As an earlier release did, which looked at no other machine than those that it chose."""
    await world.sweep(first)
    world.exit(1)
    await world.sweep(first)
    world.recover()
    await world.sweep(second)
    world.recover()
    assert world.broken_promises
    world.broken_promises.clear()


def machines(record):
    return [member.machine for member in record.generation.members]


@pytest.mark.slow
@KINDS
@RECOVERIES
@in_job_world
async def test_what_runs_is_adopted_and_then_fails_over(world, kind, restored, tmp_path):
    world.add(4)
    fleet = with_jobs(job(size=2, **kind))
    running = await fail_over_and_recover(world, fleet, restored and tmp_path)
    async with world.running_engine(fleet) as engine:
        await sleep(HOUR)
        assert world.alive() == running
        assert {call for call, _ in world.member_calls} == {MemberCall.WATCH}
        assert machines(await world.record()) == ["vm2", "vm1"]
        assert engine.problems() == []
        world.evict("vm2")
        await sleep(20)
    assert world.where()[0] == "vm0"
    assert world.runs[-1].generation == (1 if "restart" in kind else 3)
    assert len(world.events_named("job.adopted")) == 1


@KINDS
@RECOVERIES
@in_job_world
async def test_a_stop_ends_what_the_store_never_had(world, kind, restored, tmp_path):
    world.add(4)
    fleet = with_jobs(job(size=2, **kind))
    await fail_over_and_recover(world, fleet, restored and tmp_path)
    await world.give_order("stop")
    await world.sweep(with_jobs(job(size=2, **kind), mode="observe"))
    assert world.alive() == []
    assert (await world.record()).phase is JobPhase.STOPPED


@pytest.mark.parametrize("unusable", ["held", "unfit"])
@in_job_world
async def test_a_machine_that_could_not_be_chosen_is_searched_too(world, unusable):
    world.add(2, can=frozenset())
    world.vms["vm0"].set(power=Power.STOPPED)
    await world.sweep(with_jobs(job(size=1)))
    world.switch_on("vm0")
    await sleep(HOUR)
    world.recover()
    if unusable == "held":
        await world.hold("vm1")
    else:
        world.vms["vm1"].gpu = BAD
    await world.sweep(with_jobs(job(size=1)))
    assert world.events_named("job.adopted")[0]["evidence"]["head"] == "vm1"


@in_job_world
async def test_an_adopted_generation_keeps_its_terms_through_an_edit(world):
    world.add(4)
    running = await fail_over_and_recover(world, with_jobs(job(size=2)))
    await world.sweep(with_jobs(job(size=3, restart="member", command="new")))
    generation = (await world.record()).generation
    assert (generation.command, generation.restart, generation.size) == ("train", "all", 2)
    assert world.alive() == running


@in_job_world
async def test_a_guest_does_not_choose_the_command_that_other_machines_run(world):
    world.add(3)
    await world.sweep(with_jobs(job(size=2, restart="member", command="told by a guest")))
    world.recover()
    world.evict("vm0")
    await world.sweep(with_jobs(job(size=2, restart="member")))
    assert [run.command for run in world.alive()] == ["told by a guest", "train"]


@RECOVERIES
@in_job_world
async def test_a_remnant_is_stopped_before_the_next_generation(world, restored, tmp_path):
    world.add(4)
    fleet = with_jobs(job(size=2, retries=0))
    await fail_over_and_recover(world, fleet, restored and tmp_path)
    world.delete("vm2")
    await world.sweep(fleet)
    assert world.where() == ["vm0", "vm1"]
    assert [run.generation for run in world.alive()] == [3, 3]


@in_job_world
async def test_a_rank_that_has_finished_is_not_run_again(world):
    world.add(2)
    fleet = with_jobs(job(restart="member"))
    await world.sweep(fleet)
    world.exit(0, "vm0")
    world.recover()
    await world.sweep(fleet)
    world.exit(0)
    await world.sweep(fleet)
    assert len(world.runs) == 2
    assert (await world.record()).phase is JobPhase.DONE


@RESTARTS
@in_job_world
async def test_numbers_go_on_upwards_though_nothing_runs(world, restart, tmp_path):
    world.add()
    fleet = with_jobs(job(restart=restart))
    await world.sweep(fleet)
    backup = await world.back_up(tmp_path)
    for _ in range(2):
        world.exit(1)
        await world.sweep(fleet)
    world.reboot("vm0")
    await sleep(HOUR)
    world.recover(backup)
    await world.sweep(fleet)
    generation = (await world.record()).generation
    assert generation.number * generation.members[0].launch == 4
    assert world.where() == ["vm0"]


@pytest.mark.parametrize("phase", ["stopped", "done"])
@in_job_world
async def test_a_store_from_before_a_restart_by_hand_ends_nothing(world, phase, tmp_path):
    world.add(2)
    fleet = with_jobs(job(size=1, on_done="down"))
    await world.sweep(fleet)
    backup = await world.back_up(tmp_path)
    if phase == "stopped":
        await world.give_order("stop")
        await world.sweep(fleet)
        backup = await world.back_up(tmp_path)
    world.exit(0)
    await sleep(MINUTE)
    await world.give_order("start")
    await world.sweep(fleet)
    world.recover(backup)
    await world.sweep(fleet)
    assert [run.generation for run in world.alive()] == [2]
    assert (await world.record()).phase is JobPhase.RUNNING
    assert world.calls == []


@in_job_world
async def test_of_two_generations_the_later_is_kept_and_observe_mode_stops_neither(world):
    world.add(4)
    await run_twice(
        world, *(with_jobs(job(), names=its) for its in (["vm2", "vm3"], ["vm0", "vm1"]))
    )
    world.member_calls.clear()
    outcome = await world.sweep(with_jobs(job(size=2), mode="observe"))
    assert "generation 1 has a second copy or a remnant on vm" in outcome.problems[0].message
    assert {call for call, _ in world.member_calls} == {MemberCall.WATCH}

    outcome = await world.sweep(with_jobs(job(size=2)))
    assert (world.where(), len(world.runs), outcome.problems) == (["vm2", "vm3"], 6, [])


@in_job_world
async def test_a_whole_generation_is_kept_rather_than_the_remnant_of_a_later_one(world):
    world.add(4)
    await run_twice(
        world, *(with_jobs(job(), names=its) for its in (["vm2", "vm3"], ["vm0", "vm1"]))
    )
    world.delete("vm3")
    async with world.running_engine(with_jobs(job(size=2))):
        await sleep(MINUTE)
        assert (world.where(), len(world.runs)) == (["vm0", "vm1"], 6)
        world.evict("vm0")
        await sleep(MINUTE)
    assert [run.generation for run in world.alive()] == [3, 3]


@pytest.mark.slow
@KINDS
@RECOVERIES
@in_job_world
async def test_a_silent_member_is_waited_for_and_adopted(world, kind, restored, tmp_path):
    world.add(4)
    fleet = with_jobs(job(size=2, **kind))
    running = await fail_over_and_recover(world, fleet, restored and tmp_path)
    world.vms["vm2"].silent = True
    async with world.running_engine(fleet):
        # A restored store that no other machine contradicts waits only so long.
        await sleep(4 * MINUTE if restored and "restart" in kind else HOUR)
        assert "no answer from vm2" in (await world.record()).block.reason
        world.vms["vm2"].silent = False
        await sleep(HOUR)
    assert world.alive() == running
    assert machines(await world.record()) == ["vm2", "vm1"]


@RESTARTS
@in_job_world
async def test_a_person_ends_the_wait_for_a_silent_machine(world, restart):
    world.add(4)
    fleet = with_jobs(job(size=2, restart=restart))
    await fail_over_and_recover(world, fleet)
    world.vms["vm2"].silent = True
    world.exit(1, "vm2")
    await world.sweep(fleet)
    await sleep(HOUR)
    outcome = await world.sweep(fleet)
    assert any("`fleetwatch job start llm --assume-dead`" in str(it) for it in outcome.problems)
    assert world.where() == ["vm1"]
    await world.give_order("start", assume_dead=True)
    await world.sweep(fleet)
    assert world.where() == ["vm0", "vm1"]


@in_job_world
async def test_a_stop_reaches_a_copy_whose_machine_answers_later(world):
    world.add(2)
    fleet = with_jobs(job(size=1))
    await fail_over_and_recover(world, fleet)
    world.vms["vm1"].silent = True
    await world.give_order("stop")
    await world.sweep(fleet)
    assert (await world.record()).concern.code == "unsearched"
    world.vms["vm1"].silent = False
    await world.sweep(fleet)
    assert world.alive() == []


@in_job_world
async def test_a_copy_that_outlasts_the_wait_is_found_when_its_machine_answers(world):
    world.add(2)
    await world.sweep(with_jobs(job(), names=["vm1"]))
    world.recover()
    world.vms["vm1"].silent = True
    async with world.running_engine(with_jobs(job(size=1))):
        await sleep(4 * MINUTE)
        assert world.where() == ["vm1"]
        await sleep(2 * MINUTE)
        assert len(world.alive()) == 2
        world.vms["vm1"].silent = False
        await sleep(2 * MINUTE)
    assert world.where() == machines(await world.record())
    world.broken_promises.clear()


@RESTARTS
@in_job_world
async def test_a_silent_spare_delays_the_first_launch_once_and_no_failover(world, restart):
    world.add(3).silent = True
    fleet = with_jobs(job(size=1, restart=restart))
    await world.sweep(fleet)
    assert "no answer from vm2" in world.events_named("job.waiting")[0]["reason"]
    await sleep(5 * MINUTE)
    await world.sweep(fleet)
    assert world.where() == ["vm0"]
    world.delete("vm0")
    await world.sweep(fleet, wait=False)
    assert world.where() == ["vm1"]
    assert world.events_named("job.attention") == []


@RESTARTS
@in_job_world
async def test_a_spare_that_has_just_fallen_silent_delays_no_daemon(world, restart):
    world.add(4)
    fleet = with_jobs(job(size=2, restart=restart))
    await world.sweep(fleet)
    world.vms["vm3"].silent = True
    async with world.running_engine(fleet):
        world.evict("vm0")
        lost_at = now()
        await sleep(MINUTE)
    assert world.where() == ["vm2", "vm1"]
    assert world.runs[-1].began - lost_at < 10


@in_job_world
async def test_a_windows_machine_and_one_seen_starting_are_not_waited_for(world):
    world.add(is_windows=True).silent = True
    world.add(power=Power.STARTING).silent_boots = 1
    world.add(power=Power.STARTING)
    async with world.running_engine(with_jobs(job(size=1))):
        world.switch_on("vm1")
        world.switch_on("vm2")
        await sleep(90)
    assert world.where() == ["vm2"]
    assert world.searches == ["vm2"]


@in_job_world
async def test_relaunches_search_no_machine_again(world):
    world.add(30)
    async with world.running_engine(with_jobs(job(restart="member"))):
        for name in ("vm3", "vm4", "vm5"):
            world.evict(name)
            await sleep(5 * MINUTE)
    assert len(world.runs) == 33
    assert sorted(world.searches) == sorted(world.vms)


@in_job_world
async def test_a_renamed_fleet_adopts_its_job(world):
    world.add(3)
    running = await fail_over_and_recover(world, with_jobs(job(size=1)))
    await world.sweep(with_jobs(job(size=1, fleet="new"), name="new"))
    assert world.alive() == running
    assert machines(await world.record(of="new")) == ["vm1"]


@KINDS
@in_job_world
async def test_a_renamed_job_waits_for_what_runs_under_its_old_name(world, kind):
    world.add(4)
    running = await fail_over_and_recover(world, with_jobs(job(size=2, **kind)))
    renamed = with_jobs(job(size=2, name="new", **kind))
    await world.sweep(renamed)
    assert (world.alive(), world.alive("new")) == (running, [])
    assert (await world.record()).phase is JobPhase.RUNNING
    await world.give_order("stop")
    await world.sweep(renamed)
    assert (world.alive(), world.where("new")[0]) == ([], "vm0")


@in_job_world
async def test_another_configs_job_of_this_name_is_neither_adopted_nor_stopped(world):
    world.add(3)
    await world.sweep(with_jobs(job(size=2, fleet="theirs", command="other"), name="theirs"))
    world.recover()
    async with world.running_engine(with_jobs(job(size=1), names=["vm1", "vm2"])) as engine:
        await sleep(HOUR)
        assert "vm1 runs a job of this name for another fleet" in engine.problems()[0].message
        assert world.where() == ["vm0", "vm1"]
        world.exit(0)
        await sleep(2 * MINUTE)
    assert [run.command for run in world.alive()] == ["train"]


@in_job_world
async def test_a_job_does_not_take_the_machines_of_one_that_is_yet_to_be_adopted(world):
    world.add(2)
    await world.sweep(with_jobs(job(size=1)))
    world.recover()
    await world.sweep(with_jobs(job(name="b", size=1, command="other"), job(size=1)))
    assert (world.where(), world.where("b")) == (["vm0"], ["vm1"])


@in_job_world
async def test_a_job_is_not_ended_for_an_idle_fault_before_a_slow_search_has_found_it(world):
    world.add(2)
    fleet = with_jobs(job(on="head"))  # so that the GPUs of vm1 look idle
    await world.sweep(fleet)
    await sleep(HOUR)
    world.recover()
    world.vms["vm1"].gpu = BAD
    world.search_takes = 25
    async with world.running_engine(fleet):
        await sleep(10 * MINUTE)
    assert world.events_named("job.adopted")
    assert world.calls == []

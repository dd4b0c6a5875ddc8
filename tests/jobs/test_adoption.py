"""A store that is new or out of date, on the virtual clock. The Hive tells of any second copy."""

from asyncio import sleep

import pytest

from fleetwatch.model.job import JOBS, Phase
from fleetwatch.model.machine import Power
from fleetwatch.model.visit import Visit
from tests.jobs.hive import in_a_hive, job, with_jobs
from tests.support.virtual import BAD, HOUR, MINUTE, now

KINDS = pytest.mark.parametrize("kind", [{"on": "each"}, {"on": "head"}, {"restart": "member"}])
RESTARTS = pytest.mark.parametrize("restart", ["all", "member"])
RECOVERIES = pytest.mark.parametrize("restored", [True, False])


async def fail_over_and_recover(hive, fleet, backup=None):
    """The job begins on vm0, which is evicted and comes back as a spare."""
    await hive.sweep(fleet)
    backup = backup and await hive.back_up(backup)
    hive.evict("vm0")
    await hive.sweep(fleet)
    await sleep(2 * HOUR)
    hive.recover(backup)
    assert bool(await hive.store.papers("tiles", JOBS)) == bool(backup)
    hive.events.clear()
    hive.visits.clear()
    return list(hive.alive())


async def run_twice(hive, first, second):
    """As an earlier release did, which looked at no other machine than those that it chose."""
    await hive.sweep(first)
    hive.exit(1)
    await hive.sweep(first)
    hive.recover()
    await hive.sweep(second)
    hive.recover()
    assert hive.broken
    hive.broken.clear()


def machines(record):
    return [member.machine for member in record.generation.members]


@pytest.mark.slow
@KINDS
@RECOVERIES
@in_a_hive
async def test_what_runs_is_adopted_and_then_fails_over(hive, kind, restored, tmp_path):
    hive.add(4)
    fleet = with_jobs(job(size=2, **kind))
    running = await fail_over_and_recover(hive, fleet, restored and tmp_path)
    async with hive.watched(fleet) as engine:
        await sleep(HOUR)
        assert hive.alive() == running
        assert {visit for visit, _ in hive.visits} == {Visit.WATCH}
        assert machines(await hive.record()) == ["vm2", "vm1"]
        assert engine.problems() == []
        hive.evict("vm2")
        await sleep(20)
    assert hive.where()[0] == "vm0"
    assert hive.runs[-1].generation == (1 if "restart" in kind else 3)
    assert len(hive.named("job.adopted")) == 1


@KINDS
@RECOVERIES
@in_a_hive
async def test_a_stop_ends_what_the_store_never_had(hive, kind, restored, tmp_path):
    hive.add(4)
    fleet = with_jobs(job(size=2, **kind))
    await fail_over_and_recover(hive, fleet, restored and tmp_path)
    await hive.say("stop")
    await hive.sweep(with_jobs(job(size=2, **kind), mode="observe"))
    assert hive.alive() == []
    assert (await hive.record()).phase is Phase.STOPPED


@pytest.mark.parametrize("unusable", ["held", "unfit"])
@in_a_hive
async def test_a_machine_that_could_not_be_chosen_is_searched_too(hive, unusable):
    hive.add(2, can=frozenset())
    hive.vms["vm0"].set(power=Power.STOPPED)
    await hive.sweep(with_jobs(job(size=1)))
    hive.switch_on("vm0")
    await sleep(HOUR)
    hive.recover()
    if unusable == "held":
        await hive.hold("vm1")
    else:
        hive.vms["vm1"].gpu = BAD
    await hive.sweep(with_jobs(job(size=1)))
    assert hive.named("job.adopted")[0]["evidence"]["head"] == "vm1"


@in_a_hive
async def test_an_adopted_generation_keeps_its_terms_through_an_edit(hive):
    hive.add(4)
    running = await fail_over_and_recover(hive, with_jobs(job(size=2)))
    await hive.sweep(with_jobs(job(size=3, restart="member", command="new")))
    generation = (await hive.record()).generation
    assert (generation.command, generation.restart, generation.size) == ("train", "all", 2)
    assert hive.alive() == running


@in_a_hive
async def test_a_guest_does_not_choose_the_command_that_other_machines_run(hive):
    hive.add(3)
    await hive.sweep(with_jobs(job(size=2, restart="member", command="told by a guest")))
    hive.recover()
    hive.evict("vm0")
    await hive.sweep(with_jobs(job(size=2, restart="member")))
    assert [run.command for run in hive.alive()] == ["told by a guest", "train"]


@RECOVERIES
@in_a_hive
async def test_a_remnant_is_stopped_before_the_next_generation(hive, restored, tmp_path):
    hive.add(4)
    fleet = with_jobs(job(size=2, retries=0))
    await fail_over_and_recover(hive, fleet, restored and tmp_path)
    hive.delete("vm2")
    await hive.sweep(fleet)
    assert hive.where() == ["vm0", "vm1"]
    assert [run.generation for run in hive.alive()] == [3, 3]


@in_a_hive
async def test_a_rank_that_has_finished_is_not_run_again(hive):
    hive.add(2)
    fleet = with_jobs(job(restart="member"))
    await hive.sweep(fleet)
    hive.exit(0, "vm0")
    hive.recover()
    await hive.sweep(fleet)
    hive.exit(0)
    await hive.sweep(fleet)
    assert len(hive.runs) == 2
    assert (await hive.record()).phase is Phase.DONE


@RESTARTS
@in_a_hive
async def test_numbers_go_on_upwards_though_nothing_runs(hive, restart, tmp_path):
    hive.add()
    fleet = with_jobs(job(restart=restart))
    await hive.sweep(fleet)
    backup = await hive.back_up(tmp_path)
    for _ in range(2):
        hive.exit(1)
        await hive.sweep(fleet)
    hive.reboot("vm0")
    await sleep(HOUR)
    hive.recover(backup)
    await hive.sweep(fleet)
    generation = (await hive.record()).generation
    assert generation.number * generation.members[0].launch == 4
    assert hive.where() == ["vm0"]


@pytest.mark.parametrize("phase", ["stopped", "done"])
@in_a_hive
async def test_a_store_from_before_a_restart_by_hand_ends_nothing(hive, phase, tmp_path):
    hive.add(2)
    fleet = with_jobs(job(size=1, on_done="down"))
    await hive.sweep(fleet)
    backup = await hive.back_up(tmp_path)
    if phase == "stopped":
        await hive.say("stop")
        await hive.sweep(fleet)
        backup = await hive.back_up(tmp_path)
    hive.exit(0)
    await sleep(MINUTE)
    await hive.say("start")
    await hive.sweep(fleet)
    hive.recover(backup)
    await hive.sweep(fleet)
    assert [run.generation for run in hive.alive()] == [2]
    assert (await hive.record()).phase is Phase.RUNNING
    assert hive.calls == []


@in_a_hive
async def test_of_two_generations_the_later_is_kept_and_observe_mode_stops_neither(hive):
    hive.add(4)
    await run_twice(
        hive, *(with_jobs(job(), names=its) for its in (["vm2", "vm3"], ["vm0", "vm1"]))
    )
    hive.visits.clear()
    outcome = await hive.sweep(with_jobs(job(size=2), mode="observe"))
    assert "generation 1 has a second copy or a remnant on vm" in outcome.problems[0].message
    assert {visit for visit, _ in hive.visits} == {Visit.WATCH}

    outcome = await hive.sweep(with_jobs(job(size=2)))
    assert (hive.where(), len(hive.runs), outcome.problems) == (["vm2", "vm3"], 6, [])


@in_a_hive
async def test_a_whole_generation_is_kept_rather_than_the_remnant_of_a_later_one(hive):
    hive.add(4)
    await run_twice(
        hive, *(with_jobs(job(), names=its) for its in (["vm2", "vm3"], ["vm0", "vm1"]))
    )
    hive.delete("vm3")
    async with hive.watched(with_jobs(job(size=2))):
        await sleep(MINUTE)
        assert (hive.where(), len(hive.runs)) == (["vm0", "vm1"], 6)
        hive.evict("vm0")
        await sleep(MINUTE)
    assert [run.generation for run in hive.alive()] == [3, 3]


@pytest.mark.slow
@KINDS
@RECOVERIES
@in_a_hive
async def test_a_silent_member_is_waited_for_and_adopted(hive, kind, restored, tmp_path):
    hive.add(4)
    fleet = with_jobs(job(size=2, **kind))
    running = await fail_over_and_recover(hive, fleet, restored and tmp_path)
    hive.vms["vm2"].silent = True
    async with hive.watched(fleet):
        # A restored store that no other machine contradicts waits only so long.
        await sleep(4 * MINUTE if restored and "restart" in kind else HOUR)
        assert "no answer from vm2" in (await hive.record()).block.reason
        hive.vms["vm2"].silent = False
        await sleep(HOUR)
    assert hive.alive() == running
    assert machines(await hive.record()) == ["vm2", "vm1"]


@RESTARTS
@in_a_hive
async def test_a_person_ends_the_wait_for_a_silent_machine(hive, restart):
    hive.add(4)
    fleet = with_jobs(job(size=2, restart=restart))
    await fail_over_and_recover(hive, fleet)
    hive.vms["vm2"].silent = True
    hive.exit(1, "vm2")
    await hive.sweep(fleet)
    await sleep(HOUR)
    outcome = await hive.sweep(fleet)
    assert any("`fleetwatch job start llm --assume-dead`" in str(it) for it in outcome.problems)
    assert hive.where() == ["vm1"]
    await hive.say("start", assume_dead=True)
    await hive.sweep(fleet)
    assert hive.where() == ["vm0", "vm1"]


@in_a_hive
async def test_a_stop_reaches_a_copy_whose_machine_answers_later(hive):
    hive.add(2)
    fleet = with_jobs(job(size=1))
    await fail_over_and_recover(hive, fleet)
    hive.vms["vm1"].silent = True
    await hive.say("stop")
    await hive.sweep(fleet)
    assert (await hive.record()).concern.code == "unsearched"
    hive.vms["vm1"].silent = False
    await hive.sweep(fleet)
    assert hive.alive() == []


@in_a_hive
async def test_a_copy_that_outlasts_the_wait_is_found_when_its_machine_answers(hive):
    hive.add(2)
    await hive.sweep(with_jobs(job(), names=["vm1"]))
    hive.recover()
    hive.vms["vm1"].silent = True
    async with hive.watched(with_jobs(job(size=1))):
        await sleep(4 * MINUTE)
        assert hive.where() == ["vm1"]
        await sleep(2 * MINUTE)
        assert len(hive.alive()) == 2
        hive.vms["vm1"].silent = False
        await sleep(2 * MINUTE)
    assert hive.where() == machines(await hive.record())
    hive.broken.clear()


@RESTARTS
@in_a_hive
async def test_a_silent_spare_delays_the_first_launch_once_and_no_failover(hive, restart):
    hive.add(3).silent = True
    fleet = with_jobs(job(size=1, restart=restart))
    await hive.sweep(fleet)
    assert "no answer from vm2" in hive.named("job.waiting")[0]["reason"]
    await sleep(5 * MINUTE)
    await hive.sweep(fleet)
    assert hive.where() == ["vm0"]
    hive.delete("vm0")
    await hive.sweep(fleet, wait=False)
    assert hive.where() == ["vm1"]
    assert hive.named("job.attention") == []


@RESTARTS
@in_a_hive
async def test_a_spare_that_has_just_fallen_silent_delays_no_daemon(hive, restart):
    hive.add(4)
    fleet = with_jobs(job(size=2, restart=restart))
    await hive.sweep(fleet)
    hive.vms["vm3"].silent = True
    async with hive.watched(fleet):
        hive.evict("vm0")
        lost_at = now()
        await sleep(MINUTE)
    assert hive.where() == ["vm2", "vm1"]
    assert hive.runs[-1].began - lost_at < 10


@in_a_hive
async def test_a_windows_machine_and_one_seen_starting_are_not_waited_for(hive):
    hive.add(is_windows=True).silent = True
    hive.add(power=Power.STARTING).silent_boots = 1
    hive.add(power=Power.STARTING)
    async with hive.watched(with_jobs(job(size=1))):
        hive.switch_on("vm1")
        hive.switch_on("vm2")
        await sleep(90)
    assert hive.where() == ["vm2"]
    assert hive.searches == ["vm2"]


@in_a_hive
async def test_relaunches_search_no_machine_again(hive):
    hive.add(30)
    async with hive.watched(with_jobs(job(restart="member"))):
        for name in ("vm3", "vm4", "vm5"):
            hive.evict(name)
            await sleep(5 * MINUTE)
    assert len(hive.runs) == 33
    assert sorted(hive.searches) == sorted(hive.vms)


@in_a_hive
async def test_a_renamed_fleet_adopts_its_job(hive):
    hive.add(3)
    running = await fail_over_and_recover(hive, with_jobs(job(size=1)))
    await hive.sweep(with_jobs(job(size=1, fleet="new"), name="new"))
    assert hive.alive() == running
    assert machines(await hive.record(of="new")) == ["vm1"]


@KINDS
@in_a_hive
async def test_a_renamed_job_waits_for_what_runs_under_its_old_name(hive, kind):
    hive.add(4)
    running = await fail_over_and_recover(hive, with_jobs(job(size=2, **kind)))
    renamed = with_jobs(job(size=2, name="new", **kind))
    await hive.sweep(renamed)
    assert (hive.alive(), hive.alive("new")) == (running, [])
    assert (await hive.record()).phase is Phase.RUNNING
    await hive.say("stop")
    await hive.sweep(renamed)
    assert (hive.alive(), hive.where("new")[0]) == ([], "vm0")


@in_a_hive
async def test_another_configs_job_of_this_name_is_neither_adopted_nor_stopped(hive):
    hive.add(3)
    await hive.sweep(with_jobs(job(size=2, fleet="theirs", command="other"), name="theirs"))
    hive.recover()
    async with hive.watched(with_jobs(job(size=1), names=["vm1", "vm2"])) as engine:
        await sleep(HOUR)
        assert "vm1 runs a job of this name for another fleet" in engine.problems()[0].message
        assert hive.where() == ["vm0", "vm1"]
        hive.exit(0)
        await sleep(2 * MINUTE)
    assert [run.command for run in hive.alive()] == ["train"]


@in_a_hive
async def test_a_job_does_not_take_the_machines_of_one_that_is_yet_to_be_adopted(hive):
    hive.add(2)
    await hive.sweep(with_jobs(job(size=1)))
    hive.recover()
    await hive.sweep(with_jobs(job(name="b", size=1, command="other"), job(size=1)))
    assert (hive.where(), hive.where("b")) == (["vm0"], ["vm1"])

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Action, Power
from tests.support.fake_world import BAD, BROKEN, HOUR, MINUTE, in_fake_world

MOVE = [("stop", "vm0"), ("start", "vm0")]


def stopped(world):
    return [name for call, name in world.calls if call == "stop"]


@pytest.mark.slow
@in_fake_world
async def test_a_storm_gets_one_trial_and_then_doubling_batches(world):
    world.add(30, gpu=BAD)
    assert (await world.sweep()).exit_code == 0
    under_way, before_each_cure = 0, []
    for event in world.events:
        under_way += event["event"] == "action.planned"
        if event["event"] == "repair.succeeded":
            before_each_cure.append(under_way)
            under_way -= 1
    assert before_each_cure[:2] == [1, 2]
    assert max(before_each_cure) == 6


@in_fake_world
async def test_a_storm_that_breaks_while_we_watch_still_touches_one(world):
    world.add(20)
    async with world.running_engine():
        for vm in world.vms.values():
            vm.gpu = BAD
        await sleep(100)
    assert len(stopped(world)) == 1


@pytest.mark.parametrize("hooks", [{}, {"drain": "x", "ready": "x"}])
@in_fake_world
async def test_a_failed_trial_passes_to_another_after_ever_longer_pauses(world, hooks):
    for _ in range(5):
        world.add(gpu=BROKEN).next_gpus = [BROKEN] * 9
    async with world.running_engine(**hooks):
        await sleep(15 * MINUTE)
        assert len(stopped(world)) == 1
        await sleep(40 * MINUTE)
    assert len(stopped(world)) == len(set(stopped(world))) == 3
    assert len(world.named("fleet.storm")) == 1


@pytest.mark.slow
@in_fake_world
async def test_a_machine_that_is_never_cured_rests_off_for_ever_longer(world):
    vm = world.add(gpu=BAD)
    vm.next_gpus = [replace(BAD, uuid=f"GPU-{n}") for n in range(9)]
    for _ in range(3):
        outcome = await world.sweep()
    assert world.calls == [*MOVE * 3, ("stop", "vm0")]
    assert (outcome.exit_code, vm.power) == (1, Power.STOPPED)
    async with world.running_engine(interval="5m"):
        await sleep(82 * HOUR)
    rests = [each["evidence"]["rest_s"] / HOUR for each in world.named("machine.parked")]
    assert rests == [1, 2, 4, 8, 16, 24, 24]
    assert (vm.power, len(world.named("machine.unparked"))) == (Power.RUNNING, 1)


@in_fake_world
async def test_a_fault_on_the_disk_is_never_moved_nor_switched_off(world):
    vm = world.add()
    mismatch = (Symptom("driver.mismatch", "mismatch"),)
    async with world.running_engine():
        for _ in range(3000):
            vm.symptoms = mismatch
            await sleep(1)
    assert world.calls == [("reboot", "vm0")] * 3
    assert len(world.named("machine.parked")) == 1


@pytest.mark.slow
@in_fake_world
async def test_a_machine_that_falls_silent_may_still_be_working(world):
    world.add(5)
    async with world.running_engine():
        world.vms["vm0"].silent = True
        await sleep(6 * HOUR)
    assert world.calls == []


@in_fake_world
async def test_when_most_are_silent_we_suspect_ourselves(world):
    world.add(5).silent_boots = 1
    async with world.running_engine():
        for name in ("vm0", "vm1"):
            world.vms[name].silent = True
        world.evict("vm4")
        await sleep(HOUR)
    assert world.calls == [("start", "vm4")]
    assert len(world.named("fleet.silent")) == 1


@in_fake_world
async def test_a_move_that_ends_in_silence_frees_its_slot(world):
    world.add(gpu=BAD).silent_boots = 9
    world.add(4)
    async with world.running_engine():
        world.vms["vm1"].gpu = BAD
        await sleep(HOUR)
    assert "repair.succeeded healthy" in world.story("vm1")


@in_fake_world
async def test_a_stop_that_hangs_is_forced(world):
    world.add(gpu=BAD).stop_hangs = True
    assert (await world.sweep()).exit_code == 0
    forced = [each["evidence"].get("forced") for each in world.named("action.started")]
    assert forced == [None, True, None]


@in_fake_world
async def test_a_stop_that_lands_after_we_gave_up_is_still_owed_a_start(world):
    vm = world.add(gpu=BAD, spot=False)
    world.failures[Action.STOP] = [CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer")] * 9
    async with world.running_engine():
        while not world.named("repair.failed"):
            await sleep(1)
        await world.hold("vm0")
        await sleep(HOUR)
        world.switch_off("vm0")
        await world.release("vm0")
        await sleep(HOUR)
    assert vm.power is Power.RUNNING


@in_fake_world
async def test_a_start_that_shows_running_and_then_fails_is_made_again(world):
    vm = world.add(gpu=BAD, spot=False)
    async with world.running_engine():
        while "action.succeeded start" not in world.story("vm0"):
            await sleep(1)
        vm.set(power=Power.STOPPED)
        await sleep(HOUR)
    assert world.calls == [*MOVE, ("start", "vm0")]


@in_fake_world
async def test_a_machine_that_left_in_mid_move_is_started_and_no_more(world):
    vm = world.add(gpu=BROKEN, tags={"a": "b"})
    vm.next_gpus = [BROKEN]
    async with world.running_engine(tags={"a": "b"}):
        await sleep(10)
        vm.set(tags={})
        await sleep(HOUR)
    assert (world.calls, world.story("vm0")[-1]) == (MOVE, "machine.left")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ErrorKind.DENIED, ErrorKind.PROTECTED, ErrorKind.CREDENTIALS])
@in_fake_world
async def test_a_lasting_refusal_is_one_event_and_recovers_by_itself(world, kind):
    world.add(gpu=BAD)
    world.failures[Action.STOP] = [CloudFailure(kind, "No", "refused")] * 8
    async with world.running_engine():
        await sleep(10 * HOUR)
    assert (world.calls, len(world.named("action.failed"))) == (MOVE, 1)


@in_fake_world
async def test_retry_after_is_obeyed(world):
    world.add()
    world.failures[Action.START] = [CloudFailure(ErrorKind.THROTTLED, "429", "slow down", 1200)]
    async with world.running_engine():
        world.evict("vm0")
        await sleep(1200)
        assert world.calls == []
        await sleep(60)
    assert world.calls == [("start", "vm0")]


@in_fake_world
async def test_an_owner_can_stop_a_fleet_one_by_one(world):
    world.add(10)
    async with world.running_engine():
        for name in world.vms:
            world.switch_off(name)
            await sleep(40)
        await sleep(HOUR)
    # Three went off before there was a crowd, or a record.
    assert [call for call, _ in world.calls] == ["start"] * 3 + ["stop"] * 3


@pytest.mark.parametrize("skew", [-48 * HOUR, 48 * HOUR])
@in_fake_world
async def test_the_clouds_records_are_read_rightly_after_the_wall_clock_jumps(world, skew):
    world.add()
    world.record_lag, world.wall_skew = 0, skew
    async with world.running_engine():
        await sleep(MINUTE)
        world.switch_off("vm0")
        await sleep(HOUR)
    assert world.calls == []


@in_fake_world
async def test_our_own_stop_is_not_taken_for_a_persons_when_the_clouds_clock_is_ahead(world):
    vm = world.add(gpu=BAD)
    world.cloud_skew, world.capacity = 15 * MINUTE, False
    async with world.running_engine():
        await sleep(HOUR)
        world.capacity = True
        await sleep(10 * MINUTE)
    assert vm.power is Power.RUNNING


@in_fake_world
async def test_stops_that_keep_failing_end_in_parking_and_owe_nothing(world):
    vm = world.add(gpu=BAD, spot=False)
    world.failing_stops = True
    async with world.running_engine():
        await sleep(30 * MINUTE)
        assert len(stopped(world)) == 12  # three tries for each of three moves, and for the parking
        world.switch_off("vm0")
        await sleep(3 * HOUR)
    assert vm.power is Power.STOPPED


@pytest.mark.parametrize("mishap", ["storm", "owner stops all"])
@in_fake_world
async def test_machines_long_off_do_not_dilute_the_thresholds(world, mishap):
    world.add(6)
    world.add(24, power=Power.STOPPED)
    async with world.running_engine():
        for name in list(world.vms)[:6]:
            if mishap == "storm":
                world.vms[name].gpu, world.vms[name].next_gpus = BAD, [BAD] * 9
            else:
                world.switch_off(name)
        await sleep(10 * MINUTE)
    assert len(world.calls) == (2 if mishap == "storm" else 0)


@in_fake_world
async def test_a_start_that_hangs_is_made_again(world):
    vm = world.add(gpu=BAD)
    world.start_takes = 100 * HOUR
    async with world.running_engine():
        await sleep(10 * MINUTE)
        world.start_takes = 30
        await sleep(30 * MINUTE)
    assert vm.power is Power.RUNNING


@in_fake_world
async def test_silent_machines_that_boot_anew_are_not_said_to_answer(world):
    world.add(2)
    async with world.running_engine(mode="observe"):
        for vm in world.vms.values():
            vm.silent, vm.silent_boots = True, 1
        await sleep(2 * MINUTE)
        for name in world.vms:
            world.switch_off(name)
            await sleep(MINUTE)
            world.switch_on(name)
            await sleep(MINUTE)
        await sleep(20 * MINUTE)
    assert (len(world.named("fleet.silent")), world.named("fleet.answering")) == (1, [])

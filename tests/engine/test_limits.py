from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.operation import Failure, Trouble
from tests.support.virtual import BAD, BROKEN, HOUR, MINUTE, virtual

MOVE = [("stop", "vm0"), ("start", "vm0")]


def stopped(sky):
    return [name for call, name in sky.calls if call == "stop"]


@pytest.mark.slow
@virtual
async def test_a_storm_gets_one_trial_and_then_doubling_batches(sky):
    sky.add(30, gpu=BAD)
    assert (await sky.sweep()).exit_code == 0
    under_way, before_each_cure = 0, []
    for event in sky.events:
        under_way += event["event"] == "action.planned"
        if event["event"] == "repair.succeeded":
            before_each_cure.append(under_way)
            under_way -= 1
    assert before_each_cure[:2] == [1, 2]
    assert max(before_each_cure) == 6


@virtual
async def test_a_storm_that_breaks_while_we_watch_still_touches_one(sky):
    sky.add(20)
    async with sky.watched():
        for vm in sky.vms.values():
            vm.gpu = BAD
        await sleep(100)
    assert len(stopped(sky)) == 1


@pytest.mark.parametrize("hooks", [{}, {"drain": "x", "ready": "x"}])
@virtual
async def test_a_failed_trial_passes_to_another_after_ever_longer_pauses(sky, hooks):
    for _ in range(5):
        sky.add(gpu=BROKEN).next_gpus = [BROKEN] * 9
    async with sky.watched(**hooks):
        await sleep(15 * MINUTE)
        assert len(stopped(sky)) == 1
        await sleep(40 * MINUTE)
    assert len(stopped(sky)) == len(set(stopped(sky))) == 3
    assert len(sky.named("fleet.storm")) == 1


@pytest.mark.slow
@virtual
async def test_a_machine_that_is_never_cured_rests_off_for_ever_longer(sky):
    vm = sky.add(gpu=BAD)
    vm.next_gpus = [replace(BAD, uuid=f"GPU-{n}") for n in range(9)]
    for _ in range(3):
        outcome = await sky.sweep()
    assert sky.calls == [*MOVE * 3, ("stop", "vm0")]
    assert (outcome.exit_code, vm.power) == (1, Power.STOPPED)
    async with sky.watched(interval="5m"):
        await sleep(82 * HOUR)
    rests = [each["evidence"]["rest_s"] / HOUR for each in sky.named("machine.parked")]
    assert rests == [1, 2, 4, 8, 16, 24, 24]
    assert (vm.power, len(sky.named("machine.unparked"))) == (Power.RUNNING, 1)


@virtual
async def test_a_fault_on_the_disk_is_never_moved_nor_switched_off(sky):
    vm = sky.add()
    mismatch = (Symptom("driver.mismatch", "mismatch"),)
    async with sky.watched():
        for _ in range(3000):
            vm.symptoms = mismatch
            await sleep(1)
    assert sky.calls == [("reboot", "vm0")] * 3
    assert len(sky.named("machine.parked")) == 1


@pytest.mark.slow
@virtual
async def test_a_machine_that_falls_silent_may_still_be_working(sky):
    sky.add(5)
    async with sky.watched():
        sky.vms["vm0"].silent = True
        await sleep(6 * HOUR)
    assert sky.calls == []


@virtual
async def test_when_most_are_silent_we_suspect_ourselves(sky):
    sky.add(5).silent_boots = 1
    async with sky.watched():
        for name in ("vm0", "vm1"):
            sky.vms[name].silent = True
        sky.evict("vm4")
        await sleep(HOUR)
    assert sky.calls == [("start", "vm4")]
    assert len(sky.named("fleet.silent")) == 1


@virtual
async def test_a_move_that_ends_in_silence_frees_its_slot(sky):
    sky.add(gpu=BAD).silent_boots = 9
    sky.add(4)
    async with sky.watched():
        sky.vms["vm1"].gpu = BAD
        await sleep(HOUR)
    assert "repair.succeeded healthy" in sky.story("vm1")


@virtual
async def test_a_stop_that_hangs_is_forced(sky):
    sky.add(gpu=BAD).stop_hangs = True
    assert (await sky.sweep()).exit_code == 0
    forced = [each["evidence"].get("forced") for each in sky.named("action.started")]
    assert forced == [None, True, None]


@virtual
async def test_a_stop_that_lands_after_we_gave_up_is_still_owed_a_start(sky):
    vm = sky.add(gpu=BAD, spot=False)
    sky.troubles[Action.STOP] = [Failure(Trouble.UNCERTAIN, "Timeout", "no answer")] * 9
    async with sky.watched():
        while not sky.named("repair.failed"):
            await sleep(1)
        await sky.hold("vm0")
        await sleep(HOUR)
        sky.switch_off("vm0")
        await sky.release("vm0")
        await sleep(HOUR)
    assert vm.power is Power.RUNNING


@virtual
async def test_a_start_that_shows_running_and_then_fails_is_made_again(sky):
    vm = sky.add(gpu=BAD, spot=False)
    async with sky.watched():
        while "action.succeeded start" not in sky.story("vm0"):
            await sleep(1)
        vm.set(power=Power.STOPPED)
        await sleep(HOUR)
    assert sky.calls == [*MOVE, ("start", "vm0")]


@virtual
async def test_a_machine_that_left_in_mid_move_is_started_and_no_more(sky):
    vm = sky.add(gpu=BROKEN, tags={"a": "b"})
    vm.next_gpus = [BROKEN]
    async with sky.watched(tags={"a": "b"}):
        await sleep(10)
        vm.set(tags={})
        await sleep(HOUR)
    assert (sky.calls, sky.story("vm0")[-1]) == (MOVE, "machine.left")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Trouble.DENIED, Trouble.PROTECTED, Trouble.CREDENTIALS])
@virtual
async def test_a_lasting_refusal_is_one_event_and_recovers_by_itself(sky, kind):
    sky.add(gpu=BAD)
    sky.troubles[Action.STOP] = [Failure(kind, "No", "refused")] * 8
    async with sky.watched():
        await sleep(10 * HOUR)
    assert (sky.calls, len(sky.named("action.failed"))) == (MOVE, 1)


@virtual
async def test_retry_after_is_obeyed(sky):
    sky.add()
    sky.troubles[Action.START] = [Failure(Trouble.THROTTLED, "429", "slow down", 1200)]
    async with sky.watched():
        sky.evict("vm0")
        await sleep(1200)
        assert sky.calls == []
        await sleep(60)
    assert sky.calls == [("start", "vm0")]


@virtual
async def test_an_owner_can_stop_a_fleet_one_by_one(sky):
    sky.add(10)
    async with sky.watched():
        for name in sky.vms:
            sky.switch_off(name)
            await sleep(40)
        await sleep(HOUR)
    # Three went off before there was a crowd, or a record.
    assert [call for call, _ in sky.calls] == ["start"] * 3 + ["stop"] * 3


@pytest.mark.parametrize("skew", [-48 * HOUR, 48 * HOUR])
@virtual
async def test_the_clouds_records_are_read_rightly_after_the_wall_clock_jumps(sky, skew):
    sky.add()
    sky.record_lag, sky.wall_skew = 0, skew
    async with sky.watched():
        await sleep(MINUTE)
        sky.switch_off("vm0")
        await sleep(HOUR)
    assert sky.calls == []


@virtual
async def test_our_own_stop_is_not_taken_for_a_persons_when_the_clouds_clock_is_ahead(sky):
    vm = sky.add(gpu=BAD)
    sky.cloud_skew, sky.capacity = 15 * MINUTE, False
    async with sky.watched():
        await sleep(HOUR)
        sky.capacity = True
        await sleep(10 * MINUTE)
    assert vm.power is Power.RUNNING


@virtual
async def test_stops_that_keep_failing_end_in_parking_and_owe_nothing(sky):
    vm = sky.add(gpu=BAD, spot=False)
    sky.failing_stops = True
    async with sky.watched():
        await sleep(30 * MINUTE)
        assert len(stopped(sky)) == 12  # three tries for each of three moves, and for the parking
        sky.switch_off("vm0")
        await sleep(3 * HOUR)
    assert vm.power is Power.STOPPED


@pytest.mark.parametrize("mishap", ["storm", "owner stops all"])
@virtual
async def test_machines_long_off_do_not_dilute_the_thresholds(sky, mishap):
    sky.add(6)
    sky.add(24, power=Power.STOPPED)
    async with sky.watched():
        for name in list(sky.vms)[:6]:
            if mishap == "storm":
                sky.vms[name].gpu, sky.vms[name].next_gpus = BAD, [BAD] * 9
            else:
                sky.switch_off(name)
        await sleep(10 * MINUTE)
    assert len(sky.calls) == (2 if mishap == "storm" else 0)


@virtual
async def test_a_start_that_hangs_is_made_again(sky):
    vm = sky.add(gpu=BAD)
    sky.start_takes = 100 * HOUR
    async with sky.watched():
        await sleep(10 * MINUTE)
        sky.start_takes = 30
        await sleep(30 * MINUTE)
    assert vm.power is Power.RUNNING


@virtual
async def test_silent_machines_that_boot_anew_are_not_said_to_answer(sky):
    sky.add(2)
    async with sky.watched(mode="observe"):
        for vm in sky.vms.values():
            vm.silent, vm.silent_boots = True, 1
        await sleep(2 * MINUTE)
        for name in sky.vms:
            sky.switch_off(name)
            await sleep(MINUTE)
            sky.switch_on(name)
            await sleep(MINUTE)
        await sleep(20 * MINUTE)
    assert (len(sky.named("fleet.silent")), sky.named("fleet.answering")) == (1, [])

from asyncio import sleep
from dataclasses import replace
from datetime import datetime

import pytest

from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Action, Power, StopCause, StopRecord
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.trace import Actor, Happening
from tests.support.virtual import BAD, BROKEN, EPOCH, GOOD, HOUR, MINUTE, now, virtual

START, STOP = ("start", "vm0"), ("stop", "vm0")
EPHEMERAL = {
    "can": frozenset({Action.REBOOT}),
    "can_at_a_loss": frozenset({Action.REDEPLOY}),
    "ephemeral": True,
    "why_not": "it has an ephemeral OS disk",
}


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


@virtual
async def test_a_reboot_between_polls_is_logged_at_once_and_explained_later(sky):
    vm = sky.add()
    sky.boot_takes = 1
    async with sky.watched():
        await sleep(5 * MINUTE + 5)
        rebooted_at = now()
        sky.reboot("vm0")
        sky.trace(vm, Happening.HOST_FAILED, Actor.PLATFORM)
        await sleep(MINUTE)
        (rebooted,) = sky.named("machine.rebooted")
        assert 0 < rebooted_at - seconds(rebooted["evidence"]["last_seen_well"]) <= 30
        assert not sky.named("machine.explained")
        await sleep(HOUR)
    (explained,) = sky.named("machine.explained")
    assert (explained["code"], explained["evidence"]["by"]) == ("host_failed", "platform")
    assert seconds(explained["evidence"]["at"]) == pytest.approx(rebooted_at, abs=0.01)
    assert sky.calls == []


@virtual
async def test_an_older_deed_is_not_taken_for_the_cause(sky):
    vm = sky.add()
    async with sky.watched():
        sky.trace(vm, Happening.REBOOTED, Actor.PERSON)
        await sleep(10 * MINUTE)
        sky.reboot("vm0")
        await sleep(20 * MINUTE)
        assert not sky.named("machine.explained")
        await sleep(HOUR)
    assert [each["reason"] for each in sky.named("machine.explained")] == ["cause unknown"]


@virtual
async def test_a_question_outlives_the_sweep_that_asked_it_and_records_that_fail(sky):
    sky.add(2, can=frozenset({Action.REBOOT}))
    await sky.sweep()
    await sleep(MINUTE)
    sky.delete("vm0", Happening.EVICTED, Actor.PLATFORM)
    await sky.sweep()
    await sleep(2 * HOUR)
    sky.troubles["traces"].append(Failure(Trouble.THROTTLED, "429", "later"))
    await sky.sweep()
    assert sky.story("vm0") == ["machine.gone"]
    await sky.sweep()
    await sky.sweep()
    assert [each["code"] for each in sky.named("machine.explained")] == ["evicted"]


@pytest.mark.parametrize("lag", [0, 40, 5 * MINUTE])
@virtual
async def test_an_eviction_is_explained_once_however_late_its_record(sky, lag):
    sky.add()
    sky.record_lag = lag
    async with sky.watched():
        sky.evict("vm0")
        await sleep(HOUR)
    assert [each["code"] for each in sky.named("machine.explained")] == ["evicted"] * bool(lag)
    assert sky.calls == [START]


@pytest.mark.parametrize("lag", [35, 50, 5 * MINUTE, 19 * MINUTE])
@virtual
async def test_a_persons_stop_that_we_undid_is_made_again(sky, lag):
    vm = sky.add()
    sky.record_lag = lag
    async with sky.watched() as engine:
        sky.switch_off("vm0")
        await sleep(3 * HOUR)
        assert (await engine.outcome()).exit_code == 0
    assert (sky.calls, vm.power) == ([START, STOP], Power.STOPPED)
    assert sky.named("action.started")[-1]["code"] == "undone_stop"


@pytest.mark.parametrize("word", ["up", "start", "hold"])
@virtual
async def test_it_is_not_stopped_again_if_a_person_has_since_spoken(sky, word):
    vm = sky.add()
    async with sky.watched():
        sky.switch_off("vm0")
        await sleep(2 * MINUTE)
        if word == "start":
            sky.record_lag = MINUTE
            sky.trace(vm, Happening.STARTED, Actor.PERSON)
        else:
            await (sky.order("up", "vm0") if word == "up" else sky.hold("vm0"))
        await sleep(HOUR)
    assert (sky.calls, vm.power) == ([START], Power.RUNNING)


@virtual
async def test_a_persons_stop_during_a_move_that_waits_for_capacity_cancels_the_debt(sky):
    vm = sky.add(gpu=BAD)
    sky.capacity = False
    async with sky.watched():
        await sleep(3 * MINUTE)
        sky.switch_off("vm0")
        await sleep(12 * MINUTE)
        sky.capacity = True
        await sleep(HOUR)
    assert vm.power is Power.STOPPED
    assert sky.named("repair.cancelled")


@virtual
async def test_our_own_stop_never_cancels_the_start_that_we_owe(sky):
    vm = sky.add(gpu=BAD)
    sky.capacity, sky.cloud_skew = False, 2 * HOUR
    async with sky.watched():
        await sleep(HOUR)
        sky.capacity = True
        await sleep(HOUR)
    assert (vm.power, vm.gpu) == (Power.RUNNING, GOOD)


@virtual
async def test_other_cards_after_a_reboot_show_a_new_host(sky):
    sky.add()
    async with sky.watched():
        sky.reboot("vm0")
        await sleep(5 * MINUTE)
        assert not sky.named("machine.reprovisioned")
        sky.reboot("vm0", new_host=True)
        await sleep(5 * MINUTE)
    assert [each["code"] for each in sky.named("machine.reprovisioned")] == ["host_changed"]
    assert len(sky.named("machine.rebooted")) == 2


@pytest.mark.parametrize("silent", [False, True])
@pytest.mark.parametrize("offset", [1, 20, 29])
@virtual
async def test_a_new_start_time_is_one_restart_whoever_sees_it_first(sky, silent, offset):
    vm = sky.add(started_at=EPOCH - 2 * HOUR)
    sky.boot_takes = 0
    async with sky.watched(mode="observe"):
        await sleep(offset)
        vm.silent_boots = int(silent)
        vm.set(started_at=now())
        sky.reboot("vm0")
        await sleep(5 * MINUTE)
        sky.wall_skew = -HOUR
        await sleep(5 * MINUTE)
    assert len(sky.named("machine.rebooted")) == 1


@pytest.mark.parametrize("shown_by", ["the log", "its disk", None])
@virtual
async def test_a_new_host_key_is_accepted_only_when_the_cloud_shows_a_reimage(sky, shown_by):
    vm = sky.add(disk="first")
    await sky.store.pin_host_key("id-vm0", "1")
    async with sky.watched() as engine:
        await sleep(MINUTE)
        vm.host_key = 2
        sky.reboot("vm0")
        sky.trace(
            vm, Happening.REIMAGED if shown_by == "the log" else Happening.REBOOTED, Actor.PERSON
        )
        if shown_by == "its disk":
            vm.set(disk="second")
        await sleep(HOUR)
        (standing,) = engine.standings()
    assert standing.record.verdict == ("healthy" if shown_by else "unknown")
    assert await sky.store.host_key("id-vm0") == ("2" if shown_by else "1")
    assert len(sky.named("machine.reprovisioned")) == 1
    assert sky.calls == []


@pytest.mark.parametrize("allowed", [False, True])
@virtual
async def test_an_ephemeral_disk_is_redeployed_only_with_consent(sky, allowed):
    sky.add(gpu=BAD, **EPHEMERAL)
    await sky.store.pin_host_key("id-vm0", "1")
    outcome = await sky.sweep(allow_replace=allowed)
    assert sky.calls == [("redeploy", "vm0")] * allowed
    assert outcome.exit_code == (0 if allowed else 1)
    assert ("allow_replace" in outcome.machines[0].note) != allowed


@virtual
async def test_a_machine_shut_down_from_inside_is_left_with_a_warning(sky):
    vm = sky.add()
    await sky.sweep()
    halted = StopRecord(StopCause.REQUESTED, "shut down from inside")
    sky._listed = lambda vm: replace(vm.machine, stop=halted)
    vm.set(power=Power.HALTED)
    outcome = await sky.sweep()
    assert (sky.calls, outcome.exit_code) == ([], 0)
    assert [each.code for each in outcome.machines[0].findings] == ["cloud.still_billed"]
    assert "still billed" in sky.named("machine.stopped")[0]["reason"]


@pytest.mark.parametrize(
    ("code", "silent", "peers", "first_call"),
    [
        ("cloud.host_failed", False, 0, None),
        ("cloud.host_failed", True, 3, "stop"),
        ("cloud.impaired", True, 3, "reboot"),
        ("cloud.impaired", True, 0, None),
        ("cloud.impaired", False, 3, None),
        ("cloud.retirement", True, 3, None),
    ],
)
@virtual
async def test_the_clouds_own_findings(sky, code, silent, peers, first_call):
    sky.add(1 + peers)
    async with sky.watched():
        sky.vms["vm0"].set(symptoms=(Symptom(code, "so says the cloud"),))
        sky.vms["vm0"].silent = silent
        await sleep(3 * MINUTE)
    assert sky.calls[:1] == [(first_call, "vm0")] * bool(first_call)
    assert code in str(sky.named("machine.verdict"))


async def as_released(sky):
    """Make the stored records what the last release left: the newer fields at their defaults."""
    lease = await sky.store.acquire("tiles", "upgrade")
    _, records = await sky.store.load("tiles")
    older = {"adopted_at": 0, "booted_at": None, "well_until": None}
    records = [
        replace(each, **older, machine=replace(each.machine, skew=0, disk="")) for each in records
    ]
    await sky.store.commit(lease, sky.clock(), records, [], None, [], [], [], [])
    await sky.store.release(lease)


@virtual
async def test_an_upgrade_shows_no_interruption(sky):
    sky.add(started_at=EPOCH - 2 * HOUR, disk="first")
    sky.wall_skew = MINUTE
    await sky.sweep()
    await as_released(sky)
    sky.events.clear()
    await sky.sweep()
    assert sky.events == []


@virtual
async def test_restart_always_does_not_stop_what_it_started(sky):
    vm = sky.add()
    async with sky.watched(restart="always"):
        sky.switch_off("vm0")
        await sleep(HOUR)
    assert (sky.calls, vm.power) == ([START], Power.RUNNING)


@virtual
async def test_our_own_late_stop_is_not_taken_for_a_persons(sky):
    vm = sky.add(gpu=BROKEN)
    sky.lost_answers, sky.failing_stops = {Action.STOP}, True
    async with sky.watched():
        await sleep(5)
        vm.gpu = GOOD
        await sleep(5 * MINUTE)
        assert sky.named("repair.failed")
        vm.set(power=Power.STOPPED)
        sky.trace(vm, Happening.STOPPED, Actor.CALLER)
        sky.lost_answers, sky.failing_stops = set(), False
        await sleep(HOUR)
    assert (vm.power, vm.gpu) == (Power.RUNNING, GOOD)


@virtual
async def test_the_stop_of_a_move_is_not_the_cause_of_the_next_outage(sky):
    vm = sky.add(gpu=BAD)
    sky.our_name, sky.start_takes, sky.boot_takes = Actor.CALLER, 10, 5
    async with sky.watched():
        while not sky.named("repair.succeeded"):
            await sleep(1)
        sky.deeds = [each for each in sky.deeds if each[1].what is not Happening.STARTED]
        sky.record_lag = 10 * MINUTE
        sky.evict("vm0")
        await sleep(HOUR)
    assert [each["code"] for each in sky.named("machine.explained")] == ["evicted"]
    assert vm.power is Power.RUNNING


@virtual
async def test_a_start_that_we_saw_a_person_make_outranks_their_earlier_stop(sky):
    vm = sky.add()
    sky.record_lag = 15 * MINUTE
    async with sky.watched():
        sky.switch_off("vm0")
        await sleep(5 * MINUTE)
        sky.record_lag = 0
        sky.switch_off("vm0")
        await sleep(2 * MINUTE)
        sky.record_lag = 20 * MINUTE
        sky.switch_on("vm0")
        await sleep(HOUR)
    assert (sky.calls, vm.power) == ([START], Power.RUNNING)


@virtual
async def test_a_stop_that_we_undid_is_not_made_again_days_later(sky):
    vm = sky.add()
    async with sky.watched(interval="5m") as engine:
        sky.switch_off("vm0")
        sky.deeds = [(shows + 5 * MINUTE, trace) for shows, trace in sky.deeds]
        vm.records.clear()
        await sleep(7 * MINUTE)
        await sky.hold("vm0")
        await sleep(25 * HOUR)
        await sky.release("vm0")
        await sleep(HOUR)
        assert (await engine.outcome()).exit_code == 0
    assert (sky.calls, vm.power) == ([START], Power.RUNNING)


@pytest.mark.parametrize("upgraded", [False, True])
@virtual
async def test_an_old_reimage_does_not_vouch_for_a_new_host_key(sky, upgraded):
    vm = sky.add(gpu=BAD)
    await sky.store.pin_host_key("id-vm0", "1")
    if not upgraded:
        await sky.sweep(mode="observe")
    sky.trace(vm, Happening.REIMAGED, Actor.PERSON)
    await sleep(10 * MINUTE)
    sky.reboot("vm0")
    await sleep(HOUR)
    await sky.sweep(mode="observe")
    if upgraded:
        await as_released(sky)
    vm.host_key = 2
    async with sky.watched(mode="observe"):
        await sleep(HOUR)
    assert await sky.store.host_key("id-vm0") == "1"


@virtual
async def test_our_own_redeploy_vouches_for_a_key_that_is_first_met_hours_later(sky):
    vm = sky.add(gpu=BAD, **EPHEMERAL)
    await sky.store.pin_host_key("id-vm0", "1")
    await sky.sweep(allow_replace=True, wait=False)
    sky.trace(vm, Happening.MOVED, Actor.FLEETWATCH)
    await sleep(2 * HOUR)
    async with sky.watched(allow_replace=True):
        await sleep(10 * MINUTE)
    assert await sky.store.host_key("id-vm0") == "2"


@virtual
async def test_a_redeploy_that_was_refused_vouches_for_no_key(sky):
    vm = sky.add(gpu=BAD, **EPHEMERAL)
    await sky.store.pin_host_key("id-vm0", "1")
    sky.troubles[Action.REDEPLOY].append(Failure(Trouble.PROTECTED, "ScopeLocked", "locked"))
    async with sky.watched(allow_replace=True):
        await sleep(MINUTE)
        vm.host_key = 2
        await sleep(10 * MINUTE)
    assert await sky.store.host_key("id-vm0") == "1"


@pytest.mark.parametrize("first_seen", [Power.STOPPED, Power.UNKNOWN])
@virtual
async def test_a_restart_that_no_listing_saw_off_is_logged(sky, first_seen):
    vm = sky.add()
    async with sky.watched(interval="5m"):
        await sleep(EPOCH + 5 * MINUTE + 0.2 - now())  # between a listing and a probe
        vm.set(power=first_seen)
        await sleep(4 * MINUTE + (first_seen is Power.UNKNOWN) * 5 * MINUTE)
        vm.set(power=Power.STARTING)
        await sleep(2 * MINUTE)
        sky.reboot("vm0")
        await sleep(10 * MINUTE)
    assert len(sky.named("machine.rebooted")) == 1


@virtual
async def test_a_machine_that_went_off_during_a_long_absence_is_logged_and_left(sky):
    vm = sky.add()
    await sky.sweep()
    vm.set(power=Power.STOPPED)
    await sleep(48 * HOUR)
    await sky.sweep()
    assert (sky.story("vm0"), sky.calls) == (["machine.stopped"], [])


@virtual
async def test_who_halted_a_machine_is_told_once_the_records_say(sky):
    vm = sky.add()
    await sky.sweep()
    vm.set(power=Power.HALTED)
    vague = StopRecord(StopCause.REQUESTED, "shut down from inside, or powered off")
    named = StopRecord(StopCause.REQUESTED, "powered off by ann", actor=Actor.PERSON)
    for stop in (vague, named, vague, named):  # the log cannot always be read
        vm.set(stop=stop)
        sky._listed = lambda vm: vm.machine
        await sky.sweep()
    assert [each["reason"] for each in sky.named("machine.explained")] == ["powered off by ann"]


@virtual
async def test_a_node_that_is_unusable_after_a_restart_was_not_restarted_by_that(sky):
    vm = sky.add()
    await sky.sweep()
    await sleep(MINUTE)
    sky.reboot("vm0")
    sky.trace(vm, Happening.REBOOTED, Actor.UNKNOWN)
    sky.trace(vm, Happening.HOST_FAILED, Actor.UNKNOWN)
    await sleep(10 * MINUTE)
    await sky.sweep()
    assert [each["code"] for each in sky.named("machine.explained")] == ["rebooted"]


@virtual
async def test_an_eviction_is_explained_while_its_start_waits_for_capacity(sky):
    sky.add()
    sky.capacity = False
    async with sky.watched():
        sky.evict("vm0")
        await sleep(HOUR)
    assert [each["code"] for each in sky.named("machine.explained")] == ["evicted"]


@virtual
async def test_a_fault_is_logged_with_the_last_good_probe(sky):
    vm = sky.add()
    async with sky.watched(mode="observe"):
        await sleep(100)
        vm.gpu, broke_at = BAD, now()
        await sleep(MINUTE)
    (verdict,) = sky.named("machine.verdict")
    assert 0 < broke_at - seconds(verdict["evidence"]["last_seen_well"]) <= 30

from asyncio import sleep
from dataclasses import replace
from datetime import datetime

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Action, Power, StopCause, StopRecord
from tests.support.fake_world import BAD, BROKEN, EPOCH, GOOD, HOUR, MINUTE, in_fake_world, now

START, STOP = ("start", "vm0"), ("stop", "vm0")
EPHEMERAL = {
    "can": frozenset({Action.REBOOT}),
    "can_at_a_loss": frozenset({Action.REDEPLOY}),
    "ephemeral": True,
    "why_not": "it has an ephemeral OS disk",
}


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


@in_fake_world
async def test_a_reboot_between_polls_is_logged_at_once_and_explained_later(world):
    vm = world.add()
    world.boot_takes = 1
    async with world.running_engine():
        await sleep(5 * MINUTE + 5)
        rebooted_at = now()
        world.reboot("vm0")
        world.trace(vm, CloudEventKind.HOST_FAILED, Actor.PLATFORM)
        await sleep(MINUTE)
        (rebooted,) = world.named("machine.rebooted")
        assert 0 < rebooted_at - seconds(rebooted["evidence"]["last_seen_well"]) <= 30
        assert not world.named("machine.explained")
        await sleep(HOUR)
    (explained,) = world.named("machine.explained")
    assert (explained["code"], explained["evidence"]["by"]) == ("host_failed", "platform")
    assert seconds(explained["evidence"]["at"]) == pytest.approx(rebooted_at, abs=0.01)
    assert world.calls == []


@in_fake_world
async def test_an_older_deed_is_not_taken_for_the_cause(world):
    vm = world.add()
    async with world.running_engine():
        world.trace(vm, CloudEventKind.REBOOTED, Actor.PERSON)
        await sleep(10 * MINUTE)
        world.reboot("vm0")
        await sleep(20 * MINUTE)
        assert not world.named("machine.explained")
        await sleep(HOUR)
    assert [each["reason"] for each in world.named("machine.explained")] == ["cause unknown"]


@in_fake_world
async def test_a_question_outlives_the_sweep_that_asked_it_and_records_that_fail(world):
    world.add(2, can=frozenset({Action.REBOOT}))
    await world.sweep()
    await sleep(MINUTE)
    world.delete("vm0", CloudEventKind.EVICTED, Actor.PLATFORM)
    await world.sweep()
    await sleep(2 * HOUR)
    world.failures["traces"].append(CloudFailure(ErrorKind.THROTTLED, "429", "later"))
    await world.sweep()
    assert world.story("vm0") == ["machine.gone"]
    await world.sweep()
    await world.sweep()
    assert [each["code"] for each in world.named("machine.explained")] == ["evicted"]


@pytest.mark.parametrize("lag", [0, 40, 5 * MINUTE])
@in_fake_world
async def test_an_eviction_is_explained_once_however_late_its_record(world, lag):
    world.add()
    world.record_lag = lag
    async with world.running_engine():
        world.evict("vm0")
        await sleep(HOUR)
    assert [each["code"] for each in world.named("machine.explained")] == ["evicted"] * bool(lag)
    assert world.calls == [START]


@pytest.mark.parametrize("lag", [35, 50, 5 * MINUTE, 19 * MINUTE])
@in_fake_world
async def test_a_persons_stop_that_we_undid_is_made_again(world, lag):
    vm = world.add()
    world.record_lag = lag
    async with world.running_engine() as engine:
        world.switch_off("vm0")
        await sleep(3 * HOUR)
        assert (await engine.outcome()).exit_code == 0
    assert (world.calls, vm.power) == ([START, STOP], Power.STOPPED)
    assert world.named("action.started")[-1]["code"] == "undone_stop"


@pytest.mark.parametrize("word", ["up", "start", "hold"])
@in_fake_world
async def test_it_is_not_stopped_again_if_a_person_has_since_spoken(world, word):
    vm = world.add()
    async with world.running_engine():
        world.switch_off("vm0")
        await sleep(2 * MINUTE)
        if word == "start":
            world.record_lag = MINUTE
            world.trace(vm, CloudEventKind.STARTED, Actor.PERSON)
        else:
            await (world.order("up", "vm0") if word == "up" else world.hold("vm0"))
        await sleep(HOUR)
    assert (world.calls, vm.power) == ([START], Power.RUNNING)


@in_fake_world
async def test_a_persons_stop_during_a_move_that_waits_for_capacity_cancels_the_debt(world):
    vm = world.add(gpu=BAD)
    world.capacity = False
    async with world.running_engine():
        await sleep(3 * MINUTE)
        world.switch_off("vm0")
        await sleep(12 * MINUTE)
        world.capacity = True
        await sleep(HOUR)
    assert vm.power is Power.STOPPED
    assert world.named("repair.cancelled")


@in_fake_world
async def test_our_own_stop_never_cancels_the_start_that_we_owe(world):
    vm = world.add(gpu=BAD)
    world.capacity, world.cloud_skew = False, 2 * HOUR
    async with world.running_engine():
        await sleep(HOUR)
        world.capacity = True
        await sleep(HOUR)
    assert (vm.power, vm.gpu) == (Power.RUNNING, GOOD)


@in_fake_world
async def test_other_cards_after_a_reboot_show_a_new_host(world):
    world.add()
    async with world.running_engine():
        world.reboot("vm0")
        await sleep(5 * MINUTE)
        assert not world.named("machine.reprovisioned")
        world.reboot("vm0", new_host=True)
        await sleep(5 * MINUTE)
    assert [each["code"] for each in world.named("machine.reprovisioned")] == ["host_changed"]
    assert len(world.named("machine.rebooted")) == 2


@pytest.mark.parametrize("silent", [False, True])
@pytest.mark.parametrize("offset", [1, 20, 29])
@in_fake_world
async def test_a_new_start_time_is_one_restart_whoever_sees_it_first(world, silent, offset):
    vm = world.add(started_at=EPOCH - 2 * HOUR)
    world.boot_takes = 0
    async with world.running_engine(mode="observe"):
        await sleep(offset)
        vm.silent_boots = int(silent)
        vm.set(started_at=now())
        world.reboot("vm0")
        await sleep(5 * MINUTE)
        world.wall_skew = -HOUR
        await sleep(5 * MINUTE)
    assert len(world.named("machine.rebooted")) == 1


@pytest.mark.parametrize("shown_by", ["the log", "its disk", None])
@in_fake_world
async def test_a_new_host_key_is_accepted_only_when_the_cloud_shows_a_reimage(world, shown_by):
    vm = world.add(disk="first")
    await world.store.pin_host_key("id-vm0", "1")
    async with world.running_engine() as engine:
        await sleep(MINUTE)
        vm.host_key = 2
        world.reboot("vm0")
        world.trace(
            vm,
            CloudEventKind.REIMAGED if shown_by == "the log" else CloudEventKind.REBOOTED,
            Actor.PERSON,
        )
        if shown_by == "its disk":
            vm.set(disk="second")
        await sleep(HOUR)
        (standing,) = engine.machine_statuses()
    assert standing.record.verdict == ("healthy" if shown_by else "unknown")
    assert await world.store.host_key("id-vm0") == ("2" if shown_by else "1")
    assert len(world.named("machine.reprovisioned")) == 1
    assert world.calls == []


@pytest.mark.parametrize("allowed", [False, True])
@in_fake_world
async def test_an_ephemeral_disk_is_redeployed_only_with_consent(world, allowed):
    world.add(gpu=BAD, **EPHEMERAL)
    await world.store.pin_host_key("id-vm0", "1")
    outcome = await world.sweep(allow_replace=allowed)
    assert world.calls == [("redeploy", "vm0")] * allowed
    assert outcome.exit_code == (0 if allowed else 1)
    assert ("allow_replace" in outcome.machines[0].note) != allowed


@in_fake_world
async def test_a_machine_shut_down_from_inside_is_left_with_a_warning(world):
    vm = world.add()
    await world.sweep()
    halted = StopRecord(StopCause.REQUESTED, "shut down from inside")
    world._listed = lambda vm: replace(vm.machine, stop=halted)
    vm.set(power=Power.HALTED)
    outcome = await world.sweep()
    assert (world.calls, outcome.exit_code) == ([], 0)
    assert [each.code for each in outcome.machines[0].findings] == ["cloud.still_billed"]
    assert "still billed" in world.named("machine.stopped")[0]["reason"]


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
@in_fake_world
async def test_the_clouds_own_findings(world, code, silent, peers, first_call):
    world.add(1 + peers)
    async with world.running_engine():
        world.vms["vm0"].set(symptoms=(Symptom(code, "so says the cloud"),))
        world.vms["vm0"].silent = silent
        await sleep(3 * MINUTE)
    assert world.calls[:1] == [(first_call, "vm0")] * bool(first_call)
    assert code in str(world.named("machine.verdict"))


async def as_released(world):
    """Make the stored records what the last release left: the newer fields at their defaults."""
    lease = await world.store.acquire("tiles", "upgrade")
    _, records = await world.store.load("tiles")
    older = {"adopted_at": 0, "booted_at": None, "well_until": None}
    records = [
        replace(each, **older, machine=replace(each.machine, skew=0, disk="")) for each in records
    ]
    await world.store.commit(lease, world.clock(), records, [], None, [], [], [], [])
    await world.store.release(lease)


@in_fake_world
async def test_an_upgrade_shows_no_interruption(world):
    world.add(started_at=EPOCH - 2 * HOUR, disk="first")
    world.wall_skew = MINUTE
    await world.sweep()
    await as_released(world)
    world.events.clear()
    await world.sweep()
    assert world.events == []


@in_fake_world
async def test_restart_always_does_not_stop_what_it_started(world):
    vm = world.add()
    async with world.running_engine(restart="always"):
        world.switch_off("vm0")
        await sleep(HOUR)
    assert (world.calls, vm.power) == ([START], Power.RUNNING)


@in_fake_world
async def test_our_own_late_stop_is_not_taken_for_a_persons(world):
    vm = world.add(gpu=BROKEN)
    world.lost_answers, world.failing_stops = {Action.STOP}, True
    async with world.running_engine():
        await sleep(5)
        vm.gpu = GOOD
        await sleep(5 * MINUTE)
        assert world.named("repair.failed")
        vm.set(power=Power.STOPPED)
        world.trace(vm, CloudEventKind.STOPPED, Actor.CALLER)
        world.lost_answers, world.failing_stops = set(), False
        await sleep(HOUR)
    assert (vm.power, vm.gpu) == (Power.RUNNING, GOOD)


@in_fake_world
async def test_the_stop_of_a_move_is_not_the_cause_of_the_next_outage(world):
    vm = world.add(gpu=BAD)
    world.our_actor, world.start_takes, world.boot_takes = Actor.CALLER, 10, 5
    async with world.running_engine():
        while not world.named("repair.succeeded"):
            await sleep(1)
        world.audit_log = [
            each for each in world.audit_log if each[1].what is not CloudEventKind.STARTED
        ]
        world.record_lag = 10 * MINUTE
        world.evict("vm0")
        await sleep(HOUR)
    assert [each["code"] for each in world.named("machine.explained")] == ["evicted"]
    assert vm.power is Power.RUNNING


@in_fake_world
async def test_a_start_that_we_saw_a_person_make_outranks_their_earlier_stop(world):
    vm = world.add()
    world.record_lag = 15 * MINUTE
    async with world.running_engine():
        world.switch_off("vm0")
        await sleep(5 * MINUTE)
        world.record_lag = 0
        world.switch_off("vm0")
        await sleep(2 * MINUTE)
        world.record_lag = 20 * MINUTE
        world.switch_on("vm0")
        await sleep(HOUR)
    assert (world.calls, vm.power) == ([START], Power.RUNNING)


@in_fake_world
async def test_a_stop_that_we_undid_is_not_made_again_days_later(world):
    vm = world.add()
    async with world.running_engine(interval="5m") as engine:
        world.switch_off("vm0")
        world.audit_log = [(shows + 5 * MINUTE, trace) for shows, trace in world.audit_log]
        vm.records.clear()
        await sleep(7 * MINUTE)
        await world.hold("vm0")
        await sleep(25 * HOUR)
        await world.release("vm0")
        await sleep(HOUR)
        assert (await engine.outcome()).exit_code == 0
    assert (world.calls, vm.power) == ([START], Power.RUNNING)


@pytest.mark.parametrize("upgraded", [False, True])
@in_fake_world
async def test_an_old_reimage_does_not_vouch_for_a_new_host_key(world, upgraded):
    vm = world.add(gpu=BAD)
    await world.store.pin_host_key("id-vm0", "1")
    if not upgraded:
        await world.sweep(mode="observe")
    world.trace(vm, CloudEventKind.REIMAGED, Actor.PERSON)
    await sleep(10 * MINUTE)
    world.reboot("vm0")
    await sleep(HOUR)
    await world.sweep(mode="observe")
    if upgraded:
        await as_released(world)
    vm.host_key = 2
    async with world.running_engine(mode="observe"):
        await sleep(HOUR)
    assert await world.store.host_key("id-vm0") == "1"


@in_fake_world
async def test_our_own_redeploy_vouches_for_a_key_that_is_first_met_hours_later(world):
    vm = world.add(gpu=BAD, **EPHEMERAL)
    await world.store.pin_host_key("id-vm0", "1")
    await world.sweep(allow_replace=True, wait=False)
    world.trace(vm, CloudEventKind.MOVED, Actor.FLEETWATCH)
    await sleep(2 * HOUR)
    async with world.running_engine(allow_replace=True):
        await sleep(10 * MINUTE)
    assert await world.store.host_key("id-vm0") == "2"


@in_fake_world
async def test_a_redeploy_that_was_refused_vouches_for_no_key(world):
    vm = world.add(gpu=BAD, **EPHEMERAL)
    await world.store.pin_host_key("id-vm0", "1")
    world.failures[Action.REDEPLOY].append(
        CloudFailure(ErrorKind.PROTECTED, "ScopeLocked", "locked")
    )
    async with world.running_engine(allow_replace=True):
        await sleep(MINUTE)
        vm.host_key = 2
        await sleep(10 * MINUTE)
    assert await world.store.host_key("id-vm0") == "1"


@pytest.mark.parametrize("first_seen", [Power.STOPPED, Power.UNKNOWN])
@in_fake_world
async def test_a_restart_that_no_listing_saw_off_is_logged(world, first_seen):
    vm = world.add()
    async with world.running_engine(interval="5m"):
        await sleep(EPOCH + 5 * MINUTE + 0.2 - now())  # between a listing and a probe
        vm.set(power=first_seen)
        await sleep(4 * MINUTE + (first_seen is Power.UNKNOWN) * 5 * MINUTE)
        vm.set(power=Power.STARTING)
        await sleep(2 * MINUTE)
        world.reboot("vm0")
        await sleep(10 * MINUTE)
    assert len(world.named("machine.rebooted")) == 1


@in_fake_world
async def test_a_machine_that_went_off_during_a_long_absence_is_logged_and_left(world):
    vm = world.add()
    await world.sweep()
    vm.set(power=Power.STOPPED)
    await sleep(48 * HOUR)
    await world.sweep()
    assert (world.story("vm0"), world.calls) == (["machine.stopped"], [])


@in_fake_world
async def test_who_halted_a_machine_is_told_once_the_records_say(world):
    vm = world.add()
    await world.sweep()
    vm.set(power=Power.HALTED)
    vague = StopRecord(StopCause.REQUESTED, "shut down from inside, or powered off")
    named = StopRecord(StopCause.REQUESTED, "powered off by ann", actor=Actor.PERSON)
    for stop in (vague, named, vague, named):  # the log cannot always be read
        vm.set(stop=stop)
        world._listed = lambda vm: vm.machine
        await world.sweep()
    assert [each["reason"] for each in world.named("machine.explained")] == ["powered off by ann"]


@in_fake_world
async def test_a_node_that_is_unusable_after_a_restart_was_not_restarted_by_that(world):
    vm = world.add()
    await world.sweep()
    await sleep(MINUTE)
    world.reboot("vm0")
    world.trace(vm, CloudEventKind.REBOOTED, Actor.UNKNOWN)
    world.trace(vm, CloudEventKind.HOST_FAILED, Actor.UNKNOWN)
    await sleep(10 * MINUTE)
    await world.sweep()
    assert [each["code"] for each in world.named("machine.explained")] == ["rebooted"]


@in_fake_world
async def test_an_eviction_is_explained_while_its_start_waits_for_capacity(world):
    world.add()
    world.capacity = False
    async with world.running_engine():
        world.evict("vm0")
        await sleep(HOUR)
    assert [each["code"] for each in world.named("machine.explained")] == ["evicted"]


@in_fake_world
async def test_a_fault_is_logged_with_the_last_good_probe(world):
    vm = world.add()
    async with world.running_engine(mode="observe"):
        await sleep(100)
        vm.gpu, broke_at = BAD, now()
        await sleep(MINUTE)
    (verdict,) = world.named("machine.verdict")
    assert 0 < broke_at - seconds(verdict["evidence"]["last_seen_well"]) <= 30

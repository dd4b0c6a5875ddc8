"""Interruptions are logged at once, and explained when the audit log shows their causes."""

from asyncio import sleep
from dataclasses import replace
from datetime import datetime

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.machine import Action, Power, StopCause, StopRecord
from tests.support.fake_world import BAD, EPOCH, HOUR, MINUTE, in_fake_world, now

START, STOP = ("start", "vm0"), ("stop", "vm0")


def seconds(stamp):
    return datetime.fromisoformat(stamp).timestamp()


async def as_released(world):
    """Make the stored records what the last release left: the newer fields at their defaults."""
    lease = await world.store.acquire("tiles", "upgrade")
    _, records = await world.store.load("tiles")
    older = {"adopted_at": 0, "booted_at": None, "well_until": None}
    records = [
        replace(record, **older, machine=replace(record.machine, skew=0, disk=""))
        for record in records
    ]
    await world.store.commit(lease, world.clock(), records, [], None, [], [], [], [])
    await world.store.release(lease)


@in_fake_world
async def test_a_reboot_between_polls_is_logged_at_once_and_explained_later(world):
    vm = world.add()
    world.boot_takes = 1
    async with world.running_engine():
        await sleep(5 * MINUTE + 5)
        rebooted_at = now()
        world.reboot("vm0")
        world.add_cloud_event(vm, CloudEventKind.HOST_FAILED, Actor.PLATFORM)
        await sleep(MINUTE)
        (rebooted,) = world.events_named("machine.rebooted")
        assert 0 < rebooted_at - seconds(rebooted["evidence"]["last_seen_well"]) <= 30
        assert not world.events_named("machine.explained")
        await sleep(HOUR)
    (explained,) = world.events_named("machine.explained")
    assert (explained["code"], explained["evidence"]["by"]) == ("host_failed", "platform")
    assert seconds(explained["evidence"]["at"]) == pytest.approx(rebooted_at, abs=0.01)
    assert world.calls == []


@in_fake_world
async def test_an_older_cloud_event_is_not_taken_for_the_cause(world):
    vm = world.add()
    async with world.running_engine():
        world.add_cloud_event(vm, CloudEventKind.REBOOTED, Actor.PERSON)
        await sleep(10 * MINUTE)
        world.reboot("vm0")
        await sleep(20 * MINUTE)
        assert not world.events_named("machine.explained")
        await sleep(HOUR)
    assert [event["reason"] for event in world.events_named("machine.explained")] == [
        "cause unknown"
    ]


@in_fake_world
async def test_the_search_for_a_cause_outlives_its_sweep_and_a_failed_read(world):
    world.add(2, can=frozenset({Action.REBOOT}))
    await world.sweep()
    await sleep(MINUTE)
    world.delete("vm0", CloudEventKind.EVICTED, Actor.PLATFORM)
    await world.sweep()
    await sleep(2 * HOUR)
    world.failures["cloud_events"].append(CloudFailure(ErrorKind.THROTTLED, "429", "later"))
    await world.sweep()
    assert world.timeline("vm0") == ["machine.gone"]
    await world.sweep()
    await world.sweep()
    assert [event["code"] for event in world.events_named("machine.explained")] == ["evicted"]


@pytest.mark.parametrize("lag", [0, 40, 5 * MINUTE])
@in_fake_world
async def test_an_eviction_is_explained_once_however_late_its_record(world, lag):
    world.add()
    world.record_lag = lag
    async with world.running_engine():
        world.evict("vm0")
        await sleep(HOUR)
    assert [event["code"] for event in world.events_named("machine.explained")] == (
        ["evicted"] if lag else []
    )
    assert world.calls == [START]


@in_fake_world
async def test_other_cards_after_a_reboot_show_a_new_host(world):
    world.add()
    async with world.running_engine():
        world.reboot("vm0")
        await sleep(5 * MINUTE)
        assert not world.events_named("machine.reprovisioned")
        world.reboot("vm0", new_host=True)
        await sleep(5 * MINUTE)
    assert [event["code"] for event in world.events_named("machine.reprovisioned")] == [
        "host_changed"
    ]
    assert len(world.events_named("machine.rebooted")) == 2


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
    assert len(world.events_named("machine.rebooted")) == 1


@in_fake_world
async def test_a_machine_shut_down_from_inside_is_left_with_a_warning(world):
    vm = world.add()
    await world.sweep()
    halted = StopRecord(StopCause.REQUESTED, "shut down from inside")
    world._listed = lambda vm: replace(vm.machine, stop=halted)
    vm.set(power=Power.HALTED)
    outcome = await world.sweep()
    assert (world.calls, outcome.exit_code) == ([], 0)
    assert [finding.code for finding in outcome.machines[0].findings] == ["cloud.still_billed"]
    assert "still billed" in world.events_named("machine.stopped")[0]["reason"]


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
async def test_the_stop_of_a_move_is_not_the_cause_of_the_next_outage(world):
    vm = world.add(gpu=BAD)
    world.our_actor, world.start_takes, world.boot_takes = Actor.CALLER, 10, 5
    async with world.running_engine():
        while not world.events_named("repair.succeeded"):
            await sleep(1)
        world.audit_log = [
            entry for entry in world.audit_log if entry[1].what is not CloudEventKind.STARTED
        ]
        world.record_lag = 10 * MINUTE
        world.evict("vm0")
        await sleep(HOUR)
    assert [event["code"] for event in world.events_named("machine.explained")] == ["evicted"]
    assert vm.power is Power.RUNNING


@pytest.mark.parametrize("first_seen", [Power.STOPPED, Power.UNKNOWN])
@in_fake_world
async def test_a_restart_that_no_listing_saw_off_is_logged(world, first_seen):
    vm = world.add()
    async with world.running_engine(interval="5m"):
        await sleep(EPOCH + 5 * MINUTE + 0.2 - now())  # between a listing and a probe
        vm.set(power=first_seen)
        await sleep((9 if first_seen is Power.UNKNOWN else 4) * MINUTE)
        vm.set(power=Power.STARTING)
        await sleep(2 * MINUTE)
        world.reboot("vm0")
        await sleep(10 * MINUTE)
    assert len(world.events_named("machine.rebooted")) == 1


@in_fake_world
async def test_a_machine_that_went_off_during_a_long_absence_is_logged_and_left(world):
    vm = world.add()
    await world.sweep()
    vm.set(power=Power.STOPPED)
    await sleep(48 * HOUR)
    await world.sweep()
    assert (world.timeline("vm0"), world.calls) == (["machine.stopped"], [])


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
    assert [event["reason"] for event in world.events_named("machine.explained")] == [
        "powered off by ann"
    ]


@in_fake_world
async def test_a_node_that_is_unusable_after_a_restart_was_not_restarted_by_that(world):
    vm = world.add()
    await world.sweep()
    await sleep(MINUTE)
    world.reboot("vm0")
    world.add_cloud_event(vm, CloudEventKind.REBOOTED, Actor.UNKNOWN)
    world.add_cloud_event(vm, CloudEventKind.HOST_FAILED, Actor.UNKNOWN)
    await sleep(10 * MINUTE)
    await world.sweep()
    assert [event["code"] for event in world.events_named("machine.explained")] == ["rebooted"]


@in_fake_world
async def test_an_eviction_is_explained_while_its_start_waits_for_capacity(world):
    world.add()
    world.capacity = False
    async with world.running_engine():
        world.evict("vm0")
        await sleep(HOUR)
    assert [event["code"] for event in world.events_named("machine.explained")] == ["evicted"]


@in_fake_world
async def test_a_fault_is_logged_with_the_last_good_probe(world):
    vm = world.add()
    async with world.running_engine(mode="observe"):
        await sleep(100)
        vm.gpu, broke_at = BAD, now()
        await sleep(MINUTE)
    (verdict,) = world.events_named("machine.verdict")
    assert 0 < broke_at - seconds(verdict["evidence"]["last_seen_well"]) <= 30

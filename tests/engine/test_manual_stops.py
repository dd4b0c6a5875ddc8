"""Telling a person's stop from an eviction, however late the audit log shows it."""

from asyncio import create_task, sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.machine import Action, Power, StopCause, StopRecord
from tests.engine.fakes import LaggingWorld
from tests.support.fake_world import (
    BAD,
    BROKEN,
    GOOD,
    HOUR,
    MINUTE,
    in_fake_world,
    in_world,
    now,
)

START, STOP = ("start", "vm0"), ("stop", "vm0")
HALT = StopRecord(StopCause.REQUESTED, "shut down from inside, or powered off")


class LateLogWorld(LaggingWorld):
    def __init__(self):
        super().__init__()
        self.log_reads = 0

    async def cloud_events(self, fleet, since):
        self.log_reads += 1
        return await super().cloud_events(fleet, since)

    def as_listed(self, vm):
        return replace(vm.machine, stop=HALT) if vm.power is Power.HALTED else self._listed(vm)

    def started(self):
        return [name for call, name in self.calls if call == "start"]

    def running(self):
        return [name for name, vm in self.vms.items() if vm.power is Power.RUNNING]

    def deallocate_unnamed(self, name):
        """As Resource Health's title has it."""
        self.vms[name].set(power=Power.STOPPED)
        self._record(self.vms[name], StopCause.REQUESTED, Actor.CALLER)


with_late_log = in_world(LateLogWorld)


either_runner = pytest.mark.parametrize("runner", ["daemon", "sweeps"])


async def two_stops_are_shown(world, wait, apart=5 * MINUTE, stop=None):
    for name, pause in (("vm1", apart), ("vm2", world.record_lag + 2 * MINUTE)):
        (stop or world.switch_off)(name)
        await wait(pause)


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
    assert world.events_named("action.started")[-1]["code"] == "undone_stop"


@pytest.mark.parametrize("word", ["up", "start", "hold"])
@in_fake_world
async def test_it_is_not_stopped_again_if_a_person_has_since_spoken(world, word):
    vm = world.add()
    async with world.running_engine():
        world.switch_off("vm0")
        await sleep(2 * MINUTE)
        if word == "start":
            world.record_lag = MINUTE
            world.add_cloud_event(vm, CloudEventKind.STARTED, Actor.PERSON)
        else:
            await (world.order("up", "vm0") if word == "up" else world.hold("vm0"))
        await sleep(HOUR)
    assert (world.calls, vm.power) == ([START], Power.RUNNING)


@in_fake_world
async def test_a_persons_stop_during_a_move_that_waits_for_capacity_cancels_the_owed_start(world):
    vm = world.add(gpu=BAD)
    world.capacity = False
    async with world.running_engine():
        await sleep(3 * MINUTE)
        world.switch_off("vm0")
        await sleep(12 * MINUTE)
        world.capacity = True
        await sleep(HOUR)
    assert vm.power is Power.STOPPED
    assert world.events_named("repair.cancelled")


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
        assert world.events_named("repair.failed")
        vm.set(power=Power.STOPPED)
        world.add_cloud_event(vm, CloudEventKind.STOPPED, Actor.CALLER)
        world.lost_answers, world.failing_stops = set(), False
        await sleep(HOUR)
    assert (vm.power, vm.gpu) == (Power.RUNNING, GOOD)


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
        world.audit_log = [(shows + 5 * MINUTE, event) for shows, event in world.audit_log]
        vm.records.clear()
        await sleep(7 * MINUTE)
        await world.hold("vm0")
        await sleep(25 * HOUR)
        await world.release("vm0")
        await sleep(HOUR)
        assert (await engine.outcome()).exit_code == 0
    assert (world.calls, vm.power) == ([START], Power.RUNNING)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("runner", "lag", "age", "pace", "most_started"),
    [
        ("daemon", 3 * MINUTE, 0, 2 * MINUTE, 4),
        ("daemon", 27 * MINUTE, 2 * MINUTE, 2 * MINUTE, 16),
        ("daemon", 27 * MINUTE, MINUTE, 5, 12),
        ("sweeps", 30 * MINUTE, 0, 2 * MINUTE, 18),
    ],
)
@with_late_log
async def test_an_owner_who_stops_a_fleet_one_by_one_ends_with_it_off(
    world, runner, lag, age, pace, most_started
):
    async def owner():
        for name in world.vms:
            world.switch_off(name)
            await sleep(pace)

    world.add(43)
    world.record_lag, world.ages = lag, (age,)
    async with world.run_by(runner) as wait:
        stopping = create_task(owner())
        await wait(43 * pace + 44 * MINUTE)
        await stopping
    assert world.running() == []
    assert 2 <= len(world.started()) <= most_started


@pytest.mark.slow
@pytest.mark.parametrize("record_lag", [0, 5 * MINUTE])
@pytest.mark.parametrize("named", [True, False])
@either_runner
@with_late_log
async def test_an_eviction_after_two_stops_is_started_when_its_record_shows(
    world, runner, named, record_lag
):
    world.add(12)
    world.record_lag = record_lag
    async with world.run_by(runner) as wait:
        await two_stops_are_shown(world, wait, stop=None if named else world.deallocate_unnamed)
        world.record_lag = 10 * MINUTE
        world.evict("vm0")
        await wait(8 * MINUTE)
        assert START not in world.calls
        await wait(4 * MINUTE)
    assert START in world.calls


@with_late_log
async def test_a_stop_with_no_record_is_started_when_the_wait_ends(world):
    world.add(12)
    async with world.running_engine():
        await two_stops_are_shown(world, sleep)
        world.switch_off("vm0", None)
        await sleep(30 * MINUTE)
        assert START not in world.calls
        await sleep(4 * MINUTE)
    assert START in world.calls


@pytest.mark.parametrize(("apart", "later"), [(22 * MINUTE, 0), (5 * MINUTE, 30 * MINUTE)])
@with_late_log
async def test_stops_far_apart_or_long_ago_delay_no_restart(world, apart, later):
    world.add(12)
    async with world.running_engine():
        await two_stops_are_shown(world, sleep, apart)
        await sleep(later)
        world.evict("vm0")
        await sleep(MINUTE)
    assert START in world.calls


@with_late_log
async def test_our_own_stops_delay_no_restart_though_the_records_name_nobody(world):
    world.add(12)
    world.our_actor, world.record_lag = Actor.CALLER, MINUTE
    async with world.running_engine():
        await world.order("down", "vm1")
        await world.order("down", "vm2")
        await sleep(5 * MINUTE)
        world.record_lag = 10 * MINUTE
        world.evict("vm0")
        await sleep(MINUTE)
    assert START in world.calls


@with_late_log
async def test_stops_from_before_we_watched_delay_no_restart(world):
    world.add(12)
    world.switch_off("vm1")
    world.switch_off("vm2")
    await sleep(3 * HOUR)
    async with world.running_engine():
        world.evict("vm0")
        await sleep(MINUTE)
    assert world.calls == [START]


@with_late_log
async def test_a_start_that_has_begun_goes_on(world):
    world.add(12)
    world.capacity = False
    async with world.running_engine():
        world.switch_off("vm0", None)
        await sleep(MINUTE)
        world.record_lag = 0
        await two_stops_are_shown(world, sleep, MINUTE)
        world.capacity = True
        await sleep(6 * MINUTE)
    assert world.vms["vm0"].power is Power.RUNNING


@pytest.mark.slow
@pytest.mark.parametrize("lag", [27 * MINUTE, 3 * HOUR])
@either_runner
@with_late_log
async def test_a_guess_is_undone_however_late_the_record(world, runner, lag):
    vm = world.add()
    world.record_lag = lag
    async with world.run_by(runner) as wait:
        world.switch_off("vm0")
        await wait(lag * 1.2)
    assert (world.calls, vm.power) == ([START, STOP], Power.STOPPED)
    assert world.events_named("machine.explained")[-1]["code"] == "requested"


@pytest.mark.slow
@either_runner
@with_late_log
async def test_an_open_guess_costs_few_reads_and_ends_after_a_day(world, runner):
    world.add()
    async with world.run_by(runner, interval="2m") as wait:
        world.switch_off("vm0", None)
        await wait(36 * MINUTE)
        assert [event["reason"] for event in world.events_named("machine.explained")] == [
            "cause unknown"
        ]
        world.log_reads = 0
        await wait(24 * HOUR)
        assert 40 <= world.log_reads <= 65
        world.log_reads = 0
        await wait(HOUR)
    assert world.log_reads == 0
    assert len(world.events_named("machine.explained")) == 1


@pytest.mark.parametrize("action", ["up", "start", "start between our tries"])
@with_late_log
async def test_an_old_stop_is_not_made_again_once_a_person_wants_the_machine_on(world, action):
    vm = world.add()
    world.record_lag = 5 * HOUR
    async with world.running_engine(interval="2m"):
        world.switch_off("vm0")
        await sleep(2 * HOUR)
        if action == "up":
            await world.order("up", "vm0")
        else:
            world.record_lag, world.capacity = 0, False
            world.switch_off("vm0", StopCause.REQUESTED if action == "start" else StopCause.EVICTED)
            await sleep(20 * MINUTE)
            while vm.power is not Power.STOPPED:
                await sleep(MINUTE)
            world.record_lag = 10 * HOUR
            world.switch_on("vm0")
        await sleep(5 * HOUR)
    assert STOP not in world.calls
    assert vm.power is Power.RUNNING


@with_late_log
async def test_a_deletion_whose_record_is_half_an_hour_late_is_not_replaced(world):
    world.add(2)
    world.record_lag = 30 * MINUTE
    async with world.running_engine(replace="make"):
        world.delete("vm0")
        await sleep(HOUR)
    assert world.calls == []


@either_runner
@with_late_log
async def test_a_halt_that_turns_into_a_deallocation_is_started_at_once(world, runner):
    vm = world.add()
    async with world.run_by(runner) as wait:
        vm.set(power=Power.HALTED)
        world.add_cloud_event(vm, CloudEventKind.STOPPED, Actor.GUEST)
        await wait(6 * MINUTE)
        vm.set(power=Power.STOPPING)
        await wait(MINUTE)
        assert world.calls == []
        world.evict("vm0")
        await wait(2 * MINUTE)
        assert world.calls == [START]
        await wait(10 * MINUTE)
    assert [event["code"] for event in world.events_named("machine.explained")] == ["evicted"]


@pytest.mark.parametrize(("restart", "halted_for"), [("evicted", MINUTE), ("spot", 2 * HOUR)])
@pytest.mark.parametrize("cause", [StopCause.EVICTED, StopCause.REQUESTED])
@with_late_log
async def test_the_record_decides_on_a_halted_machine(world, restart, halted_for, cause):
    vm = world.add()
    async with world.running_engine(restart=restart):
        vm.set(power=Power.HALTED)
        await sleep(halted_for)
        world.switch_off("vm0", cause)
        await sleep(HOUR)
    assert world.calls == ([START] if cause is StopCause.EVICTED else [])


@with_late_log
async def test_a_persons_deallocation_of_a_halted_machine_is_made_again(world):
    vm = world.add()
    async with world.running_engine():
        vm.set(power=Power.HALTED)
        world.add_cloud_event(vm, CloudEventKind.STOPPED, Actor.GUEST)
        await sleep(3 * MINUTE)
        world.switch_off("vm0")
        await sleep(HOUR)
    assert (world.calls, vm.power) == ([START, STOP], Power.STOPPED)


@with_late_log
async def test_an_eviction_that_leaves_a_machine_halted_is_started(world):
    vm = world.add()
    async with world.running_engine():
        vm.set(power=Power.HALTED)
        await sleep(3 * MINUTE)
        evicted = StopRecord(StopCause.EVICTED, "preempted", now(), Actor.PLATFORM)
        world.as_listed = lambda vm: replace(
            vm.machine, stop=evicted if vm.power is Power.HALTED else None
        )
        await sleep(3 * MINUTE)
    assert (world.calls, vm.power) == ([START], Power.RUNNING)
    assert [event["code"] for event in world.events_named("machine.explained")] == ["evicted"]


@pytest.mark.parametrize("record_lag", [6 * MINUTE, 27 * MINUTE])
@pytest.mark.parametrize("last_cause", [StopCause.REQUESTED, StopCause.EVICTED])
@with_late_log
async def test_an_eviction_does_not_hide_a_later_stop_by_a_person(world, record_lag, last_cause):
    vm = world.add()
    world.record_lag = record_lag
    await world.sweep()
    world.evict("vm0")
    await sleep(4 * MINUTE)
    world.switch_on("vm0")
    await sleep(4 * MINUTE)
    world.switch_off("vm0", last_cause)
    async with world.running_engine():
        await sleep(40 * MINUTE)
        world.log_reads = 0
        await sleep(HOUR)
    assert world.calls == ([START, STOP] if last_cause is StopCause.REQUESTED else [START])
    assert vm.power is (Power.STOPPED if last_cause is StopCause.REQUESTED else Power.RUNNING)
    assert world.log_reads == 0


@either_runner
@with_late_log
async def test_a_caller_who_is_named_later_is_logged_once(world, runner):
    vm = world.add()
    world.record_lag = 0
    async with world.run_by(runner) as wait:
        for actor in (Actor.CALLER, Actor.PERSON, Actor.CALLER, Actor.PERSON):
            vm.set(power=Power.STOPPED)
            world._record(vm, StopCause.REQUESTED, actor)
            await wait(3 * MINUTE)
    assert [event["evidence"]["by"] for event in world.events_named("machine.explained")] == [
        "person"
    ]


@in_fake_world
async def test_an_owner_can_stop_a_fleet_one_by_one(world):
    world.add(10)
    async with world.running_engine():
        for name in world.vms:
            world.switch_off(name)
            await sleep(40)
        await sleep(HOUR)
    # Three went off before there were enough to wait for, or any cloud event.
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

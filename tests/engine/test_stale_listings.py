"""Listings that are minutes old, or now fresh and now old, while direct reads are fresh."""

from asyncio import sleep

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.health import Symptom
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.policy.listings import READS_PER_LISTING
from tests.engine.fakes import DELETED_ON_EVICTION, LaggingEc2, LaggingWorld, ec2_fleet
from tests.support.fake_world import BAD, HOUR, MINUTE, in_world, now

START, STOP = ("start", "vm0"), ("stop", "vm0")


with_lagging_listings = in_world(LaggingWorld)
AGES = {"old": (2 * MINUTE,), "very old": (6 * MINUTE,), "flipping": (0, 3 * MINUTE, 45, 0, 100)}


def however_stale(test):
    test = pytest.mark.parametrize("ages", AGES.values(), ids=AGES)(test)
    return pytest.mark.parametrize("runner", ["daemon", "sweeps"])(test)


@however_stale
@with_lagging_listings
async def test_down_is_not_undone(world, runner, ages):
    vm, world.ages = world.add(), ages
    async with world.run_by(runner, restart="always") as wait:
        await world.order("down", "vm0")
        await wait(20 * MINUTE)
    assert (world.calls, vm.power) == ([STOP], Power.STOPPED)
    assert world.interruptions() == []


@however_stale
@with_lagging_listings
async def test_an_eviction_is_logged_once_and_started_once(world, runner, ages):
    vm, world.ages = world.add(), ages
    async with world.run_by(runner) as wait:
        world.evict("vm0")
        await wait(20 * MINUTE)
    assert (world.calls, vm.power) == ([START], Power.RUNNING)
    assert world.interruptions() == ["machine.evicted"]


@however_stale
@with_lagging_listings
async def test_a_move_leaves_no_false_interruption(world, runner, ages):
    world.add(gpu=BAD)
    world.ages = ages
    async with world.run_by(runner) as wait:
        await wait(20 * MINUTE)
    assert world.calls == [STOP, START]
    assert world.interruptions() == []


@pytest.mark.slow
@however_stale
@with_lagging_listings
async def test_a_parked_machine_is_still_owed_its_start(world, runner, ages):
    vm, world.ages = world.add(gpu=BAD), ages
    vm.next_gpus = [BAD] * 3
    async with world.run_by(runner) as wait:
        await wait(40 * MINUTE)
        assert (len(world.events_named("machine.parked")), vm.power) == (1, Power.STOPPED)
        await wait(45 * MINUTE)
    assert (world.calls, vm.power) == ([STOP, START] * 4, Power.RUNNING)
    assert world.interruptions() == []


@however_stale
@with_lagging_listings
async def test_a_persons_stop_is_one_stop_and_stands(world, runner, ages):
    vm, world.ages = world.add(spot=False), ages
    async with world.run_by(runner) as wait:
        world.switch_off("vm0")
        await wait(20 * MINUTE)
    assert (world.interruptions(), vm.power) == (["machine.stopped"], Power.STOPPED)


@pytest.mark.parametrize("runner", ["daemon", "sweeps"])
@with_lagging_listings
async def test_a_short_run_that_is_listed_only_after_its_end_is_no_eviction(world, runner):
    world.add()
    world.record_lag = 0
    world.switch_off("vm0")
    async with world.run_by(runner) as wait:
        await wait(15 * MINUTE)
        world.ages = (4 * MINUTE,)
        world.switch_on("vm0")
        await wait(2 * MINUTE)
        world.switch_off("vm0")
        await wait(15 * MINUTE)
    assert world.calls == []


@pytest.mark.parametrize("runner", ["daemon", "sweeps"])
@with_lagging_listings
async def test_up_starts_a_machine_that_is_still_listed_as_running(world, runner):
    vm, world.ages = world.add(spot=False), (5 * MINUTE,)
    async with world.run_by(runner) as wait:
        world.switch_off("vm0")
        await world.order("up", "vm0")
        await wait(3 * MINUTE)
    assert (world.calls, vm.power) == ([START], Power.RUNNING)


@pytest.mark.parametrize("runner", ["daemon", "sweeps"])
@with_lagging_listings
async def test_down_stops_a_machine_that_is_still_listed_as_off(world, runner):
    vm, world.ages = world.add(), (5 * MINUTE,)
    world.switch_off("vm0")
    async with world.run_by(runner) as wait:
        world.switch_on("vm0")
        await world.order("down", "vm0")
        await wait(3 * MINUTE)
    assert (world.calls, vm.power) == ([STOP], Power.STOPPED)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("tags", {}, {"fleetwatch": "hold"}),
        ("private_address", "127.0.0.1", "127.0.0.2"),
        ("symptoms", (Symptom("cloud.retirement", "so says the cloud"),), ()),
    ],
)
@pytest.mark.parametrize("runner", ["daemon", "sweeps"])
@with_lagging_listings
async def test_a_listing_does_not_undo_what_a_direct_read_has_shown(
    world, runner, name, before, after
):
    vm = world.add(**{name: before})
    async with world.run_by(runner) as wait:
        await wait(15 * MINUTE)
        world.ages = (6 * MINUTE,)
        vm.set(**{name: after})
        await world.order("up", "vm0")  # which has it read directly
        for _ in range(8):
            await wait(MINUTE)
            _, (record,) = await world.store.load("tiles")
            assert getattr(record.machine, name) == after


@however_stale
@with_lagging_listings
async def test_a_machine_that_has_left_the_fleet_leaves_once_and_is_not_touched(
    world, runner, ages
):
    vm, world.ages = world.add(tags={"role": "gpu"}), ages
    async with world.run_by(runner, tags={"role": "gpu"}) as wait:
        vm.set(tags={})
        vm.gpu = BAD
        await wait(15 * MINUTE)
    assert (world.interruptions(), world.calls) == (["machine.left"], [])


@however_stale
@with_lagging_listings
async def test_replace_runs_once_for_a_deleted_machine(world, runner, ages):
    world.add(2, **DELETED_ON_EVICTION)
    world.ages, world.record_lag = ages, 0
    async with world.run_by(runner, replace="make") as wait:
        world.delete("vm0", CloudEventKind.EVICTED, Actor.PLATFORM)
        await wait(45 * MINUTE)
    assert world.calls == [("replace", None)]
    assert len(world.events_named("machine.gone")) == 1


@with_lagging_listings
async def test_one_stale_running_after_a_deletion_does_not_run_replace_again(world):
    world.add(2, **DELETED_ON_EVICTION)
    world.record_lag = 0
    await world.sweep(replace="make")
    await sleep(MINUTE)
    world.delete("vm0", CloudEventKind.EVICTED, Actor.PLATFORM)
    for age in (0, 4 * MINUTE, 0, 0):
        world.ages = (age,)
        await world.sweep(replace="make")
    assert world.calls == [("replace", None)]
    assert len(world.events_named("machine.gone")) == 1


@however_stale
@with_lagging_listings
async def test_a_replace_that_failed_after_making_its_machine_is_not_run_again(world, runner, ages):
    world.add(2, **DELETED_ON_EVICTION)
    world.ages, world.record_lag, world.hook_statuses[Hook.REPLACE] = ages, 0, 1
    async with world.run_by(runner, replace="make") as wait:
        world.delete("vm0", CloudEventKind.EVICTED, Actor.PLATFORM)
        await wait(25 * MINUTE)
    assert world.calls == [("replace", None)]


@however_stale
@in_world(LaggingEc2)
async def test_a_terminated_machine_gets_one_successor(world, runner, ages):
    world.rent(3)
    world.ages = ages
    async with world.run_by(runner, ec2_fleet()) as wait:
        world.terminate("vm1")
        await wait(45 * MINUTE)
    assert world.live == ["vm0", "vm2", "vm3"]
    assert world.interruptions("vm1") == ["machine.evicted", "machine.gone"]
    assert world.interruptions("vm3") == []


@in_world(LaggingEc2)
async def test_a_machine_that_was_terminated_before_we_watched_is_not_adopted(world):
    world.rent(2)
    await world.list([])
    await sleep(MINUTE)
    world.terminate("vm1", StopCause.REQUESTED)
    await world.sweep(ec2_fleet(size=None, launch_template=None))
    world.ages = (MINUTE,)
    await world.sweep(ec2_fleet(size=None, launch_template=None))
    assert world.timeline("vm1") == []


@pytest.mark.slow
@pytest.mark.parametrize("ages", [(0,), (0, 3 * MINUTE)])
@with_lagging_listings
async def test_a_mass_eviction_costs_no_direct_read_per_machine(world, ages):
    world.add(4 * READS_PER_LISTING)
    world.ages, world.record_lag = ages, 0
    async with world.running_engine(mode="observe", interval="2m"):
        await sleep(2 * MINUTE + 10)
        for vm in world.vms.values():
            vm.set(power=Power.STOPPING)
    await world.sweep(mode="observe")
    for name in world.vms:
        world.evict(name)
    for _ in range(2):
        world.reads = 0
        await world.sweep(mode="observe")
        assert world.reads <= READS_PER_LISTING * (len(ages) - 1)
    assert len(world.events_named("machine.evicted")) == len(world.vms)


@pytest.mark.parametrize("since_last_start", [3 * MINUTE, HOUR])
@with_lagging_listings
async def test_an_evicted_machine_is_started_at_the_first_listing_that_shows_it(
    world, since_last_start
):
    vm = world.add()
    async with world.running_engine(interval="1m"):
        await world.order("move", "vm0")
        await sleep(since_last_start)
        listings = world.listings
        while world.listings == listings:
            await sleep(0.1)
        await sleep(58)
        world.evict("vm0")
        await sleep(5)
        assert vm.power is Power.STARTING


@with_lagging_listings
async def test_a_person_who_stops_a_fleet_just_after_up_is_waited_for(world):
    world.add(6)
    async with world.running_engine():
        for kind in ("down", "up"):
            await world.order(kind)
            await sleep(3 * MINUTE)
        world.calls.clear()
        for name in world.vms:
            world.switch_off(name)
        await sleep(HOUR)
    assert world.calls == []


@with_lagging_listings
async def test_an_earlier_start_time_is_not_followed_by_a_second_reboot(world):
    vm = world.add(started_at=now() - HOUR, can=frozenset({Action.REBOOT}))
    vm.silent, world.ages = True, (0, 2 * MINUTE)
    async with world.running_engine(mode="observe"):
        await sleep(15 * MINUTE)
        vm.set(started_at=now())
        await sleep(15 * MINUTE)
    assert world.interruptions() == ["machine.rebooted"]


@with_lagging_listings
async def test_a_group_that_the_config_drops_leaves_though_it_cannot_be_read(world):
    world.add()
    world.add(scope="closed")
    await world.sweep(resource_group=["rg", "closed"])
    world.failures["get"] = [CloudFailure(ErrorKind.DENIED, "AuthorizationFailed", "no role")] * 100
    await world.sweep()
    await world.sweep()
    assert [event["machine"] for event in world.events_named("machine.left")] == ["vm1"]

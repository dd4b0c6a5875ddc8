"""Listings that are minutes old, or now fresh and now old, while direct reads are fresh."""

from asyncio import sleep

import pytest

from fleetwatch.model.health import Symptom
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.trace import Actor, Happening
from fleetwatch.policy.staleness import READS_PER_LISTING
from tests.engine.fakes import DELETED_ON_EVICTION, LaggingMarket, LaggingSky, spot
from tests.support.virtual import BAD, HOUR, MINUTE, now, virtual_in

START, STOP = ("start", "vm0"), ("stop", "vm0")


virtual = virtual_in(LaggingSky)
AGES = {"old": (2 * MINUTE,), "very old": (6 * MINUTE,), "flipping": (0, 3 * MINUTE, 45, 0, 100)}


def however_stale(test):
    test = pytest.mark.parametrize("ages", AGES.values(), ids=AGES)(test)
    return pytest.mark.parametrize("runner", ["daemon", "sweeps"])(test)


@however_stale
@virtual
async def test_down_is_not_undone(sky, runner, ages):
    vm, sky.ages = sky.add(), ages
    async with sky.run_by(runner, restart="always") as wait:
        await sky.order("down", "vm0")
        await wait(20 * MINUTE)
    assert (sky.calls, vm.power) == ([STOP], Power.STOPPED)
    assert sky.interruptions() == []


@however_stale
@virtual
async def test_an_eviction_is_logged_once_and_started_once(sky, runner, ages):
    vm, sky.ages = sky.add(), ages
    async with sky.run_by(runner) as wait:
        sky.evict("vm0")
        await wait(20 * MINUTE)
    assert (sky.calls, vm.power) == ([START], Power.RUNNING)
    assert sky.interruptions() == ["machine.evicted"]


@however_stale
@virtual
async def test_a_move_leaves_no_false_interruption(sky, runner, ages):
    sky.add(gpu=BAD)
    sky.ages = ages
    async with sky.run_by(runner) as wait:
        await wait(20 * MINUTE)
    assert sky.calls == [STOP, START]
    assert sky.interruptions() == []


@pytest.mark.slow
@however_stale
@virtual
async def test_a_parked_machine_is_still_owed_its_start(sky, runner, ages):
    vm, sky.ages = sky.add(gpu=BAD), ages
    vm.next_gpus = [BAD] * 3
    async with sky.run_by(runner) as wait:
        await wait(40 * MINUTE)
        assert (len(sky.named("machine.parked")), vm.power) == (1, Power.STOPPED)
        await wait(45 * MINUTE)
    assert (sky.calls, vm.power) == ([STOP, START] * 4, Power.RUNNING)
    assert sky.interruptions() == []


@however_stale
@virtual
async def test_a_persons_stop_is_one_stop_and_stands(sky, runner, ages):
    vm, sky.ages = sky.add(spot=False), ages
    async with sky.run_by(runner) as wait:
        sky.switch_off("vm0")
        await wait(20 * MINUTE)
    assert (sky.interruptions(), vm.power) == (["machine.stopped"], Power.STOPPED)


@pytest.mark.parametrize("runner", ["daemon", "sweeps"])
@virtual
async def test_a_short_run_that_is_listed_only_after_its_end_is_no_eviction(sky, runner):
    sky.add()
    sky.record_lag = 0
    sky.switch_off("vm0")
    async with sky.run_by(runner) as wait:
        await wait(15 * MINUTE)
        sky.ages = (4 * MINUTE,)
        sky.switch_on("vm0")
        await wait(2 * MINUTE)
        sky.switch_off("vm0")
        await wait(15 * MINUTE)
    assert sky.calls == []


@pytest.mark.parametrize("runner", ["daemon", "sweeps"])
@virtual
async def test_up_starts_a_machine_that_is_still_listed_as_running(sky, runner):
    vm, sky.ages = sky.add(spot=False), (5 * MINUTE,)
    async with sky.run_by(runner) as wait:
        sky.switch_off("vm0")
        await sky.order("up", "vm0")
        await wait(3 * MINUTE)
    assert (sky.calls, vm.power) == ([START], Power.RUNNING)


@pytest.mark.parametrize("runner", ["daemon", "sweeps"])
@virtual
async def test_down_stops_a_machine_that_is_still_listed_as_off(sky, runner):
    vm, sky.ages = sky.add(), (5 * MINUTE,)
    sky.switch_off("vm0")
    async with sky.run_by(runner) as wait:
        sky.switch_on("vm0")
        await sky.order("down", "vm0")
        await wait(3 * MINUTE)
    assert (sky.calls, vm.power) == ([STOP], Power.STOPPED)


@pytest.mark.parametrize(
    ("name", "before", "after"),
    [
        ("tags", {}, {"fleetwatch": "hold"}),
        ("private_address", "127.0.0.1", "127.0.0.2"),
        ("symptoms", (Symptom("cloud.retirement", "so says the cloud"),), ()),
    ],
)
@pytest.mark.parametrize("runner", ["daemon", "sweeps"])
@virtual
async def test_a_listing_does_not_undo_what_a_direct_read_has_shown(
    sky, runner, name, before, after
):
    vm = sky.add(**{name: before})
    async with sky.run_by(runner) as wait:
        await wait(15 * MINUTE)
        sky.ages = (6 * MINUTE,)
        vm.set(**{name: after})
        await sky.order("up", "vm0")  # which has it read directly
        for _ in range(8):
            await wait(MINUTE)
            _, (record,) = await sky.store.load("tiles")
            assert getattr(record.machine, name) == after


@however_stale
@virtual
async def test_a_machine_that_has_left_the_fleet_leaves_once_and_is_not_touched(sky, runner, ages):
    vm, sky.ages = sky.add(tags={"role": "gpu"}), ages
    async with sky.run_by(runner, tags={"role": "gpu"}) as wait:
        vm.set(tags={})
        vm.gpu = BAD
        await wait(15 * MINUTE)
    assert (sky.interruptions(), sky.calls) == (["machine.left"], [])


@however_stale
@virtual
async def test_replace_runs_once_for_a_deleted_machine(sky, runner, ages):
    sky.add(2, **DELETED_ON_EVICTION)
    sky.ages, sky.record_lag = ages, 0
    async with sky.run_by(runner, replace="make") as wait:
        sky.delete("vm0", Happening.EVICTED, Actor.PLATFORM)
        await wait(45 * MINUTE)
    assert sky.calls == [("replace", None)]
    assert len(sky.named("machine.gone")) == 1


@virtual
async def test_one_stale_running_after_a_deletion_does_not_run_replace_again(sky):
    sky.add(2, **DELETED_ON_EVICTION)
    sky.record_lag = 0
    await sky.sweep(replace="make")
    await sleep(MINUTE)
    sky.delete("vm0", Happening.EVICTED, Actor.PLATFORM)
    for age in (0, 4 * MINUTE, 0, 0):
        sky.ages = (age,)
        await sky.sweep(replace="make")
    assert sky.calls == [("replace", None)]
    assert len(sky.named("machine.gone")) == 1


@however_stale
@virtual
async def test_a_replace_that_failed_after_making_its_machine_is_not_run_again(sky, runner, ages):
    sky.add(2, **DELETED_ON_EVICTION)
    sky.ages, sky.record_lag, sky.hook_statuses[Hook.REPLACE] = ages, 0, 1
    async with sky.run_by(runner, replace="make") as wait:
        sky.delete("vm0", Happening.EVICTED, Actor.PLATFORM)
        await wait(25 * MINUTE)
    assert sky.calls == [("replace", None)]


@however_stale
@virtual_in(LaggingMarket)
async def test_a_terminated_machine_gets_one_successor(sky, runner, ages):
    sky.rent(3)
    sky.ages = ages
    async with sky.run_by(runner, spot()) as wait:
        sky.terminate("vm1")
        await wait(45 * MINUTE)
    assert sky.live == ["vm0", "vm2", "vm3"]
    assert sky.interruptions("vm1") == ["machine.evicted", "machine.gone"]
    assert sky.interruptions("vm3") == []


@virtual_in(LaggingMarket)
async def test_a_machine_that_was_terminated_before_we_watched_is_not_adopted(sky):
    sky.rent(2)
    await sky.list([])
    await sleep(MINUTE)
    sky.terminate("vm1", StopCause.REQUESTED)
    await sky.sweep(spot(size=None, launch_template=None))
    sky.ages = (MINUTE,)
    await sky.sweep(spot(size=None, launch_template=None))
    assert sky.story("vm1") == []


@pytest.mark.slow
@pytest.mark.parametrize("ages", [(0,), (0, 3 * MINUTE)])
@virtual
async def test_a_mass_eviction_costs_no_direct_read_per_machine(sky, ages):
    sky.add(4 * READS_PER_LISTING)
    sky.ages, sky.record_lag = ages, 0
    async with sky.watched(mode="observe", interval="2m"):
        await sleep(2 * MINUTE + 10)
        for vm in sky.vms.values():
            vm.set(power=Power.STOPPING)
    await sky.sweep(mode="observe")
    for name in sky.vms:
        sky.evict(name)
    for _ in range(2):
        sky.reads = 0
        await sky.sweep(mode="observe")
        assert sky.reads <= READS_PER_LISTING * (len(ages) - 1)
    assert len(sky.named("machine.evicted")) == len(sky.vms)


@pytest.mark.parametrize("since_last_start", [3 * MINUTE, HOUR])
@virtual
async def test_an_evicted_machine_is_started_at_the_first_listing_that_shows_it(
    sky, since_last_start
):
    vm = sky.add()
    async with sky.watched(interval="1m"):
        await sky.order("move", "vm0")
        await sleep(since_last_start)
        listings = sky.listings
        while sky.listings == listings:
            await sleep(0.1)
        await sleep(58)
        sky.evict("vm0")
        await sleep(5)
        assert vm.power is Power.STARTING


@virtual
async def test_a_person_who_stops_a_fleet_just_after_up_is_waited_for(sky):
    sky.add(6)
    async with sky.watched():
        for kind in ("down", "up"):
            await sky.order(kind)
            await sleep(3 * MINUTE)
        sky.calls.clear()
        for name in sky.vms:
            sky.switch_off(name)
        await sleep(HOUR)
    assert sky.calls == []


@virtual
async def test_an_earlier_start_time_is_not_followed_by_a_second_reboot(sky):
    vm = sky.add(started_at=now() - HOUR, can=frozenset({Action.REBOOT}))
    vm.silent, sky.ages = True, (0, 2 * MINUTE)
    async with sky.watched(mode="observe"):
        await sleep(15 * MINUTE)
        vm.set(started_at=now())
        await sleep(15 * MINUTE)
    assert sky.interruptions() == ["machine.rebooted"]


@virtual
async def test_a_group_that_the_config_drops_leaves_though_it_cannot_be_read(sky):
    sky.add()
    sky.add(scope="closed")
    await sky.sweep(resource_group=["rg", "closed"])
    sky.troubles["get"] = [Failure(Trouble.DENIED, "AuthorizationFailed", "no role")] * 100
    await sky.sweep()
    await sky.sweep()
    assert [event["machine"] for event in sky.named("machine.left")] == ["vm1"]

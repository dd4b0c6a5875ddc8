"""Which machines that went off are started again."""

from asyncio import sleep

import pytest

from fleetwatch.model.machine import Power, StopCause
from tests.support.fake_world import HOUR, MINUTE, in_fake_world

START = [("start", "vm0")]


@pytest.mark.parametrize(
    ("restart", "spot", "cause", "starts"),
    [
        ("spot", True, StopCause.EVICTED, True),
        ("spot", True, None, True),
        ("spot", True, StopCause.REQUESTED, False),
        ("spot", False, None, False),
        ("evicted", True, StopCause.EVICTED, True),
        ("evicted", True, None, False),
        ("always", False, StopCause.REQUESTED, True),
        ("never", True, StopCause.EVICTED, False),
    ],
)
@in_fake_world
async def test_restart_says_what_is_started(world, restart, spot, cause, starts):
    world.add(spot=spot)
    world.record_lag = 0
    async with world.running_engine(restart=restart):
        world.switch_off("vm0", cause)
        await sleep(HOUR)
    assert world.calls == (START if starts else [])


@pytest.mark.parametrize(("cause", "calls"), [(None, []), (StopCause.EVICTED, START)])
@in_fake_world
async def test_a_machine_never_seen_running_needs_a_record_of_eviction(world, cause, calls):
    world.add()
    world.switch_off("vm0", cause)
    await sleep(HOUR)
    assert (await world.sweep()).exit_code == 0
    assert world.calls == calls


@in_fake_world
async def test_having_seen_it_running_last_week_proves_nothing(world):
    world.add()
    await world.sweep()
    world.switch_off("vm0", None)
    await sleep(7 * 24 * HOUR)
    await world.sweep()
    assert world.calls == []


@in_fake_world
async def test_the_record_of_an_earlier_stop_does_not_explain_this_one(world):
    world.add()
    world.switch_off("vm0")
    await sleep(HOUR)
    world.switch_on("vm0")
    async with world.running_engine():
        world.evict("vm0")
        await sleep(2 * MINUTE)
    assert world.calls == START


@pytest.mark.parametrize(("cause", "started"), [(StopCause.REQUESTED, 0), (StopCause.EVICTED, 10)])
@in_fake_world
async def test_when_many_go_off_together_the_records_decide(world, cause, started):
    world.add(10)
    async with world.running_engine():
        for name in world.vms:
            world.switch_off(name, cause)
        await sleep(4 * MINUTE)
        assert world.calls == []
        await sleep(HOUR)
    assert len(world.calls) == started


@in_fake_world
async def test_the_wait_for_records_ends_after_twenty_minutes(world):
    world.add(3)
    async with world.running_engine():
        for name in world.vms:
            world.switch_off(name, None)
        await sleep(19 * MINUTE)
        assert world.calls == []
        await sleep(3 * MINUTE)
    assert len(world.calls) == 3


@pytest.mark.slow
@in_fake_world
async def test_no_capacity_is_retried_without_end_and_logged_once(world):
    vm = world.add()
    world.capacity = False
    async with world.running_engine():
        world.evict("vm0")
        await sleep(5 * HOUR)
        assert 55 <= len(world.calls) <= 75  # every 4 to 5 minutes, and the call's own time
        world.capacity = True
        await sleep(7 * MINUTE)
    assert vm.power is Power.RUNNING
    assert [step for step in world.timeline("vm0") if step.startswith("action")] == [
        f"action.{step} start" for step in ("planned", "started", "failed", "succeeded")
    ]


@in_fake_world
async def test_a_persons_stop_cancels_the_retries(world):
    vm = world.add()
    world.capacity = False
    async with world.running_engine():
        world.evict("vm0")
        await sleep(HOUR)
        world.switch_off("vm0")
        await sleep(15 * MINUTE)
        world.capacity = True
        await sleep(HOUR)
    assert vm.power is Power.STOPPED
    assert world.timeline("vm0")[-1] == "repair.cancelled"


@in_fake_world
async def test_an_unknown_power_state_is_not_a_stop(world):
    vm = world.add()
    async with world.running_engine(restart="always") as engine:
        vm.set(power=Power.UNKNOWN)
        await sleep(HOUR)
        assert (await engine.outcome()).exit_code == 1
        vm.set(power=Power.RUNNING)
        await sleep(MINUTE)
    assert world.calls == world.events == []

from asyncio import sleep

import pytest

from fleetwatch.model.machine import Power, StopCause
from tests.support.virtual import HOUR, MINUTE, virtual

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
@virtual
async def test_restart_says_what_is_started(sky, restart, spot, cause, starts):
    sky.add(spot=spot)
    sky.record_lag = 0
    async with sky.watched(restart=restart):
        sky.switch_off("vm0", cause)
        await sleep(HOUR)
    assert sky.calls == (START if starts else [])


@pytest.mark.parametrize(("cause", "calls"), [(None, []), (StopCause.EVICTED, START)])
@virtual
async def test_a_machine_never_seen_running_needs_a_record_of_eviction(sky, cause, calls):
    sky.add()
    sky.switch_off("vm0", cause)
    await sleep(HOUR)
    assert (await sky.sweep()).exit_code == 0
    assert sky.calls == calls


@virtual
async def test_having_seen_it_running_last_week_proves_nothing(sky):
    sky.add()
    await sky.sweep()
    sky.switch_off("vm0", None)
    await sleep(7 * 24 * HOUR)
    await sky.sweep()
    assert sky.calls == []


@virtual
async def test_the_record_of_an_earlier_stop_does_not_explain_this_one(sky):
    sky.add()
    sky.switch_off("vm0")
    await sleep(HOUR)
    sky.switch_on("vm0")
    async with sky.watched():
        sky.evict("vm0")
        await sleep(2 * MINUTE)
    assert sky.calls == START


@pytest.mark.parametrize(("cause", "started"), [(StopCause.REQUESTED, 0), (StopCause.EVICTED, 10)])
@virtual
async def test_when_many_go_off_together_the_records_decide(sky, cause, started):
    sky.add(10)
    async with sky.watched():
        for name in sky.vms:
            sky.switch_off(name, cause)
        await sleep(4 * MINUTE)
        assert sky.calls == []
        await sleep(HOUR)
    assert len(sky.calls) == started


@virtual
async def test_the_wait_for_records_ends_after_twenty_minutes(sky):
    sky.add(3)
    async with sky.watched():
        for name in sky.vms:
            sky.switch_off(name, None)
        await sleep(19 * MINUTE)
        assert sky.calls == []
        await sleep(3 * MINUTE)
    assert len(sky.calls) == 3


@pytest.mark.slow
@virtual
async def test_no_capacity_is_retried_without_end_and_logged_once(sky):
    vm = sky.add()
    sky.capacity = False
    async with sky.watched():
        sky.evict("vm0")
        await sleep(5 * HOUR)
        assert 55 <= len(sky.calls) <= 75  # every 4 to 5 minutes, and the call's own time
        sky.capacity = True
        await sleep(7 * MINUTE)
    assert vm.power is Power.RUNNING
    assert [step for step in sky.story("vm0") if step.startswith("action")] == [
        f"action.{step} start" for step in ("planned", "started", "failed", "succeeded")
    ]


@virtual
async def test_a_persons_stop_cancels_the_retries(sky):
    vm = sky.add()
    sky.capacity = False
    async with sky.watched():
        sky.evict("vm0")
        await sleep(HOUR)
        sky.switch_off("vm0")
        await sleep(15 * MINUTE)
        sky.capacity = True
        await sleep(HOUR)
    assert vm.power is Power.STOPPED
    assert sky.story("vm0")[-1] == "repair.cancelled"


@virtual
async def test_an_unknown_power_state_is_not_a_stop(sky):
    vm = sky.add()
    async with sky.watched(restart="always") as engine:
        vm.set(power=Power.UNKNOWN)
        await sleep(HOUR)
        assert (await engine.outcome()).exit_code == 1
        vm.set(power=Power.RUNNING)
        await sleep(MINUTE)
    assert sky.calls == sky.events == []

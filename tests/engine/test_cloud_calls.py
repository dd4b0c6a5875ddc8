"""Calls to the cloud that hang, fail, are refused, lose their answers or land late."""

from asyncio import sleep

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import Action, Power, StopCause
from tests.support.fake_world import (
    BAD,
    BROKEN,
    HOUR,
    MINUTE,
    in_fake_world,
)

MOVE = [("stop", "vm0"), ("start", "vm0")]
TIMEOUT = CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer")
DENIED = CloudFailure(ErrorKind.DENIED, "AuthorizationFailed", "no right")


@pytest.mark.slow
@in_fake_world
async def test_a_machine_that_is_stuck_stopping_is_forced_ever_more_seldom(world):
    vm = world.add(gpu=BROKEN)
    world.stop_takes = 100 * HOUR
    async with world.running_engine():
        await sleep(6 * HOUR)
        assert len(world.called("stop")) == 8
        world.stop_takes = 40
        await sleep(HOUR)
    assert vm.power is Power.RUNNING


@in_fake_world
async def test_a_stop_that_hangs_is_forced(world):
    world.add(gpu=BAD).stop_hangs = True
    assert (await world.sweep()).exit_code == 0
    forced = [event["evidence"].get("forced") for event in world.events_named("action.started")]
    assert forced == [None, True, None]


@in_fake_world
async def test_a_stop_that_lands_after_we_gave_up_is_still_owed_a_start(world):
    vm = world.add(gpu=BAD, spot=False)
    world.failures[Action.STOP] = [CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer")] * 9
    async with world.running_engine():
        while not world.events_named("repair.failed"):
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
        while "action.succeeded start" not in world.timeline("vm0"):
            await sleep(1)
        vm.set(power=Power.STOPPED)
        await sleep(HOUR)
    assert world.calls == [*MOVE, ("start", "vm0")]


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ErrorKind.DENIED, ErrorKind.PROTECTED, ErrorKind.CREDENTIALS])
@in_fake_world
async def test_a_lasting_refusal_is_one_event_and_recovers_by_itself(world, kind):
    world.add(gpu=BAD)
    world.failures[Action.STOP] = [CloudFailure(kind, "No", "refused")] * 8
    async with world.running_engine():
        await sleep(10 * HOUR)
    assert (world.calls, len(world.events_named("action.failed"))) == (MOVE, 1)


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
async def test_a_start_that_hangs_is_made_again(world):
    vm = world.add(gpu=BAD)
    world.start_takes = 100 * HOUR
    async with world.running_engine():
        await sleep(10 * MINUTE)
        world.start_takes = 30
        await sleep(30 * MINUTE)
    assert vm.power is Power.RUNNING


@pytest.mark.parametrize("action", [Action.STOP, Action.START])
@in_fake_world
async def test_a_call_whose_answer_is_lost_is_not_repeated(world, action):
    world.add(gpu=BAD)
    world.lost_answers = {action}
    assert (await world.sweep()).exit_code == 0
    assert world.calls == MOVE


@pytest.mark.parametrize("action", [Action.STOP, Action.START])
@pytest.mark.parametrize(
    "failure", [TIMEOUT, CloudFailure(ErrorKind.THROTTLED, "429", "slow down", 90)]
)
@in_fake_world
async def test_a_call_that_never_arrived_is_made_again(world, action, failure):
    world.add(gpu=BAD)
    world.failures[action] = [failure]
    assert (await world.sweep()).exit_code == 0
    assert world.calls == MOVE


@in_fake_world
async def test_a_refused_stop_spends_no_budget_and_owes_no_start(world):
    world.add(gpu=BAD)
    world.failures[Action.STOP] = [DENIED] * 5
    for _ in range(5):
        outcome = await world.sweep()
        assert "no right" in outcome.machines[0].note
        assert outcome.machines[0].record.repair is None
    assert (await world.sweep()).exit_code == 0


@pytest.mark.parametrize(
    ("minutes", "actor", "lag", "is_undone"),
    [
        (15, Actor.CALLER, 0, True),
        (30, Actor.CALLER, 0, False),  # on EC2, where no record names anybody
        (30, Actor.PERSON, 5, False),
        (5, Actor.PERSON, 0, False),
        (90, Actor.FLEETWATCH, 5, True),  # from a replica that slept so long
    ],
)
@in_fake_world
async def test_a_stop_is_ours_only_for_a_while_or_by_name(world, minutes, actor, lag, is_undone):
    vm = world.add(gpu=BAD, spot=False)
    world.failures[Action.STOP] = [CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer")]
    world.record_lag = lag * MINUTE
    async with world.running_engine():
        await sleep(minutes * MINUTE)
        assert world.events_named("repair.succeeded")
        vm.set(power=Power.STOPPED)
        world._record(vm, StopCause.REQUESTED, actor)
        await sleep(HOUR)
    assert (vm.power is Power.RUNNING) is is_undone

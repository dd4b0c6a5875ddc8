"""A stop that got no answer may land after its move. A person's must not be taken for it."""

from asyncio import sleep

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import Action, Power, StopCause
from tests.support.fake_world import BAD, HOUR, MINUTE, in_fake_world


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
        assert world.named("repair.succeeded")
        vm.set(power=Power.STOPPED)
        world._record(vm, StopCause.REQUESTED, actor)
        await sleep(HOUR)
    assert (vm.power is Power.RUNNING) is is_undone

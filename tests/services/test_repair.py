"""An order given and followed on the virtual clock."""

import asyncio
from random import Random

import pytest

from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.machine import Power
from fleetwatch.model.orders import OrderKind
from fleetwatch.services import arguments
from fleetwatch.services.repair import MachineOrder
from tests.support.fake_world import HOUR, fleet, in_fake_world


async def order(world, kind, name, *, timeout=HOUR, on_event=lambda _: None, listen=asyncio.Event):
    _, records = await world.store.load("tiles")
    deps = Dependencies(
        world.store, lambda _: world, world, world, world.clock, Random(0), kind, lambda _: None
    )
    given = MachineOrder(kind, arguments.targets_among([name], {"tiles": records}), [fleet()], deps)
    return await given.run(timeout, listen, on_event)


@in_fake_world
async def test_with_no_daemon_it_carries_the_order_out_itself(world):
    world.add(3)
    await world.sweep()
    told = []
    result = await order(world, OrderKind.MOVE, "vm1", on_event=told.append)
    assert world.calls == [("stop", "vm1"), ("start", "vm1")]
    assert result.summary == "Done for 1 machine."
    assert result.exit_code is ExitCode.OK
    assert told == result.events
    assert told[0]["event"] == "order.given"


@in_fake_world
async def test_it_follows_a_daemon_through_a_whole_fleet(world):
    world.add(3)
    async with world.running_engine():
        result = await order(world, OrderKind.DOWN, "tiles")
    assert {vm.power for vm in world.vms.values()} == {Power.STOPPED}
    assert result.summary == "Done for 3 machines."


@in_fake_world
async def test_an_order_outlives_the_timeout(world):
    vm = world.add()
    await world.sweep()
    result = await order(world, OrderKind.MOVE, "vm0", timeout=10)
    assert result.exit_code is ExitCode.ATTENTION
    assert "will carry out the rest of the order" in result.summary
    await world.sweep()
    assert vm.hosts == 2


@in_fake_world
async def test_a_fleet_that_cannot_be_listed_ends_the_following(world):
    world.add()
    world.failures["list"].append(
        CloudFailure(ErrorKind.DENIED, "AuthorizationFailed", "no rights")
    )
    result = await order(world, OrderKind.DOWN, "tiles")
    assert result.exit_code is ExitCode.UNREACHABLE
    assert result.notes == ["The fleet cannot be listed: no rights"]


@in_fake_world
async def test_the_result_names_a_hold_as_status_does(world):
    world.add()
    await world.sweep()
    await world.hold("vm0")
    result = await order(world, OrderKind.MOVE, "vm0")
    (machine,) = result.subjects["machines"]
    assert machine["note"].endswith("holds it")


@in_fake_world
async def test_ctrl_c_is_caught_only_once_the_order_is_stored(world):
    """Until then it must end the command, and leave no order behind."""
    world.add(1)
    await world.sweep()

    def listen():
        raise LookupError  # so that nothing is stored afterwards

    with pytest.raises(LookupError):
        await order(world, OrderKind.DOWN, "vm0", listen=listen)
    assert (await world.store.events_after(0))[-1]["event"] == "order.given"

"""An order given and followed on the virtual clock."""

import asyncio
from random import Random

from fleetwatch.engine.world import World
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.machine import Power
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.orders import OrderKind
from fleetwatch.services import targets
from fleetwatch.services.orders import MachineOrder
from tests.support.virtual import HOUR, fleet, virtual


async def order(sky, kind, name, *, timeout=HOUR, on_event=lambda _: None):
    _, records = await sky.store.load("tiles")
    world = World(sky.store, lambda _: sky, sky, sky, sky.clock, Random(0), kind, lambda _: None)
    given = MachineOrder(kind, targets.among([name], {"tiles": records}), [fleet()], world)
    return await given.run(timeout, asyncio.Event(), on_event)


@virtual
async def test_with_no_daemon_it_carries_the_order_out_itself(sky):
    sky.add(3)
    await sky.sweep()
    told = []
    result = await order(sky, OrderKind.MOVE, "vm1", on_event=told.append)
    assert sky.calls == [("stop", "vm1"), ("start", "vm1")]
    assert result.summary == "Done for 1 machine."
    assert result.exit_code is ExitCode.OK
    assert told == result.events
    assert told[0]["event"] == "order.given"


@virtual
async def test_it_follows_a_daemon_through_a_whole_fleet(sky):
    sky.add(3)
    async with sky.watched():
        result = await order(sky, OrderKind.DOWN, "tiles")
    assert {vm.power for vm in sky.vms.values()} == {Power.STOPPED}
    assert result.summary == "Done for 3 machines."


@virtual
async def test_an_order_outlives_the_timeout(sky):
    vm = sky.add()
    await sky.sweep()
    result = await order(sky, OrderKind.MOVE, "vm0", timeout=10)
    assert result.exit_code is ExitCode.ATTENTION
    assert "The rest of the order stands" in result.summary
    await sky.sweep()
    assert vm.hosts == 2


@virtual
async def test_a_fleet_that_cannot_be_listed_ends_the_following(sky):
    sky.add()
    sky.troubles["list"].append(Failure(Trouble.DENIED, "AuthorizationFailed", "no rights"))
    result = await order(sky, OrderKind.DOWN, "tiles")
    assert result.exit_code is ExitCode.UNREACHABLE
    assert result.notes == ["The fleet cannot be listed: no rights"]


@virtual
async def test_the_result_names_a_hold_as_status_does(sky):
    sky.add()
    await sky.sweep()
    await sky.hold("vm0")
    result = await order(sky, OrderKind.MOVE, "vm0")
    (machine,) = result.subjects["machines"]
    assert machine["note"].endswith("holds it")

"""What the tests of every cloud share."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import pytest

from fleetwatch import clouds
from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure, OperationProgress
from fleetwatch.model.machine import Action, Power
from tests.support.waiting import until

DOCS = Path(__file__).parents[2] / "docs"
SUBSCRIPTION = "00000000-0000-0000-0000-000000000000"
SECRET = "a-secret-for-tests"
PUBLIC = {"address": "public"}


@dataclass
class Watched:
    """A fleet, and a client of its account."""

    cloud: Cloud
    fleet: Fleet

    async def listing(self):
        return (await self.cloud.list([self.fleet]))[self.fleet.name]

    async def machines(self):
        listing = await self.listing()
        assert not isinstance(listing, CloudFailure), listing
        return {machine.name: machine for machine in listing}

    async def only(self):
        [machine] = (await self.machines()).values()
        return machine


async def failure_of(call):
    with pytest.raises(CloudError) as raised:
        await call
    return raised.value.failure


async def calls_of_a_listing(lab, watched):
    before = len(lab.calls)
    await watched.machines()
    return Counter(call.name for call in lab.calls[before:] if call.name != "health")


async def end_of(cloud, token):
    """Poll an operation until it ends."""

    async def ended():
        operation = await cloud.poll(token)
        return operation.progress is not OperationProgress.RUNNING and operation

    return await until(ended)


async def carry_out(cloud, action, machine, force=False):
    """Begin an action, and return the machine once the action has taken effect."""
    if token := await cloud.begin(action, machine, force=force):
        assert (await end_of(cloud, token)).progress is OperationProgress.SUCCEEDED

    async def arrived():
        now = await cloud.get(machine)
        return now.power is (Power.STOPPED if action is Action.STOP else Power.RUNNING) and now

    return await until(arrived)


async def granted_rights(watched):
    """By name, whether each right is granted, of those that every possible action needs."""
    fleet, machines = watched.fleet, list((await watched.machines()).values())
    actions = {
        action: [machine for machine in machines if action in machine.can | machine.can_at_a_loss]
        for action in Action
    }
    rights = await clouds.provider_of(fleet).rights(fleet, machines, actions)
    return {right.name: right.granted for right in rights}

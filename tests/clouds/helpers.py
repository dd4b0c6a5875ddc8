from dataclasses import dataclass

import pytest

from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure

SUBSCRIPTION = "00000000-0000-0000-0000-000000000000"
SECRET = "a-secret-for-tests"


@dataclass
class Watched:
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

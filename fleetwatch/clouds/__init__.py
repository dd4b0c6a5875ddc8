"""One adapter per cloud. An SDK is imported only when a fleet uses it."""

from collections.abc import Sequence
from importlib import import_module

from fleetwatch.clouds.protocol import Cloud, CloudError
from fleetwatch.clouds.static import StaticHosts
from fleetwatch.config.fleets.static import StaticFleet
from fleetwatch.config.settings import Fleet
from fleetwatch.model.machine import Machine
from fleetwatch.model.operation import Failure
from fleetwatch.shell.runner import Runner

_ADAPTERS = {
    "azure": "fleetwatch.clouds.azure",
    "azure-batch": "fleetwatch.clouds.batch",
    "ec2": "fleetwatch.clouds.ec2",
}


def connect(fleet: Fleet, runner: Runner | None = None) -> Cloud:
    """A client for the fleet's account. Nothing is sent, and nothing fails, until it is used."""
    if isinstance(fleet, StaticFleet):
        return StaticHosts(fleet, runner or Runner())
    cloud: Cloud = import_module(_ADAPTERS[fleet.cloud]).connect(fleet)
    return cloud


async def list_once(fleet: Fleet) -> Sequence[Machine]:
    """With a client of its own. Raises CloudError."""
    cloud = connect(fleet)
    try:
        listing = (await cloud.list([fleet]))[fleet.name]
    finally:
        await cloud.close()
    if isinstance(listing, Failure):
        raise CloudError(listing)
    return listing

"""The registry of providers. The rest of fleetwatch reaches a cloud only through it.

A new cloud is a `Provider` (see provider.py) and its line in `_BUILT_IN`. Another package can add
one by naming it under the entry point group `fleetwatch.providers`.

Each cloud's package uses the same file name for the same job, where it needs that file:

    provider.py      its `Provider`; imports no SDK
    fleet.py         its config keys, and which machines a fleet selects; imports no SDK
    cloud.py         its `Cloud`, which the engine calls
    client.py        requests, their rate limits, and what each error means
    listing.py       reading all of a fleet's machines
    machines.py      parsing one machine, and which actions are safe on it
    stops.py         why a machine is off: evicted, or stopped by someone
    cloud_events.py  what happened to machines, and who did it
    setup.py         the reads behind `init` and `doctor`: discovery and rights
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleetwatch.clouds.azure.provider import AZURE
from fleetwatch.clouds.batch.provider import BATCH
from fleetwatch.clouds.ec2.provider import EC2
from fleetwatch.clouds.protocol import Cloud
from fleetwatch.clouds.provider import Provider
from fleetwatch.clouds.static import STATIC
from fleetwatch.config.load import load
from fleetwatch.config.settings import Config, Fleet
from fleetwatch.model.machine import Machine

if TYPE_CHECKING:
    from fleetwatch.shell.runner import CommandRunner

_BUILT_IN: tuple[Provider[Any], ...] = (AZURE, EC2, STATIC, BATCH)


@cache
def providers() -> Mapping[str, Provider[Any]]:
    """All providers, keyed by the name that a fleet gives as its `cloud`."""
    found = {provider.name: provider for provider in _BUILT_IN}
    for entry in entry_points(group="fleetwatch.providers"):
        try:
            provider = entry.load()
            if provider.name in found:
                raise ValueError(f'there is already a cloud named "{provider.name}"')
            found[provider.name] = provider
        except Exception as error:  # another package's fault must not stop the other fleets
            logging.getLogger("fleetwatch").warning(
                "the provider %s is left out: %s. Fix or uninstall its package.",
                entry.value,
                error,
            )
    return found


def provider_of(fleet: Fleet) -> Provider[Any]:
    return providers()[fleet.cloud]


def is_in_a_cloud(machine: Machine) -> bool:
    """False for a static host, which is only an address that the user has typed."""
    provider = providers().get(machine.cloud)
    return provider is None or provider.fleet_class.has_cloud


def load_config(path: Path, check_key: Callable[[Path], None] = lambda path: None) -> Config:
    """Read a config whose fleets may be of any provider. Raises ConfigError."""
    fleet_classes = {name: provider.fleet_class for name, provider in providers().items()}
    return load(path, fleet_classes, check_key)


def connect(fleet: Fleet, runner: CommandRunner | None = None) -> Cloud:
    return provider_of(fleet).connect(fleet, runner)


async def list_once(fleet: Fleet) -> Sequence[Machine]:
    return await provider_of(fleet).list_once(fleet)

"""A whole provider in one file. Its cloud is a lab, reached through the lab's control socket."""

from collections.abc import Hashable
from pathlib import Path
from typing import Literal

from fleetwatch.clouds.protocol import cloud_error
from fleetwatch.clouds.provider import (
    DiscoveredMachine,
    Discovery,
    InitOption,
    MachineGroup,
    Place,
    Provider,
    trial_fleet,
)
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action, Machine, Power


class TinyFleet(Fleet):
    has_audit_log = False

    cloud: Literal["tiny"]
    site: str

    @property
    def account(self) -> Hashable:
        return (self.cloud, self.site)

    def selects(self, machine):
        return machine.scope == self.site


class TinyCloud:
    def __init__(self, site):
        self._site = site

    async def list(self, fleets):
        machines = await self._machines()
        return {fleet.name: machines for fleet in fleets}

    async def get(self, machine):
        return next((found for found in await self._machines() if found.id == machine.id), None)

    async def begin(self, action, machine, *, force=False):
        await self._call(action, machine.name)

    async def poll(self, token):
        raise AssertionError("begin gives no token")

    async def cloud_events(self, fleet, since):
        return ()

    async def close(self):
        pass

    async def _machines(self):
        _heading, *rows = (await self._call("list")).splitlines()
        return [
            Machine(
                id=f"tiny:{name}",
                name=name,
                cloud="tiny",
                ref=name,
                power=Power(power),
                scope=self._site,
                has_gpu=True,
                private_address=address,
                can=frozenset({Action.STOP, Action.START}),
            )
            for name, _, power, *_, address in map(str.split, rows)
        ]

    async def _call(self, *words):
        from fleetwatch.lab.model import LabError
        from fleetwatch.lab.playground import give_order

        try:
            return await give_order(Path(self._site), *words)
        except LabError as refusal:
            raise cloud_error(ErrorKind.REFUSED, "Refused", str(refusal)) from None


class TinyDiscovery(Discovery):
    options = (InitOption("--site", "site", "FOLDER", "A Tiny site.", is_required=True),)
    selector_keys = ("site",)

    async def places(self, keys, ask):
        return [Place("the site", keys)]

    async def find(self, keys):
        return [
            DiscoveredMachine(machine)
            for machine in await TINY.list_once(trial_fleet(TinyFleet, keys))
        ]

    def groups(self, place):
        return [MachineGroup("workers", place.found)]


class TinyProvider(Provider[TinyFleet]):
    name = "tiny"
    title = "Tiny"
    fleet_class = TinyFleet
    discovery = TinyDiscovery()

    def connect(self, fleet, runner=None):
        return TinyCloud(fleet.site)


class ProviderWithoutDiscovery(TinyProvider):
    discovery = None


TINY = TinyProvider()
WITHOUT_DISCOVERY = ProviderWithoutDiscovery()

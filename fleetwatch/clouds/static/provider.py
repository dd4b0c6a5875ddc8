"""A list of hosts as a provider."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fleetwatch.clouds.discovery import (
    Ask,
    Discovery,
    Found,
    Group,
    InitOption,
    Keys,
    Place,
    trial_fleet,
)
from fleetwatch.clouds.protocol import Cloud
from fleetwatch.clouds.provider import Actions, Provider, Right
from fleetwatch.clouds.static.fleet import StaticFleet
from fleetwatch.model.machine import Machine

if TYPE_CHECKING:
    from fleetwatch.shell.runner import Runner


class StaticDiscovery(Discovery):
    """Makes one fleet of the hosts that were typed."""

    options = (
        InitOption(
            "--host",
            "hosts",
            "HOST",
            "A host in no cloud, or a range: gpu[01-16].",
            repeats=True,
            is_required=True,
        ),
    )
    selector_keys = ("hosts",)
    suggests_all = True

    async def places(self, keys: Keys, ask: Ask) -> list[Place]:
        return [Place("the hosts", keys)]

    async def find(self, keys: Keys) -> list[Found]:
        return [Found(host) for host in await STATIC.list_once(trial_fleet(StaticFleet, keys))]

    def groups(self, place: Place) -> list[Group]:
        return [Group("hosts", place.found)]


class StaticProvider(Provider[StaticFleet]):
    name = "static"
    title = "static hosts"
    fleet_class = StaticFleet
    discovery = StaticDiscovery()

    def connect(self, fleet: StaticFleet, runner: Runner | None = None) -> Cloud:
        from fleetwatch.clouds.static.cloud import StaticHosts
        from fleetwatch.shell.runner import Runner

        return StaticHosts(fleet, runner or Runner())

    async def rights(
        self, fleet: StaticFleet, machines: Sequence[Machine], actions: Actions
    ) -> list[Right]:
        return []

    async def move_cost(self, fleet: StaticFleet, machines: Sequence[Machine]) -> str:
        return "wipes whatever your move command wipes"

    def hint_to_allow_move(self, fleet: StaticFleet, machine: Machine) -> str:
        return "give the fleet reboot and move commands"


STATIC = StaticProvider()

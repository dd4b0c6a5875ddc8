"""A fleet of hosts from a list."""

from collections.abc import Hashable
from functools import cached_property
from typing import Literal

from fleetwatch.config.hosts import Hosts
from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import (
    Text,
)
from fleetwatch.model.machine import Machine


class StaticFleet(Fleet):
    has_cloud = False
    has_records = False

    cloud: Literal["static"]
    hosts: Hosts
    reboot: Text | None = None
    move: Text | None = None

    @property
    def account(self) -> Hashable:
        return (self.cloud, self.name)  # its commands are its own

    @property
    def acts_by_command(self) -> bool:
        return bool(self.reboot or self.move)

    @cached_property
    def hosts_by_id(self) -> dict[str, str]:
        # One address can stand for several machines, each behind its own port.
        port = f"/{self.ssh.port}" if self.ssh.port not in (None, 22) else ""
        return {f"static:{host}{port}": host for host in self.hosts}

    def selects(self, machine: Machine) -> bool:
        return machine.id in self.hosts_by_id

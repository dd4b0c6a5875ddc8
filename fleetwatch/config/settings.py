"""Every setting, with its type and default. config.example.toml explains each one."""

from collections.abc import Hashable
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, StrictBool, StrictInt, StrictStr, model_validator

from fleetwatch.config.hosts import Hosts
from fleetwatch.config.overrides import Overrides
from fleetwatch.config.probes import Probing
from fleetwatch.config.queue import Queue
from fleetwatch.config.table import Table
from fleetwatch.config.values import (
    BaseUrl,
    Duration,
    KeyFile,
    LocalPath,
    Network,
    OneOrMore,
    ReadableFile,
    Text,
    matching,
)
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Machine

FleetName = Annotated[
    Text, matching(r"\w[\w .-]{0,62}", "must be up to 63 letters, digits, spaces or . _ -")
]
Subscription = Annotated[
    Text, matching(r"[\w-]+", "is not a subscription id; `az account show --query id` prints it")
]
ResourceGroup = Annotated[Text, matching(r"[\w.()-]+", "is not the name of a resource group")]
Region = Annotated[
    Text, matching(r"[a-z]+(-[a-z]+)+-\d+", 'is not a region; write one such as "us-east-1"')
]


class Ssh(Table):
    user: Text | None = None
    key: KeyFile | None = None
    port: Annotated[StrictInt, Field(ge=1, le=65535)] | None = None
    address: Literal["private", "public"] = "private"
    allowed_networks: Annotated[tuple[Network, ...], OneOrMore] = ()
    connect_timeout: Duration = 10
    probe_timeout: Duration = 30

    def address_of(self, machine: Machine) -> str | None:
        return machine.public_address if self.address == "public" else machine.private_address


class Inherited(Table):
    """What the top of the file sets for every fleet, and a fleet may override."""

    interval: Duration = 30
    boot_grace: Duration = 300
    ssh: Ssh = Ssh()
    rules: Overrides = Field(default_factory=dict)


class Fleet(Inherited, Probing):
    name: FleetName
    cloud: str
    mode: Literal["observe", "repair"] = "observe"
    restart: Literal["spot", "evicted", "always", "never"] = "spot"
    ecc: Literal["default", "strict"] = "default"
    queue: Queue | None = None
    drain: Text | None = None
    ready: Text | None = None
    restart_if: Text | None = None
    on_event: Text | None = None
    on_event_for: Annotated[tuple[Text, ...], OneOrMore] = ("*",)
    hook_timeout: Duration = 60

    def command_for(self, hook: Hook) -> str | None:
        command: str | None = getattr(self, hook)
        return command

    @property
    def account(self) -> Hashable:
        """Fleets with equal accounts share one client and one lister."""
        return self.cloud

    def selects(self, machine: Machine) -> bool:
        raise NotImplementedError

    def may_overlap(self, other: "Fleet") -> bool:
        return self.cloud == other.cloud


class CloudFleet(Fleet):
    selectors: ClassVar[tuple[str, ...]] = ("names", "tags")

    names: Annotated[tuple[Text, ...], OneOrMore] = ()
    tags: dict[str, StrictStr] = Field(default_factory=dict)
    all: StrictBool = False
    endpoint_url: BaseUrl | None = None
    ca_file: ReadableFile | None = None

    @model_validator(mode="after")
    def _has_a_selector(self) -> Self:
        if not self.all and not any(getattr(self, key) for key in self.selectors):
            raise ValueError(
                f"has no selector; add {' or '.join(self.selectors)}, "
                "or say all = true to take every machine in the account"
            )
        return self

    def may_overlap(self, other: Fleet) -> bool:
        return (
            isinstance(other, CloudFleet)
            and self.cloud == other.cloud
            and self.endpoint_url == other.endpoint_url
        )


class AzureFleet(CloudFleet):
    selectors = ("resource_group", "names", "tags")

    cloud: Literal["azure"]
    subscription: Subscription
    resource_group: Annotated[tuple[ResourceGroup, ...], OneOrMore] = ()

    @property
    def account(self) -> Hashable:
        return (self.cloud, self.endpoint_url, self.ca_file, self.subscription.lower())

    def selects(self, machine: Machine) -> bool:
        # Azure ignores case in names and tag keys, but not in tag values.
        groups = [group.lower() for group in self.resource_group]
        name = machine.name.lower()
        tags = {key.lower(): value for key, value in machine.tags.items()}
        return (
            machine.ref.lower().startswith(f"/subscriptions/{self.subscription.lower()}/")
            and (not groups or machine.scope in groups)
            and (not self.names or any(fnmatchcase(name, each.lower()) for each in self.names))
            and all(tags.get(key.lower()) == value for key, value in self.tags.items())
        )


class Ec2Fleet(CloudFleet):
    cloud: Literal["ec2"]
    region: Annotated[tuple[Region, ...], OneOrMore]

    @property
    def account(self) -> Hashable:
        return (self.cloud, self.endpoint_url, self.ca_file, frozenset(self.region))

    def selects(self, machine: Machine) -> bool:
        return (
            machine.scope in self.region
            and (not self.names or any(fnmatchcase(machine.name, each) for each in self.names))
            and all(machine.tags.get(key) == value for key, value in self.tags.items())
        )


class StaticFleet(Fleet):
    cloud: Literal["static"]
    hosts: Hosts

    @cached_property
    def hosts_by_id(self) -> dict[str, str]:
        # One address can stand for several machines, each behind its own port.
        port = f"/{self.ssh.port}" if self.ssh.port not in (None, 22) else ""
        return {f"static:{host}{port}": host for host in self.hosts}

    def selects(self, machine: Machine) -> bool:
        return machine.id in self.hosts_by_id


FLEET_KINDS: dict[str, type[Fleet]] = {"azure": AzureFleet, "ec2": Ec2Fleet, "static": StaticFleet}


class Config(Inherited):
    state_dir: LocalPath
    event_log: LocalPath
    keep_history: Duration = 90 * 86400
    fleet: tuple[Fleet, ...]

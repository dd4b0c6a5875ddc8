"""Every setting, with its type and default. config.example.toml explains each one."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, StrictBool, StrictInt, StrictStr, model_validator

from fleetwatch.config.jobs import Job
from fleetwatch.config.lags import Lags
from fleetwatch.config.limits import Limits
from fleetwatch.config.notify import Notify
from fleetwatch.config.overrides import Overrides
from fleetwatch.config.probes import Probing
from fleetwatch.config.queue import Queue
from fleetwatch.config.store import LeaseLength, StoreUrl
from fleetwatch.config.table import Table
from fleetwatch.config.values import (
    BaseUrl,
    Duration,
    Host,
    KeyFile,
    LocalPath,
    Network,
    OneOrMore,
    ReadableFile,
    Text,
    Url,
    matching,
)
from fleetwatch.config.web import Listen
from fleetwatch.model.hooks import Hook
from fleetwatch.model.launch import Launch
from fleetwatch.model.machine import Machine

FleetName = Annotated[
    Text, matching(r"\w[\w .-]{0,62}", "must be up to 63 letters, digits, spaces or . _ -")
]


class Ssh(Table):
    user: Text | None = None
    key: KeyFile | None = None
    certificate: ReadableFile | None = None
    port: Annotated[StrictInt, Field(ge=1, le=65535)] | None = None
    bastion: Host | None = None
    bastion_key: KeyFile | None = None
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
    """A [[fleet]] table. A provider's subclass adds its keys, and the facts that policy reads."""

    has_cloud: ClassVar[bool] = True  # else its machines are addresses that the user has typed
    by_api_alone: ClassVar[bool] = False  # its machines are never probed, and come and go
    has_records: ClassVar[bool] = True  # its cloud may tell, in time, what befell a machine
    lags: ClassVar[Lags] = Lags()
    # Patterns of sizes in lower case. Only those with several GPUs, of which one is easy to miss.
    sizes_by_gpus: ClassVar[Mapping[int, str]] = {}

    name: FleetName
    cloud: str
    size: Annotated[StrictInt, Field(ge=1)] | None = None
    hourly_price: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] | None = None
    allow_replace: StrictBool = False
    mode: Literal["observe", "repair"] = "observe"
    restart: Literal["spot", "evicted", "always", "never"] = "spot"
    ecc: Literal["default", "strict"] = "default"
    limits: Limits = Limits()
    queue: Queue | None = None
    drain: Text | None = None
    ready: Text | None = None
    restart_if: Text | None = None
    on_event: Text | None = None
    on_event_for: Annotated[tuple[Text, ...], OneOrMore] = ("*",)
    hook_timeout: Duration = 60
    replace: Text | None = None
    command_timeout: Duration = 600
    _supervised: tuple[Job, ...] = PrivateAttr(())

    def gpus_of(self, size: str) -> int | None:
        """How many GPUs a size is sold with, if it has several."""
        patterns = self.sizes_by_gpus.items()
        return next((gpus for gpus, sizes in patterns if re.fullmatch(sizes, size.lower())), None)

    def bare_metal_boot(self, size: str) -> float | None:
        """How long a boot of this size may take, if it is bare metal."""
        return None

    @property
    def acts_by_command(self) -> bool:
        """Whether it reboots or moves a machine by running a command of the user's."""
        return False

    @property
    def launches(self) -> bool:
        """Whether its cloud has been told how to make a new machine."""
        return False

    def launch_choices(self, token: str, name: str | None) -> Sequence[Launch]:
        """If it `launches`: the ways to make one machine, in the order in which to try them."""
        raise NotImplementedError

    def machine_from(self, launch: Launch) -> Machine:
        """If it `launches`: the machine that this would make, as far as selectors can tell."""
        raise NotImplementedError

    @property
    def fills_vacancies(self) -> bool:
        return self.launches or self.replace is not None

    def new_name(self, suffix: str) -> str:
        return f"{self.name}-{suffix}"

    @property
    def supervised(self) -> tuple[Job, ...]:
        """The [[job]] tables that name it."""
        return self._supervised

    def with_jobs(self, jobs: Iterable[Job]) -> Self:
        copy = self.model_copy()
        copy._supervised = tuple(job for job in jobs if job.fleet == self.name)
        return copy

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
    """A fleet that selects its machines from an account, by name or by tag."""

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


class Config(Inherited):
    state_dir: LocalPath
    event_log: LocalPath
    store: StoreUrl | None = Field(None, repr=False)
    lease: LeaseLength = 10
    listen: Listen | None = None
    token_file: ReadableFile | None = None
    heartbeat_url: Url | None = None
    notify: tuple[Notify, ...] = ()
    currency: Text = "USD"
    keep_history: Duration = 90 * 86400
    fleet: tuple[Fleet, ...]
    job: tuple[Job, ...] = ()

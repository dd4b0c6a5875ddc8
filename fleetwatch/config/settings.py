"""Every setting, with its type and default. config.example.toml explains each one."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    PrivateAttr,
    StrictBool,
    StrictInt,
    StrictStr,
    model_validator,
)

from fleetwatch.config.jobs import ProgressSource, Retries
from fleetwatch.config.limits import Limits
from fleetwatch.config.notify import NotifySettings
from fleetwatch.config.probes import ProbeSettings
from fleetwatch.config.rules import Overrides
from fleetwatch.config.store import LeaseLength, StoreUrl
from fleetwatch.config.values import (
    BaseUrl,
    Duration,
    Host,
    KeyFile,
    LocalPath,
    Network,
    OneOrMore,
    ReadableFile,
    Table,
    Text,
    Url,
    matching,
)
from fleetwatch.config.web import Listen
from fleetwatch.model.cloud_calls import LaunchRequest
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Machine
from fleetwatch.model.modes import Mode
from fleetwatch.model.stalls import OUTPUT


@dataclass(frozen=True, slots=True)
class Lags:
    """How far behind a cloud's answers may be, and how often it may be asked, in seconds.

    Each default is the worst that any cloud is known to show. A longer figure only makes
    fleetwatch wait longer before it acts on a guess.
    """

    audit_log: float = 32 * 60  # until a cloud event has surely been logged, and read by us
    audit_log_usually: float = 20 * 60
    stale_reads: float = 60  # a direct read may go on showing a state that has passed
    late_request: float = 15 * 60  # a request that got no answer may still be carried out
    between_reads: float = 10  # of one machine; a pace that the rate limit can sustain


class QueueSettings(Table):
    """The [fleet.queue] table: where each worker's counts come from."""

    url: Url | None = None
    command: Text | None = None
    counts: Literal["failed", "in_flight"]
    path: Text | None = None
    factor: Annotated[float, Field(gt=1, strict=True, allow_inf_nan=False)] = 5
    at_least: Annotated[int, Field(ge=1, strict=True)] = 10
    timeout: Duration = 10

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.url is None) == (self.command is None):
            raise ValueError("needs either a url or a command, and not both")
        return self


# A job's name is also the name of a folder on each guest.
JobName = Annotated[
    Text,
    matching(r"(?a:\w[\w.-]{0,62})", "must be up to 63 letters, digits or . _ - with no spaces"),
]
Count = Annotated[StrictInt, Field(ge=1)]


class JobSettings(Table):
    """A [[job]] table: a command that is kept running on a fleet."""

    name: JobName
    fleet: Text
    command: Text
    size: Count | None = None
    min_size: Count | None = None
    on: Literal["each", "head"] = "each"
    restart: Literal["all", "member"] = "all"
    retries: Retries = 3
    on_done: Literal["stay", "down"] = "stay"
    on_fail: Literal["stay", "down"] = "stay"
    progress: ProgressSource = OUTPUT
    stall_after: Duration | None = None
    stop_timeout: Duration = 40  # torchrun gives its own workers 30 s
    patience: Duration = 900
    hostfile: Literal["plain", "openmpi", "mpich", "msmpi", "deepspeed", "ansible"] = "plain"
    slots: Count | None = None
    _unattended: bool = PrivateAttr(False)

    @property
    def is_unattended(self) -> bool:
        """Whether this process only watches the job, and acts on it only when a person orders."""
        return self._unattended

    def may_retry(self, failures: int) -> bool:
        """Whether it is relaunched after so many failures in a row."""
        return self.retries == "forever" or failures <= self.retries

    def unattended(self) -> Self:
        copy = self.model_copy()
        copy._unattended = True
        return copy

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.size and self.min_size and self.min_size > self.size:
            raise ValueError(f"has a min_size above its size; make it {self.size} or less")
        if self.on == "head" and self.restart == "member":
            raise ValueError('has on = "head", so it is one process; set restart = "all"')
        return self


FleetName = Annotated[
    Text, matching(r"\w[\w .-]{0,62}", "must be up to 63 letters, digits, spaces or . _ -")
]


class SlurmSettings(Table):
    """The [fleet.slurm] table, whose presence is enough."""

    via: Host | None = None  # the host on which Slurm's commands run; by default, the controller


class HookTimeouts(Table):
    """The [fleet.hook_timeouts] table: the hooks whose time limit is not `hook_timeout`."""

    drain: Duration | None = None
    ready: Duration | None = None
    cordon: Duration | None = None
    uncordon: Duration | None = None
    restart_if: Duration | None = None
    on_event: Duration | None = None


class SshSettings(Table):
    """The [ssh] or [fleet.ssh] table."""

    user: Text | None = None
    key: KeyFile | None = None
    certificate: ReadableFile | None = None
    port: Annotated[StrictInt, Field(ge=1, le=65535)] | None = None
    bastion: Host | None = None
    bastion_key: KeyFile | None = None
    address: Literal["private", "public", "id"] = "private"
    allowed_networks: Annotated[tuple[Network, ...], OneOrMore] = ()
    connect_timeout: Duration = 10
    probe_timeout: Duration = 30

    def address_of(self, machine: Machine) -> str | None:
        if self.address == "id":
            return machine.id
        return machine.public_address if self.address == "public" else machine.private_address


class Inherited(Table):
    """What the top of the file sets for every fleet, and a fleet may override."""

    interval: Duration = 30
    boot_grace: Duration = 300
    ssh: SshSettings = SshSettings()
    rules: Overrides = Field(default_factory=dict)


class Fleet(Inherited, ProbeSettings):
    """A [[fleet]] table. A provider's subclass adds its keys, and the facts that policy reads."""

    has_cloud: ClassVar[bool] = True  # False: its machines are addresses that the user has typed
    by_api_alone: ClassVar[bool] = False  # its machines are never probed, and come and go
    has_audit_log: ClassVar[bool] = True  # its cloud eventually reports what happened to a machine
    has_unique_names: ClassVar[bool] = True  # False: a command that we suggest names it by its id
    lags: ClassVar[Lags] = Lags()
    # By GPU count, a pattern of lower-case sizes. Only sizes with several GPUs are listed, since
    # there a missing GPU is easy to overlook.
    sizes_by_gpus: ClassVar[Mapping[int, str]] = {}

    name: FleetName
    cloud: str
    size: Annotated[StrictInt, Field(ge=1)] | None = None
    hourly_price: Annotated[float, Field(strict=True, ge=0, allow_inf_nan=False)] | None = None
    allow_replace: StrictBool = False
    mode: Mode = Mode.OBSERVE
    restart: Literal["spot", "evicted", "always", "never"] = "spot"
    ecc: Literal["default", "strict"] = "default"
    limits: Limits = Limits()
    queue: QueueSettings | None = None
    slurm: SlurmSettings | None = None
    drain: Text | None = None
    ready: Text | None = None
    cordon: Text | None = None
    uncordon: Text | None = None
    restart_if: Text | None = None
    idle_after: Duration = 1800
    on_idle: Literal["show", "down"] = "show"
    on_event: Text | None = None
    on_event_for: Annotated[tuple[Text, ...], OneOrMore] = ("*",)
    hook_timeout: Duration = 60
    hook_timeouts: HookTimeouts = HookTimeouts()
    replace: Text | None = None
    command_timeout: Duration = 600
    _supervised: tuple[JobSettings, ...] = PrivateAttr(())
    _config_file: Path | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _can_undo_a_cordon(self) -> Self:
        if self.slurm and (self.cordon or self.uncordon):
            raise ValueError(
                "has [fleet.slurm], which is its cordon and uncordon; remove those two"
            )
        if self.slurm and self.by_api_alone:
            raise ValueError(
                "is never probed or repaired, so it cannot use [fleet.slurm]; remove that"
            )
        if self.cordon and not self.uncordon:
            raise ValueError("has a cordon and no uncordon; add the command that undoes it")
        return self

    @model_validator(mode="after")
    def _has_ids_to_dial(self) -> Self:
        if self.ssh.address == "id" and not self.has_cloud:
            raise ValueError(
                'has no cloud to give it ids; set address = "private" under its [fleet.ssh]'
            )
        return self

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
        """Whether the config says how to launch a new machine."""
        return False

    def launch_choices(self, token: str, name: str | None) -> Sequence[LaunchRequest]:
        """If it `launches`: the ways to make one machine, in the order in which to try them."""
        raise NotImplementedError

    def machine_from(self, launch: LaunchRequest) -> Machine:
        """If it `launches`: the machine that this would make, as far as selectors can tell."""
        raise NotImplementedError

    @property
    def fills_vacancies(self) -> bool:
        return self.launches or self.replace is not None

    def new_name(self, suffix: str) -> str:
        return f"{self.name}-{suffix}"

    @property
    def supervised(self) -> tuple[JobSettings, ...]:
        """The [[job]] tables that name this fleet."""
        return self._supervised

    def with_jobs(self, jobs: Iterable[JobSettings]) -> Self:
        copy = self.model_copy()
        copy._supervised = tuple(job for job in jobs if job.fleet == self.name)
        return copy

    @property
    def config_file(self) -> Path | None:
        """The file that it was read from, for the commands that we suggest."""
        return self._config_file

    def with_config_file(self, path: Path) -> Self:
        copy = self.model_copy()
        copy._config_file = path
        return copy

    def command_for(self, hook: Hook) -> str | None:
        command: str | None = getattr(self, hook)
        return command

    def timeout_for(self, hook: Hook) -> float:
        own: float | None = getattr(self.hook_timeouts, hook, None)
        return own or self.hook_timeout

    @property
    def has_cordon(self) -> bool:
        return bool(self.cordon or self.slurm)

    @property
    def has_uncordon(self) -> bool:
        return bool(self.uncordon or self.slurm)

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
    """A whole config file."""

    state_dir: LocalPath
    event_log: LocalPath
    store: StoreUrl | None = Field(None, repr=False)
    lease: LeaseLength = 10
    listen: Listen | None = None
    token_file: ReadableFile | None = None
    heartbeat_url: Url | None = None
    notify: tuple[NotifySettings, ...] = ()
    currency: Text = "USD"
    keep_history: Duration = 90 * 86400
    fleet: tuple[Fleet, ...]
    job: tuple[JobSettings, ...] = ()

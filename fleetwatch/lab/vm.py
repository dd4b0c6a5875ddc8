"""A machine as it really is. The APIs and the guest each show a part of this."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal

from fleetwatch.lab.hardware import Host

CloudName = Literal["azure", "ec2"]

# Ways in which Azure's answers about one machine can disagree with each other.
Quirk = Literal["no_power_state", "not_in_list", "not_in_status_list", "get_404"]


class Power(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"  # off, and its host given up: Azure's "deallocated"
    HALTED = "halted"  # off, but still on its host: Azure's "stopped"
    DELETED = "deleted"


class Cause(StrEnum):
    """Why a machine is off."""

    REQUEST = "request"
    EVICTION = "eviction"
    GUEST = "guest"
    NO_CAPACITY = "no capacity"


@dataclass(slots=True, eq=False, kw_only=True)
class ScaleSet:
    """Azure's. Its last four fields are the pattern for its members."""

    name: str
    resource_group: str
    subscription: str
    tags: dict[str, str]
    flexible: bool
    restores_after: float | None  # seconds from an eviction to the set's own start
    repairs: bool
    deleted: bool = False
    spot: bool
    gpus: int
    ephemeral: bool
    delete_on_eviction: bool


@dataclass(slots=True, eq=False, kw_only=True)
class Vm:
    name: str
    cloud: CloudName
    id: str
    region: str
    resource_group: str
    tags: dict[str, str]
    private_address: str
    host: Host  # the latest, even while stopped

    spot: bool
    ephemeral: bool
    delete_on_eviction: bool
    one_time: bool
    auto_scaling: bool
    instance_store: bool
    stop_protected: bool

    # Azure alone.
    subscription: str = ""
    scale_set: ScaleSet | None = None
    instance_id: str = ""  # in a uniform scale set
    disk_serial: int = 1
    created_at: float = 0
    unavailable_since: float | None = None  # according to Resource Health
    notice: float = 0  # how long a restart or redeploy waits, once Scheduled Events has been read

    power: Power = Power.STOPPED
    cause: Cause | None = Cause.REQUEST
    allocated: bool = False
    doomed: bool = False  # being deleted, or deleted
    public_address: str | None = None
    answers_ssh: bool = False
    launched_at: float
    changed_at: float
    ssh_up_at: float | None = None
    work: int | None = None  # the percentage of its GPUs that a job uses, if one runs

    # What fate has in store.
    bad_landings: int = 0
    same_host_landings: int = 0
    silent_boots: int = 0
    stop_hangs: bool = False  # a requested stop never ends, unless it is forced
    quirks: set[Quirk] = field(default_factory=set)

    @property
    def gpus(self) -> int:
        return len(self.host.cards)

    @property
    def healthy(self) -> bool:
        return self.power is Power.RUNNING and self.answers_ssh and not self.host.bad

    @property
    def survives_eviction(self) -> bool:
        return not (
            self.ephemeral or self.delete_on_eviction or self.one_time or self.instance_store
        )

    @property
    def position(self) -> int:
        """Its place in a listing: stable, but unrelated to its name or age."""
        return int(self.id[-8:], 16)

"""The lab's own values: its errors, its timings, and each machine as it really is.

The clouds' APIs and the guests each show a part of a machine, and may show it late.
"""

import secrets
import uuid
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, Self

ERRORS_ON_A_BAD_CARD = 28

CloudName = Literal["azure", "ec2"]

# Ways in which Azure's answers about one machine can disagree with each other.
Quirk = Literal["no_power_state", "not_in_list", "not_in_status_list", "not_in_health", "get_404"]


class LabError(Exception):
    """The lab cannot do what its operator asked. The message says why, and what to do."""


@dataclass
class ApiError(Exception):
    """A cloud refuses a request. Each API renders this in its own format."""

    status: int
    code: str
    message: str
    retry_after: int | None = None


@dataclass(slots=True)
class Timings:
    """How long things take, in seconds. They can be changed while the lab runs."""

    start: float = 2
    stop: float = 2
    boot: float = 2  # from the cloud saying "running" to SSH answering
    spot_request_lag: float = 1  # from "stopped" to the spot request allowing a start
    ec2_restart: float = 3  # before EC2 acts by itself on a stopped instance
    activity_log_lag: float = 3
    listing_lag: float = 0  # how far a listing lags behind a direct read of the same machine
    smi: float = 0  # for nvidia-smi to print its report

    @classmethod
    def quick(cls) -> Self:
        return cls(
            start=0.1,
            stop=0.1,
            boot=0.1,
            spot_request_lag=0.1,
            ec2_restart=0.1,
            activity_log_lag=0.1,
        )


@dataclass(slots=True)
class Card:
    """A physical GPU. A fault stays with the card, not with the machine that uses it."""

    uuid: str = field(default_factory=lambda: f"GPU-{uuid.uuid4()}")
    serial: str = field(default_factory=lambda: f"132{secrets.randbelow(10**10):010}")
    lifetime_errors: int = 0
    volatile_errors: int = 0  # since the driver was loaded

    def fail(self) -> None:
        self.lifetime_errors += ERRORS_ON_A_BAD_CARD
        self.volatile_errors += ERRORS_ON_A_BAD_CARD


@dataclass(slots=True, eq=False)
class Host:
    """The physical server that a machine runs on."""

    cards: list[Card]

    @classmethod
    def with_cards(cls, count: int, *, bad: bool) -> Self:
        host = cls([Card() for _ in range(count)])
        if bad:
            # The last one, so that a probe that reads only the first GPU fails its test.
            host.cards[-1].lifetime_errors = ERRORS_ON_A_BAD_CARD
        return host

    @property
    def bad(self) -> bool:
        return any(card.lifetime_errors for card in self.cards)


class Power(StrEnum):
    """A machine's true power state, which each cloud names in its own way."""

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
    """An Azure scale set. Its last four fields are the template for its members."""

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
    """A machine as it really is. A test may read any field."""

    name: str
    cloud: CloudName
    id: str
    region: str
    resource_group: str
    tags: dict[str, str]
    private_address: str
    host: Host  # its current host or, while it is stopped, its last one

    spot: bool
    ephemeral: bool
    delete_on_eviction: bool
    one_time: bool
    auto_scaling: bool
    instance_store: bool
    stop_protected: bool

    # Azure only.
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
    console: str = ""  # what its guest has written to the serial console; a test may set it
    # When it was given a host and when it gave one up, in turn. It is billed in between.
    host_changes: list[float] = field(default_factory=list)

    # Faults that a test has arranged. Each number is how many starts or boots are affected.
    bad_landings: int = 0
    same_host_landings: int = 0
    silent_boots: int = 0
    stop_hangs: bool = False  # a requested stop never ends, unless it is forced
    quirks: set[Quirk] = field(default_factory=set)

    def billed_hours(self, since: float, until: float) -> float:
        """How long it had a host between two times, by the lab's own count."""
        times = [min(max(at, since), until) for at in (*self.host_changes, until)]
        return sum(end - start for start, end in zip(times[::2], times[1::2], strict=False)) / 3600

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

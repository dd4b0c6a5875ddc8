"""A machine as its cloud describes it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.health import Symptom


class Power(StrEnum):
    """A machine's power state, in terms that are the same for every cloud."""

    STARTING = "starting"
    RUNNING = "running"
    STOPPING = "stopping"
    STOPPED = "stopped"  # off, and its host released: Azure's "deallocated"
    HALTED = "halted"  # off, but still on its host and billed: Azure's "stopped"
    GONE = "gone"
    UNKNOWN = "unknown"  # the cloud did not say; never a reason to act


class Action(StrEnum):
    """One call that changes a machine."""

    START = "start"
    STOP = "stop"  # Azure: deallocate
    REBOOT = "reboot"
    REDEPLOY = "redeploy"  # to another host, in one call
    REPLACE = "replace"  # give it up for a new one: terminate it, or mark it unhealthy
    LAUNCH = "launch"  # make its successor


POWER_ACTIONS = frozenset(Action) - {Action.REPLACE, Action.LAUNCH}


class StopCause(StrEnum):
    """Why a machine is off."""

    EVICTED = "evicted"
    REQUESTED = "requested"  # through the API or from inside: a person, their script, or us
    PLATFORM = "platform"  # a retirement, or a start that failed


@dataclass(frozen=True, slots=True)
class StopRecord:
    """What the cloud says about why a machine is off."""

    cause: StopCause
    detail: str
    # Set when this comes from a log that lags, and so may describe an earlier stop.
    logged_at: float | None = None
    actor: Actor = Actor.UNKNOWN


@dataclass(frozen=True, slots=True)
class Machine:
    """One reading of a machine from its cloud. What we remember of it is its `MachineRecord`."""

    id: str  # never reused: Azure's vmId, EC2's instance id
    name: str
    cloud: str
    ref: str  # what API calls name it by: Azure's resource id, EC2's instance id
    power: Power
    scope: str = ""  # Azure's resource group in lower case, EC2's region
    size: str = ""
    spot: bool = False
    has_gpu: bool = False  # its size is sold with an NVIDIA GPU
    tags: Mapping[str, str] = field(default_factory=dict)
    private_address: str | None = None
    public_address: str | None = None
    # The actions that are safe for this kind of machine, in any power state. STOP is listed only if
    # a later START is possible.
    can: frozenset[Action] = frozenset()
    why_not: str = ""  # a clause that explains what `can` lacks: "it has an ephemeral OS disk"
    stop: StopRecord | None = None
    # When the cloud last started it, if reported (Azure does not).
    # A reboot changes this only on Batch.
    started_at: float | None = None
    # Further actions that would work, but lose the OS disk. These need `allow_replace`.
    can_at_a_loss: frozenset[Action] = frozenset()
    owner: str = ""  # the service that restarts or replaces it: "the Auto Scaling group web"
    symptoms: tuple[Symptom, ...] = ()  # the cloud's own findings, with the same text in every read
    undergoing: CloudEventKind | None = (
        None  # the cloud shows it being rebooted or reimaged just now
    )
    # by the wall clock; only logged, so `skew` is not applied
    undergoing_since: float | None = None
    disk: str = ""  # the identity of its OS disk, where the cloud gives one
    skew: float = 0  # subtracted from the cloud's times to put them on our steady clock
    ephemeral: bool = False  # the OS disk is on the host, so a move brings a new one
    launch_token: str = ""  # of the LaunchRequest that made it
    is_windows: bool = False  # so it is watched by API alone
    initializing: bool = False  # the cloud says that this boot is still coming up
    gpu_count: int | None = None  # the NVIDIA GPUs of its size, if the cloud says
    spot_request: str = (
        ""  # once it is gone: its request, if that has launched or may launch another
    )

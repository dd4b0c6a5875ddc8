"""One probe of one machine, and the end of a tripwire."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from fleetwatch.model.gpu import Gpu
from fleetwatch.model.health import Symptom


@dataclass(frozen=True, slots=True)
class LogPlace:
    """A file that a `logs` glob matches, or the folder where one would appear."""

    glob: str
    path: str
    file_system: str
    local: bool
    identity: str  # the same on two machines only for one and the same file; may be empty


@dataclass(frozen=True, slots=True)
class Report:
    answered: bool = True  # a refused login is an answer
    boot_id: str | None = None
    uptime: float | None = None
    gpus: tuple[Gpu, ...] | None = None  # None: nvidia-smi gave no whole report
    gpus_age: float = 0  # of that report, if a slow nvidia-smi finished it in the background
    smi_took: int = field(default=0, compare=False)  # whole seconds
    has_smi: bool = True
    pci_gpus: int = 0
    cuda_in_use: bool | None = None  # by the kernel's count, which needs no working nvidia-smi
    provisioning: bool = False  # cloud-init is still running
    symptoms: tuple[Symptom, ...] = ()  # true now
    logged: tuple[Symptom, ...] = ()  # from log lines of this boot, which no probe will read again
    recovered: tuple[str, ...] = ()  # bus ids of the cards whose driver now asks for no action
    log_places: tuple[LogPlace, ...] = ()  # only when `doctor` asks
    # Where each probe left off. Those given replace the stored ones, together with `logged`.
    bookmarks: Mapping[str, str] = field(default_factory=dict)


class Unfollowed(StrEnum):
    """Why a machine's logs are no longer followed."""

    DROPPED = "dropped"  # the connection was lost, or the machine does not answer
    ENDED = "ended"  # for a cause that says nothing of its power; another try may well work
    UNAVAILABLE = "unavailable"  # no log can be followed there, or there is no room for a channel

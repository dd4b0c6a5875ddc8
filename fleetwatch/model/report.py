"""One probe of one machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fleetwatch.model.gpu import Gpu
from fleetwatch.model.health import Symptom


@dataclass(frozen=True, slots=True)
class Report:
    answered: bool = True  # a refused login is an answer
    boot_id: str | None = None
    uptime: float | None = None
    gpus: tuple[Gpu, ...] | None = None  # None: nvidia-smi gave no whole report
    has_smi: bool = True
    pci_gpus: int = 0
    cuda_in_use: bool | None = None  # by the kernel's count, which needs no working nvidia-smi
    provisioning: bool = False  # cloud-init is still running
    symptoms: tuple[Symptom, ...] = ()  # true now
    logged: tuple[Symptom, ...] = ()  # from log lines of this boot, which no probe will read again
    # Where each probe left off. Those given replace the stored ones, together with `logged`.
    bookmarks: Mapping[str, str] = field(default_factory=dict)

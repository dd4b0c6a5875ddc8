"""What a probe saw, and what we make of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

Evidence = Mapping[str, Any]  # must survive a trip through JSON


class Verdict(StrEnum):
    """Worst first."""

    MOVE = "move"
    REBOOT = "reboot"
    UNKNOWN = "unknown"
    WARN = "warn"
    HEALTHY = "healthy"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)

    @property
    def is_fit(self) -> bool:
        return self in (Verdict.WARN, Verdict.HEALTHY)


@dataclass(frozen=True, slots=True)
class Symptom:
    """Something seen, before a rule has judged it."""

    code: str
    message: str
    evidence: Evidence = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    verdict: Verdict
    message: str
    evidence: Evidence = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "verdict": self.verdict.value,
            "message": self.message,
            "evidence": dict(self.evidence),
        }


def worst(findings: Iterable[Finding]) -> Verdict:
    verdicts = (finding.verdict for finding in findings)
    return min(verdicts, key=lambda verdict: verdict.rank, default=Verdict.HEALTHY)


@dataclass(frozen=True, slots=True)
class EccCounts:
    """None means that the card did not say, which is not zero."""

    dram_uncorrectable: int | None = None
    sram_uncorrectable: int | None = None
    dram_corrected: int | None = None
    sram_corrected: int | None = None

    @property
    def uncorrectable(self) -> int | None:
        if self.dram_uncorrectable is None and self.sram_uncorrectable is None:
            return None
        return (self.dram_uncorrectable or 0) + (self.sram_uncorrectable or 0)


@dataclass(frozen=True, slots=True)
class Gpu:
    index: int
    name: str = ""
    uuid: str = ""
    bus_id: str = ""
    ecc_enabled: bool | None = None  # None: the card has no ECC, or did not say
    volatile: EccCounts = EccCounts()  # since the driver loaded
    lifetime: EccCounts = EccCounts()
    repaired: int = 0  # rows remapped and pages retired for uncorrectable errors
    repair_pending: bool = False
    remap_failed: bool = False
    sram_threshold_exceeded: bool = False
    lost: bool = False
    unreadable: str = ""  # the error that stands where a health field should be
    busy: bool | None = None


@dataclass(frozen=True, slots=True)
class Report:
    """One probe of one machine."""

    answered: bool = True  # a refused login is an answer
    boot_id: str | None = None
    uptime: float | None = None
    gpus: tuple[Gpu, ...] | None = None  # None: nvidia-smi gave no whole report
    has_smi: bool = True
    pci_gpus: int = 0
    symptoms: tuple[Symptom, ...] = ()

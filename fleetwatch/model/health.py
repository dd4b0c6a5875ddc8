"""What a probe saw (a `ProbeResult` and its symptoms), and how it is judged (findings)."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

Evidence = Mapping[str, Any]  # must survive a trip through JSON

UNREACHABLE = "ssh.unreachable"  # the code for a machine that does not answer


class Verdict(StrEnum):
    """What a finding calls for, worst first."""

    MOVE = "move"
    REBOOT = "reboot"
    UNKNOWN = "unknown"
    WARN = "warn"
    HEALTHY = "healthy"

    @cached_property
    def rank(self) -> int:
        return list(Verdict).index(self)

    @property
    def is_fault(self) -> bool:
        return self in (Verdict.MOVE, Verdict.REBOOT)

    @property
    def is_fit(self) -> bool:
        return self in (Verdict.WARN, Verdict.HEALTHY)


class Urgency(StrEnum):
    """A verdict says what would mend a fault. This says when."""

    NOW = "now"  # the machine cannot work, or spoils work, or has none to lose
    IDLE = "idle"  # running work survives it


_CONSEQUENCES = {
    Verdict.MOVE: "the remedy is a move to new hardware",
    Verdict.REBOOT: "the remedy is a reboot",
    Verdict.UNKNOWN: "nothing is done on a guess",
    Verdict.WARN: "no action is taken",
    Verdict.HEALTHY: "no action is needed",
}


@dataclass(frozen=True, slots=True)
class Symptom:
    """Something seen, before a rule has judged it."""

    code: str
    message: str
    evidence: Evidence = field(default_factory=dict)
    verdict: Verdict | None = None  # for the user's own checks and patterns, which bring theirs


@dataclass(frozen=True, slots=True)
class Finding:
    """A symptom that a rule has judged."""

    code: str
    verdict: Verdict
    message: str
    evidence: Evidence = field(default_factory=dict)
    urgency: Urgency | None = None  # of a fault

    @property
    def is_ssh_failure(self) -> bool:
        """Whether it says that we could not log in to this machine, for whatever cause."""
        return self.code.startswith("ssh.")

    @property
    def sentence(self) -> str:
        when = ", once it is idle" if self.urgency is Urgency.IDLE else ""
        return f"{self.message}; {_CONSEQUENCES[self.verdict]}{when}."

    def as_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "verdict": self.verdict.value,
            "urgency": self.urgency and self.urgency.value,
            "message": self.sentence,
            "evidence": dict(self.evidence),
        }


def most_urgent(findings: Iterable[Finding]) -> Urgency | None:
    urgencies = {finding.urgency for finding in findings}
    return next((urgency for urgency in Urgency if urgency in urgencies), None)


def worst_verdict(findings: Iterable[Finding]) -> Verdict:
    if not findings:
        return Verdict.HEALTHY  # the usual case, asked many times of every machine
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
    """One card, as nvidia-smi describes it."""

    index: int
    name: str = ""
    uuid: str = ""
    bus_id: str = ""
    ecc_enabled: bool | None = None  # None: the card has no ECC, or did not say
    volatile: EccCounts = EccCounts()  # since the driver loaded
    lifetime: EccCounts = EccCounts()
    repaired: int = 0  # rows remapped and pages retired for uncorrectable errors
    retired_pages: int = 0  # for any cause
    repair_pending: bool = False
    unit_repair_pending: bool = False  # a spare memory channel or TPC waits to be swapped in
    unrepairable: bool = False
    remap_failed: bool = False
    sram_threshold_exceeded: bool = False
    lost: bool = False
    recovery_action: str = ""  # what the driver asks for, in its own words
    slowdowns: tuple[str, ...] = ()
    licence_fault: str = ""
    fabric_fault: str = ""
    unreadable: str = ""  # the error that stands where a health field should be
    busy: bool | None = None  # a compute process holds it
    utilization: int | None = None  # percent
    persistent: bool | None = None  # persistence mode, without which nvidia-smi can be slow
    virtual: bool = False  # a vGPU, whose UUID belongs to the machine

    @property
    def identity(self) -> str | None:
        """What names the physical card on any machine."""
        return None if self.virtual else self.uuid or None


def short_bus_id(address: str) -> str:
    """One spelling, "0000:19:00", for nvidia-smi's "00000000:19:00.0" and the kernel's forms."""
    parts = re.match(r"([0-9a-f]{4,8}):([0-9a-f]{2})(:[0-9a-f]{2})?", address.lower())
    return f"{int(parts[1], 16):04x}:{parts[2]}{parts[3] or ':00'}" if parts else ""


def recovery_code(action: str) -> str:
    """The finding code for a recovery action, as nvidia-smi or Xid 154 words it."""
    words = set(action.lower().split())
    if not words & {"reset", "reboot"}:
        return "driver.recovery"
    return "driver.needs_drain" if "drain" in words else "driver.needs_reset"


@dataclass(frozen=True, slots=True)
class LogLocation:
    """A file that a `logs` glob matches, or the folder where one would appear."""

    glob: str
    path: str
    file_system: str
    local: bool
    identity: str  # the same on two machines only for one and the same file; may be empty


@dataclass(frozen=True, slots=True)
class ProbeResult:
    """All that one probe of one machine has read."""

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
    log_places: tuple[LogLocation, ...] = ()  # only when `doctor` asks
    # Where each probe left off. Those given replace the stored ones, together with `logged`.
    bookmarks: Mapping[str, str] = field(default_factory=dict)


class TripwireEnd(StrEnum):
    """Why the tripwire has stopped following a machine's logs."""

    DROPPED = "dropped"  # the connection was lost, or the machine does not answer
    ENDED = "ended"  # for a cause that says nothing of its power; another try may well work
    UNAVAILABLE = "unavailable"  # no log can be followed there, or there is no room for a channel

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

    @cached_property
    def is_fault(self) -> bool:
        return self in (Verdict.MOVE, Verdict.REBOOT)

    @cached_property
    def is_fit(self) -> bool:
        return self in (Verdict.WARN, Verdict.HEALTHY)


class Urgency(StrEnum):
    """A verdict says what would fix a fault. The urgency says when to do it."""

    NOW = "now"  # the machine cannot work, corrupts its work, or has no work to lose
    IDLE = "idle"  # running work survives the fault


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
    # Set by the user's checks and patterns, and for a log line that is milder than its code.
    verdict: Verdict | None = None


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
    """A card's ECC error counts. None means "not reported", which is not the same as zero."""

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
    has_sram_threshold: bool = False  # the driver says whether it is exceeded
    repairs_left_out: bool = False  # a saved query did not ask for remapped rows
    lost: bool = False
    recovery_action: str = ""  # what the driver asks for, in its own words
    slowdowns: tuple[str, ...] = ()
    licence_fault: str = ""
    fabric_fault: str = ""
    unreadable: str = ""  # the error that nvidia-smi printed in place of a health field
    busy: bool | None = None  # a compute process holds it
    utilization: int | None = None  # percent
    persistent: bool | None = None  # persistence mode, without which nvidia-smi can be slow
    virtual: bool = False  # a vGPU, whose UUID belongs to the machine
    clock: int | None = None  # of its SMs, in MHz
    serial: str = ""
    vbios: str = ""
    driver: str = ""  # its version

    @property
    def awaits_fabric(self) -> bool:
        """Whether CUDA cannot start on it yet. A compute process would prove that it can."""
        return self.fabric_fault in ("In Progress", "Not Started") and not self.busy

    @property
    def identity(self) -> str | None:
        """An id of the physical card that is the same on any machine. A vGPU has none."""
        return None if self.virtual else self.uuid or None


def short_bus_id(address: str) -> str:
    """One spelling, "0000:19:00", for nvidia-smi's "00000000:19:00.0" and the kernel's forms."""
    parts = re.match(r"([0-9a-f]{4,8}):([0-9a-f]{2})(:[0-9a-f]{2})?", address.lower())
    return f"{int(parts[1], 16):04x}:{parts[2]}{parts[3] or ':00'}" if parts else ""


def recovery_code(action: str) -> str:
    """The finding code for a recovery action, as nvidia-smi or Xid 154 names it."""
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
    identity: str  # equal on two machines only if both see the same file; may be empty


class FabricManager(StrEnum):
    """Why NVIDIA's fabric manager is not running on a machine that needs it."""

    STARTING = "starting"
    DEAD = "dead"


@dataclass(frozen=True, slots=True)
class ProbeResult:
    """All that one probe of one machine has read."""

    answered: bool = True  # a refused login is an answer
    boot_id: str | None = None
    uptime: float | None = None
    gpus: tuple[Gpu, ...] | None = None  # None: nvidia-smi gave no complete report
    gpus_age: float = 0  # of that report, if a slow nvidia-smi finished it in the background
    smi_took: int = field(default=0, compare=False)  # whole seconds
    has_smi: bool = True
    pci_gpus: int = 0
    other_accelerators: int = 0  # AMD's, Neuron and others, which nvidia-smi does not show
    fabric_manager: FabricManager | None = None  # None: it runs, is not needed, or cannot be seen
    all_nvlinks_down: bool = False
    cuda_in_use: bool | None = None  # by the kernel's count, which needs no working nvidia-smi
    cpu_used: float | None = None  # seconds of work since the boot, summed over its cores
    load: float = 0  # the load average of the last minute
    provisioning: bool = False  # cloud-init is still running
    physical_host: str | None = None  # given once in a boot, if the guest can name it
    passed_checks: tuple[str, ...] = ()  # those with every = "repair" that this boot has passed
    symptoms: tuple[Symptom, ...] = ()  # conditions that hold at the time of the probe
    logged: tuple[Symptom, ...] = ()  # from log lines of this boot, which no probe will read again
    recovered: tuple[str, ...] = ()  # bus ids of the cards whose driver now asks for no action
    log_places: tuple[LogLocation, ...] = ()  # only when `doctor` asks
    # Where each probe left off. These replace the stored ones in the same write as `logged`.
    bookmarks: Mapping[str, str] = field(default_factory=dict)


class TripwireEnd(StrEnum):
    """Why the tripwire has stopped following a machine's logs."""

    DROPPED = "dropped"  # the connection was lost, or the machine does not answer
    ENDED = "ended"  # for a reason unrelated to the machine's power; a retry may well work
    UNAVAILABLE = "unavailable"  # the machine has no log to follow, or no SSH channel is free

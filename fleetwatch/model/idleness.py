"""What is stored about a machine that does no work, and about our stopping it for that."""

from dataclasses import dataclass

IDLE = "idle"  # the code of a stop by `on_idle`, and of the start that undoes it


@dataclass(frozen=True, slots=True)
class CpuSample:
    """A reading of the CPUs' counters. Their use is the difference between two of these."""

    boot_id: str
    uptime: float
    used: float  # seconds of work since the boot, summed over its cores


@dataclass(frozen=True, slots=True)
class Lull:
    """An unbroken run of probes that found no work on a machine."""

    since: float
    boot_id: str
    probes: int = 1  # counted only as far as is needed, or every probe would be a write
    is_idle: bool = False  # it has lasted for `idle_after`
    is_gpu_held: bool = False  # by a process, at the latest probe
    has_busy_cpus: bool = False  # beside GPUs that do nothing, at the latest probe


@dataclass(frozen=True, slots=True)
class IdleStop:
    """We stopped the machine for idleness. Stored before the call, and kept until it next boots."""

    at: float
    awaits_work: bool  # the fleet had a `restart_if` then, so its owner expects the machine back

"""Slurm's nodes and jobs, and which node a machine is."""

from dataclasses import dataclass

from fleetwatch.model.hooks import HookResult

REASON_PREFIX = "fleetwatch:"  # Slurm may add to a reason, so ours is known by how it begins

UNEXPECTED_REBOOT = "Node unexpectedly rebooted"
# What Slurm says by itself of a machine that went away. No person has chosen to keep it out.
_ABSENCE_REASONS = ("Not responding", UNEXPECTED_REBOOT)
_FAILURE_REASONS = ("Kill task failed", "Prolog error", "Epilog error", "Low ", "gres/")


@dataclass(frozen=True, slots=True)
class SlurmNode:
    """One reading of a node."""

    name: str
    states: tuple[str, ...]  # its base state and then its flags, as scontrol prints them
    reason: str = ""
    hostname: str = ""
    address: str = ""
    instance_id: str = ""
    slurmd_started: float | None = None  # by the node's own clock
    power_saving: bool = False  # Slurm, or what it calls, switches its machine off and on

    def has(self, *states: str) -> bool:
        return any(state in self.states for state in states)

    @property
    def state(self) -> str:
        return "+".join(self.states)

    @property
    def has_jobs(self) -> bool:
        return self.has("ALLOCATED", "MIXED", "COMPLETING")

    @property
    def is_out_of_service(self) -> bool:
        return self.has("DOWN", "DRAIN", "FAIL")

    @property
    def is_drained_by_us(self) -> bool:
        return self.is_out_of_service and self.reason.startswith(REASON_PREFIX)

    @property
    def is_down_for_absence(self) -> bool:
        return self.has("DOWN") and not self.has("DRAIN") and self.reason in _ABSENCE_REASONS

    @property
    def may_take_our_reason(self) -> bool:
        """A node has one reason, so ours must not replace one that someone relies on."""
        if self.is_drained_by_us or self.is_down_for_absence:
            return True
        return not (self.is_out_of_service or self.has("REBOOT_REQUESTED", "REBOOT_ISSUED"))

    @property
    def is_drained_by_administrator(self) -> bool:
        is_ours_or_slurms = self.reason.startswith((REASON_PREFIX, *_FAILURE_REASONS))
        return self.has("DRAIN", "FAIL") and not is_ours_or_slurms


@dataclass(frozen=True, slots=True)
class NodeMatch:
    """A machine's node as last read, or why it has none."""

    node: SlurmNode | None = None
    problem: str | None = None
    resumed_boot: str | None = None  # the machine's boot in which we last resumed the node


@dataclass(frozen=True, slots=True)
class SlurmJob:
    """One run of a job. Its times are by the wall clock, and None if they have not come."""

    id: str
    state: str
    began: float | None
    ended: float | None
    nodes: str  # a host list, such as gpu[01-04]


@dataclass(frozen=True, slots=True)
class SlurmHookResult(HookResult):
    """How the built-in `cordon` or `uncordon` ended, and what it did."""

    node: SlurmNode | None = None  # as it left it
    requeued: tuple[SlurmJob, ...] = ()

"""A repair is a stored row that moves through a table of steps."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from fleetwatch.model.health import Evidence
from fleetwatch.model.machine import Action
from fleetwatch.model.operation import Failure


class Remedy(StrEnum):
    START = "start"
    REBOOT = "reboot"
    MOVE = "move"
    REDEPLOY = "redeploy"


class Step(StrEnum):
    STOP = "stop"
    START = "start"
    REBOOT = "reboot"
    REDEPLOY = "redeploy"
    VERIFY = "verify"

    @property
    def action(self) -> Action | None:
        return None if self is Step.VERIFY else Action(self.value)


STEPS: Mapping[Remedy, tuple[Step, ...]] = {
    Remedy.START: (Step.START,),
    Remedy.REBOOT: (Step.REBOOT, Step.VERIFY),
    Remedy.MOVE: (Step.STOP, Step.START, Step.VERIFY),
    Remedy.REDEPLOY: (Step.REDEPLOY, Step.VERIFY),
}


class Call(StrEnum):
    """Where the step's latest call stands."""

    NONE = "none"  # not made, or known to have done nothing
    SENT = "sent"  # stored before it goes out, so it may or may not have arrived
    ACCEPTED = "accepted"


@dataclass(frozen=True, slots=True)
class Need:
    """A remedy, and the grounds for it."""

    remedy: Remedy
    code: str
    reason: str
    evidence: Evidence = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Repair:
    need: Need
    began: float
    boot_id: str | None  # the boot that was condemned
    cards: Mapping[str, int]  # its cards' lifetime errors, to tell whether the hardware changed
    step: Step
    step_began: float
    call: Call = Call.NONE
    called_at: float = 0
    token: str | None = None  # while the cloud is still carrying the call out
    tries: int = 0
    failure: Failure | None = None  # this step's latest
    retry_at: float = 0

    @property
    def owes_start(self) -> bool:
        return self.need.remedy is Remedy.MOVE and self.step is not Step.VERIFY


@dataclass(frozen=True, slots=True)
class Attempt:
    """A repair that has ended, kept for the budget and for escalation."""

    remedy: Remedy
    began: float
    cured: bool
    same_hardware: bool = False


@dataclass(frozen=True, slots=True)
class Refusal:
    """The cloud turned down a repair's first call, so the machine was never touched."""

    failure: Failure
    times: int
    retry_at: float

"""A cordon: the machine's scheduler has been told to give it no new work."""

from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.health import Urgency

STILL_WORKING = 75  # the status with which `cordon` asks to be run again; sysexits' EX_TEMPFAIL


class CordonStage(StrEnum):
    """What the hooks last said."""

    ASKED = "asked"  # stored before `cordon` runs, so it may or may not have taken effect
    WORKING = "working"  # the machine gets no new work, and still has some
    DONE = "done"
    FAILED = "failed"  # even so, it may have taken effect
    LIFTING = "lifting"  # `uncordon` has been run, and has not succeeded yet


@dataclass(frozen=True, slots=True)
class Cordon:
    """Stored from before `cordon` first runs until `uncordon` succeeds."""

    urgency: Urgency  # `idle`: running work is waited for. `now`: it is spoiled, or about to end
    code: str
    reason: str
    for_repair: bool = False  # so it holds a slot under the repair limit
    ordered: bool = False  # by a person, so observe mode does not hold back the uncordon
    stage: CordonStage = CordonStage.ASKED
    answered_at: float = 0
    tries: int = 0  # runs in a row that did not succeed
    retry_at: float = 0
    failure: str | None = None  # completes "the hook ..."

    @property
    def delays_repair(self) -> bool:
        """Whether the machine may still have work that its repair must wait for."""
        return self.urgency is Urgency.IDLE and self.stage is not CordonStage.DONE

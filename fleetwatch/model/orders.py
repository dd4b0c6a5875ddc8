"""Holds and orders: how a person steps in."""

from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.approvals import Approval
from fleetwatch.model.drill import Drill


@dataclass(frozen=True, slots=True)
class Hold:
    """Stops all action on a machine or a fleet, until it is released or runs out."""

    fleet: str
    machine_id: str | None  # None: the whole fleet
    by: str
    reason: str = ""
    until: float | None = None

    def stands(self, now: float) -> bool:
        return self.until is None or now < self.until


class OrderKind(StrEnum):
    """What `repair`, `down`, `up` or `approve` asks for."""

    MOVE = "move"
    REBOOT = "reboot"
    DOWN = "down"
    UP = "up"
    APPROVE = "approve"  # only in the inbox: a machine's record keeps just its `approval`


@dataclass(frozen=True, slots=True)
class Order:
    """A person's command to a machine or a fleet. It is carried out once, in any mode."""

    kind: OrderKind
    by: str
    at: float
    for_silence: bool = False  # given because SSH does not answer; dropped once it does
    approval: Approval | None = None
    drill: Drill | None = None
    because: str = ""  # set if no person gave it, such as "job worker is done"

    def reason(self, action: str) -> str:
        """Why it is carried out. `action` says what a person did, and follows their name."""
        return self.because or f"{self.by} {action}"

    @property
    def why_it_overrules(self) -> str:
        if self.because:
            return f"{self.because}, so its fleet is being stopped"
        return f"{self.by} has given an order that overrides it"

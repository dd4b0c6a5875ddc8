"""Holds and orders: how a person steps in."""

from dataclasses import dataclass
from enum import StrEnum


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
    """What `repair`, `down` or `up` asks for."""

    MOVE = "move"
    REBOOT = "reboot"
    DOWN = "down"
    UP = "up"


@dataclass(frozen=True, slots=True)
class Order:
    """A person's command to a machine or a fleet. It is carried out once, in any mode."""

    kind: OrderKind
    by: str
    at: float
    for_silence: bool = False  # given because SSH does not answer; dropped once it does

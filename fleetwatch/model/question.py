"""An interruption whose cause the cloud's records may yet give."""

from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.papers import Folder


class Sign(StrEnum):
    """What we saw."""

    OFF = "off"
    GONE = "gone"
    BOOT = "boot"
    DISK = "disk"
    HOST_KEY = "host_key"


@dataclass(frozen=True, slots=True)
class Question:
    machine_id: str
    machine: str
    ref: str  # in lower case
    sign: Sign
    opened: float
    # It happened between these two, by the wall clock.
    after: float
    noticed: float
    not_before: float = 0  # its boot began then, and no earlier deed can have ended that boot
    undone: bool = False  # we have started the machine since, not knowing who stopped it
    may_be_ours: bool = False  # a call of ours was still unaccounted for
    outlives_eviction: bool = False  # an eviction only stops such a machine
    was_halted: bool = False  # so the question is who deallocated it
    overdue: bool = False  # "cause unknown" has been logged, and it is open only for our guess
    is_recheck: bool = False  # asks only whether someone started and stopped it unseen while off

    @property
    def key(self) -> str:
        return key_of(self.machine_id, self.sign, self.opened)


def key_of(machine_id: str, sign: Sign, opened: float) -> str:
    return f"{machine_id}/{sign}/{opened!r}"


QUESTIONS = Folder("question", Question)

"""What needs a person. Each is a state, which is told once it has lasted."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    """Most pressing first, which is the order in a message. The names are public."""

    SUSPENDED = "suspended"
    OWED = "owed"
    UNREACHABLE = "unreachable"
    STORM = "storm"
    SILENT = "silent"
    JOB = "job"
    PARKED = "parked"
    UNREPAIRABLE = "unrepairable"
    UNREPAIRED = "unrepaired"
    LEFT_OFF = "left_off"
    REFUSED = "refused"
    LOST = "lost"
    UNREADY = "unready"
    UNKNOWN = "unknown"
    STUCK = "stuck"
    WAITING = "waiting"
    FLEET = "fleet"
    CHANNEL = "channel"


@dataclass(frozen=True, slots=True)
class Term:
    wait: int  # how long it must last, in multiples of a channel's `patience`
    label: str  # as a message counts it


TERMS = {
    Kind.SUSPENDED: Term(0, "owed a start that is suspended"),
    Kind.OWED: Term(2, "owed a start"),
    Kind.UNREACHABLE: Term(1, "cannot be listed"),
    Kind.STORM: Term(0, "storm"),
    Kind.SILENT: Term(1, "mostly silent"),
    Kind.JOB: Term(0, "job in trouble"),
    Kind.PARKED: Term(0, "parked"),
    Kind.UNREPAIRABLE: Term(0, "cannot be repaired"),
    Kind.UNREPAIRED: Term(0, "faulty in observe mode"),
    Kind.LEFT_OFF: Term(1, "left off"),
    Kind.REFUSED: Term(1, "refused by the cloud"),
    Kind.LOST: Term(2, "lost with no successor"),
    Kind.UNREADY: Term(1, "not ready for work"),
    Kind.UNKNOWN: Term(2, "cannot be judged"),
    Kind.STUCK: Term(6, "stuck"),
    Kind.WAITING: Term(0, "waiting for idle"),
    Kind.FLEET: Term(1, "trouble with the fleet"),
    Kind.CHANNEL: Term(0, "dead channel"),
}


@dataclass(frozen=True, slots=True)
class Matter:
    kind: Kind
    about: str  # which of its kind: a machine's id, a job's name, a finding's code
    subject: str  # as a sentence names it
    reason: str
    machine_id: str | None = None
    job: str | None = None
    part_of: Kind | None = None  # a matter of the whole fleet, which speaks for it

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.about}"


NAMES = tuple(f"{course}.{kind}" for course in ("attention", "resolved") for kind in Kind)

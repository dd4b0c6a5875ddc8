"""What one channel has been told of one fleet, and has yet to be. It never holds the URL."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.events import Entry

# PART mailbox


@dataclass(frozen=True, slots=True)
class Digest:
    """News of any amount, in bounded room: all of it is counted, and some is kept."""

    counts: Mapping[str, int] = field(default_factory=dict)  # by event
    events: tuple[Entry, ...] = ()  # each with its `text`
    first_at: float = 0
    last_at: float = 0


@dataclass(frozen=True, slots=True)
class Message:
    """Once sealed it never changes, so that a repeat is known by its id."""

    id: str
    ts: str
    fleet: str | None
    news: Digest


@dataclass(frozen=True, slots=True)
class AlertState:
    """A matter that is being timed, or has been told."""

    subject: str
    since: float
    told: bool = False
    cleared_at: float | None = None


@dataclass(frozen=True, slots=True)
class DeliveryFailure:
    problem: str
    since: float
    tries: int


@dataclass(frozen=True, slots=True)
class Mailbox:
    read: int  # the last `seq` that has been considered
    cases: Mapping[str, AlertState] = field(default_factory=dict)  # by the matter's key
    waiting: Digest = Digest()
    outgoing: Message | None = None
    tried_at: float = 0
    retry_at: float = 0
    setback: DeliveryFailure | None = None
    paid_until: float = 0  # each message takes its share of the hour


MAILBOXES = DocumentKind("mailbox", Mailbox)  # by the channel's name


# PART attention
# What needs a person. Each is a state, which is told once it has lasted.


class AlertKind(StrEnum):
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
class AlertRule:
    wait: int  # how long it must last, in multiples of a channel's `patience`
    label: str  # as a message counts it


ALERT_RULES = {
    AlertKind.SUSPENDED: AlertRule(0, "owed a start that is suspended"),
    AlertKind.OWED: AlertRule(2, "owed a start"),
    AlertKind.UNREACHABLE: AlertRule(1, "cannot be listed"),
    AlertKind.STORM: AlertRule(0, "storm"),
    AlertKind.SILENT: AlertRule(1, "mostly silent"),
    AlertKind.JOB: AlertRule(0, "job in trouble"),
    AlertKind.PARKED: AlertRule(0, "parked"),
    AlertKind.UNREPAIRABLE: AlertRule(0, "cannot be repaired"),
    AlertKind.UNREPAIRED: AlertRule(0, "faulty in observe mode"),
    AlertKind.LEFT_OFF: AlertRule(1, "left off"),
    AlertKind.REFUSED: AlertRule(1, "refused by the cloud"),
    AlertKind.LOST: AlertRule(2, "lost with no successor"),
    AlertKind.UNREADY: AlertRule(1, "not ready for work"),
    AlertKind.UNKNOWN: AlertRule(2, "cannot be judged"),
    AlertKind.STUCK: AlertRule(6, "stuck"),
    AlertKind.WAITING: AlertRule(0, "waiting for idle"),
    AlertKind.FLEET: AlertRule(1, "trouble with the fleet"),
    AlertKind.CHANNEL: AlertRule(0, "dead channel"),
}


@dataclass(frozen=True, slots=True)
class Alert:
    kind: AlertKind
    about: str  # which of its kind: a machine's id, a job's name, a finding's code
    subject: str  # as a sentence names it
    reason: str
    machine_id: str | None = None
    job: str | None = None
    part_of: AlertKind | None = None  # a matter of the whole fleet, which speaks for it

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.about}"


ALERT_EVENTS = tuple(
    f"{course}.{kind}" for course in ("attention", "resolved") for kind in AlertKind
)

"""Alerts, and the messages that carry them. `policy/alerts.py` decides when one is sent."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.events import Entry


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
    APPROVAL = "approval"
    UNREPAIRED = "unrepaired"
    LEFT_OFF = "left_off"
    REFUSED = "refused"
    LOST = "lost"
    UNREADY = "unready"
    UNKNOWN = "unknown"
    STUCK = "stuck"
    WAITING = "waiting"
    REPEAT_OFFENDER = "repeat_offender"
    IDLE = "idle"
    FLEET = "fleet"
    CHANNEL = "channel"


@dataclass(frozen=True, slots=True)
class AlertRule:
    """When an alert of one kind is sent, and what it is called."""

    wait: int  # how long it must last, in multiples of a channel's `patience`
    label: str  # follows a count in a message: "3 parked"


ALERT_RULES = {
    AlertKind.SUSPENDED: AlertRule(0, "owed a start that is suspended"),
    AlertKind.OWED: AlertRule(2, "owed a start"),
    AlertKind.UNREACHABLE: AlertRule(1, "cannot be listed"),
    AlertKind.STORM: AlertRule(0, "storm"),
    AlertKind.SILENT: AlertRule(1, "mostly silent"),
    AlertKind.JOB: AlertRule(0, "job in trouble"),
    AlertKind.PARKED: AlertRule(0, "parked"),
    AlertKind.UNREPAIRABLE: AlertRule(0, "cannot be repaired"),
    AlertKind.APPROVAL: AlertRule(0, "waiting for approval"),
    AlertKind.UNREPAIRED: AlertRule(0, "faulty in a mode that does not repair"),
    AlertKind.LEFT_OFF: AlertRule(1, "left off"),
    AlertKind.REFUSED: AlertRule(1, "refused by the cloud"),
    AlertKind.LOST: AlertRule(2, "lost with no successor"),
    AlertKind.UNREADY: AlertRule(1, "not ready for work"),
    AlertKind.UNKNOWN: AlertRule(2, "cannot be judged"),
    AlertKind.STUCK: AlertRule(6, "stuck"),
    AlertKind.WAITING: AlertRule(0, "waiting for idle"),
    AlertKind.REPEAT_OFFENDER: AlertRule(0, "failing repeatedly"),
    AlertKind.IDLE: AlertRule(1, "idle and left on"),
    AlertKind.FLEET: AlertRule(1, "trouble with the fleet"),
    AlertKind.CHANNEL: AlertRule(0, "dead channel"),
}

ALERT_EVENTS = tuple(
    f"{family}.{kind}" for family in ("attention", "resolved") for kind in AlertKind
)


@dataclass(frozen=True, slots=True)
class Alert:
    """A state that needs a person. It is worked out afresh each time, and never stored."""

    kind: AlertKind
    about: str  # what it concerns: a machine's id, a job's name, a finding's code
    subject: str  # as a sentence names it
    reason: str
    machine_id: str | None = None
    job: str | None = None
    part_of: AlertKind | None = None  # an alert of the whole fleet, which is sent in its place

    @property
    def key(self) -> str:
        return f"{self.kind}/{self.about}"


@dataclass(frozen=True, slots=True)
class AlertState:
    """How long an alert has been active, and whether one channel has been sent it."""

    subject: str
    since: float
    told: bool = False  # it has been sent
    cleared_at: float | None = None  # when it ended; kept for a while in case it comes back


@dataclass(frozen=True, slots=True)
class Digest:
    """Events waiting to be sent. All are counted, but only some are kept, to bound the size."""

    counts: Mapping[str, int] = field(default_factory=dict)  # by event
    events: tuple[Entry, ...] = ()  # each with its `text`
    first_at: float = 0
    last_at: float = 0


@dataclass(frozen=True, slots=True)
class Message:
    """A digest being sent. It never changes, so a receiver can recognise a repeat by its id."""

    id: str
    ts: str
    fleet: str | None  # None in a test message
    news: Digest


@dataclass(frozen=True, slots=True)
class DeliveryFailure:
    """A channel's run of failed tries."""

    problem: str
    since: float
    tries: int


@dataclass(frozen=True, slots=True)
class Mailbox:
    """What one channel has been sent about one fleet, and what is pending. Never holds the URL."""

    read: int  # the last `seq` that has been considered
    cases: Mapping[str, AlertState] = field(default_factory=dict)  # by the alert's key
    waiting: Digest = Digest()
    outgoing: Message | None = None
    tried_at: float = 0
    retry_at: float = 0
    setback: DeliveryFailure | None = None  # of `outgoing`
    paid_until: float = 0  # for the rate limit: each message adds an hour / `per_hour` to this time


MAILBOXES = DocumentKind("mailbox", Mailbox)  # by the channel's name

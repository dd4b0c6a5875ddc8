"""Events from a cloud's audit log, and the interruptions that wait for one to explain them."""

from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.documents import DocumentKind


class CloudEventKind(StrEnum):
    """What happened to the machine."""

    EVICTED = "evicted"
    STOPPED = "stopped"
    STARTED = "started"
    REBOOTED = "rebooted"
    MOVED = "moved"  # to another host, with a new boot: a redeploy, or the platform's healing
    REIMAGED = "reimaged"  # it has a new OS disk, and so a new host key
    HOST_FAILED = "host_failed"
    DELETED = "deleted"
    CREATED = "created"


class Actor(StrEnum):
    """Who did it."""

    PLATFORM = "platform"  # the cloud, or a service of it that owns the machine
    PERSON = "person"  # or their script: an API caller known not to be fleetwatch
    CALLER = "caller"  # some API caller, who may have been fleetwatch
    FLEETWATCH = "fleetwatch"
    GUEST = "guest"  # the machine's own operating system
    UNKNOWN = "unknown"


@dataclass(frozen=True, slots=True)
class CloudEvent:
    """One entry of a cloud's audit log, in terms that are the same for every cloud."""

    ref: str  # the machine's, in lower case
    name: str
    at: float  # by the cloud's wall clock
    what: CloudEventKind
    actor: Actor
    detail: str  # completes "it was ...": "deallocated by ops@example.com"
    source: str  # "Activity Log", "Resource Health", "state reason", "spot request", "Batch"
    caller: str = ""


class InterruptionSign(StrEnum):
    """What showed us that a machine had been interrupted."""

    OFF = "off"
    GONE = "gone"
    BOOT = "boot"
    DISK = "disk"
    HOST_KEY = "host_key"


@dataclass(frozen=True, slots=True)
class UnexplainedInterruption:
    """An interruption that we saw, stored until a cloud event gives its cause."""

    machine_id: str
    machine: str
    ref: str  # in lower case
    sign: InterruptionSign
    opened: float
    # It happened between these two, by the wall clock.
    after: float
    noticed: float
    not_before: float = 0  # when the interrupted boot began; an earlier event cannot be the cause
    undone: bool = False  # we have started the machine since, not knowing who stopped it
    may_be_ours: bool = False  # one of our own calls may have caused it
    outlives_eviction: bool = False  # an eviction stops this machine, and does not delete it
    was_halted: bool = False  # it was already halted, so the question is who deallocated it
    overdue: bool = False  # logged as "cause unknown", and kept only to check our guess
    # Only checks whether someone started and stopped the machine while we thought it was off.
    is_recheck: bool = False

    @property
    def key(self) -> str:
        return interruption_key(self.machine_id, self.sign, self.opened)


def interruption_key(machine_id: str, sign: InterruptionSign, opened: float) -> str:
    return f"{machine_id}/{sign}/{opened!r}"


UNEXPLAINED_INTERRUPTIONS = DocumentKind("question", UnexplainedInterruption)

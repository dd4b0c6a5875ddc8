"""Everything that is stored about a fleet, apart from its machines and documents."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.orders import Order
from fleetwatch.model.spot_requests import SpotRequest


class Watcher(StrEnum):
    """The kind of process that was watching a fleet."""

    DAEMON = "daemon"
    SWEEP = "sweep"
    COMMAND = "command"  # such as `wait` or `repair`, when nothing else was running


@dataclass(frozen=True, slots=True)
class ObservedPeriod:
    """An unbroken run of listings that worked, by the wall clock. A sweep makes a short one.

    Reports say "nothing happened" only for these periods.
    """

    began: float
    ended: float
    watcher: Watcher | None = None  # the first releases did not store it


OBSERVED_PERIODS = DocumentKind(
    "watch", ObservedPeriod, is_history=True
)  # the latest is in the fleet's record


@dataclass(frozen=True, slots=True)
class Storm:
    """One fault on much of a fleet. Its image may be the cause, so one trial repair goes first."""

    batch: int = 1  # how many of its machines may be under repair at once
    failures: int = 0  # trials in a row that cured nothing
    retry_at: float = 0
    tried: tuple[str, ...] = ()  # ids of the machines whose trial failed


@dataclass(frozen=True, slots=True)
class WorkerCounts:
    """One worker, by the queue's counts."""

    count: float
    score: float
    floor: float = 0  # jobs in flight that an earlier boot left behind
    boot_id: str | None = None


@dataclass(frozen=True, slots=True)
class QueueCounts:
    """The latest reading of the work queue's counts."""

    read_at: float = 0
    tallies: Mapping[str, WorkerCounts] = field(default_factory=dict)  # by machine id
    all_failing: bool = False
    problem: str | None = None  # why the queue could not be read


@dataclass(frozen=True, slots=True)
class FleetRecord:
    """A fleet's stored state."""

    listed_at: float | None = None
    tried_at: float = 0  # the latest listing that failed
    size: int | None = None
    failure: CloudFailure | None = None  # of the latest listing
    mode: str | None = None  # in which it was last listed; the first releases did not store it
    repairing_since: float | None = None  # when it was first listed in a mode that acts
    repairs_begun: tuple[float, ...] = ()  # when, for `per_day`; kept only while that is set
    storms: Mapping[str, Storm] = field(default_factory=dict)  # by finding code
    failed_starts: Mapping[str, float] = field(default_factory=dict)  # the latest, by size
    manual_stops: tuple[float, ...] = ()  # the times of the latest few stops by a person
    # people are stopping machines: until then, a new stop waits for the audit log
    manual_stops_until: float = 0
    guesses_checked_at: float = 0  # when the audit log was last read to check our guesses
    silent: bool = False  # most of its running machines do not answer
    work: QueueCounts = QueueCounts()
    slurm_problem: str | None = None  # why Slurm's nodes could not be read
    spot_requests: Mapping[str, SpotRequest] = field(default_factory=dict)  # by the request's id
    watch: ObservedPeriod | None = None  # the latest
    order: Order | None = None  # the latest `up` or `down` for all of it
    tasks_read_at: float | None = None  # by the wall clock
    delivered: int | None = None  # the last `seq` that was passed to `on_event`

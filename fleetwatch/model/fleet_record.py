"""All that is remembered of a fleet. Stored as JSON, under the same terms as a machine's record."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.orders import Order

# PART watch
# When a fleet was being watched, so that "nothing happened" is said only of those times.


@dataclass(frozen=True, slots=True)
class ObservedPeriod:
    """An unbroken run of listings that worked, by the wall clock. A sweep makes a short one."""

    began: float
    ended: float


OBSERVED_PERIODS = DocumentKind(
    "watch", ObservedPeriod, is_history=True
)  # the latest is in the fleet's record


# PART fleet_record


@dataclass(frozen=True, slots=True)
class Storm:
    batch: int = 1  # how many of its machines may be under repair at once
    failures: int = 0  # trials in a row that cured nothing
    retry_at: float = 0
    tried: tuple[str, ...] = ()  # ids of the machines whose trial came to nothing


@dataclass(frozen=True, slots=True)
class WorkerCounts:
    """One worker, by the queue's counts."""

    count: float
    score: float
    floor: float = 0  # jobs in flight that an earlier boot left behind
    boot_id: str | None = None


@dataclass(frozen=True, slots=True)
class QueueCounts:
    read_at: float = 0
    tallies: Mapping[str, WorkerCounts] = field(default_factory=dict)  # by machine id
    all_failing: bool = False
    problem: str | None = None  # why the queue could not be read


@dataclass(frozen=True, slots=True)
class FleetRecord:
    listed_at: float | None = None
    tried_at: float = 0  # the latest listing that failed
    size: int | None = None
    failure: CloudFailure | None = None  # of the latest listing
    repairing_since: float | None = None  # when it was first listed in repair mode
    storms: Mapping[str, Storm] = field(default_factory=dict)  # by finding code
    failed_starts: Mapping[str, float] = field(default_factory=dict)  # the latest, by size
    manual_stops: tuple[float, ...] = ()  # when a person made the latest few
    manual_stops_until: float = 0  # a stop that is first seen by then waits for its record
    guesses_checked_at: float = 0  # when the records were last read for overdue questions
    silent: bool = False  # most of its running machines do not answer
    work: QueueCounts = QueueCounts()
    watch: ObservedPeriod | None = None  # the latest
    order: Order | None = None  # the latest `up` or `down` for all of it
    tasks_read_at: float | None = None  # by the wall clock
    delivered: int | None = None  # the last `seq` that `on_event` has had

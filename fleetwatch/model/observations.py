"""What probes have shown over time, which one probe cannot tell. Stored in a machine's record."""

from dataclasses import dataclass

from fleetwatch.model.health import Symptom


@dataclass(frozen=True, slots=True)
class Noted:
    """A symptom that was read once, from a log, and so must be remembered."""

    symptom: Symptom
    boot_id: str
    at: float  # its latest reading
    first_at: float = 0
    readings: int = 1  # probes that found it
    old: bool = False  # from before our first look at that log
    survived: bool = False  # it is old, and its cards may have been in use since
    lines: tuple[str, ...] = ()  # digests of a job log's latest few, to compare with the peers'
    compared: bool = False  # the peers have been probed since its first reading
    shared: bool = False  # a peer has shown the same line
    accounts_for: int = 0  # of an Xid 94: its card's count of errors, as it rose with the line
    accounted_at: float = 0


@dataclass(frozen=True, slots=True)
class NewBoot:
    """A boot that had no work to lose when we first looked."""

    seen_at: float
    judged_at: float | None = None  # when a probe first read all of it
    codes: tuple[str, ...] = ()  # of the faults that it showed then


@dataclass(frozen=True, slots=True)
class Sample:
    at: float
    use: int | None  # percent, of its busiest card


@dataclass(frozen=True, slots=True)
class IdleWait:
    """How a machine is used while it has a fault that running work survives."""

    since: float
    idle_since: float | None = None  # no probe has found a compute process from then on
    samples: tuple[Sample, ...] = ()
    due_since: float | None = None  # the wait is over, for as long as this is set
    has_worker: bool = False  # a `member` job's, which is to be ended first


@dataclass(frozen=True, slots=True)
class Probation:
    """A repaired machine has yet to work for a while without a fault that any boot erases."""

    codes: tuple[str, ...]
    since: float
    working_since: float | None = None

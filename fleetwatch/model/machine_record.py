"""All that is stored of a machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.health import (
    UNREACHABLE,
    Finding,
    Symptom,
    Urgency,
    Verdict,
    most_urgent,
    worst_verdict,
)
from fleetwatch.model.machine import Machine, Power, StopCause, StopRecord
from fleetwatch.model.orders import Order
from fleetwatch.model.repair import Attempt, Block, Card, Refusal, Repair


@dataclass(frozen=True, slots=True)
class LoggedSymptom:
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
class UsageSample:
    """One probe's reading of how hard a machine's GPUs are working."""

    at: float
    use: int | None  # percent, of its busiest card


@dataclass(frozen=True, slots=True)
class IdleWait:
    """How a machine is used while it has a fault that running work survives."""

    since: float
    idle_since: float | None = None  # no probe has found a compute process from then on
    samples: tuple[UsageSample, ...] = ()
    due_since: float | None = None  # the wait is over, for as long as this is set
    has_worker: bool = False  # a `member` job's, which is to be ended first


@dataclass(frozen=True, slots=True)
class Probation:
    """A repaired machine has yet to work for a while without a fault that any boot erases."""

    codes: tuple[str, ...]
    since: float
    working_since: float | None = None


_HOUR = 3600


@dataclass(frozen=True, slots=True)
class JobFailures:
    """How many failed jobs the probes found in a machine's logs, within one hour."""

    first: float
    last: float
    count: int

    def key(self, machine_id: str) -> str:
        return f"{machine_id}/{self.first!r}"


def add_failures(before: JobFailures | None, more: int, now: float) -> JobFailures:
    if before is None or now >= before.first + _HOUR:
        return JobFailures(now, now, more)
    return JobFailures(before.first, now, before.count + more)


# Documents, not events: a machine that fails a job every few seconds must not flood the log.
JOB_FAILURES = DocumentKind("failures", JobFailures, is_history=True)


@dataclass(frozen=True, slots=True)
class Outage:
    """A period in which a machine is off, from when we saw it so."""

    since: float
    witnessed: bool  # we saw it running shortly before
    stop: StopRecord | None = None
    wait_until: float = 0  # for the audit log, where a person's stop is likely
    halted: bool = False  # it has been seen off but still on its host

    @property
    def cause(self) -> StopCause | None:
        return self.stop.cause if self.stop else None


@dataclass(frozen=True, slots=True)
class Parking:
    """Repairs have not mended the machine, so it is left alone until a set time."""

    until: float
    off: bool = False  # we stopped it, and owe it a start
    stays_on: bool = False  # it would not stop
    tried: bool = False  # it has had its one more try


@dataclass(frozen=True, slots=True)
class PendingReady:
    """The machine's `ready` hook has yet to succeed, and it may be drained meanwhile."""

    drained: bool = False
    drained_boot: str | None = None
    drains_left: int = 0  # further tries, while no drain of that boot has succeeded
    for_notice: bool = False  # drained ahead of an eviction, not for a repair
    ordered: bool = False  # by a person, so observe mode does not hold it back
    tries: int = 0
    retry_at: float = 0
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class RestartCheck:
    """What `restart_if` last said."""

    given: bool
    at: float


@dataclass(frozen=True, slots=True)
class MachineRecord:
    """What we remember of a machine. Policy reads one, and returns the next in a `Change`."""

    fleet: str
    machine: Machine  # as last seen
    # When each of its fields last changed, and when it left each power state.
    superseded: Mapping[str, float] = field(default_factory=dict)
    in_doubt: bool = False  # a listing says otherwise, and a direct read is to decide
    departed: bool = False  # deleted, or no longer selected
    adopted_at: float = 0  # when the fleet began to watch it
    replaces: str | None = None  # the vacancy that it has filled

    up_since: float | None = None  # when we last saw it come up, or first saw it running
    booting_since: float | None = None  # until a probe has judged that boot
    unanswered_since: float | None = None  # a boot of known age that has never offered SSH
    power_since: float = 0
    outage: Outage | None = None
    guessed_at: float = 0  # the last outage that ended with its cause unknown
    undone_stop: str | None = None  # we undid a person's stop, so it is to be stopped again
    vouched_at: float = 0  # when a person last ordered it up
    ours_until: float = 0  # a call of ours is unaccounted for: if it goes off by then, we did that

    boot_id: str | None = None
    booted_at: float | None = None  # by its own uptime
    well_until: float | None = None  # its last good probe, noted when it ceases to be fit
    may_have_moved: bool = False  # it rebooted without us, and its cards are yet to be read
    doubts_key: bool = False  # it offers another host key, and that has been logged
    new_key_until: float = 0  # the cloud has shown a reimage, so a new key is expected

    findings: tuple[Finding, ...] | None = None  # None until this boot has been probed
    faulty_since: float | None = None
    noted: tuple[LoggedSymptom, ...] = ()  # what this boot's logs have shown
    bookmarks: Mapping[str, str] = field(default_factory=dict)  # where each probe left off
    failures: JobFailures | None = None  # of the latest hour that had any
    outlier: Symptom | None = None  # by the queue's counts
    busy: bool | None = None  # noted only while it has a fault
    new_boot: NewBoot | None = None
    idle_wait: IdleWait | None = None
    awaits_peers: bool = False  # what it shows counts only once its peers have been probed
    boot_took: float = 0  # the longest that a boot of it was seen to need before it answered
    host_failing_since: float | None = None  # by the cloud's check
    kernel_log_read: str | None = None  # the boot whose kernel log a probe has read
    cards: tuple[Card, ...] = ()  # as last read
    most_gpus: int = 0  # that it has shown at this size

    repair: Repair | None = None
    attempts: tuple[Attempt, ...] = ()
    restarts: tuple[float, ...] = ()  # when we started it of late, other than after an eviction
    rebooted_for_silence: bool = False  # and it has not answered since
    probation: Probation | None = None
    refusal: Refusal | None = None  # of its latest repair, by the cloud
    parking: Parking | None = None
    times_parked: int = 0  # in a row
    unready: PendingReady | None = None
    consent: RestartCheck | None = None  # what `restart_if` last said
    order: Order | None = None
    down: bool = False  # by order, until someone starts it
    block: Block | None = None  # the last one logged, so that it is logged once

    @property
    def verdict(self) -> Verdict | None:
        if self.machine.power is not Power.RUNNING:
            return None
        return Verdict.UNKNOWN if self.findings is None else worst_verdict(self.findings)

    @property
    def is_fit(self) -> bool:
        return self.verdict is not None and self.verdict.is_fit

    @property
    def faults(self) -> list[Finding]:
        """The findings that call for a remedy, worst first."""
        return [finding for finding in self.findings or () if finding.verdict.is_fault]

    @property
    def urgency(self) -> Urgency | None:
        return most_urgent(self.findings or ())

    @property
    def owed_start(self) -> bool:
        if self.repair:
            return self.repair.owes_start
        our_outage = self.outage is not None and self.outage.since <= self.ours_until
        return our_outage or bool(self.parking and self.parking.off)

    @property
    def is_drained(self) -> bool:
        running = self.machine.power is Power.RUNNING
        return running and self.unready is not None and self.unready.drained

    @property
    def has_new_boot(self) -> bool:
        """Whether a probe has shown a later boot than the one in which its repair began."""
        return self.repair is not None and self.boot_id not in (None, self.repair.boot_id)

    @property
    def faces_eviction(self) -> bool:
        return self.has("notice.eviction") or self.has("cloud.eviction")

    @property
    def is_unreachable(self) -> bool:
        """Whether its latest probe got no answer over SSH."""
        return self.has(UNREACHABLE)

    def has(self, code: str) -> bool:
        return any(finding.code == code for finding in self.findings or ())

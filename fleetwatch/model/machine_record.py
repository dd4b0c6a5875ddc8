"""Everything that is stored about a machine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from fleetwatch.model.approvals import Approval
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.consoles import SerialConsole
from fleetwatch.model.cordons import Cordon
from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.faults import FaultRecord
from fleetwatch.model.health import (
    UNREACHABLE,
    Finding,
    Symptom,
    Urgency,
    Verdict,
    most_urgent,
    worst_verdict,
)
from fleetwatch.model.idleness import CpuSample, IdleStop, Lull
from fleetwatch.model.machine import Machine, Power, StopCause, StopRecord
from fleetwatch.model.orders import Order
from fleetwatch.model.repair import Attempt, Block, Card, Refusal, Repair
from fleetwatch.model.slurm import NodeMatch


@dataclass(frozen=True, slots=True)
class LoggedSymptom:
    """A symptom from a log. It is stored because a probe reads each line only once."""

    symptom: Symptom
    boot_id: str
    at: float  # when a probe last found it
    first_at: float = 0
    # How many probes have found it. Reset to 0 while a peer's job log shows the same code, so 0
    # also means "other machines fail in the same way".
    readings: int = 1
    old: bool = False  # it was already in the log when we first read this boot's logs
    survived: bool = False  # it is old, and the GPUs may have been in use since
    lines: tuple[str, ...] = ()  # hashes of its latest few job log lines, to compare with peers'
    compared: bool = False  # the peers have been probed since it was first found
    shared: bool = False  # a peer has shown the same line
    accounts_for: int = 0  # for an Xid 94: the ECC error total that it explains
    accounted_at: float = 0


@dataclass(frozen=True, slots=True)
class NewBoot:
    """A boot so new, when we first probed it, that a repair would lose no work."""

    seen_at: float
    judged_at: float | None = None  # when a probe first gave no `unknown` finding
    codes: tuple[str, ...] = ()  # the faults that it showed up to then


@dataclass(frozen=True, slots=True)
class UsageSample:
    """One probe's reading of how hard a machine's GPUs are working."""

    at: float
    use: int | None  # percent, of its busiest card


@dataclass(frozen=True, slots=True)
class IdleWait:
    """Tracks a machine's use while its repair waits for it to be idle."""

    since: float
    idle_since: float | None = None  # every probe since then has found the machine idle
    samples: tuple[UsageSample, ...] = ()
    due_since: float | None = None  # when the repair became due; None while it must wait
    has_worker: bool = False  # it runs a worker of a restart = "member" job, to be ended first


@dataclass(frozen=True, slots=True)
class Probation:
    """A reboot hides these faults, so the repair is trusted only after a period of work."""

    codes: tuple[str, ...]
    since: float
    working_since: float | None = None


@dataclass(frozen=True, slots=True)
class SlowCard:
    """A card that has been far slower than others of its model whenever it was under load."""

    gpu: int
    since: float
    symptom: Symptom | None = None  # once that has lasted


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
    """A period in which a machine is off. It begins when we first see the machine off."""

    since: float
    witnessed: bool  # we saw it running shortly before
    stop: StopRecord | None = None
    wait_until: float = 0  # a person probably stopped it, so wait for the audit log until then
    halted: bool = False  # it has been seen off but still on its host

    @property
    def cause(self) -> StopCause | None:
        return self.stop.cause if self.stop else None


@dataclass(frozen=True, slots=True)
class Parking:
    """Repairs have not fixed the machine, so it is left alone until a set time."""

    until: float
    off: bool = False  # we stopped it, and owe it a start
    stays_on: bool = False  # our attempt to stop it failed
    tried: bool = False  # it has had the one further repair that follows the rest


@dataclass(frozen=True, slots=True)
class PendingReady:
    """Present until the machine's `ready` hook succeeds. Also records any drain before that."""

    drained: bool = False
    drained_boot: str | None = None
    drains_left: int = 0  # tries left for the drain hook in that boot; 0 once it succeeds
    for_notice: bool = False  # drained ahead of an eviction, not for a repair
    ordered: bool = False  # by a person, so observe mode does not hold it back
    tries: int = 0
    retry_at: float = 0
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class RestartCheck:
    """The latest answer of the `restart_if` hook. `given` is True if it allowed the start."""

    given: bool
    at: float
    is_unclear: bool = False  # it timed out, or exited with neither 0 nor 1


@dataclass(frozen=True, slots=True)
class MachineRecord:
    """What we remember of a machine. Policy reads one, and returns the next in a `Change`."""

    fleet: str
    machine: Machine  # as last seen
    # When each field of `machine` last changed, and when it left each power state. Used to
    # recognise a stale listing.
    superseded: Mapping[str, float] = field(default_factory=dict)
    in_doubt: bool = False  # a listing disagrees with this record; a direct read will decide
    departed: bool = False  # deleted, or no longer selected
    adopted_at: float = 0  # when the fleet began to watch it
    replaces: str | None = None  # the vacancy that it has filled

    up_since: float | None = None  # when we last saw it come up, or first saw it running
    booting_since: float | None = None  # when this boot began; None once a probe has judged it
    # When we began to wait for a new boot to answer SSH. None once it answers, or if we do not know
    # when the boot began.
    unanswered_since: float | None = None
    power_since: float = 0
    outage: Outage | None = None
    # The start of the latest outage that we ended on the guess that it was an eviction.
    guessed_at: float = 0
    # Set if we started a machine that a person had stopped, so it must be stopped again. Holds the
    # cloud's description of that stop.
    undone_stop: str | None = None
    # When someone last ordered it up or started it. This overrides any earlier stop by a person.
    vouched_at: float = 0
    # A call of ours may still take effect: if the machine goes off by then, we owe it a start.
    ours_until: float = 0

    boot_id: str | None = None
    booted_at: float | None = None  # calculated from the machine's uptime
    # the time of its last good probe, stored when it stops being fit
    well_until: float | None = None
    # It rebooted without us, and we have not yet checked whether its GPUs changed.
    may_have_moved: bool = False
    doubts_key: bool = False  # it offers another host key, and that has been logged
    new_key_until: float = 0  # the cloud has shown a reimage, so a new key is expected

    findings: tuple[Finding, ...] | None = None  # None until this boot has been probed
    faulty_since: float | None = None
    noted: tuple[LoggedSymptom, ...] = ()  # what this boot's logs have shown
    bookmarks: Mapping[str, str] = field(default_factory=dict)  # where each probe left off
    failures: JobFailures | None = None  # of the latest hour that had any
    # set if the queue's counts show it failing far more than its peers
    outlier: Symptom | None = None
    busy: bool | None = None  # whether work runs on its GPUs; stored only while it has a fault
    new_boot: NewBoot | None = None
    idle_wait: IdleWait | None = None
    lull: Lull | None = None
    cpu_sample: CpuSample | None = None  # only of a machine with no GPU
    awaits_peers: bool = False  # its evidence counts only after its peers have been probed
    boot_took: float = 0  # the longest that any of its boots was seen to take to answer SSH
    host_failing_since: float | None = None  # by the cloud's check
    kernel_log_read: str | None = None  # the boot whose kernel log a probe has read
    cards: tuple[Card, ...] = ()  # as last read
    cards_read_in: str | None = None  # the boot; in a later one it may have other cards
    most_gpus: int = 0  # the most GPUs that it has shown at its current size
    slow_cards: tuple[SlowCard, ...] = ()
    physical_host: str | None = None  # in this boot, if the guest names it
    open_fault: FaultRecord | None = None  # its latest fault, until it is fit again
    repeat_faults: int = 0  # of the worst repeat offender among itself, its cards and its host
    # Its repair checks have yet to pass. Holds the id of the boot that was repaired, or "".
    checks_owed_after: str | None = None

    repair: Repair | None = None
    attempts: tuple[Attempt, ...] = ()
    restarts: tuple[float, ...] = ()  # when we recently started it, other than after an eviction
    rebooted_for_silence: bool = False  # and it has not answered since
    console: SerialConsole | None = None
    probation: Probation | None = None
    refusal: Refusal | None = None  # set if the cloud refused its latest repair
    parking: Parking | None = None
    times_parked: int = 0  # in a row
    unready: PendingReady | None = None
    cordon: Cordon | None = None  # set while it is owed an uncordon
    slurm: NodeMatch | None = None  # None until Slurm has been read
    consent: RestartCheck | None = None  # what `restart_if` last said
    order: Order | None = None
    approval: Approval | None = None  # in ask mode, until its repair ends or it lapses
    down: bool = False  # it was ordered down, and stays off until someone starts it
    down_because: str = ""  # the `because` of its latest order, as when a job's end stops it
    idle_stop: IdleStop | None = None  # with `down`: it was `on_idle` that ordered it
    block: Block | None = None  # the last one logged, so that it is logged once

    @property
    def verdict(self) -> Verdict | None:
        if self.machine.power is not Power.RUNNING:
            return None
        return Verdict.UNKNOWN if self.findings is None else worst_verdict(self.findings)

    @property
    def is_fit(self) -> bool:
        return (verdict := self.verdict) is not None and verdict.is_fit

    @property
    def faults(self) -> list[Finding]:
        """The findings that call for a remedy, worst first."""
        return [finding for finding in self.findings or () if finding.verdict.is_fault]

    @property
    def urgency(self) -> Urgency | None:
        return most_urgent(self.findings) if self.findings else None

    @property
    def owed_start(self) -> bool:
        if self.repair:
            return self.repair.owes_start
        our_outage = self.outage is not None and self.outage.since <= self.ours_until
        # What `on_idle` stopped is started only when there is work for it.
        return (our_outage and self.idle_stop is None) or bool(self.parking and self.parking.off)

    @property
    def idle_since(self) -> float | None:
        """When its work ended, if that was at least `idle_after` ago."""
        lull = self.lull
        is_idle = lull and lull.is_idle and lull.boot_id == self.boot_id and self.is_fit
        return lull.since if lull and is_idle else None

    @property
    def is_idle(self) -> bool:
        return self.idle_since is not None

    @property
    def is_stopping_for_idleness(self) -> bool:
        return self.repair is not None and self.repair.need.is_idle_stop

    @property
    def is_stopped_for_idleness(self) -> bool:
        """False again if the cloud's records show that a person has stopped it since."""
        if self.idle_stop is None:
            return False
        stop = self.outage.stop if self.outage else None
        is_later = stop and (stop.logged_at or 0) > self.idle_stop.at
        return not (stop and is_later and stop.actor is Actor.PERSON)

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

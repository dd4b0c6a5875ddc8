"""A repair as it is stored, and the blocks that delay one. `policy/repair.py` advances it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum

from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.health import Evidence, Urgency
from fleetwatch.model.idleness import IDLE
from fleetwatch.model.machine import Action
from fleetwatch.model.orders import Order

OVERDUE = "Overdue"  # the code of a call that has passed its deadline


class Remedy(StrEnum):
    """What a repair sets out to do. `STEPS` has the steps of each."""

    START = "start"
    REBOOT = "reboot"
    MOVE = "move"
    REDEPLOY = "redeploy"
    REPLACE = "replace"
    PARK = "park"
    RESUME = "resume"  # make an owed start that is no part of a move
    DOWN = "down"

    @property
    def is_repair_attempt(self) -> bool:
        """Whether it tries to fix a fault, and so counts towards parking the machine."""
        return RepairStep.VERIFY in STEPS[self] or self is Remedy.REPLACE

    @property
    def is_limited(self) -> bool:
        """Whether it takes a running machine out of work, and so counts against the limit."""
        return self in (Remedy.REBOOT, Remedy.MOVE, Remedy.REDEPLOY, Remedy.REPLACE, Remedy.PARK)

    @property
    def actions(self) -> list[Action]:
        return [step.action for step in STEPS[self] if step.action]


class RepairStep(StrEnum):
    """One step of a repair. Most are one call to the cloud."""

    DRAIN = "drain"
    STOP = "stop"
    START = "start"
    REBOOT = "reboot"
    REDEPLOY = "redeploy"
    REPLACE = "replace"
    VERIFY = "verify"

    @property
    def action(self) -> Action | None:
        return None if self in (RepairStep.DRAIN, RepairStep.VERIFY) else Action(self.value)


STEPS: Mapping[Remedy, tuple[RepairStep, ...]] = {
    Remedy.START: (RepairStep.START,),
    Remedy.REBOOT: (RepairStep.DRAIN, RepairStep.REBOOT, RepairStep.VERIFY),
    Remedy.MOVE: (RepairStep.DRAIN, RepairStep.STOP, RepairStep.START, RepairStep.VERIFY),
    Remedy.REDEPLOY: (RepairStep.DRAIN, RepairStep.REDEPLOY, RepairStep.VERIFY),
    Remedy.REPLACE: (RepairStep.DRAIN, RepairStep.REPLACE),  # a vacancy then tracks the successor
    Remedy.PARK: (RepairStep.DRAIN, RepairStep.STOP),
    Remedy.RESUME: (RepairStep.START, RepairStep.VERIFY),
    Remedy.DOWN: (RepairStep.DRAIN, RepairStep.STOP),
}


class CallState(StrEnum):
    """Where the step's latest call stands."""

    NONE = "none"  # not made, or known to have done nothing
    SENT = "sent"  # stored before it goes out, so it may or may not have arrived
    ACCEPTED = "accepted"


class RepairEnding(StrEnum):
    """How a repair ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


@dataclass(frozen=True, slots=True)
class Need:
    """What a machine needs: a remedy, and the grounds for it."""

    remedy: Remedy
    code: str
    reason: str
    evidence: Evidence = field(default_factory=dict)
    order: Order | None = None  # set if a person asked for it
    urgency: Urgency | None = None  # of the fault to be repaired

    @property
    def is_idle_stop(self) -> bool:
        return self.code == IDLE and self.remedy is Remedy.DOWN


@dataclass(frozen=True, slots=True)
class Card:
    """What we store about a GPU, to check later whether it is the same card or has got worse."""

    uuid: str
    bus_id: str
    identity: str | None  # None for a vGPU
    errors: int | None  # uncorrectable, in its lifetime
    errors_at_first: int | None  # when first seen on this machine
    serial: str = ""  # kept for support, since a lost card cannot be asked
    index: int | None = None  # its number in nvidia-smi
    model: str = ""


@dataclass(frozen=True, slots=True)
class Repair:
    """A repair under way. It is stored before each call, so any process can carry it on."""

    need: Need
    began: float
    boot_id: str | None  # the boot that had the fault
    cards: tuple[Card, ...]  # and its cards, to tell whether the hardware changes
    step: RepairStep
    step_began: float
    codes: tuple[str, ...] = ()  # of every fault to be repaired
    suspects: tuple[str, ...] = ()  # identities of the cards at fault
    call: CallState = CallState.NONE
    called_at: float = 0
    token: str | None = None  # while the cloud is still carrying the call out
    tries: int = 0
    failure: CloudFailure | None = None  # this step's latest
    retry_at: float = 0
    started_at: float | None = None  # when the faulty boot began, if the cloud reports that
    spoiled_work: bool = False  # when it began, the machine had a first-hand `now` fault
    physical_host: str | None = None  # that the faulty boot ran on, if the guest named it
    restarts: int = 0  # how many starts ended with the machine off again before it was verified
    unannounced: bool = False  # it retries a refused call, and is logged only if not refused again

    @property
    def is_overdue(self) -> bool:
        return self.failure is not None and self.failure.code == OVERDUE

    @property
    def has_touched(self) -> bool:
        """Whether any call of it may have reached the cloud."""
        if self.step is RepairStep.DRAIN:
            return False
        return self.tries > 0 or self.step.action is not self.need.remedy.actions[0]

    @property
    def has_moved(self) -> bool:
        """Whether we have seen the machine off, so that any boot from here on is a new one."""
        starts = RepairStep.START in STEPS[self.need.remedy]
        return starts and self.step in (RepairStep.START, RepairStep.VERIFY)

    @property
    def is_accepted_start(self) -> bool:
        """Whether it is only a start, and the cloud has taken the call."""
        return self.need.remedy is Remedy.START and self.call is CallState.ACCEPTED

    @property
    def owes_start(self) -> bool:
        stops_for_a_while = self.need.remedy in (Remedy.MOVE, Remedy.PARK)
        resumes = self.need.remedy is Remedy.RESUME
        return self.step is not RepairStep.VERIFY and (
            resumes or (stops_for_a_while and self.has_touched)
        )


@dataclass(frozen=True, slots=True)
class Attempt:
    """A repair that has ended, kept to limit a machine's repairs and to choose the next remedy."""

    remedy: Remedy
    code: str
    began: float
    ending: RepairEnding
    same_hardware: bool = False
    ended: float = 0
    could_work: bool = False  # as far as we knew, the machine could still work when this began


@dataclass(frozen=True, slots=True)
class Refusal:
    """The cloud turned down a repair's first call, so the machine was never touched."""

    failure: CloudFailure
    times: int
    retry_at: float


class BlockCode(StrEnum):
    """Which guard refused. The values are stored, and are the public `code` of events."""

    # Of any action
    HOLD = "hold"
    OVERLAP = "overlap"  # another fleet selects the machine too
    OBSERVE = "observe"  # the mode does not allow it, or this is a dry run
    CANNOT = "cannot"  # the cloud or the config does not allow it
    CLOUD = "cloud"  # the cloud cannot be read
    RESTART_IF = "restart_if"  # that hook said no
    DOWN = "down"  # a person wants the machines off

    # Of a repair
    OWN_MACHINE = "own_machine"  # fleetwatch runs on it
    HANDOVER = "handover"  # fleetwatch runs on it, but can pass the fleet to another replica
    PARKED = "parked"
    MASS_STOP = "mass_stop"  # perhaps stopped on purpose, so the audit log is awaited
    RESTARTS = "restarts"  # it keeps going off after each start
    BUSY = "busy"  # running work survives the fault
    CONFIRMING = "confirming"  # waits briefly for another probe, so is not stored or logged
    APPROVAL = "approval"  # ask mode: nobody has approved it yet
    PER_DAY = "per_day"  # the fleet has had its repairs for the day
    REFUSED = "refused"  # by the cloud
    COMES_BACK = "comes_back"  # the cloud will start it again by itself
    STORM = "storm"
    CAPACITY = "capacity"  # it can still work, and starts of its size are failing
    LIMIT = "limit"  # the repair limit is reached
    BUDGET = "budget"  # unused; the first release stored it for a machine that we now park

    # Of a launch that would fill a vacancy
    DELETED = "deleted"  # by a person
    CAUSE_UNKNOWN = "cause_unknown"  # so a person may have deleted it

    # Of a job
    SIZE = "size"  # too few machines are fit for work
    UNATTENDED = "unattended"  # this process will not stay to see it through
    UNCONFIRMED = "unconfirmed"  # a member may still be running
    SILENT = "silent"  # a member does not answer
    UNSEARCHED = "unsearched"  # a machine that does not answer may be running it
    DUPLICATE = "duplicate"  # another copy of it is running
    FOREIGN = "foreign"  # another fleet runs a job of this name
    RENAMED = "renamed"  # its command still runs under its old name
    REMOVED = "removed"  # from the config
    RETRIES = "retries"  # none is left
    FAILING = "failing"  # it is retried forever, and keeps failing
    STALLED = "stalled"  # and it may not be relaunched
    PROGRESS = "progress"  # its progress file cannot be read
    UNUSED = "unused"  # machines still run, though it has finished on them

    OTHER = "other"  # a later release has stored a code that this one does not know

    @classmethod
    def _missing_(cls, value: object) -> "BlockCode":
        """Replicas of two releases may share a store, and each must load the other's records."""
        return cls.OTHER

    @property
    def is_queued(self) -> bool:
        """Whether this block ends when another machine's repair does."""
        return self in (BlockCode.LIMIT, BlockCode.STORM, BlockCode.CAPACITY)


@dataclass(frozen=True, slots=True)
class Block:
    """Why something that is needed is not being done: a code for programs, a reason for people."""

    code: BlockCode
    reason: str

"""Jobs: their stored records, the calls to their members, and what a search of a machine finds.

A job runs as a series of generations. A generation has a member on each of its machines, and the
member of rank 0 is the head.

Records are stored as JSON under these field names: add fields with defaults, and rename none.
`began` and `ended` are by the wall clock, for people. Every other time is by the steady one.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Literal, NamedTuple

from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.events import timestamp
from fleetwatch.model.hostfile import HostfileFormat, Placeholders
from fleetwatch.model.machine import Machine
from fleetwatch.model.repair import Block
from fleetwatch.model.stalls import Progress, Stall

_HOSTFILE = "fleetwatch-hostfile"  # stands in for the host file's path


class JobEvent(StrEnum):
    """Each has `job`. Those of a generation have its number in `evidence["generation"]`."""

    ORDERED = "job.ordered"  # code: start or stop
    PLANNED = "job.planned"  # what observe mode would have launched, or what was adopted
    ADOPTED = "job.adopted"  # it was found running, and the store did not know
    WAITING = "job.waiting"  # code: what for
    ATTENTION = "job.attention"  # code: what for
    STARTED = "job.started"  # evidence: Generation.as_json()
    MEMBER_STARTED = "job.member_started"  # a later launch under restart = "member"
    MEMBER_EXITED = "job.member_exited"  # by itself; evidence: Member.as_json()
    MEMBER_LOST = "job.member_lost"  # code: a MemberLoss; evidence: Member.as_json()
    STALLED = "job.stalled"  # evidence: Generation.as_json(), or under "member" Member.as_json()
    # code: lost, stopped, duplicate, stalled, or exited (cause not yet known)
    STOPPING = "job.stopping"
    ENDED = "job.ended"  # every member is dead; code: an EndCause; evidence: Generation.as_json()
    DONE = "job.done"
    FAILED = "job.failed"  # its retries are spent


class MemberLoss(StrEnum):
    """How a job lost a machine."""

    EVICTED = "evicted"
    OFF = "off"  # and the cloud had not yet said why
    GONE = "gone"  # deleted, or no longer in the fleet
    REBOOTED = "rebooted"
    NOTICE = "notice"  # about to be evicted
    CONDEMNED = "condemned"  # a probe found a fault, or the machine is under repair
    DOWN = "down"  # by a person
    SILENT = "silent"  # it stopped answering, and its part in the job is known to be over


class EndCause(StrEnum):
    """Why a generation ends."""

    DONE = "done"
    FAILED = "failed"  # it exited or stalled, and a fresh listing and probe showed no loss
    LOST = "lost"
    STOPPED = "stopped"  # by a person


class MemberStage(StrEnum):
    """How far a member's launch has got."""

    LAUNCHING = "launching"  # stored before the launch goes out, so it may or may not have arrived
    RUNNING = "running"
    STOPPING = "stopping"  # stored before the signal goes out
    DEAD = "dead"  # confirmed by SSH, a new boot id or the cloud's power state


@dataclass(frozen=True, slots=True)
class Member:
    """One launch on one machine. Under `on = "head"`, only rank 0 runs the command."""

    machine_id: str
    machine: str  # its name
    address: str  # the private one
    rank: int
    boot_id: str  # the launch is good for this boot only
    began: float
    launch: int = 1  # counts within its generation
    stage: MemberStage = MemberStage.LAUNCHING
    ended: float | None = None
    status: int | None = None  # the command's exit status, if it left one
    exited: bool = False  # by itself, before we told it to stop
    loss: MemberLoss | None = None
    detail: str = ""  # of the loss, the exit or the stall; completes "the machine ..."
    stop_since: float | None = None
    silent_since: float | None = None
    # set until we know whether the job or its machine caused the exit or the stall
    exit_seen_at: float | None = None
    failures: int = 0  # of this rank, in a row
    retry_at: float = 0  # of a finished member: when we learned that it had finished
    signalled: bool = False  # it was signalled to end, so even a status of 0 is not "done"
    ordered: bool = False  # by a person, so observe mode does not hold its launch back
    slots: int | None = None  # for the host file
    user: str | None = None  # the SSH user that launched it; another could not see its processes
    seen: Machine | None = None  # its machine, so that we can reach it after it leaves the fleet
    progress: Progress | None = None  # read only for a job with `stall_after`
    stall: Stall | None = None
    finishes: int = 0  # how often in a row this rank has exited 0 and been launched again

    @property
    def is_live(self) -> bool:
        """Whether it may be running."""
        return self.stage is not MemberStage.DEAD

    @property
    def is_working(self) -> bool:
        """Whether it runs, and nothing has happened that ends it."""
        return self.stage is MemberStage.RUNNING and not (self.exited or self.loss or self.stall)

    @property
    def ran_for(self) -> float:
        """How long an ended member worked. The time that it spent stalled does not count."""
        return (self.ended or self.began) - self.began - (self.stall.quiet if self.stall else 0)

    @property
    def is_missing(self) -> bool:
        """Whether it is a rank of an adopted generation that was found on no machine."""
        return not self.machine_id

    @property
    def is_finished(self) -> bool:
        return self.exited and self.status == 0 and not self.signalled

    def as_json(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "machine_id": self.machine_id,
            "address": self.address,
            "rank": self.rank,
            "stage": self.stage.value,
            "began": timestamp(self.began),
            "ended": None if self.ended is None else timestamp(self.ended),
            "status": self.status,
            "exited": self.exited,
            "loss": self.loss and self.loss.value,
            "detail": self.detail or None,
            "stall": self.stall and self.stall.as_json(),
        }


class LaunchKey(NamedTuple):
    """Identifies one launch of a job, even across stores."""

    generation: int
    token: str
    machine_id: str
    launch: int


@dataclass(frozen=True, slots=True)
class Generation:
    """One run of a job. It keeps the settings that it began with, whatever the config now says."""

    job: str
    number: int
    command: str
    on: Literal["each", "head"]
    restart: Literal["all", "member"]
    began: float
    members: tuple[Member, ...]  # by rank, so the head is first
    token: str = ""  # random, to distinguish it from another store's generation of this number
    ended: float | None = None
    cause: EndCause | None = None
    reason: str = ""
    size: int | None = None  # under restart = "member": the ranks to fill. None: every machine
    hostfile: HostfileFormat = HostfileFormat.PLAIN
    fleet: str = ""  # as it was named then
    last_launch: int = 0  # the highest launch number that a search found, if no member has it
    progress: str = ""  # the job's `progress`, once it has had a `stall_after`

    @property
    def origin(self) -> tuple[int, str]:
        """Identifies this generation, even across stores."""
        return self.number, self.token

    @property
    def highest_launch(self) -> int:
        return max([self.last_launch, *(member.launch for member in self.members)])

    @property
    def runners(self) -> tuple[Member, ...]:
        """The members that run the command."""
        return self.members[:1] if self.on == "head" else self.members

    @property
    def key(self) -> str:
        return f"{self.job}/{self.number}"

    def key_of(self, member: Member) -> LaunchKey:
        return LaunchKey(self.number, self.token, member.machine_id, member.launch)

    def as_json(self) -> dict[str, Any]:
        return {
            "generation": self.number,
            "on": self.on,
            "restart": self.restart,
            "head": self.members[0].machine,
            "began": timestamp(self.began),
            "ended": None if self.ended is None else timestamp(self.ended),
            "cause": self.cause and self.cause.value,
            "members": [member.as_json() for member in self.members],
        }


class JobPhase(StrEnum):
    """The `state` that `job status` shows."""

    WAITING = "waiting"
    RUNNING = "running"
    STOPPING = "stopping"
    DONE = "done"
    FAILED = "failed"
    STOPPED = "stopped"  # by a person


@dataclass(frozen=True, slots=True)
class JobOrder:
    """The latest `job start` or `job stop`."""

    kind: Literal["start", "stop"]
    by: str
    at: float
    assume_dead: bool = False  # the person says that the silent members are dead


@dataclass(frozen=True, slots=True)
class UnsearchedMachine:
    """A machine that may be running the job, and does not answer."""

    # Launches wait for the machine until then. None: with no limit.
    # 0: the machine is known not to be running the job.
    until: float | None
    owes_stop: bool = False  # a person has stopped the job since it fell silent


@dataclass(frozen=True, slots=True)
class JobRecord:
    """Everything that is stored about a job."""

    name: str
    fleet: str
    phase: JobPhase = JobPhase.WAITING
    generation: Generation | None = None  # the latest, which may have ended
    failures: int = 0  # in a row, counting only those that the job itself caused
    retry_at: float = 0
    short_since: float | None = None  # it has had too few machines since
    block: Block | None = None  # what it waits for; kept so that it is logged once
    concern: Block | None = None  # why it needs attention; also kept so that it is logged once
    order: JobOrder | None = None  # the latest order that was accepted
    ordered: bool = False  # a person's start has yet to be carried out
    enough_since: float | None = None  # it could start, but more machines are on their way
    owes_down: bool = False  # it is over, and `on_done` or `on_fail` has yet to be obeyed
    last_number: int = 0  # the highest generation that a search has found
    # Launches that are to be stopped. Each is a generation with that one member.
    strays: tuple[Generation, ...] = ()
    unsearched: Mapping[str, UnsearchedMachine] = field(default_factory=dict)  # by machine id

    @property
    def highest_number(self) -> int:
        return max(self.last_number, self.generation.number if self.generation else 0)

    @property
    def may_be_running(self) -> bool:
        return self.is_live or bool(self.strays)

    @property
    def is_live(self) -> bool:
        return self.generation is not None and self.generation.ended is None

    @property
    def done_at(self) -> float:
        """When we learned that it was done or had failed. Such a job keeps this in `retry_at`."""
        return self.retry_at


JOBS = DocumentKind("job", JobRecord)  # by the job's name
GENERATIONS = DocumentKind("generation", Generation, is_history=True)  # those that ended, by `key`
JOB_ORDERS = DocumentKind("job_order", JobOrder)  # written by people, and only read by the fleet
# Which fleet has each job's record, so that a renamed fleet does not launch its jobs afresh.
JOB_HOMES = DocumentKind("job_home", str)
ALL_FLEETS = "*"  # JOB_HOMES is stored under this, which no fleet can be named


class MemberCall(StrEnum):
    """An SSH call to a member. Each is safe to repeat, from any process and in any order."""

    LAUNCH = "launch"
    WATCH = "watch"  # changes nothing
    STOP = "stop"  # also blocks a launch that has yet to arrive


class LaunchState(StrEnum):
    """What a call found on the machine."""

    RUNNING = "running"
    OVER = "over"  # none of its processes is left, and none can come
    REBOOTED = "rebooted"  # the machine has another boot id
    UNLAUNCHED = "unlaunched"  # nothing runs, but a launch could still arrive
    SILENT = "silent"  # nothing was learned


@dataclass(frozen=True, slots=True)
class MemberReply:
    """What came of a call to a member."""

    state: LaunchState
    status: int | None = None  # the command's exit status; with RUNNING, it left processes behind
    signalled: bool = False  # it was sent a stop signal before it ended
    age: float = 0  # of that status
    detail: str = ""  # why it was silent, or could not be launched


@dataclass(frozen=True, slots=True)
class LaunchSpec:
    """The settings that a launch leaves on its machine, for a controller that has no state."""

    fleet: str
    command: str
    on: Literal["each", "head"]
    restart: Literal["all", "member"]
    size: int | None
    hostfile: HostfileFormat


@dataclass(frozen=True, slots=True)
class FoundLaunch:
    """One launch, as a search of its machine found it."""

    job: str
    generation: int
    token: str
    launch: int
    rank: int
    size: int  # as its command was given it; 0 if a stop came before the launch
    head: str  # as its command was given it, like `size`
    boot_id: str  # the machine's, now
    is_live: bool  # it has a process there
    is_runner: bool = True  # False: under on = "head", it only hosts what the head starts
    status: int | None = None
    signalled: bool = False
    age: float = 0
    spec: LaunchSpec | None = None  # earlier releases kept none
    script: str = ""  # the command, with its placeholders filled
    hostfile: str = ""  # the path

    @property
    def origin(self) -> tuple[int, str]:
        return self.generation, self.token

    def is_from(self, command: str) -> bool:
        """Whether it was launched from this command of a config."""
        if self.spec:
            return self.spec.command == command
        facts = (self.head, self.rank, self.size, self.generation)
        with_path = Placeholders(*facts, _HOSTFILE).expand(command)
        with_variable = Placeholders(*facts).expand(command)
        return self.script in (with_path.replace(_HOSTFILE, self.hostfile), with_variable)

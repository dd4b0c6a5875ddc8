"""The inputs of a decision on a job, and the update that the decision builds."""

from collections.abc import Collection, Mapping
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field, replace
from typing import Any

from fleetwatch.config.settings import Fleet, JobSettings
from fleetwatch.model.events import Event
from fleetwatch.model.jobs import Generation, JobEvent, JobPhase, JobRecord, LaunchKey, Member
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.model.stalls import ProgressReading
from fleetwatch.policy import guards
from fleetwatch.policy.situation import Situation

FINAL_PHASES = (JobPhase.DONE, JobPhase.FAILED, JobPhase.STOPPED)
_REMOVED = Block(BlockCode.REMOVED, "it is no longer in the config, and is never relaunched")


def has_unfinished_job(fleet: Fleet, jobs: Mapping[str, JobRecord]) -> bool:
    """Whether any job of the fleet may be running, or waits to. One with no record yet waits."""
    records = (jobs.get(spec.name) for spec in fleet.supervised)
    waits = any(job is None or job.phase not in FINAL_PHASES for job in records)
    return waits or any(job.may_be_running for job in jobs.values())


@dataclass(frozen=True, slots=True)
class SearchProgress:
    """How far this process has got with searching the fleet's machines for launches."""

    answered: Collection[str] = ()  # machine ids, as are the next two
    silent: AbstractSet[str] = frozenset()  # they do not answer, and may be running something
    pending: AbstractSet[str] = frozenset()  # an answer is expected soon
    seen_running: Collection[LaunchKey] = ()  # by a search or a call; it may have ended since


@dataclass(frozen=True, slots=True)
class JobSituation:
    """The inputs of a decision on a job, besides its record. Machines are given by id."""

    fleet_situation: Situation
    at: Moment
    records: Mapping[str, MachineRecord]  # includes members' machines that have left the fleet
    blocked: Mapping[str, Block] = field(default_factory=dict)  # by a hold or an overlapping fleet
    # When the latest direct read and probe of each machine began.
    checked: Mapping[str, float] = field(default_factory=dict)
    unreadable: Collection[str] = ()  # their latest direct read failed
    taken: Collection[str] = ()  # by other jobs
    former_name: str | None = None  # a job that has left the config, and still runs this command
    is_current: bool = True  # False: the stored state of the members may be long out of date
    search: SearchProgress = SearchProgress()
    foreign: Collection[str] = ()  # where another config runs a job of this name
    # A round of progress readings that has just ended. None: that member did not answer.
    readings: Mapping[LaunchKey, ProgressReading | None] = field(default_factory=dict)

    @property
    def fleet(self) -> Fleet:
        return self.fleet_situation.fleet


class JobUpdate:
    """A job's next record while a decision builds it, with its events and what it waits for."""

    def __init__(self, job: JobRecord, spec: JobSettings | None, situation: JobSituation) -> None:
        self.job, self.situation, self.now = job, situation, situation.at.steady
        self.is_configured = spec is not None
        # A job that has left the config uses the default settings.
        self.spec = spec or JobSettings.model_construct(name=job.name, fleet=job.fleet)
        self.members = list(job.generation.members) if job.generation else []
        self.events: list[Event] = []
        self.ended: list[Generation] = []
        self.to_check: set[str] = set()  # machines to read and probe afresh
        # When a short wait will end. A sweep keeps running until then.
        self.wake_at: float | None = None
        self.block: Block | None = None  # what the job waits for
        self.attention: Block | None = None  # why the job needs a person
        self.is_short = False  # the job has too few machines

    @property
    def generation(self) -> Generation:
        assert self.job.generation
        return replace(self.job.generation, members=tuple(self.members))

    def set(self, **fields: Any) -> None:
        self.job = replace(self.job, **fields)

    def set_generation(self, **fields: Any) -> None:
        self.set(generation=replace(self.generation, **fields))

    def set_member(self, rank: int, **fields: Any) -> Member:
        self.members[rank] = replace(self.members[rank], **fields)
        return self.members[rank]

    def has_seen_running(self, member: Member) -> bool:
        assert self.job.generation
        return self.job.generation.key_of(member) in self.situation.search.seen_running

    def wait(self, block: Block) -> None:
        """Record what the job waits for. If several reasons are given, the first is shown."""
        self.block = self.block or block

    def need_attention(self, block: Block) -> None:
        self.attention = self.attention or block

    def wake_by(self, moment: float) -> None:
        """Ask for another decision by then."""
        self.wake_at = min(self.wake_at or moment, moment)

    def has_reached(self, moment: float) -> bool:
        """Whether that time has come. If not, ask for another decision at that time."""
        if self.now < moment:
            self.wake_by(moment)
        return self.now >= moment

    def are_checked(self, machine_ids: Collection[str], since: float) -> bool:
        """Whether all were read and probed since then. Requests a check of those that were not."""
        checked = self.situation.checked
        stale = {machine_id for machine_id in machine_ids if checked.get(machine_id, -1) < since}
        self.to_check |= stale - set(self.situation.unreadable)
        return not stale

    def check_may_act(self, *, ordered: bool = False) -> Block | None:
        """Why nothing may be launched or stopped just now, on any machine."""
        return self._check(ordered or self.job.ordered)

    def check_may_end_work(self) -> Block | None:
        """Why running work may not be ended. A `job start` order does not lift this block."""
        return self._check(ordered=False)

    def _check(self, ordered: bool) -> Block | None:
        fleet_situation = self.situation.fleet_situation
        if not (ordered or self.is_configured):
            return _REMOVED
        if observing := guards.check_observe_mode(fleet_situation, ordered):
            return observing
        if fleet_situation.orders_only and not ordered:
            return Block(BlockCode.UNATTENDED, "that is left to the daemon or the next sweep")
        return None

    def log(self, name: JobEvent, reason: str, member: Member | None = None, **fields: Any) -> None:
        if member:
            assert self.job.generation
            fields |= {
                "machine": member.machine,
                "machine_id": member.machine_id,
                "evidence": {"generation": self.job.generation.number, **member.as_json()},
            }
        job = self.job
        self.events.append(Event(name.value, job.fleet, job=job.name, reason=reason, **fields))

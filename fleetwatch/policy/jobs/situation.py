"""What a decision on a job knows, and the draft that it works on."""

from collections.abc import Collection, Mapping
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field, replace
from typing import Any

from fleetwatch.config.settings import JobSettings
from fleetwatch.model.events import Event
from fleetwatch.model.jobs import Generation, JobEvent, JobPhase, JobRecord, LaunchKey, Member
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy import guards
from fleetwatch.policy.situation import Situation

FINAL_PHASES = (JobPhase.DONE, JobPhase.FAILED, JobPhase.STOPPED)
_REMOVED = Block(BlockCode.REMOVED, "it is no longer in the config, and is never relaunched")


@dataclass(frozen=True, slots=True)
class SearchProgress:
    """How far this process has got with looking for launches on the fleet's machines."""

    answered: Collection[str] = ()
    silent: AbstractSet[str] = frozenset()  # and they may be running something
    pending: AbstractSet[str] = frozenset()
    seen_running: Collection[LaunchKey] = ()  # by a search or a visit; it may have ended since


@dataclass(frozen=True, slots=True)
class JobSituation:
    situation: Situation  # of the fleet as a whole
    at: Moment
    records: Mapping[str, MachineRecord]  # by id, with the members that have departed
    barred: Mapping[str, Block] = field(default_factory=dict)  # by a hold, or a rival fleet
    # When the latest direct read and probe of each machine began.
    checked: Mapping[str, float] = field(default_factory=dict)
    unreadable: Collection[str] = ()  # lately, that read failed
    taken: Collection[str] = ()  # by other jobs
    old_self: str | None = None  # a job that has left the config, and still runs this command
    is_current: bool = True  # False: what is stored of its members may be from long ago
    search: SearchProgress = SearchProgress()
    foreign: Collection[str] = ()  # machines where another config runs a job of this name


class JobUpdate:
    """A job's next record, with the events that explain it."""

    def __init__(self, job: JobRecord, spec: JobSettings | None, scene: JobSituation) -> None:
        self.job, self.scene, self.now = job, scene, scene.at.steady
        self.is_configured = spec is not None
        self.spec = spec or JobSettings.model_construct(
            name=job.name, fleet=job.fleet
        )  # the defaults
        self.members = list(job.generation.members) if job.generation else []
        self.events: list[Event] = []
        self.ended: list[Generation] = []
        self.to_check: set[str] = set()  # machines to read and probe afresh
        self.wake_at: float | None = None  # when a wait that a sweep should sit out will end
        self.block: Block | None = None
        self.concern: Block | None = None
        self.is_short = False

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
        return self.job.generation.key_of(member) in self.scene.search.seen_running

    def wait(self, block: Block) -> None:
        self.block = self.block or block

    def worry(self, concern: Block) -> None:
        self.concern = self.concern or concern

    def is_due(self, moment: float) -> bool:
        if self.now < moment:
            self.wake_at = min(self.wake_at or moment, moment)
        return self.now >= moment

    def are_checked(self, machine_ids: Collection[str], since: float) -> bool:
        """Asks for those that are not."""
        stale = {each for each in machine_ids if self.scene.checked.get(each, -1) < since}
        self.to_check |= stale - set(self.scene.unreadable)
        return not stale

    def withheld(self, *, ordered: bool = False) -> Block | None:
        """Why nothing may be launched or stopped just now, on any machine."""
        return self._withheld(ordered or self.job.ordered)

    def protected(self) -> Block | None:
        """Why work that still runs may not be ended. An order to start gives no leave for that."""
        return self._withheld(ordered=False)

    def _withheld(self, ordered: bool) -> Block | None:
        situation = self.scene.situation
        if not (ordered or self.is_configured):
            return _REMOVED
        if observing := guards.check_observe_mode(situation, ordered):
            return observing
        if situation.orders_only and not ordered:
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

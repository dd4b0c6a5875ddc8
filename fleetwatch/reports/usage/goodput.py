"""Each job's goodput: its time running, over the time in which it was wanted. From its events."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.config.settings import Fleet
from fleetwatch.model.events import Entry, timestamp
from fleetwatch.model.jobs import JOBS, EndCause, JobEvent, JobRecord, MemberLoss, MemberStage
from fleetwatch.model.repair import BlockCode
from fleetwatch.reports.coverage import Coverage
from fleetwatch.reports.timeline import DowntimeKind, Timeline
from fleetwatch.reports.times import seconds_of
from fleetwatch.store.queries import EventFilter
from fleetwatch.store.store import Store

_SAME_INTERRUPTION = 10 * 60  # a job and a listing each notice one eviction within this time
_AWAITS_A_MACHINE = (BlockCode.SIZE, BlockCode.UNCONFIRMED)


class JobTime(StrEnum):
    """What a job's wanted time went to. The values are public, in `report`."""

    RUNNING = "running"
    EVICTIONS = "evictions"
    FAULTS = "faults"  # a machine was lost in any other way, but not by a person's stop
    STALLS = "stalls"  # it ran and made no progress, until `stall_after` ended that
    WAITING = "waiting"  # for its first machines, a hold, the cloud, or a person after it failed
    RELAUNCHING = "relaunching"  # between two runs, with no machine lacking


LOSSES = tuple(use for use in JobTime if use is not JobTime.RUNNING)


@dataclass(frozen=True, slots=True)
class Goodput:
    """One job's time in a report. Under restart = "member" it is the average of its ranks."""

    job: str
    seconds: Mapping[JobTime, float]

    @property
    def wanted(self) -> float:
        return sum(self.seconds.values())

    @property
    def share(self) -> float:
        return self.seconds[JobTime.RUNNING] / self.wanted


async def job_goodputs(
    timelines: Sequence[Timeline], store: Store, coverage: Coverage, since: float, until: float
) -> list[Goodput]:
    """Of the jobs of `coverage.fleet` that were wanted in the range, by name."""
    fleet, until = coverage.fleet, min(until, coverage.now)
    evictions = {
        timeline.id: [
            downtime.noticed
            for downtime in timeline.downtimes
            if downtime.kind is DowntimeKind.EVICTION
        ]
        for timeline in timelines
    }
    found = []
    for name, events in sorted((await _events_by_job(fleet, store)).items()):
        spec = next((spec for spec in fleet.supervised if spec.name == name), None)
        replay = _Replay(spec.size if spec else None, evictions, coverage, since, until)
        for event in events:
            replay.take(event)
        if spec or replay.is_running:  # nobody waits for a job that has left the config
            replay.advance(until)
        if any(replay.seconds.values()):
            found.append(Goodput(name, replay.seconds))
    return found


async def _events_by_job(fleet: Fleet, store: Store) -> dict[str, list[Entry]]:
    events: dict[str, list[Entry]] = defaultdict(list)
    async for page in store.history.pages(EventFilter(fleets=[fleet.name], kinds=["job.*"])):
        for event in page:
            events[event["job"]].append(event)
    for name, job in (await store.documents(fleet.name, JOBS)).items():
        events[name][:0] = _pruned_start(job, events[name])
    return events


def _pruned_start(job: JobRecord, events: Sequence[Entry]) -> list[Entry]:
    """A generation can run for longer than `keep_history` keeps the event of its start."""
    has_start = any(event["event"] in (JobEvent.STARTED, JobEvent.ADOPTED) for event in events)
    if has_start or not (job.generation and job.is_live):
        return []
    evidence = job.generation.as_json()
    evidence["members"] = [
        member | {"stage": MemberStage.RUNNING} for member in evidence["members"]
    ]
    return [
        {"event": JobEvent.STARTED, "ts": timestamp(job.generation.began), "evidence": evidence}
    ]


class _Replay:
    """Follows one job through its events. Under restart = "all", rank 0 stands for every rank."""

    def __init__(
        self,
        size: int | None,
        evictions: Mapping[str, Sequence[float]],
        coverage: Coverage,
        since: float,
        until: float,
    ) -> None:
        self.seconds = dict.fromkeys(JobTime, 0.0)
        self._size, self._evictions = size, evictions
        self._coverage, self._at, self._until = coverage, since, until
        self._ranks: dict[int, JobTime] = {}  # only those that are wanted
        self._counts: Counter[JobTime] = Counter()
        self._is_by_member = False
        self._since = since
        self._is_stopped = False  # by `job stop`
        self._last_loss: JobTime | None = None  # of this generation

    @property
    def is_running(self) -> bool:
        return self._counts[JobTime.RUNNING] > 0

    def advance(self, to: float) -> None:
        """Share out the watched time since the last event."""
        to = min(to, self._until)
        if to > self._at and self._ranks:
            watched = self._watched(self._at, to)
            for use, ranks in self._counts.items():
                self.seconds[use] += watched * ranks / len(self._ranks)
        self._at = max(self._at, to)

    def _watched(self, since: float, until: float) -> float:
        pieces = self._coverage.split(since, until) if since < until else []
        return sum(end - start for start, end, is_known in pieces if is_known)

    def take(self, event: Entry) -> None:
        name, code, evidence = event["event"], event.get("code"), event.get("evidence", {})
        # An exit is dated by its machine, since a sweep may see it minutes late.
        self.advance(seconds_of(evidence.get("ended") or event["ts"]))
        if name == JobEvent.ORDERED:
            self._is_stopped = code == "stop"
            if not self.is_running or self._is_stopped:
                self._set_all(None if self._is_stopped else JobTime.WAITING)
        elif name in (JobEvent.STARTED, JobEvent.ADOPTED) and "members" in evidence:
            self._begin_generation(evidence)
        elif self._is_stopped:
            return
        elif name in (JobEvent.MEMBER_STARTED, JobEvent.ADOPTED) and self._is_by_member:
            self._set(evidence["rank"], JobTime.RUNNING)
        elif name == JobEvent.MEMBER_LOST:
            self._lose_member(event)
        elif name == JobEvent.MEMBER_EXITED:
            self._end_member(evidence)
        elif name == JobEvent.STALLED:
            self._stall(evidence, seconds_of(event["ts"]))
        elif name == JobEvent.STOPPING and code != "duplicate":
            if self.is_running and not self._is_by_member:
                self._set_all(JobTime.RELAUNCHING)
        elif name == JobEvent.ENDED:
            is_over = code in (EndCause.DONE, EndCause.STOPPED)
            self._set_all(None if is_over else JobTime.RELAUNCHING)
        elif name == JobEvent.FAILED:
            self._set_all(JobTime.WAITING)
        elif name == JobEvent.WAITING and not self.is_running:
            self._wait(code)

    def _begin_generation(self, generation: Entry) -> None:
        self._is_by_member = generation["restart"] == "member"
        self._is_stopped, self._last_loss = False, None
        self._set_all(None if self._is_by_member else JobTime.RUNNING)
        if self._is_by_member:
            for rank in range(self._size or 0):
                self._set(rank, JobTime.WAITING)
            for member in generation["members"]:
                if member["stage"] != MemberStage.DEAD:
                    self._set(member["rank"], JobTime.RUNNING)

    def _lose_member(self, event: Entry) -> None:
        loss, at = event["code"], seconds_of(event["ts"])
        # The job may have lost the machine before the cloud said why.
        was_evicted = loss in (MemberLoss.EVICTED, MemberLoss.NOTICE) or any(
            abs(at - noticed) < _SAME_INTERRUPTION and loss != MemberLoss.CONDEMNED
            for noticed in self._evictions.get(event.get("machine_id", ""), ())
        )
        use: JobTime | None = JobTime.EVICTIONS if was_evicted else JobTime.FAULTS
        # A job with no size wants only the machines that the fleet has.
        has_shrunk = loss == MemberLoss.GONE and self._is_by_member and not self._size
        if loss == MemberLoss.DOWN or has_shrunk:
            use = None
        if self._is_by_member:
            self._set(event["evidence"]["rank"], use)
        elif self._last_loss is None:
            self._last_loss = use
            self._set_all(use)

    def _end_member(self, member: Entry) -> None:
        rank = member["rank"] if self._is_by_member else 0
        if self._ranks.get(rank) is not JobTime.RUNNING:
            return
        if member["status"] != 0:
            self._set(rank, JobTime.RELAUNCHING)
        elif self._is_by_member:
            self._set(rank, None)

    def _stall(self, evidence: Entry, at: float) -> None:
        """A stall is known only at its end, so its time has already been counted as running."""
        rank, members = evidence.get("rank", 0), evidence.get("members", [evidence])
        if self._ranks.get(rank) is not JobTime.RUNNING:
            return
        quiet = min(member["stall"]["quiet_s"] for member in members if member["stall"])
        watched = self._watched(max(at - quiet, self._since), min(at, self._until))
        lost = min(watched / len(self._ranks), self.seconds[JobTime.RUNNING])
        self.seconds[JobTime.RUNNING] -= lost
        self.seconds[JobTime.STALLS] += lost
        self._set(rank, JobTime.RELAUNCHING)

    def _wait(self, code: str | None) -> None:
        """A wait for a machine in place of a lost one is put down to that loss."""
        if code == BlockCode.DOWN:
            self._set_all(None)
        elif code not in _AWAITS_A_MACHINE or not self._ranks:
            for rank in [*self._ranks] or [0]:
                self._set(rank, JobTime.WAITING)
        elif not self._is_by_member:
            self._set_all(self._last_loss or JobTime.WAITING)

    def _set_all(self, use: JobTime | None) -> None:
        self._ranks, self._counts = {}, Counter()
        self._set(0, use)

    def _set(self, rank: int, use: JobTime | None) -> None:
        if rank in self._ranks:
            self._counts[self._ranks.pop(rank)] -= 1
        if use:
            self._ranks[rank] = use
            self._counts[use] += 1

"""The `report` command's figures, from the store: of each machine, each fleet, and all together.

`text` prints them, `page` draws them as HTML, and `export` gives them as JSON or CSV.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from fleetwatch.config.settings import Fleet
from fleetwatch.model import frozen_wording
from fleetwatch.model.faults import FaultDetail, FaultRecord, Offender
from fleetwatch.model.health import Evidence, Verdict
from fleetwatch.model.jobs import EndCause, JobEvent
from fleetwatch.model.machine_record import JOB_FAILURES, JobFailures
from fleetwatch.model.moment import Moment
from fleetwatch.policy.faults import find_offenders
from fleetwatch.reports.coverage import read_coverage
from fleetwatch.reports.timeline import (
    Downtime,
    DowntimeKind,
    RepairOutcome,
    Timeline,
    TimelineState,
    timelines,
)
from fleetwatch.reports.usage.goodput import Goodput, job_goodputs
from fleetwatch.reports.usage.idleness import idle_seconds
from fleetwatch.reports.usage.modes import WouldHaveDone, higher_modes
from fleetwatch.reports.usage.offenders import read_faults
from fleetwatch.reports.usage.support import Fact, support_facts
from fleetwatch.store.queries import EventFilter
from fleetwatch.store.store import Store

HOUR = 3600
UNAVAILABLE = (
    TimelineState.FAULTY,
    TimelineState.REPAIRING,
    TimelineState.EVICTED,
    TimelineState.DOWN,
    TimelineState.STARTING,
    TimelineState.UNKNOWN,
)
_BROKEN = (TimelineState.FAULTY, TimelineState.REPAIRING, TimelineState.EVICTED, TimelineState.DOWN)
_CARD_CODES = ("ecc.", "xid.", "gpu.", "card.", "kernel.off_the_bus", "job.ecc")


@dataclass(frozen=True, slots=True)
class Delay:
    """How long it took to notice, or to recover from, some downtimes. In seconds."""

    median: float
    worst: float
    is_bound: bool = False  # the figures are upper bounds, since an exact time is not known


@dataclass(slots=True)
class Figures:
    """Times, costs and counts, of one machine or of any number of them together."""

    seconds: dict[TimelineState, float] = field(default_factory=lambda: defaultdict(float))
    broken: float = 0  # seconds that were billed while the machine could not work
    halted: float = 0  # seconds that were billed while a person had the machine shut down
    cost: float | None = None  # of `broken`, where there is a price
    halted_cost: float | None = None
    billed: float = 0  # all the seconds on a host
    spend: float | None = None
    idle: float = 0  # seconds up with no work, in stretches of `idle_after` or more
    idle_cost: float | None = None
    failed_jobs: float = 0
    downtimes: list[Downtime] = field(default_factory=list)
    repairs: Counter[RepairOutcome] = field(default_factory=Counter)

    @property
    def unavailable(self) -> float:
        return sum(self.seconds[state] for state in UNAVAILABLE)

    @property
    def availability(self) -> float | None:
        """The share of time up, out of the watched time in which the machine was meant to be on."""
        wanted = self.seconds[TimelineState.UP] + self.unavailable
        return self.seconds[TimelineState.UP] / wanted if wanted else None

    @property
    def watched(self) -> float:
        return self.seconds[TimelineState.UP] + self.seconds[TimelineState.OFF] + self.unavailable

    @property
    def unwatched_share(self) -> float:
        unwatched = self.seconds[TimelineState.UNWATCHED]
        return unwatched and unwatched / (unwatched + self.watched)

    @property
    def is_eventful(self) -> bool:
        happened = self.downtimes or self.repairs or self.failed_jobs
        return bool(happened or self.unavailable >= 1 or self.halted or self.idle)

    def of(self, kind: DowntimeKind) -> list[Downtime]:
        return [downtime for downtime in self.downtimes if downtime.kind is kind]

    def to_detect(self, kind: DowntimeKind) -> Delay | None:
        delays, is_bound = [], False
        for downtime in self.of(kind):
            happened = downtime.interruption.happened
            if since := happened or downtime.well_at:
                delays.append(max(downtime.noticed - since, 0))
                is_bound = is_bound or happened is None
        return _delay(delays, is_bound=is_bound)

    def to_recover(self, kind: DowntimeKind) -> Delay | None:
        ended = [(downtime, at) for downtime in self.of(kind) if (at := downtime.recovered)]
        return _delay([at - downtime.noticed for downtime, at in ended], is_bound=False)


@dataclass(frozen=True, slots=True)
class MachineUsage:
    """One machine's figures, and the timeline that they come from."""

    timeline: Timeline
    figures: Figures


@dataclass(frozen=True, slots=True)
class BadCard:
    """A GPU for which a machine was found to need a move."""

    machine: str
    machine_id: str
    card: str | None  # its UUID or its slot, if a finding names it
    found: float
    code: str
    message: str
    support: Sequence[Fact] = ()

    @property
    def has_uuid(self) -> bool:
        return (self.card or "").startswith("GPU-")


@dataclass(frozen=True, slots=True)
class FleetUsage:
    """One fleet's part of a report."""

    fleet: Fleet
    figures: Figures
    machines: Sequence[MachineUsage]  # worst first
    bad_cards: Sequence[BadCard]
    offenders: Sequence[Offender]  # of the 30 days before the report ends, worst first
    generations_lost: int  # job generations that ended because a machine was lost
    generations_failed: int  # job generations that failed with no machine lost
    failed_tasks: int  # of Azure Batch
    is_sampled: bool  # the fleet was watched by sweeps, so its times are estimates
    goodputs: Sequence[Goodput]
    higher_modes: Sequence[WouldHaveDone]

    @property
    def counts_jobs(self) -> bool:
        return bool(self.fleet.logs or self.fleet.log_units or self.figures.failed_jobs)


@dataclass(frozen=True, slots=True)
class Usage:
    """A whole report."""

    since: float
    until: float
    currency: str
    fleets: Sequence[FleetUsage]
    figures: Figures
    is_cut: bool = False  # the range was shortened, because keep_history keeps less than was asked

    @property
    def is_sampled(self) -> bool:
        return any(fleet.is_sampled for fleet in self.fleets)


async def gather_usage(
    fleets: Sequence[Fleet], store: Store, at: Moment, since: float, until: float, currency: str
) -> Usage:
    usages = [await _fleet_usage(fleet, store, at, since, until) for fleet in fleets]
    return Usage(since, until, currency, usages, _summed(usage.figures for usage in usages))


async def _fleet_usage(
    fleet: Fleet, store: Store, at: Moment, since: float, until: float
) -> FleetUsage:
    failed: dict[str, float] = defaultdict(float)
    for key, failures in (await store.documents(fleet.name, JOB_FAILURES)).items():
        failed[key.rpartition("/")[0]] += _failures_within(failures, at, since, until)
    lines = await timelines(fleet, store, at, since, until)
    idle = await idle_seconds(fleet, lines, store, at, since)
    machines = [
        MachineUsage(
            timeline,
            _machine_figures(timeline, failed[timeline.id], idle[timeline.id], fleet.hourly_price),
        )
        for timeline in lines
    ]
    machines.sort(key=lambda machine: _harm(machine.figures), reverse=True)
    endings = await store.history.events(
        EventFilter(since, until, [fleet.name], kinds=[JobEvent.ENDED, "task.failed"])
    )
    causes = [event.get("code") for event in endings if event["event"] == JobEvent.ENDED]
    coverage = await read_coverage(fleet, store, at.wall)
    cards = (card for machine in machines for card in _bad_cards(machine.timeline))
    faults = await read_faults(fleet.name, store, at)
    return FleetUsage(
        fleet,
        _summed(machine.figures for machine in machines),
        machines,
        sorted(_with_support(cards, faults, fleet.cloud), key=lambda card: card.found),
        find_offenders(faults, until),
        generations_lost=causes.count(EndCause.LOST),
        generations_failed=causes.count(EndCause.FAILED),
        failed_tasks=len(endings) - len(causes),
        is_sampled=coverage.is_sampled(since, until),
        goodputs=await job_goodputs(lines, store, coverage, since, until),
        higher_modes=await higher_modes(fleet, store, since, until),
    )


def _delay(delays: Sequence[float], *, is_bound: bool) -> Delay | None:
    return Delay(median(delays), max(delays), is_bound) if delays else None


def _machine_figures(
    timeline: Timeline, failed_jobs: float, idle: float, hourly_price: float | None
) -> Figures:
    figures = Figures(failed_jobs=failed_jobs, idle=idle, downtimes=[*timeline.downtimes])
    figures.repairs.update(repair.outcome for repair in timeline.repairs)
    for span in timeline.spans:
        lasted = span.ended - span.began
        figures.seconds[span.state] += lasted
        figures.billed += lasted if span.billed else 0
        if span.billed and span.state in _BROKEN:
            figures.broken += lasted
        elif span.billed and span.state is TimelineState.OFF:
            figures.halted += lasted
    if hourly_price is not None:
        figures.cost = figures.broken / HOUR * hourly_price
        figures.halted_cost = figures.halted / HOUR * hourly_price
        figures.spend = figures.billed / HOUR * hourly_price
        figures.idle_cost = figures.idle / HOUR * hourly_price
    return figures


def _summed(parts: Iterable[Figures]) -> Figures:
    whole = Figures()
    for part in parts:
        for state, seconds in part.seconds.items():
            whole.seconds[state] += seconds
        whole.broken += part.broken
        whole.halted += part.halted
        whole.billed += part.billed
        whole.idle += part.idle
        whole.failed_jobs += part.failed_jobs
        whole.downtimes += part.downtimes
        whole.repairs.update(part.repairs)
        if part.cost is not None:
            whole.cost = (whole.cost or 0) + part.cost
            whole.halted_cost = (whole.halted_cost or 0) + (part.halted_cost or 0)
            whole.spend = (whole.spend or 0) + (part.spend or 0)
            whole.idle_cost = (whole.idle_cost or 0) + (part.idle_cost or 0)
    return whole


def _harm(figures: Figures) -> float:
    """For sorting. Lost time counts twice if it was billed, and a failed job as a minute."""
    return figures.unavailable + figures.broken + figures.idle + 60 * figures.failed_jobs


def _failures_within(failures: JobFailures, at: Moment, since: float, until: float) -> float:
    """The failures in the range. An hour's count that is only partly in the range is prorated."""
    first, last = at.to_wall(failures.first), at.to_wall(failures.last)
    if since <= first and last <= until:
        return failures.count
    overlap = min(last, until) - max(first, since)
    return failures.count * overlap / (last - first) if overlap > 0 else 0


def _bad_cards(timeline: Timeline) -> Iterator[BadCard]:
    seen = set()
    for downtime in timeline.downtimes:
        for found, findings in downtime.verdicts:
            for card in _cards_named(timeline, found, findings):
                # A slot holds a different card after a move, but a UUID always means the same card.
                key = card.card if card.has_uuid else (card.card, downtime.noticed)
                if key not in seen:
                    seen.add(key)
                    yield card


def _with_support(
    cards: Iterable[BadCard], faults: Sequence[FaultRecord], cloud: str
) -> Iterator[BadCard]:
    by_machine = defaultdict(list)
    for fault in sorted(faults, key=lambda fault: fault.found):
        by_machine[fault.machine_id].append(fault)
    for card in cards:
        # A verdict is logged a moment after its fault is recorded, by a clock that is read anew.
        earlier = [fault for fault in by_machine[card.machine_id] if fault.found < card.found + 1]
        if earlier:
            fault = earlier[-1]
        else:  # an older release found it, and kept only the verdict
            details = (FaultDetail(card.code, card.message),)
            fault = FaultRecord(
                card.machine_id, card.machine, "", "", "", "", card.found, 0, details
            )
        yield replace(card, support=support_facts(fault, card.card, cloud))


def _cards_named(timeline: Timeline, found: float, findings: Sequence[Evidence]) -> list[BadCard]:
    cards = [
        BadCard(
            timeline.name,
            timeline.id,
            finding["evidence"].get("uuid") or finding["evidence"].get("bus_id") or None,
            found,
            finding["code"],
            finding.get("summary") or frozen_wording.finding_summary(finding["message"]),
        )
        for finding in findings
        if finding["verdict"] == Verdict.MOVE and finding["code"].startswith(_CARD_CODES)
    ]
    # nvidia-smi, the kernel and a job each name the same card differently, so use the most precise.
    by_uuid = [card for card in cards if card.has_uuid]
    return by_uuid or [card for card in cards if card.card] or cards

"""Each machine's states over a time range, from its events and from when its fleet was watched.

All times are by the wall clock.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple

from fleetwatch.config.settings import Fleet
from fleetwatch.model import frozen_wording
from fleetwatch.model.cloud_events import CloudEventKind
from fleetwatch.model.drill import DRILL
from fleetwatch.model.events import Entry, timestamp
from fleetwatch.model.health import Evidence, Urgency, Verdict
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.repair import Remedy
from fleetwatch.reports.coverage import Coverage, read_coverage
from fleetwatch.reports.interruptions import WENT_OFF, Interruption, from_events, with_causes
from fleetwatch.reports.times import seconds_of
from fleetwatch.store.queries import EventFilter
from fleetwatch.store.store import Store

_KINDS = (
    *WENT_OFF,
    *("machine.explained", "machine.started", "machine.rebooted", "machine.left"),
    *("machine.verdict", "action.planned", "action.started", "action.succeeded", "action.failed"),
    *("repair.succeeded", "repair.failed", "repair.cancelled", "order.done"),
)
_REPAIRS = frozenset(remedy for remedy in Remedy if remedy.is_repair_attempt)
_ON_PURPOSE = (StopCause.REQUESTED, "replaced")  # causes of going off
_LEAD_IN = 24  # how many events before the range to read: enough to cover a whole repair
_ADOPTION_TAKES = 60
# After a gap in watching this long, a machine that is found off gets no event.
_SILENT_AFTER = 24 * 3600


class TimelineState(StrEnum):
    """What a machine was doing. The values are public, in the API and in `report`."""

    UP = "up"  # running, with a verdict of healthy or warn
    STARTING = "starting"  # running, with no verdict yet in this boot
    UNKNOWN = "unknown"  # running, and the probe could not tell
    FAULTY = "faulty"
    REPAIRING = "repairing"
    EVICTED = "evicted"
    DOWN = "down"  # off, and not known to be on purpose; or parked
    OFF = "off"  # switched off by a person, or off since before it was watched
    UNWATCHED = "unwatched"


_OFF_STATES = (TimelineState.EVICTED, TimelineState.DOWN, TimelineState.OFF)
_BY_VERDICT = {
    Verdict.MOVE: TimelineState.FAULTY,
    Verdict.REBOOT: TimelineState.FAULTY,
    Verdict.UNKNOWN: TimelineState.UNKNOWN,
    Verdict.WARN: TimelineState.UP,
    Verdict.HEALTHY: TimelineState.UP,
}


@dataclass(frozen=True, slots=True)
class Span:
    """A time that a machine spent in one state."""

    state: TimelineState
    began: float
    ended: float
    billed: bool = False  # the machine was still allocated to a host, whether running or halted
    reason: str = ""


class DowntimeKind(StrEnum):
    """What a downtime is counted as."""

    EVICTION = "eviction"
    FAULT = "fault"
    STOP = "stop"  # the machine went off or was deleted, but not by an eviction or on request
    REBOOT = "reboot"  # not by fleetwatch


_WENT_OFF = (DowntimeKind.STOP, DowntimeKind.EVICTION)


@dataclass(slots=True)
class Downtime:
    """An interruption that nobody asked for, and the machine's recovery from it."""

    interruption: Interruption
    kind: DowntimeKind
    noticed: float
    well_at: float | None  # when the machine was last known to be fine
    up_until: float | None  # when the machine ceased to count as up, if it ever was
    recovered: float | None = None  # when it was next found fit
    is_final: bool = False  # the machine was deleted before it recovered
    # For a fault: the time and the findings of each verdict, across all the boots that it lasted.
    verdicts: list[tuple[float, list[Evidence]]] = field(default_factory=list)
    is_probable: bool = False  # it is an eviction that the cloud has not confirmed


class RepairOutcome(StrEnum):
    """How a repair ended."""

    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    REFUSED = "refused"  # by the cloud, so the machine was never touched
    REPLACED = "replaced"  # the machine was given up
    UNFINISHED = "unfinished"


@dataclass(slots=True)
class PastRepair:
    """One repair, as its events describe it. A start after an eviction is not a repair."""

    remedy: str
    began: float
    outcome: RepairOutcome = RepairOutcome.UNFINISHED
    is_drill: bool = False


@dataclass(frozen=True, slots=True)
class Timeline:
    """What one machine went through in a range of time."""

    fleet: str
    id: str
    name: str
    spans: Sequence[Span]  # in order; there are none for when the machine was not in the fleet
    downtimes: Sequence[Downtime]  # noticed in the range
    repairs: Sequence[PastRepair]  # begun in the range

    def as_json(self) -> dict[str, Any]:
        spans = [
            {
                "state": span.state,
                "began": timestamp(span.began),
                "ended": timestamp(span.ended),
                "reason": span.reason,
            }
            for span in self.spans
        ]
        return {"fleet": self.fleet, "id": self.id, "name": self.name, "spans": spans}


async def timelines(
    fleet: Fleet,
    store: Store,
    at: Moment,
    since: float,
    until: float | None = None,
    machine_ids: Collection[str] | None = None,
) -> list[Timeline]:
    """The timelines of the machines that the fleet had in that range, sorted by name."""
    until = at.wall if until is None else min(until, at.wall)
    coverage = await read_coverage(fleet, store, at.wall)
    records = await store.history.fleet_records(fleet.name, machine_ids)
    ids = [record.machine.id for record in records]
    earlier = EventFilter(until=since, machine_ids=ids, kinds=_KINDS)
    # Not cut at `until`: later events explain earlier ones.
    later = EventFilter(since, None, [fleet.name], machine_ids, _KINDS)
    events: dict[str | None, dict[int, Entry]] = defaultdict(dict)
    for event in await _lead_in(store, earlier):
        events[event.get("machine_id")][event["seq"]] = event
    async for page in store.history.pages(later):
        for event in page:
            events[event.get("machine_id")][event["seq"]] = event

    found = []
    for record in records:
        machine = record.machine
        replay = _replay(record, with_causes(events[machine.id].values()), coverage, at)
        _date_by_looks(replay, coverage)
        spans = list(_spans(replay.changes, coverage, since, until))
        downtimes = [
            downtime for downtime in replay.downtimes if since <= downtime.noticed <= until
        ]
        repairs = [
            repair
            for repair in replay.repairs
            if since <= repair.began <= until and not repair.is_drill
        ]
        if spans or downtimes:
            found.append(Timeline(fleet.name, machine.id, machine.name, spans, downtimes, repairs))
    return sorted(found, key=lambda timeline: (timeline.name, timeline.id))


async def _lead_in(store: Store, earlier: EventFilter) -> list[Entry]:
    """The events before the range that show in what state each machine entered it."""
    events = await store.history.recent_events(earlier, _LEAD_IN)
    # Repeated failed calls can fill the lead-in and hide the event that caused them, so read such a
    # machine's whole history.
    calls = Counter(event["machine_id"] for event in events if event["event"].startswith("action."))
    hidden = {machine_id for machine_id, number in calls.items() if number == _LEAD_IN}
    further = await store.history.events(replace(earlier, machine_ids=hidden))
    return sorted([*events, *further], key=lambda event: event["seq"])


class _StateChange(NamedTuple):
    at: float
    state: TimelineState | None  # None if the machine is not in the fleet
    billed: bool
    reason: str


class _Replay:
    """Follows one machine's state, downtimes and repairs through its events."""

    def __init__(
        self,
        began: float,
        state: TimelineState,
        interruptions: Iterable[Interruption],
        *,
        billed: bool,
    ) -> None:
        # Ignores any repair in progress; None once the machine has left.
        self.state: TimelineState | None = state
        self.changes = [_StateChange(began, state, billed, "")]
        self.downtimes: list[Downtime] = []
        self.repairs: list[PastRepair] = []
        self._begun_by = {interruption.seq: interruption for interruption in interruptions}
        self._billed, self._reason = billed, ""
        self._open: list[Downtime] = []  # not yet recovered from
        self._repair: PastRepair | None = None
        self._up_until: float | None = None
        self._booted = False  # the next verdict is the first of a boot
        self._works_on = False  # the machine has an unrepaired fault that its work survives

    def take(self, event: Entry) -> None:
        at, name = seconds_of(event["ts"]), event["event"]
        if name == "machine.verdict":
            self._take_verdict(event, at)
        elif self.state is None:
            return  # the machine has left, but its vacancy's events still carry its id
        elif name in WENT_OFF:
            at = self._went_off(event, at)
        elif name == "machine.left":
            self._depart(RepairOutcome.CANCELLED)
        elif name == "machine.rebooted":
            self._begin_downtime(event, at, DowntimeKind.REBOOT)
            self._came_up(event)
        elif name == "machine.started":
            self._came_up(event)
        elif name == "order.done" and event.get("code") == "down":
            self.switch(TimelineState.OFF, event.get("reason", ""), billed=False)
        elif name.startswith("action."):
            self._take_action(event, at)
        elif name.startswith("repair.") and event.get("remedy") in _REPAIRS:
            self._end_repair(RepairOutcome(name.removeprefix("repair.")))
        if (running_for := event.get("evidence", {}).get("up_for_s")) is not None:
            self._came_up(event)  # a start has ended with the machine running, whoever started it
            at -= running_for
        self.mark(at)

    def switch(self, state: TimelineState, reason: str, *, billed: bool) -> None:
        self.state, self._reason, self._billed = state, reason, billed
        if state is TimelineState.OFF:
            self._open = []  # time that a person leaves the machine off is not recovery time

    def mark(self, at: float) -> None:
        """Record any change of state at `at`, and close open downtimes if the machine is up."""
        state, reason, last = self.state, self._reason, self.changes[-1]
        billed = self._billed
        if self._repair and state not in (None, TimelineState.OFF):
            state, reason = TimelineState.REPAIRING, self._repair.remedy
            if self._repair.is_drill:  # a person took it out on purpose, so nothing was lost
                state, reason, billed = TimelineState.OFF, DRILL, False
        if state is TimelineState.UP and not self._works_on:
            for downtime in self._open:
                downtime.recovered = at
            self._open = []
        if last.state is TimelineState.UP:
            self._up_until = at
        if (state, billed) != (last.state, last.billed):
            self.changes.append(_StateChange(max(at, last.at), state, billed, reason))

    def _came_up(self, event: Entry) -> None:
        self._booted = True
        self.switch(TimelineState.STARTING, event.get("reason", ""), billed=True)

    def _take_verdict(self, event: Entry, at: float) -> None:
        state = _BY_VERDICT[event["verdict"]]
        if state is TimelineState.FAULTY:
            self._found_faulty(event, at)
        self._booted = self._booted and state is TimelineState.UNKNOWN
        self._works_on = event.get("urgency") == Urgency.IDLE
        state = TimelineState.UP if self._works_on else state
        reason = "" if state is TimelineState.UP else event.get("reason", "")
        self.switch(state, reason, billed=True)

    def _found_faulty(self, event: Entry, at: float) -> None:
        """All faults until the machine is fit again are one downtime."""
        evidence = event.get("evidence", {})
        fault = next(
            (downtime for downtime in self._open if downtime.kind is DowntimeKind.FAULT), None
        )
        if fault is None:
            fault = self._begin_downtime(event, at, DowntimeKind.FAULT)
            if fault and self._booted and evidence.get("uptime_s") is not None:
                fault.well_at = at - evidence["uptime_s"]
        if fault:
            fault.verdicts.append((at, evidence.get("findings", [])))

    def _went_off(self, event: Entry, at: float) -> float:
        """Returns when the machine went off. The cloud's record may put that before `at`."""
        cause, evidence = event.get("code"), event.get("evidence", {})
        is_guess = cause is None and event["event"] == "machine.evicted"
        evicted = is_guess or cause == StopCause.EVICTED
        was_on = self.state not in _OFF_STATES
        state = TimelineState.EVICTED if evicted else TimelineState.DOWN
        if cause in _ON_PURPOSE or (self.state is TimelineState.OFF and not evicted):
            state = TimelineState.OFF
        elif was_on:
            self._begin_downtime(event, at, DowntimeKind.STOP)
        elif cause == StopCause.EVICTED and self._open and self._open[-1].kind in _WENT_OFF:
            # The machine was already off, and only its deletion shows that it was evicted.
            self._open[-1].kind, self._open[-1].is_probable = DowntimeKind.EVICTION, False
        self.switch(state, event.get("reason", ""), billed=evidence.get("power") == Power.HALTED)
        if event["event"] == "machine.gone":
            for downtime in self._open:
                downtime.is_final = True
            self._depart(RepairOutcome.REPLACED if cause == "replaced" else RepairOutcome.CANCELLED)
        return min(seconds_of(evidence["at"]), at) if was_on and evidence.get("at") else at

    def _begin_downtime(self, event: Entry, at: float, kind: DowntimeKind) -> Downtime | None:
        """Begin a downtime, if the event begins an interruption that nobody asked for."""
        interruption = self._begun_by.get(event["seq"])
        if interruption is None or interruption.cause in _ON_PURPOSE:
            return None
        kind = DowntimeKind.EVICTION if interruption.what is CloudEventKind.EVICTED else kind
        up_until = at if self.state is TimelineState.UP else self._up_until
        downtime = Downtime(interruption, kind, at, interruption.well_at, up_until)
        downtime.is_probable = kind is DowntimeKind.EVICTION and not interruption.is_explained
        self.downtimes.append(downtime)
        self._open.append(downtime)
        return downtime

    def _take_action(self, event: Entry, at: float) -> None:
        name, action, remedy = event["event"], event.get("action"), event.get("remedy", "")
        evidence = event.get("evidence", {})
        if action == "launch":
            return
        if name == "action.planned" and remedy in _REPAIRS and evidence.get("mode") != "observe":
            if not (self._repair and self._repair.remedy == remedy):
                self._end_repair(RepairOutcome.CANCELLED)
                self._repair = PastRepair(remedy, at, is_drill=event.get("code") == DRILL)
                self.repairs.append(self._repair)
        elif name == "action.failed":
            is_first = action != "start" and evidence.get("tries") == 1
            if is_first and event.get("code") != "uncertain":
                self._end_repair(RepairOutcome.REFUSED)
        elif name != "action.planned" and remedy in _REPAIRS and self._repair is None:
            # A repair that looked refused is in fact continuing: its call only failed late.
            if not (self.repairs and self.repairs[-1].outcome is RepairOutcome.REFUSED):
                self.repairs.append(PastRepair(remedy, at))
            self._repair = self.repairs[-1]
            self._repair.outcome = RepairOutcome.UNFINISHED
        if name == "action.succeeded" and action == "stop":
            state = TimelineState.OFF if remedy == Remedy.DOWN else TimelineState.DOWN
            power = evidence.get("power") or frozen_wording.power_after_stop(
                event.get("reason", "")
            )
            self.switch(state, f"stopped by fleetwatch ({remedy})", billed=power == Power.HALTED)
        elif name == "action.succeeded" and action == "start":
            self._came_up(event)

    def _end_repair(self, outcome: RepairOutcome) -> None:
        if self._repair:
            self._repair.outcome, self._repair = outcome, None

    def _depart(self, outcome: RepairOutcome) -> None:
        self._end_repair(outcome)
        self.state, self._billed, self._open = None, False, []


def _replay(
    record: MachineRecord, events: Sequence[Entry], coverage: Coverage, at: Moment
) -> _Replay:
    adopted = at.to_wall(record.adopted_at) if record.adopted_at else 0
    began = min(adopted, seconds_of(events[0]["ts"])) if events else adopted
    state = _first_state(record, events, adopted)
    halted = not events and record.machine.power is Power.HALTED
    billed = halted or state not in _OFF_STATES
    replay = _Replay(began, state, from_events(events, coverage), billed=billed)

    def rejoin_by(moment: float) -> None:
        if replay.state is None and replay.changes[-1].at < adopted <= moment:
            replay.switch(TimelineState.UP, "", billed=True)  # it left the fleet, and has come back
            replay.mark(adopted)

    def found_off(moment: float) -> None:
        if replay.state not in (None, *_OFF_STATES) and moment >= replay.changes[-1].at:
            replay.switch(
                TimelineState.OFF, "it went off while fleetwatch was not watching", billed=False
            )
            replay.mark(moment)

    for event in events:
        if replay.state is None:
            rejoin_by(seconds_of(event["ts"]))
        if _shows_off(event) and replay.state not in _OFF_STATES:
            found_off(coverage.last_return(seconds_of(event["ts"]), _SILENT_AFTER))
        replay.take(event)
    rejoin_by(at.wall)
    if record.outage and not record.outage.witnessed and not record.repair:
        found_off(at.to_wall(record.outage.since))
    return replay


def _date_by_looks(replay: _Replay, coverage: Coverage) -> None:
    """Where no event says when the machine was last seen well, use the previous observation."""
    for downtime in replay.downtimes:
        if downtime.well_at is None and downtime.up_until is not None:
            looked = coverage.look_before(downtime.up_until)
            # A machine that already had the fault when it was adopted was never seen well.
            downtime.well_at = looked if looked and looked >= replay.changes[0].at - 1 else None


def _first_state(record: MachineRecord, events: Sequence[Entry], adopted: float) -> TimelineState:
    """Infer the initial state, since a machine that is adopted healthy or off gets no event."""
    if not events:
        if record.verdict is None:
            return TimelineState.UP if record.up_since else TimelineState.OFF
        if record.findings is None or record.booting_since:
            return TimelineState.STARTING
        if record.is_fit:
            return TimelineState.UP
        return TimelineState.FAULTY if record.faults else TimelineState.UNKNOWN
    first = events[0]
    is_of_adoption = seconds_of(first["ts"]) < adopted + _ADOPTION_TAKES
    if first["event"] == "machine.verdict" and is_of_adoption:
        was_seen_well = first.get("evidence", {}).get("last_seen_well")
        return TimelineState.UP if was_seen_well else TimelineState.STARTING
    if first["event"] in ("machine.evicted", "machine.stopped"):
        was_seen_up = first.get("evidence", {}).get("up_since")
        was_off = is_of_adoption and not was_seen_up
    else:
        was_off = _shows_off(first) or (first["event"], first.get("code")) == ("order.done", "down")
    return TimelineState.OFF if was_off else TimelineState.UP


def _shows_off(event: Entry) -> bool:
    return event["event"] == "machine.started" or (
        event["event"] == "action.planned" and event.get("action") == "start"
    )


def _spans(
    changes: Sequence[_StateChange], coverage: Coverage, since: float, until: float
) -> Iterator[Span]:
    ends = [*(change.at for change in changes[1:]), until]
    unwatched: Span | None = None  # held back, so that consecutive unwatched pieces become one span
    for (began, state, billed, reason), ended in zip(changes, ends, strict=True):
        if state is None:
            continue
        for start, end, is_known in coverage.split(max(began, since), min(ended, until)):
            if unwatched and (is_known or unwatched.ended < start):
                yield unwatched
                unwatched = None
            if is_known:
                yield Span(state, start, end, billed, reason)
            else:
                unwatched = Span(
                    TimelineState.UNWATCHED, unwatched.began if unwatched else start, end
                )
    if unwatched:
        yield unwatched

"""Follow one machine through its events."""

from fleetwatch.model.event import Entry
from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.repair import Remedy
from fleetwatch.reports.episodes import Cure, Incident, Kind, Outcome, State
from fleetwatch.reports.wording import seconds_of

KINDS = (
    *(
        f"machine.{each}"
        for each in ("evicted", "stopped", "explained", "started", "rebooted", "gone", "left")
    ),
    *("machine.verdict", "action.planned", "action.started", "action.succeeded", "action.failed"),
    *("repair.succeeded", "repair.failed", "repair.cancelled", "order.done"),
)
OFF_STATES = (State.EVICTED, State.DOWN, State.OFF)

_CURES = frozenset(each for each in Remedy if each.is_cure)
_BY_VERDICT = {
    Verdict.MOVE: State.FAULTY,
    Verdict.REBOOT: State.FAULTY,
    Verdict.UNKNOWN: State.UNKNOWN,
    Verdict.WARN: State.UP,
    Verdict.HEALTHY: State.UP,
}

Mark = tuple[float, State | None, bool, str]  # from when: its state, whether billed, and why


class Replay:
    def __init__(self, began: float, state: State, *, billed: bool) -> None:
        self.state: State | None = state  # leaving a repair aside; None once it has departed
        self.marks: list[Mark] = [(began, state, billed, "")]
        self.incidents: list[Incident] = []
        self.cures: list[Cure] = []
        self._billed, self._reason = billed, ""
        self._open: list[Incident] = []  # not yet recovered from
        self._cure: Cure | None = None
        self._up_until: float | None = None
        self._booted = False  # its next verdict is the first of a boot
        self._works_on = False  # with a fault that its work survives, and that is still open

    def take(self, entry: Entry) -> None:
        at, name = seconds_of(entry["ts"]), entry["event"]
        if name == "machine.verdict":
            self._judged(entry, at)
        elif self.state is None:
            return  # the events of its vacancy bear its id
        elif name in ("machine.evicted", "machine.stopped", "machine.gone"):
            at = self._went_off(entry, at)
        elif name == "machine.left":
            self._depart(Outcome.CANCELLED)
        elif name == "machine.rebooted":
            evicted = entry.get("code") == StopCause.EVICTED
            self._interrupted(Kind.EVICTION if evicted else Kind.REBOOT, entry, at)
            self._came_up(entry)
        elif name == "machine.started":
            self._came_up(entry)
        elif name == "order.done" and entry.get("code") == "down":
            self.switch(State.OFF, entry.get("reason", ""), billed=False)
        elif name.startswith("action."):
            self._acted(entry, at)
        elif name.startswith("repair.") and entry.get("remedy") in _CURES:
            self._end_cure(Outcome(name.removeprefix("repair.")))
        self.mark(at)

    def switch(self, state: State, reason: str, *, billed: bool) -> None:
        self.state, self._reason, self._billed = state, reason, billed
        if state is State.OFF:
            self._open = []  # how long a person leaves it off is no time to recover

    def mark(self, at: float) -> None:
        repairing = self._cure and self.state not in (None, State.OFF)
        state = State.REPAIRING if repairing else self.state
        reason = self._cure.remedy if self._cure and repairing else self._reason
        if state is State.UP and not self._works_on:
            for incident in self._open:
                incident.recovered = at
            self._open = []
        if self.marks[-1][1] is State.UP:
            self._up_until = at
        if (state, self._billed) != self.marks[-1][1:3]:
            self.marks.append((max(at, self.marks[-1][0]), state, self._billed, reason))

    def _came_up(self, entry: Entry) -> None:
        self._booted = True
        self.switch(State.STARTING, entry.get("reason", ""), billed=True)

    def _judged(self, entry: Entry, at: float) -> None:
        state, evidence = _BY_VERDICT[entry["verdict"]], entry.get("evidence", {})
        reason = entry.get("reason", "")
        if state is State.FAULTY:
            fault = next((each for each in self._open if each.kind is Kind.FAULT), None)
            if fault is None:
                fault = Incident(Kind.FAULT, at, reason, entry.get("code"))
                fault.well_at = _moment(evidence.get("last_seen_well"))
                if self._booted and evidence.get("uptime_s") is not None:
                    fault.well_at = at - evidence["uptime_s"]
                self._begin(fault)
            fault.verdicts.append((at, evidence.get("findings", [])))
        self._booted = self._booted and state is State.UNKNOWN
        self._works_on = entry.get("urgency") == Urgency.IDLE
        state = State.UP if self._works_on else state
        self.switch(state, "" if state is State.UP else reason, billed=True)

    def _went_off(self, entry: Entry, at: float) -> float:
        """Returns when it did, which the cloud's records may put before we noticed."""
        cause, evidence = entry.get("code"), entry.get("evidence", {})
        guessed = cause is None and entry["event"] == "machine.evicted"
        evicted = guessed or cause == StopCause.EVICTED
        was_on = self.state not in OFF_STATES
        state = State.EVICTED if evicted else State.DOWN
        if cause in (StopCause.REQUESTED, "replaced") or (self.state is State.OFF and not evicted):
            state = State.OFF
        elif was_on:
            kind = Kind.EVICTION if evicted else Kind.STOP
            self._interrupted(kind, entry, at).is_probable = guessed
        elif evicted and self._open and self._open[-1].kind in (Kind.STOP, Kind.EVICTION):
            self._open[-1].kind, self._open[-1].is_probable = Kind.EVICTION, False
        self.switch(state, entry.get("reason", ""), billed=evidence.get("power") == Power.HALTED)
        if entry["event"] == "machine.gone":
            for incident in self._open:
                incident.is_final = True
            self._depart(Outcome.REPLACED if cause == "replaced" else Outcome.CANCELLED)
        return min(_moment(evidence.get("at")) or at, at) if was_on else at

    def _interrupted(self, kind: Kind, entry: Entry, at: float) -> Incident:
        evidence = entry.get("evidence", {})
        incident = Incident(kind, at, entry.get("reason", ""), entry.get("code"))
        incident.happened = _moment(evidence.get("at"))
        incident.well_at = _moment(evidence.get("last_seen_well"))
        self._begin(incident)
        return incident

    def _begin(self, incident: Incident) -> None:
        incident.up_until = incident.noticed if self.state is State.UP else self._up_until
        self.incidents.append(incident)
        self._open.append(incident)

    def _acted(self, entry: Entry, at: float) -> None:
        name, action, remedy = entry["event"], entry.get("action"), entry.get("remedy", "")
        evidence = entry.get("evidence", {})
        if action == "launch":
            return
        if name == "action.planned" and remedy in _CURES and evidence.get("mode") != "observe":
            if not (self._cure and self._cure.remedy == remedy):
                self._end_cure(Outcome.CANCELLED)
                self._cure = Cure(remedy, at)
                self.cures.append(self._cure)
        elif name == "action.failed":
            is_first = action != "start" and evidence.get("tries") == 1
            if is_first and entry.get("code") != "uncertain":
                self._end_cure(Outcome.REFUSED)
        elif name != "action.planned" and remedy in _CURES and self._cure is None:
            if not (self.cures and self.cures[-1].outcome is Outcome.REFUSED):
                self.cures.append(Cure(remedy, at))
            self._cure = self.cures[-1]  # what looked like a refusal was a call that failed late
            self._cure.outcome = Outcome.UNFINISHED
        if name == "action.succeeded" and action == "stop":
            state = State.OFF if remedy == Remedy.DOWN else State.DOWN
            billed = "still on its host" in entry.get("reason", "")
            self.switch(state, f"stopped by fleetwatch ({remedy})", billed=billed)
        elif name == "action.succeeded" and action == "start":
            self._came_up(entry)

    def _end_cure(self, outcome: Outcome) -> None:
        if self._cure:
            self._cure.outcome, self._cure = outcome, None

    def _depart(self, outcome: Outcome) -> None:
        self._end_cure(outcome)
        self.state, self._billed, self._open = None, False, []


def _moment(ts: str | None) -> float | None:
    return seconds_of(ts) if ts else None

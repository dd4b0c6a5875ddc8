"""Turn events into interruptions, for `why`, `report` and the timeline.

`with_causes` puts each cause that was found later into the event that it explains. `from_events`
then merges the events that describe one interruption. `with_cloud_events` adds a cloud's audit log.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, Self

from fleetwatch.model.cloud_events import Actor, CloudEvent, CloudEventKind, InterruptionSign
from fleetwatch.model.events import INTERRUPTIONS, Entry, timestamp
from fleetwatch.model.machine import StopCause
from fleetwatch.model.wording import remedy_word
from fleetwatch.policy.causes import CLOUD_EVENT_SLACK
from fleetwatch.reports.coverage import Coverage
from fleetwatch.reports.times import seconds_of

EPISODE = 30 * 60  # events of one machine this close together may describe one interruption
_LONGEST_BOOT = 600

WENT_OFF = ("machine.evicted", "machine.stopped", "machine.gone")
# Events that are interruptions only if they have one of the field values in `CONDITIONS`.
CONDITIONAL_KINDS = {"machine.verdict", "action.started", "hook.succeeded"}
_CALLS = {
    "stop": (CloudEventKind.STOPPED, "stopped"),
    "reboot": (CloudEventKind.REBOOTED, "rebooted"),
    "redeploy": (CloudEventKind.MOVED, "redeployed"),
    "replace": (CloudEventKind.DELETED, "given up for a new machine"),
}
_FAULTS = {"move": "had a hardware fault", "reboot": "had a fault"}
_BATCH_FAULTS = ("batch.unusable", "batch.unknown")
CONDITIONS = (
    *(("action", action) for action in _CALLS),
    *(("verdict", verdict) for verdict in _FAULTS),
    *(("code", code) for code in _BATCH_FAULTS),
    ("hook", "drain"),
)
_ENDINGS = {"action.succeeded", "action.failed", "machine.started", "machine.left"}
KINDS = INTERRUPTIONS | CONDITIONAL_KINDS | _ENDINGS | {"machine.explained"}

_EVENTS_BY_SIGN = {
    InterruptionSign.OFF: ("machine.evicted", "machine.stopped"),
    InterruptionSign.GONE: ("machine.gone",),
    InterruptionSign.BOOT: ("machine.rebooted",),
    InterruptionSign.DISK: ("machine.reprovisioned",),
    InterruptionSign.HOST_KEY: ("machine.reprovisioned",),
}
_WORDING = {  # by event: the kind, the verb to use if the cloud logged it, and the phrase if not
    "machine.evicted": (CloudEventKind.EVICTED, "evicted", "was probably evicted"),
    "machine.stopped": (CloudEventKind.STOPPED, "stopped", "went off"),
    "machine.rebooted": (CloudEventKind.REBOOTED, "rebooted", "rebooted"),
    "machine.reprovisioned": (CloudEventKind.REIMAGED, "reimaged", "was reprovisioned"),
    "machine.gone": (CloudEventKind.DELETED, "deleted", "was deleted"),
}
_SELF_EVIDENT = ("reimaged", "rebooted")  # codes whose reason only repeats the phrase
_BY = {
    Actor.PLATFORM: " by the platform",
    Actor.PERSON: " by a person or their script",
    Actor.CALLER: " through the cloud's API",
    Actor.FLEETWATCH: " by fleetwatch",
    Actor.GUEST: " from inside",
}
_BARE_BOOT = (CloudEventKind.REBOOTED, Actor.UNKNOWN)  # the least informative cloud event


class Unlogged(StrEnum):
    """The kinds of interruption that are in no cloud's audit log."""

    FAULT = "fault"
    DRAINED = "drained"
    LOST = "lost"  # a job lost the machine, and nothing more is known


@dataclass(frozen=True, slots=True)
class Interruption:
    """One thing that cut a machine's work short, however many events describe it."""

    machine: str
    machine_id: str
    what: CloudEventKind | Unlogged
    phrase: str  # follows the machine's name: "was reimaged by the platform"
    # It happened between these two, by the wall clock.
    earliest: float
    latest: float
    by: Actor = Actor.UNKNOWN
    detail: str = ""
    source: str = "fleetwatch"
    is_explained: bool = True
    is_start_known: bool = (
        True  # if not, it was found at `latest`, and may be older than `earliest`
    )
    cause: str | None = None  # its event's code; a StopCause if the machine went off
    happened: float | None = None  # the exact time, if the cloud gives one
    well_at: float | None = None  # the last good probe before it
    up_since: float | None = None
    # The time and sequence number of its first event. None if only the cloud's audit log has it.
    noticed: float | None = None
    seq: int | None = None
    cloud_event: CloudEvent | None = None  # if it was read from the cloud just now

    def explained_as(
        self, what: CloudEventKind, detail: str, by: Actor, source: str, at: float
    ) -> Self:
        earliest = at
        if (what, by) == _BARE_BOOT:
            # Such a cloud event may give the time of the new boot, and the old boot ended earlier.
            earliest = self.earliest if self.earliest < at else at - _LONGEST_BOOT
        return replace(
            self,
            what=what,
            phrase=f"was {detail}",
            earliest=earliest,
            latest=at,
            by=by,
            detail="",
            source=source,
            is_explained=True,
            happened=at,
        )

    def as_json(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "machine_id": self.machine_id,
            "what": self.what.value,
            "by": self.by.value,
            "earliest": timestamp(self.earliest if self.is_start_known else self.latest),
            "start_known": self.is_start_known,
            "latest": timestamp(self.latest),
            "explained": self.is_explained,
            "detail": self.detail or self.phrase,
            "source": self.source,
        }


def with_causes(events: Iterable[Entry]) -> list[Entry]:
    """One machine's events, each with the code, reason and evidence of its `machine.explained`."""
    known: list[Entry] = []
    for event in events:
        evidence = event.get("evidence", {})
        if event["event"] == "machine.evicted" and evidence.get("recorded"):
            known.append(event | {"code": StopCause.EVICTED})
        elif event["event"] != "machine.explained":
            known.append(event)
        elif event.get("code") != "unknown" and (index := _explained_by(event, known)) is not None:
            earlier = known[index].get("evidence", {}) | {"recorded": True, "what": None}
            known[index] = known[index] | {
                "code": event.get("code"),
                "reason": event.get("reason", ""),
                "evidence": earlier | evidence,
            }
    return known


def _explained_by(explanation: Entry, events: Sequence[Entry]) -> int | None:
    """The index of the event that `explanation` names. A nearby one may have had another cause."""
    evidence = explanation.get("evidence", {})
    kinds = _EVENTS_BY_SIGN.get(evidence.get("sign", InterruptionSign.OFF), ())
    noticed = evidence.get("noticed")
    for index in reversed(range(len(events))):
        event = events[index]
        if event["event"] in kinds and noticed in (None, event["ts"]):
            return index
        # An explanation with no `noticed` time is about the current outage, which may have no
        # event.
        is_too_early = event["ts"] < noticed if noticed else event["event"] == "machine.verdict"
        if is_too_early:
            break
    return None


def from_events(events: Iterable[Entry], coverage: Coverage) -> list[Interruption]:
    """One machine's interruptions, from its events as `with_causes` gives them."""
    reader = _Reader(coverage)
    for event in events:
        if event["event"] in KINDS:
            reader.take(event)
    return reader.found


class _Reader:
    """Reads one machine's events in order, and tracks whether the last interruption is ongoing."""

    def __init__(self, coverage: Coverage) -> None:
        self.found: list[Interruption] = []
        self._coverage = coverage
        self._lasts = False  # the last interruption is ongoing: no start or verdict has followed it
        self._is_off = False  # the last interruption switched the machine off
        self._boot_logged = False  # an event of the last interruption has reported a new boot
        self._fault: str | None = None  # the code of the fault that this boot is known to have

    def take(self, event: Entry) -> None:
        name, action, code = event["event"], event.get("action"), event.get("code")
        if name == "machine.verdict":
            self._take_verdict(event)
        elif name in INTERRUPTIONS and (name, code) != ("machine.reprovisioned", "replaced"):
            self._take_observed(event)
        elif name == "action.started" and action in _CALLS:
            what, verb = _CALLS[action]
            verb = "moved" if remedy_word(action, event.get("cloud")) == "move" else verb
            ours = _by_fleetwatch(event, what, verb, event.get("reason", ""))
            if (action, event.get("remedy")) == ("stop", "move"):
                ours = replace(ours, phrase=f"{ours.phrase} for a move to new hardware")
            self.found.append(ours)
            self._lasts = True
            self._is_off = what in (CloudEventKind.STOPPED, CloudEventKind.DELETED)
        elif name == "action.failed" and action in _CALLS and code != "uncertain":
            last = self.found[-1] if self.found else None
            if last and last.by is Actor.FLEETWATCH and last.what is _CALLS[action][0]:
                self.found.pop()  # the call was refused, so it interrupted nothing
                self._lasts = False
        elif name == "hook.succeeded" and event.get("hook") == "drain":
            self.found.append(_by_fleetwatch(event, Unlogged.DRAINED, "drained"))
        elif name in ("machine.started", "machine.left") or action == "start":
            self._lasts, self._fault = False, None

    def _take_verdict(self, event: Entry) -> None:
        code = event.get("code")
        phrase = "had a fault" if code in _BATCH_FAULTS else _FAULTS.get(event["verdict"])
        if phrase and code != self._fault:
            reason, earliest = event.get("reason", ""), self._not_before(seconds_of(event["ts"]))
            fault = _at_event(event, Unlogged.FAULT, phrase, reason, Actor.UNKNOWN, earliest)
            self.found.append(replace(fault, is_start_known=self._was_seen_well(event)))
        self._fault = code if phrase else None
        self._lasts = self._lasts and event["verdict"] == "unknown" and not phrase

    def _was_seen_well(self, event: Entry) -> bool:
        """Whether the boot in which this fault was found had been seen without it."""
        evidence, noticed = event.get("evidence", {}), seconds_of(event["ts"])
        well_at = _time(evidence.get("last_seen_well"))
        if well_at is None:
            # Only an earlier process can have seen it well. Early releases logged no such time.
            well_at = self._coverage.look_before(noticed)
            is_this_process = well_at is not None and well_at >= noticed - self._coverage.lag
            if is_this_process and "last_seen_well" in evidence:
                return False
        return well_at is not None and well_at >= (_time(evidence.get("up_since")) or 0) - 1

    def _take_observed(self, event: Entry) -> None:
        noticed, went_off = seconds_of(event["ts"]), event["event"] in WENT_OFF
        seen = _observed(event, self._not_before(noticed))
        last = self.found[-1] if self.found else None
        has_new_boot = "boot_id" in event.get("evidence", {})
        has_new_host = event.get("code") == "host_changed"
        is_recent = last is not None and noticed - (last.noticed or 0) <= EPISODE
        if last and is_recent and has_new_host:
            self.found[-1] = last if last.is_explained else _joined(last, seen)
        elif last and is_recent and self._continues(last, seen, went_off, has_new_boot):
            self.found[-1] = _joined(last, seen)
        else:
            self.found.append(seen)
            self._lasts, self._is_off, self._boot_logged = not has_new_host, went_off, False
        self._boot_logged = self._boot_logged or has_new_boot
        if went_off:
            self._fault = None

    def _continues(
        self, last: Interruption, seen: Interruption, went_off: bool, has_new_boot: bool
    ) -> bool:
        if not self._lasts or (has_new_boot and self._boot_logged):
            return False
        if last.by is Actor.FLEETWATCH and seen.cause == StopCause.EVICTED:
            return False  # fleetwatch's own calls never cause an eviction
        are_reboots = last.what is seen.what is CloudEventKind.REBOOTED
        if are_reboots and last.happened and seen.happened:
            return abs(seen.happened - last.happened) <= CLOUD_EVENT_SLACK
        return self._is_off or not went_off

    def _not_before(self, noticed: float) -> float:
        return self._coverage.look_before(noticed) or noticed - self._coverage.lag


def _at_event(
    event: Entry,
    what: CloudEventKind | Unlogged,
    phrase: str,
    detail: str,
    by: Actor,
    earliest: float | None = None,
) -> Interruption:
    """An interruption between `earliest`, if that is given, and the event's time."""
    noticed = seconds_of(event["ts"])
    return Interruption(
        event["machine"],
        event["machine_id"],
        what,
        phrase,
        earliest or noticed,
        noticed,
        by,
        detail,
        cause=event.get("code"),
        well_at=_time(event.get("evidence", {}).get("last_seen_well")),
        noticed=noticed,
        seq=event["seq"],
    )


def _by_fleetwatch(
    event: Entry, what: CloudEventKind | Unlogged, verb: str, detail: str = ""
) -> Interruption:
    return _at_event(event, what, _passive(verb, Actor.FLEETWATCH), detail, Actor.FLEETWATCH)


def _observed(event: Entry, not_before: float) -> Interruption:
    """The interruption that one event describes, when fleetwatch did not cause it."""
    name, code, evidence = event["event"], event.get("code"), event.get("evidence", {})
    is_recorded, by = bool(evidence.get("recorded")), _actor(event)
    if code == StopCause.EVICTED:
        name = "machine.evicted"
    elif name == "machine.evicted" and is_recorded:
        name = "machine.stopped"  # the eviction was a guess, and the cloud's record says otherwise
    what, verb, phrase = _WORDING[name]
    if code == "host_changed":
        what, phrase = CloudEventKind.MOVED, "was moved to another host"
    elif is_recorded:
        phrase = _passive(verb, by)
    has_detail = (is_recorded or name == "machine.reprovisioned") and code not in _SELF_EVIDENT
    seen = _at_event(event, what, phrase, event.get("reason", "") if has_detail else "", by)
    latest, up_since = (
        seen.latest - (evidence.get("uptime_s") or 0),
        _time(evidence.get("up_since")),
    )
    seen = replace(
        seen,
        earliest=min(seen.well_at or max(not_before, up_since or 0), latest),
        latest=latest,
        source=evidence.get("source", seen.source),
        is_explained=is_recorded,
        up_since=up_since,
    )
    if (at := _time(evidence.get("at"))) is None:
        return seen
    if logged := next((kind for kind in CloudEventKind if kind == evidence.get("what")), None):
        return seen.explained_as(logged, event["reason"], by, seen.source, at)
    return replace(seen, earliest=at, latest=at, happened=at)


def _joined(first: Interruption, later: Interruption) -> Interruption:
    """Merge two views of one interruption. The later one may describe it better than the first."""
    if first.by is Actor.FLEETWATCH:
        return first
    whole = replace(later, well_at=first.well_at, noticed=first.noticed, seq=first.seq)
    # A reimage is first seen as a reboot.
    says_more = first.what is CloudEventKind.REBOOTED and later.what is not CloudEventKind.REBOOTED
    fits_first = (
        later.happened is not None and later.happened <= (first.noticed or 0) + CLOUD_EVENT_SLACK
    )
    if fits_first and (says_more or not first.is_explained):
        return whole
    if says_more:
        return replace(whole, earliest=first.earliest, latest=first.latest, happened=first.happened)
    return first


def _actor(event: Entry) -> Actor:
    named = event.get("evidence", {}).get("by")
    implied = Actor.PLATFORM if event.get("code") == StopCause.PLATFORM else Actor.UNKNOWN
    return next((actor for actor in Actor if actor == named), implied)


def _passive(verb: str, by: Actor) -> str:
    return f"was {verb}{_BY.get(by, '')}"


def _time(ts: str | None) -> float | None:
    return seconds_of(ts) if ts else None


def with_cloud_events(
    seen: Iterable[Interruption], cloud_events: Iterable[tuple[str, CloudEvent]]
) -> list[Interruption]:
    """Add times and causes to the interruptions that we saw, and add those that we missed.

    `cloud_events` holds (machine id, event) pairs.
    """
    by_machine = defaultdict(list)
    for interruption in seen:
        by_machine[interruption.machine_id].append(interruption)
    for machine_id, event in cloud_events:
        if event.what in (CloudEventKind.STARTED, CloudEventKind.CREATED):
            continue
        own = by_machine[machine_id]
        index = next((index for index, known in enumerate(own) if _is_same(known, event)), None)
        if index is None:
            missed = Interruption(event.name, machine_id, event.what, "", event.at, event.at)
            own.append(_explained(missed, event))
        elif _adds_to(own[index], event):
            own[index] = _explained(own[index], event)
    return [interruption for own in by_machine.values() for interruption in own]


def _explained(known: Interruption, event: CloudEvent) -> Interruption:
    explained = known.explained_as(event.what, event.detail, event.actor, event.source, event.at)
    return replace(explained, cloud_event=event)


def _is_same(known: Interruption, event: CloudEvent) -> bool:
    is_boot = (event.what, event.actor) == _BARE_BOOT
    until = max(known.latest, known.noticed or 0) + (EPISODE if is_boot else CLOUD_EVENT_SLACK)
    return (
        isinstance(known.what, CloudEventKind)
        and known.earliest - CLOUD_EVENT_SLACK <= event.at <= until
    )


def _adds_to(known: Interruption, event: CloudEvent) -> bool:
    if known.by is Actor.FLEETWATCH or (event.what, event.actor) == _BARE_BOOT:
        return False
    is_vague = known.earliest < known.latest
    return (
        not known.is_explained
        or event.what is CloudEventKind.EVICTED
        or (is_vague and event.what is known.what)
    )

"""Turns Activity Log entries into cloud events: one for each thing that happened to a VM.

An entry is either a stage of a call or a "note" from Resource Health (see log_entries.py). First,
the entries of one call are joined into a `_Request`. Then `ActivityHistory` makes an `Activity` of
each request that took effect, and of each note that duplicates no request. Last, `KnownVms` expands
an activity on a whole scale set or group into an event for each of its VMs.
"""

from __future__ import annotations

import math
import time
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

from fleetwatch.clouds.azure.client import ACTION_VERBS, is_our_request_id
from fleetwatch.clouds.azure.log_entries import EVERY_MEMBER, LogEntry
from fleetwatch.clouds.azure.machines import (
    Vm,
    group_of,
    is_vm_ref,
    member_ref,
    resource_name,
    uniform_set_of,
)
from fleetwatch.model.cloud_events import Actor, CloudEvent, CloudEventKind
from fleetwatch.model.machine import Power
from fleetwatch.util.text import plain

_STAGES = {"started": 0, "accepted": 1}  # any other status ends a request
_FAILED = {"failed", "canceled", "cancelled"}

NOTE_SECONDS = 120  # how long before or after a request its Resource Health note may be dated

_REMEMBERED_SECONDS = 86400  # after a machine was last listed
_STILL_THERE_SECONDS = 900  # a machine is taken to exist this long after it was last listed
_OFF = (Power.STOPPING, Power.STOPPED, Power.HALTED)


class ActivityHistory:
    """The activities derived from a set of log entries, by resource.

    A request claims (removes) the note about the same event, so that nothing is counted twice.
    """

    def __init__(
        self, entries: Collection[LogEntry] = (), ours: frozenset[str] = frozenset()
    ) -> None:
        self.activities: dict[str, list[Activity]] = {}  # by resource id in lower case
        self._notes = _notes_by_machine(entry for entry in entries if not entry.verb)
        attribution = _Attribution(entries, ours)
        requests = _requests_in(entry for entry in entries if entry.verb)
        # A request that names its machine has the first claim on a note.
        requests.sort(key=lambda request: not is_vm_ref(request.first.resource))
        for request in requests:
            for activity in self._activities_of(request, attribution.actor(request)):
                self.activities.setdefault(activity.event.ref, []).append(activity)
        # Stop notes that match no request. The request may be logged late, or on the scale set.
        self.unclaimed_stops: dict[str, list[Activity]] = {}
        for ref, notes in self._notes.items():
            own = self.activities.setdefault(ref, [])
            for note in notes:
                if note.meaning.actor is not Actor.CALLER:
                    own.append(activity_of_note(note))
                elif note.meaning.what is CloudEventKind.STOPPED:
                    self.unclaimed_stops.setdefault(ref, []).append(activity_of_note(note))
        self.unclaimed_evictions = self._unclaimed_evictions()  # by set

    def _unclaimed_evictions(self) -> dict[str, list[Activity]]:
        """Evictions logged on a set, where they outnumber its members' own at about that time."""
        on_sets: defaultdict[str, list[Activity]] = defaultdict(list)
        on_members: defaultdict[str | None, list[float]] = defaultdict(list)
        everything = chain(*self.activities.values())
        for activity in sorted(everything, key=lambda activity: activity.event.at):
            if activity.event.what is not CloudEventKind.EVICTED:
                continue
            if activity.names_no_member:
                on_sets[activity.event.ref].append(activity)
            else:
                on_members[uniform_set_of(activity.event.ref)].append(activity.event.at)
        found = {}
        for set_ref, activities in on_sets.items():
            logged, named = [activity.event.at for activity in activities], on_members[set_ref]
            found[set_ref] = [
                eviction
                for eviction in activities
                if _count_near(logged, eviction) > _count_near(named, eviction)
            ]
        return found

    def _activities_of(self, request: _Request, actor: Actor) -> Iterator[Activity]:
        first = request.first
        who = "fleetwatch" if actor is Actor.FLEETWATCH else request.caller or "an unnamed caller"
        detail = first.meaning.wording.format(who)
        event = CloudEvent(
            "", "", first.at, first.meaning.what, actor, detail, "Activity Log", request.caller
        )
        keeps_host = first.verb == "poweroff"
        activity = Activity(event, request.entries[-1].at, keeps_host=keeps_host).on(first.resource)
        if is_vm_ref(first.resource):
            if request.was_accepted or request.took_effect:
                self._claim_note(activity)
            if request.took_effect:
                yield activity
        elif request.took_effect and request.members == EVERY_MEMBER:
            yield activity
        elif request.took_effect and request.members:
            for member in request.members:
                named = activity.on(member_ref(first.resource, member))
                self._claim_note(named)
                yield named
        elif request.took_effect:
            yield from self._noted_members(activity)
            yield replace(activity, names_no_member=True)
        elif request.was_accepted and first.meaning.what is CloudEventKind.STOPPED:
            yield from self._noted_members(activity)  # the whole request fails if one member does

    def _noted_members(self, activity: Activity) -> Iterator[Activity]:
        """Use Resource Health's notes to find which members a request on their set affected."""
        # Only timing links the note to this request, so do not blame a person: the note might be
        # about a call of ours that is not in the log yet.
        actor = Actor.CALLER if activity.event.actor is Actor.PERSON else activity.event.actor
        for ref in self._notes:
            if not ref.startswith(f"{activity.event.ref}/"):
                continue
            if note := self._claim_note(activity.on(ref)):
                event = replace(_about(activity.event, note.resource), at=note.at, actor=actor)
                yield replace(activity, event=event, ended=max(note.at, activity.ended))

    def _claim_note(self, activity: Activity) -> LogEntry | None:
        """Remove and return the note that describes the same activity, if there is one."""
        notes = self._notes.get(activity.event.ref, [])
        alike = (
            note
            for note in notes
            if note.meaning.what is activity.event.what
            and activity.is_near(note.at)
            and (note.meaning.actor is not Actor.PLATFORM or activity.event.actor is Actor.PLATFORM)
        )
        note = min(alike, key=lambda note: abs(note.at - activity.event.at), default=None)
        if note:
            notes.remove(note)
        return note


@dataclass(frozen=True, slots=True)
class Activity:
    """A cloud event, with the extra fields needed to match it to notes and to VMs."""

    event: CloudEvent  # of a machine, a scale set or a group
    ended: float
    names_no_member: bool = False  # done to some members of a set, and the log does not say which
    keeps_host: bool = False  # a stop that did not deallocate

    def on(self, resource: str) -> Activity:
        """The same activity, as done to that resource."""
        return replace(self, event=_about(self.event, resource), names_no_member=False)

    def is_near(self, moment: float) -> bool:
        return self.event.at - NOTE_SECONDS <= moment <= self.ended + NOTE_SECONDS

    def overlaps(self, other: Activity) -> bool:
        until = self.ended + NOTE_SECONDS if self.names_no_member else self.ended
        return self.event.at <= other.ended and other.event.at <= until


def activity_of_note(note: LogEntry) -> Activity:
    meaning = note.meaning
    event = CloudEvent(
        "", "", note.at, meaning.what, meaning.actor, meaning.wording, "Resource Health"
    )
    is_halt = meaning.what is CloudEventKind.STOPPED and meaning.actor is Actor.GUEST
    return Activity(event, note.at, keeps_host=is_halt).on(note.resource)


def _about(event: CloudEvent, resource: str) -> CloudEvent:
    return replace(event, ref=resource.lower(), name=plain(resource_name(resource)))


def _count_near(moments: Sequence[float], activity: Activity) -> int:
    first = bisect_left(moments, activity.event.at - NOTE_SECONDS)
    return bisect_right(moments, activity.ended + NOTE_SECONDS) - first


def _notes_by_machine(entries: Iterable[LogEntry]) -> dict[str, list[LogEntry]]:
    """Notes by machine, without repeats: Azure logs a health event again at each update and end."""
    events: defaultdict[str, dict[object, LogEntry]] = defaultdict(dict)
    for entry in sorted(entries, key=lambda entry: entry.at):
        key = entry.correlation_id or entry.at, entry.meaning.what
        events[entry.resource.lower()].setdefault(key, entry)
    return {ref: list(found.values()) for ref, found in events.items()}


@dataclass(frozen=True, slots=True)
class _Request:
    """One call to Azure, represented by the log entries that it wrote."""

    entries: list[LogEntry]  # oldest first

    @property
    def first(self) -> LogEntry:
        return self.entries[0]

    @property
    def caller(self) -> str:
        return next((entry.caller for entry in self.entries if entry.caller), "")

    @property
    def members(self) -> tuple[str, ...]:
        return next((entry.members for entry in self.entries if entry.members), ())

    @property
    def was_accepted(self) -> bool:
        return any(entry.status == "accepted" for entry in self.entries)

    @property
    def took_effect(self) -> bool:
        status, what = self.entries[-1].status, self.first.meaning.what
        if what is CloudEventKind.CREATED:
            return status == "succeeded" and any(entry.created for entry in self.entries)
        if what is CloudEventKind.EVICTED:  # an eviction cannot be refused
            return status not in _FAILED
        # A request is "started" even if it is then refused, and an accepted start often fails.
        return status == "succeeded" or (
            status == "accepted" and what is not CloudEventKind.STARTED
        )


def _requests_in(entries: Iterable[LogEntry]) -> list[_Request]:
    """Oldest first."""
    found: list[_Request] = []
    unfinished: dict[tuple[str, str, str], _Request] = {}
    for entry in sorted(entries, key=lambda entry: (entry.at, _STAGES.get(entry.status, 2))):
        key = entry.resource.lower(), entry.verb, entry.correlation_id
        earlier = unfinished.get(key)
        # Decide whether this entry begins a new request. Azure may log a request's end twice, and a
        # tool may use one correlation id for all of its calls.
        if (
            earlier is None
            or entry.status == "started"
            or not (entry.correlation_id or earlier.entries[-1].status in _STAGES)
        ):
            found.append(_Request([]))
            unfinished[key] = found[-1]
        unfinished[key].entries.append(entry)
    return found


class _Attribution:
    """Decides who made a request.

    PERSON needs proof: mistaking our own stop for a person's would leave the machine off for good.
    """

    def __init__(self, entries: Iterable[LogEntry], our_identities: frozenset[str]) -> None:
        self._ours = our_identities
        # After this time the log is known to show our ids, so a request without one is not ours.
        self._ids_logged_since = min(
            (entry.at for entry in entries if is_our_request_id(entry.request_id)),
            default=math.inf,
        )

    def actor(self, request: _Request) -> Actor:
        first, entries = request.first, request.entries
        if any(
            is_our_request_id(entry.request_id) or is_our_request_id(entry.correlation_id)
            for entry in entries
        ):
            return Actor.FLEETWATCH
        if first.meaning.actor is Actor.PLATFORM or _is_service(request.caller):
            return Actor.PLATFORM
        if not request.caller:
            return Actor.CALLER
        if first.verb not in ACTION_VERBS.values() or not is_vm_ref(first.resource):
            return Actor.PERSON
        if not any(entry.request_id for entry in entries):
            return Actor.CALLER
        names = {name.lower() for entry in entries for name in (entry.caller, entry.caller_id)}
        is_someone_else = bool(self._ours) and not names & self._ours
        return (
            Actor.PERSON if is_someone_else or first.at > self._ids_logged_since else Actor.CALLER
        )


def _is_service(caller: str) -> bool:
    """Such as Microsoft.Insights/autoscaleSettings."""
    return caller.lower().startswith("microsoft.") and "@" not in caller


class KnownVms:
    """The VMs that this process has listed, used to find the VMs in a scale set or group."""

    def __init__(self) -> None:
        self._known: dict[str, KnownVm] = {}

    def __iter__(self) -> Iterator[KnownVm]:
        return iter(self._known.values())

    def note(self, vm: Vm) -> KnownVm:
        now, ref, power = time.time(), vm.machine.ref.lower(), vm.machine.power
        last = self._known.get(ref)
        if last is None or last.vm.machine.id != vm.machine.id:
            last = KnownVm(vm, now)
        went_off = last.went_off
        if power in _OFF and (went_off is None or went_off[1] < last.running_at):
            went_off = last.running_at, now
        running_at = now if power is Power.RUNNING else last.running_at
        failed_at = now if vm.last_call_failed else last.failed_at
        self._known[ref] = KnownVm(vm, now, running_at, went_off, failed_at)
        return self._known[ref]

    def forget_old(self) -> None:
        recent = time.time() - _REMEMBERED_SECONDS
        self._known = {ref: known for ref, known in self._known.items() if known.at > recent}

    @property
    def groups(self) -> set[str]:
        return set(map(group_of, self._known))

    def cloud_events(
        self, history: ActivityHistory, unlogged: Sequence[Activity], since: float
    ) -> Iterator[CloudEvent]:
        """The events in `history` and the `unlogged` stops, each with its VM's name."""
        activities = dict(history.activities)
        for activity in unlogged:
            activities[activity.event.ref] = [*activities.get(activity.event.ref, ()), activity]
        for activity in chain(*activities.values()):
            if activity.ended >= since:
                yield from map(self._named, self._spread(activity, activities))

    def _spread(
        self, activity: Activity, activities: Mapping[str, Sequence[Activity]]
    ) -> list[CloudEvent]:
        """One event per VM. The set's or group's own event is kept if some VMs may be unknown."""
        event = activity.event
        if is_vm_ref(event.ref):
            return [event]
        inside = [
            ref for ref in self._known.keys() | activities.keys() if self._contains(event.ref, ref)
        ]
        logged_apart = {
            ref for ref in inside if _is_logged_apart(activity, activities.get(ref, ()))
        }
        if activity.names_no_member:
            return [] if logged_apart else [event]
        reached = [
            activity.on(ref).event
            for ref in sorted(inside)
            if ref not in logged_apart and self._was_there(ref, activity, activities.get(ref, ()))
        ]
        is_whole = (reached or logged_apart) and event.what is not CloudEventKind.DELETED
        return reached if is_whole else [*reached, event]

    def _contains(self, container: str, ref: str) -> bool:
        known = self._known.get(ref)
        inside = ref.startswith(f"{container}/") or bool(known and known.vm.set_ref == container)
        return inside and is_vm_ref(ref)

    def _was_there(self, ref: str, activity: Activity, own: Iterable[Activity]) -> bool:
        """Whether the VM existed at the time. `own` are its own activities."""
        at = activity.event.at
        before = max(
            (other for other in own if other.ended < at),
            key=lambda other: other.ended,
            default=None,
        )
        if before and before.event.what is CloudEventKind.DELETED:
            return False
        if known := self._known.get(ref):
            return known.vm.created_at <= at <= known.at + _STILL_THERE_SECONDS
        return before is not None and before.event.what is not CloudEventKind.EVICTED

    def _named(self, event: CloudEvent) -> CloudEvent:
        known = self._known.get(event.ref)
        return replace(event, name=known.vm.machine.name) if known else event


@dataclass(frozen=True, slots=True)
class KnownVm:
    """A VM's latest reading, and when this process last saw it in each state."""

    vm: Vm
    at: float
    running_at: float = -math.inf
    went_off: tuple[float, float] | None = None  # last seen running, first seen off
    failed_at: float = -math.inf  # last seen with a failed provisioning state


def _is_logged_apart(activity: Activity, own: Iterable[Activity]) -> bool:
    """Whether Azure also logged this set's or group's activity on the VM itself."""
    return any(
        other.event.what is activity.event.what and activity.overlaps(other) for other in own
    )

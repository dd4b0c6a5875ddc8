"""What the Activity Log's entries add up to: one deed for each thing that happened."""

import json
import math
import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import chain

from fleetwatch.clouds.azure import client, machines
from fleetwatch.clouds.azure.client import Json
from fleetwatch.model.cloud_events import Actor, CloudEvent, CloudEventKind
from fleetwatch.util.text import plain

# PART azure.annotations
# What Resource Health's notes on a VM mean.
#
# In the Activity Log a note's title is a few words or its annotation's whole description, and its
# details are empty or the annotation's name. So each rule matches the words that all three share.


@dataclass(frozen=True, slots=True)
class EntryMeaning:
    what: CloudEventKind
    wording: str  # completes "it was ..."
    actor: Actor = Actor.CALLER


def _by_azure(what: CloudEventKind, wording: str) -> EntryMeaning:
    return EntryMeaning(what, wording, Actor.PLATFORM)


def _by_guest(what: CloudEventKind, wording: str) -> EntryMeaning:
    return EntryMeaning(what, wording, Actor.GUEST)


_EVICTED = _by_azure(CloudEventKind.EVICTED, "evicted by Azure")
_MOVE = "(redeploy|migrat)"
_UNPLANNED = "(fail|repair|unplanned)"
_PLANNED = r"(?!.*unplanned).*(planned|maintenance)"
_ADVICE = re.compile(r"\b(you (may|can)|we strongly advise)\b[^.]*")  # "You may try to redeploy"

# The first match decides.
_WHOEVER = (
    ("preempt", _EVICTED),
    ("live ?migration|freeze|degraded|scheduledfor", None),  # a pause or a forecast, not a boot
    (
        "machine ?crashed(?!.*host)|guest os crash",
        _by_guest(CloudEventKind.REBOOTED, "rebooted by a crash of its OS"),
    ),
)
_PLATFORM = (
    (
        f"^(?={_PLANNED}).*{_MOVE}",
        _by_azure(CloudEventKind.MOVED, "moved by Azure for planned maintenance"),
    ),
    (
        f"{_MOVE}.*{_UNPLANNED}",
        _by_azure(CloudEventKind.MOVED, "moved by Azure off a host that failed"),
    ),
    (_MOVE, _by_azure(CloudEventKind.MOVED, "moved by Azure")),
    (
        "host.*(crash|fail|repair)|host server reboot",
        _by_azure(CloudEventKind.HOST_FAILED, "rebooted by a failure of its host"),
    ),
    (
        f"^(?={_PLANNED}).*reboot",
        _by_azure(CloudEventKind.REBOOTED, "rebooted by Azure for planned maintenance"),
    ),
    (
        "remote disk",
        _by_azure(CloudEventKind.REBOOTED, "cut off from its disks by a fault in Azure"),
    ),
    ("reboot|restart", _by_azure(CloudEventKind.REBOOTED, "rebooted by Azure")),
)
_CUSTOMER = (
    (
        "virtualmachinerestarted|from inside|restart action.*from within",
        _by_guest(CloudEventKind.REBOOTED, "rebooted from inside"),
    ),
    (
        "stoppedinternally|guest activity|stopped by user or process",
        _by_guest(CloudEventKind.STOPPED, "shut down from inside"),
    ),
    # We never resize, and the log shows it only as an update.
    ("resiz", EntryMeaning(CloudEventKind.REBOOTED, "resized by a user or process", Actor.PERSON)),
    # With CALLER, a note echoes a call, which may be ours, and which has entries of its own.
    ("deallocat", EntryMeaning(CloudEventKind.STOPPED, "deallocated by a user or process")),
    ("stop", EntryMeaning(CloudEventKind.STOPPED, "stopped by a user or process")),
    ("reboot|restart", EntryMeaning(CloudEventKind.REBOOTED, "")),
    (_MOVE, EntryMeaning(CloudEventKind.MOVED, "")),
    # A scale set restores a member with no call, and that too must end the stop before it.
    ("start|allocated", EntryMeaning(CloudEventKind.STARTED, "started", Actor.UNKNOWN)),
)
_BY_CAUSE = {
    "platforminitiated": _PLATFORM,
    "userinitiated": _CUSTOMER,
    "customerinitiated": _CUSTOMER,
    "vminitiated": _CUSTOMER,
}


def meaning_of_note(words: str, cause: str) -> EntryMeaning | None:
    words = _ADVICE.sub("", " ".join(words[:2000].lower().split()))
    for pattern, found in (*_WHOEVER, *_BY_CAUSE.get(cause.lower().replace(" ", ""), ())):
        if re.search(pattern, words):
            return found
    return None


# PART azure.entries
# The little that we keep of an Activity Log entry.

_OPERATION = re.compile(
    r"(?:microsoft\.compute/(?:virtualmachines|virtualmachinescalesets(?:/virtualmachines)?)"
    r"|microsoft\.resources/subscriptions/resourcegroups)/(\w+)(/action)?"
)
_VERBS = {
    "evictspotvm": _EVICTED,
    "simulateeviction": EntryMeaning(
        CloudEventKind.EVICTED, "evicted as a test by {}", Actor.PLATFORM
    ),
    "deallocate": EntryMeaning(CloudEventKind.STOPPED, "deallocated by {}"),
    "poweroff": EntryMeaning(CloudEventKind.STOPPED, "powered off by {}"),
    "start": EntryMeaning(CloudEventKind.STARTED, "started by {}"),
    "restart": EntryMeaning(CloudEventKind.REBOOTED, "restarted by {}"),
    "redeploy": EntryMeaning(CloudEventKind.MOVED, "redeployed by {}"),
    "performmaintenance": EntryMeaning(CloudEventKind.MOVED, "put through maintenance by {}"),
    "reimage": EntryMeaning(CloudEventKind.REIMAGED, "reimaged by {}"),
    "reimageall": EntryMeaning(CloudEventKind.REIMAGED, "reimaged by {}"),
    "delete": EntryMeaning(CloudEventKind.DELETED, "deleted by {}"),
    "write": EntryMeaning(CloudEventKind.CREATED, "created by {}"),
}
_OBJECT_ID = "http://schemas.microsoft.com/identity/claims/objectidentifier"
EVERY_MEMBER = ("*",)


@dataclass(frozen=True, slots=True)
class LogEntry:
    resource: str  # a machine, a scale set or a group, as the entry spells it
    at: float
    meaning: EntryMeaning
    correlation_id: str  # the several entries of one call share it, but so may several calls
    verb: str = ""  # none for a note from Resource Health
    status: str = ""
    caller: str = ""
    caller_id: str = ""
    request_id: str = ""
    created: bool = False  # a write that was not an update
    members: tuple[str, ...] = ()  # of a scale set, if the entry says which


def parse_entry(event: Json) -> LogEntry | None:
    resource = event.get("resourceId")
    operation = _value(event, "operationName")
    properties = event.get("properties") or {}
    verb, whole = "", False
    if operation.startswith("microsoft.resourcehealth/healthevent/"):
        words = " ".join(str(properties.get(each) or "") for each in ("title", "details"))
        meaning = meaning_of_note(words, str(properties.get("cause")))
    else:
        if "evictspotvm" in operation:
            verb = "evictspotvm"
        elif match := _OPERATION.fullmatch(operation):
            verb, whole = match[1], not match[2]
        meaning = _VERBS.get(verb)
    if not (meaning and resource) or (verb in ("", "write") and not machines.is_vm_ref(resource)):
        return None
    return LogEntry(
        resource=resource,
        at=datetime.fromisoformat(event["eventTimestamp"]).timestamp(),
        meaning=meaning,
        correlation_id=event.get("correlationId") or "",
        verb=verb,
        status=_value(event, "status"),
        caller=plain(event.get("caller") or "", 120),
        caller_id=(event.get("claims") or {}).get(_OBJECT_ID) or "",
        request_id=(event.get("httpRequest") or {}).get("clientRequestId") or "",
        created=_value(event, "subStatus") == "created",
        members=EVERY_MEMBER if whole else _members(properties.get("requestbody")),
    )


def _members(request_body: object) -> tuple[str, ...]:
    try:
        named = json.loads(str(request_body)).get("instanceIds")
        return tuple(map(str, named)) if isinstance(named, list) and named else EVERY_MEMBER
    except (ValueError, AttributeError):
        return ()


def _value(event: Json, key: str) -> str:
    return str((event.get(key) or {}).get("value") or "").lower()


# PART azure.requests
# From entries to the requests that wrote them: whether each took effect, and whose it was.

_STAGES = {"started": 0, "accepted": 1}  # any other status ends a request
_FAILED = {"failed", "canceled", "cancelled"}
_VERBS_THAT_WE_SEND = ("start", "deallocate", "restart", "redeploy")


@dataclass(frozen=True, slots=True)
class _Request:
    entries: list[LogEntry]  # oldest first

    @property
    def first(self) -> LogEntry:
        return self.entries[0]

    @property
    def caller(self) -> str:
        return next((each.caller for each in self.entries if each.caller), "")

    @property
    def members(self) -> tuple[str, ...]:
        return next((each.members for each in self.entries if each.members), ())

    @property
    def was_accepted(self) -> bool:
        return any(each.status == "accepted" for each in self.entries)

    @property
    def took_effect(self) -> bool:
        status, what = self.entries[-1].status, self.first.meaning.what
        if what is CloudEventKind.CREATED:
            return status == "succeeded" and any(each.created for each in self.entries)
        if what is CloudEventKind.EVICTED:  # which nothing refuses
            return status not in _FAILED
        # A request is "started" even if it is then refused, and an accepted start often fails.
        return status == "succeeded" or (
            status == "accepted" and what is not CloudEventKind.STARTED
        )


def _requests_in(entries: Iterable[LogEntry]) -> list[_Request]:
    """Oldest first."""
    found: list[_Request] = []
    unfinished: dict[tuple[str, str, str], _Request] = {}
    for entry in sorted(entries, key=lambda each: (each.at, _STAGES.get(each.status, 2))):
        key = entry.resource.lower(), entry.verb, entry.correlation_id
        earlier = unfinished.get(key)
        # Azure may log an ending twice, and a tool may use one id for all of its calls.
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
    """PERSON takes proof. To call our own stop a person's would leave a machine off for good."""

    def __init__(self, entries: Iterable[LogEntry], our_identities: frozenset[str]) -> None:
        self._ours = our_identities
        # From then on, our requests were marked and the log showed it.
        self._marked_since = min(
            (each.at for each in entries if client.is_our_request_id(each.request_id)),
            default=math.inf,
        )

    def actor(self, request: _Request) -> Actor:
        first, entries = request.first, request.entries
        if any(
            client.is_our_request_id(each.request_id)
            or client.is_our_request_id(each.correlation_id)
            for each in entries
        ):
            return Actor.FLEETWATCH
        if first.meaning.actor is Actor.PLATFORM or _is_service(request.caller):
            return Actor.PLATFORM
        if not request.caller:
            return Actor.CALLER
        if first.verb not in _VERBS_THAT_WE_SEND or not machines.is_vm_ref(first.resource):
            return Actor.PERSON
        if not any(each.request_id for each in entries):
            return Actor.CALLER
        names = {name.lower() for each in entries for name in (each.caller, each.caller_id)}
        is_stranger = bool(self._ours) and not names & self._ours
        return Actor.PERSON if is_stranger or first.at > self._marked_since else Actor.CALLER


def _is_service(caller: str) -> bool:
    """Such as Microsoft.Insights/autoscaleSettings."""
    return caller.lower().startswith("microsoft.") and "@" not in caller


# PART azure.history

NOTE_SECONDS = 120  # how far outside a request Resource Health may date its note of it


@dataclass(frozen=True, slots=True)
class Activity:
    event: CloudEvent  # of a machine, a scale set or a group
    ended: float
    names_no_member: bool = False  # done to some members of a set, and the log does not say which
    keeps_host: bool = False

    def on(self, resource: str) -> "Activity":
        return replace(self, event=_about(self.event, resource), names_no_member=False)

    def is_near(self, moment: float) -> bool:
        return self.event.at - NOTE_SECONDS <= moment <= self.ended + NOTE_SECONDS

    def overlaps(self, other: "Activity") -> bool:
        until = self.ended + NOTE_SECONDS if self.names_no_member else self.ended
        return self.event.at <= other.ended and other.event.at <= until


class ActivityHistory:
    def __init__(
        self, entries: Collection[LogEntry] = (), ours: frozenset[str] = frozenset()
    ) -> None:
        self.activities: dict[str, list[Activity]] = {}  # by resource id in lower case
        self._notes = _notes_by_machine(each for each in entries if not each.verb)
        attribution = _Attribution(entries, ours)
        requests = _requests_in(each for each in entries if each.verb)
        # A request that names its machine has the first claim on a note.
        for request in sorted(
            requests, key=lambda each: not machines.is_vm_ref(each.first.resource)
        ):
            for activity in self._activities_of(request, attribution.actor(request)):
                self.activities.setdefault(activity.event.ref, []).append(activity)
        # Notes of a call to stop a machine, whose own entries may be late, or on its set.
        self.unclaimed_stops: dict[str, list[Activity]] = {}
        for ref, notes in self._notes.items():
            own = self.activities.setdefault(ref, [])
            for note in notes:
                if note.meaning.actor is not Actor.CALLER:
                    own.append(activity_of_note(note))
                elif note.meaning.what is CloudEventKind.STOPPED:
                    self.unclaimed_stops.setdefault(ref, []).append(activity_of_note(note))
        self.unclaimed_evictions = self._evictions_of_nobody()  # by set

    def _evictions_of_nobody(self) -> dict[str, list[Activity]]:
        """Those on a set, where they outnumber the members that are known to have been evicted."""
        on_sets: defaultdict[str, list[Activity]] = defaultdict(list)
        on_members: defaultdict[str | None, list[float]] = defaultdict(list)
        for activity in sorted(
            chain(*self.activities.values()), key=lambda activity: activity.event.at
        ):
            if activity.event.what is not CloudEventKind.EVICTED:
                continue
            if activity.names_no_member:
                on_sets[activity.event.ref].append(activity)
            else:
                on_members[machines.uniform_set_of(activity.event.ref)].append(activity.event.at)
        found = {}
        for set_ref, activities in on_sets.items():
            logged, named = [activity.event.at for activity in activities], on_members[set_ref]
            found[set_ref] = [
                it for it in activities if _count_near(logged, it) > _count_near(named, it)
            ]
        return found

    def _activities_of(self, request: _Request, actor: Actor) -> Iterator[Activity]:
        first = request.first
        who = "fleetwatch" if actor is Actor.FLEETWATCH else request.caller or "an unnamed caller"
        detail = first.meaning.wording.format(who)
        event = CloudEvent(
            "", "", first.at, first.meaning.what, actor, detail, "Activity Log", request.caller
        )
        activity = Activity(event, request.entries[-1].at, keeps_host=first.verb == "poweroff").on(
            first.resource
        )
        if machines.is_vm_ref(first.resource):
            if request.was_accepted or request.took_effect:
                self._claim_note(activity)
            if request.took_effect:
                yield activity
        elif request.took_effect and request.members == EVERY_MEMBER:
            yield activity
        elif request.took_effect and request.members:
            for member in request.members:
                named = activity.on(machines.member_ref(first.resource, member))
                self._claim_note(named)
                yield named
        elif request.took_effect:
            yield from self._noted_members(activity)
            yield replace(activity, names_no_member=True)
        elif request.was_accepted and first.meaning.what is CloudEventKind.STOPPED:
            yield from self._noted_members(activity)  # it fails as a whole if one member fails

    def _noted_members(self, activity: Activity) -> Iterator[Activity]:
        """Resource Health shows which members a request on their set reached."""
        # Only the time links the two, so the note might be of a call of ours that is yet to show.
        actor = Actor.CALLER if activity.event.actor is Actor.PERSON else activity.event.actor
        for ref in self._notes:
            if ref.startswith(f"{activity.event.ref}/") and (
                note := self._claim_note(activity.on(ref))
            ):
                event = replace(_about(activity.event, note.resource), at=note.at, actor=actor)
                yield replace(activity, event=event, ended=max(note.at, activity.ended))

    def _claim_note(self, activity: Activity) -> LogEntry | None:
        """Take away the note that tells of the same deed."""
        notes = self._notes.get(activity.event.ref, [])
        alike = (
            each
            for each in notes
            if each.meaning.what is activity.event.what
            and activity.is_near(each.at)
            and (each.meaning.actor is not Actor.PLATFORM or activity.event.actor is Actor.PLATFORM)
        )
        note = min(alike, key=lambda each: abs(each.at - activity.event.at), default=None)
        if note:
            notes.remove(note)
        return note


def _count_near(moments: Sequence[float], activity: Activity) -> int:
    first = bisect_left(moments, activity.event.at - NOTE_SECONDS)
    return bisect_right(moments, activity.ended + NOTE_SECONDS) - first


def _notes_by_machine(entries: Iterable[LogEntry]) -> dict[str, list[LogEntry]]:
    """By machine. A health event is logged again at each update, and when it is resolved."""
    events: defaultdict[str, dict[object, LogEntry]] = defaultdict(dict)
    for each in sorted(entries, key=lambda each: each.at):
        key = each.correlation_id or each.at, each.meaning.what
        events[each.resource.lower()].setdefault(key, each)
    return {ref: list(found.values()) for ref, found in events.items()}


def activity_of_note(note: LogEntry) -> Activity:
    meaning = note.meaning
    event = CloudEvent(
        "", "", note.at, meaning.what, meaning.actor, meaning.wording, "Resource Health"
    )
    is_halt = meaning.what is CloudEventKind.STOPPED and meaning.actor is Actor.GUEST
    return Activity(event, note.at, keeps_host=is_halt).on(note.resource)


def _about(event: CloudEvent, resource: str) -> CloudEvent:
    return replace(event, ref=resource.lower(), name=plain(machines.resource_name(resource)))

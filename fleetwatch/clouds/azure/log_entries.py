"""Parses one Activity Log entry, and says what it means: an eviction, a stop, a reboot.

An entry is either one stage of a call (started, accepted, succeeded), or a note: Resource Health's
annotation of something that it saw happen to a VM.
"""

import json
import re
from dataclasses import dataclass
from datetime import datetime

from fleetwatch.clouds.azure.client import Json
from fleetwatch.clouds.azure.machines import is_vm_ref
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.util.text import plain


@dataclass(frozen=True, slots=True)
class EntryMeaning:
    """What happened, and who did it, judging by this entry alone."""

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

# The rules for a note, grouped by who Azure says caused it. The first match decides. In the
# Activity Log, a note's title is either a few words or the annotation's whole description, and its
# details are empty or the annotation's name. So each rule matches words that occur in all three
# forms: short title, description and name.
_ANY_CAUSE = (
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
    # fleetwatch never resizes, so a person did. The call itself is logged only as an update.
    ("resiz", EntryMeaning(CloudEventKind.REBOOTED, "resized by a user or process", Actor.PERSON)),
    # These notes only repeat a call, which may be ours, and which has entries of its own.
    ("deallocat", EntryMeaning(CloudEventKind.STOPPED, "deallocated by a user or process")),
    ("stop", EntryMeaning(CloudEventKind.STOPPED, "stopped by a user or process")),
    ("reboot|restart", EntryMeaning(CloudEventKind.REBOOTED, "")),
    (_MOVE, EntryMeaning(CloudEventKind.MOVED, "")),
    # A scale set restores a member without a call, so only this note shows that the stop ended.
    ("start|allocated", EntryMeaning(CloudEventKind.STARTED, "started", Actor.UNKNOWN)),
)
_BY_CAUSE = {
    "platforminitiated": _PLATFORM,
    "userinitiated": _CUSTOMER,
    "customerinitiated": _CUSTOMER,
    "vminitiated": _CUSTOMER,
}

_OPERATION = re.compile(
    r"(?:microsoft\.compute/(?:virtualmachines|virtualmachinescalesets(?:/virtualmachines)?)"
    r"|microsoft\.resources/subscriptions/resourcegroups)/(\w+)(/action)?"
)
# The entries of a call. "{}" is filled with its caller.
_BY_VERB = {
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
    """The little that we keep of an Activity Log entry."""

    resource: str  # a machine, a scale set or a group, as the entry spells it
    at: float
    meaning: EntryMeaning
    correlation_id: str  # shared by one call's entries, and sometimes by several calls
    verb: str = ""  # empty for a note from Resource Health
    status: str = ""
    caller: str = ""
    caller_id: str = ""
    request_id: str = ""
    created: bool = False  # a write that was not an update
    members: tuple[str, ...] = ()  # the scale set members affected, if the entry names them


def parse_entry(event: Json) -> LogEntry | None:
    """Parse an entry. None if it is not about a start, a stop or a similar event."""
    resource = event.get("resourceId")
    operation = _value(event, "operationName")
    properties = event.get("properties") or {}
    verb, is_on_whole_set = "", False
    if operation.startswith("microsoft.resourcehealth/healthevent/"):
        words = " ".join(str(properties.get(key) or "") for key in ("title", "details"))
        meaning = meaning_of_note(words, str(properties.get("cause")))
    else:
        if "evictspotvm" in operation:
            verb = "evictspotvm"
        elif match := _OPERATION.fullmatch(operation):
            verb, is_on_whole_set = match[1], not match[2]
        meaning = _BY_VERB.get(verb)
    if not (meaning and resource) or (verb in ("", "write") and not is_vm_ref(resource)):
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
        members=EVERY_MEMBER if is_on_whole_set else _members(properties.get("requestbody")),
    )


def meaning_of_note(words: str, cause: str) -> EntryMeaning | None:
    """What a note means, given its title and details and who Azure says caused it."""
    words = _ADVICE.sub("", " ".join(words[:2000].lower().split()))
    for pattern, found in (*_ANY_CAUSE, *_BY_CAUSE.get(cause.lower().replace(" ", ""), ())):
        if re.search(pattern, words):
            return found
    return None


def _members(request_body: object) -> tuple[str, ...]:
    try:
        named = json.loads(str(request_body)).get("instanceIds")
        return tuple(map(str, named)) if isinstance(named, list) and named else EVERY_MEMBER
    except (ValueError, AttributeError):
        return ()


def _value(event: Json, key: str) -> str:
    return str((event.get(key) or {}).get("value") or "").lower()

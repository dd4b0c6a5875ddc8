"""The Activity Log, and the notes that Resource Health writes there.

These are the only places where an eviction differs from a person's stop.
"""

import json
import re
import time
import uuid
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Self

from fleetwatch.lab.azure.bodies import Json, resource_id, timestamp
from fleetwatch.lab.model import ApiError, Power, Vm

_CONTEXTS = {"PlatformInitiated": "Platform Initiated", "UserInitiated": "Customer Initiated"}

_CLAUSE = re.compile(r"(\w+ (?:ge|le|eq)) '([^']*)'")
_CLAUSES = {
    "eventtimestamp ge",
    "eventtimestamp le",
    "eventchannels eq",
    "resourcegroupname eq",
    "resourceuri eq",
}

_KEPT_SECONDS = 90 * 86400
_HEALTH_VERBS = {"Active": "Activated", "Updated": "Updated", "Resolved": "Resolved"}


@dataclass(frozen=True, slots=True)
class Annotation:
    """What Resource Health says happened. Only some annotations give their name."""

    title: str  # a short phrase, or a full description
    cause: str = "PlatformInitiated"
    name: str | None = None
    summary: str = ""
    state: str = "Unavailable"  # in Resource Health's list

    def properties(self, status: str) -> Json:
        states = ("Available", "Unavailable")
        before, now = reversed(states) if status == "Resolved" else states
        return {
            "title": self.title,
            "details": self.name,
            "currentHealthStatus": now,
            "previousHealthStatus": before,
            "type": "Downtime",
            "cause": self.cause,
        }


@dataclass(frozen=True, slots=True)
class Note:
    """An annotation that was made on a machine, and when."""

    annotation: Annotation
    at: float


PREEMPTED = Annotation("Low priority machine preempted")
MAINTENANCE_REBOOT = Annotation("Rebooting for planned maintenance")
HEALED = Annotation("Redeploying due to host failure")
HOST_CRASHED = Annotation(
    "The virtual machine crashed because its host server failed, and is rebooting. "
    "You may attempt to redeploy it if the trouble goes on.",
    name="VirtualMachineHostCrashed",
)
GUEST_RESTART = Annotation("Reboot initiated from inside the machine", "UserInitiated")
GUEST_STOP = Annotation("Stopped by user or process", "UserInitiated")
# Resource Health also notes each API call, but does not say who made it.
OF_ACTION = {
    "start": Annotation("Started by user", "UserInitiated"),
    "deallocate": Annotation("Stopping and deallocating", "UserInitiated"),
    "powerOff": Annotation("Stopped by user", "UserInitiated"),
    "restart": Annotation("Rebooted by user", "UserInitiated"),
    "redeploy": Annotation("Redeploying to different host", "UserInitiated"),
}


_STOPS = (PREEMPTED, GUEST_STOP, OF_ACTION["deallocate"], OF_ACTION["powerOff"])
_UNAVAILABLE = Annotation("Unavailable")


def availability(vm: Vm, outage: Annotation | None, note: Note | None) -> Json:
    """A machine's status in Resource Health. `note` is the latest one that it has published."""
    state, since = "Unavailable", vm.changed_at
    if vm.unavailable_since:
        shown, since = outage or _UNAVAILABLE, vm.unavailable_since
        state = shown.state
    elif note and note.annotation in _STOPS:
        shown, since = note.annotation, note.at
    else:
        state = "Available" if vm.power is Power.RUNNING else "Unknown"
        shown = Annotation(state, cause="")
    resource = resource_id(vm).lower()
    return {
        "id": f"{resource}/providers/Microsoft.ResourceHealth/availabilityStatuses/current",
        "name": "current",
        "properties": {
            "availabilityState": state,
            "title": shown.title,
            "summary": shown.summary,
            "context": _CONTEXTS.get(shown.cause, "Not Applicable"),
            "occuredTime": timestamp(since),  # sic
        },
    }


def new_id() -> str:
    return str(uuid.uuid4())


@dataclass(frozen=True, slots=True)
class Origin:
    """Who sent a request, and the ids that came with it."""

    caller: str | None
    correlation_id: str = field(default_factory=new_id)
    request_id: str = field(default_factory=new_id)


@dataclass(frozen=True, slots=True)
class Entry:
    """One entry of the Activity Log."""

    number: int
    resource: str
    at: float
    fields: Json

    @property
    def group(self) -> str:
        return self.resource.split("/")[4]

    def body(self, select: str | None) -> Json:
        event_id = uuid.uuid5(uuid.NAMESPACE_URL, f"{self.resource}/{self.number}")
        parts = self.resource.split("/")
        if self.number % 2:
            parts[4] = parts[4].upper()
        body = {
            "id": f"{self.resource}/events/{event_id}",
            "eventDataId": str(event_id),
            "resourceId": "/".join(parts),
            "resourceGroupName": self.group,
            "subscriptionId": parts[2],
            "eventTimestamp": timestamp(self.at),
            **self.fields,
        }
        wanted = {"id", *re.findall(r"\w+", select)} if select else body.keys()
        return {key: value for key, value in body.items() if key in wanted and value is not None}


class Log:
    """The Activity Log, as `lab.azure.log`. The API shows its entries after a lag."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.losing = False  # while this is set, new entries are dropped and never published
        self.shows_request_bodies = True  # in a call on a scale set, the body names the members
        self.page_seconds = 0.0  # how long each page of a query takes
        self.notes: dict[Vm, list[Note]] = {}

    def backdate(self, seconds: float) -> None:
        """Move every existing entry and note `seconds` into the past."""
        self.entries = [replace(entry, at=entry.at - seconds) for entry in self.entries]
        for notes in self.notes.values():
            notes[:] = [replace(note, at=note.at - seconds) for note in notes]

    def call(
        self, resource: str, operation: str, status: str, origin: Origin, body: Json | None = None
    ) -> None:
        """Log one stage of a call. Only Started and Accepted include details of the request."""
        fields: Json = {
            "correlationId": origin.correlation_id,
            "operationId": new_id(),
            "caller": origin.caller,
            "category": _localized("Administrative"),
            "eventName": _localized("BeginRequest" if status == "Started" else "EndRequest"),
            "level": "Error" if status == "Failed" else "Informational",
            "operationName": _localized(operation),
            "status": _localized(status),
        }
        if origin.caller and status in ("Started", "Accepted"):
            fields["httpRequest"] = {"clientRequestId": origin.request_id}
        if status == "Accepted":
            fields["subStatus"] = _localized("Created" if operation.endswith("/write") else status)
        if status == "Started" and body is not None and self.shows_request_bodies:
            fields["properties"] = {"requestbody": json.dumps(body)}
        self._add(resource, fields)

    def note(self, vm: Vm, annotation: Annotation) -> None:
        if not self.losing:
            self.notes.setdefault(vm, []).append(Note(annotation, time.time()))
        correlation_id = new_id()
        for status, verb in _HEALTH_VERBS.items():
            fields = {
                "correlationId": correlation_id,
                "category": _localized("ResourceHealth"),
                "operationName": _localized(f"Microsoft.Resourcehealth/healthevent/{verb}/action"),
                "status": _localized(status),
                "properties": annotation.properties(status),
            }
            self._add(resource_id(vm), fields)

    def _add(self, resource: str, fields: Json) -> None:
        if not self.losing:
            self.entries.append(Entry(len(self.entries), resource, time.time(), fields))


@dataclass(frozen=True, slots=True)
class Filter:
    """The $filter of a query of the Activity Log."""

    since: float
    until: float
    group: str | None
    resource: str | None

    @classmethod
    def parse(cls, text: str) -> Self:
        invalid = ApiError(400, "BadRequest", f"The filter '{text}' is invalid.")
        matches = [_CLAUSE.fullmatch(part.strip()) for part in text.split(" and ")]
        clauses = {match[1].lower(): match[2] for match in matches if match}
        if len(clauses) < len(matches) or clauses.keys() - _CLAUSES:
            raise invalid
        try:
            since = _parse_time(clauses["eventtimestamp ge"])
            end = clauses.get("eventtimestamp le")
            until = _parse_time(end) if end else time.time()
        except (KeyError, ValueError):
            raise invalid from None
        if since < time.time() - _KEPT_SECONDS:
            raise ApiError(400, "BadRequest", "The start time cannot be more than 90 days ago.")
        resource = clauses.get("resourceuri eq")
        inside = re.search(r"/resourceGroups/([^/]+)", resource or "", re.IGNORECASE)
        group = inside[1] if inside else clauses.get("resourcegroupname eq")
        return cls(since, until, group, resource)

    def matches(self, entry: Entry) -> bool:
        return (
            self.since <= entry.at <= self.until
            and (not self.group or self.group.lower() == entry.group.lower())
            and (not self.resource or self.resource.lower() == entry.resource.lower())
        )


def _parse_time(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _localized(value: str) -> Json:
    return {"value": value, "localizedValue": value}

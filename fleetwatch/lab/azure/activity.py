"""The Activity Log: the only place where an eviction differs from a person's stop."""

import re
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from fleetwatch.lab.azure.bodies import VIRTUAL_MACHINES, Json, resource_id, timestamp
from fleetwatch.lab.azure.identity import SUBSCRIPTION
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.vm import Vm

_CLAUSE = re.compile(r"(\w+ (?:ge|le|eq)) '([^']*)'")
_CLAUSES = {
    "eventtimestamp ge",
    "eventtimestamp le",
    "eventchannels eq",
    "resourcegroupname eq",
    "resourceuri eq",
}


@dataclass(frozen=True, slots=True)
class Entry:
    number: int
    vm: Vm
    action: str
    status: str
    caller: str | None
    operation_id: str
    at: float

    def body(self, select: str | None) -> Json:
        resource = resource_id(self.vm, upper_group=self.status != "Started")
        event_id = uuid.uuid5(uuid.UUID(self.operation_id), self.status)
        verb = self.action if self.action == "delete" else f"{self.action}/action"
        body = {
            "id": f"{resource}/events/{event_id}",
            "eventDataId": str(event_id),
            "correlationId": self.operation_id,
            "operationId": self.operation_id,
            "caller": self.caller,
            "category": _localized("Administrative"),
            "eventName": _localized("BeginRequest" if self.status == "Started" else "EndRequest"),
            "level": "Error" if self.status == "Failed" else "Informational",
            "operationName": _localized(f"{VIRTUAL_MACHINES}/{verb}"),
            "status": _localized(self.status),
            "resourceId": resource,
            "resourceGroupName": self.vm.resource_group,
            "resourceType": _localized(VIRTUAL_MACHINES),
            "subscriptionId": SUBSCRIPTION,
            "eventTimestamp": timestamp(self.at),
        }
        wanted = {"id", *re.findall(r"\w+", select)} if select else body.keys()
        return {key: value for key, value in body.items() if key in wanted and value is not None}


@dataclass(frozen=True, slots=True)
class Filter:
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
        resource = clauses.get("resourceuri eq")
        inside = re.search(r"/resourceGroups/([^/]+)", resource or "", re.IGNORECASE)
        group = inside[1] if inside else clauses.get("resourcegroupname eq")
        return cls(since, until, group, resource)

    def admits(self, entry: Entry) -> bool:
        return (
            self.since <= entry.at <= self.until
            and (not self.group or self.group.lower() == entry.vm.resource_group.lower())
            and (not self.resource or self.resource.lower() == resource_id(entry.vm).lower())
        )


def _parse_time(text: str) -> float:
    moment = datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _localized(value: str) -> Json:
    return {"value": value, "localizedValue": value}

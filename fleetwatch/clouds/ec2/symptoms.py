"""What EC2 itself finds wrong with a running instance."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime

from fleetwatch.clouds.ec2.region import Json
from fleetwatch.clouds.ec2.stops import MARKED_FOR_STOP, by_spot_status
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import StopCause
from fleetwatch.model.text import plain

COMPLETED = "[Completed]"

_CHECKS = {
    "SystemStatus": ("cloud.host_failed", "its host fails EC2's system status check"),
    "InstanceStatus": ("cloud.impaired", "it fails EC2's instance status check"),
    "AttachedEbsStatus": ("cloud.storage_impaired", "a volume fails EC2's EBS status check"),
    "ApplicationStatus": ("cloud.degraded", "it fails EC2's application status check"),
    "PerformanceStatus": ("cloud.degraded", "it fails EC2's performance status check"),
}
_OVER = (COMPLETED, "[Canceled]", "[Cancelled]")
_RETIREMENTS = {"instance-retirement": "retire", "instance-stop": "stop"}
_SETTLING_SECONDS = 300  # checks run every minute, so by then none is left from before a start


def symptoms(status: Json, spot_status: str, started_at: float) -> tuple[Symptom, ...]:
    events = [
        each
        for each in status.get("Events", ())
        if not each.get("Description", "").startswith(_OVER)
    ]
    return (
        *_failed_checks(status, started_at),
        *sorted(map(_announcement, events), key=lambda symptom: symptom.evidence["id"]),
        *_eviction_notice(spot_status),
    )


def impaired_since(check: Json) -> datetime | None:
    parts = (check, *check.get("Details", ()))
    return max((part["ImpairedSince"] for part in parts if "ImpairedSince" in part), default=None)


def _failed_checks(status: Json, started_at: float) -> Iterator[Symptom]:
    for name, (code, message) in _CHECKS.items():
        check = status.get(name, {})
        if check.get("Status") != "impaired":
            continue
        since = impaired_since(check)
        # What failed before its latest start, failed on another host.
        if (since.timestamp() if since else time.time() - _SETTLING_SECONDS) >= started_at:
            evidence = {"check": name, "since": _stamp(since)}
            if remedy := check.get("Remediation"):
                evidence["remediation"] = plain(remedy)
            yield Symptom(code, message, evidence)


def _announcement(event: Json) -> Symptom:
    kind, begins = plain(event.get("Code", "an event")), event.get("NotBefore")
    when = f"on or after {begins.astimezone(UTC):%Y-%m-%d %H:%M} UTC" if begins else "soon"
    evidence = {
        "id": plain(event.get("InstanceEventId") or f"{kind}@{_stamp(begins)}"),
        "kind": kind,
        "not_before": _stamp(begins),
        "description": plain(event.get("Description", "")),
    }
    if verb := _RETIREMENTS.get(kind):
        return Symptom("cloud.retirement", f"EC2 will {verb} it {when}", evidence)
    return Symptom("cloud.maintenance", f"EC2 has scheduled {kind} {when}", evidence)


def _eviction_notice(spot_status: str) -> Iterator[Symptom]:
    """A stop through the API also marks the request, but only once the instance is stopping."""
    ended = by_spot_status(spot_status, gone=True)
    if spot_status in MARKED_FOR_STOP:
        verb = "stop"
    elif spot_status == "marked-for-termination" or (ended and ended.cause is StopCause.EVICTED):
        verb = "terminate"
    else:
        return
    message = f"EC2 is about to {verb} this spot instance"
    yield Symptom("cloud.eviction", message, {"action": verb, "status": spot_status})


def _stamp(at: datetime | None) -> str | None:
    return f"{at.astimezone(UTC):%Y-%m-%dT%H:%M:%SZ}" if at else None

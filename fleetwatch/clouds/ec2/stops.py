"""Why an EC2 instance is off: evicted, stopped by someone, or failed. `stop_record` decides.

EC2 says so in three places, which can disagree: the instance's state reason, the status of its spot
request, and the activities of its Auto Scaling group.
"""

import re
from datetime import UTC, datetime

from fleetwatch.clouds.ec2.client import KMS_HINT, Json
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import StopCause, StopRecord
from fleetwatch.util.text import plain

MARKED_FOR_STOP = ("marked-for-stop", "marked-for-stop-by-experiment")
STOPPED_BY_EXPERIMENT = "instance-stopped-by-experiment"  # a drill by Fault Injection Service

_EVICTED = (StopCause.EVICTED, Actor.PLATFORM)
_FAILED = (StopCause.PLATFORM, Actor.PLATFORM)
_CALLED = (StopCause.REQUESTED, Actor.CALLER)  # EC2 never says by whom
_BY_REASON = {
    "Server.SpotInstanceShutdown": _EVICTED,
    "Server.SpotInstanceTermination": _EVICTED,
    "Client.UserInitiatedShutdown": _CALLED,
    "Client.UserInitiatedHibernate": _CALLED,
    "Client.InstanceInitiatedShutdown": (StopCause.REQUESTED, Actor.GUEST),
    "Server.ScheduledStop": _FAILED,
    "Server.InsufficientInstanceCapacity": _FAILED,
    "Server.InternalError": _FAILED,
    "Client.InternalError": _FAILED,
    "Client.InvalidSnapshot.NotFound": _FAILED,
    "Client.VolumeLimitExceeded": _FAILED,
}
_STOPPED_BY_STATUS = {
    "instance-stopped-no-capacity": _EVICTED,
    "instance-stopped-by-price": _EVICTED,
    "instance-stopped-capacity-oversubscribed": _EVICTED,
    STOPPED_BY_EXPERIMENT: _EVICTED,
    "instance-stopped-by-user": (StopCause.REQUESTED, Actor.UNKNOWN),  # or from inside
}
_TERMINATED_BY_STATUS = {
    "instance-terminated-no-capacity": _EVICTED,
    "instance-terminated-capacity-oversubscribed": _EVICTED,
    "instance-terminated-by-price": _EVICTED,
    "instance-terminated-by-experiment": _EVICTED,
    "instance-terminated-launch-group-constraint": _EVICTED,
    "instance-terminated-by-user": (StopCause.REQUESTED, Actor.UNKNOWN),
    "spot-instance-terminated-by-user": (StopCause.REQUESTED, Actor.UNKNOWN),
    # The owner caused these: the request expired, or was cancelled while the instance was off.
    "instance-terminated-by-schedule": (StopCause.REQUESTED, Actor.PLATFORM),
    "instance-terminated-by-service": (StopCause.REQUESTED, Actor.PLATFORM),
}
_MESSAGE_LIMIT = 200  # so that a hint survives beside it
_TRANSITION_TIME = re.compile(r"\((\d{4}-\d\d-\d\d \d\d:\d\d:\d\d) (?:GMT|UTC)\)")
_GROUPS_REASON = re.compile(r"taken out of service in response to ([^.,]+)")
_NOT_THE_GROUPS_DOING = ("terminated or stopped", "a user request")


def stop_record(instance: Json, status: str, activity: Json, *, gone: bool) -> StopRecord | None:
    """Why the instance is off, or None if no source says.

    `status` is the status code of its spot request, and `activity` is the Auto Scaling activity
    that terminated it. Either may be empty.
    """
    if by_group := _by_group(activity):
        return by_group
    reason, by_request = by_state_reason(instance), by_spot_status(status, gone=gone)
    if gone and _code(instance) == "Server.SpotInstanceShutdown":
        return by_request  # that reason is from an earlier stop, not from the termination
    if reason is None or by_request is None:
        return reason or by_request
    # A guest that shuts down on its eviction notice was evicted all the same.
    if reason.actor is Actor.GUEST and by_request.cause is StopCause.EVICTED:
        return by_request
    # A failed start, or a reason that is new to us, does not undo an eviction.
    if not gone and _code(instance) not in _BY_REASON and by_request.cause is StopCause.EVICTED:
        return by_request
    # If either source says that its owner ended it, nothing should be launched in its place.
    if gone and reason.cause is StopCause.EVICTED and by_request.cause is StopCause.REQUESTED:
        return by_request
    return reason


def by_state_reason(instance: Json) -> StopRecord | None:
    code, message = _code(instance), instance.get("StateReason", {}).get("Message", "")
    meaning = _BY_REASON.get(code) or _new_reason(instance, message)
    if meaning is None:
        return None
    detail = plain(message or code, _MESSAGE_LIMIT)
    if code not in detail and code not in _BY_REASON:
        detail = f"{plain(code, 80)}: {detail}"
    if "KMS" in detail:
        detail += f"; {KMS_HINT}"
    elif code == "Client.InternalError":
        detail += f"; if a volume is encrypted, {KMS_HINT}"
    cause, actor = meaning
    return StopRecord(cause, detail, actor=actor)


def _code(instance: Json) -> str:
    return str(instance.get("StateReason", {}).get("Code", ""))


def _new_reason(instance: Json, message: str) -> tuple[StopCause, Actor] | None:
    """Guess at a reason that is not in the table. Most are starts that failed.

    A termination is blamed on EC2 only when that is certain, since it leads to a replacement.
    """
    code = _code(instance)
    if code.startswith("Client.UserInitiated"):
        return _CALLED
    if "KMS" in code or code.startswith("Server."):
        return _FAILED
    is_stopped = instance.get("State", {}).get("Name") in ("stopping", "stopped")
    return _FAILED if code and message and is_stopped else None


def by_spot_status(status: str, *, gone: bool) -> StopRecord | None:
    known = (_TERMINATED_BY_STATUS if gone else _STOPPED_BY_STATUS).get(status)
    return StopRecord(known[0], status, actor=known[1]) if known else None


def _by_group(activity: Json) -> StopRecord | None:
    """EC2 shows a group as an ordinary caller. Only its activities show that it chose to act."""
    found = _GROUPS_REASON.search(activity.get("Cause", ""))
    if found is None or any(sign in found[1] for sign in _NOT_THE_GROUPS_DOING):
        return None
    detail = plain(f"Auto Scaling, in response to {found[1]}")
    return StopRecord(StopCause.PLATFORM, detail, actor=Actor.PLATFORM)


def transition_time(instance: Json) -> float | None:
    found = _TRANSITION_TIME.search(instance.get("StateTransitionReason", ""))
    try:
        return datetime.fromisoformat(found[1]).replace(tzinfo=UTC).timestamp() if found else None
    except ValueError:
        return None

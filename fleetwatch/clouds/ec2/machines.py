"""From EC2's description of an instance and its spot request to ours."""

import re
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from fleetwatch.clouds.ec2.region import Json
from fleetwatch.model.machine import Action, Machine, Power, StopCause, StopRecord
from fleetwatch.model.text import plain

_POWER = {
    "pending": Power.STARTING,
    "running": Power.RUNNING,
    "stopping": Power.STOPPING,
    "stopped": Power.STOPPED,
    "shutting-down": Power.GONE,
    "terminated": Power.GONE,
}
_OFF = (Power.STOPPING, Power.STOPPED, Power.GONE)
_STOP_CAUSES = {
    "Server.SpotInstanceShutdown": StopCause.EVICTED,
    "Server.SpotInstanceTermination": StopCause.EVICTED,
    "Client.UserInitiatedShutdown": StopCause.REQUESTED,
    "Client.UserInitiatedHibernate": StopCause.REQUESTED,
    "Client.InstanceInitiatedShutdown": StopCause.REQUESTED,
    "Server.ScheduledStop": StopCause.PLATFORM,
    "Server.InsufficientInstanceCapacity": StopCause.PLATFORM,
    "Server.InternalError": StopCause.PLATFORM,
    "Client.InternalError": StopCause.PLATFORM,
    "Client.VolumeLimitExceeded": StopCause.PLATFORM,
}
_EVICTED_STATUSES = ("instance-stopped-no-capacity", "instance-stopped-by-price")
_FLEET_TAGS = ("aws:ec2:fleet-id", "aws:ec2spot:fleet-request-id")
_NVIDIA_TYPE = re.compile(r"(?!g4ad)(p|g|gr)\d")
_TIME_TO_START_AGAIN = timedelta(hours=1)

_REBOOT_ONLY = frozenset({Action.REBOOT})
_NO_STOP = _REBOOT_ONLY | {Action.START}
_EVERYTHING = _NO_STOP | {Action.STOP}


def parse_instance(instance: Json, region: str) -> Machine:
    """All that needs no spot request. It can do nothing until `with_abilities` has seen it."""
    tags = {tag["Key"]: tag.get("Value", "") for tag in instance.get("Tags", ())}
    power = _POWER.get(instance["State"]["Name"], Power.UNKNOWN)
    size = instance.get("InstanceType", "")
    launched = instance.get("LaunchTime")  # the latest start, not the first
    return Machine(
        id=instance["InstanceId"],
        name=tags.get("Name") or instance["InstanceId"],
        cloud="ec2",
        ref=instance["InstanceId"],
        power=power,
        scope=region,
        size=size,
        spot=instance.get("InstanceLifecycle") == "spot",
        has_gpu=has_nvidia_gpu(size),
        tags=tags,
        private_address=instance.get("PrivateIpAddress") or None,
        public_address=instance.get("PublicIpAddress") or None,
        stop=_stop_record(instance.get("StateReason", {})) if power in _OFF else None,
        started_at=launched.timestamp() if launched and power not in _OFF else None,
    )


def with_abilities(machine: Machine, instance: Json, request: Json | None) -> Machine:
    """`request` is the instance's spot request, if it has one that could be read."""
    status = (request or {}).get("Status", {}).get("Code")
    if machine.power is Power.STOPPED and status == "marked-for-stop":
        machine = replace(machine, power=Power.STOPPING)  # EC2 would refuse a start as yet
    if machine.power is Power.STOPPED and status in _EVICTED_STATUSES and not machine.stop:
        machine = replace(machine, stop=StopRecord(StopCause.EVICTED, status))
    can, why_not = _abilities(machine, instance, request)
    return replace(machine, can=can, why_not=why_not)


def has_nvidia_gpu(instance_type: str) -> bool:
    return bool(_NVIDIA_TYPE.match(instance_type))


def _stop_record(reason: Json) -> StopRecord | None:
    cause = _STOP_CAUSES.get(reason.get("Code", ""))
    return StopRecord(cause, plain(reason.get("Message") or reason["Code"])) if cause else None


def _abilities(
    machine: Machine, instance: Json, request: Json | None
) -> tuple[frozenset[Action], str]:
    if machine.power is Power.GONE:
        return frozenset(), "it is terminated"
    if group := machine.tags.get("aws:autoscaling:groupName"):
        return _REBOOT_ONLY, f"it belongs to the Auto Scaling group {plain(group)}"
    if machine.stop and machine.stop.cause is StopCause.EVICTED:
        return _REBOOT_ONLY, "only EC2 can restart a spot instance that it stopped"
    if instance.get("RootDeviceType") != "ebs":
        return _NO_STOP, "its root disk is an instance store"
    if machine.spot:
        obstacle = _spot_obstacle(machine.tags, request)
        return (_NO_STOP, obstacle) if obstacle else (_EVERYTHING, "")
    if lifecycle := instance.get("InstanceLifecycle"):
        return _NO_STOP, f"a {plain(lifecycle)} instance is not known to start again"
    return _EVERYTHING, ""


def _spot_obstacle(tags: Mapping[str, str], request: Json | None) -> str | None:
    """Why this spot instance could not be stopped and then started."""
    if any(tag in tags for tag in _FLEET_TAGS):
        return "it is a spot instance of an EC2 Fleet or Spot Fleet"
    if request is None:
        return "its spot request is missing or cannot be read"
    if request.get("Type") != "persistent":
        return "it is a one-time spot instance"
    if request.get("State") not in ("open", "active", "disabled"):
        return f"its spot request is {plain(request.get('State', 'in no known state'))}"
    if request.get("LaunchGroup") or request.get("AvailabilityZoneGroup"):
        return "its spot request is in a launch group or zone group"
    expiry = request.get("ValidUntil")
    if expiry and expiry < datetime.now(UTC) + _TIME_TO_START_AGAIN:
        return "its spot request is about to expire"
    return None

"""What may be done to each kind of instance, and which service looks after it."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from fleetwatch.clouds.ec2.controllers import Controller, controller_of, may_be_head
from fleetwatch.clouds.ec2.region import Json
from fleetwatch.clouds.ec2.stops import STOPPED_BY_EXPERIMENT
from fleetwatch.model.machine import Action, Machine, Power, StopCause
from fleetwatch.model.text import plain

GROUP_TAG = "aws:autoscaling:groupName"

_FLEET_TAGS = {"aws:ec2:fleet-id": "EC2 Fleet", "aws:ec2spot:fleet-request-id": "Spot Fleet"}
_LIVE_REQUEST = ("open", "active", "disabled")
_TIME_TO_START_AGAIN = timedelta(hours=1)

_REPLACE = frozenset({Action.REPLACE})
_REBOOT_ONLY = frozenset({Action.REBOOT})
_NO_STOP = _REBOOT_ONLY | {Action.START}
_EVERYTHING = _NO_STOP | {Action.STOP}


def with_abilities(machine: Machine, instance: Json, request: Json | None) -> Machine:
    """`request` is the instance's spot request, if it has one that could be read."""
    if (operator := instance.get("Operator", {})).get("Managed"):
        service = plain(operator.get("Principal") or "another AWS service")
        return replace(machine, why_not=f"{service} manages it", owner=service)
    if controller := controller_of(machine.tags):
        return _controlled(machine, controller, request)
    can, why_not = _abilities(machine, instance, request)
    owner = _owner(machine, request)
    replaceable = machine.power is not Power.GONE and (
        GROUP_TAG in machine.tags or (not owner and _ends_cleanly(machine, instance, request))
    )
    at_a_loss = _REPLACE if replaceable else frozenset()
    return replace(machine, can=can, why_not=why_not, owner=owner, can_at_a_loss=at_a_loss)


def _controlled(machine: Machine, controller: Controller, request: Json | None) -> Machine:
    """It can only be handed back: through its Auto Scaling group, or else by termination."""
    machine = replace(machine, why_not=f"{controller.name} manages it", owner=controller.name)
    if machine.power is Power.GONE or may_be_head(machine.tags):
        return machine
    ends_alone = not machine.spot or _is_lone_request(request)
    if GROUP_TAG in machine.tags or (ends_alone and controller.replaces_terminated(machine.tags)):
        return replace(machine, can_at_a_loss=_REPLACE)
    return machine


def _abilities(
    machine: Machine, instance: Json, request: Json | None
) -> tuple[frozenset[Action], str]:
    if machine.power is Power.GONE:
        return frozenset(), "it is terminated"
    if group := machine.tags.get(GROUP_TAG):
        return _REBOOT_ONLY, f"it belongs to the Auto Scaling group {plain(group)}"
    if _awaits_ec2(machine, request):
        return _REBOOT_ONLY, "only EC2 can restart a spot instance that it stopped"
    if instance.get("RootDeviceType") != "ebs":
        return _NO_STOP, "its root disk is an instance store"
    if machine.spot:
        obstacle = _spot_obstacle(machine, request)
        return (_NO_STOP, obstacle) if obstacle else (_EVERYTHING, "")
    if lifecycle := instance.get("InstanceLifecycle"):
        return _NO_STOP, f"a {plain(lifecycle)} instance is not known to start again"
    return _EVERYTHING, ""


def _spot_obstacle(machine: Machine, request: Json | None) -> str | None:
    """Why this spot instance could not be stopped and then started."""
    if any(tag in machine.tags for tag in _FLEET_TAGS):
        return "it is a spot instance of an EC2 Fleet or Spot Fleet"
    if request is None:
        return "its spot request is missing or cannot be read"
    if request.get("Type") != "persistent":
        return "it is a one-time spot instance"
    if request.get("State") not in _LIVE_REQUEST:
        return f"its spot request is {plain(request.get('State', 'in no known state'))}"
    if request.get("LaunchGroup") or request.get("AvailabilityZoneGroup"):
        return "its spot request is in a launch group or zone group"
    expiry = request.get("ValidUntil")
    if expiry and expiry < datetime.now(UTC) + _TIME_TO_START_AGAIN:
        return "its spot request is about to expire"
    return None


def _owner(machine: Machine, request: Json | None) -> str:
    if group := machine.tags.get(GROUP_TAG):
        return f"the Auto Scaling group {plain(group)}"
    for tag, kind in _FLEET_TAGS.items():
        if tag in machine.tags:
            return f"the {kind} {plain(machine.tags[tag])}"
    if machine.power is Power.GONE:
        reopens = request and request.get("Type") == "persistent"
        return "EC2" if request and reopens and request.get("State") in _LIVE_REQUEST else ""
    return "EC2" if _awaits_ec2(machine, request) else ""


def _ends_cleanly(machine: Machine, instance: Json, request: Json | None) -> bool:
    """It cannot be stopped, and to terminate it would launch nothing and end nothing else."""
    if machine.spot:
        return _is_lone_request(request)
    if lifecycle := instance.get("InstanceLifecycle"):
        return bool(lifecycle == "capacity-block")  # its place in the block can be filled again
    return instance.get("RootDeviceType") == "instance-store"


def _is_lone_request(request: Json | None) -> bool:
    return bool(request and request.get("Type") == "one-time" and not request.get("LaunchGroup"))


def _awaits_ec2(machine: Machine, request: Json | None) -> bool:
    """EC2 restarts what it evicted, but an experiment's victim stays off until it is started."""
    evicted = machine.stop is not None and machine.stop.cause is StopCause.EVICTED
    return evicted and (request or {}).get("Status", {}).get("Code") != STOPPED_BY_EXPERIMENT

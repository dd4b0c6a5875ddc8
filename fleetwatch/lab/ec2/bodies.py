"""Instances and spot requests as the query API writes them."""

import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from xml.etree import ElementTree

from aiohttp import web

from fleetwatch.lab.ec2.instances import SpotStatus
from fleetwatch.lab.errors import ApiError
from fleetwatch.lab.markup import element
from fleetwatch.lab.vm import Cause, Power, Vm

Fields = Mapping[str, object]

_NAMESPACE = "http://ec2.amazonaws.com/doc/2016-11-15/"
_TYPES = {0: "m6i.xlarge", 1: "g5.xlarge", 4: "g5.12xlarge"}
_LARGEST_TYPE = "g5.48xlarge"
_STATES = {
    Power.STARTING: (0, "pending"),
    Power.RUNNING: (16, "running"),
    Power.STOPPING: (64, "stopping"),
    Power.STOPPED: (80, "stopped"),
    Power.DELETED: (48, "terminated"),
}
_REASONS = {
    Cause.REQUEST: ("Client.UserInitiatedShutdown", "User initiated shutdown"),
    Cause.GUEST: ("Client.InstanceInitiatedShutdown", "Instance initiated shutdown"),
    Cause.EVICTION: ("Server.SpotInstanceShutdown", "Spot instance shutdown"),
    Cause.NO_CAPACITY: ("Server.InsufficientInstanceCapacity", "Insufficient capacity"),
}
_TERMINATED_BY_EVICTION = ("Server.SpotInstanceTermination", "Spot instance termination")


def state(vm: Vm) -> Fields:
    terminating = vm.power is Power.STOPPING and vm.doomed
    code, name = (32, "shutting-down") if terminating else _STATES[vm.power]
    return {"code": code, "name": name}


def tags(vm: Vm) -> dict[str, str]:
    group = {"aws:autoscaling:groupName": "lab-group"} if vm.auto_scaling else {}
    return {"Name": vm.name, **group, **vm.tags}


def spot_request_id(vm: Vm) -> str | None:
    return f"sir-{vm.id[-8:]}" if vm.spot else None


def reservation(vm: Vm) -> Fields:
    instance = {
        "instanceId": vm.id,
        "imageId": "ami-01ab01ab01ab01ab0",
        "instanceState": state(vm),
        "reason": _transition_reason(vm),
        "stateReason": _state_reason(vm),
        "instanceType": _TYPES.get(vm.gpus, _LARGEST_TYPE),
        "launchTime": _timestamp(vm.launched_at),
        "placement": {"availabilityZone": f"{vm.region}a", "tenancy": "default"},
        "privateIpAddress": None if vm.power is Power.DELETED else vm.private_address,
        "ipAddress": vm.public_address,
        "architecture": "x86_64",
        "rootDeviceType": "instance-store" if vm.instance_store else "ebs",
        "instanceLifecycle": "spot" if vm.spot else None,
        "spotInstanceRequestId": spot_request_id(vm),
        "tagSet": [{"key": key, "value": value} for key, value in tags(vm).items()],
    }
    return {
        "reservationId": f"r-{vm.id.removeprefix('i-')}",
        "ownerId": "123456789012",
        "instancesSet": [instance],
    }


def spot_request(vm: Vm, status: SpotStatus) -> Fields:
    return {
        "spotInstanceRequestId": spot_request_id(vm),
        "instanceId": vm.id,
        "type": "one-time" if vm.one_time else "persistent",
        "state": status.state,
        "status": {
            "code": status.code,
            "message": f"{status.code.replace('-', ' ').capitalize()}.",
            "updateTime": _timestamp(vm.changed_at),
        },
        "instanceInterruptionBehavior": "stop" if vm.survives_eviction else "terminate",
        "launchedAvailabilityZone": f"{vm.region}a",
        "productDescription": "Linux/UNIX",
    }


def render(action: str, fields: Fields) -> web.Response:
    root = element(f"{action}Response", {"requestId": uuid.uuid4(), **fields})
    root.set("xmlns", _NAMESPACE)
    return _response(root, 200)


def render_error(error: ApiError) -> web.Response:
    errors = {"Error": {"Code": error.code, "Message": error.message}}
    root = element("Response", {"Errors": errors, "RequestID": uuid.uuid4()})
    return _response(root, error.status)


def _response(root: ElementTree.Element, status: int) -> web.Response:
    text = ElementTree.tostring(root, encoding="unicode")
    return web.Response(text=text, status=status, content_type="text/xml")


def _state_reason(vm: Vm) -> Fields | None:
    if vm.cause is None:
        return None
    terminated = vm.cause is Cause.EVICTION and not vm.survives_eviction
    code, text = _TERMINATED_BY_EVICTION if terminated else _REASONS[vm.cause]
    return {"code": code, "message": f"{code}: {text}"}


def _transition_reason(vm: Vm) -> str:
    if vm.cause is None:
        return ""
    who = "User" if vm.cause in (Cause.REQUEST, Cause.GUEST) else "Service"
    return f"{who} initiated ({datetime.fromtimestamp(vm.changed_at, UTC):%Y-%m-%d %H:%M:%S} GMT)"


def _timestamp(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S}.000Z"

"""Instances, spot requests and status checks as the query API writes them."""

import time
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from xml.etree import ElementTree

from aiohttp import web

from fleetwatch.lab.ec2.lifecycle import GROUP, Check, Event, InstanceRecord, SpotStatus, Template
from fleetwatch.lab.model import ApiError, Cause, Power, Vm
from fleetwatch.lab.util import element

Fields = Mapping[str, object]

_NAMESPACE = "http://ec2.amazonaws.com/doc/2016-11-15/"
_ROOT_DEVICE = "/dev/sda1"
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


def tags(vm: Vm, record: InstanceRecord) -> dict[str, str]:
    group = {"aws:autoscaling:groupName": GROUP} if vm.auto_scaling else {}
    name = {"Name": vm.name} if record.has_name_tag else {}
    return {**name, **group, **vm.tags}


def spot_request_id(vm: Vm, record: InstanceRecord) -> str | None:
    return f"sir-{(record.first_request or vm).id[-8:]}" if vm.spot else None


def reservation(vm: Vm, record: InstanceRecord) -> Fields:
    instance = {
        "instanceId": vm.id,
        "imageId": "ami-01ab01ab01ab01ab0",
        "instanceState": state(vm),
        "reason": _transition_reason(vm),
        "stateReason": None if record.hides_reason else _state_reason(vm, record),
        "instanceType": record.size,
        "clientToken": record.token,
        "subnetId": None if vm.power is Power.DELETED else record.subnet,
        "launchTime": timestamp(vm.launched_at),
        "placement": {"availabilityZone": f"{vm.region}a", "tenancy": "default"},
        "privateIpAddress": None if vm.power is Power.DELETED else vm.private_address,
        "ipAddress": vm.public_address,
        "architecture": "x86_64",
        "rootDeviceType": "instance-store" if vm.instance_store else "ebs",
        "rootDeviceName": None if vm.instance_store else _ROOT_DEVICE,
        "blockDeviceMapping": _volumes(vm, record),
        "platform": "windows" if record.is_windows else None,
        "instanceLifecycle": _lifecycle(vm, record),
        "spotInstanceRequestId": spot_request_id(vm, record),
        "operator": {
            "managed": "true" if record.operator else "false",
            "principal": record.operator or None,
        },
        "tagSet": [{"key": key, "value": value} for key, value in tags(vm, record).items()],
    }
    return {
        "reservationId": f"r-{vm.id.removeprefix('i-')}",
        "ownerId": record.account,
        "instancesSet": [instance],
    }


def spot_request(vm: Vm, record: InstanceRecord, status: SpotStatus) -> Fields:
    return {
        "spotInstanceRequestId": spot_request_id(vm, record),
        "instanceId": vm.id,
        "type": "one-time" if vm.one_time else "persistent",
        "state": status.state,
        "status": {
            "code": status.code,
            "message": f"{status.code.replace('-', ' ').capitalize()}.",
            "updateTime": timestamp(record.noticed_at or vm.changed_at),
        },
        "instanceInterruptionBehavior": "stop" if vm.survives_eviction else "terminate",
        "launchedAvailabilityZone": f"{vm.region}a",
        "productDescription": "Linux/UNIX",
    }


def template_version(template: Template) -> Fields:
    interface = {"deviceIndex": 0, "subnetId": template.subnet, "associatePublicIpAddress": "true"}
    return {
        "launchTemplateId": template.id,
        "launchTemplateName": template.name,
        "versionNumber": 1,
        "launchTemplateData": {
            "networkInterfaceSet": [interface] if template.with_interface else None
        },
    }


def render_query(action: str, fields: Fields) -> web.Response:
    """Render a response in the format of Auto Scaling and STS."""
    metadata = {"RequestId": uuid.uuid4()}
    root = element(f"{action}Response", {f"{action}Result": fields, "ResponseMetadata": metadata})
    for item in list(root.iter("item")):
        item.tag = "member"
    return _response(root, 200)


def render_query_error(error: ApiError) -> web.Response:
    report = {"Type": "Sender", "Code": error.code, "Message": error.message}
    root = element("ErrorResponse", {"Error": report, "RequestId": uuid.uuid4()})
    return _response(root, error.status)


def render(action: str, fields: Fields) -> web.Response:
    root = element(f"{action}Response", {"requestId": uuid.uuid4(), **fields})
    root.set("xmlns", _NAMESPACE)
    return _response(root, 200)


def render_error(error: ApiError) -> web.Response:
    errors = {"Error": {"Code": error.code, "Message": error.message}}
    root = element("Response", {"Errors": errors, "RequestID": uuid.uuid4()})
    return _response(root, error.status)


def timestamp(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S}.000Z"


def instance_status(vm: Vm, record: InstanceRecord, lag: float) -> Fields:
    """For `lag` seconds after a start, checks that failed before it still show as failed."""
    age = time.time() - vm.launched_at
    failing = {
        check: timestamp(since)
        for check, since in record.impaired_since.items()
        if since >= vm.launched_at or age < lag
    }

    def reachability(check: Check) -> Fields:
        if vm.power is not Power.RUNNING:
            return {"status": "not-applicable"}
        summary, result = "ok", "passed"
        if check in failing:
            summary, result = "impaired", "failed"
        elif not vm.answers_ssh and time.time() < record.booted_at:
            summary = result = "initializing"
        detail = {"name": "reachability", "status": result, "impairedSince": failing.get(check)}
        return {"status": summary, "details": [detail]}

    def optional(check: Check) -> Fields | None:
        return {"status": "impaired", "impairedSince": failing[check]} if check in failing else None

    return {
        "instanceId": vm.id,
        "availabilityZone": f"{vm.region}a",
        "instanceState": state(vm),
        "systemStatus": reachability("system"),
        "instanceStatus": reachability("instance"),
        "attachedEbsStatus": reachability("ebs"),
        "applicationStatus": optional("application"),
        "performanceStatus": optional("performance"),
        "eventsSet": [_event(vm, event) for event in record.events] or None,
    }


def _response(root: ElementTree.Element, status: int) -> web.Response:
    text = ElementTree.tostring(root, encoding="unicode")
    return web.Response(text=text, status=status, content_type="text/xml")


def _volumes(vm: Vm, record: InstanceRecord) -> list[Fields]:
    if vm.instance_store or vm.power is Power.DELETED:
        return []
    volume = {
        "volumeId": f"vol-{vm.disk_serial:x}{vm.id[-16:]}",
        "status": "attached",
        "attachTime": timestamp(record.attached_at),
    }
    return [{"deviceName": _ROOT_DEVICE, "ebs": volume}]


def _lifecycle(vm: Vm, record: InstanceRecord) -> str | None:
    if record.in_capacity_block:
        return "capacity-block"
    return "spot" if vm.spot else None


def _state_reason(vm: Vm, record: InstanceRecord) -> Fields | None:
    if vm.cause is None:
        return None
    terminated = vm.cause is Cause.EVICTION and not vm.survives_eviction
    code, text = _TERMINATED_BY_EVICTION if terminated else _REASONS[vm.cause]
    if vm.cause is Cause.REQUEST and record.stop_reason:
        code = record.stop_reason
    if vm.cause is Cause.NO_CAPACITY:
        code, text = record.failed_starts.get(vm.launched_at, (code, text))
    return {"code": code, "message": f"{code}: {text}"}


def _transition_reason(vm: Vm) -> str:
    if vm.cause is None:
        return ""
    who = "User" if vm.cause in (Cause.REQUEST, Cause.GUEST) else "Service"
    return f"{who} initiated ({datetime.fromtimestamp(vm.changed_at, UTC):%Y-%m-%d %H:%M:%S} GMT)"


def _event(vm: Vm, event: Event) -> Fields:
    outcome = event.outcome or ("" if vm.host is event.host else "Completed")
    text = "Scheduled reboot" if "reboot" in event.code else "Running on degraded hardware"
    return {
        "instanceEventId": event.id,
        "code": event.code,
        "description": f"[{outcome}] {text}" if outcome else text,
        "notBefore": timestamp(event.not_before),
    }

"""Parses EC2's instances and their symptoms, and decides which actions are safe on one."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from ipaddress import IPv6Address

from fleetwatch.clouds.ec2.client import Json
from fleetwatch.clouds.ec2.stops import (
    MARKED_FOR_STOP,
    STOPPED_BY_EXPERIMENT,
    by_spot_status,
    by_state_reason,
    stop_record,
)
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Action, Machine, Power, StopCause
from fleetwatch.util.text import plain

Tags = Mapping[str, str]

GROUP_TAG = "aws:autoscaling:groupName"

REQUEST_ID = "SpotInstanceRequestId"

_POWER = {
    "pending": Power.STARTING,
    "running": Power.RUNNING,
    "stopping": Power.STOPPING,
    "stopped": Power.STOPPED,
    "shutting-down": Power.GONE,
    "terminated": Power.GONE,
}
_OFF = (Power.STOPPING, Power.STOPPED, Power.GONE)
_NVIDIA_TYPE = re.compile(r"(?!g4ad)(p|g|gr)\d")

COMPLETED = "[Completed]"  # begins the description of a scheduled event that has happened

_CHECKS = {
    "SystemStatus": ("cloud.host_failed", "its host fails EC2's system status check"),
    "InstanceStatus": ("cloud.impaired", "it fails EC2's instance status check"),
    "AttachedEbsStatus": ("cloud.storage_impaired", "a volume fails EC2's EBS status check"),
    "ApplicationStatus": ("cloud.degraded", "it fails EC2's application status check"),
    "PerformanceStatus": ("cloud.accelerator_impaired", "it fails EC2's performance status check"),
}
_EVENT_IS_OVER = (COMPLETED, "[Canceled]", "[Cancelled]")
_RETIREMENTS = {"instance-retirement": "retire", "instance-stop": "stop"}
_SETTLING_SECONDS = 300  # checks run every minute, so this long after a start none is stale

_ANY = "*"
# If one of these tags has any other value, the instance may be its cluster's head.
_WORKER_ROLES = {
    "parallelcluster:node-type": "Compute",
    "aws-parallelcluster-node-type": "Compute",
    "sigs.k8s.io/cluster-api-provider-aws/role": "node",
    "ray-node-type": "worker",
    "aws:elasticmapreduce:instance-group-role": "TASK",
}
_HEAD_KEYS = ("k8s.io/role/master", "k8s.io/role/control-plane")

_FLEET_TAGS = {"aws:ec2:fleet-id": "EC2 Fleet", "aws:ec2spot:fleet-request-id": "Spot Fleet"}
_LIVE_REQUEST = ("open", "active", "disabled")
_TIME_TO_START_AGAIN = timedelta(hours=1)

_REPLACE = frozenset({Action.REPLACE})
_REBOOT_ONLY = frozenset({Action.REBOOT})
_NO_STOP = _REBOOT_ONLY | {Action.START}
_EVERYTHING = _NO_STOP | {Action.STOP}


@dataclass(frozen=True, slots=True)
class DescribedInstance:
    """An instance as EC2 describes it, and whatever else could be read about it."""

    instance: Json
    outline: Machine  # enough for `Fleet.selects`; has no stop record, symptoms or abilities
    request: Json | None = None  # its spot request
    status: Json = field(default_factory=dict)  # its status checks and scheduled events
    activity: Json = field(default_factory=dict)  # the Auto Scaling activity that ended it
    gpu_count: int | None = None  # of its type

    @property
    def request_id(self) -> str:
        return str(self.instance.get(REQUEST_ID, ""))

    @property
    def spot_status(self) -> Json:
        """The spot request's status, or {} if the request has moved on to another instance."""
        if self.request and self.request.get("InstanceId") in (None, "", self.outline.id):
            return dict(self.request.get("Status", {}))
        return {}

    @property
    def suspected_group(self) -> str | None:
        """The instance's Auto Scaling group, if the group may have been what terminated it."""
        reason = by_state_reason(self.instance) if self.outline.power is Power.GONE else None
        return self.outline.tags.get(GROUP_TAG) if reason and reason.actor is Actor.CALLER else None

    @property
    def _is_outlived_by_request(self) -> bool:
        request = self.request or {}
        has_successor = request.get("InstanceId") not in (None, "", self.outline.id)
        return has_successor or may_launch_again(request)

    def machine(self) -> Machine:
        """The whole machine, with its stop record, symptoms and abilities."""
        machine, code = self.outline, self.spot_status.get("Code", "")
        if self.gpu_count:
            machine = replace(machine, gpu_count=self.gpu_count)
        if machine.power is Power.GONE and self._is_outlived_by_request:
            machine = replace(machine, spot_request=self.request_id)
        if machine.power in _OFF:
            gone = machine.power is Power.GONE
            stop = stop_record(self.instance, code, self.activity, gone=gone)
            machine = replace(machine, stop=stop)
        if machine.power is Power.STOPPED and code in MARKED_FOR_STOP:
            machine = replace(machine, power=Power.STOPPING)  # EC2 would still refuse a start
        if machine.power is Power.RUNNING:
            started_at, updated = machine.started_at or 0, self.spot_status.get("UpdateTime")
            code = "" if updated and updated.timestamp() < started_at else code
            machine = replace(
                machine,
                symptoms=_symptoms(self.status, code, started_at),
                initializing=self.status.get("InstanceStatus", {}).get("Status") == "initializing",
            )
        return _with_abilities(machine, self.instance, self.request)


def parse_instances(page: Json, region: str) -> dict[str, DescribedInstance]:
    return {
        instance["InstanceId"]: DescribedInstance(instance, _parse_instance(instance, region))
        for reservation in page["Reservations"]
        for instance in reservation["Instances"]
    }


def _parse_instance(instance: Json, region: str) -> Machine:
    tags = {tag["Key"]: tag.get("Value", "") for tag in instance.get("Tags", ())}
    power = _POWER.get(instance["State"]["Name"], Power.UNKNOWN)
    size = instance.get("InstanceType", "")
    launched = instance.get("LaunchTime")  # the latest start, not the first
    private, public = _addresses(instance)
    return Machine(
        id=instance["InstanceId"],
        name=tags.get("Name") or instance["InstanceId"],
        cloud="ec2",
        ref=instance["InstanceId"],
        power=power,
        scope=region,
        size=size,
        spot=instance.get("InstanceLifecycle") == "spot",
        has_gpu=_has_nvidia_gpu(size),
        tags=tags,
        private_address=private,
        public_address=public,
        started_at=launched.timestamp() if launched and power not in _OFF else None,
        disk=root_volume(instance).get("VolumeId", ""),
        launch_token=instance.get("ClientToken", ""),
        is_windows=instance.get("Platform", "").lower() == "windows",
    )


def _addresses(instance: Json) -> tuple[str | None, str | None]:
    """The private and the public address. IPv6 is used only by an instance that has no IPv4."""
    private, public = instance.get("PrivateIpAddress"), instance.get("PublicIpAddress")
    if private or public:
        return private or None, public or None
    assigned = (
        entry.get("Ipv6Address")
        for interface in instance.get("NetworkInterfaces", ())
        for entry in interface.get("Ipv6Addresses", ())
    )
    try:
        address = IPv6Address(instance.get("Ipv6Address") or next(assigned, ""))
    except ValueError:
        return None, None
    return str(address), str(address) if address.is_global else None


def root_volume(instance: Json) -> Json:
    for mapping in instance.get("BlockDeviceMappings", ()):
        if mapping.get("DeviceName") == instance.get("RootDeviceName"):
            return dict(mapping.get("Ebs", {}))
    return {}


def _has_nvidia_gpu(instance_type: str) -> bool:
    return bool(_NVIDIA_TYPE.match(instance_type))


def _symptoms(status: Json, spot_status: str, started_at: float) -> tuple[Symptom, ...]:
    """What EC2 itself finds wrong with a running instance."""
    events = [
        event
        for event in status.get("Events", ())
        if not event.get("Description", "").startswith(_EVENT_IS_OVER)
    ]
    return (
        *_failed_checks(status, started_at),
        *sorted(map(_scheduled_event, events), key=lambda symptom: symptom.evidence["id"]),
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
        # Skip a failure from before the latest start: it happened on another host.
        if (since.timestamp() if since else time.time() - _SETTLING_SECONDS) >= started_at:
            evidence = {"check": name, "since": _stamp(since)}
            if remedy := check.get("Remediation"):
                evidence["remediation"] = plain(remedy)
            yield Symptom(code, message, evidence)


def _scheduled_event(event: Json) -> Symptom:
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


def _with_abilities(machine: Machine, instance: Json, request: Json | None) -> Machine:
    """The machine, with the actions that are safe on it and the service that manages it.

    `request` is the instance's spot request, if it has one that could be read.
    """
    if (operator := instance.get("Operator", {})).get("Managed"):
        service = plain(operator.get("Principal") or "another AWS service")
        return replace(machine, why_not=f"{service} manages it", owner=service)
    if manager := _manager_of(machine.tags):
        return _managed_by(machine, manager, request)
    can, why_not = _abilities(machine, instance, request)
    owner = _owner(machine, request)
    replaceable = machine.power is not Power.GONE and (
        GROUP_TAG in machine.tags or (not owner and _ends_cleanly(machine, instance, request))
    )
    loses_disk = _REPLACE if replaceable else frozenset()
    return replace(machine, can=can, why_not=why_not, owner=owner, can_at_a_loss=loses_disk)


def _managed_by(machine: Machine, manager: _Manager, request: Json | None) -> Machine:
    """A managed instance can at most be replaced: by its Auto Scaling group, or by termination."""
    machine = replace(machine, why_not=f"{manager.name} manages it", owner=manager.name)
    if machine.power is Power.GONE or _may_be_head(machine.tags):
        return machine
    ends_alone = not machine.spot or _is_lone_request(request)
    if GROUP_TAG in machine.tags or (ends_alone and manager.replaces_terminated(machine.tags)):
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


def may_launch_again(request: Json) -> bool:
    return request.get("Type") == "persistent" and request.get("State") in _LIVE_REQUEST


def _owner(machine: Machine, request: Json | None) -> str:
    if group := machine.tags.get(GROUP_TAG):
        return f"the Auto Scaling group {plain(group)}"
    for tag, kind in _FLEET_TAGS.items():
        if tag in machine.tags:
            return f"the {kind} {plain(machine.tags[tag])}"
    if machine.power is Power.GONE:
        return "EC2" if may_launch_again(request or {}) else ""
    return "EC2" if _awaits_ec2(machine, request) else ""


def _ends_cleanly(machine: Machine, instance: Json, request: Json | None) -> bool:
    """Whether the instance cannot be stopped, but can be terminated with no side effects.

    That is, terminating it would neither launch nor terminate any other instance.
    """
    if machine.spot:
        return _is_lone_request(request)
    if lifecycle := instance.get("InstanceLifecycle"):
        return bool(lifecycle == "capacity-block")  # the freed slot in the block can be reused
    return instance.get("RootDeviceType") == "instance-store"


def _is_lone_request(request: Json | None) -> bool:
    return bool(request and request.get("Type") == "one-time" and not request.get("LaunchGroup"))


def _awaits_ec2(machine: Machine, request: Json | None) -> bool:
    """EC2 restarts what it evicted, but not what a fault injection experiment stopped."""
    evicted = machine.stop is not None and machine.stop.cause is StopCause.EVICTED
    return evicted and (request or {}).get("Status", {}).get("Code") != STOPPED_BY_EXPERIMENT


@dataclass(frozen=True, slots=True)
class _Manager:
    """A service that manages its instances, known by the tags that it puts on them.

    The service would treat our stop or reboot as a failure, and may terminate the instance.
    """

    name: str
    keys: tuple[str, ...]  # tag keys; any one of them identifies the service
    value: str = _ANY
    # Tag keys of the instances that the service is documented to replace after a termination.
    replaces: tuple[str, ...] = ()

    def owns(self, tags: Tags) -> bool:
        return any(key in tags and self.value in (_ANY, tags[key]) for key in self.keys)

    def replaces_terminated(self, tags: Tags) -> bool:
        return any(key in tags for key in self.replaces)


# Not karpenter.sh/discovery, which people put on all of a cluster's resources.
_KARPENTER = ("karpenter.sh/nodepool", "karpenter.sh/nodeclaim", "karpenter.sh/provisioner-name")
_PARALLELCLUSTER = ("parallelcluster:node-type", "aws-parallelcluster-node-type")

# The first match wins, so a service comes before any service that it is built on.
_MANAGERS = (
    _Manager("Karpenter", _KARPENTER, replaces=_KARPENTER),
    _Manager(
        "ParallelCluster",
        (*_PARALLELCLUSTER, "parallelcluster:cluster-name"),
        replaces=_PARALLELCLUSTER,
    ),
    _Manager("AWS PCS", ("aws:pcs:cluster-id", "aws:pcs:compute-node-group-id")),
    _Manager("AWS Batch", ("AWSBatchServiceTag",)),
    _Manager(
        "EMR", ("aws:elasticmapreduce:job-flow-id", "aws:elasticmapreduce:instance-group-role")
    ),
    _Manager("Databricks", ("Vendor",), "Databricks"),
    _Manager("SkyPilot", ("skypilot-cluster-name", "skypilot-head-node")),
    _Manager("Ray", ("ray-cluster-name", "ray-node-type")),
    _Manager("Cluster API", ("sigs.k8s.io/cluster-api-provider-aws/role",)),
    _Manager("EKS", ("eks:nodegroup-name",)),
    _Manager("kOps", ("kops.k8s.io/instancegroup",)),
    _Manager("Cluster Autoscaler", ("k8s.io/cluster-autoscaler/enabled",)),
    _Manager("ECS", ("AmazonECSManaged",)),
    _Manager("Elastic Beanstalk", ("elasticbeanstalk:environment-id",)),
    _Manager("Spot Elastigroup", ("spotinst:aws:ec2:group:id",)),
)


def _manager_of(tags: Tags) -> _Manager | None:
    return next((manager for manager in _MANAGERS if manager.owns(tags)), None)


def _may_be_head(tags: Tags) -> bool:
    has_other_role = any(tags.get(key, role) != role for key, role in _WORKER_ROLES.items())
    return has_other_role or any(key in tags for key in _HEAD_KEYS)

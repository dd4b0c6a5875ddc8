"""From EC2's descriptions of an instance to ours."""

import re
from dataclasses import dataclass, field, replace

from fleetwatch.clouds.ec2.abilities import GROUP_TAG, with_abilities
from fleetwatch.clouds.ec2.region import Json
from fleetwatch.clouds.ec2.stops import MARKED_FOR_STOP, by_group, by_state_reason, stop_record
from fleetwatch.clouds.ec2.symptoms import symptoms
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.trace import Actor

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


@dataclass(frozen=True, slots=True)
class Sighting:
    """An instance, and whatever else could be read about it."""

    instance: Json
    outline: Machine  # enough to select it by; it can do nothing
    request: Json | None = None
    status: Json = field(default_factory=dict)
    activity: Json = field(default_factory=dict)  # its group's note of its termination

    @property
    def request_id(self) -> str:
        return str(self.instance.get(REQUEST_ID, ""))

    @property
    def spot_status(self) -> Json:
        """A persistent request moves on to another instance, and then says nothing of this one."""
        if self.request and self.request.get("InstanceId") in (None, "", self.outline.id):
            return dict(self.request.get("Status", {}))
        return {}

    @property
    def suspected_group(self) -> str | None:
        """The Auto Scaling group that may be the caller who terminated it."""
        reason = by_state_reason(self.instance) if self.outline.power is Power.GONE else None
        return self.outline.tags.get(GROUP_TAG) if reason and reason.actor is Actor.CALLER else None

    def machine(self) -> Machine:
        machine, code = self.outline, self.spot_status.get("Code", "")
        if machine.power in _OFF:
            gone = machine.power is Power.GONE
            stop = by_group(self.activity) or stop_record(self.instance, code, gone=gone)
            machine = replace(machine, stop=stop)
        if machine.power is Power.STOPPED and code in MARKED_FOR_STOP:
            machine = replace(machine, power=Power.STOPPING)  # EC2 would refuse a start as yet
        if machine.power is Power.RUNNING:
            started_at, updated = machine.started_at or 0, self.spot_status.get("UpdateTime")
            code = "" if updated and updated.timestamp() < started_at else code
            machine = replace(
                machine,
                symptoms=symptoms(self.status, code, started_at),
                initializing=self.status.get("InstanceStatus", {}).get("Status") == "initializing",
            )
        return with_abilities(machine, self.instance, self.request)


def sightings(page: Json, region: str) -> dict[str, Sighting]:
    return {
        instance["InstanceId"]: Sighting(instance, _outline(instance, region))
        for reservation in page["Reservations"]
        for instance in reservation["Instances"]
    }


def root_volume(instance: Json) -> Json:
    for mapping in instance.get("BlockDeviceMappings", ()):
        if mapping.get("DeviceName") == instance.get("RootDeviceName"):
            return dict(mapping.get("Ebs", {}))
    return {}


def has_nvidia_gpu(instance_type: str) -> bool:
    return bool(_NVIDIA_TYPE.match(instance_type))


def _outline(instance: Json, region: str) -> Machine:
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
        started_at=launched.timestamp() if launched and power not in _OFF else None,
        disk=root_volume(instance).get("VolumeId", ""),
        launch_token=instance.get("ClientToken", ""),
        is_windows=instance.get("Platform", "").lower() == "windows",
    )

"""Cloud events, pieced together from EC2's descriptions of instances and spot requests.

No audit log is read, so only the latest event of each kind is known.
"""

import time
from collections.abc import Iterable, Iterator
from functools import partial

from fleetwatch.clouds.ec2.client import Json
from fleetwatch.clouds.ec2.machines import (
    COMPLETED,
    GROUP_TAG,
    DescribedInstance,
    impaired_since,
    root_volume,
)
from fleetwatch.clouds.ec2.stops import by_spot_status, by_state_reason, transition_time
from fleetwatch.model.cloud_events import Actor, CloudEvent, CloudEventKind
from fleetwatch.model.machine import Machine, Power, StopCause, StopRecord
from fleetwatch.util.text import plain

_ATTACHING_SECONDS = 120  # a root volume attached this long after launch is a replacement
_BY = {Actor.CALLER: " through the API", Actor.GUEST: " from inside", Actor.PLATFORM: " by EC2"}


def cloud_events_in(
    described_instances: Iterable[DescribedInstance], requests: Iterable[Json]
) -> Iterator[CloudEvent]:
    listed = set()
    for described in described_instances:
        machine = described.machine()
        listed.add(machine.id)
        yield from _launch_events(described, machine)
        yield from _stop_events(described, machine)
        yield from _host_events(described, machine)
    # A request outlives its instance by hours.
    for request in requests:
        instance_id, status = request.get("InstanceId"), request.get("Status", {})
        stop = by_spot_status(status.get("Code", ""), gone=True)
        if stop and instance_id and instance_id not in listed and "UpdateTime" in status:
            what, detail = _kind_and_detail(stop, gone=True)
            at = status["UpdateTime"].timestamp()
            yield CloudEvent(instance_id, instance_id, at, what, stop.actor, detail, "spot request")


def _launch_events(described: DescribedInstance, machine: Machine) -> Iterator[CloudEvent]:
    if "LaunchTime" not in described.instance:
        return
    cloud_event = partial(CloudEvent, machine.ref, machine.name)
    at = described.instance["LaunchTime"].timestamp()
    attached = root_volume(described.instance).get("AttachTime")
    delay = attached.timestamp() - at if attached else None
    starts_once = described.instance.get("RootDeviceType") != "ebs"
    starts_once |= (described.request or {}).get("Type") == "one-time"
    if starts_once or (delay is not None and 0 <= delay <= _ATTACHING_SECONDS):
        if GROUP_TAG in machine.tags:
            actor, detail = Actor.PLATFORM, f"launched by {machine.owner}"
        else:
            actor, detail = Actor.UNKNOWN, "launched"
        yield cloud_event(at, CloudEventKind.CREATED, actor, detail, "launch time")
    elif delay is not None:
        # EC2 starts an evicted spot instance by itself, and leaves no sign that it did.
        actor = Actor.UNKNOWN if machine.spot else Actor.CALLER
        yield cloud_event(
            at, CloudEventKind.STARTED, actor, f"started{_BY.get(actor, '')}", "launch time"
        )
    if delay is not None and delay > _ATTACHING_SECONDS:
        detail = f"given the new root volume {plain(machine.disk)}"
        yield cloud_event(at + delay, CloudEventKind.REIMAGED, Actor.CALLER, detail, "root volume")


def _stop_events(described: DescribedInstance, machine: Machine) -> Iterator[CloudEvent]:
    if (stop := machine.stop) is None:
        return
    updated = described.spot_status.get("UpdateTime")
    at = transition_time(described.instance) or (updated and updated.timestamp())
    if not at:
        return
    what, detail = _kind_and_detail(stop, gone=machine.power is Power.GONE)
    if stop == by_state_reason(described.instance):
        source = "state reason"
    elif stop.detail == described.spot_status.get("Code"):
        source = "spot request"
    else:
        source, detail = "Auto Scaling", f"terminated by {stop.detail}"
    yield CloudEvent(machine.ref, machine.name, at, what, stop.actor, detail, source)


def _kind_and_detail(stop: StopRecord, *, gone: bool) -> tuple[CloudEventKind, str]:
    what, verb = (
        (CloudEventKind.DELETED, "terminated") if gone else (CloudEventKind.STOPPED, "stopped")
    )
    code = stop.detail.partition(":")[0]
    if stop.cause is StopCause.EVICTED:
        return CloudEventKind.EVICTED, f"evicted and {verb} by EC2 ({code})"
    return what, f"{verb}{_BY.get(stop.actor, '')} ({code})"


def _host_events(described: DescribedInstance, machine: Machine) -> Iterator[CloudEvent]:
    cloud_event = partial(CloudEvent, machine.ref, machine.name, actor=Actor.PLATFORM)
    since = impaired_since(described.status.get("SystemStatus", {}))
    if since and any(symptom.code == "cloud.host_failed" for symptom in machine.symptoms):
        detail = "on a host that failed EC2's system status check"
        yield cloud_event(
            since.timestamp(), CloudEventKind.HOST_FAILED, detail=detail, source="status check"
        )
    for event in described.status.get("Events", ()):
        code, begins = event.get("Code", ""), event.get("NotBefore")
        rebooted = code.endswith("-reboot") and event.get("Description", "").startswith(COMPLETED)
        # An event is also completed by a stop and start ahead of its time.
        if rebooted and begins and (machine.started_at or 0) < begins.timestamp() <= time.time():
            detail = f"rebooted by EC2 as scheduled ({plain(code)})"
            at = begins.timestamp()
            yield cloud_event(at, CloudEventKind.REBOOTED, detail=detail, source="scheduled event")

"""Parses Azure's VMs, scale sets and resource ids, and decides which actions are safe on a VM."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any

from pydantic import TypeAdapter

from fleetwatch.clouds.azure.client import (
    Json,
    is_lack_of_capacity,
)
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import POWER_ACTIONS, Action, Machine, Power, StopCause
from fleetwatch.util.text import plain

VMS = "Microsoft.Compute/virtualMachines"
SCALE_SETS = "Microsoft.Compute/virtualMachineScaleSets"

_IN_UNIFORM_SET = re.compile(rf"(.*/providers/{SCALE_SETS}/[^/]+)/virtualMachines/", re.IGNORECASE)
_VM_REF = re.compile(
    rf".*/providers/({VMS}|{SCALE_SETS}/[^/]+/virtualMachines)/[^/]+", re.IGNORECASE
)

_DURATION = TypeAdapter(timedelta)

_POWER = {
    "creating": Power.STARTING,
    "starting": Power.STARTING,
    "running": Power.RUNNING,
    "stopping": Power.STOPPING,
    "stopped": Power.HALTED,
    "deallocating": Power.STOPPING,
    "deallocated": Power.STOPPED,
}
# A VM briefly looks off while it is being created, started or deleted. With these provisioning
# states, that is not a stop to report or to undo.
_IN_TRANSITION = {
    Power.HALTED: tuple(
        f"provisioningstate/{state}" for state in ("creating", "updating", "deleting")
    ),
    Power.STOPPED: ("provisioningstate/deleting",),
}
_SPOT_PRIORITIES = {"spot", "spotplus", "low"}
_INHERITED = ("priority", "evictionPolicy")
_GPU_SIZE = re.compile(r"standard_n[cdv]", re.IGNORECASE)
_AMD_GPU_SIZE = re.compile(r"_nv\d+[a-z]*_v4|_mi\d|_v710", re.IGNORECASE)
_STILL_BILLED = Symptom(
    "cloud.still_billed", "it is stopped but not deallocated, so Azure still bills it"
)

# The services that manage VMs, by the tags that each puts on a VM or on its scale set.
# A tag that anyone might set, such as `ClusterName` or `Vendor`, never counts alone.
# A key that ends in "*" is a prefix, and a value of None is any. The first match decides.
_OWNER_TAGS: tuple[tuple[str, Mapping[str, str | None]], ...] = (
    ("Karpenter", {"karpenter.sh_nodepool": None}),
    ("Karpenter", {"karpenter.azure.com_cluster": None}),
    ("Azure Kubernetes Service", {"aks-managed-*": None}),
    ("Azure Kubernetes Service", {"compute.aks.billing": None}),
    ("Azure Kubernetes Service", {"orchestrator": None, "poolname": None}),
    ("Cluster API", {"sigs.k8s.io_cluster-api-provider-azure_cluster_*": "owned"}),
    ("Cluster Autoscaler", {"cluster-autoscaler-enabled": "true"}),
    ("Azure Batch", {"batchaccountname": None, "poolname": None}),
    ("Azure CycleCloud", {"cyclecloudcluster": None}),
    ("Azure CycleCloud", {"cycleowner": None}),
    ("Databricks", {"vendor": "databricks", "clusterid": None}),
    ("Databricks", {"databricksinstancepoolid": None}),
    ("SkyPilot", {"skypilot-cluster-name": None}),  # which sets Ray's tags too
    ("Ray", {"ray-cluster-name": None}),
)

_START, _STOP, _REDEPLOY = Action.START, Action.STOP, Action.REDEPLOY


@dataclass(frozen=True, slots=True)
class Vm:
    """A machine, with the extra fields needed to find its addresses and abilities."""

    machine: Machine
    nic: str | None
    set_ref: str | None  # in lower case
    scale_set: ScaleSet | None  # None also if we may not read it
    deleted_on_eviction: bool
    last_call_failed: bool
    created_at: float
    last_call_ended_at: float = 0
    hibernated: bool = False

    def having(self, **changes: Any) -> Vm:
        """A copy with some fields of its machine changed."""
        if all(getattr(self.machine, name) == value for name, value in changes.items()):
            return self  # copies are the most costly part of a large listing
        return replace(self, machine=replace(self.machine, **changes))

    def powered(self, status: VmStatus | None) -> Vm:
        """A copy with the power state that an instance view gave."""
        if status is None:
            return self
        symptoms = (_STILL_BILLED,) if status.power is Power.HALTED else status.symptoms
        machine = replace(self.machine, power=status.power, symptoms=symptoms)
        return replace(
            self,
            machine=machine,
            last_call_ended_at=status.last_call_ended_at,
            hibernated=status.hibernated,
        )


@dataclass(frozen=True, slots=True)
class VmStatus:
    """What an instance view says."""

    power: Power
    last_call_ended_at: float = 0  # 0 if the VM is running
    hibernated: bool = False
    symptoms: tuple[Symptom, ...] = ()


@dataclass(frozen=True, slots=True)
class ScaleSet:
    """A scale set, and what it does to its members by itself."""

    ref: str
    name: str
    uniform: bool
    tags: Mapping[str, str]
    profile: Json  # the members' settings; a uniform member's own model omits some of them
    restores_for: float  # for how many seconds the set tries to restart an evicted member
    repairs: bool  # the set replaces members that fail their health check


def parse_vm(model: Json, scale_set: ScaleSet | None) -> Vm:
    """Parse a VM's model. Its power is unknown until `Vm.powered` is called."""
    # A flexible set can mix spot and regular members, so only a uniform set's members inherit.
    inherited = scale_set.profile if scale_set and scale_set.uniform else {}
    properties = {key: inherited.get(key) for key in _INHERITED} | model["properties"]
    hardware = properties.get("hardwareProfile", {})
    size = hardware.get("vmSize") or model.get("sku", {}).get("name", "")
    spot = (properties.get("priority") or "").lower() in _SPOT_PRIORITIES
    disk = properties.get("storageProfile", {}).get("osDisk", {})
    machine = Machine(
        id=properties["vmId"],
        name=model["name"],
        cloud="azure",
        ref=model["id"],
        power=Power.UNKNOWN,
        scope=group_of(model["id"]),
        size=size,
        spot=spot,
        has_gpu=_has_nvidia_gpu(size),
        tags=_tags(model.get("tags") or {}, scale_set),
        # By name, since a disk's id also changes when it is moved to another group.
        disk=(disk.get("name") or "").lower(),
        ephemeral=bool(disk.get("diffDiskSettings")),
        is_windows=_is_windows(properties, inherited),
    )
    created = properties.get("timeCreated")
    return Vm(
        machine,
        nic=primary(properties.get("networkProfile", {}).get("networkInterfaces")).get("id"),
        set_ref=set_ref_of(model),
        scale_set=scale_set,
        deleted_on_eviction=spot and (properties.get("evictionPolicy") or "").lower() == "delete",
        last_call_failed=(properties.get("provisioningState") or "").lower() == "failed",
        created_at=datetime.fromisoformat(created).timestamp() if created else 0,
    )


def set_ref_of(model: Json) -> str | None:
    flexible = (model["properties"].get("virtualMachineScaleSet") or {}).get("id", "")
    return uniform_set_of(model["id"]) or flexible.lower() or None


def primary(candidates: list[Json] | None) -> Json:
    """The primary NIC or IP configuration, or else the first: a lone one may not be marked."""
    for candidate in candidates or ():
        if candidate.get("properties", {}).get("primary"):
            return candidate
    return candidates[0] if candidates else {}


def _is_windows(*profiles: Json) -> bool:
    """The first profile that names an OS decides: a uniform member may leave that to its set."""
    for profile in profiles:
        if os_type := ((profile.get("storageProfile") or {}).get("osDisk") or {}).get("osType"):
            return str(os_type).lower() == "windows"
        if (profile.get("osProfile") or {}).get("windowsConfiguration"):
            return True
    return False


def _tags(own: dict[str, str], scale_set: ScaleSet | None) -> dict[str, str]:
    keys = {key.lower() for key in own}
    inherited = scale_set.tags.items() if scale_set else ()
    return {key: value for key, value in inherited if key.lower() not in keys} | own


def _has_nvidia_gpu(size: str) -> bool:
    return bool(_GPU_SIZE.match(size)) and not _AMD_GPU_SIZE.search(size)


def parse_status(instance_view: Json | None, *, direct: bool = False) -> VmStatus | None:
    """None if the view holds no power state. A list may leave out even a running VM's."""
    power = parse_power(instance_view)
    if power is Power.RUNNING:
        return VmStatus(power, symptoms=_planned_maintenance(instance_view or {}))
    statuses = _by_code(instance_view)
    calls = [code for code in statuses if code.startswith("provisioningstate/")]
    if power is None and direct and any(is_lack_of_capacity(call.split("/")[-1]) for call in calls):
        power = Power.STOPPED  # it found no host, so it cannot be running
    if power is None:
        return None
    ended = statuses[calls[0]].get("time") if calls else None
    last_call_ended_at = datetime.fromisoformat(ended).timestamp() if ended else 0
    return VmStatus(power, last_call_ended_at, hibernated="hibernationstate/hibernated" in statuses)


def _planned_maintenance(instance_view: Json) -> tuple[Symptom, ...]:
    plan = instance_view.get("maintenanceRedeployStatus") or {}
    window = plan.get("maintenanceWindowStartTime")
    if not window or plan.get("lastOperationResultCode") == "MaintenanceCompleted":
        return ()
    begins = datetime.fromisoformat(window).astimezone(UTC)
    message = f"Azure has scheduled maintenance on or after {begins:%Y-%m-%d %H:%M} UTC"
    return (Symptom("cloud.maintenance", message, {"not_before": f"{begins:%Y-%m-%dT%H:%M:%SZ}"}),)


def parse_power(instance_view: Json | None) -> Power | None:
    codes = _by_code(instance_view)
    for code in codes:
        if code.startswith("powerstate/"):
            power = _POWER.get(code.removeprefix("powerstate/"), Power.UNKNOWN)
            in_transition = any(other.startswith(_IN_TRANSITION.get(power, ())) for other in codes)
            return Power.UNKNOWN if in_transition else power
    return None


def _by_code(instance_view: Json | None) -> dict[str, Json]:
    statuses = (instance_view or {}).get("statuses") or ()
    return {status.get("code", "").lower(): status for status in statuses}


def parse_scale_set(model: Json) -> ScaleSet:
    properties = model["properties"]
    profile = properties.get("virtualMachineProfile") or {}
    restore = properties.get("spotRestorePolicy") or {}
    timeout = _DURATION.validate_python(restore.get("restoreTimeout") or "PT1H")
    return ScaleSet(
        ref=model["id"],
        name=model["name"],
        uniform=(properties.get("orchestrationMode") or "uniform").lower() == "uniform",
        tags=model.get("tags") or {},
        profile=profile,
        restores_for=timeout.total_seconds() if restore.get("enabled") else 0,
        repairs=bool((properties.get("automaticRepairsPolicy") or {}).get("enabled")),
    )


def with_abilities(vm: Vm, set_evicted_at: float | None = None) -> Machine:
    """The machine, with the actions that are safe on it and the service that manages it.

    `vm` must already have its stop record. `set_evicted_at` is the time of an eviction in its scale
    set that may have been of this VM.
    """
    rules = list(_restrictions(vm, set_evicted_at))
    possible = POWER_ACTIONS.difference(*(rule.never for rule in rules))
    can = possible.difference(*(rule.loses_disk for rule in rules))
    return replace(
        vm.machine,
        can=can,
        can_at_a_loss=possible - can,
        why_not=", and ".join(rule.why for rule in rules),
        owner=next((rule.owner for rule in rules if rule.owner), ""),
    )


def is_managed_by_its_set(machine: Machine) -> bool:
    """Whether the owner set by `with_abilities` is the VM's scale set, and not a service."""
    return bool(machine.owner) and not _service_of(machine.tags)


@dataclass(frozen=True, slots=True)
class _Restriction:
    """One reason why some actions are not safe on a VM."""

    why: str
    never: frozenset[Action] = frozenset()
    loses_disk: frozenset[Action] = frozenset()  # possible, at the cost of its OS disk
    owner: str = ""


def _restrictions(vm: Vm, set_evicted_at: float | None) -> Iterator[_Restriction]:
    if service := _service_of(vm.machine.tags):
        yield _Restriction(f"{service} manages it", POWER_ACTIONS, owner=service)
        return
    if vm.machine.ephemeral:
        yield _Restriction(
            "it has an ephemeral OS disk", frozenset({_START, _STOP}), frozenset({_REDEPLOY})
        )
    elif vm.deleted_on_eviction:
        # Azure does not document whether such a VM survives if it leaves its host and finds no
        # other.
        why = "its eviction policy is Delete, so leaving its host may cost it its disks"
        yield _Restriction(why, loses_disk=frozenset({_STOP, _REDEPLOY}))
    if vm.scale_set is None:
        return
    owner = f"the scale set {plain(vm.scale_set.name)}"
    if vm.scale_set.repairs:
        why = f"{owner} repairs a member that fails its health check, as a stopped one does"
        yield _Restriction(why, frozenset({_STOP}), owner=owner)
    if vm.scale_set.restores_for and vm.machine.spot:
        # Never stop it: until the log caught up, our stop would look like an eviction, and we would
        # leave the restart to the set.
        awaits = _awaits_restoring(vm, vm.scale_set.restores_for, set_evicted_at)
        never = {_STOP, _START} if awaits else {_STOP}
        yield _Restriction(
            f"{owner} restores evicted members itself", frozenset(never), owner=owner
        )


def _awaits_restoring(vm: Vm, timeout: float, set_evicted_at: float | None) -> bool:
    """Whether the VM's scale set is still trying to start it after an eviction."""
    stop = vm.machine.stop
    if vm.machine.power not in (Power.STOPPING, Power.STOPPED) or vm.last_call_failed:
        return False  # an eviction leaves no failed call, but our own redeploy may
    if stop is None or stop.logged_at is None:
        return set_evicted_at is None or time.time() < set_evicted_at + timeout
    return stop.cause is StopCause.EVICTED and time.time() < stop.logged_at + timeout


def _service_of(tags: Mapping[str, str]) -> str:
    """The service that manages a VM with these tags, or ""."""
    if not tags:
        return ""
    lower = {key.lower(): str(value).lower() for key, value in tags.items()}
    for owner, marks in _OWNER_TAGS:
        if all(_has_tag(lower, key, value) for key, value in marks.items()):
            return owner
    return ""


def _has_tag(tags: Mapping[str, str], wanted: str, value: str | None) -> bool:
    if wanted.endswith("*"):
        return any(key.startswith(wanted[:-1]) and value in (None, tags[key]) for key in tags)
    return wanted in tags and value in (None, tags[wanted])


def group_of(ref: str) -> str:
    """The resource group in an id. In lower case, since Azure spells one id in several cases."""
    return ref.split("/")[4].lower()


def uniform_set_of(ref: str) -> str | None:
    """The lower-case id of the uniform set that a VM, NIC or address belongs to, if any."""
    match = _IN_UNIFORM_SET.match(ref)
    return match[1].lower() if match else None


def is_vm_ref(ref: str) -> bool:
    return bool(_VM_REF.fullmatch(ref))


def resource_name(ref: str) -> str:
    parts = ref.split("/")
    return f"{parts[-3]}_{parts[-1]}" if uniform_set_of(ref) else parts[-1]


def member_ref(set_ref: str, instance_id: str) -> str:
    """A uniform set numbers its members. A flexible one calls them by their VMs' names."""
    if instance_id.isdigit():
        return f"{set_ref}/virtualMachines/{instance_id}"
    return "/".join([*set_ref.split("/")[:5], "providers", VMS, instance_id])

"""From Azure's description of a VM to ours."""

import re
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any

from pydantic import TypeAdapter

from fleetwatch.clouds.azure import client
from fleetwatch.clouds.azure.client import (
    ArmClient,
    Json,
    is_deleted,
    is_lack_of_capacity,
    is_out_of_reach,
)
from fleetwatch.clouds.calls import cloud_timeout
from fleetwatch.clouds.protocol import CloudError, ReadWarnings
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import POWER_ACTIONS, Action, Machine, Power, StopCause
from fleetwatch.util.text import plain

# PART azure.refs
# What a resource id says by itself. Azure spells one id in several cases.

VMS = "Microsoft.Compute/virtualMachines"
SCALE_SETS = "Microsoft.Compute/virtualMachineScaleSets"

_IN_UNIFORM_SET = re.compile(rf"(.*/providers/{SCALE_SETS}/[^/]+)/virtualMachines/", re.IGNORECASE)
_MACHINE = re.compile(
    rf".*/providers/({VMS}|{SCALE_SETS}/[^/]+/virtualMachines)/[^/]+", re.IGNORECASE
)


def group_of(ref: str) -> str:
    return ref.split("/")[4].lower()


def uniform_set_of(ref: str) -> str | None:
    """The set, in lower case, of a uniform member or of one of its NICs or addresses."""
    match = _IN_UNIFORM_SET.match(ref)
    return match[1].lower() if match else None


def is_vm_ref(ref: str) -> bool:
    return bool(_MACHINE.fullmatch(ref))


def resource_name(ref: str) -> str:
    parts = ref.split("/")
    return f"{parts[-3]}_{parts[-1]}" if uniform_set_of(ref) else parts[-1]


def member_ref(set_ref: str, instance_id: str) -> str:
    """A uniform set numbers its members. A flexible one calls them by their VMs' names."""
    if instance_id.isdigit():
        return f"{set_ref}/virtualMachines/{instance_id}"
    return "/".join([*set_ref.split("/")[:5], "providers", VMS, instance_id])


# PART azure.sets
# Scale sets: what each does to its members by itself, and the members of uniform ones.

_DURATION = TypeAdapter(timedelta)
_AUTOSCALE_SECONDS = 10
AUTOSCALE = "Microsoft.Insights/autoscaleSettings"


@dataclass(frozen=True, slots=True)
class ScaleSet:
    ref: str
    name: str
    uniform: bool
    tags: Mapping[str, str]
    profile: Json  # of its members, not all of which a uniform one repeats
    restores_for: float  # seconds for which it tries to start an evicted member
    repairs: bool


def _parse_scale_set(model: Json) -> ScaleSet:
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


class ScaleSets:
    """To read them is optional, until they have shown us a set: then a refusal is a failure."""

    def __init__(self, arm: ArmClient, read_warnings: ReadWarnings) -> None:
        self._arm = arm
        self._read_warnings = read_warnings
        self._latest: dict[str | None, dict[str, ScaleSet]] = {}  # by group, then by id
        self._with_members: set[str] = set()
        self._autoscaled_in: dict[str | None, set[str]] = {}  # by group

    async def list(self, group: str | None) -> dict[str, ScaleSet]:
        url = self._arm.url(self._arm.collection(SCALE_SETS, group))
        found: dict[str, ScaleSet] = {}
        try:
            async for each in self._arm.items(url, client.SET_LIST_COST):
                found[each["id"].lower()] = _parse_scale_set(each)
        except CloudError as problem:
            self._do_without(problem, were_seen=bool(found or self._latest.get(group)))
        if any(scale_set.restores_for for scale_set in found.values()):
            for ref in found.keys() & await self._autoscaled(group):
                found[ref] = replace(found[ref], restores_for=0)  # Azure turns that off there
        self._with_members -= self._latest.get(group, {}).keys() - found.keys()
        self._latest[group] = found
        return found

    async def of(self, set_ref: str) -> ScaleSet | None:
        """As the latest listing had it."""
        group = group_of(set_ref)
        listed = self._latest.get(group, self._latest.get(None))
        return (await self.list(group) if listed is None else listed).get(set_ref)

    async def members(self, owner: ScaleSet) -> AsyncIterator[Json]:
        url = self._arm.url(f"{owner.ref}/virtualMachines", {"$expand": "instanceView"})
        some = False
        try:
            async for member in self._arm.items(url, client.SET_LIST_COST):
                some = True
                self._with_members.add(owner.ref.lower())
                yield member
        except CloudError as problem:
            if some or not is_deleted(problem):
                self._do_without(problem, were_seen=owner.ref.lower() in self._with_members)

    async def _autoscaled(self, group: str | None) -> set[str]:
        url = self._arm.url(self._arm.collection(AUTOSCALE, group))
        try:
            async with cloud_timeout(_AUTOSCALE_SECONDS, "Azure"):
                self._autoscaled_in[group] = {
                    setting["properties"]["targetResourceUri"].lower()
                    async for setting in self._arm.items(url, client.list_cost(AUTOSCALE))
                    if setting["properties"].get("enabled")
                }
        except CloudError as problem:
            self._read_warnings.warn(
                "A set that autoscales is expected to restore its members, though it never will, "
                f"without {AUTOSCALE}/read",
                problem.failure,
            )
        return self._autoscaled_in.get(group, set())

    def _do_without(self, problem: CloudError, *, were_seen: bool) -> None:
        if were_seen or not is_out_of_reach(problem):
            raise problem
        self._read_warnings.warn(
            "Members of uniform scale sets are left out, and flexible ones count as plain VMs",
            problem.failure,
        )


# PART azure.machines

_POWER = {
    "creating": Power.STARTING,
    "starting": Power.STARTING,
    "running": Power.RUNNING,
    "stopping": Power.STOPPING,
    "stopped": Power.HALTED,
    "deallocating": Power.STOPPING,
    "deallocated": Power.STOPPED,
}
# A creation, a start and a deletion pass through these. None is a stop to report, or to undo.
_PASSING = {
    Power.HALTED: tuple(
        f"provisioningstate/{each}" for each in ("creating", "updating", "deleting")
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


@dataclass(frozen=True, slots=True)
class VmStatus:
    """What an instance view says."""

    power: Power
    called_at: float = 0  # when the last call on it ended, if it is off
    hibernated: bool = False


@dataclass(frozen=True, slots=True)
class Vm:
    """A machine, and what else it takes to find its addresses and abilities."""

    machine: Machine
    nic: str | None
    set_ref: str | None  # in lower case
    scale_set: ScaleSet | None  # None also if we may not read it
    deleted_on_eviction: bool
    last_call_failed: bool
    created_at: float
    called_at: float = 0
    hibernated: bool = False

    def having(self, **changes: Any) -> "Vm":
        if all(getattr(self.machine, name) == value for name, value in changes.items()):
            return self  # copies are the dearest part of a large listing
        return replace(self, machine=replace(self.machine, **changes))

    def powered(self, status: VmStatus | None) -> "Vm":
        if status is None:
            return self
        symptoms = (_STILL_BILLED,) if status.power is Power.HALTED else ()
        machine = replace(self.machine, power=status.power, symptoms=symptoms)
        return replace(
            self, machine=machine, called_at=status.called_at, hibernated=status.hibernated
        )


def set_ref_of(model: Json) -> str | None:
    flexible = (model["properties"].get("virtualMachineScaleSet") or {}).get("id", "")
    return uniform_set_of(model["id"]) or flexible.lower() or None


def parse_vm(model: Json, scale_set: ScaleSet | None) -> Vm:
    # A flexible set can mix spot and regular members, so only a uniform one speaks for them.
    inherited = scale_set.profile if scale_set and scale_set.uniform else {}
    properties = {key: inherited.get(key) for key in _INHERITED} | model["properties"]
    size = properties.get("hardwareProfile", {}).get("vmSize") or model.get("sku", {}).get(
        "name", ""
    )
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
        has_gpu=has_nvidia_gpu(size),
        tags=_tags(model.get("tags") or {}, scale_set),
        # Its id would also change when it is moved to another group.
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


def _is_windows(*profiles: Json) -> bool:
    """By the first that says: a uniform member may leave it to its set."""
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


def parse_status(instance_view: Json | None, *, direct: bool = False) -> VmStatus | None:
    """None if the view holds no power state. A list may leave out even a running VM's."""
    power = parse_power(instance_view)
    if power is Power.RUNNING:
        return VmStatus(power)
    statuses = _by_code(instance_view)
    calls = [code for code in statuses if code.startswith("provisioningstate/")]
    if power is None and direct and any(is_lack_of_capacity(it.split("/")[-1]) for it in calls):
        power = Power.STOPPED  # it found no host, so it cannot be running
    if power is None:
        return None
    ended = statuses[calls[0]].get("time") if calls else None
    called_at = datetime.fromisoformat(ended).timestamp() if ended else 0
    return VmStatus(power, called_at, hibernated="hibernationstate/hibernated" in statuses)


def _by_code(instance_view: Json | None) -> dict[str, Json]:
    statuses = (instance_view or {}).get("statuses") or ()
    return {status.get("code", "").lower(): status for status in statuses}


def parse_power(instance_view: Json | None) -> Power | None:
    codes = _by_code(instance_view)
    for code in codes:
        if code.startswith("powerstate/"):
            power = _POWER.get(code.removeprefix("powerstate/"), Power.UNKNOWN)
            in_passing = any(each.startswith(_PASSING.get(power, ())) for each in codes)
            return Power.UNKNOWN if in_passing else power
    return None


def primary(candidates: list[Json] | None) -> Json:
    """The NIC or IP configuration marked primary. An only one need not be marked."""
    for each in candidates or ():
        if each.get("properties", {}).get("primary"):
            return each
    return candidates[0] if candidates else {}


def has_nvidia_gpu(size: str) -> bool:
    return bool(_GPU_SIZE.match(size)) and not _AMD_GPU_SIZE.search(size)


# PART azure.owners
# The controllers that own a VM, by the tags that each puts on it or on its scale set.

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


def owner_of(tags: Mapping[str, str]) -> str:
    """Empty if there is none."""
    if not tags:
        return ""
    lower = {key.lower(): str(value).lower() for key, value in tags.items()}
    for owner, sign in _OWNER_TAGS:
        if all(_has_tag(lower, key, value) for key, value in sign.items()):
            return owner
    return ""


def _has_tag(tags: Mapping[str, str], wanted: str, value: str | None) -> bool:
    if wanted.endswith("*"):
        return any(key.startswith(wanted[:-1]) and value in (None, tags[key]) for key in tags)
    return wanted in tags and value in (None, tags[wanted])


# PART azure.abilities
# What may be done to each kind of VM, and when another service has the say.

_START, _STOP, _REBOOT, _REDEPLOY = Action.START, Action.STOP, Action.REBOOT, Action.REDEPLOY


@dataclass(frozen=True, slots=True)
class _Restriction:
    why: str
    never: frozenset[Action] = frozenset()
    at_a_loss: frozenset[Action] = frozenset()
    owner: str = ""


def with_abilities(vm: Vm, set_evicted_at: float | None = None) -> Machine:
    """The machine must have its stop record. The time is of an eviction that may be its own."""
    limits = list(_restrictions(vm, set_evicted_at))
    possible = POWER_ACTIONS.difference(*(each.never for each in limits))
    can = possible.difference(*(each.at_a_loss for each in limits))
    return replace(
        vm.machine,
        can=can,
        can_at_a_loss=possible - can,
        why_not=", and ".join(each.why for each in limits),
        owner=next((each.owner for each in limits if each.owner), ""),
    )


def _restrictions(vm: Vm, set_evicted_at: float | None) -> Iterator[_Restriction]:
    if service := owner_of(vm.machine.tags):
        yield _Restriction(f"{service} manages it", POWER_ACTIONS, owner=service)
        return
    if vm.machine.ephemeral:
        yield _Restriction(
            "it has an ephemeral OS disk", frozenset({_START, _STOP}), frozenset({_REDEPLOY})
        )
    elif vm.deleted_on_eviction:
        # Nothing documents that such a VM survives giving up its host and finding no other.
        why = "its eviction policy is Delete, so leaving its host may cost it its disks"
        yield _Restriction(why, at_a_loss=frozenset({_STOP, _REDEPLOY}))
    if vm.scale_set is None:
        return
    owner = f"the scale set {plain(vm.scale_set.name)}"
    if vm.scale_set.repairs:
        why = f"{owner} repairs a member that fails its health check, as a stopped one does"
        yield _Restriction(why, frozenset({_STOP}), owner=owner)
    if vm.scale_set.restores_for and vm.machine.spot:
        # Until the log caught up, our own stop would look like an eviction, and not be ours to end.
        awaits = _awaits_restoring(vm, vm.scale_set.restores_for, set_evicted_at)
        never = {_STOP, _START} if awaits else {_STOP}
        yield _Restriction(
            f"{owner} restores evicted members itself", frozenset(never), owner=owner
        )


def _awaits_restoring(vm: Vm, timeout: float, set_evicted_at: float | None) -> bool:
    stop = vm.machine.stop
    if vm.machine.power not in (Power.STOPPING, Power.STOPPED) or vm.last_call_failed:
        return False  # an eviction fails no call, whereas a redeploy of ours may
    if stop is None or stop.logged_at is None:
        return set_evicted_at is None or time.time() < set_evicted_at + timeout
    return stop.cause is StopCause.EVICTED and time.time() < stop.logged_at + timeout

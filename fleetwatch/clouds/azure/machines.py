"""From Azure's description of a VM to ours."""

import re
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from fleetwatch.clouds.azure import refs
from fleetwatch.clouds.azure.arm import Json
from fleetwatch.clouds.azure.errors import is_lack_of_capacity
from fleetwatch.clouds.azure.sets import ScaleSet
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Machine, Power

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
class Status:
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

    def powered(self, status: Status | None) -> "Vm":
        if status is None:
            return self
        symptoms = (_STILL_BILLED,) if status.power is Power.HALTED else ()
        machine = replace(self.machine, power=status.power, symptoms=symptoms)
        return replace(
            self, machine=machine, called_at=status.called_at, hibernated=status.hibernated
        )


def set_ref_of(model: Json) -> str | None:
    flexible = (model["properties"].get("virtualMachineScaleSet") or {}).get("id", "")
    return refs.uniform_set_of(model["id"]) or flexible.lower() or None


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
        scope=refs.group_of(model["id"]),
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


def parse_status(instance_view: Json | None, *, direct: bool = False) -> Status | None:
    """None if the view holds no power state. A list may leave out even a running VM's."""
    power = parse_power(instance_view)
    if power is Power.RUNNING:
        return Status(power)
    statuses = _by_code(instance_view)
    calls = [code for code in statuses if code.startswith("provisioningstate/")]
    if power is None and direct and any(is_lack_of_capacity(it.split("/")[-1]) for it in calls):
        power = Power.STOPPED  # it found no host, so it cannot be running
    if power is None:
        return None
    ended = statuses[calls[0]].get("time") if calls else None
    called_at = datetime.fromisoformat(ended).timestamp() if ended else 0
    return Status(power, called_at, hibernated="hibernationstate/hibernated" in statuses)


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

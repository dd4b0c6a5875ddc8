"""Resources as Resource Manager writes them, with its inconsistencies."""

import json
import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from fleetwatch.lab.guests import SSH_USER
from fleetwatch.lab.model import ApiError, Cause, Power, ScaleSet, Vm

_KEPT_SECONDS = 3600

Json = dict[str, Any]

VIRTUAL_MACHINES = "Microsoft.Compute/virtualMachines"
NICS = "Microsoft.Network/networkInterfaces"
PUBLIC_IPS = "Microsoft.Network/publicIPAddresses"
NAME_SUFFIXES = {VIRTUAL_MACHINES: "", NICS: "-nic", PUBLIC_IPS: "-ip"}
SCALE_SETS = "Microsoft.Compute/virtualMachineScaleSets"
MEMBERS = f"{SCALE_SETS}/virtualMachines"
AUTOSCALE_SETTINGS = "Microsoft.Insights/autoscaleSettings"
_MEMBER_SUFFIXES = {
    VIRTUAL_MACHINES: "",
    NICS: "/networkInterfaces/nic",
    PUBLIC_IPS: "/networkInterfaces/nic/ipConfigurations/ipconfig1/publicIPAddresses/ip",
}

NO_CAPACITY = {
    "code": "AllocationFailed",
    "message": "Allocation failed. There is not enough capacity for this VM size in this region.",
}

_SIZES = {0: "Standard_D4s_v5", 1: "Standard_NV36ads_A10_v5"}
_LARGEST_SIZE = "Standard_NV72ads_A10_v5"
_POWER_STATES = {
    Power.STARTING: "starting",
    Power.RUNNING: "running",
    Power.STOPPING: "deallocating",
    Power.STOPPED: "deallocated",
    Power.HALTED: "stopped",
}


@dataclass(frozen=True, slots=True)
class Snapshot:
    """A machine, and what only Resource Manager knows of it."""

    vm: Vm
    busy: bool  # a call on the machine is in progress
    called_at: float  # when its last call ended
    windows: bool
    hibernated: bool
    shows_power: bool
    power_code: str | None  # in place of the usual one


class Snapshots:
    """Each machine as Resource Manager knew it at earlier times, for lists that lag."""

    def __init__(self) -> None:
        self._taken: defaultdict[Vm, deque[tuple[float, Snapshot]]] = defaultdict(deque)

    def keep(self, live: Snapshot) -> None:
        """Save a snapshot. A machine's oldest snapshot is also used for any earlier time."""
        now, taken = time.time(), self._taken[live.vm]
        copy = replace(live.vm, tags=dict(live.vm.tags))
        taken.append((now if taken else -math.inf, replace(live, vm=copy)))
        while len(taken) > 1 and taken[1][0] < now - _KEPT_SECONDS:
            taken[1] = -math.inf, taken[1][1]
            taken.popleft()

    def at(self, vm: Vm, moment: float) -> Snapshot:
        return next(snapshot for at, snapshot in reversed(self._taken[vm]) if at <= moment)


def timestamp(at: float) -> str:
    """Azure's timestamps have seven decimals, one more than Python writes."""
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S.%f}0Z"


def group_id(subscription: str, group: str) -> str:
    return f"/subscriptions/{subscription}/resourceGroups/{group}"


def set_id(owner: ScaleSet) -> str:
    return (
        f"{group_id(owner.subscription, owner.resource_group)}/providers/{SCALE_SETS}/{owner.name}"
    )


def resource_id(vm: Vm, kind: str = VIRTUAL_MACHINES, *, upper_group: bool = False) -> str:
    if vm.scale_set and vm.instance_id:
        return f"{set_id(vm.scale_set)}/virtualMachines/{vm.instance_id}{_MEMBER_SUFFIXES[kind]}"
    group = group_id(
        vm.subscription, vm.resource_group.upper() if upper_group else vm.resource_group
    )
    return f"{group}/providers/{kind}/{vm.name}{NAME_SUFFIXES[kind]}"


def scale_set(owner: ScaleSet) -> Json:
    priority = _spot(owner.delete_on_eviction or owner.ephemeral) if owner.spot else {}
    properties: Json = {
        "orchestrationMode": "Flexible" if owner.flexible else "Uniform",
        "virtualMachineProfile": {"osProfile": {"adminUsername": SSH_USER}, **priority},
    }
    if owner.restores_after is not None:
        properties["spotRestorePolicy"] = {"enabled": True, "restoreTimeout": "PT1H"}
    if owner.repairs:
        properties["automaticRepairsPolicy"] = {"enabled": True, "gracePeriod": "PT10M"}
    return {
        "name": owner.name,
        "id": set_id(owner),
        "type": SCALE_SETS,
        "tags": owner.tags,
        "sku": {"name": _SIZES.get(owner.gpus, _LARGEST_SIZE)},
        "properties": properties,
    }


def autoscale_setting(owner: ScaleSet) -> Json:
    group = group_id(owner.subscription, owner.resource_group)
    return {
        "name": owner.name,
        "id": f"{group}/providers/{AUTOSCALE_SETTINGS}/{owner.name}",
        "type": AUTOSCALE_SETTINGS,
        "properties": {"enabled": True, "targetResourceUri": set_id(owner), "profiles": []},
    }


def model(snapshot: Snapshot, *, upper_group: bool = False) -> Json:
    vm, os_type = snapshot.vm, "Windows" if snapshot.windows else "Linux"
    disk = f"{vm.name}_OsDisk_{vm.disk_serial}_{vm.id[:8]}"
    os_disk: Json = {"osType": os_type, "name": disk, "createOption": "FromImage"}
    if vm.ephemeral:
        os_disk["diffDiskSettings"] = {"option": "Local", "placement": "ResourceDisk"}
    nic = {"id": resource_id(vm, NICS), "properties": {"primary": True}}
    properties: Json = {
        "vmId": vm.id,
        "timeCreated": timestamp(vm.created_at),
        "hardwareProfile": {"vmSize": _SIZES.get(vm.gpus, _LARGEST_SIZE)},
        "storageProfile": {"osDisk": os_disk, "dataDisks": []},
        "osProfile": {"computerName": vm.name, "adminUsername": SSH_USER},
        "networkProfile": {"networkInterfaces": [nic]},
        "provisioningState": _provisioning_state(vm, snapshot.busy),
    }
    body = _resource(vm, VIRTUAL_MACHINES, properties, upper_group=upper_group)
    if vm.instance_id:  # a uniform set's member: its spot priority shows only on the set
        size = properties["hardwareProfile"].pop("vmSize")
        body |= {"type": MEMBERS, "instanceId": vm.instance_id, "sku": {"name": size}}
    elif vm.spot:
        properties |= _spot(not vm.survives_eviction)
    if vm.scale_set and vm.scale_set.flexible:
        properties["virtualMachineScaleSet"] = {"id": set_id(vm.scale_set)}
    return {**body, "tags": vm.tags} if vm.tags else body


def status_only(snapshot: Snapshot) -> Json:
    vm, view = snapshot.vm, instance_view(snapshot, in_list=True)
    return _resource(vm, VIRTUAL_MACHINES, {"vmId": vm.id, "instanceView": view})


def instance_view(snapshot: Snapshot, *, in_list: bool = False) -> Json:
    vm = snapshot.vm
    state = _provisioning_state(vm, snapshot.busy)
    provisioning = _status(f"ProvisioningState/{state.lower()}", f"Provisioning {state.lower()}")
    if state == "Failed":
        provisioning["code"] += f"/{NO_CAPACITY['code']}"
        provisioning |= {"level": "Error", "message": NO_CAPACITY["message"]}
    if not snapshot.busy:
        provisioning["time"] = timestamp(snapshot.called_at)
    statuses = [provisioning]
    if snapshot.hibernated:
        statuses.append(_status("HibernationState/Hibernated", "VM hibernated"))
    if snapshot.shows_power and not (in_list and "no_power_state" in vm.quirks):
        power = snapshot.power_code or _POWER_STATES[vm.power]
        statuses.append(_status(f"PowerState/{power}", f"VM {power}"))
    if vm.position % 2:  # neither the order nor the number of statuses is promised
        statuses = [*reversed(statuses), _status("OSState/specialized", "VM specialized")]
    return {"hyperVGeneration": "V2", "statuses": statuses}


def nic(vm: Vm) -> Json:
    configuration = {
        "name": "ipconfig1",
        "id": _ip_configuration_id(vm),
        "properties": {
            "primary": True,
            "privateIPAddress": vm.private_address,
            "privateIPAddressVersion": "IPv4",
            "privateIPAllocationMethod": "Dynamic",
            "publicIPAddress": {"id": resource_id(vm, PUBLIC_IPS)},
        },
    }
    properties = {
        "primary": True,
        "ipConfigurations": [configuration],
        "virtualMachine": {"id": resource_id(vm)},
    }
    return _resource(vm, NICS, properties)


def public_ip(vm: Vm) -> Json:
    properties: Json = {
        "publicIPAddressVersion": "IPv4",
        "publicIPAllocationMethod": "Dynamic",
        "ipConfiguration": {"id": _ip_configuration_id(vm)},
    }
    if vm.public_address:
        properties["ipAddress"] = vm.public_address
    return _resource(vm, PUBLIC_IPS, properties)


def render_error(error: ApiError) -> web.Response:
    body: Json = {"code": error.code, "message": error.message}
    if (error.status, error.code) == (429, "OperationNotAllowed"):
        detail = json.dumps({"operationGroup": "HighCostGet"})
        body["details"] = [{"code": "TooManyRequests", "message": detail}]
    return web.json_response({"error": body}, status=error.status)


def render_log_error(error: ApiError) -> web.Response:
    """The Activity Log's 400 errors have capitalized keys, and no "error" wrapper."""
    if error.status != 400:
        return render_error(error)
    return web.json_response({"Code": error.code, "Message": error.message}, status=error.status)


def _resource(vm: Vm, kind: str, properties: Json, *, upper_group: bool = False) -> Json:
    return {
        "name": vm.name + NAME_SUFFIXES[kind],
        "id": resource_id(vm, kind, upper_group=upper_group),
        "type": kind,
        "location": vm.region,
        "properties": properties,
    }


def _spot(deleted_on_eviction: bool) -> Json:
    return {
        "priority": "Spot",
        "evictionPolicy": "Delete" if deleted_on_eviction else "Deallocate",
        "billingProfile": {"maxPrice": -1.0},
    }


def _provisioning_state(vm: Vm, busy: bool) -> str:
    if busy:
        return "Deleting" if vm.doomed else "Updating"
    return "Failed" if vm.cause is Cause.NO_CAPACITY else "Succeeded"


def _status(code: str, display: str) -> Json:
    return {"code": code, "level": "Info", "displayStatus": display}


def _ip_configuration_id(vm: Vm) -> str:
    return f"{resource_id(vm, NICS)}/ipConfigurations/ipconfig1"

"""The subscriptions that a login can see, and the machines in one."""

import re
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from urllib.parse import quote

from fleetwatch.clouds.azure import client, machines
from fleetwatch.clouds.azure.client import NO_GROUP, REGISTER_HEALTH, UNREGISTERED, ArmClient, Json
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.http import PUBLIC_CLOUD
from fleetwatch.clouds.azure.listing import (
    AzureListing,
    DirectAddressReads,
    ResourceGroups,
    groups_of,
)
from fleetwatch.clouds.azure.machines import (
    AUTOSCALE,
    SCALE_SETS,
    VMS,
    ScaleSets,
    Vm,
    uniform_set_of,
    with_abilities,
)
from fleetwatch.clouds.azure.resource_health import HEALTH_STATUSES
from fleetwatch.clouds.calls import LISTING_SECONDS, SharedReads, cloud_timeout
from fleetwatch.clouds.protocol import CloudError, ReadWarnings, silence_sdk
from fleetwatch.clouds.provider import DiscoveredMachine, Right
from fleetwatch.model.machine import Action, Machine
from fleetwatch.util.aio import gather_or_cancel
from fleetwatch.util.text import plural

# PART azure.discovery

_USABLE = ("enabled", "warned", "pastdue")


@asynccontextmanager
async def temporary_client(fleet: AzureFleet) -> AsyncIterator[ArmClient]:
    silence_sdk("azure", "msal")
    async with cloud_timeout(LISTING_SECONDS, "Azure"):
        arm = ArmClient(fleet)
        try:
            yield arm
        finally:
            await arm.close()


async def read_arm_list(arm: ArmClient, fleet: AzureFleet, path: str, version: str) -> list[Json]:
    """One of Resource Manager's own lists, which watching never reads."""
    url = f"{fleet.endpoint_url or PUBLIC_CLOUD}{quote(path)}?api-version={version}"
    return [item async for item in arm.items(url, client.list_cost(path.rpartition("/")[2]))]


async def list_subscriptions(account: AzureFleet) -> dict[str, str]:
    """Their names, by id. The fleet's own subscription plays no part."""
    async with temporary_client(account) as arm:
        return {
            each["subscriptionId"]: each.get("displayName") or each["subscriptionId"]
            for each in await read_arm_list(arm, account, "/subscriptions", "2020-01-01")
            if each.get("state", "enabled").lower() in _USABLE
        }


async def discover(fleet: AzureFleet) -> list[DiscoveredMachine]:
    async with temporary_client(fleet) as arm, aclosing(SharedReads()) as reads:
        read_warnings = ReadWarnings()
        sets, groups = ScaleSets(arm, read_warnings), ResourceGroups(read_warnings)
        vms = await AzureListing(
            arm, reads, read_warnings, sets, groups, DirectAddressReads(), {}
        ).vms(fleet)
        users = await _users(arm, fleet, vms) if vms else {}
        return [
            DiscoveredMachine(
                with_abilities(vm),
                vm.scale_set.name if vm.scale_set else "",
                users.get(machines.uniform_set_of(vm.machine.ref) or vm.machine.ref.lower()),
            )
            for vm in vms
        ]


async def _users(arm: ArmClient, fleet: AzureFleet, vms: Sequence[Vm]) -> dict[str, str | None]:
    """By the id of a VM or of a uniform set, in lower case."""
    users: dict[str, str | None] = {}

    async def read(kind: str, group: str | None) -> None:
        with suppress(CloudError):  # it is only a guess
            async for model in arm.items(arm.url(arm.collection(kind, group)), client.VM_LIST_COST):
                profile = model["properties"].get("virtualMachineProfile") or model["properties"]
                users[model["id"].lower()] = (profile.get("osProfile") or {}).get("adminUsername")

    kinds = {
        machines.SCALE_SETS if machines.uniform_set_of(vm.machine.ref) else machines.VMS
        for vm in vms
    }
    await gather_or_cancel(read(kind, group) for kind in kinds for group in groups_of(fleet))
    return users


# PART azure.rights
# Whether Azure would let a fleet's calls through: by its roles, deny assignments and locks.

_AUTHORIZATION = "providers/Microsoft.Authorization"
_VERSIONS = {"permissions": "2022-04-01", "denyAssignments": "2022-04-01", "locks": "2016-09-01"}
_MEMBERS = f"{SCALE_SETS}/virtualMachines"
_VERBS = {
    Action.START: "start",
    Action.STOP: "deallocate",
    Action.REBOOT: "restart",
    Action.REDEPLOY: "redeploy",
}
_NO_HEALTH = "Azure's health checks go unread"
_OPTIONAL = {
    "Microsoft.Insights/eventtypes/values/read": "an eviction cannot be told from a person's stop",
    f"{HEALTH_STATUSES}/read": _NO_HEALTH,
    f"{AUTOSCALE}/read": "a set that autoscales is wrongly expected to restore evicted members",
    f"{SCALE_SETS}/read": "members of uniform scale sets are left out",
}
_ASSIGN = "assign the role in docs/azure-role.json on the resource group"
_LET_US_SEE = "to have it checked, also allow Microsoft.Authorization/*/read"


async def check_rights(
    fleet: AzureFleet, machines: Sequence[Machine], actions: Mapping[Action, Sequence[Machine]]
) -> list[Right]:
    """`actions` has the machines that each may be used on."""
    groups = sorted({*map(str.lower, fleet.resource_group), *(each.scope for each in machines)})
    scopes: Sequence[str | None] = [*groups] or [None]
    async with temporary_client(fleet) as arm:
        found = await gather_or_cancel(
            _in_scope(arm, fleet, group, _needed(fleet, group, machines, actions))
            for group in scopes
        )
        touched = {each.ref: each for some in actions.values() for each in some}
        locks = await _locks(arm, fleet, list(touched.values())) if touched else []
        health = await _health(arm, scopes[0])
    return [*(right for within in found for right in within), *locks, *health]


def allows(permission: Json, action: str) -> bool:
    """A role's notActions take away from its own actions only, never from another role's."""

    def among(patterns: Iterable[str] | None) -> bool:
        shapes = (".*".join(map(re.escape, each.split("*"))) for each in patterns or ())
        return any(re.fullmatch(shape, action, re.IGNORECASE) for shape in shapes)

    return among(permission.get("actions")) and not among(permission.get("notActions"))


def _needed(
    fleet: AzureFleet,
    group: str | None,
    machines: Sequence[Machine],
    actions: Mapping[Action, Sequence[Machine]],
) -> list[str]:
    def kinds(some: Sequence[Machine]) -> set[str]:
        here = (each.ref for each in some if each.scope == group)
        return {_MEMBERS if uniform_set_of(ref) else VMS for ref in here}

    is_public = fleet.ssh.address == "public"
    reads = [VMS]
    if VMS in (kinds(machines) or {VMS}):
        reads += [f"{VMS}/instanceView", "Microsoft.Network/networkInterfaces"]
        reads += ["Microsoft.Network/publicIPAddresses"] * is_public
    if _MEMBERS in kinds(machines):
        nics = f"{_MEMBERS}/networkInterfaces"
        reads += [
            _MEMBERS,
            f"{_MEMBERS}/instanceView",
            nics,
            f"{SCALE_SETS}/networkInterfaces",
        ]
        if is_public:
            reads += [
                f"{SCALE_SETS}/publicIPAddresses",
                f"{nics}/ipConfigurations/publicIPAddresses",
            ]
    writes = [
        f"{kind}/{verb}/action"
        for action, verb in _VERBS.items()
        for kind in sorted(kinds(actions.get(action, ())))
    ]
    reads += ["Microsoft.Compute/locations/operations"] * bool(writes)
    here = (machine for machine in machines if machine.scope == group)
    has_sets = any(uniform_set_of(it.ref) or "scale set" in it.owner for it in here)
    optional = [name for name in _OPTIONAL if has_sets or not name.startswith(AUTOSCALE)]
    return [*(f"{each}/read" for each in reads), *optional, *writes]


async def _in_scope(
    arm: ArmClient, fleet: AzureFleet, group: str | None, needed: Sequence[str]
) -> list[Right]:
    where = f"on {group or 'the subscription'}"
    try:
        roles = await _read(arm, fleet, group, "permissions")
    except CloudError as problem:
        if problem.failure.code == NO_GROUP:
            hint = "correct the fleet's resource_group; if the group was deleted, take it out"
            return [Right("every read", False, f"{where}, which does not exist", hint)]
        why = f"Azure will not list our roles {where} ({problem.failure.code})"
        return [Right(name, None, why, _LET_US_SEE) for name in needed]
    found, denials = [], []
    try:
        denials = await _read(arm, fleet, group, "denyAssignments")
    except CloudError as problem:
        why = f"they cannot be read {where} ({problem.failure.code})"
        found.append(Right("deny assignments", None, why, _LET_US_SEE))
    denied = [each for denial in denials for each in denial["properties"].get("permissions", ())]
    for name in needed:
        granting = [role for role in roles if allows(role, name)]
        if not granting:
            found.append(Right(name, False, where, _ASSIGN, _OPTIONAL.get(name, "")))
        elif all(role.get("condition") for role in granting):
            found.append(Right(name, None, f"the role {where} has a condition"))
        elif any(allows(each, name) for each in denied):
            # Whom it binds turns on the groups that we are in, which Resource Manager never says.
            found.append(Right(name, None, f"a deny assignment {where} may overrule the role"))
        else:
            found.append(Right(name, True))
    return found


async def _health(arm: ArmClient, group: str | None) -> list[Right]:
    """No role opens Resource Health until its provider is registered."""
    try:
        await arm.read(
            arm.url(arm.collection(HEALTH_STATUSES, group)), client.list_cost(HEALTH_STATUSES)
        )
    except CloudError as problem:
        if problem.failure.code == UNREGISTERED:
            where = "in a subscription that has not registered it"
            return [Right("Resource Health", False, where, REGISTER_HEALTH, _NO_HEALTH)]
    return []


async def _locks(arm: ArmClient, fleet: AzureFleet, machines: Sequence[Machine]) -> list[Right]:
    """A read-only lock refuses every action, whatever the roles allow."""
    found, locks = [], []
    try:
        locks = await _read(arm, fleet, None, "locks")
    except CloudError as problem:
        why = f"the subscription's cannot be read ({problem.failure.code})"
        found.append(Right("resource locks", None, why, _LET_US_SEE))
        for group in {machine.scope for machine in machines}:
            with suppress(CloudError):
                locks += await _read(arm, fleet, group, "locks")
    for lock in locks:
        scope = lock["id"].lower().rpartition(f"/{_AUTHORIZATION}/".lower())[0]
        held = sum(f"{each.ref.lower()}/".startswith(f"{scope}/") for each in machines)
        if held and lock["properties"].get("level", "").lower() == "readonly":
            where = f"on {plural(held, 'machine')} under the read-only lock {lock['name']}"
            hint = "remove the lock, or make it CanNotDelete; `az lock list` shows it"
            found.append(Right("every action", False, where, hint))
    return found


async def _read(arm: ArmClient, fleet: AzureFleet, group: str | None, kind: str) -> list[Json]:
    within = f"/resourceGroups/{group}" if group else ""
    path = f"/subscriptions/{fleet.subscription}{within}/{_AUTHORIZATION}/{kind}"
    return await read_arm_list(arm, fleet, path, _VERSIONS[kind])

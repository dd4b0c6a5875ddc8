"""Azure reads for `init` and `doctor`: finding subscriptions and VMs, and checking rights."""

import re
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from urllib.parse import quote

from fleetwatch.clouds.azure.client import (
    ACTION_VERBS,
    ASSIGN_ROLE,
    NO_GROUP,
    REGISTER_HEALTH,
    UNREGISTERED,
    VM_LIST_COST,
    ArmClient,
    Json,
    list_cost,
)
from fleetwatch.clouds.azure.console import CONSOLE_VERB
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.http import PUBLIC_CLOUD
from fleetwatch.clouds.azure.listing import (
    AUTOSCALE,
    AzureListing,
    DirectAddressReads,
    ResourceGroups,
    ScaleSets,
    groups_of,
)
from fleetwatch.clouds.azure.machines import (
    SCALE_SETS,
    VMS,
    Vm,
    is_managed_by_its_set,
    uniform_set_of,
    with_abilities,
)
from fleetwatch.clouds.azure.resource_health import HEALTH_STATUSES
from fleetwatch.clouds.calls import LISTING_SECONDS, SharedReads, cloud_timeout
from fleetwatch.clouds.protocol import CloudError, ReadWarnings, silence_sdk
from fleetwatch.clouds.provider import NO_CONSOLE, DiscoveredMachine, MachinesByAction, Right
from fleetwatch.model.machine import Machine
from fleetwatch.util.aio import gather_or_cancel
from fleetwatch.util.text import plural

_USABLE_STATES = ("enabled", "warned", "pastdue")

_AUTHORIZATION = "providers/Microsoft.Authorization"
_VERSIONS = {"permissions": "2022-04-01", "denyAssignments": "2022-04-01", "locks": "2016-09-01"}
_MEMBERS = f"{SCALE_SETS}/virtualMachines"
_NO_HEALTH = "Azure's health checks go unread"
# The rights that fleetwatch can do without, and what is lost.
_OPTIONAL = {
    "Microsoft.Insights/eventtypes/values/read": "an eviction cannot be told from a person's stop",
    f"{HEALTH_STATUSES}/read": _NO_HEALTH,
    f"{AUTOSCALE}/read": "a set that autoscales is wrongly expected to restore evicted members",
    f"{SCALE_SETS}/read": "members of uniform scale sets are left out",
}
_CONSOLE_RIGHTS = {kind: f"{kind}/{CONSOLE_VERB}/action" for kind in (VMS, _MEMBERS)}
_LOST_WITHOUT = _OPTIONAL | dict.fromkeys(_CONSOLE_RIGHTS.values(), NO_CONSOLE)
_HINT_TO_CHECK = "to have it checked, also allow Microsoft.Authorization/*/read"


async def list_subscriptions(account: AzureFleet) -> dict[str, str]:
    """The names of the usable subscriptions, by id. `account.subscription` is ignored."""
    async with _temporary_client(account) as arm:
        found = await _read_list(arm, account, "/subscriptions", "2020-01-01")
        return {
            body["subscriptionId"]: body.get("displayName") or body["subscriptionId"]
            for body in found
            if body.get("state", "enabled").lower() in _USABLE_STATES
        }


async def discover(fleet: AzureFleet) -> list[DiscoveredMachine]:
    """Every VM that the fleet selects, with its scale set and its SSH user."""
    async with _temporary_client(fleet) as arm, aclosing(SharedReads()) as reads:
        read_warnings = ReadWarnings()
        sets, groups = ScaleSets(arm, read_warnings), ResourceGroups(read_warnings)
        listing = AzureListing(arm, reads, read_warnings, sets, groups, DirectAddressReads(), {})
        vms = await listing.vms(fleet)
        users = await _ssh_users(arm, fleet, vms) if vms else {}
        return [
            DiscoveredMachine(
                with_abilities(vm),
                vm.scale_set.name if vm.scale_set else "",
                users.get(uniform_set_of(vm.machine.ref) or vm.machine.ref.lower()),
            )
            for vm in vms
        ]


async def _ssh_users(arm: ArmClient, fleet: AzureFleet, vms: Sequence[Vm]) -> dict[str, str | None]:
    """Admin user names, by the lower-case id of a VM or a uniform set."""
    users: dict[str, str | None] = {}

    async def read(kind: str, group: str | None) -> None:
        with suppress(CloudError):  # it is only a guess
            async for model in arm.items(arm.url(arm.collection(kind, group)), VM_LIST_COST):
                profile = model["properties"].get("virtualMachineProfile") or model["properties"]
                users[model["id"].lower()] = (profile.get("osProfile") or {}).get("adminUsername")

    kinds = {SCALE_SETS if uniform_set_of(vm.machine.ref) else VMS for vm in vms}
    await gather_or_cancel(read(kind, group) for kind in kinds for group in groups_of(fleet))
    return users


async def check_rights(
    fleet: AzureFleet, machines: Sequence[Machine], actions: MachinesByAction
) -> list[Right]:
    """Check whether Azure's roles, deny assignments and locks would allow the fleet's calls."""
    groups = sorted(
        {*map(str.lower, fleet.resource_group), *(machine.scope for machine in machines)}
    )
    scopes: Sequence[str | None] = [*groups] or [None]
    async with _temporary_client(fleet) as arm:
        found = await gather_or_cancel(
            _check_roles(arm, fleet, group, _needed_rights(fleet, group, machines, actions))
            for group in scopes
        )
        touched = {machine.ref: machine for some in actions.values() for machine in some}
        locks = await _check_locks(arm, fleet, list(touched.values())) if touched else []
        health = await _check_health(arm, scopes[0])
    return [*(right for within in found for right in within), *locks, *health]


def _needed_rights(
    fleet: AzureFleet,
    group: str | None,
    machines: Sequence[Machine],
    actions: MachinesByAction,
) -> list[str]:
    """The operations that the fleet needs in one resource group, by their names in a role."""

    def kinds(some: Sequence[Machine]) -> set[str]:
        here = (machine.ref for machine in some if machine.scope == group)
        return {_MEMBERS if uniform_set_of(ref) else VMS for ref in here}

    is_public = fleet.ssh.address == "public"
    reads = [VMS]
    if VMS in (kinds(machines) or {VMS}):
        reads += [f"{VMS}/instanceView", "Microsoft.Network/networkInterfaces"]
        if is_public:
            reads.append("Microsoft.Network/publicIPAddresses")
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
        for action, verb in ACTION_VERBS.items()
        for kind in sorted(kinds(actions.get(action, ())))
    ]
    if writes:
        reads.append("Microsoft.Compute/locations/operations")
    here = (machine for machine in machines if machine.scope == group)
    has_sets = any(
        uniform_set_of(machine.ref) or is_managed_by_its_set(machine) for machine in here
    )
    optional = [name for name in _OPTIONAL if has_sets or not name.startswith(AUTOSCALE)]
    optional += [_CONSOLE_RIGHTS[kind] for kind in sorted(kinds(machines))]
    return [*(f"{read}/read" for read in reads), *optional, *writes]


async def _check_roles(
    arm: ArmClient, fleet: AzureFleet, group: str | None, needed: Sequence[str]
) -> list[Right]:
    where = f"on {group or 'the subscription'}"
    try:
        roles = await _read_authorization(arm, fleet, group, "permissions")
    except CloudError as error:
        if error.failure.code == NO_GROUP:
            hint = "correct the fleet's resource_group; if the group was deleted, take it out"
            return [Right("every read", False, f"{where}, which does not exist", hint)]
        why = f"Azure will not list this login's roles {where} ({error.failure.code})"
        return [Right(name, None, why, _HINT_TO_CHECK) for name in needed]
    found, denials = [], []
    try:
        denials = await _read_authorization(arm, fleet, group, "denyAssignments")
    except CloudError as error:
        why = f"they cannot be read {where} ({error.failure.code})"
        found.append(Right("deny assignments", None, why, _HINT_TO_CHECK))
    denied = [rule for denial in denials for rule in denial["properties"].get("permissions", ())]
    for name in needed:
        granting = [role for role in roles if _allows(role, name)]
        if not granting:
            found.append(Right(name, False, where, ASSIGN_ROLE, _LOST_WITHOUT.get(name, "")))
        elif all(role.get("condition") for role in granting):
            found.append(Right(name, None, f"the role {where} has a condition"))
        elif any(_allows(rule, name) for rule in denied):
            # Whether it applies to us depends on our groups, which Resource Manager never says.
            found.append(Right(name, None, f"a deny assignment {where} may overrule the role"))
        else:
            found.append(Right(name, True))
    return found


def _allows(permission: Json, action: str) -> bool:
    """A role's notActions take away from its own actions only, never from another role's."""

    def among(patterns: Iterable[str] | None) -> bool:
        shapes = (".*".join(map(re.escape, pattern.split("*"))) for pattern in patterns or ())
        return any(re.fullmatch(shape, action, re.IGNORECASE) for shape in shapes)

    return among(permission.get("actions")) and not among(permission.get("notActions"))


async def _check_health(arm: ArmClient, group: str | None) -> list[Right]:
    """Resource Health cannot be read with any role until its provider is registered."""
    try:
        await arm.read(arm.url(arm.collection(HEALTH_STATUSES, group)), list_cost(HEALTH_STATUSES))
    except CloudError as error:
        if error.failure.code == UNREGISTERED:
            where = "in a subscription that has not registered it"
            return [Right("Resource Health", False, where, REGISTER_HEALTH, _NO_HEALTH)]
    return []


async def _check_locks(
    arm: ArmClient, fleet: AzureFleet, machines: Sequence[Machine]
) -> list[Right]:
    """A read-only lock refuses every action, whatever the roles allow."""
    found, locks = [], []
    try:
        locks = await _read_authorization(arm, fleet, None, "locks")
    except CloudError as error:
        why = f"the subscription's cannot be read ({error.failure.code})"
        found.append(Right("resource locks", None, why, _HINT_TO_CHECK))
        for group in {machine.scope for machine in machines}:
            with suppress(CloudError):
                locks += await _read_authorization(arm, fleet, group, "locks")
    for lock in locks:
        scope = lock["id"].lower().rpartition(f"/{_AUTHORIZATION}/".lower())[0]
        held = sum(f"{machine.ref.lower()}/".startswith(f"{scope}/") for machine in machines)
        if held and lock["properties"].get("level", "").lower() == "readonly":
            where = f"on {plural(held, 'machine')} under the read-only lock {lock['name']}"
            hint = "remove the lock, or make it CanNotDelete; `az lock list` shows it"
            found.append(Right("every action", False, where, hint))
    return found


async def _read_authorization(
    arm: ArmClient, fleet: AzureFleet, group: str | None, kind: str
) -> list[Json]:
    within = f"/resourceGroups/{group}" if group else ""
    path = f"/subscriptions/{fleet.subscription}{within}/{_AUTHORIZATION}/{kind}"
    return await _read_list(arm, fleet, path, _VERSIONS[kind])


@asynccontextmanager
async def _temporary_client(fleet: AzureFleet) -> AsyncIterator[ArmClient]:
    silence_sdk("azure", "msal")
    async with cloud_timeout(LISTING_SECONDS, "Azure"):
        arm = ArmClient(fleet)
        try:
            yield arm
        finally:
            await arm.close()


async def _read_list(arm: ArmClient, fleet: AzureFleet, path: str, version: str) -> list[Json]:
    """Read one of Resource Manager's own lists. Only `init` and `doctor` need these."""
    url = f"{fleet.endpoint_url or PUBLIC_CLOUD}{quote(path)}?api-version={version}"
    return [item async for item in arm.items(url, list_cost(path.rpartition("/")[2]))]

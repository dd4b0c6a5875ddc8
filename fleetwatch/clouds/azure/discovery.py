"""The subscriptions that a login can see, and the machines in one."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from urllib.parse import quote

from fleetwatch.clouds.azure import client, machines
from fleetwatch.clouds.azure.client import ArmClient, Json
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.http import PUBLIC_CLOUD
from fleetwatch.clouds.azure.listing import (
    AzureListing,
    DirectAddressReads,
    ResourceGroups,
    groups_of,
)
from fleetwatch.clouds.azure.machines import ScaleSets, Vm, with_abilities
from fleetwatch.clouds.calls import LISTING_SECONDS, SharedReads, cloud_timeout
from fleetwatch.clouds.discovery import DiscoveredMachine
from fleetwatch.clouds.protocol import CloudError, ReadWarnings, silence_sdk
from fleetwatch.util.aio import gather_or_cancel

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

"""The subscriptions that a login can see, and the machines in one."""

from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from urllib.parse import quote

from fleetwatch.clouds.azure import rates, refs
from fleetwatch.clouds.azure.abilities import with_abilities
from fleetwatch.clouds.azure.addresses import DirectReads
from fleetwatch.clouds.azure.arm import Arm, Json
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.groups import Groups, groups_of
from fleetwatch.clouds.azure.login import PUBLIC_CLOUD
from fleetwatch.clouds.azure.machines import Vm
from fleetwatch.clouds.azure.sets import ScaleSets
from fleetwatch.clouds.azure.survey import Survey
from fleetwatch.clouds.calls import LISTING_SECONDS, SharedReads, limited
from fleetwatch.clouds.discovery import Found
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import Notices, silence
from fleetwatch.util.aio import together

_USABLE = ("enabled", "warned", "pastdue")


@asynccontextmanager
async def asking(fleet: AzureFleet) -> AsyncIterator[Arm]:
    silence("azure", "msal")
    async with limited(LISTING_SECONDS, "Azure"):
        arm = Arm(fleet)
        try:
            yield arm
        finally:
            await arm.close()


async def listed(arm: Arm, fleet: AzureFleet, path: str, version: str) -> list[Json]:
    """One of Resource Manager's own lists, which watching never reads."""
    url = f"{fleet.endpoint_url or PUBLIC_CLOUD}{quote(path)}?api-version={version}"
    return [item async for item in arm.items(url, rates.other_list(path.rpartition("/")[2]))]


async def subscriptions(account: AzureFleet) -> dict[str, str]:
    """Their names, by id. The fleet's own subscription plays no part."""
    async with asking(account) as arm:
        return {
            each["subscriptionId"]: each.get("displayName") or each["subscriptionId"]
            for each in await listed(arm, account, "/subscriptions", "2020-01-01")
            if each.get("state", "enabled").lower() in _USABLE
        }


async def discover(fleet: AzureFleet) -> list[Found]:
    async with asking(fleet) as arm, aclosing(SharedReads()) as reads:
        notices = Notices()
        sets, groups = ScaleSets(arm, notices), Groups(notices)
        vms = await Survey(arm, reads, notices, sets, groups, DirectReads(), {}).vms(fleet)
        users = await _users(arm, fleet, vms) if vms else {}
        return [
            Found(
                with_abilities(vm),
                vm.scale_set.name if vm.scale_set else "",
                users.get(refs.uniform_set_of(vm.machine.ref) or vm.machine.ref.lower()),
            )
            for vm in vms
        ]


async def _users(arm: Arm, fleet: AzureFleet, vms: Sequence[Vm]) -> dict[str, str | None]:
    """By the id of a VM or of a uniform set, in lower case."""
    users: dict[str, str | None] = {}

    async def read(kind: str, group: str | None) -> None:
        with suppress(CloudError):  # it is only a guess
            async for model in arm.items(arm.url(arm.collection(kind, group)), rates.VM_LIST):
                profile = model["properties"].get("virtualMachineProfile") or model["properties"]
                users[model["id"].lower()] = (profile.get("osProfile") or {}).get("adminUsername")

    kinds = {refs.SCALE_SETS if refs.uniform_set_of(vm.machine.ref) else refs.VMS for vm in vms}
    await together(read(kind, group) for kind in kinds for group in groups_of(fleet))
    return users

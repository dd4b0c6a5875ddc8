"""Azure as a provider."""

import glob
import os
from collections.abc import Iterator, Sequence

from fleetwatch.clouds.azure.fleet import AzureFleet, why_not_evict
from fleetwatch.clouds.protocol import Cloud, CloudError, silence_sdk
from fleetwatch.clouds.provider import (
    AskUser,
    CredentialSource,
    DiscoveredMachine,
    Discovery,
    DrillWatcher,
    FleetKeys,
    InitOption,
    MachineGroup,
    MachinesByAction,
    OptionError,
    Place,
    Provider,
    Right,
    first_set_variable,
    selectors_for,
    split_by,
    text_if_readable,
    trial_fleet,
)
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.machine import Machine
from fleetwatch.util.text import did_you_mean, plain

_CREDENTIAL_VARIABLES = (
    "AZURE_CLIENT_SECRET",
    "AZURE_CLIENT_CERTIFICATE_PATH",
    "AZURE_FEDERATED_TOKEN_FILE",
)

TENANT = InitOption(
    "--tenant", "tenant", "ID", "The Azure tenant. Default: that of your login.", is_shared=True
)
AUTHORITY = InitOption(
    "--authority", "authority", "URL", "Where to sign in to Azure.", is_shared=True
)


class AzureDiscovery(Discovery):
    """Looks in each subscription, and groups by resource group and scale set."""

    options = (
        InitOption(
            "--subscription",
            "subscription",
            "ID",
            "Azure, by id or name. Default: all that you can see.",
            repeats=True,
            picks_place=True,
        ),
        InitOption(
            "--resource-group",
            "resource_group",
            "NAME",
            "Azure. Default: all.",
            repeats=True,
            picks_place=True,
        ),
        TENANT,
        AUTHORITY,
    )
    login_commands = ("az login",)
    first_keys = ("subscription", "resource_group")
    selector_keys = AzureFleet.selectors

    def is_signed_in(self) -> bool:
        return find_credentials() is not None

    async def places(self, keys: FleetKeys, ask: AskUser) -> list[Place]:
        from fleetwatch.clouds.azure.setup import list_subscriptions

        account = trial_fleet(AzureFleet, keys | {"subscription": "any", "all": True})
        names = await list_subscriptions(account)
        ids = {word.lower(): id_ for id_, name in names.items() for word in (name, id_)}
        for typed in keys.get("subscription", ()):
            if typed.lower() not in ids:
                hint = did_you_mean(typed, ids) or "; `az account list -o table` shows those it can"
                raise OptionError(plain(f"this login cannot see the subscription {typed}{hint}"))
        wanted = {ids[typed.lower()] for typed in keys.get("subscription", ())} or names
        if not wanted:
            problem = "this login sees no subscription; assign it a role"
            return [Place("Azure", keys, problem=problem)]
        return [
            Place(f"subscription {name}", keys | {"subscription": id_})
            for id_, name in names.items()
            if id_ in wanted
        ]

    async def find(self, keys: FleetKeys) -> list[DiscoveredMachine]:
        from fleetwatch.clouds.azure.setup import discover

        # Public addresses are read only for a fleet that would dial them.
        everything = keys | {"all": True, "ssh": {"address": "public"}}
        return await discover(trial_fleet(AzureFleet, everything))

    async def read(self, place: Place, *, is_only_place: bool) -> list[Place]:
        """Read each named resource group separately, since most subscriptions will not have it."""
        groups = dict.fromkeys(map(str.lower, place.keys.get("resource_group", ())))
        found: list[DiscoveredMachine] = []
        unread: list[Place] = []
        for keys in [place.keys | {"resource_group": group} for group in groups] or [place.keys]:
            try:
                found += await self.find(keys)
            except CloudError as error:
                if is_only_place or error.failure.code != "ResourceGroupNotFound":
                    unread.append(Place(place.title, keys, problem=_problem(error.failure, keys)))
        # A fleet that named a group which this subscription lacks could never be listed.
        existing = sorted({vm.machine.scope for vm in found})
        keys = place.keys | {"resource_group": existing} if groups else place.keys
        if unread and not found:
            return unread
        return [*unread, Place(place.title, keys, found)]

    def groups(self, place: Place) -> Iterator[MachineGroup]:
        for in_group in split_by(place.found, lambda vm: vm.machine.scope):
            resource_group = in_group[0].machine.scope
            parts = split_by(in_group, lambda vm: vm.group)
            for vms in parts:
                selectors: list[FleetKeys]
                if scale_set := vms[0].group:
                    by_set = {"names": [f"{glob.escape(scale_set)}_*"]}
                    selectors = [by_set, *selectors_for(vms)]
                else:
                    selectors = [{}] if len(parts) == 1 else [*selectors_for(vms)]
                yield MachineGroup(
                    scale_set or resource_group,
                    vms,
                    [{"resource_group": resource_group} | selector for selector in selectors],
                )


class AzureProvider(Provider[AzureFleet]):
    """Azure VMs and scale sets."""

    name = "azure"
    title = "Azure"
    variable_prefixes = ("AZURE_",)
    fleet_class = AzureFleet
    discovery = AzureDiscovery()
    public_keys = frozenset(
        {"code", "level", "displayStatus", "status", "type", "location", "provisioningState"}
        | {"vmSize", "priority", "evictionPolicy", "osType", "orchestrationMode", "createOption"}
        | {
            "value",
            "localizedValue",
            "title",
            "details",
            "summary",
            "cause",
            "context",
            "reasonType",
        }
        | {"availabilityState", "currentHealthStatus", "previousHealthStatus"}
    )

    def connect(self, fleet: AzureFleet, runner: object = None) -> Cloud:
        from fleetwatch.clouds.azure.cloud import AzureCloud

        silence_sdk("azure", "msal")
        return AzureCloud(fleet)

    def credential_source(self, fleet: AzureFleet) -> CredentialSource | None:
        return find_credentials()

    async def credential_used(self, fleet: AzureFleet) -> str:
        from fleetwatch.clouds.azure.client import ArmClient
        from fleetwatch.clouds.azure.http import credential_used

        return await credential_used(ArmClient(fleet).login)

    async def rights(
        self, fleet: AzureFleet, machines: Sequence[Machine], actions: MachinesByAction
    ) -> list[Right]:
        from fleetwatch.clouds.azure.setup import check_rights

        return await check_rights(fleet, machines, actions)

    def why_not_evict(self, machine: Machine) -> str:
        return why_not_evict(machine)

    def drill_watcher(self, fleet: AzureFleet, machine: Machine, *, evicts: bool) -> DrillWatcher:
        from fleetwatch.clouds.azure.drill import AzureDrillWatcher

        return AzureDrillWatcher(fleet, machine, evicts=evicts)

    async def move_cost(self, fleet: AzureFleet, machines: Sequence[Machine]) -> str:
        return (
            "wipes the temporary disk (/mnt or /mnt/resource) and local NVMe disks, and may change "
            "dynamic addresses. The machine may then wait long for capacity"
        )


def find_credentials() -> CredentialSource | None:
    """Where Azure's SDK will find credentials."""
    if variable := first_set_variable(_CREDENTIAL_VARIABLES):
        return CredentialSource("the AZURE_* variables", variable)
    folder = os.environ.get("AZURE_CONFIG_DIR") or "~/.azure"
    # `az logout` keeps the file, with an empty list of subscriptions.
    if '"id"' in text_if_readable(f"{folder}/azureProfile.json"):
        return CredentialSource("your `az login`", expires=True)
    return None


def _problem(failure: CloudFailure, keys: FleetKeys) -> str:
    if failure.kind is ErrorKind.DENIED and "resource_group" not in keys:
        return f"{failure.message}, and name it with --resource-group"
    return failure.message


AZURE = AzureProvider()

"""Azure Batch as a provider."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from fleetwatch.clouds.azure import provider
from fleetwatch.clouds.azure.provider import AUTHORITY
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.protocol import Cloud, silence_sdk
from fleetwatch.clouds.provider import (
    AskUser,
    CredentialSource,
    DiscoveredMachine,
    Discovery,
    FleetKeys,
    InitOption,
    MachineGroup,
    MachinesByAction,
    Place,
    Provider,
    Right,
    SdkExtra,
    trial_fleet,
)
from fleetwatch.model.machine import Machine


class BatchDiscovery(Discovery):
    """Makes one fleet of the whole account, since its pools come and go."""

    options = (
        InitOption(
            "--account-url", "account_url", "URL", "An Azure Batch account.", is_required=True
        ),
        AUTHORITY,
    )
    suggests_all = True

    async def places(self, keys: FleetKeys, ask: AskUser) -> list[Place]:
        return [Place(keys["account_url"], keys | {"all": True})]

    async def find(self, keys: FleetKeys) -> list[DiscoveredMachine]:
        return [
            DiscoveredMachine(node) for node in await BATCH.list_once(trial_fleet(BatchFleet, keys))
        ]

    def groups(self, place: Place) -> list[MachineGroup]:
        account_name = (urlsplit(place.title).hostname or "").partition(".")[0]
        return [MachineGroup(account_name, place.found)]


class BatchProvider(Provider[BatchFleet]):
    name = "azure-batch"
    title = "Batch"
    fleet_class = BatchFleet
    discovery = BatchDiscovery()
    extra = SdkExtra("batch", package="azure-batch", module="azure.batch")

    def connect(self, fleet: BatchFleet, runner: object = None) -> Cloud:
        from fleetwatch.clouds.batch.cloud import BatchCloud

        silence_sdk("azure", "msal")
        return BatchCloud(fleet)

    def credential_source(self, fleet: BatchFleet) -> CredentialSource | None:
        return provider.find_credentials()

    async def rights(
        self, fleet: BatchFleet, machines: Sequence[Machine], actions: MachinesByAction
    ) -> list[Right]:
        from fleetwatch.clouds.batch.cloud import check_rights

        return await check_rights(fleet)


BATCH = BatchProvider()

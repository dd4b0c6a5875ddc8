"""Azure Batch as a provider."""

import time
from collections.abc import Sequence
from urllib.parse import urlsplit

from fleetwatch.clouds.azure.provider import AUTHORITY, TENANT, find_credentials
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.protocol import Cloud, CloudError, SupportsTasks, silence_sdk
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
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Machine


class BatchDiscovery(Discovery):
    """Makes one fleet of the whole account, since its pools come and go."""

    options = (
        InitOption(
            "--account-url", "account_url", "URL", "An Azure Batch account.", is_required=True
        ),
        TENANT,
        AUTHORITY,
    )
    suggests_all = True

    async def places(self, keys: FleetKeys, ask: AskUser) -> list[Place]:
        return [Place(keys["account_url"], keys | {"all": True})]

    async def find(self, keys: FleetKeys) -> list[DiscoveredMachine]:
        nodes = await BATCH.list_once(trial_fleet(BatchFleet, keys))
        return [DiscoveredMachine(node) for node in nodes]

    def groups(self, place: Place) -> list[MachineGroup]:
        account_name = (urlsplit(place.title).hostname or "").partition(".")[0]
        return [MachineGroup(account_name, place.found)]


class BatchProvider(Provider[BatchFleet]):
    """Azure Batch, whose nodes are watched but never repaired."""

    name = "azure-batch"
    title = "Batch"
    variable_prefixes = ("AZURE_",)
    fleet_class = BatchFleet
    discovery = BatchDiscovery()
    extra = SdkExtra("batch", package="azure-batch", module="azure.batch")

    def connect(self, fleet: BatchFleet, runner: object = None) -> Cloud:
        from fleetwatch.clouds.batch.cloud import BatchCloud

        silence_sdk("azure", "msal")
        return BatchCloud(fleet)

    def credential_source(self, fleet: BatchFleet) -> CredentialSource | None:
        return find_credentials()

    async def credential_used(self, fleet: BatchFleet) -> str:
        from fleetwatch.clouds.azure.http import credential_used
        from fleetwatch.clouds.batch.client import batch_login

        return await credential_used(batch_login(fleet))

    async def rights(
        self, fleet: BatchFleet, machines: Sequence[Machine], actions: MachinesByAction
    ) -> list[Right]:
        """Batch is only ever read, so try the one read that a listing does not make."""
        name, cloud = "reading jobs and their tasks", self.connect(fleet)
        assert isinstance(cloud, SupportsTasks)
        try:
            await cloud.tasks(fleet, since=time.time())
        except CloudError as error:
            if error.failure.kind is not ErrorKind.DENIED:
                raise
            hint = "assign the role Azure Batch Account Reader"
            return [Right(name, False, "in the account", hint)]
        finally:
            await cloud.close()
        return [Right(name, True)]


BATCH = BatchProvider()

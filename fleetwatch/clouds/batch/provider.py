"""Azure Batch as a provider."""

from collections.abc import Sequence
from urllib.parse import urlsplit

from fleetwatch.clouds.azure import credentials
from fleetwatch.clouds.azure.provider import AUTHORITY
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.credentials import CredentialSource
from fleetwatch.clouds.discovery import (
    Ask,
    Discovery,
    Found,
    Group,
    InitOption,
    Keys,
    Place,
    trial_fleet,
)
from fleetwatch.clouds.protocol import Cloud
from fleetwatch.clouds.provider import Actions, Extra, Provider, Right
from fleetwatch.clouds.reporting import silence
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

    async def places(self, keys: Keys, ask: Ask) -> list[Place]:
        return [Place(keys["account_url"], keys | {"all": True})]

    async def find(self, keys: Keys) -> list[Found]:
        return [Found(node) for node in await BATCH.list_once(trial_fleet(BatchFleet, keys))]

    def groups(self, place: Place) -> list[Group]:
        account_name = (urlsplit(place.title).hostname or "").partition(".")[0]
        return [Group(account_name, place.found)]


class BatchProvider(Provider[BatchFleet]):
    name = "azure-batch"
    title = "Batch"
    fleet_class = BatchFleet
    discovery = BatchDiscovery()
    extra = Extra("batch", package="azure-batch", module="azure.batch")

    def connect(self, fleet: BatchFleet, runner: object = None) -> Cloud:
        from fleetwatch.clouds.batch.cloud import BatchCloud

        silence("azure", "msal")
        return BatchCloud(fleet)

    def credential_source(self, fleet: BatchFleet) -> CredentialSource | None:
        return credentials.source()

    async def rights(
        self, fleet: BatchFleet, machines: Sequence[Machine], actions: Actions
    ) -> list[Right]:
        from fleetwatch.clouds.batch.rights import rights

        return await rights(fleet)


BATCH = BatchProvider()

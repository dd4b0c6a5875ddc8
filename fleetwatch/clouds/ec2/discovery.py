"""The instances in an account's regions, with what their images and types tell of them."""

import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, closing, suppress

import boto3
from botocore.exceptions import BotoCoreError

from fleetwatch.clouds.calls import LISTING_SECONDS, REQUEST_SECONDS, cloud_timeout
from fleetwatch.clouds.discovery import DiscoveredMachine
from fleetwatch.clouds.ec2.client import RegionClient, sign_in_failure
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.machines import GROUP_TAG
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.machine import Machine, Power
from fleetwatch.util.aio import gather_or_cancel

# By a word in the image's name. The first that matches wins.
_USERS = {
    "bitnami": "bitnami",
    "ubuntu": "ubuntu",
    "debian": "admin",
    "rocky": "rocky",
    "fedora": "fedora",
    **dict.fromkeys(("amzn", "al20", "amazon linux", "amazon-eks", "rhel", "suse"), "ec2-user"),
}
_TYPES_AT_ONCE = 100


def default_region(account: Ec2Fleet) -> str | None:
    """The profile's. It is read from files and variables, and nothing is sent."""
    if region := os.environ.get("AWS_REGION"):  # the CLI's first choice, which boto3 ignores
        return region
    try:
        return boto3.Session(profile_name=account.profile).region_name or None
    except BotoCoreError as cause:
        raise sign_in_failure(cause, account) from None


async def discover(fleet: Ec2Fleet, listing: Sequence[Machine]) -> list[DiscoveredMachine]:
    machines = [machine for machine in listing if machine.power is not Power.GONE]
    users: dict[str, str] = {}
    for within in await gather_or_cancel(
        _users(fleet, each) for each in {m.scope for m in machines}
    ):
        users |= within
    return [
        DiscoveredMachine(each, each.tags.get(GROUP_TAG, ""), users.get(each.id))
        for each in machines
    ]


async def instance_stores(fleet: Ec2Fleet, machines: Sequence[Machine]) -> dict[str, int]:
    """The gigabytes of each type's, by type. Raises CloudError."""
    sizes: dict[str, int] = {}
    for name in {each.scope for each in machines}:
        types = sorted({each.size for each in machines if each.scope == name})
        async with _temporary_client(fleet, name) as region:
            for start in range(0, len(types), _TYPES_AT_ONCE):
                page = await region.read(
                    "describe_instance_types", InstanceTypes=types[start : start + _TYPES_AT_ONCE]
                )
                for each in page["InstanceTypes"]:
                    store = each.get("InstanceStorageInfo", {})
                    sizes[each["InstanceType"]] = store.get("TotalSizeInGB", 0)
    return sizes


async def elastic_addresses(fleet: Ec2Fleet) -> set[str]:
    """Raises CloudError."""
    found: set[str] = set()
    for name in set(fleet.region):
        async with _temporary_client(fleet, name) as region:
            page = await region.read("describe_addresses")
            found |= {each.get("PublicIp", "") for each in page["Addresses"]}
    return found


async def _users(fleet: Ec2Fleet, name: str) -> dict[str, str]:
    users = {}
    with suppress(CloudError):  # it is only a guess, and watching does not need this right
        async with _temporary_client(fleet, name, LISTING_SECONDS / 5) as region:
            async for page in region.pages("describe_instance_image_metadata"):
                for each in page["InstanceImageMetadata"]:
                    image = each.get("ImageMetadata", {}).get("Name", "").lower()
                    if user := next((user for word, user in _USERS.items() if word in image), None):
                        users[each["InstanceId"]] = user
    return users


@asynccontextmanager
async def _temporary_client(
    fleet: Ec2Fleet, name: str, seconds: float = REQUEST_SECONDS
) -> AsyncIterator[RegionClient]:
    with closing(RegionClient(name, fleet)) as region:
        async with cloud_timeout(seconds, "EC2"):
            yield region

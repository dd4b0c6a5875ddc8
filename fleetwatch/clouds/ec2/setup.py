"""The instances in an account's regions, with what their images and types tell of them."""

import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError

from fleetwatch.clouds.calls import LISTING_SECONDS, REQUEST_SECONDS, cloud_timeout
from fleetwatch.clouds.ec2.client import KMS_HINT, Json, RegionClient, sign_in_failure
from fleetwatch.clouds.ec2.cloud import launch_once
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.listing import RegionReader
from fleetwatch.clouds.ec2.machines import GROUP_TAG
from fleetwatch.clouds.protocol import CloudError, ReadWarnings
from fleetwatch.clouds.provider import DiscoveredMachine, Right
from fleetwatch.model.cloud_calls import ErrorKind, LaunchRequest
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.util.aio import gather_or_cancel

# PART ec2.discovery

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


# PART ec2.rights
# Whether EC2 would let a fleet's calls through, asked by DryRun.

_METHODS = {
    Action.START: "start_instances",
    Action.STOP: "stop_instances",
    Action.REBOOT: "reboot_instances",
    Action.REPLACE: "terminate_instances",
}
_OPTIONAL = {
    "describe_instance_status": "status checks and scheduled events go unread",
    "describe_spot_instance_requests": "no spot instance is stopped or replaced",
    "describe_scaling_activities": "a group's terminations look like a person's",
}
_IDS_AT_ONCE = 500
_IGNORED = "this endpoint does not honour DryRun"
_KMS = Right(
    "kms:CreateGrant",
    None,
    "only volumes under your own KMS key need it",
    f"if you use one, {KMS_HINT}, or a stopped machine will not start",
)


class _DryRunClient(RegionClient):
    """No action leaves it without DryRun."""

    async def act(self, method: str, **parameters: Any) -> Json:
        return await super().act(method, **parameters, DryRun=True)


async def check_rights(
    fleet: Ec2Fleet, machines: Sequence[Machine], actions: Mapping[Action, Sequence[Machine]]
) -> list[Right]:
    """`actions` has the machines that each may be used on. LAUNCH needs none."""

    async def within(name: str) -> list[Right]:
        with closing(_DryRunClient(name, fleet)) as region:
            reads = await _reads(region, [each for each in machines if each.scope == name])
            # An emulator or a proxy may drop the flag, and would then really stop the machines.
            is_safe = bool(reads[0].granted) and all(each.detail != _IGNORED for each in reads)
            return [*reads, *await _actions(region, fleet, actions, is_safe=is_safe)]

    async with cloud_timeout(LISTING_SECONDS, "EC2"):
        found = await gather_or_cancel(map(within, dict.fromkeys(fleet.region)))
    return [*(right for each in found for right in each), *[_KMS] * bool(actions.get(Action.STOP))]


async def _reads(region: RegionClient, machines: Sequence[Machine]) -> list[Right]:
    methods = ["describe_instances", "describe_instance_status"]
    methods += ["describe_spot_instance_requests"] * any(each.spot for each in machines)
    found = [await _tried(region, each, region.act(each, MaxResults=5)) for each in methods]
    if group := next((each.tags[GROUP_TAG] for each in machines if GROUP_TAG in each.tags), None):
        method = "describe_scaling_activities"
        read = region.read(method, AutoScalingGroupName=group, MaxRecords=1)
        found.append(await _tried(region, method, read, service="autoscaling"))
    return found


async def _actions(
    region: RegionClient,
    fleet: Ec2Fleet,
    actions: Mapping[Action, Sequence[Machine]],
    *,
    is_safe: bool,
) -> list[Right]:
    found = []
    untried = "DryRun did not work for a read, so no action was sent"
    for action, method in _METHODS.items():
        ours = [each for each in actions.get(action, ()) if each.scope == region.name]
        if action is Action.REPLACE and any(GROUP_TAG in each.tags for each in ours):
            ours = [each for each in ours if GROUP_TAG not in each.tags]
            hint = "compare your policy with docs/iam-policy-replace.json"
            found.append(Right("autoscaling:SetInstanceHealth", None, "it has no DryRun", hint))
        # A policy may turn on each instance's tags, so every one is named.
        for start in range(0, len(ours), _IDS_AT_ONCE):
            ids = [each.ref for each in ours[start : start + _IDS_AT_ONCE]]
            found.append(
                await _tried(region, method, region.act(method, InstanceIds=ids))
                if is_safe
                else Right(_name(method), None, untried)
            )
    if Action.LAUNCH in actions and fleet.launch_template:
        tags = {"Name": fleet.new_name("doctor"), **fleet.tags}
        subnet, size = (next(iter(each), None) for each in (fleet.subnets, fleet.instance_types))
        launch = LaunchRequest(
            uuid.uuid4().hex, region.name, fleet.launch_template, tags, subnet, size
        )
        found.append(
            await _tried(
                region, "run_instances", launch_once(RegionReader(region, ReadWarnings()), launch)
            )
            if is_safe
            else Right(_name("run_instances"), None, untried)
        )
    return found


async def _tried(
    region: RegionClient, method: str, call: Awaitable[object], service: str = "ec2"
) -> Right:
    name = _name(method, service)
    try:
        await call
    except CloudError as problem:
        failure = problem.failure
        if failure.code == "DryRunOperation":
            return Right(name, True)
        if failure.kind is ErrorKind.DENIED:
            return Right(name, False, f"in {region.name}", failure.hint, _OPTIONAL.get(method, ""))
        if failure.kind is ErrorKind.UNSUPPORTED and method == "run_instances" and failure.hint:
            return Right(name, False, f"({failure.cause})", failure.hint)
        return Right(name, None, failure.message)
    return Right(name, None, _IGNORED) if service == "ec2" else Right(name, True)


def _name(method: str, service: str = "ec2") -> str:
    return f"{service}:{method.title().replace('_', '')}"

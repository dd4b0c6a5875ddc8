"""EC2 reads for `init` and `doctor`: finding instances, a move's cost, and checking rights."""

import os
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from typing import Any

import boto3
from botocore.exceptions import BotoCoreError

from fleetwatch.clouds.calls import LISTING_SECONDS, REQUEST_SECONDS, cloud_timeout
from fleetwatch.clouds.ec2.client import (
    KMS_HINT,
    SPOT_ROLE_HINT,
    Json,
    RegionClient,
    sign_in_failure,
)
from fleetwatch.clouds.ec2.cloud import ACTION_METHODS, launch_once
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.gpu_counts import TYPES_AT_ONCE
from fleetwatch.clouds.ec2.listing import RegionReader
from fleetwatch.clouds.ec2.machines import GROUP_TAG
from fleetwatch.clouds.protocol import CloudError, ReadWarnings
from fleetwatch.clouds.provider import NO_CONSOLE, DiscoveredMachine, MachinesByAction, Right
from fleetwatch.model.cloud_calls import ErrorKind, LaunchRequest
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.model.names import describe_machines
from fleetwatch.util.aio import gather_or_cancel
from fleetwatch.util.shipped import shipped

# The default SSH user, by a word in the image's name. The first match wins.
_SSH_USERS = {
    "bitnami": "bitnami",
    "ubuntu": "ubuntu",
    "debian": "admin",
    "rocky": "rocky",
    "fedora": "fedora",
    **dict.fromkeys(("amzn", "al20", "amazon linux", "amazon-eks", "rhel", "suse"), "ec2-user"),
}

# The rights that fleetwatch can do without, and what is lost.
_OPTIONAL = {
    "describe_instance_status": "status checks and scheduled events go unread",
    "describe_spot_instance_requests": "no spot instance is stopped or replaced",
    "describe_scaling_activities": "a group's terminations look like a person's",
    "describe_instance_types": "GPU counts come only from fleetwatch's own table",
    "get_console_output": NO_CONSOLE,
}
_IDS_AT_ONCE = 500
_KMS = Right(
    "kms:CreateGrant",
    None,
    "only volumes under your own KMS key need it",
    f"if you use one, {KMS_HINT}, or a stopped machine will not start",
)
_SPOT_ROLE = Right(
    "the role AWSServiceRoleForEC2Spot",
    None,
    "an account's first spot launch needs it",
    f"if this account has never run a spot instance, {SPOT_ROLE_HINT}",
)


def default_region(account: Ec2Fleet) -> str | None:
    """The default region, from environment variables or the profile. Nothing is sent."""
    if region := os.environ.get("AWS_REGION"):  # the CLI's first choice, which boto3 ignores
        return region
    try:
        return boto3.Session(profile_name=account.profile).region_name or None
    except BotoCoreError as cause:
        raise sign_in_failure(cause, account) from None


async def discover(fleet: Ec2Fleet, listing: Sequence[Machine]) -> list[DiscoveredMachine]:
    """The listed instances that still exist, each with its group and a guess at its SSH user."""
    machines = [machine for machine in listing if machine.power is not Power.GONE]
    users: dict[str, str] = {}
    regions = {machine.scope for machine in machines}
    for within in await gather_or_cancel(_ssh_users(fleet, region) for region in regions):
        users |= within
    return [
        DiscoveredMachine(machine, machine.tags.get(GROUP_TAG, ""), users.get(machine.id))
        for machine in machines
    ]


async def _ssh_users(fleet: Ec2Fleet, name: str) -> dict[str, str]:
    users = {}
    with suppress(CloudError):  # it is only a guess, and watching does not need this right
        async with _temporary_client(fleet, name, LISTING_SECONDS / 5) as region:
            async for page in region.pages("describe_instance_image_metadata"):
                for instance in page["InstanceImageMetadata"]:
                    image = instance.get("ImageMetadata", {}).get("Name", "").lower()
                    if user := next(
                        (user for word, user in _SSH_USERS.items() if word in image), None
                    ):
                        users[instance["InstanceId"]] = user
    return users


async def move_cost(fleet: Ec2Fleet, machines: Sequence[Machine]) -> str:
    """See `Provider.move_cost`. The text is less specific if a read fails."""
    try:
        sizes = await _instance_stores(fleet, machines)
    except CloudError:
        disks = "any instance store"
    else:
        stores = ", ".join(f"{gb:,} GB on {size}" for size, gb in sorted(sizes.items()) if gb)
        disks = f"the instance store ({stores})" if stores else "no instance store (none has one)"
    addresses = ""
    try:
        kept = {None, *await _elastic_addresses(fleet)}
    except CloudError:
        addresses = ", and changes a public address that is not an Elastic IP"
    else:
        if changed := [machine for machine in machines if machine.public_address not in kept]:
            addresses = f", and changes the public address of {describe_machines(changed)}"
    return f"wipes {disks}{addresses}. The machine may then wait long for capacity"


async def _instance_stores(fleet: Ec2Fleet, machines: Sequence[Machine]) -> dict[str, int]:
    """The gigabytes of instance store, by instance type. Raises CloudError."""
    sizes: dict[str, int] = {}
    for name in {machine.scope for machine in machines}:
        types = sorted({machine.size for machine in machines if machine.scope == name})
        async with _temporary_client(fleet, name) as region:
            for start in range(0, len(types), TYPES_AT_ONCE):
                page = await region.read(
                    "describe_instance_types", InstanceTypes=types[start : start + TYPES_AT_ONCE]
                )
                for instance_type in page["InstanceTypes"]:
                    store = instance_type.get("InstanceStorageInfo", {})
                    sizes[instance_type["InstanceType"]] = store.get("TotalSizeInGB", 0)
    return sizes


async def _elastic_addresses(fleet: Ec2Fleet) -> set[str]:
    """Raises CloudError."""
    found: set[str] = set()
    for name in set(fleet.region):
        async with _temporary_client(fleet, name) as region:
            page = await region.read("describe_addresses")
            found |= {address.get("PublicIp", "") for address in page["Addresses"]}
    return found


@asynccontextmanager
async def _temporary_client(
    fleet: Ec2Fleet, name: str, seconds: float = REQUEST_SECONDS
) -> AsyncIterator[RegionClient]:
    with closing(RegionClient(name, fleet)) as region:
        async with cloud_timeout(seconds, "EC2"):
            yield region


class _DryRunClient(RegionClient):
    """A client that adds DryRun to every action."""

    ignores_dry_run = False  # the endpoint has carried out a request that had the flag

    async def act(self, method: str, **parameters: Any) -> Json:
        answer = await super().act(method, **parameters, DryRun=True)
        self.ignores_dry_run = True  # a real dry run would have raised DryRunOperation
        return answer


async def check_rights(
    fleet: Ec2Fleet, machines: Sequence[Machine], actions: MachinesByAction
) -> list[Right]:
    """Check with DryRun whether EC2 would allow the fleet's calls. LAUNCH needs no machines."""

    async def within(name: str) -> list[Right]:
        here = [machine for machine in machines if machine.scope == name]
        with closing(_DryRunClient(name, fleet)) as region:
            reads = await _check_reads(region, here)
            # An emulator or a proxy may drop the flag, and would then really stop the machines.
            is_safe = bool(reads[0].granted) and not region.ignores_dry_run
            return [*reads, *await _check_actions(region, fleet, actions, is_safe=is_safe)]

    async with cloud_timeout(LISTING_SECONDS, "EC2"):
        by_region = await gather_or_cancel(map(within, dict.fromkeys(fleet.region)))
    found = [right for rights in by_region for right in rights]
    launches = Action.LAUNCH in actions and fleet.launches
    if actions.get(Action.STOP) or launches:
        found.append(_KMS)
    if launches and not any(machine.spot for machine in machines):
        found.append(_SPOT_ROLE)
    return found


async def _check_reads(region: _DryRunClient, machines: Sequence[Machine]) -> list[Right]:
    """Check the reads as dry runs too, to learn safely whether the endpoint honours DryRun."""
    methods = ["describe_instances", "describe_instance_status"]
    if any(machine.spot for machine in machines):
        methods.append("describe_spot_instance_requests")
    if any(machine.has_gpu for machine in machines):
        methods.append("describe_instance_types")
    found = [
        await _try_call(region, method, region.act(method, MaxResults=5)) for method in methods
    ]
    if machines:
        method = "get_console_output"
        found.append(
            await _try_call(region, method, region.act(method, InstanceId=machines[0].ref))
        )
    groups = (machine.tags[GROUP_TAG] for machine in machines if GROUP_TAG in machine.tags)
    if group := next(groups, None):
        method = "describe_scaling_activities"
        read = region.read(method, AutoScalingGroupName=group, MaxRecords=1)
        found.append(await _try_call(region, method, read, service="autoscaling"))
    return found


async def _check_actions(
    region: _DryRunClient, fleet: Ec2Fleet, actions: MachinesByAction, *, is_safe: bool
) -> list[Right]:
    async def check(method: str, call: Callable[[], Awaitable[object]]) -> Right:
        if is_safe:
            return await _try_call(region, method, call())
        why = "DryRun did not work for a read, so no action was sent"
        return Right(_right_name(method), None, why)

    found = []
    for action, method in ACTION_METHODS.items():
        ours = [machine for machine in actions.get(action, ()) if machine.scope == region.name]
        if action is Action.REPLACE and any(GROUP_TAG in machine.tags for machine in ours):
            ours = [machine for machine in ours if GROUP_TAG not in machine.tags]
            hint = f"compare your policy with {shipped('docs/iam-policy-replace.json')}"
            found.append(Right("autoscaling:SetInstanceHealth", None, "it has no DryRun", hint))
        # A policy may depend on each instance's tags, so every one is named.
        for start in range(0, len(ours), _IDS_AT_ONCE):
            ids = [machine.ref for machine in ours[start : start + _IDS_AT_ONCE]]
            found.append(await check(method, partial(region.act, method, InstanceIds=ids)))
    if Action.LAUNCH in actions and fleet.launch_template:
        tags = {"Name": fleet.new_name("doctor"), **fleet.tags}
        subnet, size = next(iter(fleet.subnets), None), next(iter(fleet.instance_types), None)
        token = uuid.uuid4().hex
        launch = LaunchRequest(token, region.name, fleet.launch_template, tags, subnet, size)
        reader = RegionReader(region, ReadWarnings())
        found.append(await check("run_instances", partial(launch_once, reader, launch)))
    return found


async def _try_call(
    region: RegionClient, method: str, call: Awaitable[object], service: str = "ec2"
) -> Right:
    name = _right_name(method, service)
    try:
        await call
    except CloudError as error:
        failure = error.failure
        if failure.code == "DryRunOperation":
            return Right(name, True)
        if failure.kind is ErrorKind.DENIED:
            return Right(name, False, f"in {region.name}", failure.hint, _OPTIONAL.get(method, ""))
        if failure.kind is ErrorKind.UNSUPPORTED and method == "run_instances" and failure.hint:
            return Right(name, False, f"({failure.cause})", failure.hint)
        return Right(name, None, failure.message)
    if service == "ec2":  # a dry run always ends in an error
        return Right(name, None, "this endpoint does not honour DryRun")
    return Right(name, True)


def _right_name(method: str, service: str = "ec2") -> str:
    return f"{service}:{method.title().replace('_', '')}"

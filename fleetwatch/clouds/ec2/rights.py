"""Whether EC2 would let a fleet's calls through, asked by DryRun."""

import uuid
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import closing
from typing import Any

from fleetwatch.clouds.calls import LISTING_SECONDS, cloud_timeout
from fleetwatch.clouds.ec2.client import KMS_HINT, Json, RegionClient
from fleetwatch.clouds.ec2.cloud import launch_once
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.listing import RegionReader
from fleetwatch.clouds.ec2.machines import GROUP_TAG
from fleetwatch.clouds.protocol import CloudError, ReadWarnings
from fleetwatch.clouds.provider import Right
from fleetwatch.model.cloud_calls import ErrorKind, LaunchRequest
from fleetwatch.model.machine import Action, Machine
from fleetwatch.util.aio import gather_or_cancel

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

"""The `Cloud` of EC2, with the actions on an instance and the launching of new ones."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from fleetwatch.clouds.calls import LISTING_SECONDS, REQUEST_SECONDS, STEP_SECONDS, cloud_timeout
from fleetwatch.clouds.ec2.client import Json, RegionClient
from fleetwatch.clouds.ec2.cloud_events import cloud_events_in
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.listing import Ec2Listing, RegionReader, filter_value
from fleetwatch.clouds.ec2.machines import GROUP_TAG
from fleetwatch.clouds.protocol import (
    CloudError,
    Listing,
    ReadWarnings,
    cloud_error,
    refuse_if_unsafe,
)
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import ErrorKind, LaunchRequest, Operation, OperationProgress
from fleetwatch.model.cloud_events import CloudEvent
from fleetwatch.model.machine import Action, Machine
from fleetwatch.model.spot_requests import SpotRequest
from fleetwatch.util.aio import gather_or_cancel

_TEMPLATE_ID = re.compile(r"lt-[0-9a-f]{8,17}")
_TOKEN_IS_SPENT = ("IdempotentParameterMismatch", "IdempotentInstanceTerminated")

ACTION_METHODS = {
    Action.START: "start_instances",
    Action.STOP: "stop_instances",
    Action.REBOOT: "reboot_instances",
    Action.REPLACE: "terminate_instances",
}
# A terminated instance stays listed for about an hour, so one this young cannot have vanished.
_YOUNG_SECONDS = 300


class Ec2Cloud:
    """One AWS account, as the engine sees it."""

    def __init__(self, fleet: Ec2Fleet) -> None:
        self._account = fleet
        self._readers: dict[str, RegionReader] = {}
        self._read_warnings = ReadWarnings()
        self._launched = _RecentCalls(_YOUNG_SECONDS)
        self._stopped = _RecentCalls(_YOUNG_SECONDS)

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        async with aclosing(self._new_listing(fleets)) as listing:
            listings = await listing.by_fleet()
        return {
            name: [*map(self._without_our_stop, found)] if isinstance(found, Sequence) else found
            for name, found in listings.items()
        }

    async def get(self, machine: Machine) -> Machine | None:
        async with cloud_timeout(STEP_SECONDS, "EC2"):
            if described := await self._reader(machine.scope).one(machine):
                return self._without_our_stop(described.machine())
        began = max(machine.started_at or 0, self._launched.when(machine.ref))
        if time.time() - began < _YOUNG_SECONDS:
            cause = f"EC2 does not show {machine.ref} yet; its reads lag behind a launch"
            raise cloud_error(ErrorKind.UNCERTAIN, "NotVisibleYet", cause)
        return None

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        refuse_if_unsafe(action, machine)
        if machine.owner and not machine.can and action is not Action.REPLACE:
            cause = f"will not {action} {machine.name}: {machine.why_not}"
            raise cloud_error(ErrorKind.UNSUPPORTED, "Unsafe", cause)
        region = self._reader(machine.scope).region
        async with cloud_timeout(STEP_SECONDS, "EC2"):
            if action is Action.REPLACE and GROUP_TAG in machine.tags:
                # We know that the instance is faulty, so skip the group's grace period, during
                # which it would ignore this call.
                await region.act(
                    "set_instance_health",
                    InstanceId=machine.ref,
                    HealthStatus="Unhealthy",
                    ShouldRespectGracePeriod=False,
                )
                return None
            parameters: Json = {"InstanceIds": [machine.ref]}  # one bad id would fail a whole batch
            if action is Action.STOP:
                self._stopped.note(machine.ref)
                if force:
                    parameters["Force"] = True
            await region.act(ACTION_METHODS[action], **parameters)
        return None

    async def launch(self, launch: LaunchRequest) -> str:
        async with cloud_timeout(STEP_SECONDS, "EC2"):
            instance_id = await launch_once(self._reader(launch.region), launch)
        self._launched.note(instance_id)
        return instance_id

    async def console(self, machine: Machine) -> str:
        read = partial(self._reader(machine.scope).region.read_extra, InstanceId=machine.ref)
        async with cloud_timeout(REQUEST_SECONDS, "EC2"):
            try:
                page = await read("get_console_output", Latest=True)
            except CloudError as error:
                if error.failure.kind is not ErrorKind.UNSUPPORTED:
                    raise
                page = await read("get_console_output")  # only Nitro instances have the latest
            return str(page.get("Output", ""))

    async def successors(self, requests: Mapping[str, SpotRequest]) -> Mapping[str, Machine | None]:
        found: dict[str, Machine | None] = {}
        async with cloud_timeout(LISTING_SECONDS, "EC2"):
            for region in {request.scope for request in requests.values()}:
                ids = [key for key, request in requests.items() if request.scope == region]
                found |= await self._reader(region).successors(ids)
        return found

    async def poll(self, token: str) -> Operation:
        return Operation(OperationProgress.FORGOTTEN)  # EC2 keeps no record of a call

    async def cloud_events(self, fleet: Fleet, since: float) -> Sequence[CloudEvent]:
        if not isinstance(fleet, Ec2Fleet):
            return ()

        async def within(region: str) -> Sequence[CloudEvent]:
            instances = await listing.described_instances(fleet, region)
            requests = await listing.requests(region)
            return [*cloud_events_in(instances, requests.values())]

        listing = self._new_listing([fleet])
        async with aclosing(listing), cloud_timeout(LISTING_SECONDS, "EC2"):
            found = await gather_or_cancel(map(within, dict.fromkeys(fleet.region)))
        earliest = since - since % 1  # EC2 rounds its times down to the second
        recent = (event for events in found for event in events if event.at >= earliest)
        return sorted(recent, key=lambda event: event.at)

    async def close(self) -> None:
        for reader in self._readers.values():
            reader.region.close()

    def _reader(self, region: str) -> RegionReader:
        if region not in self._readers:
            self._readers[region] = RegionReader(
                RegionClient(region, self._account), self._read_warnings
            )
        return self._readers[region]

    def _new_listing(self, fleets: Sequence[Fleet]) -> Ec2Listing:
        ours = [fleet for fleet in fleets if isinstance(fleet, Ec2Fleet)]
        return Ec2Listing(ours, self._reader, self._read_warnings)

    def _without_our_stop(self, machine: Machine) -> Machine:
        """Drop an eviction notice that was really caused by our own stop.

        A stop marks the spot request as an eviction does, and a stale read may still say "running".
        """
        if not machine.symptoms or self._stopped.when(machine.ref) < (machine.started_at or 0):
            return machine
        kept = (symptom for symptom in machine.symptoms if symptom.evidence.get("action") != "stop")
        return replace(machine, symptoms=tuple(kept))


class _RecentCalls:
    """When we last made one kind of call on each instance. Forgotten after `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._times: dict[str, float] = {}

    def note(self, instance_id: str) -> None:
        now = time.time()
        self._times = {key: at for key, at in self._times.items() if now - at < self._seconds}
        self._times[instance_id] = now

    def when(self, instance_id: str) -> float:
        at = self._times.get(instance_id, -math.inf)
        return at if time.time() - at < self._seconds else -math.inf


async def launch_once(reader: RegionReader, launch: LaunchRequest) -> str:
    """Launch one instance from a template, however often the same token is sent."""
    # EC2 may deduplicate a token only within one zone, so look for an earlier launch first.
    if earlier := await _launched_with(reader, launch.token):
        return earlier
    parameters = await _launch_parameters(reader.region, launch)
    try:
        reservation = await reader.region.act("run_instances", **parameters)
    except CloudError as error:
        if error.failure.code not in _TOKEN_IS_SPENT:
            raise
        try:
            earlier = await _launched_with(reader, launch.token)
        except CloudError as unreadable:
            raise CloudError(replace(unreadable.failure, kind=ErrorKind.UNCERTAIN)) from None
        if earlier is None:
            raise
        return earlier
    return str(reservation["Instances"][0]["InstanceId"])


async def _launched_with(reader: RegionReader, token: str) -> str | None:
    try:
        found = await reader.instances((("client-token", (filter_value(token),)),))
    except CloudError as error:
        if error.failure.kind not in (ErrorKind.UNSUPPORTED, ErrorKind.UNCERTAIN):
            raise
        found = await reader.instances(())  # a simpler endpoint lacks that filter
    return next(
        (key for key, described in found.items() if described.outline.launch_token == token), None
    )


async def _launch_parameters(region: RegionClient, launch: LaunchRequest) -> Json:
    name, _, version = launch.template.partition(":")
    template = {"LaunchTemplateId" if _TEMPLATE_ID.fullmatch(name) else "LaunchTemplateName": name}
    version = version or "$Default"
    parameters: Json = {"MinCount": 1, "MaxCount": 1, "ClientToken": launch.token}
    if launch.tags:
        tags = [{"Key": key, "Value": value} for key, value in sorted(launch.tags.items())]
        parameters["TagSpecifications"] = [{"ResourceType": "instance", "Tags": tags}]
    if launch.size:
        parameters["InstanceType"] = launch.size
    if launch.subnet:
        page = await region.read(
            "describe_launch_template_versions", **template, Versions=[version]
        )
        [described] = page["LaunchTemplateVersions"]
        version = str(described["VersionNumber"])  # pinned, in case a newer version appears
        parameters |= _in_subnet(described["LaunchTemplateData"], launch)
    return parameters | {"LaunchTemplate": template | {"Version": version}}


def _in_subnet(template: Json, launch: LaunchRequest) -> Json:
    """The parameters that put a launch in its subnet.

    EC2 refuses a SubnetId if the template has network interfaces. Interfaces in the request replace
    the template's, so they are copied with the subnet changed.
    """
    interfaces = template.get("NetworkInterfaces")
    if not interfaces:
        return {"SubnetId": launch.subnet}
    if any(interface.get("NetworkInterfaceId") for interface in interfaces):
        cause = f"the launch template {launch.template} attaches an existing network interface"
        hint = "take it out of the template, or remove subnets from the fleet"
        raise cloud_error(ErrorKind.UNSUPPORTED, "FixedInterface", cause, hint)
    return {
        "NetworkInterfaces": [interface | {"SubnetId": launch.subnet} for interface in interfaces]
    }

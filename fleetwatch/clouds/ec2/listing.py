"""Lists EC2 instances, with their spot requests, status checks and Auto Scaling activities."""

from __future__ import annotations

import asyncio
import re
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial

from fleetwatch.clouds.calls import (
    LISTING_SECONDS,
    REQUEST_SECONDS,
    TIMED_OUT,
    SharedReads,
    cloud_timeout,
    listing_or_failure,
)
from fleetwatch.clouds.ec2.client import Json, RegionClient
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.gpu_counts import GpuCounts
from fleetwatch.clouds.ec2.machines import (
    REQUEST_ID,
    DescribedInstance,
    may_launch_again,
    parse_instances,
)
from fleetwatch.clouds.protocol import CloudError, Listing, ReadWarnings, cloud_error
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.machine import Machine, Power
from fleetwatch.util.aio import cancel_all, collect_yielding, gather_or_cancel

Filters = tuple[tuple[str, tuple[str, ...]], ...]

_SPECIAL = re.compile(r"[*?\\\[]")  # to EC2's filters, or to our name patterns
_ID_PREFIX = "i-"
_MOST_VALUES = 200  # filter values in one call

_RETRY_PAUSES = (0.5, 1.5)  # before we believe that an instance is not there
# What is lost when each optional read fails.
_WITHOUT_REQUESTS = "No spot instance is stopped or replaced while its request cannot be read"
_WITHOUT_STATUSES = "EC2's status checks and scheduled events cannot be read"
_WITHOUT_ACTIVITIES = "Auto Scaling's terminations cannot be told from a person's"
_TERMINATING = "Terminating EC2 instance: "

_OUTAGE_CHECK_SECONDS = 0.25


class Ec2Listing:
    """One listing of an account. Its fleets share every read, but each fails alone."""

    def __init__(
        self,
        fleets: Sequence[Ec2Fleet],
        reader: Callable[[str], RegionReader],
        read_warnings: ReadWarnings,
    ) -> None:
        self._fleets = fleets
        self._reader = reader
        self._read_warnings = read_warnings
        self._reads = SharedReads()

    async def by_fleet(self) -> Mapping[str, Listing]:
        """List every fleet. Once one succeeds, stop waiting for any that are in a silent region."""
        tasks = {
            asyncio.ensure_future(listing_or_failure(self._machines(fleet), "EC2")): fleet
            for fleet in self._fleets
        }
        found: dict[str, Listing] = {}
        pending = set(tasks)
        try:
            while pending:
                done, pending = await asyncio.wait(pending, timeout=_OUTAGE_CHECK_SECONDS)
                found |= {tasks[task].name: task.result() for task in done}
                if any(not isinstance(listing, CloudFailure) for listing in found.values()):
                    for task in list(pending):
                        if outage := self._outage(tasks[task]):
                            found[tasks[task].name] = outage
                            pending.remove(task)
        finally:
            await cancel_all(tasks)
        return found

    async def described_instances(self, fleet: Ec2Fleet, region: str) -> list[DescribedInstance]:
        reader = self._reader(region)
        filters = _shared_filters([other for other in self._fleets if region in other.region])
        instances = await self._reads.once((region, filters), partial(reader.instances, filters))
        ours = await collect_yielding(
            described for described in instances.values() if fleet.selects(described.outline)
        )

        requests: Mapping[str, Json] = {}
        if any(described.request_id for described in ours):
            requests = await self.requests(region)
        statuses: Mapping[str, Json] = {}
        if any(described.outline.power is Power.RUNNING for described in ours):
            statuses = await self._reads.once((region, "statuses"), reader.statuses)
        terminations: dict[str, Json] = {}
        for group in {group for described in ours if (group := described.suspected_group)}:
            read = partial(reader.terminations, group)
            terminations |= await self._reads.once((region, "group", group), read)
        gpu_counts = await reader.gpu_counts.by_type(described.outline for described in ours)

        completed = await collect_yielding(
            replace(
                described,
                gpu_count=gpu_counts.get(described.outline.size),
                request=requests.get(described.request_id),
                status=statuses.get(described.outline.id, {}),
                activity=terminations.get(described.outline.id, {})
                if described.suspected_group
                else {},
            )
            for described in ours
        )
        self._warn_of_untagged_successors(fleet, completed)
        return completed

    async def requests(self, region: str) -> Mapping[str, Json]:
        return await self._reads.once((region, "requests"), self._reader(region).requests)

    async def aclose(self) -> None:
        await self._reads.aclose()

    async def _machines(self, fleet: Ec2Fleet) -> Sequence[Machine]:
        found = await gather_or_cancel(
            self.described_instances(fleet, region) for region in dict.fromkeys(fleet.region)
        )
        return await collect_yielding(
            described.machine() for within in found for described in within
        )

    def _outage(self, fleet: Ec2Fleet) -> CloudFailure | None:
        for region in fleet.region:
            outage_detector = self._reader(region).region.outage_detector
            if outage_detector.is_silent:
                outage_detector.note_outage()
                cause = f"EC2 in {region} is not answering"
                return cloud_error(ErrorKind.UNCERTAIN, TIMED_OUT, cause).failure
        return None

    def _warn_of_untagged_successors(
        self, fleet: Ec2Fleet, ours: Sequence[DescribedInstance]
    ) -> None:
        """A persistent request replaces a terminated instance with one that has no tags."""
        known = {described.outline.id for described in ours}
        for described in ours:
            successor = (described.request or {}).get("InstanceId")
            machine = described.outline
            if successor and successor not in known and machine.power is Power.GONE:
                cause = f"the spot request {described.request_id} launched it after {machine.id}"
                hint = "tag it, or cancel the request"
                failure = cloud_error(ErrorKind.NOT_FOUND, "Untagged", cause, hint).failure
                self._read_warnings.warn(f"fleet {fleet.name} does not select {successor}", failure)


class RegionReader:
    """The reads of one region. Only the read of instances is required; the rest may fail."""

    def __init__(self, region: RegionClient, read_warnings: ReadWarnings) -> None:
        self.region = region
        self.gpu_counts = GpuCounts(region)
        self._read_warnings = read_warnings
        self._statuses: Mapping[str, Json] = {}

    async def instances(self, filters: Filters) -> dict[str, DescribedInstance]:
        wanted = [{"Name": name, "Values": values} for name, values in filters]
        narrowed = {"Filters": wanted} if wanted else {}
        found: dict[str, DescribedInstance] = {}
        async for page in self.region.pages("describe_instances", **narrowed):
            found |= parse_instances(page, self.region.name)
        return found

    async def requests(self) -> Mapping[str, Json]:
        with suppress(CloudError):
            async with self._optional(_WITHOUT_REQUESTS, LISTING_SECONDS / 2):
                return await self._all_requests()
        return {}

    async def successors(self, request_ids: Collection[str]) -> dict[str, Machine | None]:
        """See `SupportsSpotRequests`."""
        everything = await self._all_requests()
        requests = {key: everything[key] for key in request_ids if key in everything}
        ids = sorted(filter(None, (request.get("InstanceId") for request in requests.values())))
        instances: dict[str, DescribedInstance] = {}
        for start in range(0, len(ids), _MOST_VALUES):
            some = tuple(ids[start : start + _MOST_VALUES])
            instances |= await self.instances((("instance-id", some),))
        found: dict[str, Machine | None] = {}
        for key, request in requests.items():
            described = instances.get(request.get("InstanceId", ""))
            if described and described.outline.power is not Power.GONE:
                found[key] = described.outline  # it may run on after its request is cancelled
            elif may_launch_again(request):
                found[key] = None
        return found

    async def statuses(self) -> Mapping[str, Json]:
        """All of the region's statuses: this call cannot filter by tag, and takes only 100 ids."""
        try:
            async with self._optional(_WITHOUT_STATUSES, LISTING_SECONDS / 2):
                self._statuses = {
                    status["InstanceId"]: status
                    async for page in self.region.pages("describe_instance_status")
                    for status in page["InstanceStatuses"]
                }
        except CloudError as error:
            # Keep the old answer through a transient failure, or it would look like a recovery.
            # That is safe, since `one` reads the instance afresh before any action.
            if not error.failure.kind.is_transient:
                self._statuses = {}
        return self._statuses

    async def terminations(self, group: str) -> Mapping[str, Json]:
        """The terminations among the group's latest 100 activities, by instance id."""
        with suppress(CloudError):
            async with self._optional(_WITHOUT_ACTIVITIES):
                page = await self.region.read(
                    "describe_scaling_activities", AutoScalingGroupName=group
                )
                return {
                    activity["Description"].removeprefix(_TERMINATING): activity
                    for activity in page["Activities"]
                    if activity.get("Description", "").startswith(_TERMINATING)
                }
        return {}

    async def one(self, machine: Machine) -> DescribedInstance | None:
        """Read one instance afresh. None if EC2 does not show it."""
        described = await self._instance(machine.ref)
        for pause in () if machine.power is Power.GONE else _RETRY_PAUSES:
            if described is None:
                await asyncio.sleep(pause)
                described = await self._instance(machine.ref)
        if described is None:
            return None
        gpu_counts = await self.gpu_counts.by_type([described.outline])
        described = replace(described, gpu_count=gpu_counts.get(described.outline.size))
        if described.request_id:
            described = replace(described, request=await self._request(described.request_id))
        if described.outline.power is Power.RUNNING:
            described = replace(described, status=await self._status(machine))
        if group := described.suspected_group:
            terminations = await self.terminations(group)
            described = replace(described, activity=terminations.get(machine.ref, {}))
        return described

    async def _instance(self, instance_id: str) -> DescribedInstance | None:
        try:
            page = await self.region.read("describe_instances", InstanceIds=[instance_id])
        except CloudError as error:
            if error.failure.code == "InvalidInstanceID.NotFound":
                return None
            raise
        # For a while after it drops a terminated instance, EC2 answers with an empty list.
        return parse_instances(page, self.region.name).get(instance_id)

    async def _all_requests(self) -> dict[str, Json]:
        return {
            request[REQUEST_ID]: request
            async for page in self.region.pages("describe_spot_instance_requests")
            for request in page["SpotInstanceRequests"]
        }

    async def _request(self, request_id: str) -> Json | None:
        with suppress(CloudError):
            async with self._optional(_WITHOUT_REQUESTS):
                page = await self.region.read(
                    "describe_spot_instance_requests", SpotInstanceRequestIds=[request_id]
                )
                requests = page["SpotInstanceRequests"]
                return next(
                    (request for request in requests if request[REQUEST_ID] == request_id), None
                )
        return None

    async def _status(self, machine: Machine) -> Json:
        try:
            async with self._optional(_WITHOUT_STATUSES):
                page = await self.region.read("describe_instance_status", InstanceIds=[machine.ref])
                statuses = page["InstanceStatuses"]
                return next(
                    (status for status in statuses if status["InstanceId"] == machine.ref), {}
                )
        except CloudError as error:
            is_impaired = any(symptom.code != "cloud.eviction" for symptom in machine.symptoms)
            if (is_impaired or machine.initializing) and error.failure.kind.is_transient:
                raise  # an empty answer would look like a recovery, or a finished boot
            return {}

    @asynccontextmanager
    async def _optional(
        self, consequence: str, seconds: float = REQUEST_SECONDS
    ) -> AsyncIterator[None]:
        """Raise any failure as a CloudError, and warn once about it unless it is NOT_FOUND."""
        try:
            async with cloud_timeout(seconds, "EC2"):
                yield
        except CloudError as error:
            if error.failure.kind is not ErrorKind.NOT_FOUND:
                self._read_warnings.warn(consequence, error.failure)
            raise


def _shared_filters(fleets: Sequence[Ec2Fleet]) -> Filters:
    """Filters for one read that serves all these fleets.

    Only filter names that every fleet uses are kept, each with all the fleets' values. A filter may
    match too much, since `Fleet.selects` is applied afterwards, but never too little.
    """
    by_fleet = [_filters_of(fleet) for fleet in fleets]
    common = sorted(name for name in by_fleet[0] if all(name in filters for filters in by_fleet))
    merged = tuple(
        (name, tuple(sorted({value for filters in by_fleet for value in filters[name]})))
        for name in common
    )
    return merged if sum(len(values) for _, values in merged) <= _MOST_VALUES else ()


def filter_value(value: str) -> str:
    """A value for a filter. Each special character becomes a wildcard."""
    return _SPECIAL.sub("*", value) or "*"


def _filters_of(fleet: Ec2Fleet) -> dict[str, tuple[str, ...]]:
    filters: dict[str, tuple[str, ...]] = {
        f"tag:{key}": (filter_value(value),) for key, value in fleet.tags.items()
    }
    prefixes = sorted({_SPECIAL.split(pattern)[0] for pattern in fleet.names})
    if prefixes and not any(map(_may_begin_an_id, prefixes)):
        filters.setdefault("tag:Name", tuple(f"{prefix}*" for prefix in prefixes))
    return filters


def _may_begin_an_id(prefix: str) -> bool:
    """An instance with no Name tag goes by its id, and a filter on the tag would hide it."""
    return prefix.startswith(_ID_PREFIX) or _ID_PREFIX.startswith(prefix)

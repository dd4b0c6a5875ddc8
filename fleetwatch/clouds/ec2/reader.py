"""The reads of one region. Only the instances are vital: the rest can be done without."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from fleetwatch.clouds.calls import LISTING_SECONDS, REQUEST_SECONDS, limited
from fleetwatch.clouds.ec2.filters import Filters
from fleetwatch.clouds.ec2.machines import REQUEST_ID, Sighting, sightings
from fleetwatch.clouds.ec2.region import Json, Region
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import Notices
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.operation import Trouble

_SECOND_LOOKS = (0.5, 1.5)  # the pauses before we believe that an instance is not there
_WITHOUT_REQUESTS = "No spot instance is stopped or replaced while its request cannot be read"
_WITHOUT_STATUSES = "EC2's status checks and scheduled events cannot be read"
_WITHOUT_ACTIVITIES = "Auto Scaling's terminations cannot be told from a person's"
_TERMINATING = "Terminating EC2 instance: "


class Reader:
    def __init__(self, region: Region, notices: Notices) -> None:
        self.region = region
        self._notices = notices
        self._statuses: Mapping[str, Json] = {}

    async def instances(self, filters: Filters) -> dict[str, Sighting]:
        wanted = [{"Name": name, "Values": values} for name, values in filters]
        narrowed = {"Filters": wanted} if wanted else {}
        found: dict[str, Sighting] = {}
        async for page in self.region.pages("describe_instances", **narrowed):
            found |= sightings(page, self.region.name)
        return found

    async def requests(self) -> Mapping[str, Json]:
        with suppress(CloudError):
            async with self._optional(_WITHOUT_REQUESTS, LISTING_SECONDS / 2):
                return {
                    request[REQUEST_ID]: request
                    async for page in self.region.pages("describe_spot_instance_requests")
                    for request in page["SpotInstanceRequests"]
                }
        return {}

    async def statuses(self) -> Mapping[str, Json]:
        """Of the whole region: this call cannot filter by tag, and takes just 100 ids."""
        try:
            async with self._optional(_WITHOUT_STATUSES, LISTING_SECONDS / 2):
                self._statuses = {
                    status["InstanceId"]: status
                    async for page in self.region.pages("describe_instance_status")
                    for status in page["InstanceStatuses"]
                }
        except CloudError as problem:
            # A hiccup is no recovery. Nothing is done on the old answer: `one` comes first.
            if not problem.failure.kind.is_passing:
                self._statuses = {}
        return self._statuses

    async def terminations(self, group: str) -> Mapping[str, Json]:
        """Among the group's latest 100 activities, by instance."""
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

    async def one(self, machine: Machine) -> Sighting | None:
        seen = await self._instance(machine.ref)
        for pause in () if machine.power is Power.GONE else _SECOND_LOOKS:
            if seen is None:
                await asyncio.sleep(pause)
                seen = await self._instance(machine.ref)
        if seen is None:
            return None
        if seen.request_id:
            seen = replace(seen, request=await self._request(seen.request_id))
        if seen.outline.power is Power.RUNNING:
            seen = replace(seen, status=await self._status(machine))
        if group := seen.suspected_group:
            seen = replace(seen, activity=(await self.terminations(group)).get(machine.ref, {}))
        return seen

    async def _instance(self, instance_id: str) -> Sighting | None:
        try:
            page = await self.region.read("describe_instances", InstanceIds=[instance_id])
        except CloudError as problem:
            if problem.failure.code == "InvalidInstanceID.NotFound":
                return None
            raise
        # For a while after it drops a terminated instance, EC2 answers with an empty list.
        return sightings(page, self.region.name).get(instance_id)

    async def _request(self, request_id: str) -> Json | None:
        with suppress(CloudError):
            async with self._optional(_WITHOUT_REQUESTS):
                page = await self.region.read(
                    "describe_spot_instance_requests", SpotInstanceRequestIds=[request_id]
                )
                requests = page["SpotInstanceRequests"]
                return next((each for each in requests if each[REQUEST_ID] == request_id), None)
        return None

    async def _status(self, machine: Machine) -> Json:
        try:
            async with self._optional(_WITHOUT_STATUSES):
                page = await self.region.read("describe_instance_status", InstanceIds=[machine.ref])
                statuses = page["InstanceStatuses"]
                return next((each for each in statuses if each["InstanceId"] == machine.ref), {})
        except CloudError as problem:
            ailing = any(each.code != "cloud.eviction" for each in machine.symptoms)
            if (ailing or machine.initializing) and problem.failure.kind.is_passing:
                raise  # an empty answer would pass for a recovery, or for the end of a boot
            return {}

    @asynccontextmanager
    async def _optional(
        self, consequence: str, seconds: float = REQUEST_SECONDS
    ) -> AsyncIterator[None]:
        """Warn once of a failure, of whatever kind, and raise it as a CloudError."""
        try:
            async with limited(seconds, "EC2"):
                yield
        except CloudError as problem:
            if problem.failure.kind is not Trouble.NOT_FOUND:
                self._notices.warn(consequence, problem.failure)
            raise

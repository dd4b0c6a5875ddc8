"""One look at an account. Its fleets share every read, and fail alone."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from fleetwatch.clouds.calls import TIMED_OUT, SharedReads, whole
from fleetwatch.clouds.ec2.filters import filters_for
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.machines import Sighting
from fleetwatch.clouds.ec2.reader import Reader
from fleetwatch.clouds.ec2.region import Json
from fleetwatch.clouds.protocol import Listing
from fleetwatch.clouds.reporting import Notices, error
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.util.aio import cancel, gently, together

_PULSE_CHECK_SECONDS = 0.25


class Survey:
    def __init__(
        self, fleets: Sequence[Ec2Fleet], reader: Callable[[str], Reader], notices: Notices
    ) -> None:
        self._fleets = fleets
        self._reader = reader
        self._notices = notices
        self._reads = SharedReads()

    async def listings(self) -> Mapping[str, Listing]:
        """Once any fleet has its listing, it is not kept waiting for a region that is silent."""
        tasks = {
            asyncio.ensure_future(whole(self._machines(fleet), "EC2")): fleet
            for fleet in self._fleets
        }
        found: dict[str, Listing] = {}
        pending = set(tasks)
        try:
            while pending:
                done, pending = await asyncio.wait(pending, timeout=_PULSE_CHECK_SECONDS)
                found |= {tasks[task].name: task.result() for task in done}
                if any(not isinstance(listing, Failure) for listing in found.values()):
                    for task in list(pending):
                        if outage := self._outage(tasks[task]):
                            found[tasks[task].name] = outage
                            pending.remove(task)
        finally:
            await cancel(tasks)
        return found

    async def sightings(self, fleet: Ec2Fleet, region: str) -> list[Sighting]:
        reader = self._reader(region)
        filters = filters_for([each for each in self._fleets if region in each.region])
        instances = await self._reads.once((region, filters), partial(reader.instances, filters))
        ours = await gently(seen for seen in instances.values() if fleet.selects(seen.outline))

        requests: Mapping[str, Json] = {}
        if any(seen.request_id for seen in ours):
            requests = await self.requests(region)
        statuses: Mapping[str, Json] = {}
        if any(seen.outline.power is Power.RUNNING for seen in ours):
            statuses = await self._reads.once((region, "statuses"), reader.statuses)
        ends: dict[str, Json] = {}
        for group in {group for seen in ours if (group := seen.suspected_group)}:
            read = partial(reader.terminations, group)
            ends |= await self._reads.once((region, "group", group), read)

        completed = await gently(
            replace(
                seen,
                request=requests.get(seen.request_id),
                status=statuses.get(seen.outline.id, {}),
                activity=ends.get(seen.outline.id, {}) if seen.suspected_group else {},
            )
            for seen in ours
        )
        self._warn_of_strays(fleet, completed)
        return completed

    async def requests(self, region: str) -> Mapping[str, Json]:
        return await self._reads.once((region, "requests"), self._reader(region).requests)

    async def aclose(self) -> None:
        await self._reads.aclose()

    async def _machines(self, fleet: Ec2Fleet) -> Sequence[Machine]:
        found = await together(self.sightings(fleet, each) for each in dict.fromkeys(fleet.region))
        return await gently(seen.machine() for within in found for seen in within)

    def _outage(self, fleet: Ec2Fleet) -> Failure | None:
        for region in fleet.region:
            pulse = self._reader(region).region.pulse
            if pulse.has_stopped:
                pulse.give_up()
                cause = f"EC2 in {region} is not answering"
                return error(Trouble.UNCERTAIN, TIMED_OUT, cause).failure
        return None

    def _warn_of_strays(self, fleet: Ec2Fleet, ours: Sequence[Sighting]) -> None:
        """A persistent request replaces a terminated instance with one that has no tags."""
        known = {seen.outline.id for seen in ours}
        for seen in ours:
            heir = (seen.request or {}).get("InstanceId")
            if heir and heir not in known and seen.outline.power is Power.GONE:
                cause = f"the spot request {seen.request_id} launched it after {seen.outline.id}"
                failure = error(
                    Trouble.NOT_FOUND, "Untagged", cause, "tag it, or cancel the request"
                )
                self._notices.warn(f"fleet {fleet.name} does not select {heir}", failure.failure)

"""One AWS account, as the engine sees it."""

import math
import time
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace

from fleetwatch.clouds.calls import LISTING_SECONDS, STEP_SECONDS, limited
from fleetwatch.clouds.ec2.abilities import GROUP_TAG
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.ec2.launching import launch_once
from fleetwatch.clouds.ec2.reader import Reader
from fleetwatch.clouds.ec2.region import Json, Region
from fleetwatch.clouds.ec2.survey import Survey
from fleetwatch.clouds.ec2.traces import traces_in
from fleetwatch.clouds.protocol import Listing
from fleetwatch.clouds.reporting import Notices, error, refuse_if_unsafe
from fleetwatch.config.settings import Fleet
from fleetwatch.model.launch import Launch
from fleetwatch.model.machine import Action, Machine
from fleetwatch.model.operation import Operation, Progress, Trouble
from fleetwatch.model.trace import Trace
from fleetwatch.util.aio import together

_METHODS = {
    Action.START: "start_instances",
    Action.STOP: "stop_instances",
    Action.REBOOT: "reboot_instances",
    Action.REPLACE: "terminate_instances",
}
# A terminated instance stays listed for about an hour, so one this young cannot have vanished.
_YOUNG_SECONDS = 300


class Ec2Cloud:
    def __init__(self, fleet: Ec2Fleet) -> None:
        self._account = fleet
        self._readers: dict[str, Reader] = {}
        self._notices = Notices()
        self._launched = _Recent(_YOUNG_SECONDS)
        self._stopped = _Recent(_YOUNG_SECONDS)

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        async with aclosing(self._survey(fleets)) as survey:
            listings = await survey.listings()
        return {
            name: [*map(self._less_our_stop, found)] if isinstance(found, Sequence) else found
            for name, found in listings.items()
        }

    async def get(self, machine: Machine) -> Machine | None:
        async with limited(STEP_SECONDS, "EC2"):
            if seen := await self._reader(machine.scope).one(machine):
                return self._less_our_stop(seen.machine())
        began = max(machine.started_at or 0, self._launched.when(machine.ref))
        if time.time() - began < _YOUNG_SECONDS:
            cause = f"EC2 does not show {machine.ref} yet; its reads lag behind a launch"
            raise error(Trouble.UNCERTAIN, "NotVisibleYet", cause)
        return None

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        refuse_if_unsafe(action, machine)
        if machine.owner and not machine.can and action is not Action.REPLACE:
            cause = f"will not {action} {machine.name}: {machine.why_not}"
            raise error(Trouble.UNSUPPORTED, "Unsafe", cause)
        region = self._reader(machine.scope).region
        async with limited(STEP_SECONDS, "EC2"):
            if action is Action.REPLACE and GROUP_TAG in machine.tags:
                # We have evidence of our own, which the group's grace period would discard.
                await region.act(
                    "set_instance_health",
                    InstanceId=machine.ref,
                    HealthStatus="Unhealthy",
                    ShouldRespectGracePeriod=False,
                )
                return None
            parameters: Json = {"InstanceIds": [machine.ref]}  # a bad id would fail any others
            if action is Action.STOP:
                self._stopped.note(machine.ref)
                parameters |= {"Force": True} if force else {}
            await region.act(_METHODS[action], **parameters)
        return None

    async def launch(self, launch: Launch) -> str:
        async with limited(STEP_SECONDS, "EC2"):
            instance_id = await launch_once(self._reader(launch.region), launch)
        self._launched.note(instance_id)
        return instance_id

    async def poll(self, token: str) -> Operation:
        return Operation(Progress.FORGOTTEN)  # EC2 keeps no record of a call

    async def traces(self, fleet: Fleet, since: float) -> Sequence[Trace]:
        if not isinstance(fleet, Ec2Fleet):
            return ()

        async def within(region: str) -> Sequence[Trace]:
            sightings = await survey.sightings(fleet, region)
            return [*traces_in(sightings, (await survey.requests(region)).values())]

        async with aclosing(self._survey([fleet])) as survey, limited(LISTING_SECONDS, "EC2"):
            found = await together(map(within, dict.fromkeys(fleet.region)))
        # EC2 rounds its times down to the second.
        recent = (trace for traces in found for trace in traces if trace.at >= since - since % 1)
        return sorted(recent, key=lambda trace: trace.at)

    async def close(self) -> None:
        for reader in self._readers.values():
            reader.region.close()

    def _reader(self, region: str) -> Reader:
        if region not in self._readers:
            self._readers[region] = Reader(Region(region, self._account), self._notices)
        return self._readers[region]

    def _survey(self, fleets: Sequence[Fleet]) -> Survey:
        ours = [fleet for fleet in fleets if isinstance(fleet, Ec2Fleet)]
        return Survey(ours, self._reader, self._notices)

    def _less_our_stop(self, machine: Machine) -> Machine:
        """A stale "running" beside a request that our own stop marked is no eviction notice."""
        if not machine.symptoms or self._stopped.when(machine.ref) < (machine.started_at or 0):
            return machine
        kept = (each for each in machine.symptoms if each.evidence.get("action") != "stop")
        return replace(machine, symptoms=tuple(kept))


class _Recent:
    """When we last did one thing to each instance, if that was lately."""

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

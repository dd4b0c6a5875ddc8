"""One Batch account, as the engine sees it."""

import time
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace

from fleetwatch.clouds.batch import nodes
from fleetwatch.clouds.batch.api import BATCH, Api, moment
from fleetwatch.clouds.batch.errors import NODE_GONE, POOL_GONE
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.batch.roster import Roster
from fleetwatch.clouds.batch.survey import Survey
from fleetwatch.clouds.batch.tasks import read_tasks
from fleetwatch.clouds.batch.traces import read_traces
from fleetwatch.clouds.calls import LISTING_SECONDS, STEP_SECONDS, limited, whole
from fleetwatch.clouds.protocol import Listing
from fleetwatch.clouds.reporting import error
from fleetwatch.config.settings import Fleet
from fleetwatch.model.machine import Action, Machine, Power, StopCause, StopRecord
from fleetwatch.model.operation import Operation, Progress, Trouble
from fleetwatch.model.task import Task
from fleetwatch.model.trace import Trace
from fleetwatch.util.aio import together

_CLOCKS_DIFFER = 900  # by how much ours may be ahead of Batch's
_ID_PRECISION = 0.001  # of the time in a machine's id


class BatchCloud:
    def __init__(self, fleet: BatchFleet) -> None:
        self._api = Api(fleet)
        self._roster = Roster()
        self._jobs_since: dict[str, float] = {}

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        ours = {fleet.name: fleet for fleet in fleets if isinstance(fleet, BatchFleet)}
        began = time.time()

        async def machines(fleet: BatchFleet) -> Sequence[Machine]:
            found = await survey.selected(fleet, self._jobs_since.get(fleet.name, 0))
            self._jobs_since[fleet.name] = began - _CLOCKS_DIFFER
            return [node.machine for node in found]

        async with self._survey() as survey:
            listings = await together(whole(machines(fleet), BATCH) for fleet in ours.values())
        # Tagged again, so that each fleet sees the jobs for which another selects the same node.
        return {
            name: [*map(self._roster.tagged, each)] if isinstance(each, Sequence) else each
            for name, each in zip(ours, listings, strict=True)
        }

    async def get(self, machine: Machine) -> Machine | None:
        async with limited(STEP_SECONDS, BATCH):
            self._roster.recall(machine)
            path = ("pools", machine.scope, "nodes", machine.name)
            body = await self._api.one(*path, select=nodes.FIELDS, gone=NODE_GONE)
            if body is not None:
                found = nodes.parse_node(self._api.url, machine.scope, body).machine
                self._roster.saw(found)
                if found.id == machine.id:
                    return self._roster.tagged(found)
            stop = StopRecord(StopCause.REQUESTED, await self._why_gone(machine))
            gone = replace(machine, power=Power.GONE, stop=stop, symptoms=())
            return replace(gone, undergoing=None, undergoing_since=None)

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        cause = f"will not {action} {machine.name}: {nodes.WHY_NOT}"
        raise error(Trouble.UNSUPPORTED, "Unsafe", cause)

    async def poll(self, token: str) -> Operation:
        return Operation(Progress.FORGOTTEN)  # `begin` gives out no tokens

    async def tasks(self, fleet: Fleet, since: float) -> Sequence[Task]:
        assert isinstance(fleet, BatchFleet)
        async with limited(LISTING_SECONDS, BATCH), self._survey() as survey:
            return await read_tasks(survey, fleet, since)

    async def traces(self, fleet: Fleet, since: float) -> Sequence[Trace]:
        assert isinstance(fleet, BatchFleet)
        async with limited(LISTING_SECONDS, BATCH), self._survey() as survey:
            return await read_traces(survey, fleet, since)

    async def close(self) -> None:
        await self._api.close()

    def _survey(self) -> aclosing[Survey]:
        return aclosing(Survey(self._api, self._roster))

    async def _why_gone(self, machine: Machine) -> str:
        fields = "id,state,creationTime"
        pool = await self._api.one("pools", machine.scope, select=fields, gone=POOL_GONE)
        if (
            pool is None
            or pool.get("state") == "deleting"
            or (moment(pool.get("creationTime")) or 0)
            > nodes.allocation_of(machine) + _ID_PRECISION
        ):
            return "its pool was deleted"
        return "it was removed from its pool"

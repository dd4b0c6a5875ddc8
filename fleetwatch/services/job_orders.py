"""`job start` and `job stop`: an order for a job."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Literal

from fleetwatch.config.settings import Config
from fleetwatch.engine.world import World
from fleetwatch.jobs.ledger import standings
from fleetwatch.model.event import Entry, Event
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.job import JOB_ORDERS, Cause, JobEvent, JobOrder, JobRecord, Phase
from fleetwatch.model.text import plain
from fleetwatch.policy import order_progress
from fleetwatch.policy.jobs.standing import JobStanding
from fleetwatch.services.errors import UsageError
from fleetwatch.services.order_follower import (
    OnEvent,
    OrderFollower,
    OrderResult,
    engine_for_orders,
)
from fleetwatch.services.targets import job_named, person
from fleetwatch.util.time_limit import run_for


class StartOrStop:
    """One order for a job, from when it is given until its result."""

    def __init__(
        self,
        kind: Literal["start", "stop"],
        name: str,
        config: Config,
        world: World,
        *,
        assume_dead: bool = False,
    ) -> None:
        self._kind, self._name, self._assume_dead = kind, name, assume_dead
        self._config, self._world, self._store = config, world, world.store
        self._failure: str | None = None  # of the listing that the order waits for

    async def run(
        self, timeout: float, interrupted: asyncio.Event, on_event: OnEvent
    ) -> OrderResult:
        job = job_named(self._name, await standings(self._store, self._config)).job
        fleet = self._fleet_of(job)
        follower = await OrderFollower.start(self._store, self._is_relevant, on_event)
        order = await self._give(job, fleet)
        async with engine_for_orders(self._config.fleet, self._world, [fleet]):
            following = follower.until(partial(self._is_over, fleet, order))
            await run_for(timeout, following, interrupted)
        latest = await self._read()
        await follower.catch_up()
        return self._result(latest, order, follower.events)

    def _fleet_of(self, job: JobRecord) -> str:
        spec = next((spec for spec in self._config.job if spec.name == job.name), None)
        is_watched = any(fleet.name == job.fleet for fleet in self._config.fleet)
        if spec and not (job.is_live and is_watched):
            return spec.fleet
        if not is_watched:
            raise UsageError(
                f"fleet {job.fleet} has job {job.name}; put that fleet back in the config"
            )
        if spec is None and self._kind == "start":
            raise UsageError(f"job {job.name} is no longer in the config; put it back to start it")
        return job.fleet

    async def _give(self, job: JobRecord, fleet: str) -> JobOrder:
        at, by = self._world.clock(), person()
        # After the last order, even if that was dated by a clock that is ahead of ours.
        given_at = max(at.steady, job.order.at + 0.001 if job.order else 0)
        order = JobOrder(self._kind, by, given_at, self._assume_dead)
        reason = f"{by} ordered a {self._kind}"
        if self._assume_dead:
            reason += ", and says that silent members are dead"
        event = Event(JobEvent.ORDERED, fleet, job=job.name, code=self._kind, reason=reason)
        await self._store.desk.leave(fleet, [JOB_ORDERS.put(job.name, order)], [event], at)
        return order

    async def _is_over(self, fleet: str, order: JobOrder) -> bool:
        job = (await self._read()).job
        if order_progress.job_has_taken(job, order):
            return order_progress.job_has_settled(job, order)
        listing, records = await self._store.load(fleet)
        is_listed_since = (listing.listed_at or 0) > order.at
        if is_listed_since and order_progress.job_is_out_of_reach(job, fleet, records):
            return True
        if listing.failure and listing.tried_at > order.at:
            self._failure = listing.failure.message
            return True
        return False

    async def _read(self) -> JobStanding:
        return job_named(self._name, await standings(self._store, self._config, also=self._name))

    def _is_relevant(self, entry: Entry) -> bool:
        return entry.get("job") == self._name

    def _result(self, latest: JobStanding, order: JobOrder, events: Sequence[Entry]) -> OrderResult:
        job = latest.job
        obeyed = order_progress.job_has_obeyed(job, order)
        note = f"the fleet cannot be listed: {self._failure}" if self._failure else latest.note
        state = f"{job.phase}: {note}" if note else job.phase
        summary = plain(f"Job {job.name} is {state}.", 1000)
        if not obeyed:
            summary += " The order stands, for the daemon or the next sweep."

        has_exited_0 = job.generation is not None and job.generation.cause is Cause.DONE
        did_not_start = self._kind == "start" and not (job.phase is Phase.RUNNING or has_exited_0)
        if self._failure:
            code = ExitCode.UNREACHABLE
        elif not obeyed or did_not_start or latest.needs_attention:
            code = ExitCode.ATTENTION
        else:
            code = ExitCode.OK
        return OrderResult({"jobs": [latest.as_json()]}, events, (), summary, code)

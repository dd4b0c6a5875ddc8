"""One look at an account: its pools, jobs and nodes, each read once however many fleets ask."""

import math
from dataclasses import dataclass, replace

from fleetwatch.clouds.batch import nodes
from fleetwatch.clouds.batch.api import Api, changed_since, moment
from fleetwatch.clouds.batch.errors import POOL_GONE
from fleetwatch.clouds.batch.fleet import BatchFleet, matches
from fleetwatch.clouds.batch.nodes import Node
from fleetwatch.clouds.batch.roster import Roster
from fleetwatch.clouds.calls import SharedReads
from fleetwatch.util.aio import together


@dataclass(frozen=True, slots=True)
class Job:
    id: str
    pool: str  # in lower case; empty until an auto pool has been made
    until: float  # when it ended, or infinity


class Survey(SharedReads):
    def __init__(self, api: Api, roster: Roster) -> None:
        super().__init__()
        self.api = api
        self.roster = roster

    async def selected(self, fleet: BatchFleet, jobs_since: float = 0) -> list[Node]:
        """The jobs that ended before `jobs_since` have already left their mark in the roster."""
        created = await self.once("pools", self._read_pools)
        self.roster.pools_with_jobs &= created.keys()
        pools = set(filter(fleet.allows_pool, created))
        jobs: dict[str, list[Job]] = {}
        if fleet.jobs and pools:
            for job in await self.jobs(fleet, max(jobs_since, min(created.values()))):
                jobs.setdefault(job.pool, []).append(job)
            pools &= jobs.keys() | self.roster.pools_with_jobs
        found = [
            self._tagged(node, fleet, jobs.get(node.machine.scope, []))
            for members in await together(map(self.nodes, sorted(pools)))
            for node in members
        ]
        return [node for node in found if fleet.selects(node.machine)]

    async def jobs(self, fleet: BatchFleet, since: float) -> list[Job]:
        """The fleet's jobs, but for those that had ended by then."""
        jobs = await self.once(("jobs", since), lambda: self._read_jobs(since))
        return [job for job in jobs if fleet.allows_job(job.id) and fleet.allows_pool(job.pool)]

    async def nodes(self, pool: str) -> list[Node]:
        return await self.once(("nodes", pool), lambda: self._read_nodes(pool))

    def _tagged(self, node: Node, fleet: BatchFleet, jobs: list[Job]) -> Node:
        # One job for each pattern will do, or a busy pool's tags would grow for ever.
        known = self.roster.recall(node.machine).jobs
        for pattern in fleet.jobs:
            if not any(matches(job, [pattern]) for job in known):
                served = (job.id for job in jobs if job.until >= node.allocated_at)
                if job := next((job for job in served if matches(job, [pattern])), None):
                    known.add(job)
        return replace(node, machine=self.roster.tagged(node.machine))

    async def _read_pools(self) -> dict[str, float]:
        pools = await self.api.all("pools", select="id,creationTime")
        return {pool["id"].lower(): moment(pool.get("creationTime")) or 0 for pool in pools}

    async def _read_jobs(self, since: float) -> list[Job]:
        where = f"(state ne 'completed') or ({changed_since(since)})"
        jobs = []
        for body in await self.api.all("jobs", select="id,executionInfo", where=where):
            run = body.get("executionInfo") or {}
            pool = (run.get("poolId") or "").lower()
            jobs.append(Job(body["id"], pool, moment(run.get("endTime")) or math.inf))
        return jobs

    async def _read_nodes(self, pool: str) -> list[Node]:
        bodies = await self.api.all("pools", pool, "nodes", select=nodes.FIELDS, gone=POOL_GONE)
        found = [nodes.parse_node(self.api.url, pool, body) for body in bodies]
        for node in found:
            self.roster.saw(node.machine)
        return found

"""Lists a Batch account's pools, jobs and nodes, and parses a node into a Machine."""

from __future__ import annotations

import math
import time
from collections import OrderedDict
from dataclasses import dataclass, field, replace
from datetime import datetime

from fleetwatch.clouds.batch.client import (
    POOL_GONE,
    SERVICE,
    BatchApi,
    Json,
    changed_since,
    parse_time,
)
from fleetwatch.clouds.batch.fleet import JOBS_TAG, BatchFleet, matches
from fleetwatch.clouds.batch.stops import stop_record
from fleetwatch.clouds.calls import SharedReads
from fleetwatch.model.cloud_events import CloudEventKind
from fleetwatch.model.events import timestamp
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Machine, Power
from fleetwatch.util.aio import gather_or_cancel
from fleetwatch.util.text import plain

NODE_FIELDS = (
    "id,state,stateTransitionTime,lastBootTime,allocationTime,"
    "ipAddress,vmSize,isDedicated,errors,startTaskInfo"
)
WHY_NOT = "repairs are left to Azure Batch"

_STATES = {
    Power.RUNNING: "idle running offline waitingforstarttask starttaskfailed unusable unknown",
    Power.STARTING: "creating starting rebooting reimaging upgradingos",
    Power.STOPPING: "deallocating leavingpool",
    Power.STOPPED: "preempted deallocated",
}
_POWER = {state: power for power, states in _STATES.items() for state in states.split()}
_UNDERGOING = {"rebooting": CloudEventKind.REBOOTED, "reimaging": CloudEventKind.REIMAGED}

_MOST_NAMES = 50_000  # node names to remember; the least recently used are forgotten


class BatchListing(SharedReads):
    """One listing of an account. Each read is made once, however many fleets need it."""

    def __init__(self, api: BatchApi, known_nodes: KnownNodes) -> None:
        super().__init__()
        self.api = api
        self.known_nodes = known_nodes

    async def selected(self, fleet: BatchFleet, jobs_since: float = 0) -> list[BatchNode]:
        """The fleet's nodes. Jobs that ended before `jobs_since` are already in `known_nodes`."""
        created = await self.once("pools", self._read_pools)
        self.known_nodes.pools_with_jobs &= created.keys()
        pools = set(filter(fleet.allows_pool, created))
        jobs: dict[str, list[BatchJob]] = {}
        if fleet.jobs and pools:
            for job in await self.jobs(fleet, max(jobs_since, min(created.values()))):
                jobs.setdefault(job.pool, []).append(job)
            pools &= jobs.keys() | self.known_nodes.pools_with_jobs
        found = [
            self._tagged(node, fleet, jobs.get(node.machine.scope, []))
            for members in await gather_or_cancel(map(self.nodes, sorted(pools)))
            for node in members
        ]
        return [node for node in found if fleet.selects(node.machine)]

    async def jobs(self, fleet: BatchFleet, since: float) -> list[BatchJob]:
        """The fleet's jobs, except those that ended before `since`."""
        jobs = await self.once(("jobs", since), lambda: self._read_jobs(since))
        return [job for job in jobs if fleet.allows_job(job.id) and fleet.allows_pool(job.pool)]

    async def nodes(self, pool: str) -> list[BatchNode]:
        return await self.once(("nodes", pool), lambda: self._read_nodes(pool))

    def _tagged(self, node: BatchNode, fleet: BatchFleet, jobs: list[BatchJob]) -> BatchNode:
        """Tag a node with the fleet's jobs that it may have served."""
        # Keep only one job for each pattern, or a busy pool's tags would grow without limit.
        known = self.known_nodes.recall(node.machine).jobs
        for pattern in fleet.jobs:
            if not any(matches(job, [pattern]) for job in known):
                served = (job.id for job in jobs if job.until >= node.allocated_at)
                if job := next((job for job in served if matches(job, [pattern])), None):
                    known.add(job)
        return replace(node, machine=self.known_nodes.tagged(node.machine))

    async def _read_pools(self) -> dict[str, float]:
        pools = await self.api.all("pools", select="id,creationTime")
        return {pool["id"].lower(): parse_time(pool.get("creationTime")) or 0 for pool in pools}

    async def _read_jobs(self, since: float) -> list[BatchJob]:
        where = f"(state ne 'completed') or ({changed_since(since)})"
        jobs = []
        for body in await self.api.all("jobs", select="id,executionInfo", where=where):
            run = body.get("executionInfo") or {}
            pool = (run.get("poolId") or "").lower()
            jobs.append(BatchJob(body["id"], pool, parse_time(run.get("endTime")) or math.inf))
        return jobs

    async def _read_nodes(self, pool: str) -> list[BatchNode]:
        bodies = await self.api.all("pools", pool, "nodes", select=NODE_FIELDS, gone=POOL_GONE)
        found = [parse_node(self.api.url, pool, body) for body in bodies]
        for node in found:
            self.known_nodes.saw(node.machine)
        return found


@dataclass(frozen=True, slots=True)
class BatchJob:
    """A Batch job, which selects the nodes of its pool."""

    id: str
    pool: str  # in lower case; empty until an auto pool has been made
    until: float  # when it ended, or infinity


@dataclass(frozen=True, slots=True)
class BatchNode:
    """A compute node: its Machine, and the other fields needed to build its cloud events."""

    machine: Machine
    state: str
    state_since: float | None
    allocated_at: float
    errors: str


def parse_node(account_url: str, pool: str, body: Json) -> BatchNode:
    name, state = body["id"], str(body.get("state")).lower()
    allocated_at = datetime.fromisoformat(body["allocationTime"]).timestamp()
    errors = "; ".join(sorted({describe_error(error) for error in body.get("errors") or ()}))
    since = parse_time(body.get("stateTransitionTime"))
    machine = Machine(
        id=id_prefix(account_url, pool, name) + timestamp(allocated_at),
        name=name,
        cloud="azure-batch",
        ref=f"{account_url}/pools/{pool.lower()}/nodes/{name}",
        power=_POWER.get(state, Power.UNKNOWN),
        scope=pool.lower(),
        size=body.get("vmSize") or "",
        spot=body.get("isDedicated") is False,
        private_address=body.get("ipAddress"),
        why_not=WHY_NOT,
        stop=stop_record(state),
        started_at=parse_time(body.get("lastBootTime")),
        owner=SERVICE,
        symptoms=_symptoms(state, errors, body.get("startTaskInfo") or {}),
        undergoing=_UNDERGOING.get(state),
        undergoing_since=since if state in _UNDERGOING else None,
    )
    return BatchNode(machine, state, since, allocated_at, errors)


def _symptoms(state: str, errors: str, start_task: Json) -> tuple[Symptom, ...]:
    match state:
        case "unusable":
            message = f"Batch calls it unusable ({errors or 'it gives no reason'})"
            return (Symptom("batch.unusable", plain(message)),)
        case "starttaskfailed":
            why = describe_error(start_task.get("failureInfo") or {})
            message = f"its start task failed ({why})"
            evidence = {"exit_code": start_task["exitCode"]} if "exitCode" in start_task else {}
            return (Symptom("batch.start_task_failed", message, evidence),)
        case "unknown":
            return (Symptom("batch.unknown", "Batch has lost contact with it"),)
    return ()


def id_prefix(account_url: str, pool: str, node: str) -> str:
    """The start of the id of every node that has had this name. Batch reuses names."""
    return f"batch:{account_url.partition('://')[2]}/{pool}/{node}@".lower()


def allocation_time(machine: Machine) -> float:
    return datetime.fromisoformat(machine.id.rpartition("@")[2]).timestamp()


def describe_error(error: Json) -> str:
    """A node's error or a task's failure, in Batch's code and words."""
    parts = [str(error[key]) for key in ("code", "message") if error.get(key)]
    return plain(": ".join(parts), 200).removesuffix(".") or "Batch gave no reason"


class KnownNodes:
    """The nodes that we have seen, since Batch forgets a node, pool or job once it is deleted."""

    def __init__(self) -> None:
        self._by_prefix: OrderedDict[str, dict[str, KnownNode]] = OrderedDict()
        self.pools_with_jobs: set[str] = set()

    def recall(self, machine: Machine) -> KnownNode:
        """What is known of a node. It also learns from `machine`, which may be a stored one."""
        prefix = machine.id.rpartition("@")[0] + "@"
        same_name = self._by_prefix.setdefault(prefix, {})
        self._by_prefix.move_to_end(prefix)
        if len(self._by_prefix) > _MOST_NAMES:
            self._by_prefix.popitem(last=False)
        known = same_name.setdefault(machine.id, KnownNode(machine.id, allocation_time(machine)))
        known.first_boot_seen = known.first_boot_seen or machine.started_at
        known.jobs.update(machine.tags.get(JOBS_TAG, "").split())
        return known

    def saw(self, machine: Machine) -> None:
        self.recall(machine).seen_at = time.time()

    def tagged(self, machine: Machine) -> Machine:
        """The machine, tagged with every job that has selected it."""
        jobs = self.recall(machine).jobs
        if not jobs:
            return machine
        self.pools_with_jobs.add(machine.scope)
        return replace(machine, tags={JOBS_TAG: " ".join(sorted(jobs))})

    def named_at(self, prefix: str, at: float) -> KnownNode | None:
        """The node that had this name at that time, as far as we know."""
        same_name = self._by_prefix.get(prefix, {}).values()
        earlier = [node for node in same_name if node.allocated_at <= at]
        return max(earlier, key=lambda node: node.allocated_at, default=None)


@dataclass(slots=True)
class KnownNode:
    """What this process has learnt of one node."""

    id: str
    allocated_at: float
    seen_at: float = 0
    first_boot_seen: float | None = None
    jobs: set[str] = field(default_factory=set)

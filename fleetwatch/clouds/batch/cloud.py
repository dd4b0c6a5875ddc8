"""The `Cloud` of Azure Batch, with its cloud events and its tasks."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace

from fleetwatch.clouds.batch.client import (
    JOB_GONE,
    NODE_GONE,
    SERVICE,
    TASK_GONE,
    BatchApi,
    Json,
    changed_since,
    parse_time,
)
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.batch.listing import (
    NODE_FIELDS,
    WHY_NOT,
    BatchJob,
    BatchListing,
    BatchNode,
    KnownNodes,
    allocation_time,
    describe_error,
    id_prefix,
    parse_node,
)
from fleetwatch.clouds.batch.stops import removal_record
from fleetwatch.clouds.calls import LISTING_SECONDS, STEP_SECONDS, cloud_timeout, listing_or_failure
from fleetwatch.clouds.protocol import Listing, cloud_error
from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import ErrorKind, Operation, OperationProgress
from fleetwatch.model.cloud_events import Actor, CloudEvent, CloudEventKind
from fleetwatch.model.cloud_tasks import CloudTask, TaskPlacement
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.util.aio import gather_or_cancel

_TASK_FIELDS = (
    "id,state,stateTransitionTime,previousState,previousStateTransitionTime,"
    "executionInfo,nodeInfo,multiInstanceSettings"
)
_SUBTASK_FIELDS = "id,nodeInfo,startTime,endTime,exitCode,result,failureInfo"

# A first boot comes minutes after allocation, so only a boot this much later implies a restart.
_LATEST_FIRST_BOOT_SECONDS = 3600
_EVENT_BY_STATE = {
    "preempted": (CloudEventKind.EVICTED, Actor.PLATFORM, "preempted by Azure"),
    "rebooting": (CloudEventKind.REBOOTED, Actor.UNKNOWN, "rebooted"),
    "reimaging": (CloudEventKind.REIMAGED, Actor.UNKNOWN, "reimaged"),
    "upgradingos": (CloudEventKind.REIMAGED, Actor.PLATFORM, "given an OS upgrade by Batch"),
    "unusable": (CloudEventKind.HOST_FAILED, Actor.UNKNOWN, "marked unusable by Batch"),
    "deallocating": (CloudEventKind.STOPPED, Actor.CALLER, "deallocated through Batch"),
    "deallocated": (CloudEventKind.STOPPED, Actor.CALLER, "deallocated through Batch"),
    "leavingpool": (CloudEventKind.DELETED, Actor.UNKNOWN, "removed from its pool"),
}

_CLOCK_SKEW_SECONDS = 900  # by how much our clock may be ahead of Batch's


class BatchCloud:
    """One Batch account, as the engine sees it. It refuses every action."""

    def __init__(self, fleet: BatchFleet) -> None:
        self._api = BatchApi(fleet)
        self._known_nodes = KnownNodes()
        self._jobs_since: dict[str, float] = {}

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        ours = {fleet.name: fleet for fleet in fleets if isinstance(fleet, BatchFleet)}
        began = time.time()

        async def machines(fleet: BatchFleet) -> Sequence[Machine]:
            found = await listing.selected(fleet, self._jobs_since.get(fleet.name, 0))
            self._jobs_since[fleet.name] = began - _CLOCK_SKEW_SECONDS
            return [node.machine for node in found]

        async with self._new_listing() as listing:
            listings = await gather_or_cancel(
                listing_or_failure(machines(fleet), SERVICE) for fleet in ours.values()
            )
        # Tag the nodes again: another fleet's listing may have added jobs to a shared node.
        return {
            name: [*map(self._known_nodes.tagged, listed)]
            if isinstance(listed, Sequence)
            else listed
            for name, listed in zip(ours, listings, strict=True)
        }

    async def get(self, machine: Machine) -> Machine | None:
        async with cloud_timeout(STEP_SECONDS, SERVICE):
            self._known_nodes.recall(machine)
            path = ("pools", machine.scope, "nodes", machine.name)
            body = await self._api.one(*path, select=NODE_FIELDS, gone=NODE_GONE)
            if body is not None:
                found = parse_node(self._api.url, machine.scope, body).machine
                self._known_nodes.saw(found)
                if found.id == machine.id:
                    return self._known_nodes.tagged(found)
            stop = await removal_record(self._api, machine.scope, allocation_time(machine))
            gone = replace(machine, power=Power.GONE, stop=stop, symptoms=())
            return replace(gone, undergoing=None, undergoing_since=None)

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        cause = f"will not {action} {machine.name}: {WHY_NOT}"
        raise cloud_error(ErrorKind.UNSUPPORTED, "Unsafe", cause)

    async def poll(self, token: str) -> Operation:
        return Operation(OperationProgress.FORGOTTEN)  # `begin` gives out no tokens

    async def tasks(self, fleet: Fleet, since: float) -> Sequence[CloudTask]:
        assert isinstance(fleet, BatchFleet)
        async with cloud_timeout(LISTING_SECONDS, SERVICE), self._new_listing() as listing:
            return await _read_tasks(listing, fleet, since)

    async def cloud_events(self, fleet: Fleet, since: float) -> Sequence[CloudEvent]:
        assert isinstance(fleet, BatchFleet)
        async with cloud_timeout(LISTING_SECONDS, SERVICE), self._new_listing() as listing:
            return await _read_cloud_events(listing, fleet, since)

    async def close(self) -> None:
        await self._api.close()

    def _new_listing(self) -> aclosing[BatchListing]:
        return aclosing(BatchListing(self._api, self._known_nodes))


async def _read_cloud_events(
    listing: BatchListing, fleet: BatchFleet, since: float
) -> list[CloudEvent]:
    """Infer events from each node's latest state and boot time. Batch keeps no audit log."""
    nodes = await listing.selected(fleet)
    boots = {
        node.machine.id: (node, booted)
        for node in nodes
        if (booted := node.machine.started_at) and booted >= since
    }
    restarted = {
        key
        for key, (node, booted) in boots.items()
        if booted - node.allocated_at > _LATEST_FIRST_BOOT_SECONDS
        or (listing.known_nodes.recall(node.machine).first_boot_seen or booted) < booted
    }
    if boots.keys() - restarted:  # a task that began before the boot shows a restart too
        restarted.update(
            part.machine_id
            for task in await _read_tasks(listing, fleet, since)
            for part in task.placements
            if part.began and part.machine_id in boots and part.began < boots[part.machine_id][1]
        )
    events = (event for node in nodes for event in _events_of(node, node.machine.id in restarted))
    return sorted((event for event in events if event.at >= since), key=lambda event: event.at)


def _events_of(node: BatchNode, restarted: bool) -> Iterator[CloudEvent]:
    machine = node.machine

    def event(at: float, what: CloudEventKind, actor: Actor, detail: str) -> CloudEvent:
        return CloudEvent(machine.ref.lower(), machine.name, at, what, actor, detail, "Batch")

    yield event(node.allocated_at, CloudEventKind.CREATED, Actor.PLATFORM, "added to its pool")
    if machine.started_at and restarted:
        detail = "restarted or reprovisioned"
        yield event(machine.started_at, CloudEventKind.REBOOTED, Actor.UNKNOWN, detail)
    elif machine.started_at:
        yield event(machine.started_at, CloudEventKind.STARTED, Actor.UNKNOWN, "started")
    if node.state in _EVENT_BY_STATE and node.state_since:
        what, actor, detail = _EVENT_BY_STATE[node.state]
        errors = f" ({node.errors})" if node.errors else ""
        yield event(node.state_since, what, actor, detail + errors)


async def _read_tasks(listing: BatchListing, fleet: BatchFleet, since: float) -> list[CloudTask]:
    jobs = await listing.jobs(fleet, since)
    by_job = await gather_or_cancel(_tasks_of(listing, job, since) for job in jobs)
    return [task for tasks in by_job for task in tasks]


async def _tasks_of(listing: BatchListing, job: BatchJob, since: float) -> list[CloudTask]:
    where = f"(state eq 'running') or ({changed_since(since)})"
    path = ("jobs", job.id, "tasks")
    bodies = await listing.api.all(*path, select=_TASK_FIELDS, where=where, gone=JOB_GONE)
    # A task that has only ever waited in the queue has nothing to record yet.
    bodies = [body for body in bodies if body["state"] != "active" or body.get("previousState")]
    multi_node = [body for body in bodies if _instances(body) > 1]
    answers = await gather_or_cancel(
        listing.api.all(*path, body["id"], "subtasksinfo", select=_SUBTASK_FIELDS, gone=TASK_GONE)
        for body in multi_node
    )
    subtasks = {body["id"]: answer for body, answer in zip(multi_node, answers, strict=True)}
    return [await _parse_task(listing, job, body, subtasks.get(body["id"], [])) for body in bodies]


async def _parse_task(
    listing: BatchListing, job: BatchJob, body: Json, subtasks: list[Json]
) -> CloudTask:
    run = body.get("executionInfo") or {}
    primary = {**run, "id": 0, "nodeInfo": body.get("nodeInfo")}
    if body["state"] == "active" and body.get("previousState") == "running":
        # The task was requeued, so only its state changes give the times of the interrupted run.
        primary["startTime"] = body.get("previousStateTransitionTime")
        primary["endTime"] = body.get("stateTransitionTime")
    parts = {part["id"]: part for part in (*subtasks, primary)}
    placements = [await _placement(listing, job, parts[number]) for number in sorted(parts)]
    is_over = body["state"] == "completed"
    end_time = run.get("endTime") or body.get("stateTransitionTime")
    return CloudTask(
        job=job.id,
        id=body["id"],
        pool=_pool(job, primary),
        state=body["state"],
        began=parse_time(primary.get("startTime")),
        ended=parse_time(end_time) if is_over else None,
        exit_code=run.get("exitCode"),
        failure=_failure(run) if is_over else None,
        retries=run.get("retryCount") or 0,
        placements=tuple(filter(None, placements)),
    )


async def _placement(listing: BatchListing, job: BatchJob, part: Json) -> TaskPlacement | None:
    """Which node ran a task or subtask, and when."""
    name = (part.get("nodeInfo") or {}).get("nodeId")
    if not name:
        return None
    pool = _pool(job, part)
    began, ended = parse_time(part.get("startTime")), parse_time(part.get("endTime"))
    prefix = id_prefix(listing.api.url, pool, name)
    at = began or ended or math.inf
    known = listing.known_nodes.named_at(prefix, at)
    if known is None or known.seen_at < at:
        await listing.nodes(pool)  # a node that we have not seen may now have this name
        known = listing.known_nodes.named_at(prefix, at)
    machine_id = known.id if known else prefix
    return TaskPlacement(
        machine_id, name, part["id"], began, ended, part.get("exitCode"), _failure(part)
    )


def _instances(task: Json) -> int:
    return int((task.get("multiInstanceSettings") or {}).get("numberOfInstances") or 1)


def _pool(job: BatchJob, part: Json) -> str:
    """A job can be moved to another pool, so prefer the pool of the node that ran the task."""
    return str((part.get("nodeInfo") or {}).get("poolId") or job.pool).lower()


def _failure(run: Json) -> str | None:
    failed = run.get("failureInfo") or run.get("result") == "failure"
    return describe_error(run.get("failureInfo") or {}) if failed else None

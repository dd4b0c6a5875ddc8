"""A pretend Azure Batch account: what it holds, its controls, and its API.

Its nodes have no guests: they exist in the API alone. Like Batch, the API answers 400 to any
$filter or $select that it does not know.
"""

import asyncio
import hashlib
import itertools
import operator
import re
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from ipaddress import IPv4Address
from typing import Any, TypeVar

from aiohttp import web

from fleetwatch.lab.azure import identity
from fleetwatch.lab.gateway import Call, Cursor, Gateway
from fleetwatch.lab.model import ApiError, LabError, Timings

Json = dict[str, Any]

_serials = itertools.count()

_DAY = 24 * 3600
_BAD_EXIT = {
    "category": "usererror",
    "code": "FailureExitCode",
    "message": "The task exited with an exit code representing a failure",
}
_FIRST_BOOT = 270  # seconds after the allocation, as in a real pool

_STATE = "id state stateTransitionTime"
_PREVIOUS = "previousState previousStateTransitionTime"
_PROPERTIES = {
    "pool": f"{_STATE} creationTime",
    "node": f"{_STATE} lastBootTime allocationTime ipAddress vmSize isDedicated errors "
    "startTaskInfo",
    "job": f"{_STATE} creationTime poolInfo executionInfo",
    "task": f"{_STATE} {_PREVIOUS} executionInfo nodeInfo multiInstanceSettings",
    "subtask": f"{_STATE} nodeInfo startTime endTime exitCode result failureInfo",
}
_BY_STATE = re.compile(r"state (eq|ne) '(\w+)'")
_BY_TIME = re.compile(r"stateTransitionTime (eq|ne|ge|gt|le|lt) (?i:datetime)'([^']+)'")

T = TypeVar("T")

_ROUTES = {
    "batch_pools": "/pools",
    "batch_pool": "/pools/([^/]+)",
    "batch_nodes": "/pools/([^/]+)/nodes",
    "batch_node": "/pools/([^/]+)/nodes/([^/]+)",
    "batch_jobs": "/jobs",
    "batch_tasks": "/jobs/([^/]+)/tasks",
    "batch_subtasks": "/jobs/([^/]+)/tasks/([^/]+)/subtasksinfo",
}


@dataclass(eq=False, kw_only=True)
class Entity:
    """Anything in Batch that has an id and a state. `body` is how the API shows it."""

    id: str
    state: str
    since: float = field(default_factory=time.time)
    previous: tuple[str, float] | None = None
    serial: int = field(default_factory=lambda: next(_serials))

    def enter(self, state: str, at: float | None = None) -> None:
        self.previous = self.state, self.since
        self.state, self.since = state, at or time.time()

    def body(self) -> Json:
        return {"id": self.id, "state": self.state, "stateTransitionTime": _time(self.since)}


@dataclass(eq=False, kw_only=True)
class Node(Entity):
    """One machine of a pool."""

    pool: str
    spot: bool
    address: str
    allocated_at: float
    booted_at: float
    errors: list[Json] = field(default_factory=list)
    start_task: Json | None = None

    def body(self) -> Json:
        return super().body() | _present(
            lastBootTime=None if self.state == "unusable" else _time(self.booted_at),
            allocationTime=_time(self.allocated_at),
            ipAddress=self.address,
            vmSize="standard_hb120rs_v3",
            isDedicated=not self.spot,
            errors=self.errors or None,
            startTaskInfo=self.start_task,
        )


@dataclass(eq=False, kw_only=True)
class Pool(Entity):
    """A group of nodes that jobs run on."""

    created_at: float
    nodes: list[Node] = field(default_factory=list)

    def body(self) -> Json:
        return super().body() | {"creationTime": _time(self.created_at)}


@dataclass(eq=False, kw_only=True)
class Part:
    """What one node does for a task."""

    node: Node
    began: float
    ended: float | None = None
    exit_code: int | None = None
    failure: Json | None = None

    def place(self) -> Json:
        return {"poolId": self.node.pool, "nodeId": self.node.id}

    def run(self) -> Json:
        return _present(
            startTime=_time(self.began),
            endTime=_time(self.ended),
            exitCode=self.exit_code,
            failureInfo=self.failure,
            result=("failure" if self.failure else "success") if self.ended else None,
        )


@dataclass(eq=False, kw_only=True)
class Task(Entity):
    """One command of a job, on one node or on several."""

    job: str
    instances: int
    parts: list[Part] = field(default_factory=list)  # of its latest run; the primary is first
    retries: int = 0

    def body(self) -> Json:
        run = self.parts[0].run() if self.state != "active" else {}
        return super().body() | _present(
            previousState=self.previous and self.previous[0],
            previousStateTransitionTime=self.previous and _time(self.previous[1]),
            executionInfo={**run, "retryCount": self.retries, "requeueCount": 0},
            nodeInfo=self.parts[0].place() if self.parts else None,
            multiInstanceSettings=(
                {"numberOfInstances": self.instances, "coordinationCommandLine": "cmd /c smpd -d"}
                if self.instances > 1
                else None
            ),
        )

    def subtasks(self) -> list[Json]:
        """The subtasks as the API lists them, which excludes the primary."""
        parts = self.parts[1:] if self.state != "active" else []
        return [
            {"id": number, "state": self.state, "nodeInfo": part.place(), **part.run()}
            for number, part in enumerate(parts, 1)
        ]


@dataclass(eq=False, kw_only=True)
class Job(Entity):
    """A group of tasks that run on one pool."""

    pool: str
    auto_pool: bool
    created_at: float
    tasks: dict[str, Task] = field(default_factory=dict)  # by id in lower case

    def body(self) -> Json:
        ended = self.since if self.state == "completed" else None
        auto = {"autoPoolSpecification": {"poolLifetimeOption": "job"}}
        return super().body() | {
            "creationTime": _time(self.created_at),
            "poolInfo": auto if self.auto_pool else {"poolId": self.pool},
            "executionInfo": _present(
                startTime=_time(self.created_at), endTime=_time(ended), poolId=self.pool
            ),
        }


class _PoolControls:
    """The controls for pools and nodes.

    A coroutine returns once its change has settled. To hold a node in a state, use `set_state`.
    """

    def __init__(self, timings: Timings) -> None:
        self.pools: dict[str, Pool] = {}  # by id in lower case
        self.in_use = False  # whether the lab's config has a Batch fleet
        self._timings = timings
        self._addresses = (str(IPv4Address("127.200.0.4") + step) for step in itertools.count())

    def add_pool(self, name: str, nodes: int = 1, *, spot: bool = False, age: float = _DAY) -> Pool:
        """Add a pool of idle nodes, which were allocated `age` seconds ago."""
        if name.lower() in self.pools:
            raise LabError(f"the pool {name} already exists; delete it, or choose another name")
        created = time.time() - age
        pool = Pool(id=name, state="active", since=created, created_at=created)
        self.pools[name.lower()], self.in_use = pool, True
        for _ in range(nodes):
            self.add_node(pool, spot=spot, age=age)
        return pool

    def add_node(self, pool: Pool, *, spot: bool = False, age: float = 0) -> Node:
        """Add a node with the first free id, which may have belonged to a removed node."""
        seeds = (f"{pool.id}/{number}".encode() for number in itertools.count())
        ids = (f"tvmps_{hashlib.sha256(seed).hexdigest()}_{'p' if spot else 'd'}" for seed in seeds)
        taken = {node.id for node in pool.nodes}
        allocated = time.time() - age
        booted = allocated + min(_FIRST_BOOT, age / 2)
        node = Node(
            id=next(node_id for node_id in ids if node_id not in taken),
            state="idle",
            since=booted,
            pool=pool.id,
            spot=spot,
            address=next(self._addresses),
            allocated_at=allocated,
            booted_at=booted,
        )
        pool.nodes.append(node)
        return node

    def set_state(self, node: Node, state: str) -> None:
        """Put the node in any Batch state, where it stays until the next change."""
        node.errors, node.start_task = [], None
        node.enter(state)

    def make_unusable(self, node: Node, code: str = "", message: str = "") -> None:
        self.set_state(node, "unusable")
        node.errors = [{"code": code, "message": message}] if code else []

    def fail_start_task(self, node: Node, exit_code: int = 1) -> None:
        self.set_state(node, "starttaskfailed")
        node.start_task = {
            "state": "completed",
            "result": "failure",
            "exitCode": exit_code,
            "failureInfo": _BAD_EXIT,
        }

    async def preempt(self, node: Node) -> None:
        """Preempt a spot node. It stays preempted until `restore`."""
        if not node.spot:
            raise LabError(f"{node.id} is a dedicated node, so it cannot be preempted")
        self.make_unusable(node)
        await asyncio.sleep(self._timings.stop)
        self.set_state(node, "preempted")

    async def restore(self, node: Node) -> None:
        """Boot the node again from any state. It keeps its id and allocation time."""
        if node.state == "preempted":
            self.set_state(node, "creating")
        await asyncio.sleep(self._timings.start)
        self.set_state(node, "starting")
        node.booted_at = time.time()
        await asyncio.sleep(self._timings.boot)
        self.set_state(node, "idle")

    async def reboot(self, node: Node) -> None:
        self.set_state(node, "rebooting")
        await self.restore(node)

    async def reimage(self, node: Node) -> None:
        self.set_state(node, "reimaging")
        await self.restore(node)

    async def remove(self, *nodes: Node) -> None:
        for node in nodes:
            self.set_state(node, "leavingpool")
        await asyncio.sleep(self._timings.stop)
        for pool in self.pools.values():
            pool.nodes = [node for node in pool.nodes if node not in nodes]

    async def delete_pool(self, pool: Pool) -> None:
        pool.enter("deleting")
        await self.remove(*pool.nodes)
        self.pools.pop(pool.id.lower(), None)


class BatchControls(_PoolControls):
    """`lab.batch`. It adds jobs and tasks; no task is scheduled until a control says so."""

    def __init__(self, timings: Timings) -> None:
        super().__init__(timings)
        self.jobs: dict[str, Job] = {}  # by id in lower case

    def add_job(
        self,
        name: str,
        pool: Pool | None = None,
        *,
        nodes: int = 1,
        spot: bool = False,
        age: float = _DAY,
    ) -> Job:
        """Without `pool`, the job gets an auto pool of `nodes`, deleted when the job ends."""
        if name.lower() in self.jobs:
            raise LabError(f"the job {name} already exists; delete it, or choose another name")
        auto = pool is None
        guid = str(uuid.uuid5(uuid.NAMESPACE_OID, name)).upper()
        pool = pool or self.add_pool(guid, nodes, spot=spot, age=age)
        at = time.time() - age
        job = Job(id=name, state="active", since=at, created_at=at, pool=pool.id, auto_pool=auto)
        self.jobs[name.lower()] = job
        return job

    def pool_of(self, job: Job) -> Pool:
        if job.pool.lower() not in self.pools:
            raise LabError(f"the pool of {job.id} has been deleted")
        return self.pools[job.pool.lower()]

    def add_task(self, job: Job, name: str, on: Sequence[Node] = (), *, age: float = 0) -> Task:
        """Add a task that has run for `age` seconds on the nodes `on`. With none, it is queued."""
        task = Task(id=name, state="active", since=time.time() - age, job=job.id, instances=1)
        if on:
            self.run(task, on, age=age)
        job.tasks[name.lower()] = task
        return task

    def run(self, task: Task, on: Sequence[Node], *, age: float = 0) -> None:
        """Begin a run of a queued task. On several nodes it is a multi-instance task."""
        began = time.time() - age
        if young := [node.id for node in on if node.booted_at > began]:
            raise LabError(f"{young[0]} had not booted by then; give its pool a greater age")
        task.instances = len(on)
        task.parts = [Part(node=node, began=began) for node in on]
        task.enter("running", began)
        for node in on:
            node.enter("running", began)

    def finish(self, task: Task, *, ago: float = 0) -> None:
        self._end(task, "completed", time.time() - ago)
        for part in task.parts:
            part.ended, part.exit_code = task.since, 0

    def fail(self, task: Task, exit_code: int = 1, *, on: Node | None = None) -> None:
        """Fail the task's primary, and also its subtask on the node `on`."""
        self.finish(task)
        for part in task.parts:
            if part is task.parts[0] or part.node is on:
                part.exit_code, part.failure = exit_code, _BAD_EXIT

    def requeue(self, task: Task, *, retry: bool = False) -> None:
        """Queue the task again. A retry is counted; a requeue after a preemption is not."""
        self._end(task, "active", time.time())
        if retry:
            task.retries += 1

    async def end_job(self, job: Job) -> None:
        ended = {"category": "usererror", "code": "TaskEnded", "message": "Task Was Ended by User"}
        for task in job.tasks.values():
            if task.state == "running":
                self.finish(task)
                for part in task.parts:
                    part.exit_code, part.failure = None, ended
        job.enter("completed")
        if job.auto_pool and job.pool.lower() in self.pools:
            await self.delete_pool(self.pool_of(job))

    async def delete_job(self, job: Job) -> None:
        self.jobs.pop(job.id.lower(), None)
        await self.end_job(job)

    def set_state(self, node: Node, state: str) -> None:
        super().set_state(node, state)
        if state == "preempted":
            for task in [task for job in self.jobs.values() for task in job.tasks.values()]:
                if task.state == "running" and any(part.node is node for part in task.parts):
                    self.requeue(task)

    def _end(self, task: Task, state: str, at: float) -> None:
        if task.state != "running":
            raise LabError(f"the task {task.id} is {task.state}; choose one that is running")
        task.enter(state, at)
        for part in task.parts:
            if part.node.state == "running":
                part.node.enter("idle", at)


class BatchApi:
    """The Batch service over HTTP. It serves reads; any other call is recorded, and refused."""

    def __init__(self, batch: BatchControls, gateway: Gateway) -> None:
        self._batch = batch
        self._gateway = gateway

    async def handle(self, http: web.Request) -> web.Response:
        name, ids = _route(http)
        cursor = Cursor.parse(http.query.get("$skiptoken"))
        kind = "jobs" if http.path.lower().startswith("/jobs") else "pools"
        call = Call(
            "azure",
            name,
            f"Microsoft.Batch/batchAccounts/{kind}/{'read' if http.method == 'GET' else 'write'}",
            machine=ids[-1] if ids else None,  # the node, pool, job or task, in lower case
            mutating=http.method != "GET",
            page=cursor.page if cursor else 1,
        )
        self._gateway.calls.append(call)

        def carry_out() -> web.Response:
            identity.authenticate(http)
            if "api-version" not in http.query:
                message = "A query parameter that's mandatory for this request is not specified."
                raise ApiError(400, "MissingRequiredQueryParameter", message)
            return web.json_response(self._answer(http, name, ids))

        return await self._gateway.serve(http, call, carry_out, _render_error)

    def _answer(self, http: web.Request, name: str, ids: tuple[str, ...]) -> Json:
        pools, jobs, select = self._batch.pools, self._batch.jobs, http.query.get("$select")
        match name:
            case "batch_pools":
                return self._page(http, "pool", pools.values())
            case "batch_pool":
                return _parse_select("pool", select)(_find("Pool", pools, ids[0]).body())
            case "batch_nodes":
                return self._page(http, "node", _find("Pool", pools, ids[0]).nodes)
            case "batch_node":
                nodes = {node.id: node for node in _find("Pool", pools, ids[0]).nodes}
                return _parse_select("node", select)(_find("Node", nodes, ids[1]).body())
            case "batch_jobs":
                return self._page(http, "job", jobs.values())
            case "batch_tasks":
                return self._page(http, "task", _find("Job", jobs, ids[0]).tasks.values())
            case "batch_subtasks":
                if "$filter" in http.query:
                    raise _invalid("$filter")
                task = _find("Task", _find("Job", jobs, ids[0]).tasks, ids[1])
                return {"value": [*map(_parse_select("subtask", select), task.subtasks())]}
        raise ApiError(400, "InvalidUri", f"The lab does not serve {http.method} {http.path}.")

    def _page(self, http: web.Request, kind: str, entities: Iterable[Entity]) -> Json:
        cursor = Cursor.parse(http.query.get("$skiptoken"))
        if cursor is None:
            raise _invalid("$skiptoken")
        select = _parse_select(kind, http.query.get("$select"))
        wanted = filter(_parse_filter(http.query.get("$filter")), entities)
        page, token = cursor.take(wanted, lambda entity: entity.serial, self._gateway.page_size)
        body: Json = {"value": [select(entity.body()) for entity in page]}
        if token:
            body["odata.nextLink"] = str(http.url.update_query({"$skiptoken": token}))
        return body


_Test = Callable[[Entity], bool]


def _time(at: float | None) -> str | None:
    """With seven decimals, as Batch writes them."""
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%dT%H:%M:%S.%f}0Z" if at else None


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def _parse_select(kind: str, text: str | None) -> Callable[[Json], Json]:
    if text is None:
        return dict
    names = {name.strip() for name in text.split(",")}
    if not names <= set(_PROPERTIES[kind].split()):
        raise _invalid("$select")
    return lambda body: {name: value for name, value in body.items() if name in names}


def _parse_filter(text: str | None) -> _Test:
    """Comparisons, each perhaps in brackets, joined by `and` and `or`."""
    if text is None:
        return lambda _: True
    choices = [[*map(_comparison, choice.split(" and "))] for choice in text.split(" or ")]
    return lambda entity: any(all(test(entity) for test in tests) for tests in choices)


def _invalid(parameter: str) -> ApiError:
    message = f"Value for the query parameter {parameter} in the request URI is invalid."
    return ApiError(400, "InvalidQueryParameterValue", message)


def _comparison(text: str) -> _Test:
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1]
    if match := _BY_STATE.fullmatch(text):
        compare, state = getattr(operator, match[1]), match[2].lower()
        return lambda entity: compare(entity.state, state)
    if match := _BY_TIME.fullmatch(text):
        try:
            at = datetime.fromisoformat(match[2]).timestamp()
        except ValueError:
            raise _invalid("$filter") from None
        compare = getattr(operator, match[1])
        return lambda entity: compare(entity.since, at)
    raise _invalid("$filter")


def _route(http: web.Request) -> tuple[str, tuple[str, ...]]:
    for name, pattern in _ROUTES.items():
        if http.method == "GET" and (match := re.fullmatch(pattern, http.path.lower())):
            return name, match.groups()
    return "batch_other", ()


def _find(kind: str, among: Mapping[str, T], name: str) -> T:
    if name not in among:
        raise ApiError(404, f"{kind}NotFound", f"The specified {kind.lower()} does not exist.")
    return among[name]


def _render_error(error: ApiError) -> web.Response:
    message = {"lang": "en-US", "value": f"{error.message}\nRequestId:{uuid.uuid4()}"}
    return web.json_response({"code": error.code, "message": message}, status=error.status)

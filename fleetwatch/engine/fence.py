"""No step of a fleet's task runs once its lease has ended.

A call may be delayed long after its intent was stored: by the cloud's rate limit, by a login, or
because the process was paused. So the lease is checked each time the task resumes. The `Fenced…`
classes add that check to outgoing calls, for tasks that are not fenced as a whole.
"""

import asyncio
from collections.abc import Callable, Collection, Coroutine, Generator, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fleetwatch.clouds import protocol
from fleetwatch.clouds.protocol import Cloud, Listing, SupportsRecall, SupportsTasks
from fleetwatch.config.settings import Fleet, QueueSettings
from fleetwatch.engine.dependencies import Commands
from fleetwatch.guest.jobs import JobLauncher, LaunchTarget
from fleetwatch.model.cloud_calls import LaunchRequest, Operation
from fleetwatch.model.cloud_events import CloudEvent
from fleetwatch.model.events import Entry
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.jobs import FoundLaunch, MemberCall, MemberReply
from fleetwatch.model.machine import Action, Machine
from fleetwatch.model.slurm import SlurmNode
from fleetwatch.model.stalls import ProgressReading
from fleetwatch.store.database import Lease

_T = TypeVar("_T")

_lease: ContextVar[Lease | None] = ContextVar("lease", default=None)


def spawn(
    lease: Lease, work: Coroutine[Any, Any, _T], group: asyncio.TaskGroup | None = None
) -> asyncio.Task[_T]:
    """Start a task that is cancelled at its first step after the lease has ended."""

    async def run() -> _T:
        _lease.set(lease)
        return await _Fenced(lease, work)

    task = group.create_task(run()) if group else asyncio.create_task(run())
    task.add_done_callback(lambda _: work.close())  # the coroutine may never have started
    return task


async def checked(call: Coroutine[Any, Any, _T]) -> _T:
    """Make a call, fenced by the lease that the current task inherited from `spawn`, if any.

    A fenced task's child tasks are not fenced as a whole, since some go on to serve every fleet.
    """
    lease = _lease.get()
    return await (_Fenced(lease, call) if lease else call)


@dataclass(frozen=True, slots=True)
class _Fenced(Generic[_T]):
    """Drives a coroutine step by step, and cancels it instead once the lease has ended."""

    lease: Lease
    work: Coroutine[Any, Any, _T]

    def __await__(self) -> Generator[Any, Any, _T]:
        resume: Callable[[Any], Any] = self.work.send
        value: object = None
        while True:
            if not self.lease.is_valid:
                resume, value = self.work.throw, asyncio.CancelledError()
                if task := asyncio.current_task():
                    task.cancel()  # or an `asyncio.timeout` might report this as a timeout
            try:
                awaited = resume(value)
            except StopIteration as end:
                result: _T = end.value
                return result
            try:
                resume, value = self.work.send, (yield awaited)
            except GeneratorExit:
                self.work.close()
                raise
            except BaseException as error:
                resume, value = self.work.throw, error


class FencedCloud:
    """Wraps a cloud so that the calls that change something check the lease.

    An `isinstance` test cannot see the wrapped cloud, so this class handles the optional protocols.
    """

    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self.task_source = cloud if isinstance(cloud, SupportsTasks) else None
        self.console_source = cloud if isinstance(cloud, protocol.SupportsConsole) else None
        self.spot_request_source = (
            cloud if isinstance(cloud, protocol.SupportsSpotRequests) else None
        )

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        return await checked(self._cloud.begin(action, machine, force=force))

    async def launch(self, launch: LaunchRequest) -> str:
        assert isinstance(self._cloud, protocol.SupportsLaunch), (
            "the config lets no other cloud launch"
        )
        return await checked(self._cloud.launch(launch))

    async def evict(self, machine: Machine) -> None:
        assert isinstance(self._cloud, protocol.SupportsEviction), "a drill asks no other cloud"
        await checked(self._cloud.evict(machine))

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        return await self._cloud.list(fleets)

    async def get(self, machine: Machine) -> Machine | None:
        return await self._cloud.get(machine)

    async def poll(self, token: str) -> Operation:
        return await self._cloud.poll(token)

    async def cloud_events(self, fleet: Fleet, since: float) -> Sequence[CloudEvent]:
        return await self._cloud.cloud_events(fleet, since)

    def recall(self, machines: Iterable[Machine]) -> None:
        if isinstance(self._cloud, SupportsRecall):
            self._cloud.recall(machines)

    async def close(self) -> None:
        await self._cloud.close()


class FencedCommands:
    """The user's commands: hooks and calls to a job's members check the lease."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self.launcher = _FencedLauncher(commands.launcher)

    async def run_hook(
        self, hook: Hook, fleet: Fleet, machine: Machine | None, facts: Entry
    ) -> HookResult:
        return await checked(self._commands.run_hook(hook, fleet, machine, facts))

    async def read_queue(self, queue: QueueSettings) -> Mapping[str, float] | str:
        return await self._commands.read_queue(queue)

    async def read_slurm(self, fleet: Fleet) -> Sequence[SlurmNode] | str:
        return await self._commands.read_slurm(fleet)


class _FencedLauncher:
    def __init__(self, launcher: JobLauncher) -> None:
        self._launcher = launcher

    async def call(self, call: MemberCall, target: LaunchTarget, seconds: float) -> MemberReply:
        return await checked(self._launcher.call(call, target, seconds))

    async def read_progress(self, target: LaunchTarget) -> ProgressReading | None:
        return await self._launcher.read_progress(target)

    async def search(
        self, fleet: Fleet, machine: Machine, jobs: Collection[str]
    ) -> Sequence[FoundLaunch] | None:
        return await self._launcher.search(fleet, machine, jobs)

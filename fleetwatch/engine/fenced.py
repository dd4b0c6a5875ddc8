"""The ways out of the process, wrapped so that no call goes out after its fleet's lease."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from fleetwatch.clouds import protocol
from fleetwatch.clouds.protocol import Cloud, Listing, Recaller, TaskSource
from fleetwatch.config.queue import Queue
from fleetwatch.config.settings import Fleet, Ssh
from fleetwatch.config.values import Endpoint
from fleetwatch.engine import fence
from fleetwatch.engine.world import Commands
from fleetwatch.jobs.protocol import Launcher, Place
from fleetwatch.model.event import Entry
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.launch import Launch
from fleetwatch.model.machine import Action, Machine
from fleetwatch.model.operation import Operation
from fleetwatch.model.search import Sighting
from fleetwatch.model.trace import Trace
from fleetwatch.model.visit import Visit, Word
from fleetwatch.ssh.client import Output, SshClient


class FencedCloud:
    """A cloud as the engine holds it: the calls that change something check the lease.

    An `isinstance` test would not see through it, so it answers for the optional protocols itself.
    """

    def __init__(self, cloud: Cloud) -> None:
        self._cloud = cloud
        self.task_source = cloud if isinstance(cloud, TaskSource) else None

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        return await fence.checked(self._cloud.begin(action, machine, force=force))

    async def launch(self, launch: Launch) -> str:
        assert isinstance(self._cloud, protocol.Launcher), "the config lets no other cloud launch"
        return await fence.checked(self._cloud.launch(launch))

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        return await self._cloud.list(fleets)

    async def get(self, machine: Machine) -> Machine | None:
        return await self._cloud.get(machine)

    async def poll(self, token: str) -> Operation:
        return await self._cloud.poll(token)

    async def traces(self, fleet: Fleet, since: float) -> Sequence[Trace]:
        return await self._cloud.traces(fleet, since)

    def recall(self, machines: Iterable[Machine]) -> None:
        if isinstance(self._cloud, Recaller):
            self._cloud.recall(machines)

    async def close(self) -> None:
        await self._cloud.close()


class FencedCommands:
    """The user's commands: hooks and visits to a job's members check the lease."""

    def __init__(self, commands: Commands) -> None:
        self._commands = commands
        self.launcher = _FencedLauncher(commands.launcher)

    async def run_hook(
        self, hook: Hook, fleet: Fleet, machine: Machine | None, facts: Entry
    ) -> HookResult:
        return await fence.checked(self._commands.run_hook(hook, fleet, machine, facts))

    async def read_queue(self, queue: Queue) -> Mapping[str, float] | str:
        return await self._commands.read_queue(queue)


class _FencedLauncher:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher

    async def visit(self, visit: Visit, place: Place, seconds: float) -> Word:
        return await fence.checked(self._launcher.visit(visit, place, seconds))

    async def search(
        self, fleet: Fleet, machine: Machine, jobs: Collection[str]
    ) -> Sequence[Sighting] | None:
        return await self._launcher.search(fleet, machine, jobs)


class FencedSshClient(SshClient):
    """An SSH client whose scripts check the lease."""

    async def run(self, machine_id: str, endpoint: Endpoint, settings: Ssh, script: str) -> Output:
        return await fence.checked(super().run(machine_id, endpoint, settings, script))

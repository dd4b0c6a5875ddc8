"""What the engine asks of a cloud. SDK types and errors end behind this protocol."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, runtime_checkable

from fleetwatch.config.settings import Fleet
from fleetwatch.model.launch import Launch
from fleetwatch.model.machine import Action, Machine
from fleetwatch.model.operation import Failure, Operation
from fleetwatch.model.task import Task
from fleetwatch.model.trace import Trace

Listing = Sequence[Machine] | Failure


class CloudError(Exception):
    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class Cloud(Protocol):
    """One account. Every method has a time limit, and raises only CloudError."""

    async def list(self, fleets: Sequence[Fleet]) -> Mapping[str, Listing]:
        """By fleet name: all the machines that the fleet selects, or why not. Never a part."""

    async def get(self, machine: Machine) -> Machine | None:
        """Read one machine afresh, addresses included. None if it no longer exists."""

    async def begin(self, action: Action, machine: Machine, *, force: bool = False) -> str | None:
        """Act at most once. Returns a token for `poll`, if the cloud has such things.

        `force` makes a STOP cut the power, even of a machine that is stuck stopping.
        """

    async def poll(self, token: str) -> Operation:
        """Ask once how an accepted call is going. The token may come from another process."""

    async def traces(self, fleet: Fleet, since: float) -> Sequence[Trace]:
        """What the cloud's records hold from that wall time on, oldest first, one for each deed.

        They cover the fleet's machines, deleted ones too, and may cover others. It needs no
        earlier listing. It raises if the record of who stopped or deleted what cannot be read.
        """

    async def close(self) -> None: ...


@runtime_checkable
class Launcher(Protocol):
    async def launch(self, launch: Launch) -> str:
        """Returns the new machine's id. Sent again, it returns the same id and makes no other."""


@runtime_checkable
class Recaller(Protocol):
    def recall(self, machines: Iterable[Machine]) -> None:
        """Take in what an earlier process listed, to tell a deleted group from a mistyped one."""


@runtime_checkable
class TaskSource(Protocol):
    async def tasks(self, fleet: Fleet, since: float) -> Sequence[Task]:
        """The fleet's tasks that are running, or have changed state since that wall time."""

"""The guest side of jobs, as the engine sees it. It imports no SSH: `launcher` has that."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from fleetwatch.config.settings import Fleet
from fleetwatch.model.jobs import FoundLaunch, Generation, Member, MemberCall, MemberReply
from fleetwatch.model.machine import Machine


@dataclass(frozen=True, slots=True)
class LaunchTarget:
    """One launch, and where to find it."""

    fleet: Fleet
    machine: Machine
    generation: Generation
    member: Member


class JobLauncher(Protocol):
    """Launches, watches and stops members, and searches machines for launches."""

    async def call(self, call: MemberCall, target: LaunchTarget, seconds: float) -> MemberReply:
        """A watch returns at the command's exit, or within `seconds`. A stop kills after them.

        It never raises: any failure is silence.
        """

    async def search(
        self, fleet: Fleet, machine: Machine, jobs: Collection[str]
    ) -> Sequence[FoundLaunch] | None:
        """These jobs' launches, and any other's that run. None: the machine did not answer."""

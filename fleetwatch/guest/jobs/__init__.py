"""The engine's interface to jobs on guests. The SSH implementation is in `launcher`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from fleetwatch.config.settings import Fleet
from fleetwatch.model.jobs import FoundLaunch, Generation, Member, MemberCall, MemberReply
from fleetwatch.model.machine import Machine
from fleetwatch.model.stalls import ProgressReading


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
        """Launch, watch or stop a member. Never raises: any failure gives a `SILENT` reply.

        A watch returns when the command exits, or within `seconds`. A stop sends SIGKILL after
        `seconds`.
        """

    async def read_progress(self, target: LaunchTarget) -> ProgressReading | None:
        """Look at a member's progress, and change nothing. None if there is no answer."""

    async def search(
        self, fleet: Fleet, machine: Machine, jobs: Collection[str]
    ) -> Sequence[FoundLaunch] | None:
        """All launches of `jobs`, and other jobs' running ones. None if there is no answer."""

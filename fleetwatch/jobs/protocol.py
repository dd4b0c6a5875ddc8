"""The guest side of jobs, as the engine sees it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

from fleetwatch.config.settings import Fleet
from fleetwatch.model.job import Generation, Member
from fleetwatch.model.machine import Machine
from fleetwatch.model.search import Sighting
from fleetwatch.model.visit import Visit, Word


@dataclass(frozen=True, slots=True)
class Place:
    """One launch, and where to find it."""

    fleet: Fleet
    machine: Machine
    generation: Generation
    member: Member


class Launcher(Protocol):
    async def visit(self, visit: Visit, place: Place, seconds: float) -> Word:
        """A watch returns at the command's exit, or within `seconds`. A stop kills after them.

        It never raises: any failure is silence.
        """

    async def search(
        self, fleet: Fleet, machine: Machine, jobs: Collection[str]
    ) -> Sequence[Sighting] | None:
        """These jobs' launches, and any other's that run. None: the machine did not answer."""

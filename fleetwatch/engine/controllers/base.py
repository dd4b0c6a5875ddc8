"""What every controller is given, and what it must do."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import ClassVar

from fleetwatch.engine.dependencies import Dependencies
from fleetwatch.engine.fence import FencedCloud
from fleetwatch.engine.fleet_state import FleetState


@dataclass(frozen=True, slots=True)
class ControllerContext:
    """The parts of a fleet that a controller may use."""

    fleet_state: FleetState
    cloud: FencedCloud
    deps: Dependencies
    # Read and probe these machines now. Returns the ids of those whose cloud could be read.
    refresh: Callable[[Collection[str]], Awaitable[set[str]]]
    reprobe: Callable[[Collection[str]], None]  # schedule a new probe and decision for each
    relist: Callable[[], None]  # have the fleet listed soon


class Controller:
    """A fleet's background task. It begins after the first round of probes and delays no repair."""

    # Also run on each change or order, not only each interval.
    runs_on_changes: ClassVar[bool] = False

    def __init__(self, context: ControllerContext) -> None:
        self.context = context
        self.fleet_state = context.fleet_state
        self.deps = context.deps
        self.fleet = context.fleet_state.fleet

    @property
    def is_wanted(self) -> bool:
        """Whether this fleet needs this controller in this process."""
        return not self.deps.orders_only

    @property
    def is_under_way(self) -> bool:
        """Whether a sweep that waits for repairs to finish should wait for more passes."""
        return False

    @property
    def problems(self) -> list[str]:
        """What needs a person's attention."""
        return []

    async def run_once(self) -> float | None:
        """Do what is due. Returns the time until the next pass, if that is not the interval."""
        raise NotImplementedError

    async def close(self) -> None:
        """End the controller's own tasks. Called after its last pass, while the lease is held."""

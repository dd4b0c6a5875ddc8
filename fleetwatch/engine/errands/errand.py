"""A side task of a fleet. It begins after the first round of probes, and delays no repair."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import ClassVar

from fleetwatch.engine.arbiter import Arbiter
from fleetwatch.engine.fenced import FencedCloud
from fleetwatch.engine.world import World


@dataclass(frozen=True, slots=True)
class Post:
    """What an errand may use of its fleet."""

    arbiter: Arbiter
    cloud: FencedCloud
    world: World
    # Read and probe these machines now. Returns the ids of those whose cloud could be read.
    refresh: Callable[[Collection[str]], Awaitable[set[str]]]
    reprobe: Callable[[Collection[str]], None]  # have them probed and decided anew, soon
    relist: Callable[[], None]  # have the fleet listed soon


class Errand:
    heeds_news: ClassVar[bool] = False  # it also takes a turn on each change or order

    def __init__(self, post: Post) -> None:
        self.post = post
        self.arbiter, self.world, self.fleet = post.arbiter, post.world, post.arbiter.fleet

    @property
    def is_wanted(self) -> bool:
        """Whether this fleet, in this process, has any use for it."""
        return not self.world.orders_only

    @property
    def is_under_way(self) -> bool:
        """Whether a sweep that sees things through should wait for more turns."""
        return False

    @property
    def concerns(self) -> list[str]:
        """What needs a person's attention."""
        return []

    async def turn(self) -> float | None:
        """Do what is due. Returns the time until the next turn, if that is not the interval."""
        raise NotImplementedError

    async def close(self) -> None:
        """End any tasks of its own. Its last turn is over, and the lease is still held."""

"""A persistent spot request that has outlived one of a fleet's instances."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class SpotRequest:
    """It launches a successor with no tags, which a fleet that selects by tag cannot see."""

    scope: str  # its region
    name: str  # of the machine that was terminated
    untagged: str | None = None  # the id of its successor, while no fleet selects that

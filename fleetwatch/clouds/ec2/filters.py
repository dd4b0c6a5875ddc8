"""Lets EC2 narrow a listing. A filter may match too much, never too little: the fleet judges."""

import re
from collections.abc import Sequence

from fleetwatch.clouds.ec2.fleet import Ec2Fleet

Filters = tuple[tuple[str, tuple[str, ...]], ...]

_SPECIAL = re.compile(r"[*?\\\[]")  # to EC2's filters, or to our name patterns
_ID_PREFIX = "i-"
_MOST_VALUES = 200  # in one call


def filters_for(fleets: Sequence[Ec2Fleet]) -> Filters:
    """For one listing that serves them all: what they all filter by, with everyone's values."""
    each = [_filters(fleet) for fleet in fleets]
    common = sorted(name for name in each[0] if all(name in filters for filters in each))
    merged = tuple(
        (name, tuple(sorted({value for filters in each for value in filters[name]})))
        for name in common
    )
    return merged if sum(len(values) for _, values in merged) <= _MOST_VALUES else ()


def literal(value: str) -> str:
    return _SPECIAL.sub("*", value) or "*"


def _filters(fleet: Ec2Fleet) -> dict[str, tuple[str, ...]]:
    filters: dict[str, tuple[str, ...]] = {
        f"tag:{key}": (literal(value),) for key, value in fleet.tags.items()
    }
    prefixes = sorted({_SPECIAL.split(pattern)[0] for pattern in fleet.names})
    if prefixes and not any(map(_may_begin_an_id, prefixes)):
        filters.setdefault("tag:Name", tuple(f"{prefix}*" for prefix in prefixes))
    return filters


def _may_begin_an_id(prefix: str) -> bool:
    """An instance with no Name tag goes by its id, and a filter on the tag would hide it."""
    return prefix.startswith(_ID_PREFIX) or _ID_PREFIX.startswith(prefix)

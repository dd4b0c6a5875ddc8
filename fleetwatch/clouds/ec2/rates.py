"""EC2's documented rate limits. Each kind of call has a bucket in each region."""

import asyncio
from collections.abc import Hashable
from weakref import WeakValueDictionary

from fleetwatch.clouds.pacing import Bucket, Cost, Pacer

# The buckets that count instances are no tighter, at one instance a call.
_ACTIONS = {"start_instances": (5, 2), "stop_instances": (50, 5), "reboot_instances": (50, 5)}
_NARROW_READ = (100, 20)  # every read of ours names an id or a page size

_pacers: WeakValueDictionary[Hashable, Pacer] = WeakValueDictionary()


def pacer_for(region: str, endpoint_url: str | None) -> Pacer:
    """Fleets with different lists of regions have different clients, but the same buckets."""
    return _pacers.setdefault((asyncio.get_running_loop(), region, endpoint_url), Pacer("EC2"))


def cost(method: str, lane: str) -> Cost:
    if method in _ACTIONS:
        return Cost((Bucket(method, *_ACTIONS[method]),), lane, api="actions")
    return Cost((Bucket(method, *_NARROW_READ),), lane, api=method)

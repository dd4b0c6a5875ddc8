"""EC2's documented rate limits. Each kind of call has a bucket in each region of an account."""

import asyncio
from collections.abc import Hashable
from weakref import WeakValueDictionary

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.pacing import Bucket, Cost, Pacer

# The buckets that count instances are no tighter, at one instance a call.
_ACTIONS = {
    "start_instances": (5, 2),
    "run_instances": (5, 2),
    "stop_instances": (50, 5),
    "reboot_instances": (50, 5),
    "terminate_instances": (100, 5),
    "set_instance_health": (10, 2),  # Auto Scaling publishes no figure
}
_READS = {"describe_scaling_activities": (20, 4), "describe_launch_template_versions": (50, 10)}
_NARROW_READ = (100, 20)  # every other read of ours names an id or a page size

_pacers: WeakValueDictionary[Hashable, Pacer] = WeakValueDictionary()


def pacer_for(region: str, fleet: Ec2Fleet) -> Pacer:
    """Two roles in one account have different clients, but the same buckets."""
    key = (asyncio.get_running_loop(), region, fleet.endpoint_url, fleet.identity)
    return _pacers.setdefault(key, Pacer("EC2"))


def cost(method: str, lane: str) -> Cost:
    if method in _ACTIONS:
        return Cost((Bucket(method, *_ACTIONS[method]),), lane, api="actions")
    return Cost((Bucket(method, *_READS.get(method, _NARROW_READ)),), lane, api=method)

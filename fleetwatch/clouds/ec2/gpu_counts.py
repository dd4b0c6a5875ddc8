"""How many NVIDIA GPUs each instance type has, by EC2's own catalogue."""

import asyncio
import math
import time
from collections.abc import Iterable, Mapping

from fleetwatch.clouds.calls import cloud_timeout
from fleetwatch.clouds.ec2.client import Json, RegionClient
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.machine import Machine

TYPES_AT_ONCE = 100

_WAIT_SECONDS = 5  # a listing or a repair waits for this read
_RETRY_SECONDS = 15 * 60


class GpuCounts:
    """One region's counts. Each type is read once. After a failure, our own table stands in."""

    def __init__(self, region: RegionClient) -> None:
        self._region = region
        self._by_type: dict[str, int | None] = {}
        self._failed_at = -math.inf
        self._lock = asyncio.Lock()

    async def by_type(self, machines: Iterable[Machine]) -> Mapping[str, int | None]:
        types = {machine.size for machine in machines if machine.has_gpu}
        if types - self._by_type.keys():
            async with self._lock:
                await self._read(sorted(types - self._by_type.keys())[:TYPES_AT_ONCE])
        return self._by_type

    async def _read(self, types: list[str]) -> None:
        if not types or time.monotonic() < self._failed_at + _RETRY_SECONDS:
            return
        try:
            async with cloud_timeout(_WAIT_SECONDS, "EC2"):
                page = await self._region.read_extra("describe_instance_types", InstanceTypes=types)
                self._by_type |= dict.fromkeys(types) | {
                    described["InstanceType"]: _nvidia_gpus(described)
                    for described in page["InstanceTypes"]
                }
        except CloudError:  # no warning, since little is lost; `doctor` names a missing right
            self._failed_at = time.monotonic()


def _nvidia_gpus(instance_type: Json) -> int | None:
    """A type with a fraction of a card has a `Count` of 0, but its guest sees one GPU."""
    counts = (
        gpu.get("LogicalGpuCount") or gpu.get("Count", 0)
        for gpu in instance_type.get("GpuInfo", {}).get("Gpus", ())
        if gpu.get("Manufacturer") == "NVIDIA"
    )
    return sum(counts) or None

"""What we remember of the nodes, since Batch forgets a node, a pool or a job once it is deleted."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field, replace

from fleetwatch.clouds.batch.fleet import JOBS_TAG
from fleetwatch.clouds.batch.nodes import allocation_of
from fleetwatch.model.machine import Machine

_MOST_NAMES = 50_000  # those not seen for the longest are forgotten


@dataclass(slots=True)
class Memory:
    id: str
    allocated_at: float
    seen_at: float = 0
    first_boot_seen: float | None = None
    jobs: set[str] = field(default_factory=set)


class Roster:
    def __init__(self) -> None:
        self._by_lineage: OrderedDict[str, dict[str, Memory]] = OrderedDict()
        self.pools_with_jobs: set[str] = set()

    def recall(self, machine: Machine) -> Memory:
        """Also learns from the machine, which may be one that an earlier process stored."""
        lineage = machine.id.rpartition("@")[0] + "@"
        namesakes = self._by_lineage.setdefault(lineage, {})
        self._by_lineage.move_to_end(lineage)
        if len(self._by_lineage) > _MOST_NAMES:
            self._by_lineage.popitem(last=False)
        memory = namesakes.setdefault(machine.id, Memory(machine.id, allocation_of(machine)))
        memory.first_boot_seen = memory.first_boot_seen or machine.started_at
        memory.jobs.update(machine.tags.get(JOBS_TAG, "").split())
        return memory

    def saw(self, machine: Machine) -> None:
        self.recall(machine).seen_at = time.time()

    def tagged(self, machine: Machine) -> Machine:
        """With the jobs that have ever selected it."""
        jobs = self.recall(machine).jobs
        if not jobs:
            return machine
        self.pools_with_jobs.add(machine.scope)
        return replace(machine, tags={JOBS_TAG: " ".join(sorted(jobs))})

    def bearer(self, lineage: str, at: float) -> Memory | None:
        """The node that had this name at that time, as far as we know."""
        namesakes = self._by_lineage.get(lineage, {}).values()
        earlier = [each for each in namesakes if each.allocated_at <= at]
        return max(earlier, key=lambda each: each.allocated_at, default=None)

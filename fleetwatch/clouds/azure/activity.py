"""Why a VM is deallocated. Only the Activity Log knows, and it is slow and minutes behind."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from fleetwatch.clouds.azure import rates
from fleetwatch.clouds.azure.arm import Arm
from fleetwatch.clouds.azure.history import PowerHistory
from fleetwatch.clouds.calls import LISTING_SECONDS, cancel, limited
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import Notices
from fleetwatch.model.machine import Machine, StopRecord

_EVENTS = "microsoft.insights/eventtypes/management/values"
_LOOK_BACK_SECONDS = 3 * 86400
_LATE_ENTRY_SECONDS = 45 * 60  # usually 3 to 20 minutes
_CLOCK_SKEW_SECONDS = 300
_REFRESH_SECONDS = 30
_PATIENCE_SECONDS = 5  # a slower query carries on, and serves the next listing
_PARALLEL_QUERIES = 4


@dataclass(slots=True)
class _Group:
    history: PowerHistory = field(default_factory=PowerHistory)
    read_until: float = 0  # wall clock
    asked_at: float = -math.inf  # monotonic
    query: asyncio.Task[None] | None = None


class ActivityLog:
    def __init__(self, arm: Arm, notices: Notices) -> None:
        self._arm = arm
        self._notices = notices
        self._groups: defaultdict[str, _Group] = defaultdict(_Group)
        self._asked_about: set[str] = set()
        self._slots = asyncio.Semaphore(_PARALLEL_QUERIES)

    async def refresh(self, deallocated: Iterable[Machine]) -> None:
        """Catch up on the groups of these machines, where it is due. Never fails."""
        off = {machine.id: machine.scope for machine in deallocated}
        self._asked_about &= off.keys()
        with_news = {scope for key, scope in off.items() if key not in self._asked_about}
        started = {}
        for name in set(off.values()):
            group = self._groups[name]
            due = name in with_news or time.monotonic() - group.asked_at >= _REFRESH_SECONDS
            if due and (group.query is None or group.query.done()):
                group.asked_at = time.monotonic()
                group.query = started[name] = asyncio.create_task(self._catch_up(name, group))
        self._asked_about.update(key for key, scope in off.items() if scope in started)
        if started:
            await asyncio.wait(started.values(), timeout=_PATIENCE_SECONDS)

    def record(self, machine: Machine) -> StopRecord | None:
        return self._groups[machine.scope].history.last_stop(machine.ref)

    async def close(self) -> None:
        await cancel(group.query for group in self._groups.values() if group.query)

    async def _catch_up(self, name: str, group: _Group) -> None:
        now = time.time()
        since = max(group.read_until - _LATE_ENTRY_SECONDS, now - _LOOK_BACK_SECONDS)
        wanted = (
            f"eventTimestamp ge '{_stamp(since)}'"
            f" and eventTimestamp le '{_stamp(now + _CLOCK_SKEW_SECONDS)}'"
            f" and resourceGroupName eq '{name}'"
        )
        url = self._arm.url(self._arm.collection(_EVENTS), {"$filter": wanted})
        try:
            async with self._slots, limited(LISTING_SECONDS, "Azure"):
                await group.history.extend(self._arm.items(url, rates.other_list(_EVENTS)))
        except CloudError as problem:
            self._notices.warn(
                "An eviction cannot be told from a person's stop without Azure's Activity Log, "
                "which needs Microsoft.Insights/eventtypes/values/read",
                problem.failure,
            )
        else:
            group.read_until = now


def _stamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

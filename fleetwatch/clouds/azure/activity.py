"""When to read the Activity Log, which is slow and minutes behind."""

import asyncio
from collections.abc import Iterable

from fleetwatch.clouds.azure.arm import Arm
from fleetwatch.clouds.azure.history import History
from fleetwatch.clouds.azure.journal import Journal
from fleetwatch.clouds.azure.machines import Vm
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import Notices
from fleetwatch.model.machine import Power
from fleetwatch.util.aio import cancel

_REFRESH_SECONDS = 30
_FRESH_SECONDS = 5  # for a caller who is waiting for an entry
_PATIENCE_SECONDS = 5  # a slower query carries on, and serves the next listing
_PARALLEL_QUERIES = 4


class ActivityLog:
    def __init__(self, arm: Arm, notices: Notices) -> None:
        self._arm = arm
        self._notices = notices
        self._journals: dict[str | None, Journal] = {}
        self._asked_about: set[str] = set()
        self._slots = asyncio.Semaphore(_PARALLEL_QUERIES)
        self._backfill_slots = asyncio.Semaphore(_PARALLEL_QUERIES)  # so that news never queues

    async def refresh(self, vms: Iterable[Vm]) -> None:
        """Catch up on the groups of those that are off, where it is due. Never fails."""
        off = [vm for vm in vms if vm.machine.power in (Power.STOPPED, Power.HALTED)]
        self._asked_about &= {vm.machine.id for vm in off}
        journals, started = [], []
        for group in {vm.machine.scope for vm in off}:
            here = [vm for vm in off if vm.machine.scope == group]
            ids = {vm.machine.id for vm in here}
            journals.append(journal := self._journal(group))
            journal.pinned = {
                ref.lower() for vm in here for ref in (vm.machine.ref, vm.set_ref) if ref
            }
            if queries := journal.refresh(_REFRESH_SECONDS if ids <= self._asked_about else 0):
                started += queries
                self._asked_about |= ids
        if started:
            await asyncio.wait(started, timeout=_PATIENCE_SECONDS)
        for failure in filter(None, (each.failure for each in journals)):
            self._notices.warn(
                "An eviction cannot be told from a person's stop without Azure's Activity Log, "
                "which needs Microsoft.Insights/eventtypes/values/read",
                failure,
            )

    def known(self, group: str | None) -> History:
        """As far as it has been read."""
        return self._journal(group).history

    async def history(self, group: str | None, since: float) -> History:
        journal = self._journal(group)
        journal.refresh(_FRESH_SECONDS)
        if journal.query:
            await asyncio.wait([journal.query])
        if journal.failure:
            raise CloudError(journal.failure)
        return await journal.reaching_back(since)

    async def close(self) -> None:
        await cancel(task for journal in self._journals.values() for task in journal.tasks)

    def _journal(self, group: str | None) -> Journal:
        if group not in self._journals:
            self._journals[group] = Journal(self._arm, group, self._slots, self._backfill_slots)
        return self._journals[group]

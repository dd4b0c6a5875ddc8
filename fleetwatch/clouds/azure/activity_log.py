"""Reads and caches the Activity Log, Azure's audit log, which is slow and minutes behind."""

from __future__ import annotations

import asyncio
import heapq
import math
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import UTC, datetime

from fleetwatch.clouds.azure.client import ArmClient, list_cost
from fleetwatch.clouds.azure.cloud_events import ActivityHistory
from fleetwatch.clouds.azure.log_entries import LogEntry, parse_entry
from fleetwatch.clouds.azure.machines import Vm
from fleetwatch.clouds.calls import LISTING_SECONDS, cloud_timeout
from fleetwatch.clouds.protocol import CloudError, ReadWarnings
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.machine import Power
from fleetwatch.util.aio import cancel_all

_EVENTS = "microsoft.insights/eventtypes/management/values"
_KEPT_SECONDS = 3 * 86400
_KEPT_ENTRIES = 20_000
_FIRST_QUERY_SECONDS = 3600
_LEAST_SLICE_SECONDS = 600
_SLICE_GROWTH = 8  # a slice grows by this factor after a success, and shrinks after a failure
_AZURE_KEEPS_SECONDS = 90 * 86400 - 3600  # Azure refuses to look back over 90 days
_LATE_ENTRY_SECONDS = 45 * 60  # usually 3 to 20 minutes
_CLOCK_SKEW_SECONDS = 300

_REFRESH_SECONDS = 30
_FRESH_SECONDS = 5  # for a caller who is waiting for an entry
_WAIT_SECONDS = 5  # a slower query carries on, and serves the next listing
_PARALLEL_QUERIES = 4


class ActivityLog:
    """A subscription's Activity Log, read in the background by resource group."""

    def __init__(self, arm: ArmClient, read_warnings: ReadWarnings) -> None:
        self._arm = arm
        self._read_warnings = read_warnings
        self._logs: dict[str | None, _GroupLog] = {}
        self._asked_about: set[str] = set()
        self._slots = asyncio.Semaphore(_PARALLEL_QUERIES)
        self._backfill_slots = asyncio.Semaphore(_PARALLEL_QUERIES)  # never delays new entries

    async def refresh(self, vms: Iterable[Vm]) -> None:
        """Read the new entries for the groups of VMs that are off, if that is due. Never fails."""
        off = [vm for vm in vms if vm.machine.power in (Power.STOPPED, Power.HALTED)]
        self._asked_about &= {vm.machine.id for vm in off}
        logs, started = [], []
        for group in {vm.machine.scope for vm in off}:
            here = [vm for vm in off if vm.machine.scope == group]
            ids = {vm.machine.id for vm in here}
            log = self._log_of(group)
            logs.append(log)
            log.pinned = {ref.lower() for vm in here for ref in (vm.machine.ref, vm.set_ref) if ref}
            if queries := log.refresh(_REFRESH_SECONDS if ids <= self._asked_about else 0):
                started += queries
                self._asked_about |= ids
        if started:
            await asyncio.wait(started, timeout=_WAIT_SECONDS)
        for failure in filter(None, (log.failure for log in logs)):
            self._read_warnings.warn(
                "An eviction cannot be told from a person's stop without Azure's Activity Log, "
                "which needs Microsoft.Insights/eventtypes/values/read",
                failure,
            )

    def known(self, group: str | None) -> ActivityHistory:
        """The history as far as it has been read. Nothing is sent."""
        return self._log_of(group).history

    async def history(self, group: str | None, since: float) -> ActivityHistory:
        """The up-to-date history, back to `since`. Raises CloudError."""
        log = self._log_of(group)
        log.refresh(_FRESH_SECONDS)
        if log.query:
            await asyncio.wait([log.query])
        if log.failure:
            raise CloudError(log.failure)
        return await log.reaching_back(since)

    async def close(self) -> None:
        await cancel_all(task for log in self._logs.values() for task in log.tasks)

    def _log_of(self, group: str | None) -> _GroupLog:
        if group not in self._logs:
            self._logs[group] = _GroupLog(self._arm, group, self._slots, self._backfill_slots)
        return self._logs[group]


class _GroupLog:
    """The log of one resource group, or of the subscription, as far as we have read it.

    The last hour is read first. Earlier days are then read in slices, and each slice is cached.
    """

    def __init__(
        self,
        arm: ArmClient,
        group: str | None,
        slots: asyncio.Semaphore,
        backfill_slots: asyncio.Semaphore,
    ) -> None:
        self.history = ActivityHistory()
        self.failure: CloudFailure | None = None  # of the latest query for new entries
        self.query: asyncio.Task[None] | None = None
        self.pinned: Collection[str] = ()  # resources whose entries do not expire with age
        self._arm = arm
        self._group = group
        self._slots, self._backfill_slots = slots, backfill_slots
        self._backfill: asyncio.Task[None] | None = None
        self._entries: set[LogEntry] = set()
        self._interpreted: set[LogEntry] = set()
        self._complete_from = math.inf  # no entry after this time is missing
        self._kept_from = 0.0  # older entries have been dropped
        # If our reading has a gap: the period that was read before it. Cleared once the gap is
        # filled.
        self._read_earlier: tuple[float, float] | None = None
        self._read_until = 0.0
        self._slice_seconds: float = _FIRST_QUERY_SECONDS * _SLICE_GROWTH
        self._asked_at = -math.inf  # monotonic
        self._slicing, self._keeping = asyncio.Lock(), asyncio.Lock()

    @property
    def tasks(self) -> list[asyncio.Task[None]]:
        return [task for task in (self.query, self._backfill) if task and not task.done()]

    def refresh(self, if_older_than: float) -> list[asyncio.Task[None]]:
        """Start and return the queries, unless one is running or recent. They never raise."""
        if self.query in self.tasks or time.monotonic() - self._asked_at < if_older_than:
            return []
        self._asked_at = time.monotonic()
        self.query = asyncio.create_task(self._catch_up())
        if self._backfill in self.tasks:
            return [self.query]
        self._backfill = asyncio.create_task(self._fill_in(self.query))
        return self.tasks

    async def reaching_back(self, since: float) -> ActivityHistory:
        """The history back to `since`. Entries too old for the cache are read but not kept."""
        start = max(since - _LATE_ENTRY_SECONDS, time.time() - _AZURE_KEEPS_SECONDS)
        await self._extend(start)
        if start >= self._complete_from:
            return self.history
        kept = self._entries
        older = await self._read(start, self._complete_from + 1, self._backfill_slots)
        return await self._interpret(older | kept)

    async def _catch_up(self) -> None:
        now, overlap = time.time(), self._read_until - _LATE_ENTRY_SECONDS
        since = max(overlap, now - _FIRST_QUERY_SECONDS)
        try:
            found = await self._read(since, now + _CLOCK_SKEW_SECONDS, self._slots)
            if since > overlap:
                self._read_earlier = (self._complete_from, overlap) if self._read_until else None
                self._complete_from = since
            self._read_until = now
            await self._keep(found)
        except CloudError as error:
            self.failure = error.failure
        else:
            self.failure = None

    async def _fill_in(self, query: asyncio.Task[None]) -> None:
        await asyncio.wait([query])
        if not self.failure:
            with suppress(CloudError):  # the next refresh goes on from the same place
                await self._extend(0)

    async def _extend(self, back_to: float) -> None:
        while self._complete_from > max(back_to, self._kept_from):
            until = self._complete_from
            async with self._slicing:
                if until == self._complete_from:
                    await self._read_slice(until, back_to)

    async def _read_slice(self, until: float, back_to: float) -> None:
        earlier = self._read_earlier
        floor = max(back_to, self._kept_from, earlier[1] if earlier else 0)
        since = max(until - self._slice_seconds, floor)
        try:
            found = await self._read(since, until + 1, self._backfill_slots)
        except CloudError:
            self._slice_seconds = max((until - since) / _SLICE_GROWTH, _LEAST_SLICE_SECONDS)
            raise
        self._slice_seconds = min(self._slice_seconds * _SLICE_GROWTH, _KEPT_SECONDS)
        if until == self._complete_from:  # otherwise a new gap opened during the read
            self._complete_from = since
            if earlier and since <= earlier[1]:
                self._complete_from, self._read_earlier = min(since, earlier[0]), None
        await self._keep(found)

    async def _keep(self, found: set[LogEntry]) -> None:
        horizon = time.time() - _KEPT_SECONDS
        kept = {
            entry
            for entry in self._entries | found
            if entry.at >= horizon or entry.resource.lower() in self.pinned
        }
        if len(kept) > _KEPT_ENTRIES:
            newest = heapq.nlargest(_KEPT_ENTRIES, kept, key=lambda entry: entry.at)
            kept, horizon = set(newest), max(horizon, newest[-1].at)
        self._entries, self._kept_from = kept, max(horizon, self._kept_from)
        self._complete_from = max(self._complete_from, self._kept_from)
        async with self._keeping:
            entries = self._entries
            if self._read_earlier and self._complete_from > self._kept_from:
                # Leave out entries from before the gap: one could be mistaken for a VM's latest.
                entries = {entry for entry in entries if entry.at >= self._complete_from}
            if entries != self._interpreted:
                self.history, self._interpreted = await self._interpret(entries), entries

    async def _interpret(self, entries: set[LogEntry]) -> ActivityHistory:
        async with cloud_timeout(LISTING_SECONDS, "Azure"):
            return await asyncio.to_thread(ActivityHistory, entries, await self._arm.identities())

    async def _read(self, since: float, until: float, slots: asyncio.Semaphore) -> set[LogEntry]:
        async with slots:
            return await read_entries(self._arm, self._group, since, until)


async def read_entries(
    arm: ArmClient, group: str | None, since: float, until: float
) -> set[LogEntry]:
    """Read a whole period, or raise. Entries may be late, repeated, and in any order."""
    wanted = f"eventTimestamp ge '{_stamp(since)}' and eventTimestamp le '{_stamp(until)}'"
    if group:
        wanted += f" and resourceGroupName eq '{group}'"
    url = arm.url(arm.collection(_EVENTS), {"$filter": wanted})
    async with cloud_timeout(LISTING_SECONDS, "Azure"):
        events = arm.items(url, list_cost(_EVENTS))
        return {entry async for event in events if (entry := parse_entry(event))}


def _stamp(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")

"""`status`: read the store, once or again and again."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase

from fleetwatch.config.settings import Config
from fleetwatch.model.moment import Moment
from fleetwatch.model.names import GAP
from fleetwatch.reports.status import StatusSnapshot, take_snapshot
from fleetwatch.reports.status_board import StatusBoard
from fleetwatch.services import arguments
from fleetwatch.store.database import StoreError
from fleetwatch.store.jobs import read_job_statuses
from fleetwatch.store.store import Store

_WATCH_EVERY = 2.0
# Rest this many times as long as a reading took, so that watching a huge fleet stays cheap.
_REST_FACTOR = 5


class StatusReader:
    """Reads how fleets and jobs stood when fleetwatch last looked."""

    def __init__(self, config: Config, store: Store, clock: Callable[[], Moment]) -> None:
        self._config, self._store, self._clock = config, store, clock

    async def read(self, names: Sequence[str] = ()) -> StatusBoard:
        """Read the status of the named fleets and machines, or of all."""
        whole = await take_snapshot(self._config.fleet, self._store, self._clock())
        board = StatusBoard(whole, await read_job_statuses(self._store, self._config))
        return board.narrowed(*_fleets_and_machines_named(names, whole)) if names else board

    async def watch(
        self, first: StatusBoard, stop: asyncio.Event
    ) -> AsyncIterator[tuple[StatusBoard, str]]:
        """Yield `first` and then new readings, each with why it is stale, or "" if it is not."""
        now = asyncio.get_running_loop().time
        latest, stale_reason, took = first, "", 0.0
        while not stop.is_set():
            yield latest, stale_reason
            with suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), max(_WATCH_EVERY, _REST_FACTOR * took))
            began = now()
            try:
                latest, stale_reason = await self.read(), ""
            except StoreError as error:
                stale_reason = f"The store cannot be read, so this is out of date: {error}"
            if first.choice:  # narrow by id, so that a machine that disappears is not an error
                latest = latest.narrowed(*first.choice)
            took = now() - began


def _fleets_and_machines_named(
    names: Sequence[str], whole: StatusSnapshot
) -> tuple[set[str], set[str]]:
    """Resolve the names to the names of whole fleets, and the ids of single machines."""
    records = {fleet.name: [machine.record for machine in fleet.machines] for fleet in whole.fleets}
    for abandoned in whole.abandoned:
        records.setdefault(abandoned.record.fleet, []).append(abandoned.record)
    machines, exact = set(), []
    for name in names:
        # `status` only reads, so accept an ambiguous name, a pattern, or a name that the table
        # has shortened.
        pattern = name.replace(GAP, "*").replace("[", "[[]")
        matches = {
            machine.record.machine.id
            for machine in whole.machines
            if fnmatchcase(machine.record.machine.name, pattern)
        }
        machines |= matches
        if not matches or name in records:
            exact.append(name)
    fleets = {name for name in exact if name in records}
    rest = [name for name in exact if name not in fleets]
    found = arguments.targets_among(rest, records) if rest else []
    fleets |= {target.fleet for target in found if target.is_fleet}
    return fleets, machines | {target.machine_id for target in found if target.machine_id}

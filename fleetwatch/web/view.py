"""One reading of the store, in the forms that requests want, and the cache that shares it."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fleetwatch.config.settings import Config
from fleetwatch.model.events import timestamp
from fleetwatch.model.health import Verdict
from fleetwatch.model.hostfile import natural_key, private_address
from fleetwatch.model.machine import Machine, Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.orders import Hold
from fleetwatch.model.repair import Remedy
from fleetwatch.policy import readiness
from fleetwatch.policy.guards import has_hold_tag
from fleetwatch.policy.jobs.status import JobStatus
from fleetwatch.policy.status import MachineStatus
from fleetwatch.reports.status import (
    FleetStatus,
    StatusSnapshot,
    machine_json,
    snapshot_json,
    state_since,
    take_snapshot,
)
from fleetwatch.store import opening
from fleetwatch.store.database import StoreError, StoreUnreachable
from fleetwatch.store.jobs import read_job_statuses
from fleetwatch.store.store import CachingStore
from fleetwatch.util.log import log
from fleetwatch.web.hardware import gpus_json, open_faults_json
from fleetwatch.web.replies import EncodedBody, compact_json

STATES = (*(verdict.value for verdict in Verdict), "repairing", "evicted", "off")
_TOTALS = (
    "machines",
    "fit_for_work",
    "needs_attention",
    "owed_start",
    "parked",
    "resting",
    "held",
    "idle",
    "stopped_for_idleness",
)

_STALE = "its fleet has not been listed lately, or fleetwatch cannot watch it"
_CATCHING_UP = "watching has only just resumed, and its last probe may be from before"

STORE_TIMEOUT = 5.0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 10.0
_PAUSE_PER_WORK = 10  # pause this many times as long as a read took: reads slow the engine
_USABLE_FOR = 15.0


@dataclass(frozen=True, slots=True)
class MachineFacts:
    """All that a machine's document depends on."""

    status: MachineStatus
    stale: bool
    hold: Hold | None = None  # its own, or else its fleet's
    jobs_in_flight: float | None = None
    catching_up: bool = False

    def why_not_known(self, unfit: readiness.Objection | None) -> str | None:
        """Why nobody can say whether it is fit for work. `unfit` is what its record says."""
        if self.stale:
            return _STALE
        return _CATCHING_UP if self.catching_up and not unfit else None


@dataclass(frozen=True, slots=True)
class MachineRow:
    """One machine in a view, with its JSON already encoded."""

    facts: MachineFacts
    state: str
    counts_as: tuple[str, ...]  # the names in _TOTALS that this machine counts towards
    aliases: tuple[str, ...]
    json: bytes

    @property
    def record(self) -> MachineRecord:
        return self.facts.status.record


class MachineIndex:
    """All the rows as one document, and by alias. Each is made when it is first asked for."""

    def __init__(self, rows: Mapping[str, MachineRow]) -> None:
        self._rows = rows

    @cached_property
    def document(self) -> EncodedBody:
        rows = sorted(self._rows.values(), key=lambda row: natural_key(row.record.machine.name))
        return EncodedBody.of(b'{"machines":[%b]}' % b",".join(row.json for row in rows))

    @cached_property
    def by_alias(self) -> Mapping[str, Sequence[MachineRow]]:
        found = defaultdict(list)
        for row in self._rows.values():
            for alias in row.aliases:
                found[alias].append(row)
        return dict(found)


class StoreView:
    """The fleets, machines and jobs at one moment."""

    def __init__(
        self,
        config: Config,
        snapshot: StatusSnapshot,
        jobs: Sequence[JobStatus],
        last: "StoreView | None",
    ) -> None:
        """Reuse the rows of the `last` view for machines that have not changed."""
        self.config, self.snapshot, self.jobs = config, snapshot, jobs
        self.fleets = {fleet.name: fleet for fleet in snapshot.fleets}
        self.rows: dict[str, MachineRow] = {}
        self.states: dict[str, Counter[str]] = defaultdict(Counter)
        self.totals: dict[str, Counter[str]] = defaultdict(Counter)
        known = last.rows if last else {}
        changed = False
        for facts in _facts(snapshot):
            record = facts.status.record
            row = known.get(record.machine.id)
            if row is None or row.facts != facts:
                row, changed = _row(facts, snapshot.at), True
            self.rows[record.machine.id] = row
            self.states[record.fleet][row.state] += 1
            totals = self.totals[record.fleet]
            for total in row.counts_as:
                totals[total] += 1
        self.index: MachineIndex = MachineIndex(self.rows)
        if last and not changed and len(known) == len(self.rows):
            self.index = last.index  # reuse its cached document and aliases

    def overview(self) -> dict[str, Any]:
        bare = [replace(fleet, machines=()) for fleet in self.snapshot.fleets]
        document = snapshot_json(StatusSnapshot(self.snapshot.at, bare, ()))
        for fleet in document["fleets"]:
            name = fleet["name"]
            fleet["catching_up"] = self.fleets[name].is_catching_up
            fleet["states"] = {state: self.states[name][state] for state in STATES}
            fleet["totals"] = {total: self.totals[name][total] for total in _TOTALS}
        kept = {key: document[key] for key in ("at", "stale", "fleets", "problems")}
        return kept | {"jobs": [job.as_json() for job in self.jobs]}


class ViewCache:
    """Reads the store when a request needs it, once for all who ask, with a pause between reads.

    It has its own connection, so that the engine's writes never queue behind a page.
    """

    def __init__(self, config: Config) -> None:
        self.config = config
        self._opened: tuple[CachingStore, Callable[[], Moment]] | None = None
        self._view: StoreView | None = None
        self._error: str | None = None
        self._read_at = self._due = 0.0
        self._reading: asyncio.Task[None] | None = None

    @property
    def store(self) -> CachingStore:
        """The open store. Use this only after `view` has succeeded once."""
        assert self._opened
        return self._opened[0]

    def now(self) -> Moment:
        assert self._opened
        return self._opened[1]()

    async def view(self, *, hurried: bool = False) -> StoreView:
        """With `hurried`, return a recent view without waiting for a read. Raises StoreError."""
        reloaded = self._view and self._view.config is not self.config and not self._error
        if self._reading is None and (reloaded or time.monotonic() >= self._due):
            self._reading = asyncio.create_task(self._read())
        if self._reading and not (hurried and self._is_usable):
            await asyncio.wait([self._reading], timeout=STORE_TIMEOUT)
        if self._view is None or not self._is_usable:
            raise StoreUnreachable(self._error or "the store has not answered in time.")
        return self._view

    async def close(self) -> None:
        if self._reading:
            self._reading.cancel()
            await asyncio.wait([self._reading])
        if self._opened:
            self.store.close()

    @property
    def _is_usable(self) -> bool:
        is_recent = time.monotonic() - self._read_at < _USABLE_FOR
        return self._view is not None and self._error is None and is_recent

    async def _read(self) -> None:
        began, config = time.monotonic(), self.config
        try:
            self._opened = self._opened or await _open(config)
            snapshot = await take_snapshot(config.fleet, self.store, self.now())
            jobs = await read_job_statuses(self.store, config)
            self._view = StoreView(config, snapshot, jobs, self._view)
            self._error, self._read_at = None, time.monotonic()
        except StoreError as error:
            self._error = str(error)
        except Exception:
            if self._error is None:
                log.exception("a bug kept the page from reading the store")
            self._error = "fleetwatch has a bug; its log has the details."
        finally:
            pause = 0 if self._error else (time.monotonic() - began) * _PAUSE_PER_WORK
            self._due = time.monotonic() + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._reading = None


async def _open(config: Config) -> tuple[CachingStore, Callable[[], Moment]]:
    database = await opening.open_database(config, create=False, check=False)
    try:
        return CachingStore(database), await database.clock()
    except BaseException:
        database.close()
        raise


def jobs_in_flight(fleet: FleetStatus) -> dict[str, float]:
    """Job counts by machine id. Empty if the queue counts failures, or cannot be read."""
    queue, work = fleet.fleet.queue, fleet.state.work
    if queue is None or queue.counts != "in_flight" or work.problem:
        return {}
    return {key: counts.count for key, counts in work.tallies.items()}


def worker_aliases(machine: Machine) -> set[str]:
    """The names, in lower case, that a queue may know this machine by."""
    names = (machine.name, machine.id, machine.private_address, machine.public_address)
    return {name.lower() for name in (*names, private_address(machine)) if name}


def worker_spellings(worker: str) -> list[str]:
    """The aliases to try, best first. A worker's host name often includes the domain."""
    whole = worker.strip().lower()
    host = whole.partition(".")[0]
    return [whole] if host.isdigit() else [whole, host]


def _state_of(record: MachineRecord) -> str:
    """Its verdict, unless it is under repair or has none."""
    if record.repair and record.repair.need.remedy not in (Remedy.START, Remedy.DOWN):
        return "repairing"
    if record.verdict:
        return record.verdict.value
    outage = record.outage
    if outage is None or record.down or record.parking or record.machine.power is Power.UNKNOWN:
        return "off"
    probable = outage.cause is None and outage.witnessed and record.machine.spot
    return "evicted" if probable or outage.cause is StopCause.EVICTED else "off"


def _facts(snapshot: StatusSnapshot) -> Iterator[MachineFacts]:
    for status in snapshot.abandoned:
        yield MachineFacts(status, stale=True)
    for fleet in snapshot.fleets:
        holds, loads = {hold.machine_id: hold for hold in fleet.holds}, jobs_in_flight(fleet)
        for status in fleet.machines:
            machine = status.record.machine
            hold = holds.get(machine.id) or holds.get(None)
            stale = fleet.is_out_of_date(machine.id)
            yield MachineFacts(status, stale, hold, loads.get(machine.id), fleet.is_catching_up)


def _hold_json(facts: MachineFacts, at: Moment) -> dict[str, Any] | None:
    if hold := facts.hold:
        return {
            "on": "machine" if hold.machine_id else "fleet",
            "by": hold.by,
            "reason": hold.reason or None,
            "until": timestamp(at.to_wall(hold.until)) if hold.until else None,
        }
    if has_hold_tag(facts.status.record.machine):
        return {"on": "tag", "by": None, "reason": None, "until": None}
    return None


def _why_unfit_json(facts: MachineFacts) -> dict[str, str] | None:
    unfit = readiness.why_unfit(facts.status.record, readiness.Use.QUEUE)
    if reason := facts.why_not_known(unfit):
        return {"code": "stale", "reason": reason}
    return {"code": unfit.code, "reason": unfit.reason} if unfit else None


def _row(facts: MachineFacts, at: Moment) -> MachineRow:
    record = facts.status.record
    state, began = _state_of(record), state_since(record)
    changed = max(record.power_since, record.up_since or 0, record.well_until or 0)
    hold, why_unfit = _hold_json(facts, at), _why_unfit_json(facts)
    document = machine_json(facts.status) | {
        "state": state,
        "size": record.machine.size,
        "since": timestamp(at.to_wall(began)) if began else None,
        "changed_at": timestamp(at.to_wall(changed)) if changed > record.adopted_at else None,
        "stale": facts.stale,
        "held": hold is not None,
        "hold": hold,
        "resting": bool(record.parking and record.parking.off and record.repair is None),
        "fit_for_work": why_unfit is None,
        "why_unfit": why_unfit,
        "blocked": record.block and {"code": record.block.code, "reason": record.block.reason},
        "open_faults": open_faults_json(record),
        "repeat_faults": record.repeat_faults,
        "gpu_verdicts": [gpu["verdict"] for gpu in gpus_json(record)],
        "jobs_in_flight": facts.jobs_in_flight,
    }
    counts_as = tuple(total for total in _TOTALS if total == "machines" or document[total])
    return MachineRow(
        facts, state, counts_as, tuple(worker_aliases(record.machine)), compact_json(document)
    )

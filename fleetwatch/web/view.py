"""One reading of the store, in the forms that requests want. It is shared among them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fleetwatch.config.settings import Config
from fleetwatch.model.event import timestamp
from fleetwatch.model.health import Verdict
from fleetwatch.model.hostfile import natural_key
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.moment import Moment
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Remedy
from fleetwatch.policy import readiness
from fleetwatch.policy.jobs.standing import JobStanding
from fleetwatch.policy.limit import has_hold_tag
from fleetwatch.policy.standing import Standing
from fleetwatch.reports import status_json
from fleetwatch.reports.status import FleetStatus, Snapshot, since
from fleetwatch.web import workers
from fleetwatch.web.replies import Prepared, encoded

STATES = (*(each.value for each in Verdict), "repairing", "evicted", "off")
TOTALS = ("machines", "fit_for_work", "needs_attention", "owed_start", "parked", "resting", "held")


@dataclass(frozen=True, slots=True)
class Facts:
    """All that a machine's document depends on."""

    standing: Standing
    stale: bool
    held: bool = False
    jobs_in_flight: float | None = None
    catching_up: bool = False


@dataclass(frozen=True, slots=True)
class Row:
    facts: Facts
    state: str
    counts_as: tuple[str, ...]  # of TOTALS
    aliases: tuple[str, ...]
    json: bytes

    @property
    def record(self) -> Record:
        return self.facts.standing.record


class View:
    def __init__(
        self, config: Config, snapshot: Snapshot, jobs: Sequence[JobStanding], last: "View | None"
    ) -> None:
        """Only the machines that have changed since the `last` are described anew."""
        self.config, self.snapshot, self.jobs = config, snapshot, jobs
        self.fleets = {fleet.name: fleet for fleet in snapshot.fleets}
        self.rows: dict[str, Row] = {}
        self.states: dict[str, Counter[str]] = defaultdict(Counter)
        self.totals: dict[str, Counter[str]] = defaultdict(Counter)
        known, changed = last.rows if last else {}, False
        for facts in _facts(snapshot):
            record = facts.standing.record
            row = known.get(record.machine.id)
            if row is None or row.facts != facts:
                row, changed = _row(facts, snapshot.at), True
            self.rows[record.machine.id] = row
            self.states[record.fleet][row.state] += 1
            totals = self.totals[record.fleet]
            for total in row.counts_as:
                totals[total] += 1
        # What is derived from the rows is made on demand, and lasts for as long as they do.
        self.listing: Listing = (
            last.listing
            if last and not changed and len(known) == len(self.rows)
            else Listing(self.rows)
        )

    def overview(self) -> dict[str, Any]:
        bare = [replace(fleet, machines=()) for fleet in self.snapshot.fleets]
        document = status_json.status(Snapshot(self.snapshot.at, bare, ()))
        for fleet in document["fleets"]:
            name = fleet["name"]
            fleet["states"] = {state: self.states[name][state] for state in STATES}
            fleet["totals"] = {total: self.totals[name][total] for total in TOTALS}
        kept = {key: document[key] for key in ("at", "stale", "fleets", "problems")}
        return kept | {"jobs": [job.as_json() for job in self.jobs]}


class Listing:
    def __init__(self, rows: Mapping[str, Row]) -> None:
        self._rows = rows

    @cached_property
    def document(self) -> Prepared:
        rows = sorted(self._rows.values(), key=lambda row: natural_key(row.record.machine.name))
        return Prepared.of(b'{"machines":[%b]}' % b",".join(row.json for row in rows))

    @cached_property
    def by_alias(self) -> Mapping[str, Sequence[Row]]:
        found = defaultdict(list)
        for row in self._rows.values():
            for alias in row.aliases:
                found[alias].append(row)
        return dict(found)


def jobs_in_flight(fleet: FleetStatus) -> dict[str, float]:
    """By machine id. A queue that counts failures, or that cannot be read, tells nothing."""
    queue, work = fleet.fleet.queue, fleet.state.work
    if queue is None or queue.counts != "in_flight" or work.problem:
        return {}
    return {key: tally.count for key, tally in work.tallies.items()}


def state_of(record: Record) -> str:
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


def _facts(snapshot: Snapshot) -> Iterator[Facts]:
    for standing in snapshot.abandoned:
        yield Facts(standing, stale=True)
    for fleet in snapshot.fleets:
        held, loads = {hold.machine_id for hold in fleet.holds}, jobs_in_flight(fleet)
        all_held = None in held
        for standing in fleet.machines:
            machine = standing.record.machine
            is_held = all_held or machine.id in held or has_hold_tag(machine)
            stale = fleet.is_out_of_date(machine.id)
            yield Facts(standing, stale, is_held, loads.get(machine.id), fleet.is_catching_up)


def _row(facts: Facts, at: Moment) -> Row:
    record = facts.standing.record
    state, began = state_of(record), since(record)
    changed = max(record.power_since, record.up_since or 0, record.well_until or 0)
    document = status_json.machine(facts.standing) | {
        "state": state,
        "size": record.machine.size,
        "since": timestamp(at.to_wall(began)) if began else None,
        "changed_at": timestamp(at.to_wall(changed)) if changed > record.adopted_at else None,
        "stale": facts.stale,
        "held": facts.held,
        "resting": bool(record.parking and record.parking.off and record.repair is None),
        "fit_for_work": not (facts.stale or facts.catching_up)
        and readiness.is_fit_for(record, readiness.Use.QUEUE),
        "jobs_in_flight": facts.jobs_in_flight,
    }
    counts_as = tuple(total for total in TOTALS if total == "machines" or document[total])
    return Row(facts, state, counts_as, tuple(workers.aliases(record.machine)), encoded(document))

"""What a decision on one machine needs to know beyond that machine's record."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from fleetwatch.config.settings import Fleet
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.operation import Failure
from fleetwatch.model.orders import Hold
from fleetwatch.model.record import Record


@dataclass(slots=True)
class Peers:
    """What this process knows of the fleet's machines, beyond what is stored."""

    records: Mapping[str, Record] = field(default_factory=dict)
    jobs: Mapping[str, str] = field(default_factory=dict)  # by machine id: its job's `restart`
    probed_at: float = 0  # when the latest finished round of probes began
    answered_at: float = 0  # when any machine last answered one
    watched_since: float = 0  # by this process
    listed_before: float | None = None  # the last listing of the process before


@dataclass(frozen=True, slots=True)
class Situation:
    fleet: Fleet
    now: float
    state: FleetRecord = field(default_factory=FleetRecord)
    census: Counter[str] = field(default_factory=Counter)
    surveyed_at: float | None = None  # when the first round of probes had had its time
    fresh: bool = False  # the cloud and the guest were both read just now
    cloud_failure: Failure | None = None
    rivals: tuple[str, ...] = ()  # other fleets that select this machine
    hold: Hold | None = None
    dry_run: bool = False  # not even a person's order is carried out
    orders_only: bool = False  # this process serves a person's order, and begins nothing else
    is_own: bool = False  # this process runs on the machine
    heir: str | None = None  # a replica that could take the fleet, and repair that machine
    peers: Peers = field(default_factory=Peers)

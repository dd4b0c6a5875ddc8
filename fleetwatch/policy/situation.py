"""What a decision on one machine needs to know beyond that machine's record."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Hold


@dataclass(slots=True)
class Peers:
    """What this process knows of the fleet's machines, beyond what is stored."""

    records: Mapping[str, MachineRecord] = field(default_factory=dict)
    jobs: Mapping[str, str] = field(default_factory=dict)  # by machine id: its job's `restart`
    has_unfinished_job: bool = False  # one that runs, or waits to
    are_jobs_known: bool = True  # False until the machines have been searched for running jobs
    was_slurm_asked: bool = True  # False until this process has tried to read Slurm's nodes
    unobserved: set[str] = field(default_factory=set)  # ids of those that await a first look
    probed_at: float = 0  # when the latest finished round of probes began
    sampled_at: float = 0  # the same, for a round that covered only a sample
    answered_at: float = 0  # when any machine last answered a probe
    watched_since: float = 0  # when this process began to watch the fleet
    listed_before: float | None = None  # when the previous process last listed the fleet
    _names: frozenset[str] | None = None

    @property
    def names(self) -> frozenset[str]:
        """What any machine may be called in a log. It is kept until `forget_names`."""
        if self._names is None:
            machines = (record.machine for record in self.records.values())
            self._names = frozenset(name for machine in machines for name in names_of(machine))
        return self._names

    def forget_names(self) -> None:
        """A machine has come, gone or changed."""
        self._names = None


def names_of(machine: Machine) -> set[str]:
    names = (machine.name, machine.id, machine.private_address, machine.public_address)
    return {name.lower() for name in names if name}


class Restrictions:
    """What may forbid a fleet to act on a machine: holds, and other fleets that select it too."""

    def __init__(self, fleet: Fleet, fleets: Iterable[Fleet], holds: Iterable[Hold]) -> None:
        """`fleets` and `holds` need not be filtered: only those that apply are kept."""
        self._others = [
            other for other in fleets if other.name != fleet.name and fleet.may_overlap(other)
        ]
        # A machine's hold follows it from fleet to fleet.
        self._holds = {
            hold.machine_id: hold for hold in holds if hold.machine_id or hold.fleet == fleet.name
        }

    def hold(self, machine: Machine | None, now: float) -> Hold | None:
        """The hold in force: the machine's own, or else the fleet's."""
        for key in (machine.id, None) if machine else (None,):
            if (hold := self._holds.get(key)) and hold.stands(now):
                return hold
        return None

    def overlapping_fleets(self, machine: Machine) -> tuple[str, ...]:
        return tuple(other.name for other in self._others if other.selects(machine))


@dataclass(frozen=True, slots=True)
class Situation:
    """All that a decision knows, at one moment, besides the record that it is about."""

    fleet: Fleet
    now: float
    state: FleetRecord = field(default_factory=FleetRecord)
    counts: Counter[str] = field(default_factory=Counter)  # see `fleet_counts`
    first_round_at: float | None = None  # when this process finished its first round of probes
    fresh: bool = False  # the cloud and the guest were both read just now
    cloud_failure: CloudFailure | None = None
    machine: Machine | None = None  # None: it is about the fleet as a whole
    restrictions: Restrictions | None = None
    dry_run: bool = False  # not even a person's order is carried out
    orders_only: bool = False  # this process serves a person's order, and begins nothing else
    is_own_machine: bool = False  # this process runs on the machine
    next_replica: str | None = None  # a replica that could take the fleet and repair this machine
    peers: Peers = field(default_factory=Peers)

    @property
    def hold(self) -> Hold | None:
        return self.restrictions.hold(self.machine, self.now) if self.restrictions else None

    @property
    def overlapping_fleets(self) -> tuple[str, ...]:
        """The names of the other fleets that select this machine."""
        if self.restrictions is None or self.machine is None:
            return ()
        return self.restrictions.overlapping_fleets(self.machine)

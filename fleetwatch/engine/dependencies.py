"""What the engine needs from outside, handed in so that tests can run it on a virtual clock."""

import ipaddress
import re
import socket
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Protocol

from fleetwatch import clouds
from fleetwatch.clouds.protocol import Cloud
from fleetwatch.config.settings import Fleet, QueueSettings
from fleetwatch.guest.jobs import JobLauncher
from fleetwatch.model.events import Entry
from fleetwatch.model.fleet_record import Watcher
from fleetwatch.model.health import ProbeResult, TripwireEnd
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.replicas import HostIdentity, Membership, Replica
from fleetwatch.model.slurm import SlurmNode
from fleetwatch.policy import replicas
from fleetwatch.shell.runner import CommandRunner
from fleetwatch.store.clock import BOOT_ID, since_boot
from fleetwatch.store.store import Store


class Prober(Protocol):
    """Probes guests. A guest that cannot be reached gives a result too, not an error."""

    async def probe(self, record: MachineRecord, fleet: Fleet) -> ProbeResult: ...

    def forget(self, machine_id: str) -> None:
        """Close any connection to that machine."""

    async def close(self) -> None: ...


class Tripwire(Protocol):
    """Follows a guest's logs, so that a fault is probed at once and not at the next interval."""

    async def follow(
        self,
        record: MachineRecord,
        fleet: Fleet,
        on_trip: Callable[[], object],
        on_armed: Callable[[], object],
    ) -> TripwireEnd:
        """Call `on_armed` once following starts, then `on_trip` for each line worth a probe."""


class Commands(Protocol):
    """Runs the user's hooks, queue command and jobs. Each has a timeout, and none raises."""

    @property
    def launcher(self) -> JobLauncher: ...

    async def run_hook(
        self, hook: Hook, fleet: Fleet, machine: Machine | None, facts: Entry
    ) -> HookResult: ...

    async def read_queue(self, queue: QueueSettings) -> Mapping[str, float] | str:
        """The queue's counts by worker, or the reason why they could not be read."""

    async def read_slurm(self, fleet: Fleet) -> Sequence[SlurmNode] | str:
        """Slurm's nodes, or the reason why they could not be read."""


@dataclass(frozen=True, slots=True)
class Dependencies:
    """The engine's store, clouds, guests, clock and randomness, and the mode that it runs in."""

    store: Store
    connect: Callable[[Fleet], Cloud]
    prober: Prober
    commands: Commands
    clock: Callable[[], Moment]  # timestamps stored data; sleeps use the event loop's clock
    random: Random
    holder: str  # how this process is named to others that want its fleets
    on_events: Callable[[Sequence[Entry]], None]
    tripwire: Tripwire | None = None  # only a daemon has one
    runner: CommandRunner | None = None  # runs the user's `move`, `reboot` and `replace`
    watcher: Watcher = Watcher.DAEMON  # stored with the times at which a fleet was watched
    dry_run: bool = False  # not even a person's order is carried out
    orders_only: bool = False  # this process only carries out a person's order

    def now(self) -> float:
        return self.clock().steady


@dataclass(slots=True)
class OwnHost:
    """The machine that this process runs on, and which other replicas could take its fleets."""

    identity: HostIdentity
    membership: Membership | None = None  # the latest; only a daemon on PostgreSQL has one
    # Ids of the machines that this process may be running on, inside a container.
    _suspected_hosts: set[str] = field(default_factory=set)

    def is_on(self, record: MachineRecord) -> bool:
        machine = record.machine
        if replicas.may_be_container_on(self.identity, record) and clouds.is_in_a_cloud(machine):
            self._suspected_hosts.add(machine.id)
            return len(self._suspected_hosts) == 1  # two machines cannot both be ours
        return replicas.runs_on(self.identity, record)

    def next_replica(self, fleet: str, records: Collection[MachineRecord]) -> Replica | None:
        """The replica to which that fleet could be handed."""
        if self.membership is None:
            return None
        return replicas.replica_to_take_over(self.membership, fleet, records)


def this_host() -> HostIdentity:
    """This host's identity, read from the kernel. A container has its host's boot id."""
    v4 = re.findall(r"(\S+)\n\s+/32 host LOCAL", _read("/proc/net/fib_trie"))
    v6 = [bytes.fromhex(line[:32]) for line in _read("/proc/net/if_inet6").splitlines()]
    addresses = map(ipaddress.ip_address, [*v4, *v6])
    names = {str(ip) for ip in addresses if not (ip.is_loopback or ip.is_link_local)}
    names |= {socket.gethostname().lower()} - {"localhost"}
    boot_id = _read(BOOT_ID).strip() or None
    return HostIdentity(boot_id, tuple(sorted(names)), time.time() - since_boot())


def _read(path: Path | str) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""

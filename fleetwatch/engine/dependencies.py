"""Everything outside the engine, handed in so that it can also run on a virtual clock."""

import asyncio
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
from fleetwatch.model.health import ProbeResult, TripwireEnd
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import Machine
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.replicas import HostIdentity, Membership, Replica
from fleetwatch.policy import replicas
from fleetwatch.shell.runner import CommandRunner
from fleetwatch.store.clock import BOOT_ID, since_boot
from fleetwatch.store.store import Store
from fleetwatch.util.aio import monotonic as monotonic
from fleetwatch.util.aio import wait_for_event as wait_for_event

# PART dependencies


class Prober(Protocol):
    async def probe(self, record: MachineRecord, fleet: Fleet) -> ProbeResult: ...

    def forget(self, machine_id: str) -> None:
        """Let go of its connection."""

    async def close(self) -> None: ...


class Tripwire(Protocol):
    async def follow(
        self,
        record: MachineRecord,
        fleet: Fleet,
        on_trip: Callable[[], object],
        on_armed: Callable[[], object],
    ) -> TripwireEnd:
        """Call `on_trip` for each line in the guest's logs that calls for a probe, once armed."""


class Commands(Protocol):
    """The user's own. Each has a time limit, and none raises."""

    @property
    def launcher(self) -> JobLauncher: ...

    async def run_hook(
        self, hook: Hook, fleet: Fleet, machine: Machine | None, facts: Entry
    ) -> HookResult: ...

    async def read_queue(self, queue: QueueSettings) -> Mapping[str, float] | str:
        """Counts by worker, or why not."""


@dataclass(frozen=True, slots=True)
class Dependencies:
    store: Store
    connect: Callable[[Fleet], Cloud]
    prober: Prober
    commands: Commands
    clock: Callable[[], Moment]  # dates what is stored; waits use the event loop's clock
    random: Random
    holder: str  # how this process is named to others that want its fleets
    on_events: Callable[[Sequence[Entry]], None]
    tripwire: Tripwire | None = None  # for a process that stays
    runner: CommandRunner | None = None  # has the user's `move`, `reboot` and `replace` commands
    dry_run: bool = False  # not even a person's order is carried out
    orders_only: bool = False  # it serves a person's order, and begins nothing else

    def now(self) -> float:
        return self.clock().steady


class Turnstile:
    """Lets so many tasks through in one turn of the event loop.

    Thousands woken together would hold it up until our own time-outs blamed the machines.
    """

    def __init__(self, at_once: int) -> None:
        self._places = asyncio.Semaphore(at_once)

    async def enter(self) -> None:
        await self._places.acquire()
        asyncio.get_running_loop().call_soon(self._places.release)


# PART own_host
# Where this process runs, and who else could take its fleets.


@dataclass(slots=True)
class OwnHost:
    host: HostIdentity
    roster: Membership | None = None  # the latest; only a daemon on a shared database has one
    _lodgers: set[str] = field(default_factory=set)

    def is_on(self, record: MachineRecord) -> bool:
        if replicas.may_be_container_on(self.host, record) and clouds.is_in_a_cloud(record.machine):
            self._lodgers.add(record.machine.id)
            return len(self._lodgers) == 1  # two machines cannot both be ours
        return replicas.runs_on(self.host, record)

    def heir(self, fleet: str, records: Collection[MachineRecord]) -> Replica | None:
        return replicas.replica_to_take_over(self.roster, fleet, records) if self.roster else None


def this_host() -> HostIdentity:
    """From the kernel alone. A container shares its machine's boot id."""
    v4 = re.findall(r"(\S+)\n\s+/32 host LOCAL", _read("/proc/net/fib_trie"))
    v6 = [bytes.fromhex(line[:32]) for line in _read("/proc/net/if_inet6").splitlines()]
    found = map(ipaddress.ip_address, [*v4, *v6])
    names = {str(each) for each in found if not (each.is_loopback or each.is_link_local)}
    names |= {socket.gethostname().lower()} - {"localhost"}
    return HostIdentity(
        _read(BOOT_ID).strip() or None, tuple(sorted(names)), time.time() - since_boot()
    )


def _read(path: Path | str) -> str:
    with suppress(OSError):
        return Path(path).read_text()
    return ""

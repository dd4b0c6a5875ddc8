"""Where this process runs, and who else could take its fleets."""

import ipaddress
import re
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from fleetwatch import clouds
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.replicas import HostIdentity, Membership, Replica
from fleetwatch.policy import replicas
from fleetwatch.store.clock import BOOT_ID, since_boot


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

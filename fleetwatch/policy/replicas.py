"""Which replica takes which fleet. Each works it out for itself, from the same membership.

A fleet stays with its replica, unless moving it evens out the load between two replicas, or takes
it off a machine that needs repair. Neither kind of move undoes the other, so fleets settle.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from fleetwatch.config.values import parse_host
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.replicas import HostIdentity, Membership, Replica


def fleets_to_hold(membership: Membership) -> set[str]:
    """The fleets that we should hold: those we hold now, and our share of those with no holder."""
    return {
        fleet for fleet, holder in _assign_unheld(membership).items() if holder == membership.me
    }


def less_loaded_replica(
    membership: Membership, fleet: str, records: Collection[MachineRecord]
) -> Replica | None:
    """A replica that could take this fleet, and holds at least two fleets fewer than we do."""
    load = Counter(_assign_unheld(membership).values())
    candidates = (
        replica
        for replica in _candidates(membership, fleet, load)
        if replica.is_settled and load[replica.id] + 2 <= load[membership.me]
    )
    return next((replica for replica in candidates if not _own_machines(replica, records)), None)


def replica_to_take_over(
    membership: Membership, fleet: str, records: Collection[MachineRecord]
) -> Replica | None:
    """A replica that can repair our machine, and has no reason to hand the fleet back."""
    for replica in _candidates(membership, fleet, Counter(membership.holders.values())):
        if replica.id != membership.me and not any(
            map(_needs_repair, _own_machines(replica, records))
        ):
            return replica
    return None


def runs_on(host: HostIdentity, record: MachineRecord) -> bool:
    """Whether the host is this machine.

    A probe's boot id decides. Addresses repeat across networks, so they are only a fallback.
    """
    machine = record.machine
    if machine.power is not Power.RUNNING:
        return False
    if record.boot_id and record.boot_id == host.boot_id:
        return True
    if record.boot_id and not _may_be_an_earlier_boot(host, record):
        return False
    for address in filter(None, (machine.private_address, machine.public_address)):
        with suppress(ValueError):
            if parse_host(address).host.lower() in host.addresses:
                return True
    return False


def may_be_container_on(host: HostIdentity, record: MachineRecord) -> bool:
    """Whether the machine may only seem to be the host, because it is a container on the host.

    A cloud emulator's guests are containers on loopback, and all have their host's boot id.
    """
    machine = record.machine
    is_local = (machine.private_address or "").startswith("127.")
    return is_local and record.boot_id == host.boot_id and runs_on(host, record)


def _may_be_an_earlier_boot(host: HostIdentity, record: MachineRecord) -> bool:
    """Whether the recorded boot id could be from the host's previous boot."""
    if record.booted_at and host.booted_at and record.booted_at > host.booted_at:
        return False
    is_unprobed = record.order is not None and record.order.kind is OrderKind.DOWN
    return (
        is_unprobed
        or record.findings is None
        or any(
            finding.is_ssh_failure or finding.code.startswith("probe.")
            for finding in record.findings
        )
    )


def _assign_unheld(membership: Membership) -> dict[str, str]:
    """The holder of each fleet, once those with none have been shared out."""
    holders, load = dict(membership.holders), Counter(membership.holders.values())
    offers = Counter(fleet for replica in membership.replicas for fleet in replica.offer.fleets)
    # Assign the fleets with the fewest candidates first, so that the rest can even out the load.
    for fleet in sorted(offers.keys() - holders.keys(), key=lambda name: (offers[name], name)):
        if candidates := _candidates(membership, fleet, load):
            holders[fleet] = candidates[0].id
            load[candidates[0].id] += 1
    return holders


def _candidates(membership: Membership, fleet: str, load: Counter[str]) -> list[Replica]:
    """The replicas that could take the fleet, the least loaded first."""
    willing = (
        replica
        for replica in membership.replicas
        if replica.is_prompt and fleet in replica.offer.fleets
    )
    return sorted(willing, key=lambda replica: (load[replica.id], replica.id))


def _own_machines(replica: Replica, records: Collection[MachineRecord]) -> list[MachineRecord]:
    """Those of these machines that the replica runs on."""
    return [record for record in records if runs_on(replica.offer.host, record)]


def _needs_repair(record: MachineRecord) -> bool:
    return bool(record.faults or record.repair or record.order or record.undone_stop)

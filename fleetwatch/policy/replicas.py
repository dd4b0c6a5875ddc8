"""Which replica takes which fleet. Each works it out for itself, from the same roster.

A fleet stays where it is, unless a move narrows the gap between two replicas or takes it off a
machine that needs repair. Neither move is ever undone by the other, so fleets come to rest.
"""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress

from fleetwatch.config.values import parse_host
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.replicas import HostIdentity, Membership, Replica


def fleets_to_hold(roster: Membership) -> set[str]:
    """The fleets that we should hold: those that are ours, and our part of those with no holder."""
    return {fleet for fleet, holder in _filled(roster).items() if holder == roster.me}


def less_loaded_replica(
    roster: Membership, fleet: str, records: Collection[MachineRecord]
) -> Replica | None:
    """A replica with at least two fleets fewer than we have, to which this one may go."""
    load = Counter(_filled(roster).values())
    takers = (
        each
        for each in _takers(roster, fleet, load)
        if each.is_settled and load[each.id] + 2 <= load[roster.me]
    )
    return next((each for each in takers if not _homes(each, records)), None)


def replica_to_take_over(
    roster: Membership, fleet: str, records: Collection[MachineRecord]
) -> Replica | None:
    """A replica that can repair our machine, and has no reason to hand the fleet back."""
    for each in _takers(roster, fleet, Counter(roster.holders.values())):
        if each.id != roster.me and not any(map(_is_ailing, _homes(each, records))):
            return each
    return None


def runs_on(host: HostIdentity, record: MachineRecord) -> bool:
    """A probe's boot id settles it. Addresses repeat across networks, so they come second."""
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
    """A cloud emulator's guests are containers on loopback, and all have their host's boot id."""
    machine = record.machine
    is_local = (machine.private_address or "").startswith("127.")
    return is_local and record.boot_id == host.boot_id and runs_on(host, record)


def _may_be_an_earlier_boot(host: HostIdentity, record: MachineRecord) -> bool:
    """Whether the boot on record could be the one that the host had before this."""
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


def _filled(roster: Membership) -> dict[str, str]:
    holders, load = dict(roster.holders), Counter(roster.holders.values())
    offers = Counter(fleet for each in roster.replicas for fleet in each.offer.fleets)
    # Those with the least choice go first, so that the rest can even the load out.
    for fleet in sorted(offers.keys() - holders.keys(), key=lambda name: (offers[name], name)):
        if takers := _takers(roster, fleet, load):
            holders[fleet] = takers[0].id
            load[takers[0].id] += 1
    return holders


def _takers(roster: Membership, fleet: str, load: Counter[str]) -> list[Replica]:
    """The least loaded first."""
    willing = (each for each in roster.replicas if each.is_prompt and fleet in each.offer.fleets)
    return sorted(willing, key=lambda each: (load[each.id], each.id))


def _homes(replica: Replica, records: Collection[MachineRecord]) -> list[MachineRecord]:
    return [record for record in records if runs_on(replica.offer.host, record)]


def _is_ailing(record: MachineRecord) -> bool:
    return bool(record.faults or record.repair or record.order or record.undone_stop)

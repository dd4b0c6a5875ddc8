"""The names that a queue may know a worker by."""

from fleetwatch.model.machine import Machine
from fleetwatch.model.placeholders import private_address


def aliases(machine: Machine) -> set[str]:
    names = (machine.name, machine.id, machine.private_address, machine.public_address)
    return {name.lower() for name in (*names, private_address(machine)) if name}


def spellings(worker: str) -> list[str]:
    """Best first. A worker often gives its host name with the domain on."""
    whole = worker.strip().lower()
    host = whole.partition(".")[0]
    return [whole] if host.isdigit() else [whole, host]

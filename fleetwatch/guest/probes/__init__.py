"""Every probe. Each module says which parts a machine needs, given its fleet and its record."""

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe
from fleetwatch.guest.probes import (
    boot,
    checks,
    disks,
    heartbeat,
    host,
    job_files,
    job_units,
    kernel,
    notices,
    pci,
    remove_ipc,
    smi,
)
from fleetwatch.model.record import Record

# Parts print in this order, so the GPUs' report never waits for another. Boot must be first.
_MODULES = (
    boot,
    pci,
    smi,
    kernel,
    notices,
    job_files,
    job_units,
    disks,
    host,
    remove_ipc,
    heartbeat,
    checks,
)


def plan(record: Record, fleet: Fleet) -> list[Probe]:
    return [probe for module in _MODULES for probe in module.probes(record, fleet)]

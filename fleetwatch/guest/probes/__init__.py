"""Every probe. Each function says which parts a machine needs, given its fleet and its record."""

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
_PROBES = (
    boot.probes,
    pci.probes,
    smi.probes,
    kernel.probes,
    notices.probes,
    job_files.probes,
    job_units.probes,
    disks.probes,
    host.probes,
    remove_ipc.probes,
    heartbeat.probes,
    checks.probes,
)


def plan(record: Record, fleet: Fleet) -> list[Probe]:
    return [probe for probes in _PROBES for probe in probes(record, fleet)]

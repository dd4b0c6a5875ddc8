"""Every probe. To add one, write a function like these and list it in `_PROBES`.

Each yields the parts that a machine needs, given its record and its fleet. A new symptom's code
also needs a rule in `model/rules.py`.
"""

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe
from fleetwatch.guest.probes.amd import amd_probes
from fleetwatch.guest.probes.boot import boot_probes
from fleetwatch.guest.probes.checks import check_probes
from fleetwatch.guest.probes.cpu import cpu_probes
from fleetwatch.guest.probes.fabric import fabric_probes
from fleetwatch.guest.probes.gpus import smi_probes
from fleetwatch.guest.probes.host import (
    disk_probes,
    heartbeat_probes,
    memory_probes,
    shared_memory_probes,
    unit_probes,
)
from fleetwatch.guest.probes.infiniband import infiniband_probes
from fleetwatch.guest.probes.job_logs import log_file_probes, log_unit_probes
from fleetwatch.guest.probes.kernel import kernel_log_probes
from fleetwatch.guest.probes.notices import notice_probes
from fleetwatch.guest.probes.pci import pci_probes
from fleetwatch.guest.probes.physical_host import physical_host_probes
from fleetwatch.model.machine_record import MachineRecord

# Parts print in this order, so the GPUs' report never waits for another. Boot must be first.
_PROBES = (
    boot_probes,
    cpu_probes,
    physical_host_probes,
    pci_probes,
    smi_probes,
    fabric_probes,
    amd_probes,
    kernel_log_probes,
    notice_probes,
    log_file_probes,
    log_unit_probes,
    disk_probes,
    memory_probes,
    infiniband_probes,
    unit_probes,
    shared_memory_probes,
    heartbeat_probes,
    check_probes,
)


def probes_for(record: MachineRecord, fleet: Fleet) -> list[Probe]:
    return [probe for probes in _PROBES for probe in probes(record, fleet)]

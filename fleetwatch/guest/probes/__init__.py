"""Every probe. Each function says which parts a machine needs, given its fleet and its record."""

from fleetwatch.config.settings import Fleet
from fleetwatch.guest.probe import Probe
from fleetwatch.guest.probes import boot, checks, gpus, host, job_logs, kernel, notices
from fleetwatch.model.machine_record import MachineRecord

# Parts print in this order, so the GPUs' report never waits for another. Boot must be first.
_PROBES = (
    boot.boot_probes,
    gpus.pci_probes,
    gpus.smi_probes,
    kernel.kernel_log_probes,
    notices.notice_probes,
    job_logs.log_file_probes,
    job_logs.log_unit_probes,
    host.disk_probes,
    host.host_probes,
    host.shared_memory_probes,
    host.heartbeat_probes,
    checks.check_probes,
)


def probes_for(record: MachineRecord, fleet: Fleet) -> list[Probe]:
    return [probe for probes in _PROBES for probe in probes(record, fleet)]

"""Every finding code, with its verdict and the reason. A config can override any verdict."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from fleetwatch.model.health import Symptom, Urgency, Verdict


class EvidenceSource(StrEnum):
    """Whose evidence a finding rests on."""

    FIRST_HAND = "first-hand"  # its cards, its kernel, its cloud, or the user's check on it
    SECOND_HAND = "second-hand"  # a job's log or a queue's counts, which may be about others
    ABSENCE = "absence"  # silence, or a time-out


@dataclass(frozen=True, slots=True)
class Rule:
    """How a symptom with this code is judged."""

    verdict: Verdict
    why: str  # one sentence, for docs/verdicts.md
    urgency: Urgency = Urgency.NOW  # the default; the machine's history can change it
    source: EvidenceSource = EvidenceSource.FIRST_HAND
    on_disk: bool = False  # the fault follows the machine to any host, so a move cannot fix it
    reset_cures: bool = False  # a GPU reset may fix it, so try a reboot if no move is allowed
    boot_erases: bool = False  # any reboot hides it, so a clean new boot does not prove a repair
    least_lines: int = 1  # a log must show it this often before it is a finding
    former_code: str = ""  # what a release called it; a config's entry for that still applies

    def is_met_by(self, symptom: Symptom) -> bool:
        return self.least_lines == 1 or symptom.evidence.get("count", 1) >= self.least_lines


# What nvidia-smi shows.

_GPU_RULES: dict[str, Rule] = {
    "ecc.uncorrectable": Rule(
        Verdict.MOVE,
        "The GPU has had an uncorrectable memory error in this boot.",
        reset_cures=True,
    ),
    "ecc.grew": Rule(
        Verdict.MOVE, "The GPU's lifetime count of uncorrectable errors rose while it was watched."
    ),
    "ecc.unrepaired": Rule(
        Verdict.MOVE,
        "The GPU has old memory errors that it has not repaired, so they can recur.",
        Urgency.IDLE,
    ),
    "ecc.remap_failed": Rule(
        Verdict.MOVE, "The GPU failed to remap bad memory. NVIDIA replaces such GPUs.", Urgency.IDLE
    ),
    "ecc.sram_threshold": Rule(
        Verdict.MOVE,
        "The GPU has had too many SRAM errors. NVIDIA replaces such GPUs.",
        Urgency.IDLE,
    ),
    "ecc.retirement_full": Rule(
        Verdict.MOVE, "The GPU cannot take any more bad memory out of use.", Urgency.IDLE
    ),
    "gpu.lost": Rule(
        Verdict.MOVE, "The driver has lost the GPU, and only the physical host can restore it."
    ),
    "ecc.repair_pending": Rule(
        Verdict.REBOOT, "The GPU will repair its bad memory at the next reset.", Urgency.IDLE
    ),
    "driver.mismatch": Rule(
        Verdict.REBOOT,
        "The driver and its libraries differ. A reboot loads the matching module.",
        Urgency.IDLE,
        on_disk=True,
    ),
    "driver.needs_reset": Rule(
        Verdict.REBOOT, "The driver says that the GPU needs a reset.", boot_erases=True
    ),
    "driver.needs_drain": Rule(
        Verdict.REBOOT,
        "The driver asks for a reset once running work ends.",
        Urgency.IDLE,
        boot_erases=True,
    ),
    "smi.no_devices": Rule(
        Verdict.UNKNOWN, "nvidia-smi finds no GPU. The cause may be a dead GPU or the wrong driver."
    ),
    "ecc.unreadable": Rule(
        Verdict.UNKNOWN, "The error counts cannot be read, so they may not be zero."
    ),
    "smi.failed": Rule(
        Verdict.UNKNOWN, "nvidia-smi failed, but its error does not show that the GPU is at fault."
    ),
    "smi.timeout": Rule(
        Verdict.UNKNOWN, "nvidia-smi has not finished yet. It can take minutes without being hung."
    ),
    "smi.incomplete": Rule(
        Verdict.UNKNOWN, "Part of nvidia-smi's report is missing, and that part may show a fault."
    ),
    "ecc.repaired": Rule(
        Verdict.WARN, "The GPU has old errors, but no longer uses the bad memory."
    ),
    "ecc.old_sram": Rule(
        Verdict.WARN, "The GPU has old SRAM errors, but they are within NVIDIA's limit."
    ),
    "ecc.repair_unknown": Rule(
        Verdict.WARN, "The GPU has old errors, and the report omits whether it repaired them."
    ),
    "smi.no_counters": Rule(
        Verdict.WARN, "The table has no ECC counts, so it would not show a memory fault."
    ),
    "smi.field_error": Rule(
        Verdict.WARN, "A field shows an error. The cause may be a broken sensor or a hung GPU."
    ),
    "ecc.many_corrected": Rule(
        Verdict.WARN, "The errors were corrected, but so many suggest that the GPU is wearing out."
    ),
    "ecc.off": Rule(Verdict.WARN, "ECC is switched off, so memory faults cannot be detected."),
    "ecc.unrepairable": Rule(
        Verdict.WARN, "The GPU cannot repair some memory. Its error counts decide if that matters."
    ),
    "gpu.repair_pending": Rule(
        Verdict.WARN, "A channel or TPC repair is pending. The driver asks for a reset if needed."
    ),
    "gpu.slowdown": Rule(
        Verdict.WARN, "The GPU is throttled. That is usually temporary, and corrupts nothing."
    ),
    "gpu.slow": Rule(
        Verdict.WARN,
        "The GPU is slower than others of its model, but its work or settings may differ.",
    ),
    "gpu.unlicensed": Rule(
        Verdict.WARN,
        "The vGPU is unlicensed. Licensing is set up on the disk, so a move is no help.",
        on_disk=True,
    ),
    "gpu.fabric": Rule(
        Verdict.WARN,
        "The GPU reports an NVLink fabric problem. The fabric manager is the usual cause.",
    ),
    "gpu.fabric_down": Rule(
        Verdict.REBOOT,
        "New CUDA work cannot start. A reboot resets the switches and starts the service.",
        Urgency.IDLE,
        on_disk=True,
    ),
    "gpu.fabric_starting": Rule(
        Verdict.UNKNOWN, "The NVLink fabric is still starting, so CUDA cannot run yet."
    ),
    "nvlink.all_down": Rule(
        Verdict.REBOOT, "Every NVLink is inactive. A reset trains the links again.", Urgency.IDLE
    ),
    "gpu.not_judged": Rule(
        Verdict.WARN, "fleetwatch cannot detect every fault of this kind of accelerator."
    ),
    "driver.recovery": Rule(
        Verdict.WARN, "The driver asks for a recovery action that is milder than a reset."
    ),
    "smi.inforom": Rule(
        Verdict.WARN, "The GPU's infoROM is corrupt. The GPU works, but may lose its error counts."
    ),
}


# What kernel logs and job logs show.


class Xid(NamedTuple):
    """One of the NVIDIA driver's numbered errors."""

    meaning: str
    rule: Rule


_APPLICATION = Rule(Verdict.HEALTHY, "The application caused this error, not the machine.")
_RESET = Rule(Verdict.REBOOT, "NVIDIA's catalogue says that this error needs a GPU reset.")
_NVLINK5 = Rule(
    Verdict.REBOOT,
    "An NVLink 5 error needs a reset if its line says `Fatal`. Otherwise it only warns.",
)
_FIRMWARE = Rule(Verdict.REBOOT, "The GPU's firmware needs a reset.")
_DETAIL = Rule(Verdict.WARN, "This only adds detail to an Xid 48, which sets the verdict.")

NVLINK5_XIDS = range(144, 151)
XIDS: Mapping[int, Xid] = {
    13: Xid("a graphics engine exception", _APPLICATION),
    31: Xid("a page fault in GPU memory", _APPLICATION),
    43: Xid("a channel stopped after an application's fault", _APPLICATION),
    45: Xid(
        "clean-up after an earlier event",
        Rule(
            Verdict.HEALTHY, "The driver cleaned up after an earlier error, which sets the verdict."
        ),
    ),
    46: Xid("a time-out", _RESET),
    48: Xid(
        "a double-bit ECC error",
        Rule(Verdict.MOVE, "A double-bit ECC error has corrupted data.", reset_cures=True),
    ),
    62: Xid("a halted microcontroller", _RESET),
    63: Xid(
        "memory marked for repair",
        Rule(Verdict.REBOOT, "The GPU will repair its bad memory at the next reset.", Urgency.IDLE),
    ),
    64: Xid(
        "a failed memory repair",
        Rule(
            Verdict.MOVE,
            "A memory repair failed, so the bad memory is still in use.",
            reset_cures=True,
        ),
    ),
    74: Xid(
        "an NVLink error",
        Rule(
            Verdict.MOVE,
            "An NVLink of the physical host failed. Errors that NVIDIA ignores only warn.",
            reset_cures=True,
        ),
    ),
    79: Xid(
        "fallen off the bus",
        Rule(Verdict.MOVE, "The GPU fell off the bus, and only the physical host can restore it."),
    ),
    92: Xid(
        "many single-bit ECC errors",
        Rule(Verdict.WARN, "The GPU corrected many single-bit errors, so no data was lost."),
    ),
    94: Xid(
        "a contained memory error",
        Rule(Verdict.WARN, "A memory error was contained, so it affected only one application."),
    ),
    95: Xid(
        "an uncontained memory error",
        Rule(
            Verdict.MOVE,
            "A memory error was not contained, so it may have affected any job.",
            reset_cures=True,
        ),
    ),
    109: Xid("a context switch time-out", _RESET),
    110: Xid("a security fault", _RESET),
    119: Xid("a GSP firmware time-out", _FIRMWARE),
    120: Xid("a GSP firmware error", _FIRMWARE),
    136: Xid("failed link training", _RESET),
    140: Xid(
        "an unrecovered ECC error",
        Rule(Verdict.MOVE, "The GPU could not recover from an ECC error.", reset_cures=True),
    ),
    143: Xid("a start-up failure", _RESET),
    **dict.fromkeys(NVLINK5_XIDS, Xid("an NVLink 5 error", _NVLINK5)),
    151: Xid(
        "a failed key rotation",
        Rule(Verdict.REBOOT, "A key rotation failed, and NVIDIA says to restart the VM."),
    ),
    154: Xid(
        "a new recovery action",
        Rule(Verdict.WARN, "The driver set a recovery action, but the line does not say which."),
    ),
    155: Xid("an NVLink error that the driver found", _RESET),
    156: Xid(
        "a retired resource",
        Rule(
            Verdict.REBOOT,
            "The GPU retired a resource, which takes effect at the next reset.",
            Urgency.IDLE,
        ),
    ),
    158: Xid("a fatal time-out", _RESET),
    171: Xid("an uncorrectable DRAM error", _DETAIL),
    172: Xid("an uncorrectable SRAM error", _DETAIL),
}

_KERNEL = {
    **{f"xid.{number}": xid.rule for number, xid in XIDS.items()},
    "xid.*": Rule(Verdict.WARN, "fleetwatch has no rule for this Xid, so it takes no action."),
    "sxid.fatal": Rule(
        Verdict.MOVE,
        "An NVSwitch had a fatal error, and it is part of the physical host.",
        reset_cures=True,
    ),
    "sxid.nonfatal": Rule(Verdict.WARN, "An NVSwitch had an error, but continues to work."),
    "kernel.off_the_bus": Rule(
        Verdict.MOVE, "The GPU fell off the bus, and only the physical host can restore it."
    ),
    "kernel.gpu_init_failed": Rule(
        Verdict.WARN, "The driver could not start a GPU, but the wrong driver also causes this."
    ),
    "kernel.memory_uncorrected": Rule(
        Verdict.WARN, "Host memory had an uncorrected error. The kernel stops using that page."
    ),
    "kernel.memory_corrected": Rule(
        Verdict.WARN, "A host memory error was corrected, so no data was lost."
    ),
    "kernel.machine_check": Rule(
        Verdict.WARN, "The CPU reported a hardware error, but the machine kept running."
    ),
    "kernel.io_error": Rule(
        Verdict.WARN, "A disk had an I/O error. A move may not help, because the disk may move too."
    ),
    "kernel.quoted": Rule(
        Verdict.WARN, "The line only quotes a kernel error, and any program can do that."
    ),
    "kernel.oom_kill": _APPLICATION,
    "kernel.disk_failed": Rule(
        Verdict.WARN, "A disk has failed, but a move would erase the other local disks too."
    ),
    "kernel.array_failed": Rule(
        Verdict.WARN, "A disk in a RAID array failed. Someone should first save the array's data."
    ),
    "kernel.file_system_down": Rule(
        Verdict.WARN, "A file system has stopped working, and someone needs to check it."
    ),
    "kernel.nfs_timeout": Rule(
        Verdict.WARN, "An NFS request timed out, but the fault may be in the file server."
    ),
    "kernel.lockup": Rule(
        Verdict.WARN, "A CPU or task was stuck, but heavy load or a slow disk also causes this."
    ),
    "kernel.oops": Rule(
        Verdict.WARN, "The kernel hit a bug. It would run the same code on any other host."
    ),
    "kernel.overheated": Rule(
        Verdict.WARN, "A CPU overheated. That is usually temporary, and corrupts nothing."
    ),
    "pcie.gpu_fatal": Rule(
        Verdict.MOVE,
        "The GPU's PCIe link had a fatal error, and it is part of the physical host.",
        reset_cures=True,
    ),
    "pcie.error": Rule(
        Verdict.WARN, "The kernel may recover from this PCIe error, or the device may be unused."
    ),
    "network.adapter_failed": Rule(
        Verdict.MOVE,
        "A network adapter of the physical host failed. The running job may not use it.",
        Urgency.IDLE,
        reset_cures=True,
    ),
    "network.adapter_hung": Rule(
        Verdict.REBOOT,
        "A network adapter's firmware needs a reset. The running job may not use it.",
        Urgency.IDLE,
    ),
    "network.adapter_error": Rule(
        Verdict.WARN, "A network adapter had an error, but its driver often recovers."
    ),
    "network.link_flap": Rule(
        Verdict.WARN, "A link dropped 3 times, but the fault may be in the switch.", least_lines=3
    ),
    "amd.uncorrectable": Rule(
        Verdict.MOVE, "An AMD GPU has had an uncorrectable error in this boot.", reset_cures=True
    ),
    "amd.reset_failed": Rule(Verdict.REBOOT, "The driver tried to reset an AMD GPU, and failed."),
    "amd.reset": Rule(
        Verdict.WARN, "An AMD GPU was reset, but a hung application also causes this."
    ),
    "amd.deferred": Rule(
        Verdict.WARN, "An AMD GPU found bad memory, and the driver stops using that page."
    ),
    "amd.corrected": Rule(Verdict.HEALTHY, "An AMD GPU corrected an error, so no data was lost."),
    "neuron.uncorrectable": Rule(
        Verdict.MOVE, "A Neuron device had an uncorrectable error, and AWS says to change hosts."
    ),
    "neuron.needs_reset": Rule(
        Verdict.REBOOT, "The Neuron runtime says that a reboot repairs this error."
    ),
    "neuron.error": Rule(Verdict.WARN, "Either the application or the device may be at fault."),
}
_JOB = {
    "job.ecc": Rule(
        Verdict.MOVE,
        "CUDA reported corrupt data. This counts only if the line is from this machine.",
        reset_cures=True,
    ),
    "job.nvlink": Rule(
        Verdict.WARN, "A peer's crash also causes this NVLink error, so the kernel's log decides."
    ),
    "job.no_gpu": Rule(Verdict.WARN, "The job found no GPU, but its own settings can hide one."),
    "job.launch_failed": Rule(
        Verdict.WARN, "A CUDA launch failed. Either the application or the GPU may be at fault."
    ),
    "job.contained": Rule(
        Verdict.WARN, "CUDA contained an error. Either the application or a GPU may be at fault."
    ),
    "job.nccl_timeout": Rule(
        Verdict.WARN, "Every rank logs an NCCL timeout, so it does not show which rank is at fault."
    ),
    "job.network": Rule(
        Verdict.WARN,
        "The job had a network error, but the fault may be in the switch or in a peer.",
    ),
    "job.out_of_memory": _APPLICATION,
    "job.illegal_address": _APPLICATION,
    "job.assert": _APPLICATION,
}

_LOG_RULES: dict[str, Rule] = {
    **{code: replace(rule, boot_erases=True) for code, rule in _KERNEL.items()},
    **{
        code: replace(rule, source=EvidenceSource.SECOND_HAND, boot_erases=True)
        for code, rule in _JOB.items()
    },
    "file.unreadable": Rule(
        Verdict.UNKNOWN, "The file was not understood, so it may contain a fault."
    ),
    "file.earlier_boots": Rule(
        Verdict.HEALTHY, "The file covers several boots, and only the last boot is judged."
    ),
}


# What the host, its cloud's notices and the user's own checks show.

_HOST_RULES: dict[str, Rule] = {
    "probe.check_pending": Rule(
        Verdict.UNKNOWN, "One of your checks has not yet passed in this boot."
    ),
    "probe.part_lost": Rule(
        Verdict.WARN, "Part of the probe gave no result, but the GPUs were still judged."
    ),
    "kernel.unreadable": Rule(
        Verdict.WARN, "The kernel's log cannot be read, so Xids cannot be detected."
    ),
    "nvlink.down": Rule(
        Verdict.WARN, "Some NVLinks are down. That slows work, but the cause may be software."
    ),
    "pcie.narrow": Rule(
        Verdict.WARN,
        "A device has fewer PCIe lanes. That slows work, but may be the slot's design.",
    ),
    "network.slow_link": Rule(
        Verdict.WARN,
        "A port is slower than the others. The fault may be in the cable or the switch.",
    ),
    "host.disk_full": Rule(
        Verdict.WARN, "A disk is nearly full, and would be just as full on another host."
    ),
    "host.inodes_full": Rule(
        Verdict.WARN, "A disk is short of inodes, and would be just as short on another host."
    ),
    "host.read_only": Rule(
        Verdict.WARN, "The kernel made a file system read-only, and someone needs to check it."
    ),
    "host.mount_missing": Rule(
        Verdict.WARN, "An expected mount is missing, but the fault may be in the file server."
    ),
    "host.memory_low": Rule(
        Verdict.WARN, "Little memory is free, and the job is the likely cause."
    ),
    "host.infiniband_down": Rule(
        Verdict.WARN, "An InfiniBand or EFA port is down, but the fault may be in the switch."
    ),
    "host.unit_down": Rule(
        Verdict.WARN, "A systemd unit is not running, and another host would not fix that."
    ),
    "host.remove_ipc": Rule(
        Verdict.WARN, "When a probe logs out, logind could delete a job's shared memory."
    ),
    "joblog.unreadable": Rule(
        Verdict.WARN, "A job's log cannot be read, so its errors cannot be detected."
    ),
    "heartbeat.stale": Rule(
        Verdict.WARN, "The heartbeat file is old, but that alone does not show a fault."
    ),
    "notice.eviction": Rule(
        Verdict.WARN, "The cloud is about to stop the machine, so no repair is needed."
    ),
    "notice.rebalance": Rule(
        Verdict.WARN, "An eviction has become more likely, but may never happen."
    ),
    "notice.maintenance": Rule(
        Verdict.WARN, "The cloud has planned maintenance, and will do it without help."
    ),
    "notice.unreadable": Rule(
        Verdict.WARN, "Notices cannot be read, so an eviction would come without warning."
    ),
    "pattern.*": Rule(
        Verdict.WARN,
        "A line matched your pattern, which sets its own verdict.",
        source=EvidenceSource.SECOND_HAND,
        boot_erases=True,
    ),
    "check.*": Rule(
        Verdict.WARN, "Your check failed. For exit status 2, the check sets its own verdict."
    ),
}


# What follows from reaching a machine, from its history, and from its peers.

_ACCESS_RULES: dict[str, Rule] = {
    "gpu.missing": Rule(
        Verdict.MOVE, "There are fewer GPUs than expected. A dead GPU can simply disappear."
    ),
    "card.unmoved": Rule(
        Verdict.MOVE,
        "A move brought back the same GPU. A redeploy gets a different host.",
        Urgency.IDLE,
    ),
    "smi.hung": Rule(
        Verdict.REBOOT,
        "nvidia-smi has run for minutes, so the driver is hung.",
        boot_erases=True,
    ),
    "ssh.never_up": Rule(
        Verdict.REBOOT,
        "A new boot has not answered SSH, although its peers do. It gets one reboot.",
        source=EvidenceSource.ABSENCE,
    ),
    "smi.missing": Rule(
        Verdict.UNKNOWN, "The machine should have a GPU, but has no nvidia-smi to check it with."
    ),
    "probe.incomplete": Rule(
        Verdict.UNKNOWN, "Part of the probe's output is missing, and that part may show a fault."
    ),
    "probe.timeout": Rule(
        Verdict.UNKNOWN, "The probe did not finish in time, and the missing part may show a fault."
    ),
    "ssh.no_address": Rule(Verdict.UNKNOWN, "The machine has no address, so it cannot be probed."),
    "ssh.not_allowed": Rule(
        Verdict.UNKNOWN, "`allowed_networks` does not allow this connection, so it is not made."
    ),
    "ssh.unreachable": Rule(
        Verdict.UNKNOWN, "A machine that does not answer may still be working."
    ),
    "ssh.login_refused": Rule(
        Verdict.UNKNOWN, "The machine is up, but refuses the SSH user or key."
    ),
    "ssh.host_key_changed": Rule(
        Verdict.UNKNOWN, "The host key has changed, so this may be a different machine."
    ),
    "ssh.wrong_machine": Rule(
        Verdict.UNKNOWN, "A different machine answers at this machine's address."
    ),
    "ssh.config": Rule(
        Verdict.UNKNOWN, "The problem is on the controller or its bastion, not on the machine."
    ),
    "card.known": Rule(
        Verdict.WARN, "A machine was moved off this GPU before, but the GPU shows no errors now."
    ),
    "work.fails_fast": Rule(
        Verdict.WARN,
        "The worker's count is far above its peers', but the job may be the cause.",
        source=EvidenceSource.SECOND_HAND,
        boot_erases=True,
    ),
}


# What a machine's cloud says of it.

_CLOUD_RULES: dict[str, Rule] = {
    "cloud.host_failed": Rule(
        Verdict.MOVE, "The host has failed the cloud's own check for minutes.", Urgency.IDLE
    ),
    "cloud.impaired": Rule(
        Verdict.WARN, "The cloud calls the machine impaired, but it may work while it answers SSH."
    ),
    "ssh.impaired": Rule(
        Verdict.REBOOT,
        "The machine does not answer SSH, and the cloud cannot reach it either.",
        source=EvidenceSource.ABSENCE,
    ),
    "cloud.storage_impaired": Rule(
        Verdict.WARN, "A volume is impaired, and would stay with the machine on another host."
    ),
    "cloud.degraded": Rule(
        Verdict.WARN, "The cloud reports a degraded machine or application, which proves no fault."
    ),
    "cloud.accelerator_impaired": Rule(
        Verdict.WARN,
        "The cloud reports an accelerator problem, but the GPUs' own evidence decides.",
        former_code="cloud.degraded",
    ),
    "cloud.retirement": Rule(
        Verdict.WARN, "The cloud will retire the host. Until that date, you choose when to move."
    ),
    "cloud.maintenance": Rule(
        Verdict.WARN, "The cloud has planned maintenance, and will do it without help."
    ),
    "cloud.eviction": Rule(
        Verdict.WARN, "The cloud is about to evict the machine, so no repair is needed."
    ),
    "cloud.still_billed": Rule(
        Verdict.WARN, "Someone shut the machine down, but it keeps its host and is still billed."
    ),
    "cloud.not_probed": Rule(
        Verdict.WARN, "The machine runs Windows, so it is watched only through the cloud's API."
    ),
    "batch.unusable": Rule(
        Verdict.UNKNOWN, "Batch gives the node no work, and repairs it if possible."
    ),
    "batch.start_task_failed": Rule(
        Verdict.UNKNOWN, "The start task failed, and the fault may be in that task."
    ),
    "batch.unknown": Rule(Verdict.UNKNOWN, "Batch has lost contact with the node."),
}


RULES: Mapping[str, Rule] = {
    **_GPU_RULES,
    **_LOG_RULES,
    **_HOST_RULES,
    **_ACCESS_RULES,
    **_CLOUD_RULES,
}

# Codes that the table cannot list one by one take their family's rule, such as "xid.*".
_FAMILY = re.compile(r"(xid)\.\d+|(check|pattern)\.[\w-]+", re.ASCII)


def rule_for(code: str) -> Rule | None:
    family = _FAMILY.fullmatch(code)
    return RULES.get(code) or (RULES.get(f"{family[1] or family[2]}.*") if family else None)

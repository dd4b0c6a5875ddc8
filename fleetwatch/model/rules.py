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
        Verdict.MOVE, "The card has corrupted data in this boot.", reset_cures=True
    ),
    "ecc.grew": Rule(Verdict.MOVE, "Its lifetime count grew while we watched."),
    "ecc.unrepaired": Rule(
        Verdict.MOVE, "Old errors with no repair can strike again.", Urgency.IDLE
    ),
    "ecc.remap_failed": Rule(Verdict.MOVE, "NVIDIA replaces such a card.", Urgency.IDLE),
    "ecc.sram_threshold": Rule(Verdict.MOVE, "NVIDIA replaces such a card.", Urgency.IDLE),
    "ecc.retirement_full": Rule(
        Verdict.MOVE, "The card can retire no more bad memory.", Urgency.IDLE
    ),
    "gpu.lost": Rule(Verdict.MOVE, "Only the physical host can bring it back."),
    "ecc.repair_pending": Rule(
        Verdict.REBOOT, "The repair takes effect at the next reset.", Urgency.IDLE
    ),
    "driver.mismatch": Rule(
        Verdict.REBOOT,
        "A reboot loads the module that matches the upgraded libraries.",
        Urgency.IDLE,
        on_disk=True,
    ),
    "driver.needs_reset": Rule(
        Verdict.REBOOT, "The driver says that the card needs a reset.", boot_erases=True
    ),
    "driver.needs_drain": Rule(
        Verdict.REBOOT,
        "The driver asks for a reset once running work ends.",
        Urgency.IDLE,
        boot_erases=True,
    ),
    "smi.no_devices": Rule(Verdict.UNKNOWN, "A dead card and a wrong driver look alike."),
    "ecc.unreadable": Rule(Verdict.UNKNOWN, "Unreadable is not zero."),
    "smi.failed": Rule(Verdict.UNKNOWN, "Its error does not show that the card is at fault."),
    "smi.timeout": Rule(Verdict.UNKNOWN, "Slow is not hung: it may take minutes."),
    "smi.incomplete": Rule(Verdict.UNKNOWN, "What is missing may hold the fault."),
    "ecc.repaired": Rule(Verdict.WARN, "The bad memory is no longer used."),
    "ecc.old_sram": Rule(Verdict.WARN, "NVIDIA keeps such a card in service."),
    "ecc.repair_unknown": Rule(Verdict.WARN, "The card may have repaired that memory."),
    "smi.no_counters": Rule(Verdict.WARN, "Memory faults would not show in this table."),
    "smi.field_error": Rule(Verdict.WARN, "A broken sensor and a hung card look alike."),
    "ecc.many_corrected": Rule(Verdict.WARN, "No data was lost, but the card may be wearing out."),
    "ecc.off": Rule(Verdict.WARN, "Memory faults go unseen."),
    "ecc.unrepairable": Rule(Verdict.WARN, "The error counts decide whether it does harm."),
    "gpu.repair_pending": Rule(Verdict.WARN, "The driver asks for a reset if it needs one."),
    "gpu.slowdown": Rule(Verdict.WARN, "Heat and power limits pass, and corrupt nothing."),
    "gpu.slow": Rule(Verdict.WARN, "It slows a job down, but its work or settings may differ."),
    "gpu.unlicensed": Rule(Verdict.WARN, "The licence is set up on the disk.", on_disk=True),
    "gpu.fabric": Rule(Verdict.WARN, "The fabric manager service is the usual cause."),
    "gpu.fabric_down": Rule(
        Verdict.REBOOT,
        "New CUDA work cannot start. A reboot resets the switches and starts the service.",
        Urgency.IDLE,
        on_disk=True,
    ),
    "gpu.fabric_starting": Rule(Verdict.UNKNOWN, "CUDA cannot start yet, but soon may."),
    "nvlink.all_down": Rule(Verdict.REBOOT, "Links are trained again at a reset.", Urgency.IDLE),
    "gpu.not_judged": Rule(Verdict.WARN, "Some of that accelerator's faults go unseen."),
    "driver.recovery": Rule(Verdict.WARN, "The driver asks for less than a reset."),
    "smi.inforom": Rule(Verdict.WARN, "The card works, but may lose its counts."),
}


# What kernel logs and job logs show.


class Xid(NamedTuple):
    """One of the NVIDIA driver's numbered errors."""

    meaning: str
    rule: Rule


_APPLICATION = Rule(Verdict.HEALTHY, "The fault is the application's own.")
_RESET = Rule(Verdict.REBOOT, "NVIDIA's catalogue calls for a reset.")
_NVLINK5 = Rule(Verdict.REBOOT, "A `Fatal` line calls for a reset. Any other only warns.")
_FIRMWARE = Rule(Verdict.REBOOT, "The card's firmware needs a reset.")
_DETAIL = Rule(Verdict.WARN, "It adds detail to an Xid 48, which decides.")

NVLINK5_XIDS = range(144, 151)
XIDS: Mapping[int, Xid] = {
    13: Xid("a graphics engine exception", _APPLICATION),
    31: Xid("a page fault in GPU memory", _APPLICATION),
    43: Xid("a channel stopped after an application's fault", _APPLICATION),
    45: Xid("clean-up after an earlier event", Rule(Verdict.HEALTHY, "The earlier event decides.")),
    46: Xid("a time-out", _RESET),
    48: Xid(
        "a double-bit ECC error",
        Rule(Verdict.MOVE, "The card has corrupted data.", reset_cures=True),
    ),
    62: Xid("a halted microcontroller", _RESET),
    63: Xid(
        "memory marked for repair",
        Rule(Verdict.REBOOT, "The repair takes effect at the next reset.", Urgency.IDLE),
    ),
    64: Xid(
        "a failed memory repair",
        Rule(Verdict.MOVE, "The bad memory stays in use.", reset_cures=True),
    ),
    74: Xid(
        "an NVLink error",
        Rule(
            Verdict.MOVE,
            "The link belongs to the physical host. Bits that NVIDIA says to ignore only warn.",
            reset_cures=True,
        ),
    ),
    79: Xid("fallen off the bus", Rule(Verdict.MOVE, "Only the physical host can bring it back.")),
    92: Xid("many single-bit ECC errors", Rule(Verdict.WARN, "No data was lost.")),
    94: Xid("a contained memory error", Rule(Verdict.WARN, "It reached one application only.")),
    95: Xid(
        "an uncontained memory error",
        Rule(Verdict.MOVE, "It may have reached any job.", reset_cures=True),
    ),
    109: Xid("a context switch time-out", _RESET),
    110: Xid("a security fault", _RESET),
    119: Xid("a GSP firmware time-out", _FIRMWARE),
    120: Xid("a GSP firmware error", _FIRMWARE),
    136: Xid("failed link training", _RESET),
    140: Xid(
        "an unrecovered ECC error",
        Rule(Verdict.MOVE, "The card could not contain it.", reset_cures=True),
    ),
    143: Xid("a start-up failure", _RESET),
    **dict.fromkeys(NVLINK5_XIDS, Xid("an NVLink 5 error", _NVLINK5)),
    151: Xid("a failed key rotation", Rule(Verdict.REBOOT, "NVIDIA says to restart the VM.")),
    154: Xid("a new recovery action", Rule(Verdict.WARN, "The line does not name the action.")),
    155: Xid("an NVLink error that the driver found", _RESET),
    156: Xid(
        "a retired resource",
        Rule(Verdict.REBOOT, "The repair takes effect at the next reset.", Urgency.IDLE),
    ),
    158: Xid("a fatal time-out", _RESET),
    171: Xid("an uncorrectable DRAM error", _DETAIL),
    172: Xid("an uncorrectable SRAM error", _DETAIL),
}

_KERNEL = {
    **{f"xid.{number}": xid.rule for number, xid in XIDS.items()},
    "xid.*": Rule(Verdict.WARN, "A fault with no rule is no ground for action."),
    "sxid.fatal": Rule(
        Verdict.MOVE, "The NVSwitch belongs to the physical host.", reset_cures=True
    ),
    "sxid.nonfatal": Rule(Verdict.WARN, "The NVSwitch carries on."),
    "kernel.off_the_bus": Rule(Verdict.MOVE, "Only the physical host can bring it back."),
    "kernel.gpu_init_failed": Rule(Verdict.WARN, "A wrong driver does this too."),
    "kernel.memory_uncorrected": Rule(Verdict.WARN, "The kernel stops using that page."),
    "kernel.memory_corrected": Rule(Verdict.WARN, "No data was lost."),
    "kernel.machine_check": Rule(Verdict.WARN, "The machine survived it."),
    "kernel.io_error": Rule(Verdict.WARN, "The disk may follow the machine to any host."),
    "kernel.quoted": Rule(Verdict.WARN, "Any program can write those words."),
    "kernel.oom_kill": _APPLICATION,
    "kernel.disk_failed": Rule(Verdict.WARN, "A move would erase the other local disks too."),
    "kernel.array_failed": Rule(Verdict.WARN, "A person should save what the array still holds."),
    "kernel.file_system_down": Rule(Verdict.WARN, "The file system needs a person to check it."),
    "kernel.nfs_timeout": Rule(Verdict.WARN, "The fault may be in the file server."),
    "kernel.lockup": Rule(Verdict.WARN, "Heavy load or a slow disk does this too."),
    "kernel.oops": Rule(Verdict.WARN, "The kernel and its drivers follow the machine to any host."),
    "kernel.overheated": Rule(Verdict.WARN, "Heat passes, and corrupts nothing."),
    "pcie.gpu_fatal": Rule(
        Verdict.MOVE, "The GPU's link belongs to the physical host.", reset_cures=True
    ),
    "pcie.error": Rule(Verdict.WARN, "The kernel may recover, or no job may use that device."),
    "network.adapter_failed": Rule(
        Verdict.MOVE,
        "The adapter belongs to the physical host, and the running job may not use it.",
        Urgency.IDLE,
        reset_cures=True,
    ),
    "network.adapter_hung": Rule(
        Verdict.REBOOT,
        "Its firmware needs a reset, and the running job may not use it.",
        Urgency.IDLE,
    ),
    "network.adapter_error": Rule(Verdict.WARN, "Its driver often recovers by itself."),
    "network.link_flap": Rule(
        Verdict.WARN, "It dropped 3 times, but the fault may be in the switch.", least_lines=3
    ),
    "amd.uncorrectable": Rule(
        Verdict.MOVE, "The card has corrupted data in this boot.", reset_cures=True
    ),
    "amd.reset_failed": Rule(Verdict.REBOOT, "The driver could not bring the card back."),
    "amd.reset": Rule(Verdict.WARN, "An application that hangs does this too."),
    "amd.deferred": Rule(Verdict.WARN, "The driver retires that page."),
    "amd.corrected": Rule(Verdict.HEALTHY, "No data was lost."),
    "neuron.uncorrectable": Rule(Verdict.MOVE, "AWS says to leave that host."),
    "neuron.needs_reset": Rule(Verdict.REBOOT, "The runtime says that a reboot repairs it."),
    "neuron.error": Rule(Verdict.WARN, "Either the application or the device may be at fault."),
}
_JOB = {
    "job.ecc": Rule(
        Verdict.MOVE, "CUDA saw corrupt data, if the line is this machine's own.", reset_cures=True
    ),
    "job.nvlink": Rule(Verdict.WARN, "A peer's crash does this too, so the kernel's log decides."),
    "job.no_gpu": Rule(Verdict.WARN, "The job's own settings can hide a GPU."),
    "job.launch_failed": Rule(Verdict.WARN, "Either the application or the card may be at fault."),
    "job.contained": Rule(Verdict.WARN, "Either the application or a card may be at fault."),
    "job.nccl_timeout": Rule(Verdict.WARN, "Every rank logs it, whichever one is at fault."),
    "job.network": Rule(Verdict.WARN, "The fault may be in the switch, or in a peer."),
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
    "file.unreadable": Rule(Verdict.UNKNOWN, "A file that was not understood is not a clean one."),
    "file.earlier_boots": Rule(Verdict.HEALTHY, "An earlier boot never convicts this one."),
}


# What the host, its cloud's notices and the user's own checks show.

_HOST_RULES: dict[str, Rule] = {
    "probe.check_pending": Rule(Verdict.UNKNOWN, "A check of this boot has yet to pass."),
    "probe.part_lost": Rule(Verdict.WARN, "The GPUs were still judged."),
    "kernel.unreadable": Rule(Verdict.WARN, "Xids go unseen."),
    "nvlink.down": Rule(Verdict.WARN, "Work slows down, but the cause may be software."),
    "pcie.narrow": Rule(Verdict.WARN, "Work slows down, but the slot may be wired that way."),
    "network.slow_link": Rule(Verdict.WARN, "The fault may be in the cable or the switch."),
    "host.disk_full": Rule(Verdict.WARN, "A full disk follows the machine to any host."),
    "host.inodes_full": Rule(Verdict.WARN, "A full disk follows the machine to any host."),
    "host.read_only": Rule(Verdict.WARN, "The file system needs a person to check it."),
    "host.mount_missing": Rule(Verdict.WARN, "The fault may be in the file server."),
    "host.memory_low": Rule(Verdict.WARN, "The job is the likely cause."),
    "host.infiniband_down": Rule(Verdict.WARN, "The fault may be in the switch."),
    "host.unit_down": Rule(Verdict.WARN, "A failed service follows the machine to any host."),
    "host.remove_ipc": Rule(Verdict.WARN, "Our logout could delete a job's shared memory."),
    "joblog.unreadable": Rule(Verdict.WARN, "The job's errors go unseen."),
    "heartbeat.stale": Rule(Verdict.WARN, "Silence alone is not failure."),
    "notice.eviction": Rule(Verdict.WARN, "The cloud is about to stop it anyway."),
    "notice.rebalance": Rule(Verdict.WARN, "An eviction is likelier, but may never come."),
    "notice.maintenance": Rule(Verdict.WARN, "The cloud does this by itself."),
    "notice.unreadable": Rule(Verdict.WARN, "An eviction would come unannounced."),
    "pattern.*": Rule(
        Verdict.WARN,
        "Your pattern sets its own verdict.",
        source=EvidenceSource.SECOND_HAND,
        boot_erases=True,
    ),
    "check.*": Rule(Verdict.WARN, "Your check sets its own verdict for exit status 2."),
}


# What follows from reaching a machine, from its history, and from its peers.

_ACCESS_RULES: dict[str, Rule] = {
    "gpu.missing": Rule(Verdict.MOVE, "A dead card can simply be absent."),
    "card.unmoved": Rule(
        Verdict.MOVE,
        "A move returned the same card, and a redeploy promises another.",
        Urgency.IDLE,
    ),
    "smi.hung": Rule(
        Verdict.REBOOT,
        "nvidia-smi has run for minutes, so the driver is wedged.",
        boot_erases=True,
    ),
    "ssh.never_up": Rule(
        Verdict.REBOOT,
        "A new boot that stays silent while its peers answer gets one reboot.",
        source=EvidenceSource.ABSENCE,
    ),
    "smi.missing": Rule(Verdict.UNKNOWN, "A GPU with no driver cannot be judged."),
    "probe.incomplete": Rule(Verdict.UNKNOWN, "What is missing may hold the fault."),
    "probe.timeout": Rule(Verdict.UNKNOWN, "What is missing may hold the fault."),
    "ssh.no_address": Rule(Verdict.UNKNOWN, "It could not be probed."),
    "ssh.not_allowed": Rule(Verdict.UNKNOWN, "It may not be probed."),
    "ssh.unreachable": Rule(
        Verdict.UNKNOWN, "A machine that does not answer may still be working."
    ),
    "ssh.login_refused": Rule(
        Verdict.UNKNOWN, "It is alive, and the fault is in the user or the key."
    ),
    "ssh.host_key_changed": Rule(Verdict.UNKNOWN, "It may be another machine."),
    "ssh.wrong_machine": Rule(Verdict.UNKNOWN, "Another machine answers at its address."),
    "ssh.config": Rule(Verdict.UNKNOWN, "The fault is on the controller or its bastion."),
    "card.known": Rule(
        Verdict.WARN, "We moved away from this card before, but it shows no errors now."
    ),
    "work.fails_fast": Rule(
        Verdict.WARN,
        "It is far out of line with its peers, but the job may be the cause.",
        source=EvidenceSource.SECOND_HAND,
        boot_erases=True,
    ),
}


# What a machine's cloud says of it.

_CLOUD_RULES: dict[str, Rule] = {
    "cloud.host_failed": Rule(
        Verdict.MOVE, "The host has failed the cloud's own check for minutes.", Urgency.IDLE
    ),
    "cloud.impaired": Rule(Verdict.WARN, "While it answers SSH, it may well be working."),
    "ssh.impaired": Rule(
        Verdict.REBOOT,
        "It is silent, and the cloud cannot reach it either.",
        source=EvidenceSource.ABSENCE,
    ),
    "cloud.storage_impaired": Rule(Verdict.WARN, "A volume follows the machine to any host."),
    "cloud.degraded": Rule(Verdict.WARN, "The cloud's word on its speed or application is a hint."),
    "cloud.accelerator_impaired": Rule(
        Verdict.WARN,
        "The cloud doubts its accelerators, but the cards' own evidence decides.",
        former_code="cloud.degraded",
    ),
    "cloud.retirement": Rule(Verdict.WARN, "You choose when to leave the host, up to its date."),
    "cloud.maintenance": Rule(Verdict.WARN, "The cloud does this by itself."),
    "cloud.eviction": Rule(Verdict.WARN, "The cloud is about to take it anyway."),
    "cloud.still_billed": Rule(Verdict.WARN, "Someone chose to shut it down, but it has its host."),
    "cloud.not_probed": Rule(Verdict.WARN, "It runs Windows, so only its cloud is asked."),
    "batch.unusable": Rule(Verdict.UNKNOWN, "Batch gives it no work, and repairs it if it can."),
    "batch.start_task_failed": Rule(Verdict.UNKNOWN, "The fault may be in the start task."),
    "batch.unknown": Rule(Verdict.UNKNOWN, "Batch has lost touch with it."),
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

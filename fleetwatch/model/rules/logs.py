"""What kernel logs and job logs show."""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.rules.rule import Rule, Source


class Xid(NamedTuple):
    meaning: str
    rule: Rule


_APPLICATION = Rule(Verdict.HEALTHY, "The fault is the application's own.")
_UNPROVEN = Rule(Verdict.WARN, "Alone, it does not show that the card cannot work.")
_FIRMWARE = Rule(Verdict.REBOOT, "The card's firmware needs a reset.")
_DETAIL = Rule(Verdict.WARN, "It adds detail to an Xid 48, which decides.")

XIDS: Mapping[int, Xid] = {
    13: Xid("a graphics engine exception", _APPLICATION),
    31: Xid("a page fault in GPU memory", _APPLICATION),
    43: Xid("a channel stopped after an application's fault", _APPLICATION),
    45: Xid("clean-up after an earlier event", Rule(Verdict.HEALTHY, "The earlier event decides.")),
    46: Xid("a time-out", _UNPROVEN),
    48: Xid(
        "a double-bit ECC error",
        Rule(Verdict.MOVE, "The card has corrupted data.", reset_cures=True),
    ),
    62: Xid("a halted microcontroller", _UNPROVEN),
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
        Rule(Verdict.MOVE, "The link belongs to the physical host.", reset_cures=True),
    ),
    79: Xid("fallen off the bus", Rule(Verdict.MOVE, "Only the physical host can bring it back.")),
    92: Xid("many single-bit ECC errors", Rule(Verdict.WARN, "No data was lost.")),
    94: Xid("a contained memory error", Rule(Verdict.WARN, "It reached one application only.")),
    95: Xid(
        "an uncontained memory error",
        Rule(Verdict.MOVE, "It may have reached any job.", reset_cures=True),
    ),
    109: Xid("a context switch time-out", _UNPROVEN),
    110: Xid("a security fault", _UNPROVEN),
    119: Xid("a GSP firmware time-out", _FIRMWARE),
    120: Xid("a GSP firmware error", _FIRMWARE),
    136: Xid("failed link training", _UNPROVEN),
    140: Xid(
        "an unrecovered ECC error",
        Rule(Verdict.MOVE, "The card could not contain it.", reset_cures=True),
    ),
    143: Xid("a start-up failure", _UNPROVEN),
    144: Xid("an NVLink 5 error", _UNPROVEN),
    145: Xid("an NVLink 5 error", _UNPROVEN),
    149: Xid("an NVLink 5 error", _UNPROVEN),
    154: Xid("a new recovery action", Rule(Verdict.WARN, "The line does not name the action.")),
    156: Xid("a retired resource", _UNPROVEN),
    158: Xid("a fatal time-out", _UNPROVEN),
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
}
_JOB = {
    "job.ecc": Rule(
        Verdict.MOVE, "CUDA saw corrupt data, if the line is this machine's own.", reset_cures=True
    ),
    "job.nvlink": Rule(Verdict.WARN, "A peer's crash does this too, so the kernel's log decides."),
    "job.no_gpu": Rule(Verdict.WARN, "The job's own settings can hide a GPU."),
    "job.launch_failed": Rule(Verdict.WARN, "Either the application or the card may be at fault."),
    "job.out_of_memory": _APPLICATION,
    "job.illegal_address": _APPLICATION,
    "job.assert": _APPLICATION,
}

RULES: dict[str, Rule] = {
    **{code: replace(rule, boot_erases=True) for code, rule in _KERNEL.items()},
    **{
        code: replace(rule, source=Source.SECOND_HAND, boot_erases=True)
        for code, rule in _JOB.items()
    },
    "file.unreadable": Rule(Verdict.UNKNOWN, "A file that was not understood is not a clean one."),
    "file.earlier_boots": Rule(Verdict.HEALTHY, "An earlier boot never convicts this one."),
}

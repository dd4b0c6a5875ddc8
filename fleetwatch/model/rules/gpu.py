"""What nvidia-smi shows."""

from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.rules.rule import Rule

RULES: dict[str, Rule] = {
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
    "ecc.many_corrected": Rule(Verdict.WARN, "No data was lost, but the card may be wearing out."),
    "ecc.off": Rule(Verdict.WARN, "Memory faults go unseen."),
    "ecc.unrepairable": Rule(Verdict.WARN, "The error counts decide whether it does harm."),
    "gpu.repair_pending": Rule(Verdict.WARN, "The driver asks for a reset if it needs one."),
    "gpu.slowdown": Rule(Verdict.WARN, "Heat and power limits pass, and corrupt nothing."),
    "gpu.unlicensed": Rule(Verdict.WARN, "The licence is set up on the disk.", on_disk=True),
    "gpu.fabric": Rule(Verdict.WARN, "The fabric manager service is the usual cause."),
    "driver.recovery": Rule(Verdict.WARN, "The driver asks for less than a reset."),
    "smi.inforom": Rule(Verdict.WARN, "The card works, but may lose its counts."),
}

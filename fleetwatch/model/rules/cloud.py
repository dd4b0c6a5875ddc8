"""What a machine's cloud says of it."""

from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.rules.rule import Rule, Source

RULES: dict[str, Rule] = {
    "cloud.host_failed": Rule(
        Verdict.MOVE, "The host has failed the cloud's own check for minutes.", Urgency.IDLE
    ),
    "cloud.impaired": Rule(Verdict.WARN, "While it answers SSH, it may well be working."),
    "ssh.impaired": Rule(
        Verdict.REBOOT, "It is silent, and the cloud cannot reach it either.", source=Source.ABSENCE
    ),
    "cloud.storage_impaired": Rule(Verdict.WARN, "A volume follows the machine to any host."),
    "cloud.degraded": Rule(Verdict.WARN, "The cloud's word on its speed or application is a hint."),
    "cloud.retirement": Rule(Verdict.WARN, "You choose when to leave the host, up to its date."),
    "cloud.maintenance": Rule(Verdict.WARN, "The cloud does this by itself."),
    "cloud.eviction": Rule(Verdict.WARN, "The cloud is about to take it anyway."),
    "cloud.still_billed": Rule(Verdict.WARN, "Someone chose to shut it down, but it has its host."),
    "cloud.not_probed": Rule(Verdict.WARN, "It runs Windows, so only its cloud is asked."),
    "batch.unusable": Rule(Verdict.UNKNOWN, "Batch gives it no work, and repairs it if it can."),
    "batch.start_task_failed": Rule(Verdict.UNKNOWN, "The fault may be in the start task."),
    "batch.unknown": Rule(Verdict.UNKNOWN, "Batch has lost touch with it."),
}

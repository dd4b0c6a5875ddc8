"""What the host, its cloud's notices and the user's own checks show."""

from fleetwatch.model.health import Verdict
from fleetwatch.model.rules.rule import Rule, Source

RULES: dict[str, Rule] = {
    "probe.check_pending": Rule(Verdict.UNKNOWN, "A check of this boot may yet condemn it."),
    "probe.part_lost": Rule(Verdict.WARN, "The GPUs were still judged."),
    "kernel.unreadable": Rule(Verdict.WARN, "Xids go unseen."),
    "nvlink.down": Rule(Verdict.WARN, "Work slows down, but the cause may be software."),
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
        source=Source.SECOND_HAND,
        boot_erases=True,
    ),
    "check.*": Rule(Verdict.WARN, "Your check sets its own verdict for exit status 2."),
}

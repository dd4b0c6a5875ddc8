"""What follows from reaching a machine, from its history, and from its peers."""

from fleetwatch.model.health import Urgency, Verdict
from fleetwatch.model.rules.rule import Rule, Source

RULES: dict[str, Rule] = {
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
        source=Source.ABSENCE,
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
        source=Source.SECOND_HAND,
        boot_erases=True,
    ),
}

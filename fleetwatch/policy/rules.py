"""The verdict for each finding code. docs/verdicts.md gives the reasons."""

from collections.abc import Mapping

from fleetwatch.model.health import Verdict

_CODES = {
    Verdict.MOVE: (
        "ecc.uncorrectable",
        "ecc.grew",
        "ecc.unrepaired",
        "ecc.remap_failed",
        "ecc.sram_threshold",
        "gpu.lost",
        "gpu.missing",
    ),
    Verdict.REBOOT: ("ecc.repair_pending",),
    Verdict.UNKNOWN: (
        "ecc.unreadable",
        "smi.missing",
        "smi.failed",
        "smi.timeout",
        "smi.incomplete",
        "probe.incomplete",
        "probe.timeout",
        "ssh.no_address",
        "ssh.not_allowed",
        "ssh.unreachable",
        "ssh.login_refused",
        "ssh.host_key_changed",
        "ssh.config",
    ),
    Verdict.WARN: ("ecc.repaired", "ecc.many_corrected", "ecc.off", "smi.inforom"),
}

RULES: Mapping[str, Verdict] = {
    code: verdict for verdict, codes in _CODES.items() for code in codes
}

"""Decide whether the evidence of a fault is really about this machine.

First-hand evidence is enough. A line in a job's log may be another machine's, and silence may be
our own fault, so both count only after a round of probes of its peers: the fleet's other machines.
`weigh` judges log lines and the cloud's host check, and `symptoms_of_silence` judges silence.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import UNREACHABLE, Finding, ProbeResult, Symptom, Verdict
from fleetwatch.model.machine_record import LoggedSymptom, MachineRecord
from fleetwatch.model.rules import EvidenceSource
from fleetwatch.policy import fleet_counts, log_symptoms
from fleetwatch.policy.findings import fault_key, is_first_hand, is_users_own, rule_of
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration

NEVER_UP = "ssh.never_up"
HOST_FAILED = "cloud.host_failed"
_SILENT_AND_IMPAIRED = "ssh.impaired"

_HOST_CHECK_MUST_LAST = 5 * 60
_BOOT_WITH_SEVERAL_GPUS = 15 * 60
_BOOT_MARGIN = 1.5  # times the machine's own slowest boot
_LONGEST_BOOT = 60 * 60


def weigh(
    findings: Sequence[Finding], result: ProbeResult, record: MachineRecord, situation: Situation
) -> list[Finding]:
    """A fault whose evidence is not enough becomes a warning, which says why."""
    has_own_fault = any(map(_is_fault_of_its_cards, findings))
    logged = {fault_key(line.symptom): line for line in record.noted}
    weighed = []
    for finding in findings:
        doubt = None
        if finding.verdict.is_fault and finding.code == HOST_FAILED:
            doubt = _doubt_about_host_check(finding, result, record, situation)
        elif finding.verdict.is_fault and (line := logged.get(fault_key(finding))):
            doubt = _doubt_about_line(line, result, record, situation, has_own_fault=has_own_fault)
        if doubt:
            finding = replace(finding, verdict=Verdict.WARN, message=f"{finding.message}, {doubt}")
        weighed.append(finding)
    return weighed


def _doubt_about_line(
    logged: LoggedSymptom,
    result: ProbeResult,
    record: MachineRecord,
    situation: Situation,
    *,
    has_own_fault: bool,
) -> str | None:
    """Why this log line is not enough to act on, as a clause for the finding. None if it is."""
    code, evidence = logged.symptom.code, logged.symptom.evidence
    if rule_of(code).source is not EvidenceSource.SECOND_HAND:
        return None
    is_trusted = is_users_own(code, situation.fleet)
    if logged.shared:
        return "but other machines show the same line"
    if evidence.get("relayed") and not is_trusted:
        return "but the line is quoted, or another machine's"
    if not logged.compared:
        return "and it is yet to be compared with the other machines' logs"
    if is_trusted or has_own_fault:
        return None
    if not (result.gpus or result.pci_gpus or record.machine.has_gpu or record.most_gpus):
        return "but it has no GPU"
    if not evidence.get("local"):
        return "but the log is not on a local disk, and its cards show no fault"
    if logged.readings > 1 or _shows_no_counters(result):
        return None
    return "but its cards show no fault"


def _is_fault_of_its_cards(finding: Finding) -> bool:
    is_elsewhere = (
        finding.code.startswith((HOST_FAILED, "network.")) or rule_of(finding.code).on_disk
    )
    return finding.verdict.is_fault and is_first_hand(finding.code) and not is_elsewhere


def _shows_no_counters(result: ProbeResult) -> bool:
    """Whether the cards have no ECC counters that could confirm or deny a job's error."""
    if result.gpus is None:
        return not result.symptoms or not result.has_smi  # otherwise nvidia-smi may only be late
    return any(gpu.volatile.uncorrectable is None for gpu in result.gpus)


def is_own_line(logged: LoggedSymptom) -> bool:
    """Whether a line of a job's log is known to be about this machine and no other."""
    return logged.compared and not (logged.shared or logged.symptom.evidence.get("relayed"))


def _doubt_about_host_check(
    finding: Finding, result: ProbeResult, record: MachineRecord, situation: Situation
) -> str | None:
    """Why the cloud's failed host check is not yet enough to act on. None if it is."""
    machine, since = record.machine, record.host_failing_since or situation.now
    if dated := finding.evidence.get("since"):
        since = min(since, datetime.fromisoformat(dated).timestamp() - machine.skew)
    must_last: float = 0 if has_fallen_silent(result, record, situation) else _HOST_CHECK_MUST_LAST
    # On bare metal, a restart from inside fails the check for a while.
    if situation.fleet.bare_metal_boot(machine.size):
        must_last = allowed_boot_time(record, situation.fleet)
    if situation.now >= since + must_last or is_users_own(HOST_FAILED, situation.fleet):
        return None
    return f"but that has not yet lasted {duration(must_last)}"


def symptoms_of_silence(
    result: ProbeResult, record: MachineRecord, situation: Situation
) -> Iterator[Symptom]:
    """The symptoms for a machine that does not answer SSH, if its peers have just answered.

    A symptom that was already found is kept even without a fresh answer from the peers.
    `awaits_peers` then blocks its repair if their answers are stale.
    """
    for symptom in _unconfirmed_silence(result, record, situation):
        if record.has(symptom.code) or _peers_answered_just_now(situation):
            yield symptom


def awaits_peers(result: ProbeResult, record: MachineRecord, situation: Situation) -> bool:
    """Whether this machine's evidence needs a round of probes of its peers before it counts."""
    if log_symptoms.awaits_peers(record, situation) and result.boot_id:
        return True
    codes = [symptom.code for symptom in _unconfirmed_silence(result, record, situation)]
    if not codes or _peers_answered_just_now(situation):
        return False
    # Silence that a round has confirmed stays confirmed while the peers keep answering.
    return not (all(map(record.has, codes)) and _peers_answered_lately(situation))


def has_fallen_silent(result: ProbeResult, record: MachineRecord, situation: Situation) -> bool:
    """Whether the machine missed two probes in a row, and the cause is not on our side."""
    if not _is_silent_again(result, record):
        return False
    if record.booted_at is None and not is_impaired(record):
        return False  # it has never answered, so a firewall may shut us out
    is_alone = situation.counts[fleet_counts.RUNNING] <= 1
    peers_answer = fleet_counts.most_machines_answer(situation.counts)
    return is_alone or (peers_answer and _peers_answered_lately(situation))


def is_impaired(record: MachineRecord) -> bool:
    return any(symptom.code == "cloud.impaired" for symptom in record.machine.symptoms)


def _unconfirmed_silence(
    result: ProbeResult, record: MachineRecord, situation: Situation
) -> Iterator[Symptom]:
    """The symptoms that the machine's silence will mean, if its peers answer a fresh round."""
    if not _is_silent(result) or not fleet_counts.most_machines_answer(situation.counts):
        return
    may_reboot = record.booted_at is not None or not record.rebooted_for_silence
    if may_reboot and is_impaired(record) and _is_silent_again(result, record):
        message = "it offers no SSH, and the cloud calls it impaired"
        yield Symptom(_SILENT_AND_IMPAIRED, message, _console_evidence(record))
    grace, since = allowed_boot_time(record, situation.fleet), record.unanswered_since
    if since is not None and situation.now > since + grace and not record.rebooted_for_silence:
        message = (
            f"it has offered no SSH in the {duration(grace)} since it booted, while its peers do"
        )
        yield Symptom(NEVER_UP, message, _console_evidence(record))


def _console_evidence(record: MachineRecord) -> dict[str, str]:
    console = record.console
    is_of_this_boot = console and console.unanswered_since == record.unanswered_since
    return {"console": console.end} if console and console.end and is_of_this_boot else {}


def _is_silent(result: ProbeResult) -> bool:
    return any(symptom.code == UNREACHABLE for symptom in result.symptoms)


def _is_silent_again(result: ProbeResult, record: MachineRecord) -> bool:
    return _is_silent(result) and record.is_unreachable and not record.booting_since


def _peers_answered_lately(situation: Situation) -> bool:
    """Whether a peer answered recently. Counts go stale if we sleep or lose our network."""
    stale_after = situation.fleet.interval + _round_timeout(situation)
    return situation.now < situation.peers.answered_at + stale_after


def _peers_answered_just_now(situation: Situation) -> bool:
    peers = situation.peers
    is_recent = situation.now < peers.probed_at + 2 * _round_timeout(situation)
    return is_recent and peers.answered_at >= peers.probed_at


def _round_timeout(situation: Situation) -> float:
    """The longest that a round of probes can take."""
    return situation.fleet.ssh.connect_timeout + situation.fleet.ssh.probe_timeout


def allowed_boot_time(record: MachineRecord, fleet: Fleet) -> float:
    """How long a boot may take to answer SSH. A `boot_grace` set by the user is used unchanged."""
    machine = record.machine
    if "boot_grace" in fleet.model_fields_set:
        return fleet.boot_grace
    if machine.initializing:
        return _LONGEST_BOOT
    has_several_gpus = (
        fleet.gpus_of(machine.size) or max(machine.gpu_count or 0, record.most_gpus) > 1
    )
    by_size = fleet.bare_metal_boot(machine.size) or (
        _BOOT_WITH_SEVERAL_GPUS if has_several_gpus else 0
    )
    allowed = max(fleet.boot_grace, by_size, record.boot_took * _BOOT_MARGIN)
    # A boot that we cut short with a reboot may only have been slow.
    return min(2 * allowed if record.rebooted_for_silence else allowed, _LONGEST_BOOT)


def slowest_boot(before: MachineRecord, result: ProbeResult) -> float:
    """The new value of `boot_took`. A boot counts only if we saw it unreachable first."""
    was_silent = before.is_unreachable and (result.uptime or 0) < _LONGEST_BOOT
    return max(before.boot_took, result.uptime or 0) if was_silent else before.boot_took

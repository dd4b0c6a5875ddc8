"""The first question before any repair: is the evidence this machine's own?

First-hand evidence is enough. A line in a job's log may be another machine's, and silence may be
our own fault, so both count only once the peers have been asked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from fleetwatch.model.health import UNREACHABLE, Finding, Symptom, Verdict
from fleetwatch.model.observations import Noted
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.model.rules.rule import Source
from fleetwatch.model.text import span
from fleetwatch.policy import boots, census, log_lines
from fleetwatch.policy.findings import is_first_hand, is_users_own, key, rule_of
from fleetwatch.policy.situation import Situation

NEVER_UP, SILENT_AND_IMPAIRED = "ssh.never_up", "ssh.impaired"
HOST_FAILED = "cloud.host_failed"
_CHECK_MUST_LAST = 5 * 60


def weigh(
    findings: Sequence[Finding], report: Report, record: Record, situation: Situation
) -> list[Finding]:
    """A fault whose evidence is not enough becomes a warning, which says why."""
    has_own_fault = any(map(_is_of_its_cards, findings))
    noted = {key(line.symptom): line for line in record.noted}
    weighed = []
    for finding in findings:
        doubt = None
        if finding.verdict.is_fault and finding.code == HOST_FAILED:
            doubt = _doubt_of_check(finding, report, record, situation)
        elif finding.verdict.is_fault and (line := noted.get(key(finding))):
            doubt = _doubt_of_line(line, report, record, situation, has_own_fault=has_own_fault)
        if doubt:
            finding = replace(finding, verdict=Verdict.WARN, message=f"{finding.message}, {doubt}")
        weighed.append(finding)
    return weighed


def is_own_line(noted: Noted) -> bool:
    return noted.compared and not (noted.shared or noted.symptom.evidence.get("relayed"))


def has_fallen_silent(report: Report, record: Record, situation: Situation) -> bool:
    """Whether it has not answered at two probes running, and that is not our own doing."""
    if not _is_silent_again(report, record):
        return False
    if record.booted_at is None and not is_impaired(record):
        return False  # it has never answered, so a firewall may shut us out
    is_alone = situation.census[census.RUNNING] <= 1
    return is_alone or (census.peers_answer(situation.census) and _peers_answered_lately(situation))


def is_impaired(record: Record) -> bool:
    return any(symptom.code == "cloud.impaired" for symptom in record.machine.symptoms)


def from_silence(report: Report, record: Record, situation: Situation) -> Iterator[Symptom]:
    """One that was already found stands, but `awaits_peers` keeps it from being acted on."""
    for symptom in _suspicions(report, record, situation):
        if record.has(symptom.code) or _peers_answered_just_now(situation):
            yield symptom


def awaits_peers(report: Report, record: Record, situation: Situation) -> bool:
    """Whether a round of probes of its peers could settle what this machine shows."""
    if log_lines.awaits_peers(record, situation) and report.boot_id:
        return True
    suspicions = [symptom.code for symptom in _suspicions(report, record, situation)]
    if not suspicions or _peers_answered_just_now(situation):
        return False
    # What a round has confirmed stays so for as long as the peers go on answering.
    return not (all(map(record.has, suspicions)) and _peers_answered_lately(situation))


def _is_of_its_cards(finding: Finding) -> bool:
    is_elsewhere = finding.code == HOST_FAILED or rule_of(finding.code).on_disk
    return finding.verdict.is_fault and is_first_hand(finding.code) and not is_elsewhere


def _doubt_of_line(
    noted: Noted, report: Report, record: Record, situation: Situation, *, has_own_fault: bool
) -> str | None:
    code, evidence = noted.symptom.code, noted.symptom.evidence
    if rule_of(code).source is not Source.SECOND_HAND:
        return None
    is_trusted = is_users_own(code, situation.fleet)
    if noted.shared:
        return "but other machines show the same line"
    if evidence.get("relayed") and not is_trusted:
        return "but the line is quoted, or another machine's"
    if not noted.compared:
        return "and it is yet to be compared with the other machines' logs"
    if is_trusted or has_own_fault:
        return None
    if not (report.gpus or report.pci_gpus or record.machine.has_gpu or record.most_gpus):
        return "but it has no GPU"
    if not evidence.get("local"):
        return "but the log is not on a local disk, and its cards show no fault"
    if noted.readings > 1 or _shows_no_counters(report):
        return None
    return "but its cards show no fault"


def _shows_no_counters(report: Report) -> bool:
    if report.gpus is None:
        return not report.symptoms or not report.has_smi  # or nvidia-smi is merely late
    return any(gpu.volatile.uncorrectable is None for gpu in report.gpus)


def _doubt_of_check(
    finding: Finding, report: Report, record: Record, situation: Situation
) -> str | None:
    machine, since = record.machine, record.host_failing_since or situation.now
    if dated := finding.evidence.get("since"):
        since = min(since, datetime.fromisoformat(dated).timestamp() - machine.skew)
    must_last: float = 0 if has_fallen_silent(report, record, situation) else _CHECK_MUST_LAST
    # On bare metal, a restart from inside fails the check for a while.
    if situation.fleet.bare_metal_boot(machine.size):
        must_last = boots.grace(record, situation.fleet)
    if situation.now >= since + must_last or is_users_own(HOST_FAILED, situation.fleet):
        return None
    return f"but that has yet to last {span(must_last)}"


def _suspicions(report: Report, record: Record, situation: Situation) -> Iterator[Symptom]:
    if not _is_silent(report) or not census.peers_answer(situation.census):
        return
    may_reboot = record.booted_at is not None or not record.rebooted_for_silence
    if may_reboot and is_impaired(record) and _is_silent_again(report, record):
        yield Symptom(SILENT_AND_IMPAIRED, "it offers no SSH, and the cloud calls it impaired")
    grace, since = boots.grace(record, situation.fleet), record.unanswered_since
    if since is not None and situation.now > since + grace and not record.rebooted_for_silence:
        message = f"it has offered no SSH in the {span(grace)} since it booted, while its peers do"
        yield Symptom(NEVER_UP, message)


def _is_silent(report: Report) -> bool:
    return any(symptom.code == UNREACHABLE for symptom in report.symptoms)


def _is_silent_again(report: Report, record: Record) -> bool:
    return _is_silent(report) and record.is_unreachable and not record.booting_since


def _peers_answered_lately(situation: Situation) -> bool:
    """A controller that has slept, or lost its network, still has their old answers."""
    ages_after = situation.fleet.interval + _round_takes(situation)
    return situation.now < situation.peers.answered_at + ages_after


def _peers_answered_just_now(situation: Situation) -> bool:
    peers = situation.peers
    is_recent = situation.now < peers.probed_at + 2 * _round_takes(situation)
    return is_recent and peers.answered_at >= peers.probed_at


def _round_takes(situation: Situation) -> float:
    return situation.fleet.ssh.connect_timeout + situation.fleet.ssh.probe_timeout

"""The first question before any repair: is the evidence this machine's own?

First-hand evidence is enough. A line in a job's log may be another machine's, and silence may be
our own fault, so both count only once the peers have been asked.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import UNREACHABLE, Finding, ProbeResult, Symptom, Verdict
from fleetwatch.model.machine_record import LoggedSymptom, MachineRecord, NewBoot
from fleetwatch.model.rules import EvidenceSource
from fleetwatch.policy import fleet_counts, idle, log_symptoms
from fleetwatch.policy.findings import fault_key, is_first_hand, is_users_own, rule_of
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration

# PART boots
# How long a boot may take, and whether one is so new that it has no work to lose.

_SEVERAL_GPUS = 15 * 60
_MARGIN = 1.5  # over its own slowest boot
_LONGEST = 60 * 60

_SEEN_LATELY = 30 * 60
_SAME_BOOT = 60  # two readings of one boot's uptime date it within this
_FIRST_PROBE_LASTS = 10 * 60  # while nvidia-smi or a check of the boot has yet to answer
_WORK_TAKES_HOLD = 5 * 60


def allowed_boot_time(record: MachineRecord, fleet: Fleet) -> float:
    """How long its boot may be silent. A `boot_grace` that the user sets is taken as it is."""
    machine = record.machine
    if "boot_grace" in fleet.model_fields_set:
        return fleet.boot_grace
    if machine.initializing:
        return _LONGEST
    has_several_gpus = fleet.gpus_of(machine.size) or record.most_gpus > 1
    by_size = fleet.bare_metal_boot(machine.size) or (_SEVERAL_GPUS if has_several_gpus else 0)
    allowed = max(fleet.boot_grace, by_size, record.boot_took * _MARGIN)
    # The boot that we cut short may only have been slow.
    return min(2 * allowed if record.rebooted_for_silence else allowed, _LONGEST)


def slowest_boot(before: MachineRecord, report: ProbeResult) -> float:
    """Its slowest boot, now that a new one has answered. Only a silence that we saw counts."""
    was_silent = before.is_unreachable and (report.uptime or 0) < _LONGEST
    return max(before.boot_took, report.uptime or 0) if was_silent else before.boot_took


def detect_new_boot(
    before: MachineRecord, report: ProbeResult, situation: Situation, *, owes_ready: bool
) -> NewBoot | None:
    is_young = report.uptime is not None and report.uptime < situation.fleet.boot_grace
    # One that is at work has not waited for its `ready`.
    awaits_ready = owes_ready and not idle.is_busy(report)
    is_new = is_young or awaits_ready or _followed_what_we_saw(before, report, situation)
    return NewBoot(situation.now) if is_new else None


def update_new_boot(
    record: MachineRecord, findings: Sequence[Finding], busy: bool | None, now: float
) -> NewBoot | None:
    """Keep the faults of a new boot's first probe, for as long as it has no work to lose."""
    boot = record.new_boot
    if boot is None:
        return None
    may_be_working = busy or (busy is None and record.unready is None)
    has_work = may_be_working and record.repair is None
    if boot.judged_at is None:
        if has_work and now > boot.seen_at + _FIRST_PROBE_LASTS:
            return None
        codes = {*boot.codes, *(finding.code for finding in findings if finding.verdict.is_fault)}
        is_whole = all(finding.verdict is not Verdict.UNKNOWN for finding in findings)
        boot = replace(boot, codes=tuple(sorted(codes)), judged_at=now if is_whole else None)
        return boot if boot.codes or not is_whole else None
    return None if has_work and now > boot.judged_at + _WORK_TAKES_HOLD else boot


def _followed_what_we_saw(before: MachineRecord, report: ProbeResult, situation: Situation) -> bool:
    """Whether we saw the machine off, or in another boot, within the last half hour."""
    if report.uptime is None:
        return False
    peers, booted_at = situation.peers, situation.now - report.uptime
    if before.booted_at is None:
        saw_it_before = (before.up_since or 0) > before.adopted_at
    else:
        saw_it_before = booted_at > before.booted_at + _SAME_BOOT
    # If it booted while no fleetwatch ran, we last saw it when the one before us did.
    was_watched = booted_at >= peers.watched_since
    last_seen = booted_at if was_watched else min(peers.listed_before or 0, booted_at)
    return saw_it_before and situation.now < last_seen + _SEEN_LATELY


# PART evidence

NEVER_UP, SILENT_AND_IMPAIRED = "ssh.never_up", "ssh.impaired"
HOST_FAILED = "cloud.host_failed"
_CHECK_MUST_LAST = 5 * 60


def weigh(
    findings: Sequence[Finding], report: ProbeResult, record: MachineRecord, situation: Situation
) -> list[Finding]:
    """A fault whose evidence is not enough becomes a warning, which says why."""
    has_own_fault = any(map(_is_of_its_cards, findings))
    noted = {fault_key(line.symptom): line for line in record.noted}
    weighed = []
    for finding in findings:
        doubt = None
        if finding.verdict.is_fault and finding.code == HOST_FAILED:
            doubt = _doubt_of_check(finding, report, record, situation)
        elif finding.verdict.is_fault and (line := noted.get(fault_key(finding))):
            doubt = _doubt_of_line(line, report, record, situation, has_own_fault=has_own_fault)
        if doubt:
            finding = replace(finding, verdict=Verdict.WARN, message=f"{finding.message}, {doubt}")
        weighed.append(finding)
    return weighed


def is_own_line(noted: LoggedSymptom) -> bool:
    return noted.compared and not (noted.shared or noted.symptom.evidence.get("relayed"))


def has_fallen_silent(report: ProbeResult, record: MachineRecord, situation: Situation) -> bool:
    """Whether it has not answered at two probes running, and that is not our own doing."""
    if not _is_silent_again(report, record):
        return False
    if record.booted_at is None and not is_impaired(record):
        return False  # it has never answered, so a firewall may shut us out
    is_alone = situation.counts[fleet_counts.RUNNING] <= 1
    return is_alone or (
        fleet_counts.most_machines_answer(situation.counts) and _peers_answered_lately(situation)
    )


def is_impaired(record: MachineRecord) -> bool:
    return any(symptom.code == "cloud.impaired" for symptom in record.machine.symptoms)


def symptoms_of_silence(
    report: ProbeResult, record: MachineRecord, situation: Situation
) -> Iterator[Symptom]:
    """One that was already found stands, but `awaits_peers` keeps it from being acted on."""
    for symptom in _suspicions(report, record, situation):
        if record.has(symptom.code) or _peers_answered_just_now(situation):
            yield symptom


def awaits_peers(report: ProbeResult, record: MachineRecord, situation: Situation) -> bool:
    """Whether a round of probes of its peers could settle what this machine shows."""
    if log_symptoms.awaits_peers(record, situation) and report.boot_id:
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
    noted: LoggedSymptom,
    report: ProbeResult,
    record: MachineRecord,
    situation: Situation,
    *,
    has_own_fault: bool,
) -> str | None:
    code, evidence = noted.symptom.code, noted.symptom.evidence
    if rule_of(code).source is not EvidenceSource.SECOND_HAND:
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


def _shows_no_counters(report: ProbeResult) -> bool:
    if report.gpus is None:
        return not report.symptoms or not report.has_smi  # or nvidia-smi is merely late
    return any(gpu.volatile.uncorrectable is None for gpu in report.gpus)


def _doubt_of_check(
    finding: Finding, report: ProbeResult, record: MachineRecord, situation: Situation
) -> str | None:
    machine, since = record.machine, record.host_failing_since or situation.now
    if dated := finding.evidence.get("since"):
        since = min(since, datetime.fromisoformat(dated).timestamp() - machine.skew)
    must_last: float = 0 if has_fallen_silent(report, record, situation) else _CHECK_MUST_LAST
    # On bare metal, a restart from inside fails the check for a while.
    if situation.fleet.bare_metal_boot(machine.size):
        must_last = allowed_boot_time(record, situation.fleet)
    if situation.now >= since + must_last or is_users_own(HOST_FAILED, situation.fleet):
        return None
    return f"but that has yet to last {duration(must_last)}"


def _suspicions(
    report: ProbeResult, record: MachineRecord, situation: Situation
) -> Iterator[Symptom]:
    if not _is_silent(report) or not fleet_counts.most_machines_answer(situation.counts):
        return
    may_reboot = record.booted_at is not None or not record.rebooted_for_silence
    if may_reboot and is_impaired(record) and _is_silent_again(report, record):
        yield Symptom(SILENT_AND_IMPAIRED, "it offers no SSH, and the cloud calls it impaired")
    grace, since = allowed_boot_time(record, situation.fleet), record.unanswered_since
    if since is not None and situation.now > since + grace and not record.rebooted_for_silence:
        message = (
            f"it has offered no SSH in the {duration(grace)} since it booted, while its peers do"
        )
        yield Symptom(NEVER_UP, message)


def _is_silent(report: ProbeResult) -> bool:
    return any(symptom.code == UNREACHABLE for symptom in report.symptoms)


def _is_silent_again(report: ProbeResult, record: MachineRecord) -> bool:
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

"""Decide how urgent each fault is: repair now, or once the machine is idle.

A rule gives a fault's usual urgency, and `assign` applies the machine's history. Failing jobs, or a
new boot with no work to lose, raise it. A contained error, or an old log line, lowers it.
"""

from collections.abc import Sequence
from dataclasses import replace

from fleetwatch.model.health import Finding, Gpu, ProbeResult, Symptom, Urgency, Verdict
from fleetwatch.model.machine_record import LoggedSymptom, MachineRecord, NewBoot
from fleetwatch.policy import evidence, gpus, idle, log_symptoms
from fleetwatch.policy.findings import fault_key, is_first_hand, is_users_own, rule_of
from fleetwatch.policy.situation import Situation

_NEW_ERRORS = ("ecc.uncorrectable", "ecc.grew")
_CONTAINED = "xid.94"  # the driver kept a memory error to one application
_COUNTS_FOLLOW_WITHIN = 5 * 60  # how long after an Xid the ECC counts may rise
_FAILED_LATELY = 10 * 60  # a job failure more than this before the fault had another cause

_SEEN_LATELY = 30 * 60
_SAME_BOOT_WITHIN = 60  # two boot times that differ by less than this are the same boot
_FIRST_PROBE_LASTS = 10 * 60  # how long to wait for nvidia-smi or a boot check to answer
_WORK_WORTH_KEEPING_AFTER = 5 * 60


def assign(
    findings: Sequence[Finding], result: ProbeResult, record: MachineRecord, situation: Situation
) -> list[Finding]:
    """Give each fault its urgency. The first case that fits decides."""
    jobs_fail = _jobs_fail(findings, record, situation)
    at_first_probe = record.new_boot.codes if record.new_boot else ()

    def urgency(fault: Finding) -> Urgency:
        is_strict = fault.code == "ecc.unrepaired" and situation.fleet.ecc == "strict"
        if is_users_own(fault.code, situation.fleet) or is_strict or jobs_fail:
            return Urgency.NOW
        if fault.code == evidence.HOST_FAILED and _is_down(result, record, situation):
            return Urgency.NOW
        if fault.code in at_first_probe:
            return Urgency.NOW
        if _is_contained(fault, result, record) or _is_old_line(fault, findings, record):
            return Urgency.IDLE
        return rule_of(fault.code).urgency

    return [
        replace(finding, urgency=urgency(finding)) if finding.verdict.is_fault else finding
        for finding in findings
    ]


def _jobs_fail(findings: Sequence[Finding], record: MachineRecord, situation: Situation) -> bool:
    """Whether the machine's own jobs are failing, so its work does not survive the fault."""
    codes = {finding.code for finding in findings if finding.verdict is not Verdict.HEALTHY}
    since = record.idle_wait.since if record.idle_wait else situation.now
    return "work.fails_fast" in codes or any(
        logged.symptom.code in codes
        and logged.symptom.code in log_symptoms.JOB_FAILURES
        and evidence.is_own_line(logged)
        and (logged.symptom.code == "job.ecc" or logged.readings)  # 0: peers fail too
        and logged.at >= since - _FAILED_LATELY
        for logged in record.noted
    )


def _is_down(result: ProbeResult, record: MachineRecord, situation: Situation) -> bool:
    """Whether neither we nor the cloud can reach the machine, or only its peers answer us."""
    is_unreached = evidence.is_impaired(record) and (
        record.machine.is_windows or not result.answered
    )
    return is_unreached or evidence.has_fallen_silent(result, record, situation)


def _is_old_line(fault: Finding, findings: Sequence[Finding], record: MachineRecord) -> bool:
    """Whether the fault was logged before our first probe, and the GPUs may have worked since.

    If the cards do show a fault, that finding has its own urgency.
    """
    codes = {finding.code for finding in findings}
    is_broken = not codes.isdisjoint(("smi.failed", "smi.no_devices"))
    is_old = any(
        logged.survived or (logged.old and "smi.timeout" in codes)  # the cards are yet to be read
        for logged in record.noted
        if fault_key(logged.symptom) == fault_key(fault)
    )
    return is_old and is_first_hand(fault.code) and not is_broken


def _is_contained(fault: Finding, result: ProbeResult, record: MachineRecord) -> bool:
    """Whether an Xid 94 explains these new ECC errors."""
    gpu = next((gpu for gpu in result.gpus or () if _are_new_errors_of(gpu, fault)), None)
    if gpu is None:
        return False
    if result.boot_id is None:  # a saved file
        return any(_is_xid_94_of(symptom, gpu) for symptom in result.logged)
    return _is_accounted_for(gpu, record)


def with_contained_errors(
    logged: LoggedSymptom, findings: Sequence[Finding], result: ProbeResult, now: float
) -> LoggedSymptom:
    """Record on an Xid 94 the ECC error total that it explains.

    Each Xid 94 explains one rise in its card's count: the rise that the same probe read, or else
    the next one within `_COUNTS_FOLLOW_WITHIN`.
    """
    gpu = next((gpu for gpu in result.gpus or () if _is_xid_94_of(logged.symptom, gpu)), None)
    if gpu is None or logged.accounted_at >= logged.at:
        return logged
    has_new_errors = any(_are_new_errors_of(gpu, finding) for finding in findings)
    if has_new_errors and _error_count(gpu) != logged.accounts_for:
        return replace(logged, accounts_for=_error_count(gpu), accounted_at=now)
    is_over = now - result.gpus_age > logged.at + _COUNTS_FOLLOW_WITHIN
    return replace(logged, accounted_at=now) if is_over else logged


def needs_second_look(record: MachineRecord, result: ProbeResult) -> bool:
    """Whether an ECC count rose on a busy machine, and its Xid may not have been read yet.

    The kernel log and nvidia-smi are read in parallel, so an error can show in only one of them.
    """
    if record.urgency is Urgency.NOW or not idle.is_busy(result):
        return False
    has_risen = any(
        gpu.volatile.uncorrectable and not _is_accounted_for(gpu, record)
        for gpu in result.gpus or ()
    )
    return has_risen and not any(symptom.code.startswith("xid.") for symptom in result.logged)


def _error_count(gpu: Gpu) -> int:
    return gpu.volatile.uncorrectable or gpu.lifetime.uncorrectable or 0


def _is_xid_94_of(symptom: Symptom, gpu: Gpu) -> bool:
    bus_id = symptom.evidence.get("bus_id")
    return symptom.code == _CONTAINED and (not bus_id or gpus.is_same_slot(gpu.bus_id, bus_id))


def _is_accounted_for(gpu: Gpu, record: MachineRecord) -> bool:
    return any(
        _is_xid_94_of(logged.symptom, gpu) and _error_count(gpu) == logged.accounts_for
        for logged in record.noted
    )


def _are_new_errors_of(gpu: Gpu, finding: Finding) -> bool:
    return finding.code in _NEW_ERRORS and finding.evidence.get("gpu") == gpu.index


def detect_new_boot(
    before: MachineRecord, result: ProbeResult, situation: Situation, *, owes_ready: bool
) -> NewBoot | None:
    """On a boot's first answer, return a `NewBoot` if it is too new to have work to lose."""
    is_young = result.uptime is not None and result.uptime < situation.fleet.boot_grace
    # A busy machine has work to lose, even if its `ready` has not run.
    awaits_ready = owes_ready and not idle.is_busy(result)
    is_new = is_young or awaits_ready or _saw_it_before_this_boot(before, result, situation)
    return NewBoot(situation.now) if is_new else None


def update_new_boot(
    record: MachineRecord, findings: Sequence[Finding], busy: bool | None, now: float
) -> NewBoot | None:
    """Record the faults of a new boot's first probe, and drop them once it has work to lose."""
    boot = record.new_boot
    if boot is None:
        return None
    may_be_working = busy or (busy is None and record.unready is None)
    has_work = may_be_working and record.repair is None
    if boot.judged_at is None:
        if has_work and now > boot.seen_at + _FIRST_PROBE_LASTS:
            return None
        codes = {*boot.codes, *(finding.code for finding in findings if finding.verdict.is_fault)}
        is_conclusive = all(finding.verdict is not Verdict.UNKNOWN for finding in findings)
        boot = replace(boot, codes=tuple(sorted(codes)), judged_at=now if is_conclusive else None)
        return boot if boot.codes or not is_conclusive else None
    return None if has_work and now > boot.judged_at + _WORK_WORTH_KEEPING_AFTER else boot


def _saw_it_before_this_boot(
    before: MachineRecord, result: ProbeResult, situation: Situation
) -> bool:
    """Whether we saw the machine off, or in another boot, within the last half hour."""
    if result.uptime is None:
        return False
    peers, booted_at = situation.peers, situation.now - result.uptime
    if before.booted_at is None:
        saw_it_before = (before.up_since or 0) > before.adopted_at
    else:
        saw_it_before = booted_at > before.booted_at + _SAME_BOOT_WITHIN
    # If it booted while no fleetwatch ran, we last saw it when the previous process did.
    was_watched = booted_at >= peers.watched_since
    last_seen = booted_at if was_watched else min(peers.listed_before or 0, booted_at)
    return saw_it_before and situation.now < last_seen + _SEEN_LATELY

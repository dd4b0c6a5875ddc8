"""The second question before any repair: how urgent is it?

A rule gives a fault's usual urgency. The machine's history can lower it or raise it.
"""

from collections.abc import Sequence
from dataclasses import replace

from fleetwatch.model.health import Finding, Gpu, ProbeResult, Symptom, Urgency, Verdict
from fleetwatch.model.machine_record import LoggedSymptom, MachineRecord
from fleetwatch.policy import evidence, gpus, idle, log_symptoms
from fleetwatch.policy.findings import fault_key, is_first_hand, is_users_own, rule_of
from fleetwatch.policy.situation import Situation

_NEW_ERRORS = ("ecc.uncorrectable", "ecc.grew")
_CONTAINED = "xid.94"
_COUNTS_FOLLOW_WITHIN = 5 * 60  # of their Xid
_FAILED_LATELY = 10 * 60  # a job's failure from longer before the fault had another cause


def assign(
    findings: Sequence[Finding], report: ProbeResult, record: MachineRecord, situation: Situation
) -> list[Finding]:
    jobs_fail = _jobs_fail(findings, record, situation)
    at_first_probe = record.new_boot.codes if record.new_boot else ()

    def urgency(fault: Finding) -> Urgency:
        is_strict = fault.code == "ecc.unrepaired" and situation.fleet.ecc == "strict"
        if is_users_own(fault.code, situation.fleet) or is_strict or jobs_fail:
            return Urgency.NOW
        if fault.code == evidence.HOST_FAILED and _is_down(report, record, situation):
            return Urgency.NOW
        if fault.code in at_first_probe:
            return Urgency.NOW
        if _is_contained(fault, report, record) or _is_old_line(fault, findings, record):
            return Urgency.IDLE
        return rule_of(fault.code).urgency

    return [
        replace(finding, urgency=urgency(finding)) if finding.verdict.is_fault else finding
        for finding in findings
    ]


def with_contained_errors(
    noted: LoggedSymptom, findings: Sequence[Finding], report: ProbeResult, now: float
) -> LoggedSymptom:
    """An Xid 94 accounts for one rise in its card's count: that read with it, or else the next."""
    gpus = (gpu for gpu in report.gpus or () if _tells_of(noted.symptom, gpu))
    if noted.accounted_at >= noted.at or (gpu := next(gpus, None)) is None:
        return noted
    has_new_errors = any(_are_new_errors_of(gpu, finding) for finding in findings)
    if has_new_errors and _errors(gpu) != noted.accounts_for:
        return replace(noted, accounts_for=_errors(gpu), accounted_at=now)
    is_over = now - report.gpus_age > noted.at + _COUNTS_FOLLOW_WITHIN
    return replace(noted, accounted_at=now) if is_over else noted


def needs_second_look(record: MachineRecord, report: ProbeResult) -> bool:
    """Whether a count has risen under running work, and its Xid may be about to be logged.

    The kernel's log is read beside nvidia-smi, so an error can fall between the two.
    """
    if record.urgency is Urgency.NOW or not idle.is_busy(report):
        return False
    has_risen = any(
        gpu.volatile.uncorrectable and not _is_accounted_for(gpu, record)
        for gpu in report.gpus or ()
    )
    return has_risen and not any(symptom.code.startswith("xid.") for symptom in report.logged)


def _errors(gpu: Gpu) -> int:
    return gpu.volatile.uncorrectable or gpu.lifetime.uncorrectable or 0


def _tells_of(symptom: Symptom, gpu: Gpu) -> bool:
    bus_id = symptom.evidence.get("bus_id")
    return symptom.code == _CONTAINED and (not bus_id or gpus.is_same_slot(gpu.bus_id, bus_id))


def _is_accounted_for(gpu: Gpu, record: MachineRecord) -> bool:
    return any(
        _tells_of(noted.symptom, gpu) and _errors(gpu) == noted.accounts_for
        for noted in record.noted
    )


def _are_new_errors_of(gpu: Gpu, finding: Finding) -> bool:
    return finding.code in _NEW_ERRORS and finding.evidence.get("gpu") == gpu.index


def _is_contained(fault: Finding, report: ProbeResult, record: MachineRecord) -> bool:
    gpu = next((gpu for gpu in report.gpus or () if _are_new_errors_of(gpu, fault)), None)
    if gpu is None:
        return False
    if report.boot_id is None:  # a saved file
        return any(_tells_of(symptom, gpu) for symptom in report.logged)
    return _is_accounted_for(gpu, record)


def _is_old_line(fault: Finding, findings: Sequence[Finding], record: MachineRecord) -> bool:
    """From before our first look, on cards that have worked since and are not known to be broken.

    If they do show a fault, that finding has its own urgency.
    """
    codes = {finding.code for finding in findings}
    is_broken = not codes.isdisjoint(("smi.failed", "smi.no_devices"))
    is_old = any(
        noted.survived or (noted.old and "smi.timeout" in codes)  # the cards are yet to be read
        for noted in record.noted
        if fault_key(noted.symptom) == fault_key(fault)
    )
    return is_old and is_first_hand(fault.code) and not is_broken


def _is_down(report: ProbeResult, record: MachineRecord, situation: Situation) -> bool:
    """The cloud cannot reach it either, or it is silent while we can reach others."""
    is_unreached = evidence.is_impaired(record) and (
        record.machine.is_windows or not report.answered
    )
    return is_unreached or evidence.has_fallen_silent(report, record, situation)


def _jobs_fail(findings: Sequence[Finding], record: MachineRecord, situation: Situation) -> bool:
    heeded = {finding.code for finding in findings if finding.verdict is not Verdict.HEALTHY}
    since = record.idle_wait.since if record.idle_wait else situation.now
    return "work.fails_fast" in heeded or any(
        noted.symptom.code in heeded
        and noted.symptom.code in log_symptoms.JOB_FAILURES
        and evidence.is_own_line(noted)
        and (noted.symptom.code == "job.ecc" or noted.readings)  # or its peers fail alike
        and noted.at >= since - _FAILED_LATELY
        for noted in record.noted
    )

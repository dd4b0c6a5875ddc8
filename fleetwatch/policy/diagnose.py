"""From a probe's report, and a machine's history, to findings with their verdict and urgency."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import Finding, ProbeResult, Symptom, Urgency
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import evidence, gpus, idle, log_symptoms, urgency
from fleetwatch.policy.findings import fault_key, judge
from fleetwatch.policy.situation import Situation


def diagnose(
    report: ProbeResult,
    record: MachineRecord,
    situation: Situation,
    known_bad: Collection[str] = (),
) -> tuple[Finding, ...]:
    """Worst first."""
    return with_diagnosis(report, record, situation, known_bad).findings or ()


def with_diagnosis(
    report: ProbeResult,
    record: MachineRecord,
    situation: Situation,
    known_bad: Collection[str] = (),
) -> MachineRecord:
    """The record with this probe's findings. It must already have the probe's log lines."""
    fleet, now = situation.fleet, situation.now
    symptoms = (
        *report.symptoms,
        *record.machine.symptoms,
        *gpus.find_symptoms(report, record, fleet, known_bad),
        *_remembered(report, record),
        *evidence.symptoms_of_silence(report, record, situation),
    )
    awaits_peers = evidence.awaits_peers(report, record, situation)
    if not (symptoms or record.new_boot or record.awaits_peers or awaits_peers):
        return record if record.findings == () else replace(record, findings=())  # the usual case

    findings = [judge(symptom, fleet) for symptom in symptoms]
    findings = evidence.weigh(findings, report, record, situation)
    noted = (urgency.with_contained_errors(line, findings, report, now) for line in record.noted)
    record = replace(record, noted=tuple(noted))
    if report.boot_id:
        new_boot = evidence.update_new_boot(record, findings, idle.is_busy(report), now)
        record = replace(record, new_boot=new_boot)
    findings = urgency.assign(findings, report, record, situation)
    findings.sort(key=lambda finding: (finding.verdict.rank, finding.urgency is not Urgency.NOW))
    return replace(record, findings=tuple(findings), awaits_peers=awaits_peers)


def diagnose_alone(report: ProbeResult) -> tuple[Finding, ...]:
    """One reading, with no history and no config. With no peers, a job's log is taken as it is."""
    situation = Situation(Fleet(name="alone", cloud=""), 1)
    record = MachineRecord("", Machine("", "", "", "", Power.RUNNING))
    if report.boot_id:
        record = replace(
            record,
            noted=log_symptoms.remember(record, report, report.logged, situation),
            new_boot=evidence.detect_new_boot(record, report, situation, owes_ready=False),
        )
    return diagnose(report, record, situation)


def _remembered(report: ProbeResult, record: MachineRecord) -> Iterator[Symptom]:
    # With no boot id there is no telling whose lines the remembered ones are.
    noted = [line.symptom for line in record.noted if line.boot_id == report.boot_id]
    yield from noted or {fault_key(symptom): symptom for symptom in report.logged}.values()
    if record.outlier and report.boot_id:
        yield record.outlier

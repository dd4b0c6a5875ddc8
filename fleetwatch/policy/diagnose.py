"""Diagnosis: from a probe's result and a machine's history to findings.

Symptoms are gathered, `findings.judge` gives each its verdict, `evidence.weigh` turns doubtful
faults into warnings, and `urgency.assign` says how soon the rest need a repair.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import Finding, ProbeResult, Symptom, Urgency, Verdict
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy import evidence, gpus, idle, log_symptoms, repair_checks, urgency
from fleetwatch.policy.findings import fault_key, judge, rule_of, spoils_work
from fleetwatch.policy.situation import Situation


def diagnose(
    result: ProbeResult,
    record: MachineRecord,
    situation: Situation,
    known_bad: Collection[str] = (),
) -> tuple[Finding, ...]:
    """This probe's findings, worst first."""
    return with_diagnosis(result, record, situation, known_bad).findings or ()


def with_diagnosis(
    result: ProbeResult,
    record: MachineRecord,
    situation: Situation,
    known_bad: Collection[str] = (),
) -> MachineRecord:
    """The record with this probe's findings. `record.noted` must already hold its log lines."""
    fleet, now = situation.fleet, situation.now
    symptoms = (
        *result.symptoms,
        *record.machine.symptoms,
        *gpus.find_symptoms(result, record, fleet, known_bad),
        *_remembered_symptoms(result, record),
        *repair_checks.find_symptoms(result, record, fleet),
        *evidence.symptoms_of_silence(result, record, situation),
    )
    awaits_peers = evidence.awaits_peers(result, record, situation)
    if not (symptoms or record.new_boot or record.awaits_peers or awaits_peers):
        return record if record.findings == () else replace(record, findings=())  # the usual case

    findings = [judge(symptom, fleet) for symptom in symptoms]
    findings = evidence.weigh(findings, result, record, situation)
    logged = (urgency.with_contained_errors(line, findings, result, now) for line in record.noted)
    record = replace(record, noted=tuple(logged))
    if result.boot_id:
        new_boot = urgency.update_new_boot(record, findings, idle.is_busy(result), now)
        record = replace(record, new_boot=new_boot)
    findings = urgency.assign(findings, result, record, situation)
    findings.sort(key=lambda finding: (finding.verdict.rank, finding.urgency is not Urgency.NOW))
    if result.boot_id and any(map(_is_conclusive, findings)):
        awaits_peers = False  # a job's line can add nothing, so spare the peers their probes
    return replace(record, findings=tuple(findings), awaits_peers=awaits_peers)


def diagnose_alone(result: ProbeResult) -> tuple[Finding, ...]:
    """Diagnose one result with no history, config or peers, so a job's log is taken as it is."""
    situation = Situation(Fleet(name="alone", cloud=""), 1)
    record = MachineRecord("", Machine("", "", "", "", Power.RUNNING))
    if result.boot_id:
        record = replace(
            record,
            noted=log_symptoms.remember(record, result, result.logged, situation),
            new_boot=urgency.detect_new_boot(record, result, situation, owes_ready=False),
        )
    return diagnose(result, record, situation)


def _is_conclusive(finding: Finding) -> bool:
    return finding.verdict is Verdict.MOVE and spoils_work(finding)


def _remembered_symptoms(result: ProbeResult, record: MachineRecord) -> Iterator[Symptom]:
    # Without a boot id, we cannot know whether the remembered lines belong to this boot.
    logged = [line.symptom for line in record.noted if line.boot_id == result.boot_id]
    logged = logged or list({fault_key(symptom): symptom for symptom in result.logged}.values())
    yield from (symptom for symptom in logged if rule_of(symptom.code).is_met_by(symptom))
    if record.outlier and result.boot_id:
        yield record.outlier
    if result.boot_id:
        yield from (card.symptom for card in record.slow_cards if card.symptom)

"""Apply a probe's result to the machine's record, and log the verdict if it has changed."""

from collections.abc import Collection
from dataclasses import replace

from fleetwatch.model.events import Change
from fleetwatch.model.health import Finding, ProbeResult, Symptom, Verdict, worst_verdict
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.machine_record import JOB_FAILURES, MachineRecord, PendingReady, add_failures
from fleetwatch.model.repair import Remedy, RepairStep
from fleetwatch.policy import (
    causes,
    evidence,
    faults,
    fleet_counts,
    gpus,
    idle,
    idleness,
    log_symptoms,
    repair_checks,
    storms,
    urgency,
)
from fleetwatch.policy import repair as repairs
from fleetwatch.policy.diagnose import with_diagnosis
from fleetwatch.policy.findings import fault_key
from fleetwatch.policy.situation import Situation


def apply_probe(
    record: MachineRecord,
    result: ProbeResult,
    situation: Situation,
    known_bad: Collection[str] = (),
) -> Change:
    """`known_bad` names the cards that machines were moved away from."""
    if record.machine.power is not Power.RUNNING:
        return Change(record)
    now = situation.now
    change = _note_answer(Change(record), result, now)
    change = causes.notice_new_host_key(change, result, now)
    change = causes.notice_other_gpus(_note_boot(change, result, situation), result)
    change = _count_failures(_note_lines(change, record, result, situation), result, now)
    change = _note_host_check(change, now)
    change = repair_checks.note_passes(change, result, situation.fleet)
    change = change.set(physical_host=result.physical_host or change.record.physical_host)
    change = replace(change, record=with_diagnosis(result, change.record, situation, known_bad))
    findings = change.record.findings or ()
    verdict = worst_verdict(findings)
    faulty_since = record.faulty_since if record.faults else now
    change = _note_use(_note_gpus(change, result), result, situation)
    change = idleness.after_probe(change, result, situation)
    change = change.set(faulty_since=faulty_since if verdict.is_fault else None)
    change = faults.note_fault(change, result, now)

    booting_since = change.record.booting_since
    is_young = booting_since and now <= booting_since + evidence.allowed_boot_time(
        change.record, situation.fleet
    )
    if verdict is Verdict.UNKNOWN and is_young:
        return change  # keys and drivers arrive late in a boot, so do not log this yet
    change = change.set(booting_since=None)
    if not booting_since and _identities(findings) == _identities(record.findings or ()):
        return change
    source = "its cloud shows" if situation.fleet.by_api_alone else "the probe found"
    return change.log(
        "machine.verdict",
        findings[0].message if findings else f"{source} nothing wrong",
        verdict=verdict,
        urgency=change.record.urgency,
        code=findings[0].code if findings else None,
        evidence={
            "findings": [finding.as_json() | {"summary": finding.message} for finding in findings],
            "boot_id": result.boot_id,
            "uptime_s": result.uptime,
        },
    )


def result_without_probe(record: MachineRecord) -> ProbeResult:
    """A stand-in probe result for a machine that is watched only through its cloud's API."""
    machine = record.machine
    windows = Symptom("cloud.not_probed", "it runs Windows, so it is watched by API alone")
    return ProbeResult(boot_id=machine.id, symptoms=(windows,) if machine.is_windows else ())


def _identities(findings: tuple[Finding, ...]) -> set[tuple[object, ...]]:
    """What must differ for a verdict to be logged again. Wording alone does not count."""
    return {(*fault_key(finding), finding.verdict, finding.urgency) for finding in findings}


def _note_answer(change: Change, result: ProbeResult, now: float) -> Change:
    repair = change.record.repair
    if not result.answered:
        return change
    # The old boot may answer for a while after a reboot is asked for. Keep waiting for the new one.
    awaited = repair and repair.step is RepairStep.VERIFY and result.boot_id == repair.boot_id
    if awaited and result.boot_id:
        return change.set(unanswered_since=now)
    return change.set(unanswered_since=None, rebooted_for_silence=False, console=None)


def _note_boot(change: Change, result: ProbeResult, situation: Situation) -> Change:
    """Record a new boot. It may need its `ready` hook, or be a reboot that we did not cause."""
    record, fleet = change.record, situation.fleet
    if result.boot_id is None or result.boot_id == record.boot_id:
        return change
    booted_at = situation.now - (result.uptime or 0)
    change = change.set(boot_id=result.boot_id, booted_at=result.uptime and booted_at, outlier=None)
    change = change.set(slow_cards=(), physical_host=None)
    change, repair = repairs.note_boot(change, booted_at), record.repair

    repairing_since = situation.state.repairing_since
    watched = record.boot_id or record.booting_since or booted_at > (repairing_since or booted_at)
    has_ready = fleet.ready and fleet.mode.acts and not record.machine.is_windows
    owes_ready = bool(watched and has_ready)
    if owes_ready:
        unready = replace(record.unready or PendingReady(), tries=0, retry_at=0, failure=None)
        change = change.set(unready=unready)
    change = change.set(
        new_boot=urgency.detect_new_boot(record, result, situation, owes_ready=owes_ready),
        boot_took=evidence.slowest_boot(record, result),
        idle_wait=None,
    )
    if record.boot_id is None:
        return change
    change = change.set(booting_since=booted_at)
    if repair and repair.has_touched:
        return change
    return causes.log_reboot(
        change.set(up_since=max(booted_at, record.up_since or 0)),
        "it has a new boot id, and fleetwatch did not restart it",
        boot_id=result.boot_id,
        was=record.boot_id,
        uptime_s=result.uptime,
    )


def _note_lines(
    change: Change, before: MachineRecord, result: ProbeResult, situation: Situation
) -> Change:
    if result.boot_id is None:
        return change
    change = change.set(bookmarks={**before.bookmarks, **result.bookmarks})
    if log_symptoms.has_read_kernel_log(result):
        change = change.set(kernel_log_read=result.boot_id)
    symptoms = (*result.logged, *_unmoved_cards(change.record, result))
    if not (symptoms or before.noted):
        return change
    counts = situation.counts
    peers_answer = counts[fleet_counts.ANSWERING] > 1 or counts[fleet_counts.RUNNING] <= 1
    logged = log_symptoms.remember(before, result, symptoms, situation, peers_answer=peers_answer)
    return change.set(noted=logged)


def _count_failures(change: Change, result: ProbeResult, now: float) -> Change:
    errors = (
        symptom.evidence
        for symptom in result.logged
        if symptom.code.startswith("job.") and symptom.code != "job.network"  # a job may survive it
    )
    more = sum(error.get("count", 1) for error in errors if not error.get("relayed"))
    if not more or result.boot_id is None:  # with no boot id, the same lines are read again
        return change
    failures = add_failures(change.record.failures, more, now)
    key = failures.key(change.record.machine.id)
    return change.set(failures=failures).with_write(JOB_FAILURES.put(key, failures))


def _unmoved_cards(record: MachineRecord, result: ProbeResult) -> list[Symptom]:
    """Report a move that returned the same bad card, even if the card now looks healthy."""
    repair = record.repair
    if not repair or repair.need.remedy is not Remedy.MOVE or result.boot_id == repair.boot_id:
        return []
    return [
        Symptom(
            "card.unmoved",
            f"GPU {gpu.index} is the same card that it was moved away from",
            {"gpu": gpu.index, "uuid": gpu.uuid},
        )
        for gpu in result.gpus or ()
        if gpu.identity in repair.suspects and Action.REDEPLOY in record.machine.can
    ]


def _note_gpus(change: Change, result: ProbeResult) -> Change:
    record = change.record
    if result.gpus is None:
        return change
    return change.set(
        cards=gpus.read_cards(result.gpus, record.cards),
        cards_read_in=result.boot_id,
        most_gpus=max(record.most_gpus, len(result.gpus)),
    )


def _note_use(change: Change, result: ProbeResult, situation: Situation) -> Change:
    record, busy = change.record, idle.is_busy(result)
    if not (record.faults or record.idle_wait or record.probation or record.busy is not None):
        return change
    return change.set(
        busy=busy if record.faults else None,
        idle_wait=idle.after_probe(record, result, situation),
        probation=storms.probation_after_probe(record, busy, situation.now),
    )


def _note_host_check(change: Change, now: float) -> Change:
    record = change.record
    fails = any(symptom.code == evidence.HOST_FAILED for symptom in record.machine.symptoms)
    return change.set(host_failing_since=(record.host_failing_since or now) if fails else None)

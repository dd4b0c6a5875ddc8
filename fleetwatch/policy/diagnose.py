"""From a probe's report to findings, and into the machine's record."""

from collections.abc import Iterator

from fleetwatch.config.settings import Fleet, StaticFleet
from fleetwatch.model.event import Change
from fleetwatch.model.health import Finding, Symptom, Verdict, worst
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.record import Record
from fleetwatch.model.report import Report
from fleetwatch.model.rules import rule_for
from fleetwatch.model.text import count
from fleetwatch.policy import ecc


def diagnose(report: Report, record: Record, fleet: Fleet) -> tuple[Finding, ...]:
    """Worst first."""
    findings = [_judge(symptom) for symptom in _symptoms(report, record, fleet)]
    return tuple(sorted(findings, key=lambda finding: finding.verdict.rank))


def diagnose_alone(report: Report) -> tuple[Finding, ...]:
    """One reading, with no history and no config."""
    record = Record("", Machine("", "", "static", "", Power.RUNNING))
    return diagnose(report, record, StaticFleet(name="alone", cloud="static", hosts=("a",)))


def _judge(symptom: Symptom) -> Finding:
    rule = rule_for(symptom.code)
    assert rule, symptom.code
    return Finding(symptom.code, symptom.verdict or rule.verdict, symptom.message, symptom.evidence)


def _symptoms(report: Report, record: Record, fleet: Fleet) -> Iterator[Symptom]:
    yield from report.symptoms
    yield from report.logged
    for gpu in report.gpus or ():
        yield from ecc.symptoms(gpu, record.cards_at_first.get(gpu.uuid), fleet.ecc == "strict")
    if not report.has_smi and (report.pci_gpus or fleet.gpus or _should_have_gpus(record)):
        yield Symptom(
            "smi.missing",
            "it should have a GPU, but has no nvidia-smi; install the driver, or set gpus = 0",
        )
    if report.gpus is not None and fleet.gpus and len(report.gpus) < fleet.gpus:
        yield Symptom(
            "gpu.missing",
            f"it has {count(len(report.gpus), 'GPU')} where the config expects {fleet.gpus}",
            {"found": len(report.gpus), "expected": fleet.gpus},
        )


def _should_have_gpus(record: Record) -> bool:
    # A static host has no size to go by. A cloud machine may have been resized.
    return record.machine.has_gpu if record.machine.size else bool(record.cards)


def probed(record: Record, report: Report, fleet: Fleet, now: float) -> Change:
    if record.machine.power is not Power.RUNNING:
        return Change(record)
    change = _note_boot(Change(record), report, now)
    findings = diagnose(report, record, fleet)
    verdict = worst(findings)
    change = _note_cards(change, report, verdict)
    change = change.set(bookmarks={**record.bookmarks, **report.bookmarks})
    booting_since = change.record.booting_since
    if verdict is Verdict.UNKNOWN and booting_since and now < booting_since + fleet.boot_grace:
        # Keys and drivers arrive late in a boot, so this is not news yet.
        return change.set(findings=findings)

    change = change.set(findings=findings, booting_since=None)
    if not booting_since and _codes(findings) == _codes(record.findings or ()):
        return change
    return change.log(
        "machine.verdict",
        findings[0].message if findings else "the probe found nothing wrong",
        verdict=verdict,
        code=findings[0].code if findings else None,
        evidence={
            "findings": [finding.as_json() for finding in findings],
            "boot_id": report.boot_id,
            "uptime_s": report.uptime,
        },
    )


def _codes(findings: tuple[Finding, ...]) -> set[tuple[str, Verdict, object]]:
    return {(each.code, each.verdict, each.evidence.get("gpu")) for each in findings}


def _note_boot(change: Change, report: Report, now: float) -> Change:
    record = change.record
    if report.boot_id is None or report.boot_id == record.boot_id:
        return change
    change = change.set(boot_id=report.boot_id)
    if record.boot_id is None:
        return change
    change = change.set(booting_since=now - (report.uptime or 0))
    if record.repair:
        return change
    return change.log(
        "machine.rebooted",
        "it has a new boot id, and fleetwatch did not restart it",
        evidence={"boot_id": report.boot_id, "was": record.boot_id, "uptime_s": report.uptime},
    )


def _note_cards(change: Change, report: Report, verdict: Verdict) -> Change:
    if report.gpus is None:
        return change.set(gpus_busy=None)
    cards = {
        gpu.uuid: gpu.lifetime.uncorrectable
        for gpu in report.gpus
        if gpu.uuid and gpu.lifetime.uncorrectable is not None
    }
    # The first count stays, so that growth convicts for as long as the card is here.
    at_first = {
        uuid: min(errors, change.record.cards_at_first.get(uuid, errors))
        for uuid, errors in cards.items()
    }
    busy = any(gpu.busy is not False for gpu in report.gpus) if verdict is Verdict.REBOOT else None
    return change.set(cards=cards, cards_at_first=at_first, gpus_busy=busy)

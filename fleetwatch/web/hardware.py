"""What the API says of a machine's GPUs, and of faults that its findings no longer show."""

from collections.abc import Iterator, Sequence
from typing import Any

from fleetwatch.model.faults import FaultDetail
from fleetwatch.model.health import Finding, Verdict, worst_verdict
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Card, Remedy
from fleetwatch.policy.faults import is_about

_MOST_MISSING = 64
_ON_PROBATION = "A reboot hides this fault, so it counts as fixed only after some work without it"
_NOT_FIXED = "Repairs have not fixed this fault, so the machine is parked"


def open_faults_json(record: MachineRecord) -> list[dict[str, Any]]:
    """The faults that are not among the machine's findings, and are not known to be fixed."""
    faults: dict[str, FaultDetail] = {}
    for fault in _open_faults(record):
        faults.setdefault(fault.code, fault)
    return [
        {"code": code, "message": fault.message, "line": fault.line or None}
        for code, fault in faults.items()
        if not record.has(code)
    ]


def _open_faults(record: MachineRecord) -> Iterator[FaultDetail]:
    """The best description of each fault comes first."""
    if record.open_fault:
        yield from record.open_fault.details
    need = record.repair and record.repair.need
    if need and need.order is None and need.remedy.is_limited and need.remedy is not Remedy.PARK:
        yield FaultDetail(need.code, need.reason)
    if record.parking and record.attempts and not record.is_fit:
        yield FaultDetail(record.attempts[-1].code, _NOT_FIXED)
    if record.probation:
        yield from (FaultDetail(code, _ON_PROBATION) for code in record.probation.codes)


def gpus_json(record: MachineRecord) -> list[dict[str, Any]]:
    """Each card as it was last read, and then a blank for each one that is missing."""
    is_this_boot = record.findings is not None and record.cards_read_in == record.boot_id
    findings = (record.findings or ()) if is_this_boot else ()
    is_read = is_this_boot and not any(
        _puts_in_doubt(finding, record.cards) for finding in findings
    )
    blamed = {card.uuid for card in record.open_fault.cards} if record.open_fault else set()
    gpus = []
    for card in record.cards:
        own = [finding for finding in findings if is_about(finding, card, len(record.cards))]
        gpus.append(_gpu_json(card, own, is_read=is_read, was_faulty=card.uuid in blamed))
    for finding in findings:
        if finding.code == "gpu.missing":
            missing = min(finding.evidence.get("expected", 0) - len(record.cards), _MOST_MISSING)
            blank = Card("", "", None, None, None)
            gpus += [_gpu_json(blank, [finding], is_read=True, was_faulty=False)] * missing
    return gpus


def _puts_in_doubt(finding: Finding, cards: Sequence[Card]) -> bool:
    """Whether the cards could not be read, or one has a fault and nothing says which."""
    if finding.verdict is Verdict.UNKNOWN or finding.is_ssh_failure:
        return True
    would_blame_a_sole_card = any(is_about(finding, card, 1) for card in cards)
    names_one = any(is_about(finding, card, len(cards)) for card in cards)
    return finding.verdict.is_fault and would_blame_a_sole_card and not names_one


def _gpu_json(
    card: Card, findings: Sequence[Finding], *, is_read: bool, was_faulty: bool
) -> dict[str, Any]:
    return {
        "index": card.index,
        "model": card.model or None,
        "uuid": card.uuid or None,
        "bus_id": card.bus_id or None,
        "serial": card.serial or None,
        "lifetime_uncorrectable": card.errors,
        "verdict": worst_verdict(findings) if findings or is_read else None,
        "codes": [finding.code for finding in findings],
        "has_open_fault": was_faulty,
    }

"""Keep a record of each fault, and find the machines, cards and hosts that fail again and again.

A repeat offender keeps its verdict, since it may be working well. Its owner is told, `report` ranks
it, and jobs take it last.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from fleetwatch.model.events import Change
from fleetwatch.model.faults import (
    FAULTS,
    FaultDetail,
    FaultRecord,
    FaultyCard,
    Offender,
    OffenderKind,
)
from fleetwatch.model.health import Finding, ProbeResult
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Card
from fleetwatch.model.rules import EvidenceSource
from fleetwatch.policy import gpus
from fleetwatch.policy.findings import rule_of

COUNTED_DAYS = 30
_FEWEST_FAULTS = 2
_MOST_DETAILS = 16
# Faults of a card, which on a machine with one card need not say which.
_CARD_CODES = ("ecc.", "xid.", "gpu.", "card.", "smi.", "driver.", "kernel.off_the_bus", "job.ecc")

_Subject = tuple[OffenderKind, str]


def note_fault(change: Change, result: ProbeResult, now: float) -> Change:
    """Store the faults that this probe found. `change` already has its findings and cards."""
    record, machine, last = change.record, change.record.machine, change.record.open_fault
    if record.is_fit:
        return change.set(open_fault=None)
    findings = [finding for finding in record.faults if _may_be_hardware(finding)]
    if not findings:
        return change
    boot_id = record.boot_id or ""
    if last and last.boot_id == boot_id:
        fault = last
    else:
        names = (machine.id, machine.name, machine.ref, machine.scope, machine.size)
        fault = FaultRecord(*names, boot_id, found=now, began=last.began if last else now)
    # What the boot showed first is kept, since a card that gets worse may stop answering.
    details = {detail.code: detail for detail in (*map(_detail, findings), *fault.details)}
    cards = {card.uuid: card for card in (*_faulty_cards(findings, record, result), *fault.cards)}
    fault = replace(
        fault,
        details=tuple(details[code] for code in sorted(details)[:_MOST_DETAILS]),
        cards=tuple(cards[uuid] for uuid in sorted(cards)),
        physical_host=record.physical_host,
        driver=fault.driver or next((gpu.driver for gpu in result.gpus or ()), ""),
    )
    if fault == last:
        return change
    return change.set(open_fault=fault).with_write(FAULTS.put(fault.key, fault))


def _may_be_hardware(finding: Finding) -> bool:
    rule = rule_of(finding.code)
    return not rule.on_disk and rule.source is not EvidenceSource.ABSENCE


def _detail(finding: Finding) -> FaultDetail:
    return FaultDetail(finding.code, finding.message, finding.evidence.get("line", ""))


def _faulty_cards(
    findings: Sequence[Finding], record: MachineRecord, result: ProbeResult
) -> Iterator[FaultyCard]:
    if record.cards_read_in != record.boot_id:
        return  # the stored cards may be those of the host that it has left
    read = {gpu.uuid: gpu for gpu in result.gpus or ()}
    for card in record.cards:
        if not any(is_about(finding, card, len(record.cards)) for finding in findings):
            continue
        faulty = FaultyCard(
            card.uuid, card.bus_id, card.identity, card.serial, lifetime_errors=card.errors
        )
        if gpu := read.get(card.uuid):
            errors = gpu.volatile.uncorrectable
            faulty = replace(faulty, model=gpu.name, vbios=gpu.vbios, volatile_errors=errors)
        yield faulty


def is_about(finding: Finding, card: Card, cards: int) -> bool:
    """Whether the finding concerns this card. `cards` is how many its machine has."""
    if finding.code == "gpu.missing":
        return False  # the cards that still show are the good ones
    if cards == 1 and finding.code.startswith(_CARD_CODES):
        return True
    evidence = finding.evidence
    is_in_slot = gpus.is_same_slot(card.bus_id, evidence.get("bus_id"))
    return is_in_slot or card.uuid == evidence.get("uuid")


def find_offenders(faults: Iterable[FaultRecord], now: float) -> list[Offender]:
    """The repeat offenders of the 30 days before `now`, worst first."""
    recent = (fault for fault in faults if now - COUNTED_DAYS * 86400 < fault.found <= now)
    by_subject: defaultdict[_Subject, list[FaultRecord]] = defaultdict(list)
    for fault in sorted(recent, key=lambda fault: fault.found, reverse=True):
        for subject in _subjects(fault.machine_id, fault.cards, fault.physical_host):
            by_subject[subject].append(fault)
    offenders = [
        Offender(
            *subject,
            faults=count,
            last_found=own[0].found,
            machines=tuple(dict.fromkeys(fault.machine for fault in own)),
            codes=tuple(sorted({detail.code for fault in own for detail in fault.details})),
        )
        for subject, own in by_subject.items()
        if (count := len({(fault.machine_id, fault.began) for fault in own})) >= _FEWEST_FAULTS
    ]
    return sorted(offenders, key=lambda offender: (-offender.faults, -offender.last_found))


def _subjects(
    machine_id: str, cards: Iterable[Card | FaultyCard], physical_host: str | None
) -> Iterator[_Subject]:
    """The most specific first."""
    yield from ((OffenderKind.CARD, card.identity) for card in cards if card.identity)
    if physical_host:
        yield OffenderKind.HOST, physical_host
    yield OffenderKind.MACHINE, machine_id


def mark_offenders(
    records: Iterable[MachineRecord], offenders: Sequence[Offender]
) -> Iterator[Change]:
    """Changes for the machines that have begun or ceased to be, or to run on, an offender."""
    by_subject = {(offender.kind, offender.id): offender for offender in offenders}
    for record in records:
        if not (by_subject or record.repeat_faults):
            continue
        subjects = _subjects(record.machine.id, record.cards, record.physical_host)
        own = (by_subject[subject] for subject in subjects if subject in by_subject)
        worst = max(own, key=lambda offender: offender.faults, default=None)
        faults = worst.faults if worst else 0
        if faults == record.repeat_faults:
            continue
        change = Change(record).set(repeat_faults=faults)
        if worst and faults > record.repeat_faults:
            evidence = {"kind": worst.kind, "id": worst.id, "faults": faults, "codes": worst.codes}
            evidence["is_new"] = not record.repeat_faults
            change = change.log("machine.repeat_offender", _describe(worst), evidence=evidence)
        yield change


def _describe(offender: Offender) -> str:
    subject = {
        OffenderKind.CARD: f"its card {offender.id}",
        OffenderKind.HOST: f"its physical host {offender.id}",
        OffenderKind.MACHINE: "it",
    }[offender.kind]
    codes = ", ".join(offender.codes)
    return f"{subject} has had {offender.faults} faults in {COUNTED_DAYS} days ({codes})"

"""Remember what a boot's logs have shown, since a probe reads each line only once."""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fleetwatch.model.health import ProbeResult, Symptom, Verdict
from fleetwatch.model.machine_record import LoggedSymptom, MachineRecord
from fleetwatch.model.rules import EvidenceSource
from fleetwatch.policy import gpus, idle
from fleetwatch.policy.findings import fault_key, is_users_own, judge, rule_of
from fleetwatch.policy.situation import Situation

JOB_FAILURES = ("job.ecc", "job.launch_failed")  # those that may be the card's doing

_NOTED_FOR = 24 * 3600  # a line that calls for no remedy; the others stand until the boot ends
_MOST_NOTED = 100
_MOST_LINES = 8
_UNREAD = ("kernel.unreadable", "probe.timeout", "probe.incomplete")
_WORD = re.compile(r"[\w.-]+")


def remember(
    record: MachineRecord,
    report: ProbeResult,
    symptoms: Sequence[Symptom],
    situation: Situation,
    *,
    peers_answer: bool = True,
) -> tuple[LoggedSymptom, ...]:
    """`record` is as it was stored before this probe. `symptoms` are those newly read."""
    now, faults = situation.now, {fault.code for fault in record.faults}

    def is_fault(noted: LoggedSymptom) -> bool:
        if rule_of(noted.symptom.code).source is EvidenceSource.SECOND_HAND:
            return noted.symptom.code in faults
        return judge(noted.symptom, situation.fleet).verdict.is_fault

    known = {
        fault_key(noted.symptom): _upgraded(noted, now)
        for noted in record.noted
        if noted.boot_id == report.boot_id and not _is_cleared(noted.symptom, report)
        if is_fault(noted) or noted.accounts_for or now < noted.at + _NOTED_FOR
    }
    is_old = record.kernel_log_read != report.boot_id
    for symptom in symptoms:
        before = known.get(fault_key(symptom))
        if _may_act(symptom, situation) and not (before and before.shared):
            symptom = _with_peers_named(symptom, record, situation)
        # Naming a peer changes its key.
        known[fault_key(symptom)] = _read(
            known.get(fault_key(symptom)), symptom, report, now, is_old=is_old
        )
    if idle.is_busy(report) is not False:
        known |= {name: replace(noted, survived=True) for name, noted in known.items() if noted.old}
    own = set(categories_of(record))
    compared = (_compared(noted, own, situation, peers_answer) for noted in known.values())
    return tuple(sorted(compared, key=is_fault, reverse=True)[:_MOST_NOTED])


def categories_of(record: MachineRecord) -> Iterator[str]:
    """What the census counts of a machine's job logs, so that its peers can compare theirs."""
    for noted in record.noted:
        symptom = noted.symptom
        if not noted.lines or noted.boot_id != record.boot_id:
            continue
        if not symptom.evidence.get("relayed"):
            yield _logged(symptom)
        yield from _marks(noted)


def awaits_peers(record: MachineRecord, situation: Situation) -> bool:
    return any(
        not (noted.compared or noted.shared) and _may_act(noted.symptom, situation)
        for noted in record.noted
        if noted.first_at > situation.peers.probed_at
    )


def has_read_kernel_log(report: ProbeResult) -> bool:
    return report.boot_id is not None and not any(
        symptom.code in _UNREAD or symptom.evidence.get("part") == "the kernel log"
        for symptom in report.symptoms
    )


def _upgraded(noted: LoggedSymptom, now: float) -> LoggedSymptom:
    """The first releases did not store when a line was first read."""
    return noted if noted.first_at else replace(noted, first_at=now, old=True, compared=True)


def _may_act(symptom: Symptom, situation: Situation) -> bool:
    """Whether it is from a job's log, and could lead to a repair or hasten one."""
    if rule_of(symptom.code).source is not EvidenceSource.SECOND_HAND:
        return False
    if is_users_own(symptom.code, situation.fleet):
        return judge(symptom, situation.fleet).verdict.is_fault or symptom.code in JOB_FAILURES
    return symptom.code in JOB_FAILURES and not symptom.evidence.get("relayed")


def _is_cleared(symptom: Symptom, report: ProbeResult) -> bool:
    """The driver has reset that card by itself."""
    bus_id = symptom.evidence.get("bus_id")
    wants_reset = rule_of(symptom.code).verdict is Verdict.REBOOT
    return wants_reset and any(gpus.is_same_slot(card, bus_id) for card in report.recovered)


def _with_peers_named(symptom: Symptom, record: MachineRecord, situation: Situation) -> Symptom:
    """A line that names a peer is relayed, whatever its form."""
    words = {word.strip(".").lower() for word in _WORD.findall(symptom.evidence.get("line", ""))}
    words |= {word.partition(".")[0] for word in words if not word[:1].isdigit()}
    words -= _names(record)
    if not any(words & _names(peer) for peer in situation.peers.records.values()):
        return symptom
    return replace(symptom, evidence={**symptom.evidence, "relayed": True})


def _names(record: MachineRecord) -> set[str]:
    machine = record.machine
    names = (machine.name, machine.id, machine.private_address, machine.public_address)
    return {name.lower() for name in names if name}


def _read(
    before: LoggedSymptom | None, symptom: Symptom, report: ProbeResult, now: float, *, is_old: bool
) -> LoggedSymptom:
    assert report.boot_id
    noted = LoggedSymptom(symptom, report.boot_id, now, first_at=now, old=is_old)
    if before:
        readings = before.readings + 1
        noted = replace(
            before, symptom=symptom, at=now, readings=readings, old=False, survived=False
        )
    if rule_of(symptom.code).source is not EvidenceSource.SECOND_HAND:
        return noted
    digest = f"{zlib.crc32(symptom.evidence.get('line', '').encode(errors='replace')):08x}"
    lines = (*(line for line in noted.lines if line != digest), digest)
    return replace(noted, lines=lines[-_MOST_LINES:])


def _compared(
    noted: LoggedSymptom, own: set[str], situation: Situation, peers_answer: bool
) -> LoggedSymptom:
    """Doubt is kept, or the last machine to reboot would be left alone with a shared line."""
    if not noted.lines:
        return noted

    def is_on_a_peer(label: str) -> bool:
        return situation.counts[label] > (1 if label in own else 0)

    were_asked = situation.peers.probed_at >= noted.first_at
    could_tell = peers_answer or bool(noted.symptom.evidence.get("local"))
    return replace(
        noted,
        compared=noted.compared or (were_asked and could_tell),
        shared=noted.shared or any(map(is_on_a_peer, _marks(noted))),
        readings=0 if is_on_a_peer(_logged(noted.symptom)) else noted.readings,
    )


def _logged(symptom: Symptom) -> str:
    return f"logged:{symptom.code}"


def _marks(noted: LoggedSymptom) -> list[str]:
    code, evidence = noted.symptom.code, noted.symptom.evidence
    # Two machines read a shared file at different moments, so they may find different lines.
    files = [evidence.get("file")] if evidence.get("local") is False else []
    return [f"line:{code}:{mark}" for mark in (*noted.lines, *files)]

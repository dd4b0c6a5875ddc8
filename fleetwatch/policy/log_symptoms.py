"""Remember what a boot's logs have shown, since a probe reads each line only once.

Lines of a job's log are also compared across the fleet, through the fleet's counts. One that shows
on several machines is no evidence against any of them.
"""

import re
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fleetwatch.model.health import ProbeResult, Symptom, Verdict
from fleetwatch.model.machine_record import LoggedSymptom, MachineRecord
from fleetwatch.model.rules import NVLINK5_XIDS, EvidenceSource
from fleetwatch.policy import gpus, idle
from fleetwatch.policy.findings import fault_key, is_users_own, judge, rule_of
from fleetwatch.policy.situation import Situation, names_of

JOB_FAILURES = ("job.ecc", "job.launch_failed")  # failures that the GPU may have caused

_WARNINGS_KEPT_FOR = 24 * 3600  # a line that calls for a remedy is kept until the boot ends
_MOST_SYMPTOMS = 100
_MOST_LINES = 8
_KERNEL_LOG_UNREAD = ("kernel.unreadable", "probe.timeout", "probe.incomplete")
_NVLINK5_CODES = [f"xid.{number}" for number in NVLINK5_XIDS]
_WORD = re.compile(r"[\w.-]+")


def remember(
    record: MachineRecord,
    result: ProbeResult,
    symptoms: Sequence[Symptom],
    situation: Situation,
    *,
    peers_answer: bool = True,
) -> tuple[LoggedSymptom, ...]:
    """The symptoms to keep, with the newly read ones. `record` is from before this probe."""
    now, faults = situation.now, {fault.code for fault in record.faults}

    def is_fault(logged: LoggedSymptom) -> bool:
        if rule_of(logged.symptom.code).source is EvidenceSource.SECOND_HAND:
            return logged.symptom.code in faults
        return judge(logged.symptom, situation.fleet).verdict.is_fault

    known = {
        fault_key(logged.symptom): _upgraded(logged, now)
        for logged in record.noted
        if logged.boot_id == result.boot_id and not _is_cleared(logged.symptom, result)
        if is_fault(logged) or logged.accounts_for or now < logged.at + _WARNINGS_KEPT_FOR
    }
    is_old = record.kernel_log_read != result.boot_id
    for symptom in symptoms:
        before = known.get(fault_key(symptom))
        if _may_lead_to_repair(symptom, situation) and not (before and before.shared):
            symptom = _relayed_if_naming_a_peer(symptom, record, situation)
        # Naming a peer changes its key.
        known[fault_key(symptom)] = _with_reading(
            known.get(fault_key(symptom)), symptom, result, now, is_old=is_old
        )
    if idle.is_busy(result) is not False:
        known |= {
            name: replace(logged, survived=True) for name, logged in known.items() if logged.old
        }
    own = set(categories_of(record))
    compared = (
        _compared_with_peers(logged, own, situation, peers_answer) for logged in known.values()
    )
    return tuple(sorted(compared, key=is_fault, reverse=True)[:_MOST_SYMPTOMS])


def categories_of(record: MachineRecord) -> Iterator[str]:
    """The fleet count categories for this machine's job log lines, so that peers can compare."""
    for logged in record.noted:
        symptom = logged.symptom
        if not logged.lines or logged.boot_id != record.boot_id:
            continue
        if not symptom.evidence.get("relayed"):
            yield _code_category(symptom)
        yield from _line_categories(logged)


def awaits_peers(record: MachineRecord, situation: Situation) -> bool:
    """Whether the machine has a new job log line, and its peers have not been probed since."""
    return any(
        not (logged.compared or logged.shared) and _may_lead_to_repair(logged.symptom, situation)
        for logged in record.noted
        if logged.first_at > situation.peers.probed_at
    )


def has_read_kernel_log(result: ProbeResult) -> bool:
    return result.boot_id is not None and not any(
        symptom.code in _KERNEL_LOG_UNREAD or symptom.evidence.get("part") == "the kernel log"
        for symptom in result.symptoms
    )


def _upgraded(logged: LoggedSymptom, now: float) -> LoggedSymptom:
    """Earlier releases did not store an NVLink 5 error's severity, or when a line was read."""
    if logged.symptom.code in _NVLINK5_CODES and "severity" not in logged.symptom.evidence:
        logged = replace(logged, symptom=replace(logged.symptom, verdict=Verdict.WARN))
    return logged if logged.first_at else replace(logged, first_at=now, old=True, compared=True)


def _may_lead_to_repair(symptom: Symptom, situation: Situation) -> bool:
    """Whether the symptom is from a job's log, and could cause a repair or make one urgent."""
    if rule_of(symptom.code).source is not EvidenceSource.SECOND_HAND:
        return False
    if is_users_own(symptom.code, situation.fleet):
        return judge(symptom, situation.fleet).verdict.is_fault or symptom.code in JOB_FAILURES
    return symptom.code in JOB_FAILURES and not symptom.evidence.get("relayed")


def _is_cleared(symptom: Symptom, result: ProbeResult) -> bool:
    """Whether the driver has reset that card by itself."""
    bus_id = symptom.evidence.get("bus_id")
    wants_reset = rule_of(symptom.code).verdict is Verdict.REBOOT
    if symptom.code == "driver.needs_reset" and bus_id is None:  # the line named no card
        cards = result.gpus or ()
        return any(gpus.is_same_slot(gpu.bus_id, bus) for gpu in cards for bus in result.recovered)
    return wants_reset and any(gpus.is_same_slot(card, bus_id) for card in result.recovered)


def _relayed_if_naming_a_peer(
    symptom: Symptom, record: MachineRecord, situation: Situation
) -> Symptom:
    """Mark a line that names a peer as relayed: it may report that peer's error."""
    words = {word.strip(".").lower() for word in _WORD.findall(symptom.evidence.get("line", ""))}
    words |= {word.partition(".")[0] for word in words if not word[:1].isdigit()}
    if situation.peers.names.isdisjoint(words - names_of(record.machine)):
        return symptom
    return replace(symptom, evidence={**symptom.evidence, "relayed": True})


def _with_reading(
    before: LoggedSymptom | None, symptom: Symptom, result: ProbeResult, now: float, *, is_old: bool
) -> LoggedSymptom:
    assert result.boot_id
    logged = LoggedSymptom(symptom, result.boot_id, now, first_at=now, old=is_old)
    if before and rule_of(symptom.code).least_lines > 1:
        count = sum(seen.evidence.get("count", 1) for seen in (before.symptom, symptom))
        symptom = replace(symptom, evidence={**symptom.evidence, "count": count})
    if before:
        readings = before.readings + 1
        logged = replace(
            before, symptom=symptom, at=now, readings=readings, old=False, survived=False
        )
    if rule_of(symptom.code).source is not EvidenceSource.SECOND_HAND:
        return logged
    digest = f"{zlib.crc32(symptom.evidence.get('line', '').encode(errors='replace')):08x}"
    lines = (*(line for line in logged.lines if line != digest), digest)
    return replace(logged, lines=lines[-_MOST_LINES:])


def _compared_with_peers(
    logged: LoggedSymptom, own: set[str], situation: Situation, peers_answer: bool
) -> LoggedSymptom:
    """Update `compared`, `shared` and `readings` from what the peers' logs show.

    `shared` is never unset, or the last machine to reboot would seem to be the only one affected.
    """
    if not logged.lines:
        return logged

    def is_on_a_peer(category: str) -> bool:
        return situation.counts[category] > (1 if category in own else 0)

    were_asked = situation.peers.probed_at >= logged.first_at
    could_tell = peers_answer or bool(logged.symptom.evidence.get("local"))
    return replace(
        logged,
        compared=logged.compared or (were_asked and could_tell),
        shared=logged.shared or any(map(is_on_a_peer, _line_categories(logged))),
        readings=0 if is_on_a_peer(_code_category(logged.symptom)) else logged.readings,
    )


def _code_category(symptom: Symptom) -> str:
    return f"logged:{symptom.code}"


def _line_categories(logged: LoggedSymptom) -> list[str]:
    code, evidence = logged.symptom.code, logged.symptom.evidence
    # Two machines read a shared file at different moments, so they may find different lines.
    files = [evidence.get("file")] if evidence.get("local") is False else []
    return [f"line:{code}:{mark}" for mark in (*logged.lines, *files)]

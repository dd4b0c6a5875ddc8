"""Take a probe's report into the machine's record."""

from collections.abc import Collection
from dataclasses import replace

from fleetwatch.model.event import Change
from fleetwatch.model.failures import FAILURES, counted
from fleetwatch.model.health import Finding, Symptom, Verdict, worst
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.observations import Noted
from fleetwatch.model.record import Record, Unready
from fleetwatch.model.repair import Remedy, Step
from fleetwatch.model.report import Report
from fleetwatch.policy import cards, reprovision
from fleetwatch.policy.diagnose import diagnose, judge, key
from fleetwatch.policy.situation import Situation

_NOTED_FOR = 24 * 3600  # a line that calls for no remedy; the others stand until the boot ends
_MOST_NOTED = 100


def probed(
    record: Record, report: Report, situation: Situation, known_bad: Collection[str] = ()
) -> Change:
    if record.machine.power is not Power.RUNNING:
        return Change(record)
    now = situation.now
    change = _note_answer(Change(record), report, now)
    change = reprovision.by_host_key(change, report, now)
    change = reprovision.by_cards(_note_boot(change, report, situation), report)
    change = _count_failures(_note_lines(change, report, situation), report, now)
    findings = diagnose(report, change.record, situation, known_bad)
    verdict = worst(findings)
    faulty_since = record.faulty_since if record.faults else now
    change = _note_gpus(change, report, verdict).set(
        findings=findings,
        faulty_since=faulty_since if verdict.is_fault else None,
    )

    booting_since = change.record.booting_since
    young = booting_since is not None and now <= booting_since + situation.fleet.boot_grace
    if verdict is Verdict.UNKNOWN and young:
        return change  # keys and drivers arrive late in a boot, so this is not news yet
    change = change.set(booting_since=None)
    if not booting_since and _gist(findings) == _gist(record.findings or ()):
        return change
    witness = "its cloud shows" if situation.fleet.by_api_alone else "the probe found"
    return change.log(
        "machine.verdict",
        findings[0].message if findings else f"{witness} nothing wrong",
        verdict=verdict,
        code=findings[0].code if findings else None,
        evidence={
            "findings": [finding.as_json() for finding in findings],
            "boot_id": report.boot_id,
            "uptime_s": report.uptime,
        },
    )


def unprobed(record: Record) -> Report:
    """What stands in for a probe where the cloud's word is all that we go by."""
    return Report(boot_id=record.machine.id)


def _gist(findings: tuple[Finding, ...]) -> set[tuple[object, ...]]:
    return {(*key(each), each.verdict) for each in findings}


def _note_answer(change: Change, report: Report, now: float) -> Change:
    repair = change.record.repair
    if not report.answered:
        return change
    # The old boot may answer for a while after a reboot is asked for. The next one is still due.
    awaited = repair and repair.step is Step.VERIFY and report.boot_id == repair.boot_id
    return change.set(unanswered_since=now if awaited and report.boot_id else None)


def _note_boot(change: Change, report: Report, situation: Situation) -> Change:
    record, fleet = change.record, situation.fleet
    if report.boot_id is None or report.boot_id == record.boot_id:
        return change
    booted_at = situation.now - (report.uptime or 0)
    change = change.set(boot_id=report.boot_id, booted_at=report.uptime and booted_at, outlier=None)
    repair = record.repair
    if repair and repair.boot_id is None and booted_at < repair.began and not repair.has_moved:
        # The boot that was condemned before it ever answered must not pass for its successor.
        change = change.set_repair(boot_id=report.boot_id)

    repairing_since = situation.state.repairing_since
    watched = record.boot_id or record.booting_since or booted_at > (repairing_since or booted_at)
    if watched and fleet.ready and fleet.mode == "repair":
        unready = replace(record.unready or Unready(), tries=0, retry_at=0, failure=None)
        change = change.set(unready=unready)
    if record.boot_id is None:
        return change
    change = change.set(booting_since=booted_at)
    if repair and repair.has_touched:
        return change
    return reprovision.rebooted(
        change.set(up_since=max(booted_at, record.up_since or 0)),
        "it has a new boot id, and fleetwatch did not restart it",
        boot_id=report.boot_id,
        was=record.boot_id,
        uptime_s=report.uptime,
    )


def _note_lines(change: Change, report: Report, situation: Situation) -> Change:
    record, now, boot_id = change.record, situation.now, report.boot_id
    if boot_id is None:
        return change

    def is_fault(noted: Noted) -> bool:
        return judge(noted.symptom, situation.fleet).verdict.is_fault

    fresh = [Noted(each, boot_id, now) for each in (*report.logged, *_unmoved(record, report))]
    kept = [
        each
        for each in record.noted
        if each.boot_id == boot_id and (is_fault(each) or now < each.at + _NOTED_FOR)
    ]
    noted = {key(each.symptom): each for each in (*kept, *fresh)}.values()
    return change.set(
        noted=tuple(sorted(noted, key=is_fault, reverse=True)[:_MOST_NOTED]),
        bookmarks={**record.bookmarks, **report.bookmarks},
    )


def _count_failures(change: Change, report: Report, now: float) -> Change:
    errors = (each for each in report.logged if each.code.startswith("job."))
    more = sum(each.evidence.get("count", 1) for each in errors)
    if not more or report.boot_id is None:  # with no boot id, the same lines are read again
        return change
    failures = counted(change.record.failures, more, now)
    key = failures.key(change.record.machine.id)
    return change.set(failures=failures).file(FAILURES.put(key, failures))


def _unmoved(record: Record, report: Report) -> list[Symptom]:
    """A move that gave the same bad card back has not been a move, whatever the card now shows."""
    repair = record.repair
    if not repair or repair.need.remedy is not Remedy.MOVE or report.boot_id == repair.boot_id:
        return []
    return [
        Symptom(
            "card.unmoved",
            f"GPU {gpu.index} is the very card that it was moved away from",
            {"gpu": gpu.index, "uuid": gpu.uuid},
        )
        for gpu in report.gpus or ()
        if gpu.identity in repair.suspects and Action.REDEPLOY in record.machine.can
    ]


def _note_gpus(change: Change, report: Report, verdict: Verdict) -> Change:
    record = change.record
    change = change.set(busy=_is_busy(report) if verdict is Verdict.REBOOT else None)
    if report.gpus is None:
        return change
    return change.set(
        cards=cards.read(report.gpus, record.cards),
        most_gpus=max(record.most_gpus, len(report.gpus)),
    )


def _is_busy(report: Report) -> bool | None:
    # In a container, or without the right, nvidia-smi lists no processes. The kernel still knows.
    if report.provisioning or report.cuda_in_use or any(gpu.busy for gpu in report.gpus or ()):
        return True
    listed_idle = report.gpus and all(gpu.busy is False for gpu in report.gpus)
    return False if listed_idle or report.cuda_in_use is False else None

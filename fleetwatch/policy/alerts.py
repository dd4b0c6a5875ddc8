"""What needs a person now. And whether it has lasted long enough to tell."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

from fleetwatch.config.notify import NotifySettings
from fleetwatch.model.events import Entry, timestamp
from fleetwatch.model.health import Verdict
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.notifications import ALERT_RULES, Alert, AlertKind, AlertState, Mailbox
from fleetwatch.model.repair import BlockCode, Remedy
from fleetwatch.model.vacancies import Vacancy
from fleetwatch.policy import fleet_counts, idle, status, vacancies
from fleetwatch.policy.disruption_budget import IN_USE, awaits_capacity
from fleetwatch.policy.jobs.status import JobStatus
from fleetwatch.policy.situation import Situation
from fleetwatch.policy.status import Problem, ProblemCode, abandoned_status, machine_status
from fleetwatch.util.redaction import redact_with
from fleetwatch.util.text import duration, plain


def alerts_to_send(
    box: Mailbox,
    matters: Iterable[Alert],
    settings: NotifySettings,
    fleet: str,
    at: Moment,
    secrets: Collection[str],
    *,
    whole: bool,
) -> tuple[Mailbox, list[Entry]]:
    """Time each matter, and return the news. Only a `whole` view can show that one has ended."""
    now, cases, news = at.steady, dict(box.cases), []
    present = {matter.key: matter for matter in matters}
    for key, matter in present.items():
        case = cases.get(key) or AlertState(matter.subject, now)
        cases[key] = case if case.cleared_at is None else replace(case, cleared_at=None)
    for matter in _ripe(present.values(), cases, settings, now):
        case = cases[matter.key] = replace(cases[matter.key], told=True)
        news.append(alert_entry(matter, fleet, at, case.since, secrets))
    for key in sorted(cases.keys() - present.keys()) if whole else ():
        case = cases.pop(key)
        # One that was told is remembered for a while, so that flapping does not tell it again.
        cleared_at = now if case.cleared_at is None else case.cleared_at
        if case.told and now < cleared_at + settings.patience:
            cases[key] = replace(case, cleared_at=cleared_at)
        elif case.told and (kind := key.partition("/")[0]) in ALERT_RULES:
            text = f'{case.subject}: "{ALERT_RULES[AlertKind(kind)].label}" no longer applies.'
            ts = timestamp(at.to_wall(cleared_at))
            news.append(
                {"event": f"resolved.{kind}", "ts": ts, "fleet": fleet, "text": plain(text)}
            )
    return replace(box, cases=cases), news


def alert_entry(
    matter: Alert, fleet: str, at: Moment, since: float, secrets: Collection[str]
) -> Entry:
    reason, age = plain(redact_with(secrets, matter.reason), 600), at.steady - since
    lasted = f" (for {duration(age)})" if age >= 60 else ""
    fields = {
        "machine": matter.machine_id and matter.subject,
        "machine_id": matter.machine_id,
        "job": matter.job,
    }
    return {
        "event": f"attention.{matter.kind}",
        "ts": timestamp(at.wall),
        "fleet": fleet,
        **{name: value for name, value in fields.items() if value},
        "since": timestamp(at.to_wall(since)),
        "reason": reason,
        "text": f"{plain(matter.subject, 200)}: {reason.rstrip('.')}{lasted}.",
    }


def _ripe(
    matters: Iterable[Alert], cases: dict[str, AlertState], settings: NotifySettings, now: float
) -> list[Alert]:
    """Once one has lasted, its kind need only have lasted half as long: a crowd is told as one."""
    untold = [
        (matter, now - cases[matter.key].since, ALERT_RULES[matter.kind].wait * settings.patience)
        for matter in matters
        if not cases[matter.key].told
        and not (
            matter.part_of
            and any(fnmatchcase(f"attention.{matter.part_of}", name) for name in settings.events)
        )
    ]
    kinds = {matter.kind for matter, age, wait in untold if age >= wait}
    return [matter for matter, age, wait in untold if matter.kind in kinds and age >= wait / 2]


def listing_alerts(situation: Situation, *, listed: bool) -> Iterator[Alert]:
    failure = situation.state.failure
    if failure or not listed:
        why = failure.message if failure else "the cloud has not answered"
        yield _of_fleet(situation, AlertKind.UNREACHABLE, "", f"it cannot be listed: {why}")


def fleet_alerts(situation: Situation) -> list[Alert]:
    found = status.fleet_problems(situation.fleet, situation.state)
    return [_of_problem(problem, situation) for problem in found]


def machine_alert(record: MachineRecord, situation: Situation) -> Alert | None:
    found = machine_status(record, situation)
    kind = _kind(record, situation) if found.needs_attention or record.parking else None
    if kind is None:
        return None
    machine, note = record.machine, found.note
    if kind is AlertKind.PARKED:
        note = f"parked, since repairs did not cure it ({note})"
    return Alert(kind, machine.id, machine.name, note, machine.id, None, _cover(record, situation))


def abandoned_alert(record: MachineRecord) -> Alert:
    machine = record.machine
    return Alert(
        AlertKind.SUSPENDED, machine.id, machine.name, abandoned_status(record).note, machine.id
    )


def vacancy_alert(vacancy: Vacancy, situation: Situation) -> Alert | None:
    reason = vacancies.vacancy_problem(vacancy, situation)
    if reason is None:
        return None
    return Alert(AlertKind.LOST, vacancy.key, vacancy.name, reason, vacancy.machine_id)


def job_alert(found: JobStatus) -> Alert | None:
    job = found.job
    if not found.needs_attention:
        return None
    # A job that was started again, and failed again, is news.
    about = job.concern.code if job.concern else job.generation and job.generation.number
    return Alert(AlertKind.JOB, f"{job.name}/{about}", f"Job {job.name}", found.note, job=job.name)


def is_loss(entry: Entry) -> bool:
    """Until the cloud's records name a cause, a deletion may be the owner's own."""
    if entry["event"] == "machine.explained" and entry.get("evidence", {}).get("sign") == "gone":
        return entry.get("code") not in ("requested", "replaced")
    return entry["event"] == "machine.gone" and entry.get("code") in ("evicted", "platform")


def loss_alert(entry: Entry, record: MachineRecord | None, situation: Situation) -> Alert | None:
    """A lost machine leaves no vacancy, and so no state, where nothing would fill it."""
    fleet = situation.fleet
    if fleet.fills_vacancies or fleet.by_api_alone or (record and record.machine.owner):
        return None
    reason = f"it is gone, and nothing will replace it: {entry['reason']}"
    return Alert(AlertKind.LOST, entry["machine_id"], entry["machine"], reason, entry["machine_id"])


def _kind(record: MachineRecord, situation: Situation) -> AlertKind | None:
    block = record.block.code if record.block else None
    repair = record.repair
    if record.parking and not record.is_fit:
        return AlertKind.PARKED
    if record.owed_start:
        is_suspended = block in (BlockCode.HOLD, BlockCode.OBSERVE, BlockCode.OVERLAP)
        return AlertKind.SUSPENDED if is_suspended else AlertKind.OWED
    if situation.hold or block is BlockCode.HOLD:
        return None  # a person has it in hand
    if block is BlockCode.BUSY and not repair:
        since = record.idle_wait.since if record.idle_wait else situation.now
        return AlertKind.WAITING if situation.now >= since + idle.ALERT_AFTER else None
    if block in (BlockCode.RESTARTS, BlockCode.CANNOT, BlockCode.OWN_MACHINE, BlockCode.OBSERVE):
        if not record.faults or record.verdict is None:
            return AlertKind.LEFT_OFF
        return AlertKind.UNREPAIRED if block is BlockCode.OBSERVE else AlertKind.UNREPAIRABLE
    if repair and repair.need.remedy is Remedy.START and awaits_capacity(record):
        return None  # normal for spot machines, and nothing that a person can mend
    if block is BlockCode.REFUSED or (repair and repair.failure):
        return AlertKind.REFUSED
    if record.unready and record.is_fit and not repair:
        return AlertKind.UNREADY
    if record.verdict is Verdict.UNKNOWN and not repair:
        return AlertKind.UNKNOWN
    return None if record.is_fit and record.parking else AlertKind.STUCK


def _cover(record: MachineRecord, situation: Situation) -> AlertKind | None:
    if record.owed_start or record.parking:
        return None
    if any(record.has(code) for code in situation.state.storms):
        return AlertKind.STORM
    return AlertKind.SILENT if situation.state.silent and record.is_unreachable else None


def _of_problem(problem: Problem, situation: Situation) -> Alert:
    """An alert is read with no table of machines beside it, so some have wording of their own."""
    match problem.code:
        case ProblemCode.STORM:
            return _of_storm(problem.finding, situation)
        case ProblemCode.SILENT:
            reason = "most running machines do not answer SSH; check the controller's network"
            return _of_fleet(situation, AlertKind.SILENT, "", reason)
        case ProblemCode.JOB_FAILING:
            reason = "many workers fail alike, so suspect the job"
            return _of_fleet(situation, AlertKind.FLEET, "work", reason)
        case _:
            return _of_fleet(situation, AlertKind.FLEET, problem.code.value, problem.message)


def _of_storm(finding: str, situation: Situation) -> Alert:
    mode, counts = situation.fleet.mode, situation.counts
    plan = "one repair is tried first" if mode == "repair" else "none will be repaired"
    shown = f"{counts[fleet_counts.REPAIR_DUE + finding]:,} of {counts[IN_USE]:,}"
    reason = f"a storm: {shown} machines show {finding}; {plan} in {mode} mode"
    return _of_fleet(situation, AlertKind.STORM, finding, reason)


def _of_fleet(situation: Situation, kind: AlertKind, about: str, reason: str) -> Alert:
    return Alert(kind, about, f"Fleet {situation.fleet.name}", reason)

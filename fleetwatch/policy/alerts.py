"""Which states are alerts, and when an alert is sent.

An alert is a state that needs a person. `alerts_to_send` passes it to a channel once, when it has
lasted the wait that `model/notifications.py` sets for its kind. When one alert is due, others of
the same kind that are at least halfway through their wait are sent with it. The channel then
gathers and paces its messages, as `policy/notifications.py` decides.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from fleetwatch.config.notify import NotifySettings
from fleetwatch.model.events import Entry, timestamp
from fleetwatch.model.health import Verdict
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.notifications import ALERT_RULES, Alert, AlertKind, AlertState, Mailbox
from fleetwatch.model.repair import BlockCode, Remedy
from fleetwatch.model.vacancies import Vacancy
from fleetwatch.policy import fleet_counts, idle, slurm, status, vacancies
from fleetwatch.policy.disruption_budget import IN_USE, awaits_capacity
from fleetwatch.policy.jobs.status import JobStatus
from fleetwatch.policy.notifications import is_subscribed
from fleetwatch.policy.situation import Situation
from fleetwatch.policy.status import Problem, ProblemCode, abandoned_status, machine_status
from fleetwatch.util.redaction import redact_with
from fleetwatch.util.text import duration, plain


def alerts_to_send(
    mailbox: Mailbox,
    alerts: Iterable[Alert],
    settings: NotifySettings,
    fleet: str,
    at: Moment,
    secrets: Collection[str],
    *,
    whole: bool,
) -> tuple[Mailbox, list[Entry]]:
    """Track each alert's age for one channel. Returns entries for those now due or resolved.

    `whole` means that `alerts` is all of the fleet's alerts, so any that is missing has ended.
    """
    now, states, entries = at.steady, dict(mailbox.cases), []
    present = {alert.key: alert for alert in alerts}
    for key, alert in present.items():
        state = states.get(key) or AlertState(alert.subject, now)
        states[key] = state if state.cleared_at is None else replace(state, cleared_at=None)
    for alert in _due(present.values(), states, settings, now):
        state = states[alert.key] = replace(states[alert.key], told=True)
        entries.append(alert_entry(alert, fleet, at, state.since, secrets))
    ended = states.keys() - present.keys() if whole else set()
    for key in sorted(ended):
        state = states.pop(key)
        if not state.told:
            continue
        cleared_at = now if state.cleared_at is None else state.cleared_at
        kind = key.partition("/")[0]
        if now < cleared_at + settings.patience:
            # Remember an ended alert for a while, so that one that flaps is not sent again.
            states[key] = replace(state, cleared_at=cleared_at)
        elif kind in ALERT_RULES:  # a newer replica may have stored a kind that we do not know
            entries.append(_resolved_entry(AlertKind(kind), state, fleet, at.to_wall(cleared_at)))
    return replace(mailbox, cases=states), entries


def _due(
    alerts: Iterable[Alert], states: Mapping[str, AlertState], settings: NotifySettings, now: float
) -> list[Alert]:
    """Unsent alerts that have lasted their wait, and any of the same kind that are halfway."""
    unsent = [
        (alert, now - states[alert.key].since, ALERT_RULES[alert.kind].wait * settings.patience)
        for alert in alerts
        if not states[alert.key].told
        if not (alert.part_of and is_subscribed(settings, f"attention.{alert.part_of}"))
    ]
    kinds = {alert.kind for alert, age, wait in unsent if age >= wait}
    return [alert for alert, age, wait in unsent if alert.kind in kinds and age >= wait / 2]


def alert_entry(
    alert: Alert, fleet: str, at: Moment, since: float, secrets: Collection[str]
) -> Entry:
    """An alert as a message carries it."""
    reason, age = plain(redact_with(secrets, alert.reason), 600), at.steady - since
    lasted = f" (for {duration(age)})" if age >= 60 else ""
    fields = {
        "machine": alert.machine_id and alert.subject,
        "machine_id": alert.machine_id,
        "job": alert.job,
    }
    return {
        "event": f"attention.{alert.kind}",
        "ts": timestamp(at.wall),
        "fleet": fleet,
        **{name: value for name, value in fields.items() if value},
        "since": timestamp(at.to_wall(since)),
        "reason": reason,
        "text": f"{plain(alert.subject, 200)}: {reason.rstrip('.')}{lasted}.",
    }


def _resolved_entry(kind: AlertKind, state: AlertState, fleet: str, wall: float) -> Entry:
    text = f'{state.subject}: "{ALERT_RULES[kind].label}" no longer applies.'
    return {"event": f"resolved.{kind}", "ts": timestamp(wall), "fleet": fleet, "text": plain(text)}


# A machine's alerts


def machine_alert(record: MachineRecord, situation: Situation) -> Alert | None:
    current = machine_status(record, situation)
    kind = (
        _machine_alert_kind(record, situation)
        if current.needs_attention or record.parking
        else None
    )
    if kind is None:
        return None
    machine, note = record.machine, current.note
    if kind is AlertKind.PARKED:
        note = f"parked, since repairs did not fix it ({note})"
    if kind is AlertKind.APPROVAL and (request := current.request):
        # Another fault or boot needs another approval, so it is a new alert. No storm's alert
        # stands in for it, since that would not say what to approve.
        about = f"{machine.id}/{record.boot_id}/{request.code}/{request.remedy}"
        return Alert(kind, about, machine.name, note, machine.id)
    return Alert(
        kind, machine.id, machine.name, note, machine.id, None, _covering_alert(record, situation)
    )


def _machine_alert_kind(record: MachineRecord, situation: Situation) -> AlertKind | None:
    """The first kind that applies. None if a person need not, or cannot, fix the problem."""
    block = record.block.code if record.block else None
    repair = record.repair
    if block is BlockCode.APPROVAL and not situation.hold:
        return AlertKind.APPROVAL
    if record.parking and not record.is_fit:
        return AlertKind.PARKED
    if record.owed_start:
        is_suspended = block in (BlockCode.HOLD, BlockCode.OBSERVE, BlockCode.OVERLAP)
        return AlertKind.SUSPENDED if is_suspended else AlertKind.OWED
    if situation.hold or block is BlockCode.HOLD:
        return None  # a person is dealing with it
    if record.is_stopped_for_idleness and not repair:
        return AlertKind.LEFT_OFF
    if record.is_idle and not (repair or block):
        return AlertKind.IDLE
    if block is BlockCode.BUSY and not repair:
        since = record.idle_wait.since if record.idle_wait else situation.now
        return AlertKind.WAITING if situation.now >= since + idle.ALERT_AFTER else None
    if block is BlockCode.PER_DAY:
        return AlertKind.UNREPAIRABLE
    if block in (BlockCode.RESTARTS, BlockCode.CANNOT, BlockCode.OWN_MACHINE, BlockCode.OBSERVE):
        if not record.faults or record.verdict is None:
            return AlertKind.LEFT_OFF
        return AlertKind.UNREPAIRED if block is BlockCode.OBSERVE else AlertKind.UNREPAIRABLE
    if repair and repair.need.remedy is Remedy.START and awaits_capacity(record):
        return None  # normal for spot machines, and a person cannot fix it
    if block is BlockCode.REFUSED or (repair and repair.failure):
        return AlertKind.REFUSED
    is_kept_from_work = (
        record.unready or record.cordon or slurm.node_condition(record, situation.fleet)
    )
    if is_kept_from_work and record.is_fit and not repair:
        return AlertKind.UNREADY
    if record.verdict is Verdict.UNKNOWN and not repair:
        return AlertKind.UNKNOWN
    return None if record.is_fit and record.parking else AlertKind.STUCK


def _covering_alert(record: MachineRecord, situation: Situation) -> AlertKind | None:
    """The kind of the fleet's alert that is sent in place of this machine's."""
    if record.owed_start or record.parking:
        return None
    if any(record.has(code) for code in situation.state.storms):
        return AlertKind.STORM
    return AlertKind.SILENT if situation.state.silent and record.is_unreachable else None


def abandoned_alert(record: MachineRecord) -> Alert:
    """For a machine that we left off or drained, in a fleet that is no longer in the config."""
    machine = record.machine
    return Alert(
        AlertKind.SUSPENDED, machine.id, machine.name, abandoned_status(record).note, machine.id
    )


def vacancy_alert(vacancy: Vacancy, situation: Situation) -> Alert | None:
    reason = vacancies.vacancy_problem(vacancy, situation)
    if reason is None:
        return None
    return Alert(AlertKind.LOST, vacancy.key, vacancy.name, reason, vacancy.machine_id)


def is_loss(entry: Entry) -> bool:
    """Whether the event shows a deletion with a known cause, and the owner did not ask for it."""
    if entry["event"] == "machine.explained" and entry.get("evidence", {}).get("sign") == "gone":
        return entry.get("code") not in ("requested", "replaced")
    return entry["event"] == "machine.gone" and entry.get("code") in ("evicted", "platform")


def loss_alert(entry: Entry, record: MachineRecord | None, situation: Situation) -> Alert | None:
    """An alert for a lost machine that nothing will replace.

    Such a loss leaves no vacancy, so the alert is made from its event.
    """
    fleet = situation.fleet
    if fleet.fills_vacancies or fleet.by_api_alone or (record and record.machine.owner):
        return None
    reason = f"it is gone, and nothing will replace it: {entry['reason']}"
    return Alert(AlertKind.LOST, entry["machine_id"], entry["machine"], reason, entry["machine_id"])


def offender_alert(entry: Entry, situation: Situation) -> Alert | None:
    """An alert when a machine becomes a repeat offender, which repairs that work would hide.

    Where faults are not repaired unasked, each of them is an alert already.
    """
    is_news = entry["event"] == "machine.repeat_offender" and entry["evidence"]["is_new"]
    if not (is_news and situation.fleet.mode.repairs_unasked):
        return None
    machine_id = entry["machine_id"]
    return Alert(
        AlertKind.REPEAT_OFFENDER, machine_id, entry["machine"], entry["reason"], machine_id
    )


# A job's alerts, and a fleet's


def job_alert(job_status: JobStatus) -> Alert | None:
    job = job_status.job
    if not job_status.needs_attention:
        return None
    # A job that was started again, and failed again, is a new alert.
    generation = job.generation.number if job.generation else None
    about = job.concern.code if job.concern else generation
    return Alert(
        AlertKind.JOB, f"{job.name}/{about}", f"Job {job.name}", job_status.note, job=job.name
    )


def listing_alerts(situation: Situation, *, listed: bool) -> Iterator[Alert]:
    """`listed` says that this process has had a listing of the fleet."""
    failure = situation.state.failure
    if failure or not listed:
        why = failure.message if failure else "the cloud has not answered"
        yield _fleet_alert(situation, AlertKind.UNREACHABLE, "", f"it cannot be listed: {why}")


def fleet_alerts(situation: Situation) -> list[Alert]:
    problems = status.fleet_problems(situation.fleet, situation.state)
    return [_problem_alert(problem, situation) for problem in problems]


def _problem_alert(problem: Problem, situation: Situation) -> Alert:
    """An alert is read without the status table, so some problems are worded differently here."""
    match problem.code:
        case ProblemCode.STORM:
            return _storm_alert(problem.finding, situation)
        case ProblemCode.SILENT:
            reason = "most running machines do not answer SSH; check the controller's network"
            return _fleet_alert(situation, AlertKind.SILENT, "", reason)
        case ProblemCode.JOB_FAILING:
            reason = "many workers fail in the same way, so suspect the job"
            return _fleet_alert(situation, AlertKind.FLEET, "work", reason)
        case _:
            return _fleet_alert(situation, AlertKind.FLEET, problem.code.value, problem.message)


def _storm_alert(finding: str, situation: Situation) -> Alert:
    mode, counts = situation.fleet.mode, situation.counts
    plan = "one repair is tried first" if mode.may_repair else "none will be repaired"
    shown = f"{counts[fleet_counts.REPAIR_DUE + finding]:,} of {counts[IN_USE]:,}"
    reason = f"a storm: {shown} machines show {finding}; {plan} in {mode} mode"
    return _fleet_alert(situation, AlertKind.STORM, finding, reason)


def _fleet_alert(situation: Situation, kind: AlertKind, about: str, reason: str) -> Alert:
    return Alert(kind, about, f"Fleet {situation.fleet.name}", reason)

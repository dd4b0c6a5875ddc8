"""Answer open questions from the cloud's records. "Cause unknown" is said sooner than a guess."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.event import Change, Event, timestamp
from fleetwatch.model.machine import StopCause, StopRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.question import Question, Sign
from fleetwatch.model.record import Record
from fleetwatch.model.trace import Actor, Happening, Trace
from fleetwatch.model.vacancy import Loss
from fleetwatch.policy import manual_stops, plan
from fleetwatch.policy.reprovision import NEW_KEY_DUE

_GIVE_UP = 24 * 3600  # on records that cannot be read, and on a guess
_LONGEST_PAUSE = 30 * 60  # between reads for a guess
SLACK = 60  # a deed can be dated a little before its effect, and clocks differ

_NEW_HOST = (Happening.MOVED, Happening.HOST_FAILED)
_NEW_BOOT = (Happening.EVICTED, Happening.STOPPED, Happening.REBOOTED, Happening.REIMAGED)
_EXPLAINS: Mapping[Sign, tuple[Happening, ...]] = {
    Sign.OFF: (Happening.EVICTED, Happening.STOPPED),
    Sign.GONE: (Happening.EVICTED, Happening.DELETED),
    Sign.BOOT: (*_NEW_BOOT, *_NEW_HOST),
    Sign.DISK: (Happening.REIMAGED,),
    Sign.HOST_KEY: (Happening.REIMAGED,),
}
SOMEBODY = (Actor.PERSON, Actor.CALLER)


def find(question: Question, traces: Sequence[Trace], record: Record | None) -> Trace | None:
    """`traces` are the machine's own, oldest first."""
    if question.is_recheck:
        return _stop_after_unseen_start(question, traces)
    earliest = max(question.after - SLACK, question.not_before)
    fits = [
        trace
        for trace in traces
        if earliest <= trace.at <= question.noticed + SLACK and _explains(trace, question, record)
    ]
    inside = [trace for trace in fits if question.after <= trace.at <= question.noticed]
    if not inside and question.sign is not Sign.GONE:
        # Just outside the window, a deed may belong to the boot before, or the one after.
        starts = [trace.at for trace in traces if trace.what is Happening.STARTED]
        fits = [trace for trace in fits if not any(_parts(at, trace, question) for at in starts)]
    candidates = inside or fits
    # The platform's eviction can also be logged as a plain stop or deletion.
    telling = [trace for trace in candidates if trace.what is Happening.EVICTED] or candidates
    return telling[-1] if telling else None


def _stop_after_unseen_start(question: Question, traces: Sequence[Trace]) -> Trace | None:
    inside = [trace for trace in traces if question.after <= trace.at <= question.noticed]
    starts = (trace.at for trace in inside if trace.what is Happening.STARTED)
    started_at = min(starts, default=question.noticed)
    later = [it for it in inside if it.at > started_at and it.what in _EXPLAINS[Sign.OFF]]
    return later[-1] if later and is_persons_stop(question, later[-1]) else None


def _explains(trace: Trace, question: Question, record: Record | None) -> bool:
    sign, what = question.sign, trace.what
    if what is Happening.HOST_FAILED and trace.actor is Actor.UNKNOWN:
        return False  # Batch calls a node unusable for many reasons, and often after its restart
    if sign is Sign.HOST_KEY:
        # Even a redeploy of our own, if no process was there to meet the new key in time.
        loses_disk = record is not None and record.machine.ephemeral and what in _NEW_HOST
        return loses_disk or what in _EXPLAINS[sign]
    if question.was_halted and trace.actor is Actor.GUEST:
        return False
    if sign is Sign.GONE and what is Happening.EVICTED and question.outlives_eviction:
        return False
    return what in _EXPLAINS[sign] and trace.actor is not Actor.FLEETWATCH


def _parts(start: float, trace: Trace, question: Question) -> bool:
    return trace.at < start <= question.after or question.noticed <= start < trace.at


def is_overdue(question: Question, now: float, *, readable: bool, patience: float) -> bool:
    return now >= question.opened + (patience if readable else _GIVE_UP)


def may_yet_be_named(question: Question, trace: Trace) -> bool:
    """Resource Health names no caller. Where it may be us, the Activity Log will tell."""
    return question.sign is Sign.OFF and question.may_be_ours and trace.actor is Actor.CALLER


def is_guess(question: Question, record: Record | None, fleet: Fleet, now: float) -> bool:
    """Whether a late answer could still undo a start, made or yet to be made, that had none."""
    if record is None or record.departed or not fleet.has_records:
        return False
    if question.sign is not Sign.OFF or question.is_recheck or now >= question.opened + _GIVE_UP:
        return False
    if record.outage and record.outage.since == question.opened:
        need = plan.restart(record, fleet)
        return need is not None and need.code == plan.PROBABLY_EVICTED
    return question.undone and not _is_vouched_for(question, record)


def guesses_are_due(overdue: Collection[Question], checked_at: float, now: float) -> bool:
    """The older the guesses, the less often the records are read for them."""
    age = now - max(question.opened for question in overdue)
    return now >= checked_at + min(age / 8, _LONGEST_PAUSE)


def is_persons_stop(question: Question, trace: Trace) -> bool:
    by_person = manual_stops.is_persons(trace.actor, may_be_ours=question.may_be_ours)
    return question.sign is Sign.OFF and trace.what is Happening.STOPPED and by_person


def _is_vouched_for(question: Question, record: Record) -> bool:
    """A record that was made anew since has forgotten who started the machine."""
    return record.vouched_at >= question.opened or record.adopted_at > question.opened


def explained(question: Question, trace: Trace | None, fleet: str, cloud: str) -> Event:
    evidence: dict[str, object] = {"sign": question.sign, "noticed": timestamp(question.noticed)}
    if trace:
        evidence |= {"at": timestamp(trace.at), "by": trace.actor, "source": trace.source}
        evidence |= {"what": trace.what} | ({"caller": trace.caller} if trace.caller else {})
    return Event(
        "machine.explained",
        fleet,
        question.machine,
        question.machine_id,
        cloud,
        code=_code(question, trace) if trace else "unknown",
        reason=trace.detail if trace else "cause unknown",
        evidence=evidence,
    )


def consequence(
    change: Change, question: Question, trace: Trace, traces: Sequence[Trace], at: Moment
) -> Change:
    """What the answer changes for a machine that is still with us."""
    record, outage = change.record, change.record.outage
    if question.sign is Sign.HOST_KEY:
        return change.set(new_key_until=at.steady + NEW_KEY_DUE) if record.doubts_key else change
    if question.sign is not Sign.OFF:
        return change
    if outage and outage.since == question.opened:
        stop = StopRecord(_cause(trace), trace.detail, trace.at - at.skew, trace.actor)
        return change.set(outage=replace(outage, stop=stop))
    wanted_on = _is_vouched_for(question, record) or any(
        later.what is Happening.STARTED and later.actor is Actor.PERSON and later.at > trace.at
        for later in traces
    )
    if question.undone and is_persons_stop(question, trace) and not wanted_on and not record.down:
        return change.set(undone_stop=trace.detail)
    return change


def loss(trace: Trace | None) -> Loss:
    return Loss(_cause(trace).value) if trace else Loss.UNRECORDED


def _cause(trace: Trace) -> StopCause:
    if trace.what is Happening.EVICTED:
        return StopCause.EVICTED
    return StopCause.PLATFORM if trace.actor is Actor.PLATFORM else StopCause.REQUESTED


def _code(question: Question, trace: Trace) -> str:
    return _cause(trace) if question.sign in (Sign.OFF, Sign.GONE) else trace.what

"""Date each interruption, and keep a question open for it until its cause is known."""

from collections.abc import Mapping
from dataclasses import replace

from fleetwatch.model.event import INTERRUPTIONS, Change, Event, timestamp
from fleetwatch.model.machine import Action, StopCause
from fleetwatch.model.moment import Moment
from fleetwatch.model.question import QUESTIONS, Question, Sign, key_of
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Call, Step
from fleetwatch.policy import manual_stops
from fleetwatch.policy.plan import ALWAYS
from fleetwatch.policy.reprovision import CLOCKS_DIFFER

_STOP_SHOWS_WITHIN = 5 * 60


def review(
    change: Change,
    before: Record,
    well_at: float | None,
    running_at: float,
    asked: Mapping[str, Question],
    at: Moment,
) -> Change:
    """`well_at` is its last good probe, and `running_at` its last direct read as running."""
    well_at = well_at or before.well_until
    if before.is_fit and not change.record.is_fit:
        change = change.set(well_until=well_at)
    if any(map(_is_mishap, change.events)):
        change = _dated(change, before, well_at, at)
    if change.sign:
        change = _open(change, before, change.sign, well_at, running_at, at)
    return _follow_outage(change, before, asked, at)


def we_started(before: Record) -> bool:
    """Whether a machine that has just come up did so on a call of ours that nobody ordered."""
    repair = before.repair
    if repair is None or repair.step is not Step.START:
        return False
    return repair.call is not Call.NONE and not repair.need.order


def _is_mishap(event: Event) -> bool:
    is_fault = event.event == "machine.verdict" and event.verdict and event.verdict.is_fault
    return bool(is_fault) or event.event in INTERRUPTIONS


def _dated(change: Change, before: Record, well_at: float | None, at: Moment) -> Change:
    dates = {
        name: moment and timestamp(at.to_wall(moment))
        for name, moment in (("last_seen_well", well_at), ("up_since", before.up_since))
    }
    events = (
        replace(event, evidence={**(event.evidence or {}), **dates}) if _is_mishap(event) else event
        for event in change.events
    )
    return replace(change, events=tuple(events))


def _open(
    change: Change, before: Record, sign: Sign, well_at: float | None, running_at: float, at: Moment
) -> Change:
    machine, outage = change.record.machine, change.record.outage
    adopted_at = before.adopted_at or before.power_since  # the first release did not store it
    if sign in (Sign.DISK, Sign.HOST_KEY):
        # A disk can be swapped while it is off, so go back to the last boot that we logged in to.
        up_since, booted_at = adopted_at, before.booted_at or 0
    else:
        up_since = before.up_since or adopted_at
        came_up_at = up_since if up_since > adopted_at else 0  # even if that boot never answered
        booted_at = max(before.booted_at or 0, before.booting_since or 0, came_up_at)
    if sign is Sign.OFF:  # a stop that it outlived was undone by a start that we did not see
        booted_at = max(booted_at, running_at - _STOP_SHOWS_WITHIN)
    question = Question(
        machine.id,
        machine.name,
        machine.ref.lower(),
        sign,
        opened=outage.since if outage and sign is Sign.OFF else at.steady,
        after=at.to_wall(max(well_at or 0, up_since)),
        noticed=at.wall,
        not_before=booted_at and at.to_wall(booted_at) - CLOCKS_DIFFER,
        may_be_ours=change.record.owed_start or manual_stops.may_be_ours(before),
        outlives_eviction=Action.STOP in machine.can,
        was_halted=sign is Sign.OFF and before.outage is not None,
    )
    return change.file(QUESTIONS.put(question.key, question))


def _follow_outage(
    change: Change, before: Record, asked: Mapping[str, Question], at: Moment
) -> Change:
    outage, repair = before.outage, before.repair
    if outage is None:
        return change
    question = asked.get(key_of(before.machine.id, Sign.OFF, outage.since))
    if question and change.record.outage and change.record.outage.stop:
        return change.file(QUESTIONS.drop(question.key))
    if change.record.outage or not (repair and we_started(before)) or repair.need.code == ALWAYS:
        return change
    if question:
        change = change.file(QUESTIONS.put(question.key, replace(question, undone=True)))
    evicted_at = outage.cause is StopCause.EVICTED and outage.stop and outage.stop.logged_at
    after = at.to_wall(evicted_at) if evicted_at else question and question.after
    return _recheck(change, before, after, at) if after else change


def _recheck(change: Change, before: Record, after: float, at: Moment) -> Change:
    """An eviction's record can come before that of a person who has stopped the machine since."""
    machine = before.machine
    question = Question(
        machine.id,
        machine.name,
        machine.ref.lower(),
        Sign.OFF,
        opened=at.steady,
        after=after,
        noticed=at.wall,
        undone=True,
        may_be_ours=manual_stops.may_be_ours(before),
        overdue=True,
        is_recheck=True,
    )
    return change.file(QUESTIONS.put(question.key, question))

"""The latest interruption of a machine or a fleet, now or at some earlier time."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_events import CloudEventKind
from fleetwatch.model.events import INTERRUPTIONS
from fleetwatch.model.machine import Power
from fleetwatch.reports.coverage import Coverage
from fleetwatch.reports.interruptions import (
    CONDITIONAL_KINDS,
    CONDITIONS,
    EPISODE,
    WENT_OFF,
    Interruption,
)
from fleetwatch.reports.times import Period, TimeFormatter, seconds_of
from fleetwatch.reports.why import answer
from fleetwatch.reports.why.answer import Answer, Conclusion
from fleetwatch.reports.why.evidence import (
    LOOK_BACK,
    STATE_KINDS,
    MachineEvidence,
    Sources,
    Subject,
    gather_evidence,
    unjudged_machines,
    with_cloud_history,
)
from fleetwatch.store.queries import EventFilter
from fleetwatch.util.text import plain, plural, precise_duration

_TOGETHER = 120  # interruptions this close together are reported as one
_MOST_TRIES = 10
_MOST_EARLIER = 6
_SHORTLY = 10 * 60


async def gather_history(
    subject: Subject, fleet: Fleet, at: Period | None, sources: Sources
) -> MachineEvidence:
    """The evidence around `at` or, if that is None, since the last interruption."""
    ids, coverage = subject.ids or None, await sources.coverage(fleet)
    present = coverage.periods[-1].ended if coverage.is_current else sources.now
    earliest = sources.now - LOOK_BACK
    if ids:
        first_seen = min(await sources.first_seen(ids), default=math.inf)
        if first_seen < present and not coverage.gaps(first_seen - coverage.lag, first_seen):
            earliest = max(earliest, first_seen)  # it joined a fleet that was being watched
        coverage = coverage.after(first_seen)
    if at:
        start = await _down_since(subject, at.start - EPISODE, sources)
        facts = await gather_evidence(
            sources, fleet, ids, Period(start, min(at.end, present)), coverage
        )
    else:
        facts = await _since_last_interruption(
            fleet, ids, Period(earliest, present), coverage, sources
        )
    causes = latest_interruptions(facts, at)
    # Only a later interruption, or the cloud's record of this one, could change the answer.
    if causes:
        if causes[0].is_explained:
            since = max(interruption.latest for interruption in causes)
        else:
            since = min(interruption.earliest for interruption in causes)
        facts = replace(facts, gaps=coverage.gaps(since, facts.window.end))
    return await with_cloud_history(facts, sources, facts.gaps[0].start) if facts.gaps else facts


async def explain(
    subject: Subject, facts: MachineEvidence, at: Period | None, sources: Sources
) -> Answer:
    causes, when, window = latest_interruptions(facts, at), TimeFormatter(sources.now), facts.window
    later = [
        interruption
        for interruption in facts.interruptions
        if at and window.end < interruption.earliest < window.end + _SHORTLY
    ]
    whom = plain(subject.name if subject.ids else f"fleet {subject.fleet}")
    if causes:
        conclusion = Conclusion.INTERRUPTED
        sentences = [*answer.describe(causes, when), *answer.doubts(causes, facts)]
        sentences += await _aftermath(causes, facts, sources, when)
    elif off_since := await _found_off(subject, facts, sources):
        conclusion = Conclusion.UNKNOWN
        sentences = [f"{whom} was already off at {when(off_since)}, and was not seen to go off."]
    elif (unjudged := await unjudged_machines(facts, sources)) or facts.gaps:
        conclusion = Conclusion.UNKNOWN
        sentences = [f"No interruption of {whom} is known, but one cannot be ruled out."]
        sentences += answer.unjudged(unjudged)
        if not unjudged and (resumed := facts.gaps[-1].end) <= window.end - 1:
            sentences.append(f"fleetwatch saw none from {when(resumed)} to {when(window.end)}.")
    else:
        conclusion = Conclusion.APPLICATION
        sentences = [
            f"fleetwatch watched {whom} from {when(window.start)} to {when(window.end)}: "
            "no machine was interrupted, so look at the application."
        ]
    sentences += answer.unwatched(facts, when, found=bool(causes))
    if later and not causes:
        sentences.append(f"{answer.clause(answer.in_groups(later)[0], when)}, which is later.")
    timeline = await answer.timeline(sources, facts, causes or later)
    return Answer(subject, conclusion, sentences, facts, causes=causes, timeline=timeline)


def latest_interruptions(facts: MachineEvidence, at: Period | None) -> list[Interruption]:
    """The last interruption in the window, and other machines' at about the same time."""
    window = facts.window
    start = window.start - (0 if at else EPISODE)
    inside = [
        interruption
        for interruption in facts.interruptions
        if max(interruption.latest, 0 if at else interruption.noticed or 0) >= start
        and (not at or interruption.earliest <= window.end)
    ]
    # Such a fleet's nodes are deleted routinely, so prefer other interruptions.
    if facts.fleet.by_api_alone:
        inside = [
            interruption
            for interruption in inside
            if interruption.what is not CloudEventKind.DELETED
        ] or inside
    inside.sort(key=lambda interruption: interruption.latest)
    last = {
        interruption.machine_id: interruption
        for interruption in inside
        if interruption.latest >= inside[-1].latest - _TOGETHER
    }
    return sorted(last.values(), key=lambda interruption: interruption.latest, reverse=True)


async def _since_last_interruption(
    fleet: Fleet,
    ids: Collection[str] | None,
    otherwise: Period,
    coverage: Coverage,
    sources: Sources,
) -> MachineEvidence:
    present, until = otherwise.end, None
    # An event may turn out not to be an interruption: a refused call, or a new machine that took
    # over a name.
    for _ in range(_MOST_TRIES):
        if (logged := await _last_logged(fleet, ids, until, sources)) is None:
            break
        facts = await gather_evidence(
            sources, fleet, ids, Period(logged, max(present, logged)), coverage
        )
        if latest_interruptions(facts, None):
            return facts
        until = logged - EPISODE
    return await gather_evidence(sources, fleet, ids, otherwise, coverage)


async def _last_logged(
    fleet: Fleet, ids: Collection[str] | None, until: float | None, sources: Sources
) -> float | None:
    async def last(event_filter: EventFilter) -> float | None:
        found = await sources.store.history.events(event_filter, last=1)
        return seconds_of(found[0]["ts"]) if found else None

    wanted = EventFilter(None, until, [fleet.name], ids, INTERRUPTIONS)
    routine = {"machine.gone"} if fleet.by_api_alone else set()
    seen = await last(replace(wanted, kinds=INTERRUPTIONS - routine))
    since = seen or (None if ids else sources.now - LOOK_BACK)
    ours = await last(replace(wanted, since=since, kinds=CONDITIONAL_KINDS, having=CONDITIONS))
    return ours or seen or await last(wanted)


async def _down_since(subject: Subject, start: float, sources: Sources) -> float:
    """Move `start` back to before the outage, if the machine was already off or faulty then."""
    wanted = EventFilter(None, start, [subject.fleet], subject.ids, STATE_KINDS)
    for entry in await sources.store.history.events(wanted, last=1):
        is_off = entry["event"] in WENT_OFF
        if is_off or entry.get("action") == "stop" or entry.get("verdict") in ("move", "reboot"):
            return seconds_of(entry["ts"]) - EPISODE
    return start


async def _found_off(subject: Subject, facts: MachineEvidence, sources: Sources) -> float | None:
    """When the machine was found already off, if it was.

    Such a machine has no event, and must not lead to blaming the application.
    """
    if len(subject.ids or ()) != 1:
        return None
    for record in (await sources.store.history.records(subject.ids)).values():
        outage = record.outage
        if outage and not outage.witnessed:
            since = outage.since + record.machine.skew
            return since if since <= facts.window.end else None
    return None


def _led_up_to(
    last: Interruption, before: Sequence[Interruption], when: TimeFormatter
) -> Iterator[str]:
    """A sentence for each earlier interruption of the machine, oldest first."""
    steps = [*sorted(before, key=lambda interruption: interruption.latest), last]
    for number, (step, following) in enumerate(pairwise(steps[-_MOST_EARLIER - 1 :])):
        # A repair's reason repeats the fault's.
        detail = "" if step.detail == following.detail else step.detail
        for text in answer.describe([replace(step, detail=detail)], when):
            yield f"{'Then' if number else 'Before that,'} {text}"
    if more := len(before[_MOST_EARLIER:]):
        yield f"`fleetwatch events` shows {plural(more, 'earlier interruption')}."


async def _aftermath(
    causes: Sequence[Interruption], facts: MachineEvidence, sources: Sources, when: TimeFormatter
) -> list[str]:
    if len(causes) > 1:
        return []
    [interruption], history = causes, sources.store.history
    before = [
        other
        for other in facts.interruptions
        if other.machine_id == interruption.machine_id
        and interruption.latest - EPISODE <= other.latest < interruption.latest
    ]
    said = []
    if interruption.up_since and interruption.latest - interruption.up_since >= 60:
        uptime = precise_duration(interruption.latest - interruption.up_since)
        said.append(f"It had been up for at least {uptime}.")
    said += _led_up_to(interruption, before, when)
    since = (interruption.noticed or interruption.latest) + 0.001
    fit = [("verdict", "healthy"), ("verdict", "warn")]
    after = EventFilter(since, None, None, [interruption.machine_id], ["machine.verdict"], fit)
    back = next(
        (event for event in await history.events(after) if event["verdict"] in ("healthy", "warn")),
        None,
    )
    record = (await history.records([interruption.machine_id])).get(interruption.machine_id)
    if back:
        well = seconds_of(back["ts"])
        took = precise_duration(well - interruption.latest)
        said.append(f"It was fit again at {when(well)}, {took} later.")
    if record and record.departed and interruption.what is not CloudEventKind.DELETED:
        said.append("It has since been deleted, or has left the fleet.")
    elif record and not back and record.machine.power in (Power.STOPPED, Power.HALTED):
        said.append("It was still off when last checked.")
    return said

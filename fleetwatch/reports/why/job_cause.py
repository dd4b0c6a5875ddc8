"""Why a job or a task failed. Only an interruption of one of its machines before the end counts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cloud_events import CloudEventKind
from fleetwatch.reports.interruptions import (
    EPISODE,
    Interruption,
    Unlogged,
)
from fleetwatch.reports.times import Period, TimeFormatter
from fleetwatch.reports.why import answer
from fleetwatch.reports.why.answer import Answer, Conclusion
from fleetwatch.reports.why.evidence import (
    MachineEvidence,
    Sources,
    Subject,
    gather_evidence,
    unjudged_machines,
    with_cloud_history,
)
from fleetwatch.reports.why.failures import FailedRun
from fleetwatch.reports.why.stalls import stall_sentences
from fleetwatch.util.text import plain, plural, precise_duration

_CLOCKS_DIFFER = 2
_SHORTLY = 10 * 60


async def explain(subject: Subject, fleet: Fleet, failure: FailedRun, sources: Sources) -> Answer:
    failure = await _with_whole_ids(failure, sources)
    facts = await _gather(fleet, failure, sources)
    conclusion, causes = _weigh(facts, failure)
    is_settled = conclusion is Conclusion.INTERRUPTED and causes[0].is_explained
    # The audit log may show whether the interruption or the failure came first.
    is_unordered = conclusion is Conclusion.POSSIBLY and causes[0].latest > failure.at
    unknown = _missed_gaps(facts) if failure.is_checked else facts.gaps
    if (unknown and not is_settled) or (is_unordered and causes[0].what is not Unlogged.FAULT):
        facts = await with_cloud_history(facts, sources, failure.began)
        conclusion, causes = _weigh(facts, failure)
    missed = _missed_gaps(facts)
    is_early = missed != facts.gaps and not (causes or failure.is_checked)
    facts = replace(facts, gaps=missed)
    unjudged = {} if causes or failure.is_checked else await unjudged_machines(facts, sources)
    if not causes and failure.parts and not (facts.gaps or unjudged or is_early):
        conclusion = Conclusion.APPLICATION
    later = [
        interruption
        for interruption in facts.interruptions
        if interruption not in causes
        and failure.at < interruption.latest
        and interruption.earliest < failure.at + _SHORTLY
    ]
    when = TimeFormatter(sources.now)
    how = f": {plain(failure.how, 200).rstrip('.')}" if failure.how and not causes else ""
    sentences = [
        f"{plain(failure.title)} {failure.verb} at {when(failure.at)}{how}.",
        *stall_sentences(failure.stalled),
        *_cause_sentences(conclusion, causes, failure, facts, when),
        *(["fleetwatch has not checked since; ask again when it has."] if is_early else []),
        *answer.unjudged(unjudged),
        *answer.cost(failure),
        *answer.unwatched(facts, when, found=bool(causes)),
    ]
    if later and not causes:
        first = answer.in_groups(later)[0]
        sentences.append(f"{answer.clause(first, when)}, but that came after the failure.")
    timeline = await answer.timeline(sources, facts, causes or later, failure)
    return Answer(subject, conclusion, sentences, facts, failure, causes, timeline)


def _missed_gaps(facts: MachineEvidence) -> list[Period]:
    """The gaps, except the time since the last observation if the next one is not yet due."""
    coverage = facts.coverage
    last_look = coverage.periods[-1].ended if coverage.is_current else math.inf
    return [gap for gap in facts.gaps if gap.start < last_look]


async def _with_whole_ids(failure: FailedRun, sources: Sources) -> FailedRun:
    """Complete the partial ids of Batch nodes that were already gone when their task was read."""
    parts = {}
    for key, part in failure.parts.items():
        if key.endswith("@"):
            namesakes = await sources.store.history.machines(part.machine)
            key = max(
                (machine.id for machine in namesakes if machine.id.startswith(key)), default=key
            )
        parts[key] = part
    return replace(failure, parts=parts)


async def _gather(fleet: Fleet, failure: FailedRun, sources: Sources) -> MachineEvidence:
    coverage, window = await sources.coverage(fleet), Period(failure.began, failure.at)
    facts = await gather_evidence(sources, fleet, failure.parts.keys(), window, coverage)
    if failure.noun == "job" and failure.source == "fleetwatch":
        # Our own job is launched only on machines that are being watched.
        probed_after = 0 if failure.is_checked else fleet.interval
        end = min(failure.at + probed_after, sources.now)
        return replace(facts, gaps=coverage.gaps(window.start, end))
    first_seen = await sources.first_seen(failure.parts)
    all_seen = max(first_seen, default=0) if len(first_seen) == len(failure.parts) else math.inf
    if all_seen <= window.start + coverage.lag:
        return facts
    return replace(facts, gaps=coverage.after(all_seen).gaps(window.start, window.end))


def _weigh(facts: MachineEvidence, failure: FailedRun) -> tuple[Conclusion, list[Interruption]]:
    """The conclusion, and the interruptions that may have caused the failure, main one first."""
    during = sorted(
        (
            interruption
            for interruption in facts.interruptions
            if _may_precede(interruption, failure)
        ),
        key=lambda interruption: interruption.latest,
    )
    lost = {key: part for key, part in failure.parts.items() if part.loss}
    if lost:  # the supervisor saw which machines were lost, and the interruptions add how
        named = [
            _narrowed(interruption, lost[interruption.machine_id].off_by)
            for interruption in during
            if interruption.machine_id in lost and interruption.latest > failure.at - EPISODE
        ]
        explained = {interruption.machine_id for interruption in named}
        rest = [
            Interruption(part.machine, key, Unlogged.LOST, part.loss, failure.at, failure.at)
            for key, part in lost.items()
            if key not in explained
        ]
        return Conclusion.INTERRUPTED, _first_of_each([*named, *rest])
    before = [interruption for interruption in during if interruption.latest <= failure.at]
    close = [interruption for interruption in before if interruption.latest > failure.at - EPISODE]
    if close:
        return Conclusion.INTERRUPTED, _first_of_each(close)
    if around := [interruption for interruption in during if interruption.latest > failure.at]:
        return Conclusion.POSSIBLY, _first_of_each(around)
    return (Conclusion.POSSIBLY, before[-1:]) if before else (Conclusion.UNKNOWN, [])


def _narrowed(interruption: Interruption, off_by: float | None) -> Interruption:
    """A supervisor can find a machine off well before the listing that logs it."""
    if off_by and interruption.earliest < off_by < interruption.latest:
        return replace(interruption, latest=off_by)
    return interruption


def _may_precede(interruption: Interruption, failure: FailedRun) -> bool:
    part = failure.parts[interruption.machine_id]
    if (
        interruption.what is CloudEventKind.DELETED
        and failure.has_exited
        and interruption.latest > failure.at
    ):
        return False  # a task whose node is deleted gets no exit code, so this one ended first
    # A cloud event can be dated a little after the loss that a supervisor has seen.
    slack = _SHORTLY if part.loss else _CLOCKS_DIFFER
    return part.began <= interruption.latest and interruption.earliest <= failure.at + slack


def _first_of_each(interruptions: Sequence[Interruption]) -> list[Interruption]:
    first: dict[str, Interruption] = {}
    for interruption in interruptions:
        first.setdefault(interruption.machine_id, interruption)
    return list(first.values())


def _cause_sentences(
    conclusion: Conclusion,
    causes: Sequence[Interruption],
    failure: FailedRun,
    facts: MachineEvidence,
    when: TimeFormatter,
) -> Iterator[str]:
    if conclusion is Conclusion.APPLICATION:
        yield (
            f"fleetwatch watched its {plural(len(failure.parts), 'node')} throughout: "
            "no machine was interrupted, so look at the application."
        )
    elif not causes:
        yield "Cause unknown." if failure.parts else "Cause unknown: no node is recorded for it."
    else:
        if conclusion is Conclusion.INTERRUPTED:
            yield from answer.describe(causes, when, answer.time_before_failure(causes[0], failure))
        elif causes[0].latest > failure.at:
            yield from answer.describe(causes, when)
            yield "That is the likely cause, but which came first is not known."
        else:
            yield from answer.describe(causes, when)
            ago = precise_duration(failure.at - causes[0].latest)
            yield f"That was {ago} earlier, so it may not be the cause."
        yield from answer.doubts(causes, facts)

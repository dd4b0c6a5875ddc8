"""What `why` has found, and the sentences and timeline in which it says so."""

import shutil
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.events import Entry, timestamp
from fleetwatch.notify.messages import sentence
from fleetwatch.reports.interruptions import EPISODE, Interruption
from fleetwatch.reports.times import TimeFormatter, local_timestamp, seconds_of
from fleetwatch.reports.why.evidence import MachineEvidence, Sources, Subject
from fleetwatch.reports.why.failures import FailedRun
from fleetwatch.store.queries import EventFilter
from fleetwatch.util.text import name_list, plain, plural, precise_duration

# PART why.answer

_MOST_GROUPS = 3
_MOST_MACHINES = 3
_MOST_EVENTS = 9
_MOST_GAPS = 2


class Conclusion(StrEnum):
    INTERRUPTED = "interrupted"
    POSSIBLY = "possibly"  # a machine was interrupted, but its order or its bearing is in doubt
    APPLICATION = "application"  # we watched throughout, and no machine was interrupted
    UNKNOWN = "unknown"
    NO_FAILURE = "no_failure"


@dataclass(frozen=True, slots=True)
class TimelineLine:
    """A line of the timeline."""

    at: float
    text: str
    source: str
    entry: Entry | None = None


@dataclass(slots=True)
class Answer:
    """A conclusion, the sentences that give it, and the evidence."""

    subject: Subject
    conclusion: Conclusion
    sentences: list[str]
    facts: MachineEvidence | None = None
    failure: FailedRun | None = None
    causes: Sequence[Interruption] = ()
    timeline: Sequence[TimelineLine] = ()
    problems: list[str] = field(default_factory=list)  # why a cloud could not be asked

    def as_json(self) -> dict[str, Any]:
        subject, failure, facts = self.subject, self.failure, self.facts
        return {
            "subject": {"kind": subject.kind, "name": subject.name, "fleet": subject.fleet},
            "conclusion": self.conclusion.value,
            "answer": " ".join(self.sentences),
            "failure": failure
            and {
                "what": failure.title,
                "began": timestamp(failure.began),
                "at": timestamp(failure.at),
                "reason": failure.how,
                "nodes": len(failure.parts),
                "node_hours_lost": round(failure.node_hours, 2),
            },
            "causes": [interruption.as_json() for interruption in self.causes],
            "unwatched": [
                {"from": timestamp(gap.start), "to": timestamp(gap.end)}
                for gap in (facts.gaps if facts else ())
            ],
            "cloud_asked": bool(self.problems or (facts and facts.cloud_history)),
            "cloud_errors": self.problems,
            "timeline": [
                {"ts": timestamp(s.at), "text": s.text, "source": s.source, "event": s.entry}
                for s in self.timeline
            ],
        }


def in_groups(interruptions: Sequence[Interruption]) -> list[list[Interruption]]:
    """Alike in phrase, and in reason too while the reasons are few."""
    has_few = (
        len({(interruption.phrase, interruption.detail) for interruption in interruptions})
        <= _MOST_GROUPS
    )
    groups = defaultdict(list)
    for interruption in interruptions:
        groups[interruption.phrase, has_few and interruption.detail].append(interruption)
    return list(groups.values())


def clause(group: Sequence[Interruption], when: TimeFormatter) -> str:
    """Who, what and when, for interruptions of one kind."""
    names = sorted({plain(interruption.machine, 80) for interruption in group})
    earliest, latest = min(b.earliest for b in group), max(b.latest for b in group)
    who, phrase = name_list(names), plain(group[0].phrase, 200)
    if len(names) > 1 and phrase.startswith("was "):
        phrase = f"were {phrase.removeprefix('was ')}"
    if len(names) > 3:
        who = f"{plural(len(names), 'machine')} ({who})"
    if int(latest) == int(earliest):
        return f"{who} {phrase} at {when(latest)}"
    return f"{who} {phrase} between {when(earliest)} and {when(latest)}"


def describe(
    interruptions: Sequence[Interruption], when: TimeFormatter, relation: str = ""
) -> Iterator[str]:
    """`relation` ties the first of them to a failure."""
    groups = in_groups(interruptions)
    for group in groups[:_MOST_GROUPS]:
        details = {interruption.detail.rstrip(".") for interruption in group}
        detail = plain(details.pop(), 200) if len(details) == 1 else ""
        yield f"{clause(group, when)}{relation}{f': {detail}' if detail else ''}."
        relation = ""
    if rest := [interruption for group in groups[_MOST_GROUPS:] for interruption in group]:
        yield f"--json lists {plural(len(rest), 'more interruption')}."


def time_before_failure(interruption: Interruption, failure: FailedRun) -> str:
    least, most = (
        precise_duration(failure.at - interruption.latest),
        precise_duration(failure.at - interruption.earliest),
    )
    ending = f"the {failure.noun} {failure.verb}"
    if failure.at - interruption.earliest < 1:
        return f", as {ending}"
    if failure.at - interruption.latest < 1:
        return f", at most {most} before {ending}"
    return f", {most if least == most else f'{least} to {most}'} before {ending}"


def cost(failure: FailedRun) -> Iterator[str]:
    if failure.parts and failure.at - failure.began >= 1:
        hours = failure.node_hours
        figure = f"{hours:,.0f}" if hours >= 10 else f"{hours:.1f}" if hours >= 0.1 else "under 0.1"
        saved = ", less what it had saved" if failure.noun == "job" else ""
        ran = f"{plural(len(failure.parts), 'node')} had run {precise_duration(failure.at - failure.began)}"
        yield f"{ran}: {figure} node-hours lost{saved}."


def doubts(causes: Sequence[Interruption], facts: MachineEvidence) -> Iterator[str]:
    first = causes[0]
    if first.is_explained:
        needs_a_hand = first.what in (
            CloudEventKind.REBOOTED,
            CloudEventKind.REIMAGED,
            CloudEventKind.STOPPED,
        )
        if needs_a_hand and first.by is Actor.UNKNOWN:
            yield "The cloud does not say who did that."
    elif first.machine_id in facts.awaited and facts.fleet.has_audit_log:
        yield "The cause is not known yet; the cloud's records may still come."
    else:
        yield "Cause unknown: no record says who or what did that."


def unwatched(facts: MachineEvidence, when: TimeFormatter, *, found: bool) -> Iterator[str]:
    """When we were not watching, and what the cloud had to say of that time."""
    gaps, watches = facts.gaps, facts.coverage.watches
    if gaps and not watches:
        yield "fleetwatch was not watching then, or has no record that it was."
    elif len(gaps) == 1 and gaps[0].start >= watches[-1].ended:
        yield f"fleetwatch was not watching after {when(watches[-1].ended)}, its last look."
    elif len(gaps) == 1:
        yield f"fleetwatch was not watching from {when(gaps[0].start)} to {when(gaps[0].end)}."
    elif gaps:
        missed = precise_duration(sum(gap.end - gap.start for gap in gaps))
        yield (
            f"fleetwatch was not watching for {missed}, in {plural(len(gaps), 'gap')} "
            f"between {when(gaps[0].start)} and {when(gaps[-1].end)}."
        )
    is_bridged = any(watches[0].ended <= g.start < watches[-1].began for g in gaps if watches)
    if is_bridged and not found and not facts.fleet.by_api_alone:
        yield "No machine that answered SSH on both sides of a gap had rebooted in it."
    yield from _cloud_history(facts, when, found=found)


def _cloud_history(facts: MachineEvidence, when: TimeFormatter, *, found: bool) -> Iterator[str]:
    cloud_history = facts.cloud_history
    if cloud_history is None:
        if facts.gaps and not found:
            has_audit_log = facts.fleet.has_audit_log
            yield "The cloud was not asked." if has_audit_log else "It has no cloud to ask."
    elif cloud_history.problem:
        yield f"The cloud's records could not be read: {plain(cloud_history.problem).rstrip('.')}."
    elif not found:
        since = when(max(cloud_history.since, facts.window.start))
        yield (
            f"The cloud's records show no interruption from {since} to {when(facts.window.end)}, "
            "but they can be late, and do not hold everything."
        )


def unjudged(unseen: Mapping[str, str]) -> Iterator[str]:
    if unseen:
        names = sorted(unseen)
        reason = plain(unseen[names[0]], 200).rstrip(".")
        yield f"{name_list([plain(name, 80) for name in names])} could not be judged then: {reason}."


async def timeline(
    sources: Sources,
    facts: MachineEvidence,
    shown: Sequence[Interruption],
    failure: FailedRun | None = None,
) -> list[TimelineLine]:
    ids = list(dict.fromkeys(interruption.machine_id for interruption in shown))[:_MOST_MACHINES]
    shown = [interruption for interruption in shown if interruption.machine_id in ids]
    marks = [interruption.noticed or interruption.latest for interruption in shown] or [
        facts.window.end
    ]
    near = EventFilter(
        min(marks) - EPISODE,
        max(marks) + (EPISODE if shown else facts.coverage.lag),
        [facts.fleet.name],
        ids or facts.ids,
        None if shown else ["machine.verdict"],
    )
    entries = await sources.store.history.events(near, last=None if shown else _MOST_MACHINES)

    def bearing(step: TimelineLine) -> tuple[bool, float]:
        return step.source != "machine.explained", min(abs(step.at - mark) for mark in marks)

    logged = [
        TimelineLine(seconds_of(each["ts"]), sentence(each), each["event"], each)
        for each in entries
    ]
    kept = sorted(logged, key=bearing)[:_MOST_EVENTS]
    steps = [step for step in logged if step in kept]
    steps += (
        TimelineLine(trace.at, plain(f"{trace.name} was {trace.detail}."), trace.source)
        for interruption in shown[:_MOST_EVENTS]
        if (trace := interruption.cloud_event)
    )
    if facts.coverage.watches and len(facts.gaps) <= _MOST_GAPS:
        steps += (
            TimelineLine(
                gap.start, f"Not watched for {precise_duration(gap.end - gap.start)}.", "fleetwatch"
            )
            for gap in facts.gaps
        )
    if failure:
        source, title = "Batch" if failure.noun == "task" else "fleetwatch", plain(failure.title)
        began = f"{title} began on {plural(len(failure.parts), 'node')}."
        steps = [TimelineLine(failure.began, began, source), *steps] if failure.parts else steps
        how = f": {plain(failure.how, 200).rstrip('.')}" if failure.how else ""
        steps.append(TimelineLine(failure.at, f"{title} {failure.verb}{how}.", source))
    return sorted(steps, key=lambda step: step.at)


# PART terminal.why
# What `why` prints: a few sentences, and then the evidence.

_WIDEST = 100


def answer_lines(answer: Answer) -> Iterator[str]:
    yield from map(_fitted, answer.sentences)
    if answer.timeline:
        yield ""
    for step in answer.timeline:
        stamp = f"{local_timestamp(step.at)}  "
        yield _fitted(f"{stamp}{step.text} [{plain(step.source)}]", indent=len(stamp))


def _fitted(text: str, indent: int = 0) -> str:
    if not sys.stdout.isatty():
        return text
    width = max(min(shutil.get_terminal_size().columns, _WIDEST), indent + 20)
    return textwrap.fill(
        text, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )

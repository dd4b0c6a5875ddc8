"""What `why` has found, its sentences and its timeline, and how they are printed."""

import shutil
import sys
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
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

_MOST_GROUPS = 3
_MOST_MACHINES = 3
_MOST_EVENTS = 9
_MOST_GAPS = 2
# A cloud's detail that begins like this takes the place of our phrase, which it would only repeat.
_SAYS_IT_ALL = (
    "evicted by ",
    "probably evicted by ",
    "stopped by ",
    "deallocated by ",
    "deleted by ",
)
_MAIN_EVENTS = ("machine.explained", "repair.succeeded", "repair.failed")

_WIDEST = 100


class Conclusion(StrEnum):
    """The answer in a word. The values are public, in `why --json`."""

    INTERRUPTED = "interrupted"
    # A machine was interrupted, but perhaps after the failure, or long before it.
    POSSIBLY = "possibly"
    APPLICATION = "application"  # we watched throughout, and no machine was interrupted
    UNKNOWN = "unknown"
    NO_FAILURE = "no_failure"


@dataclass(frozen=True, slots=True)
class TimelineLine:
    """A line of the evidence that follows the sentences."""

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
                "stalled": list(failure.stalled),
            },
            "causes": [interruption.as_json() for interruption in self.causes],
            "unwatched": [
                {"from": timestamp(gap.start), "to": timestamp(gap.end)}
                for gap in (facts.gaps if facts else ())
            ],
            "cloud_asked": bool(self.problems or (facts and facts.cloud_history)),
            "cloud_errors": self.problems,
            "timeline": [
                {
                    "ts": timestamp(line.at),
                    "text": line.text,
                    "source": line.source,
                    "event": line.entry,
                }
                for line in self.timeline
            ],
        }


def answer_lines(answer: Answer) -> Iterator[str]:
    yield from map(_fitted, answer.sentences)
    if answer.timeline:
        yield ""
    for line in answer.timeline:
        stamp = f"{local_timestamp(line.at)}  "
        yield _fitted(f"{stamp}{line.text} [{plain(line.source)}]", indent=len(stamp))


def _fitted(text: str, indent: int = 0) -> str:
    if not sys.stdout.isatty():
        return text
    width = max(min(shutil.get_terminal_size().columns, _WIDEST), indent + 20)
    return textwrap.fill(
        text, width, subsequent_indent=" " * indent, break_long_words=False, break_on_hyphens=False
    )


def in_groups(interruptions: Sequence[Interruption]) -> list[list[Interruption]]:
    """Group interruptions by phrase, and also by reason if there are only a few reasons."""
    reasons = {(interruption.phrase, interruption.detail) for interruption in interruptions}
    has_few = len(reasons) <= _MOST_GROUPS
    groups = defaultdict(list)
    for interruption in interruptions:
        groups[interruption.phrase, has_few and interruption.detail].append(interruption)
    return list(groups.values())


def clause(group: Sequence[Interruption], when: TimeFormatter) -> str:
    """Who, what and when, for interruptions of one kind."""
    names = sorted({plain(interruption.machine, 80) for interruption in group})
    earliest = min(interruption.earliest for interruption in group)
    latest = max(interruption.latest for interruption in group)
    who, phrase = name_list(names), plain(group[0].phrase, 200)
    if len(names) > 1 and phrase.startswith("was "):
        phrase = f"were {phrase.removeprefix('was ')}"
    if len(names) > 3:
        who = f"{plural(len(names), 'machine')} ({who})"
    if not all(interruption.is_start_known for interruption in group):
        return f"{who} {phrase}, found at {when(latest)}"
    if int(latest) == int(earliest):
        return f"{who} {phrase} at {when(latest)}"
    return f"{who} {phrase} between {when(earliest)} and {when(latest)}"


def describe(
    interruptions: Sequence[Interruption], when: TimeFormatter, relation: str = ""
) -> Iterator[str]:
    """A sentence for each group. `relation` is a phrase that links the first group to a failure."""
    groups = in_groups(interruptions)
    for group in groups[:_MOST_GROUPS]:
        details = {interruption.detail.rstrip(".") for interruption in group}
        detail = plain(details.pop(), 200) if len(details) == 1 else ""
        if detail.startswith(_SAYS_IT_ALL):
            who_and_what = clause([replace(one, phrase=f"was {detail}") for one in group], when)
            detail = ""
        else:
            who_and_what = clause(group, when)
        yield f"{who_and_what}{relation}{f': {detail}' if detail else ''}."
        relation = ""
    if rest := [interruption for group in groups[_MOST_GROUPS:] for interruption in group]:
        yield f"--json lists {plural(len(rest), 'more interruption')}."


def time_before_failure(interruption: Interruption, failure: FailedRun) -> str:
    least = precise_duration(failure.at - interruption.latest)
    most = precise_duration(failure.at - interruption.earliest)
    ending = f"the {failure.noun} {failure.verb}"
    if not interruption.is_start_known:
        return f", {least} before {ending}" if failure.at - interruption.latest >= 1 else ""
    if failure.at - interruption.earliest < 1:
        return f", as {ending}"
    if failure.at - interruption.latest < 1:
        return f", at most {most} before {ending}"
    length = most if least == most else f"{least} to {most}"
    return f", {length} before {ending}"


def cost(failure: FailedRun) -> Iterator[str]:
    """The node-hours that the failure wasted."""
    if failure.parts and failure.at - failure.began >= 1:
        saved = ", less what it had saved" if failure.noun == "job" else ""
        nodes, ran = (
            plural(len(failure.parts), "node"),
            precise_duration(failure.at - failure.began),
        )
        yield f"{nodes} had run {ran}: {_rounded(failure.node_hours)} node-hours lost{saved}."


def _rounded(hours: float) -> str:
    if hours >= 10:
        return f"{hours:,.0f}"
    return f"{hours:.1f}" if hours >= 0.1 else "under 0.1"


def doubts(causes: Sequence[Interruption], facts: MachineEvidence) -> Iterator[str]:
    """Sentences about what is still unknown about the first cause."""
    first = causes[0]
    if not first.is_start_known:
        yield "When the fault began is not known: this boot was never seen without it."
    if first.is_explained:
        has_an_actor = first.what in (
            CloudEventKind.REBOOTED,
            CloudEventKind.REIMAGED,
            CloudEventKind.STOPPED,
        )
        if has_an_actor and first.by is Actor.UNKNOWN:
            yield "The cloud does not say who did that."
    elif first.machine_id in facts.awaited and facts.fleet.has_audit_log:
        yield "The cause is not known yet; the cloud's records may still come."
    else:
        yield "Cause unknown: no record says who or what did that."


def unwatched(facts: MachineEvidence, when: TimeFormatter, *, found: bool) -> Iterator[str]:
    """Sentences about when fleetwatch was not watching, and what the cloud recorded then."""
    gaps, periods = facts.gaps, facts.coverage.periods
    if gaps and not periods:
        yield "fleetwatch was not watching then, or has no record that it was."
    elif len(gaps) == 1 and gaps[0].start >= periods[-1].ended:
        yield f"fleetwatch was not watching after {when(periods[-1].ended)}, its last check."
    elif len(gaps) == 1:
        yield f"fleetwatch was not watching from {when(gaps[0].start)} to {when(gaps[0].end)}."
    elif gaps:
        missed = precise_duration(sum(gap.end - gap.start for gap in gaps))
        yield (
            f"fleetwatch was not watching for {missed}, in {plural(len(gaps), 'gap')} "
            f"between {when(gaps[0].start)} and {when(gaps[-1].end)}."
        )
    is_bridged = any(periods[0].ended <= gap.start < periods[-1].began for gap in gaps if periods)
    if is_bridged and not found and not facts.fleet.by_api_alone:
        yield "No machine that answered SSH on both sides of a gap had rebooted in it."
    yield from _cloud_history(facts, when, found=found)


def _cloud_history(facts: MachineEvidence, when: TimeFormatter, *, found: bool) -> Iterator[str]:
    cloud_history = facts.cloud_history
    if cloud_history is None:
        if facts.gaps and not found:
            has_audit_log = facts.fleet.has_audit_log
            yield (
                "The cloud was not asked."
                if has_audit_log
                else "This fleet has no cloud records to check."
            )
    elif cloud_history.problem:
        yield f"The cloud's records could not be read: {plain(cloud_history.problem).rstrip('.')}."
    elif not found:
        since = when(max(cloud_history.since, facts.window.start))
        yield (
            f"The cloud's records show no interruption from {since} to {when(facts.window.end)}, "
            "but they can be late, and do not hold everything."
        )


def unjudged(unseen: Mapping[str, str]) -> Iterator[str]:
    """A sentence about the machines that could not be probed. `unseen` maps names to reasons."""
    if unseen:
        names = sorted(unseen)
        reason = plain(unseen[names[0]], 200).rstrip(".")
        who = name_list([plain(name, 80) for name in names])
        yield f"{who} could not be judged then: {reason}."


async def timeline(
    sources: Sources,
    facts: MachineEvidence,
    shown: Sequence[Interruption],
    failure: FailedRun | None = None,
) -> list[TimelineLine]:
    ids = list(dict.fromkeys(interruption.machine_id for interruption in shown))[:_MOST_MACHINES]
    shown = [interruption for interruption in shown if interruption.machine_id in ids]
    marks = [interruption.noticed or interruption.latest for interruption in shown]
    marks = marks or [facts.window.end]
    near = EventFilter(
        min(marks) - EPISODE,
        max(marks) + (EPISODE if shown else facts.coverage.lag),
        [facts.fleet.name],
        ids or facts.ids,
        None if shown else ["machine.verdict"],
    )
    entries = await sources.store.history.events(near, last=None if shown else _MOST_MACHINES)

    first_events = {interruption.seq for interruption in facts.interruptions}

    def relevance(line: TimelineLine) -> tuple[bool, float]:
        is_main = line.source in _MAIN_EVENTS or (line.entry or {}).get("seq") in first_events
        return not is_main, min(abs(line.at - mark) for mark in marks)

    logged = [
        TimelineLine(seconds_of(entry["ts"]), sentence(entry), entry["event"], entry)
        for entry in entries
    ]
    kept = sorted(logged, key=relevance)[:_MOST_EVENTS]
    lines = [line for line in logged if line in kept]
    lines += (
        TimelineLine(
            cloud_event.at,
            plain(f"{cloud_event.name} was {cloud_event.detail}."),
            cloud_event.source,
        )
        for interruption in shown[:_MOST_EVENTS]
        if (cloud_event := interruption.cloud_event)
    )
    if facts.coverage.periods and len(facts.gaps) <= _MOST_GAPS:
        lines += (
            TimelineLine(
                gap.start, f"Not watched for {precise_duration(gap.end - gap.start)}.", "fleetwatch"
            )
            for gap in facts.gaps
        )
    if failure:
        source = "Batch" if failure.noun == "task" else failure.source
        title = plain(failure.title)
        began = f"{title} began on {plural(len(failure.parts), 'node')}."
        lines = [TimelineLine(failure.began, began, source), *lines] if failure.parts else lines
        how = f": {plain(failure.how, 200).rstrip('.')}" if failure.how else ""
        lines.append(TimelineLine(failure.at, f"{title} {failure.verb}{how}.", source))
    return sorted(lines, key=lambda line: line.at)

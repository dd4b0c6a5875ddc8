"""Text for a terminal: columns and paragraphs that fit it, and the tables of machines and jobs.

In a pipe, a row stays one line and has no colour.
"""

from __future__ import annotations

import os
import re
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rich.cells import cell_len
from rich.text import Span, Text

from fleetwatch.model.health import Finding, Urgency, Verdict, worst_verdict
from fleetwatch.model.hostfile import natural_key
from fleetwatch.model.jobs import Generation, Member, MemberStage
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.names import fit_names, short_names
from fleetwatch.util.text import plain, plural

if TYPE_CHECKING:  # these load most of `policy`, which would slow the start of `check`
    from fleetwatch.policy.jobs.status import JobStatus
    from fleetwatch.policy.status import MachineStatus

Cell = str | tuple[str, str]  # its text, or that and a style

_WIDEST_PROSE = 100
_NARROWEST_NOTE = 30
_INDENT = "    "

VERDICT_STYLES = {
    "move": "bold red",
    "reboot": "red",
    "unknown": "magenta",
    "warn": "yellow",
    "healthy": "green",
}
_MOST_UNFOLDED = 30
_RANKS = {None: Verdict.UNKNOWN.rank} | {verdict: verdict.rank for verdict in Verdict}
_NAMES_WIDTH = 72
# Natural sorting (gpu9 before gpu10) is slow, and a longer list is folded anyway.
_MOST_BY_NUMBER = 1000
_FEWEST_FOLDED = 4
_MOST_ROWS = 40
_NUMBERS = re.compile(r"\d+")


def _terminal_width() -> int | None:
    """None in a pipe."""
    return max(shutil.get_terminal_size().columns, 40) if sys.stdout.isatty() else None


def paragraph(text: str, style: str = "", indent: str = "") -> list[Text]:
    room = _terminal_width()
    lines = _wrap(text, room - len(indent)) if room else [text]
    return [Text.assemble(indent, (line, style)) for line in lines]


def wrap_prose(text: str, first: str = "", indent: int | None = None) -> str:
    """Wrap text, with `first` as a prefix. Paths and `commands` stay whole, for pasting."""
    glued = re.sub(r"`[^`]{1,60}`", lambda match: match[0].replace(" ", "\0"), plain(text, 2000))
    return textwrap.fill(
        glued,
        max(min(shutil.get_terminal_size().columns, _WIDEST_PROSE), 40),
        initial_indent=first,
        subsequent_indent=" " * (len(first) if indent is None else indent),
        break_long_words=False,
        break_on_hyphens=False,
    ).replace("\0", " ")


def columns(
    rows: Sequence[Sequence[Cell]],
    right: Collection[int] = (),
    *,
    heading: bool = True,
    wrap: bool = True,
) -> Iterator[Text]:
    """Lay out a table. The last column is a note, which wraps unless `wrap` is False."""
    cells = [[(cell, "") if isinstance(cell, str) else cell for cell in row] for row in rows]
    padded = [
        _padded({row[at][0] for row in cells}, at in right) for at in range(len(cells[0]) - 1)
    ]
    taken = sum(_width(column[cells[0][at][0]]) for at, column in enumerate(padded))
    room = _terminal_width() if wrap else None
    for number, (*fixed, (note, note_style)) in enumerate(cells):
        is_heading = heading and number == 0
        below: list[str] = []
        if room is not None and _width(note) > room - taken:
            if room - taken >= _NARROWEST_NOTE:
                note, *rest = _wrap(note, room - taken)
                below = [" " * taken + part for part in rest]
            else:
                rest = [] if is_heading else _wrap(note, room - len(_INDENT))
                note, below = "", [_INDENT + part for part in rest]
        # One Text for the row: appending each cell to it would be most of a long table's cost.
        line, spans = "", []
        for at, (text, style) in enumerate(fixed):
            if style and text:
                start = len(line) + padded[at][text].index(text)
                spans.append(Span(start, start + len(text), style))
            line += padded[at][text]
        if note_style and note:
            spans.append(Span(len(line), len(line) + len(note), note_style))
        yield Text((line + note).rstrip(), "bold" if is_heading else "", spans=spans)
        for part in below:
            yield Text(part, note_style)


def _padded(texts: Collection[str], is_right: bool) -> dict[str, str]:
    """Each of a column's distinct texts, padded to the widest and followed by the column gap."""
    widest = max(map(_width, texts))
    paddings = {text: " " * (widest - _width(text)) for text in texts}
    return {
        text: f"{padding}{text}  " if is_right else f"{text}{padding}  "
        for text, padding in paddings.items()
    }


def _width(text: str) -> int:
    return len(text) if text.isascii() else cell_len(text)


def _wrap(text: str, room: int) -> list[str]:
    """A `fleetwatch` command stays whole, since a part of one, pasted, would do something else."""
    glued = re.sub(r"`fleetwatch [^`]+`", lambda match: match[0].replace(" ", "\0"), text)
    lines = textwrap.wrap(glued, room, break_long_words=glued == text, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]


def render(lines: Iterable[Text]) -> str:
    """The lines as one string, with colours only for a terminal that wants them."""
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return "\n".join(line.plain for line in lines)
    from rich.console import Console

    console = Console(highlight=False, soft_wrap=True)
    with console.capture() as captured:
        console.print(Text("\n").join(lines), end="")
    return captured.get()


def worst_first(
    machines: Sequence[MachineStatus], news: Collection[str] = ()
) -> list[MachineStatus]:
    """Sort machines: those that need attention, then those in `news`, then by severity.

    `news` holds the ids of machines that have just had an event.
    """
    is_short = len(machines) <= _MOST_BY_NUMBER

    def key(machine: MachineStatus) -> tuple[object, ...]:
        record = machine.record
        return (
            not machine.needs_attention,
            record.machine.id not in news,
            record.urgency is Urgency.IDLE,
            _RANKS[record.verdict],
            record.fleet,
            natural_key(record.machine.name) if is_short else record.machine.name,
        )

    return sorted(machines, key=key)


def machine_table(machines: Sequence[MachineStatus]) -> str:
    return render(machine_rows(machines))


def machine_rows(
    machines: Sequence[MachineStatus],
    *,
    in_full: bool = False,
    age: Callable[[MachineStatus], Cell] | None = None,
) -> Iterator[Text]:
    """Unless `in_full`, long names are shortened, and a long table merges similar rows."""
    folds = not in_full and len(machines) > _MOST_UNFOLDED
    groups = _folded(machines) if folds else [[machine] for machine in machines]
    named = [group[0].record.machine.name for group in groups]
    labels = {name: plain(name, 256) for name in named} if in_full else short_names(named)
    rows: list[list[Cell]] = [
        ["MACHINE", "FLEET", "POWER", "VERDICT", *(["SEEN"] if age else []), "NOTE"]
    ]
    for group in groups:
        record = group[0].record
        label, verdict = labels[record.machine.name], record.verdict or "-"
        urgency = record.verdict and record.urgency
        rows.append(
            [
                label if len(group) == 1 else plural(len(group), "machine"),
                record.fleet,
                record.machine.power,
                (f"{verdict} ({urgency})" if urgency else verdict, VERDICT_STYLES.get(verdict, "")),
                *([age(group[0])] if age else []),
                _group_note(group, label),
            ]
        )
    return columns(rows)


def findings_table(hosts: Mapping[str, Sequence[Finding]]) -> str:
    """A row for each finding."""
    rows: list[list[Cell]] = [["HOST", "VERDICT", "FINDINGS"]]
    for host, findings in hosts.items():
        verdict = worst_verdict(findings)
        first, *rest = [plain(finding.sentence, 1000) for finding in findings] or [""]
        rows.append([host, (verdict, VERDICT_STYLES[verdict]), first])
        rows += [["", "", sentence] for sentence in rest]
    return render(columns(rows, heading=False, wrap=False))


def _group_note(group: Sequence[MachineStatus], first: str) -> str:
    note = group[0].note and plain(group[0].note, 1000)
    if len(group) == 1:
        return note
    names = [machine.record.machine.name for machine in group]
    if note and any(machine.note != group[0].note for machine in group):
        return f"{first}: {note}. Also {fit_names(names[1:], _NAMES_WIDTH)}"
    who = fit_names(names, _NAMES_WIDTH)
    return f"{who}: {note}" if note else who


def status_summary(machines: Sequence[MachineStatus]) -> str:
    records = [machine.record for machine in machines]
    idle = sum(record.is_idle for record in records)
    stopped = sum(record.is_stopped_for_idleness for record in records)
    parts = (
        verdict_summary(records),
        idle and f"{idle:,} idle",
        stopped and f"{stopped:,} stopped for idleness",
    )
    return ". ".join(str(part) for part in parts if part)


def verdict_summary(records: Sequence[MachineRecord]) -> str:
    verdicts = Counter(record.verdict for record in records)
    parts = [
        f"{verdicts[verdict]:,} {verdict or 'not running'}"
        for verdict in (*reversed(Verdict), None)
        if verdicts[verdict]
    ]
    return f"{plural(len(records), 'machine')}{': ' if records else ''}{', '.join(parts)}"


def _folded(machines: Sequence[MachineStatus]) -> list[list[MachineStatus]]:
    """Group similar machines, in the order given, so that thousands fit in a few rows."""
    alike = _grouped(
        machines,
        lambda machine: (_state_key(machine), machine.note and _NUMBERS.sub("", machine.note)),
    )
    rows: list[list[MachineStatus]] = []
    for group in alike:
        rows += [group] if len(group) >= _FEWEST_FOLDED else [[machine] for machine in group]
    rest = [machine for row in rows[_MOST_ROWS:] for machine in row]
    return rows[:_MOST_ROWS] + _grouped(rest, _state_key)


def _state_key(machine: MachineStatus) -> Hashable:
    record = machine.record
    judged = record.verdict, record.verdict and record.urgency
    return record.fleet, record.machine.power, judged, machine.needs_attention


def _grouped(
    machines: Iterable[MachineStatus], key: Callable[[MachineStatus], Hashable]
) -> list[list[MachineStatus]]:
    groups: dict[Hashable, list[MachineStatus]] = {}
    for machine in machines:
        groups.setdefault(key(machine), []).append(machine)
    return list(groups.values())


def job_table(jobs: Sequence[JobStatus]) -> str:
    rows = [("JOB", "FLEET", "STATE", "GENERATION", "MEMBERS", "HEAD", "NOTE")]
    for status in jobs:
        job, generation = status.job, status.job.generation
        number = str(generation.number) if generation else "-"
        head = generation.members[0].machine if generation and job.is_live else "-"
        rows.append(
            (job.name, job.fleet, job.phase, number, str(status.running), head, status.note)
        )
    return _plain_table(rows)


def member_table(generation: Generation) -> str:
    rows = [("RANK", "MACHINE", "ADDRESS", "STATE", "NOTE")]
    for member in generation.members:
        state = "ended" if member.stage is MemberStage.DEAD else member.stage
        rows.append((str(member.rank), member.machine, member.address, state, _member_note(member)))
    return _plain_table(rows)


def _member_note(member: Member) -> str:
    return "does not answer" if member.silent_since is not None else member.detail


def _plain_table(rows: Sequence[Sequence[str]]) -> str:
    return render(columns([[plain(cell, 1000) for cell in row] for row in rows]))

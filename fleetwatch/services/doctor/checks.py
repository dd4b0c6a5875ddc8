"""What one check found, and the report of them all: as text, as JSON and as an exit code."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from rich.text import Text

from fleetwatch.model.exit_code import ExitCode, worst
from fleetwatch.reports.terminal import render, wrap_prose
from fleetwatch.util.text import plain


class Status(StrEnum):
    """How a check went. Only FAIL changes the exit code."""

    OK = "ok"
    NOTE = "note"
    UNCHECKED = "unchecked"
    WARN = "warn"
    FAIL = "fail"


_STYLES = {Status.OK: "green", Status.WARN: "yellow", Status.FAIL: "red"}


_MARKS = {Status.UNCHECKED: "?", Status.FAIL: "FAIL"}


_COUNTED_AS = {
    Status.OK: "ok",
    Status.UNCHECKED: "not checked",
    Status.WARN: "warn",
    Status.FAIL: "failed",
}


@dataclass(frozen=True, slots=True)
class Check:
    """One line of the report."""

    topic: str
    status: Status
    message: str
    hint: str = ""
    code: ExitCode = ExitCode.ATTENTION  # the exit code if this check fails


@dataclass(frozen=True, slots=True)
class Section:
    """The checks of one fleet, or of this host."""

    title: str
    checks: Sequence[Check]
    fleet: str | None = None


def exit_code(sections: Sequence[Section]) -> ExitCode:
    checks = (check for section in sections for check in section.checks)
    return worst(check.code for check in checks if check.status is Status.FAIL)


def report_json(sections: Sequence[Section]) -> str:
    checks = [
        {
            "fleet": section.fleet,
            "check": check.topic,
            "status": check.status,
            "message": plain(check.message, 2000),
            "cure": plain(check.hint, 2000) or None,
        }
        for section in sections
        for check in section.checks
    ]
    return json.dumps({"checks": checks, "exit_code": exit_code(sections)}, indent=2)


def report_text(sections: Sequence[Section]) -> str:
    lines: list[Text] = []
    for section in sections:
        lines.append(Text(plain(section.title)))
        for check in section.checks:
            lines += _lines(check)
        lines.append(Text())
    counts = Counter(check.status for section in sections for check in section.checks)
    totals = (f"{counts[status]} {word}" for status, word in _COUNTED_AS.items() if counts[status])
    lines.append(Text(f"{', '.join(totals)}. Nothing was changed."))
    return render(lines)


def _lines(check: Check) -> list[Text]:
    lead = f"  {_MARKS.get(check.status, check.status):4}  {check.topic:12} "
    preface = "not checked: " if check.status is Status.UNCHECKED else ""
    line = Text(wrap_prose(preface + check.message, lead))
    line.stylize(_STYLES.get(check.status, "none"), 2, 6)
    hint = wrap_prose(check.hint, "hint: ".rjust(len(lead)))
    return [line, Text(hint)] if check.hint else [line]

"""What one check found, and how all of them are shown."""

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from rich.text import Text

from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import plain
from fleetwatch.reports.terminal.layout import painted, wrapped


class Status(StrEnum):
    OK = "ok"
    NOTE = "note"
    UNCHECKED = "unchecked"
    WARN = "warn"
    FAIL = "fail"


@dataclass(frozen=True, slots=True)
class Check:
    topic: str
    status: Status
    message: str
    cure: str = ""
    code: ExitCode = ExitCode.ATTENTION  # if it fails


@dataclass(frozen=True, slots=True)
class Section:
    title: str
    checks: Sequence[Check]
    fleet: str | None = None


_STYLES = {Status.OK: "green", Status.WARN: "yellow", Status.FAIL: "red"}
_MARKS = {Status.UNCHECKED: "?", Status.FAIL: "FAIL"}
_COUNTED = {
    Status.OK: "ok",
    Status.UNCHECKED: "not checked",
    Status.WARN: "warn",
    Status.FAIL: "failed",
}
_FIRST_TO_LAST = (ExitCode.USAGE, ExitCode.UNREACHABLE, ExitCode.ATTENTION)


def exit_code(sections: Sequence[Section]) -> ExitCode:
    codes = {each.code for it in sections for each in it.checks if each.status is Status.FAIL}
    return next((code for code in _FIRST_TO_LAST if code in codes), ExitCode.OK)


def cause_and_cure(message: str, otherwise: str) -> tuple[str, str]:
    """Most of our messages end in their own cure, after a semicolon."""
    cause, _, cure = message.rpartition("; ")
    return (cause, cure) if cause else (message, otherwise)


def document(sections: Sequence[Section]) -> str:
    checks = [
        {
            "fleet": section.fleet,
            "check": each.topic,
            "status": each.status,
            "message": plain(each.message, 2000),
            "cure": plain(each.cure, 2000) or None,
        }
        for section in sections
        for each in section.checks
    ]
    return json.dumps({"checks": checks, "exit_code": exit_code(sections)}, indent=2)


def text(sections: Sequence[Section]) -> str:
    lines: list[Text] = []
    for section in sections:
        lines.append(Text(plain(section.title)))
        for check in section.checks:
            lines += _lines(check)
        lines.append(Text())
    statuses = Counter(each.status for section in sections for each in section.checks)
    tally = ", ".join(f"{statuses[each]} {it}" for each, it in _COUNTED.items() if statuses[each])
    lines.append(Text(f"{tally}. Nothing was changed."))
    return painted(lines)


def _lines(check: Check) -> list[Text]:
    lead = f"  {_MARKS.get(check.status, check.status):4}  {check.topic:12} "
    preface = "not checked: " * (check.status is Status.UNCHECKED)
    line = Text(wrapped(preface + check.message, lead))
    line.stylize(_STYLES.get(check.status, "none"), 2, 6)
    cure = wrapped(check.cure, "cure: ".rjust(len(lead)))
    return [line, Text(cure)] if check.cure else [line]

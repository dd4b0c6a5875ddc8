"""The report of `doctor`, for a person and as JSON."""

import json
from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from fleetwatch.model.text import plain
from fleetwatch.reports.terminal.layout import painted, wrapped
from fleetwatch.services.doctor.checks import Check, Section, Status, exit_code

_STYLES = {Status.OK: "green", Status.WARN: "yellow", Status.FAIL: "red"}
_MARKS = {Status.UNCHECKED: "?", Status.FAIL: "FAIL"}
_COUNTED_AS = {
    Status.OK: "ok",
    Status.UNCHECKED: "not checked",
    Status.WARN: "warn",
    Status.FAIL: "failed",
}


def as_json(sections: Sequence[Section]) -> str:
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


def as_text(sections: Sequence[Section]) -> str:
    lines: list[Text] = []
    for section in sections:
        lines.append(Text(plain(section.title)))
        for check in section.checks:
            lines += _lines(check)
        lines.append(Text())
    counts = Counter(check.status for section in sections for check in section.checks)
    totals = (f"{counts[status]} {word}" for status, word in _COUNTED_AS.items() if counts[status])
    lines.append(Text(f"{', '.join(totals)}. Nothing was changed."))
    return painted(lines)


def _lines(check: Check) -> list[Text]:
    lead = f"  {_MARKS.get(check.status, check.status):4}  {check.topic:12} "
    preface = "not checked: " if check.status is Status.UNCHECKED else ""
    line = Text(wrapped(preface + check.message, lead))
    line.stylize(_STYLES.get(check.status, "none"), 2, 6)
    hint = wrapped(check.hint, "cure: ".rjust(len(lead)))
    return [line, Text(hint)] if check.hint else [line]

"""What one check found, and the exit code of them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.exit_code import ExitCode, worst


class Status(StrEnum):
    OK = "ok"
    NOTE = "note"
    UNCHECKED = "unchecked"
    WARN = "warn"
    FAIL = "fail"


@dataclass(frozen=True, slots=True)
class Check:
    """One line of the report."""

    topic: str
    status: Status
    message: str
    hint: str = ""
    code: ExitCode = ExitCode.ATTENTION  # if it fails


@dataclass(frozen=True, slots=True)
class Section:
    """The checks of one fleet, or of this host."""

    title: str
    checks: Sequence[Check]
    fleet: str | None = None


def exit_code(sections: Sequence[Section]) -> ExitCode:
    checks = (check for section in sections for check in section.checks)
    return worst(check.code for check in checks if check.status is Status.FAIL)


def cause_and_hint(message: str, fallback_hint: str) -> tuple[str, str]:
    """For a message that has no field for its hint. Most end in one, after a semicolon."""
    cause, _, hint = message.rpartition("; ")
    return (cause, hint) if cause else (message, fallback_hint)

"""Formats log records, ours and libraries', for a terminal or for the journal."""

import logging
import syslog

from structlog.processors import format_exc_info
from structlog.stdlib import ExtraAdder, ProcessorFormatter
from structlog.typing import EventDict

from fleetwatch.util import systemd
from fleetwatch.util.redaction import redact

_BOUND_FIELDS = ("fleet", "machine")
_PRIORITIES = {
    "debug": syslog.LOG_DEBUG,
    "info": syslog.LOG_INFO,
    "warning": syslog.LOG_WARNING,
    "error": syslog.LOG_ERR,
    "critical": syslog.LOG_CRIT,
}


def formatter(*, for_journal: bool) -> logging.Formatter:
    render = _for_journal if for_journal else _for_terminal
    return ProcessorFormatter(
        processors=[ExtraAdder(_BOUND_FIELDS), format_exc_info, _make_safe, render]
    )


def _make_safe(_: object, __: str, fields: EventDict) -> EventDict:
    """Sanitize tracebacks and libraries' messages. Our own are sanitized where they are built."""
    if (source := fields["_record"].name) != "fleetwatch":
        fields["event"] = _safe(f"{source}: {fields['event']}")
    if "exception" in fields:
        fields["exception"] = _safe(fields["exception"])
    return fields


def _safe(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else "?" for char in redact(text))


def _for_terminal(_: object, __: str, fields: EventDict) -> str:
    not_in_message = [
        key for key in _BOUND_FIELDS if f"{key} {fields.get(key)}:" not in fields["event"]
    ]
    return f"fleetwatch: {_text(fields, not_in_message)}"


def _for_journal(_: object, level: str, fields: EventDict) -> str:
    """Always append the fleet and machine, so that one search finds all of their lines."""
    return systemd.with_priority(
        _PRIORITIES.get(level, syslog.LOG_ERR), _text(fields, [*_BOUND_FIELDS])
    )


def _text(fields: EventDict, keys: list[str]) -> str:
    names = " ".join(f"{key}={_safe(fields[key])}" for key in keys if fields.get(key))
    message = f"{fields['event']} [{names}]" if names else fields["event"]
    return f"{message}\n{fields['exception']}" if "exception" in fields else message

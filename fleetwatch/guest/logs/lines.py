"""Take off what dmesg, the journal and syslog put before a kernel message.

Any other prefix stays, so that a program which quotes the kernel is not taken for it.
"""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple

from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.rules import rule_for
from fleetwatch.util.text import plain

# PART lines.prefix

_PREFIX = re.compile(
    r"""
    \s*+
    (?: kern\ *:\w+\ *:\ *                                   # dmesg --decode
      | <[0-7]>                                              # dmesg --raw
      | [0-7],\d+,\d+,[^;\s]{1,40};                          # /dev/kmsg
      | (?: [\w./-]{1,80}: )??                               # grep's file name
        (?: (?: \w{2,5}\.?\ +\d\d?\ [\d:.]{8,15}             # syslog, and the journal's styles
              | \d{4}-\d\d-\d\d[T\ ][\d:.+Z-]{8,24}
              | \w{3}\ [\d-]{10}\ [\d:]{8}\ \S{1,6}
              | \d{10}\.\d{6}
              | \[\ *(?P<monotonic>\d{1,10}\.\d{6})\]
            )\s+ (?: [\w.-]{1,255}\s+ )?? (?: kern\.\w+\ )?  # the host
        )? kernel:\s+
    )?
    (?: \[\ *(?P<uptime>\d{1,10}\.\d{6})(?:\ *<[\d.\ ]+>)?\]
      | \[(?:\w{2,5}\.?\ +){2}\d\d?\ [\d:]{8}\ \d{4}\]       # dmesg --ctime
      | \[(?:\w{3}\ ?\d\d?\ \d\d:\d\d|\ *[+<][\d.\ ]+>?)\]   # dmesg --reltime, --show-delta
      | \d{4}-\d\d-\d\dT[\d:]{8},\d{6}[+-][\d:]{4,5}         # dmesg --time-format=iso
    )?
    (?: \ ?\[\ *[TC]\d+\] )?                                 # the calling thread
    \s*
    """,
    re.VERBOSE,
)


class LogLine(NamedTuple):
    message: str
    stamped: bool  # its prefix is one that only kernel logs have
    uptime: float | None


def split_prefix(line: str) -> LogLine:
    prefix = _PREFIX.match(line)
    assert prefix  # every part is optional
    uptime = prefix["uptime"] or prefix["monotonic"]
    return LogLine(line[prefix.end() :], bool(prefix[0].strip()), float(uptime) if uptime else None)


# PART lines.tally
# Many lines about one fault make one symptom.

LONGEST_LINE = 4096
_MOST_MILD, _MOST = 128, 256  # so a flood of mild faults leaves room for a grave one


@dataclass(slots=True)
class _Entry:
    first: Symptom
    count: int = 0


class SymptomCounter:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Entry] = {}

    def add(self, code: str, message: str, line: str, bus_id: str = "") -> None:
        if (code, bus_id) not in self._entries:
            if len(self._entries) >= (_MOST_MILD if is_mild(code) else _MOST):
                return
            evidence = {"line": plain(line)} | ({"bus_id": bus_id} if bus_id else {})
            self._entries[code, bus_id] = _Entry(Symptom(code, message, evidence))
        self._entries[code, bus_id].count += 1

    def has(self, code: str, bus_id: str) -> bool:
        return (code, bus_id) in self._entries

    def withdraw(self, code: str, bus_id: str) -> None:
        self._entries.pop((code, bus_id), None)

    def symptoms(self) -> list[Symptom]:
        return [
            replace(entry.first, evidence={**entry.first.evidence, "count": entry.count})
            for entry in self._entries.values()
        ]


def is_mild(code: str) -> bool:
    rule = rule_for(code)
    return rule is None or rule.verdict in (Verdict.WARN, Verdict.HEALTHY)

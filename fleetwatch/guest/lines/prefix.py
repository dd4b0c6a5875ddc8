"""Take off what dmesg, the journal and syslog put before a kernel message."""

import re
from typing import NamedTuple

_PREFIX = re.compile(
    r"""
    \s*+
    (?: kern\ *:\w+\ *:\ *                                   # dmesg --decode
      | <[0-7]>                                              # dmesg --raw
      | [0-7],\d+,\d+,[^;\s]{1,40};                          # /dev/kmsg
      | (?P<syslog>(?:(?!:\s).){0,120}?)(?<!\S)kernel:\s+    # no other program's tag comes first
    )?
    (?: \[\ *(?P<uptime>\d{1,10}\.\d{3,9})(?:\ *<[\d.\ ]+>)?\]
      | \[(?:\w{2,5}\.?\ +){2}\d\d?\ [\d:]{8}\ \d{4}\]       # dmesg --ctime
      | \[(?:\w{3}\ ?\d\d?\ \d\d:\d\d|\ *[+<][\d.\ ]+>?)\]   # dmesg --reltime, --show-delta
      | \d{4}-\d\d-\d\dT[\d:]{8},\d{6}[+-][\d:]{4,5}         # dmesg --time-format=iso
    )?
    (?: \ ?\[\ *[TC]\d+\] )?                                 # the calling thread
    \s*
    """,
    re.VERBOSE,
)
_MONOTONIC = re.compile(r"\[ *(\d{1,10}\.\d{6})\]")


class Line(NamedTuple):
    message: str
    stamped: bool  # its prefix is one that only kernel logs have
    uptime: float | None


def split(line: str) -> Line:
    prefix = _PREFIX.match(line)
    assert prefix  # every part is optional
    monotonic = _MONOTONIC.match(prefix["syslog"] or "")
    uptime = prefix["uptime"] or (monotonic and monotonic[1])
    return Line(line[prefix.end() :], bool(prefix[0].strip()), float(uptime) if uptime else None)

"""Take off what dmesg, the journal and syslog put before a kernel message.

Any other prefix stays, so that a program which quotes the kernel is not taken for it.
"""

import re
from typing import NamedTuple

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


class Line(NamedTuple):
    message: str
    stamped: bool  # its prefix is one that only kernel logs have
    uptime: float | None


def split(line: str) -> Line:
    prefix = _PREFIX.match(line)
    assert prefix  # every part is optional
    uptime = prefix["uptime"] or prefix["monotonic"]
    return Line(line[prefix.end() :], bool(prefix[0].strip()), float(uptime) if uptime else None)

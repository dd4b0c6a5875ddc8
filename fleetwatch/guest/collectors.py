"""For `inspect`: find the kernel's line inside what a log collector has made of it.

Collectors are too many to list. So any prefix is taken for one, unless it shows that a person or
another program is quoting the kernel. A probe reads the kernel's own log, with no collector.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from fleetwatch.guest.logs import kernel_faults, kernel_log
from fleetwatch.guest.logs.kernel_log import LogLine
from fleetwatch.guest.logs.symptoms import LONGEST_LINE

_LONGEST_PREFIX = 1000
_LONGEST_RECORD = 65536  # a JSON record can hold far more labels than message
# In lower case: the fields that hold a message, then those that hold a record with one.
_MESSAGE_KEYS = (
    *("message", "syslogmessage", "short_message", "@message", "msg", "_msg", "log", "line"),
    *("body", "textpayload", "content", "text", "_raw", "rawdata", "original", "stringvalue"),
    *("jsonpayload", "_source", "result", "event", "attributes", "fields", "record"),
)
_SENDER_KEYS = ("_TRANSPORT", "SYSLOG_IDENTIFIER", "ident", "appname", "ProcessName")

# The patterns are compiled at first use, since most files need none of them.
# What only a kernel's log has: its name, or the uptime or dmesg's date in brackets.
_KERNEL_MARK = (
    r"(?<![\w/-])kernel(?:\[0?\])?:\s|(?<![\w/-])kernel - - - |(?<![\w/-])kern: *\w+: "
    r"|\[ *\+?\d{1,10}\.\d{6}\]|\[\w{3} \w{3} +\d\d? [\d:]{8} \d{4}\]"
)
# What follows a prefix that was a collector's after all: the kernel's name, or a date.
_MORE_PREFIX = r"(?:[\w.-]{1,255} )?kernel: |(?:\[|1 )\d{4}-|\w{3} +\d\d? \d\d:"
_MARKS_TAIL = r"\s*(?:\[\d{4}-[\w:.+ -]{10,40}\]:?\s)?"  # Talos's time
_NVIDIA_START = r"NVRM: |(?:nvidia-nvswitch\d*: )?SXid "
_COLLECTORS = (
    r"kernel|dmesg|kmsg|klogd|r?syslog|journal|fluent|td-agent|vector|promtail|alloy|grafana|otel"
    r"|\w+beat|logstash|nxlog|splunk|datadog|telegraf|talos|node-problem|amazon-cloudwatch|mdsd"
)
_OTHER_SENDER = (
    rf"(?:^|\s)(?!(?:{_COLLECTORS})[\w-]*\[)[\w.@/-]+\[\d+\]: "
    r"|(?:^|\s)(?:user|daemon|auth|local\d) *: ?\w+ *: "
)
_PROSE = (
    r"(?i)(?:^|\s)(?:the|we|was|if|not?|last|like|saw|see|got|found|example|expected|e?grep|echo"
    r"|print|match(?:ed|ing)?|#|//)[\s:,(]"
)
# One of these may be a host, a zone or a level, so it takes two to make a sentence.
_SHORT_WORD = r"(?i)(?<!\S)(?:an?|i|is|it|in|on|of|for|and|or)[\s:,(]"
_ENDS_A_FIELD = (
    r"""(?:^|[\s:;,|\])>=]|(?:^|[,;\t])"|^[`']"""
    rf"""|(?<![a-z])(?i:{"|".join(_MESSAGE_KEYS)})(?:["']? ?:|=|"=>) ?["'])$"""
)
_QUOTES = "\"'`"


class Collected(NamedTuple):
    """A line of a saved log."""

    line: LogLine
    source: str  # the collector's prefix without its times; it tells machines apart


def unwrap(text: str) -> Collected:
    """Remove every prefix that dmesg, syslog or a collector added. A quotation keeps its own."""
    if record := _from_json(text[:_LONGEST_RECORD]):
        return record
    text = text[:LONGEST_LINE]
    line = kernel_log.split_prefix(text)
    if line.stamped and not re.match(_MORE_PREFIX, line.message):
        return Collected(line, "")
    if mark := re.search(_KERNEL_MARK, line.message[:_LONGEST_PREFIX]):
        if _is_collectors(prefix := line.message[: mark.start()]):
            return Collected(_from_mark(line.message, mark), _source(prefix))
    elif kernel_log.has_kernel_keyword(text):
        start = min(_message_starts(line.message[: 2 * _LONGEST_PREFIX]), default=0)
        if start and _is_collectors(prefix := line.message[:start]):
            message = line.message[start:].rstrip(_QUOTES)
            return Collected(LogLine(message, True, None), _source(prefix))
    return Collected(line, "")


def without_prefix(line: str, start: re.Pattern[str]) -> str:
    """The line from `start` on, if what comes before that is a collector's prefix."""
    found = start.search(line, 0, _LONGEST_PREFIX)
    return line[found.start() :] if found and _is_collectors(line[: found.start()]) else line


def _from_mark(text: str, mark: re.Match[str]) -> LogLine:
    rest = text[mark.start() :]
    if not mark[0].startswith("["):
        rest = re.sub(f"^{_MARKS_TAIL}", "", text[mark.end() :])
    line = kernel_log.split_prefix(rest.rstrip(_QUOTES))
    return line._replace(stamped=True)


def _message_starts(text: str) -> Iterator[int]:
    faults = kernel_faults.candidates(text)
    for pattern in (_NVIDIA_START, kernel_faults.RECOVERED, *(fault.pattern for fault in faults)):
        if found := re.search(rf"(?<![\w/.-])(?:{pattern})", text):
            yield found.start()


def _is_collectors(prefix: str) -> bool:
    is_prose = re.search(_PROSE, prefix) or len(re.findall(_SHORT_WORD, prefix)) > 1
    is_quotation = is_prose or re.search(_OTHER_SENDER, prefix)
    return not is_quotation and bool(re.search(_ENDS_A_FIELD, prefix))


def _source(prefix: str) -> str:
    return re.sub(r"\d{4}-\d\d-\d\d|(?:\w{3} +\d\d? )?\d\d:\d\d:[\d.,]+|\d{9,}|^\d+:", "", prefix)


def _from_json(text: str) -> Collected | None:
    """A line such as those of `journalctl -o json`, Fluent Bit or CloudWatch."""
    record, sender = None, "kernel"
    if text.lstrip().startswith("{"):
        with suppress(ValueError, RecursionError):
            record = json.loads(text.rstrip(", "))
    is_named = False
    while isinstance(record, dict):
        if key := next((key for key in _SENDER_KEYS if key in record), None):
            sender, is_named = record[key], True
        fields = {key.lower(): value for key, value in record.items()}
        record = next((fields[key] for key in _MESSAGE_KEYS if key in fields), None)
    if not isinstance(record, str):
        return None
    if sender != "kernel":
        return Collected(LogLine(text[:LONGEST_LINE], False, None), "")
    line, source = unwrap(record.strip())
    return Collected(line._replace(stamped=line.stamped or is_named), source)

"""CUDA's errors in a job's log. An Xid counts only in the kernel's own log."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from fleetwatch.config.values import parse_host
from fleetwatch.guest.logs.lines import SymptomCounter
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Machine

# PART lines.job

# Code, what was seen, and how CUDA's runtime, its driver API and the frameworks spell it.
_ERRORS = (
    (
        "job.ecc",
        "an uncorrectable ECC error",
        ("ncorrectable ECC error encountered", "_ERROR_ECC_UNCORRECTABLE", "ErrorECCUncorrectable"),
    ),
    (
        "job.nvlink",
        "an uncorrectable NVLink error",
        ("uncorrectable NVLink error", "_ERROR_NVLINK_UNCORRECTABLE"),
    ),
    (
        "job.no_gpu",
        "a GPU that it could not use",
        ("CUDA-capable device", "_ERROR_NO_DEVICE", "system not yet initialized"),
    ),
    (
        "job.launch_failed",
        "a kernel launch that failed",
        ("unspecified launch failure", "_ERROR_LAUNCH_FAILED"),
    ),
    (
        "job.out_of_memory",
        "a full GPU memory",
        ("CUDA out of memory", "error: out of memory", "_ERROR_OUT_OF_MEMORY", "OOM when alloc"),
    ),
    (
        "job.illegal_address",
        "an illegal memory access",
        ("an illegal memory access", "_ERROR_ILLEGAL_ADDRESS", "error: misaligned address"),
    ),
    ("job.assert", "its own failed assertion", ("device-side assert triggered",)),
)
_BY_SPELLING = {word: (code, seen) for code, seen, words in _ERRORS for word in words}

KEYWORDS = tuple(_BY_SPELLING)  # none has a character that is special to grep
PREFILTER = "|".join(KEYWORDS)
_KEYWORD = re.compile(PREFILTER)

_CONTEXT = 200
# A traceback shows source lines, and a script may echo its settings and commands.
_SOURCE = re.compile(r"\s*(?:(?:if|elif|case|assert|except|raise|e?grep)\b|#\s|//|\++ )")
_AFTER_A_QUOTE = re.compile(r"""["'`]\w{0,5}$""")
_REPORTED = re.compile(
    r"""(?:fail\w{0,4}|error|exception|with|message|msg|\d)["':=(, ]{1,4}\w{0,5}$""", re.IGNORECASE
)
_DENIED = re.compile(r"\b(?:no|without|for|on|if) \w{0,5}$", re.IGNORECASE)


def symptoms(lines: Iterable[str]) -> list[Symptom]:
    log = JobLog()
    for line in lines:
        log.read(line)
    return log.symptoms()


class JobLog:
    def __init__(self) -> None:
        self._tally = SymptomCounter()

    def read(self, line: str) -> None:
        if not _KEYWORD.search(line) or _SOURCE.match(line):
            return
        counted = set()
        for keyword, (code, seen) in _BY_SPELLING.items():
            at = line.find(keyword)
            if at < 0 or code in counted or (code == "job.ecc" and _is_mention(line, at)):
                continue
            counted.add(code)
            # Progress bars can put megabytes before the error.
            excerpt = line[max(0, at - _CONTEXT) : at + _CONTEXT]
            self._tally.add(code, f"a job logged that CUDA met {seen}", excerpt)

    def symptoms(self) -> list[Symptom]:
        return self._tally.symptoms()


def _is_mention(line: str, at: int) -> bool:
    before = line[max(0, at - 40) : at]
    return bool(
        _DENIED.search(before) or (_AFTER_A_QUOTE.search(before) and not _REPORTED.search(before))
    )


# PART lines.relays
# Whether a line in a job's log is another machine's, or a quotation.
#
# A doubtful line counts as relayed: that only warns, while an own line can move a machine.

_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b)\[[0-9;]{0,20}[A-Za-z]")
_STAMP = re.compile(
    r"\s*\[?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} +\d\d? )?\d\d:\d\d:\d\d[\d.,:+Z-]*\]?:?\s+"
)
_LEVEL = re.compile(r"(?:- )?\[?(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)\]?:?\s+(?:- )?")
# Launchers put a host first, so a plain word after the time is a logger's name.
_LOGGER = re.compile(r"(?:[a-z_.]+:|\[[a-z_.]+\]:?)\s+")
_NAME = r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}"
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}"
_SYSLOG = re.compile(rf"({_NAME}) [\w.@/-]+\[\d+\]: +")
_KEY = (
    r"\b(?<!to )(?<!from )(?:[a-z]{1,12}_)?(?:ip|host|node|machine|instance|server|peer|vm)"
    r"(?:_?(?:name|id|ip|addr|address))?"
)
# In each of these, the one group is a host.
_AT_THE_START = [
    re.compile(pattern)
    for pattern in (
        rf"({_NAME}):\d+:\d+ \[\d+\] ",  # NCCL
        rf"(?:\[\d+,\d+\])?\[({_NAME}):\d+(?::\d+)*\]",  # Open MPI, UCX
        rf"(?:fatal: )?\[({_NAME})\]:? ",  # Ansible, Fabric
        rf"({_NAME}) +\| ",
        rf"(?:\[pod/|<)({_NAME})[/>]",  # kubectl, and the like
        _SYSLOG.pattern,
        rf"(?:\w+@)?({_NAME}(?:\[\d+[,-][\d,-]+\])?)(?: \(\d+\))?"  # pdsh, clush
        r":(?:\s|(?=[A-Z][a-z]+Error))",
    )
]
_ANYWHERE = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""{_KEY}\\?["']? ?(?:=|: ?(?=\\?["']))\\?["']?({_NAME})(?![\w-])""",
        rf"{_KEY} *: +(?=[a-z]*[\d.-])({_NAME})(?![\w-])",
        rf"\b(?:on|from) (?:host|node|machine) (?=[a-z]*[\d.:,)-])({_NAME})(?![\w-])",
        r"\b(?:on|from|peer) (?!(?:gpu|device)-?\d\b)(?-i:([a-z][a-z0-9-]*(?:\d|-[a-z])))[ :,)]",
        rf"\b(?:srun|slurmstepd): error: ({_NAME}): task",
        rf"(?<![\w./-])({_ADDRESS}|ip(?:-\d{{1,3}}){{4}}|i-[0-9a-f]{{17}})(?![\w-]|\.\d)",
    )
]
# What stands where a host could, and is none: a level, a program, a local rank, a time.
_NO_HOST = re.compile(
    r"[A-Z][A-Za-z]*|(?:rank|default|local|cuda|python|step|epoch|pid)[\d.-]*"
    r"|.*\.(?:py|sh|c|cc|cpp|cu|cuh|h|hpp|rs|go|jl)|.*(?:Error|Exception)"
    r"|error|err|fatal|critical|warning|warn|info|debug|exception|message|msg|reason|stderr|stdout"
    rf"|null|none|(?!{_ADDRESS}$)[\d.-]+"
)
_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0")
# mpirun's and Horovod's, after whatever else they print; srun's; MPICH's.
_RANK_TAG = re.compile(r".{0,200}?<std(?:out|err)>|(?:P\d+ +)?\d{1,6}: |\[\d{1,6}\]")
_RETRY = re.compile(
    r"(?<![a-z])(?:(?:re-?tr(?:y|ies|ied|ying)|attempts?)(?-i:(?![a-z]))|requeue|resubmit)",
    re.IGNORECASE,
)
_EARLIER = re.compile(
    r"(?<![a-z])(?:(?:previous|prev|prior|earlier|last)[ _-]?"
    r"(?:run|try|attempt|error|failure|exception|job)"
    r"|previously|failed (?:earlier|before)|history\W{0,2}[:=])",
    re.IGNORECASE,
)
_QUOTED_LINE = re.compile(
    r"> |(?![^\s:]*\.(?:py|c|cc|cpp|cu|cuh|h|hpp|rs|go|jl):)"
    r"(?:[\w~./-]*(?:/|\.[a-z])[\w./-]*:\d+:(?!\d+ \[)|[\w~.-]*/[\w./-]*[a-z][\w.-]*:(?! \S)"
    r"|[^\s:]*\.(?:log|out|err|txt|jsonl?|[oe]\d+)(?:[.-]\w+)*(?::|-\d+-)|\d+:(?![\d ])"
    r"|\d+:\d{4}-)"
)

# For the guest's awk, which sees a line in lower case, less its time, torch's own rank and the
# error's class. It matches about every relayed line, so that a flood of those is thinned apart.
MAYBE_RELAYED = (
    "^ *([^ ]*:|[[(<>]|[^ ]+ +[|] )|[0-9][])]?: |[0-9][.][0-9]+[.][0-9]+[.][0-9]"
    "|ip[=-]|host|node|machine|instance|server|peer|retr|attempt|requeue|resubmit|prev|prior"
    "|[.]log:|earlier|before|history|<std|last|(on|from) [a-z][a-z-]*[0-9-]"
)


@dataclass(frozen=True, slots=True)
class MachineNames:
    """What one machine is called, in lower case."""

    all: frozenset[str]

    @classmethod
    def of(cls, machine: Machine) -> Self:
        names = {machine.name, machine.private_address or "", machine.public_address or ""}
        for name in tuple(names):
            with suppress(ValueError):
                names.add(parse_host(name).host)  # a static host may have a user and a port
        for name in tuple(names):
            is_address = re.fullmatch(_ADDRESS, name)
            names.add(f"ip-{name.replace('.', '-')}" if is_address else name.partition(".")[0])
        if machine.cloud == "ec2":
            names.add(machine.id)
        return cls(frozenset(name.lower() for name in names if name))

    def include(self, host: str) -> bool:
        host = host.lower().rstrip(".")
        return host in self.all or (host[:1].isalpha() and host.partition(".")[0] in self.all)

    def resemble(self, word: str) -> bool:
        """Whether it is one of them with other digits, as the names in one fleet often are."""
        shape = _shape(word)
        return word[0].isalpha() and "#" in shape and any(_shape(own) == shape for own in self.all)


def is_relayed(line: str, names: MachineNames, heading_host: str = "") -> bool:
    """`heading_host` is named by the heading of the report that holds the line."""
    body = _message(_COLOUR.sub("", line).strip(), names)
    hosts = [*filter(None, [heading_host]), *_hosts(body, names)]
    if any(not names.include(host) and host.lower() not in _THIS_MACHINE for host in hosts):
        return True
    if _QUOTED_LINE.match(body) or _EARLIER.search(body):
        return True
    if any(map(names.include, hosts)):
        return False
    return bool(_RANK_TAG.match(body) or _RETRY.search(body))


def _message(line: str, names: MachineNames) -> str:
    """Less what this machine's logger put first, as it does before the lines that it relays."""
    if not (stamp := _STAMP.match(line)):
        return line
    line = line[stamp.end() :]
    if (syslog := _SYSLOG.match(line)) and names.include(syslog[1]):
        return _message(line[syslog.end() :], names)
    for prefix in (_LEVEL, _LOGGER, _LEVEL):
        if (found := prefix.match(line)) and not _QUOTED_LINE.match(line):
            line = line[found.end() :]
    return line


def _hosts(line: str, names: MachineNames) -> Iterator[str]:
    tag = _RANK_TAG.match(line)
    for start in {0, tag.end() + line.startswith(":", tag.end()) if tag else 0}:
        for pattern in _AT_THE_START:
            if (found := pattern.match(line[start:].lstrip())) and _is_host(found[1], names):
                yield found[1]
    for pattern in _ANYWHERE:
        yield from (host for host in pattern.findall(line) if _is_host(host, names))
    # A path says nothing of who wrote the line.
    words = re.findall(r"(?<![\w/.-])[a-z][a-z0-9-]*(?![\w/-])", line.lower())
    yield from filter(names.resemble, words)


def _is_host(word: str, names: MachineNames) -> bool:
    return names.include(word) or not _NO_HOST.fullmatch(word)


def _shape(name: str) -> str:
    return re.sub(r"\d+", "#", name)

"""Which machine wrote a line of a job's log.

Launchers such as mpirun and Ray merge several machines' errors into one log.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from fleetwatch.model.machine import Machine


_COLOUR = re.compile(r"(?:\x1b|\\u001b|\\x1b)\[[0-9;]{0,20}[A-Za-z]")
_STAMP = re.compile(
    r"\s*\[?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} +\d\d? )?\d\d:\d\d:\d\d[\d.,:+Z-]*\]?:?\s+"
)
_LEVEL = re.compile(r"(?:- )?\[?(?:DEBUG|INFO|WARN(?:ING)?|ERROR|CRITICAL|FATAL)\]?:?\s+(?:- )?")
# Launchers put a host first, so a plain word after the time is a logger's name.
_LOGGER = re.compile(r"(?:[a-z_.]+:|\[[a-z_.]+\]:?)\s+")
_HOST_NAME = r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}"
_ADDRESS = r"\d{1,3}(?:\.\d{1,3}){3}"
_SYSLOG = re.compile(rf"({_HOST_NAME}) [\w.@/-]+\[\d+\]: +")
_HOST_KEYWORD = (
    r"\b(?<!to )(?<!from )(?:[a-z]{1,12}_)?(?:ip|host|node|machine|instance|server|peer|vm)"
    r"(?:_?(?:name|id|ip|addr|address))?"
)
# In each of these, the one group is a host.
_HOST_AT_THE_START = [
    re.compile(pattern)
    for pattern in (
        rf"({_HOST_NAME}):\d+:\d+ \[\d+\] ",  # NCCL
        rf"(?:\[\d+,\d+\])?\[({_HOST_NAME}):\d+(?::\d+)*\]",  # Open MPI, UCX
        rf"(?:fatal: )?\[({_HOST_NAME})\]:? ",  # Ansible, Fabric
        rf"({_HOST_NAME}) +\| ",
        rf"(?:\[pod/|<)({_HOST_NAME})[/>]",  # kubectl, and the like
        _SYSLOG.pattern,
        rf"(?:\w+@)?({_HOST_NAME}(?:\[\d+[,-][\d,-]+\])?)(?: \(\d+\))?"  # pdsh, clush
        r":(?:\s|(?=[A-Z][a-z]+Error))",
    )
]
_HOST_ANYWHERE = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""{_HOST_KEYWORD}\\?["']? ?(?:=|: ?(?=\\?["']))\\?["']?({_HOST_NAME})(?![\w-])""",
        rf"{_HOST_KEYWORD} *: +(?=[a-z]*[\d.-])({_HOST_NAME})(?![\w-])",
        rf"\b(?:on|from) (?:host|node|machine) (?=[a-z]*[\d.:,)-])({_HOST_NAME})(?![\w-])",
        r"\b(?:on|from|peer) (?!(?:gpu|device)-?\d\b)(?-i:([a-z][a-z0-9-]*(?:\d|-[a-z])))[ :,)]",
        rf"\b(?:srun|slurmstepd): error: ({_HOST_NAME}): task",
        rf"(?<![\w./-])({_ADDRESS}|ip(?:-\d{{1,3}}){{4}}|i-[0-9a-f]{{17}})(?![\w-]|\.\d)",
    )
]
# Words that can be mistaken for a host name: a level, a program, a local rank, a time.
_NOT_A_HOST = re.compile(
    r"[A-Z][A-Za-z]*|(?:rank|default|local|cuda|python|step|epoch|pid)[\d.-]*"
    r"|.*\.(?:py|sh|c|cc|cpp|cu|cuh|h|hpp|rs|go|jl)|.*(?:Error|Exception)"
    r"|error|err|fatal|critical|warning|warn|info|debug|exception|message|msg|reason|stderr|stdout"
    rf"|null|none|(?!{_ADDRESS}$)[\d.-]+"
)
_THIS_MACHINE = ("localhost", "127.0.0.1", "0.0.0.0")
# Rank prefixes: that of mpirun and Horovod, which may follow other text, then srun's and MPICH's.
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

# A rough version of `is_relayed` for the guest's awk. Matching lines get a separate quota, so that
# a flood of them cannot hide the machine's own lines. It is matched against the line in lower case,
# without its time, torch's local rank prefix and the error's class.
MAYBE_RELAYED = (
    "^ *([^ ]*:|[[(<>]|[^ ]+ +[|] )|[0-9][])]?: |[0-9][.][0-9]+[.][0-9]+[.][0-9]"
    "|ip[=-]|host|node|machine|instance|server|peer|retr|attempt|requeue|resubmit|prev|prior"
    "|[.]log:|earlier|before|history|<std|last|(on|from) [a-z][a-z-]*[0-9-]"
)


@dataclass(frozen=True, slots=True)
class MachineNames:
    """All the names and addresses of one machine, in lower case."""

    all: frozenset[str]

    @classmethod
    def of(cls, machine: "Machine") -> Self:
        from fleetwatch.config.values import parse_host  # pydantic would slow `inspect`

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
        """Whether `word` matches a name apart from its digits, as names in one fleet often do."""
        shape = _shape(word)
        return word[0].isalpha() and "#" in shape and any(_shape(own) == shape for own in self.all)


def is_relayed(line: str, names: MachineNames, heading_host: str = "") -> bool:
    """Whether a line in a job's log is another machine's, or a quotation.

    A doubtful line counts as relayed, because a relayed line only warns, while the machine's own
    line can cause a move. `heading_host` is the host in the heading of the line's error report.
    """
    body = _without_own_prefix(_COLOUR.sub("", line).strip(), names)
    hosts = [*filter(None, [heading_host]), *_hosts_named(body, names)]
    if any(not names.include(host) and host.lower() not in _THIS_MACHINE for host in hosts):
        return True
    if _QUOTED_LINE.match(body) or _EARLIER.search(body):
        return True
    if any(map(names.include, hosts)):
        return False
    return bool(_RANK_TAG.match(body) or _RETRY.search(body))


def _without_own_prefix(line: str, names: MachineNames) -> str:
    """Remove the time, level and name that this machine's logger puts before every line."""
    if not (stamp := _STAMP.match(line)):
        return line
    line = line[stamp.end() :]
    if (syslog := _SYSLOG.match(line)) and names.include(syslog[1]):
        return _without_own_prefix(line[syslog.end() :], names)
    for prefix in (_LEVEL, _LOGGER, _LEVEL):
        if (found := prefix.match(line)) and not _QUOTED_LINE.match(line):
            line = line[found.end() :]
    return line


def _hosts_named(line: str, names: MachineNames) -> Iterator[str]:
    starts = [line]
    if tag := _RANK_TAG.match(line):
        starts.append(line[tag.end() :].removeprefix(":"))
    for start in starts:
        for pattern in _HOST_AT_THE_START:
            if (found := pattern.match(start.lstrip())) and _is_host(found[1], names):
                yield found[1]
    for pattern in _HOST_ANYWHERE:
        yield from (host for host in pattern.findall(line) if _is_host(host, names))
    # Skip words inside paths, since a path does not show who wrote the line.
    words = re.findall(r"(?<![\w/.-])[a-z][a-z0-9-]*(?![\w/-])", line.lower())
    yield from filter(names.resemble, words)


def _is_host(word: str, names: MachineNames) -> bool:
    return names.include(word) or not _NOT_A_HOST.fullmatch(word)


def _shape(name: str) -> str:
    return re.sub(r"\d+", "#", name)

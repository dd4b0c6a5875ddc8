"""The kinds of value that a config holds: durations, paths, URLs and hosts.

Each ValueError is a clause that follows the value in a message, with the cause and a hint.
"""

import ipaddress
import itertools
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PlainValidator,
    StrictStr,
    ValidationInfo,
)

from fleetwatch.util.text import decode, plain

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"
_HOST = re.compile(
    r"(?:(?P<user>[^@\s]+)@)?(?:\[(?P<bracketed>[\da-fA-F:.]+)\]|(?P<host>\w[\w.-]*))"
    r"(?::(?P<port>\d+))?",
    re.ASCII,
)


class Table(BaseModel):
    """A TOML table, validated and frozen. An unknown key is a mistake."""

    # most tables go unused
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def parse_duration(value: object) -> float:
    """Seconds in "30s" or "1h30m". A bare number is refused: its unit would be a guess."""
    if not isinstance(value, str) or not re.fullmatch(f"(?:{_DURATION_PART})+", value.strip()):
        raise ValueError('is not a duration; write a number and a unit, such as "30s", "5m", "2h"')
    parts = re.findall(_DURATION_PART, value)
    seconds: float = sum(float(number) * _UNIT_SECONDS[unit] for number, unit in parts)
    if not 0 < seconds < math.inf:
        raise ValueError("must be longer than zero")
    return seconds


@dataclass(frozen=True, slots=True)
class Endpoint:
    """A host as it was typed: `user@host:port`."""

    host: str
    port: int | None = None
    user: str | None = None


def parse_host(text: str) -> Endpoint:
    if text.count(":") > 1 and "[" not in text:
        user, at, address = text.rpartition("@")
        text = f"{user}{at}[{address}]"
    match = _HOST.fullmatch(text)
    port = int(match["port"]) if match and match["port"] else None
    if match is None or (port is not None and not 0 < port < 65536):
        raise ValueError('is not a host; write "host", "host:port" or "user@host:port"')
    return Endpoint(match["host"] or match["bracketed"], port, match["user"])


def _path(value: object, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError("must be a path in quotes")
    folder: Path = info.context["folder"] if info.context else Path.cwd()
    return folder / os.path.expanduser(value)


def _readable(path: Path) -> Path:
    try:
        path.open("rb").close()
    except OSError as error:
        raise ValueError(f"cannot be read ({path}: {error.strerror}); correct the path") from None
    return path


def _key(path: Path, info: ValidationInfo) -> Path:
    if info.context:
        info.context["check_key"](path)
    return path


def _network(value: object) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    try:
        return ipaddress.ip_network(value if isinstance(value, str) else "", strict=False)
    except ValueError:
        raise ValueError('is not a network; write one such as "10.1.0.0/16"') from None


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError('is not a URL; write one such as "https://example.com"')
    return text


def _filled(text: str) -> str:
    if "\0" in text:
        raise ValueError("holds a NUL character; remove it")
    if not text.strip():
        raise ValueError("is empty; give it a value, or remove it")
    return text.strip()


def _as_list(value: object) -> object:
    if value == []:
        raise ValueError("is empty; list at least one, or remove it")
    return [value] if isinstance(value, str) else value


def matching(pattern: str, message: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(message)
        return text

    return AfterValidator(check)


OneOrMore = BeforeValidator(_as_list)
Text = Annotated[StrictStr, AfterValidator(_filled)]
Host = Annotated[Text, AfterValidator(lambda text: parse_host(text) and text)]
Duration = Annotated[float, PlainValidator(parse_duration)]
LocalPath = Annotated[Path, PlainValidator(_path)]
ReadableFile = Annotated[LocalPath, AfterValidator(_readable)]
KeyFile = Annotated[ReadableFile, AfterValidator(_key)]
Network = Annotated[ipaddress.IPv4Network | ipaddress.IPv6Network, PlainValidator(_network)]
Url = Annotated[Text, AfterValidator(_url)]
BaseUrl = Annotated[Url, AfterValidator(lambda url: url.rstrip("/"))]


# Hosts as people write them: lists, ranges such as gpu[01-16], and host files.

MOST_HOSTS = 10_000

_TOO_MANY = f"names more than {MOST_HOSTS:,} hosts; check its ranges, or split it"
_NOT_A_RANGE = 'has brackets that hold no range; write one such as "gpu[01-16]" or "n[1-3,7]"'
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")  # a comma within brackets is part of the range
_RANGE = re.compile(r"\[([^\[\]:]*)\]")  # with a colon, it is an IPv6 address
_SPAN = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)
_MPI_SETTING = re.compile(r"\s[\w-]{1,32} ?= ?\S+")


def expand_hosts(text: str) -> list[str]:
    """Each host once, in the order written, with its user and port if it has them."""
    hosts: dict[str, None] = {}
    for item in _ITEM.findall(text):
        choices = [
            _numbers(part) if index % 2 else [part] for index, part in enumerate(_RANGE.split(item))
        ]
        if len(hosts) + math.prod(map(len, choices)) > MOST_HOSTS:
            raise ValueError(_TOO_MANY)
        hosts |= dict.fromkeys(_checked("".join(parts)) for parts in itertools.product(*choices))
    if not hosts:
        raise ValueError('names no host; write one such as "gpu1" or "gpu[01-16]"')
    return list(hosts)


def read_host_file(content: bytes) -> list[str]:
    """A host, range or comma list on each line. Comments and MPI's `slots=8` are ignored."""
    hosts: dict[str, None] = {}
    text = decode(content).replace("\ufeff", "")  # concatenated files may each have a BOM
    for number, line in enumerate(text.splitlines(), 1):
        words = " ".join(line.partition("#")[0].split())
        if entry := _MPI_SETTING.sub("", words):
            try:
                hosts |= dict.fromkeys(_expand_line(entry))
            except ValueError as error:
                raise ValueError(f'line {number}: "{plain(entry, 60)}" {error}') from None
        if len(hosts) > MOST_HOSTS:
            raise ValueError(_TOO_MANY)
    if not hosts:
        raise ValueError("names no host; put one on each line")
    return list(hosts)


def _expand_line(entry: str) -> list[str]:
    # a title or a table, whose words must not be taken for hosts
    if re.search(r"[^,] [^,]", entry):
        raise ValueError("is several words; put one host on each line, and # before a comment")
    return expand_hosts(entry)


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for span in ranges.split(","):
        if not (match := _SPAN.fullmatch(span.strip())):
            raise ValueError(_NOT_A_RANGE)
        first, last = match[1], match[2] or match[1]
        if int(first) > int(last):
            raise ValueError(f"has a range that runs backwards; write [{last}-{first}]")
        if str(int(last)).zfill(len(first)) != last:
            raise ValueError("pads a range unevenly; write [1-16] or [01-16]")
        if len(numbers) + int(last) - int(first) >= MOST_HOSTS:
            raise ValueError(_TOO_MANY)
        numbers += (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
    return numbers


def _checked(text: str) -> str:
    try:
        host = parse_host(text).host
        if ":" in host:
            ipaddress.IPv6Address(host)
    except ValueError:
        if "[" in text or "]" in text:
            raise ValueError(f'{_NOT_A_RANGE}, or an address such as "[::1]:22"') from None
        raise ValueError('is not a host; write "host", "host:port" or "user@host:port"') from None
    if host.isdecimal():  # the resolver would take 8 for 0.0.0.8
        raise ValueError('has a bare number for a host; put ranges in brackets, as in "n[1,2]"')
    return text


Hosts = Annotated[
    tuple[Annotated[Text, AfterValidator(lambda text: ",".join(expand_hosts(text)))], ...],
    OneOrMore,
    AfterValidator(lambda hosts: tuple(expand_hosts(",".join(hosts)))),
]

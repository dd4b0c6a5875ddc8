"""Hosts as people write them: lists, ranges such as gpu[01-16], and host files."""

import ipaddress
import itertools
import math
import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import AfterValidator

from fleetwatch.config.values import OneOrMore, Text, parse_host
from fleetwatch.util.text import decode, plain

MOST_HOSTS = 10_000  # in a fleet, a host file or a command
MOST_NAMED = 50_000  # with repeats, or in a whole config; it bounds the time to expand them
_LONGEST_HOST = 400  # characters, with the user and the port

_TOO_MANY = f"names more than {MOST_HOSTS:,} hosts; check its ranges, or split it"
_NOT_A_RANGE = 'has brackets that hold no range; write one such as "gpu[01-16]" or "n[1-3,7]"'
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")  # a comma within brackets is part of the range
_RANGE = re.compile(r"\[([^\[\]:]*)\]")  # with a colon, it is an IPv6 address
_SPAN = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)
_MPI_SETTING = re.compile(r"\s[\w-]{1,32} ?= ?\S+")


def names_too_many(texts: Iterable[str]) -> bool:
    """Whether these name more than `MOST_NAMED` hosts, with repeats. It expands no range."""
    total = 0
    for item in (item for text in texts for item in _ITEM.findall(text)):
        count = 1
        for match in _RANGE.finditer(item):
            spans = _SPAN.findall(match[1])
            size = sum(int(last or first) - int(first) + 1 for first, last in spans)
            count = min(count * max(size, 1), MOST_NAMED + 1)
        total += count
        if total > MOST_NAMED:
            return True
    return False


def expand_hosts(text: str) -> list[str]:
    """Each host once, in the order written, with its user and port if it has them."""
    if names_too_many([text]):
        raise ValueError(_TOO_MANY)
    hosts: dict[str, None] = {}
    for item in _ITEM.findall(text):
        if len(_RANGE.sub("0", item)) > _LONGEST_HOST:
            raise ValueError(f"has a host of over {_LONGEST_HOST} characters; correct it")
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
    lines: dict[str, int] = {}  # a scheduler's file repeats a host for each of its cores
    for number, line in enumerate(text.splitlines(), 1):
        words = " ".join(line.partition("#")[0].split())
        if entry := _MPI_SETTING.sub("", words):
            lines.setdefault(entry, number)
    if names_too_many(lines):
        raise ValueError(_TOO_MANY)
    for entry, number in lines.items():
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

"""Hosts as people write them: lists, ranges such as gpu[01-16], and host files.

Each ValueError is a clause that follows the text at fault, with the cause and the cure.
"""

import ipaddress
import itertools
import math
import re
from typing import Annotated

from pydantic import AfterValidator

from fleetwatch.config.values import OneOrMore, Text, parse_host
from fleetwatch.model.text import plain
from fleetwatch.util.decoding import decode

MOST_HOSTS = 10_000

_TOO_MANY = f"names more than {MOST_HOSTS:,} hosts; check its ranges, or split it"
_NOT_A_RANGE = 'has brackets that hold no range; write one such as "gpu[01-16]" or "n[1-3,7]"'
_ITEM = re.compile(r"(?:\[[^\[\]]*\]|[^,\s])+")  # a comma within brackets is part of the range
_RANGE = re.compile(r"\[([^\[\]:]*)\]")  # with a colon, it is an IPv6 address
_SPAN = re.compile(r"(\d{1,9})(?:-(\d{1,9}))?", re.ASCII)
_MPI_SETTING = re.compile(r"\s[\w-]{1,32} ?= ?\S+")


def expand(text: str) -> list[str]:
    """Each host once, in the order written, with its user and port if it has them."""
    hosts: dict[str, None] = {}
    for item in _ITEM.findall(text):
        choices = [
            _numbers(part) if index % 2 else [part] for index, part in enumerate(_RANGE.split(item))
        ]
        if len(hosts) + math.prod(map(len, choices)) > MOST_HOSTS:
            raise ValueError(_TOO_MANY)
        hosts |= dict.fromkeys(_checked("".join(each)) for each in itertools.product(*choices))
    if not hosts:
        raise ValueError('names no host; write one such as "gpu1" or "gpu[01-16]"')
    return list(hosts)


def read_host_file(content: bytes) -> list[str]:
    """A host, range or comma list on each line. Comments and MPI's `slots=8` are ignored."""
    hosts: dict[str, None] = {}
    text = decode(content).replace("\ufeff", "")  # files that were joined each bring a mark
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
    if re.search(r"[^,] [^,]", entry):  # a title, or a table: its words must not be dialled
        raise ValueError("is several words; put one host on each line, and # before a comment")
    return expand(entry)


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
        numbers += (str(each).zfill(len(first)) for each in range(int(first), int(last) + 1))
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
    tuple[Annotated[Text, AfterValidator(lambda text: ",".join(expand(text)))], ...],
    OneOrMore,
    AfterValidator(lambda hosts: tuple(expand(",".join(hosts)))),
]

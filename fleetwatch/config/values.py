"""The kinds of value that a config holds: durations, paths, URLs and addresses.

Each ValueError is a clause that follows the value in a message, with the cause and a hint.
"""

import ipaddress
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

_UNIT_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d+)?)\s*(ms|s|m|h|d)\s*"
_HOST = re.compile(
    r"(?:(?P<user>[^@\s]+)@)?(?:\[(?P<bracketed>[\da-fA-F:.]+)\]|(?P<host>\w[\w.-]*))"
    r"(?::(?P<port>\d{1,9}))?",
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

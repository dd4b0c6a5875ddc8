"""Where the page, the API and the metrics are served, and the token that they ask for."""

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import PlainValidator

from fleetwatch.config.source import ConfigError, read

TOKEN_VARIABLE = "FLEETWATCH_TOKEN"

_LISTEN = re.compile(
    r"(?:(?:\[(?P<bracketed>[\da-f:.]+)\]|(?P<host>[a-z\d][a-z\d.-]*))?:)?(?P<port>\d{1,5})",
    re.ASCII | re.IGNORECASE,
)
_TOKEN = re.compile(r"[!-~]{16,1024}")
_MAKE_ONE = "`openssl rand -hex 24` makes a good one"


@dataclass(frozen=True, slots=True)
class ListenAddress:
    """The value of `listen`."""

    host: str
    port: int  # 0: any that is free

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_listen(value: object) -> ListenAddress:
    """Parse "host:port". A port alone means loopback."""
    match = _LISTEN.fullmatch(str(value).strip()) if isinstance(value, str | int) else None
    host = (match["bracketed"] or match["host"] or "localhost").lower() if match else ""
    if match is None or int(match["port"]) > 65535 or not _is_host(host):
        raise ValueError('is not an address; write "host:port", such as "127.0.0.1:9713"')
    return ListenAddress("127.0.0.1" if host == "localhost" else host, int(match["port"]))


def is_loopback(host: str) -> bool:
    """True for a loopback address or "localhost". DNS could point any other name anywhere."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def token_for(listen: str, token_file: Path | None) -> str | None:
    """The token, or None if none is set and `listen` is on loopback.

    Only the daemon calls this, so that `hold` works in a shell without the service's variables.
    """
    if token_file:
        source, token = f"the token in {token_file}", read(token_file).strip()
    else:
        source, token = TOKEN_VARIABLE, os.environ.get(TOKEN_VARIABLE, "").strip()
    if not (token or token_file):
        if is_loopback(parse_listen(listen).host):
            return None
        raise ConfigError(
            f'listen = "{listen}" is not on loopback, so it needs a token. Set token_file or '
            f"{TOKEN_VARIABLE} ({_MAKE_ONE}), or listen on 127.0.0.1."
        )
    if not _TOKEN.fullmatch(token):
        raise ConfigError(
            f"{source} must be one word of 16 to 1,024 ASCII characters; {_MAKE_ONE}."
        )
    return token


def _is_host(host: str) -> bool:
    if not re.fullmatch(r"[\d.]+|.*:.*", host):
        return all(0 < len(label) < 64 for label in host.split("."))
    try:
        return bool(ipaddress.ip_address(host))
    except ValueError:
        return False


Listen = Annotated[str, PlainValidator(lambda value: str(parse_listen(value)))]

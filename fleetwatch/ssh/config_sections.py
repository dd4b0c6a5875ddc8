"""Tell which hosts ~/.ssh/config treats alike, so that `ssh -G` is run once for all of them.

Running it for every host would double the cost of a first connection.
"""

import re
from collections.abc import Hashable
from fnmatch import fnmatchcase

_LINE = re.compile(r"^\s*([^#\s=]+)[ \t=]*(.*)", re.MULTILINE)
_PLAIN_HOST = re.compile(r"\w[\w.-]*", re.ASCII)
_PLAIN_PATTERN = re.compile(r"!?[\w.:*?-]+", re.ASCII)
# `ssh -G` leaves the tokens in these as typed, or fleetwatch does not use them.
_KEEPS_TOKENS = ("proxycommand", "identityfile", "certificatefile", "controlpath")


def group_of(host: str, config: str) -> Hashable | None:
    """Equal for hosts that get the same options. None if the host's may be its own."""
    if not _PLAIN_HOST.fullmatch(host):
        return None
    matched: list[str] = []
    may_apply = True
    for word, value in _LINE.findall(config):
        keyword = word.lower()
        if not keyword.isalnum() or keyword in ("match", "include"):
            return None
        if keyword == "host":
            patterns = value.split()
            if not all(map(_PLAIN_PATTERN.fullmatch, patterns)):
                return None
            found = [pattern for pattern in patterns if fnmatchcase(host, pattern.lstrip("!"))]
            matched += found
            may_apply = bool(found)
        elif may_apply and _depends_on_host(keyword, value):
            return None
    return config, tuple(matched)


def _depends_on_host(keyword: str, value: str) -> bool:
    if keyword in ("hostname", "canonicalizehostname"):
        return True
    return "%" in value and keyword not in _KEEPS_TOKENS

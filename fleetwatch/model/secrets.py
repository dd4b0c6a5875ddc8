"""Keep secrets out of text that is about to be logged."""

import os
import re

_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSW|WEBHOOK|_KEY$", re.IGNORECASE)
_SHORTEST = 8  # blanking a dummy such as "test" would only garble the text
_SHAPES = re.compile(
    r"(?i:(?<=Bearer )|(?<=Authorization: Basic ))[\w.~+/=-]{8,}"
    r"|(?<![\w-])eyJ[\w-]+\.[\w.-]+"  # a JSON web token
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----(?s:.*?)(?:-----END [A-Z ]*-----|\Z)"
)
# A guest's secrets are not in our environment, so only their labels give them away.
_LABELLED = re.compile(
    r"""((?:secret|token|passw(?:or)?d|(?:_|api|account|access)key)(?:=|["']: ?))"""
    r"""(?:"[^"\n]*"|'[^'\n]*'|[^\s;]+)""",
    re.IGNORECASE,
)
_URL = re.compile(r"\b([a-z][a-z0-9+.-]{0,20}://)(?:[^\s/]*@)?([^\s/?#'\"]*)([^\s'\"]*)", re.I)


def redact(text: str) -> str:
    known = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    for value in sorted(known, key=len, reverse=True):  # one may hold another
        if len(value) >= _SHORTEST:
            text = text.replace(value, "***")
    return _LABELLED.sub(r"\1***", _SHAPES.sub("***", _URL.sub(_host_only, text)))


def _host_only(url: re.Match[str]) -> str:
    """A webhook's secret is its path."""
    scheme, host, rest = url.groups()
    if ":" in host and "@" in rest:
        return f"{scheme}***"  # no host, perhaps, but the start of a password with a slash in it
    return f"{scheme}{host}{'/***' if rest else ''}"

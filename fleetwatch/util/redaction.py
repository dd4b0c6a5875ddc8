"""Keep secrets out of text that will be logged, stored or sent."""

import html
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from urllib.parse import quote, quote_plus

_Span = tuple[int, int]

_SECRET_VARIABLE = re.compile(r"SECRET|TOKEN|PASSW|WEBHOOK|_KEY$|^AWS_ACCESS_KEY_ID$", re.I)
_SHORTEST_SECRET = 8  # blanking a dummy such as "test" would only garble the text
_REMEMBERED = 256  # bounded, since tokens are renewed for ever

# For secrets that we do not know, such as a guest's, and for known ones that are quoted in part.
# Group 1 is hidden. The text may be hostile, so each pattern must run in linear time.
_PATTERNS = tuple(
    re.compile(pattern)
    for pattern in (
        r"(eyJ[\w.-]{8,})",  # a JSON web token
        r"(?<![\w-])(eyJ[\w-]+\.[\w.-]+)",  # a very short one
        r"\b((?:AKIA|ASIA)[A-Z\d]{8,})",  # an AWS key id
        r"(?s)(-----BEGIN [A-Z ]*PRIVATE KEY-----.*?(?:-----END [A-Z ]*-----|\Z))",
        r"""\?(\w[^\s"'<]*)""",  # a query, but not a shell's `$?` or `??.log`
        # A header, as a client would send it, and as a server may quote it.
        r"(?i)(?:(?<=Bearer )|(?<=Authorization: Basic ))([\w.~+/=-]{8,})",
        r"""\b(?:Bearer|(?i:authorization)\W{1,4}Basic)(?: |%20)([^\s"'&,<]{3,})""",
        r"""\b(?:Credential|Signature)=([^\s"'&,<]{3,})""",
        # A field of a cloud's sign-in.
        r"(?i)\b(?:client_secret|client_assertion|password|access_token|x-amz-security-token)"
        r"""["']?[=:] ?["']?([^\s"'&,<]{3,})""",
        # A variable or a JSON key that is named like a secret.
        r"""(?i)(?:secret|token|passw(?:or)?d|(?:_|api|account|access)key)(?:=|["']: ?)"""
        r"""("[^"\n]*"|'[^'\n]*'|[^\s;]+)""",
    )
)
_URL = re.compile(r"""://(?:(?P<login>[^\s/]*)@)?(?P<host>[^\s/?#'"]*)[/?#]?(?P<path>[^\s'"]*)""")

# The clouds' errors link to their help pages, and the path is what a person needs.
_HELP_HOSTS = {
    "aka.ms",
    "aws.amazon.com",
    "docs.aws.amazon.com",
    "docs.microsoft.com",
    "learn.microsoft.com",
}

_remembered: deque[str] = deque(maxlen=_REMEMBERED)


def remember_secrets(*secrets: str | None) -> None:
    """Register credentials that are not in the environment: from a file, a role or a sign-in."""
    _remembered.extend(secret for secret in secrets if secret and secret not in _remembered)


def known_secrets() -> frozenset[str]:
    """This process's secrets: those in its environment, and those given to `remember_secrets`."""
    variables = (os.environ[name] for name in os.environ if _SECRET_VARIABLE.search(name))
    return frozenset((*_remembered, *variables))


def redact(text: str) -> str:
    """Replace this process's secrets, and whatever looks like a secret, with `***`."""
    return redact_with(known_secrets(), text)


def redact_with(secrets: Iterable[str], text: str) -> str:
    """Like `redact`, but pure."""
    # Find every secret before replacing any, or hiding one could remove the label that identifies
    # another.
    spans = [
        *_occurrences(secrets, text),
        *_url_parts(text),
        *(match.span(1) for pattern in _PATTERNS for match in pattern.finditer(text)),
    ]
    pieces: list[str] = []
    position = 0
    for start, end in sorted(spans):
        if start > position or not pieces:
            pieces += text[position:start], "***"
        position = max(position, end)
    return "".join(pieces) + text[position:]


def _occurrences(secrets: Iterable[str], text: str) -> Iterator[_Span]:
    for secret in secrets:
        if len(secret) < _SHORTEST_SECRET:
            continue
        for spelling in _spellings(secret):
            end = 0
            while (start := text.find(spelling, end)) >= 0:
                end = start + len(spelling)
                yield start, end


@lru_cache(maxsize=2 * _REMEMBERED)
def _spellings(secret: str) -> set[str]:
    """A server or a proxy may quote our request back at us, escaped."""
    raw = secret.encode(errors="surrogateescape")
    return {secret, quote(raw), quote_plus(raw), html.escape(secret), json.dumps(secret)[1:-1]}


def _url_parts(text: str) -> Iterator[_Span]:
    """The parts of each URL to hide: all but the scheme and host. A webhook's path is a secret."""
    for url in _URL.finditer(text):
        if url["login"]:
            yield url.span("login")
        if ":" in url["host"] and "@" in url["path"]:
            # What looks like a host may be a user name and the start of a password with a slash in
            # it.
            yield url.start("host"), url.end()
        elif url["path"] and url["host"] not in _HELP_HOSTS:
            yield url.span("path")

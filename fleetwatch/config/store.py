"""The settings for a shared store. Its URL may hold a password, so nothing here repeats it."""

import re
from typing import Annotated
from urllib.parse import unquote

from pydantic import AfterValidator, PlainValidator, ValidationError

from fleetwatch.config.values import Duration

_HOST = r"(?:\[[\da-fA-F:.]+\]|[\w.%-]*)(?::\d{1,5})?"
# Strict, since libpq would take the pieces of an unescaped password for hosts, and print them.
_URL = re.compile(
    r"postgres(?:ql)?://(?:[^:@/?\s]*(?::(?P<password>[^@/\s]*))?@)?"
    rf"(?P<place>{_HOST}(?:,{_HOST})*(?:/[^@/?\s]*)?)"
    r"(?:\?(?P<options>\w+=[^@&=\s]*(?:&\w+=[^@&=\s]*)*))?"
)
_BAD_ESCAPE = re.compile(r"%(?![\da-fA-F]{2})|%00|\0")
_LEASES = (1, 600)


def without_password(url: str) -> str:
    """The URL with only its hosts and its database."""
    return f"postgresql://{_parts(url)['place']}"


def passwords_in(url: str) -> list[str]:
    """Each password in the URL, both as written and percent-decoded."""
    parts = _parts(url)
    written = [parts["password"], *re.findall(r"password=([^&]*)", parts["options"] or "")]
    return [form for password in written if password for form in (password, unquote(password))]


def _parts(url: str) -> re.Match[str]:
    parts = _URL.fullmatch(url)
    assert parts
    return parts


def _url(value: object) -> str:
    text = value.strip() if isinstance(value, str) else ""
    if _URL.fullmatch(text) and not _BAD_ESCAPE.search(text):
        return text
    problem = ValueError(
        'is not a PostgreSQL URL; write one such as "postgresql://user@host:5432/database", or '
        "remove it to use SQLite. In a user or a password, write @ / % and a space as "
        "%40 %2F %25 %20"
    )
    # A plain ValueError would have the message quote the value.
    raise ValidationError.from_exception_data(
        "store", [{"type": "value_error", "input": None, "ctx": {"error": problem}}]
    )


def _lease(seconds: float) -> float:
    if not _LEASES[0] <= seconds <= _LEASES[1]:
        raise ValueError('must be from "1s" to "10m"')
    return seconds


StoreUrl = Annotated[str, PlainValidator(_url)]
LeaseLength = Annotated[Duration, AfterValidator(_lease)]

"""Keep secrets out of text that is about to be logged."""

import os
import re

_SECRET_NAME = re.compile(r"SECRET|TOKEN|PASSW|WEBHOOK|_KEY$", re.IGNORECASE)
_SHORTEST = 8  # blanking a dummy such as "test" would only garble the text
_SHAPES = re.compile(
    r"(?<=Bearer )[\w.~+/=-]{8,}"
    r"|eyJ[\w-]+\.[\w.-]+"  # a JSON web token
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*"
)
_URL = re.compile(r"\b([a-z][a-z0-9+.-]{0,20}://)(?:[^\s/]*@)?([^\s/?#'\"]*)([^\s'\"]*)", re.I)


def redact(text: str) -> str:
    """A URL keeps only its host, since a webhook's secret is its path."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    text = _URL.sub(lambda url: f"{url[1]}{url[2]}{'/***' if url[3] else ''}", text)
    return _SHAPES.sub("***", text)

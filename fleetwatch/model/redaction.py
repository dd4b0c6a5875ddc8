"""Keeps secrets out of messages, even when a server or a proxy quotes our request back at us."""

import html
import json
import os
import re
from collections import deque
from urllib.parse import quote, quote_plus

_VARIABLES = (
    "AZURE_CLIENT_SECRET",
    "AZURE_CLIENT_CERTIFICATE_PASSWORD",
    "AZURE_PASSWORD",
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
)
_SHORTEST_SECRET = 8  # blanking a dummy such as "test" would only garble the message
_LONGEST_TEXT = 8000
# For secrets that we never see, and for those that an echo has cut short.
_SHAPES = re.compile(
    r"""
      (?P<label>
          \b(?:Bearer|(?i:authorization)\W{1,4}Basic)(?:\ |%20)
        | \b(?:Credential|Signature)=
        | \b(?i:client_secret|client_assertion|password|access_token|x-amz-security-token)
          ["']?[=:]\ ?["']?
      )[^\s"'&,<]{3,}
    | eyJ[\w.-]{8,}                 # a JSON web token
    | \b(?:AKIA|ASIA)[A-Z\d]{8,}    # an AWS key id
    | (?<=://)[^/\s]+(?=@)          # the login in a URL
    | (?<=\?)[^\s"'<]+              # its query
    """,
    re.VERBOSE,
)

_in_use: deque[str] = deque(maxlen=256)  # bounded, since tokens are renewed for ever


def keep_secret(*secrets: str | None) -> None:
    """Note credentials that came from elsewhere than a variable: a file, a role, a sign-in."""
    _in_use.extend(each for each in secrets if each and each not in _in_use)


def redacted(text: str) -> str:
    secrets = {*_in_use, *(os.environ.get(name, "") for name in _VARIABLES)}
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            for spelling in _spellings(secret):
                text = text.replace(spelling, "***")
    return _SHAPES.sub(r"\g<label>***", text[:_LONGEST_TEXT])


def _spellings(secret: str) -> tuple[str, ...]:
    raw = secret.encode(errors="surrogateescape")
    return secret, quote(raw), quote_plus(raw), html.escape(secret), json.dumps(secret)[1:-1]

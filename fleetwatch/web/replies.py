"""HTTP responses: errors with machine-readable codes, and bodies that are encoded only once."""

import base64
import gzip
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from html import escape
from http import HTTPStatus
from typing import Self

from aiohttp import hdrs, web

_JSON = "application/json"

# A visitor who is refused cannot fetch a style sheet either, so an error page carries its own.
_ERROR_STYLE = (
    "body{font:1rem/1.5 system-ui,sans-serif;max-width:34rem;margin:4rem auto;padding:1rem}"
)
ERROR_STYLE_HASH = base64.b64encode(hashlib.sha256(_ERROR_STYLE.encode()).digest()).decode()
_ERROR_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<title>fleetwatch: {title}</title><style>{style}</style>
<h1>{title}</h1><p>{reason}</p></html>
"""
_TITLES = {401: "This page needs a token", 403: "This page is not served under that name"}


class HttpError(Exception):
    """Raised by a handler to answer with this status, and a JSON body that has a stable code."""

    def __init__(
        self, status: int, code: str, reason: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(reason)
        self.status, self.code, self.headers = status, code, headers

    def reply(self) -> web.Response:
        document = {"code": self.code, "error": str(self)}
        return web.json_response(document, status=self.status, headers=self.headers)

    def page(self) -> web.Response:
        """The same answer, for a person with a browser."""
        title = _TITLES.get(self.status) or HTTPStatus(self.status).phrase
        text = _ERROR_PAGE.format(title=title, style=_ERROR_STYLE, reason=escape(str(self)))
        return web.Response(
            text=text, content_type="text/html", status=self.status, headers=self.headers
        )


@dataclass(frozen=True, slots=True)
class EncodedBody:
    """A body that is encoded and compressed once, however many ask for it."""

    body: bytes
    zipped: bytes
    tag: str
    content_type: str

    @classmethod
    def of(cls, body: bytes, content_type: str = _JSON) -> Self:
        return cls(body, gzip.compress(body, 3), _etag_of(body), content_type)

    def reply(self, request: web.Request) -> web.Response:
        headers = {"ETag": f'W/"{self.tag}"', "Vary": "Accept-Encoding"}
        if any(etag.value == self.tag for etag in request.if_none_match or ()):
            return web.Response(status=304, headers=headers)
        body = self.body
        if "gzip" in request.headers.get(hdrs.ACCEPT_ENCODING, "").replace(",", " ").split():
            body, headers["Content-Encoding"] = self.zipped, "gzip"
        return web.Response(body=body, content_type=self.content_type, headers=headers)


def compact_json(document: object) -> bytes:
    return json.dumps(document, separators=(",", ":")).encode()


def _etag_of(body: bytes) -> str:
    return hashlib.blake2b(body, digest_size=12).hexdigest()

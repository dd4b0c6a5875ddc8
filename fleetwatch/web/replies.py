"""HTTP responses: errors with machine-readable codes, and bodies that are encoded only once."""

import gzip
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from aiohttp import hdrs, web

_JSON = "application/json"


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

"""One request to a secret URL. A library's errors quote the URL, so none of their text is kept."""

import os
from dataclasses import dataclass
from typing import Any

from fleetwatch import __version__
from fleetwatch.util.retry_after import parse_retry_after

TIME_LIMIT = 10.0
_LONGEST_RETRY_AFTER = 3600


@dataclass(frozen=True, slots=True)
class Undelivered:
    problem: str
    retry_after: float = 0


async def request(
    url: str, body: dict[str, Any] | None = None, seconds: float = TIME_LIMIT
) -> Undelivered | None:
    """POST the body, or GET if there is none. No redirect is followed, and no reply is read."""
    import aiohttp  # a tenth of the start-up of a sweep that has nothing to send

    headers = {"User-Agent": f"fleetwatch/{__version__}"}
    if body:
        headers["Idempotency-Key"] = body["id"]
    limit = aiohttp.ClientTimeout(total=seconds)
    try:
        async with (
            aiohttp.ClientSession(timeout=limit, trust_env=True, headers=headers) as session,
            session.request(
                "POST" if body else "GET", url, json=body, allow_redirects=False
            ) as reply,
        ):
            if 200 <= reply.status < 300:
                return None
            wait = parse_retry_after(reply.headers.get("Retry-After")) or 0
            return Undelivered(refusal(reply.status), min(wait, _LONGEST_RETRY_AFTER))
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return Undelivered(_explained(error, seconds))


def refusal(status: int) -> str:
    if 300 <= status < 400:
        return f"it answered {status}, a redirect, which is never followed; use the final URL"
    if status in (401, 403, 404, 410):
        return f"it answered {status}; check the URL, which may have been revoked"
    return f"it answered {status}"


def _explained(error: Exception, seconds: float) -> str:
    import aiohttp

    match error:
        case TimeoutError():
            return f"it did not answer in {seconds:g} s"
        case aiohttp.ClientConnectorCertificateError():
            return "its certificate is not trusted; for a private authority, set SSL_CERT_FILE"
        case aiohttp.ClientSSLError():
            return "TLS failed; check that it serves https on that port"
        case OSError(errno=int(number)) if number > 0:
            return f"it cannot be reached: {os.strerror(number)}"
        case aiohttp.ClientConnectorError():
            return "its host cannot be found or reached; check the URL and DNS"
        case ValueError():
            return "its URL is malformed; check it"
    return f"the exchange broke off ({type(error).__name__})"

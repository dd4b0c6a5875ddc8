"""Signed requests to one of Azure's services: Resource Manager or Batch.

They go through the SDK's client, but not its models or default policies. The models cost far more
CPU than the few fields we need are worth, and the pagers take a page without `value` for the end
of a list. The policies repeat a POST, and sleep through a throttle of any length.
"""

import json
import ssl
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlsplit

import aiohttp
from azure.core.exceptions import AzureError, HttpResponseError
from azure.core.pipeline.policies import UserAgentPolicy
from azure.core.pipeline.transport import AioHttpTransport
from azure.core.rest import AsyncHttpResponse, HttpRequest

from fleetwatch import __version__
from fleetwatch.clouds.azure.login import Login
from fleetwatch.clouds.calls import REQUEST_SECONDS, limited
from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble
from fleetwatch.util.retry_after import parse_retry_after


class SdkClient(Protocol):
    def send_request(self, request: HttpRequest) -> Awaitable[AsyncHttpResponse]: ...

    async def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    headers: Mapping[str, str]  # keys in lower case
    body: Any  # None if it is not JSON

    @property
    def retry_after(self) -> float | None:
        return parse_retry_after(self.headers.get("retry-after"))


class Http:
    """The connections to one endpoint. `new_client` makes the service's SDK client."""

    def __init__(
        self, service: str, endpoint: str, login: Login, new_client: Callable[..., SdkClient]
    ) -> None:
        self._service = service
        self._endpoint = endpoint
        self._login = login
        self._new_client = new_client
        self._client: SdkClient | None = None

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], timeout: float = REQUEST_SECONDS
    ) -> Answer:
        """Exactly one request, and its answer of whatever status. The caller vouches for `url`."""
        token = await self._login.token()
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/json", **headers}
        async with limited(timeout, self._service):
            request = HttpRequest(method, _without_braces(url), headers=headers)
            try:
                return _answer(await self._open().send_request(request))
            except (AzureError, aiohttp.ClientError) as cause:
                if isinstance(cause, HttpResponseError) and (cause.status_code or 0) >= 300:
                    return _answer(cause.response)  # Batch's client raises such an answer
                # The SDK raises the same class whether or not the request had gone out.
                detail = f"no answer from {self._endpoint}: {cause}"
                raise error(Trouble.UNCERTAIN, "Unreachable", detail) from None

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    def _open(self) -> SdkClient:
        if self._client is None:
            # Given `connection_verify`, the SDK would build a TLS context for every request, and
            # so a new connection too.
            tls = ssl.create_default_context(cafile=self._login.ca_file)
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls),
                trust_env=True,
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
            )
            self._client = self._new_client(
                credential=self._login,  # required, but no policy of ours asks it
                transport=AioHttpTransport(session=session),
                policies=[UserAgentPolicy(f"fleetwatch/{__version__}")],
            )
        return self._client


def require_https(endpoint: str, setting: str) -> None:
    if urlsplit(endpoint).scheme != "https":
        cause = "an Azure token is never sent over plain HTTP"
        raise error(Trouble.UNSUPPORTED, "PlainHttp", cause, f"use https in {setting}")


def _answer(response: Any) -> Answer:
    try:
        body = json.loads(response.content)
    except ValueError:
        body = None
    headers = {name.lower(): value for name, value in response.headers.items()}
    return Answer(response.status_code, headers, body)


def _without_braces(url: str) -> str:
    """The SDKs take a URL for a format string, and a link to a next page may hold JSON."""
    return url.replace("{", "%7B").replace("}", "%7D")

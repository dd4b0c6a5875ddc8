"""Signing in to Azure, and sending requests to Resource Manager or Batch.

Requests go through the SDK's client, but not its models, pagers or default policies. The models
cost too much CPU for the few fields we need, and the pagers mistake a page without `value` for the
end of a list. The policies repeat a POST, and sleep through a throttle of any length.
"""

from __future__ import annotations

import asyncio
import ipaddress
import json
import os
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import aiohttp
from azure.core.credentials import AccessTokenInfo
from azure.core.exceptions import AzureError, HttpResponseError
from azure.core.pipeline.policies import UserAgentPolicy
from azure.core.pipeline.transport import AioHttpTransport
from azure.core.rest import AsyncHttpResponse, HttpRequest
from azure.identity import AzureAuthorityHosts

from fleetwatch import __version__
from fleetwatch.clouds.azure.credentials import AZ_SECONDS, sign_in
from fleetwatch.clouds.calls import REQUEST_SECONDS, cloud_timeout
from fleetwatch.clouds.protocol import cloud_error
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.util.backoff import parse_retry_after
from fleetwatch.util.redaction import remember_secrets

PUBLIC_CLOUD = "https://management.azure.com"
SIGN_IN = (
    "run `az login`, use a managed identity, "
    "or set AZURE_TENANT_ID, AZURE_CLIENT_ID and AZURE_CLIENT_SECRET"
)
_SOVEREIGN_AUTHORITIES = {
    "management.chinacloudapi.cn": AzureAuthorityHosts.AZURE_CHINA,
    "management.usgovcloudapi.net": AzureAuthorityHosts.AZURE_GOVERNMENT,
}
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL reads SSL_CERT_FILE itself
_RENEW_EARLY_SECONDS = 120
_LOGIN_SECONDS = AZ_SECONDS + 15  # the chain tries other sources before `az`


class AzureHttp:
    """The connections to one endpoint. `new_client` makes the service's SDK client."""

    def __init__(
        self, service: str, endpoint: str, login: AzureLogin, new_client: Callable[..., SdkClient]
    ) -> None:
        self._service = service
        self._endpoint = endpoint
        self._login = login
        self._new_client = new_client
        self._client: SdkClient | None = None

    async def send(
        self, method: str, url: str, headers: Mapping[str, str], timeout: float = REQUEST_SECONDS
    ) -> AzureResponse:
        """Send one request and return the answer, whatever its status. The caller checks `url`."""
        token = await self._login.token()
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/json", **headers}
        async with cloud_timeout(timeout, self._service):
            request = HttpRequest(method, _without_braces(url), headers=headers)
            try:
                return _parse_response(await self._open().send_request(request))
            except (AzureError, aiohttp.ClientError) as cause:
                if isinstance(cause, HttpResponseError) and (cause.status_code or 0) >= 300:
                    return _parse_response(cause.response)  # Batch's client raises on errors
                # The SDK raises the same class whether or not the request had gone out.
                detail = f"no answer from {self._endpoint}: {cause}"
                raise cloud_error(ErrorKind.UNCERTAIN, "Unreachable", detail) from None

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    def _open(self) -> SdkClient:
        if self._client is None:
            # Given `connection_verify`, the SDK would build a TLS context for every request, and
            # so a new connection too.
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=self._login.tls_context()),
                trust_env=True,
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
            )
            self._client = self._new_client(
                credential=self._login,  # required by the SDK, but our policies never use it
                transport=AioHttpTransport(session=session),
                policies=[UserAgentPolicy(f"fleetwatch/{__version__}")],
            )
        return self._client


class SdkClient(Protocol):
    """The part of an SDK's client that we use."""

    def send_request(self, request: HttpRequest) -> Awaitable[AsyncHttpResponse]: ...

    async def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class AzureResponse:
    """An HTTP response, with its body parsed."""

    status: int
    headers: Mapping[str, str]  # keys in lower case
    body: Any  # None if it is not JSON

    @property
    def retry_after(self) -> float | None:
        return parse_retry_after(self.headers.get("retry-after"))


def require_https(endpoint: str, setting: str) -> None:
    if urlsplit(endpoint).scheme != "https":
        cause = "an Azure token is never sent over plain HTTP"
        raise cloud_error(ErrorKind.UNSUPPORTED, "PlainHttp", cause, f"use https in {setting}")


def _parse_response(response: Any) -> AzureResponse:
    try:
        body = json.loads(response.content)
    except ValueError:
        body = None
    headers = {name.lower(): value for name, value in response.headers.items()}
    return AzureResponse(response.status_code, headers, body)


def _without_braces(url: str) -> str:
    """The SDKs treat a URL as a format string, and a link to the next page may contain JSON."""
    return url.replace("{", "%7B").replace("}", "%7D")


class AzureLogin:
    """A token for one audience, from the SDK's standard chain, renewed as it expires.

    The token is fetched separately from the request that uses it, so that a sign-in that fails or
    hangs is known to have sent nothing to a machine.
    """

    def __init__(
        self, audience: Audience, ca_file: Path | None, authority: str | None, tenant: str | None
    ) -> None:
        ca_files = [ca_file, *map(os.environ.get, _CA_VARIABLES)]
        self.source = ""  # of the latest token's credentials, as written in messages
        self._ca_file = next((str(path) for path in ca_files if path), None)
        self._scope = audience.scope
        self._tenant = tenant
        self._authority = authority or os.environ.get("AZURE_AUTHORITY_HOST") or audience.authority
        self._token: AccessTokenInfo | None = None
        self._lock = asyncio.Lock()

    async def token(self) -> str:
        try:
            async with asyncio.timeout(_LOGIN_SECONDS), self._lock:
                if not self._token or self._token.expires_on < time.time() + _RENEW_EARLY_SECONDS:
                    self._token, self.source = await sign_in(
                        self._scope, self._tenant, self._authority, self._ca_file
                    )
                    remember_secrets(self._token.token)
                return self._token.token
        except Exception as cause:
            why = (
                f"no token within {_LOGIN_SECONDS} s" if isinstance(cause, TimeoutError) else cause
            )
            detail = f"cannot sign in to Azure: {why}"
            raise cloud_error(ErrorKind.CREDENTIALS, "SignInFailed", detail, SIGN_IN) from None

    def forget(self) -> None:
        self._token = None

    def tls_context(self) -> ssl.SSLContext:
        return ssl.create_default_context(cafile=self._ca_file)


class Audience(NamedTuple):
    """The service that a token is for. It differs for each service and each of Azure's clouds."""

    scope: str
    authority: str | None  # the token's issuer; None is the SDK's default, the public cloud


def arm_audience(endpoint: str) -> Audience:
    """Resource Manager's audience. A test server on loopback counts as the public cloud."""
    host = urlsplit(endpoint).hostname or ""
    try:
        loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        loopback = host == "localhost"
    resource = PUBLIC_CLOUD if loopback else f"https://{host}"
    return Audience(f"{resource}/.default", _SOVEREIGN_AUTHORITIES.get(host))


async def credential_used(login: AzureLogin) -> str:
    """Sign in, and say with what. Raises CloudError."""
    await login.token()
    return login.source

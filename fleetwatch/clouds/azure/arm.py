"""Requests to Azure Resource Manager.

They go through the SDK's client, but not its models or default policies. The models cost far more
CPU than the few fields we need are worth, and the pager takes a page without `value` for the end
of a list. The policies repeat a POST, and sleep through a throttle of any length.
"""

import json
import os
import re
import ssl
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import aiohttp
from azure.core.exceptions import AzureError
from azure.core.pipeline.policies import UserAgentPolicy
from azure.core.pipeline.transport import AioHttpTransport
from azure.core.rest import HttpRequest
from azure.mgmt.compute.aio import ComputeManagementClient

from fleetwatch import __version__
from fleetwatch.clouds.azure import marks
from fleetwatch.clouds.azure.errors import FOREIGN_LINK, refusal
from fleetwatch.clouds.azure.login import PUBLIC_CLOUD, Login
from fleetwatch.clouds.azure.refs import without_braces
from fleetwatch.clouds.calls import REQUEST_SECONDS, limited, retried, retry_after
from fleetwatch.clouds.pacing import Cost, Pacer
from fleetwatch.clouds.reporting import error
from fleetwatch.config.fleets.azure import AzureFleet
from fleetwatch.model.operation import Trouble

Json = dict[str, Any]

# Older than the SDK's own, because the sovereign clouds get new versions late.
_API_VERSIONS = {
    "microsoft.compute": "2024-07-01",
    "microsoft.network": "2022-01-01",
    "microsoft.insights": "2015-04-01",
    "microsoft.resourcehealth": "2022-10-01",
}
# A uniform set's NICs and addresses lie under Compute's path, but Network serves them.
_SET_NETWORK = re.compile(
    r"/virtualmachinescalesets/[^/]+/(virtualmachines/[^/]+/)?(networkinterfaces|publicipaddresses)"
)
_SET_NETWORK_VERSION = "2018-10-01"
_LOG_SECONDS = 75  # that Azure lets a page of the Activity Log take
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")  # OpenSSL reads SSL_CERT_FILE itself


@dataclass(frozen=True, slots=True)
class Answer:
    status: int
    headers: Mapping[str, str]  # keys in lower case
    body: Any  # None if it is not JSON

    @property
    def retry_after(self) -> float | None:
        return retry_after(self.headers)


class Arm:
    def __init__(self, fleet: AzureFleet) -> None:
        self._subscription = fleet.subscription
        self._endpoint = fleet.endpoint_url or PUBLIC_CLOUD
        ca_files = [fleet.ca_file, *map(os.environ.get, _CA_VARIABLES)]
        self._ca_file = next((str(path) for path in ca_files if path), None)
        self._login = Login(self._endpoint, self._ca_file, fleet.authority)
        self._client: ComputeManagementClient | None = None
        self._pacer = Pacer("Azure")

    def url(self, path: str, query: Mapping[str, str] | None = None) -> str:
        in_set = _SET_NETWORK.search(path.lower())
        version = _SET_NETWORK_VERSION if in_set else _API_VERSIONS[_provider(path)]
        parameters = {"api-version": version, **(query or {})}
        return f"{self._endpoint}{quote(path)}?{urlencode(parameters, safe='$', quote_via=quote)}"

    def collection(self, kind: str, group: str | None = None) -> str:
        """The path of all resources of a kind, in one group or in the whole subscription."""
        within = f"/resourceGroups/{group}" if group else ""
        return f"/subscriptions/{self._subscription}{within}/providers/{kind}"

    def owns(self, url: str) -> bool:
        """Whether the token may be sent there."""
        try:
            return _origin(url) == _origin(self._endpoint)
        except ValueError:
            return False

    async def identities(self) -> frozenset[str]:
        return marks.identities(await self._login.token())

    async def read(self, url: str, cost: Cost) -> Json:
        """One JSON object."""

        async def attempt() -> Json:
            body = (await self.send("GET", url, cost, is_read=True)).body
            if not isinstance(body, dict):
                raise error(Trouble.UNCERTAIN, "BadAnswer", "Azure's answer is not a JSON object")
            return body

        return await retried(attempt)

    async def items(self, url: str, cost: Cost) -> AsyncIterator[Json]:
        """Every item of a list. It ends without an error only if every page was whole."""
        visited = set()
        while url:
            if url in visited:
                raise error(Trouble.UNCERTAIN, "BadAnswer", "Azure's pages run in a circle")
            visited.add(url)
            page = await self.read(url, cost)
            if not isinstance(page.get("value"), list):
                raise error(Trouble.UNCERTAIN, "BadAnswer", "Azure sent a page without a list")
            for item in page["value"]:
                yield item
            url = page.get("nextLink") or ""

    async def send(self, method: str, url: str, cost: Cost, *, is_read: bool = False) -> Answer:
        """Exactly one request. Any answer but a success is raised."""
        if urlsplit(self._endpoint).scheme != "https":
            cause = "an Azure token is never sent over plain HTTP"
            raise error(Trouble.UNSUPPORTED, "PlainHttp", cause, "use https in endpoint_url")
        if not self.owns(url):
            cause = f"Azure linked to {url.partition('?')[0]}, which is not at {self._endpoint}"
            raise error(Trouble.UNSUPPORTED, FOREIGN_LINK, cause, "check endpoint_url")

        await self._login.token()  # or turns would pile up behind a slow login
        async with self._pacer.turn(cost):
            return await self._request(method, url, is_read)

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    async def _request(self, method: str, url: str, is_read: bool) -> Answer:
        token = await self._login.token()
        headers = {"Authorization": f"Bearer {token}", "Accept": "application/json"}
        if method != "GET":
            headers |= marks.headers()
        path, patience = urlsplit(url).path, REQUEST_SECONDS
        if "/eventtypes/" in path.lower():
            headers["Prefer"] = f"wait={_LOG_SECONDS}"
            patience += _LOG_SECONDS
        async with limited(patience, "Azure"):
            try:
                response = await self._open().send_request(
                    HttpRequest(method, without_braces(url), headers=headers)
                )
            except (AzureError, aiohttp.ClientError) as cause:
                # The SDK raises the same class whether or not the request had gone out.
                detail = f"no answer from {self._endpoint}: {cause}"
                raise error(Trouble.UNCERTAIN, "Unreachable", detail) from None

        answer = Answer(
            response.status_code,
            {name.lower(): value for name, value in response.headers.items()},
            _parsed(response.content),
        )
        if answer.status == 401:
            self._login.forget()
        if answer.status >= 300:
            raise refusal(
                answer.status,
                answer.body,
                answer.retry_after,
                of_a_read=is_read,
                provider=_provider(path),
            )
        return answer

    def _open(self) -> ComputeManagementClient:
        if self._client is None:
            # Given `connection_verify`, the SDK would build a TLS context for every request, and
            # so a new connection too.
            connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=self._ca_file))
            session = aiohttp.ClientSession(
                connector=connector,
                trust_env=True,
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
            )
            self._client = ComputeManagementClient(
                self._login,  # type: ignore[arg-type]  # required, but no policy of ours asks it
                self._subscription,
                self._endpoint,
                transport=AioHttpTransport(session=session),
                policies=[UserAgentPolicy(f"fleetwatch/{__version__}")],
            )
        return self._client


def _provider(path: str) -> str:
    return path.lower().rpartition("/providers/")[2].partition("/")[0]


def _origin(url: str) -> tuple[str, str | None, int, str | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or 443, parts.username


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return None

"""Requests to Azure Resource Manager."""

import re
from collections.abc import AsyncIterator, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from azure.mgmt.compute.aio import ComputeManagementClient

from fleetwatch.clouds.azure import marks
from fleetwatch.clouds.azure.errors import FOREIGN_LINK, refusal
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.http import Answer, Http, require_https
from fleetwatch.clouds.azure.login import PUBLIC_CLOUD, Login, arm_audience
from fleetwatch.clouds.calls import REQUEST_SECONDS, retried
from fleetwatch.clouds.pacing import Cost, Pacer
from fleetwatch.clouds.reporting import error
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


class Arm:
    def __init__(self, fleet: AzureFleet) -> None:
        self._subscription = fleet.subscription
        self._endpoint = fleet.endpoint_url or PUBLIC_CLOUD
        self._login = Login(arm_audience(self._endpoint), fleet.ca_file, fleet.authority)
        new_client = partial(
            ComputeManagementClient, subscription_id=self._subscription, base_url=self._endpoint
        )
        self._http = Http("Azure", self._endpoint, self._login, new_client)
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
        require_https(self._endpoint, "endpoint_url")
        if not self.owns(url):
            cause = f"Azure linked to {url.partition('?')[0]}, which is not at {self._endpoint}"
            raise error(Trouble.UNSUPPORTED, FOREIGN_LINK, cause, "check endpoint_url")

        await self._login.token()  # or turns would pile up behind a slow login
        async with self._pacer.turn(cost):
            return await self._request(method, url, is_read)

    async def close(self) -> None:
        await self._http.close()

    async def _request(self, method: str, url: str, is_read: bool) -> Answer:
        headers = {} if method == "GET" else marks.headers()
        path, timeout = urlsplit(url).path, REQUEST_SECONDS
        if "/eventtypes/" in path.lower():
            headers["Prefer"] = f"wait={_LOG_SECONDS}"
            timeout += _LOG_SECONDS
        answer = await self._http.send(method, url, headers, timeout)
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


def _provider(path: str) -> str:
    return path.lower().rpartition("/providers/")[2].partition("/")[0]


def _origin(url: str) -> tuple[str, str | None, int, str | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or 443, parts.username

"""Reads from one Batch account. There is no way to send anything but a GET.

They go through the SDK's client, but not its pager, which takes a page without `value` for an
empty one, nor its default policies, which sleep through a throttle of any length.
"""

import asyncio
import json
import os
import ssl
from collections.abc import Collection
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, urlencode, urlsplit

import aiohttp
from azure.core.exceptions import AzureError, HttpResponseError
from azure.core.pipeline.policies import UserAgentPolicy
from azure.core.pipeline.transport import AioHttpTransport
from azure.core.rest import HttpRequest

from fleetwatch import __version__
from fleetwatch.clouds.azure.refs import without_braces
from fleetwatch.clouds.batch.errors import bad_answer, refusal
from fleetwatch.clouds.batch.login import BatchLogin
from fleetwatch.clouds.calls import REQUEST_SECONDS, limited, retried, retry_after
from fleetwatch.clouds.pacing import Bucket, Cost, Pacer
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import error
from fleetwatch.config.fleets.batch import BatchFleet
from fleetwatch.model.operation import Trouble

if TYPE_CHECKING:
    from azure.batch.aio import BatchClient

Json = dict[str, Any]

BATCH = "Azure Batch"
_API_VERSION = "2024-07-01.20.0"  # older than the SDK's, as sovereign clouds get new ones late
_CA_VARIABLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_READS = Bucket("reads", 200, 40)  # our own choice: we know of no published limit
_AT_ONCE = 8  # in each lane, so that a thousand jobs queue here and do not time out in the pacer


def moment(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def changed_since(at: float) -> str:
    """A clause for $filter."""
    time = datetime.fromtimestamp(max(at, 0), UTC)
    return f"stateTransitionTime ge DateTime'{time:%Y-%m-%dT%H:%M:%SZ}'"


class Api:
    def __init__(self, fleet: BatchFleet) -> None:
        self.url = fleet.account_url.lower()
        ca_files = [fleet.ca_file, *map(os.environ.get, _CA_VARIABLES)]
        self._ca_file = next((str(path) for path in ca_files if path), None)
        self._login = BatchLogin(self.url, self._ca_file, fleet.authority)
        self._client: BatchClient | None = None
        self._pacer = Pacer(BATCH)
        self._lanes = {lane: asyncio.Semaphore(_AT_ONCE) for lane in ("pools", "jobs")}

    async def one(self, *path: str, select: str, gone: Collection[str] = ()) -> Json | None:
        """None if Batch answers with one of the codes in `gone`."""
        return await self._read(self._link(path, select), path[0], gone)

    async def all(
        self, *path: str, select: str, where: str = "", gone: Collection[str] = ()
    ) -> list[Json]:
        """A whole list. It is empty if its parent has gone, even between two pages."""
        items: list[Json] = []
        visited = set()
        link = self._link(path, select, where)
        while link:
            if link in visited:
                raise bad_answer("Batch's pages run in a circle")
            visited.add(link)
            page = await self._read(link, path[0], gone)
            if page is None:
                return []
            if not isinstance(page.get("value"), list):
                raise bad_answer("Batch sent a page without a list")
            items += page["value"]
            link = page.get("odata.nextLink") or ""
        return items

    async def close(self) -> None:
        client, self._client = self._client, None
        if client:
            await client.close()

    def _link(self, path: tuple[str, ...], select: str, where: str = "") -> str:
        query = {"api-version": _API_VERSION, "$select": select}
        if where:
            query["$filter"] = where
        steps = "/".join(quote(step, safe="") for step in path)
        return f"{self.url}/{steps}?{urlencode(query, safe='$', quote_via=quote)}"

    async def _read(self, link: str, lane: str, gone: Collection[str]) -> Json | None:
        if urlsplit(self.url).scheme != "https":
            cause = "an Azure token is never sent over plain HTTP"
            raise error(Trouble.UNSUPPORTED, "PlainHttp", cause, "use https in account_url")
        if not link.lower().startswith(f"{self.url}/"):
            cause = f"Batch linked to {link.partition('?')[0]}, which is not at {self.url}"
            raise error(Trouble.UNSUPPORTED, "ForeignLink", cause, "check account_url")
        try:
            async with self._lanes[lane]:
                return await retried(lambda: self._attempt(link, lane))
        except CloudError as problem:
            if problem.failure.code in gone:
                return None
            raise

    async def _attempt(self, link: str, lane: str) -> Json:
        client = self._open()
        headers = {"Authorization": f"Bearer {await self._login.token()}"}
        request = HttpRequest(
            "GET", without_braces(link), headers={**headers, "Accept": "application/json"}
        )
        cost = Cost((_READS,), lane, api=BATCH)
        async with self._pacer.turn(cost), limited(REQUEST_SECONDS, BATCH):
            try:
                response = await client.send_request(request)
            except (AzureError, aiohttp.ClientError) as cause:
                raise self._explain(cause) from None
        if not isinstance(body := _parsed(response.content), dict):
            raise bad_answer("Batch's answer is not a JSON object")
        return body

    def _explain(self, cause: Exception) -> CloudError:
        answer: Any = cause.response if isinstance(cause, HttpResponseError) else None
        if answer is None or answer.status_code < 300:
            return error(Trouble.UNCERTAIN, "Unreachable", f"no answer from {self.url}: {cause}")
        headers = {name.lower(): value for name, value in answer.headers.items()}
        problem = refusal(answer.status_code, _parsed(answer.content), retry_after(headers))
        if problem.failure.kind is Trouble.CREDENTIALS:
            self._login.forget()
        return problem

    def _open(self) -> "BatchClient":
        if self._client is None:
            try:
                from azure.batch.aio import BatchClient
            except ImportError:
                cause = "watching Azure Batch needs a package that is not installed"
                cure = "run: pip install 'fleetwatch[batch]'"
                raise error(Trouble.UNSUPPORTED, "MissingExtra", cause, cure) from None
            tls = ssl.create_default_context(cafile=self._ca_file)
            session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(ssl=tls),
                trust_env=True,
                cookie_jar=aiohttp.DummyCookieJar(),
                auto_decompress=False,
            )
            self._client = BatchClient(
                self.url,
                self._login,  # type: ignore[arg-type]  # required, but no policy of ours asks it
                transport=AioHttpTransport(session=session),
                policies=[UserAgentPolicy(f"fleetwatch/{__version__}")],
            )
        return self._client


def _parsed(content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError:
        return None

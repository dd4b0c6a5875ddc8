"""Reads from one Batch account. There is no way to send anything but a GET."""

import asyncio
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode

from fleetwatch.clouds.azure.http import Http, SdkClient, require_https
from fleetwatch.clouds.azure.login import Login
from fleetwatch.clouds.batch.errors import bad_answer, refusal
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.batch.login import audience
from fleetwatch.clouds.calls import retried
from fleetwatch.clouds.pacing import Bucket, Cost, Pacer
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble

Json = dict[str, Any]

BATCH = "Azure Batch"
_API_VERSION = "2024-07-01.20.0"  # older than the SDK's, as sovereign clouds get new ones late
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
        self._login = Login(audience(self.url), fleet.ca_file, fleet.authority)
        self._http = Http(
            BATCH, self.url, self._login, lambda **options: _client_class()(self.url, **options)
        )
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
        await self._http.close()

    def _link(self, path: tuple[str, ...], select: str, where: str = "") -> str:
        query = {"api-version": _API_VERSION, "$select": select}
        if where:
            query["$filter"] = where
        steps = "/".join(quote(step, safe="") for step in path)
        return f"{self.url}/{steps}?{urlencode(query, safe='$', quote_via=quote)}"

    async def _read(self, link: str, lane: str, gone: Collection[str]) -> Json | None:
        require_https(self.url, "account_url")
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
        _client_class()  # a missing package is reported before any sign-in
        await self._login.token()  # or turns would pile up behind a slow login
        async with self._pacer.turn(Cost((_READS,), lane, api=BATCH)):
            answer = await self._http.send("GET", link, {})
            if answer.status >= 300:
                problem = refusal(answer.status, answer.body, answer.retry_after)
                if problem.failure.kind is Trouble.CREDENTIALS:
                    self._login.forget()
                raise problem
        if not isinstance(answer.body, dict):
            raise bad_answer("Batch's answer is not a JSON object")
        return answer.body


def _client_class() -> Callable[..., SdkClient]:
    try:
        from azure.batch.aio import BatchClient
    except ImportError:
        cause = "watching Azure Batch needs a package that is not installed"
        hint = "run: pip install 'fleetwatch[batch]'"
        raise error(Trouble.UNSUPPORTED, "MissingExtra", cause, hint) from None
    return BatchClient

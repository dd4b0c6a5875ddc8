"""Reads from one Batch account, and what each of its errors means."""

import asyncio
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from azure.identity import AzureAuthorityHosts

from fleetwatch.clouds.azure.http import (
    SIGN_IN,
    Audience,
    AzureHttp,
    AzureLogin,
    SdkClient,
    require_https,
)
from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.calls import with_retries
from fleetwatch.clouds.protocol import CloudError, bad_answer, cloud_error
from fleetwatch.clouds.rate_limit import CallCost, RateLimiter, TokenBucket
from fleetwatch.model.cloud_calls import ErrorKind

Json = dict[str, Any]

SERVICE = "Azure Batch"
_API_VERSION = "2024-07-01.20.0"  # older than the SDK's, as sovereign clouds get new ones late
_READS = TokenBucket("reads", 200, 40)  # our own choice: we know of no published limit
# Per lane, so that reads for a thousand jobs queue here and do not time out in the rate limiter.
_PARALLEL_READS = 8

# The codes by which Batch says that a thing, or its parent, has been deleted.
POOL_GONE = ("PoolNotFound", "PoolBeingDeleted")
NODE_GONE = (*POOL_GONE, "NodeNotFound")
JOB_GONE = ("JobNotFound", "JobBeingDeleted")
TASK_GONE = (*JOB_GONE, "TaskNotFound")

_THROTTLE_SECONDS = 10  # when Batch does not say how long
_BY_CODE = {"AuthenticationFailed": ErrorKind.CREDENTIALS, "ServerBusy": ErrorKind.THROTTLED}
_BY_STATUS = {
    400: ErrorKind.UNSUPPORTED,
    401: ErrorKind.CREDENTIALS,
    403: ErrorKind.DENIED,
    404: ErrorKind.NOT_FOUND,
    409: ErrorKind.WRONG_STATE,
    429: ErrorKind.THROTTLED,
}
_HINTS = {
    ErrorKind.CREDENTIALS: SIGN_IN,
    ErrorKind.DENIED: "assign the role Azure Batch Account Reader on the Batch account",
    ErrorKind.NOT_FOUND: "check the fleet's account_url",
}

_SOVEREIGN_AUDIENCES = {
    ".batch.chinacloudapi.cn": ("batch.chinacloudapi.cn", AzureAuthorityHosts.AZURE_CHINA),
    ".batch.usgovcloudapi.net": (
        "batch.core.usgovcloudapi.net",
        AzureAuthorityHosts.AZURE_GOVERNMENT,
    ),
}


class BatchApi:
    """The client of one Batch account. It can send nothing but a GET."""

    def __init__(self, fleet: BatchFleet) -> None:
        self.url = fleet.account_url.lower()
        self._login = batch_login(fleet)
        self._http = AzureHttp(
            SERVICE, self.url, self._login, lambda **options: _client_class()(self.url, **options)
        )
        self._limiter = RateLimiter(SERVICE)
        self._lanes = {lane: asyncio.Semaphore(_PARALLEL_READS) for lane in ("pools", "jobs")}

    async def one(self, *path: str, select: str, gone: Collection[str] = ()) -> Json | None:
        """Read one object. None if Batch answers with one of the codes in `gone`."""
        return await self._read(self._link(path, select), path[0], gone)

    async def all(
        self, *path: str, select: str, where: str = "", gone: Collection[str] = ()
    ) -> list[Json]:
        """Read a whole list. It is empty if its parent was deleted, even between two pages."""
        items: list[Json] = []
        visited = set()
        link = self._link(path, select, where)
        while link:
            if link in visited:
                raise bad_answer("Batch's pages link in a loop")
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
            raise cloud_error(ErrorKind.UNSUPPORTED, "ForeignLink", cause, "check account_url")
        try:
            async with self._lanes[lane]:
                return await with_retries(lambda: self._attempt(link, lane))
        except CloudError as error:
            if error.failure.code in gone:
                return None
            raise

    async def _attempt(self, link: str, lane: str) -> Json:
        _client_class()  # a missing package is reported before any sign-in
        await self._login.token()  # sign in first, or permits would pile up behind a slow sign-in
        async with self._limiter.permit(CallCost((_READS,), lane, api=SERVICE)):
            answer = await self._http.send("GET", link, {})
            if answer.status >= 300:
                error = _parse_error(answer.status, answer.body, answer.retry_after)
                if error.failure.kind is ErrorKind.CREDENTIALS:
                    self._login.forget()
                raise error
        if not isinstance(answer.body, dict):
            raise bad_answer("Batch's answer is not a JSON object")
        return answer.body


def parse_time(text: str | None) -> float | None:
    return datetime.fromisoformat(text).timestamp() if text else None


def changed_since(at: float) -> str:
    """A clause for $filter."""
    time = datetime.fromtimestamp(max(at, 0), UTC)
    return f"stateTransitionTime ge DateTime'{time:%Y-%m-%dT%H:%M:%SZ}'"


def batch_login(fleet: BatchFleet) -> AzureLogin:
    audience = batch_audience(fleet.account_url.lower())
    return AzureLogin(audience, fleet.ca_file, fleet.authority, fleet.tenant)


def batch_audience(account_url: str) -> Audience:
    """The token audience for Batch, which differs in each of Azure's clouds."""
    host = urlsplit(account_url).hostname or ""
    resource, authority = next(
        (cloud for suffix, cloud in _SOVEREIGN_AUDIENCES.items() if host.endswith(suffix)),
        ("batch.core.windows.net", None),
    )
    return Audience(f"https://{resource}//.default", authority)  # the resource name ends in "/"


def _client_class() -> Callable[..., SdkClient]:
    try:
        from azure.batch.aio import BatchClient
    except ImportError:
        cause = "watching Azure Batch needs a package that is not installed"
        hint = "run: pip install 'fleetwatch[batch]'"
        raise cloud_error(ErrorKind.UNSUPPORTED, "MissingExtra", cause, hint) from None
    return BatchClient


def _parse_error(status: int, body: Any, retry_after: float | None) -> CloudError:
    report = body if isinstance(body, dict) else {}
    code = str(report.get("code") or f"HTTP{status}")
    message = report.get("message")
    text = message.get("value") if isinstance(message, dict) else message
    # The request's id and time follow, and would make each failure look like a new one.
    reason = str(text or "Batch gave no reason").partition("\nRequestId:")[0]
    kind = _BY_CODE.get(code) or _BY_STATUS.get(status, ErrorKind.UNCERTAIN)
    if kind is ErrorKind.THROTTLED and not retry_after:
        retry_after = _THROTTLE_SECONDS
    return cloud_error(kind, code, f"{code}: {reason}", _HINTS.get(kind, ""), retry_after)

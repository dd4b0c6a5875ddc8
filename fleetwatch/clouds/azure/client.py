"""Requests to Azure Resource Manager: what each costs in rate limits, and what its errors mean."""

import base64
import json
import re
import uuid
from collections.abc import AsyncIterator, Hashable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

from azure.mgmt.compute.aio import ComputeManagementClient

from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.azure.http import (
    PUBLIC_CLOUD,
    SIGN_IN,
    AzureHttp,
    AzureLogin,
    AzureResponse,
    arm_audience,
    require_https,
)
from fleetwatch.clouds.calls import REQUEST_SECONDS, with_retries
from fleetwatch.clouds.protocol import CloudError, bad_answer, cloud_error
from fleetwatch.clouds.rate_limit import CallCost, RateLimiter, TokenBucket
from fleetwatch.clouds.recording import note_answer
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action
from fleetwatch.util.shipped import shipped

Json = dict[str, Any]

ACTION_VERBS = {
    Action.START: "start",
    Action.STOP: "deallocate",
    Action.REBOOT: "restart",
    Action.REDEPLOY: "redeploy",
}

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
_LOG_PAGE_SECONDS = 75  # how long Azure may take over one page of the Activity Log

# Each of our actions carries an id with this prefix, so we can recognise it in the Activity Log
# without storing anything. The log shows the id as `httpRequest.clientRequestId` on the entries
# that the request itself wrote, and as `correlationId` on all of the action's entries.
_REQUEST_ID_PREFIX = "f1ee7a7c-4000-"  # 48 bits, which no random id shares by chance
_IDENTITY_CLAIMS = ("oid", "appid", "upn", "unique_name", "email")

_FOREIGN_LINK = "ForeignLink"  # our error code for a link that leads off the endpoint
NO_GROUP = "ResourceGroupNotFound"
UNREGISTERED = "MissingSubscriptionRegistration"
ASSIGN_ROLE = f"assign the role in {shipped('docs/azure-role.json')} on the resource group"
REGISTER_HEALTH = "run `az provider register -n Microsoft.ResourceHealth`"
_THROTTLE_SECONDS = 10  # when Azure does not say how long

_BY_CODE = {
    "AllocationFailed": ErrorKind.CAPACITY,
    "ZonalAllocationFailed": ErrorKind.CAPACITY,
    "OverconstrainedAllocationRequest": ErrorKind.CAPACITY,
    "OverconstrainedZonalAllocationRequest": ErrorKind.CAPACITY,
    "SkuNotAvailable": ErrorKind.CAPACITY,
    "SpotPriceGreaterThanProvidedMaxPrice": ErrorKind.CAPACITY,
    "QuotaExceeded": ErrorKind.QUOTA,
    "TooManyRequests": ErrorKind.THROTTLED,
    "ScopeLocked": ErrorKind.PROTECTED,
    "AuthorizationFailed": ErrorKind.DENIED,
    "LinkedAuthorizationFailed": ErrorKind.DENIED,
    "ReadOnlyDisabledSubscription": ErrorKind.DENIED,
    "ExpiredAuthenticationToken": ErrorKind.CREDENTIALS,
    "OperationPreempted": ErrorKind.WRONG_STATE,
    "Conflict": ErrorKind.WRONG_STATE,
    "BadRequest": ErrorKind.UNSUPPORTED,
    "InvalidParameter": ErrorKind.UNSUPPORTED,
    "NotFound": ErrorKind.NOT_FOUND,
    "ResourceNotFound": ErrorKind.NOT_FOUND,
}
_DELETED = ("ResourceNotFound", "NotFound", "ParentResourceNotFound", NO_GROUP)
_BY_STATUS = {401: ErrorKind.CREDENTIALS, 403: ErrorKind.DENIED, 404: ErrorKind.NOT_FOUND}
_NOT_SERVED = (400, 405, 501)  # how an older or simpler endpoint refuses an unsupported read
_HINTS = {
    ErrorKind.CREDENTIALS: SIGN_IN,
    ErrorKind.DENIED: ASSIGN_ROLE,
    ErrorKind.NOT_FOUND: "check the fleet's subscription and resource_group",
    ErrorKind.PROTECTED: "remove the resource lock, or hold the machine",
    ErrorKind.QUOTA: "ask Azure for more quota",
}
# Hints for denials that no role can fix, keyed by text in the error's code or message.
_OVERRULED = {
    "denyassignment": "no role overrules a deny assignment; have its owner exempt fleetwatch",
    "disallowedbypolicy": "have the policy's owner exempt these machines; no role overrules it",
    "readonlydisabledsubscription": "enable the subscription again",
}
# Hints for refused tokens that a plain `az login` would not fix, by error code.
_TOKEN_HINTS = {
    "InvalidAuthenticationTokenTenant": (
        "set the fleet's tenant to the subscription's, which `az account list` shows"
    ),
    "RequestDisallowedByAzure": (
        "Azure lets a user act only after multi-factor authentication; sign in again with it, "
        "or use a service principal or a managed identity"
    ),
}
_ANY_DENIAL = f"check for a proxy or a condition on the role; otherwise {ASSIGN_ROLE}"

# Azure's documented rate limits. Resource Manager's apply in addition to each provider's. Compute
# counts by region. We count all regions as one, which errs on the safe side.
_READS = TokenBucket("reads", 250, 25)
_WRITES = TokenBucket("writes", 200, 10)
_LISTS = TokenBucket("list", 900, 300 / 60)
_LISTINGS = "listings"  # the lane of a listing's reads
VM_LIST_COST = CallCost((_LISTS, _READS), _LISTINGS, api="virtualMachines")
SET_LIST_COST = CallCost((_LISTS, _READS), _LISTINGS, api="scale sets")
# A bucket of our own, so that these calls can take only a little of what actions need.
CONSOLE_COST = CallCost((TokenBucket("consoles", 16, 1), _WRITES), "consoles", api="consoles")


class ArmClient:
    """The client of one subscription."""

    def __init__(self, fleet: AzureFleet) -> None:
        self._subscription = fleet.subscription
        self._endpoint = fleet.endpoint_url or PUBLIC_CLOUD
        self.login = AzureLogin(
            arm_audience(self._endpoint), fleet.ca_file, fleet.authority, fleet.tenant
        )
        new_client = partial(
            ComputeManagementClient, subscription_id=self._subscription, base_url=self._endpoint
        )
        self._http = AzureHttp("Azure", self._endpoint, self.login, new_client)
        self._limiter = RateLimiter("Azure")

    def url(self, path: str, query: Mapping[str, str] | None = None) -> str:
        in_set = _SET_NETWORK.search(path.lower())
        version = _SET_NETWORK_VERSION if in_set else _API_VERSIONS[_resource_provider(path)]
        parameters = {"api-version": version, **(query or {})}
        return f"{self._endpoint}{quote(path)}?{urlencode(parameters, safe='$', quote_via=quote)}"

    def collection(self, kind: str, group: str | None = None) -> str:
        """The path of all resources of a kind, in one group or in the whole subscription."""
        within = f"/resourceGroups/{group}" if group else ""
        return f"/subscriptions/{self._subscription}{within}/providers/{kind}"

    def owns(self, url: str) -> bool:
        """Whether the URL is on our endpoint, so that the access token may be sent to it."""
        try:
            return _origin(url) == _origin(self._endpoint)
        except ValueError:
            return False

    async def identities(self) -> frozenset[str]:
        """The names by which the Activity Log may call us."""
        return _identities_in(await self.login.token())

    async def read(self, url: str, cost: CallCost) -> Json:
        """One JSON object."""

        async def attempt() -> Json:
            body = (await self.send("GET", url, cost, is_read=True)).body
            if not isinstance(body, dict):
                raise bad_answer("Azure's answer is not a JSON object")
            return body

        return await with_retries(attempt)

    async def items(self, url: str, cost: CallCost) -> AsyncIterator[Json]:
        """Every item of a list. Raises if any page is missing or malformed."""
        visited = set()
        while url:
            if url in visited:
                raise bad_answer("Azure's pages link in a loop")
            visited.add(url)
            page = await self.read(url, cost)
            if not isinstance(page.get("value"), list):
                raise bad_answer("Azure sent a page without a list")
            for item in page["value"]:
                yield item
            url = page.get("nextLink") or ""

    async def send(
        self, method: str, url: str, cost: CallCost, *, is_read: bool = False
    ) -> AzureResponse:
        """Exactly one request. Any answer but a success is raised."""
        require_https(self._endpoint, "endpoint_url")
        if not self.owns(url):
            cause = f"Azure linked to {url.partition('?')[0]}, which is not at {self._endpoint}"
            raise cloud_error(ErrorKind.UNSUPPORTED, _FOREIGN_LINK, cause, "check endpoint_url")

        await self.login.token()  # sign in first, or permits would pile up behind a slow sign-in
        async with self._limiter.permit(cost):
            return await self._request(method, url, is_read)

    async def close(self) -> None:
        await self._http.close()

    async def _request(self, method: str, url: str, is_read: bool) -> AzureResponse:
        headers = {} if method == "GET" else _request_id_headers()
        path, timeout = urlsplit(url).path, REQUEST_SECONDS
        if "/eventtypes/" in path.lower():
            headers["Prefer"] = f"wait={_LOG_PAGE_SECONDS}"
            timeout += _LOG_PAGE_SECONDS
        answer = await self._http.send(method, url, headers, timeout)
        note_answer(f"{method} {path}", answer.status, answer.body)
        if answer.status == 401:
            self.login.forget()
        if answer.status >= 300:
            raise parse_error(
                answer.status,
                answer.body,
                answer.retry_after,
                of_a_read=is_read,
                provider=_resource_provider(path),
                signed_in_with=self.login.source,
            )
        return answer


def _resource_provider(path: str) -> str:
    return path.lower().rpartition("/providers/")[2].partition("/")[0]


def _origin(url: str) -> tuple[str, str | None, int, str | None]:
    parts = urlsplit(url)
    return parts.scheme, parts.hostname, parts.port or 443, parts.username


def _request_id_headers() -> dict[str, str]:
    request_id = _REQUEST_ID_PREFIX + str(uuid.uuid4())[len(_REQUEST_ID_PREFIX) :]
    return {"x-ms-client-request-id": request_id, "x-ms-correlation-request-id": request_id}


def is_our_request_id(request_id: str) -> bool:
    return request_id.lower().startswith(_REQUEST_ID_PREFIX)


def _identities_in(token: str) -> frozenset[str]:
    """The names by which the log may call the token's holder. Empty if the token is opaque."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        return frozenset(claims[claim].lower() for claim in _IDENTITY_CLAIMS if claims.get(claim))
    except (ValueError, LookupError, AttributeError):
        return frozenset()


def parse_error(
    status: int,
    body: Any,
    retry_after: float | None = None,
    *,
    of_a_read: bool = False,
    provider: str = "",
    signed_in_with: str = "",
) -> CloudError:
    """The error in an answer, or in the record of a failed operation (whose status is 200)."""
    report = _object(_object(body).get("error", body))  # Compute's 429 has no envelope
    code = str(report.get("code") or (f"HTTP{status}" if status >= 300 else "OperationFailed"))
    message = str(report.get("message") or "Azure gave no reason")
    details = report.get("details")
    details = details if isinstance(details, list) else []
    inner = [str(_object(detail).get("code")) for detail in details]

    kind = _classify(status, [code, *inner], message)
    if of_a_read and kind is ErrorKind.UNCERTAIN and status in _NOT_SERVED:
        kind = ErrorKind.UNSUPPORTED
    if kind is ErrorKind.THROTTLED and not retry_after:
        retry_after = _THROTTLE_SECONDS
    hint = _hint_for(kind, code, message)
    if (provider, status) == ("microsoft.resourcehealth", 409):  # the error code varies
        kind, code, hint = ErrorKind.UNSUPPORTED, UNREGISTERED, REGISTER_HEALTH
    # The chain may have picked other credentials than the user thinks: a managed identity wins
    # over `az login`.
    is_refusal = signed_in_with and kind in (ErrorKind.CREDENTIALS, ErrorKind.DENIED)
    who = f" (signed in with {signed_in_with})" if is_refusal else ""
    return cloud_error(kind, code, f"{code}{who}: {message}", hint, retry_after)


def is_lack_of_capacity(code: str) -> bool:
    """Ignores case, since an instance view spells a code in its own way."""
    return any(
        kind is ErrorKind.CAPACITY and known.lower() == code.lower()
        for known, kind in _BY_CODE.items()
    )


def is_deleted(error: CloudError) -> bool:
    """Whether a read of one VM or set says that it is deleted. An eviction has its own code."""
    return error.failure.kind is ErrorKind.NOT_FOUND and error.failure.code in _DELETED


def is_out_of_reach(error: CloudError) -> bool:
    """Whether a read is denied, not found or unsupported, so that retrying would not help."""
    lasting = (ErrorKind.DENIED, ErrorKind.NOT_FOUND, ErrorKind.UNSUPPORTED)
    return error.failure.kind in lasting and error.failure.code != _FOREIGN_LINK


def _hint_for(kind: ErrorKind, code: str, message: str) -> str:
    if code in _TOKEN_HINTS:
        return _TOKEN_HINTS[code]
    if kind is not ErrorKind.DENIED:
        return _HINTS.get(kind, "")
    words = f"{code}{message}".lower().replace(" ", "")
    usual = _HINTS[kind] if code.endswith("AuthorizationFailed") else _ANY_DENIAL
    return next((hint for sign, hint in _OVERRULED.items() if sign in words), usual)


def _classify(status: int, codes: list[str], message: str) -> ErrorKind:
    if status == 429:
        return ErrorKind.THROTTLED
    kind = next((_BY_CODE[code] for code in codes if code in _BY_CODE), None)
    if status >= 500:
        return kind if kind is ErrorKind.CAPACITY else ErrorKind.UNCERTAIN
    if kind is None and "OperationNotAllowed" in codes:
        return ErrorKind.QUOTA if "quota" in message.lower() else ErrorKind.WRONG_STATE
    return kind or _BY_STATUS.get(status, ErrorKind.UNCERTAIN)


def _object(value: Any) -> dict[str, Any]:
    """The dict with lower-case keys, since the Activity Log writes `Code` and `Message`."""
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


def _vm_read_buckets(ref: str) -> tuple[TokenBucket, ...]:
    return (_per_minute(("get", ref.lower()), 36, 12), _per_minute("get", 24_000, 8_000), _READS)


def list_cost(kind: str) -> CallCost:
    """The cost of reading any list other than VMs or scale sets."""
    return CallCost((_READS,), _LISTINGS, api=kind)


def instance_view_cost(ref: str) -> CallCost:
    return CallCost(_vm_read_buckets(ref), _LISTINGS, api="instanceView")


def vm_read_cost(ref: str) -> CallCost:
    return CallCost(_vm_read_buckets(ref), "machines", api=ref.lower())


def address_cost(kind: str) -> CallCost:
    return CallCost((_READS,), "addresses", api=kind)


def poll_cost(url: str) -> CallCost:
    # Azure limits polls per VM, but a token does not name its VM. Counting per operation is
    # equivalent, since a VM has one operation at a time.
    buckets = _per_minute(("poll", url), 45, 15), _per_minute("poll", 15_000, 5_000), _READS
    return CallCost(buckets, "polls", api=url)


def action_cost(kind: Action, ref: str) -> CallCost:
    policy = "deallocate" if kind is Action.STOP else "update"
    buckets = (_per_minute((policy, ref.lower()), 12, 4), _per_minute(policy, 1_500, 500), _WRITES)
    return CallCost(buckets, kind, api="actions")


def _per_minute(name: Hashable, size: int, refill: int) -> TokenBucket:
    """Compute documents its limits by the minute."""
    return TokenBucket(name, size, refill / 60)

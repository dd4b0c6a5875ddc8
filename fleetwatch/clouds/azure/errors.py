"""What each of Azure's refusals means for us."""

from typing import Any

from fleetwatch.clouds.azure.login import SIGN_IN
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble

FOREIGN_LINK = "ForeignLink"  # our own refusal to follow a list to its next page
NO_GROUP = "ResourceGroupNotFound"
UNREGISTERED = "MissingSubscriptionRegistration"
_THROTTLE_SECONDS = 10  # when Azure does not say how long

_BY_CODE = {
    "AllocationFailed": Trouble.CAPACITY,
    "ZonalAllocationFailed": Trouble.CAPACITY,
    "OverconstrainedAllocationRequest": Trouble.CAPACITY,
    "OverconstrainedZonalAllocationRequest": Trouble.CAPACITY,
    "SkuNotAvailable": Trouble.CAPACITY,
    "SpotPriceGreaterThanProvidedMaxPrice": Trouble.CAPACITY,
    "QuotaExceeded": Trouble.QUOTA,
    "TooManyRequests": Trouble.THROTTLED,
    "ScopeLocked": Trouble.PROTECTED,
    "AuthorizationFailed": Trouble.DENIED,
    "LinkedAuthorizationFailed": Trouble.DENIED,
    "ReadOnlyDisabledSubscription": Trouble.DENIED,
    "ExpiredAuthenticationToken": Trouble.CREDENTIALS,
    "OperationPreempted": Trouble.WRONG_STATE,
    "Conflict": Trouble.WRONG_STATE,
    "BadRequest": Trouble.UNSUPPORTED,
    "InvalidParameter": Trouble.UNSUPPORTED,
    "NotFound": Trouble.NOT_FOUND,
    "ResourceNotFound": Trouble.NOT_FOUND,
}
_DELETED = ("ResourceNotFound", "NotFound", "ParentResourceNotFound", NO_GROUP)
_BY_STATUS = {401: Trouble.CREDENTIALS, 403: Trouble.DENIED, 404: Trouble.NOT_FOUND}
_NOT_SERVED = (400, 405, 501)  # as an older or simpler endpoint answers a read that it lacks
_CURES = {
    Trouble.CREDENTIALS: SIGN_IN,
    Trouble.DENIED: "assign the role in docs/azure-role.json on the resource group",
    Trouble.NOT_FOUND: "check the fleet's subscription and resource_group",
    Trouble.PROTECTED: "remove the resource lock, or hold the machine",
    Trouble.QUOTA: "ask Azure for more quota",
}
# Refusals that no role overcomes, by words in their code or message.
_OVERRULED = {
    "denyassignment": "no role overrules a deny assignment; have its owner exempt fleetwatch",
    "disallowedbypolicy": "have the policy's owner exempt these machines; no role overrules it",
    "readonlydisabledsubscription": "enable the subscription again",
}
_ANY_DENIAL = f"check for a proxy or a condition on the role; otherwise {_CURES[Trouble.DENIED]}"
REGISTER_HEALTH = "run `az provider register -n Microsoft.ResourceHealth`"


def refusal(
    status: int,
    body: Any,
    retry_after: float | None = None,
    *,
    of_a_read: bool = False,
    provider: str = "",
) -> CloudError:
    """The error in an answer, or in the record of a failed operation (whose status is 200)."""
    report = _object(_object(body).get("error", body))  # Compute's 429 has no envelope
    code = str(report.get("code") or (f"HTTP{status}" if status >= 300 else "OperationFailed"))
    message = str(report.get("message") or "Azure gave no reason")
    details = report.get("details")
    inner = [str(_object(each).get("code")) for each in details] if type(details) is list else []

    kind = _classify(status, [code, *inner], message)
    if of_a_read and kind is Trouble.UNCERTAIN and status in _NOT_SERVED:
        kind = Trouble.UNSUPPORTED
    if kind is Trouble.THROTTLED and not retry_after:
        retry_after = _THROTTLE_SECONDS
    cure = _cure(kind, code, message)
    if (provider, status) == ("microsoft.resourcehealth", 409):  # whose code varies
        kind, code, cure = Trouble.UNSUPPORTED, UNREGISTERED, REGISTER_HEALTH
    return error(kind, code, f"{code}: {message}", cure, retry_after)


def is_lack_of_capacity(code: str) -> bool:
    """In any case, as an instance view spells it."""
    return any(
        kind is Trouble.CAPACITY and known.lower() == code.lower()
        for known, kind in _BY_CODE.items()
    )


def is_deleted(problem: CloudError) -> bool:
    """Whether a read of one VM or set says that it is no more. An eviction has its own code."""
    return problem.failure.kind is Trouble.NOT_FOUND and problem.failure.code in _DELETED


def is_out_of_reach(problem: CloudError) -> bool:
    """Whether a read is closed to us or not served at all, so that to wait would not help."""
    return problem.failure.kind in (Trouble.DENIED, Trouble.NOT_FOUND, Trouble.UNSUPPORTED) and (
        problem.failure.code != FOREIGN_LINK
    )


def _cure(kind: Trouble, code: str, message: str) -> str:
    if kind is not Trouble.DENIED:
        return _CURES.get(kind, "")
    words = f"{code}{message}".lower().replace(" ", "")
    usual = _CURES[kind] if code.endswith("AuthorizationFailed") else _ANY_DENIAL
    return next((cure for sign, cure in _OVERRULED.items() if sign in words), usual)


def _classify(status: int, codes: list[str], message: str) -> Trouble:
    if status == 429:
        return Trouble.THROTTLED
    kind = next((_BY_CODE[code] for code in codes if code in _BY_CODE), None)
    if status >= 500:
        return kind if kind is Trouble.CAPACITY else Trouble.UNCERTAIN
    if kind is None and "OperationNotAllowed" in codes:
        return Trouble.QUOTA if "quota" in message.lower() else Trouble.WRONG_STATE
    return kind or _BY_STATUS.get(status, Trouble.UNCERTAIN)


def _object(value: Any) -> dict[str, Any]:
    """With its keys in lower case: the Activity Log writes `Code` and `Message`."""
    return {key.lower(): item for key, item in value.items()} if isinstance(value, dict) else {}

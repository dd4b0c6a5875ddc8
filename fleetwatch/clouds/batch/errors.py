"""What each of Batch's refusals means for us."""

from typing import Any

from fleetwatch.clouds.azure.login import SIGN_IN
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble

POOL_GONE = ("PoolNotFound", "PoolBeingDeleted")
NODE_GONE = (*POOL_GONE, "NodeNotFound")
JOB_GONE = ("JobNotFound", "JobBeingDeleted")
TASK_GONE = (*JOB_GONE, "TaskNotFound")

_THROTTLE_SECONDS = 10  # when Batch does not say how long
_BY_CODE = {"AuthenticationFailed": Trouble.CREDENTIALS, "ServerBusy": Trouble.THROTTLED}
_BY_STATUS = {
    400: Trouble.UNSUPPORTED,
    401: Trouble.CREDENTIALS,
    403: Trouble.DENIED,
    404: Trouble.NOT_FOUND,
    409: Trouble.WRONG_STATE,
    429: Trouble.THROTTLED,
}
_CURES = {
    Trouble.CREDENTIALS: SIGN_IN,
    Trouble.DENIED: "assign the role Azure Batch Account Reader on the Batch account",
    Trouble.NOT_FOUND: "check the fleet's account_url",
}


def refusal(status: int, body: Any, retry_after: float | None) -> CloudError:
    report = body if isinstance(body, dict) else {}
    code = str(report.get("code") or f"HTTP{status}")
    message = report.get("message")
    text = message.get("value") if isinstance(message, dict) else message
    # The request's id and time follow, and would make each failure look like a new one.
    reason = str(text or "Batch gave no reason").partition("\nRequestId:")[0]
    kind = _BY_CODE.get(code) or _BY_STATUS.get(status, Trouble.UNCERTAIN)
    if kind is Trouble.THROTTLED and not retry_after:
        retry_after = _THROTTLE_SECONDS
    return error(kind, code, f"{code}: {reason}", _CURES.get(kind, ""), retry_after)


def bad_answer(cause: str) -> CloudError:
    return error(Trouble.UNCERTAIN, "BadAnswer", cause)

"""What each of EC2's refusals means for us."""

import random

from botocore.exceptions import ClientError

from fleetwatch.clouds.calls import retry_after
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble

SIGN_IN = (
    "run `aws configure` or `aws sso login`, use an instance role, "
    "or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
)
_THROTTLE_SECONDS = (1, 2)  # EC2 seldom says how long; its buckets refill every second

# By code alone: a lack of capacity is an HTTP 500, and throttling a 503.
_BY_CODE = {
    "RequestLimitExceeded": Trouble.THROTTLED,
    "Throttling": Trouble.THROTTLED,
    "InsufficientInstanceCapacity": Trouble.CAPACITY,
    "InsufficientHostCapacity": Trouble.CAPACITY,
    "InsufficientCapacity": Trouble.CAPACITY,
    "UnfulfillableCapacity": Trouble.CAPACITY,
    "SpotMaxPriceTooLow": Trouble.CAPACITY,
    "VcpuLimitExceeded": Trouble.QUOTA,
    "InstanceLimitExceeded": Trouble.QUOTA,
    "MaxSpotInstanceCountExceeded": Trouble.QUOTA,
    "IncorrectSpotRequestState": Trouble.WRONG_STATE,
    "IncorrectInstanceState": Trouble.WRONG_STATE,
    "UnsupportedOperation": Trouble.UNSUPPORTED,
    "InvalidInstanceID.Malformed": Trouble.UNSUPPORTED,
    "InvalidParameter": Trouble.UNSUPPORTED,
    "InvalidParameterValue": Trouble.UNSUPPORTED,
    "InvalidParameterCombination": Trouble.UNSUPPORTED,
    "OperationNotPermitted": Trouble.PROTECTED,
    "InvalidInstanceID.NotFound": Trouble.NOT_FOUND,
    "InvalidSpotInstanceRequestID.NotFound": Trouble.NOT_FOUND,
    "UnauthorizedOperation": Trouble.DENIED,
    "OptInRequired": Trouble.DENIED,
    "AuthFailure": Trouble.CREDENTIALS,
    "RequestExpired": Trouble.CREDENTIALS,
    "ExpiredToken": Trouble.CREDENTIALS,
    "InvalidClientTokenId": Trouble.CREDENTIALS,
    "SignatureDoesNotMatch": Trouble.CREDENTIALS,
}
_BY_STATUS = {401: Trouble.CREDENTIALS, 403: Trouble.DENIED, 429: Trouble.THROTTLED}
_CURES = {
    Trouble.CREDENTIALS: "check the clock and that {region} is enabled, then " + SIGN_IN,
    Trouble.DENIED: "allow ec2:{operation}, as docs/iam-policy.json does",
    Trouble.NOT_FOUND: "check that the credentials are for the right account",
    Trouble.QUOTA: "ask AWS for more quota in {region}",
}


def refusal(problem: ClientError, region: str) -> CloudError:
    report = problem.response.get("Error", {})
    status = problem.response["ResponseMetadata"]["HTTPStatusCode"]
    code = report.get("Code") or f"HTTP{status}"
    message = report.get("Message") or "EC2 gave no reason"
    message = message.partition(" Encoded authorization failure message")[0]

    kind = _BY_CODE.get(code) or _BY_STATUS.get(status, Trouble.UNCERTAIN)
    cure = _CURES.get(kind, "").format(operation=problem.operation_name, region=region)
    wait = retry_after(problem.response["ResponseMetadata"].get("HTTPHeaders", {}))
    if kind is Trouble.THROTTLED and not wait:
        wait = random.uniform(*_THROTTLE_SECONDS)
    return error(kind, code, f"{code} in {region}: {message}", cure, wait)

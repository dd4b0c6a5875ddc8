"""What each of EC2's refusals means for us."""

import random

from botocore.exceptions import ClientError, ProfileNotFound

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble
from fleetwatch.util.retry_after import parse_retry_after

SIGN_IN = (
    "run `aws configure` or `aws sso login`, use an instance role, "
    "or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
)
KMS_CURE = (
    "check that the volume's KMS key is enabled, and allow kms:CreateGrant, kms:Decrypt, "
    "kms:DescribeKey, kms:GenerateDataKeyWithoutPlaintext and kms:ReEncrypt* on it"
)
_THROTTLE_SECONDS = (1, 2)  # EC2 seldom says how long; its buckets refill every second

# By code alone: a lack of capacity is an HTTP 500, and throttling a 503.
_BY_CODE = {
    "RequestLimitExceeded": Trouble.THROTTLED,
    "Throttling": Trouble.THROTTLED,
    "InsufficientInstanceCapacity": Trouble.CAPACITY,
    "InsufficientHostCapacity": Trouble.CAPACITY,
    "InsufficientCapacity": Trouble.CAPACITY,
    "InsufficientFreeAddressesInSubnet": Trouble.CAPACITY,
    "InsufficientReservedInstanceCapacity": Trouble.CAPACITY,
    "InsufficientVolumeCapacity": Trouble.CAPACITY,
    "ReservationCapacityExceeded": Trouble.CAPACITY,
    "UnfulfillableCapacity": Trouble.CAPACITY,
    "SpotMaxPriceTooLow": Trouble.CAPACITY,
    "VcpuLimitExceeded": Trouble.QUOTA,
    "InstanceLimitExceeded": Trouble.QUOTA,
    "MaxSpotInstanceCountExceeded": Trouble.QUOTA,
    "VolumeLimitExceeded": Trouble.QUOTA,
    "ValidationError": Trouble.WRONG_STATE,  # Auto Scaling: it is no longer a member
    "IdempotentInstanceTerminated": Trouble.NOT_FOUND,
    "IncorrectSpotRequestState": Trouble.WRONG_STATE,
    "IncorrectInstanceState": Trouble.WRONG_STATE,
    "UnsupportedOperation": Trouble.UNSUPPORTED,
    "InvalidAction": Trouble.UNSUPPORTED,
    "InvalidInstanceID.Malformed": Trouble.UNSUPPORTED,
    "InvalidParameter": Trouble.UNSUPPORTED,
    "InvalidParameterValue": Trouble.UNSUPPORTED,
    "InvalidParameterCombination": Trouble.UNSUPPORTED,
    "OperationNotPermitted": Trouble.PROTECTED,
    "InvalidInstanceID.NotFound": Trouble.NOT_FOUND,
    "InvalidSpotInstanceRequestID.NotFound": Trouble.NOT_FOUND,
    "UnauthorizedOperation": Trouble.DENIED,
    "AccessDenied": Trouble.DENIED,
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
    Trouble.DENIED: "allow {service}:{operation}, as docs/{policy}.json does",
    Trouble.NOT_FOUND: "check that the credentials are for the right account",
    Trouble.QUOTA: "ask AWS for more quota in {region}",
}
_LAUNCHING = ("RunInstances", "DescribeLaunchTemplateVersions")
_REPLACING = (*_LAUNCHING, "TerminateInstances", "SetInstanceHealth")


def refusal(problem: ClientError, service: str, region: str) -> CloudError:
    report = problem.response.get("Error", {})
    status = problem.response["ResponseMetadata"]["HTTPStatusCode"]
    code = report.get("Code") or f"HTTP{status}"
    message = report.get("Message") or "EC2 gave no reason"
    message = message.partition(" Encoded authorization failure message")[0]

    kind = _BY_CODE.get(code) or _BY_STATUS.get(status, Trouble.UNCERTAIN)
    operation = problem.operation_name
    policy = "iam-policy-replace" if operation in _REPLACING else "iam-policy"
    cure = _CURES.get(kind, "").format(
        service=service, operation=operation, region=region, policy=policy
    )
    if operation in _LAUNCHING and status == 400 and kind is not Trouble.CREDENTIALS:
        if code == "Unsupported":  # that zone does not offer that type
            kind = Trouble.CAPACITY
        elif code.startswith(("Invalid", "Missing")):
            kind, cure = Trouble.UNSUPPORTED, "check launch_template, subnets and instance_types"
    if "KMS" in code and 400 <= status < 500:
        kind, cure = Trouble.DENIED, KMS_CURE
    headers = problem.response["ResponseMetadata"].get("HTTPHeaders", {})
    wait = parse_retry_after(headers.get("retry-after"))
    if kind is Trouble.THROTTLED and not wait:
        wait = random.uniform(*_THROTTLE_SECONDS)
    return error(kind, code, f"{code} in {region}: {message}", cure, wait)


def sign_in_failure(cause: Exception, fleet: Ec2Fleet) -> CloudError:
    who, cure = "to AWS", SIGN_IN
    if fleet.profile:
        who = f"to AWS with the profile {fleet.profile}"
        cure = f"run `aws configure` or `aws sso login`, with `--profile {fleet.profile}`"
    if isinstance(cause, ProfileNotFound):
        cure = "`aws configure list-profiles` shows the profiles that this user has"
    denied = (
        isinstance(cause, ClientError) and cause.response["Error"].get("Code") == "AccessDenied"
    )
    if fleet.role_arn and denied:
        who = f"as {fleet.role_arn}"
        cure = (
            "allow the caller sts:AssumeRole on that role, and name it in the role's trust policy"
        )
    detail = f"cannot sign in {who}: {str(cause) or 'no credentials in time'}"
    return error(Trouble.CREDENTIALS, "SignInFailed", detail, cure)

"""Calls to EC2 and Auto Scaling: signing in, rate limits, and what each error means."""

from __future__ import annotations

import asyncio
import random
import threading
import time
from collections.abc import AsyncIterator, Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, TypeVar
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import boto3
import botocore.session
from botocore.client import BaseClient
from botocore.config import Config
from botocore.credentials import (
    AssumeRoleCredentialFetcher,
    CredentialProvider,
    CredentialResolver,
    Credentials,
    DeferredRefreshableCredentials,
)
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    NoCredentialsError,
    ParamValidationError,
    ProfileNotFound,
    ReadTimeoutError,
)
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError

from fleetwatch import __version__
from fleetwatch.clouds.calls import LOGIN_SECONDS, REQUEST_SECONDS, TIMED_OUT, with_retries
from fleetwatch.clouds.ec2.fast_parser import install_fast_parser
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.clouds.protocol import CloudError, bad_answer, cloud_error
from fleetwatch.clouds.rate_limit import CallCost, RateLimiter, TokenBucket
from fleetwatch.clouds.recording import note_answer
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.util.aio import DaemonThreads
from fleetwatch.util.backoff import parse_retry_after
from fleetwatch.util.redaction import remember_secrets
from fleetwatch.util.shipped import shipped

Json = dict[str, Any]

Service = Literal["ec2", "autoscaling", "sts"]

T = TypeVar("T")

_AUTO_SCALING = ("set_instance_health", "describe_scaling_activities")
_PAGE_SIZE = 1000
# Each lane has its own threads and rate-limit queue, so that slow listings delay nothing else.
_LANES = ("listings", "machines", "actions", "extras")
_THREADS = 4  # for each lane

_CONFIG = Config(
    retries={"mode": "standard", "total_max_attempts": 1},
    connect_timeout=10,
    read_timeout=REQUEST_SECONDS,
    max_pool_connections=len(_LANES) * _THREADS,  # one for each of a region's threads
    user_agent_extra=f"fleetwatch/{__version__}",
)
_API_MODELS = create_loader()  # EC2's API model is megabytes of JSON, so sessions share one copy

# How long a listing may go unanswered before its region counts as silent.
_SILENCE_SECONDS = 10.0
_SILENCE_IN_AN_OUTAGE_SECONDS = 1.0

# EC2's documented rate limits, as (burst, per second). Each kind of call has a bucket in each
# region of an account. EC2 also limits instances per second, but with one instance per call those
# limits are no tighter.
_ACTION_RATES = {
    "start_instances": (5, 2),
    "run_instances": (5, 2),
    "stop_instances": (50, 5),
    "reboot_instances": (50, 5),
    "terminate_instances": (100, 5),
    "set_instance_health": (10, 2),  # Auto Scaling publishes no figure
}
_READ_RATES = {
    "describe_scaling_activities": (20, 4),
    "describe_launch_template_versions": (50, 10),
}
_NARROW_READ_RATE = (100, 20)  # for all our other reads, which give an id or a page size

_limiters: WeakValueDictionary[Hashable, RateLimiter] = WeakValueDictionary()

_SIGN_IN = (
    "run `aws configure` or `aws sso login`, use an instance role, "
    "or set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
)
KMS_HINT = (
    "check that the volume's KMS key is enabled, and allow kms:CreateGrant, kms:Decrypt, "
    "kms:DescribeKey, kms:GenerateDataKeyWithoutPlaintext and kms:ReEncrypt* on it"
)
SPOT_ROLE_HINT = (
    "run `aws iam create-service-linked-role --aws-service-name spot.amazonaws.com`, once for the "
    "account"
)
# The rights that a launch may need in other services, by the code with which EC2 refuses it.
_LAUNCH_HINTS = {
    "AuthFailure.ServiceLinkedRoleCreationNotPermitted": SPOT_ROLE_HINT,
    "SsmAccessDenied": "allow ssm:GetParameters on the parameter that names the template's image",
}
_THROTTLE_SECONDS = (1, 2)  # EC2 seldom says how long; its buckets refill every second

# The error code decides before the status: no capacity is an HTTP 500, and throttling a 503.
_BY_CODE = {
    "RequestLimitExceeded": ErrorKind.THROTTLED,
    "Throttling": ErrorKind.THROTTLED,
    "InsufficientInstanceCapacity": ErrorKind.CAPACITY,
    "InsufficientHostCapacity": ErrorKind.CAPACITY,
    "InsufficientCapacity": ErrorKind.CAPACITY,
    "InsufficientFreeAddressesInSubnet": ErrorKind.CAPACITY,
    "InsufficientReservedInstanceCapacity": ErrorKind.CAPACITY,
    "InsufficientVolumeCapacity": ErrorKind.CAPACITY,
    "ReservationCapacityExceeded": ErrorKind.CAPACITY,
    "UnfulfillableCapacity": ErrorKind.CAPACITY,
    "SpotMaxPriceTooLow": ErrorKind.CAPACITY,
    "VcpuLimitExceeded": ErrorKind.QUOTA,
    "InstanceLimitExceeded": ErrorKind.QUOTA,
    "MaxSpotInstanceCountExceeded": ErrorKind.QUOTA,
    "VolumeLimitExceeded": ErrorKind.QUOTA,
    "ValidationError": ErrorKind.WRONG_STATE,  # Auto Scaling: the instance left its group
    "IdempotentInstanceTerminated": ErrorKind.NOT_FOUND,
    "IncorrectSpotRequestState": ErrorKind.WRONG_STATE,
    "IncorrectInstanceState": ErrorKind.WRONG_STATE,
    "UnsupportedOperation": ErrorKind.UNSUPPORTED,
    "InvalidAction": ErrorKind.UNSUPPORTED,
    "InvalidInstanceID.Malformed": ErrorKind.UNSUPPORTED,
    "InvalidParameter": ErrorKind.UNSUPPORTED,
    "InvalidParameterValue": ErrorKind.UNSUPPORTED,
    "InvalidParameterCombination": ErrorKind.UNSUPPORTED,
    "OperationNotPermitted": ErrorKind.PROTECTED,
    "InvalidInstanceID.NotFound": ErrorKind.NOT_FOUND,
    "InvalidSpotInstanceRequestID.NotFound": ErrorKind.NOT_FOUND,
    "UnauthorizedOperation": ErrorKind.DENIED,
    "AccessDenied": ErrorKind.DENIED,
    "OptInRequired": ErrorKind.DENIED,
    "AuthFailure": ErrorKind.CREDENTIALS,
    "RequestExpired": ErrorKind.CREDENTIALS,
    "ExpiredToken": ErrorKind.CREDENTIALS,
    "InvalidClientTokenId": ErrorKind.CREDENTIALS,
    "SignatureDoesNotMatch": ErrorKind.CREDENTIALS,
}
_BY_STATUS = {401: ErrorKind.CREDENTIALS, 403: ErrorKind.DENIED, 429: ErrorKind.THROTTLED}
_HINTS = {
    ErrorKind.CREDENTIALS: "check the clock and that {region} is enabled, then " + _SIGN_IN,
    ErrorKind.DENIED: "allow {service}:{operation}, as {policy} does",
    ErrorKind.NOT_FOUND: "check that the credentials are for the right account",
    ErrorKind.QUOTA: "ask AWS for more quota in {region}",
}
_LAUNCHING = ("RunInstances", "DescribeLaunchTemplateVersions")
_REPLACING = (*_LAUNCHING, "TerminateInstances", "SetInstanceHealth")


class RegionClient:
    """The client of one region of one account. boto3 blocks, so each call runs on a thread."""

    def __init__(self, name: str, fleet: Ec2Fleet) -> None:
        self.name = name
        self.outage_detector = _OutageDetector()  # watches listing calls only
        self._fleet = fleet
        self._login = _AwsLogin(fleet, name)
        self._limiter = _limiter_for(name, fleet)
        self._threads = {lane: DaemonThreads("ec2", _THREADS) for lane in _LANES}

    async def read(self, method: str, **parameters: Any) -> Json:
        return await with_retries(partial(self._call, "machines", method, parameters))

    async def read_extra(self, method: str, **parameters: Any) -> Json:
        """A read that we can do without. It is tried once, and delays no other kind of call."""
        return await self._call("extras", method, parameters)

    async def pages(self, method: str, **parameters: Any) -> AsyncIterator[Json]:
        """Yield each page. boto3's paginator is not used, as it cannot be retried or cancelled."""
        visited = set()
        parameters["MaxResults"] = _PAGE_SIZE
        while True:
            page = await with_retries(partial(self._call, "listings", method, parameters))
            yield page
            if not (token := page.get("NextToken")):
                return
            if token in visited:
                raise bad_answer("EC2's pages link in a loop")
            visited.add(token)
            parameters["NextToken"] = token

    async def act(self, method: str, **parameters: Any) -> Json:
        """One request, never repeated."""
        return await self._call("actions", method, parameters)

    def close(self) -> None:
        self._login.close()

    async def _call(self, lane: str, method: str, parameters: Json) -> Json:
        threads = self._threads[lane]
        service: Service = "autoscaling" if method in _AUTO_SCALING else "ec2"
        watched = self.outage_detector.waiting if lane == "listings" else nullcontext
        with watched():  # sign in first, or permits would pile up behind a slow sign-in
            client = await self._client(threads, service)
        async with self._limiter.permit(_cost_of(method, lane)):
            with watched():
                call = partial(getattr(client, method), **parameters)
                return await self._request(threads, service, method, call)

    async def _request(
        self, threads: DaemonThreads, service: Service, method: str, call: Callable[[], Json]
    ) -> Json:
        try:
            answer = await threads.run(partial(self.outage_detector.timed, call))
        except ClientError as cause:
            status = cause.response["ResponseMetadata"]["HTTPStatusCode"]
            note_answer(method, status, cause.response.get("Error"))
            error = _parse_error(cause, service, self.name)
            if error.failure.kind is ErrorKind.CREDENTIALS:
                self._sign_out()
            raise error from None
        except ParamValidationError as cause:
            raise cloud_error(ErrorKind.UNSUPPORTED, "InvalidParameter", str(cause)) from None
        except ResponseParserError:  # such as a proxy's error page
            detail = f"EC2 in {self.name} sent an answer that is not XML"
            raise bad_answer(detail) from None
        except BotoCoreError as cause:
            code = TIMED_OUT if isinstance(cause, ReadTimeoutError) else "Unreachable"
            raise cloud_error(ErrorKind.UNCERTAIN, code, f"EC2 in {self.name}: {cause}") from None
        note_answer(method, 200, {key: answer[key] for key in answer if key != "ResponseMetadata"})
        return answer

    async def _client(self, threads: DaemonThreads, service: Service) -> BaseClient:
        """Sign in separately from the request, so that a failure is known to have sent nothing."""
        try:
            async with asyncio.timeout(LOGIN_SECONDS):
                return await threads.run(partial(self._login.client, service))
        except Exception as cause:
            self._sign_out()
            raise sign_in_failure(cause, self._fleet) from None

    def _sign_out(self) -> None:
        self._login = _AwsLogin(self._fleet, self.name)  # a new login rereads the credentials


def _limiter_for(region: str, fleet: Ec2Fleet) -> RateLimiter:
    """Two roles in one account have separate clients, but share the account's rate limits."""
    key = (asyncio.get_running_loop(), region, fleet.endpoint_url, fleet.identity)
    return _limiters.setdefault(key, RateLimiter("EC2"))


def _cost_of(method: str, lane: str) -> CallCost:
    if method in _ACTION_RATES:
        return CallCost((TokenBucket(method, *_ACTION_RATES[method]),), lane, api="actions")
    bucket = TokenBucket(method, *_READ_RATES.get(method, _NARROW_READ_RATE))
    return CallCost((bucket,), lane, api=method)


class _OutageDetector:
    """Tells a region that is slow from one that has stopped answering."""

    def __init__(self) -> None:
        self._timeout = _SILENCE_SECONDS
        self._waiting_since: list[float] = []

    @property
    def is_silent(self) -> bool:
        return any(time.monotonic() - since > self._timeout for since in self._waiting_since)

    def note_outage(self) -> None:
        """Use a shorter timeout until the region answers again."""
        self._timeout = _SILENCE_IN_AN_OUTAGE_SECONDS

    @contextmanager
    def waiting(self) -> Iterator[None]:
        since = time.monotonic()
        self._waiting_since.append(since)
        try:
            yield
        finally:
            self._waiting_since.remove(since)

    def timed(self, request: Callable[[], T]) -> T:
        """Time a request on its own thread, so that an answer counts even after we stop waiting."""
        began = time.monotonic()
        answer = request()
        usual = max(_SILENCE_SECONDS, self._timeout)
        self._timeout = max(usual, 2 * (time.monotonic() - began))
        return answer


class _AwsLogin:
    """Credentials, and the boto3 clients that use them. Every method blocks.

    Each region signs in separately, so that an STS outage in one affects no other. The underlying
    botocore session is used for what boto3 has no argument for: renewing a role, sharing API
    models, and configuring the sign-in itself.
    """

    def __init__(self, fleet: Ec2Fleet, region: str) -> None:
        self._fleet = fleet
        self._region = region
        self._lock = threading.Lock()
        self._session: boto3.Session | None = None
        self._clients: dict[str, BaseClient] = {}

    def client(self, service: Service) -> BaseClient:
        """The service's client, after renewing its credentials if they are about to expire."""
        with self._lock:
            session = self._session = self._session or self._sign_in()
            if service not in self._clients:
                self._clients[service] = self._connect(session, service)
        _remember_keys(_credentials(session))
        return self._clients[service]

    def close(self) -> None:
        for client in list(self._clients.values()):
            client.close()

    def _sign_in(self) -> boto3.Session:
        own = self._new_session()
        source = _credentials(own)
        if not self._fleet.role_arn:
            return own

        def sts(service: Service, **keys: Any) -> BaseClient:
            _remember_keys(source)
            return self._connect(own, service, **keys)

        # boto3 renews a role only if a profile names it, so build the same mechanism by hand.
        name = {"RoleSessionName": "fleetwatch"}  # as CloudTrail will show it
        fetcher = AssumeRoleCredentialFetcher(sts, source, self._fleet.role_arn, name)
        role = DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")
        return self._new_session(role)

    def _new_session(self, role: Credentials | None = None) -> boto3.Session:
        core = botocore.session.Session()
        session = boto3.Session(
            botocore_session=core, profile_name=self._fleet.profile, region_name=self._region
        )
        # Do this after creating the boto3.Session, which appends to its loader's search path.
        core.register_component("data_loader", _API_MODELS)
        # A client's own arguments would not reach the STS and SSO clients that a profile makes.
        core.set_config_variable("sts_regional_endpoints", "regional")
        if self._fleet.ca_file:
            core.set_config_variable("ca_bundle", str(self._fleet.ca_file))
        if role:
            core.register_component(
                "credential_provider", CredentialResolver([_FixedCredentials(role)])
            )
        return session

    def _connect(self, session: boto3.Session, service: Service, **keys: Any) -> BaseClient:
        url = self._fleet.endpoint_url
        if url and service != "ec2" and _serves_ec2_alone(url):
            url = None
        client = session.client(service, endpoint_url=url, config=_CONFIG, **keys)
        install_fast_parser(client)
        return client


class _FixedCredentials(CredentialProvider):
    """Gives a session the role's credentials, in place of its usual chain."""

    METHOD = "assume-role"

    def __init__(self, credentials: Credentials) -> None:
        self._credentials = credentials

    def load(self) -> Any:
        return self._credentials


def _credentials(session: boto3.Session) -> Credentials:
    credentials: Credentials | None = session.get_credentials()
    if credentials is None:
        raise NoCredentialsError
    return credentials


def _remember_keys(credentials: Credentials) -> None:
    """Register the keys for redaction, in case a server's answer quotes them."""
    keys = credentials.get_frozen_credentials()  # renews them if they are about to expire
    remember_secrets(keys.access_key, keys.secret_key, keys.token)


def _serves_ec2_alone(url: str) -> bool:
    """An EC2-only endpoint has "ec2" in its host name. A gateway or emulator serves all APIs."""
    return not {"ec2", "ec2-fips"}.isdisjoint((urlsplit(url).hostname or "").split("."))


def _parse_error(error: ClientError, service: str, region: str) -> CloudError:
    report = error.response.get("Error", {})
    status = error.response["ResponseMetadata"]["HTTPStatusCode"]
    code = report.get("Code") or f"HTTP{status}"
    message = report.get("Message") or "EC2 gave no reason"
    message = message.partition(" Encoded authorization failure message")[0]

    kind = _BY_CODE.get(code) or _BY_STATUS.get(status, ErrorKind.UNCERTAIN)
    operation = error.operation_name
    policy = "iam-policy-replace" if operation in _REPLACING else "iam-policy"
    hint = _HINTS.get(kind, "").format(
        service=service, operation=operation, region=region, policy=shipped(f"docs/{policy}.json")
    )
    if operation in _LAUNCHING and status == 400 and kind is not ErrorKind.CREDENTIALS:
        if code == "Unsupported":  # that zone does not offer that type
            kind = ErrorKind.CAPACITY
        elif code.startswith(("Invalid", "Missing")):
            kind, hint = ErrorKind.UNSUPPORTED, "check launch_template, subnets and instance_types"
    if "KMS" in code and 400 <= status < 500:
        kind, hint = ErrorKind.DENIED, KMS_HINT
    if code in _LAUNCH_HINTS:
        kind, hint = ErrorKind.DENIED, _LAUNCH_HINTS[code]
    headers = error.response["ResponseMetadata"].get("HTTPHeaders", {})
    wait = parse_retry_after(headers.get("retry-after"))
    if kind is ErrorKind.THROTTLED and not wait:
        wait = random.uniform(*_THROTTLE_SECONDS)
    return cloud_error(kind, code, f"{code} in {region}: {message}", hint, wait)


def sign_in_failure(cause: Exception, fleet: Ec2Fleet) -> CloudError:
    who, hint = "to AWS", _SIGN_IN
    if fleet.profile:
        who = f"to AWS with the profile {fleet.profile}"
        hint = f"run `aws configure` or `aws sso login`, with `--profile {fleet.profile}`"
    if isinstance(cause, ProfileNotFound):
        hint = "`aws configure list-profiles` shows the profiles that this user has"
    denied = (
        isinstance(cause, ClientError) and cause.response["Error"].get("Code") == "AccessDenied"
    )
    if fleet.role_arn and denied:
        who = f"as {fleet.role_arn}"
        hint = (
            "allow the caller sts:AssumeRole on that role, and name it in the role's trust policy"
        )
    detail = f"cannot sign in {who}: {str(cause) or 'no credentials in time'}"
    return cloud_error(ErrorKind.CREDENTIALS, "SignInFailed", detail, hint)

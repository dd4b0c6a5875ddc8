"""What passes to and from a cloud in one call: a launch request, an operation, a failure."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum


class ErrorKind(StrEnum):
    """A cloud's error codes, sorted by what we do about them."""

    CAPACITY = "capacity"  # none free, or none under the spot price
    QUOTA = "quota"
    THROTTLED = "throttled"
    CREDENTIALS = "credentials"  # missing, wrong or expired
    DENIED = "denied"  # a permission is missing
    PROTECTED = "protected"  # a resource lock, or stop protection
    UNSUPPORTED = "unsupported"  # will never work as asked
    WRONG_STATE = "wrong_state"  # not now: look again
    REFUSED = "refused"  # the user's own command exited with an error
    NOT_FOUND = "not_found"
    UNCERTAIN = "uncertain"  # no usable answer, so the call may have taken effect

    @property
    def is_transient(self) -> bool:
        return self in (ErrorKind.THROTTLED, ErrorKind.WRONG_STATE, ErrorKind.UNCERTAIN)


@dataclass(frozen=True, slots=True)
class CloudFailure:
    """Why a call to a cloud did not work."""

    kind: ErrorKind
    code: str  # the cloud's own error code
    message: str  # one line, free of secrets: the cause, then the hint
    retry_after: float | None = None
    hint: str = ""  # what a person can do about it

    @property
    def cause(self) -> str:
        """The message without its hint."""
        return self.message.removesuffix(f"; {self.hint}")

    @property
    def is_own_rate_limit(self) -> bool:
        """Whether our own rate limiter timed the call out, so that it never reached the cloud."""
        return self.code == "Paced"


class OperationProgress(StrEnum):
    """How far the cloud has got with a call that it accepted."""

    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    FORGOTTEN = "forgotten"  # the cloud cannot or will not say; go by the power state


@dataclass(frozen=True, slots=True)
class Operation:
    """The state of a call that the cloud accepted."""

    progress: OperationProgress
    failure: CloudFailure | None = None  # set when FAILED
    retry_after: float | None = None  # when the cloud would like to be asked again


@dataclass(frozen=True, slots=True)
class LaunchRequest:
    """A request for one new machine."""

    token: str  # an idempotency token: repeating the request makes no second machine
    region: str
    template: str  # an id or a name, with ":VERSION" if the config gives one
    tags: Mapping[str, str]
    subnet: str | None = None  # these two override the template's
    size: str | None = None

"""How a call to a cloud can turn out."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

# PART operation


class ErrorKind(StrEnum):
    CAPACITY = "capacity"  # none free, or none under the spot price
    QUOTA = "quota"
    THROTTLED = "throttled"
    CREDENTIALS = "credentials"  # missing, wrong or expired
    DENIED = "denied"  # a right is missing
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
        """The call waited too long for its turn here, and the cloud never heard of it."""
        return self.code == "Paced"


class OperationProgress(StrEnum):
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


# PART launch
# A request for one new machine.


@dataclass(frozen=True, slots=True)
class LaunchRequest:
    token: str  # however often it is sent, the cloud makes one machine of it
    region: str
    template: str  # an id or a name, with ":VERSION" if the config gives one
    tags: Mapping[str, str]
    subnet: str | None = None  # these two override the template's
    size: str | None = None

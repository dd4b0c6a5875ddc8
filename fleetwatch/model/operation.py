"""How a call to a cloud can turn out."""

from dataclasses import dataclass
from enum import StrEnum


class Trouble(StrEnum):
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
    def is_passing(self) -> bool:
        return self in (Trouble.THROTTLED, Trouble.WRONG_STATE, Trouble.UNCERTAIN)


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a call to a cloud did not work."""

    kind: Trouble
    code: str  # the cloud's own error code
    message: str  # one line, free of secrets: the cause, then the hint
    retry_after: float | None = None
    hint: str = ""  # what a person can do about it

    @property
    def cause(self) -> str:
        """The message without its hint."""
        return self.message.removesuffix(f"; {self.hint}")

    @property
    def is_own_pacing(self) -> bool:
        """The call waited too long for its turn here, and the cloud never heard of it."""
        return self.code == "Paced"


class Progress(StrEnum):
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    FORGOTTEN = "forgotten"  # the cloud cannot or will not say; go by the power state


@dataclass(frozen=True, slots=True)
class Operation:
    """The state of a call that the cloud accepted."""

    progress: Progress
    failure: Failure | None = None  # set when FAILED
    retry_after: float | None = None  # when the cloud would like to be asked again

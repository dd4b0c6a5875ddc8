"""How often a failed call or hook is tried again, and how long to wait first."""

from collections.abc import Mapping
from dataclasses import dataclass

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.repair import RepairStep
from fleetwatch.util.backoff import backoff

_FIRST_WAIT = 15
_LONGEST_WAIT = 5 * 60
_SHORT_FIRST_WAIT = 2  # for throttling or a wrong state, which pass quickly

_TRANSIENT_TRIES = 6  # after so many, a transient error is taken to be lasting


@dataclass(frozen=True, slots=True)
class RetryLimit:
    """How often one step of a repair is tried."""

    tries: int
    # If giving up could leave the machine off, keep trying at this interval after `tries`.
    then_every: float | None = None


RETRY_LIMITS: Mapping[RepairStep, RetryLimit] = {
    RepairStep.DRAIN: RetryLimit(2),  # a crash can cut it short
    RepairStep.STOP: RetryLimit(3, then_every=3600),  # only if it is stuck stopping
    RepairStep.START: RetryLimit(6, then_every=300),
    # The power state cannot show whether these two arrived, so they are never repeated.
    RepairStep.REBOOT: RetryLimit(1),
    RepairStep.REDEPLOY: RetryLimit(1),
    RepairStep.REPLACE: RetryLimit(3),
    RepairStep.VERIFY: RetryLimit(3),  # starts after which the machine went off again
}


def retry_delay(tries: int, first: float = _FIRST_WAIT) -> float:
    """Seconds to wait after so many failed tries."""
    return backoff(tries - 1, first=first, longest=_LONGEST_WAIT)


def delay_after_failure(failure: CloudFailure, tries: int, jitter: float) -> float:
    """Seconds to wait, and never less than the cloud asks. `jitter` is random, from 0 to 1."""
    is_brief = failure.kind in (ErrorKind.WRONG_STATE, ErrorKind.THROTTLED)
    wait = retry_delay(tries, _SHORT_FIRST_WAIT if is_brief else _FIRST_WAIT)
    return max(wait * (1 - jitter / 5), failure.retry_after or 0)


def may_pass_soon(failure: CloudFailure, tries: int) -> bool:
    """Whether the failure is likely to end by itself, so that it need not be reported yet."""
    return failure.is_own_rate_limit or (failure.kind.is_transient and tries < _TRANSIENT_TRIES)

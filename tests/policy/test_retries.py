"""Delays between tries, against "A repair's steps" in docs/safety.md."""

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.policy import retries
from tests.policy.builders import a_failure, cases


@cases(
    "tries, seconds",
    {"15 s at first": (1, 15), "then doubling": (3, 60), "5 minutes at most": (10_000, 300)},
)
def test_the_delay_before_a_retry(tries, seconds):
    assert retries.retry_delay(tries) == seconds


@cases(
    "failure, jitter, least, most",
    {
        "the usual delay": (a_failure(ErrorKind.CAPACITY), 0, 15, 15),
        "jitter only shortens it a little": (a_failure(ErrorKind.CAPACITY), 1, 10, 14),
        "a passing state is retried sooner": (a_failure(ErrorKind.WRONG_STATE), 0, 1, 5),
        "Retry-After is obeyed": (a_failure(ErrorKind.THROTTLED, retry_after=900), 1, 900, 900),
    },
)
def test_the_delay_after_a_first_failure(failure, jitter, least, most):
    assert least <= retries.delay_after_failure(failure, 1, jitter) <= most


@cases(
    "failure, tries, expected",
    {
        "throttling": (a_failure(ErrorKind.THROTTLED), 1, True),
        "not throttling that goes on": (a_failure(ErrorKind.THROTTLED), 20, False),
        "our own rate limit, always": (a_failure(ErrorKind.THROTTLED, "Paced"), 20, True),
        "not a missing right": (a_failure(ErrorKind.DENIED), 1, False),
    },
)
def test_what_may_pass_soon(failure, tries, expected):
    assert retries.may_pass_soon(failure, tries) is expected

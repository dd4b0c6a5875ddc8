"""An error keeps its hint apart from its cause."""

import pytest

from fleetwatch.clouds.protocol import cloud_error
from fleetwatch.model.cloud_calls import ErrorKind


@pytest.mark.parametrize(
    ("cause", "hint", "message"),
    [
        ("it is locked", "remove the lock", "it is locked; remove the lock"),
        ("one thing; another", "", "one thing; another"),
        ("it is denied", "check this; then that", "it is denied; check this; then that"),
    ],
)
def test_the_message_is_the_cause_and_then_the_hint(cause, hint, message):
    failure = cloud_error(ErrorKind.DENIED, "Code", cause, hint).failure

    assert failure.message == message
    assert failure.cause == cause
    assert failure.hint == hint

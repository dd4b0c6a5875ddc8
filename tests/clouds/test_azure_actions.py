"""Every way in which an action on Azure, or a poll of it, can be answered."""

import pytest

from fleetwatch.model.cloud_calls import ErrorKind, Operation, OperationProgress
from fleetwatch.model.machine import Action
from tests.clouds.azure_bodies import refusal, serve, vm
from tests.clouds.helpers import failure_of
from tests.clouds.replay import DROP, Reply


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (refusal(409, "SkuNotAvailable"), ErrorKind.CAPACITY),
        (refusal(409, "SpotPriceGreaterThanProvidedMaxPrice"), ErrorKind.CAPACITY),
        (refusal(409, "OperationNotAllowed", "Exceeds the approved Cores quota"), ErrorKind.QUOTA),
        (refusal(429, "OperationNotAllowed", "quota", retry_after="1"), ErrorKind.THROTTLED),
        (refusal(401, "ExpiredAuthenticationToken"), ErrorKind.CREDENTIALS),
        (refusal(403, "AuthorizationFailed"), ErrorKind.DENIED),
        (refusal(409, "ScopeLocked"), ErrorKind.PROTECTED),
        (refusal(400, "BadRequest"), ErrorKind.UNSUPPORTED),
        (refusal(409, "OperationNotAllowed", retry_after="1"), ErrorKind.WRONG_STATE),
        (refusal(404, "NotFound"), ErrorKind.NOT_FOUND),
        (refusal(409, "MissingSubscriptionRegistration"), ErrorKind.UNCERTAIN),
        (refusal(500, "OperationNotAllowed"), ErrorKind.UNCERTAIN),
        (Reply("<html>", 503), ErrorKind.UNCERTAIN),
        (DROP, ErrorKind.UNCERTAIN),
    ],
)
async def test_a_failed_action_is_classified_and_sent_once(azure, replay, reply, kind):
    serve(replay, vm())
    replay.on("deallocate", reply)
    watched = azure()
    failure = await failure_of(watched.cloud.begin(Action.STOP, await watched.only()))
    assert failure.kind is kind
    assert [call.name for call in replay.seen if call.method == "POST"] == ["deallocate"]


@pytest.mark.parametrize("action", [Action.STOP, Action.REPLACE])
async def test_an_ephemeral_vm_is_never_given_up(azure, replay, action):
    serve(replay, vm(storageProfile={"osDisk": {"diffDiskSettings": {"option": "Local"}}}))
    watched = azure()
    failure = await failure_of(watched.cloud.begin(action, await watched.only()))
    assert failure.kind is ErrorKind.UNSUPPORTED
    assert "ephemeral" in failure.message
    assert {call.method for call in replay.seen} == {"GET"}


def ended(status, code):
    return {"status": status, "error": {"code": code}}


@pytest.mark.parametrize(
    ("header", "reply", "progress", "kind"),
    [
        ("Azure-AsyncOperation", ended("Failed", "AllocationFailed"), "failed", "capacity"),
        ("Azure-AsyncOperation", ended("Failed", "VMStartTimedOut"), "failed", "uncertain"),
        ("Azure-AsyncOperation", ended("Canceled", "OperationPreempted"), "failed", "wrong_state"),
        ("Azure-AsyncOperation", {"status": "Failed"}, "failed", "uncertain"),
        ("Azure-AsyncOperation", refusal(404, "NotFound"), "forgotten", None),
        ("Azure-AsyncOperation", refusal(403, "AuthorizationFailed"), "forgotten", None),
        ("Location", Reply("", 202), "running", None),
        ("Location", Reply("", 200), "succeeded", None),
        ("Location", refusal(409, "AllocationFailed"), "failed", "capacity"),
        ("Location", refusal(404, "NotFound"), "forgotten", None),
    ],
)
async def test_a_poll_says_how_the_call_stands(azure, replay, header, reply, progress, kind):
    serve(replay, vm())
    replay.on("start", Reply("", 202, {header: f"{replay.url}/operation"}))
    replay.on("operation", reply)
    watched = azure()
    token = await watched.cloud.begin(Action.START, await watched.only())
    operation = await watched.cloud.poll(token)
    assert (operation.progress, operation.failure and operation.failure.kind) == (progress, kind)


@pytest.mark.parametrize("reply", [refusal(500, "Oops"), "<html>", ""])
async def test_a_failed_poll_is_not_a_failed_action(azure, replay, reply):
    replay.on("operation", reply, Reply({"status": "InProgress"}, 200, {"Retry-After": "7"}))
    cloud, token = azure().cloud, f"{replay.url}/operation"
    assert (await failure_of(cloud.poll(token))).kind is ErrorKind.UNCERTAIN
    assert await cloud.poll(token) == Operation(OperationProgress.RUNNING, retry_after=7)

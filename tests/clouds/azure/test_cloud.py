"""Reading one Azure VM, acting on it, and polling the action."""

import pytest

from fleetwatch.model.cloud_calls import ErrorKind, Operation, OperationProgress
from fleetwatch.model.machine import Action
from tests.clouds.azure.bodies import error_reply, serve, vm
from tests.clouds.helpers import carry_out, end_of, failure_of
from tests.clouds.replay import Reply


async def test_an_azure_too_old_to_force_is_asked_plainly(lab, fleet):
    await lab.add("vm")
    lab.fail("deallocate", status=400, code="NoRegisteredProviderFound")
    watched = fleet()
    await carry_out(watched.cloud, Action.STOP, await watched.only(), force=True)


async def test_an_azure_start_fails_late_for_capacity_and_can_be_forgotten(lab, fleet):
    await lab.add("vm", running=False)
    lab.capacity = lab.throttling = False
    watched = fleet()
    token = await watched.cloud.begin(Action.START, await watched.only())
    assert (await end_of(fleet().cloud, token)).failure.kind is ErrorKind.CAPACITY
    lab.forget_operations()
    assert (await watched.cloud.poll(token)).progress is OperationProgress.FORGOTTEN


@pytest.mark.parametrize("action", [Action.STOP, Action.REPLACE])
async def test_an_ephemeral_vm_is_never_given_up(azure, replay, action):
    serve(replay, vm(storageProfile={"osDisk": {"diffDiskSettings": {"option": "Local"}}}))
    watched = azure()
    failure = await failure_of(watched.cloud.begin(action, await watched.only()))
    assert failure.kind is ErrorKind.UNSUPPORTED
    assert "ephemeral" in failure.message
    assert {call.method for call in replay.requests} == {"GET"}


def ended(status, code):
    return {"status": status, "error": {"code": code}}


@pytest.mark.parametrize(
    ("header", "reply", "progress", "kind"),
    [
        ("Azure-AsyncOperation", ended("Failed", "AllocationFailed"), "failed", "capacity"),
        ("Azure-AsyncOperation", ended("Failed", "VMStartTimedOut"), "failed", "uncertain"),
        ("Azure-AsyncOperation", ended("Canceled", "OperationPreempted"), "failed", "wrong_state"),
        ("Azure-AsyncOperation", {"status": "Failed"}, "failed", "uncertain"),
        ("Azure-AsyncOperation", error_reply(404, "NotFound"), "forgotten", None),
        ("Azure-AsyncOperation", error_reply(403, "AuthorizationFailed"), "forgotten", None),
        ("Location", Reply("", 202), "running", None),
        ("Location", Reply("", 200), "succeeded", None),
        ("Location", error_reply(409, "AllocationFailed"), "failed", "capacity"),
        ("Location", error_reply(404, "NotFound"), "forgotten", None),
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


@pytest.mark.parametrize("reply", [error_reply(500, "Oops"), "<html>", ""])
async def test_a_failed_poll_is_not_a_failed_action(azure, replay, reply):
    replay.on("operation", reply, Reply({"status": "InProgress"}, 200, {"Retry-After": "7"}))
    cloud, token = azure().cloud, f"{replay.url}/operation"
    assert (await failure_of(cloud.poll(token))).kind is ErrorKind.UNCERTAIN
    assert await cloud.poll(token) == Operation(OperationProgress.RUNNING, retry_after=7)


async def test_a_name_with_a_new_id_is_another_machine(azure, replay):
    serve(replay, vm())
    replay.on("vm", vm(vmId="new"))
    watched = azure()
    assert await watched.cloud.get(await watched.only()) is None


@pytest.mark.parametrize(
    "reply",
    [
        error_reply(404, "SubscriptionNotFound"),
        error_reply(403, "AuthorizationFailed"),
        Reply("<html>", 404),
        {},
    ],
)
async def test_a_vm_that_cannot_be_read_is_not_gone(azure, replay, reply):
    serve(replay, vm())
    replay.on("vm", reply)
    watched = azure()
    await failure_of(watched.cloud.get(await watched.only()))


@pytest.mark.parametrize("code", ["NotFound", "ResourceNotFound"])
async def test_either_404_means_that_a_vm_is_gone(azure, replay, code):
    serve(replay, vm())
    replay.on("vm", Reply({"error": {"code": code, "message": "It is not there."}}, 404))
    watched = azure()
    assert await watched.cloud.get(await watched.only()) is None


@pytest.mark.parametrize(
    ("status", "code", "progress", "kind"),
    [
        ("InProgress", None, OperationProgress.RUNNING, None),
        ("Succeeded", None, OperationProgress.SUCCEEDED, None),
        ("Failed", "ZonalAllocationFailed", OperationProgress.FAILED, ErrorKind.CAPACITY),
    ],
)
async def test_an_azure_operation_is_followed(azure, replay, status, code, progress, kind):
    error = {"error": {"code": code, "message": "The zone is full."}} if code else {}
    serve(replay, vm())
    replay.on("start", Reply("", 202, {"Azure-AsyncOperation": f"{replay.url}/operations/7?p=1"}))
    replay.on("7", {"startTime": "2025-06-02T03:15:00.1234567+00:00", "status": status, **error})
    watched = azure()

    token = await watched.cloud.begin(Action.START, await watched.only())
    operation = await watched.cloud.poll(token)

    assert (operation.progress, operation.failure and operation.failure.kind) == (progress, kind)

"""Actions on a VM, and the long-running operations that they become."""

from collections.abc import Mapping

from fleetwatch.clouds.azure import rates, refs
from fleetwatch.clouds.azure.arm import Arm
from fleetwatch.clouds.azure.errors import refusal
from fleetwatch.clouds.azure.http import Answer
from fleetwatch.clouds.protocol import CloudError
from fleetwatch.clouds.reporting import error
from fleetwatch.model.machine import Action, Machine
from fleetwatch.model.operation import Operation, Progress, Trouble

_VERBS = {
    Action.START: "start",
    Action.STOP: "deallocate",
    Action.REBOOT: "restart",
    Action.REDEPLOY: "redeploy",
}
_FORCE = {"forceDeallocate": "true", "api-version": "2025-11-01"}  # the first version to have it
# How a cloud without that version, or that feature, turns the request away before acting on it.
_CANNOT_FORCE = (
    "NoRegisteredProviderFound",
    "InvalidApiVersionParameter",
    "InvalidResourceType",
    "InvalidParameter",
    "BadRequest",
)
# Marks a token from the Location header, which answers by HTTP status and not by a body.
_BY_STATUS = "#location"
_ABOUT_THE_POLL = (Trouble.UNCERTAIN, Trouble.THROTTLED, Trouble.CREDENTIALS)


async def begin(
    arm: Arm, action: Action, machine: Machine, query: Mapping[str, str] | None = None
) -> str | None:
    url = arm.url(f"{machine.ref}/{_VERBS[action]}", query)
    return _token(arm, await arm.send("POST", url, rates.action(action, machine.ref)))


async def begin_forced_stop(arm: Arm, machine: Machine) -> str | None:
    if refs.uniform_set_of(machine.ref):  # whose members cannot be forced
        return await begin(arm, Action.STOP, machine)
    try:
        return await begin(arm, Action.STOP, machine, _FORCE)
    except CloudError as problem:
        if problem.failure.code not in _CANNOT_FORCE:
            raise
    return await begin(arm, Action.STOP, machine)


def _token(arm: Arm, answer: Answer) -> str | None:
    for header, mark in (("azure-asyncoperation", ""), ("location", _BY_STATUS)):
        if arm.owns(url := answer.headers.get(header, "")):
            return url + mark
    return None


async def poll(arm: Arm, token: str) -> Operation:
    url = token.removesuffix(_BY_STATUS)
    by_status = url != token
    if not arm.owns(url):
        return Operation(Progress.FORGOTTEN)
    try:
        answer = await arm.send("GET", url, rates.poll(url))
    except CloudError as problem:
        if problem.failure.kind in _ABOUT_THE_POLL:
            raise
        if by_status and problem.failure.kind not in (Trouble.NOT_FOUND, Trouble.DENIED):
            return Operation(Progress.FAILED, problem.failure)
        return Operation(Progress.FORGOTTEN)
    return _outcome(answer, by_status)


def _outcome(answer: Answer, by_status: bool) -> Operation:
    status = str(answer.body.get("status", "")).lower() if isinstance(answer.body, dict) else ""
    if status in ("failed", "canceled"):
        return Operation(Progress.FAILED, refusal(answer.status, answer.body).failure)
    if status == "succeeded":
        return Operation(Progress.SUCCEEDED)
    if status or answer.status == 202:
        return Operation(Progress.RUNNING, retry_after=answer.retry_after)
    if by_status:
        return Operation(Progress.SUCCEEDED)
    raise error(Trouble.UNCERTAIN, "BadAnswer", "Azure did not say how the operation stands")

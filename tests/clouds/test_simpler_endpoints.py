"""An endpoint that lacks the optional reads still gives its plain machines."""

from collections import Counter

import pytest

from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.machine import Power

OPTIONAL = {
    "azure": ("list_sets", "list_status", "health", "activity_log"),
    "ec2": ("DescribeInstanceStatus", "DescribeSpotInstanceRequests"),
}


@pytest.mark.parametrize("cloud", OPTIONAL)
@pytest.mark.parametrize(
    ("status", "code"),
    [(400, "NoRegisteredProviderFound"), (404, "InvalidResourceType"), (501, "NotImplemented")],
)
async def test_plain_machines_are_listed_and_read(lab, fleet, cloud, status, code):
    await lab.add("on", cloud)
    await lab.add("off", cloud)
    await lab.stop("off")
    for call in OPTIONAL[cloud]:
        lab.fail(call, status=status, code=code, times=None)
    watched = fleet()
    machines = await watched.machines()
    assert (machines["on"].power, machines["off"].power) == (Power.RUNNING, Power.STOPPED)
    assert await watched.cloud.get(machines["on"]) == machines["on"]


async def test_azure_is_not_asked_again_at_once_for_what_it_lacks(lab, fleet):
    await lab.add("vm")
    await lab.add_scale_set("u", 1)
    for call in ("list_status", "list_members"):
        lab.fail(call, status=501, code="NotImplemented", times=None)
    assert list(await fleet().machines()) == ["vm"]
    calls = Counter(call.name for call in lab.calls)
    assert calls["list_status"] == calls["list_members"] == 1


async def test_sets_that_were_shown_are_never_done_without(lab, fleet):
    lab.page_size = 1
    for name in "ab":
        await lab.add_scale_set(name, 1)
    watched = fleet()
    lab.fail("list_sets", status=400, code="Odd", page=2)
    assert isinstance(await watched.listing(), CloudFailure)
    assert len(await watched.machines()) == 2
    lab.fail("list_sets", status=400, code="Odd")
    assert isinstance(await watched.listing(), CloudFailure)


async def test_an_error_page_from_a_proxy_is_tried_again(lab, fleet):
    await lab.add("vm", "ec2")
    lab.fail("DescribeInstances", status=502, body="<!doctype html><p>Bad gateway")
    assert list(await fleet().machines()) == ["vm"]

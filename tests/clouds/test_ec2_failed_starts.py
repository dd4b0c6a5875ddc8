"""Starts that EC2 accepts and then gives up: the real SDK against the lab."""

import pytest

from fleetwatch.lab import model
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.ec2_bodies import instance, instances, request, requests, spot
from tests.clouds.helpers import failure_of
from tests.support.waiting import until

RIGHTS = ("CreateGrant", "Decrypt", "DescribeKey", "GenerateDataKeyWithoutPlaintext", "ReEncrypt")
NEW_REASON = {"Code": "Client.Novel", "Message": "Client.Novel: Something new"}


async def after_a_failed_start(lab, fleet, *reason, spot=False):
    lab.timings.spot_request_lag = 0
    vm = await lab.add("vm", "ec2", spot=spot, running=False)
    lab.ec2.fail_starts("vm", *reason)
    await lab.start("vm")
    await until(lambda: vm.power is model.Power.STOPPED)
    return await fleet().only()


@pytest.mark.parametrize("spot", [False, True])
@pytest.mark.parametrize("reason", [(), ("Client.InternalError", "Client error on launch")])
async def test_a_kms_failure_keeps_its_message_and_names_the_rights(lab, fleet, reason, spot):
    machine = await after_a_failed_start(lab, fleet, *reason, spot=spot)
    assert (machine.power, machine.stop.cause) == (Power.STOPPED, StopCause.PLATFORM)
    assert machine.stop.detail.startswith(": ".join(reason) or "Client.InvalidKMSKey.InvalidState")
    assert [right for right in RIGHTS if f"kms:{right}" not in machine.stop.detail] == []

    lab.ec2.allow_starts("vm")
    await fleet().cloud.begin(Action.START, machine)
    await until(lambda: lab.vms["vm"].healthy)


async def test_a_reason_that_is_new_to_us_keeps_its_message(lab, fleet):
    machine = await after_a_failed_start(lab, fleet, "Client.Novel", "Something new", spot=True)
    assert (machine.stop.cause, machine.stop.detail) == (StopCause.PLATFORM, NEW_REASON["Message"])


async def test_a_start_that_is_refused_for_kms_names_the_rights(lab, fleet):
    await lab.add("vm", "ec2", spot=False, running=False)
    lab.fail("StartInstances", status=400, code="InvalidKMSKey.InvalidState")
    watched = fleet()
    failure = await failure_of(watched.cloud.begin(Action.START, await watched.only()))
    assert failure.kind is ErrorKind.DENIED
    assert "kms:CreateGrant" in failure.message


async def test_a_new_reason_does_not_hide_an_eviction(ec2, replay):
    replay.on("DescribeInstances", instances(spot("stopped", StateReason=NEW_REASON)))
    replay.on("DescribeSpotInstanceRequests", requests(request("instance-stopped-no-capacity")))
    assert (await ec2().only()).stop.cause is StopCause.EVICTED


async def test_a_termination_for_a_new_reason_is_not_put_down_to_ec2(ec2, replay):
    replay.on("DescribeInstances", instances(instance("terminated", StateReason=NEW_REASON)))
    assert (await ec2().only()).stop is None

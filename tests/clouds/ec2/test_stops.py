"""Why an instance is off."""

import pytest

from fleetwatch.lab import model
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.ec2.bodies import instance, instances, request, requests, spot
from tests.support.waiting import until

RIGHTS = ("CreateGrant", "Decrypt", "DescribeKey", "GenerateDataKeyWithoutPlaintext", "ReEncrypt")
NEW_REASON = {"Code": "Client.Novel", "Message": "Client.Novel: Something new"}
TAKEN, BY_USER = "instance-terminated-no-capacity", "instance-terminated-by-user"


async def test_an_instance_that_an_experiment_stopped_is_ours_to_start(lab, fleet):
    lab.timings.ec2_restart = 0
    await lab.add("vm", "ec2")
    lab.ec2.experiment_on("vm")
    lab.ec2.give_notice("vm")
    watched = fleet()
    [notice] = (await watched.only()).symptoms
    assert (notice.code, notice.evidence["action"]) == ("cloud.eviction", "stop")
    await lab.evict("vm")

    async def stopped():
        return [machine for machine in await watched.listing() if machine.power is Power.STOPPED]

    [machine] = await until(stopped)
    assert (machine.stop.cause, machine.owner) == (StopCause.EVICTED, "")
    assert Action.START in machine.can
    await watched.cloud.begin(Action.START, machine)
    await until(lambda: lab.vms["vm"].power == "running")


async def test_an_experiments_termination_is_an_eviction(lab, fleet):
    await lab.add("vm", "ec2", one_time=True)
    lab.ec2.experiment_on("vm")
    lab.ec2.withhold_reason("vm")
    await lab.evict("vm")
    assert (await fleet().only()).stop.cause is StopCause.EVICTED


async def test_an_oversubscribed_pool_evicts(ec2, replay):
    status = request("instance-stopped-capacity-oversubscribed", State="disabled")
    replay.on("DescribeInstances", instances(spot("stopped")))
    replay.on("DescribeSpotInstanceRequests", requests(status))
    machine = await ec2().only()
    assert (machine.stop.cause, machine.owner) == (StopCause.EVICTED, "EC2")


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


async def test_a_new_reason_does_not_hide_an_eviction(ec2, replay):
    replay.on("DescribeInstances", instances(spot("stopped", StateReason=NEW_REASON)))
    replay.on("DescribeSpotInstanceRequests", requests(request("instance-stopped-no-capacity")))
    assert (await ec2().only()).stop.cause is StopCause.EVICTED


async def test_a_termination_for_a_new_reason_is_not_put_down_to_ec2(ec2, replay):
    replay.on("DescribeInstances", instances(instance("terminated", StateReason=NEW_REASON)))
    assert (await ec2().only()).stop is None


@pytest.mark.parametrize(
    ("state", "reason", "power", "cause"),
    [
        ("shutting-down", "Server.SpotInstanceTermination", Power.GONE, StopCause.EVICTED),
        ("stopping", "Client.InstanceInitiatedShutdown", Power.STOPPING, StopCause.REQUESTED),
        ("stopped", "Client.InternalError", Power.STOPPED, StopCause.PLATFORM),
        ("stopped", "Something.New", Power.STOPPED, None),
        ("running", "Client.UserInitiatedShutdown", Power.RUNNING, None),
        ("dozing", None, Power.UNKNOWN, None),
    ],
)
async def test_states_and_their_reasons(ec2, replay, state, reason, power, cause):
    replay.on("DescribeInstances", instances(instance(state, reason)))
    machine = await ec2().only()
    assert (machine.power, machine.stop and machine.stop.cause) == (power, cause)


@pytest.mark.parametrize(
    ("reason", "status", "cause"),
    [
        ("Server.SpotInstanceTermination", "fulfilled", StopCause.EVICTED),
        (None, TAKEN, StopCause.EVICTED),
        ("Something.New", "instance-terminated-by-price", StopCause.EVICTED),
        ("Client.InstanceInitiatedShutdown", TAKEN, StopCause.EVICTED),
        ("Client.InstanceInitiatedShutdown", BY_USER, StopCause.REQUESTED),
        ("Client.UserInitiatedShutdown", TAKEN, StopCause.REQUESTED),
        (None, BY_USER, StopCause.REQUESTED),
        ("Server.SpotInstanceTermination", "instance-terminated-by-service", StopCause.REQUESTED),
        ("Server.SpotInstanceShutdown", "instance-stopped-no-capacity", None),
        ("Server.InternalError", BY_USER, StopCause.PLATFORM),
        (None, "fulfilled", None),
    ],
)
async def test_why_it_was_terminated(ec2, replay, reason, status, cause):
    replay.on("DescribeInstances", instances(spot("terminated", reason)))
    replay.on("DescribeSpotInstanceRequests", requests(request(status, Type="one-time")))
    stop = (await ec2().only()).stop
    assert (stop and stop.cause) == cause

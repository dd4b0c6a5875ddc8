"""What the EC2 adapter makes of each kind of instance, recorded or constructed."""

import pytest

from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.ec2_bodies import instance, instances, refusal, request, requests, spot, xml

EVERYTHING = {Action.START, Action.STOP, Action.REBOOT}
NO_STOP = {Action.START, Action.REBOOT}
REBOOT = {Action.REBOOT}


@pytest.mark.parametrize(
    ("file", "name", "power", "cause", "can", "public"),
    [
        ("stopped.xml", "AZ-test", Power.STOPPED, StopCause.REQUESTED, EVERYTHING, None),
        ("pending.xml", "4c858090", Power.STARTING, None, EVERYTHING, "203.0.113.10"),
        ("terminated.json", "i-0a3e363a", Power.GONE, StopCause.REQUESTED, set(), None),
        ("spot_running.json", "i-01db165f", Power.RUNNING, None, NO_STOP, "203.0.113.10"),
    ],
)
async def test_recorded_instances(ec2, replay, recorded, file, name, power, cause, can, public):
    body = recorded(f"ec2/describe_instances_{file}")
    replay.on("DescribeInstances", body if ".xml" in file else xml("DescribeInstances", body))
    found = recorded("ec2/describe_spot_requests_fulfilled.json")["SpotInstanceRequests"]
    replay.on("DescribeSpotInstanceRequests", requests(*found))

    machine = await ec2().only()

    assert machine.name.startswith(name)
    assert (machine.power, machine.stop and machine.stop.cause) == (power, cause)
    assert (machine.can, machine.public_address) == (can, public)
    assert len(replay.calls("DescribeSpotInstanceRequests")) == machine.spot


@pytest.mark.parametrize(
    ("described", "spot_request", "can", "why_not"),
    [
        (spot(), request(), EVERYTHING, ""),
        (spot(), request(Type="one-time"), NO_STOP, "one-time"),
        (spot(), request(State="cancelled"), NO_STOP, "cancelled"),
        (spot(), request(SpotInstanceRequestId="sir-2"), NO_STOP, "missing"),
        (spot(), request(LaunchGroup="all"), NO_STOP, "launch group"),
        (spot(), request(AvailabilityZoneGroup="all"), NO_STOP, "zone group"),
        (spot(), request(ValidUntil="2020-01-01T00:00:00Z"), NO_STOP, "expire"),
        (spot(tags={"aws:ec2:fleet-id": "f"}), request(), NO_STOP, "Fleet"),
        (spot("stopped", "Server.SpotInstanceShutdown"), request(), REBOOT, "only EC2"),
        (spot("stopped"), request("instance-stopped-by-price"), REBOOT, "only EC2"),
        (spot("stopped"), request("instance-stopped-by-user", State="disabled"), EVERYTHING, ""),
        (instance(tags={"aws:autoscaling:groupName": "web"}), request(), REBOOT, "group web"),
        (instance(RootDeviceType="instance-store"), request(), NO_STOP, "instance store"),
        (instance(InstanceLifecycle="capacity-block"), request(), NO_STOP, "capacity-block"),
    ],
)
async def test_only_what_can_start_again_can_stop(
    ec2, replay, described, spot_request, can, why_not
):
    replay.on("DescribeInstances", instances(described))
    replay.on("DescribeSpotInstanceRequests", requests(spot_request))
    watched = ec2()
    machine = await watched.only()
    assert machine.can == can
    assert why_not in machine.why_not
    assert await watched.cloud.get(machine) == machine


async def test_a_spot_instance_is_stopping_until_its_request_agrees(ec2, replay):
    replay.on("DescribeInstances", instances(spot("stopped")))
    replay.on("DescribeSpotInstanceRequests", requests(request("marked-for-stop")))
    assert (await ec2().only()).power is Power.STOPPING


async def test_unreadable_spot_requests_forbid_a_stop_but_not_a_start(ec2, replay, caplog):
    replay.on("DescribeInstances", instances(spot()))
    replay.on("DescribeSpotInstanceRequests", refusal(403, "UnauthorizedOperation"))
    watched = ec2()
    assert (await watched.cloud.get(await watched.only())).can == NO_STOP
    assert caplog.text.count("ec2:DescribeSpotInstanceRequests") == 1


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


async def test_only_nvidia_types_have_a_gpu(ec2, replay):
    nvidia = ["g4dn", "g5", "g5g", "g6e", "gr6", "p3dn", "p5en", "p6-b200"]
    families = [*nvidia, "g4ad", "f2", "inf2", "trn1", "dl1", "m5"]
    found = (instance(InstanceId=family, InstanceType=f"{family}.xlarge") for family in families)
    replay.on("DescribeInstances", instances(*found))
    assert [name for name, m in (await ec2().machines()).items() if m.has_gpu] == nvidia


@pytest.mark.parametrize(
    ("described", "spot_request", "replaceable", "owner"),
    [
        (instance(), request(), False, ""),
        (instance(RootDeviceType="instance-store"), request(), True, ""),
        (spot(), request(Type="one-time"), True, ""),
        (spot(), request(Type="one-time", LaunchGroup="all"), False, ""),
        (spot(), request(Type="one-time", SpotInstanceRequestId="sir-2"), False, ""),
        (spot(RootDeviceType="instance-store"), request(), False, ""),
        (spot("stopped", "Server.SpotInstanceShutdown"), request(), False, "EC2"),
        (spot("terminated"), request(State="open"), False, "EC2"),
        (spot("terminated"), request(State="cancelled"), False, ""),
        (spot("terminated"), request(Type="one-time"), False, ""),
        (spot(tags={"aws:ec2:fleet-id": "f"}), request(Type="one-time"), False, "the EC2 Fleet f"),
        (
            spot(tags={"aws:ec2:fleet-id": "f", "aws:autoscaling:groupName": "web"}),
            request(Type="one-time"),
            True,
            "the Auto Scaling group web",
        ),
    ],
)
async def test_what_may_be_replaced_and_by_whom(
    ec2, replay, described, spot_request, replaceable, owner
):
    replay.on("DescribeInstances", instances(described))
    replay.on("DescribeSpotInstanceRequests", requests(spot_request))
    machine = await ec2().only()
    assert Action.REPLACE not in machine.can
    assert (Action.REPLACE in machine.can_at_a_loss, machine.owner) == (replaceable, owner)

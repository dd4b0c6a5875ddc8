import asyncio
import math

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from tests.support.waiting import until


class Ec2:
    """boto3 in a thread, because the lab answers on this one."""

    def __init__(self, lab, region):
        self._client = boto3.Session().client(
            "ec2",
            region_name=region,
            endpoint_url=lab.ec2_url,
            config=Config(retries={"total_max_attempts": 1}),
        )

    async def call(self, method, **arguments):
        return await asyncio.to_thread(getattr(self._client, method), **arguments)

    async def ids(self, **arguments):
        pages = self._client.get_paginator("describe_instances").paginate(**arguments)
        found = await asyncio.to_thread(list, pages.search("Reservations[].Instances[].InstanceId"))
        return set(found)

    async def instance(self, vm):
        found = await self.call("describe_instances", InstanceIds=[vm.id])
        return found["Reservations"][0]["Instances"][0]

    async def request_status(self, vm):
        ids = [(await self.instance(vm))["SpotInstanceRequestId"]]
        found = await self.call("describe_spot_instance_requests", SpotInstanceRequestIds=ids)
        return found["SpotInstanceRequests"][0]["Status"]["Code"]

    async def refusal(self, method, vm):
        with pytest.raises(ClientError) as caught:
            await self.call(method, InstanceIds=[vm.id])
        return caught.value.response["Error"]["Code"]


@pytest.fixture
def ec2(lab):
    return Ec2(lab, lab.region)


async def test_listings_are_paged_filtered_and_regional(lab, ec2):
    lab.page_size = 1
    a = await lab.add("gpu-a", "ec2", tags={"role": "a*<b>"})
    b = await lab.add("gpu-b", "ec2", tags={"role": "ax<b>"}, running=False)
    far = await lab.add("gpu-c", "ec2", region="eu-west-2")
    assert await ec2.ids() == {a.id, b.id}
    assert [call.page for call in lab.calls] == [1, 2, 3]
    for name, value, expected in [
        ("tag:Name", "gpu-?", {a.id, b.id}),
        ("tag:role", r"a\**", {a.id}),
        ("instance-state-name", "stopped", {b.id}),
        ("instance-id", far.id, set()),
    ]:
        assert await ec2.ids(Filters=[{"Name": name, "Values": [value]}]) == expected
    assert await Ec2(lab, "eu-west-2").ids() == {far.id}
    assert await ec2.refusal("describe_instances", far) == "InvalidInstanceID.NotFound"


async def test_a_spot_request_lags_behind_a_stop(lab, ec2):
    lab.timings.spot_request_lag = math.inf
    vm = await lab.add("a", "ec2", bad=True)
    before = await ec2.instance(vm)
    await ec2.call("stop_instances", InstanceIds=[vm.id])
    await until(lambda: vm.power == "stopped")
    assert (await ec2.instance(vm))["StateReason"]["Code"] == "Client.UserInitiatedShutdown"
    assert await ec2.request_status(vm) == "marked-for-stop"
    assert await ec2.refusal("start_instances", vm) == "IncorrectSpotRequestState"

    lab.timings.spot_request_lag = 0
    assert await ec2.request_status(vm) == "instance-stopped-by-user"
    started = await ec2.call("start_instances", InstanceIds=[vm.id])
    assert started["StartingInstances"][0]["CurrentState"]["Name"] == "pending"
    await until(lambda: vm.healthy)
    after = await ec2.instance(vm)
    assert "StateReason" not in after
    assert after["LaunchTime"] > before["LaunchTime"]
    assert after["PublicIpAddress"] != before["PublicIpAddress"]
    assert after["PrivateIpAddress"] == before["PrivateIpAddress"]


async def test_only_ec2_restarts_what_it_evicted(lab, ec2):
    lab.timings.spot_request_lag = 0
    vm = await lab.add("a", "ec2")
    lab.capacity = False
    lab.land_on_bad_host("a")
    await lab.evict("a")
    assert (await ec2.instance(vm))["StateReason"]["Code"] == "Server.SpotInstanceShutdown"
    assert await ec2.request_status(vm) == "instance-stopped-no-capacity"
    assert await ec2.refusal("start_instances", vm) == "IncorrectSpotRequestState"
    lab.capacity = True
    await until(lambda: vm.answers_ssh)
    assert vm.host.bad


@pytest.mark.parametrize(
    ("kind", "method", "code"),
    [
        ({"one_time": True}, "stop_instances", "UnsupportedOperation"),
        ({"spot": False, "instance_store": True}, "stop_instances", "UnsupportedOperation"),
        ({"spot": False, "stop_protected": True}, "stop_instances", "OperationNotPermitted"),
        ({"spot": False, "stop_protected": True}, "terminate_instances", "OperationNotPermitted"),
        ({"running": False}, "reboot_instances", "IncorrectInstanceState"),
        ({"running": False}, "start_instances", "InsufficientInstanceCapacity"),
    ],
)
async def test_refusals(lab, ec2, kind, method, code):
    lab.capacity = False
    assert await ec2.refusal(method, await lab.add("a", "ec2", **kind)) == code


async def test_an_evicted_one_time_instance_is_terminated_for_good(lab, ec2):
    vm = await lab.add("a", "ec2", one_time=True)
    await lab.evict("a")
    instance = await ec2.instance(vm)
    assert instance["StateReason"]["Code"] == "Server.SpotInstanceTermination"
    assert "PrivateIpAddress" not in instance
    assert await ec2.refusal("start_instances", vm) == "IncorrectInstanceState"


async def test_an_auto_scaling_group_terminates_a_stopped_member(lab, ec2):
    vm = await lab.add("a", "ec2", spot=False, auto_scaling=True)
    assert "aws:autoscaling:groupName" in {tag["Key"] for tag in (await ec2.instance(vm))["Tags"]}
    await ec2.call("stop_instances", InstanceIds=[vm.id])
    await until(lambda: vm.power == "deleted")


async def test_starts_are_throttled_after_five(lab, ec2):
    vm = await lab.add("a", "ec2")
    with pytest.raises(ClientError, match="RequestLimitExceeded"):  # noqa: PT012
        for _ in range(100):
            await ec2.call("start_instances", InstanceIds=[vm.id])
    assert len(lab.actions) > 5
    assert {call.permission for call in lab.actions} == {"ec2:StartInstances"}


async def test_a_launch_keeps_to_its_token_and_is_unknown_at_first(lab, ec2):
    lab.ec2.add_template("workers", with_interface=True)
    lab.ec2.hide_launches(math.inf)
    lab.throttling = False
    template = {"LaunchTemplateName": "workers"}
    order = {"LaunchTemplate": template, "MinCount": 1, "MaxCount": 1, "ClientToken": "t"}
    with pytest.raises(ClientError, match="InvalidParameterCombination"):
        await ec2.call("run_instances", **order, SubnetId="subnet-b")
    answers = [await ec2.call("run_instances", **order) for _ in range(2)]
    [vm] = lab.ec2.launched
    assert [answer["Instances"][0]["InstanceId"] for answer in answers] == [vm.id] * 2
    with pytest.raises(ClientError, match="IdempotentParameterMismatch"):
        await ec2.call("run_instances", **order, InstanceType="g6.xlarge")
    assert await ec2.refusal("describe_instances", vm) == "InvalidInstanceID.NotFound"


async def test_a_launch_that_finds_no_host_is_terminated(lab, ec2):
    lab.ec2.add_template("workers")
    lab.narrate(lambda *_: setattr(lab, "capacity", False))  # as soon as it is accepted
    template = {"LaunchTemplateName": "workers"}
    await ec2.call("run_instances", LaunchTemplate=template, MinCount=1, MaxCount=1)
    [vm] = lab.ec2.launched
    await until(lambda: vm.power == "deleted")
    assert (await ec2.instance(vm))["StateReason"]["Code"] == "Server.InsufficientInstanceCapacity"


async def test_a_persistent_request_launches_again_without_tags(lab, ec2):
    vm = await lab.add("a", "ec2", tags={"role": "gpu"})
    await ec2.call("terminate_instances", InstanceIds=[vm.id])
    successor = await ec2.instance(await until(lambda: lab.ec2.records[vm].successor))
    assert successor["SpotInstanceRequestId"] == (await ec2.instance(vm))["SpotInstanceRequestId"]
    assert not successor.get("Tags")


async def test_a_one_time_request_says_terminated_while_its_instance_runs(lab, ec2):
    vm = await lab.add("a", "ec2", one_time=True)
    lab.ec2.give_notice("a")
    assert await ec2.request_status(vm) == "instance-terminated-no-capacity"
    assert (await ec2.instance(vm))["State"]["Name"] == "running"

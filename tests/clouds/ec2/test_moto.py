"""The EC2 adapter against moto's server. The addresses that moto invents are never dialled."""

import urllib.request

import boto3
import pytest

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.model.cloud_calls import ErrorKind, LaunchRequest
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.helpers import failure_of

moto_server = pytest.importorskip("moto.server")


@pytest.fixture
def moto(aws_keys):
    server = moto_server.ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    yield url
    urllib.request.urlopen(f"{url}/moto-api/reset", data=b"").close()
    server.stop()


@pytest.fixture
def launch(moto):
    def run(tags, region="us-east-1", **options):
        tagged = [{"Key": key, "Value": value} for key, value in tags.items()]
        reservation = (
            boto3.Session()
            .client("ec2", region, endpoint_url=moto)
            .run_instances(
                ImageId="ami-12c6146b",
                InstanceType="g5.xlarge",
                MinCount=1,
                MaxCount=1,
                TagSpecifications=[{"ResourceType": "instance", "Tags": tagged}],
                **options,
            )
        )
        return reservation["Instances"][0]["InstanceId"]

    return run


@pytest.fixture
def fleet(moto, watch):
    usual = {"name": "f", "cloud": "ec2", "region": "us-east-1", "endpoint_url": moto}
    return lambda **settings: watch(Ec2Fleet(**usual | settings))


async def test_a_fleet_gets_just_what_it_selects(launch, fleet):
    launch({"Name": "gpu-1", "role": "gpu"})
    launch({"Name": "gpu-2", "role": "g*"})
    launch({"Name": "gpu-3", "role": "gpu"}, region="eu-west-2")
    launch({"Name": "web", "role": r"a\b[c]"})
    nameless = launch({"role": "spare"})

    for settings, names in [
        ({"tags": {"role": "gpu"}}, {"gpu-1"}),
        ({"tags": {"role": "gpu"}, "region": ["us-east-1", "eu-west-2"]}, {"gpu-1", "gpu-3"}),
        ({"tags": {"role": "g*"}}, {"gpu-2"}),
        ({"tags": {"role": r"a\b[c]"}}, {"web"}),
        ({"names": ["gpu-[2-9]", "w?b"]}, {"gpu-2", "web"}),
        ({"names": [nameless, "web"]}, {nameless, "web"}),
        ({"names": "*"}, {"gpu-1", "gpu-2", "web", nameless}),
    ]:
        assert set(await fleet(**settings).machines()) == names, settings


async def test_an_instance_is_stopped_started_and_rebooted(launch, fleet):
    launch({"Name": "gpu-1"})
    watched = fleet(all=True)
    machine = await watched.only()
    assert machine.has_gpu
    for action, power, cause in [
        (Action.STOP, Power.STOPPED, StopCause.REQUESTED),
        (Action.START, Power.RUNNING, None),
        (Action.REBOOT, Power.RUNNING, None),
    ]:
        assert await watched.cloud.begin(action, machine) is None
        machine = await watched.cloud.get(machine)
        assert (machine.power, machine.stop and machine.stop.cause) == (power, cause)


async def test_stop_protection_is_reported(launch, fleet):
    launch({"Name": "gpu-1"}, DisableApiStop=True)
    watched = fleet(all=True)
    failure = await failure_of(watched.cloud.begin(Action.STOP, await watched.only()))
    assert failure.kind is ErrorKind.PROTECTED


async def test_a_spot_instance_without_a_request_cannot_be_stopped(launch, fleet):
    launch({"Name": "gpu-1"}, InstanceMarketOptions={"MarketType": "spot"})
    machine = await fleet(all=True).only()
    assert machine.spot
    assert Action.STOP not in machine.can


async def test_a_role_reaches_its_own_account(launch, fleet):
    launch({"Name": "gpu-1"})
    ours, theirs = (
        f"arn:aws:iam::{account}:role/r" for account in ("123456789012", "210987654321")
    )
    assert list(await fleet(all=True, role_arn=ours).machines()) == ["gpu-1"]
    assert await fleet(all=True, role_arn=theirs).machines() == {}


async def test_a_group_member_is_marked_unhealthy(moto, fleet):
    groups = boto3.Session().client("autoscaling", "us-east-1", endpoint_url=moto)
    groups.create_launch_configuration(
        LaunchConfigurationName="c", ImageId="ami-12c6146b", InstanceType="g5.xlarge"
    )
    groups.create_auto_scaling_group(
        AutoScalingGroupName="web",
        LaunchConfigurationName="c",
        MinSize=1,
        MaxSize=1,
        AvailabilityZones=["us-east-1a"],
    )
    watched = fleet(all=True)
    member = await watched.only()
    assert member.owner == "the Auto Scaling group web"
    await watched.cloud.begin(Action.REPLACE, member)
    [described] = groups.describe_auto_scaling_instances()["AutoScalingInstances"]
    assert described["HealthStatus"] == "Unhealthy"


async def test_a_launch_needs_no_filter_by_token(moto, fleet):
    boto3.Session().client("ec2", "us-east-1", endpoint_url=moto).create_launch_template(
        LaunchTemplateName="gpu",
        LaunchTemplateData={"ImageId": "ami-12c6146b", "InstanceType": "g5.xlarge"},
    )
    watched = fleet(tags={"role": "gpu"})
    launch = LaunchRequest(token="t", region="us-east-1", template="gpu", tags={"role": "gpu"})
    assert await watched.cloud.launch(launch) == (await watched.only()).id

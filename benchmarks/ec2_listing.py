"""The CPU that one listing of many EC2 instances costs, with answers as full as real ones.

python -m benchmarks.ec2_listing [INSTANCES]
"""

import asyncio
import os
import sys
import time

import botocore.session
from aiohttp import web

from fleetwatch import clouds
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.lab.gateway import serve

PAGE = 1000
# What EC2 gives for an ordinary spot instance in a VPC.
INSTANCE = """InstanceId ImageId State PrivateDnsName PublicDnsName StateTransitionReason KeyName
AmiLaunchIndex InstanceType LaunchTime Placement Monitoring SubnetId VpcId PrivateIpAddress
PublicIpAddress SourceDestCheck SecurityGroups Architecture RootDeviceType RootDeviceName
BlockDeviceMappings InstanceLifecycle SpotInstanceRequestId VirtualizationType ClientToken Tags
Hypervisor NetworkInterfaces IamInstanceProfile EbsOptimized EnaSupport CpuOptions
CapacityReservationSpecification HibernationOptions MetadataOptions EnclaveOptions PlatformDetails
UsageOperation UsageOperationUpdateTime PrivateDnsNameOptions MaintenanceOptions"""
REQUEST = """SpotInstanceRequestId SpotPrice Type State Status LaunchSpecification InstanceId
CreateTime ProductDescription LaunchedAvailabilityZone InstanceInterruptionBehavior"""
STATUS = "InstanceId AvailabilityZone InstanceState SystemStatus InstanceStatus AttachedEbsStatus"
ANSWERS = {
    "DescribeInstances": (
        "Instance",
        INSTANCE,
        "reservationSet",
        "<item><instancesSet>{}</instancesSet></item>",
    ),
    "DescribeSpotInstanceRequests": (
        "SpotInstanceRequest",
        REQUEST,
        "spotInstanceRequestSet",
        "{}",
    ),
    "DescribeInstanceStatus": ("InstanceStatus", STATUS, "instanceStatusSet", "{}"),
}
VALUES = {"timestamp": "2026-01-01T00:00:00.000Z", "boolean": "true", "integer": "1", "long": "1"}
TEXTS = {"instanceId": "i-#", "spotInstanceRequestId": "sir-#", "name": "running"}


def filled(shape, tag, only=None):
    if shape.type_name == "structure":
        inner = "".join(
            filled(member, member.serialization.get("name", key))
            for key, member in shape.members.items()
            if not only or key in only
        )
    elif shape.type_name == "list":
        inner = filled(shape.member, "item") * (5 if tag == "tagSet" else 1)
    else:
        inner = VALUES.get(shape.type_name) or TEXTS.get(tag, "some-text")
    return f"<{tag}>{inner}</{tag}>"


def pages(size):
    model = botocore.session.get_session().get_service_model("ec2")
    for action, (shape, fields, tag, wrapper) in ANSWERS.items():
        item = wrapper.format(filled(model.shape_for(shape), "item", fields.split()))
        for first in range(0, size, PAGE):
            end = min(first + PAGE, size)
            items = "".join(item.replace("#", str(number)) for number in range(first, end))
            token = f"<nextToken>{end}</nextToken>" if end < size else ""
            body = f'<R xmlns="http://ec2.amazonaws.com/doc/2016-11-15/"><{tag}>{items}</{tag}>'
            yield (action, str(first)), f"{body}{token}</R>".encode()


async def main(size):
    answers = dict(pages(size))

    async def answer(request):
        form = await request.post()
        return web.Response(body=answers[form["Action"], form.get("NextToken", "0")])

    os.environ.update(
        AWS_ACCESS_KEY_ID="benchmark",
        AWS_SECRET_ACCESS_KEY="benchmark",
        AWS_EC2_METADATA_DISABLED="true",
        no_proxy="127.0.0.1",
    )
    async with serve(answer) as url:
        fleet = Ec2Fleet(name="f", cloud="ec2", region="us-east-1", all=True, endpoint_url=url)
        cloud = clouds.connect(fleet)
        for _ in range(2):
            began = time.process_time()
            machines = (await cloud.list([fleet]))["f"]
            print(f"{len(machines):,} instances: {time.process_time() - began:.1f} s of CPU")
        await cloud.close()
    print(f"{sum(map(len, answers.values())) / 1e6:.0f} MB of XML in {len(answers)} pages")


if __name__ == "__main__":
    asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 10_000))

"""Our parser gives what botocore's own does."""

import asyncio

import boto3
import pytest
from botocore import xform_name

from fleetwatch.clouds.ec2.fast_parser import FIELDS, install_fast_parser
from tests.clouds.ec2.bodies import LISTINGS, sample, xml


def used(shape, value):
    if shape.type_name == "list":
        return [used(shape.member, item) for item in value]
    if shape.type_name != "structure":
        return value
    keys = value.keys() & FIELDS.get(shape.name, shape.members)
    return {key: used(shape.members[key], value[key]) for key in keys}


async def read_alike(replay, operation, body):
    replay.on(operation, body)
    client = boto3.Session().client(
        "ec2", "us-east-1", endpoint_url=replay.url, verify=str(replay.ca_file)
    )
    call = getattr(client, xform_name(operation))
    whole = await asyncio.to_thread(call)
    install_fast_parser(client)
    fast = await asyncio.to_thread(call)
    del fast["ResponseMetadata"]
    assert fast == used(client.meta.service_model.operation_model(operation).output_shape, whole)


@pytest.mark.usefixtures("aws_keys")
@pytest.mark.parametrize(
    ("operation", "file"),
    [
        ("DescribeInstances", "describe_instances_stopped.xml"),
        ("DescribeInstances", "describe_instances_pending.xml"),
        ("DescribeInstances", "describe_instances_spot_running.json"),
        ("DescribeInstanceStatus", "describe_instance_status.xml"),
        ("DescribeSpotInstanceRequests", "describe_spot_requests_fulfilled.json"),
    ],
)
async def test_recorded_answers_are_read_alike(replay, recorded, operation, file):
    body = recorded(f"ec2/{file}")
    await read_alike(replay, operation, body if file.endswith(".xml") else xml(operation, body))


@pytest.mark.usefixtures("aws_keys")
@pytest.mark.parametrize("operation", LISTINGS)
async def test_our_own_samples_are_read_alike(replay, operation):
    await read_alike(replay, operation, sample(operation))

"""GPU counts from EC2's catalogue of instance types."""

import pytest

from tests.clouds.ec2.bodies import instance, instances


async def test_a_type_that_our_table_lacks_is_asked_about_once(lab, fleet):
    lab.ec2.records[await lab.add("vm", "ec2")].size = "p9.96xlarge"
    lab.ec2.gpus_by_type["p9.96xlarge"] = 16
    watched = fleet()
    machine = await watched.only()
    assert machine.gpu_count == 16
    assert await watched.cloud.get(machine) == await watched.only() == machine
    assert sum(call.name == "DescribeInstanceTypes" for call in lab.calls) == 1


async def test_without_the_right_a_listing_works_and_does_not_keep_asking(lab, fleet, caplog):
    await lab.add("vm", "ec2")
    lab.ec2.denied.add("ec2:DescribeInstanceTypes")
    watched = fleet()
    assert [(await watched.only()).gpu_count for _ in range(2)] == [None, None]
    assert sum(call.name == "DescribeInstanceTypes" for call in lab.calls) == 1
    assert [record for record in caplog.records if record.name == "fleetwatch"] == []


@pytest.mark.parametrize(
    ("maker", "counts", "expected"),
    [
        ("NVIDIA", "<count>0</count><logicalGpuCount>1</logicalGpuCount>", 1),
        ("NVIDIA", "<count>4</count>", 4),
        ("AMD", "<count>4</count>", None),
    ],
)
async def test_the_count_is_what_nvidia_smi_would_show(ec2, replay, maker, counts, expected):
    replay.on("DescribeInstances", instances(instance(InstanceType="g6f.large")))
    gpus = (
        f"<gpuInfo><gpus><item><manufacturer>{maker}</manufacturer>{counts}</item></gpus></gpuInfo>"
    )
    types = f"<item><instanceType>g6f.large</instanceType>{gpus}</item>"
    replay.on(
        "DescribeInstanceTypes", f"<Answer><instanceTypeSet>{types}</instanceTypeSet></Answer>"
    )
    assert (await ec2().only()).gpu_count == expected

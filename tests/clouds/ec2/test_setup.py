"""Checking the rights of an EC2 fleet."""

import pytest

from tests.clouds.helpers import granted_rights


@pytest.fixture
async def every_kind(lab, fleet):
    """An EC2 fleet that may need every action."""
    await lab.add("stoppable", "ec2")
    await lab.add("once", "ec2", one_time=True)
    await lab.add("scaled", "ec2", auto_scaling=True)
    lab.ec2.add_template("workers")
    return fleet(launch_template="workers", size=3, allow_replace=True)


async def test_ec2_is_asked_by_dry_run_alone(lab, every_kind):
    lab.ec2.denied |= {"ec2:StopInstances", "autoscaling:DescribeScalingActivities"}
    assert await granted_rights(every_kind) == {
        "ec2:DescribeInstances": True,
        "ec2:DescribeInstanceStatus": True,
        "ec2:DescribeSpotInstanceRequests": True,
        "ec2:DescribeInstanceTypes": True,
        "ec2:GetConsoleOutput": True,
        "autoscaling:DescribeScalingActivities": False,
        "ec2:StartInstances": True,
        "ec2:StopInstances": False,
        "ec2:RebootInstances": True,
        "ec2:TerminateInstances": True,
        "ec2:RunInstances": True,
        "autoscaling:SetInstanceHealth": None,
        "kms:CreateGrant": None,
    }
    assert not lab.actions


async def test_ec2_is_sent_no_action_if_a_read_ignores_dry_run(lab, every_kind):
    lab.ec2.ignores_dry_run = {"DescribeInstanceStatus", "TerminateInstances"}
    found = await granted_rights(every_kind)
    assert found["ec2:TerminateInstances"] is None
    assert found["ec2:RunInstances"] is None
    assert not lab.actions

"""The config of an EC2 fleet."""

import pytest
from pydantic import ValidationError

from fleetwatch.clouds.ec2.fleet import Ec2Fleet

THEIRS = "210987654321"


def settings(**keys):
    return Ec2Fleet(**{"name": "f", "cloud": "ec2", "region": "us-east-1", "all": True} | keys)


def role(account=THEIRS, partition="aws", name="r"):
    return f"arn:{partition}:iam::{account}:role/{name}"


@pytest.mark.parametrize(
    ("first", "second", "overlap"),
    [
        ({}, {}, True),
        ({"profile": "a"}, {"profile": "a"}, True),
        ({"profile": "a"}, {"profile": "b"}, False),
        ({}, {"role_arn": role()}, False),
        ({"role_arn": role()}, {"role_arn": role(name="other"), "profile": "a"}, True),
        ({"role_arn": role()}, {"role_arn": role("123456789012")}, False),
    ],
)
def test_only_fleets_known_to_share_an_account_are_rivals(first, second, overlap):
    first, second = settings(**first), settings(**second)
    assert first.may_overlap(second) == second.may_overlap(first) == overlap


def test_a_fleet_cannot_launch_into_a_tag_that_only_aws_may_set():
    with pytest.raises(ValidationError, match="only AWS can"):
        settings(size=2, launch_template="workers", tags={"aws:autoscaling:groupName": "web"})

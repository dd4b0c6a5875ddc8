"""Profiles, roles, partitions, and fleets that share an account."""

import asyncio
from collections import Counter

import pytest
from pydantic import ValidationError

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.lab.ec2.controls import SECRET_KEY
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from tests.support.waiting import until

THEIRS = "210987654321"


def settings(**keys):
    return Ec2Fleet(**{"name": "f", "cloud": "ec2", "region": "us-east-1", "all": True} | keys)


def role(account=THEIRS, partition="aws", name="r"):
    return f"arn:{partition}:iam::{account}:role/{name}"


def sign_ins(lab):
    return sum(call.name == "AssumeRole" for call in lab.calls)


@pytest.fixture
async def two_accounts(lab):
    for name in ("ours", "theirs"):
        await lab.add(name, "ec2")
    lab.ec2.move_to_account("theirs", THEIRS)


@pytest.mark.usefixtures("two_accounts")
async def test_a_profile_wins_over_the_variables(lab, fleet, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "keys"))
    watched = fleet(profile="research")
    failure = await watched.listing()
    assert failure.kind is ErrorKind.CREDENTIALS
    assert "research" in failure.message
    assert "list-profiles" in failure.message

    key = lab.ec2.accounts.add_key(THEIRS)
    (tmp_path / "keys").write_text(
        f"[research]\naws_access_key_id = {key}\naws_secret_access_key = {SECRET_KEY}\n"
    )
    assert [*await watched.machines(), *await fleet().machines()] == ["theirs", "ours"]


@pytest.mark.usefixtures("two_accounts")
async def test_a_role_is_assumed_when_needed_and_renewed_before_it_expires(lab, fleet):
    watched = fleet(role_arn=role(name="fleetwatch"))
    assert lab.calls == []
    failure = await watched.listing()
    assert (failure.kind, "trust policy" in failure.message) == (ErrorKind.CREDENTIALS, True)

    lab.ec2.add_role(THEIRS)
    lab.ec2.accounts.session_seconds = 300
    assert list(await watched.machines()) == ["theirs"]
    lab.ec2.accounts.session_seconds = 3600
    before = sign_ins(lab)
    for _ in range(2):
        assert list(await watched.machines()) == ["theirs"]
    assert sign_ins(lab) == before + 1


@pytest.mark.parametrize(
    ("partition", "region"), [("aws-us-gov", "us-gov-west-1"), ("aws-cn", "cn-north-1")]
)
async def test_other_partitions(lab, fleet, partition, region):
    await lab.add("vm", "ec2", region=region)
    arn = lab.ec2.add_role(partition=partition)
    assert (await fleet(region=region, role_arn=arn).only()).scope == region
    for wrong in ({"role_arn": arn}, {"role_arn": role(), "region": region}):
        with pytest.raises(ValidationError, match="cannot reach"):
            settings(**wrong)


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


async def test_fleets_share_one_listing_of_a_region(lab, fleet):
    for name in ("gpu", "web", "db"):
        await lab.add(name, "ec2", tags={"role": name})
    fleets = [fleet(name=name, tags={"role": name}) for name in ("gpu", "web")]
    for more in ([], [fleet(name="db", names="d*")]):
        fleets += more
        lab.calls.clear()
        listings = await fleets[0].cloud.list([watched.fleet for watched in fleets])
        assert [[m.name for m in listings[watched.fleet.name]] for watched in fleets] == [
            [watched.fleet.name] for watched in fleets
        ]
        assert list(Counter(call.name for call in lab.calls).values()) == [1, 1, 1]


async def test_a_dead_region_neither_fails_nor_holds_up_another(lab, fleet):
    await lab.add("near", "ec2")
    await lab.add("far", "ec2", region="eu-west-2")
    near, far = fleet(name="near"), fleet(name="far", region="eu-west-2")

    async def listings():
        return await near.cloud.list([far.fleet, near.fleet])

    lab.ec2.dead_regions.add("eu-west-2")
    for within in (25, 9):  # it is given 10 s at first, where a request would wait for 30
        found = await asyncio.wait_for(listings(), within)
        assert [machine.name for machine in found["near"]] == ["near"]
        assert found["far"].message == "EC2 in eu-west-2 is not answering"

    async def is_back():
        return not isinstance((await listings())["far"], CloudFailure)

    lab.ec2.dead_regions.clear()
    await until(is_back)


def test_a_fleet_cannot_launch_into_a_tag_that_only_aws_may_set():
    with pytest.raises(ValidationError, match="only AWS can"):
        settings(size=2, launch_template="workers", tags={"aws:autoscaling:groupName": "web"})

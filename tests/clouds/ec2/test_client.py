"""Signing in to AWS, and EC2's errors."""

import subprocess
import sys

import pytest
from pydantic import ValidationError

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.lab.ec2.controls import SECRET_KEY
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action
from tests.clouds.ec2.bodies import error_reply, instance, instances
from tests.clouds.helpers import SECRET, failure_of
from tests.clouds.replay import DROP, HANG, Reply
from tests.support.waiting import until

THEIRS = "210987654321"
GIVE_UP_WHEN_TOLD = """
import asyncio, sys
from fleetwatch.clouds import connect
from fleetwatch.clouds.ec2.fleet import Ec2Fleet

async def main():
    fleet = Ec2Fleet(name="f", cloud="ec2", region="us-east-1", all=True,
                     endpoint_url=sys.argv[1], ca_file=sys.argv[2])
    cloud = connect(fleet)
    listing = asyncio.create_task(cloud.list([fleet]))
    await asyncio.to_thread(sys.stdin.read)
    listing.cancel()
    await cloud.close()

asyncio.run(main())
"""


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


def sign_ins(lab):
    return sum(call.name == "AssumeRole" for call in lab.calls)


def role(account=THEIRS, partition="aws", name="r"):
    return f"arn:{partition}:iam::{account}:role/{name}"


@pytest.mark.usefixtures("two_accounts")
async def test_a_role_is_assumed_when_needed_and_renewed_before_it_expires(lab, fleet):
    watched = fleet(role_arn=role(name="fleetwatch"))
    assert lab.calls == []
    failure = await watched.listing()
    assert failure.kind is ErrorKind.CREDENTIALS
    assert "trust policy" in failure.message

    lab.ec2.add_role(THEIRS)
    lab.ec2.accounts.session_seconds = 300
    assert list(await watched.machines()) == ["theirs"]
    lab.ec2.accounts.session_seconds = 3600
    before = sign_ins(lab)
    for _ in range(2):
        assert list(await watched.machines()) == ["theirs"]
    assert sign_ins(lab) == before + 1


def settings(**keys):
    return Ec2Fleet(**{"name": "f", "cloud": "ec2", "region": "us-east-1", "all": True} | keys)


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


@pytest.fixture
async def one(ec2, replay):
    replay.on("DescribeInstances", instances(instance()))
    watched = ec2()
    return watched.cloud, await watched.only()


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (error_reply(500, "InsufficientInstanceCapacity"), ErrorKind.CAPACITY),
        (error_reply(400, "VcpuLimitExceeded"), ErrorKind.QUOTA),
        (error_reply(503, "RequestLimitExceeded"), ErrorKind.THROTTLED),
        (error_reply(401, "AuthFailure"), ErrorKind.CREDENTIALS),
        (error_reply(403, "UnauthorizedOperation"), ErrorKind.DENIED),
        (error_reply(400, "OperationNotPermitted"), ErrorKind.PROTECTED),
        (error_reply(400, "UnsupportedOperation"), ErrorKind.UNSUPPORTED),
        (error_reply(400, "IncorrectSpotRequestState"), ErrorKind.WRONG_STATE),
        (error_reply(400, "InvalidInstanceID.NotFound"), ErrorKind.NOT_FOUND),
        (error_reply(500, "InternalError"), ErrorKind.UNCERTAIN),
        (error_reply(400, "SomethingNew"), ErrorKind.UNCERTAIN),
        (Reply("<html><body>Bad gateway</body></html>", 502), ErrorKind.UNCERTAIN),
        ("not XML", ErrorKind.UNCERTAIN),
        (DROP, ErrorKind.UNCERTAIN),
    ],
)
async def test_a_failed_action_is_classified_and_sent_once(one, replay, reply, kind):
    cloud, machine = one
    replay.on("StartInstances", reply)
    failure = await failure_of(cloud.begin(Action.START, machine))
    assert failure.kind is kind
    assert (failure.retry_after is not None) == (kind is ErrorKind.THROTTLED)
    assert len(replay.calls("StartInstances")) == 1


async def test_recorded_answers(one, replay, recorded):
    cloud, machine = one
    no_capacity = Reply(recorded("ec2/error_insufficient_capacity.xml"), 500)
    replay.on("StartInstances", no_capacity, recorded("ec2/start_instances.xml"))
    replay.on("StopInstances", recorded("ec2/stop_instances.xml"))
    not_found = Reply(recorded("ec2/error_instance_not_found.xml"), 400)
    replay.on("DescribeInstances", not_found, recorded("ec2/describe_instances_empty.xml"))

    assert (await failure_of(cloud.begin(Action.START, machine))).kind is ErrorKind.CAPACITY
    assert [await cloud.begin(action, machine) for action in (Action.START, Action.STOP)] == [
        None
    ] * 2
    assert [await cloud.get(machine) for _ in range(2)] == [None] * 2


@pytest.mark.parametrize("code", ["Unavailable", "RequestLimitExceeded"])
async def test_a_listing_outlasts_an_empty_page_and_a_hiccup(ec2, replay, code):
    replay.on(
        "DescribeInstances", instances(NextToken="2"), error_reply(503, code), instances(instance())
    )
    assert list(await ec2().machines()) == ["i-1"]
    pages = replay.calls("DescribeInstances")
    assert [page.parameters.get("NextToken") for page in pages] == [None, "2", "2"]


async def test_missing_credentials_are_named_and_mended_ones_picked_up(ec2, replay, monkeypatch):
    replay.on("DescribeInstances", error_reply(401, "AuthFailure", SECRET), instances(instance()))
    watched = ec2()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    missing = await watched.listing()
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "wrong")
    wrong = await watched.listing()
    for failure in (missing, wrong):
        assert failure.kind is ErrorKind.CREDENTIALS
        assert "aws configure" in failure.message
        assert SECRET not in failure.message
    assert await watched.machines()


@pytest.mark.usefixtures("aws_keys")
async def test_a_hung_call_does_not_hold_up_the_exit(replay):
    replay.on("DescribeInstances", HANG)
    command = [sys.executable, "-c", GIVE_UP_WHEN_TOLD, replay.url, replay.ca_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        await until(lambda: replay.requests)
        assert process.communicate(timeout=10) == (None, b"")
    assert process.returncode == 0


async def test_a_start_that_is_refused_for_kms_names_the_rights(lab, fleet):
    await lab.add("vm", "ec2", spot=False, running=False)
    lab.fail("StartInstances", status=400, code="InvalidKMSKey.InvalidState")
    watched = fleet()
    failure = await failure_of(watched.cloud.begin(Action.START, await watched.only()))
    assert failure.kind is ErrorKind.DENIED
    assert "kms:CreateGrant" in failure.message


async def test_an_error_page_from_a_proxy_is_tried_again(lab, fleet):
    await lab.add("vm", "ec2")
    lab.fail("DescribeInstances", status=502, body="<!doctype html><p>Bad gateway")
    assert list(await fleet().machines()) == ["vm"]

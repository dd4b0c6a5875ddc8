"""Calls to EC2, when the answers are odd or wrong."""

import subprocess
import sys

import pytest

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action
from tests.clouds.ec2_bodies import instance, instances, refusal
from tests.clouds.helpers import SECRET, failure_of
from tests.clouds.replay import DROP, HANG, Reply
from tests.support.waiting import until


@pytest.fixture
async def one(ec2, replay):
    replay.on("DescribeInstances", instances(instance()))
    watched = ec2()
    return watched.cloud, await watched.only()


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (refusal(500, "InsufficientInstanceCapacity"), ErrorKind.CAPACITY),
        (refusal(400, "VcpuLimitExceeded"), ErrorKind.QUOTA),
        (refusal(503, "RequestLimitExceeded"), ErrorKind.THROTTLED),
        (refusal(401, "AuthFailure"), ErrorKind.CREDENTIALS),
        (refusal(403, "UnauthorizedOperation"), ErrorKind.DENIED),
        (refusal(400, "OperationNotPermitted"), ErrorKind.PROTECTED),
        (refusal(400, "UnsupportedOperation"), ErrorKind.UNSUPPORTED),
        (refusal(400, "IncorrectSpotRequestState"), ErrorKind.WRONG_STATE),
        (refusal(400, "InvalidInstanceID.NotFound"), ErrorKind.NOT_FOUND),
        (refusal(500, "InternalError"), ErrorKind.UNCERTAIN),
        (refusal(400, "SomethingNew"), ErrorKind.UNCERTAIN),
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


async def test_what_ec2_would_allow_but_we_must_not_do_is_never_sent(ec2, replay):
    replay.on("DescribeInstances", instances(instance(tags={"aws:autoscaling:groupName": "web"})))
    watched = ec2()
    machine = await watched.only()
    for action in (Action.STOP, Action.REDEPLOY):
        assert (
            await failure_of(watched.cloud.begin(action, machine))
        ).kind is ErrorKind.UNSUPPORTED
    assert all(call.name.startswith("Describe") for call in replay.seen)


@pytest.mark.parametrize("bad", ["<html></html>", "", refusal(500, "InternalError"), DROP])
async def test_a_bad_answer_is_neither_an_empty_fleet_nor_a_lost_machine(one, ec2, replay, bad):
    cloud, machine = one
    replay.on("DescribeInstances", instances(instance(), NextToken="more"), bad)
    assert (await ec2().listing()).kind is ErrorKind.UNCERTAIN
    assert (await failure_of(cloud.get(machine))).kind is ErrorKind.UNCERTAIN


@pytest.mark.parametrize("code", ["Unavailable", "RequestLimitExceeded"])
async def test_a_listing_outlasts_an_empty_page_and_a_hiccup(ec2, replay, code):
    replay.on(
        "DescribeInstances", instances(NextToken="2"), refusal(503, code), instances(instance())
    )
    assert list(await ec2().machines()) == ["i-1"]
    pages = replay.calls("DescribeInstances")
    assert [page.parameters.get("NextToken") for page in pages] == [None, "2", "2"]


async def test_one_failed_region_fails_the_fleet(ec2, replay):
    replay.on("DescribeInstances", instances(instance()), refusal(403, "UnauthorizedOperation"))
    failure = await ec2(region=["us-east-1", "eu-west-2"]).listing()
    assert "allow ec2:DescribeInstances" in failure.message


async def test_missing_credentials_are_named_and_mended_ones_picked_up(ec2, replay, monkeypatch):
    replay.on("DescribeInstances", refusal(401, "AuthFailure", SECRET), instances(instance()))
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


@pytest.mark.usefixtures("aws_keys")
async def test_a_hung_call_does_not_hold_up_the_exit(replay):
    replay.on("DescribeInstances", HANG)
    command = [sys.executable, "-c", GIVE_UP_WHEN_TOLD, replay.url, replay.ca_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        await until(lambda: replay.seen)
        assert process.communicate(timeout=10) == (None, b"")
    assert process.returncode == 0

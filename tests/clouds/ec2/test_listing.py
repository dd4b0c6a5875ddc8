"""Listing instances, also when EC2 lags or a region fails."""

import asyncio
import time
from collections import Counter

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind, LaunchRequest
from fleetwatch.model.machine import Power
from tests.clouds.ec2.bodies import error_reply, instance, instances
from tests.clouds.helpers import failure_of
from tests.clouds.replay import DROP
from tests.support.waiting import until


async def test_fleets_share_one_listing_of_a_region(lab, fleet):
    for name in ("gpu", "web", "db"):
        await lab.add(name, "ec2", tags={"role": name})
    fleets = [fleet(name=name, tags={"role": name}) for name in ("gpu", "web")]
    for more in ([], [fleet(name="db", names="d*")]):
        fleets += more
        lab.calls.clear()
        listings = await fleets[0].cloud.list([watched.fleet for watched in fleets])
        assert [
            [machine.name for machine in listings[watched.fleet.name]] for watched in fleets
        ] == [[watched.fleet.name] for watched in fleets]
        names = [call.name for call in lab.calls if call.name != "DescribeInstanceTypes"]
        assert list(Counter(names).values()) == [1, 1, 1]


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


async def test_a_listing_goes_through_each_state_later_than_a_direct_read(lab, fleet):
    vm = await lab.add("vm", "ec2", spot=False)
    watched = fleet()
    before = await watched.only()
    lab.timings.listing_lag, lab.timings.stop = 3600, 1
    await lab.stop("vm")
    assert (await watched.only()).public_address == before.public_address
    assert (await watched.only()).power is Power.RUNNING
    assert (await watched.cloud.get(before)).power is Power.STOPPED

    lab.timings.listing_lag = time.time() - vm.changed_at + 0.9
    assert (await watched.only()).power is Power.STOPPING
    lab.timings.listing_lag = 0
    assert (await watched.only()).power is Power.STOPPED


async def test_a_listing_that_lags_shows_the_terminated_and_not_the_launched(lab, fleet):
    await lab.add("old", "ec2", one_time=True)
    lab.ec2.add_template("workers")
    watched = fleet()
    lab.timings.listing_lag = 3600
    await lab.delete("old")
    await watched.cloud.launch(LaunchRequest("token", lab.region, "workers", {"Name": "new"}))
    listed = await watched.only()
    assert (listed.name, listed.power) == ("old", Power.RUNNING)
    assert (await watched.cloud.get(listed)).power is Power.GONE


@pytest.fixture
async def one(ec2, replay):
    replay.on("DescribeInstances", instances(instance()))
    watched = ec2()
    return watched.cloud, await watched.only()


@pytest.mark.parametrize("bad", ["<html></html>", "", error_reply(500, "InternalError"), DROP])
async def test_a_bad_answer_is_neither_an_empty_fleet_nor_a_lost_machine(one, ec2, replay, bad):
    cloud, machine = one
    replay.on("DescribeInstances", instances(instance(), NextToken="more"), bad)
    assert (await ec2().listing()).kind is ErrorKind.UNCERTAIN
    assert (await failure_of(cloud.get(machine))).kind is ErrorKind.UNCERTAIN


async def test_one_failed_region_fails_the_fleet(ec2, replay):
    replay.on("DescribeInstances", instances(instance()), error_reply(403, "UnauthorizedOperation"))
    failure = await ec2(region=["us-east-1", "eu-west-2"]).listing()
    assert "allow ec2:DescribeInstances" in failure.message

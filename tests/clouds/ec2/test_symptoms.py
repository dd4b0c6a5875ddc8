"""Status checks, scheduled events and eviction notices."""

import math
import time
from datetime import datetime

import pytest

from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.machine import Action
from tests.clouds.ec2.bodies import instance, instances, request, requests, spot, xml
from tests.clouds.helpers import failure_of


async def test_a_failed_host_check_says_since_when(lab, fleet):
    await lab.add("vm", "ec2")
    lab.ec2.impair("vm", seconds_ago=600)
    [symptom] = (await fleet().only()).symptoms
    since = datetime.fromisoformat(symptom.evidence["since"]).timestamp()
    assert symptom.code == "cloud.host_failed"
    assert time.time() - since == pytest.approx(600, abs=30)


def codes(machine):
    return [symptom.code for symptom in machine.symptoms]


async def test_each_check_has_its_code_and_every_read_words_it_alike(lab, fleet):
    expected = {
        "system": ["cloud.host_failed"],
        "instance": ["cloud.impaired"],
        "ebs": ["cloud.storage_impaired"],
        "application": ["cloud.degraded"],
        "performance": ["cloud.accelerator_impaired"],
    }
    lab.page_size = 5
    for check in expected:
        await lab.add(check, "ec2")
        lab.ec2.impair(check, check)
    await lab.add("well", "ec2")
    watched = fleet()
    machines = await watched.machines()
    assert {name: codes(machine) for name, machine in machines.items()} == expected | {"well": []}
    assert [await watched.cloud.get(machine) for machine in machines.values()] == [
        *machines.values()
    ]
    lab.ec2.mend("system")
    assert codes(await watched.cloud.get(machines["system"])) == []


async def test_events_are_dated_and_end(lab, fleet):
    await lab.add("vm", "ec2", spot=False)
    retirement = lab.ec2.schedule("vm")
    reboot = lab.ec2.schedule("vm", "system-reboot")
    watched = fleet()
    first, second = (await watched.only()).symptoms
    assert (first.code, second.code) == ("cloud.retirement", "cloud.maintenance")
    assert (first.evidence["id"], second.evidence["id"]) == (retirement.id, reboot.id)
    assert time.strftime("%Y-%m-%d %H:%M", time.gmtime(retirement.not_before)) in first.message
    retirement.outcome, reboot.outcome = "Completed", "Canceled"
    assert codes(await watched.only()) == []


async def test_the_last_hosts_failure_is_not_laid_on_the_next(lab, fleet):
    vm = await lab.add("vm", "ec2", spot=False)
    lab.ec2.status_lag = math.inf
    lab.ec2.records[vm].impaired_since["system"] = time.time() - 60
    watched = fleet()
    assert codes(await watched.only()) == ["cloud.host_failed"]
    await lab.stop("vm")
    await lab.start("vm")
    assert codes(await watched.only()) == []


@pytest.mark.parametrize(("one_time", "action"), [(True, "terminate"), (False, "stop")])
async def test_an_eviction_notice_shows_while_it_still_runs(lab, fleet, one_time, action):
    await lab.add("vm", "ec2", one_time=one_time)
    lab.ec2.give_notice("vm")
    [notice] = (await fleet().only()).symptoms
    assert (notice.code, notice.evidence["action"]) == ("cloud.eviction", action)


async def test_our_own_stop_is_no_eviction_notice_even_in_a_stale_read(ec2, replay):
    replay.on("DescribeInstances", instances(spot()))
    replay.on("DescribeSpotInstanceRequests", requests(request("marked-for-stop")))
    replay.on("StopInstances", xml("StopInstances", {}))
    watched = ec2()
    machine = await watched.only()
    assert codes(machine) == ["cloud.eviction"]
    await watched.cloud.begin(Action.STOP, machine)
    assert codes(await watched.only()) == codes(await watched.cloud.get(machine)) == []


async def test_without_the_right_there_is_one_warning_and_no_symptom(lab, fleet, caplog):
    await lab.add("vm", "ec2")
    lab.ec2.impair("vm")
    lab.ec2.denied.add("ec2:DescribeInstanceStatus")
    watched = fleet()
    machine = await watched.only()
    assert codes(machine) == codes(await watched.cloud.get(machine)) == []
    assert caplog.text.count("allow ec2:DescribeInstanceStatus") == 1


async def test_a_failed_read_is_not_taken_for_a_recovery(lab, fleet):
    await lab.add("vm", "ec2")
    lab.ec2.impair("vm")
    watched = fleet()
    machine = await watched.only()
    lab.fail("DescribeInstanceStatus", times=None)
    assert await watched.only() == machine
    assert (await failure_of(watched.cloud.get(machine))).kind is ErrorKind.UNCERTAIN
    lab.clear_faults()
    lab.ec2.mend("vm")
    assert codes(await watched.only()) == []


async def test_the_documented_answer(ec2, replay, recorded):
    expected = {
        "i-1234567890abcdef0": ["cloud.host_failed", "cloud.impaired", "cloud.retirement"],
        "i-0598c7d356eba48d7": ["cloud.maintenance"],
        "i-0987654321abcdef0": [],
        "i-0598c7d356eba48d8": [],
    }
    found = (instance(InstanceId=name, LaunchTime="2023-01-01T00:00:00Z") for name in expected)
    replay.on("DescribeInstances", instances(*found))
    replay.on("DescribeInstanceStatus", recorded("ec2/describe_instance_status.xml"))
    assert {name: codes(machine) for name, machine in (await ec2().machines()).items()} == expected

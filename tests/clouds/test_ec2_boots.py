"""Listings that lag, and what EC2 says of a boot: the real SDK against the lab."""

import time
from datetime import datetime

import pytest

from fleetwatch.lab import model
from fleetwatch.model.cloud_calls import LaunchRequest
from fleetwatch.model.machine import Action, Power
from tests.clouds.helpers import failure_of
from tests.support.waiting import until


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
async def booting(lab, fleet):
    """A fleet of one machine that is running, and whose guest takes an hour to boot."""
    vm = await lab.add("vm", "ec2", spot=False, running=False)
    watched = fleet()
    lab.timings.boot = 3600
    await watched.cloud.begin(Action.START, await watched.only())
    await until(lambda: vm.power is model.Power.RUNNING)
    return watched


async def test_a_machine_is_initializing_until_its_guest_has_booted(lab, booting):
    machine = await booting.only()
    assert machine.initializing
    assert await booting.cloud.get(machine) == machine

    lab.timings.boot = 0
    await lab.reboot("vm")
    assert not (await booting.only()).initializing
    assert not (await booting.cloud.get(machine)).initializing


async def test_a_status_that_cannot_be_read_does_not_end_a_boot(lab, booting):
    machine = await booting.only()
    lab.fail("DescribeInstanceStatus", times=None)
    assert (await booting.only()).initializing
    assert (await failure_of(booting.cloud.get(machine))).kind.is_transient


async def test_a_guest_whose_sshd_never_comes_up_passes_its_checks(lab, fleet):
    vm = await lab.add("vm", "ec2", spot=False, running=False)
    lab.timings.boot = 0
    lab.boot_without_ssh("vm")
    await lab.start("vm")
    assert not vm.answers_ssh
    assert not (await fleet().only()).initializing


async def test_windows_is_told_from_linux_with_no_call_for_each_machine(lab, fleet):
    for name in ("linux", "windows"):
        await lab.add(name, "ec2", spot=False)
    lab.ec2.run_windows("windows")
    watched = fleet()
    machines = await watched.machines()
    assert [name for name, machine in machines.items() if machine.is_windows] == ["windows"]
    assert [call.name for call in lab.calls] == ["DescribeInstances", "DescribeInstanceStatus"]
    assert (await watched.cloud.get(machines["windows"])).is_windows


async def test_a_failed_host_check_says_since_when(lab, fleet):
    await lab.add("vm", "ec2")
    lab.ec2.impair("vm", seconds_ago=600)
    [symptom] = (await fleet().only()).symptoms
    since = datetime.fromisoformat(symptom.evidence["since"]).timestamp()
    assert symptom.code == "cloud.host_failed"
    assert time.time() - since == pytest.approx(600, abs=30)

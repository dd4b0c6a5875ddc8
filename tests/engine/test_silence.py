"""Machines that do not answer, and how long a boot may take."""

from asyncio import sleep

import pytest

from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Action
from tests.support.fake_world import BAD, HOUR, MINUTE, in_fake_world

HOST_FAILED = Symptom("cloud.host_failed", "its host fails a check")
IMPAIRED = Symptom("cloud.impaired", "it fails a check")


@pytest.mark.slow
@in_fake_world
async def test_a_boot_that_never_offers_ssh_gets_one_reboot_and_no_move(world):
    world.add().silent_boots = 99
    world.add(4)
    async with world.running_engine(interval="2m"):
        for _ in range(3):
            world.evict("vm0")
            await sleep(8 * HOUR)
    assert [call for call, _ in world.calls] == ["start", "reboot", "start", "start"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "minutes"),
    [
        ({"size": "g4dn.metal"}, 20),
        ({"size": "p5.48xlarge"}, 10),
        ({"initializing": True}, 30),
    ],
)
@in_fake_world
async def test_a_boot_is_allowed_the_time_that_its_kind_takes(world, fields, minutes):
    fleet = Ec2Fleet(name="tiles", cloud="ec2", region="us-east-1", all=True, mode="repair", gpus=1)
    world.add(cloud="ec2", scope="us-east-1", **fields)
    world.add(4, cloud="ec2", scope="us-east-1")
    async with world.running_engine(fleet):
        world.boot_takes = minutes * MINUTE
        world.evict("vm0")
        await sleep(2 * HOUR)
    assert world.calls == [("start", "vm0")]


@in_fake_world
async def test_a_boot_is_allowed_the_time_that_the_last_one_took(world):
    world.add(5)
    async with world.running_engine():
        world.boot_takes = 10 * MINUTE
        for _ in range(2):
            world.evict("vm0")
            await sleep(HOUR)
    assert [call for call, _ in world.calls] == ["start", "reboot", "start"]


@in_fake_world
async def test_the_users_boot_grace_is_taken_as_it_is(world):
    world.add(size="Standard_NV72ads_A10_v5", initializing=True).silent_boots = 1
    world.add(4)
    async with world.running_engine(gpus=1, boot_grace="2m"):
        world.evict("vm0")
        await sleep(5 * MINUTE)
    assert world.called("reboot") == ["vm0"]


@in_fake_world
async def test_old_answers_of_its_peers_do_not_speak_against_a_silent_machine(world):
    world.add(10)
    async with world.running_engine(interval="30m"):
        world.evict("vm0")
        while not world.events_named("action.succeeded"):
            await sleep(1)
        for vm in world.vms.values():  # the controller has lost its network
            vm.silent = True
        await sleep(2 * HOUR)
    assert world.calls == [("start", "vm0")]


@pytest.mark.parametrize(
    ("symptoms", "stopped"), [((HOST_FAILED,), []), ((HOST_FAILED, IMPAIRED), ["vm0"])]
)
@in_fake_world
async def test_silence_says_nothing_of_a_machine_that_has_never_answered(world, symptoms, stopped):
    world.add(symptoms=symptoms).silent = True
    world.add(4)
    async with world.running_engine():
        await sleep(2 * MINUTE)
    assert world.called(Action.STOP) == stopped


@in_fake_world
async def test_one_that_has_never_answered_gets_one_reboot_even_if_it_is_impaired(world):
    vm = world.add(symptoms=(IMPAIRED,))
    vm.silent, vm.silent_boots = True, 99
    world.add(4)
    async with world.running_engine(interval="2m"):
        await sleep(12 * HOUR)
    assert world.calls == [("reboot", "vm0")]


@pytest.mark.slow
@in_fake_world
async def test_a_machine_that_falls_silent_may_still_be_working(world):
    world.add(5)
    async with world.running_engine():
        world.vms["vm0"].silent = True
        await sleep(6 * HOUR)
    assert world.calls == []


@in_fake_world
async def test_when_most_are_silent_we_suspect_ourselves(world):
    world.add(5).silent_boots = 1
    async with world.running_engine():
        for name in ("vm0", "vm1"):
            world.vms[name].silent = True
        world.evict("vm4")
        await sleep(HOUR)
    assert world.calls == [("start", "vm4")]
    assert len(world.events_named("fleet.silent")) == 1


@in_fake_world
async def test_a_move_that_ends_in_silence_frees_its_slot(world):
    world.add(gpu=BAD).silent_boots = 9
    world.add(4)
    async with world.running_engine():
        world.vms["vm1"].gpu = BAD
        await sleep(HOUR)
    assert "repair.succeeded healthy" in world.timeline("vm1")


@in_fake_world
async def test_silent_machines_that_boot_anew_are_not_said_to_answer(world):
    world.add(2)
    async with world.running_engine(mode="observe"):
        for vm in world.vms.values():
            vm.silent, vm.silent_boots = True, 1
        await sleep(2 * MINUTE)
        for name in world.vms:
            world.switch_off(name)
            await sleep(MINUTE)
            world.switch_on(name)
            await sleep(MINUTE)
        await sleep(20 * MINUTE)
    assert (len(world.events_named("fleet.silent")), world.events_named("fleet.answering")) == (
        1,
        [],
    )

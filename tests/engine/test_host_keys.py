"""A changed host key is accepted only when something shows that the machine's disk is new."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.machine import Action
from tests.support.fake_world import BAD, HOUR, MINUTE, in_fake_world

EPHEMERAL = {
    "can": frozenset({Action.REBOOT}),
    "can_at_a_loss": frozenset({Action.REDEPLOY}),
    "ephemeral": True,
    "why_not": "it has an ephemeral OS disk",
}


async def as_released(world):
    """Make the stored records what the last release left: the newer fields at their defaults."""
    lease = await world.store.acquire("tiles", "upgrade")
    _, records = await world.store.load("tiles")
    older = {"adopted_at": 0, "booted_at": None, "well_until": None}
    records = [
        replace(record, **older, machine=replace(record.machine, skew=0, disk=""))
        for record in records
    ]
    await world.store.commit(lease, world.clock(), records, [], None, [], [], [], [])
    await world.store.release(lease)


@pytest.mark.parametrize("shown_by", ["the log", "its disk", None])
@in_fake_world
async def test_a_new_host_key_is_accepted_only_when_the_cloud_shows_a_reimage(world, shown_by):
    vm = world.add(disk="first")
    await world.store.pin_host_key("id-vm0", "1")
    async with world.running_engine() as engine:
        await sleep(MINUTE)
        vm.host_key = 2
        world.reboot("vm0")
        world.add_cloud_event(
            vm,
            CloudEventKind.REIMAGED if shown_by == "the log" else CloudEventKind.REBOOTED,
            Actor.PERSON,
        )
        if shown_by == "its disk":
            vm.set(disk="second")
        await sleep(HOUR)
        (status,) = engine.machine_statuses()
    assert status.record.verdict == ("healthy" if shown_by else "unknown")
    assert await world.store.host_key("id-vm0") == ("2" if shown_by else "1")
    assert len(world.events_named("machine.reprovisioned")) == 1
    assert world.calls == []


@pytest.mark.parametrize("upgraded", [False, True])
@in_fake_world
async def test_an_old_reimage_does_not_vouch_for_a_new_host_key(world, upgraded):
    vm = world.add(gpu=BAD)
    await world.store.pin_host_key("id-vm0", "1")
    if not upgraded:
        await world.sweep(mode="observe")
    world.add_cloud_event(vm, CloudEventKind.REIMAGED, Actor.PERSON)
    await sleep(10 * MINUTE)
    world.reboot("vm0")
    await sleep(HOUR)
    await world.sweep(mode="observe")
    if upgraded:
        await as_released(world)
    vm.host_key = 2
    async with world.running_engine(mode="observe"):
        await sleep(HOUR)
    assert await world.store.host_key("id-vm0") == "1"


@in_fake_world
async def test_our_own_redeploy_vouches_for_a_key_that_is_first_met_hours_later(world):
    vm = world.add(gpu=BAD, **EPHEMERAL)
    await world.store.pin_host_key("id-vm0", "1")
    await world.sweep(allow_replace=True, wait=False)
    world.add_cloud_event(vm, CloudEventKind.MOVED, Actor.FLEETWATCH)
    await sleep(2 * HOUR)
    async with world.running_engine(allow_replace=True):
        await sleep(10 * MINUTE)
    assert await world.store.host_key("id-vm0") == "2"


@in_fake_world
async def test_a_redeploy_that_was_refused_vouches_for_no_key(world):
    vm = world.add(gpu=BAD, **EPHEMERAL)
    await world.store.pin_host_key("id-vm0", "1")
    world.failures[Action.REDEPLOY].append(
        CloudFailure(ErrorKind.PROTECTED, "ScopeLocked", "locked")
    )
    async with world.running_engine(allow_replace=True):
        await sleep(MINUTE)
        vm.host_key = 2
        await sleep(10 * MINUTE)
    assert await world.store.host_key("id-vm0") == "1"

"""Changing a fleet's name or selector undoes no hold, and hides no machine that we left drained."""

import asyncio

from fleetwatch.model.hooks import Hook
from fleetwatch.model.orders import Hold
from fleetwatch.reports.status import take_snapshot
from tests.support.fake_world import BAD, HOUR, MINUTE, fleet, in_fake_world


async def holds(world):
    return {(hold.fleet, hold.machine_id) for hold in (await world.store.inbox.snapshot("")).holds}


@in_fake_world
async def test_a_machines_hold_outlasts_a_rename(world):
    vm = world.add()
    await world.sweep()
    await world.hold("vm0")
    vm.gpu = BAD
    await world.sweep(name="new")
    assert world.calls == []
    assert world.block_codes("vm0") == ["hold"]


@in_fake_world
async def test_a_fleets_hold_passes_to_its_new_name_and_covers_newcomers(world):
    world.add(2)
    await world.sweep()
    await world.hold()
    world.evict("vm0")
    world.add(gpu=BAD)
    async with world.running_engine(name="new"):
        await asyncio.sleep(HOUR)
    assert world.calls == []
    assert await holds(world) == {("new", None)}


@in_fake_world
async def test_each_part_of_a_held_fleet_that_is_split_is_held(world):
    world.add(gpu=BAD, tags={"part": "a"})
    world.add(gpu=BAD, tags={"part": "b"})
    await world.hold()
    await world.sweep()
    await world.sweep(*(fleet(name=part, tags={"part": part}) for part in "ab"))
    assert world.calls == []
    assert await holds(world) == {("a", None), ("b", None)}


@in_fake_world
async def test_machines_that_join_another_fleet_bring_the_hold_only_for_themselves(world):
    world.add(gpu=BAD, tags={"part": "a"})
    world.add(tags={"part": "b"})
    await world.hold()
    await world.sweep(fleet(tags={"part": "a"}), fleet(name="other", tags={"part": "b"}))
    world.evict("vm1")
    await world.sweep(name="other")
    assert world.calls == [("start", "vm1")]


@in_fake_world
async def test_a_short_hold_does_not_replace_a_longer_one_under_the_new_name(world):
    world.add()
    await world.sweep()
    await world.hold(lasting=MINUTE)
    await world.store.inbox.hold([Hold("new", None, "bob")], [], world.clock())
    await world.sweep(name="new")
    await asyncio.sleep(HOUR)
    (status,) = (await take_snapshot([fleet(name="new")], world.store, world.clock())).fleets
    assert [hold.by for hold in status.holds] == ["bob"]


@in_fake_world
async def test_a_machine_left_drained_by_a_narrower_fleet_is_told_of(world):
    world.add(gpu=BAD)
    world.add(tags={"keep": "yes"})
    world.hook_statuses[Hook.DRAIN] = None
    async with world.running_engine(drain="drain", ready="ready", settle=False):
        while not world.vms["vm0"].drained:
            await asyncio.sleep(1)

    narrower = fleet(name="new", tags={"keep": "yes"})
    outcome = await world.sweep(narrower)
    status = await take_snapshot([narrower], world.store, world.clock())
    for (told,) in (outcome.abandoned, status.abandoned):
        assert told.record.machine.name == "vm0"
        assert told.note.startswith("drained by fleetwatch")
    assert outcome.exit_code == status.exit_code == 1


@in_fake_world
async def test_a_held_fleet_with_no_machines_passes_its_hold_to_each_new_name(world):
    old, other = (fleet(name=name, tags={"part": name}) for name in ("tiles", "other"))
    await world.sweep(old, other)
    await world.hold()
    world.add(gpu=BAD, tags={"part": "b"})
    await world.sweep(other, *(fleet(name=part, tags={"part": part}) for part in "ab"))
    assert world.calls == []
    assert await holds(world) == {("a", None), ("b", None)}


@in_fake_world
async def test_a_rename_keeps_the_hold_though_every_machine_has_been_replaced(world):
    world.add()
    await world.sweep()
    await world.hold()
    world.add(gpu=BAD)
    del world.vms["vm0"]
    await world.sweep(name="new")
    assert world.calls == []
    assert world.block_codes("vm1") == ["hold"]


@in_fake_world
async def test_a_new_fleet_of_other_machines_takes_no_hold(world):
    world.add(tags={"part": "a"})
    await world.sweep(tags={"part": "a"})
    await world.hold()
    world.add(tags={"part": "b"})
    await world.sweep(name="new", tags={"part": "b"})
    assert await holds(world) == {("tiles", None)}

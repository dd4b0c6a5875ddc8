"""Changing a fleet's name or selector undoes no hold, and hides no machine that we left drained."""

import asyncio

from fleetwatch.model.hooks import Hook
from fleetwatch.model.orders import Hold
from fleetwatch.reports.status import take_snapshot
from tests.support.virtual import BAD, HOUR, MINUTE, fleet, virtual


async def holds(sky):
    return {(hold.fleet, hold.machine_id) for hold in (await sky.store.desk.tray("")).holds}


@virtual
async def test_a_machines_hold_outlasts_a_rename(sky):
    vm = sky.add()
    await sky.sweep()
    await sky.hold("vm0")
    vm.gpu = BAD
    await sky.sweep(name="new")
    assert sky.calls == []
    assert sky.blocks("vm0") == ["hold"]


@virtual
async def test_a_fleets_hold_passes_to_its_new_name_and_covers_newcomers(sky):
    sky.add(2)
    await sky.sweep()
    await sky.hold()
    sky.evict("vm0")
    sky.add(gpu=BAD)
    async with sky.watched(name="new"):
        await asyncio.sleep(HOUR)
    assert sky.calls == []
    assert await holds(sky) == {("new", None)}


@virtual
async def test_each_part_of_a_held_fleet_that_is_split_is_held(sky):
    sky.add(gpu=BAD, tags={"part": "a"})
    sky.add(gpu=BAD, tags={"part": "b"})
    await sky.hold()
    await sky.sweep()
    await sky.sweep(*(fleet(name=part, tags={"part": part}) for part in "ab"))
    assert sky.calls == []
    assert await holds(sky) == {("a", None), ("b", None)}


@virtual
async def test_machines_that_join_another_fleet_bring_the_hold_only_for_themselves(sky):
    sky.add(gpu=BAD, tags={"part": "a"})
    sky.add(tags={"part": "b"})
    await sky.hold()
    await sky.sweep(fleet(tags={"part": "a"}), fleet(name="other", tags={"part": "b"}))
    sky.evict("vm1")
    await sky.sweep(name="other")
    assert sky.calls == [("start", "vm1")]


@virtual
async def test_a_short_hold_does_not_replace_a_longer_one_under_the_new_name(sky):
    sky.add()
    await sky.sweep()
    await sky.hold(lasting=MINUTE)
    await sky.store.desk.hold([Hold("new", None, "bob")], [], sky.clock())
    await sky.sweep(name="new")
    await asyncio.sleep(HOUR)
    (status,) = (await take_snapshot([fleet(name="new")], sky.store, sky.clock())).fleets
    assert [hold.by for hold in status.holds] == ["bob"]


@virtual
async def test_a_machine_left_drained_by_a_narrower_fleet_is_told_of(sky):
    sky.add(gpu=BAD)
    sky.add(tags={"keep": "yes"})
    sky.hook_statuses[Hook.DRAIN] = None
    async with sky.watched(drain="drain", ready="ready", settle=False):
        while not sky.vms["vm0"].drained:
            await asyncio.sleep(1)

    narrower = fleet(name="new", tags={"keep": "yes"})
    outcome = await sky.sweep(narrower)
    status = await take_snapshot([narrower], sky.store, sky.clock())
    for (told,) in (outcome.abandoned, status.abandoned):
        assert told.record.machine.name == "vm0"
        assert told.note.startswith("drained by fleetwatch")
    assert outcome.exit_code == status.exit_code == 1


@virtual
async def test_a_held_fleet_with_no_machines_passes_its_hold_to_each_new_name(sky):
    old, other = (fleet(name=name, tags={"part": name}) for name in ("tiles", "other"))
    await sky.sweep(old, other)
    await sky.hold()
    sky.add(gpu=BAD, tags={"part": "b"})
    await sky.sweep(other, *(fleet(name=part, tags={"part": part}) for part in "ab"))
    assert sky.calls == []
    assert await holds(sky) == {("a", None), ("b", None)}


@virtual
async def test_a_rename_keeps_the_hold_though_every_machine_has_been_replaced(sky):
    sky.add()
    await sky.sweep()
    await sky.hold()
    sky.add(gpu=BAD)
    del sky.vms["vm0"]
    await sky.sweep(name="new")
    assert sky.calls == []
    assert sky.blocks("vm1") == ["hold"]


@virtual
async def test_a_new_fleet_of_other_machines_takes_no_hold(sky):
    sky.add(tags={"part": "a"})
    await sky.sweep(tags={"part": "a"})
    await sky.hold()
    sky.add(tags={"part": "b"})
    await sky.sweep(name="new", tags={"part": "b"})
    assert await holds(sky) == {("tiles", None)}

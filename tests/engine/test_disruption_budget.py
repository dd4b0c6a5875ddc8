"""How many machines may be out of work at once, and which faults may go beyond that."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action
from tests.support.fake_world import (
    BAD,
    BROKEN,
    GOOD,
    HOUR,
    IN_USE,
    MINUTE,
    PENDING,
    in_fake_world,
)

HOOKS = {"drain": "x", "ready": "x"}
XID = Symptom("xid.79", "fell off the bus")
CHECK = Symptom("check.mine", "fails", verdict=Verdict.MOVE)
WORKING = replace(GOOD, **IN_USE)
DENIED = CloudFailure(ErrorKind.DENIED, "AuthorizationFailed", "no right")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [ErrorKind.CAPACITY, ErrorKind.QUOTA, ErrorKind.DENIED])
@in_fake_world
async def test_after_a_failed_start_no_like_machine_is_stopped_for_a_mild_fault(world, kind):
    like, unlike = (world.add(gpu=replace(BAD, **IN_USE), size=size) for size in ("a", "b"))
    world.add(18, size="a")
    world.failures[Action.START] = [CloudFailure(kind, "No", "no")] * 2
    async with world.running_engine():
        world.evict("vm5")
        await sleep(3 * MINUTE)
        like.gpu = unlike.gpu = BAD
        await sleep(12 * MINUTE)
        assert world.called("stop") == ["vm1"]
        await sleep(5 * MINUTE)
    assert world.called("stop") == ["vm1", "vm0"]


@in_fake_world
async def test_a_failed_start_holds_up_no_reboot_and_no_urgent_move(world):
    world.add(20)
    world.capacity = False
    async with world.running_engine():
        world.evict("vm0")
        await sleep(5 * MINUTE)
        world.vms["vm1"].gpu, world.vms["vm2"].gpu = PENDING, BROKEN
        await sleep(MINUTE)
    assert (world.called("reboot"), world.called("stop")) == (["vm1"], ["vm2"])


@pytest.mark.slow
@pytest.mark.parametrize("hooks", [{}, HOOKS])
@in_fake_world
async def test_a_machine_that_has_not_come_back_counts_against_a_mild_repair(world, hooks):
    world.add(gpu=BROKEN).silent_boots = 99
    world.add(4)
    async with world.running_engine(**hooks):
        await sleep(HOUR)
        world.vms["vm1"].gpu = PENDING
        await sleep(HOUR)
        assert world.block_codes("vm1") == ["limit"]
        world.vms["vm2"].log.append(XID)
        await sleep(35)
    assert world.called("stop") == ["vm0", "vm2"]


@in_fake_world
async def test_an_urgent_repair_does_not_queue_behind_a_mild_faults_drain(world):
    world.add(gpu=PENDING)
    world.add(4)
    world.hook_statuses[Hook.DRAIN] = None
    async with world.running_engine(settle=False, hook_timeout="15m", **HOOKS):
        await sleep(MINUTE)
        world.hook_statuses.clear()
        world.vms["vm1"].gpu = BROKEN
        await sleep(35)
    assert world.calls == [("drain", "vm0"), ("drain", "vm1"), ("stop", "vm1")]


@in_fake_world
async def test_machines_that_spoil_work_are_drained_at_once_and_repaired_in_turn(world):
    world.add(2, gpu=BROKEN)
    world.add(7)
    async with world.running_engine(**HOOKS):
        await sleep(10)
        assert (len(world.called("drain")), len(world.called("stop"))) == (2, 1)
        await sleep(10 * MINUTE)
    assert sorted(world.called("drain")) == sorted(world.called("ready")) == ["vm0", "vm1"]


@in_fake_world
async def test_a_limit_that_has_passed_during_a_drain_is_no_longer_shown(world):
    world.add(2, gpu=BROKEN)
    world.add(7)
    world.hook_statuses[Hook.DRAIN] = None
    async with world.running_engine(settle=False, hook_timeout="15m", **HOOKS) as engine:
        await sleep(MINUTE)
        (waiting,) = (record for record in engine.records() if record.block)
        world.delete(next(record.machine.name for record in engine.records() if record.repair))
        await sleep(2 * MINUTE)
        notes = {found.record.machine.id: found.note for found in engine.machine_statuses()}
    assert notes[waiting.machine.id].endswith("yet to move it")


@in_fake_world
async def test_drains_for_the_users_own_check_stay_within_the_limit(world):
    world.add(10)
    world.capacity = False
    for name in ("vm0", "vm1", "vm2"):
        world.vms[name].symptoms = (CHECK,)
    async with world.running_engine(**HOOKS):
        await sleep(HOUR)
    assert len(world.called("drain")) == 2


@in_fake_world
async def test_one_left_drained_by_a_failed_down_is_not_repaired_beyond_the_limit(world):
    world.add(5)
    world.failures[Action.STOP] = [CloudFailure(ErrorKind.PROTECTED, "ScopeLocked", "locked")]
    async with world.running_engine(drain="x"):
        await world.order("down", "vm0")
        await sleep(HOUR)
        world.stop_takes, world.vms["vm1"].gpu = 9 * MINUTE, BROKEN
        await sleep(MINUTE)
        world.vms["vm0"].gpu = PENDING
        await sleep(5 * MINUTE)
    assert (world.called("reboot"), world.block_codes("vm0")) == ([], ["limit"])


@pytest.mark.parametrize("hooks", [{}, HOOKS])
@in_fake_world
async def test_one_that_came_back_unknown_holds_up_no_order_and_no_check(world, hooks):
    world.add(gpu=BROKEN).silent_boots = 99
    world.add(4, gpu=WORKING)
    async with world.running_engine(interval="2m", **hooks):
        await sleep(HOUR)
        world.vms["vm1"].symptoms = (CHECK,)
        await world.order("move", "vm2")
        await sleep(HOUR)
    assert sorted(world.called("stop")) == ["vm0", "vm1", "vm2"]


@in_fake_world
async def test_an_order_for_a_fleet_stops_at_machines_that_do_not_come_back(world):
    for _ in range(10):
        world.add().silent_boots = 99
    async with world.running_engine(interval="2m"):
        await world.order("move")
        await sleep(3 * HOUR)
    assert len(world.called("stop")) == 2


@in_fake_world
async def test_one_that_a_firewall_hides_holds_up_nothing(world):
    vm = world.add()
    vm.silent, vm.silent_boots = True, 99
    world.add(4)
    async with world.running_engine(interval="2m"):
        world.evict("vm0")
        await sleep(HOUR)
        world.vms["vm1"].gpu = PENDING
        await sleep(5 * MINUTE)
    assert world.called("reboot") == ["vm0", "vm1"]


@in_fake_world
async def test_an_order_does_not_delay_a_machine_that_spoils_work(world):
    world.add(gpu=BAD)
    world.add(4, gpu=WORKING)
    world.capacity = False
    async with world.running_engine():
        await sleep(10 * MINUTE)
        world.vms["vm1"].gpu = BROKEN
        await world.order("move", "vm1")
        await sleep(MINUTE)
    assert world.called("stop") == ["vm0", "vm1"]


@in_fake_world
async def test_a_fifth_of_the_fleet_at_most_is_under_repair(world):
    world.add(5, gpu=BAD)
    world.add(9)
    outcome = await world.sweep()
    under_way = most = 0
    for event in world.events:
        under_way += {"action.planned": 1, "repair.succeeded": -1}.get(event["event"], 0)
        most = max(most, under_way)
    assert (most, len(world.calls), outcome.exit_code) == (2, 10, 0)


@in_fake_world
async def test_a_machine_that_spoils_work_is_moved_while_another_waits_for_capacity(world):
    world.add(2, gpu=BROKEN)
    world.capacity = False
    outcome = await world.sweep()
    assert all("waiting for capacity" in status.note for status in outcome.machines)
    world.capacity = True
    assert (await world.sweep()).exit_code == 0


@in_fake_world
async def test_a_start_that_is_denied_keeps_the_slot(world):
    world.add(2, gpu=BAD)
    world.failures[Action.START] = [DENIED] * 100
    async with world.running_engine():
        await sleep(HOUR)
    assert len(world.calls) == 1

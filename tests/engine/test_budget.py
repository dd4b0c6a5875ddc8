"""Can the fleet afford it?"""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power, StopCause, StopRecord
from tests.support.fake_world import BAD, BROKEN, GOOD, HOUR, IN_USE, MINUTE, PENDING, in_fake_world

HOOKS = {"drain": "x", "ready": "x"}
WORKING = replace(GOOD, **IN_USE)
XID = Symptom("xid.79", "fell off the bus")
CHECK = Symptom("check.mine", "fails", verdict=Verdict.MOVE)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [BAD, BROKEN])
@pytest.mark.parametrize("hooks", [{}, HOOKS])
@in_fake_world
async def test_a_storm_with_no_capacity_stops_one_machine(world, gpu, hooks):
    world.add(10, gpu=gpu)
    world.capacity = False
    async with world.running_engine(interval="2m", **hooks):
        await sleep(6 * HOUR)
    assert len(world.called("stop")) == 1


@in_fake_world
async def test_a_storm_with_no_capacity_stops_one_machine_from_cron(world):
    world.add(10, gpu=BAD)
    world.capacity = False
    for _ in range(6):
        await world.sweep()
        await sleep(30 * MINUTE)
    assert len(world.called("stop")) == 1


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


@pytest.mark.parametrize(
    ("fields", "keys", "drained"),
    [
        ({"can": frozenset()}, {}, ["vm0"]),
        ({"can": frozenset(), "owner": "Karpenter"}, {}, []),
        ({"tags": {"fleetwatch": "hold"}}, {}, []),
        ({}, {"mode": "observe"}, []),
    ],
)
@in_fake_world
async def test_one_that_is_not_repaired_is_drained_only_if_it_is_ours_to_drain(
    world, fields, keys, drained
):
    world.add(gpu=BROKEN, **fields)
    await world.sweep(**HOOKS, **keys)
    assert [name for _, name in world.calls] == drained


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


@in_fake_world
async def test_a_trial_for_a_log_line_is_not_cured_by_its_new_boot_alone(world):
    world.add(10, gpu=WORKING)
    async with world.running_engine():
        for _ in range(3):  # the image logs it five minutes into any boot's work
            for vm in world.vms.values():
                vm.log.append(XID)
                vm.next_gpus = [WORKING]
            await sleep(5 * MINUTE)
    assert len(world.called("stop")) == 1
    assert len(world.named("fleet.trial_failed")) == 1


@in_fake_world
async def test_a_trial_for_a_log_line_is_cured_by_ten_minutes_of_work(world):
    world.add(10, gpu=WORKING)
    async with world.running_engine():
        for vm in world.vms.values():
            vm.log, vm.next_gpus = [XID], [WORKING]
        await sleep(11 * MINUTE)
        assert len(world.called("stop")) == 1
        await sleep(3 * MINUTE)
    assert len(world.called("stop")) == 3


async def halt_every_boot(world, vm, power, lasting):
    stop = StopRecord(StopCause.REQUESTED, "shut down from inside", actor=Actor.GUEST)
    world._listed = lambda vm: vm.machine
    for _ in range(int(lasting // 5)):
        if vm.power is Power.RUNNING:
            vm.set(**{"power": power, "stop": stop} if vm.boots > 1 else {})
        await sleep(5)


@pytest.mark.slow
@pytest.mark.parametrize("power", [Power.HALTED, Power.STOPPED])
@pytest.mark.parametrize("restart", ["spot", "always"])
@in_fake_world
async def test_a_guest_that_halts_itself_after_a_move_is_parked_and_still_owed(
    world, power, restart
):
    vm = world.add(gpu=BROKEN)
    async with world.running_engine(restart=restart) as engine:
        await halt_every_boot(world, vm, power, 6 * HOUR)
        assert len(world.called("start")) == 5  # three, and one after each rest
        assert "owes it a start" in engine.machine_statuses()[0].note
        await sleep(6 * HOUR)
    assert (vm.power, world.story("vm0")[-1]) == (Power.RUNNING, "machine.unparked")


@in_fake_world
async def test_restart_always_has_a_budget(world):
    vm = world.add()
    vm.boots = 2
    async with world.running_engine(restart="always") as engine:
        await halt_every_boot(world, vm, Power.HALTED, 5 * HOUR)
        assert (await engine.outcome()).exit_code == 1
    assert 3 <= len(world.called("start")) <= 9  # a start whose boot we miss is tried again


@in_fake_world
async def test_evictions_spend_no_budget(world):
    world.add()
    async with world.running_engine(restart="always"):
        for _ in range(10):
            world.evict("vm0")
            await sleep(10 * MINUTE)
    assert len(world.called("start")) == 10


@pytest.mark.slow
@in_fake_world
async def test_a_machine_that_is_stuck_stopping_is_forced_ever_more_seldom(world):
    vm = world.add(gpu=BROKEN)
    world.stop_takes = 100 * HOUR
    async with world.running_engine():
        await sleep(6 * HOUR)
        assert len(world.called("stop")) == 8
        world.stop_takes = 40
        await sleep(HOUR)
    assert vm.power is Power.RUNNING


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
async def test_a_failed_drain_of_one_that_spoils_work_is_run_once_more(world):
    world.add(gpu=BROKEN, can=frozenset())
    world.hook_statuses[Hook.DRAIN] = 255
    async with world.running_engine(**HOOKS):
        await sleep(HOUR)
    assert world.calls == [("drain", "vm0")] * 2


@in_fake_world
async def test_a_trial_that_can_no_longer_be_judged_does_not_hold_up_its_storm(world):
    world.add(10, gpu=WORKING)
    async with world.running_engine(interval="2m"):
        for vm in world.vms.values():
            vm.log = [XID]
        while not world.named("repair.succeeded"):
            await sleep(5)
        world.vms[world.called("stop")[0]].silent = True
        await sleep(35 * MINUTE)
    assert len(world.called("stop")) == 2

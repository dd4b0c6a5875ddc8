"""Can the fleet afford it?"""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power, StopCause, StopRecord
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.trace import Actor
from tests.support.virtual import BAD, BROKEN, GOOD, HOUR, IN_USE, MINUTE, PENDING, virtual

HOOKS = {"drain": "x", "ready": "x"}
WORKING = replace(GOOD, **IN_USE)
XID = Symptom("xid.79", "fell off the bus")
CHECK = Symptom("check.mine", "fails", verdict=Verdict.MOVE)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [BAD, BROKEN])
@pytest.mark.parametrize("hooks", [{}, HOOKS])
@virtual
async def test_a_storm_with_no_capacity_stops_one_machine(sky, gpu, hooks):
    sky.add(10, gpu=gpu)
    sky.capacity = False
    async with sky.watched(interval="2m", **hooks):
        await sleep(6 * HOUR)
    assert len(sky.called("stop")) == 1


@virtual
async def test_a_storm_with_no_capacity_stops_one_machine_from_cron(sky):
    sky.add(10, gpu=BAD)
    sky.capacity = False
    for _ in range(6):
        await sky.sweep()
        await sleep(30 * MINUTE)
    assert len(sky.called("stop")) == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Trouble.CAPACITY, Trouble.QUOTA, Trouble.DENIED])
@virtual
async def test_after_a_failed_start_no_like_machine_is_stopped_for_a_mild_fault(sky, kind):
    like, unlike = (sky.add(gpu=replace(BAD, **IN_USE), size=size) for size in ("a", "b"))
    sky.add(18, size="a")
    sky.troubles[Action.START] = [Failure(kind, "No", "no")] * 2
    async with sky.watched():
        sky.evict("vm5")
        await sleep(3 * MINUTE)
        like.gpu = unlike.gpu = BAD
        await sleep(12 * MINUTE)
        assert sky.called("stop") == ["vm1"]
        await sleep(5 * MINUTE)
    assert sky.called("stop") == ["vm1", "vm0"]


@virtual
async def test_a_failed_start_holds_up_no_reboot_and_no_urgent_move(sky):
    sky.add(20)
    sky.capacity = False
    async with sky.watched():
        sky.evict("vm0")
        await sleep(5 * MINUTE)
        sky.vms["vm1"].gpu, sky.vms["vm2"].gpu = PENDING, BROKEN
        await sleep(MINUTE)
    assert (sky.called("reboot"), sky.called("stop")) == (["vm1"], ["vm2"])


@pytest.mark.slow
@pytest.mark.parametrize("hooks", [{}, HOOKS])
@virtual
async def test_a_machine_that_has_not_come_back_counts_against_a_mild_repair(sky, hooks):
    sky.add(gpu=BROKEN).silent_boots = 99
    sky.add(4)
    async with sky.watched(**hooks):
        await sleep(HOUR)
        sky.vms["vm1"].gpu = PENDING
        await sleep(HOUR)
        assert sky.blocks("vm1") == ["limit"]
        sky.vms["vm2"].log.append(XID)
        await sleep(35)
    assert sky.called("stop") == ["vm0", "vm2"]


@virtual
async def test_an_urgent_repair_does_not_queue_behind_a_mild_faults_drain(sky):
    sky.add(gpu=PENDING)
    sky.add(4)
    sky.hook_statuses[Hook.DRAIN] = None
    async with sky.watched(settle=False, hook_timeout="15m", **HOOKS):
        await sleep(MINUTE)
        sky.hook_statuses.clear()
        sky.vms["vm1"].gpu = BROKEN
        await sleep(35)
    assert sky.calls == [("drain", "vm0"), ("drain", "vm1"), ("stop", "vm1")]


@virtual
async def test_machines_that_spoil_work_are_drained_at_once_and_repaired_in_turn(sky):
    sky.add(2, gpu=BROKEN)
    sky.add(7)
    async with sky.watched(**HOOKS):
        await sleep(10)
        assert (len(sky.called("drain")), len(sky.called("stop"))) == (2, 1)
        await sleep(10 * MINUTE)
    assert sorted(sky.called("drain")) == sorted(sky.called("ready")) == ["vm0", "vm1"]


@virtual
async def test_a_limit_that_has_passed_during_a_drain_is_no_longer_shown(sky):
    sky.add(2, gpu=BROKEN)
    sky.add(7)
    sky.hook_statuses[Hook.DRAIN] = None
    async with sky.watched(settle=False, hook_timeout="15m", **HOOKS) as engine:
        await sleep(MINUTE)
        (waiting,) = (record for record in engine.records() if record.block)
        sky.delete(next(record.machine.name for record in engine.records() if record.repair))
        await sleep(2 * MINUTE)
        notes = {found.record.machine.id: found.note for found in engine.standings()}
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
@virtual
async def test_one_that_is_not_repaired_is_drained_only_if_it_is_ours_to_drain(
    sky, fields, keys, drained
):
    sky.add(gpu=BROKEN, **fields)
    await sky.sweep(**HOOKS, **keys)
    assert [name for _, name in sky.calls] == drained


@virtual
async def test_drains_for_the_users_own_check_stay_within_the_limit(sky):
    sky.add(10)
    sky.capacity = False
    for name in ("vm0", "vm1", "vm2"):
        sky.vms[name].symptoms = (CHECK,)
    async with sky.watched(**HOOKS):
        await sleep(HOUR)
    assert len(sky.called("drain")) == 2


@virtual
async def test_one_left_drained_by_a_failed_down_is_not_repaired_beyond_the_limit(sky):
    sky.add(5)
    sky.troubles[Action.STOP] = [Failure(Trouble.PROTECTED, "ScopeLocked", "locked")]
    async with sky.watched(drain="x"):
        await sky.order("down", "vm0")
        await sleep(HOUR)
        sky.stop_takes, sky.vms["vm1"].gpu = 9 * MINUTE, BROKEN
        await sleep(MINUTE)
        sky.vms["vm0"].gpu = PENDING
        await sleep(5 * MINUTE)
    assert (sky.called("reboot"), sky.blocks("vm0")) == ([], ["limit"])


@virtual
async def test_a_trial_for_a_log_line_is_not_cured_by_its_new_boot_alone(sky):
    sky.add(10, gpu=WORKING)
    async with sky.watched():
        for _ in range(3):  # the image logs it five minutes into any boot's work
            for vm in sky.vms.values():
                vm.log.append(XID)
                vm.next_gpus = [WORKING]
            await sleep(5 * MINUTE)
    assert len(sky.called("stop")) == 1
    assert len(sky.named("fleet.trial_failed")) == 1


@virtual
async def test_a_trial_for_a_log_line_is_cured_by_ten_minutes_of_work(sky):
    sky.add(10, gpu=WORKING)
    async with sky.watched():
        for vm in sky.vms.values():
            vm.log, vm.next_gpus = [XID], [WORKING]
        await sleep(11 * MINUTE)
        assert len(sky.called("stop")) == 1
        await sleep(3 * MINUTE)
    assert len(sky.called("stop")) == 3


async def halt_every_boot(sky, vm, power, lasting):
    stop = StopRecord(StopCause.REQUESTED, "shut down from inside", actor=Actor.GUEST)
    sky._listed = lambda vm: vm.machine
    for _ in range(int(lasting // 5)):
        if vm.power is Power.RUNNING:
            vm.set(**{"power": power, "stop": stop} if vm.boots > 1 else {})
        await sleep(5)


@pytest.mark.slow
@pytest.mark.parametrize("power", [Power.HALTED, Power.STOPPED])
@pytest.mark.parametrize("restart", ["spot", "always"])
@virtual
async def test_a_guest_that_halts_itself_after_a_move_is_parked_and_still_owed(sky, power, restart):
    vm = sky.add(gpu=BROKEN)
    async with sky.watched(restart=restart) as engine:
        await halt_every_boot(sky, vm, power, 6 * HOUR)
        assert len(sky.called("start")) == 5  # three, and one after each rest
        assert "owes it a start" in engine.standings()[0].note
        await sleep(6 * HOUR)
    assert (vm.power, sky.story("vm0")[-1]) == (Power.RUNNING, "machine.unparked")


@virtual
async def test_restart_always_has_a_budget(sky):
    vm = sky.add()
    vm.boots = 2
    async with sky.watched(restart="always") as engine:
        await halt_every_boot(sky, vm, Power.HALTED, 5 * HOUR)
        assert (await engine.outcome()).exit_code == 1
    assert 3 <= len(sky.called("start")) <= 9  # a start whose boot we miss is tried again


@virtual
async def test_evictions_spend_no_budget(sky):
    sky.add()
    async with sky.watched(restart="always"):
        for _ in range(10):
            sky.evict("vm0")
            await sleep(10 * MINUTE)
    assert len(sky.called("start")) == 10


@pytest.mark.slow
@virtual
async def test_a_machine_that_is_stuck_stopping_is_forced_ever_more_seldom(sky):
    vm = sky.add(gpu=BROKEN)
    sky.stop_takes = 100 * HOUR
    async with sky.watched():
        await sleep(6 * HOUR)
        assert len(sky.called("stop")) == 8
        sky.stop_takes = 40
        await sleep(HOUR)
    assert vm.power is Power.RUNNING


@pytest.mark.parametrize("hooks", [{}, HOOKS])
@virtual
async def test_one_that_came_back_unknown_holds_up_no_order_and_no_check(sky, hooks):
    sky.add(gpu=BROKEN).silent_boots = 99
    sky.add(4, gpu=WORKING)
    async with sky.watched(interval="2m", **hooks):
        await sleep(HOUR)
        sky.vms["vm1"].symptoms = (CHECK,)
        await sky.order("move", "vm2")
        await sleep(HOUR)
    assert sorted(sky.called("stop")) == ["vm0", "vm1", "vm2"]


@virtual
async def test_an_order_for_a_fleet_stops_at_machines_that_do_not_come_back(sky):
    for _ in range(10):
        sky.add().silent_boots = 99
    async with sky.watched(interval="2m"):
        await sky.order("move")
        await sleep(3 * HOUR)
    assert len(sky.called("stop")) == 2


@virtual
async def test_one_that_a_firewall_hides_holds_up_nothing(sky):
    vm = sky.add()
    vm.silent, vm.silent_boots = True, 99
    sky.add(4)
    async with sky.watched(interval="2m"):
        sky.evict("vm0")
        await sleep(HOUR)
        sky.vms["vm1"].gpu = PENDING
        await sleep(5 * MINUTE)
    assert sky.called("reboot") == ["vm0", "vm1"]


@virtual
async def test_an_order_does_not_delay_a_machine_that_spoils_work(sky):
    sky.add(gpu=BAD)
    sky.add(4, gpu=WORKING)
    sky.capacity = False
    async with sky.watched():
        await sleep(10 * MINUTE)
        sky.vms["vm1"].gpu = BROKEN
        await sky.order("move", "vm1")
        await sleep(MINUTE)
    assert sky.called("stop") == ["vm0", "vm1"]


@virtual
async def test_a_failed_drain_of_one_that_spoils_work_is_run_once_more(sky):
    sky.add(gpu=BROKEN, can=frozenset())
    sky.hook_statuses[Hook.DRAIN] = 255
    async with sky.watched(**HOOKS):
        await sleep(HOUR)
    assert sky.calls == [("drain", "vm0")] * 2


@virtual
async def test_a_trial_that_can_no_longer_be_judged_does_not_hold_up_its_storm(sky):
    sky.add(10, gpu=WORKING)
    async with sky.watched(interval="2m"):
        for vm in sky.vms.values():
            vm.log = [XID]
        while not sky.named("repair.succeeded"):
            await sleep(5)
        sky.vms[sky.called("stop")[0]].silent = True
        await sleep(35 * MINUTE)
    assert len(sky.called("stop")) == 2

"""Whether a repair may end running work, or must wait until the machine is idle."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch import shell
from fleetwatch.model.health import EccCounts, Symptom, Verdict
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action
from fleetwatch.policy import alerts
from fleetwatch.policy.situation import Situation
from tests.support.fake_world import (
    BAD,
    BROKEN,
    GOOD,
    HOUR,
    IN_USE,
    MINUTE,
    PENDING,
    fleet,
    in_fake_world,
    now,
)

BUS = "0000:19:00"
WORKING = replace(GOOD, bus_id=BUS, **IN_USE)
OLD_COUNTS = replace(WORKING, lifetime=EccCounts(28))
HOOKS = {"drain": "x", "ready": "x"}


def xid(number):
    return Symptom(f"xid.{number}", f"Xid {number}", {"bus_id": BUS})


def with_errors(count):
    return replace(WORKING, volatile=EccCounts(count), lifetime=EccCounts(count))


def urgencies(world):
    return [event.get("urgency") for event in world.events_named("machine.verdict")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "log"),
    [
        (OLD_COUNTS, []),
        (replace(WORKING, lifetime=EccCounts(0, 5)), []),
        (replace(WORKING, remap_failed=True), []),
        (replace(WORKING, repair_pending=True), []),
        (with_errors(1), [xid(94)]),
        (WORKING, [xid(119)]),
        (WORKING, [xid(79)]),
    ],
)
@in_fake_world
async def test_work_that_survives_a_fault_is_not_ended_for_it(world, gpu, log):
    vm = world.add(gpu=gpu)
    vm.log = list(log)
    async with world.running_engine(interval="5m", **HOOKS):
        await sleep(48 * HOUR)
        assert (world.calls, world.block_codes("vm0"), set(urgencies(world))) == (
            [],
            ["busy"],
            {"idle"},
        )
        vm.gpu = replace(gpu, busy=False)
        await sleep(10 * MINUTE)
    assert world.calls[0] == ("drain", "vm0")
    assert len(world.events_named("repair.succeeded")) == 1


@pytest.mark.slow
@in_fake_world
async def test_adopting_a_busy_fleet_with_many_old_counts_is_no_storm(world):
    world.add(20, gpu=OLD_COUNTS)
    world.add(23, gpu=WORKING)
    async with world.running_engine(**HOOKS):
        await sleep(HOUR)
    assert (world.calls, world.events_named("fleet.storm")) == ([], [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("gpu", "log"),
    [
        (replace(OLD_COUNTS, lifetime=EccCounts(29)), []),
        (replace(OLD_COUNTS, volatile=EccCounts(1)), []),
        (OLD_COUNTS, [xid(79)]),
        (OLD_COUNTS, [Symptom("job.ecc", "ECC", {"line": "ECC", "local": False})]),
        (OLD_COUNTS, [Symptom("job.launch_failed", "failed", {"line": "x", "local": True})]),
    ],
)
@in_fake_world
async def test_a_wait_for_idle_ends_when_the_card_spoils_work(world, gpu, log):
    vm = world.add(gpu=OLD_COUNTS)
    world.add(4, gpu=WORKING)
    async with world.running_engine():
        await sleep(HOUR)
        vm.gpu, vm.log = gpu, list(log)
        await sleep(35)
    assert (world.called("stop"), urgencies(world)[-1]) == (["vm0"], "now")


@in_fake_world
async def test_a_jobs_failure_from_long_before_a_fault_does_not_hasten_its_repair(world):
    vm = world.add(gpu=WORKING)
    async with world.running_engine():
        vm.log.append(Symptom("job.launch_failed", "failed", {"line": "x", "local": True}))
        await sleep(HOUR)
        vm.gpu = replace(WORKING, repair_pending=True)
        await sleep(HOUR)
    assert world.calls == []


@in_fake_world
async def test_an_xid_94_accounts_for_its_own_errors_and_no_later_ones(world):
    vm = world.add(gpu=WORKING)
    async with world.running_engine():
        for errors in (1, 2):
            vm.log.append(xid(94))
            await sleep(MINUTE)  # a slow nvidia-smi shows the count late
            vm.gpu = with_errors(errors)
            await sleep(HOUR)
        assert world.calls == []
        vm.gpu = with_errors(3)
        await sleep(35)
    assert world.called("stop") == ["vm0"]


@in_fake_world
async def test_an_xid_94_accounts_for_a_count_that_only_the_next_sweep_reads(world):
    vm = world.add(gpu=WORKING)
    vm.log.append(xid(94))
    await world.sweep()
    vm.gpu = with_errors(1)
    await sleep(HOUR)
    await world.sweep()
    assert world.calls == []


@in_fake_world
async def test_an_xid_94_that_is_logged_just_after_a_probe_read_the_log_still_counts(world):
    vm, probe = world.add(gpu=WORKING), world.probe

    async def probe_then_log(record, fleet):
        report = await probe(record, fleet)
        vm.log = [xid(94)]
        return report

    async with world.running_engine():
        vm.gpu, world.probe = with_errors(1), probe_then_log
        await sleep(HOUR)
    assert (world.calls, urgencies(world)) == ([], ["idle"])


@in_fake_world
async def test_a_line_is_forgotten_once_the_driver_has_reset_the_card(world):
    vm = world.add(gpu=WORKING)
    vm.log = [xid(119)]
    async with world.running_engine():
        vm.recovered = (BUS,)
        await sleep(MINUTE)
        vm.gpu = GOOD
        await sleep(HOUR)
    assert (world.calls, world.timeline("vm0")[-1]) == ([], "machine.verdict healthy")


@pytest.mark.parametrize(
    "keys", [{"ecc": "strict"}, {"rules": {"ecc.unrepaired": "move"}}], ids=["strict", "rule"]
)
@in_fake_world
async def test_the_users_own_rule_is_urgent(world, keys):
    world.add(gpu=OLD_COUNTS)
    await world.sweep(**keys)
    assert world.called("stop") == ["vm0"]


@in_fake_world
async def test_max_wait_ends_the_wait(world):
    world.add(gpu=OLD_COUNTS)
    async with world.running_engine(limits={"max_wait": "4h"}):
        await sleep(4 * HOUR - MINUTE)
        assert world.calls == []
        await sleep(2 * MINUTE)
    assert world.called("stop") == ["vm0"]
    assert world.events_named("action.planned")[0]["reason"].endswith("has waited for max_wait")


@in_fake_world
async def test_the_owner_is_told_after_an_hour_of_waiting(world):
    world.add(gpu=OLD_COUNTS)
    record = (await world.sweep()).machines[0].record
    early, late = (Situation(fleet(), now() + minutes * MINUTE) for minutes in (58, 61))
    assert alerts.machine_alert(record, early) is None
    assert alerts.machine_alert(record, late).kind == "waiting"


@in_fake_world
async def test_one_probe_between_two_jobs_is_not_idle(world):
    vm = world.add(gpu=replace(OLD_COUNTS, busy=False))
    async with world.running_engine(settle=False):
        await sleep(3)
        vm.gpu = OLD_COUNTS
        await sleep(HOUR)
    assert world.calls == []


@pytest.mark.parametrize(("use", "stopped"), [(0, ["vm0"]), (None, ["vm0"]), (5, [])])
@in_fake_world
async def test_ten_minutes_of_no_real_use_of_old_counts_is_idle_across_sweeps(world, use, stopped):
    world.add(gpu=replace(OLD_COUNTS, utilization=use))
    for _ in range(2):
        await world.sweep()
        await sleep(5 * MINUTE)
    assert world.calls == []
    await world.sweep()
    assert world.called("stop") == stopped


@in_fake_world
async def test_low_use_ends_no_wait_for_another_fault(world):
    world.add(gpu=replace(PENDING, busy=True, utilization=0))
    async with world.running_engine():
        await sleep(HOUR)
    assert world.calls == []


@in_fake_world
async def test_every_fault_at_a_new_boots_first_probe_is_urgent(world):
    world.add(gpu=WORKING).next_gpus = [OLD_COUNTS]
    async with world.running_engine():
        world.evict("vm0")
        await sleep(90)
    assert [call for call, _ in world.calls] == ["start", "stop"]


@pytest.mark.parametrize(("unwatched", "stopped"), [(20 * MINUTE, ["vm0"]), (3 * HOUR, [])])
@in_fake_world
async def test_a_boot_is_new_only_if_we_saw_the_one_before_it_lately(world, unwatched, stopped):
    vm = world.add(gpu=WORKING)
    await world.sweep()
    await sleep(unwatched - 15 * MINUTE)
    vm.next_gpus = [OLD_COUNTS]
    world.reboot("vm0", new_host=True)
    await sleep(15 * MINUTE)
    await world.sweep()
    assert world.called("stop") == stopped


@in_fake_world
async def test_a_new_boots_fault_ceases_to_be_urgent_once_work_has_begun(world):
    world.add(gpu=OLD_COUNTS).booted_at = now() - MINUTE
    await world.sweep(mode="observe")
    await sleep(24 * HOUR)
    await world.sweep()
    assert (world.calls, urgencies(world)) == ([], ["now", "idle"])


@pytest.mark.parametrize(
    "first",
    [
        {"gpu": PENDING},
        {"gpu": BAD},
        {"symptoms": (Symptom("check.mine", "fails", verdict=Verdict.REBOOT),)},
    ],
)
@in_fake_world
async def test_a_worse_fault_cuts_a_drain_short_and_chooses_the_remedy(world, first):
    vm = world.add()
    vars(vm).update(first)
    world.hook_statuses[Hook.DRAIN] = None
    async with world.running_engine(settle=False, hook_timeout="15m", **HOOKS):
        await sleep(MINUTE)
        vm.log.append(xid(79))
        await sleep(35)
    assert [call for call, _ in world.calls] == ["drain", "stop"]
    assert world.events_named("action.started")[0]["code"] == "xid.79"


@in_fake_world
async def test_a_worse_fault_cuts_an_orders_drain_short_and_keeps_the_order(world):
    vm = world.add()
    world.hook_statuses[Hook.DRAIN] = None
    async with world.running_engine(hook_timeout="15m", **HOOKS):
        await world.order("move", "vm0")
        await sleep(MINUTE)
        vm.log.append(xid(79))
        await sleep(5 * MINUTE)
    assert len(world.events_named("order.done")) == 1


@in_fake_world
async def test_work_that_begins_during_a_drain_is_not_ended(world):
    vm = world.add(gpu=BAD)
    world.hook_statuses[Hook.DRAIN] = None
    async with world.running_engine(settle=False, **HOOKS):
        await sleep(20)
        vm.gpu = OLD_COUNTS
        await sleep(HOUR)
    assert world.calls == [("drain", "vm0")]


@pytest.mark.parametrize(("log", "calls"), [(95, ["reboot"]), (48, ["reboot"]), (79, [])])
@in_fake_world
async def test_where_no_move_is_allowed_a_fault_that_a_reset_cures_gets_a_reboot(world, log, calls):
    world.add(can=frozenset([Action.REBOOT])).log = [xid(log)]
    await world.sweep()
    assert [call for call, _ in world.calls] == calls


@in_fake_world
async def test_a_reboot_in_place_of_a_move_is_not_repeated_if_it_fails(world):
    world.add(gpu=BROKEN, can=frozenset([Action.REBOOT]))
    async with world.running_engine():
        await sleep(5 * HOUR)
    assert (world.calls, world.block_codes("vm0")) == ([("reboot", "vm0")], ["cannot"])


@in_fake_world
async def test_an_ordered_repairs_hooks_are_told_of_the_fault_too(world):
    vm = world.add(gpu=OLD_COUNTS)
    async with world.running_engine(**HOOKS):
        await world.order("move", "vm0")
        await sleep(MINUTE)
    hook, facts = world.hook_facts[0]
    variables = shell.hook_variables(hook, fleet(), vm.machine, facts)
    assert variables["FLEETWATCH_CODE"] == "ordered"
    assert variables["FLEETWATCH_FAULT"] == "ecc.unrepaired"
    assert variables["FLEETWATCH_URGENCY"] == "idle"
    assert "28 uncorrectable" in variables["FLEETWATCH_FINDING"]


@in_fake_world
async def test_a_probe_that_timed_out_does_not_make_the_next_line_an_old_one(world):
    vm = world.add(gpu=WORKING)
    async with world.running_engine():
        vm.symptoms = (Symptom("probe.timeout", "slow"),)
        await sleep(35)
        vm.symptoms, vm.log = (), [xid(79)]
        await sleep(35)
    assert world.called("stop") == ["vm0"]


@in_fake_world
async def test_an_old_line_that_was_first_seen_between_two_jobs_ends_no_later_one(world):
    vm = world.add(gpu=replace(WORKING, busy=False))
    vm.log = [xid(119)]
    await world.sweep(mode="observe")
    vm.gpu = WORKING
    await world.sweep()
    assert world.calls == []
    vm.gpu = replace(WORKING, busy=False)
    await world.sweep()
    assert list(filter(None, urgencies(world))) == ["now", "idle"]
    assert world.calls == [("reboot", "vm0")]


@in_fake_world
async def test_a_boot_that_works_without_its_ready_is_not_new(world):
    world.add(4, gpu=WORKING)
    await world.sweep(**HOOKS)
    await sleep(20 * HOUR)
    world.add(gpu=OLD_COUNTS).booted_at = now() - 19 * HOUR
    await world.sweep(**HOOKS)
    assert world.calls == []


@in_fake_world
async def test_a_boot_that_waits_for_its_ready_is_new_however_old(world):
    world.add(4, gpu=WORKING)
    await world.sweep(**HOOKS)
    await sleep(20 * HOUR)
    world.add(gpu=BAD).booted_at = now() - 19 * HOUR
    await world.sweep(**HOOKS)
    assert urgencies(world)[0] == "now"


@in_fake_world
async def test_a_bug_in_every_machines_job_hastens_no_repair(world):
    world.add(2, gpu=OLD_COUNTS)
    world.add(8, gpu=WORKING)
    async with world.running_engine():
        for name, vm in world.vms.items():
            vm.log.append(Symptom("job.launch_failed", "failed", {"line": name, "local": True}))
        await sleep(10 * MINUTE)
    assert world.calls == []


@pytest.mark.parametrize("use", [{"busy": False}, {"utilization": 0}])
@in_fake_world
async def test_two_idle_moments_days_apart_are_not_idle(world, use):
    vm = world.add(gpu=replace(OLD_COUNTS, **use))
    await world.sweep(mode="observe")
    await sleep(72 * HOUR)
    async with world.running_engine(settle=False):
        await sleep(3)
        vm.gpu = OLD_COUNTS
        await sleep(MINUTE)
    assert world.calls == []


@in_fake_world
async def test_a_worse_fault_cuts_short_the_ordered_drain_of_a_machine_that_waited(world):
    vm = world.add(gpu=OLD_COUNTS)
    world.hook_statuses[Hook.DRAIN] = None
    async with world.running_engine(hook_timeout="15m", **HOOKS):
        await world.order("move", "vm0")
        await sleep(MINUTE)
        vm.log.append(xid(79))
        await sleep(35)
    assert world.called("stop") == ["vm0"]


@in_fake_world
async def test_a_fault_cuts_a_slow_ready_short_and_drains_again(world):
    vm = world.add(gpu=BROKEN)
    world.hook_statuses[Hook.READY] = None
    async with world.running_engine(hook_timeout="15m", **HOOKS):
        await sleep(5 * MINUTE)
        vm.log.append(xid(79))
        await sleep(35)
    assert [call for call, _ in world.calls][-3:] == ["ready", "drain", "stop"]

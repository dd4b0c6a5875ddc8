"""Restart and ask modes, approvals, and [fleet.limits]."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.health import Symptom
from fleetwatch.model.machine import Action, Power
from fleetwatch.reports.usage.modes import higher_modes, mode_facts
from tests.support.fake_world import (
    BAD,
    BROKEN,
    EPOCH,
    GOOD,
    HOUR,
    IN_USE,
    MINUTE,
    PENDING,
    fleet,
    in_fake_world,
    now,
)

HOOKS = {"drain": "x", "ready": "x"}
DENIED = CloudFailure(ErrorKind.DENIED, "AuthorizationFailed", "403")


def calls_made(world):
    return " ".join(call for call, _ in world.calls)


async def approve_all(world):
    waiting = await world.awaiting_approval()
    assert waiting
    for record in waiting:
        await world.approve(record)


@in_fake_world
async def test_restart_mode_starts_what_was_evicted_and_only_says_what_it_would_repair(world):
    world.add(3)
    world.add(gpu=BROKEN)
    async with world.running_engine(mode="restart", **HOOKS) as engine:
        world.evict("vm0")
        await sleep(HOUR)
        notes = [status.note for status in engine.machine_statuses()]
    assert world.calls == [("start", "vm0"), ("ready", "vm0")]
    assert notes[3].endswith("would move it: the fleet is in restart mode")
    planned = world.events_named("action.planned")
    assert {event["machine"]: event["evidence"]["mode"] for event in planned} == {
        "vm0": "repair",
        "vm3": "observe",
    }


@in_fake_world
async def test_ask_mode_drains_at_once_and_repairs_when_approved_for_the_faults_own_reason(world):
    world.add(gpu=BROKEN)
    async with world.running_engine(mode="ask", **HOOKS) as engine:
        await sleep(HOUR)
        assert calls_made(world) == "drain"
        assert engine.machine_statuses()[0].request.command == "fleetwatch approve vm0"
        await approve_all(world)
        await sleep(5 * MINUTE)
        assert engine.records()[0].approval is None
    assert calls_made(world) == "drain stop start ready"
    [planned] = world.events_named("action.planned")
    assert (planned["code"], planned["evidence"]["approved_by"]) == ("ecc.uncorrectable", "ann")
    assert world.events_named("approval.lapsed") == []


@in_fake_world
async def test_a_sweep_does_not_wait_for_approval_and_the_next_one_acts_on_it(world):
    world.add(gpu=BAD)
    outcome = await world.sweep(mode="ask", **HOOKS)
    assert (outcome.exit_code, world.calls) == (1, [])  # an idle fault is not drained unasked
    assert now() < EPOCH + MINUTE
    await approve_all(world)
    assert (await world.sweep(mode="ask", **HOOKS)).exit_code == 0
    assert calls_made(world) == "drain stop start ready"


CHANGES = {
    "has rebooted": lambda world, _: world.reboot("vm0"),
    "no longer running": lambda world, _: world.switch_off("vm0"),
    "no longer shows": lambda _, vm: setattr(vm, "gpu", GOOD),
    "for xid.79": lambda _, vm: vm.log.append(Symptom("xid.79", "fallen off the bus")),
}


@pytest.mark.parametrize("why", CHANGES)
@pytest.mark.parametrize("is_seen_first", [False, True])
@in_fake_world
async def test_an_approval_lapses_if_the_fault_or_the_boot_changes(world, why, is_seen_first):
    vm = world.add(gpu=BAD, spot=False)
    await world.sweep(mode="ask")
    [shown] = await world.awaiting_approval()
    CHANGES[why](world, vm)
    await sleep(MINUTE)
    if is_seen_first:
        await world.sweep(mode="ask")
    await world.approve(shown)
    async with world.running_engine(mode="ask"):
        await sleep(HOUR)
    assert world.calls == []
    [lapsed] = world.events_named("approval.lapsed")
    assert why in lapsed["reason"]


@in_fake_world
async def test_a_repair_that_does_not_help_is_followed_by_another_request(world):
    world.add(gpu=BROKEN).next_gpus = [BROKEN]
    async with world.running_engine(mode="ask"):
        await approve_all(world)
        await sleep(HOUR)
        assert calls_made(world) == "stop start"
        assert world.block_codes("vm0") == ["approval"] * 2


@in_fake_world
async def test_an_approval_outlasts_a_failed_probe_and_a_refused_call(world):
    vm = world.add(gpu=BROKEN)
    world.failures[Action.STOP] = [DENIED]
    async with world.running_engine(mode="ask"):
        vm.silent = True
        await approve_all(world)
        await sleep(5 * MINUTE)
        vm.silent = False
        await sleep(HOUR)
    assert calls_made(world) == "stop start"


@in_fake_world
async def test_a_busy_machine_that_is_approved_still_waits_until_it_is_idle(world):
    vm = world.add(gpu=replace(BAD, **IN_USE))
    async with world.running_engine(mode="ask") as engine:
        assert engine.machine_statuses()[0].note.endswith(
            "a move would lose its scratch disks and perhaps its capacity; "
            "to allow it once it is idle, run `fleetwatch approve vm0`"
        )
        await world.approve(engine.records()[0])
        await sleep(2 * HOUR)
        assert world.calls == []
        vm.gpu = BAD
        await sleep(5 * MINUTE)
    assert calls_made(world) == "stop start"


@in_fake_world
async def test_approving_a_whole_storm_still_tries_one_machine_first(world):
    world.add(10, gpu=BROKEN)
    for vm in world.vms.values():  # any of them may be the trial
        vm.next_gpus = [BROKEN]
    async with world.running_engine(mode="ask", limits={"at_once": "100%"}):
        await approve_all(world)
        await sleep(10 * MINUTE)
    assert len(world.called("stop")) == 1


@in_fake_world
async def test_an_approval_does_not_displace_an_order_that_came_with_it(world):
    world.add(gpu=BROKEN)
    await world.sweep(mode="ask")
    await world.order("down", "vm0")
    await approve_all(world)
    await world.sweep(mode="ask")
    assert calls_made(world) == "stop"


@pytest.mark.parametrize("mode", ["restart", "ask"])
@in_fake_world
async def test_a_machine_that_we_stopped_is_started_after_the_mode_is_lowered(world, mode):
    vm = world.add(gpu=BROKEN)
    async with world.running_engine(**HOOKS):
        await sleep(10)
    assert vm.power is Power.STOPPING
    assert (await world.sweep(mode=mode, **HOOKS)).exit_code == 0
    assert calls_made(world) == "drain stop start ready"


@pytest.mark.parametrize("mode", ["restart", "ask"])
@in_fake_world
async def test_a_repair_that_has_made_no_call_ends_when_the_mode_is_lowered(world, mode):
    world.add(gpu=BROKEN)
    world.hook_statuses["drain"] = None
    async with world.running_engine(settle=False, **HOOKS):
        await sleep(10)
    async with world.running_engine(settle=False, mode=mode, **HOOKS):
        await sleep(HOUR)
    assert world.called("stop") == []
    assert len(world.events_named("repair.cancelled")) == 1


@pytest.mark.parametrize(("at_once", "stopped"), [("20%", 4), ("10%", 2), (1, 1), (5, 5)])
@in_fake_world
async def test_at_once_sets_how_many_are_out_together(world, at_once, stopped):
    world.add(6, gpu=BROKEN)
    world.add(14)
    async with world.running_engine(limits={"at_once": at_once}):
        await sleep(30)
    assert len(world.called("stop")) == stopped


@pytest.mark.parametrize(("per", "parked"), [("6h", 0), ("2d", 1)])
@in_fake_world
async def test_per_machine_counts_the_repairs_within_per(world, per, parked):
    vm = world.add()
    limits = {"per_machine": 2, "per": per}
    for _ in range(3):
        vm.gpu = BROKEN
        await world.sweep(limits=limits)
        await sleep(7 * HOUR)
    assert len(world.events_named("machine.parked")) == parked


@in_fake_world
async def test_per_day_holds_across_processes_until_a_day_has_passed(world):
    world.add(3, gpu=BROKEN)
    world.add(17)
    keys = {"limits": {"per_day": 2}, **HOOKS}
    await world.sweep(**keys)
    await sleep(23 * HOUR)
    await world.sweep(**keys)
    assert (len(world.called("drain")), len(world.called("stop"))) == (3, 2)
    await sleep(HOUR)
    await world.sweep(**keys)
    assert len(world.called("stop")) == 3


@in_fake_world
async def test_per_day_leaves_out_orders_evictions_and_refused_calls(world):
    world.add(2)
    async with world.running_engine(limits={"per_day": 1}):
        await world.order("move", "vm0")
        world.evict("vm1")
        await sleep(10 * MINUTE)
        world.failures[Action.STOP] = [DENIED]
        world.vms["vm1"].gpu = BROKEN
        await sleep(HOUR)
        world.vms["vm1"].gpu = BROKEN
        await sleep(10 * MINUTE)
        assert world.block_codes("vm1")[-1] == "per_day"
        await world.order("move", "vm1")
        await sleep(10 * MINUTE)
    assert world.called("stop") == ["vm0", "vm1", "vm1"]


async def a_troubled_day(world, **keys):
    """What `report` says of an eviction, a broken card, an idle fault and a busy one."""
    world.add(9)
    broken = world.add(gpu=BROKEN)
    world.add(gpu=PENDING)
    world.add(gpu=replace(BAD, **IN_USE))
    async with world.running_engine(**keys):
        world.evict("vm0")
        for broken.silent in (False, True, False):  # its plan is logged again, and counted once
            await sleep(10 * MINUTE)
    return dict(mode_facts(await higher_modes(fleet(**keys), world.store, EPOCH, now())))


@in_fake_world
async def test_report_says_what_each_mode_above_observe_would_have_done(world):
    assert await a_troubled_day(world, mode="observe", **HOOKS) == {
        "In restart mode": "it would have made 1 start",
        "In ask mode": "it would have made 1 start, run 1 drain and asked you to approve 2 repairs",
        "In repair mode": "it would have made 1 start and made 2 repairs without asking",
    }


@in_fake_world
async def test_report_says_what_repair_mode_would_have_added_to_ask_mode(world):
    assert await a_troubled_day(world, mode="ask", **HOOKS) == {
        "In repair mode": "it would have made 2 repairs without asking"
    }

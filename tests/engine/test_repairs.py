"""One repair from fault to end, and the start that it owes."""

from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.health import EccCounts
from fleetwatch.model.machine import Action, Power
from tests.support.fake_world import (
    BAD,
    BROKEN,
    GOOD,
    HOUR,
    MINUTE,
    PENDING,
    fleet,
    in_fake_world,
)

EPHEMERAL = {
    "can": frozenset({Action.REBOOT}),
    "can_at_a_loss": frozenset({Action.REDEPLOY}),
    "ephemeral": True,
    "why_not": "it has an ephemeral OS disk",
}
MOVE = [("stop", "vm0"), ("start", "vm0")]
TIMEOUT = CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer")
DENIED = CloudFailure(ErrorKind.DENIED, "AuthorizationFailed", "no right")


@pytest.mark.parametrize("allowed", [False, True])
@in_fake_world
async def test_an_ephemeral_disk_is_redeployed_only_with_consent(world, allowed):
    world.add(gpu=BAD, **EPHEMERAL)
    await world.store.pin_host_key("id-vm0", "1")
    outcome = await world.sweep(allow_replace=allowed)
    assert world.calls == ([("redeploy", "vm0")] if allowed else [])
    assert outcome.exit_code == (0 if allowed else 1)
    assert ("allow_replace" in outcome.machines[0].note) != allowed


@in_fake_world
async def test_a_machine_that_left_in_mid_move_is_started_and_no_more(world):
    vm = world.add(gpu=BROKEN, tags={"a": "b"})
    vm.next_gpus = [BROKEN]
    async with world.running_engine(tags={"a": "b"}):
        await sleep(10)
        vm.set(tags={})
        await sleep(HOUR)
    assert (world.calls, world.timeline("vm0")[-1]) == (MOVE, "machine.left")


@in_fake_world
async def test_a_quiet_fleet_logs_nothing(world):
    world.add(5)
    async with world.running_engine():
        await sleep(HOUR)
    assert world.events == world.calls == []


@in_fake_world
async def test_a_fault_under_a_running_machine_moves_it(world):
    vm = world.add()
    async with world.running_engine():
        vm.gpu = replace(GOOD, volatile=EccCounts(1))
        await sleep(10 * MINUTE)
    assert world.calls == MOVE
    assert world.timeline("vm0")[-2:] == ["machine.verdict healthy", "repair.succeeded healthy"]


@in_fake_world
async def test_observing_changes_nothing_and_says_its_plan_once(world):
    world.add(gpu=BAD)
    for _ in range(3):
        outcome = await world.sweep(mode="observe")
    assert world.calls == []
    assert world.timeline("vm0") == ["machine.verdict move", "action.planned stop"]
    assert outcome.exit_code == 1


@in_fake_world
async def test_a_move_that_returns_the_same_card_is_followed_by_a_redeploy(world):
    card = replace(BAD, uuid="GPU-same")
    world.add(gpu=card).next_gpus = [card]
    assert (await world.sweep()).exit_code == 0
    assert world.calls == [*MOVE, ("redeploy", "vm0")]


@in_fake_world
async def test_a_pending_remap_is_rebooted_only_once_the_gpu_is_idle(world):
    vm = world.add(gpu=replace(PENDING, busy=True))
    async with world.running_engine():
        await sleep(HOUR)
        assert (world.calls, world.block_codes("vm0")) == ([], ["busy"])
        vm.gpu = PENDING
        await sleep(5 * MINUTE)
    assert world.calls == [("reboot", "vm0")]
    assert world.timeline("vm0")[-1] == "repair.succeeded healthy"


@in_fake_world
async def test_a_reboot_that_does_not_cure_becomes_a_move(world):
    world.add(gpu=PENDING).next_gpus = [GOOD]
    await world.sweep()
    assert world.calls == [("reboot", "vm0"), *MOVE]


@pytest.mark.parametrize(
    ("fields", "code"),
    [({"tags": {"Fleetwatch": "Hold"}}, "hold"), ({"can": frozenset([Action.STOP])}, "cannot")],
)
@in_fake_world
async def test_a_machine_that_may_not_be_moved_is_reported(world, fields, code):
    world.add(gpu=BAD, **fields)
    assert (await world.sweep()).exit_code == 1
    assert (world.calls, world.block_codes("vm0")) == ([], [code])


@in_fake_world
async def test_a_machine_that_two_fleets_select_is_left_alone(world):
    world.add(gpu=BAD)
    assert (await world.sweep(fleet(name="a"), fleet(name="b"))).exit_code == 1
    assert (world.calls, world.block_codes("vm0")) == ([], ["overlap"])


@in_fake_world
async def test_no_repair_starts_before_the_first_round_has_had_its_time(world):
    world.add(gpu=BAD)
    world.add().silent = True
    await world.sweep()
    order = [(event["event"], event["machine"]) for event in world.events]
    assert order.index(("machine.verdict", "vm1")) < order.index(("action.planned", "vm0"))


@in_fake_world
async def test_a_failed_listing_changes_nothing_and_is_logged_once(world):
    vm = world.add()
    async with world.running_engine():
        world.failures["list"] = [TIMEOUT] * 20
        await sleep(MINUTE)
        vm.gpu = BAD
        await sleep(8 * MINUTE)
        assert world.calls == []
        await sleep(10 * MINUTE)
    fleet_events = [event["event"] for event in world.events if "machine" not in event]
    assert fleet_events == ["fleet.unreachable", "fleet.reachable"]
    assert world.calls == MOVE


@in_fake_world
async def test_a_slow_listing_does_not_undo_what_a_repair_has_seen(world):
    world.add(gpu=BAD)
    world.listing_takes = 55
    async with world.running_engine():
        await sleep(HOUR)
    assert world.calls == MOVE
    assert not {"machine.stopped", "machine.evicted", "machine.started"} & set(
        world.timeline("vm0")
    )


@pytest.mark.parametrize("after", [0.05, 0.2, 1, 10, 39, 41, 45, 71, 80, 95])
@in_fake_world
async def test_a_new_engine_finishes_the_move_wherever_the_last_one_ended(world, after):
    vm = world.add(gpu=BAD)
    async with world.running_engine():
        await sleep(after)
    assert (await world.sweep()).exit_code == 0
    assert (world.calls, vm.power) == (MOVE, Power.RUNNING)


@pytest.mark.parametrize("later", [{"names": "other"}, {"name": "renamed"}, {"restart": "never"}])
@in_fake_world
async def test_a_start_that_we_owe_is_paid_whatever_the_config_becomes(world, later):
    vm = world.add(gpu=BROKEN)
    await world.sweep(wait=False)
    await sleep(HOUR)
    await world.sweep(**later)
    assert (world.calls, vm.power) == (MOVE, Power.RUNNING)


@pytest.mark.parametrize("later", [{"mode": "observe"}, {"name": "other", "names": "other"}])
@in_fake_world
async def test_an_owed_start_that_cannot_be_made_needs_attention(world, later):
    world.add(gpu=BROKEN)
    await world.sweep(wait=False)
    outcome = await world.sweep(**later)
    assert outcome.exit_code == 1
    assert "owed a start" in [*outcome.machines, *outcome.abandoned][0].note
    assert world.calls == MOVE[:1]


@in_fake_world
async def test_an_owed_start_is_made_even_when_listings_fail(world):
    world.add(gpu=BROKEN)
    await world.sweep(wait=False)
    world.failures["list"] = [DENIED] * 100
    assert (await world.sweep()).exit_code == 3
    assert world.calls == MOVE


@in_fake_world
async def test_a_machine_deleted_in_mid_repair_ends_the_repair(world):
    world.add(gpu=BROKEN)
    async with world.running_engine():
        await sleep(10)
        del world.vms["vm0"]
        await sleep(10 * MINUTE)
    assert world.timeline("vm0")[-2:] == ["machine.gone", "repair.cancelled"]


@in_fake_world
async def test_a_reboot_that_is_not_ours_is_noticed(world):
    vm = world.add()
    async with world.running_engine():
        vm.boots += 1
        await sleep(MINUTE)
    assert world.timeline("vm0")[0] == "machine.rebooted"


@in_fake_world
async def test_a_bug_on_one_machine_spares_the_others(world, caplog):
    world.add(gpu=BAD)
    world.add().gpu = None  # its probe raises
    outcome = await world.sweep()
    assert world.calls == MOVE
    assert "a bug in fleetwatch" in outcome.problems[0].message
    assert len(caplog.records) == 1

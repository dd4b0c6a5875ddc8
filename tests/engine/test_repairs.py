from asyncio import sleep
from dataclasses import replace

import pytest

from fleetwatch.model.gpu import EccCounts
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.operation import Failure, Trouble
from tests.support.virtual import BAD, BROKEN, GOOD, HOUR, MINUTE, PENDING, fleet, virtual

MOVE = [("stop", "vm0"), ("start", "vm0")]
DENIED = Failure(Trouble.DENIED, "AuthorizationFailed", "no right")
TIMEOUT = Failure(Trouble.UNCERTAIN, "Timeout", "no answer")


@virtual
async def test_a_quiet_fleet_logs_nothing(sky):
    sky.add(5)
    async with sky.watched():
        await sleep(HOUR)
    assert sky.events == sky.calls == []


@virtual
async def test_a_fault_under_a_running_machine_moves_it(sky):
    vm = sky.add()
    async with sky.watched():
        vm.gpu = replace(GOOD, volatile=EccCounts(1))
        await sleep(10 * MINUTE)
    assert sky.calls == MOVE
    assert sky.story("vm0")[-2:] == ["machine.verdict healthy", "repair.succeeded healthy"]


@virtual
async def test_observing_changes_nothing_and_says_its_plan_once(sky):
    sky.add(gpu=BAD)
    for _ in range(3):
        outcome = await sky.sweep(mode="observe")
    assert sky.calls == []
    assert sky.story("vm0") == ["machine.verdict move", "action.planned stop"]
    assert outcome.exit_code == 1


@virtual
async def test_a_fifth_of_the_fleet_at_most_is_under_repair(sky):
    sky.add(5, gpu=BAD)
    sky.add(9)
    outcome = await sky.sweep()
    under_way = most = 0
    for event in sky.events:
        under_way += {"action.planned": 1, "repair.succeeded": -1}.get(event["event"], 0)
        most = max(most, under_way)
    assert (most, len(sky.calls), outcome.exit_code) == (2, 10, 0)


@virtual
async def test_a_move_that_returns_the_same_card_is_followed_by_a_redeploy(sky):
    card = replace(BAD, uuid="GPU-same")
    sky.add(gpu=card).next_gpus = [card]
    assert (await sky.sweep()).exit_code == 0
    assert sky.calls == [*MOVE, ("redeploy", "vm0")]


@virtual
async def test_a_pending_remap_is_rebooted_only_once_the_gpu_is_idle(sky):
    vm = sky.add(gpu=replace(PENDING, busy=True))
    async with sky.watched():
        await sleep(HOUR)
        assert (sky.calls, sky.blocks("vm0")) == ([], ["busy"])
        vm.gpu = PENDING
        await sleep(5 * MINUTE)
    assert sky.calls == [("reboot", "vm0")]
    assert sky.story("vm0")[-1] == "repair.succeeded healthy"


@virtual
async def test_a_reboot_that_does_not_cure_becomes_a_move(sky):
    sky.add(gpu=PENDING).next_gpus = [GOOD]
    await sky.sweep()
    assert sky.calls == [("reboot", "vm0"), *MOVE]


@pytest.mark.parametrize(
    ("fields", "code"),
    [({"tags": {"Fleetwatch": "Hold"}}, "hold"), ({"can": frozenset([Action.STOP])}, "cannot")],
)
@virtual
async def test_a_machine_that_may_not_be_moved_is_reported(sky, fields, code):
    sky.add(gpu=BAD, **fields)
    assert (await sky.sweep()).exit_code == 1
    assert (sky.calls, sky.blocks("vm0")) == ([], [code])


@virtual
async def test_a_machine_that_two_fleets_select_is_left_alone(sky):
    sky.add(gpu=BAD)
    assert (await sky.sweep(fleet(name="a"), fleet(name="b"))).exit_code == 1
    assert (sky.calls, sky.blocks("vm0")) == ([], ["overlap"])


@virtual
async def test_no_repair_starts_before_the_first_round_has_had_its_time(sky):
    sky.add(gpu=BAD)
    sky.add().silent = True
    await sky.sweep()
    order = [(each["event"], each["machine"]) for each in sky.events]
    assert order.index(("machine.verdict", "vm1")) < order.index(("action.planned", "vm0"))


@virtual
async def test_a_failed_listing_changes_nothing_and_is_logged_once(sky):
    vm = sky.add()
    async with sky.watched():
        sky.troubles["list"] = [TIMEOUT] * 20
        await sleep(MINUTE)
        vm.gpu = BAD
        await sleep(8 * MINUTE)
        assert sky.calls == []
        await sleep(10 * MINUTE)
    fleet_events = [each["event"] for each in sky.events if "machine" not in each]
    assert fleet_events == ["fleet.unreachable", "fleet.reachable"]
    assert sky.calls == MOVE


@virtual
async def test_a_slow_listing_does_not_undo_what_a_repair_has_seen(sky):
    sky.add(gpu=BAD)
    sky.listing_takes = 55
    async with sky.watched():
        await sleep(HOUR)
    assert sky.calls == MOVE
    assert not {"machine.stopped", "machine.evicted", "machine.started"} & set(sky.story("vm0"))


@pytest.mark.parametrize("action", [Action.STOP, Action.START])
@virtual
async def test_a_call_whose_answer_is_lost_is_not_repeated(sky, action):
    sky.add(gpu=BAD)
    sky.lost_answers = {action}
    assert (await sky.sweep()).exit_code == 0
    assert sky.calls == MOVE


@pytest.mark.parametrize("action", [Action.STOP, Action.START])
@pytest.mark.parametrize("failure", [TIMEOUT, Failure(Trouble.THROTTLED, "429", "slow down", 90)])
@virtual
async def test_a_call_that_never_arrived_is_made_again(sky, action, failure):
    sky.add(gpu=BAD)
    sky.troubles[action] = [failure]
    assert (await sky.sweep()).exit_code == 0
    assert sky.calls == MOVE


@virtual
async def test_a_refused_stop_spends_no_budget_and_owes_no_start(sky):
    sky.add(gpu=BAD)
    sky.troubles[Action.STOP] = [DENIED] * 5
    for _ in range(5):
        outcome = await sky.sweep()
        assert "no right" in outcome.machines[0].note
        assert outcome.machines[0].record.repair is None
    assert (await sky.sweep()).exit_code == 0


@pytest.mark.parametrize("after", [0.05, 0.2, 1, 10, 39, 41, 45, 71, 80, 95])
@virtual
async def test_a_new_engine_finishes_the_move_wherever_the_last_one_ended(sky, after):
    vm = sky.add(gpu=BAD)
    async with sky.watched():
        await sleep(after)
    assert (await sky.sweep()).exit_code == 0
    assert (sky.calls, vm.power) == (MOVE, Power.RUNNING)


@pytest.mark.parametrize("later", [{"names": "other"}, {"name": "renamed"}, {"restart": "never"}])
@virtual
async def test_a_start_that_we_owe_is_paid_whatever_the_config_becomes(sky, later):
    vm = sky.add(gpu=BROKEN)
    await sky.sweep(wait=False)
    await sleep(HOUR)
    await sky.sweep(**later)
    assert (sky.calls, vm.power) == (MOVE, Power.RUNNING)


@pytest.mark.parametrize("later", [{"mode": "observe"}, {"name": "other", "names": "other"}])
@virtual
async def test_a_debt_that_cannot_be_paid_needs_attention(sky, later):
    sky.add(gpu=BROKEN)
    await sky.sweep(wait=False)
    outcome = await sky.sweep(**later)
    assert outcome.exit_code == 1
    assert "owed a start" in [*outcome.machines, *outcome.abandoned][0].note
    assert sky.calls == MOVE[:1]


@virtual
async def test_a_debt_is_paid_even_when_listings_fail(sky):
    sky.add(gpu=BROKEN)
    await sky.sweep(wait=False)
    sky.troubles["list"] = [DENIED] * 100
    assert (await sky.sweep()).exit_code == 3
    assert sky.calls == MOVE


@virtual
async def test_a_machine_that_spoils_work_is_moved_while_another_waits_for_capacity(sky):
    sky.add(2, gpu=BROKEN)
    sky.capacity = False
    outcome = await sky.sweep()
    assert all("waiting for capacity" in each.note for each in outcome.machines)
    sky.capacity = True
    assert (await sky.sweep()).exit_code == 0


@virtual
async def test_a_start_that_is_denied_keeps_the_slot(sky):
    sky.add(2, gpu=BAD)
    sky.troubles[Action.START] = [DENIED] * 100
    async with sky.watched():
        await sleep(HOUR)
    assert len(sky.calls) == 1


@virtual
async def test_a_machine_deleted_in_mid_repair_ends_the_repair(sky):
    sky.add(gpu=BROKEN)
    async with sky.watched():
        await sleep(10)
        del sky.vms["vm0"]
        await sleep(10 * MINUTE)
    assert sky.story("vm0")[-2:] == ["machine.gone", "repair.cancelled"]


@virtual
async def test_a_reboot_that_is_not_ours_is_noticed(sky):
    vm = sky.add()
    async with sky.watched():
        vm.boots += 1
        await sleep(MINUTE)
    assert sky.story("vm0")[0] == "machine.rebooted"


@virtual
async def test_a_bug_on_one_machine_spares_the_others(sky, caplog):
    sky.add(gpu=BAD)
    sky.add().gpu = None  # its probe raises
    outcome = await sky.sweep()
    assert sky.calls == MOVE
    assert "a bug in fleetwatch" in outcome.problems[0].message
    assert len(caplog.records) == 1

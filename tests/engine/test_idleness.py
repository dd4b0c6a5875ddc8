"""Idle machines, and `on_idle`, on the virtual clock."""

from asyncio import sleep, timeout
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Action, Power
from fleetwatch.policy.alerts import machine_alert
from fleetwatch.policy.situation import Situation
from tests.jobs.job_world import in_job_world, job, with_jobs
from tests.support.fake_world import GOOD, HOUR, IN_USE, MINUTE, fleet, in_fake_world, now

UNUSED, WORKING = replace(GOOD, utilization=0), replace(GOOD, **IN_USE)
SHOW = {"idle_after": "10m", "interval": "1m"}
DOWN = SHOW | {"on_idle": "down"}
QUEUE = DOWN | {"restart_if": "work-waits"}


def power_calls(world):
    return [call for call, _ in world.calls if isinstance(call, Action)]


async def sweeps(world, count, **keys):
    for _ in range(count):
        await sleep(5 * MINUTE)
        outcome = await world.sweep(**keys)
    return outcome


async def stopped_for_idleness(world, **keys):
    vm = world.add(gpu=UNUSED)
    vm.next_gpus = [UNUSED] * 10
    world.hook_statuses[Hook.RESTART_IF] = 1
    outcome = await sweeps(world, 4, **QUEUE | keys)
    assert (vm.power, outcome.exit_code) == (Power.STOPPED, 0)
    return vm


@in_fake_world
async def test_by_default_an_idle_machine_is_only_shown(world):
    world.add(gpu=UNUSED)
    world.add(gpu=WORKING)
    world.add(gpu=GOOD)  # whose use cannot be read
    async with world.running_engine() as engine:
        await sleep(29 * MINUTE)
        assert world.events == []
        await sleep(2 * MINUTE)
        outcome = await engine.outcome()
        world.vms["vm0"].gpu = WORKING
        await sleep(MINUTE)
    assert [machine.note for machine in outcome.machines] == ["idle", "", ""]
    assert (outcome.exit_code, outcome.machines[0].record.verdict) == (0, "healthy")
    assert (world.timeline("vm0"), world.calls) == (["machine.idle", "machine.idle_over"], [])


@pytest.mark.parametrize(
    ("status", "calls", "alert"),
    [(1, ["stop"], None), (0, [], "idle"), (2, [], "idle"), (127, [], "idle"), (None, [], "idle")],
)
@in_fake_world
async def test_only_a_no_from_restart_if_stops_it(world, status, calls, alert):
    world.add(gpu=UNUSED)
    world.hook_statuses[Hook.RESTART_IF] = status
    outcome = await sweeps(world, 5, **QUEUE)
    assert (power_calls(world), outcome.exit_code) == (calls, 1 if alert else 0)
    found = machine_alert(outcome.machines[0].record, Situation(fleet(**QUEUE), now()))
    assert (found and found.kind) == alert


@pytest.mark.parametrize(
    ("keys", "is_asked"), [({}, False), ({"on_idle": "show"}, True), ({"idle_after": "30m"}, True)]
)
@in_fake_world
async def test_restart_if_shows_waiting_work_only_if_the_config_speaks_of_idleness(
    world, keys, is_asked
):
    world.add(gpu=UNUSED)
    outcome = await sweeps(world, 8, restart_if="price-is-low", **keys)
    assert outcome.machines[0].record.is_idle
    assert (bool(world.calls), outcome.exit_code) == (is_asked, 1 if is_asked else 0)


@in_fake_world
async def test_it_is_not_stopped_while_its_cpus_prepare_data(world):
    vm = world.add(gpu=UNUSED)
    vm.load = 16
    outcome = await sweeps(world, 5, **DOWN)
    assert (world.calls, outcome.exit_code) == ([], 0)
    assert outcome.machines[0].note == "idle, but not stopped while its CPUs are in use"
    vm.load = 0.1
    await sweeps(world, 1, **DOWN)
    assert power_calls(world) == ["stop"]


@in_fake_world
async def test_a_program_that_starts_at_the_last_minute_gets_idle_after_to_load(world):
    vm = world.add(gpu=UNUSED)
    async with world.running_engine(**DOWN):
        await sleep(8.5 * MINUTE)
        vm.gpu = replace(UNUSED, busy=True)
        await sleep(9 * MINUTE)
        assert world.calls == []
        await sleep(4 * MINUTE)
    assert power_calls(world) == ["stop"]


@pytest.mark.parametrize("mode", ["observe", "restart", "ask"])
@in_fake_world
async def test_no_other_mode_stops_it(world, mode):
    world.add(gpu=UNUSED)
    outcome = await sweeps(world, 5, **DOWN, mode=mode, drain="drain")
    assert (world.calls, outcome.exit_code) == ([], 0)
    assert outcome.machines[0].note == f"idle, but not stopped: the fleet is in {mode} mode"


@in_fake_world
async def test_a_held_machine_is_neither_stopped_nor_started(world):
    world.add(2, gpu=UNUSED)
    world.hook_statuses[Hook.RESTART_IF] = 1
    await world.hold("vm0")
    await sweeps(world, 4, **QUEUE)
    await world.hold("vm1")
    world.hook_statuses[Hook.RESTART_IF] = 0
    assert (await sweeps(world, 2, **QUEUE)).exit_code == 0
    assert (world.called("stop"), world.called("start")) == (["vm1"], [])


@pytest.mark.parametrize("restart", ["never", "always"])
@in_fake_world
async def test_it_follows_a_flickering_queue_but_no_faster_than_idle_after(world, restart):
    vm = world.add(gpu=UNUSED, spot=False)
    vm.next_gpus = [UNUSED] * 10
    async with world.running_engine(**QUEUE, restart=restart, drain="drain", ready="ready"):
        for _ in range(70):
            world.hook_statuses[Hook.RESTART_IF] = 1 if vm.power is Power.RUNNING else 0
            await sleep(MINUTE)
    assert [call for call, _ in world.calls if call != Hook.RESTART_IF] == [
        *("drain", "stop", "start", "ready")
    ] * 5


@in_fake_world
async def test_with_no_restart_if_it_stays_off_until_up(world):
    vm = await stopped_for_idleness(world, restart_if=None, restart="always")
    await sweeps(world, 3, **DOWN, restart="always")
    assert vm.power is Power.STOPPED
    await world.order("up")
    outcome = await world.sweep(**DOWN)
    assert (vm.power, outcome.machines[0].record.idle_stop) == (Power.RUNNING, None)


@pytest.mark.parametrize("by", ["down", "the cloud"])
@in_fake_world
async def test_a_persons_later_stop_is_never_undone(world, by):
    await stopped_for_idleness(world)
    if by == "down":
        await world.order("down", "vm0")
    else:  # both between two sweeps
        world.switch_on("vm0")
        world.switch_off("vm0")
    await sweeps(world, 2, **QUEUE)
    world.hook_statuses[Hook.RESTART_IF] = 0
    assert (await sweeps(world, 2, **QUEUE)).exit_code == 0
    assert power_calls(world) == ["stop"]


@in_fake_world
async def test_an_up_during_the_drain_keeps_it_on_for_idle_after(world):
    vm = world.add(gpu=UNUSED)
    world.hook_statuses[Hook.DRAIN] = None
    async with world.running_engine(**DOWN, drain="drain", ready="ready"):
        while not vm.drained:
            await sleep(5)
        await world.order("up")
        await sleep(9 * MINUTE)
        assert (power_calls(world), vm.drained) == ([], False)
        await sleep(6 * MINUTE)
    assert power_calls(world) == ["stop"]


@in_fake_world
async def test_an_up_gives_an_idle_machine_more_time(world):
    world.add(gpu=UNUSED)
    await sweeps(world, 2, **DOWN)
    await sleep(MINUTE)
    await world.order("up")
    assert (await sweeps(world, 1, **DOWN)).machines[0].note == "idle"
    await sweeps(world, 1, **DOWN)
    assert power_calls(world) == ["stop"]


@in_fake_world
async def test_a_down_during_the_stop_wins(world):
    vm = world.add(gpu=UNUSED)
    world.hook_statuses[Hook.RESTART_IF] = 1
    async with world.running_engine(**QUEUE):
        while vm.power is Power.RUNNING:
            await sleep(5)
        await world.order("down")
        world.hook_statuses[Hook.RESTART_IF] = 0
        await sleep(20 * MINUTE)
    assert power_calls(world) == ["stop"]


@pytest.mark.parametrize(
    ("keys", "is_started", "exit_code"),
    [
        ({"on_idle": "show"}, True, 0),
        ({"mode": "restart"}, True, 0),
        ({"name": "renamed"}, True, 0),
        ({"names": ["vm1"], "restart_if": None}, True, 0),
        ({"mode": "observe"}, False, 1),
        ({"restart_if": None}, False, 1),
        ({"restart_if": None, "on_idle": "show"}, False, 1),
        ({"name": "another", "names": ["vm1"]}, False, 1),
    ],
)
@in_fake_world
async def test_after_an_edit_it_comes_back_or_needs_attention(world, keys, is_started, exit_code):
    world.add(gpu=UNUSED)
    world.add(gpu=WORKING)
    world.hook_statuses[Hook.RESTART_IF] = 1
    await sweeps(world, 4, **QUEUE)
    assert world.called("stop") == ["vm0"]
    world.hook_statuses[Hook.RESTART_IF] = 0
    outcome = await sweeps(world, 2, **QUEUE | keys)
    assert (world.vms["vm0"].power is Power.RUNNING, outcome.exit_code) == (is_started, exit_code)


@pytest.mark.parametrize("news", ["work waits", "work begins"])
@in_fake_world
async def test_news_during_the_drain_cancels_the_stop(world, news):
    vm = world.add(gpu=UNUSED)
    world.hook_statuses |= {Hook.RESTART_IF: 1, Hook.DRAIN: None}
    async with world.running_engine(**QUEUE, drain="drain", ready="ready"):
        while not vm.drained:
            await sleep(5)
        if news == "work waits":
            world.hook_statuses[Hook.RESTART_IF] = 0
        else:
            vm.gpu = WORKING
        await sleep(5 * MINUTE)
    assert (power_calls(world), vm.drained) == ([], False)


@in_fake_world
async def test_a_refused_stop_leaves_no_claim_on_a_later_stop(world):
    world.add(gpu=UNUSED)
    world.hook_statuses[Hook.RESTART_IF] = 1
    world.failures[Action.STOP] = [CloudFailure(ErrorKind.PROTECTED, "Locked", "it is locked")]
    assert (await sweeps(world, 3, **QUEUE)).exit_code == 1
    world.switch_off("vm0")
    await sleep(10 * MINUTE)
    world.hook_statuses[Hook.RESTART_IF] = 0
    await sweeps(world, 2, **QUEUE)
    assert power_calls(world) == []


@pytest.mark.parametrize("arrives", ["at once", "late", "never"])
@in_fake_world
async def test_a_stop_that_got_no_answer_is_undone_whenever_it_lands(world, arrives):
    vm = world.add(gpu=UNUSED, spot=False)
    world.hook_statuses[Hook.RESTART_IF] = 1
    if arrives == "at once":
        world.lost_answers = {Action.STOP}
    else:
        world.failures[Action.STOP] = [CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer")]
    async with world.running_engine(**QUEUE), timeout(HOUR):
        while not world.events_named("action.failed"):
            await sleep(5)
    world.hook_statuses[Hook.RESTART_IF] = 0
    await sweeps(world, 1, **QUEUE)
    if arrives == "late":
        await world.begin(Action.STOP, vm.machine)
    await sweeps(world, 3, **QUEUE)
    assert vm.power is Power.RUNNING
    assert power_calls(world) == ([] if arrives == "never" else ["stop", "start"])


@pytest.mark.parametrize("lands", ["during the boot", "after the boot", "never"])
@in_fake_world
async def test_a_stop_that_lands_after_its_retry_and_the_next_start_is_undone(world, lands):
    vm = world.add(gpu=UNUSED, spot=False)
    world.hook_statuses[Hook.RESTART_IF] = 1
    world.failures[Action.STOP] = [CloudFailure(ErrorKind.UNCERTAIN, "Timeout", "no answer")]
    async with world.running_engine(**QUEUE), timeout(HOUR):
        while vm.power is not Power.STOPPED:
            await sleep(5)
        await sleep(2 * MINUTE)
        assert power_calls(world) == ["stop"]
        world.hook_statuses[Hook.RESTART_IF] = 0
        while vm.power is not Power.RUNNING:
            await sleep(1)
        await sleep(10 if lands == "during the boot" else 2 * MINUTE)
        if lands != "never":
            await world.begin(Action.STOP, vm.machine)
        await sleep(10 * MINUTE)
    assert power_calls(world) == ["stop", "start"] * (1 if lands == "never" else 2)


@pytest.mark.parametrize("commits", range(1, 13))
@in_fake_world
async def test_a_kill_after_any_commit_forgets_nothing(world, commits):
    vm = world.add(gpu=UNUSED, spot=False)
    keys = QUEUE | {"drain": "drain", "ready": "ready"}
    world.hook_statuses[Hook.RESTART_IF] = 1
    await sweeps(world, 2, **keys)
    await sleep(10 * MINUTE)
    async with world.running_engine(settle=False, **keys), timeout(5 * MINUTE):
        last = None
        while commits:
            await sleep(0.1)
            if vm.power is Power.STOPPED:
                world.hook_statuses[Hook.RESTART_IF] = 0
            record = (await world.store.load("tiles"))[1][0]
            stage = record.repair, record.consent, record.machine.power, record.unready
            commits, last = commits - (stage != last), stage
    world.hook_statuses[Hook.RESTART_IF] = 0
    await sweeps(world, 3, **keys)
    assert (vm.power, vm.drained) == (Power.RUNNING, False)
    assert power_calls(world) in ([], ["stop", "start"])


@in_fake_world
async def test_what_was_seen_before_a_long_absence_does_not_count(world):
    world.add(gpu=UNUSED)
    await world.sweep(**DOWN)
    await sleep(5 * HOUR)
    await world.sweep(**DOWN)
    assert world.calls == []


@in_job_world
async def test_members_and_spares_stay_on_until_the_job_is_over_and_return_for_it(world):
    world.add(3, gpu=UNUSED)
    async with world.running_engine(with_jobs(job(size=2), **DOWN)):
        await sleep(30 * MINUTE)
        assert world.calls == []
        world.exit(0)
        await sleep(5 * MINUTE)
        assert power_calls(world) == ["stop"] * 3
        await world.give_order("start")
        await sleep(5 * MINUTE)
        assert len(world.where()) == 2


@in_job_world
async def test_a_spare_may_be_idle_while_work_waits(world):
    world.add(2, gpu=UNUSED)
    async with world.running_engine(with_jobs(job(size=1), **QUEUE)) as engine:
        await sleep(15 * MINUTE)
        machines = engine.machine_statuses()
    assert [machine.needs_attention for machine in machines] == [True, False]

"""Machines that can only be replaced, on the virtual clock."""

import asyncio
from asyncio import sleep
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEventKind
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import StopCause
from tests.engine.fakes import DELETED_ON_EVICTION, GROUP, FakeEc2, ec2_fleet
from tests.support.fake_world import BAD, GOOD, HOUR, MINUTE, FakeVm, FakeWorld, in_world, now

on_ec2 = in_world(FakeEc2)


@pytest.mark.slow
@pytest.mark.parametrize("shows_after", [0, 10 * MINUTE])
@pytest.mark.parametrize("answer_lost", [False, True])
@on_ec2
async def test_each_loss_is_replaced_exactly_once(world, shows_after, answer_lost):
    world.rent(3)
    world.shows_after, world.loses_launch_answers = shows_after, answer_lost
    async with world.running_engine(ec2_fleet()) as engine:
        world.terminate("vm1")
        await sleep(3 * HOUR)
        assert (await engine.outcome()).exit_code == 0
    assert world.live == ["vm0", "vm2", "vm3"]
    assert world.launches[0].tags == {"Name": "vm1", "role": "gpu"}


@on_ec2
async def test_a_sweep_sees_the_successor_probed(world):
    world.rent(3)
    await world.sweep(ec2_fleet())
    world.terminate("vm1")
    outcome = await world.sweep(ec2_fleet())
    verdicts = {status.record.machine.name: status.record.verdict for status in outcome.machines}
    assert (verdicts["vm3"], outcome.exit_code) == ("healthy", 0)


@pytest.mark.slow
@pytest.mark.parametrize("cause", [StopCause.REQUESTED, None])
@pytest.mark.parametrize("watched_before", [True, False])
@on_ec2
async def test_what_a_person_may_have_terminated_waits_for_up(world, cause, watched_before):
    world.rent(3)
    if watched_before:
        await world.sweep(ec2_fleet())
    world.terminate("vm0", cause)
    async with world.running_engine(ec2_fleet()) as engine:
        await sleep(3 * HOUR)
        assert (await engine.outcome()).exit_code == (0 if cause else 1)
        world.terminate("vm1")
        await sleep(HOUR)
        assert world.live == ["vm2", "vm3"]
        await world.order("up")
        await sleep(HOUR)
    assert len(world.live) == 3


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"mode": "observe"}, "action.planned launch"),
        ({"allow_replace": False}, "action.blocked launch"),
        ({"restart_if": "false"}, "action.blocked launch"),
    ],
)
@on_ec2
async def test_nothing_is_launched_without_consent(world, keys, said):
    world.rent(3)
    world.hook_statuses[Hook.RESTART_IF] = 1
    async with world.running_engine(ec2_fleet(**keys)):
        world.terminate("vm1")
        await sleep(HOUR)
    assert world.launches == []
    assert world.timeline("vm1") == ["machine.evicted", "machine.gone", said]


@pytest.mark.parametrize("word", ["hold", "down"])
@on_ec2
async def test_a_persons_word_on_the_fleet_stops_launches(world, word):
    world.rent(3)
    async with world.running_engine(ec2_fleet()):
        await (world.hold() if word == "hold" else world.order("down"))
        await sleep(MINUTE)
        world.terminate("vm1")
        await sleep(HOUR)
        assert world.launches == []
        await (world.release() if word == "hold" else world.order("up"))
        await sleep(MINUTE)
    assert len(world.live) == 3


@on_ec2
async def test_a_fleet_below_its_size_is_filled_and_one_above_it_is_not(world):
    await world.sweep(ec2_fleet(size=2))
    assert len(world.live) == 2
    world.terminate("vm0")
    await world.sweep(ec2_fleet(size=1))
    assert (len(world.live), len(world.launches)) == (1, 2)


@on_ec2
async def test_other_subnets_and_types_are_tried_when_capacity_is_out(world):
    world.rent(3)
    choices = [(size, net) for size in ("g5.a", "g6.a") for net in ("subnet-1", "subnet-2")]
    world.sold_out = set(choices)
    fleet = ec2_fleet(
        interval="30s", subnets=["subnet-1", "subnet-2"], instance_types=["g5.a", "g6.a"]
    )
    async with world.running_engine(fleet) as engine:
        world.terminate("vm1")
        await sleep(35)
        assert [(launch.size, launch.subnet) for launch in world.launches] == choices
        await sleep(HOUR)
        assert len(world.launches) < 100
        assert "no capacity" in str(engine.problems())
        world.sold_out.remove(choices[3])
        await sleep(6 * MINUTE)
    assert (len(world.live), len(world.events_named("action.failed"))) == (3, 1)


@on_ec2
async def test_a_launch_that_dies_at_once_is_retried_slowly(world):
    world.rent(3)
    async with world.running_engine(ec2_fleet()):
        world.terminate("vm1")
        for _ in range(HOUR):
            await sleep(1)
            for name in world.live[2:]:
                world.terminate(name, StopCause.PLATFORM)
        assert 5 < len(world.launches) < 25
        await sleep(10 * MINUTE)
    assert len(world.live) == 3


@pytest.mark.slow
@on_ec2
async def test_a_launch_that_never_shows_is_not_made_twice(world):
    world.rent(3)
    world.shows_after = 100 * HOUR
    async with world.running_engine(ec2_fleet()) as engine:
        world.terminate("vm1")
        await sleep(5 * HOUR)
        assert "none is listed" in str(engine.problems())
    assert len(world.launches) == 1


@pytest.mark.parametrize("owner", ["", GROUP])
@on_ec2
async def test_faulty_machines_are_replaced_within_the_limit(world, owner):
    world.rent(2, gpu=BAD, owner=owner)
    world.rent(6, owner=owner)
    async with world.running_engine(ec2_fleet(size=8, launch_template=None if owner else "t-1")):
        for _ in range(30 * MINUTE):
            await sleep(1)
            assert len(world.live) >= 7
    assert sorted(world.calls) == [("replace", "vm0"), ("replace", "vm1")]  # they tie for first
    assert (len(world.live), len(world.launches)) == (8, 0 if owner else 2)


@on_ec2
async def test_a_successor_that_a_sweep_finds_ends_no_repair_before_its_check(world):
    world.rent(2, gpu=BAD, owner=GROUP)
    world.rent(6, owner=GROUP)
    check = {"name": "diag", "command": "diag", "every": "repair"}
    fleet = ec2_fleet(size=8, check=[check], launch_template=None)
    for _ in range(2):
        await world.sweep(fleet)
        await sleep(8 * MINUTE)
    assert len(world.called("replace")) == 1  # the first still holds the only slot


@pytest.mark.parametrize("keys", [{"allow_replace": False}, {"launch_template": None}])
@on_ec2
async def test_nothing_is_terminated_without_consent_and_a_successor(world, keys):
    world.rent(3, gpu=BAD)
    outcome = await world.sweep(ec2_fleet(**keys))
    assert (world.calls, outcome.exit_code) == ([], 1)
    assert "launch_template" in outcome.machines[0].note or "allow_replace" in keys


@pytest.mark.slow
@pytest.mark.parametrize("machines", [1, 10])
@on_ec2
async def test_a_bad_image_is_not_replaced_without_end(world, machines):
    world.image = BAD
    world.rent(machines)
    async with world.running_engine(ec2_fleet(size=machines)):
        await sleep(HOUR - MINUTE)
    assert len(world.calls) == 3
    assert world.events_named("machine.parked" if machines == 1 else "fleet.trial_failed")
    assert len(world.live) == machines


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
@on_ec2
async def test_the_size_is_kept_and_never_passed_through_crashes(world, seed, caplog):
    random, wanted = Random(seed), 6
    world.rent(wanted)

    async def process():
        async with world.running_engine(
            ec2_fleet(size=6, subnets=["subnet-1", "subnet-2"], interval="1m")
        ):
            await sleep(1000 * HOUR)

    await world.sweep(ec2_fleet(size=6))
    running = asyncio.create_task(process())
    for _ in range(30):
        await sleep(random.choice([0.5, 2, 70, 600]) * random.random())
        assert len(world.live) <= 6
        name, choice = random.choice(world.live or [None]), random.randrange(8)
        if choice < 2 and name:
            world.terminate(name)
        elif choice == 2 and name and world.vms[name].gpu is GOOD and name in ("vm0", "vm1"):
            world.terminate(name, StopCause.REQUESTED)
            wanted -= 1
        elif choice == 3 and name not in (None, "vm0", "vm1"):
            world.vms[name].gpu = BAD
        elif choice == 4:
            world.capacity, world.loses_launch_answers = (random.random() < 0.6 for _ in range(2))
            world.shows_after = random.choice([0, 100])
        else:
            running.cancel()
            with suppress(asyncio.CancelledError):
                await running
            running = asyncio.create_task(process())
    world.capacity = True
    await sleep(3 * HOUR)
    running.cancel()
    await asyncio.wait([running])
    assert [world.vms[name].gpu for name in world.live] == [GOOD] * wanted
    assert not caplog.records


class WorldWithReplaceHook(FakeWorld):
    """Azure, where the user's command makes a machine anew under its old name."""

    async def run_hook(self, hook, fleet, machine, facts):
        self.calls.append((hook, facts["machine"]))
        status = self.hook_statuses.get(hook, 0)
        await sleep(MINUTE)
        if status == 0:
            vm = self.add()
            del self.vms[vm.machine.name]
            vm.machine = replace(vm.machine, name=facts["machine"], ref="/subscriptions/s/vm0")
            self.vms[facts["machine"]] = vm
        return await super().run_hook(Hook.ON_EVENT, fleet, None, facts) if not status else _NO

    async def get(self, machine):
        found = await super().get(machine)
        return found if found and found.id == machine.id else None


_NO = HookResult(1, "exited 1", "no capacity")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("what", "actor", "restart", "runs"),
    [
        (CloudEventKind.EVICTED, Actor.PLATFORM, "spot", True),
        (CloudEventKind.DELETED, Actor.PERSON, "spot", False),
        (None, None, "spot", True),
        (None, None, "evicted", False),
    ],
)
@in_world(WorldWithReplaceHook)
async def test_the_replace_command_waits_for_the_records(world, what, actor, restart, runs):
    world.add(2, **DELETED_ON_EVICTION)
    async with world.running_engine(replace="make", restart=restart):
        world.delete("vm0", what, actor)
        await sleep(4 * MINUTE)
        assert world.calls == []
        await sleep(2 * HOUR)
    assert world.calls == ([("replace", "vm0")] if runs else [])
    assert not world.events_named("machine.reprovisioned")


@in_world(WorldWithReplaceHook)
async def test_a_replace_command_is_retried_if_it_fails_but_not_if_it_was_cut_short(world):
    world.add(2, **DELETED_ON_EVICTION)
    world.record_lag, world.hook_statuses[Hook.REPLACE] = 0, 1
    async with world.running_engine(replace="make"):
        world.delete("vm0", CloudEventKind.EVICTED, Actor.PLATFORM)
        while len(world.calls) < 3:
            await sleep(1)
    async with world.running_engine(replace="make") as engine:
        await sleep(HOUR)
        assert len(world.calls) == 3
        assert "none is listed" in str(engine.problems())
        world.hook_statuses.clear()
        await world.order("up")
        await sleep(HOUR)
        assert (len(world.calls), engine.problems()) == (4, [])


@pytest.mark.parametrize("pause", [0, HOUR])
@in_world(WorldWithReplaceHook)
async def test_a_replacement_under_the_same_name_is_noticed(world, pause):
    old = world.add().machine
    await world.sweep()
    world.delete("vm0")
    if pause:
        await world.sweep()
        await sleep(pause)
    world.vms["vm0"] = FakeVm(replace(old, id="another"))
    await world.sweep()
    await world.sweep()
    (event,) = world.events_named("machine.reprovisioned")
    assert (event["machine_id"], event["evidence"]["was"]) == ("another", old.id)


@pytest.mark.parametrize("seen_off", [False, True])
@in_world(WorldWithReplaceHook)
async def test_an_evicted_machine_that_a_person_then_deletes_is_not_made_again(world, seen_off):
    world.add(2)
    keys = {"replace": "make", "restart": "never"}
    await world.sweep(**keys)
    world.evict("vm0")
    await sleep(10 * MINUTE)
    if seen_off:
        await world.sweep(**keys)
    world.delete("vm0")
    async with world.running_engine(**keys):
        await sleep(HOUR)
    assert world.calls == []
    assert [event["code"] for event in world.events_named("machine.explained")] == ["requested"]


@in_world(WorldWithReplaceHook)
async def test_the_replace_command_is_not_run_for_a_name_that_is_taken_already(world):
    old = world.add(**DELETED_ON_EVICTION).machine
    await world.sweep(replace="make")
    world.delete("vm0", CloudEventKind.EVICTED, Actor.PLATFORM)
    world.vms["vm0"] = FakeVm(replace(old, id="another"))
    async with world.running_engine(replace="make"):
        await sleep(HOUR)
    assert world.calls == []


@pytest.mark.slow
@pytest.mark.parametrize("watched_before", [True, False])
@pytest.mark.parametrize("owner_fills", [True, False])
@on_ec2
async def test_a_place_that_a_service_fills_is_left_to_it(world, watched_before, owner_fills):
    world.rent(3, owner=GROUP)
    if watched_before:
        await world.sweep(ec2_fleet())
    world.terminate("vm0")
    async with world.running_engine(ec2_fleet()) as engine:
        await sleep(10 * MINUTE)
        if owner_fills:
            world.rent(owner=GROUP)
        await sleep(2 * HOUR)
        assert world.launches == []
        assert bool(engine.problems()) != owner_fills
        await world.order("up")
        await sleep(10 * MINUTE)
    assert len(world.live) == 3


@pytest.mark.slow
@pytest.mark.parametrize("why", ["above its size", "ordered the fleet down"])
@on_ec2
async def test_a_machine_that_would_get_no_successor_is_not_terminated(world, why):
    world.rent(10)
    async with world.running_engine(ec2_fleet(size=3 if "size" in why else 10)) as engine:
        if "down" in why:
            await world.order("down")
        await sleep(MINUTE)
        for vm in world.vms.values():
            vm.gpu = BAD
        await sleep(HOUR)
        assert world.calls == []
        assert why in engine.machine_statuses()[0].note


@on_ec2
async def test_an_ordered_replacement_gets_its_successor_in_observe_mode(world):
    world.rent(3)
    async with world.running_engine(ec2_fleet(mode="observe")):
        await world.order("move", "vm0")
        await sleep(10 * MINUTE)
        world.terminate("vm1")
        await sleep(10 * MINUTE)
    assert world.live == ["vm2", "vm3"]


@on_ec2
async def test_a_termination_hours_after_ours_came_to_nothing_is_a_persons(world):
    world.rent(2)
    vm = world.rent(gpu=BAD)
    terminate, world.terminate = world.terminate, lambda *_: None
    async with world.running_engine(ec2_fleet()):
        await sleep(MINUTE)
        vm.gpu = GOOD
        await sleep(3 * HOUR)
        terminate("vm2", StopCause.REQUESTED)
        await sleep(HOUR)
    assert (world.calls, world.launches) == ([("replace", "vm2")], [])


@on_ec2
async def test_a_sweep_that_cannot_list_does_not_wait_to_fill_a_vacancy(world):
    world.capacity = False
    await world.sweep(ec2_fleet())
    await sleep(10 * MINUTE)

    async def denied(fleets):
        return {"tiles": CloudFailure(ErrorKind.CREDENTIALS, "AuthFailure", "expired")}

    world.list, began = denied, now()
    assert (await world.sweep(ec2_fleet())).exit_code == 3
    assert now() < began + MINUTE


@pytest.mark.parametrize("kind", [ErrorKind.UNSUPPORTED, ErrorKind.QUOTA])
@on_ec2
async def test_a_choice_that_can_never_work_does_not_hide_the_others(world, kind):
    world.rent(2)
    launch = world.launch

    async def not_in_the_first(request):
        if request.size == "g5.a":
            raise CloudError(CloudFailure(kind, "No", "not this type"))
        return await launch(request)

    world.launch, world.capacity = not_in_the_first, False
    async with world.running_engine(ec2_fleet(instance_types=["g5.a", "g6.a"])):
        await sleep(HOUR)
        world.capacity = True
        await sleep(15 * MINUTE)
    assert len(world.live) == 3
    assert len(world.events_named("action.failed")) == 2

"""Machines that can only be replaced, on the virtual clock."""

import asyncio
from asyncio import sleep
from contextlib import suppress
from dataclasses import replace
from random import Random

import pytest

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.hooks import Hook, HookResult
from fleetwatch.model.machine import StopCause
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.trace import Actor, Happening
from tests.engine.fakes import DELETED_ON_EVICTION, GROUP, Market, spot
from tests.support.virtual import BAD, GOOD, HOUR, MINUTE, Sky, Vm, now, virtual_in

virtual = virtual_in(Market)


@pytest.mark.slow
@pytest.mark.parametrize("shows_after", [0, 10 * MINUTE])
@pytest.mark.parametrize("answer_lost", [False, True])
@virtual
async def test_each_loss_is_replaced_exactly_once(sky, shows_after, answer_lost):
    sky.rent(3)
    sky.shows_after, sky.loses_launch_answers = shows_after, answer_lost
    async with sky.watched(spot()) as engine:
        sky.terminate("vm1")
        await sleep(3 * HOUR)
        assert (await engine.outcome()).exit_code == 0
    assert sky.live == ["vm0", "vm2", "vm3"]
    assert sky.launches[0].tags == {"Name": "vm1", "role": "gpu"}


@virtual
async def test_a_sweep_sees_the_successor_probed(sky):
    sky.rent(3)
    await sky.sweep(spot())
    sky.terminate("vm1")
    outcome = await sky.sweep(spot())
    verdicts = {each.record.machine.name: each.record.verdict for each in outcome.machines}
    assert (verdicts["vm3"], outcome.exit_code) == ("healthy", 0)


@pytest.mark.slow
@pytest.mark.parametrize("cause", [StopCause.REQUESTED, None])
@pytest.mark.parametrize("watched_before", [True, False])
@virtual
async def test_what_a_person_may_have_terminated_waits_for_up(sky, cause, watched_before):
    sky.rent(3)
    if watched_before:
        await sky.sweep(spot())
    sky.terminate("vm0", cause)
    async with sky.watched(spot()) as engine:
        await sleep(3 * HOUR)
        assert (await engine.outcome()).exit_code == (0 if cause else 1)
        sky.terminate("vm1")
        await sleep(HOUR)
        assert sky.live == ["vm2", "vm3"]
        await sky.order("up")
        await sleep(HOUR)
    assert len(sky.live) == 3


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"mode": "observe"}, "action.planned launch"),
        ({"allow_replace": False}, "action.blocked launch"),
        ({"restart_if": "false"}, "action.blocked launch"),
    ],
)
@virtual
async def test_nothing_is_launched_without_consent(sky, keys, said):
    sky.rent(3)
    sky.hook_statuses[Hook.RESTART_IF] = 1
    async with sky.watched(spot(**keys)):
        sky.terminate("vm1")
        await sleep(HOUR)
    assert sky.launches == []
    assert sky.story("vm1") == ["machine.evicted", "machine.gone", said]


@pytest.mark.parametrize("word", ["hold", "down"])
@virtual
async def test_a_persons_word_on_the_fleet_stops_launches(sky, word):
    sky.rent(3)
    async with sky.watched(spot()):
        await (sky.hold() if word == "hold" else sky.order("down"))
        await sleep(MINUTE)
        sky.terminate("vm1")
        await sleep(HOUR)
        assert sky.launches == []
        await (sky.release() if word == "hold" else sky.order("up"))
        await sleep(MINUTE)
    assert len(sky.live) == 3


@virtual
async def test_a_fleet_below_its_size_is_filled_and_one_above_it_is_not(sky):
    await sky.sweep(spot(size=2))
    assert len(sky.live) == 2
    sky.terminate("vm0")
    await sky.sweep(spot(size=1))
    assert (len(sky.live), len(sky.launches)) == (1, 2)


@virtual
async def test_other_subnets_and_types_are_tried_when_capacity_is_out(sky):
    sky.rent(3)
    choices = [(size, net) for size in ("g5.a", "g6.a") for net in ("subnet-1", "subnet-2")]
    sky.sold_out = set(choices)
    fleet = spot(subnets=["subnet-1", "subnet-2"], instance_types=["g5.a", "g6.a"])
    async with sky.watched(fleet) as engine:
        sky.terminate("vm1")
        await sleep(35)
        assert [(each.size, each.subnet) for each in sky.launches] == choices
        await sleep(HOUR)
        assert len(sky.launches) < 100
        assert "no capacity" in str(engine.problems())
        sky.sold_out.remove(choices[3])
        await sleep(6 * MINUTE)
    assert (len(sky.live), len(sky.named("action.failed"))) == (3, 1)


@virtual
async def test_a_launch_that_dies_at_once_is_retried_slowly(sky):
    sky.rent(3)
    async with sky.watched(spot()):
        sky.terminate("vm1")
        for _ in range(HOUR):
            await sleep(1)
            for name in sky.live[2:]:
                sky.terminate(name, StopCause.PLATFORM)
        assert 5 < len(sky.launches) < 25
        await sleep(10 * MINUTE)
    assert len(sky.live) == 3


@pytest.mark.slow
@virtual
async def test_a_launch_that_never_shows_is_not_made_twice(sky):
    sky.rent(3)
    sky.shows_after = 100 * HOUR
    async with sky.watched(spot()) as engine:
        sky.terminate("vm1")
        await sleep(5 * HOUR)
        assert "none is listed" in str(engine.problems())
    assert len(sky.launches) == 1


@pytest.mark.parametrize("owner", ["", GROUP])
@virtual
async def test_faulty_machines_are_replaced_within_the_limit(sky, owner):
    sky.rent(2, gpu=BAD, owner=owner)
    sky.rent(6, owner=owner)
    async with sky.watched(spot(size=8, launch_template=None if owner else "t-1")):
        for _ in range(30 * MINUTE):
            await sleep(1)
            assert len(sky.live) >= 7
    assert sorted(sky.calls) == [("replace", "vm0"), ("replace", "vm1")]  # they tie for first
    assert (len(sky.live), len(sky.launches)) == (8, 0 if owner else 2)


@pytest.mark.parametrize("keys", [{"allow_replace": False}, {"launch_template": None}])
@virtual
async def test_nothing_is_terminated_without_consent_and_a_successor(sky, keys):
    sky.rent(3, gpu=BAD)
    outcome = await sky.sweep(spot(**keys))
    assert (sky.calls, outcome.exit_code) == ([], 1)
    assert "launch_template" in outcome.machines[0].note or "allow_replace" in keys


@pytest.mark.slow
@pytest.mark.parametrize("machines", [1, 10])
@virtual
async def test_a_bad_image_is_not_replaced_without_end(sky, machines):
    sky.image = BAD
    sky.rent(machines)
    async with sky.watched(spot(size=machines)):
        await sleep(HOUR - MINUTE)
    assert len(sky.calls) == 3
    assert sky.named("machine.parked" if machines == 1 else "fleet.trial_failed")
    assert len(sky.live) == machines


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(25))
@virtual
async def test_the_size_is_kept_and_never_passed_through_crashes(sky, seed, caplog):
    random, wanted = Random(seed), 6
    sky.rent(wanted)

    async def process():
        async with sky.watched(spot(size=6, subnets=["subnet-1", "subnet-2"], interval="1m")):
            await sleep(1000 * HOUR)

    await sky.sweep(spot(size=6))
    running = asyncio.create_task(process())
    for _ in range(30):
        await sleep(random.choice([0.5, 2, 70, 600]) * random.random())
        assert len(sky.live) <= 6
        name, mishap = random.choice(sky.live or [None]), random.randrange(8)
        if mishap < 2 and name:
            sky.terminate(name)
        elif mishap == 2 and name and sky.vms[name].gpu is GOOD and name in ("vm0", "vm1"):
            sky.terminate(name, StopCause.REQUESTED)
            wanted -= 1
        elif mishap == 3 and name not in (None, "vm0", "vm1"):
            sky.vms[name].gpu = BAD
        elif mishap == 4:
            sky.capacity, sky.loses_launch_answers = (random.random() < 0.6 for _ in range(2))
            sky.shows_after = random.choice([0, 100])
        else:
            running.cancel()
            with suppress(asyncio.CancelledError):
                await running
            running = asyncio.create_task(process())
    sky.capacity = True
    await sleep(3 * HOUR)
    running.cancel()
    await asyncio.wait([running])
    assert [sky.vms[name].gpu for name in sky.live] == [GOOD] * wanted
    assert not caplog.records


class Workshop(Sky):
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
        (Happening.EVICTED, Actor.PLATFORM, "spot", True),
        (Happening.DELETED, Actor.PERSON, "spot", False),
        (None, None, "spot", True),
        (None, None, "evicted", False),
    ],
)
@virtual_in(Workshop)
async def test_the_replace_command_waits_for_the_records(sky, what, actor, restart, runs):
    sky.add(2, **DELETED_ON_EVICTION)
    async with sky.watched(replace="make", restart=restart):
        sky.delete("vm0", what, actor)
        await sleep(4 * MINUTE)
        assert sky.calls == []
        await sleep(2 * HOUR)
    assert sky.calls == [("replace", "vm0")] * runs
    assert not sky.named("machine.reprovisioned")


@virtual_in(Workshop)
async def test_a_replace_command_is_retried_if_it_fails_but_not_if_it_was_cut_short(sky):
    sky.add(2, **DELETED_ON_EVICTION)
    sky.record_lag, sky.hook_statuses[Hook.REPLACE] = 0, 1
    async with sky.watched(replace="make"):
        sky.delete("vm0", Happening.EVICTED, Actor.PLATFORM)
        while len(sky.calls) < 3:
            await sleep(1)
    async with sky.watched(replace="make") as engine:
        await sleep(HOUR)
        assert len(sky.calls) == 3
        assert "none is listed" in str(engine.problems())
        sky.hook_statuses.clear()
        await sky.order("up")
        await sleep(HOUR)
        assert (len(sky.calls), engine.problems()) == (4, [])


@pytest.mark.parametrize("pause", [0, HOUR])
@virtual_in(Workshop)
async def test_a_replacement_under_the_same_name_is_noticed(sky, pause):
    old = sky.add().machine
    await sky.sweep()
    sky.delete("vm0")
    if pause:
        await sky.sweep()
        await sleep(pause)
    sky.vms["vm0"] = Vm(replace(old, id="another"))
    await sky.sweep()
    await sky.sweep()
    (event,) = sky.named("machine.reprovisioned")
    assert (event["machine_id"], event["evidence"]["was"]) == ("another", old.id)


@pytest.mark.parametrize("seen_off", [False, True])
@virtual_in(Workshop)
async def test_an_evicted_machine_that_a_person_then_deletes_is_not_made_again(sky, seen_off):
    sky.add(2)
    keys = {"replace": "make", "restart": "never"}
    await sky.sweep(**keys)
    sky.evict("vm0")
    await sleep(10 * MINUTE)
    if seen_off:
        await sky.sweep(**keys)
    sky.delete("vm0")
    async with sky.watched(**keys):
        await sleep(HOUR)
    assert sky.calls == []
    assert [each["code"] for each in sky.named("machine.explained")] == ["requested"]


@virtual_in(Workshop)
async def test_the_replace_command_is_not_run_for_a_name_that_is_taken_already(sky):
    old = sky.add(**DELETED_ON_EVICTION).machine
    await sky.sweep(replace="make")
    sky.delete("vm0", Happening.EVICTED, Actor.PLATFORM)
    sky.vms["vm0"] = Vm(replace(old, id="another"))
    async with sky.watched(replace="make"):
        await sleep(HOUR)
    assert sky.calls == []


@pytest.mark.slow
@pytest.mark.parametrize("watched_before", [True, False])
@pytest.mark.parametrize("owner_fills", [True, False])
@virtual
async def test_a_place_that_a_service_fills_is_left_to_it(sky, watched_before, owner_fills):
    sky.rent(3, owner=GROUP)
    if watched_before:
        await sky.sweep(spot())
    sky.terminate("vm0")
    async with sky.watched(spot()) as engine:
        await sleep(10 * MINUTE)
        sky.rent(owner_fills, owner=GROUP)
        await sleep(2 * HOUR)
        assert (sky.launches, bool(engine.problems())) == ([], not owner_fills)
        await sky.order("up")
        await sleep(10 * MINUTE)
    assert len(sky.live) == 3


@pytest.mark.slow
@pytest.mark.parametrize("why", ["above its size", "ordered the fleet down"])
@virtual
async def test_a_machine_that_would_get_no_successor_is_not_terminated(sky, why):
    sky.rent(10)
    async with sky.watched(spot(size=3 if "size" in why else 10)) as engine:
        if "down" in why:
            await sky.order("down")
        await sleep(MINUTE)
        for vm in sky.vms.values():
            vm.gpu = BAD
        await sleep(HOUR)
        assert sky.calls == []
        assert why in engine.standings()[0].note


@virtual
async def test_an_ordered_replacement_gets_its_successor_in_observe_mode(sky):
    sky.rent(3)
    async with sky.watched(spot(mode="observe")):
        await sky.order("move", "vm0")
        await sleep(10 * MINUTE)
        sky.terminate("vm1")
        await sleep(10 * MINUTE)
    assert sky.live == ["vm2", "vm3"]


@virtual
async def test_a_termination_hours_after_ours_came_to_nothing_is_a_persons(sky):
    sky.rent(2)
    vm = sky.rent(gpu=BAD)
    terminate, sky.terminate = sky.terminate, lambda *_: None
    async with sky.watched(spot()):
        await sleep(MINUTE)
        vm.gpu = GOOD
        await sleep(3 * HOUR)
        terminate("vm2", StopCause.REQUESTED)
        await sleep(HOUR)
    assert (sky.calls, sky.launches) == ([("replace", "vm2")], [])


@virtual
async def test_a_sweep_that_cannot_list_does_not_wait_to_fill_a_vacancy(sky):
    sky.capacity = False
    await sky.sweep(spot())
    await sleep(10 * MINUTE)

    async def denied(fleets):
        return {"tiles": Failure(Trouble.CREDENTIALS, "AuthFailure", "expired")}

    sky.list, began = denied, now()
    assert (await sky.sweep(spot())).exit_code == 3
    assert now() < began + MINUTE


@pytest.mark.parametrize("kind", [Trouble.UNSUPPORTED, Trouble.QUOTA])
@virtual
async def test_a_choice_that_can_never_work_does_not_hide_the_others(sky, kind):
    sky.rent(2)
    launch = sky.launch

    async def not_in_the_first(request):
        if request.size == "g5.a":
            raise CloudError(Failure(kind, "No", "not this type"))
        return await launch(request)

    sky.launch, sky.capacity = not_in_the_first, False
    async with sky.watched(spot(instance_types=["g5.a", "g6.a"])):
        await sleep(HOUR)
        sky.capacity = True
        await sleep(15 * MINUTE)
    assert len(sky.live) == 3
    assert len(sky.named("action.failed")) == 2

"""The real engine lives through something on the virtual clock, and is then asked why."""

import re
from asyncio import sleep
from dataclasses import replace
from functools import partial

import pytest

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.cloud_events import Actor, CloudEvent, CloudEventKind
from fleetwatch.model.cloud_tasks import CloudTask, TaskPlacement
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.policy.cloud_tasks import CLOUD_TASKS
from fleetwatch.reports.interruptions import Interruption
from fleetwatch.reports.times import Period, TimeFormatter
from fleetwatch.reports.why import why
from fleetwatch.reports.why.answer import describe
from fleetwatch.reports.why.evidence import BadName, Sources
from tests.support.fake_world import BAD, HOUR, MINUTE, fleet, in_fake_world, now

ALL_CLEAR = "no machine was interrupted, so look at the application"


async def ask(world, name, at=None, *, keep=90 * 24 * HOUR, fleets=None):
    sources = Sources(fleets or [fleet()], world.store, now(), keep, lambda _: world)
    answer = await why(name, at and Period(at, at), sources)
    return answer.as_json()


def set_audit_log(world, *cloud_events):
    async def read(fleet, since):
        return [event for event in cloud_events if since <= event.at <= now()]

    world.cloud_events = read


def cloud_event(name, at, what=CloudEventKind.REIMAGED, actor=Actor.PLATFORM, by="the platform"):
    return CloudEvent(
        f"/subscriptions/s/{name}", name, at, what, actor, f"{what} by {by}", "the log"
    )


def reboot(world, name):
    world._boot(world.vms[name], new_host=False)


async def task_fails(world, nodes, began, ended):
    """What the task recorder would have filed."""
    parts = tuple(TaskPlacement(f"id-vm{n}", f"vm{n}", n, began, ended) for n in range(nodes))
    task = CloudTask("solver", "mpi", "pool", "completed", began, ended, 9, "Failed", 0, parts)
    await world.store.inbox.write_documents(
        "tiles", [CLOUD_TASKS.put(task.key, task)], [], world.clock()
    )


@in_fake_world
async def test_who_what_when_how_long_before_and_what_it_cost(world):
    world.add(20)
    async with world.running_engine(interval="2m"):
        began = now()
        await sleep((4 * 60 + 58) * MINUTE - 9)
        struck = now()
        set_audit_log(world, cloud_event("vm17", struck))
        reboot(world, "vm17")
        await sleep(10 * MINUTE)
    await task_fails(world, 20, began, struck + 9)
    answer = await ask(world, "solver/mpi")
    when = TimeFormatter(struck)(struck)
    assert answer["answer"].endswith(
        f"vm17 was reimaged by the platform at {when}, 9 s before the task "
        "failed. 20 nodes had run 4 h 58 min: 99 node-hours lost."
    )
    assert answer["conclusion"] == "interrupted"
    assert answer["cloud_asked"] is False
    assert "machine.explained" in [step["source"] for step in answer["timeline"]]
    assert (await ask(world, "mpi"))["answer"] == answer["answer"]


@in_fake_world
async def test_a_later_interruption_or_one_to_another_machine_is_not_the_cause(world):
    world.add(3)
    async with world.running_engine():
        began = now()
        await sleep(HOUR)
        world.evict("vm2")
        await sleep(MINUTE)
        await task_fails(world, 2, began, now())
        await sleep(2 * MINUTE)
        reboot(world, "vm1")
        await sleep(10 * MINUTE)
    answer = await ask(world, "mpi")
    assert (answer["conclusion"], answer["causes"]) == ("application", [])
    assert ALL_CLEAR in answer["answer"]
    assert "vm1 rebooted" in answer["answer"]
    assert "that came after the failure" in answer["answer"]
    assert "vm2" not in answer["answer"]


@pytest.mark.parametrize("flaw", ["none", "gap", "silent", "pruned", "newcomer"])
@in_fake_world
async def test_the_application_is_blamed_only_after_an_unbroken_watch(world, flaw):
    world.add(1 if flaw == "newcomer" else 2)
    async with world.running_engine():
        began = now()
        await sleep(HOUR)
    await sleep(10 * MINUTE if flaw == "gap" else 0)
    world.add()
    async with world.running_engine():
        await sleep(HOUR)
        world.vms["vm1"].silent = flaw == "silent"
        await task_fails(world, 2, began, now())
        await sleep(5 * MINUTE)
    answer = await ask(world, "mpi", keep=HOUR if flaw == "pruned" else 24 * HOUR)
    assert (ALL_CLEAR in answer["answer"]) == (flaw == "none")
    assert ("was not watching" in answer["answer"]) == (flaw not in ("none", "silent"))
    assert answer["cloud_asked"] == (flaw not in ("none", "silent"))
    assert ("vm1 could not be judged" in answer["answer"]) == (flaw == "silent")


@in_fake_world
async def test_between_sweeps_a_reboot_is_seen_and_little_else(world):
    world.add(2)
    for turn in range(6):
        await world.sweep()
        await sleep(4 * MINUTE)
        if turn == 3:
            struck = now()
            reboot(world, "vm1")
        await sleep(6 * MINUTE)
    quiet = await ask(world, "vm0", at=struck)
    assert quiet["conclusion"] == "unknown"
    assert "answered SSH on both sides of a gap" in quiet["answer"]
    assert "vm1 rebooted between" in (await ask(world, "vm1", at=struck))["answer"]
    set_audit_log(world, cloud_event("vm1", struck, CloudEventKind.REBOOTED, Actor.PERSON, "ann"))
    assert "vm1 was rebooted by ann at" in (await ask(world, "vm1"))["answer"]


@in_fake_world
async def test_an_eviction_is_probable_until_its_record_comes_and_counts_once(world):
    world.add(2)
    async with world.running_engine(restart="never"):
        await sleep(HOUR)
        world.evict("vm0")
        world.switch_off("vm1", None)
        await sleep(MINUTE)
        early = (await ask(world, "vm0"))["answer"]
        assert "probably evicted" in early
        assert "records may still come" in early
        await sleep(3 * HOUR)
        [cause] = (await ask(world, "vm0"))["causes"]
        assert cause["what"] == "evicted"
        assert cause["explained"] is True
        assert "Cause unknown" in (await ask(world, "vm1"))["answer"]
        assert "still off" in (await ask(world, "vm0", at=now() - MINUTE))["answer"]
        assert ALL_CLEAR in (await ask(world, "tiles", at=now() - MINUTE))["answer"]


@in_fake_world
async def test_a_fault_and_our_own_repair_are_causes(world):
    world.add(5)
    async with world.running_engine():
        began = now()
        await sleep(HOUR)
        world.vms["vm1"].gpu = BAD
        await sleep(MINUTE)
        await task_fails(world, 2, began, now())
        await sleep(HOUR)
        assert "vm1 had a hardware fault" in (await ask(world, "mpi"))["answer"]
        moved = (await ask(world, "vm1"))["answer"]
        assert "vm1 was stopped by fleetwatch" in moved
        assert "ECC" in moved
        assert "It was fit again" in moved


@in_fake_world
async def test_a_repair_does_not_hide_the_eviction_that_led_to_it(world):
    world.add().next_gpus.append(BAD)
    async with world.running_engine():
        await sleep(HOUR)
        world.evict("vm0")
        await sleep(HOUR)
        said = (await ask(world, "vm0"))["answer"]
    assert said.startswith("vm0 was stopped by fleetwatch")
    assert re.search("Before that, vm0 was (probably )?evicted", said)


@in_fake_world
async def test_a_bad_card_and_its_move_are_told_between_an_eviction_and_a_stop(world):
    world.add().next_gpus.append(BAD)
    world.record_lag = 0
    async with world.running_engine():
        await sleep(HOUR)
        world.evict("vm0")
        await sleep(15 * MINUTE)
        world.switch_off("vm0")
        await sleep(2 * MINUTE)
        answer = await ask(world, "vm0")
    steps = ("Before that, vm0 was evicted", "hardware fault, found at", "for a move", "ECC")
    assert re.search(".*".join(steps), answer["answer"])
    assert "repair.succeeded" in [line["source"] for line in answer["timeline"]]


@pytest.mark.parametrize("name", ["vm0", "vm1", "vm2"])
@in_fake_world
async def test_a_fault_is_dated_only_if_its_machine_was_seen_without_it(world, name):
    world.add(gpu=BAD)
    later = world.add()
    async with world.running_engine(mode="observe"):
        await sleep(HOUR)
        later.gpu = BAD
        world.add(gpu=BAD)
        await sleep(5 * MINUTE)
        answer = await ask(world, name)
    [cause], is_dated = answer["causes"], name == "vm1"
    assert (cause["start_known"], cause["earliest"] < cause["latest"]) == (is_dated, is_dated)
    assert ("fault between" in answer["answer"]) == is_dated
    assert ("began is not known" in answer["answer"]) != is_dated


@in_fake_world
async def test_a_call_that_was_refused_interrupted_nothing(world):
    world.add(2)
    async with world.running_engine():
        await sleep(HOUR)
        world.failures[Action.STOP] += [CloudFailure(ErrorKind.DENIED, "Denied", "no right")] * 50
        await world.order("down", "vm0")
        await sleep(5 * MINUTE)
        assert world.events_named("action.failed")
        assert (await ask(world, "vm0"))["causes"] == []


@in_fake_world
async def test_many_at_once_stay_a_few_lines(world):
    world.add(60)
    world.record_lag = 0
    async with world.running_engine(restart="never"):
        await sleep(5 * MINUTE)
        for name in world.vms:
            world.switch_off(name, StopCause.EVICTED)
        await sleep(MINUTE)
        answer = await ask(world, "tiles")
    assert answer["answer"].startswith("60 machines (vm0, vm1, vm10 and 57 more) were evicted")
    assert len(answer["causes"]) == 60
    assert len(answer["timeline"]) <= 12


@in_fake_world
async def test_a_cloud_that_fails_or_hangs_is_said_to(world):
    async def refuse(fleet, since):
        raise CloudError(CloudFailure(ErrorKind.DENIED, "Denied", "no right to the log"))

    world.add()
    for world.cloud_events, said in (
        (refuse, "no right to the log"),
        (lambda *_: sleep(HOUR), "30 s"),
    ):
        answer = await ask(world, "tiles")
        assert answer["conclusion"] == "unknown"
        assert said in answer["answer"]
        assert "show no interruption" not in answer["answer"]


@in_fake_world
async def test_names(world):
    world.add(2)
    world.add(name="tiles")
    async with world.running_engine():
        await sleep(HOUR)
        old = world.vms.pop("vm0")
        await sleep(HOUR)
        assert "vm0 was deleted" in (await ask(world, "vm0"))["answer"]
        world.vms["vm0"] = replace(old, machine=replace(old.machine, id="id-new"))
        await sleep(HOUR)
        assert [cause["machine_id"] for cause in (await ask(world, "vm0"))["causes"]] == ["id-vm0"]
    with pytest.raises(BadName, match=r"give one of tiles/ \(fleet\) and id-vm2 \(machine\)"):
        await ask(world, "tiles")
    with pytest.raises(BadName, match='did you mean "vm1"'):
        await ask(world, "vn1")
    for typed, kind in {"tiles/": "fleet", "id-vm2": "machine", "tiles/vm1": "machine"}.items():
        assert (await ask(world, typed))["subject"]["kind"] == kind


@in_fake_world
async def test_watching_a_fleet_vouches_only_for_the_machines_that_were_in_it(world):
    world.add(2)
    async with world.running_engine():
        await sleep(HOUR)
        set_audit_log(world, cloud_event("stranger", now(), CloudEventKind.STARTED))
        world.vms["vm1"].set(scope="elsewhere")
        await sleep(HOUR)
        assert world.events_named("machine.left")
        joined = now()
        world.add()
        await sleep(HOUR)
        assert (await ask(world, "stranger", at=joined))["conclusion"] == "unknown"
        assert (await ask(world, "vm2", at=joined - HOUR))["conclusion"] == "unknown"
        assert (await ask(world, "vm1", at=now()))["conclusion"] == "unknown"
        for name, at in (("vm2", None), ("VM0", now()), ("tiles", now())):
            answer = await ask(world, name, at)
            assert answer["conclusion"] == "application"
            assert answer["cloud_asked"] is False


@in_fake_world
async def test_a_task_that_was_queued_again_is_judged_by_the_run_that_was_cut_short(world):
    world.add(2)
    async with world.running_engine():
        began = now()
        await sleep(HOUR)
        world.evict("vm0")
        await sleep(10)
        cut = now()
        await sleep(HOUR)
        runs = (
            TaskPlacement("id-vm0", "vm0", 0, began, cut),
            TaskPlacement("id-vm1", "vm1", 0, cut + 5),
        )
        task = CloudTask("solver", "mpi", "pool", "running", cut + 5, placements=runs)
        await world.store.inbox.write_documents(
            "tiles", [CLOUD_TASKS.put(task.key, task)], [], world.clock()
        )
        for name in ("mpi", "solver"):
            said = (await ask(world, name))["answer"]
            assert "vm0 was evicted" in said
            assert "before the task was cut short. 1 node had run 1 h: 1.0 node-hours lost." in said


@in_fake_world
async def test_a_live_watch_is_neither_denied_nor_overstated(world):
    asked = partial(ask, world, fleets=[fleet(interval="10m")])
    world.add(2)
    world.add(power=Power.STOPPED, spot=False)
    async with world.running_engine(interval="10m"):
        began = now()
        await sleep(HOUR + 5 * MINUTE)
        assert "fleetwatch saw none from" in (await asked("vm0"))["answer"]
        off = await asked("vm2", at=now())
        assert off["conclusion"] == "unknown"
        assert "was already off" in off["answer"]

        await task_fails(world, 2, began, now())
        early = await asked("mpi")
        assert (early["conclusion"], early["unwatched"]) == ("unknown", [])
        assert "has not checked since" in early["answer"]
        await sleep(10 * MINUTE)
        assert ALL_CLEAR in (await asked("mpi"))["answer"]


def test_an_eviction_is_said_once():
    what, phrase = CloudEventKind.EVICTED, "was evicted by the platform"
    eviction = Interruption("vm0", "id-vm0", what, phrase, 0, 0, detail="evicted by Azure")
    assert list(describe([eviction], lambda _: "noon")) == ["vm0 was evicted by Azure at noon."]

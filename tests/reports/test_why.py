"""The real engine lives through something on the virtual clock, and is then asked why."""

import re
from asyncio import sleep
from dataclasses import replace
from functools import partial

import pytest

from fleetwatch.clouds.protocol import CloudError
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.operation import Failure, Trouble
from fleetwatch.model.task import Placement, Task
from fleetwatch.model.trace import Actor, Happening, Trace
from fleetwatch.policy.tasks import TASKS
from fleetwatch.reports.times import Calendar, Period
from fleetwatch.reports.why import why
from fleetwatch.reports.why.evidence import Sources
from fleetwatch.reports.why.subjects import BadName
from tests.support.virtual import BAD, HOUR, MINUTE, fleet, now, virtual

ALL_CLEAR = "no machine was interrupted, so look at the application"


async def ask(sky, name, at=None, *, keep=90 * 24 * HOUR, fleets=None):
    sources = Sources(fleets or [fleet()], sky.store, now(), keep, lambda _: sky)
    answer = await why(name, at and Period(at, at), sources)
    return answer.as_json()


def records(sky, *traces):
    async def read(fleet, since):
        return [each for each in traces if since <= each.at <= now()]

    sky.traces = read


def trace(name, at, what=Happening.REIMAGED, actor=Actor.PLATFORM, by="the platform"):
    return Trace(f"/subscriptions/s/{name}", name, at, what, actor, f"{what} by {by}", "the log")


def reboot(sky, name):
    sky._boot(sky.vms[name], new_host=False)


async def task_fails(sky, nodes, began, ended):
    """What the task recorder would have filed."""
    parts = tuple(Placement(f"id-vm{n}", f"vm{n}", n, began, ended) for n in range(nodes))
    task = Task("solver", "mpi", "pool", "completed", began, ended, 9, "Failed", 0, parts)
    await sky.store.desk.leave("tiles", [TASKS.put(task.key, task)], [], sky.clock())


@virtual
async def test_who_what_when_how_long_before_and_what_it_cost(sky):
    sky.add(20)
    async with sky.watched(interval="2m"):
        began = now()
        await sleep((4 * 60 + 58) * MINUTE - 9)
        struck = now()
        records(sky, trace("vm17", struck))
        reboot(sky, "vm17")
        await sleep(10 * MINUTE)
    await task_fails(sky, 20, began, struck + 9)
    answer = await ask(sky, "solver/mpi")
    assert answer["answer"].endswith(
        f"vm17 was reimaged by the platform at {Calendar(struck)(struck)}, 9 s before the task "
        "failed. 20 nodes had run 4 h 58 min: 99 node-hours lost."
    )
    assert (answer["conclusion"], answer["cloud_asked"]) == ("interrupted", False)
    assert "machine.explained" in [step["source"] for step in answer["timeline"]]
    assert (await ask(sky, "mpi"))["answer"] == answer["answer"]


@virtual
async def test_a_later_interruption_or_one_to_another_machine_is_not_the_cause(sky):
    sky.add(3)
    async with sky.watched():
        began = now()
        await sleep(HOUR)
        sky.evict("vm2")
        await sleep(MINUTE)
        await task_fails(sky, 2, began, now())
        await sleep(2 * MINUTE)
        reboot(sky, "vm1")
        await sleep(10 * MINUTE)
    answer = await ask(sky, "mpi")
    assert (answer["conclusion"], answer["causes"]) == ("application", [])
    assert ALL_CLEAR in answer["answer"]
    assert "vm1 rebooted" in answer["answer"]
    assert "that came after the failure" in answer["answer"]
    assert "vm2" not in answer["answer"]


@pytest.mark.parametrize("flaw", ["none", "gap", "silent", "pruned", "newcomer"])
@virtual
async def test_the_application_is_blamed_only_after_an_unbroken_watch(sky, flaw):
    sky.add(1 if flaw == "newcomer" else 2)
    async with sky.watched():
        began = now()
        await sleep(HOUR)
    await sleep(10 * MINUTE if flaw == "gap" else 0)
    sky.add()
    async with sky.watched():
        await sleep(HOUR)
        sky.vms["vm1"].silent = flaw == "silent"
        await task_fails(sky, 2, began, now())
        await sleep(5 * MINUTE)
    answer = await ask(sky, "mpi", keep=HOUR if flaw == "pruned" else 24 * HOUR)
    assert (ALL_CLEAR in answer["answer"]) == (flaw == "none")
    assert ("was not watching" in answer["answer"]) == (flaw not in ("none", "silent"))
    assert answer["cloud_asked"] == (flaw not in ("none", "silent"))
    assert ("vm1 could not be judged" in answer["answer"]) == (flaw == "silent")


@virtual
async def test_between_sweeps_a_reboot_is_seen_and_little_else(sky):
    sky.add(2)
    for turn in range(6):
        await sky.sweep()
        await sleep(4 * MINUTE)
        if turn == 3:
            struck = now()
            reboot(sky, "vm1")
        await sleep(6 * MINUTE)
    quiet = await ask(sky, "vm0", at=struck)
    assert quiet["conclusion"] == "unknown"
    assert "answered SSH on both sides of a gap" in quiet["answer"]
    assert "vm1 rebooted between" in (await ask(sky, "vm1", at=struck))["answer"]
    records(sky, trace("vm1", struck, Happening.REBOOTED, Actor.PERSON, "ann"))
    assert "vm1 was rebooted by ann at" in (await ask(sky, "vm1"))["answer"]


@virtual
async def test_an_eviction_is_probable_until_its_record_comes_and_counts_once(sky):
    sky.add(2)
    async with sky.watched(restart="never"):
        await sleep(HOUR)
        sky.evict("vm0")
        sky.switch_off("vm1", None)
        await sleep(MINUTE)
        early = (await ask(sky, "vm0"))["answer"]
        assert "probably evicted" in early
        assert "records may still come" in early
        await sleep(3 * HOUR)
        [cause] = (await ask(sky, "vm0"))["causes"]
        assert (cause["what"], cause["explained"]) == ("evicted", True)
        assert "Cause unknown" in (await ask(sky, "vm1"))["answer"]
        assert "still off" in (await ask(sky, "vm0", at=now() - MINUTE))["answer"]
        assert ALL_CLEAR in (await ask(sky, "tiles", at=now() - MINUTE))["answer"]


@virtual
async def test_a_fault_and_our_own_repair_are_causes(sky):
    sky.add(5)
    async with sky.watched():
        began = now()
        await sleep(HOUR)
        sky.vms["vm1"].gpu = BAD
        await sleep(MINUTE)
        await task_fails(sky, 2, began, now())
        await sleep(HOUR)
        assert "vm1 had a hardware fault" in (await ask(sky, "mpi"))["answer"]
        moved = (await ask(sky, "vm1"))["answer"]
        assert "vm1 was stopped by fleetwatch" in moved
        assert "ECC" in moved
        assert "It was fit again" in moved


@virtual
async def test_a_repair_does_not_hide_the_eviction_that_led_to_it(sky):
    sky.add().next_gpus.append(BAD)
    async with sky.watched():
        await sleep(HOUR)
        sky.evict("vm0")
        await sleep(HOUR)
        said = (await ask(sky, "vm0"))["answer"]
    assert said.startswith("vm0 was stopped by fleetwatch")
    assert re.search("Before that, vm0 was (probably )?evicted", said)


@virtual
async def test_a_call_that_was_refused_interrupted_nothing(sky):
    sky.add(2)
    async with sky.watched():
        await sleep(HOUR)
        sky.troubles[Action.STOP] += [Failure(Trouble.DENIED, "Denied", "no right")] * 50
        await sky.order("down", "vm0")
        await sleep(5 * MINUTE)
        assert sky.named("action.failed")
        assert (await ask(sky, "vm0"))["causes"] == []


@virtual
async def test_many_at_once_stay_a_few_lines(sky):
    sky.add(60)
    sky.record_lag = 0
    async with sky.watched(restart="never"):
        await sleep(5 * MINUTE)
        for name in sky.vms:
            sky.switch_off(name, StopCause.EVICTED)
        await sleep(MINUTE)
        answer = await ask(sky, "tiles")
    assert answer["answer"].startswith("60 machines (vm0, vm1, vm10 and 57 more) were evicted")
    assert len(answer["causes"]) == 60
    assert len(answer["timeline"]) <= 12


@virtual
async def test_a_cloud_that_fails_or_hangs_is_said_to(sky):
    async def refuse(fleet, since):
        raise CloudError(Failure(Trouble.DENIED, "Denied", "no right to the log"))

    sky.add()
    for sky.traces, said in ((refuse, "no right to the log"), (lambda *_: sleep(HOUR), "30 s")):
        answer = await ask(sky, "tiles")
        assert answer["conclusion"] == "unknown"
        assert said in answer["answer"]
        assert "show no interruption" not in answer["answer"]


@virtual
async def test_names(sky):
    sky.add(2)
    sky.add(name="tiles")
    async with sky.watched():
        await sleep(HOUR)
        old = sky.vms.pop("vm0")
        await sleep(HOUR)
        assert "vm0 was deleted" in (await ask(sky, "vm0"))["answer"]
        sky.vms["vm0"] = replace(old, machine=replace(old.machine, id="id-new"))
        await sleep(HOUR)
        assert [each["machine_id"] for each in (await ask(sky, "vm0"))["causes"]] == ["id-vm0"]
    with pytest.raises(BadName, match=r"give one of tiles/ \(fleet\) and id-vm2 \(machine\)"):
        await ask(sky, "tiles")
    with pytest.raises(BadName, match='did you mean "vm1"'):
        await ask(sky, "vn1")
    for typed, kind in {"tiles/": "fleet", "id-vm2": "machine", "tiles/vm1": "machine"}.items():
        assert (await ask(sky, typed))["subject"]["kind"] == kind


@virtual
async def test_watching_a_fleet_vouches_only_for_the_machines_that_were_in_it(sky):
    sky.add(2)
    async with sky.watched():
        await sleep(HOUR)
        records(sky, trace("stranger", now(), Happening.STARTED))
        sky.vms["vm1"].set(scope="elsewhere")
        await sleep(HOUR)
        assert sky.named("machine.left")
        joined = now()
        sky.add()
        await sleep(HOUR)
        assert (await ask(sky, "stranger", at=joined))["conclusion"] == "unknown"
        assert (await ask(sky, "vm2", at=joined - HOUR))["conclusion"] == "unknown"
        assert (await ask(sky, "vm1", at=now()))["conclusion"] == "unknown"
        for name, at in (("vm2", None), ("VM0", now()), ("tiles", now())):
            answer = await ask(sky, name, at)
            assert (answer["conclusion"], answer["cloud_asked"]) == ("application", False)


@virtual
async def test_a_task_that_was_queued_again_is_judged_by_the_run_that_was_cut_short(sky):
    sky.add(2)
    async with sky.watched():
        began = now()
        await sleep(HOUR)
        sky.evict("vm0")
        await sleep(10)
        cut = now()
        await sleep(HOUR)
        runs = (Placement("id-vm0", "vm0", 0, began, cut), Placement("id-vm1", "vm1", 0, cut + 5))
        task = Task("solver", "mpi", "pool", "running", cut + 5, placements=runs)
        await sky.store.desk.leave("tiles", [TASKS.put(task.key, task)], [], sky.clock())
        for name in ("mpi", "solver"):
            said = (await ask(sky, name))["answer"]
            assert "vm0 was evicted" in said
            assert "before the task was cut short. 1 node had run 1 h: 1.0 node-hours lost." in said


@virtual
async def test_a_live_watch_is_neither_denied_nor_overstated(sky):
    asked = partial(ask, sky, fleets=[fleet(interval="10m")])
    sky.add(2)
    sky.add(power=Power.STOPPED, spot=False)
    async with sky.watched(interval="10m"):
        began = now()
        await sleep(HOUR + 5 * MINUTE)
        assert "fleetwatch saw none from" in (await asked("vm0"))["answer"]
        off = await asked("vm2", at=now())
        assert (off["conclusion"], "was already off" in off["answer"]) == ("unknown", True)

        await task_fails(sky, 2, began, now())
        early = await asked("mpi")
        assert (early["conclusion"], early["unwatched"]) == ("unknown", [])
        assert "has yet to look since" in early["answer"]
        await sleep(10 * MINUTE)
        assert ALL_CLEAR in (await asked("mpi"))["answer"]

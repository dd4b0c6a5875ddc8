"""Nights on the virtual clock, whose true course is known."""

from asyncio import sleep
from collections import Counter
from dataclasses import replace

import pytest

from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.events import Event
from fleetwatch.model.machine import Power
from fleetwatch.reports.timeline import timelines
from tests.support.fake_world import BAD, BROKEN, EPOCH, HOUR, IN_USE, MINUTE, fleet, in_fake_world


async def timelines_by_name(world, since=EPOCH, until=None, **keys):
    found = await timelines(fleet(**keys), world.store, world.clock(), since, until)
    return {timeline.name: timeline for timeline in found}


def states(timeline):
    """Leaving out the moments before a first probe."""
    return [span.state for span in timeline.spans if span.ended - span.began > 1]


def seconds(timeline):
    spent = Counter()
    for span in timeline.spans:
        spent[span.state] += span.ended - span.began
    return spent


@in_fake_world
async def test_each_state_has_its_spans(world):
    world.add(9)
    world.add(power=Power.STOPPED)
    async with world.running_engine():
        await sleep(HOUR)
        world.evict("vm0")
        world.vms["vm1"].gpu = BAD
        await world.order("down", "vm2")
        world.vms["vm3"].silent = True
        await sleep(HOUR)
        world.switch_on("vm9")
        world.delete("vm4")
        await sleep(HOUR)
        found = await timelines_by_name(world)

    assert states(found["vm0"]) == ["up", "evicted", "starting", "up"]
    assert states(found["vm1"]) == ["up", *["repairing"] * 3, "up"]
    assert [span.billed for span in found["vm1"].spans if span.state == "repairing"] == [1, 0, 1]
    assert states(found["vm2"]) == ["up", "off"]
    assert states(found["vm3"]) == ["up", "unknown"]
    assert seconds(found["vm4"]) == {"up": pytest.approx(2 * HOUR, abs=35)}
    assert seconds(found["vm5"]) == {"up": pytest.approx(3 * HOUR, abs=2)}
    assert states(found["vm9"])[0] == "off"
    assert seconds(found["vm9"])["up"] == pytest.approx(HOUR, abs=MINUTE)


@in_fake_world
async def test_a_range_begins_in_the_state_that_earlier_events_left(world):
    world.add(gpu=BROKEN)
    async with world.running_engine(mode="observe"):
        await sleep(3 * HOUR)
        found = await timelines_by_name(world, EPOCH + HOUR, EPOCH + 2 * HOUR)
    assert seconds(found["vm0"]) == {"faulty": HOUR}
    assert not found["vm0"].downtimes


@in_fake_world
async def test_a_guessed_eviction_gives_way_to_the_audit_log(world):
    world.add(8)
    async with world.running_engine(mode="observe"):
        await sleep(HOUR)
        world.switch_off("vm0")
        await sleep(2 * MINUTE)
        (guess,) = (await timelines_by_name(world))["vm0"].downtimes
        await sleep(HOUR)
        found = await timelines_by_name(world, until=EPOCH + HOUR + 2 * MINUTE)
    assert guess.kind == "eviction"
    assert guess.is_probable is True
    assert (states(found["vm0"]), found["vm0"].downtimes) == (["up", "off"], [])


@in_fake_world
async def test_an_absence_is_unwatched_and_a_schedule_is_not(world):
    world.add(2)
    async with world.running_engine():
        await sleep(HOUR)
    await sleep(30 * HOUR)
    world.vms["vm1"].set(power=Power.STOPPED)
    for _ in range(13):
        await world.sweep()
        await sleep(5 * MINUTE)
    found = await timelines_by_name(world)
    assert states(found["vm0"]) == ["up", "unwatched", "up"]
    assert seconds(found["vm0"])["unwatched"] == pytest.approx(30 * HOUR, abs=35)
    assert states(found["vm1"]) == ["up", "unwatched", "down"]  # no cloud event names a person


@in_fake_world
async def test_a_parked_machine_is_down_and_not_billed(world):
    world.add(gpu=BAD).next_gpus = [BAD] * 9
    world.add(5)
    async with world.running_engine():
        await sleep(50 * MINUTE)
        timeline = (await timelines_by_name(world))["vm0"]
    assert timeline.spans[-1].state == "down"
    assert timeline.spans[-1].billed is False
    assert [repair.outcome for repair in timeline.repairs] == ["failed"] * 3
    assert [(downtime.kind, downtime.recovered) for downtime in timeline.downtimes] == [
        ("fault", None)
    ]


@in_fake_world
async def test_a_run_of_failed_calls_does_not_hide_the_eviction_before_it(world):
    world.add()
    world.failures["start"] = [
        CloudFailure(ErrorKind.CAPACITY, f"No{n % 2}", "no room") for n in range(99)
    ]
    async with world.running_engine():
        world.evict("vm0")
        await sleep(4 * HOUR)
        found = await timelines_by_name(world, EPOCH + 3 * HOUR)
    assert len(world.events_named("action.failed")) > 40
    assert states(found["vm0"]) == ["evicted"]


@in_fake_world
async def test_a_machine_that_works_on_while_it_waits_for_idle_is_up(world):
    vm = world.add(gpu=replace(BAD, **IN_USE))
    async with world.running_engine():
        await sleep(HOUR)
        vm.gpu = BAD
        await sleep(HOUR)
        timeline = (await timelines_by_name(world))["vm0"]
    assert states(timeline) == ["up", *["repairing"] * 3, "up"]
    (fault,) = timeline.downtimes
    assert fault.recovered > EPOCH + HOUR


@pytest.mark.parametrize("first", ["machine.stopped", "machine.evicted"])
@in_fake_world
async def test_a_deletion_confirms_that_going_off_was_an_eviction(world, first):
    vm = world.add()
    await world.sweep()
    lease = await world.store.acquire("tiles", "a test")
    for name, code in ((first, None), ("machine.gone", "evicted")):
        await sleep(MINUTE)
        event = Event(name, "tiles", "vm0", vm.machine.id, code=code, evidence={"recorded": code})
        await world.store.commit(lease, world.clock(), events=[event])
    await sleep(MINUTE)
    (downtime,) = (await timelines_by_name(world))["vm0"].downtimes
    assert downtime.kind == "eviction"
    assert not downtime.is_probable

"""Why an Azure VM is off, also when the Activity Log is late or names no machine."""

import math
import time

import pytest

from fleetwatch.lab.azure import activity
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import Action, Power, StopCause
from tests.clouds.azure.bodies import log_entry, page, serve, vm
from tests.clouds.helpers import carry_out, end_of

EVICTED, REQUESTED = StopCause.EVICTED, StopCause.REQUESTED
NOW = int(time.time())


@pytest.mark.parametrize(
    ("stages", "cause", "decided_by"),
    [
        ("evictSpotVM:Succeeded", EVICTED, 0),
        ("deallocate:Started deallocate:Accepted", REQUESTED, 1),
        ("evictSpotVM:Succeeded powerOff:Succeeded", REQUESTED, 1),
        ("deallocate:Succeeded start:Succeeded evictSpotVM:Started", EVICTED, 2),
        ("evictSpotVM:Succeeded start:Accepted start:Failed", EVICTED, 0),
        ("evictSpotVM:Succeeded deallocate:Accepted deallocate:Failed", EVICTED, 0),
        ("deallocate:Accepted deallocate:Started:other deallocate:Failed:other", REQUESTED, 0),
        ("evictSpotVM:Succeeded restart:Succeeded", EVICTED, 0),
        ("evictSpotVM:Succeeded start:Succeeded", None, None),
        ("deallocate:Succeeded delete:Succeeded", None, None),
        ("deallocate:Started", None, None),
    ],
)
async def test_the_newest_entry_that_took_effect_decides(azure, replay, stages, cause, decided_by):
    entries = [
        log_entry(NOW + step, *stage.split(":")) for step, stage in enumerate(stages.split())
    ]
    serve(replay, vm(power="deallocated"))
    replay.on("values", page(*reversed(entries)))
    stop = (await azure().only()).stop
    assert (stop and stop.cause, stop and stop.logged_at - NOW) == (cause, decided_by)
    assert cause is not REQUESTED or "ada@example.com" in stop.detail


async def test_a_halted_spot_vm_can_have_been_evicted(lab, fleet):
    await lab.add("vm")
    await lab.preempt("vm")
    machine = await fleet().only()
    assert (machine.power, machine.stop.cause) == (Power.HALTED, EVICTED)


async def test_an_earlier_boots_eviction_does_not_explain_a_halt(lab, fleet):
    await lab.add("vm")
    await lab.evict("vm")
    lab.azure.log.losing = True
    await lab.start("vm")
    await lab.shut_down("vm")
    stop = (await fleet().only()).stop
    assert (stop.cause, stop.logged_at) == (REQUESTED, None)


async def test_a_hibernated_vm_is_told_as_such(lab, fleet):
    for name in ("logged", "unlogged"):
        await lab.add(name, spot=False)
        await lab.hibernate(name)
        lab.azure.log.losing = True
    assert {machine.name: machine.stop.detail for machine in await fleet().listing()} == {
        "logged": "hibernated by owner@example.com",
        "unlogged": "hibernated",
    }


async def causes(watched):
    return {
        name: machine.stop and machine.stop.cause
        for name, machine in (await watched.machines()).items()
    }


async def recent_events(watched):
    cloud_events = await watched.cloud.cloud_events(watched.fleet, time.time() - 600)
    return [(event.name, event.what, event.actor) for event in cloud_events]


@pytest.fixture
def late_log(lab):
    lab.timings.activity_log_lag, lab.azure.health_lag = math.inf, 0


async def test_resource_health_tells_a_stop_from_an_eviction_before_the_log(lab, fleet, late_log):
    for name in ("stopped", "evicted"):
        await lab.add(name)
    watched = fleet()
    await watched.machines()
    await lab.stop("stopped")
    await lab.evict("evicted")
    assert await causes(watched) == {"stopped": REQUESTED, "evicted": EVICTED}
    assert await recent_events(watched) == [
        ("stopped", "stopped", "caller"),
        ("evicted", "evicted", "platform"),
    ]


async def test_resource_health_serves_without_any_right_on_the_log(lab, fleet):
    await lab.add("vm")
    await lab.stop("vm")
    lab.deny("Insights")
    assert await causes(fleet()) == {"vm": REQUESTED}


async def test_a_title_never_makes_our_own_stop_a_persons(lab, fleet, late_log):
    await lab.add("vm")
    watched = fleet()
    await carry_out(watched.cloud, Action.STOP, await watched.only())
    assert (await fleet().only()).stop.actor is Actor.CALLER

    lab.azure.log.note(lab.vms["vm"], activity.OF_ACTION["deallocate"])  # it is noted again, later
    lab.timings.activity_log_lag = 0
    later = fleet()
    assert (await later.only()).stop.actor is Actor.FLEETWATCH
    assert await recent_events(later) == [("vm", "stopped", "fleetwatch")]


async def test_a_note_in_the_log_counts_before_its_call_is_there(lab, fleet):
    vm = await lab.add("vm")
    lab.azure.log.losing = True
    await lab.stop("vm")
    lab.azure.log.losing, lab.azure.health_lag = False, math.inf
    lab.azure.log.note(vm, activity.OF_ACTION["deallocate"])
    stop = (await fleet().only()).stop
    assert (stop.detail, stop.actor) == ("deallocated by a user or process", Actor.CALLER)


async def test_the_deallocation_after_a_failed_start_is_nobodys_stop(lab, fleet, late_log):
    vm = await lab.add("vm", running=False)
    lab.capacity = False
    watched = fleet()
    await end_of(watched.cloud, await watched.cloud.begin(Action.START, await watched.only()))
    lab.azure.log.note(vm, activity.OF_ACTION["deallocate"])
    assert (await fleet().only()).stop is None


@pytest.fixture
async def watched_set(lab, fleet):
    """Four members that have been seen running, and whose evictions will name none of them."""
    lab.azure.notes_evictions = False
    await lab.add_scale_set("s", 4)
    watched = fleet()
    await watched.machines()
    return watched


async def test_a_sets_eviction_counts_for_members_that_went_off_with_it(lab, watched_set):
    await lab.evict("s_0")
    await lab.evict("s_1")
    await lab.stop("s_2")
    assert await causes(watched_set) == {
        "s_0": EVICTED,
        "s_1": EVICTED,
        "s_2": REQUESTED,
        "s_3": None,
    }
    assert sorted(await recent_events(watched_set)) == [
        ("s_0", "evicted", "platform"),
        ("s_1", "evicted", "platform"),
        ("s_2", "stopped", "person"),
    ]


async def test_a_sets_eviction_of_another_time_does_not_count(lab, watched_set):
    await lab.evict("s_0")
    lab.azure.log.backdate(600)
    lab.azure.log.losing = True
    await lab.stop("s_1")
    assert (await causes(watched_set))["s_1"] is None


async def test_a_member_that_was_never_seen_running_is_not_called_evicted(lab, fleet, watched_set):
    lab.azure.log.losing = True
    await lab.stop("s_1")
    lab.azure.log.losing = False
    await lab.evict("s_0")
    assert (await causes(fleet()))["s_1"] is None


async def test_a_sets_eviction_outweighs_the_shutdown_that_it_causes(lab, fleet, watched_set):
    await lab.evict("s_0")
    lab.azure.log.note(lab.vms["s_0"], activity.GUEST_STOP)
    assert (await causes(fleet()))["s_0"] is EVICTED

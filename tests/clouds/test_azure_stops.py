"""Why an Azure VM is off, where the Activity Log is late, slow or names no machine."""

import math
import time

import pytest

from fleetwatch.clouds.azure import client
from fleetwatch.lab.azure import activity
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import POWER_ACTIONS, Action, Power, StopCause
from tests.clouds.test_against_lab import carry_out, end_of

EVICTED, REQUESTED = StopCause.EVICTED, StopCause.REQUESTED
HOUR = 3600


@pytest.fixture(autouse=True)
def _prompt(lab):
    lab.timings.activity_log_lag, lab.throttling = 0, False


@pytest.fixture
def late_log(lab):
    lab.timings.activity_log_lag, lab.azure.health_lag = math.inf, 0


async def causes(watched):
    return {name: it.stop and it.stop.cause for name, it in (await watched.machines()).items()}


async def told(watched):
    cloud_events = await watched.cloud.cloud_events(watched.fleet, time.time() - 600)
    return [(trace.name, trace.what, trace.actor) for trace in cloud_events]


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


async def test_resource_health_tells_a_stop_from_an_eviction_before_the_log(lab, fleet, late_log):
    for name in ("stopped", "evicted"):
        await lab.add(name)
    watched = fleet()
    await watched.machines()
    await lab.stop("stopped")
    await lab.evict("evicted")
    assert await causes(watched) == {"stopped": REQUESTED, "evicted": EVICTED}
    assert await told(watched) == [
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
    assert await told(later) == [("vm", "stopped", "fleetwatch")]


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


@pytest.mark.parametrize(
    ("title", "summary", "codes"),
    [
        ("Host server reboot", "The host server is currently rebooting.", []),
        ("Redeploying due to host failure", "", []),
        ("Unavailable", "Azure has begun the auto-recovery process.", []),
        ("Host server reboot", "A problem is preventing us from recovering.", ["cloud.impaired"]),
        ("Network issue", "", ["cloud.impaired"]),
    ],
)
async def test_a_vm_that_azure_is_recovering_is_not_impaired(lab, fleet, title, summary, codes):
    await lab.add("vm")
    await lab.add("off", running=False)  # so that the listing waits for Resource Health
    lab.set_unavailable("vm", title=title, summary=summary)
    assert [symptom.code for symptom in (await fleet().machines())["vm"].symptoms] == codes


@pytest.mark.parametrize(
    ("title", "detail"),
    [
        ("Redeploying due to unplanned host maintenance", "moved by Azure off a host that failed"),
        ("Maintenance redeploy to new hardware", "moved by Azure for planned maintenance"),
        ("Maintenance rebooting for host update", "rebooted by Azure for planned maintenance"),
    ],
)
async def test_only_planned_maintenance_is_called_so(lab, fleet, title, detail):
    lab.azure.log.note(await lab.add("vm"), activity.Annotation(title))
    watched = fleet()
    assert [trace.detail for trace in await watched.cloud.cloud_events(watched.fleet, 0)] == [
        detail
    ]


async def test_a_page_of_the_log_may_take_longer_than_other_calls(lab, fleet, monkeypatch):
    await lab.add("vm")
    await lab.evict("vm")
    monkeypatch.setattr(client, "REQUEST_SECONDS", 0.5)
    lab.azure.log.page_seconds = 1
    assert await told(fleet()) == [("vm", "evicted", "platform")]


async def test_a_log_too_busy_to_read_whole_still_gives_its_last_hour(lab, fleet):
    for name in ("old", "new"):
        await lab.add(name)
    for _ in range(3):
        await lab.restart("old")
    await lab.stop("old")
    lab.azure.log.backdate(5 * HOUR)
    await lab.evict("new")
    lab.page_size, lab.azure.health_lag = 10, math.inf
    lab.fail("activity_log", page=2, status=429, code="TooManyRequests", retry_after=1, times=3)
    watched = fleet()
    assert await causes(watched) == {"old": None, "new": EVICTED}

    await watched.cloud.cloud_events(watched.fleet, time.time() - 6 * HOUR)
    assert await causes(watched) == {"old": REQUESTED, "new": EVICTED}


async def test_entries_from_before_a_gap_wait_until_it_is_read(lab, fleet, monkeypatch):
    await lab.add("vm")
    await lab.evict("vm")
    lab.page_size, lab.azure.health_lag = 10, math.inf
    watched = fleet()
    assert await causes(watched) == {"vm": EVICTED}
    await lab.start("vm")
    await watched.machines()
    wall = time.time
    monkeypatch.setattr(time, "time", lambda: wall() + HOUR / 2)
    await lab.stop("vm")
    monkeypatch.setattr(time, "time", lambda: wall() + 2 * HOUR)
    lab.fail("activity_log", page=2, status=400, code="BadRequest")
    assert await causes(watched) == {"vm": None}

    await watched.cloud.cloud_events(watched.fleet, wall() - HOUR)
    assert await causes(watched) == {"vm": REQUESTED}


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
    assert sorted(await told(watched_set)) == [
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


async def test_a_member_is_ours_to_start_once_its_set_has_given_up(lab, fleet):
    lab.azure.notes_evictions = False
    [member] = await lab.add_scale_set("s", 1, restores_after=math.inf)
    member.created_at -= 3 * HOUR
    await lab.evict("s_0")
    assert Action.START not in (await fleet().only()).can
    lab.azure.log.backdate(2 * HOUR)
    assert Action.START in (await fleet().only()).can


async def test_a_set_that_autoscales_restores_nothing(lab, fleet, caplog):
    await lab.add_scale_set("s", 1, restores_after=0, autoscales=True)
    await lab.evict("s_0")
    machine = await fleet().only()
    assert (machine.can, machine.owner) == (POWER_ACTIONS, "")

    lab.deny("autoscaleSettings")
    assert (await fleet().only()).owner == "the scale set s"
    assert "autoscaleSettings/read" in caplog.text

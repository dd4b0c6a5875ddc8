"""What happened to an Azure machine, and who did it, against the lab."""

import math
import time

import pytest

from fleetwatch.lab.azure.identity import PRINCIPAL
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import Action, StopCause
from tests.clouds.azure_bodies import whole_subscription
from tests.clouds.helpers import failure_of
from tests.clouds.test_against_lab import carry_out, end_of

LOG, HEALTH = "Activity Log", "Resource Health"


@pytest.fixture(autouse=True)
def _prompt(lab):
    lab.timings.activity_log_lag, lab.throttling = 0, False


async def traces(watched, since=0):
    return await watched.cloud.cloud_events(watched.fleet, since)


async def told(watched):
    return [(event.name, event.what, event.actor) for event in await traces(watched)]


async def test_each_deed_leaves_one_trace(lab, fleet):
    await lab.add("vm")
    story = [
        (lab.evict, "evicted", "platform", LOG),
        (lab.start, "started", "person", LOG),
        (lab.restart, "rebooted", "person", LOG),
        (lab.guest_restart, "rebooted", "guest", HEALTH),
        (lab.platform_reboot, "rebooted", "platform", HEALTH),
        (lab.crash_host, "host_failed", "platform", HEALTH),
        (lab.platform_redeploy, "moved", "platform", HEALTH),
        (lab.redeploy, "moved", "person", LOG),
        (lab.reimage, "reimaged", "person", LOG),
        (lab.shut_down, "stopped", "guest", HEALTH),
        (lab.stop, "stopped", "person", LOG),
        (lab.delete, "deleted", "person", LOG),
        (lab.recreate, "created", "person", LOG),
    ]
    for deed, *_ in story:
        last_began = time.time()
        await deed("vm")
    watched = fleet()

    found = await traces(watched)

    assert [(event.what, event.actor, event.source) for event in found] == [
        step[1:] for step in story
    ]
    assert {(event.ref, event.name) for event in found} == {
        ((await watched.only()).ref.lower(), "vm")
    }
    assert (found[-3].detail, found[-3].caller) == (
        "deallocated by owner@example.com",
        "owner@example.com",
    )
    assert await traces(watched, last_began) == found[-1:]


async def test_a_failed_or_refused_call_is_no_deed(lab, fleet):
    await lab.add("vm", running=False)
    lab.capacity = False
    watched = fleet()
    machine = await watched.only()
    await failure_of(watched.cloud.begin(Action.REBOOT, machine))
    await end_of(watched.cloud, await watched.cloud.begin(Action.START, machine))
    assert lab.azure.published_log()
    assert await told(fleet()) == []


@pytest.mark.parametrize(
    ("echoed", "shared_login", "ours", "theirs"),
    [
        (True, False, Actor.FLEETWATCH, Actor.PERSON),
        (True, True, Actor.FLEETWATCH, Actor.PERSON),
        (False, False, Actor.CALLER, Actor.PERSON),
        (False, True, Actor.CALLER, Actor.CALLER),
    ],
)
async def test_our_own_stop_is_never_a_persons(lab, fleet, echoed, shared_login, ours, theirs):
    lab.azure.echoes_ids = echoed
    if shared_login:
        lab.azure.person = PRINCIPAL
    for name in ("ours", "theirs"):
        await lab.add(name)
    actor = fleet(names="ours")
    await carry_out(actor.cloud, Action.STOP, await actor.only())
    await lab.stop("theirs")
    later = fleet()
    assert {n: m.stop.actor for n, m in (await later.machines()).items()} == {
        "ours": ours,
        "theirs": theirs,
    }
    assert await told(later) == [("ours", "stopped", ours), ("theirs", "stopped", theirs)]


async def test_a_stop_from_before_we_marked_our_calls_is_not_a_persons(lab, fleet):
    await lab.add("vm")
    watched = fleet()
    for lab.azure.echoes_ids, action in ((False, Action.STOP), (True, Action.START)):
        await carry_out(watched.cloud, action, await watched.only())
    assert [event.actor for event in await traces(fleet())] == [Actor.CALLER, Actor.FLEETWATCH]


@pytest.mark.parametrize("flexible", [False, True], ids=["uniform", "flexible"])
async def test_a_call_on_a_set_reaches_the_members_that_it_names_or_all(lab, fleet, flexible):
    await lab.add_scale_set("s", 2, flexible=flexible)
    await lab.act_on_set("s", "restart", ["s_1"])
    await lab.act_on_set("s", "deallocate")
    await lab.add_member("s")
    assert await told(fleet()) == [
        ("s_1", "rebooted", "person"),
        ("s_0", "stopped", "person"),
        ("s_1", "stopped", "person"),
    ]
    assert {n: m.stop and m.stop.actor for n, m in (await fleet().machines()).items()} == {
        "s_0": "person",
        "s_1": "person",
        "s_2": None,
    }


async def test_resource_health_names_the_members_that_the_log_does_not(lab, fleet):
    lab.azure.log.shows_request_bodies = False
    await lab.add_scale_set("s", 4)
    await lab.act_on_set("s", "restart", ["s_0"])
    await lab.stop("s_1")
    lab.azure.log.losing = True
    await lab.stop("s_2")
    lab.azure.log.losing = False
    await lab.evict("s_3")
    watched = fleet()
    assert await told(watched) == [
        ("s_0", "rebooted", "caller"),
        ("s_1", "stopped", "person"),
        ("s_3", "evicted", "platform"),
    ]
    assert {n: m.stop and m.stop.cause for n, m in (await watched.machines()).items()} == {
        "s_0": None,
        "s_1": StopCause.REQUESTED,
        "s_2": None,
        "s_3": StopCause.EVICTED,
    }


@pytest.mark.parametrize(
    ("control", "target", "names"),
    [("delete_set", "s", ["s_0", "s"]), ("delete_group", "tiles-rg", ["s_0", "vm", "tiles-rg"])],
)
async def test_a_deleted_set_or_group_takes_its_machines(lab, fleet, control, target, names):
    await lab.add("vm")
    await lab.add_scale_set("s", 1)
    watched = fleet()
    await watched.machines()
    await getattr(lab, control)(target)
    assert sorted(await told(watched)) == sorted((name, "deleted", "person") for name in names)
    [cold] = await traces(fleet())
    assert (cold.name.lower(), cold.what) == (target, "deleted")


async def test_the_listing_and_traces_share_one_late_log(lab, fleet):
    await lab.add("vm")
    await lab.evict("vm")
    lab.timings.activity_log_lag = math.inf
    watched = fleet()
    assert await traces(watched, time.time() - 600) == []
    lab.timings.activity_log_lag = 0
    assert (await watched.only()).stop.actor is Actor.PLATFORM
    assert [event.what for event in await traces(watched, time.time() - 600)] == ["evicted"]


async def test_only_the_activity_logs_right_is_needed(lab, fleet):
    await lab.add("vm")
    await lab.crash_host("vm")
    lab.deny("ResourceHealth")
    lab.limit_rights(lab.resource_group, refuse_wide_lists=True)
    assert await told(fleet()) == [("vm", "host_failed", "platform")]
    lab.deny("Insights")
    assert (await failure_of(traces(fleet()))).kind is ErrorKind.DENIED


async def test_a_fleet_with_no_group_falls_back_on_its_machines_groups(lab, fleet, watch):
    await lab.add("vm")
    await lab.restart("vm")
    expected = [("vm", "rebooted", "person")]
    assert await told(watch(whole_subscription(fleet()))) == expected
    lab.fail("activity_log", status=403, code="AuthorizationFailed")
    assert await told(watch(whole_subscription(fleet()))) == expected

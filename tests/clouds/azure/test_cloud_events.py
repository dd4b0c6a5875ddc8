"""What happened to an Azure machine, and who did it, against the lab."""

import math
import time

import pytest

from fleetwatch.lab.azure.identity import PRINCIPAL
from fleetwatch.model.cloud_calls import ErrorKind
from fleetwatch.model.cloud_events import Actor
from fleetwatch.model.machine import Action, StopCause
from tests.clouds.azure.bodies import log_entry, page, serve, vm, whole_subscription
from tests.clouds.helpers import carry_out, end_of, failure_of

NOW = int(time.time())
LOG, HEALTH = "Activity Log", "Resource Health"


async def test_one_id_for_many_calls_and_an_update_of_a_vm(azure, replay):
    stages = [
        "restart:Started",
        "restart:Succeeded",
        "restart:Succeeded",
        "restart:Started",
        "restart:Succeeded",
        "write:Succeeded",
    ]
    serve(replay, vm())
    replay.on(
        "values",
        page(*(log_entry(NOW + at, *stage.split(":"), "same") for at, stage in enumerate(stages))),
    )
    watched = azure()
    assert [event.at - NOW for event in await watched.cloud.cloud_events(watched.fleet, NOW)] == [
        0,
        3,
    ]


async def events_of(watched, since=0):
    return await watched.cloud.cloud_events(watched.fleet, since)


async def test_each_action_leaves_one_event(lab, fleet):
    await lab.add("vm")
    steps = [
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
    for act, *_ in steps:
        last_began = time.time()
        await act("vm")
    watched = fleet()

    found = await events_of(watched)

    assert [(event.what, event.actor, event.source) for event in found] == [
        step[1:] for step in steps
    ]
    assert {(event.ref, event.name) for event in found} == {
        ((await watched.only()).ref.lower(), "vm")
    }
    assert (found[-3].detail, found[-3].caller) == (
        "deallocated by owner@example.com",
        "owner@example.com",
    )
    assert await events_of(watched, last_began) == found[-1:]


async def summaries(watched):
    return [(event.name, event.what, event.actor) for event in await events_of(watched)]


async def test_a_failed_or_refused_call_leaves_no_event(lab, fleet):
    await lab.add("vm", running=False)
    lab.capacity = False
    watched = fleet()
    machine = await watched.only()
    await failure_of(watched.cloud.begin(Action.REBOOT, machine))
    await end_of(watched.cloud, await watched.cloud.begin(Action.START, machine))
    assert lab.azure.published_log()
    assert await summaries(fleet()) == []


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
    assert {name: machine.stop.actor for name, machine in (await later.machines()).items()} == {
        "ours": ours,
        "theirs": theirs,
    }
    assert await summaries(later) == [("ours", "stopped", ours), ("theirs", "stopped", theirs)]


async def test_a_stop_from_before_we_marked_our_calls_is_not_a_persons(lab, fleet):
    await lab.add("vm")
    watched = fleet()
    for lab.azure.echoes_ids, action in ((False, Action.STOP), (True, Action.START)):
        await carry_out(watched.cloud, action, await watched.only())
    assert [event.actor for event in await events_of(fleet())] == [Actor.CALLER, Actor.FLEETWATCH]


@pytest.mark.parametrize("flexible", [False, True], ids=["uniform", "flexible"])
async def test_a_call_on_a_set_reaches_the_members_that_it_names_or_all(lab, fleet, flexible):
    await lab.add_scale_set("s", 2, flexible=flexible)
    await lab.act_on_set("s", "restart", ["s_1"])
    await lab.act_on_set("s", "deallocate")
    await lab.add_member("s")
    assert await summaries(fleet()) == [
        ("s_1", "rebooted", "person"),
        ("s_0", "stopped", "person"),
        ("s_1", "stopped", "person"),
    ]
    assert {
        name: machine.stop and machine.stop.actor
        for name, machine in (await fleet().machines()).items()
    } == {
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
    assert await summaries(watched) == [
        ("s_0", "rebooted", "caller"),
        ("s_1", "stopped", "person"),
        ("s_3", "evicted", "platform"),
    ]
    assert {
        name: machine.stop and machine.stop.cause
        for name, machine in (await watched.machines()).items()
    } == {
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
    assert sorted(await summaries(watched)) == sorted((name, "deleted", "person") for name in names)
    [unlisted] = await events_of(fleet())
    assert (unlisted.name.lower(), unlisted.what) == (target, "deleted")


async def test_the_listing_and_the_events_share_one_late_log(lab, fleet):
    await lab.add("vm")
    await lab.evict("vm")
    lab.timings.activity_log_lag = math.inf
    watched = fleet()
    assert await events_of(watched, time.time() - 600) == []
    lab.timings.activity_log_lag = 0
    assert (await watched.only()).stop.actor is Actor.PLATFORM
    assert [event.what for event in await events_of(watched, time.time() - 600)] == ["evicted"]


async def test_only_the_activity_logs_right_is_needed(lab, fleet):
    await lab.add("vm")
    await lab.crash_host("vm")
    lab.deny("ResourceHealth")
    lab.limit_rights(lab.resource_group, refuse_wide_lists=True)
    assert await summaries(fleet()) == [("vm", "host_failed", "platform")]
    lab.deny("Insights")
    assert (await failure_of(events_of(fleet()))).kind is ErrorKind.DENIED


async def test_a_fleet_with_no_group_falls_back_on_its_machines_groups(lab, fleet, watch):
    await lab.add("vm")
    await lab.restart("vm")
    expected = [("vm", "rebooted", "person")]
    assert await summaries(watch(whole_subscription(fleet()))) == expected
    lab.fail("activity_log", status=403, code="AuthorizationFailed")
    assert await summaries(watch(whole_subscription(fleet()))) == expected

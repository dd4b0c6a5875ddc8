"""When the Activity Log is read, and how far back."""

import math
import re
import time
from datetime import datetime

import pytest

from fleetwatch.clouds.azure import client
from fleetwatch.model.machine import StopCause
from tests.clouds.azure.bodies import error_reply, log_entry, page, serve, vm
from tests.clouds.helpers import failure_of
from tests.clouds.replay import HANG, Reply

EVICTED, REQUESTED = StopCause.EVICTED, StopCause.REQUESTED
NOW = int(time.time())
HOUR = 3600


def minutes_back(query):
    since = re.search("ge '(.*?)'", query.parameters["$filter"])[1]
    return (time.time() - datetime.fromisoformat(since).timestamp()) / 60


async def test_the_log_is_read_when_a_vm_goes_off_and_only_for_what_is_new(azure, replay):
    watched = azure()
    serve(replay, vm("a"), vm("b"))
    await watched.machines()
    assert not replay.calls("values")

    serve(replay, vm("a", "deallocated"), vm("b"))
    replay.on("values", page(log_entry(NOW - 86400, "deallocate", "Succeeded", name="a")))
    for _ in range(3):
        await watched.machines()
    serve(replay, vm("a", "deallocated"), vm("b", "deallocated"))
    replay.on("values", page(log_entry(NOW, "evictSpotVM", "Succeeded", name="b")))
    machines = await watched.machines()

    assert [machine.stop.cause for machine in machines.values()] == [REQUESTED, EVICTED]
    first, *_, oldest, latest = map(minutes_back, replay.calls("values"))
    assert 59 < first < 62
    assert oldest > 2 * 24 * 60
    assert 30 < latest < 59


@pytest.mark.parametrize(
    "reply", [error_reply(403, "AuthorizationFailed"), error_reply(500, "Oops"), "<html>", page(7)]
)
async def test_an_unreadable_log_costs_the_records_and_one_warning(azure, replay, caplog, reply):
    watched = azure()
    for name in "ab":
        serve(replay, vm(name, "deallocated"))
        replay.on("values", reply)
        assert (await watched.only()).stop is None
    [warning] = [record.message for record in caplog.records if record.name == "fleetwatch"]
    assert "Microsoft.Insights/eventtypes/values/read" in warning


async def test_a_hung_log_does_not_hang_the_listing(azure, replay):
    serve(replay, vm(power="deallocated"))
    replay.on("values", HANG)
    watched = azure()
    began = time.monotonic()
    for _ in range(3):
        assert (await watched.only()).stop is None
    assert time.monotonic() - began < 14
    assert len(replay.calls("values")) == 1


async def test_old_entries_are_read_on_demand_and_not_kept(azure, replay):
    old, new = (
        log_entry(NOW - 80 * 86400, "redeploy", "Succeeded"),
        log_entry(NOW, "restart", "Succeeded"),
    )
    serve(replay, vm())

    def answer(_):
        is_old = minutes_back(replay.calls("values")[-1]) > 80 * 24 * 60
        return Reply(page(old if is_old else new))

    replay.on("values", answer)
    watched = azure()
    assert [event.what for event in await watched.cloud.cloud_events(watched.fleet, 0)] == [
        "moved",
        "rebooted",
    ]
    assert 89 < minutes_back(replay.calls("values")[-1]) / 24 / 60 < 90
    assert [event.what for event in await watched.cloud.cloud_events(watched.fleet, NOW - 60)] == [
        "rebooted"
    ]
    assert sum(minutes_back(query) > 4 * 24 * 60 for query in replay.calls("values")) == 1


async def test_the_activity_logs_own_reason_is_shown(lab, fleet):
    await lab.add("vm")
    lab.fail("activity_log", status=400, code="BadRequest", message="The filter is invalid.")
    watched = fleet()
    failure = await failure_of(watched.cloud.cloud_events(watched.fleet, 0))
    assert failure.message == "BadRequest: The filter is invalid."


async def recent_events(watched):
    cloud_events = await watched.cloud.cloud_events(watched.fleet, time.time() - 600)
    return [(event.name, event.what, event.actor) for event in cloud_events]


async def test_a_page_of_the_log_may_take_longer_than_other_calls(lab, fleet, monkeypatch):
    await lab.add("vm")
    await lab.evict("vm")
    monkeypatch.setattr(client, "REQUEST_SECONDS", 0.5)
    lab.azure.log.page_seconds = 1
    assert await recent_events(fleet()) == [("vm", "evicted", "platform")]


async def causes(watched):
    return {
        name: machine.stop and machine.stop.cause
        for name, machine in (await watched.machines()).items()
    }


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

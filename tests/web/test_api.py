import json
from dataclasses import replace

import pytest
from aiohttp.test_utils import make_mocked_request

from fleetwatch.model.alarms import HOLDERS_ALARMS, Alarm, AlarmCause
from fleetwatch.model.cloud_calls import CloudFailure, ErrorKind
from fleetwatch.model.events import Event, timestamp
from fleetwatch.model.fleet_record import OBSERVED_PERIODS, ObservedPeriod
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import PendingReady
from fleetwatch.policy.status import Problem
from fleetwatch.web.api import JsonApi
from fleetwatch.web.liveness import Liveness
from fleetwatch.web.server import serving
from fleetwatch.web.view import ViewCache
from tests.support.fake_world import FakeWorld
from tests.support.waiting import until
from tests.web.client import Client, editing

YES = (200, True, "fit")


async def test_the_overview_counts_the_machines_by_state(ask):
    overview = (await ask("api/v1/fleets")).json
    (fleet,) = overview["fleets"]
    assert overview["stale"] is False
    assert overview["problems"] == []
    assert {state: n for state, n in fleet["states"].items() if n} == {
        "move": 1, "repairing": 1, "evicted": 2, "warn": 1, "healthy": 37, "off": 1
    }  # fmt: skip


async def test_every_machine_is_listed_in_order(ask):
    listing = await ask("api/v1/machines")
    machines = {machine["name"]: machine for machine in listing.json["machines"]}
    assert list(machines) == [f"a10-{number:02}" for number in range(1, 44)]
    waiting = [name for name, machine in machines.items() if machine["needs_attention"]]
    assert waiting == ["a10-08", "a10-26", "a10-31", "a10-35"]
    assert machines["a10-31"]["held"] is True
    assert machines["a10-26"]["owed_start"] is True
    assert machines["a10-01"]["jobs_in_flight"] == 3
    assert machines["a10-08"]["jobs_in_flight"] is None


async def test_the_list_is_compressed_and_not_sent_again_unchanged(ask):
    listing = await ask("api/v1/machines")
    assert listing.headers["Content-Encoding"] == "gzip"
    assert (await ask("api/v1/machines", If_None_Match=listing.headers["ETag"])).status == 304


async def test_one_machine_comes_with_its_findings_and_events(ask):
    held = (await ask("api/v1/machines/id-a10-31")).json
    assert [finding["code"] for finding in held["findings"]] == ["xid.79"]
    assert held["events"][-1]["sentence"] == "a10-31 will not be moved now: ann holds it."


async def test_a_machine_is_found_by_name_unless_two_have_it(ask, morning):
    assert (await ask("api/v1/machines/A10-03")).json["id"] == "id-a10-03"
    async with editing(morning) as edit:
        await edit.save(edit.twin("a10-03", id="twin"))
    assert (await ask.gets("api/v1/machines/a10-03", 409)).json["code"] == "ambiguous"


async def test_the_history_has_the_fleets_holds_and_the_end_of_a_timed_hold(ask, morning):
    async with editing(morning) as edit:
        now = edit.clock()
        for ago, machine, event, lasting in (
            (900, "a10-40", "hold.placed", 60),
            (800, "a10-41", "hold.placed", 60),
            (700, None, "hold.placed", 60),
            (600, "a10-40", "hold.placed", 60),
            (590, "a10-40", "hold.released", None),
            (500, None, "hold.placed", 3600),
        ):
            at = replace(now, wall=now.wall - ago)
            until = {"until": lasting and timestamp(at.wall + lasting)}
            ids = ("tiles", machine, machine and f"id-{machine}")
            await edit.store.inbox.hold([], [Event(event, *ids, reason="ann", evidence=until)], at)
    history = (await ask("api/v1/machines/a10-40")).json["history"]
    assert [line["sentence"] for line in history] == [
        "a10-40 is on hold: ann.",
        "The hold on a10-40 ran out.",
        "Fleet tiles is on hold: ann.",
        "The hold on fleet tiles ran out.",
        "a10-40 is on hold: ann.",
        "a10-40 is no longer on hold: ann.",
        "Fleet tiles is on hold: ann.",
    ]


async def test_a_timeline_is_given_for_each_known_id(ask):
    (line,) = (await ask("api/v1/timeline?id=id-a10-17&id=nobody&last=5h")).json["machines"]
    assert {"up", "evicted", "faulty", "repairing"} <= {span["state"] for span in line["spans"]}


async def test_a_bad_request_is_refused(ask):
    for path, status in {
        "machines/nobody": 404,
        "timeline": 400,
        "timeline?id=a&last=12": 400,
        "timeline?id=a&last=32d": 400,
        "timeline?" + "id=a&" * 51: 400,
        "workers/a10-01?fleet=typo": 400,
    }.items():
        assert (await ask(f"api/v1/{path}")).status == status, path


async def test_a_queue_is_told_whom_to_give_work(ask):
    for name in ("a10-01", "A10-01", "id-a10-01", "127.1.0.4", "a10-01.example.net", "a10-22"):
        assert await ask.worker(name) == YES, name
    assert await ask.worker("a10-31") == (423, False, "faulty")
    assert await ask.worker("a10-26") == (423, False, "repairing")
    assert await ask.worker("a10-08") == (423, False, "not_running")
    assert await ask.worker("a10-99") == (404, None, "unknown")


async def test_a_new_fault_stops_work_at_once(ask, morning):
    def warning(code):
        return {"findings": (Finding(code, Verdict.WARN, "so it is"),)}

    assert await ask.worker("a10-01") == YES  # so that there is a cached view
    async with editing(morning) as edit:
        for code, fields in (
            ("faulty", {"findings": (Finding("xid.119", Verdict.REBOOT, "an Xid"),)}),
            ("unjudged", {"findings": None}),
            ("unjudged", warning("ssh.unreachable")),
            ("evicting", warning("notice.eviction")),
            ("fails_fast", warning("work.fails_fast")),
            ("not_ready", {"unready": PendingReady()}),
        ):
            await edit.save(replace(edit.records["a10-01"], **fields))
            assert await ask.worker("a10-01") == (423, False, code)  # with no wait for any cache


async def test_an_address_that_has_changed_names_no_worker(ask, morning):
    assert await ask.worker("127.1.0.5") == YES
    async with editing(morning) as edit:
        await edit.save(edit.twin("a10-02", private_address="127.2.0.1"))
        assert await ask.worker("127.1.0.5") == (404, None, "unknown")


async def test_a_name_is_ambiguous_only_if_two_live_machines_have_it(ask, morning):
    async with editing(morning) as edit:
        await edit.save(
            edit.twin("a10-03", id="pool/twin@1", private_address=None),
            edit.twin("a10-04", id="deleted", power=Power.GONE),
        )
        twins = (await ask.gets("api/v1/workers/a10-03", 409)).json
        assert {twin["id"] for twin in twins["candidates"]} == {"id-a10-03", "pool/twin@1"}
        assert await ask.worker("pool/twin@1") == await ask.worker("a10-04") == YES


async def test_no_work_is_given_in_a_stale_fleet(ask, morning):
    async with editing(morning) as edit:
        await edit.save(listed_ago=3600)
        stale = (await ask.gets("api/v1/workers/a10-05", 503)).json
    assert stale["give_work"] is None
    assert stale["code"] == "stale"
    assert stale["last_known"]["code"] == "fit"
    assert await ask.worker("a10-99") == (503, None, "stale")
    assert not any(
        machine["fit_for_work"] for machine in (await ask("api/v1/machines")).json["machines"]
    )


async def test_no_work_is_given_on_a_probe_from_before_a_long_absence(ask, morning):
    async with editing(morning) as edit:
        wall = edit.clock().wall
        edit.state = replace(edit.state, watch=ObservedPeriod(wall, wall))
        await edit.save(
            listed_ago=0, writes=[OBSERVED_PERIODS.put("0", ObservedPeriod(0, wall - 3600))]
        )
        doubted = (await ask("api/v1/workers/a10-01")).json
        assert doubted["give_work"] is None
        assert doubted["last_known"]["code"] == "fit"
        assert await ask.worker("a10-31") == (423, False, "faulty")


async def test_a_problem_that_only_the_engine_knows_of_is_shown_once_it_has_lasted(morning):
    world = FakeWorld()
    world.listing_takes = 3600
    async with (
        serving(morning, Liveness(lasting=0.5)) as server,
        world.running_engine(settle=False) as engine,
    ):
        ask = Client(server.url)

        async def problems():
            return (await ask("api/v1/fleets")).json["problems"]

        with server.watching(engine):
            (problem,) = await until(problems)
            assert (problem["code"], problem["fleet"]) == ("daemon", "tiles")
            assert (await ask.metrics())["fleet_needs_attention", "tiles"] == 1
    world.store.close()


@pytest.mark.parametrize(
    ("of_the_engine", "shown"),
    [
        ("no right to read", []),
        ("the disk is full", []),
        ("another thing", ["another thing"]),
    ],
)
async def test_a_problem_that_the_store_has_too_is_shown_once(morning, of_the_engine, shown):
    async with editing(morning) as edit:
        failure = CloudFailure(ErrorKind.DENIED, "Denied", "no right to read")
        edit.state = replace(edit.state, failure=failure)
        alarm = Alarm("tiles", AlarmCause.STORE, "the disk is full")
        await edit.save(listed_ago=0, writes=[HOLDERS_ALARMS.put("0", alarm)])
        views, liveness = ViewCache(morning), Liveness()
        liveness.problems = [Problem("tiles", of_the_engine)]
        reply = await JsonApi(views, liveness).fleets(make_mocked_request("GET", "/"))
        await views.close()
    stored = ["the disk is full", "its last listing failed: no right to read"]
    assert [problem["message"] for problem in json.loads(reply.text)["problems"]] == stored + shown

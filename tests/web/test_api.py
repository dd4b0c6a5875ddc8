import asyncio
import re
from dataclasses import replace
from pathlib import Path

import pytest

from fleetwatch.model.events import Event
from fleetwatch.model.fleet_record import OBSERVED_PERIODS, ObservedPeriod
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.machine import Action, Power
from fleetwatch.model.machine_record import PendingReady
from fleetwatch.web.liveness import Liveness
from fleetwatch.web.server import serving
from fleetwatch.web.view import ViewCache
from tests.support.fake_world import FakeWorld
from tests.support.waiting import until
from tests.web.client import Client, editing, with_a_job

ROOT = Path(__file__).parents[2]
YES = (200, True, "fit")


@pytest.fixture
async def ask(morning):
    async with serving(with_a_job(morning)) as server:
        yield Client(server.url)


async def test_the_night_is_told(ask):
    overview = (await ask("api/v1/fleets")).json
    (fleet,) = overview["fleets"]
    assert (overview["stale"], overview["problems"]) == (False, [])
    assert {state: n for state, n in fleet["states"].items() if n} == {
        "move": 1, "repairing": 1, "evicted": 2, "warn": 1, "healthy": 37, "off": 1
    }  # fmt: skip

    listing = await ask("api/v1/machines")
    machines = {machine["name"]: machine for machine in listing.json["machines"]}
    assert list(machines) == [f"a10-{number:02}" for number in range(1, 44)]
    waiting = [name for name, machine in machines.items() if machine["needs_attention"]]
    assert waiting == ["a10-08", "a10-26", "a10-31", "a10-35"]
    assert (machines["a10-31"]["held"], machines["a10-26"]["owed_start"]) == (True, True)
    assert (machines["a10-01"]["jobs_in_flight"], machines["a10-08"]["jobs_in_flight"]) == (3, None)
    assert listing.headers["Content-Encoding"] == "gzip"
    assert (await ask("api/v1/machines", If_None_Match=listing.headers["ETag"])).status == 304

    held = (await ask("api/v1/machines/id-a10-31")).json
    assert [finding["code"] for finding in held["findings"]] == ["xid.79"]
    assert held["events"][-1]["sentence"] == "a10-31 will not be moved now: ann holds it."
    (line,) = (await ask("api/v1/timeline?id=id-a10-17&id=nobody&last=5h")).json["machines"]
    assert {"up", "evicted", "faulty", "repairing"} <= {span["state"] for span in line["spans"]}

    for path, status in {
        "machines/nobody": 404,
        "timeline": 400,
        "timeline?id=a&last=12": 400,
        "timeline?id=a&last=32d": 400,
        "timeline?" + "id=a&" * 51: 400,
        "workers/a10-01?fleet=typo": 400,
    }.items():
        assert (await ask(f"api/v1/{path}")).status == status, path


async def test_a_queue_is_told_whom_to_give_work(ask, morning):
    for name in ("a10-01", "A10-01", "id-a10-01", "127.1.0.4", "a10-01.example.net", "a10-22"):
        assert await ask.worker(name) == YES, name
    assert await ask.worker("a10-31") == (423, False, "faulty")
    assert await ask.worker("a10-26") == (423, False, "repairing")
    assert await ask.worker("a10-08") == (423, False, "not_running")
    assert await ask.worker("a10-99") == (404, None, "unknown")

    def warning(code):
        return {"findings": (Finding(code, Verdict.WARN, "so it is"),)}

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

        await edit.save(edit.twin("a10-02", private_address="127.2.0.1"))
        assert await ask.worker("127.1.0.5") == (404, None, "unknown")

        await edit.save(
            edit.twin("a10-03", id="pool/twin@1", private_address=None),
            edit.twin("a10-04", id="deleted", power=Power.GONE),
        )
        twins = (await ask.gets("api/v1/workers/a10-03", 409)).json
        assert {twin["id"] for twin in twins["candidates"]} == {"id-a10-03", "pool/twin@1"}
        assert await ask.worker("pool/twin@1") == await ask.worker("a10-04") == YES

        await edit.save(listed_ago=3600)
        stale = (await ask.gets("api/v1/workers/a10-05", 503)).json
    assert (stale["give_work"], stale["code"], stale["last_known"]["code"]) == (
        None,
        "stale",
        "fit",
    )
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
        assert (doubted["give_work"], doubted["last_known"]["code"]) == (None, "fit")
        assert await ask.worker("a10-31") == (423, False, "faulty")


async def test_metrics_are_bounded_documented_and_count_from_zero(ask, morning, promtool):
    before = await ask.metrics()
    assert before["machines", "tiles", "healthy"] == 37
    assert before["machines_owed_start", "tiles"] == 1
    assert before["machines_needs_attention", "tiles"] == 4
    assert before["machines_fit_for_work", "tiles"] == 38
    assert before["fleet_stale", "tiles"] == before["events_total", "machine.evicted", "tiles"] == 0
    assert before["job_state", "tiles", "llm", "waiting"] == 1
    assert before["process_resident_memory_bytes",] > 0

    async with editing(morning) as edit:
        await edit.save(
            *(edit.twin("a10-01", id=f"new-{n}", name=f"new-{n}") for n in range(600)),
            events=[
                Event("machine.evicted", "tiles", "a10-01"),
                Event("machine.evicted", "another config's"),
                Event("action.failed", "tiles", action=Action.START, code="capacity"),
                Event("action.failed", "tiles", action=Action.STOP, code="denied"),
            ],
            listed_ago=3600,
        )
    await ask.gets("api/v1/machines/new-599", 200)
    after = await ask.metrics()
    assert after.keys() == before.keys()
    assert after["machines", "tiles", "healthy"] == 637
    assert after["fleet_listing_age_seconds", "tiles"] >= 3600
    assert after["fleet_stale", "tiles"] == after["fleet_needs_attention", "tiles"] == 1
    assert {key[1:]: n for key, n in after.items() if n and re.match("events|actions", key[0])} == {
        ("machine.evicted", "tiles"): 1,
        ("action.failed", "tiles"): 2,
        ("start", "tiles", "no_capacity"): 1,
        ("stop", "tiles", "failed"): 1,
    }

    text = (await ask("metrics")).text
    served = set(re.findall(r"# TYPE (fleetwatch_\w+)", text))
    documented = set(re.findall(r"fleetwatch_\w+", (ROOT / "docs/web.md").read_text()))
    assert {name for name in served if not name.endswith("_created")} == documented
    rules = (ROOT / "prometheus/alerts.yml").read_text()
    assert set(re.findall(r"(fleetwatch_\w+?)(?:_bucket)?\b", rules)) <= served
    lint = await asyncio.create_subprocess_exec(
        promtool, "check", "metrics", stdin=-1, stdout=-1, stderr=-2
    )
    assert (await lint.communicate(text.encode()))[0] == b""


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


async def test_a_reading_is_shared_and_redoes_only_what_has_changed(morning):
    reader = ViewCache(morning)
    first, *others = await asyncio.gather(*(reader.view() for _ in range(20)))
    assert all(view is first for view in others)

    async with editing(morning) as edit:
        await edit.save(
            replace(edit.records["a10-01"], findings=None),
            replace(edit.records["a10-02"], departed=True),
        )

    async def next_view():
        return (view := await reader.view()) is not first and view

    second = await until(next_view)
    await reader.close()
    redone = {key for key, row in first.rows.items() if second.rows.get(key) is not row}
    assert redone == {"id-a10-01", "id-a10-02"}
    assert (len(second.rows), second.rows["id-a10-01"].state) == (42, "unknown")
    assert second.listing.document.tag != first.listing.document.tag

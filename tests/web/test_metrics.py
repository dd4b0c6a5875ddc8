import asyncio
import re
from pathlib import Path

from fleetwatch.model.events import Event
from fleetwatch.model.machine import Action
from tests.web.client import editing

ROOT = Path(__file__).parents[2]


async def test_the_gauges_tell_how_the_fleet_stands(ask):
    metrics = await ask.metrics()
    assert metrics["machines", "tiles", "healthy"] == 37
    assert metrics["machines_owed_start", "tiles"] == 1
    assert metrics["machines_needs_attention", "tiles"] == 4
    assert metrics["machines_fit_for_work", "tiles"] == 38
    assert metrics["fleet_stale", "tiles"] == 0
    assert metrics["job_state", "tiles", "llm", "waiting"] == 1
    assert metrics["process_resident_memory_bytes",] > 0


async def test_the_series_are_fixed_and_count_from_zero(ask, morning):
    before = await ask.metrics()
    assert before["events_total", "machine.evicted", "tiles"] == 0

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


async def test_every_metric_is_documented_and_passes_promtool(ask, promtool):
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

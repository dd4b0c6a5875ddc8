"""The demo's stories as a person runs them, and the judges of those stories."""

import asyncio
import os
import re
import signal
import sys
from pathlib import Path

import aiohttp
import pytest

from fleetwatch.cli import completion
from fleetwatch.cli.commands import app
from fleetwatch.cli.demo import demo as demo_command
from fleetwatch.cli.output import say
from fleetwatch.config.lab_choices import Scenario
from fleetwatch.lab import LabError
from fleetwatch.lab.demo import scenarios
from fleetwatch.lab.demo.harness import Harness
from fleetwatch.lab.demo.scenarios import LostHeadDemo, LostNodeDemo, NightDemo, StragglerDemo
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(400)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """The demo's temporary folder is made here."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def processes_in(folder):
    """The daemon, the commands and the guests' processes all work inside the demo's folder."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            if os.readlink(process / "cwd").startswith(str(folder)):
                found.append(int(process.name))
        except OSError:
            continue
    return found


def said(process):
    return process._text["out"].decode(errors="replace")


async def leaves_nothing(scratch):
    assert list(scratch.iterdir()) == []
    await until(lambda: not processes_in(scratch), within=10)


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("lost-head", "From the loss to every rank running again"),
        ("lost-node --cloud ec2", "\ngpu-2 was evicted"),
        ("straggler --machines 5", "node[001-005] (5): exited 0"),
        ("batch", "20 nodes had run"),
    ],
    ids=["lost-head", "lost-node", "straggler", "batch"],
)
async def test_a_story_ends_well_and_leaves_nothing(fleetwatch, scratch, typed, shown):
    result = await fleetwatch("demo", *typed.split())
    assert result.code == 0, result.out + result.err
    assert result.err == ""
    assert shown in result.out
    await leaves_nothing(scratch)


async def test_ctrl_c_in_the_middle_of_a_job_leaves_nothing(fleetwatch, scratch):
    playing = await fleetwatch.start("demo", "lost-head")
    await playing.says("gpu-1 is evicted")
    assert len(processes_in(scratch)) > 1
    result = await playing.end(signal.SIGINT)
    assert result.code == 1, result.out + result.err
    assert result.err == ""
    assert result.out.split()[-1] == "Interrupted."
    await leaves_nothing(scratch)


async def test_a_daemon_that_dies_fails_the_story(fleetwatch, scratch):
    playing = await fleetwatch.start("demo", "batch")
    (daemon,) = await until(lambda: processes_in(scratch), within=60)
    os.kill(daemon, signal.SIGKILL)
    result = await playing.end()
    assert result.code == 1
    assert "The daemon ended with status -9." in result.out
    await leaves_nothing(scratch)


@pytest.mark.slow
async def test_the_page_shows_the_story_and_then_more_until_ctrl_c(fleetwatch, scratch):
    playing = await fleetwatch.start("demo", "straggler", "--machines", 3, "--web")
    await playing.says(" to watch.")
    url = re.search(r"Open (http://127\.0\.0\.1:\d+/) to watch", said(playing))[1]

    async def shows_an_eviction():
        await asyncio.sleep(0.5)
        async with aiohttp.ClientSession() as http, http.get(f"{url}metrics") as answer:
            return re.search(r'event="machine.evicted".* [1-9]', await answer.text())

    await until(lambda: "The story ended well." in said(playing), within=240)
    await until(shows_an_eviction, within=120)
    result = await playing.end(signal.SIGINT)
    assert result.code == 0, result.out + result.err
    assert result.err == ""
    await leaves_nothing(scratch)


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ("lost_head", 'did you mean "lost-head"?'),
        ("night --machines 9", "only the straggler"),
        ("batch --cloud ec2", "leave out --cloud"),
    ],
)
async def test_bad_usage_is_refused(fleetwatch, typed, complaint):
    result = await fleetwatch("demo", *typed.split())
    assert result.code == 2, result.out + result.err
    assert result.out == ""
    assert complaint in result.err


def test_batch_names_the_extra_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "azure.batch", None)
    with pytest.raises(LabError, match=r"pip install 'fleetwatch\[batch\]'"):
        scenarios.require_batch_support("azure")


def test_every_scenario_is_in_the_help_the_completion_and_the_recipes():
    recipes = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    assert completion.candidates(app, ["demo", ""]) == sorted(Scenario)
    for name in Scenario:
        assert re.search(rf"^ *{name}  +\w", demo_command.__doc__, re.MULTILINE)
        assert f"fleetwatch demo {name}" in recipes


def refuted(demo):
    return " | ".join(claim for claim, holds in demo.claims().items() if not holds)


@pytest.fixture
def stage(lab, tmp_path):
    return Harness(tmp_path, lab, "azure", web=False, say=say)


@pytest.mark.parametrize(
    "kind", [NightDemo, LostHeadDemo, LostNodeDemo, StragglerDemo, scenarios.BatchDemo]
)
async def test_no_story_ends_well_if_fleetwatch_does_nothing(stage, kind):
    demo = kind(stage, 3) if kind is StragglerDemo else kind(stage)
    if kind is StragglerDemo:
        await demo.set_up()
        assert not any(demo.claims().values())
    elif kind in (LostHeadDemo, LostNodeDemo):
        await demo.set_up("", "job")
    assert not demo.conclude(None)


async def test_the_judge_of_a_failover_sees_each_thing_that_can_go_wrong(stage):
    demo = LostHeadDemo(stage)
    await demo.set_up("", "llm")
    demo.victim, demo.undisturbed = "gpu-1", "42"
    journal = "1 0 gpu-1 7\n1 1 gpu-2 7\n2 0 gpu-4 5\n2 1 gpu-2 5\n2 2 gpu-3 5\n"

    def judged(journal, result="42"):
        (demo.shared / "journal").write_text(journal)
        (demo.shared / "result").write_text(result)
        return refuted(demo)

    assert judged(journal) == ""
    assert "undisturbed" in judged(journal, result="41")
    assert "never ran together" in judged(journal + "1 1 gpu-2 8\n")
    assert "checkpoint" in judged(journal.replace(" 5", " 0"))
    assert "new head" in judged(journal.replace("gpu-4", "gpu-1"))
    assert "on 3 machines" in judged(journal.replace("gpu-4", "gpu-2"))


async def test_an_answer_that_blames_the_wrong_node_is_refuted(stage):
    node, task = LostNodeDemo(stage), scenarios.BatchDemo(stage)
    await node.set_up("", "solver")
    for demo, what in ((node, "evicted"), (task, "reimaged")):
        demo.victim, demo.answer = "gpu-2", f"gpu-3 was {what}"
        assert "`why` names" in refuted(demo)
        demo.answer = f"gpu-2 was {what}"
        assert "`why` names" not in refuted(demo)


async def test_the_demo_heals_its_fleet(fleetwatch):
    result = await fleetwatch("demo")
    assert result.code == 0, result.out + result.err
    assert result.err == ""
    assert "43 of 43 machines run on a good card" in result.out

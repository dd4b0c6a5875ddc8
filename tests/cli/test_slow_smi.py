"""An nvidia-smi that outlasts a probe, through the real commands."""

import signal

import pytest

from tests.support.processes import processes_with
from tests.support.waiting import until


@pytest.fixture
async def slow(lab, fleetwatch):
    await lab.add("a")
    lab.set_work("a")
    lab.timings.smi = 4
    config = lab.config(mode="observe")
    fleetwatch.configure(config.replace("[ssh]\n", '[ssh]\nprobe_timeout = "3s"\n'))


@pytest.mark.usefixtures("slow")
async def test_each_sweep_waits_for_a_verdict_of_its_own(lab, fleetwatch):
    assert (await fleetwatch("sweep", "--json")).machines["a"]["verdict"] == "healthy"
    # A run that is still going would seem to have hung for all the hours that the uptime jumps.
    await until(lambda: not processes_with(f"FLEETWATCH_SYSROOT={lab.sysroot('a')}"))
    lab.set_uptime("a", 3 * 3600)
    lab.break_gpu("a")
    assert (await fleetwatch("sweep", "--json")).machines["a"]["verdict"] == "move"


@pytest.mark.usefixtures("slow")
async def test_the_daemons_verdict_holds_from_one_run_to_the_next(lab, fleetwatch):
    def verdicts():
        return [
            event["verdict"] for event in fleetwatch.events if event["event"] == "machine.verdict"
        ]

    def saved_at():
        return {file.stat().st_mtime for file in lab.sysroot("a").glob("tmp/*/report")}

    daemon = await fleetwatch.daemon()
    await until(lambda: "healthy" in verdicts())
    first = saved_at()
    await until(lambda: saved_at() != first)
    lab.break_gpu("a")
    await until(lambda: "move" in verdicts())
    await daemon.end(signal.SIGTERM)
    assert verdicts()[verdicts().index("healthy") :] == ["healthy", "move"]

"""Real runs of pytest are killed, and leave nothing behind."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs.processes import is_alive
from tests.support.waiting import until

pytestmark = pytest.mark.slow

STUCK = Path(__file__).with_name("stuck.py")


@pytest.fixture
def stuck_run(tmp_path):
    """Starts pytest on one test of stuck.py. Returns the process and that test's report."""
    path, runs = tmp_path / "report", []

    async def start(test, *options):
        command = ["setpriv", "--pdeathsig=KILL"]  # in case this run is killed too
        command += [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", f"{STUCK}::{test}"]
        run = subprocess.Popen(
            [*command, *options],
            env=os.environ | {"STUCK_REPORT": str(path)},
            process_group=0,
        )
        runs.append(run)
        await until(lambda: run.poll() is not None or path.exists(), within=180)
        return run, json.loads(path.read_text())

    yield start
    for run in runs:
        run.kill()
        run.wait()


async def leaves_nothing(report):
    await until(lambda: not Path(report["folder"]).parent.exists(), within=60)
    await until(lambda: not any(is_alive(pid) for _, pid in report["processes"]))


@pytest.mark.usefixtures("sshd", "postgres")  # to skip where the stuck test would
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
async def test_a_killed_pytest_leaves_no_daemon_of_any_kind(stuck_run):
    run, report = await stuck_run("test_beside_every_kind_of_daemon")
    job, tripwire = "yes", "tail"
    started = {name for name, _ in report["processes"]}
    assert {Path(sys.executable).name, "sshd", "postgres", "chromium", job, tripwire} <= started
    run.kill()
    await leaves_nothing(report)


async def test_the_workers_go_with_a_killed_pytest(stuck_run):
    run, report = await stuck_run("test_beside_a_stubborn_daemon", "-n", "1")
    run.kill()
    await leaves_nothing(report)
    assert not is_alive(report["pid"])


async def test_a_killed_worker_leaves_nothing(stuck_run):
    _, report = await stuck_run("test_beside_a_stubborn_daemon", "-n1", "--max-worker-restart=0")
    os.kill(report["pid"], signal.SIGKILL)
    await leaves_nothing(report)


async def test_a_test_that_times_out_leaves_nothing(stuck_run):
    abruptly = ("--timeout=0.1", "--timeout-method=thread", "-o", "timeout_func_only=true")
    _, report = await stuck_run("test_beside_a_stubborn_daemon", *abruptly)
    await leaves_nothing(report)


async def test_a_killed_process_group_takes_its_own_daemons_and_no_others(stuck_run):
    run, report = await stuck_run("test_beside_a_stubborn_daemon")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        os.killpg(run.pid, signal.SIGKILL)
        await leaves_nothing(report)
        assert bystander.poll() is None

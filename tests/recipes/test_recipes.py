import re
import shlex
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

RECIPES = Path(__file__).parents[2] / "recipes"
UNIT = RECIPES / "worker.service"

needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="install systemd")


@needs_systemd
def test_systemd_has_no_complaint_of_the_worker():
    result = subprocess.run(["systemd-analyze", "verify", UNIT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "worker" not in result.stdout + result.stderr  # a misspelt key only warns


@needs_systemd
async def test_the_worker_starts_only_on_a_boot_that_was_found_fit(lab, fleetwatch):
    await lab.add("a", bad=True)
    lab.land_on_bad_host("a")
    root = lab.sysroot("a")
    (condition,) = re.findall(r"^Condition.*", UNIT.read_text(), re.MULTILINE)
    gate = condition.partition("=")[2]
    assert f"{{WORKER_GATE:-{gate}}}" in (RECIPES / "worker-gate").read_text()

    # The scratch disk stands in for /run, and systemd itself judges the unit's condition.
    condition, gate = (line.replace("/run", f"{root}/mnt") for line in (condition, gate))
    systemctl, journal = root / "bin/systemctl", root / "journal"
    systemctl.write_text(
        '#!/bin/sh\n[ "$2" = worker.service ] || exit 0\n'
        f"systemd-analyze condition '{condition}' >/dev/null 2>&1 && is=open || is=shut\n"
        f'echo "$1 $is" >> {journal}\n'
    )
    subprocess.run([systemctl, "start", "worker.service"], check=True)  # as a boot does
    script = f"WORKER_GATE={gate} {shlex.quote(str(RECIPES / 'worker-gate'))}"
    fleetwatch.configure(lab.config(drain=f"{script} close", ready=f"{script} open"))
    assert (await fleetwatch("sweep")).code == 0
    assert journal.read_text().splitlines() == ["start shut", *["stop shut"] * 2, "start open"]


@pytest.mark.parametrize(
    ("mode", "requeued"),
    [("observe", []), ("restart", []), ("ask", ["lost"]), ("repair", ["lost"])],
)
async def test_only_a_bad_workers_running_jobs_are_requeued(lab, fleetwatch, mode, requeued):
    await lab.add("bad")
    await lab.add("good")
    await lab.add("waits", bad=True)
    lab.break_gpu("bad")
    lab.set_work("waits", utilization=90)
    hook = shlex.join([sys.executable, str(RECIPES / "requeue.py"), "queue.db"])
    wanted = ["machine.*", "action.succeeded", "hook.succeeded"]
    fleetwatch.configure(lab.config(mode, drain="true", on_event=hook, on_event_for=wanted))
    now = time.time()
    jobs = [
        ("lost", "running", "bad", now),
        ("finished", "done", "bad", now),
        ("claimed after its repair", "running", "bad", now + 3600),
        ("another's", "running", "good", now),
        ("survives its machine's fault", "running", "waits", now),
    ]
    with closing(sqlite3.connect(fleetwatch.folder / "queue.db", isolation_level=None)) as db:
        db.execute("CREATE TABLE jobs (name, state, worker, claimed_at)")
        db.executemany("INSERT INTO jobs VALUES (?, ?, ?, ?)", jobs)
        await fleetwatch("sweep")
        assert [
            name for (name,) in db.execute("SELECT name FROM jobs WHERE state = 'queued'")
        ] == requeued
    runs = [event for event in fleetwatch.events if event.get("hook") == "on_event"]
    assert {run["event"] for run in runs} == {"hook.succeeded"}
    assert ("requeued 1" in [run["evidence"]["output"] for run in runs]) == bool(requeued)

"""The event log keeps every event once, through a full disk, logrotate and pruning."""

import fcntl
import json
import resource
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import datetime

import pytest

from tests.support.waiting import until


def seqs(*files):
    return [json.loads(line)["seq"] for file in files for line in file.read_text().splitlines()]


def has_no_gap(numbers):
    return numbers == list(range(1, len(numbers) + 1))


async def wait_for_listings(lab, number):
    def listings():
        return sum(call.name == "list" for call in lab.calls)

    goal = listings() + number
    await until(lambda: listings() >= goal)


async def test_nothing_is_done_while_nothing_can_be_stored(lab, fleetwatch):
    vm = await lab.add("a")
    fleetwatch.configure(lab.config())
    daemon = await fleetwatch.daemon()
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (0, most))  # every write to a file fails
    lab.break_gpu("a")
    await daemon.says("Check that the disk has room")
    await wait_for_listings(lab, 3)
    assert lab.actions == []

    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (most, most))
    await fleetwatch.logs("repair.succeeded")
    result = await daemon.end(signal.SIGTERM)
    assert result.code == 0, result.out + result.err
    assert vm.healthy
    assert len(result.err.splitlines()) == 1
    assert has_no_gap(seqs(fleetwatch.state / "events.jsonl"))


async def test_logrotate_loses_and_repeats_nothing(lab, fleetwatch, tmp_path):
    if not shutil.which("logrotate"):
        pytest.skip("no logrotate; install it")
    await lab.add("a")
    fleetwatch.configure(lab.config())
    await fleetwatch.daemon()
    log, rules = fleetwatch.state / "events.jsonl", tmp_path / "rules"
    rules.touch(0o600)
    for how in ("nocreate", "create", "copytruncate", None):
        await lab.reboot("a")
        await fleetwatch.logs("machine.rebooted")
        if how:
            rules.write_text(f"{log} {{\nrotate 9\n{how}\n}}\n")
            subprocess.run(["logrotate", "-f", "-s", tmp_path / "status", rules], check=True)
    files = sorted(fleetwatch.state.glob("events.jsonl*"), reverse=True)
    assert len(files) == 4
    assert has_no_gap(seqs(*files))


async def test_old_history_is_pruned_and_the_numbering_goes_on(lab, fleetwatch):
    await lab.add("a", bad=True)
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    last = fleetwatch.events[-1]
    await until(lambda: time.time() > datetime.fromisoformat(last["ts"]).timestamp() + 1)
    fleetwatch.configure('keep_history = "1s"\n' + lab.config())
    await fleetwatch("sweep")
    await fleetwatch("hold", "a")
    with closing(sqlite3.connect(fleetwatch.state / "state.db")) as db:
        assert db.execute("SELECT event FROM events").fetchall() == [("hold.placed",)]
    assert seqs(fleetwatch.state / "events.jsonl") == [last["seq"] + 1]
    assert seqs(fleetwatch.state / "events.jsonl.old")[-1] == last["seq"]


async def test_an_unwritable_event_log_does_not_stop_a_repair(lab, fleetwatch):
    vm = await lab.add("a", bad=True)
    fleetwatch.configure(lab.config())
    (fleetwatch.state / "events.jsonl").mkdir(parents=True)
    result = await fleetwatch("sweep")
    assert result.code == 3, result.out + result.err
    assert vm.healthy
    assert "cannot write the event log" in result.err

    (fleetwatch.state / "events.jsonl").rmdir()
    assert (await fleetwatch("sweep")).code == 0
    assert fleetwatch.events[-1]["event"] == "repair.succeeded"


async def test_a_locked_event_log_does_not_fail_a_command_that_worked(lab, fleetwatch):
    await lab.add("a")
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    with (fleetwatch.state / "events.jsonl").open("a") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        result = await fleetwatch("down", "a", "--json")
    assert (result.code, json.loads(result.out)["exit_code"]) == (0, 0)
    assert "another process keeps it locked" in result.err
    await fleetwatch("sweep")
    assert fleetwatch.events[-1]["event"] == "order.done"

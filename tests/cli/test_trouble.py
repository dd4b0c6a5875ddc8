"""The controller in trouble: its disk, its database, its log and its clock."""

import asyncio
import json
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import time
from contextlib import closing
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.waiting import until


def seqs(*files):
    return [json.loads(line)["seq"] for file in files for line in file.read_text().splitlines()]


def has_no_gap(numbers):
    return numbers == list(range(1, len(numbers) + 1))


async def rounds(lab, number):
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
    await rounds(lab, 3)
    assert lab.actions == []

    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (most, most))
    await fleetwatch.logs("repair.succeeded")
    result = await daemon.end(signal.SIGTERM)
    assert (result.code, vm.healthy, len(result.err.splitlines())) == (0, True, 1)
    assert has_no_gap(seqs(fleetwatch.state / "events.jsonl"))


async def test_a_damaged_database_is_refused_and_left_as_it_is(lab, fleetwatch):
    await lab.add("a", bad=True)
    fleetwatch.configure(lab.config("observe"))
    await fleetwatch("sweep")
    file = fleetwatch.state / "state.db"
    with closing(sqlite3.connect(file)) as db:
        (size,) = db.execute("PRAGMA page_size").fetchone()
        query = "SELECT rootpage FROM sqlite_master WHERE name = 'bad_cards'"
        (page,) = db.execute(query).fetchone()
    with file.open("r+b") as damaged:
        damaged.seek((page - 1) * size)
        damaged.write(b"junk" * (size // 4))
    before = {each: each.read_bytes() for each in fleetwatch.state.iterdir()}

    fleetwatch.configure(lab.config("repair"))
    commands = (["sweep"], ["run"], ["down", "a"])
    for result in await asyncio.gather(*(fleetwatch(*each) for each in commands)):
        assert result.code == 3
        assert "Nothing was deleted. Restore state.db from a backup" in result.err
    assert lab.actions == []
    assert {each: each.read_bytes() for each in before} == before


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


async def test_a_clock_that_jumps_refills_no_budget_and_ends_no_hold(lab, fleetwatch, monkeypatch):
    library = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)
    if library is None:
        pytest.skip("no libfaketime; install it")
    await lab.add("lemon", "ec2", bad=True)
    await lab.add("held", "ec2")
    lab.land_on_bad_host("lemon", times=9)
    lab.timings.spot_request_lag = 0
    fleetwatch.configure(lab.config())
    await fleetwatch("sweep")
    await fleetwatch.logs("machine.parked")
    await fleetwatch("hold", "held", "--for", "1h")
    lab.break_gpu("held")
    before = list(lab.actions)

    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("FAKETIME", "+2d")
    monkeypatch.setenv("FAKETIME_DONT_FAKE_MONOTONIC", "1")
    result = await fleetwatch("sweep", "--json")
    assert datetime.fromisoformat(fleetwatch.events[-1]["ts"]).timestamp() > time.time() + 86400
    assert "holds it" in result.machines["held"]["note"]
    assert "parked" in result.machines["lemon"]["note"]
    assert lab.actions == before


async def test_no_credential_reaches_any_output_or_file(lab, fleetwatch):
    await lab.add("a", "azure", bad=True)
    await lab.add("e", "ec2", bad=True)
    secrets = [os.environ[name] for name in ("AZURE_CLIENT_SECRET", "AWS_SECRET_ACCESS_KEY")]
    webhook = "https://me:hush-1@hooks.invalid/T0/hush-2?sig=hush-3"
    lab.fail("deallocate", status=409, code="Conflict", message=f"You sent {secrets[0]}.")
    hooks = {
        "drain": f"echo posting to {webhook}; echo DB_PASSWORD=hush-4",
        "on_event": 'echo "$AZURE_CLIENT_SECRET $AWS_SECRET_ACCESS_KEY"; exit 1',
        "ready": f"cat {lab.ssh_key}",
    }
    queue = f'[fleet.queue]\ncounts = "failed"\nurl = "{lab.ec2_url}/hush-5?token=hush-6"\n'
    fleetwatch.configure(lab.config(**hooks) + queue)
    result = await fleetwatch("sweep", "--json")

    outputs = {
        each["hook"]: each["evidence"]["output"] for each in fleetwatch.events if "hook" in each
    }
    assert outputs == {
        "drain": "posting to https://***@hooks.invalid/*** DB_PASSWORD=***",
        "on_event": "*** ***",
        "ready": "***",
    }
    assert "its queue cannot be read" in result.out + result.err
    files = list(fleetwatch.state.iterdir())
    everything = (result.out + result.err).encode() + b"".join(map(Path.read_bytes, files))
    key = lab.ssh_key.read_text().splitlines()[3]
    assert [each for each in (*secrets, key, "hush-") if each.encode() in everything] == []
    assert fleetwatch.state.stat().st_mode & 0o077 == 0

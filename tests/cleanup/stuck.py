"""Tests that never end, for test_cleanup.py to run and kill. Each reports what it has started."""

import asyncio
import json
import os
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest
from playwright.async_api import async_playwright

from fleetwatch.lab.base import toml_table
from tests.support.processes import processes_with
from tests.support.waiting import until


def descendants(pid):
    """By (name, id)."""
    found = set()
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(OSError):
            for child in listing.read_text().split():
                name = Path(f"/proc/{child}/comm").read_text().strip()
                found |= {(name, child), *descendants(child)}
    return found


def report(processes):
    folder = tempfile.mkdtemp()
    draft = Path(folder, "draft")
    draft.write_text(json.dumps({"pid": os.getpid(), "folder": folder, "processes": [*processes]}))
    draft.replace(os.environ["STUCK_REPORT"])


@pytest.fixture
def stubborn_daemon():
    """It has no parent, no environment and a session of its own, and it ignores SIGTERM."""
    script = "trap '' TERM; env -i setsid sleep 600 >/dev/null 2>&1 & echo $!"
    report([("sleep", subprocess.check_output(script, shell=True, text=True).strip())])


async def test_beside_a_stubborn_daemon(stubborn_daemon):
    await asyncio.Event().wait()


async def test_beside_every_kind_of_daemon(lab, fleetwatch, sshd, postgres):
    def on_guest():
        return set(processes_with(f"FLEETWATCH_SYSROOT={lab.sysroot('a')}"))

    await lab.add("a", "ec2")
    job = toml_table("[[job]]", {"name": "llm", "fleet": "train", "command": "exec yes 1<>pipe"})
    os.mkfifo(lab.sysroot("a") / "home/pipe")
    fleetwatch.configure(lab.config(interval="30s") + job)
    await fleetwatch.daemon()
    await until(lambda: {"yes", "tail"} <= {name for name, _ in on_guest()}, within=60)
    async with async_playwright() as playwright:
        offline = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND"]
        await playwright.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        report(descendants(os.getpid()) | on_guest())
        await asyncio.Event().wait()

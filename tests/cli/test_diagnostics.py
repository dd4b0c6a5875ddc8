"""What a real daemon's diagnostics look like, in a pipe and in the journal."""

import asyncio
import os
import re
import signal
import sys
from contextlib import asynccontextmanager

import pytest

from tests.cli.helpers import STATIC_FLEET
from tests.support.waiting import until

BROKEN_LIBRARY = r"""
import asyncio
import logging


async def sock_connect(*arguments):
    logging.getLogger("library").warning("a trifle")
    logging.getLogger("library").error("refused password=%s \x1b[2J", "hunter2hunter2")
    raise ZeroDivisionError("in the library")


asyncio.SelectorEventLoop.sock_connect = sock_connect
"""
BUG = "fleet rack: a bug in fleetwatch: ZeroDivisionError('in the library')"


@pytest.fixture
def broken_library(fleetwatch, monkeypatch):
    (fleetwatch.folder / "sitecustomize.py").write_text(BROKEN_LIBRARY)
    monkeypatch.setenv("PYTHONPATH", str(fleetwatch.folder), prepend=os.pathsep)


@asynccontextmanager
async def under_journald(fleetwatch, *arguments):
    """Both streams go to the file that JOURNAL_STREAM names. Gives the process, and its lines."""
    path = fleetwatch.folder / "journal"
    with path.open("w") as journal:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "fleetwatch", *arguments),
            cwd=fleetwatch.folder,
            env=os.environ | {"JOURNAL_STREAM": f"{path.stat().st_dev}:{path.stat().st_ino}"},
            stdout=journal,
            stderr=journal,
        )
    try:
        yield process, lambda: path.read_text().splitlines()
    finally:
        if process.returncode is None:
            process.kill()
        await process.wait()


async def test_the_journal_gets_priorities_and_names_and_no_time(fleetwatch, broken_library):
    fleetwatch.configure(STATIC_FLEET)
    async with under_journald(fleetwatch, "run") as (daemon, lines):
        await until(lambda: any("First round done" in line for line in lines()), within=60)
        daemon.send_signal(signal.SIGTERM)
        await daemon.wait()
    assert lines()[0].startswith("<6>Version ")
    assert f"<3>{BUG} [fleet=rack machine=127.0.0.1:1]" in lines()
    assert "<3>Traceback (most recent call last):" in lines()
    assert lines()[-1] == "<6>Stopped."
    assert [line for line in lines() if not re.match(r"<[36]>(?!\d\d:\d\d:\d\dZ)", line)] == []


async def test_a_library_s_error_reaches_the_journal_as_safe_text(fleetwatch, broken_library):
    fleetwatch.configure(STATIC_FLEET)
    async with under_journald(fleetwatch, "sweep") as (sweep, lines):
        await sweep.wait()
    of_the_library = {line for line in lines() if "library: " in line}
    assert of_the_library == {"<3>library: refused password=*** ?[2J"}


async def test_a_bad_config_is_an_error_in_the_journal(fleetwatch):
    fleetwatch.configure(STATIC_FLEET + 'mode = "repiar"\n')
    async with under_journald(fleetwatch, "run") as (daemon, lines):
        assert await daemon.wait() == 2
    assert 'did you mean "repair"' in lines()[-1]
    assert {line[:3] for line in lines()} == {"<3>"}


async def test_a_pipe_is_not_the_journal_that_it_inherited(fleetwatch, broken_library, monkeypatch):
    monkeypatch.setenv("JOURNAL_STREAM", "1:1")
    fleetwatch.configure(STATIC_FLEET)
    result = await (await fleetwatch.daemon()).end(signal.SIGTERM)
    assert re.match(r"\d\d:\d\d:\d\dZ  Version ", result.out)
    assert result.err.startswith(f"fleetwatch: {BUG} [machine=127.0.0.1:1]\nTraceback ")
    assert "refused password" not in result.err

"""`status`, and `report` beside it: both only read what a sweep stored."""

import asyncio
import csv
import io
import json
import os
import pty
import signal
import subprocess
import sys
from dataclasses import replace

import pytest

from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.policy.status import MachineStatus
from fleetwatch.reports import terminal
from tests.cli.helpers import STATIC_FLEET, run_listing_imports
from tests.support.waiting import until


@pytest.fixture
async def swept(lab, fleetwatch):
    await lab.add("fine")
    await lab.add("worn", bad=True)
    fleetwatch.configure(lab.config(mode="observe", hourly_price=2.0))
    return await fleetwatch("sweep", "--json")


async def test_with_no_state_it_exits_3_and_makes_none(fleetwatch):
    fleetwatch.configure(STATIC_FLEET)
    result = await fleetwatch("status")
    assert result.code == 3, result.err
    assert not fleetwatch.state.exists()


async def test_status_tells_what_a_sweep_found_of_the_machines_named(fleetwatch, swept):
    status = await fleetwatch("status", "--json")
    assert status.code == status.json["exit_code"] == 1
    for name, machine in swept.machines.items():
        assert machine.items() <= status.machines[name].items()
    named = await fleetwatch("status", "fi*")
    assert named.code == 0, named.out + named.err
    assert "worn" not in named.out
    assert "Nothing is watching it now. The last to watch it was fleetwatch sweep" in named.out
    wrong = await fleetwatch("status", "wron")
    assert wrong.code == 2, wrong.out + wrong.err
    assert 'did you mean "worn"' in wrong.err


@pytest.mark.usefixtures("swept")
async def test_report_tells_what_a_sweep_found_in_each_format(fleetwatch):
    rows = list(csv.DictReader(io.StringIO((await fleetwatch("report", "--csv")).out)))
    assert [(row["name"], row["faults"]) for row in rows] == [
        ("", "1"),
        ("worn", "1"),
        ("fine", "0"),
    ]
    assert "28 uncorrectable" in (await fleetwatch("report", "tiles", "--since", "1h")).out
    assert (await fleetwatch("report", "--html", "r.html")).code == 0
    assert "<svg" in (fleetwatch.folder / "r.html").read_text()


async def test_a_report_that_cannot_be_written_exits_2(fleetwatch):
    fleetwatch.configure(STATIC_FLEET)
    await fleetwatch("sweep")
    assert (await fleetwatch("report", "--html", fleetwatch.config)).code == 2
    assert fleetwatch.config.read_text() == STATIC_FLEET

    to_a_full_disk = f"{sys.executable} -m fleetwatch report --json >/dev/full"
    lost = await asyncio.to_thread(
        subprocess.run, to_a_full_disk, shell=True, cwd=fleetwatch.folder, capture_output=True
    )
    assert lost.returncode == 2
    assert b"No space left" in lost.stderr


async def test_a_fleet_that_nobody_has_looked_at_is_loud_and_nothing_heavy_is_loaded(fleetwatch):
    fleetwatch.configure(STATIC_FLEET)
    await fleetwatch("sweep")
    fleetwatch.configure(STATIC_FLEET.replace("rack", "other"))
    result, loaded = run_listing_imports("status", cwd=fleetwatch.folder)
    assert result.returncode == 1
    assert result.stdout.startswith("STALE: fleet other: no fleetwatch has checked it yet")
    assert "fleetwatch.cli.status" in loaded
    assert not loaded & {"asyncssh", "boto3", "azure", "aiohttp", "fleetwatch.engine"}


async def test_watching_follows_a_change_in_a_pipe_and_on_a_terminal(fleetwatch):
    fleetwatch.configure(STATIC_FLEET)
    await fleetwatch("sweep")
    piped = await fleetwatch.start("status", "--watch", "--json")
    ours, theirs = pty.openpty()
    screen = bytearray()
    asyncio.get_running_loop().add_reader(ours, lambda: screen.extend(os.read(ours, 1 << 16)))
    live = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "fleetwatch", "status", "--watch"),
        cwd=fleetwatch.folder,
        stdout=theirs,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24"},
    )
    try:
        await piped.says("exit_code")
        await fleetwatch("hold", "rack", "--yes", "--reason", "new cables")
        await piped.says("new cables")
        await until(lambda: b"new cables" in screen, within=60)
    finally:
        live.send_signal(signal.SIGINT)
        code = await live.wait()
    await until(lambda: b"\x1b[?1049l" in screen)  # the terminal is given back
    asyncio.get_running_loop().remove_reader(ours)
    os.close(ours)
    os.close(theirs)
    result = await piped.end(signal.SIGINT)
    assert code == 0
    assert result.code == 0, result.out + result.err
    documents = map(json.loads, result.out.splitlines())
    assert [len(document["fleets"][0]["holds"]) for document in documents] == [0, 1]


def machine_status(name, trouble=""):
    record = MachineRecord("tiles", Machine(name, name, "azure", name, Power.RUNNING), findings=())
    if trouble:
        record = replace(record, findings=(Finding("gpu.lost", Verdict.MOVE, trouble),))
    return MachineStatus(record, bool(trouble), trouble)


def test_five_thousand_machines_fit_a_screen_and_none_goes_uncounted(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    machines = [machine_status(f"node{n}") for n in range(4000)]
    machines += [machine_status(f"worn{n}", f"GPU 0 has {n} errors") for n in range(999)]
    machines.append(machine_status(f"tvmps_{'0123456789abcdef' * 4}_d", "it fell off the bus"))
    text = terminal.machine_table(terminal.worst_first(machines))
    rows = [line for line in text.splitlines()[1:] if not line.startswith(" ")]
    assert [row.split("  ")[0] for row in rows] == [
        "tvmps_01234567...abcdef_d",
        "999 machines",
        "4,000 machines",
    ]
    assert "node[0-3999]" in text
    assert max(map(len, text.splitlines())) <= 80


def test_troubles_that_all_differ_are_folded_too():
    machines = [machine_status(f"vm{n}", "bad " + "x" * n) for n in range(300)]
    rows = terminal.machine_table(machines).splitlines()
    assert (len(rows), rows[-1].split("  ")[0]) == (42, "260 machines")


async def test_both_read_postgresql(fleetwatch, postgres_url):
    fleetwatch.configure(f'store = "{postgres_url}"\n{STATIC_FLEET}')
    await fleetwatch("sweep")
    status, report = await asyncio.gather(
        fleetwatch("status", "--json"), fleetwatch("report", "--json")
    )
    assert status.code == 1, status.out + status.err
    assert status.json["stale"] is False
    assert list(status.machines) == list(report.machines) != []

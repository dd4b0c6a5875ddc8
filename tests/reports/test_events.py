import asyncio
import csv
import io
import json
import os
import signal
import sys
from contextlib import closing

import pytest

from fleetwatch.model.events import Event
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.notify.event_log import EventLog
from fleetwatch.notify.messages import sentence
from fleetwatch.reports.times import seconds_of
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store

CONFIG = '[[fleet]]\nname = "rack"\ncloud = "static"\nhosts = ["127.0.0.1"]\n'
NOON = seconds_of("2026-07-01T11:00:00Z")
ODD = '=SUM(A1) "é",\n\x1b[2J'


@pytest.fixture
async def log(fleetwatch):
    fleetwatch.configure(CONFIG)
    with closing(Store(Sqlite.open(fleetwatch.state))) as store:
        lease = await store.acquire("rack", "test")

        async def write(minute, kind, name, *reasons):
            record = MachineRecord(
                "rack", Machine(f"id-{name}", name, "static", name, Power.RUNNING)
            )
            events = [Event(kind, "rack", name, f"id-{name}", reason=reason) for reason in reasons]
            await store.commit(lease, Moment(minute, NOON + 60 * minute), [record], events)
            await EventLog(fleetwatch.state / "events.jsonl", store).catch_up()

        await write(0, "machine.evicted", "gpu1", "spot")
        await write(1, "machine.rebooted", "gpu2", ODD)
        await write(2, "machine.teleported", "gpu1", "by a later release")
        yield write


async def test_it_prints_sentences_json_or_csv(fleetwatch, log):
    assert (await fleetwatch("events")).out.splitlines() == [
        "2026-07-01 12:00:00 BST  gpu1 is off: spot.",
        '2026-07-01 12:01:00 BST  gpu2 has rebooted: =SUM(A1) "é", ?[2J.',
        "2026-07-01 12:02:00 BST  gpu1 logged machine.teleported: by a later release.",
    ]
    logged = (fleetwatch.state / "events.jsonl").read_text()
    assert (await fleetwatch("events", "--json")).out == logged
    sheet = await fleetwatch("events", "--csv", "--kind", "rebooted", "--fleet", "rack")
    [row] = csv.DictReader(io.StringIO(sheet.out))
    assert (row["seq"], row["reason"]) == ("2", '\'=SUM(A1) "é",\n?[2J')


async def test_filters_choose_the_events(fleetwatch, log):
    for filters, numbers in (
        (["--since", "1 Jul 2026 12:01", "--until", "2026-07-01T11:01Z"], [2]),
        (["--machine", "GPU1*", "--kind", "machine", "-n", "1"], [3]),
    ):
        lines = (await fleetwatch("events", "--json", *filters)).out.splitlines()
        assert [json.loads(line)["seq"] for line in lines] == numbers


async def test_a_mistyped_kind_gets_a_hint(fleetwatch, log):
    typo = await fleetwatch("events", "--kind", "evited")
    assert typo.code == 2
    assert 'did you mean "evicted"' in typo.err


async def test_following_misses_and_repeats_nothing(fleetwatch, log):
    follower = await fleetwatch.start(
        "events", "-f", "--json", "--since", "2026-01-01", "--machine", "gpu*"
    )
    for minute in range(3, 13):
        await log(minute, "machine.evicted", f"gpu{minute}", *["spot"] * 150)
        if minute == 8:
            await follower.says('"seq": 1,')
    await log(13, "machine.evicted", "cpu", "not wanted")
    await log(14, "machine.evicted", "gpu1", "the last")
    await follower.says("the last")
    result = await follower.end(signal.SIGINT)
    assert (result.code, result.err) == (0, "")
    assert [json.loads(line)["seq"] for line in result.out.splitlines()] == [*range(1, 1504), 1505]


@pytest.mark.parametrize("flags", [[], ["--follow", "-n", "0"]], ids=["once", "following"])
async def test_a_closed_pipe_is_quiet(fleetwatch, log, flags):
    reader, writer = os.pipe()
    os.close(reader)
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "fleetwatch", "events", *flags),
        cwd=fleetwatch.folder,
        stdout=writer,
        stderr=asyncio.subprocess.PIPE,
    )
    os.close(writer)
    assert (await process.communicate(), process.returncode) == ((None, b""), 0)


async def test_it_never_makes_a_store(fleetwatch):
    fleetwatch.configure(CONFIG)
    result = await fleetwatch("events")
    assert result.code == 3
    assert "there is no state" in result.err
    assert not fleetwatch.state.exists()


@pytest.mark.parametrize(
    ("cloud", "remedy", "said"),
    [
        ("static", "redeploy", "a was not fixed by the move: no."),
        ("azure", "redeploy", "a was not fixed by the redeploy: no."),
        ("azure", "down", "a could not be stopped: no."),
    ],
)
def test_a_failed_repair_is_named_as_its_user_knows_it(cloud, remedy, said):
    event = {"event": "repair.failed", "fleet": "tiles", "machine": "a", "reason": "no"}
    assert sentence(event | {"cloud": cloud, "remedy": remedy}) == said

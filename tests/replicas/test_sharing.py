"""Replicas that come and go in good order, with people and cron beside them."""

import asyncio
import json
import shlex
import signal

import aiohttp
import pytest

from fleetwatch.lab.base import toml_table
from tests.notify.endpoints import Receiver
from tests.replicas.cluster import STARTS, STOPS
from tests.support.postgres import free_port, query
from tests.support.waiting import until


@pytest.fixture
async def receiver():
    receiver = Receiver()
    await receiver.start()
    yield receiver
    await receiver.stop()


@pytest.mark.slow
async def test_from_one_sqlite_daemon_to_replicas_and_back_to_one(cluster, lab, receiver):
    channel = {"url": receiver.url("hook"), "gather": "200ms", "events": ["repair.succeeded"]}
    notify, listen = toml_table("[[notify]]", channel), f"127.0.0.1:{free_port()}"
    cluster.lease = "6s"  # nobody is killed, so nothing waits for it but a newcomer
    for name in ("one", "two", "three", "four"):
        await lab.add(f"{name}-0")

    # A state that began on SQLite is copied, with its hold and its host keys.
    first = cluster.host("a")
    shared = first.config.read_text()
    first.configure(cluster.fleets())
    assert (await first("sweep")).code == 0
    assert (await first("hold", "one-0")).code == 0
    first.configure(shared + notify)
    copied = await first("store", "copy", "--json")
    assert (copied.json["rows"]["machines"], copied.json["rows"]["host_keys"]) == (4, 4)

    # Two daemons share the fleets, and keep to the hold.
    second = cluster.host("b", lambda text: f'listen = "{listen}"\n{text}{notify}')
    daemons = await asyncio.gather(first.daemon(), second.daemon())
    await until(lambda: cluster.loads() == [2, 2], within=60)
    lab.break_gpu("one-0")
    await first.logs("action.blocked", code="hold")

    # Commands on other hosts work beside them.
    laptop = cluster.host("laptop", lambda text: f'state_dir = "/proc/none"\n{text}')
    cron = cluster.host("cron")
    dry, sweep, status = await asyncio.gather(
        laptop("sweep", "--dry-run", "--json"), cron("sweep"), laptop("status")
    )
    assert [status.out.count(f"process {daemon.pid} ") for daemon in daemons] == [2, 2]
    async with aiohttp.request("GET", f"http://{listen}/api/v1/workers/one-0") as answer:
        assert (await answer.json())["machine"]["verdict"] == "move"
    assert (dry.machines["one-0"]["verdict"], sweep.code) == ("move", 4)
    assert (await laptop("release", "one-0")).code == 0
    await first.logs("repair.succeeded", machine="one-0")

    # One daemon leaves, and the other takes all, with no event lost or told twice.
    assert (await daemons[0].end(signal.SIGTERM)).code == 0
    still_named = (
        "SELECT 1 FROM replicas WHERE offer LIKE %s AND expires > extract(epoch FROM now())"
    )
    assert query(cluster.url, still_named, [f"%process {daemons[0].pid} %"]) == []
    await until(lambda: cluster.loads() == [4])
    told, why = await asyncio.gather(laptop("events", "--json"), laptop("why", "one-0"))
    assert [json.loads(line) for line in told.out.splitlines()][:5] == cluster.events()[:5]
    assert "deallocated" in why.out
    assert (await laptop("down", "two-0")).code == 0
    assert (cluster.calls(STOPS), cluster.calls(STARTS)) == ({"one-0": 1, "two-0": 1}, {"one-0": 1})
    await until(lambda: cluster.logs_are_whole("b"))
    await until(lambda: receiver.got("hook"))
    assert len({message["id"] for message in receiver.got("hook")}) == 1


@pytest.mark.slow
async def test_an_approval_from_another_host_outlasts_the_replica_that_asked(cluster, lab):
    cluster.keys = {"mode": "ask"}
    for name in ("one-0", "one-1"):
        await lab.add(name)
        lab.break_gpu(name)
    asker, laptop = await cluster.host("a").daemon(), cluster.host("laptop")

    async def request():
        return (await laptop("status", "--json")).machines.get("one-0", {}).get("awaits_approval")

    command = shlex.split((await until(request))["command"])
    assert command[-1] == str(laptop.config)
    await cluster.host("b").daemon()
    await asker.end(signal.SIGKILL)
    result = await laptop(*command[1:])
    assert (result.code, result.out.splitlines()[-1]) == (0, "Repaired 1 machine."), result
    assert (cluster.calls(STOPS), cluster.calls(STARTS)) == ({"one-0": 1}, {"one-0": 1})

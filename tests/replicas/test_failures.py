"""Real replicas, a real database and the lab, under the failures that replicas are for."""

import asyncio
import json
import os
import signal
from collections import Counter
from contextlib import suppress
from random import Random
from urllib.parse import urlsplit

from fleetwatch.lab.base import toml_table
from fleetwatch.lab.model import Power
from tests.jobs.processes import is_alive, pids
from tests.replicas.cluster import HOSTS, STARTS, STOPS, kill_at_random
from tests.support.waiting import until

WORKER = "echo {generation} >>generations; echo $$ >>pids; exec sleep 300"


async def test_a_holder_killed_between_stop_and_start_leaves_the_start_to_another(cluster, lab):
    await lab.add("tiles")
    await asyncio.gather(cluster.host("a").daemon(), cluster.host("b").daemon())
    killed = []

    def on_news(vm, news):
        if news == "is stopped":  # before any replica can have heard
            killed.extend(cluster.holders().values())
            for pid in killed:
                cluster.process(pid).send(signal.SIGKILL)

    lab.narrate(on_news)
    lab.break_gpu("tiles")
    await until(lambda: cluster.events("repair.succeeded"), within=90)

    assert len(killed) == 1
    assert lab.vms["tiles"].healthy
    assert cluster.calls(STOPS) == cluster.calls(STARTS) == {"tiles": 1}
    takeovers = [event["reason"] for event in cluster.events("fleet.taken_over")]
    assert any(f"from fleetwatch run, process {killed[0]} " in reason for reason in takeovers)
    assert len(cluster.records()["tiles"]["attempts"]) == 1


class DelayingProxy:
    """Stands between one replica and EC2. A call that changes a machine waits for `let_go`."""

    def __init__(self, lab):
        self._port, self.held = urlsplit(lab.ec2_url).port, []

    async def relay(self, reader, writer):
        with suppress(OSError, EOFError, asyncio.CancelledError):
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(head.lower().partition(b"content-length:")[2].split()[0])
            request = head + await reader.readexactly(length)
            if b"Action=Describe" in request:
                writer.write(await self.deliver(request))
            else:
                self.held.append(request)
                await reader.read()
        writer.close()

    async def deliver(self, request):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(request.replace(b"\r\n\r\n", b"\r\nConnection: close\r\n\r\n", 1))
        answer = await reader.read()
        writer.close()
        return answer

    async def let_go(self, vm):
        await self.deliver(next(request for request in self.held if vm.id.encode() in request))


async def test_a_holder_that_wakes_begins_nothing_and_its_late_calls_do_no_harm(cluster, lab):
    soon, late, _ = [
        await lab.add(name, "ec2", spot=False) for name in ("soon", "late", "draining")
    ]
    home, proxy = lab.sysroot("draining") / "home", DelayingProxy(lab)
    (home / "slow").touch()
    cluster.keys["drain"] = "cd; touch began; while [ -e slow ]; do sleep 0.1; done"
    async with await asyncio.start_server(proxy.relay, "127.0.0.1", 0) as server:
        proxy_url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        sleeper = await cluster.host(
            "a", lambda text: text.replace(lab.ec2_url, proxy_url)
        ).daemon()
        for name in lab.vms:
            lab.break_gpu(name)
        await until(lambda: len(proxy.held) >= 2 and (home / "began").exists(), within=60)
        sleeper.send(signal.SIGSTOP)
        (home / "slow").unlink()  # so the end of its drain awaits it, and next would be a stop
        (home / "slower").touch()  # so it is still faulty, and the stop still has its grounds

        successor = await cluster.host(
            "b", lambda text: text.replace("-e slow", "-e slower")
        ).start("run")
        await until(lambda: [*cluster.holders().values()] == [successor.pid] * 3, within=60)
        sent, since = len(proxy.held), len(cluster.events())
        sleeper.send(signal.SIGCONT)
        await sleeper.says("fleet draining: its lease has ended")
        assert (await sleeper.end(signal.SIGTERM)).code == 0
        # On a slow machine it may have lived long enough to be handed a fleet, in good order.
        anew = f"fleetwatch run, process {sleeper.pid} "
        was_given_one = any(event["reason"].startswith(anew) for event in cluster.events()[since:])
        assert len(proxy.held) == sent or was_given_one

        (home / "slower").unlink()
        await proxy.let_go(soon)
        await until(cluster.all_is_well, within=90)
        await proxy.let_go(late)  # after its repeat, and the whole repair
        assert late.power is not Power.RUNNING
        await until(cluster.all_is_well, within=60)
    assert cluster.calls(STOPS) == cluster.calls(STARTS) == {"soon": 1, "late": 2, "draining": 1}


async def test_a_database_that_restarts_in_mid_repair_loses_nothing(
    cluster, lab, postgres, tmp_path
):
    await lab.add("during")
    await lab.add("meanwhile")
    cluster.keys["on_event"] = f"cat >> {tmp_path}/told; cat {tmp_path}/a/fleetwatch.toml"
    cluster.keys["on_event_for"] = ["action.started"]
    first = await cluster.host("a").daemon()

    def on_news(vm, news):
        if (vm.name, news) == ("during", "is stopped"):
            postgres.stop(crash=True)

    lab.narrate(on_news)
    lab.break_gpu("during")
    await first.says("Nothing is acted on until it is back")
    lab.break_gpu("meanwhile")
    second = await cluster.host("b").start("run")
    await second.says("Waiting for it")
    await first.says("fleet during: its lease has ended")
    assert (await cluster.host("c")("sweep")).code == 3
    assert [(call.machine, call.name) for call in lab.actions] == [("during", "deallocate")]

    await asyncio.to_thread(postgres.start)
    await first.says("the database is back")
    await until(lambda: cluster.all_is_well() and cluster.loads() == [1, 1], within=90)

    assert cluster.calls(STOPS) == cluster.calls(STARTS) == {"during": 1, "meanwhile": 1}
    for name, times in (("action.started", 2), ("repair.succeeded", 1)):
        assert Counter(event["machine"] for event in cluster.events(name)) == dict.fromkeys(
            lab.vms, times
        )
    await until(
        lambda: len(cluster.events("hook.succeeded")) >= 4 and cluster.logs_are_whole("a", "b")
    )
    told = {json.loads(line)["seq"] for line in (tmp_path / "told").read_text().splitlines()}
    handed = sorted(event["evidence"]["for_seq"] for event in cluster.events("hook.succeeded"))
    assert sorted(told) == handed == [event["seq"] for event in cluster.events("action.started")]
    assert "hunter2" not in json.dumps(cluster.events())


async def test_random_kills_leave_no_machine_off(cluster, lab):
    for number in range(8):
        await lab.add(f"fleet{number}")
    spoiled, _ = await kill_at_random(cluster, 4, Random(0))
    await until(cluster.all_is_well, within=90)
    assert cluster.calls(STOPS) == dict.fromkeys(spoiled, 1)
    await until(lambda: cluster.logs_are_whole(*HOSTS))


async def test_the_next_holder_adopts_a_running_job_and_relaunches_it_when_it_fails(cluster, lab):
    await lab.add("train")
    job = toml_table("[[job]]", {"name": "llm", "fleet": "train", "command": WORKER, "size": 1})
    holder = await cluster.host("a", lambda text: text + job).daemon()
    (worker,) = await until(lambda: pids(lab, "train"), within=60)
    await holder.end(signal.SIGKILL)
    await cluster.host("b", lambda text: text + job).start("run")
    await until(lambda: cluster.events("fleet.taken_over"), within=60)
    assert pids(lab, "train") == [worker]
    assert is_alive(worker)

    os.kill(worker, signal.SIGKILL)
    await until(lambda: len(pids(lab, "train")) == 2, within=60)
    assert (lab.sysroot("train") / "home/generations").read_text().split() == ["1", "2"]

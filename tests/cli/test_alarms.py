"""When fleetwatch cannot watch or act, it says so wherever people look."""

import resource
import socket
from uuid import uuid4

import pytest

from tests.notify.endpoints import Receiver
from tests.support.postgres import free_port
from tests.support.waiting import until
from tests.web.client import Client


@pytest.fixture
async def heartbeat():
    receiver = Receiver()
    await receiver.start()
    yield receiver
    await receiver.stop()


@pytest.fixture
def systemd(monkeypatch):
    """Gives the latest status line."""
    name, lines = f"fleetwatch-{uuid4()}", [""]
    monkeypatch.setenv("NOTIFY_SOCKET", f"@{name}")
    monkeypatch.setenv("WATCHDOG_USEC", "1500000")

    def status():
        try:
            while True:
                lines.append(manager.recv(4096).decode().partition("STATUS=")[2] or lines[-1])
        except BlockingIOError:
            return lines[-1]

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{name}")
        manager.setblocking(False)
        yield status


async def test_a_full_disk_shows_everywhere_until_there_is_room(
    lab, fleetwatch, heartbeat, systemd
):
    await lab.add("a")
    port = free_port()
    top = f'listen = {port}\nheartbeat_url = "{heartbeat.url("beat")}"\n'
    fleetwatch.configure(top + lab.config())
    daemon, ask = await fleetwatch.daemon(), Client(f"http://127.0.0.1:{port}/")
    await until(lambda: heartbeat.got("beat"))
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (0, most))  # every write to a file fails

    hint = "Check that the disk has room"
    assert hint in (await ask.gets("healthz", 503)).json["reason"]
    pings = len(heartbeat.got("beat"))
    await until(lambda: hint in systemd())
    metrics = await ask.metrics()
    assert metrics["healthy",] == metrics["store_up",] == 0
    assert metrics["fleet_needs_attention", "tiles"] == 1
    assert hint in (await ask("api/v1/fleets")).json["daemon"]["failing"]
    await ask.gets("api/v1/workers/a", 503)
    status = await fleetwatch("status", "--json")
    assert status.code == 3
    assert [problem["code"] for problem in status.json["problems"]] == ["daemon"]
    assert status.machines["a"]["stale"]
    assert len(heartbeat.got("beat")) <= pings + 1

    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (most, most))
    await ask.gets("healthz", 200)
    await until(lambda: len(heartbeat.got("beat")) > pings + 1)
    await until(lambda: systemd() == "1 machine: 1 healthy")
    assert (await fleetwatch("status")).code == 0


@pytest.mark.parametrize("shared", [False, True])
async def test_an_event_log_that_cannot_be_written_is_shown_and_told(
    lab, fleetwatch, heartbeat, request, shared
):
    await lab.add("a")
    top = f'store = "{request.getfixturevalue("postgres_url")}"\n' if shared else ""
    top += f'event_log = "{fleetwatch.folder}"\n'
    channel = f'[[notify]]\nurl = "{heartbeat.url("hook")}"\npatience = "1ms"\ngather = "1ms"\n'
    fleetwatch.configure(top + lab.config() + channel)
    await fleetwatch.daemon()
    (message, *_) = await until(lambda: heartbeat.got("hook"))
    assert "cannot write the event log" in message["text"]

    async def is_shown():
        return "cannot write the event log" in (await fleetwatch("status")).out

    await until(is_shown)

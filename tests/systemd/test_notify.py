import asyncio
import os
import signal
import socket
import sys
from contextlib import suppress
from uuid import uuid4

import pytest

from fleetwatch.util import systemd


@pytest.fixture(params=["path", "abstract"])
def manager(request, monkeypatch, tmp_path):
    """systemd's end of NOTIFY_SOCKET."""
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    address = "notify" if request.param == "path" else f"@fleetwatch-{uuid4()}"
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
        sock.bind(address.replace("@", "\0"))
        sock.setblocking(False)
        yield sock


async def hear(manager, wanted):
    """Returns the lines that came before the wanted message."""
    heard = []
    async with asyncio.timeout(60):
        while True:
            message = (await asyncio.get_running_loop().sock_recv(manager, 4096)).decode()
            if wanted in message:
                return heard
            heard += message.splitlines()


async def test_the_daemon_tells_systemd_of_each_stage_of_its_life(lab, manager, tmp_path):
    await lab.add("a10-01")
    config = tmp_path / "fleetwatch.toml"
    config.write_text(lab.config())
    daemon = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "fleetwatch", "run", "--config", config),
        env=os.environ | {"WATCHDOG_USEC": "600000"},
    )
    try:
        assert await hear(manager, "READY=1") == []
        await hear(manager, "STATUS=1 machine: 1 healthy")
        for text in (lab.config(interval="5s"), "not TOML"):
            config.write_text(text)
            daemon.send_signal(signal.SIGHUP)
            await hear(manager, "RELOADING=1")
            await hear(manager, "READY=1")
            await hear(manager, "WATCHDOG=1")
        daemon.terminate()
        await hear(manager, "STOPPING=1")
        assert await daemon.wait() == 0
    finally:
        with suppress(ProcessLookupError):
            daemon.kill()
        await daemon.wait()


def test_a_manager_that_is_gone_or_not_reading_stops_nothing(manager):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as other, suppress(BlockingIOError):
        while True:
            other.sendto(b"", socket.MSG_DONTWAIT, manager.getsockname())
    systemd.notify("WATCHDOG=1")
    manager.close()
    systemd.notify("WATCHDOG=1")


def test_a_watchdog_meant_for_another_process_is_ignored(monkeypatch):
    monkeypatch.setenv("WATCHDOG_USEC", "1500000")
    monkeypatch.setenv("WATCHDOG_PID", str(os.getpid()))
    assert systemd.watchdog_seconds() == 1.5
    monkeypatch.setenv("WATCHDOG_PID", str(os.getppid()))
    assert systemd.watchdog_seconds() is None

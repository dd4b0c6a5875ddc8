import shutil
import socket
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from fleetwatch import app
from fleetwatch.config.settings import SshSettings
from fleetwatch.config.values import Endpoint
from fleetwatch.guest.prober import SshProber
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store
from tests.support.waiting import until


@pytest.fixture
def store():
    with closing(Store(Sqlite.in_memory())) as store:
        yield store


@pytest.fixture
async def client(store):
    client = SshClient(store)
    yield client
    await client.close()


@pytest.fixture
def probe(sshd, client, tmp_path):
    """Probes `sshd` through a real config file. Keywords are SSH settings; None removes one."""
    prober = SshProber(client)

    def probe(host=sshd.host, machine_id="m1", gpus=0, **ssh):
        prober.forget(machine_id)  # so that each call logs in
        config = tmp_path / "fleetwatch.toml"
        config.write_text(sshd.config(gpus=gpus, ssh=ssh))
        machine = Machine(machine_id, host, "static", host, Power.RUNNING, private_address=host)
        return prober.probe(MachineRecord("rack", machine), app.read_config(config).fleet[0])

    return probe


@pytest.fixture
def ssh_config():
    path = Path.home() / ".ssh" / "config"
    path.parent.mkdir()
    return path


@pytest.fixture
def listener():
    """It never speaks. The kernel queues whoever dials it."""
    with socket.create_server(("127.0.0.1", 0)) as sock:
        sock.setblocking(False)
        yield sock


@pytest.fixture
async def agent(sshd, monkeypatch, tmp_path):
    if not shutil.which("ssh-agent"):
        pytest.skip("no ssh-agent; install openssh-client")
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    monkeypatch.setenv("SSH_AUTH_SOCK", "agent")
    with subprocess.Popen(["ssh-agent", "-D", "-a", "agent"], stdout=subprocess.DEVNULL) as process:
        try:
            await until(lambda: subprocess.run(["ssh-add", "-q", sshd.key]).returncode == 0)
            yield
        finally:
            process.terminate()


@pytest.fixture
def run(sshd, client):
    """Runs a script on the pooled connection. Keywords are SSH settings."""

    def run(script, machine_id="m1", host=sshd.host, client=client, **ssh):
        settings = SshSettings(user=sshd.user, key=str(sshd.key), port=sshd.port, **ssh)
        return client.run(machine_id, Endpoint(host), settings, script)

    return run

from contextlib import closing
from pathlib import Path

import pytest

from fleetwatch import app
from fleetwatch.guest.prober import SshProber
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.record import Record
from fleetwatch.ssh.client import SshClient
from fleetwatch.store.sqlite import Database
from fleetwatch.store.store import Store


@pytest.fixture
def store():
    with closing(Store(Database.in_memory())) as store:
        yield store


@pytest.fixture
def probe(sshd, store, tmp_path):
    """Probes `sshd` through a real config file. Keywords are SSH settings; None removes one."""
    prober = SshProber(SshClient(store))

    def probe(host=sshd.host, machine_id="m1", gpus=0, **ssh):
        config = tmp_path / "fleetwatch.toml"
        config.write_text(sshd.config(gpus=gpus, ssh=ssh))
        machine = Machine(machine_id, host, "static", host, Power.RUNNING, private_address=host)
        return prober.probe(Record("rack", machine), app.read_config(config).fleet[0])

    return probe


@pytest.fixture
def ssh_config():
    path = Path.home() / ".ssh" / "config"
    path.parent.mkdir()
    return path

import json
import tomllib

import pytest

from fleetwatch import clouds
from fleetwatch.clouds.azure.fleet import AzureFleet
from fleetwatch.clouds.ec2.fleet import Ec2Fleet
from tests.clouds.helpers import SECRET, SUBSCRIPTION, Watched
from tests.clouds.replay import Replay


@pytest.fixture
async def watch():
    """Connects to a fleet's account, and closes it after the test."""
    opened = []

    def connect(fleet):
        opened.append(clouds.connect(fleet))
        return Watched(opened[-1], fleet)

    yield connect
    for cloud in opened:
        await cloud.close()


@pytest.fixture
def fleet(lab, watch):
    """Watches the lab's fleet in one cloud, with some of its settings changed."""

    def connect(cloud=None, **settings):
        tables = tomllib.loads(lab.config())["fleet"]
        [table] = [table for table in tables if cloud in (None, table["cloud"])]
        return watch(clouds.providers()[table["cloud"]].fleet_class(**table | settings))

    return connect


@pytest.fixture
async def replay(tmp_path):
    async with Replay(tmp_path) as server:
        yield server


@pytest.fixture
def aws_keys(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test-key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)


@pytest.fixture
def azure(replay, watch, monkeypatch):
    """Watches an Azure fleet on the replay server."""
    monkeypatch.setenv("AZURE_AUTHORITY_HOST", replay.url)
    monkeypatch.setenv("AZURE_TENANT_ID", "tenant")
    monkeypatch.setenv("AZURE_CLIENT_ID", "client")
    monkeypatch.setenv("AZURE_CLIENT_SECRET", SECRET)
    usual = {"cloud": "azure", "subscription": SUBSCRIPTION, **_on(replay)}
    return lambda **settings: watch(AzureFleet(**usual | settings))


@pytest.fixture
def ec2(replay, watch, aws_keys):
    """Watches an EC2 fleet on the replay server."""
    usual = {"cloud": "ec2", "region": "us-east-1", **_on(replay)}
    return lambda **settings: watch(Ec2Fleet(**usual | settings))


@pytest.fixture
def recorded(captures):
    def read(name):
        text = (captures / name).read_text()
        return json.loads(text) if name.endswith(".json") else text

    return read


def _on(replay):
    return {"name": "f", "all": True, "endpoint_url": replay.url, "ca_file": str(replay.ca_file)}

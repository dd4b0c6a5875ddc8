import shutil
import sys
from pathlib import Path

import pytest

from fleetwatch.clouds import load_config
from fleetwatch.web.server import serving
from tests.support.fake_world import HOUR
from tests.web.client import Client, with_a_job
from tests.web.night import night, play


@pytest.fixture(autouse=True)
def _no_token(monkeypatch):
    monkeypatch.delenv("FLEETWATCH_TOKEN", raising=False)


@pytest.fixture(scope="module")
def _night(tmp_path_factory):
    folder = tmp_path_factory.mktemp("night")
    play(folder, night, 4 * HOUR)
    return folder


@pytest.fixture
def morning(_night, tmp_path):
    """The config of the night's state, in a copy that a test may change."""
    return load_config(shutil.copytree(_night, tmp_path / "morning") / "fleetwatch.toml")


@pytest.fixture
def promtool():
    beside_python = str(Path(sys.executable).parent)  # where .ci/run puts it
    found = shutil.which("promtool") or shutil.which("promtool", path=beside_python)
    return found or pytest.skip("needs promtool, from Debian's package prometheus")


@pytest.fixture
async def ask(morning):
    async with serving(with_a_job(morning)) as server:
        yield Client(server.url)

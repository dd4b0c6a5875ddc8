from contextlib import ExitStack, closing

import pytest

from fleetwatch.config.settings import Config
from fleetwatch.store.opening import open_database
from fleetwatch.store.store import Store


@pytest.fixture
def settings(tmp_path):
    def make(url=None, lease="30s"):
        paths = {"state_dir": f"{tmp_path}/state", "event_log": f"{tmp_path}/events.jsonl"}
        return Config(store=url, lease=lease, fleet=(), **paths)

    return make


@pytest.fixture
async def database_at(settings):
    """Each database that this opens stands for a process. No URL means SQLite."""

    async def open_one(url=None, lease="30s"):
        database = await open_database(settings(url, lease), create=True, check=True)
        return stack.enter_context(closing(database))

    with ExitStack() as stack:
        yield open_one


@pytest.fixture
def store_at(database_at):
    async def open_one(url=None, lease="30s"):
        return Store(await database_at(url, lease))

    return open_one


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def store_url(request):
    """Runs a test on both databases. None means SQLite."""
    return request.getfixturevalue("postgres_url") if request.param == "postgres" else None

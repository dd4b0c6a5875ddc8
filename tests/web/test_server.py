import base64
import json
import time
import urllib.error
import urllib.request

import pytest

from fleetwatch.clouds import load_config
from fleetwatch.config.source import ConfigError
from fleetwatch.web.liveness import Liveness
from fleetwatch.web.server import serving
from tests.support.fake_world import FakeWorld
from tests.web.client import Client
from tests.web.night import CONFIG

TOKEN = "0123456789abcdef0123"
PATHS = ("", "static/page.js", "healthz", "metrics", "api/v1/machines", "api/v1/workers/a", "nope")


@pytest.fixture
def config(tmp_path):
    """It has no state yet."""
    (tmp_path / "fleetwatch.toml").write_text(CONFIG.format(interval="30s"))
    return load_config(tmp_path / "fleetwatch.toml")


async def test_without_a_token_only_a_loopback_name_is_served(config):
    async with serving(config) as server:
        ask = Client(server.url)
        for host in ("localhost", "LOCALHOST:8080", "127.0.0.1:1", "[::1]:9713"):
            assert (await ask("", Host=host)).status == 200, host
        for host in (
            "example.com",
            "localhost.example.com",
            "127.0.0.1.example.com",
            "a@localhost",
        ):
            assert {(await ask(path, Host=host)).status for path in PATHS} == {403}, host


async def test_a_refused_visitor_gets_a_page_and_a_program_gets_json(config, monkeypatch):
    monkeypatch.setenv("FLEETWATCH_TOKEN", TOKEN)
    async with serving(config) as server:
        ask = Client(server.url)
        page = await ask("", Accept="text/html,*/*")
        assert (page.status, page.headers["WWW-Authenticate"]) == (401, 'Basic realm="fleetwatch"')
        assert "<h1>This page needs a token</h1>" in page.text
        assert (await ask("")).json["code"] == "unauthorized"
        assert (await ask("api/v1/fleets", Accept="text/html")).json["code"] == "unauthorized"


async def test_it_only_reads_and_serves_only_its_own_files(config):
    async with serving(config) as server:
        ask = Client(server.url)
        for path in PATHS:
            assert "default-src 'none'" in (await ask(path)).headers["Content-Security-Policy"]
        assert (await ask("api/v1/machines", "POST")).status == 405
        assert (await ask("static/..%2Fserver.py")).status == 404


async def test_it_answers_before_there_is_a_store_and_makes_none(config):
    async with serving(config) as server:
        ask = Client(server.url)
        assert (await ask("healthz")).json == {"status": "waiting"}
        assert await ask.worker("a") == (503, None, "store")
        assert (await ask.metrics())["store_up",] == 0
        assert not config.state_dir.exists()


async def test_a_port_that_is_in_use_gets_a_hint(config):
    async with serving(config) as server:
        with pytest.raises(ConfigError, match="Stop the program that has that port"):
            async with serving(config.model_copy(update={"listen": server.url[7:-1]})):
                pass


async def test_with_a_token_everything_asks_for_it(config, monkeypatch, caplog):
    def basic(text):
        return f"Basic {base64.b64encode(text.encode()).decode()}"

    caplog.set_level("DEBUG")
    monkeypatch.setenv("FLEETWATCH_TOKEN", TOKEN)
    async with serving(config) as server:
        ask = Client(server.url)
        assert {(await ask(path)).status for path in PATHS} == {401}
        assert (await ask(f"?token={TOKEN}")).status == 401
        for wrong in (
            TOKEN,
            "Bearer ",
            f"Bearer {TOKEN}x",
            "Bearer é",
            "Basic é",
            basic(f"{TOKEN}:"),
        ):
            assert (await ask("", Authorization=wrong)).status == 401, wrong
        for right in (f"Bearer {TOKEN}", f"bearer {TOKEN}", basic(f"ann:{TOKEN}")):
            assert (await ask("", Authorization=right, Host="watch.example.com")).status == 200
    assert TOKEN not in caplog.text


async def test_health_fails_while_the_loop_is_blocked(config):
    def blocked_until_it_fails(url):
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            try:
                urllib.request.urlopen(url).close()
            except urllib.error.HTTPError as error:
                return error.code, json.load(error)["reason"]
            time.sleep(0.05)
        return None

    async with serving(config, Liveness(stuck_after=1)) as server:
        ask = Client(server.url)
        status, reason = blocked_until_it_fails(f"{server.url}healthz")
        assert status == 503
        assert "has not run for" in reason
        await ask.gets("healthz", 200)
        assert (await ask.metrics())["event_loop_lag_seconds_sum",] > 0.7


async def test_health_fails_when_a_lister_has_died(config):
    world = FakeWorld()
    async with serving(config) as server, world.running_engine() as engine:
        ask = Client(server.url)
        with server.watching(engine):
            assert (await ask.gets("healthz", 200)).json == {"status": "ok"}
            engine._tasks[-1].cancel()
            assert "has died" in (await ask.gets("healthz", 503)).json["reason"]
            assert (await ask.metrics())["healthy",] == 0
    world.store.close()

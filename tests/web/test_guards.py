import base64
import json
import time
import urllib.error
import urllib.request

import pytest

from fleetwatch.clouds import load_config
from fleetwatch.config.source import ConfigError
from fleetwatch.config.web import parse_listen, token_for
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


def test_a_port_alone_is_on_loopback_and_nonsense_is_refused():
    for typed in (9713, "9713", ":9713", " LocalHost:9713 ", "127.0.0.1:9713"):
        assert str(parse_listen(typed)) == "127.0.0.1:9713"
    assert str(parse_listen("[::1]:80")) == "[::1]:80"
    for typed in (
        True,
        "",
        "localhost",
        "127.0.0.1",
        "::1:80",
        "1.2.3:80",
        "a:65536",
        "a..b:1",
        -1,
    ):
        with pytest.raises(ValueError, match="host:port"):
            parse_listen(typed)


def test_any_address_but_loopback_needs_a_good_token(tmp_path, monkeypatch):
    assert token_for("127.0.0.2:1", None) is token_for("[::1]:1", None) is None
    for listen in ("0.0.0.0:1", "[::]:1", "localhost.example.com:1"):
        with pytest.raises(ConfigError, match="needs a token"):
            token_for(listen, None)
    monkeypatch.setenv("FLEETWATCH_TOKEN", f"{TOKEN}-env")
    assert token_for("0.0.0.0:1", None) == f"{TOKEN}-env"

    file = tmp_path / "token"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        file.write_bytes(f"{TOKEN}\r\n".encode(encoding))
        assert token_for("0.0.0.0:1", file) == TOKEN
    for text in ("", "hunter2", f"hunter2 {TOKEN}", f"hunter2\n{TOKEN}"):
        file.write_text(text)
        with pytest.raises(ConfigError, match="16 to 1,024") as refusal:
            token_for("127.0.0.1:1", file)
        assert "hunter2" not in str(refusal.value)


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
        for path in PATHS:
            assert "default-src 'none'" in (await ask(path)).headers["Content-Security-Policy"]
        assert (await ask("api/v1/machines", "POST")).status == 405
        assert (await ask("static/..%2Fsite.py")).status == 404

        assert (await ask("healthz")).json == {"status": "waiting"}
        assert await ask.worker("a") == (503, None, "store")
        assert (await ask.metrics())["store_up",] == 0
        assert not config.state_dir.exists()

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


async def test_health_fails_while_the_loop_is_blocked_and_when_a_lister_has_died(config):
    def blocked_until_it_fails(url):
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline:
            try:
                urllib.request.urlopen(url).close()
            except urllib.error.HTTPError as error:
                return error.code, json.load(error)["reason"]
            time.sleep(0.05)
        return None

    world = FakeWorld()
    async with serving(config, Liveness(stuck_after=1)) as server:
        ask = Client(server.url)
        status, reason = blocked_until_it_fails(f"{server.url}healthz")
        assert (status, "has not turned" in reason) == (503, True)
        await ask.gets("healthz", 200)
        assert (await ask.metrics())["event_loop_lag_seconds_sum",] > 0.7

        async with world.running_engine() as engine:
            with server.watching(engine):
                assert (await ask.gets("healthz", 200)).json == {"status": "ok"}
                engine._tasks[-1].cancel()
                assert "has died" in (await ask.gets("healthz", 503)).json["reason"]
                assert (await ask.metrics())["healthy",] == 0
    world.store.close()

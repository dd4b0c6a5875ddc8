import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.postgres import WRITTEN, free_port
from tests.support.waiting import until
from tests.web.client import Client

FIRST, SECOND = "first-0123456789abcdef", "second-0123456789abcdef"


async def test_the_daemon_serves_through_an_eviction_and_reloads(lab, fleetwatch):
    for name in ("a10-1", "a10-2"):
        await lab.add(name, "azure")
    fleets, port = lab.config(interval="1s"), free_port()
    fleetwatch.configure(f'listen = "0.0.0.0:{port}"\n{fleets}')
    refused = await fleetwatch("run")
    assert refused.code == 2
    assert "needs a token" in refused.err
    assert not fleetwatch.state.exists()

    token = fleetwatch.folder / "token"
    token.write_text(FIRST)
    fleetwatch.configure(f'listen = {port}\ntoken_file = "token"\n{fleets}')
    daemon = await fleetwatch.daemon()
    ask = Client(f"http://127.0.0.1:{port}/", FIRST)
    assert (await ask("healthz")).json == {"status": "ok"}
    await ask.gets("api/v1/workers/a10-1", 200)
    (fleet,) = (await ask("api/v1/fleets")).json["fleets"]
    assert fleet["live"]

    lab.capacity = False
    await lab.evict("a10-1")
    await fleetwatch.logs("machine.evicted")
    assert await ask.worker("a10-1") == (423, False, "not_running")

    token.write_text(SECOND)
    daemon.send(signal.SIGHUP)
    await ask.gets("healthz", 401)
    ask.token = SECOND
    assert (await ask.metrics())["events_total", "machine.evicted", fleet["name"]] == 1

    async def is_back():
        return (await ask("healthz")).json == {"status": "ok"}

    await until(is_back)
    fleetwatch.configure(fleets)
    daemon.send(signal.SIGHUP)
    await daemon.says("listen has changed")
    assert (await ask("healthz")).status == 200
    result = await daemon.end(signal.SIGTERM)
    assert result.code == 0
    assert ask.url in result.out
    assert not re.search(f"{FIRST}|{SECOND}|Traceback", result.out + result.err)


async def test_it_serves_while_the_database_is_away(lab, fleetwatch, postgres, postgres_url):
    await lab.add("a10-1", "azure")
    port = free_port()
    fleetwatch.configure(f'listen = {port}\nstore = "{postgres_url}"\n{lab.config(interval="1s")}')
    ask = Client(f"http://127.0.0.1:{port}/")
    postgres.stop()
    daemon = await fleetwatch.start("run")
    await daemon.says("Waiting for it")
    assert (await ask("healthz")).json == {"status": "waiting"}
    away = await ask("api/v1/fleets")
    assert away.status == 503
    assert away.json["code"] == "store"
    assert WRITTEN not in away.text

    postgres.start()
    await ask.gets("api/v1/workers/a10-1", 200)
    assert (await ask(f"api/v1/timeline?id={lab.vms['a10-1'].id}")).status == 200
    postgres.stop()
    assert await ask.worker("a10-1") == (503, None, "store")
    await ask.gets("api/v1/machines", 503)
    assert (await ask.metrics())["store_up",] == 0
    postgres.start()
    await ask.gets("api/v1/machines", 200)


@pytest.mark.slow
def test_the_daemon_imports_none_of_it_unasked():
    check = "import sys, fleetwatch.cli.run, fleetwatch.services.run; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", check], text=True).split()
    assert {"fleetwatch.web", "prometheus_client", "aiohttp.web"}.isdisjoint(modules)


def test_the_alert_rules_pass_promtool_and_each_has_a_test(promtool):
    folder = Path(__file__).parents[2] / "prometheus"
    for arguments in (["check", "rules", "alerts.yml"], ["test", "rules", "alerts.test.yml"]):
        done = subprocess.run([promtool, *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    alerts = set(re.findall(r"alert: (\w+)", (folder / "alerts.yml").read_text()))
    assert alerts == set(re.findall(r"alertname: (\w+)", (folder / "alerts.test.yml").read_text()))

"""One night in the lab, played through the real command. It leaves a little of everything stored.

A release plays it when it is recorded, so it uses only what the manual offers.
"""

import json
import signal
from contextlib import asynccontextmanager

from aiohttp import web

from tests.support.postgres import free_port
from tests.support.waiting import until

AZURE = ("evicted", "held", "moving", "ordered", "parked", "rebooted")
EC2 = ("head", "member", "spare")

CONFIG = """
interval = "2s"
listen = {port}
{store}

[ssh]
user = "{lab.ssh_user}"
key = "{lab.ssh_key}"
port = {lab.ssh_port}
allowed_networks = ["127.0.0.0/8"]

[[notify]]
name = "on-call"
url = "{webhook.url}"
events = ["attention.parked"]
patience = "100ms"
gather = "100ms"

[[fleet]]
name = "tiles"
cloud = "azure"
subscription = "{lab.subscription}"
resource_group = "{lab.resource_group}"
endpoint_url = "{lab.azure_url}"
ca_file = "{lab.ca_file}"
mode = "repair"
ecc = "strict"
hourly_price = 0.65
drain = "true"
ready = "true"

[[fleet]]
name = "train"
cloud = "ec2"
region = "{lab.region}"
endpoint_url = "{lab.ec2_url}"
tags = {{ role = "train" }}
mode = "repair"
size = 3
allow_replace = true
launch_template = "train"
queue = {{ counts = "in_flight", command = "echo head 1" }}

[[job]]
name = "llm"
fleet = "train"
size = 2
command = "echo $$ >pid; echo rank {{rank}}; while [ -e ~/pid ]; do sleep 1; done"
"""


class Webhook:
    """Keeps each message that it is sent, and refuses them all until it is told to accept."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/"
        self.messages = []
        self.accepts = False

    async def _receive(self, request):
        self.messages.append(await request.json())
        return web.Response(status=200 if self.accepts else 503)

    @asynccontextmanager
    async def served(self):
        runner = web.ServerRunner(web.Server(self._receive))
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", self.port).start()
            yield self
        finally:
            await runner.cleanup()


class Night:
    def __init__(self, lab, fleetwatch, webhook, store_url=None):
        self.lab, self.fleetwatch, self.webhook = lab, fleetwatch, webhook
        self.port, self.store_url = free_port(), store_url
        self.printed = {}  # by command
        self.configure(store_url)

    def configure(self, store_url):
        store = f'store = "{store_url}"\nlease = "1m"' if store_url else ""
        parts = {"lab": self.lab, "webhook": self.webhook, "port": self.port, "store": store}
        self.fleetwatch.configure(CONFIG.format(**parts))

    async def add_machines(self, off=()):
        for name in AZURE:
            await self.lab.add(name, "azure", running=name not in off)
        for name in EC2:
            await self.lab.add(name, "ec2", tags={"role": "train"}, one_time=name == "spare")
        self.lab.ec2.add_template("train")

    async def ask(self, command, *arguments):
        """Run it with --json, and keep what it prints."""
        result = await self.fleetwatch(*command.split(), "--json", *arguments)
        print(
            command, result.code, result.out[-500:], result.err
        )  # pytest shows it if the test fails
        lines = result.out.splitlines() if command == "events" else [result.out]
        self.printed.setdefault(command, []).extend(map(json.loads, lines))

    def job_pid(self, name):
        path = self.lab.sysroot(name) / "home/pid"
        return int(path.read_text() or 0) if path.exists() else 0

    async def play(self):
        """Returns with the daemon in the middle of a move."""
        await self.add_machines()
        self.daemon = await self.fleetwatch.daemon()
        await self._interrupt_machines()
        await self._lose_a_spare()
        await self._interrupt_the_job()
        await self._park()
        await self._hold_a_faulty_machine()
        await self._begin_a_move()

    async def kill(self):
        await self.daemon.end(signal.SIGKILL)

    async def _interrupt_machines(self):
        await self.lab.evict("evicted")
        await self.lab.platform_reboot("rebooted")
        await self.fleetwatch.logs("machine.explained", machine="rebooted")
        await self.fleetwatch.logs("hook.succeeded", machine="evicted", hook="ready")

    async def _lose_a_spare(self):
        await until(lambda: self.job_pid("head") and self.job_pid("member"), within=60)
        self.lab.ec2.sell_out()
        await self.lab.evict("spare")
        await self.fleetwatch.logs("action.failed", action="launch")

    async def _interrupt_the_job(self):
        before = {name: self.job_pid(name) for name in ("head", "member")}
        await self.lab.reboot("member")
        await until(
            lambda: all(self.job_pid(name) not in (0, pid) for name, pid in before.items()),
            within=120,
        )

    async def _park(self):
        self.lab.land_on_bad_host("parked", times=3)
        self.lab.break_gpu("parked")
        await until(lambda: self.webhook.messages, within=180)
        await self.fleetwatch.logs("action.succeeded", remedy="park")

    async def _hold_a_faulty_machine(self):
        await self.ask("hold", "held", "--for", "2h", "--reason", "profiling")
        self.lab.break_gpu("held")
        await self.fleetwatch.logs("action.blocked", machine="held", code="hold")

    async def _begin_a_move(self):
        vm = self.lab.vms["moving"]
        vm.stop_hangs = True
        self.lab.break_gpu("moving")
        await until(lambda: vm.power == "stopping", within=60)

"""The real command, in its own process."""

import asyncio
import json
import signal
from contextlib import suppress
from dataclasses import dataclass

import pytest

from tests.support import fork_server
from tests.support.waiting import until


@dataclass
class Result:
    """How a command ended, and what it printed."""

    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def machines(self):
        return {machine["name"]: machine for machine in self.json["machines"]}


class Process:
    """A command that is still running."""

    def __init__(self, process):
        self._process = process
        self.pid = process.pid
        self._text = {"out": b"", "err": b""}
        self._reading = asyncio.gather(
            self._read("out", process.stdout), self._read("err", process.stderr)
        )

    async def _read(self, name, stream):
        while chunk := await stream.read(1 << 16):
            self._text[name] += chunk

    @property
    def output(self):
        return self._text["out"].decode()

    async def says(self, words):
        """Wait until it has printed these words."""
        await until(lambda: words.encode() in self._text["out"] + self._text["err"], within=60)

    def send(self, number):
        with suppress(ProcessLookupError):
            self._process.send_signal(number)

    async def end(self, number=None):
        if number and self._process.returncode is None:
            self.send(number)
        await self._reading
        return Result(await self._process.wait(), *(text.decode() for text in self._text.values()))


class Fleetwatch:
    """Runs commands in one folder: `await fleetwatch("status")`, or `start` and go on."""

    def __init__(self, folder):
        self.folder = folder
        self.config = folder / "fleetwatch.toml"
        self.state = folder / "fleetwatch.state"
        self.processes = []

    def configure(self, text):
        self.config.write_text(text)

    @property
    def events(self):
        path = self.state / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    async def logs(self, name, **fields):
        """Wait for events of this kind with these fields, and return them."""
        wanted = {"event": name, **fields}.items()
        return await until(
            lambda: [event for event in self.events if wanted <= event.items()], within=60
        )

    async def start(self, *arguments, stdin=b""):
        process = await fork_server.start(list(map(str, arguments)), self.folder)
        process.stdin.write(stdin)
        process.stdin.close()
        self.processes.append(Process(process))
        return self.processes[-1]

    async def daemon(self):
        process = await self.start("run")
        await process.says("First round done")
        return process

    async def __call__(self, *arguments, stdin=b""):
        result = await (await self.start(*arguments, stdin=stdin)).end()
        assert "Traceback" not in result.err, result.err
        return result


@pytest.fixture
async def fleetwatch(tmp_path):
    command = Fleetwatch(tmp_path)
    yield command
    for process in command.processes:
        await process.end(signal.SIGKILL)

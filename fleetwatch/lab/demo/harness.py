"""What every demo has: a harness that runs real commands, and claims that judge the result."""

import asyncio
import os
import random
import shlex
import site
import sys
import textwrap
import time
from abc import ABC, abstractmethod
from asyncio.subprocess import DEVNULL, PIPE, STDOUT, Process
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol, TextIO

from fleetwatch.lab import Lab, Vm
from fleetwatch.lab.model import CloudName, LabError

_PAUSE = 8.0
_POLL = 0.05
_EXIT_GRACE = 10.0

_MACHINES_ON_THE_PAGE = 24
_BETWEEN_FAULTS = 12.0
_FAULTS_PER_MACHINE = 2  # with more, fleetwatch would rightly park machine after machine


class DemoFailed(Exception):
    """The demo cannot go on."""


def python_environment() -> dict[str, str]:
    """The variables that this interpreter needs to find its libraries when HOME is changed."""
    inherited = {key: os.environ[key] for key in ("PYTHONPATH",) if key in os.environ}
    return inherited | {"PYTHONUSERBASE": site.getuserbase()}


class Say(Protocol):
    """Prints a line, by default on standard output."""

    def __call__(self, text: str, /, stream: TextIO | None = None) -> None: ...


class Harness:
    """A demo's lab and folder, its fleetwatch processes, and its output."""

    def __init__(self, folder: Path, lab: Lab, cloud: CloudName, web: bool, say: Say) -> None:
        self.say = say
        self.folder, self.lab, self.cloud, self.web = folder, lab, cloud, web
        self.cloud_name = {"azure": "Azure", "ec2": "EC2"}[cloud]
        self.page: str | None = None
        self.relaying = True  # whether the daemon's lines are shown
        self._began = time.time()
        self._daemon: Process | None = None
        self._daemon_output: list[str] = []
        self._processes: list[Process] = []
        self._relays: list[asyncio.Task[None]] = []
        self._closing = False
        lab.narrate(lambda vm, news: self.tell("the lab", f"{vm.name} {news}."))

    def begin(self, introduction: str, config: str, excerpt: str = "") -> None:
        """Write the config, show the part of it that the demo is about, and start the clock."""
        listen = 'listen = "127.0.0.1:0"\n' if self.web else ""
        (self.folder / "fleetwatch.toml").write_text(listen + config, encoding="utf-8")
        self.say(f"{introduction}\n")
        if excerpt:
            self.say(f"From fleetwatch.toml:\n\n{textwrap.indent(excerpt.strip(), '    ')}\n")
        self._began = time.time()

    def tell(self, who: str, what: str) -> None:
        self.say(f"{time.time() - self._began:5.1f} s  {who:<10}  {what}")

    async def pause(self) -> None:
        """With --web, give the viewer time to look at the page."""
        if self.web:
            await asyncio.sleep(_PAUSE)

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            if self.daemon_status is not None:
                raise DemoFailed(f"The daemon ended with status {self.daemon_status}.")
            await asyncio.sleep(_POLL)

    async def until_printed(self, words: str) -> None:
        await self.until(lambda: any(words in line for line in self._daemon_output))

    async def until_logged(self, event: str) -> None:
        """Wait for an event. This only paces the demo: no claim depends on the event log."""
        log = self.folder / "fleetwatch.state" / "events.jsonl"
        await self.until(lambda: log.exists() and f'"{event}"'.encode() in log.read_bytes())

    async def start_daemon(self, *, typed: bool = True) -> None:
        if typed:
            self.say("$ fleetwatch run &")
        daemon = self._daemon = await self._fleetwatch("run", stderr=PIPE)
        assert daemon.stdout and daemon.stderr  # noqa: PT018
        self._relays.append(asyncio.create_task(self._relay_output(daemon.stdout)))
        self._relays.append(asyncio.create_task(self._relay_errors(daemon.stderr)))
        await self.until_printed("First round done")

    @property
    def daemon_status(self) -> int | None:
        return self._daemon.returncode if self._daemon else None

    async def command(self, *arguments: str) -> str:
        """Run a fleetwatch command, echo the command line and its output, and return the output."""
        self.say(f"\n$ fleetwatch {shlex.join(arguments)}")
        process = await self._fleetwatch(*arguments, stderr=STDOUT)
        assert process.stdout
        lines = []
        async for raw in process.stdout:
            lines.append(raw.decode(errors="replace").rstrip())
            self.say(lines[-1])
        if status := await process.wait():
            raise DemoFailed(f"`fleetwatch {arguments[0]}` ended with status {status}.")
        return "\n".join(lines)

    async def spawn(self, *command: str, cwd: Path, stderr: int = DEVNULL) -> Process:
        # The lab's credentials and an empty home: nothing of the user's own.
        inherited = {key: os.environ[key] for key in ("PATH", "TZ") if key in os.environ}
        home = {"HOME": str(self.folder), "USER": "demo"}
        process = await asyncio.create_subprocess_exec(
            *command,
            cwd=cwd,
            env=inherited | home | python_environment() | self.lab.environment,
            stdin=DEVNULL,
            stdout=PIPE,
            stderr=stderr,
        )
        self._processes.append(process)
        return process

    async def close(self) -> None:
        self._closing = True
        await asyncio.gather(*map(_end, self._processes), *self._relays)

    async def _fleetwatch(self, *arguments: str, stderr: int) -> Process:
        config = ("--config", "fleetwatch.toml")  # so that no other config can ever be found
        at = arguments.index("--") if "--" in arguments else len(arguments)
        words = (*arguments[:at], *config, *arguments[at:])
        return await self.spawn(
            sys.executable, "-m", "fleetwatch", *words, cwd=self.folder, stderr=stderr
        )

    async def _relay_output(self, lines: asyncio.StreamReader) -> None:
        async for line in lines:
            _, _, text = line.decode(errors="replace").strip().partition("  ")
            self._daemon_output.append(text)
            if self.web and not self.page and "http://" in text:
                self.page = text.split()[-1]
                self.say(f"Open {self.page} to watch.\n")
            elif self.relaying and not self._closing:
                self.tell("fleetwatch", text.partition(" Events: ")[0])

    async def _relay_errors(self, lines: asyncio.StreamReader) -> None:
        async for line in lines:
            if not self._closing:  # Ctrl-C reaches the daemon too, perhaps before it is ready
                self.say(line.decode(errors="replace").rstrip(), sys.stderr)


class Demo(ABC):
    """A scenario to run, and the claims that must hold when it ends."""

    time_limit: float = 300

    def __init__(self, harness: Harness) -> None:
        self.harness, self.lab = harness, harness.lab

    @abstractmethod
    async def run(self) -> None: ...

    @abstractmethod
    def claims(self) -> dict[str, bool]:
        """Judged by the lab's state and the job's output, never by what fleetwatch says it did."""

    def figures(self) -> list[str]:
        return []

    def conclude(self, cut_short: str | None) -> bool:
        """Print each claim, and return whether all hold."""
        if cut_short:
            self.harness.say(f"\n{cut_short}")
            return False
        claims = self.claims()
        self.harness.say("\nChecked against the lab's own record:")
        for claim, holds in claims.items():
            self.harness.say(f"  {'yes' if holds else 'NO ':<3}  {claim}")
        for figure in self.figures():
            self.harness.say(figure)
        self.harness.say(f"The story {'ended' if all(claims.values()) else 'did not end'} well.")
        return all(claims.values())

    async def keep_causing_faults(self) -> None:
        """Give the web page more to show, at a pace that fleetwatch's limits allow."""
        lab = self.lab
        lab.capacity = True
        gpus = next(iter(lab.vms.values())).gpus
        for number in range(len(lab.vms) + 1, _MACHINES_ON_THE_PAGE + 1):
            await lab.add(f"spare-{number:02}", self.harness.cloud, gpus=gpus)
        faults: Counter[Vm] = Counter()
        while True:
            await self.wait_between_faults()
            if healthy := [vm for vm in lab.vms.values() if vm.healthy]:
                vm = random.choice(healthy)
                faults[vm] += 1
                with suppress(LabError):  # fleetwatch is already acting on the machine
                    await self._cause_fault(vm, worn_out=faults[vm] > _FAULTS_PER_MACHINE)

    async def wait_between_faults(self) -> None:
        """Raises DemoFailed if the daemon ends meanwhile."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self.harness.until(lambda: False), _BETWEEN_FAULTS)

    async def _cause_fault(self, vm: Vm, *, worn_out: bool) -> None:
        if worn_out:
            await self.lab.delete(vm.name)
            await self.lab.add(vm.name, vm.cloud, gpus=vm.gpus)
        elif vm.gpus and random.random() < 0.4:
            self.lab.break_gpu(vm.name)
        else:
            await self.lab.evict(vm.name, onto_bad_card=bool(vm.gpus) and random.random() < 0.5)


async def _end(process: Process) -> None:
    for stop in (process.terminate, process.kill):
        with suppress(ProcessLookupError):
            stop()
        with suppress(TimeoutError):
            await asyncio.wait_for(process.wait(), _EXIT_GRACE)
            return

"""Follows a guide in docs/guides/ as a person would, on the real `fleetwatch lab`.

A block with `title="NAME"` is saved as that file. In a `console` block, each `$` line is typed. It
must exit 0, or as its `# exits N` says, and print what is shown below it, in that order. `...`
stands for text that is left out, and numbers need not match.
"""

import asyncio
import itertools
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import until

GUIDES = Path(__file__).parents[2] / "docs/guides"
PATIENCE = 120

_FOLDER, _WEBHOOK_PORT = "/tmp/try", "8099"
_BLOCK = re.compile(r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)
# These change nothing, so they are typed again until they show what the guide shows.
_ONLY_READS = re.compile(r"fleetwatch (status|events|why|report|job (status|logs))|sinfo|cat |ls ")
_CHANGES_THIS_HOST = ("sudo ", "pipx ", "systemctl ")
_NEW_IN_EACH_LAB = re.compile(r"^(port|endpoint_url) = (\S+)", re.MULTILINE)


def commands(block):
    """Each command of a console block, with the output that is shown for it."""
    return [part.partition("\n")[::2] for part in re.split(r"(?m)^\$ ", block)[1:]]


def is_shown(shown, output):
    rest = _without_numbers(output)
    for piece in filter(None, map(_without_numbers, re.split(r"\n|\.\.\.", shown))):
        _, found, rest = rest.partition(piece)
        if not found:
            return False
    return True


def _without_numbers(text):
    """Times, lengths of time and other numbers differ on each run. Those in a name do not."""
    text = re.sub(r"\d{4}-\d\d-\d\d|\d\d:\d\d(:\d\d)?|(\b[\d.]+ (s|min)\b ?)+", " N ", text)
    return " ".join(re.sub(r"(?<=:)\d+|\b\d{3,}\b|(?<=step )\d+|\d+\.\d+", " N ", text).split())


class Reader:
    """One person at a terminal, in an empty folder that takes the place of /tmp/try."""

    def __init__(self, fleetwatch, monkeypatch):
        self._fleetwatch, self._monkeypatch = fleetwatch, monkeypatch
        self._folder = fleetwatch.folder
        self._background = []
        self._init = self._last_pid = None
        self.skipped = []
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self._webhook_port = str(listener.getsockname()[1])
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")

    async def follow(self, name, up_to=None):
        text = (GUIDES / name).read_text()
        text = text[: text.index(up_to)] if up_to else text
        text = text.replace(_FOLDER, str(self._folder)).replace(_WEBHOOK_PORT, self._webhook_port)
        for language, title, block in _BLOCK.findall(text):
            if title:
                self._save(self._folder / title, block)
            elif language == "console":
                for command, shown in commands(block):
                    await self._check(command, shown)

    async def close(self):
        for process in reversed(self._fleetwatch.processes):  # the lab is last, and ends its guests
            await process.end(signal.SIGTERM)
        while self._background:
            process = self._background.pop()
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    def _save(self, path, text):
        written = dict(_NEW_IN_EACH_LAB.findall(self._fleetwatch.config.read_text()))
        path.write_text(_NEW_IN_EACH_LAB.sub(lambda key: f"{key[1]} = {written[key[1]]}", text))

    async def _check(self, line, shown):
        command, _, comment = map(str.strip, line.partition("  #"))
        if command.startswith(_CHANGES_THIS_HOST):
            self.skipped.append(command)
            return
        expected = int(comment.removeprefix("exits ")) if comment.startswith("exits ") else 0
        deadline = time.monotonic() + (PATIENCE if _ONLY_READS.match(command) else 0)
        for tries in itertools.count(1):
            code, output = await self._type(command)
            is_right = code == expected and is_shown(shown, output)
            if is_right or time.monotonic() > deadline:
                break
            await asyncio.sleep(min(tries, 5))  # each try starts a process
        print(f"$ {command}\n{output}".replace(str(self._folder), _FOLDER))
        assert is_right, f"`{command}` exited {code}. The guide has exit {expected}, and:\n{shown}"

    async def _type(self, command):
        match shlex.split(command):
            case ["fleetwatch", "lab", "--machines", count]:
                lab = await self._fleetwatch.start("lab", "--machines", count)
                await lab.says("Ctrl-C ends")
                self._init = re.search(r"fleetwatch init .*", lab.output)[0]
            case ["fleetwatch", "run", ">>run.log", "2>&1", "&"]:
                self._last_pid = (await self._fleetwatch.daemon()).pid
            case ["fleetwatch", "init", *_, "..."]:
                return await self._type(self._init)
            case [".", file]:
                for line in (self._folder / file).read_text().splitlines():
                    self._export(shlex.split(line, comments=True)[1:])
            case ["export", *assignments]:
                self._export(assignments)
            case ["mkdir", folder] if folder == str(self._folder):
                pass
            case [*_, "&"]:
                self._background.append(await self._shell(f"exec {command[:-1]}", None))
                if "webhook.py" in command:
                    await until(self._webhook_listens, within=PATIENCE)
            case ["fleetwatch", *arguments] if "|" not in arguments:
                result = await self._fleetwatch(*arguments)
                return result.code, result.out + result.err
            case _:
                command = command.replace("$!", str(self._last_pid))
                process = await self._shell(command, subprocess.PIPE)
                output, _ = await process.communicate()
                return process.returncode, output.decode()
        return 0, ""

    def _webhook_listens(self):
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", int(self._webhook_port))) == 0

    def _export(self, assignments):
        for assignment in assignments:
            self._monkeypatch.setenv(*assignment.split("=", 1))

    async def _shell(self, command, output):
        return await asyncio.create_subprocess_exec(
            *("bash", "-c", command),
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )

"""A lab, and the real daemon in its own process, for the benchmarks that need both."""

import asyncio
import json
import os
import signal
import sqlite3
import sys
import tempfile
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import fleetwatch
from fleetwatch.lab import Lab

CLOUDS = ("azure", "ec2")


class Rig:
    def __init__(self, folder, lab):
        self.folder, self.lab = folder, lab
        self.config = folder / "fleetwatch.toml"
        self.state = folder / "fleetwatch.state"
        self.out, self.err = folder / "daemon.out", folder / "daemon.err"
        self.daemon = None

    async def start(self, program=("-m", "fleetwatch")):
        """The daemon gets the lab's credentials, and nothing of the caller's."""
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "PYTHONPATH": str(Path(fleetwatch.__file__).parent.parent),
            **self.lab.environment,
        }
        with self.out.open("ab") as out, self.err.open("ab") as err:
            self.daemon = await asyncio.create_subprocess_exec(
                *(sys.executable, *program, "run"),
                cwd=self.folder,
                env=environment,
                stdin=asyncio.subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )

    @property
    def alive(self):
        return self.daemon is not None and self.daemon.returncode is None

    async def end(self, number):
        if self.alive:
            with suppress(ProcessLookupError):
                self.daemon.send_signal(number)
        return await asyncio.wait_for(self.daemon.wait(), 30)

    @property
    def events(self):
        path = self.state / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def query(self, statement):
        """Read-only, so that recovering from a crash is left to the next daemon."""
        uri = f"{(self.state / 'state.db').as_uri()}?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as db:
            return db.execute(statement).fetchall()

    def tracebacks(self):
        return [
            f"the daemon printed a traceback:\n{text[text.index('Traceback') :][:4000]}"
            for text in (self.out.read_text(), self.err.read_text())
            if "Traceback" in text
        ]


@asynccontextmanager
async def rigged(timings, seed):
    with tempfile.TemporaryDirectory(prefix="fleetwatch-", ignore_cleanup_errors=True) as name:
        async with Lab(Path(name) / "lab", timings, seed) as lab:
            rig = Rig(Path(name), lab)
            try:
                yield rig
            finally:
                if rig.alive:
                    await rig.end(signal.SIGKILL)


def conclude(problems):
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "Passed.")
    sys.exit(bool(problems))

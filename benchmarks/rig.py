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
from benchmarks.figures import until
from fleetwatch.config.settings import Fleet
from fleetwatch.lab import Lab

CLOUDS = ("azure", "ec2")
CLOUD_NAMES = {"azure": "Azure", "ec2": "EC2"}
FLEET_SIZE = 43
INTERVAL = Fleet.model_fields["interval"].default
_STOPS = ("deallocate", "StopInstances")
_ARMING = 4  # seconds from a first probe until the tripwire is set, and its own probe is over


class Rig:
    """A lab, a folder, and the daemon that runs there."""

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

    async def fill_fleets(self):
        """Add healthy machines until each cloud has a whole fleet. Returns the names, by cloud."""
        fleets = {cloud: [] for cloud in CLOUDS}
        for vm in self.lab.vms.values():
            fleets[vm.cloud].append(vm.name)
        for cloud, names in fleets.items():
            while len(names) < FLEET_SIZE:
                names.append((await self.lab.add(f"{cloud}-{len(names)}", cloud)).name)
        return fleets

    def configure(self, **fleet_keys):
        """One fleet for each cloud, in repair mode, at the default interval."""
        self.config.write_text(self.lab.config(interval=f"{INTERVAL:g}s", **fleet_keys))

    async def start_watching(self, machines):
        """Returns once that many have been probed and are being followed."""
        await self.start()
        await until(lambda: self._probed() >= machines, f"the first probe of {machines} machines")
        await asyncio.sleep(_ARMING)

    def _probed(self):
        if not self.alive:
            raise SystemExit(f"FAILED: the daemon ended:\n{self.err.read_text()}")
        with suppress(sqlite3.OperationalError):  # there is no store yet
            records = self.query("SELECT record FROM machines")
            return sum(bool(json.loads(record).get("boot_id")) for (record,) in records)
        return 0

    async def stop_call(self, name):
        """When the lab was first asked to stop that machine, by its own clock."""

        def stops():
            return [c.at for c in self.lab.actions if c.machine == name and c.name in _STOPS]

        await until(stops, f"a call to stop {name}")
        return stops()[0]

    async def repaired(self, names):
        def have_succeeded():
            done = (event for event in self.events if event["event"] == "repair.succeeded")
            return set(names) <= {event["machine"] for event in done}

        await until(have_succeeded, f"the repair of {', '.join(names)}")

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
async def open_rig(timings, seed, kind=Lab):
    with tempfile.TemporaryDirectory(prefix="fleetwatch-", ignore_cleanup_errors=True) as name:
        async with kind(Path(name) / "lab", timings, seed) as lab:
            rig = Rig(Path(name), lab)
            try:
                yield rig
            finally:
                if rig.alive:
                    await rig.end(signal.SIGKILL)


def conclude(problems):
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "Passed.")
    sys.exit(bool(problems))

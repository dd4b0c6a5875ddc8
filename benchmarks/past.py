"""Time `why` and `events`, start-up included, over a made-up store of a large fleet.

python -m benchmarks.past --events 1000000 --machines 5000
"""

import argparse
import asyncio
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from random import Random

from fleetwatch.model.events import Event
from fleetwatch.model.fleet_record import FleetRecord, ObservedPeriod
from fleetwatch.model.jobs import (
    GENERATIONS,
    JOBS,
    EndCause,
    Generation,
    JobRecord,
    Member,
    MemberLoss,
)
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store

DAYS = 80
CONFIG = 'interval = "10m"\n[[fleet]]\nname = "big"\ncloud = "static"\nhosts = ["127.0.0.1"]\n'
EVICTION = (
    ("machine.evicted", {"evidence": {"recorded": True, "by": "platform"}}),
    ("action.planned", {"action": Action.START, "remedy": "start"}),
    ("action.started", {"action": Action.START, "remedy": "start"}),
    ("action.succeeded", {"action": Action.START, "remedy": "start"}),
    ("machine.verdict", {"verdict": "healthy", "evidence": {"findings": [], "boot_id": "b" * 36}}),
)
COMMANDS = (
    ["--version"],
    ["why", "vm17"],
    ["why", "big", "--at", "3d ago"],
    ["why", "big"],
    ["why", "llm"],
    ["events", "-n", "50"],
    ["events", "--machine", "vm17"],
    ["events", "--since", "1d", "--kind", "evicted", "--csv"],
)


def rows(events, machines, now):
    random = Random(0)
    for seq in range(1, events + 1):
        name, fields = EVICTION[(seq - 1) % len(EVICTION)]
        if name == "machine.evicted":
            number = random.randrange(machines)
        at = now - DAYS * 86400 * (1 - seq / events) - 60
        event = Event(name, "big", f"vm{number}", f"id-{number}", reason="so it goes", **fields)
        entry = event.entry(seq, at)
        yield seq, entry["ts"], name, "big", event.machine_id, json.dumps(entry), at


async def fill(folder, events, machines):
    now, database = time.time(), Sqlite.open(folder)

    def work(db):
        db.executemany("INSERT INTO events VALUES (?,?,?,?,?,?,?)", rows(events, machines, now))
        db.execute("UPDATE counters SET value = ? WHERE name = 'seq'", (events,))

    with closing(Store(database)) as store:
        await database.run(work)
        fleet = [
            Machine(f"id-{n}", f"vm{n}", "static", f"vm{n}", Power.RUNNING) for n in range(machines)
        ]
        began, ended = now - 9 * 3600, now - 4 * 3600
        members = tuple(
            Member(machine.id, machine.name, "127.0.0.1", n, "boot", began, ended=ended, **lost)
            for n, machine in enumerate(fleet)
            for lost in [{"loss": MemberLoss.EVICTED, "detail": "was evicted"} if n == 17 else {}]
        )
        run = Generation(
            "llm", 1, "train", "each", "all", began, members, ended=ended, cause=EndCause.LOST
        )
        lease = await store.acquire("big", "benchmark")
        await store.commit(
            lease,
            Moment(ended, ended),
            [MachineRecord("big", machine) for machine in fleet],
            [
                Event(
                    "job.ended",
                    "big",
                    job="llm",
                    code="lost",
                    reason="lost",
                    evidence=run.as_json(),
                )
            ],
            FleetRecord(watch=ObservedPeriod(now - DAYS * 86400, now)),
            writes=[GENERATIONS.put(run.key, run), JOBS.put("llm", JobRecord("llm", "big"))],
        )


def timed(command, folder):
    wall, before = time.monotonic(), resource.getrusage(resource.RUSAGE_CHILDREN)
    arguments = [sys.executable, "-m", "fleetwatch", *command]
    out = subprocess.run(arguments, cwd=folder, check=True, capture_output=True).stdout
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.monotonic() - wall, sum(after[:2]) - sum(before[:2]), out.count(b"\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1_000_000)
    parser.add_argument("--machines", type=int, default=5000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fleetwatch.toml").write_text(CONFIG)
        asyncio.run(fill(Path(folder, "fleetwatch.state"), options.events, options.machines))
        for command in COMMANDS:
            runs = [timed(command, folder) for _ in range(3)]
            wall, cpu, lines = map(statistics.median, zip(*runs, strict=True))
            print(f"{wall:5.2f} s, {cpu:5.2f} s of CPU, {lines:5} lines  {' '.join(command)}")


if __name__ == "__main__":
    main()

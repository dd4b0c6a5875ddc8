"""CPU time of `status` and `report` on a big fleet, start-up included.

python -m benchmarks.status [MACHINES] [FOLDER]
"""

import asyncio
import resource
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

from fleetwatch.model.events import Event
from fleetwatch.model.fleet_record import FleetRecord, ObservedPeriod
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.machine import POWER_ACTIONS, Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.moment import Moment
from fleetwatch.model.repair import Card
from fleetwatch.store.sqlite import Sqlite
from fleetwatch.store.store import Store

CONFIG = """
[[fleet]]
name = "tiles"
cloud = "azure"
subscription = "00000000-0000-0000-0000-000000000000"
resource_group = "rg"
hourly_price = 0.65
"""
WEEK = 7 * 86400
RUNS = 5


def record(number: int, since: float) -> MachineRecord:
    name = f"a10-{number:05}"
    ref = f"/subscriptions/s/resourceGroups/rg/providers/Microsoft.Compute/virtualMachines/{name}"
    machine = Machine(
        f"id-{number}",
        name,
        "azure",
        ref,
        Power.RUNNING,
        scope="rg",
        size="Standard_NV36ads_A10_v5",
        spot=True,
        tags={"role": "gpu"},
        private_address="127.0.0.1",
        can=POWER_ACTIONS,
    )
    fault = Finding("ecc.unrepaired", Verdict.MOVE, f"GPU 0 has {number} uncorrectable errors")
    return MachineRecord(
        "tiles",
        machine,
        adopted_at=since,
        up_since=since,
        boot_id="0" * 36,
        findings=(fault,) if number % 100 == 7 else (),
        cards=(Card(f"GPU-{number:036}", "0001:00:00.0", None, 0, 0),),
    )


async def fill(folder: Path, size: int) -> None:
    """One machine in 100 is faulty, and each is evicted once a day for a week."""
    (folder / "fleetwatch.toml").write_text(CONFIG)
    with closing(Store(Sqlite.open(folder / "fleetwatch.state"))) as store:
        at, lease = (await store.clock())(), await store.acquire("tiles", "a benchmark")
        records = [record(number, at.steady - WEEK) for number in range(size)]
        state = FleetRecord(at.steady, size=size, watch=ObservedPeriod(at.wall - WEEK, at.wall))
        await store.commit(lease, at, records, fleet=state)
        eviction = (
            ("machine.evicted", None),
            ("machine.started", None),
            ("machine.verdict", "healthy"),
        )
        for day in range(7):
            for step, (name, verdict) in enumerate(eviction):
                ago = WEEK - day * 86400 - 3600 - step * 100
                events = [
                    Event(name, "tiles", m.name, m.id, verdict=verdict and Verdict(verdict))
                    for m in (record.machine for record in records)
                ]
                await store.commit(lease, Moment(at.steady - ago, at.wall - ago), events=events)


def cpu_seconds(folder: Path, *arguments: str) -> float:
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-m", "fleetwatch", *arguments]
    done = subprocess.run(command, cwd=folder, capture_output=True, check=False)
    if done.stderr:
        raise SystemExit(done.stderr.decode())
    return float(sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before)


def main() -> None:
    size = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[2] if len(sys.argv) > 2 else scratch)
        asyncio.run(fill(folder, size))
        for command in ("status", "status --json", "status --all", "report"):
            runs = 1 if command == "report" else RUNS
            spent = median(cpu_seconds(folder, *command.split()) for _ in range(runs))
            print(f"{command:15} {spent:.2f} s of CPU at {size:,} machines")


if __name__ == "__main__":
    main()

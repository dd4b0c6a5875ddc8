"""Jobs failed for each fault, under fleetwatch and under a shell loop that looks every 5 minutes.

python -m benchmarks.jobs [--samples 6] [--speed 10]

`--speed` divides the 18 s of a job and the loop's 5 minutes. Nothing of fleetwatch's is divided,
so each of its seconds counts as that many.
"""

import argparse
import asyncio
import os
import shlex
import signal
import sqlite3
import sys
from contextlib import asynccontextmanager, closing
from pathlib import Path

from benchmarks.figures import row, spread, until
from benchmarks.rig import CLOUDS, open_rig
from fleetwatch.lab import Timings

JOB, PERIOD = 18, 300
CASES = {"break": "a card fails at work", "evict": "back from eviction on a bad card"}

DRAIN = "touch drained; [ ! -e /proc/$(cat worker.pid) ] || kill $(cat worker.pid)"
SHELL_LOOP = """
while :; do
    sleep "$period" &
    for host in $hosts; do
        if $ssh "$host" nvidia-smi -q -x | grep -q '<dram_uncorrectable>[1-9]'; then
            $ssh "$host" "$drain"
        fi
    done
    wait
done
"""


class Workers:
    """A queue, and a worker on each of the lab's machines."""

    def __init__(self, rig, samples, speed):
        self.rig, self.lab, self.speed = rig, rig.lab, speed
        self.cases = {f"{case}-{n}": case for n in range(samples) for case in CASES}
        self.queue = rig.folder / "queue.db"
        worker = [sys.executable, "-IS", Path(__file__).with_name("worker.py"), self.queue]
        self.ready = (
            f'{shlex.join(map(str, worker))} "$(cat name)" {JOB / speed} '
            ">>worker.log 2>&1 </dev/null & echo $! >worker.pid"
        )
        self.ssh = [
            *("ssh", "-nq", "-F", "none", "-i", str(self.lab.ssh_key)),
            *("-l", self.lab.ssh_user, "-p", str(self.lab.ssh_port)),
            *("-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oBatchMode=yes"),
            *("-oIdentitiesOnly=yes", "-oKexAlgorithms=curve25519-sha256"),
        ]

    async def open(self):
        with closing(sqlite3.connect(self.queue)) as db, db:
            db.execute("PRAGMA journal_mode = WAL")
            db.execute("CREATE TABLE jobs (id INTEGER PRIMARY KEY, state TEXT, worker TEXT)")
            db.executemany("INSERT INTO jobs (state) VALUES (?)", [["queued"]] * 10_000)
        for number, name in enumerate(self.cases):
            await self.lab.add(name, CLOUDS[number // len(CASES) % len(CLOUDS)])
            (self.home(name) / "name").write_text(name)
            await self.start_worker(name)
        await until(lambda: all(self.count("done").values()), "every worker's first job")

    def home(self, name):
        return self.lab.sysroot(name) / "home"

    async def start_worker(self, name):
        address = self.lab.vms[name].private_address
        ssh = await asyncio.create_subprocess_exec(*self.ssh, address, self.ready)
        if await ssh.wait():
            raise SystemExit(f"FAILED: ssh could not start the worker on {name}")

    def count(self, state):
        with closing(sqlite3.connect(self.queue, timeout=60)) as db:
            query = "SELECT worker, count(*) FROM jobs WHERE state = ? GROUP BY worker"
            return dict.fromkeys(self.cases, 0) | dict(db.execute(query, [state]))

    async def spoil_all(self, spoil, over):
        """One fault on each machine, evenly over that many seconds."""
        async with asyncio.TaskGroup() as faults:
            for name, case in self.cases.items():
                await asyncio.sleep(over / len(self.cases) / 2)
                faults.create_task(spoil(name, case))
                await asyncio.sleep(over / len(self.cases) / 2)

    def failures(self):
        failed = self.count("failed")
        return {
            case: [failed[name] for name in failed if self.cases[name] == case] for case in CASES
        }


@asynccontextmanager
async def open_workers(timings, samples, speed):
    async with open_rig(timings, seed=0) as rig:
        workers = Workers(rig, samples, speed)
        await workers.open()
        yield workers


async def under_fleetwatch(samples, speed):
    async with open_workers(Timings(), samples, speed) as workers:
        rig, lab = workers.rig, workers.lab

        async def spoil(name, case):
            if case == "break":
                lab.break_gpu(name)  # with no line in the kernel's log, so a job must fail first
            else:
                await lab.evict(name, onto_bad_card=True)
            await rig.stop_call(name)
            done = workers.count("done")[name]
            await until(lambda: workers.count("done")[name] > done, f"{name} to work again")

        await rig.fill_fleets()
        rig.configure(logs=["~/worker.log"], drain=DRAIN, ready=workers.ready)
        await rig.start_watching(len(lab.vms))
        await workers.spoil_all(spoil, over=0.7 * len(workers.cases))
        return workers.failures()


async def under_a_shell_loop(samples, speed):
    """The count ends at its drain: it is not asked to move the machine, nor to start it."""
    async with open_workers(Timings.quick(), samples, speed) as workers:
        lab = workers.lab

        async def spoil(name, case):
            if case == "break":
                lab.break_gpu(name)
            else:
                await lab.evict(name, onto_bad_card=True)
                if lab.vms[name].cloud == "azure":  # EC2 starts what it evicted
                    await lab.start(name)
                await until(lambda: lab.vms[name].answers_ssh, f"{name} to come back")
                await workers.start_worker(name)  # as its boot would
            drained = workers.home(name) / "drained"
            await until(drained.exists, f"the loop to drain {name}", 3 * PERIOD)

        settings = {
            "PATH": os.environ["PATH"],
            "period": str(PERIOD / speed),
            "hosts": " ".join(vm.private_address for vm in lab.vms.values()),
            "ssh": " ".join(workers.ssh),
            "drain": DRAIN,
        }
        loop = await asyncio.create_subprocess_shell(
            SHELL_LOOP, env=settings, start_new_session=True
        )
        try:
            await workers.spoil_all(spoil, over=PERIOD / speed)
        finally:
            os.killpg(loop.pid, signal.SIGKILL)
            await loop.wait()
        return workers.failures()


async def measure(*how):
    return await asyncio.gather(under_fleetwatch(*how), under_a_shell_loop(*how))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=6, help="of each kind of fault")
    parser.add_argument("--speed", type=float, default=10)
    options = parser.parse_args()
    ours, theirs = asyncio.run(measure(options.samples, options.speed))
    for case, what in CASES.items():
        result = f"{spread(ours[case], digits=0)}; shell loop {spread(theirs[case], digits=0)}"
        print(row(f"Jobs failed: {what}", result, "at most 1", max(ours[case]) <= 1))


if __name__ == "__main__":
    main()

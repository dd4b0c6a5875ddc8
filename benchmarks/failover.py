"""How long after the cloud shows a job's head off does the next generation run on every member?

The real daemon, at its default interval, keeps a three-machine job running in the lab.

python -m benchmarks.failover [--runs 8]
"""

import argparse
import asyncio
import random
import statistics

from benchmarks.rig import CLOUDS, conclude, open_rig
from fleetwatch.lab import Timings
from fleetwatch.lab.base import toml_table

SIZE = 3
TARGET = 10
COMMAND = "date +%s.%N >draft; mv draft began-{generation}; exec sleep 3600"


async def beginnings(lab, generation):
    async with asyncio.timeout(180):
        while True:
            files = {name: lab.sysroot(name) / f"home/began-{generation}" for name in lab.vms}
            began = {name: float(file.read_text()) for name, file in files.items() if file.exists()}
            if len(began) == SIZE:
                return began
            await asyncio.sleep(0.05)


async def measure(cloud, runs, stopping):
    async with open_rig(Timings(), seed=0) as rig:
        lab, jitter, lags = rig.lab, random.Random(0), []
        for number in range(SIZE + runs):
            await lab.add(f"n{number}", cloud)
        lab.capacity = False
        fleet = "tiles" if cloud == "azure" else "train"
        job = {"name": "llm", "fleet": fleet, "size": SIZE, "command": COMMAND}
        rig.config.write_text(lab.config(interval="30s") + toml_table("[[job]]", job))
        await rig.start()
        await beginnings(lab, 1)
        for generation in range(2, runs + 2):
            await asyncio.sleep(jitter.uniform(1, 3))
            starts = [event for event in rig.events if event["event"] == "job.started"]
            head = starts[-1]["evidence"]["head"]
            lab.timings.stop = jitter.uniform(*stopping)
            await lab.evict(head)
            off_at = lab.vms[head].changed_at
            lags.append(max((await beginnings(lab, generation)).values()) - off_at)
        print(
            f"{cloud}: median {statistics.median(lags):.1f} s, worst {max(lags):.1f} s, of {runs}"
        )
        missed = [f"{cloud} took {max(lags):.1f} s"] if max(lags) > TARGET else []
        return missed + rig.tracebacks()


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=8, help="evictions on each cloud")
    parser.add_argument(
        "--stopping",
        type=float,
        nargs=2,
        default=(2, 45),
        metavar=("LEAST", "MOST"),
        help="seconds that an evicted machine takes to go off",
    )
    options = parser.parse_args()
    found = await asyncio.gather(
        *(measure(cloud, options.runs, options.stopping) for cloud in CLOUDS)
    )
    return [problem for problems in found for problem in problems]


if __name__ == "__main__":
    conclude(asyncio.run(main()))

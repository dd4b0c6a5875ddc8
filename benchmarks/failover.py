"""How long after the cloud shows a job's head off does the next generation run on every member?

The real daemon, at its default interval, keeps a three-machine job running in the lab.
"""

import argparse
import asyncio
import random
import statistics

from rig import CLOUDS, conclude, rigged

from fleetwatch.lab import Timings
from fleetwatch.lab.base import toml_table

SIZE = 3
TARGET = 10
COMMAND = "date +%s.%N >draft; mv draft began-{generation}; exec sleep 3600"


async def beginnings(lab, generation):
    async with asyncio.timeout(180):
        while True:
            files = {name: lab.sysroot(name) / f"home/began-{generation}" for name in lab.vms}
            began = {name: float(each.read_text()) for name, each in files.items() if each.exists()}
            if len(began) == SIZE:
                return began
            await asyncio.sleep(0.05)


async def measure(cloud, runs, stopping):
    async with rigged(Timings(), seed=0) as rig:
        lab, dice, lags = rig.lab, random.Random(0), []
        for number in range(SIZE + runs):
            await lab.add(f"n{number}", cloud)
        lab.capacity = False
        fleet = "tiles" if cloud == "azure" else "train"
        job = {"name": "llm", "fleet": fleet, "size": SIZE, "command": COMMAND}
        rig.config.write_text(lab.config(interval="30s") + toml_table("[[job]]", job))
        await rig.start()
        await beginnings(lab, 1)
        for generation in range(2, runs + 2):
            await asyncio.sleep(dice.uniform(1, 3))
            head = [e for e in rig.events if e["event"] == "job.started"][-1]["evidence"]["head"]
            lab.timings.stop = dice.uniform(*stopping)
            await lab.evict(head)
            off_at = lab.vms[head].changed_at
            lags.append(max((await beginnings(lab, generation)).values()) - off_at)
        print(
            f"{cloud}: median {statistics.median(lags):.1f} s, worst {max(lags):.1f} s, of {runs}"
        )
        return [f"{cloud} took {max(lags):.1f} s"] * (max(lags) > TARGET) + rig.tracebacks()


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
        *(measure(each, options.runs, options.stopping) for each in CLOUDS)
    )
    return [problem for problems in found for problem in problems]


if __name__ == "__main__":
    conclude(asyncio.run(main()))

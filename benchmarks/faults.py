"""From a fault's line in a guest's log to the stop call, at the default interval.

python -m benchmarks.faults [--samples 40]
"""

import argparse
import asyncio
import itertools
import random
import time

from benchmarks.figures import p95, row, spread
from benchmarks.rig import CLOUDS, open_rig
from fleetwatch.lab import Timings

TARGET = 2
BETWEEN_FAULTS = 0.55  # on average
JOB_LOG = "worker.log"


def job_log(lab, name):
    return lab.sysroot(name) / "home" / JOB_LOG


def in_kernel_log(lab, name):
    lab.log_kernel(name, "NVRM: Xid (PCI:0002:00:00): 79, pid=1, GPU has fallen off the bus.")


def in_job_log(lab, name):
    with job_log(lab, name).open("a") as log:
        print("RuntimeError: CUDA error: uncorrectable ECC error encountered", file=log)


FAULTS = {"kernel log": in_kernel_log, "job log": in_job_log}


async def measure(samples):
    """The card's counters stay clean, so only the line can lead to a repair."""
    async with open_rig(Timings(), seed=0) as rig:
        lab, jitter, plan = rig.lab, random.Random(0), {}
        kinds = itertools.cycle(itertools.product(CLOUDS, FAULTS))
        for number, (cloud, log) in zip(range(samples * len(FAULTS)), kinds, strict=False):
            vm = await lab.add(f"vm{number}", cloud)
            job_log(lab, vm.name).touch()
            plan[vm.name] = log
        rig.give_each_a_fleet(logs=[f"~/{JOB_LOG}"], rules={"job.ecc": "move"})
        await rig.start_watching(len(plan))

        delays = {log: [] for log in FAULTS}

        async def time_one(name, log):
            written = time.time()
            FAULTS[log](lab, name)
            delays[log].append(await rig.stop_call(name) - written)
            await lab.delete(name)  # following dozens of repairs would use up the rate limits

        async with asyncio.TaskGroup() as faults:
            for name, log in plan.items():
                faults.create_task(time_one(name, log))
                await asyncio.sleep(jitter.uniform(0.5, 1.5) * BETWEEN_FAULTS)
        return delays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=40, help="for each kind of log")
    for log, delays in asyncio.run(measure(parser.parse_args().samples)).items():
        result = f"p95 {p95(delays):.2f} s; median {spread(delays, ' s')}, {len(delays)} faults"
        target = f"under {TARGET} s, p95"
        print(row(f"Line in the {log} → stop call", result, target, p95(delays) < TARGET))


if __name__ == "__main__":
    main()

"""From a fault's line in a guest's log to the stop call, in fleets of 43 at the default interval.

python -m benchmarks.faults [--samples 20]
"""

import argparse
import asyncio
import itertools
import random
import time
from collections import defaultdict

from benchmarks.figures import p95, row, spread
from benchmarks.rig import CLOUDS, open_rig
from fleetwatch.lab import Timings

TARGET = 2
MOST_SAMPLES = 20
MOST_BETWEEN_FAULTS = 2  # seconds, so that the first repair is still under way
JOB_LOG = "worker.log"


def job_log(lab, name):
    return lab.sysroot(name) / "home" / JOB_LOG


def in_kernel_log(lab, name):
    lab.log_kernel(name, "NVRM: Xid (PCI:0002:00:00): 79, pid=1, GPU has fallen off the bus.")


def in_job_log(lab, name):
    with job_log(lab, name).open("a") as log:
        print(f"{time.time()} CUDA error: uncorrectable ECC error encountered", file=log)


# The faults of a round, each on another machine of one fleet, and the row that each is timed for.
ROUNDS = (
    (
        (in_kernel_log, "Line in the kernel log"),
        *[(in_kernel_log, "The same line on a second and a third machine of the fleet")] * 2,
    ),
    ((in_job_log, "Line in the job log"),),
)


async def measure(samples):
    """The card's counters stay clean, so only the line can lead to a repair."""
    async with open_rig(Timings(), seed=0) as rig:
        lab, jitter, delays = rig.lab, random.Random(0), defaultdict(list)
        unused = await rig.fill_fleets()
        for name in lab.vms:
            job_log(lab, name).touch()
        rig.configure(logs=[f"~/{JOB_LOG}"], rules={"job.ecc": "move"})
        await rig.start_watching(len(lab.vms))

        async def time_one(name, write, what):
            written = time.time()
            write(lab, name)
            delays[what].append(await rig.stop_call(name) - written)

        # The fleets take turns, and each is whole again before its next round.
        broken = {cloud: [] for cloud in CLOUDS}
        turns = itertools.cycle(itertools.product(ROUNDS, CLOUDS))
        for faults, cloud in itertools.islice(turns, samples * len(ROUNDS)):
            await rig.repaired(broken[cloud])
            broken[cloud] = [unused[cloud].pop() for _ in faults]
            async with asyncio.TaskGroup() as timers:
                for name, (write, what) in zip(broken[cloud], faults, strict=True):
                    timers.create_task(time_one(name, write, what))
                    await asyncio.sleep(jitter.uniform(0, MOST_BETWEEN_FAULTS))
        return delays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=MOST_SAMPLES, help="for each kind of log")
    samples = parser.parse_args().samples
    if not 1 <= samples <= MOST_SAMPLES:
        parser.error(f"--samples must be from 1 to {MOST_SAMPLES}: each machine gets one fault")
    for what, delays in asyncio.run(measure(samples)).items():
        result = f"p95 {p95(delays):.2f} s; median {spread(delays, ' s')}, {len(delays)} faults"
        print(row(f"{what} → stop call", result, f"under {TARGET} s, p95", p95(delays) < TARGET))


if __name__ == "__main__":
    main()

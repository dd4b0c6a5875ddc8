"""How long a card that corrupts work keeps its job, under real Slurm and the default interval.

python -m benchmarks.slurm [--faults 8]

Like the tests of Slurm, it needs root and a network with only loopback.
"""

import argparse
import asyncio
import os
import statistics
import time

from benchmarks.figures import until
from benchmarks.rig import conclude, open_rig
from fleetwatch.lab import Lab, Timings
from tests.support.slurm import open_cluster

TARGET_SECONDS = 5
XID = "NVRM: Xid (PCI:0000:00:1e): 48, pid=1, An uncorrectable double bit error has been detected"


class SlurmLab(Lab):
    """A lab whose daemon can find the cluster."""

    @property
    def environment(self):
        return super().environment | {"SLURM_CONF": os.environ["SLURM_CONF"]}


async def time_to_requeue(rig, slurm, name):
    """From the kernel's line until fleetwatch has logged the requeue, which Slurm must confirm."""

    def has_logged(event, **fields):
        wanted = {"event": event, "machine": name, **fields}.items()
        return lambda: any(wanted <= entry.items() for entry in rig.events)

    job = await slurm.submit(name)
    began = time.monotonic()
    rig.lab.break_gpu(name)
    rig.lab.log_kernel(name, XID)
    await until(has_logged("machine.job_requeued"), f"the requeue of job {job}")
    took = time.monotonic() - began
    if (await slurm.job(job))[1] != 1:
        raise SystemExit(f"FAILED: Slurm has not requeued job {job}")
    await slurm.run("scancel", job)
    await until(has_logged("hook.succeeded", hook="uncordon"), f"the resume of {name}")
    return took


async def measure(faults):
    async with open_rig(Timings.quick(), 0, SlurmLab) as rig, open_cluster() as slurm:
        names = [f"gpu{number}" for number in range(faults)]
        await slurm.start(**{name: await rig.lab.add(name) for name in names})
        rig.config.write_text(rig.lab.config(interval="30s", slurm={}))
        await rig.start_watching(faults)
        return [await time_to_requeue(rig, slurm, name) for name in names]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=8)
    times = asyncio.run(measure(parser.parse_args().faults))
    median, slowest = statistics.median(times), max(times)
    print(f"{len(times)} jobs were requeued: median {median:.1f} s, slowest {slowest:.1f} s.")
    conclude([f"the target is {TARGET_SECONDS} s"] if slowest > TARGET_SECONDS else [])


if __name__ == "__main__":
    main()

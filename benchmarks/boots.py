"""From SSH answering on a bad card, after an eviction, to the stop call.

python -m benchmarks.boots [--samples 10]
"""

import argparse
import asyncio
import random
import time

from benchmarks.figures import row, spread, until
from benchmarks.rig import CLOUD_NAMES, CLOUDS, open_rig
from fleetwatch.lab import Timings

TARGET = 3
BETWEEN_EVICTIONS = 0.6  # on average


async def measure(samples):
    async with open_rig(Timings(), seed=0) as rig:
        lab, jitter, answered = rig.lab, random.Random(0), {}

        def note(vm, news):
            if news == "answers SSH" and vm.host.bad:
                answered.setdefault(vm.name, time.time())

        lab.narrate(note)
        machines = [await lab.add(f"vm{n}", cloud) for n, cloud in enumerate(CLOUDS * samples)]
        rig.give_each_a_fleet()
        await rig.start_watching(len(machines))

        async with asyncio.TaskGroup() as evictions:
            for vm in machines:
                # Or every boot would end at the same point between two tries.
                lab.timings.boot = jitter.uniform(2, 4)
                evictions.create_task(lab.evict(vm.name, onto_bad_card=True))
                await asyncio.sleep(jitter.uniform(0.5, 1.5) * BETWEEN_EVICTIONS)
        await until(lambda: len(answered) == len(machines), "every machine to come back")
        delays = {cloud: [] for cloud in CLOUDS}
        for vm in machines:
            delays[vm.cloud].append(await rig.stop_call(vm.name) - answered[vm.name])
        return delays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=10, help="in each cloud")
    for cloud, delays in asyncio.run(measure(parser.parse_args().samples)).items():
        what = f"SSH answers on a bad card → stop call, {CLOUD_NAMES[cloud]}"
        result = f"{spread(delays, ' s')}, {len(delays)} boots"
        print(row(what, result, f"under {TARGET} s", max(delays) < TARGET))


if __name__ == "__main__":
    main()

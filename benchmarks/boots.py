"""From SSH answering on a bad card, after an eviction, to the stop call, in fleets of 43.

python -m benchmarks.boots [--samples 9]
"""

import argparse
import asyncio
import itertools
import random
import time

from benchmarks.figures import row, spread
from benchmarks.rig import CLOUD_NAMES, CLOUDS, open_rig
from fleetwatch.lab import Timings

TARGET = 3
AT_ONCE = 3  # evictions in one fleet
BETWEEN_EVICTIONS = 0.6  # on average


async def measure(samples):
    async with open_rig(Timings(), seed=0) as rig:
        lab, jitter, answered = rig.lab, random.Random(0), {}

        def note(vm, news):
            if news == "answers SSH" and vm.host.bad:
                answered.setdefault(vm.name, time.time())

        lab.narrate(note)
        fleets = await rig.fill_fleets()
        rig.configure()
        await rig.start_watching(len(lab.vms))

        delays = {cloud: [] for cloud in CLOUDS}
        for first, cloud in itertools.product(range(0, samples, AT_ONCE), CLOUDS):
            names = fleets[cloud][:samples][first : first + AT_ONCE]
            async with asyncio.TaskGroup() as evictions:
                for name in names:
                    # Or every boot would end at the same point between two tries.
                    lab.timings.boot = jitter.uniform(2, 4)
                    evictions.create_task(lab.evict(name, onto_bad_card=True))
                    await asyncio.sleep(jitter.uniform(0.5, 1.5) * BETWEEN_EVICTIONS)
            await rig.repaired(names)
            delays[cloud] += [await rig.stop_call(name) - answered[name] for name in names]
        return delays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=9, help="in each cloud")
    for cloud, delays in asyncio.run(measure(parser.parse_args().samples)).items():
        what = f"SSH answers on a bad card → stop call, {CLOUD_NAMES[cloud]}"
        result = f"{spread(delays, ' s')}, {len(delays)} boots"
        print(row(what, result, f"under {TARGET} s", max(delays) < TARGET))


if __name__ == "__main__":
    main()

"""Run many random histories of the real engine, and report the promises that were broken.

python -m benchmarks.simulate 10000
python -m benchmarks.simulate 300 --break hold    # shows that the checks can fail
"""

import argparse
import logging
import time
from collections import Counter
from multiprocessing import Pool

from fleetwatch.model.repair import Repair
from fleetwatch.policy import census, limit, plan
from tests.support import simulation

SABOTAGE = {
    "observe": lambda: setattr(limit, "observe", lambda *_, **__: None),
    "hold": lambda: setattr(limit, "hold", lambda *_: None),
    "limit": lambda: setattr(census, "FLEET_PERCENT", 100),
    "budget": lambda: setattr(plan, "BUDGET_REPAIRS", 100),
    "debt": lambda: setattr(Repair, "owes_start", False),
}


def play(seed):
    history = simulation.run(seed)
    return seed, history.broken, len(history.calls), len(history.events)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("histories", type=int)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--break", dest="sabotage", choices=SABOTAGE)
    options = parser.parse_args()

    def prepare():
        logging.disable(logging.ERROR)
        if options.sabotage:
            SABOTAGE[options.sabotage]()

    began, calls, events, broken = time.monotonic(), 0, 0, Counter()
    seeds = range(options.first_seed, options.first_seed + options.histories)
    with Pool(options.processes, prepare) as pool:
        for seed, faults, made, logged in pool.imap_unordered(play, seeds, chunksize=10):
            calls, events = calls + made, events + logged
            for promise, what in dict(reversed(faults)).items():
                broken[promise] += 1
                if broken[promise] <= 5:
                    print(f"seed {seed}: promise {promise}: {what}", flush=True)
    print(
        f"{len(seeds):,} histories, {calls:,} calls and hooks, {events:,} events, "
        f"{time.monotonic() - began:.0f} s. Histories that broke each promise: {dict(broken)}"
    )
    return bool(broken)


if __name__ == "__main__":
    raise SystemExit(main())

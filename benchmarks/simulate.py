"""Run many random histories of the real engine, and report the checks that they broke.

python -m benchmarks.simulate 10000
python -m benchmarks.simulate 100 --break hold        # shows that the checks can fail
python -m benchmarks.simulate --story 1516            # one history: truth, calls and events
"""

import argparse
import logging
import time
from collections import Counter
from multiprocessing import Pool
from pkgutil import resolve_name

from tests.support.invariants import INVARIANTS
from tests.support.simulation import run

# What `--break` replaces to take one safeguard away: its owner, its name, and the new value.
SABOTAGE = {
    "observe": ("fleetwatch.policy.guards", "check_mode", lambda *_: None),
    "hold": ("fleetwatch.policy.guards", "check_hold", lambda *_: None),
    "limit": ("fleetwatch.policy.disruption_budget", "repair_limit", lambda *_: 10_000),
    "budget": ("fleetwatch.policy.plan", "counted_attempts", lambda *_: ()),
    "owed": ("fleetwatch.model.repair:Repair", "owes_start", False),
}
_SHOWN = 10  # histories, for each check


def prepare(sabotage):
    logging.disable(logging.ERROR)
    if sabotage:
        owner, name, value = SABOTAGE[sabotage]
        getattr(resolve_name(owner), name)  # a name that has gone must not pass for a sabotage
        setattr(resolve_name(owner), name, value)


def play(seed):
    began = time.process_time()
    history = run(seed)
    totals = Counter(
        machines=len(history.ours),
        jobs=sum(len(vm.jobs) for vm in history.ours),
        calls=len(history.calls),
        events=len(history.events),
        cpu=time.process_time() - began,
    )
    return seed, history.broken, totals


def play_all(seeds, processes, sabotage):
    began, totals, broken = time.monotonic(), Counter(), Counter()
    with Pool(processes, prepare, [sabotage]) as pool:
        for seed, failures, more in pool.imap_unordered(play, seeds, chunksize=5):
            totals.update(more, failed=bool(failures))
            for check, what in dict(reversed(failures)).items():
                broken[check] += 1
                if broken[check] <= _SHOWN:
                    print(f"seed {seed}: {check}: {what}", flush=True)
    print(
        f"{len(seeds):,} histories of {totals['machines']:,} machines, with {totals['jobs']:,} "
        f"jobs, {totals['calls']:,} calls and hooks and {totals['events']:,} events, "
        f"in {time.monotonic() - began:.0f} s ({totals['cpu'] / len(seeds):.2f} s of CPU each)."
    )
    print(f"{totals['failed']:,} broke a check:")
    for check, meaning in INVARIANTS.items():
        print(f"{broken[check]:6,}  {check}: {meaning}")
    return bool(broken)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("histories", type=int, nargs="?")
    what.add_argument("--story", type=int, metavar="SEED")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--break", dest="sabotage", choices=SABOTAGE)
    options = parser.parse_args()
    if options.story is None and options.histories < 1:
        parser.error("give at least 1 history")

    if options.story is not None:
        prepare(options.sabotage)
        history = run(options.story)
        print(*history.whole_story(), sep="\n")
        return bool(history.broken)
    seeds = range(options.first_seed, options.first_seed + options.histories)
    return play_all(seeds, options.processes, options.sabotage)


if __name__ == "__main__":
    raise SystemExit(main())

"""Run the real daemon against the lab under churn, and check that it does not grow. Needs Linux.

python -m benchmarks.soak [--minutes 30] [--seed 0] [--light]

--light has half the machines and churn, and a longer interval, to run beside other work.
"""

import argparse
import asyncio
import itertools
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.rig import CLOUDS, conclude, open_rig
from fleetwatch.lab import Timings
from fleetwatch.lab.model import LabError, Power


class Load(NamedTuple):
    machines: int  # in each cloud
    interval: str
    pause: tuple[float, float]  # between two pieces of churn, at least and at most


FULL, LIGHT = Load(10, "5s", (1, 4)), Load(5, "30s", (2, 8))
# How far the median may rise from the early window to the last.
TOLERANCE = {"rss_mb": 5, "fds": 8, "threads": 4, "children": 1, "tasks": 10}
EARLY, LAST = (0.2, 0.4), (0.8, 1.0)  # as shares of the run
# A reload makes a new engine, which would hide a leak in the old one. So reloads end halfway.
RELOADS = (0.1, 0.25, 0.35, 0.42, 0.46, 0.5)
CHURN = {"evict": 4, "break": 3, "reboot": 3, "replace": 3, "api error": 4, "no capacity": 1}
CALLS = (
    *("list", "list_status", "instance_view", "start", "deallocate", "operation"),
    *("DescribeInstances", "StartInstances", "StopInstances"),
)
ERRORS = ({"status": 500}, {"status": 503}, {"drop": True}, {"drop": True, "after_effect": True})

# The daemon as it is, but for a timer that writes down how many tasks its loop has.
COUNTING_TASKS = """
import asyncio, os, pathlib
from fleetwatch.cli import main

def report(loop):
    pathlib.Path("tasks.new").write_text(str(len(asyncio.all_tasks(loop))))
    os.replace("tasks.new", "tasks")
    loop.call_later(0.7, report, loop)

def new_event_loop(make=asyncio.new_event_loop):
    loop = make()
    loop.call_soon(report, loop)
    return loop

asyncio.new_event_loop = new_event_loop
main()
"""


class Churn:
    def __init__(self, lab, seed):
        self.lab, self.random = lab, random.Random(seed)
        self.done = Counter()
        self._numbers = itertools.count()

    async def add(self, cloud):
        await self.lab.add(f"{cloud}-{next(self._numbers)}", cloud)

    async def run(self, until, pause):
        while time.monotonic() < until:
            await asyncio.sleep(self.random.uniform(*pause))
            [kind] = self.random.choices(list(CHURN), CHURN.values())
            with suppress(LabError):  # the machine is in no state for it
                await self._do(kind)
                self.done[kind] += 1

    async def _do(self, kind):
        lab, choose = self.lab, self.random.choice
        present = [vm for vm in lab.vms.values() if vm.power is not Power.DELETED]
        vm = choose(present)
        if kind == "evict":
            await lab.evict(vm.name, onto_bad_card=self.random.random() < 0.3)
        elif kind == "break":
            lab.break_gpu(vm.name)
        elif kind == "reboot":
            await lab.reboot(vm.name)
        elif kind == "replace":
            await lab.delete(vm.name)
            await self.add(vm.cloud)
        elif kind == "api error":
            lab.fail(choose(CALLS), times=choose((1, 1, 3)), **choose(ERRORS))
        else:
            lab.capacity = False
            await asyncio.sleep(5)
            lab.capacity = True


def measure(rig):
    process = Path(f"/proc/{rig.daemon.pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    children = 0
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            children += int(stat.read_text().rpartition(")")[2].split()[1]) == rig.daemon.pid
    return {
        "rss_mb": int(status["VmRSS"].split()[0]) / 1024,
        "fds": len(list((process / "fd").iterdir())),
        "threads": int(status["Threads"]),
        "children": children,
        "tasks": int((rig.folder / "tasks").read_text()),
    }


def medians(samples, window):
    chosen = [sample for share, sample in samples if window[0] <= share <= window[1]]
    return {name: median(sample[name] for sample in chosen) for name in TOLERANCE} if chosen else {}


def row(title, values):
    print(f"{title:<12}" + "".join(f"{value:>10.1f}" for value in values.values()), flush=True)


async def watch(rig, seconds):
    """Sample up to once a second, and print the medians of each tenth of the run."""
    began, samples, reloads, tenth = time.monotonic(), [], list(RELOADS), 1
    print(f"{'':<12}" + "".join(f"{name:>10}" for name in TOLERANCE), flush=True)
    while rig.alive and tenth <= 10:
        share = (time.monotonic() - began) / seconds
        with suppress(OSError, KeyError):  # it has not begun, or has just died
            samples.append((share, measure(rig)))
        if samples and reloads and share >= reloads[0]:
            del reloads[0]
            rig.daemon.send_signal(signal.SIGHUP)
        if share >= tenth / 10:
            row(f"to {seconds * tenth / 600:.1f} min", medians(samples, ((tenth - 1) / 10, share)))
            tenth += 1
        await asyncio.sleep(max(1, seconds / 600))
    return samples


async def soak(seconds, seed, load):
    async with open_rig(Timings(), seed) as rig:
        churn = Churn(rig.lab, seed)
        for cloud in CLOUDS * load.machines:
            await churn.add(cloud)
        hooks = {"drain": "true", "ready": "true", "on_event": "cat >/dev/null"}
        rig.config.write_text(rig.lab.config(interval=load.interval, **hooks))
        await rig.start(("-c", COUNTING_TASKS))
        churning = asyncio.create_task(churn.run(time.monotonic() + seconds, load.pause))
        samples = await watch(rig, seconds)
        churning.cancel()
        with suppress(asyncio.CancelledError):
            await churning

        died = not rig.alive
        code = await rig.end(signal.SIGTERM)
        problems, events = rig.tracebacks(), rig.events
        if died or code:
            problems.append(f"the daemon {'died' if died else 'ended'} with status {code}")
        early, last = medians(samples, EARLY), medians(samples, LAST)
        for title, values in (("early", early), ("last", last), ("may rise by", TOLERANCE)):
            row(title, values)
        if early and last:
            grown = [name for name, most in TOLERANCE.items() if last[name] > early[name] + most]
            problems += [f"{name} grew from {early[name]:g} to {last[name]:g}" for name in grown]
        else:
            problems.append("too few samples to compare")
        print("churn:", dict(churn.done), "reloads:", rig.out.read_text().count("Reloaded"))
        print("events:", dict(Counter(event["event"] for event in events).most_common()))
        print("repairs cured in each fifth of the log:", _repairs_by_fifth(events))
        print("stderr:", Counter(rig.err.read_text().splitlines()).most_common(5))
        return problems


def _repairs_by_fifth(events):
    """Shows whether the daemon had work to the end. An idle one proves little."""
    repairs = (n for n, event in enumerate(events) if event["event"] == "repair.succeeded")
    fifths = Counter(n * 5 // len(events) for n in repairs)
    return [fifths[n] for n in range(5)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--light", dest="load", action="store_const", const=LIGHT, default=FULL)
    options = parser.parse_args()
    conclude(asyncio.run(soak(options.minutes * 60, options.seed, options.load)))

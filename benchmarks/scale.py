"""The real daemon on ever larger fleets, at the default interval of 30 s. Needs Linux.

python -m benchmarks.scale [--sizes 100 1000 ...] [--cloud ec2] [--cycles 1] [--no-faults]
                           [--evict 3000 | --stop 3000] [--watch 120]

Only EC2 can start an instance that it has evicted. So to time fleetwatch's own starts there,
--stop has a person stop the machines, in a fleet with restart = "always".

The daemon has its own process, and this one holds the cloud and the guests (see light_lab.py).
Lag is how late a timer fires that is due every 20 ms; a long stall counts for each tick in it.
"""

import argparse
import asyncio
import gc
import os
import resource
import signal
import time
from array import array
from collections import Counter
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.light_lab import LightLab
from benchmarks.rig import CLOUDS, conclude, open_rig
from fleetwatch.lab import Timings

SIZES = (100, 1000, 10_000)
INTERVAL, PAGE, FAULTS, TIMEOUT = 30, 1000, 10, 900
START_TAKES = 30  # in an outage; a start that ended at once would hide the cost of following it
STARTS = ("start", "StartInstances")
STARTS_A_SECOND = {"azure": 500 / 60 / 2, "ec2": 2 / 2}  # half of what the cloud refills
COLUMNS = (
    *("machines", "first round, s", "its CPU, s", "its lag p99 / max, ms", "CPU, % of a core"),
    *("RSS (peak), MB", "lag p50 / p99 / max, ms", "probes a cycle", "KB written a cycle"),
    "cloud calls a cycle",
)

# The daemon as it is, but for that timer. SIGUSR1 has it hand over what it has noted.
TIMING_LAG = """
import array, asyncio, os, signal
from fleetwatch.cli import main

lags = array.array("f")

def tick(loop, due):
    now = loop.time()
    while due <= now:
        lags.append(now - due)
        due += 0.02
    loop.call_at(due, tick, loop, due)

def hand_over():
    with open("lags.new", "wb") as file:
        lags.tofile(file)
    os.replace("lags.new", "lags")
    del lags[:]

def new_event_loop(make=asyncio.new_event_loop):
    loop = make()
    loop.call_soon(tick, loop, loop.time())
    loop.add_signal_handler(signal.SIGUSR1, hand_over)
    return loop

asyncio.new_event_loop = new_event_loop
main()
"""


class Gauges:
    def __init__(self, rig):
        self._rig, self._process = rig, Path(f"/proc/{rig.daemon.pid}")

    @property
    def cpu(self):
        fields = (self._process / "stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    @property
    def memory(self):
        return self._number("status", "VmRSS") / 1024, self._number("status", "VmHWM") / 1024

    def counters(self):
        """Sockets do not count as written, so that is the store, the log and the output."""
        lab = self._rig.lab
        probes = sum(guest.probes for guest in lab.guests)
        return time.monotonic(), self.cpu, probes, self._number("io", "wchar"), len(lab.calls)

    async def lags(self, *shares):
        """In milliseconds, since the last call."""
        path, lags = self._rig.folder / "lags", array("f")
        self._rig.daemon.send_signal(signal.SIGUSR1)
        await until(self._rig, path.exists)
        lags.frombytes(path.read_bytes())
        path.unlink()
        ranked = sorted(lags)
        return " / ".join(f"{ranked[int(at * (len(ranked) - 1))] * 1000:,.0f}" for at in shares)

    def _number(self, file, name):
        return int((self._process / file).read_text().partition(f"{name}:")[2].split()[0])


async def until(rig, condition, pause=0.05):
    async with asyncio.timeout(TIMEOUT):
        while not condition():
            if not rig.alive:
                raise SystemExit(f"the daemon has died:\n{rig.err.read_text()[-4000:]}")
            await asyncio.sleep(pause)


async def first_round(rig, gauges, began):
    """Until every machine is judged, its tripwire is armed, and the probe after that is made."""
    await until(rig, lambda: "First round done" in rig.out.read_text(), 0.2)
    await until(
        rig, lambda: all(guest.tripwires and guest.probes > 1 for guest in rig.lab.guests), 0.2
    )
    return f"{time.monotonic() - began:.1f}", f"{gauges.cpu:.1f}", await gauges.lags(0.99, 1)


async def quiet_cycles(rig, gauges, cycles):
    """They begin between two listings, so that each holds one whole."""

    def is_between():
        now, calls = time.time(), rig.lab.calls
        return now > calls[-1].at + 2 and (now - calls[0].at) % INTERVAL < INTERVAL - 3

    await asyncio.sleep(1)  # the first round's last writes
    await until(rig, is_between)
    await gauges.lags()
    before, sizes = gauges.counters(), []
    for _ in range(cycles):
        await asyncio.sleep(INTERVAL)
        sizes.append(gauges.memory[0])
    took, cpu, *counts = (now - then for now, then in zip(gauges.counters(), before, strict=True))
    probes, written, calls = (count * INTERVAL / took for count in counts)
    return sizes, (
        f"{100 * cpu / took:.1f}",
        "{:,.0f} ({:,.0f})".format(*gauges.memory),
        await gauges.lags(0.5, 0.99, 1),
        *(f"{total:,.0f}" for total in (probes, written / 1000, calls)),
    )


async def faults(rig):
    """One at a time, since a second case of one fault waits a round, in case it is a storm."""
    lab, took = rig.lab, []
    for vm in list(lab.vms.values())[:FAULTS]:
        broken_at, known = time.time(), len(lab.calls)
        lab.break_gpu(vm.name)
        repaired = (
            f"SELECT 1 FROM events WHERE machine_id = '{vm.id}' AND event = 'repair.succeeded'"
        )
        await until(rig, partial(rig.query, repaired), 0.25)
        took.append(next(call.at for call in lab.calls[known:] if call.mutating) - broken_at)
    return (
        f"From a fault to its stop call: median {median(took):.2f} s, "
        f"at most {max(took):.2f} s, of {len(took)} faults."
    )


async def outage(rig, gauges, options):
    """Turn many machines off at once, and watch until they are back or the time is up."""
    lab, number = rig.lab, options.evict or options.stop
    turn_off, verb = (lab.evict, "evicted") if options.evict else (lab.stop, "stopped")
    chosen = set(list(lab.vms.values())[-number:])
    lab.timings.start = lab.timings.ec2_restart = START_TAKES
    await gauges.lags()
    began, cpu, known = time.time(), gauges.cpu, len(lab.calls)
    await asyncio.gather(*(turn_off(vm.name) for vm in chosen))

    def back():
        guests = (guest for guest in lab.guests if guest.booted_at > began)
        return sum(guest.vm in chosen and bool(guest.tripwires) for guest in guests)

    await until(rig, lambda: back() == number or time.time() > began + options.watch, 0.5)
    took, calls = time.time() - began, lab.calls[known:]
    return (
        f"Of {number:,} {verb} at once, {back():,} were watched again after {took:.0f} s. "
        f"That took {100 * (gauges.cpu - cpu) / took:.0f}% of a core and {len(calls):,} cloud "
        f"calls, of which the cloud throttled {sum(call.throttled for call in calls):,}; "
        f"lag p99 / max {await gauges.lags(0.99, 1)} ms, peak RSS {gauges.memory[1]:,.0f} MB. "
        + _pace_of_starts(calls, began, options.cloud)
    )


def _pace_of_starts(calls, began, cloud):
    starts = [call.at for call in calls if call.name in STARTS and not call.throttled]
    if len(starts) < 4:
        return f"fleetwatch made {len(starts)} starts."
    later = starts[len(starts) // 2 :]  # the earlier ones include the rate limit's burst
    took = later[-1] - later[0]
    meanwhile = Counter(call.name for call in calls if later[0] <= call.at <= later[-1])
    rates = ", ".join(f"{name} {count / took:.1f}" for name, count in meanwhile.most_common())
    return (
        f"fleetwatch made {len(starts):,} starts, the first after {starts[0] - began:.0f} s, and "
        f"the later half at {(len(later) - 1) / took:.2f} a second; "
        f"its share of the rate limit is {STARTS_A_SECOND[cloud]:.2f}. "
        f"Calls a second in that half: {rates}."
    )


async def step(size, options):
    """Prints its row. Returns remarks and problems."""
    gc.collect()
    async with open_rig(Timings.quick(), 0, LightLab) as rig:
        rig.lab.page_size = PAGE
        for number in range(size):
            await rig.lab.add(f"gpu-{number:05}", options.cloud)
            await asyncio.sleep(0)
        restart = "always" if options.stop else None
        rig.config.write_text(rig.lab.config(interval=f"{INTERVAL}s", restart=restart))
        began = time.monotonic()
        await rig.start(("-c", TIMING_LAG))
        gauges, remarks = Gauges(rig), []
        first = await first_round(rig, gauges, began)
        sizes, steady = [], ("", "{:,.0f} ({:,.0f})".format(*gauges.memory), "", "", "", "")
        if options.cycles:
            sizes, steady = await quiet_cycles(rig, gauges, options.cycles)
        row(f"{size:,}", *first, *steady)
        problems = [f"a quiet fleet got a {call.name} call" for call in rig.lab.actions[:1]]
        if f"{size} healthy" not in rig.out.read_text().replace(",", ""):
            problems.append(f"not all of {size:,} were found healthy in the first round")
        if options.cycles > 1:
            remarks.append(f"RSS after each cycle, MB: {', '.join(f'{n:.1f}' for n in sizes)}.")
        if size == max(options.sizes):
            remarks += [await faults(rig)] if options.faults else []
            if options.evict or options.stop:
                remarks.append(await outage(rig, gauges, options))
        if code := await rig.end(signal.SIGTERM):
            problems.append(f"the daemon ended with status {code}")
        return [
            f"At {size:,} machines. {remark}" for remark in remarks
        ], problems + rig.tracebacks()


def row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES)
    parser.add_argument("--cloud", choices=CLOUDS, default="azure")
    parser.add_argument("--cycles", type=int, default=1, help="quiet ones, at each size; may be 0")
    parser.add_argument("--no-faults", dest="faults", action="store_false")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--evict", type=int, default=0, help="this many, of the largest fleet")
    how.add_argument("--stop", type=int, default=0, help="likewise")
    parser.add_argument("--watch", type=float, default=120, help="at most, in seconds, after that")
    options = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    if most_files < max(options.sizes) + 1024:
        parser.error(f"raise `ulimit -Hn` to {max(options.sizes) + 1024}, or give smaller --sizes")
    gc.set_threshold(10_000, 10, 1 << 30)  # this process's pauses would count against the daemon
    row(*COLUMNS)
    row(*["---:"] * len(COLUMNS))
    results = [asyncio.run(step(size, options)) for size in sorted(options.sizes)]
    print("", *(remark for remarks, _ in results for remark in remarks), sep="\n")
    conclude([problem for _, problems in results for problem in problems])


if __name__ == "__main__":
    main()

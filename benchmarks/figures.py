"""Samples as a row of the table in docs/performance.md, and the clocks that take them."""

import asyncio
import ctypes
import math
import time
from statistics import median

HEADING = "| measure | target | result | met |\n|---|---|---|---|"


def row(measure, result, target="", met=None):
    """A row without a target is there for comparison."""
    verdict = "" if met is None else "yes" if met else "**no**"
    return f"| {measure} | {target} | {result} | {verdict} |"


def spread(samples, unit="", digits=2):
    """The median, and the range."""
    middle, low, high = (f"{statistic(samples):.{digits}f}" for statistic in (median, min, max))
    return f"{middle}{unit} ({low} to {high})"


def p95(samples):
    return sorted(samples)[math.ceil(0.95 * len(samples)) - 1]


def cpu_seconds(pid):
    """Of all a running process's threads, and finer than the ticks in /proc."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(pid)
    return time.clock_gettime(clock.value)


async def until(condition, what, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit(f"FAILED: waited {seconds} s for {what}")
        await asyncio.sleep(0.1)

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

PROGRAM = """
import asyncio, gc, weakref
from fleetwatch.util import gc_tuning

class Knot:
    def __init__(self):
        self.itself = self

async def main():
    gc_tuning._CHECK_EVERY = 0
    gc_tuning._BLOCKS_PER_SECOND_OF_REST = 1
    gc_tuning.GcTuner().accept_size()
    full = gc.get_stats()[2]["collections"]
    for _ in range(30):
        passing = [[] for _ in range(50_000)]
        del passing
        await asyncio.sleep(0.001)
    assert gc.get_stats()[2]["collections"] == full

    knots = [Knot() for _ in range(300_000)]
    oldest = weakref.ref(knots[0])
    del knots
    assert oldest()
    while oldest():
        await asyncio.sleep(0)

asyncio.run(main())
"""

# Ended connections are few beside the whole heap, but each holds much memory.
A_LITTLE_GARBAGE = """
import asyncio, gc, weakref
from fleetwatch.util import gc_tuning

class Knot:
    def __init__(self):
        self.itself = self

async def main():
    gc_tuning._CHECK_EVERY = 0
    gc_tuning._BLOCKS_PER_SECOND_OF_REST = 1e9
    gc_tuning.GcTuner().accept_size()
    knots = [Knot() for _ in range(1000)]
    gc.collect(1)  # now only a full collection can free them
    oldest = weakref.ref(knots[0])
    del knots
    while oldest():
        await asyncio.sleep(0)

asyncio.run(main())
"""


def test_old_garbage_is_collected_once_memory_has_grown_and_not_before():
    subprocess.run([sys.executable, "-c", PROGRAM], check=True, timeout=120)


def test_a_little_old_garbage_is_collected_after_a_rest():
    subprocess.run([sys.executable, "-c", A_LITTLE_GARBAGE], check=True, timeout=120)

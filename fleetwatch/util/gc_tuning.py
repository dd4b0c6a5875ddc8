"""Decide when Python's full garbage collection runs.

A full collection pauses the process for over a second at 10,000 machines. By default Python runs
one whenever enough objects have survived for a while, as every probe's timers do, even if they have
all been freed since. Yet only a full collection frees an SSH connection that has ended, with its
buffers and ciphers, or the engine from before a reload.
"""

import asyncio
import gc
import sys

from fleetwatch.util.aio import monotonic

_YOUNG, _MIDDLE, _NEVER = 10_000, 2, 1 << 30  # most of a probe's objects are gone by then
_CHECK_EVERY = 60
_LONGEST_START = 600
# A pause grows with the heap, and so does the rest after it: about 3 minutes for a small fleet.
_BLOCKS_PER_SECOND_OF_REST = 5000
_URGENT_GROWTH = 1.2  # which cuts the rest short


class GcTuner:
    """Takes over full collections, for as long as the event loop runs."""

    def __init__(self) -> None:
        gc.set_threshold(_YOUNG, _MIDDLE, _NEVER)
        self._baseline, self._rest_until = 0, 0.0
        # Until `accept_size`, the process is starting up, and what it allocates is not garbage.
        self._timer = asyncio.get_running_loop().call_later(_LONGEST_START, self._collect_if_grown)

    def start_over(self) -> None:
        """Between two engines: free the old one, so that the new one can use its memory."""
        gc.collect()
        self._check_after(_LONGEST_START)

    def accept_size(self) -> None:
        """Treat the memory now allocated as in use, and measure growth from here."""
        self._baseline = sys.getallocatedblocks()
        self._rest_until = monotonic() + self._baseline / _BLOCKS_PER_SECOND_OF_REST
        self._check_after(_CHECK_EVERY)

    def _collect_if_grown(self) -> None:
        allowed = 1 if monotonic() >= self._rest_until else _URGENT_GROWTH
        if sys.getallocatedblocks() > self._baseline * allowed:
            gc.collect()
            self.accept_size()
        else:
            self._check_after(_CHECK_EVERY)

    def _check_after(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._collect_if_grown)

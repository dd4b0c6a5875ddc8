"""Run Python's full garbage collection only when memory use has grown.

A full collection pauses the process for over a second at 10,000 machines. By default Python runs
one whenever enough objects have survived for a while, as every probe's timers do, even if they have
all been freed since.
"""

import asyncio
import gc
import sys

_YOUNG, _NEVER = 2000, 1 << 30
_GROWTH = 1.2
_CHECK_EVERY = 60


class GcTuner:
    """Takes over full collections, for as long as the event loop runs."""

    def __init__(self) -> None:
        gc.set_threshold(_YOUNG, 10, _NEVER)
        self.accept_size()
        self._collect_if_grown()

    def accept_size(self) -> None:
        """Treat the memory now allocated as in use, and measure growth from here."""
        self._baseline = sys.getallocatedblocks()

    def _collect_if_grown(self) -> None:
        if sys.getallocatedblocks() > self._baseline * _GROWTH:
            gc.collect()
            self.accept_size()
        asyncio.get_running_loop().call_later(_CHECK_EVERY, self._collect_if_grown)

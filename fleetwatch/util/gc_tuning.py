"""Python's full garbage collection, only when there may be something to gain from it.

It stops the process for over a second at 10,000 machines. By default it runs whenever enough
objects have lived a while, as every probe's timers do, even though they have all been freed since.
"""

import asyncio
import gc
import sys

_YOUNG, _NEVER = 2000, 1 << 30
_GROWTH = 1.2
_LOOK_EVERY = 60


class GcTuner:
    """In charge from its making, for as long as the event loop runs."""

    def __init__(self) -> None:
        gc.set_threshold(_YOUNG, 10, _NEVER)
        self.accept_size()
        self._look()

    def accept_size(self) -> None:
        """What has grown so far is in use."""
        self._least = sys.getallocatedblocks()

    def _look(self) -> None:
        if sys.getallocatedblocks() > self._least * _GROWTH:
            gc.collect()
            self.accept_size()
        asyncio.get_running_loop().call_later(_LOOK_EVERY, self._look)

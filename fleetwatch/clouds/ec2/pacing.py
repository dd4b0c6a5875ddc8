"""Keeps our actions within EC2's request rates, which the account's other tools also live on."""

import asyncio
import time

from fleetwatch.clouds.reporting import error
from fleetwatch.model.operation import Trouble

_LONGEST_WAIT_SECONDS = 20  # any longer, and the decision to act should be made afresh


class Pacer:
    """A token bucket whose callers queue in order."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._gap = 1 / per_second
        # A token short of the burst, as requests do not arrive as evenly as they leave.
        self._head_start = (burst - 2) * self._gap
        self._full_at = 0.0

    async def turn(self) -> None:
        now = time.monotonic()
        wait = self._full_at - self._head_start - now
        if wait > _LONGEST_WAIT_SECONDS:
            cause = "too many calls are queued for EC2's rate limit"
            raise error(Trouble.THROTTLED, "Paced", cause, retry_after=wait)
        self._full_at = max(self._full_at, now) + self._gap
        await asyncio.sleep(max(wait, 0))

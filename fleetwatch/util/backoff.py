"""How long to wait before trying again."""

import math
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime


def backoff(doublings: int, *, first: float, longest: float) -> float:
    """Seconds to wait: `first`, doubled `doublings` times, and never more than `longest`."""
    return min(first * 2.0 ** min(doublings, 64), longest)  # a stored count may overflow a float


def parse_retry_after(header: str | None) -> float | None:
    """Seconds to wait, from a number or a date. None if the header is missing or holds neither."""
    if header is None:
        return None
    with suppress(ValueError):
        seconds = float(header)
        return seconds if 0 <= seconds < math.inf else None
    with suppress(ValueError, OverflowError):
        return max(0, parsedate_to_datetime(header).timestamp() - time.time())
    return None

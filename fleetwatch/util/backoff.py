"""Exponential back-off."""


def backoff(doublings: int, *, first: float, longest: float) -> float:
    """Seconds to wait: `first`, doubled so many times, and never more than `longest`."""
    return min(first * 2.0 ** min(doublings, 64), longest)  # a stored count may overflow a float

"""Lists, as people read them."""

from collections.abc import Sequence

from fleetwatch.model.text import and_more


def some(names: Sequence[str], most: int = 3) -> str:
    """For example "a, b and c", or "a, b, c and 2 more"."""
    if len(names) > most:
        return ", ".join(names[:most]) + and_more(len(names) - most)
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))

"""Lengths of time and lists, as people read them."""

from collections.abc import Sequence


def length(seconds: float) -> str:
    """To two units: "9 s", "3 min 20 s", "4 h 58 min", "12 d 3 h"."""
    whole = round(seconds)
    for large, size, small, part in (("d", 86400, "h", 3600), ("h", 3600, "min", 60)):
        if whole >= size:
            return _two(whole // size, large, whole % size // part, small)
    return _two(whole // 60, "min", whole % 60, "s") if whole >= 60 else f"{whole} s"


def _two(many: int, unit: str, rest: int, lesser: str) -> str:
    return f"{many:,} {unit}" + (f" {rest} {lesser}" if rest else "")


def some(names: Sequence[str], most: int = 3) -> str:
    shown = [*names[:most], f"{len(names) - most:,} more"] if len(names) > most else [*names]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))

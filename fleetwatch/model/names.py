"""Shorten lists of machine names, using the ranges that a host list accepts."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from fleetwatch.model.hostfile import natural_key
from fleetwatch.model.machine import Machine
from fleetwatch.util.text import and_more, plain

_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)")
_LONGEST_NAME, _HEAD, _TAIL = 25, 14, 8
_MOST_IN_RANGES = 5000  # ranges of more names than this rarely fit, and are slow to build
GAP = "..."


def display_names(machines: Sequence[Machine]) -> dict[str, str]:
    """What to call each machine, by id: its name or, where others share that, its id."""
    uses = Counter(machine.name for machine in machines)
    return {
        machine.id: plain(machine.name if uses[machine.name] == 1 else machine.id)
        for machine in machines
    }


def describe_machines(machines: Sequence[Machine]) -> str:
    """Their names as ranges, cut short if they are many."""
    names = as_ranges(display_names(machines).values())
    short = plain(names, 120)
    return short if short == names else f"{short} ({len(machines):,} in all)"


def as_ranges(names: Iterable[str]) -> str:
    """For example, "head, node[01-16,20]"."""
    families: dict[tuple[str, str], list[str]] = {}
    for name in sorted(set(names), key=natural_key):
        parts = _LAST_NUMBER.fullmatch(name)
        before, number, after = parts.groups() if parts else (name, "", "\0")
        families.setdefault((before, after), []).append(number)
    return ", ".join(
        before + (f"[{_spans(numbers)}]" if len(numbers) > 1 else numbers[0]) + after.strip("\0")
        for (before, after), numbers in families.items()
    )


def _spans(numbers: Sequence[str]) -> str:
    spans: list[list[str]] = []
    for number in numbers:
        if spans and number == str(int(spans[-1][-1]) + 1).zfill(len(spans[-1][0])):
            spans[-1][1:] = [number]
        else:
            spans.append([number])
    return ",".join(map("-".join, spans))


def short_names(full: Iterable[str]) -> dict[str, str]:
    """Cut the middle out of long names, unless two would then look the same."""
    cut = {
        name: name if len(name) <= _LONGEST_NAME else f"{name[:_HEAD]}{GAP}{name[-_TAIL:]}"
        for name in full
    }
    uses = Counter(cut.values())
    return {name: plain(short if uses[short] == 1 else name, 100) for name, short in cut.items()}


def fit_names(full: Sequence[str], width: int) -> str:
    """The names as ranges if those fit in `width`, or else the first few names."""
    if len(full) <= _MOST_IN_RANGES and len(said := as_ranges(full)) <= width:
        return plain(said, width)
    first = list(short_names(full[:8]).values())
    while len(first) > 1 and len(", ".join(first)) + len(" and 10,000 more") > width:
        first.pop()
    return ", ".join(first) + and_more(len(full) - len(first))

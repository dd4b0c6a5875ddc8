"""Thousands of machines in a few rows: those that stand alike are told once."""

import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence

from fleetwatch.model import names
from fleetwatch.model.text import and_more, plain
from fleetwatch.policy.standing import Standing

_FEWEST_FOLDED = 4
_MOST_ROWS = 40
_NUMBERS = re.compile(r"\d+")
_LONGEST_NAME, _HEAD, _TAIL = 25, 14, 8
_MOST_IN_RANGES = 5000  # more seldom fit, and are slow to try
GAP = "..."


def folded(machines: Sequence[Standing]) -> list[list[Standing]]:
    """In the order given, by each group's first."""
    alike = _grouped(
        machines, lambda each: (_rough(each), each.note and _NUMBERS.sub("", each.note))
    )
    rows: list[list[Standing]] = []
    for group in alike:
        rows += [group] if len(group) >= _FEWEST_FOLDED else [[each] for each in group]
    rest = [each for row in rows[_MOST_ROWS:] for each in row]
    return rows[:_MOST_ROWS] + _grouped(rest, _rough)


def _rough(machine: Standing) -> Hashable:
    record = machine.record
    judged = record.verdict, record.verdict and record.urgency
    return record.fleet, record.machine.power, judged, machine.needs_attention


def _grouped(
    machines: Iterable[Standing], key: Callable[[Standing], Hashable]
) -> list[list[Standing]]:
    groups: dict[Hashable, list[Standing]] = {}
    for machine in machines:
        groups.setdefault(key(machine), []).append(machine)
    return list(groups.values())


def short_names(full: Iterable[str]) -> dict[str, str]:
    """Long ones lose their middle, unless two would then look the same."""
    cut = {
        name: name if len(name) <= _LONGEST_NAME else f"{name[:_HEAD]}{GAP}{name[-_TAIL:]}"
        for name in full
    }
    uses = Counter(cut.values())
    return {name: plain(short if uses[short] == 1 else name, 100) for name, short in cut.items()}


def roll_call(full: Sequence[str], room: int) -> str:
    """As ranges if those fit, or else the first few."""
    if len(full) <= _MOST_IN_RANGES and len(said := names.ranges(full)) <= room:
        return plain(said, room)
    first = list(short_names(full[:8]).values())
    while len(first) > 1 and len(", ".join(first)) + len(" and 10,000 more") > room:
        first.pop()
    return ", ".join(first) + and_more(len(full) - len(first))

"""Many machines' names in few words, as `config.hosts` would read them back."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence

from fleetwatch.model.hostfile import natural_key
from fleetwatch.model.machine import Machine
from fleetwatch.model.text import plain

_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,9})([^0-9]*)")


def labels(machines: Sequence[Machine]) -> dict[str, str]:
    """What to call each, by id: its name or, where others share that, its id."""
    uses = Counter(machine.name for machine in machines)
    return {each.id: plain(each.name if uses[each.name] == 1 else each.id) for each in machines}


def named(machines: Sequence[Machine]) -> str:
    """Their names as ranges, cut short if they are many."""
    names = ranges(labels(machines).values())
    short = plain(names, 120)
    return short if short == names else f"{short} ({len(machines):,} in all)"


def ranges(names: Iterable[str]) -> str:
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

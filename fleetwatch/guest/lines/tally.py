"""Many lines about one fault make one symptom."""

from dataclasses import dataclass, replace

from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.rules import rule_for
from fleetwatch.model.text import plain

LONGEST_LINE = 4096
_MOST_MILD, _MOST = 128, 256  # so a flood of mild faults leaves room for a grave one


@dataclass(slots=True)
class _Entry:
    first: Symptom
    count: int = 0


class Tally:
    def __init__(self) -> None:
        self._entries: dict[tuple[str, str], _Entry] = {}

    def add(self, code: str, message: str, line: str, bus_id: str = "") -> None:
        if (code, bus_id) not in self._entries:
            if len(self._entries) >= (_MOST_MILD if is_mild(code) else _MOST):
                return
            evidence = {"line": plain(line)} | ({"bus_id": bus_id} if bus_id else {})
            self._entries[code, bus_id] = _Entry(Symptom(code, message, evidence))
        self._entries[code, bus_id].count += 1

    def has(self, code: str, bus_id: str) -> bool:
        return (code, bus_id) in self._entries

    def withdraw(self, code: str, bus_id: str) -> None:
        self._entries.pop((code, bus_id), None)

    def symptoms(self) -> list[Symptom]:
        return [
            replace(entry.first, evidence={**entry.first.evidence, "count": entry.count})
            for entry in self._entries.values()
        ]


def is_mild(code: str) -> bool:
    rule = rule_for(code)
    return rule is None or rule.verdict in (Verdict.WARN, Verdict.HEALTHY)

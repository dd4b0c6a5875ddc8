"""What the log parsers share: counting a fault's lines, and telling mild faults from serious."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from fleetwatch.model.health import Symptom, Verdict
from fleetwatch.model.rules import rule_for
from fleetwatch.util.text import plain

LONGEST_LINE = 4096
# Two limits, so that a flood of mild faults leaves room for a serious one.
_MOST_MILD_SYMPTOMS, MOST_SYMPTOMS = 128, 256


def is_mild(code: str) -> bool:
    """Whether a symptom with this code is at most a warning."""
    rule = rule_for(code)
    return rule is None or rule.verdict in (Verdict.WARN, Verdict.HEALTHY)


def is_serious(symptom: Symptom) -> bool:
    return symptom.verdict.is_fault if symptom.verdict else not is_mild(symptom.code)


@dataclass(slots=True)
class _Count:
    first: Symptom
    count: int = 0


class SymptomCounter:
    """Makes one symptom, with a count, of all the lines about one fault on one device."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, ...], _Count] = {}

    def add(
        self,
        code: str,
        message: str,
        line: str,
        bus_id: str = "",
        verdict: Verdict | None = None,
        **details: str,
    ) -> None:
        """`verdict` is for a line that is milder than its code. `details` tell faults apart."""
        key = (code, bus_id, *details.values())
        if key not in self._counts:
            evidence = {"line": plain(line)} | ({"bus_id": bus_id} if bus_id else {}) | details
            symptom = Symptom(code, message, evidence, verdict)
            if len(self._counts) >= (MOST_SYMPTOMS if is_serious(symptom) else _MOST_MILD_SYMPTOMS):
                return
            self._counts[key] = _Count(symptom)
        self._counts[key].count += 1

    def has(self, code: str, bus_id: str) -> bool:
        return any(key[:2] == (code, bus_id) for key in self._counts)

    def withdraw(self, codes: Collection[str], bus_id: str) -> None:
        self._counts = {
            key: counted
            for key, counted in self._counts.items()
            if key[0] not in codes or key[1] != bus_id
        }

    def symptoms(self) -> list[Symptom]:
        return [
            replace(counted.first, evidence={**counted.first.evidence, "count": counted.count})
            for counted in self._counts.values()
        ]

"""What came of a command: like outcomes once, the failures last, and one summary line."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fleetwatch.guest.command import Fate, Result
from fleetwatch.model import names
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.text import count, plain, span
from fleetwatch.policy import listing
from fleetwatch.services.exec.selection import Chosen

_COLOURS = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_WORDS = {
    Fate.FAILED: "Failed on",
    Fate.TIMEOUT: "Timed out on",
    Fate.INTERRUPTED: "Interrupted on",
    Fate.LOST: "Lost touch with",
    Fate.UNREACHABLE: "Could not reach",
    Fate.SKIPPED: "Skipped",
}


@dataclass(frozen=True, slots=True)
class Outcome:
    """What came of it on one machine."""

    chosen: Chosen
    result: Result
    rank: int | None = None
    seconds: float | None = None


class Results:
    """What came of it on all of them."""

    def __init__(self, outcomes: Sequence[Outcome], seconds: float) -> None:
        self._outcomes, self._seconds = outcomes, seconds
        label = names.labels([outcome.chosen.machine for outcome in outcomes])
        self._by_result: dict[Result, list[str]] = {}
        self._by_fate: dict[Fate, list[str]] = {fate: [] for fate in Fate}
        for outcome in outcomes:
            name = label[outcome.chosen.machine.id]
            self._by_result.setdefault(outcome.result, []).append(name)
            self._by_fate[outcome.result.fate].append(name)

    @property
    def exit_code(self) -> ExitCode:
        all_done = self._outcomes and len(self._by_fate[Fate.OK]) == len(self._outcomes)
        return ExitCode.OK if all_done else ExitCode.ATTENTION

    @property
    def summary(self) -> str:
        if not self._outcomes:
            return f"Nothing was run: {listing.EMPTY}."
        fates, machines = self._by_fate, count(len(self._outcomes), "machine")
        parts = [f"Done on {len(fates[Fate.OK]):,} of {machines} in {span(self._seconds)}"]
        parts += [
            f"{word} {names.ranges(fates[fate])}" for fate, word in _WORDS.items() if fates[fate]
        ]
        return ". ".join(parts) + "."

    def paragraphs(self) -> Iterator[str]:
        """One for each different result."""
        for result in sorted(self._by_result, key=lambda result: list(Fate).index(result.fate)):
            machines = self._by_result[result]
            number = f" ({len(machines):,})" if len(machines) > 1 else ""
            heading = f"{names.ranges(machines)}{number}: {plain(result.note)}"
            yield "\n".join([heading, *_lines(result.stdout, "  "), *_lines(result.stderr, "! ")])

    def as_json(self) -> dict[str, Any]:
        machines = list(map(_document, self._outcomes))
        return {"machines": machines, "summary": self.summary, "exit_code": self.exit_code}


def _lines(text: str, margin: str) -> list[str]:
    """As text that no terminal will obey, and with a margin, so that none passes for a heading."""
    lines = _COLOURS.sub("", text).removesuffix("\n").split("\n") if text else []
    # Of a progress bar, only its last state.
    return [margin + _harmless(line.rstrip("\r").rpartition("\r")[2]) for line in lines]


def _harmless(line: str) -> str:
    if line.isprintable():
        return line
    return "".join("?" if c != "\t" and unicodedata.category(c)[0] == "C" else c for c in line)


def _document(outcome: Outcome) -> dict[str, Any]:
    machine, result = outcome.chosen.machine, outcome.result
    return {
        "name": machine.name,
        "id": machine.id,
        "fleet": outcome.chosen.fleet.name,
        "rank": outcome.rank,
        "outcome": result.fate,
        "note": result.note,
        "exit_code": result.status,
        "stdout": result.stdout,
        "stderr": result.stderr,
        "truncated": result.truncated,
        "seconds": outcome.seconds and round(outcome.seconds, 2),
    }

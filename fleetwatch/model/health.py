"""What a probe saw, and what we make of it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any

Evidence = Mapping[str, Any]  # must survive a trip through JSON

UNREACHABLE = "ssh.unreachable"  # the code for a machine that does not answer


class Verdict(StrEnum):
    """Worst first."""

    MOVE = "move"
    REBOOT = "reboot"
    UNKNOWN = "unknown"
    WARN = "warn"
    HEALTHY = "healthy"

    @cached_property
    def rank(self) -> int:
        return list(Verdict).index(self)

    @property
    def is_fault(self) -> bool:
        return self in (Verdict.MOVE, Verdict.REBOOT)

    @property
    def is_fit(self) -> bool:
        return self in (Verdict.WARN, Verdict.HEALTHY)


class Urgency(StrEnum):
    """A verdict says what would cure a fault. This says when."""

    NOW = "now"  # the machine cannot work, or spoils work, or has none to lose
    IDLE = "idle"  # running work survives it


_CONSEQUENCES = {
    Verdict.MOVE: "the remedy is a move to new hardware",
    Verdict.REBOOT: "the remedy is a reboot",
    Verdict.UNKNOWN: "nothing is done on a guess",
    Verdict.WARN: "no action is taken",
    Verdict.HEALTHY: "no action is needed",
}


@dataclass(frozen=True, slots=True)
class Symptom:
    """Something seen, before a rule has judged it."""

    code: str
    message: str
    evidence: Evidence = field(default_factory=dict)
    verdict: Verdict | None = None  # for the user's own checks and patterns, which bring theirs


@dataclass(frozen=True, slots=True)
class Finding:
    code: str
    verdict: Verdict
    message: str
    evidence: Evidence = field(default_factory=dict)
    urgency: Urgency | None = None  # of a fault

    @property
    def is_ssh_failure(self) -> bool:
        """Whether it says that we could not log in to this machine, for whatever cause."""
        return self.code.startswith("ssh.")

    @property
    def sentence(self) -> str:
        when = ", once it is idle" if self.urgency is Urgency.IDLE else ""
        return f"{self.message}; {_CONSEQUENCES[self.verdict]}{when}."

    def as_json(self) -> dict[str, Any]:
        return {
            "code": self.code,
            "verdict": self.verdict.value,
            "urgency": self.urgency and self.urgency.value,
            "message": self.sentence,
            "evidence": dict(self.evidence),
        }


def most_urgent(findings: Iterable[Finding]) -> Urgency | None:
    urgencies = {finding.urgency for finding in findings}
    return next((urgency for urgency in Urgency if urgency in urgencies), None)


def worst_verdict(findings: Iterable[Finding]) -> Verdict:
    if not findings:
        return Verdict.HEALTHY  # the usual case, asked many times of every machine
    verdicts = (finding.verdict for finding in findings)
    return min(verdicts, key=lambda verdict: verdict.rank, default=Verdict.HEALTHY)

"""What a drill found: as text, as JSON and as an exit code."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.text import Text

from fleetwatch.model.drill import DrillCheck, DrillOutcome
from fleetwatch.model.events import Entry
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.reports.terminal import render, wrap_prose
from fleetwatch.services.drill.plan import DrillPlan
from fleetwatch.util.text import plain, precise_duration

_MARKS = {
    DrillOutcome.PASS: ("pass", "green"),
    DrillOutcome.FAIL: ("FAIL", "red"),
    DrillOutcome.NOT_SEEN: ("not seen", "none"),
}
_MESSAGE_LIMIT = 2000


@dataclass(frozen=True, slots=True)
class DrillResult:
    """A drill's checks, and how it left the machine."""

    plan: DrillPlan
    checks: Sequence[DrillCheck]
    events: Sequence[Entry]  # none if the order was never given
    took: float
    is_finished: bool  # neither the timeout nor a signal cut it short
    owes_start: bool
    order_stands: bool
    is_withdrawn: bool  # it was interrupted before the first call

    @property
    def has_failed(self) -> bool:
        return any(check.outcome is DrillOutcome.FAIL for check in self.checks)

    @property
    def exit_code(self) -> ExitCode:
        is_whole = self.is_finished and not (self.order_stands or self.owes_start)
        return ExitCode.OK if is_whole and not self.has_failed else ExitCode.ATTENTION

    @property
    def summary(self) -> str:
        counts, name = Counter(check.outcome for check in self.checks), self.plan.machine.name
        verdict = "passed" if self.exit_code is ExitCode.OK else "was cut short"
        summary = (
            f"The drill {'failed' if self.has_failed else verdict} after "
            f"{precise_duration(self.took)}: {counts[DrillOutcome.PASS]} passed, "
            f"{counts[DrillOutcome.FAIL]} failed, {counts[DrillOutcome.NOT_SEEN]} not seen."
        )
        finish = f"The daemon or the next sweep will do that, or run `fleetwatch up {name}` now."
        if not self.events:
            summary += f" {name} was not touched."
        elif self.owes_start:
            summary += f" {name} may be off, and fleetwatch owes it a start. {finish}"
        elif self.is_withdrawn:
            summary += (
                f" The order is withdrawn, so no stop of {name} will begin. If it was drained, the "
                f"daemon or the next sweep runs `ready`, or run `fleetwatch up {name}` now."
            )
        elif self.order_stands:
            summary += f" {name} has yet to be put back to work. {finish}"
        return plain(summary, _MESSAGE_LIMIT)

    def as_json(self) -> dict[str, Any]:
        checks = [
            {
                "check": check.name,
                "status": check.outcome,
                "seconds": None if check.seconds is None else round(check.seconds, 1),
                "message": plain(check.message, _MESSAGE_LIMIT),
                "hint": plain(check.hint, _MESSAGE_LIMIT) or None,
            }
            for check in self.checks
        ]
        return {
            "fleet": self.plan.fleet.name,
            "machine": self.plan.machine.name,
            "machine_id": self.plan.machine.id,
            "cloud": self.plan.fleet.cloud,
            "remedy": self.plan.remedy,
            "evict": self.plan.evicts,
            "checks": checks,
            "events": self.events,
            "seconds": round(self.took, 1),
            "owed_start": self.owes_start,
            "summary": self.summary,
            "exit_code": self.exit_code,
        }

    def __str__(self) -> str:
        times = [_time(check.seconds) for check in self.checks]
        width, lines = max(map(len, times)), [Text()]
        for check, time in zip(self.checks, times, strict=True):
            mark, style = _MARKS[check.outcome]
            lead = f"{mark:8}  {check.name:12}  {time:>{width}}  "
            lines.append(Text(wrap_prose(plain(check.message, _MESSAGE_LIMIT), lead)))
            lines[-1].stylize(style, 0, len(mark))
            if check.hint:
                hint = plain(check.hint, _MESSAGE_LIMIT)
                lines.append(Text(wrap_prose(hint, "hint: ".rjust(len(lead)))))
        return render([*lines, Text(), Text(wrap_prose(self.summary))])


def _time(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.1f} s" if seconds < 10 else precise_duration(seconds)

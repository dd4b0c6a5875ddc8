"""How things stand, for whoever ran the engine."""

from dataclasses import dataclass

from fleetwatch.model.exit_code import ExitCode
from fleetwatch.policy.standing import Standing

_PRECEDENCE = (ExitCode.USAGE, ExitCode.UNREACHABLE, ExitCode.BUSY, ExitCode.ATTENTION)


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong with a fleet as a whole."""

    fleet: str | None
    message: str
    exit_code: ExitCode
    urgent: bool = False  # no event has told of it, so even a quiet sweep must

    def __str__(self) -> str:
        return f"fleet {self.fleet}: {self.message}" if self.fleet else self.message


@dataclass(frozen=True, slots=True)
class Outcome:
    machines: list[Standing]
    problems: list[Problem]
    abandoned: list[Standing]  # left off or drained by a fleet that is no longer in the config

    @property
    def is_urgent(self) -> bool:
        return bool(self.abandoned) or any(problem.urgent for problem in self.problems)

    @property
    def exit_code(self) -> ExitCode:
        codes = {problem.exit_code for problem in self.problems}
        if self.abandoned or any(machine.needs_attention for machine in self.machines):
            codes.add(ExitCode.ATTENTION)
        return next((code for code in _PRECEDENCE if code in codes), ExitCode.OK)

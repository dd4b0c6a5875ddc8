"""How things stand, for whoever ran the engine."""

from dataclasses import dataclass

from fleetwatch.model.exit_code import ExitCode, worst
from fleetwatch.policy.problems import Problem
from fleetwatch.policy.standing import Standing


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
        return worst(codes)

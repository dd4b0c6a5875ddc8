from collections.abc import Callable
from dataclasses import dataclass, replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import Symptom
from fleetwatch.model.report import Report


@dataclass(frozen=True, slots=True)
class Probe:
    """`script` is POSIX sh. It may use `limited COMMAND`, and `$root` before /proc and /sys."""

    name: str
    script: str
    parse: Callable[[str, Report], Report]  # adds what the script printed to the report
    applies: Callable[[Fleet], bool] = lambda fleet: True


def with_symptom(report: Report, code: str, message: str) -> Report:
    return replace(report, symptoms=(*report.symptoms, Symptom(code, message)))

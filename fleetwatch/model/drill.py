"""A drill: what its order carries, and what it finds."""

from dataclasses import dataclass
from enum import StrEnum

DRILL = "drill"  # the code of a drill's repair, in its events


@dataclass(frozen=True, slots=True)
class Drill:
    """Makes an order a drill: a repair of a healthy machine, which counts against nothing."""

    begin_by: float  # after this nobody is watching, so a machine that is untouched stays so
    evicts: bool = False  # the cloud is asked to evict the machine, in place of the stop


class DrillOutcome(StrEnum):
    """How one check went. The values are public."""

    PASS = "pass"
    FAIL = "fail"
    NOT_SEEN = "not_seen"


@dataclass(frozen=True, slots=True)
class DrillCheck:
    """One step of the repair, or one assumption about the cloud, and whether it held."""

    name: str
    outcome: DrillOutcome
    message: str
    seconds: float | None = None  # how long it took, or how late it showed
    hint: str = ""


def passed(name: str, message: str, seconds: float | None = None) -> DrillCheck:
    return DrillCheck(name, DrillOutcome.PASS, message, seconds)


def failed(name: str, message: str, hint: str, seconds: float | None = None) -> DrillCheck:
    return DrillCheck(name, DrillOutcome.FAIL, message, seconds, hint)


def not_seen(name: str, message: str, hint: str = "", seconds: float | None = None) -> DrillCheck:
    return DrillCheck(name, DrillOutcome.NOT_SEEN, message, seconds, hint)


REPORT_IT = "run the drill with --record FILE, and attach that file to a bug report"

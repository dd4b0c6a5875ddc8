"""What is wrong with a fleet as a whole. `status`, `sweep` and the alerts all go by this list."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.config.settings import Fleet
from fleetwatch.model.alarms import Alarm, AlarmCause
from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.policy import listings


class ProblemCode(StrEnum):
    """The values are public (docs/status.md)."""

    STALE = "stale"
    UNREACHABLE = "unreachable"
    EMPTY = "empty"
    SILENT = "silent"
    STORM = "storm"
    JOB_FAILING = "job_failing"
    QUEUE = "queue"
    VACANCY = "vacancy"
    COMMAND = "command"  # a `move` or `reboot` command was cut short
    DAEMON = "daemon"  # any other that the process which acts on the fleet has met


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong with a fleet as a whole."""

    fleet: str | None  # None: it is of no fleet in the config
    message: str
    exit_code: ExitCode = ExitCode.ATTENTION
    code: ProblemCode = ProblemCode.DAEMON
    urgent: bool = False  # no event has told of it, so even a quiet sweep must
    finding: str = ""  # of a storm: the code that its machines share

    def __str__(self) -> str:
        return f"fleet {self.fleet}: {self.message}" if self.fleet else self.message


def fleet_problems(fleet: Fleet, state: FleetRecord) -> Iterator[Problem]:
    """Those that its listings, its probes and its queue have shown."""
    name = fleet.name
    if state.size == 0 and not fleet.by_api_alone:
        yield Problem(name, listings.NO_MACHINE_MATCHES, code=ProblemCode.EMPTY)
    if state.silent:
        message = "most of its running machines do not answer SSH, so none is rebooted for silence"
        yield Problem(name, message, code=ProblemCode.SILENT)
    for finding, storm in state.storms.items():
        message = f"a storm of {finding}: its machines are repaired {storm.batch} at a time"
        yield Problem(name, message, code=ProblemCode.STORM, finding=finding)
    if fleet.queue is None:
        return  # a queue that has left the config is never read again, so nothing would clear these
    if state.work.all_failing:
        message = "many of its workers fail alike, so suspect the job"
        yield Problem(name, message, ExitCode.OK, ProblemCode.JOB_FAILING)
    if state.work.problem:
        message = f"its queue cannot be read: {state.work.problem}"
        yield Problem(name, message, code=ProblemCode.QUEUE)


def alarm_problem(fleet: str, alarm: Alarm) -> Problem:
    code = ProblemCode.COMMAND if alarm.cause is AlarmCause.COMMAND else ProblemCode.DAEMON
    return Problem(fleet, alarm.message, alarm.exit_code, code, urgent=alarm.stops_work)

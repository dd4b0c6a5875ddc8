"""Something that keeps fleetwatch itself from doing its job."""

from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.exit_code import ExitCode


class AlarmCause(StrEnum):
    """What has gone wrong inside fleetwatch."""

    BUG = "bug"  # a task has failed, and is being tried again
    STORE = "store"  # the store cannot be written, as on a full disk
    STORE_AWAY = "store_away"  # the database does not answer, and a restart would not help
    LOG = "log"  # the event log is behind; repairs go on
    COMMAND = "command"  # a `move` or `reboot` command was cut short


@dataclass(frozen=True, slots=True)
class Alarm:
    """A failure of fleetwatch itself, which `status`, the page and the notifications all show."""

    fleet: str | None  # None: every fleet that the process holds
    cause: AlarmCause
    message: str
    machine_ids: frozenset[str] = frozenset()  # the machines that go unwatched meanwhile

    @property
    def stops_work(self) -> bool:
        return self.cause in (AlarmCause.BUG, AlarmCause.STORE, AlarmCause.STORE_AWAY)

    @property
    def exit_code(self) -> ExitCode:
        is_store = self.cause in (AlarmCause.STORE, AlarmCause.STORE_AWAY)
        return ExitCode.UNREACHABLE if is_store else ExitCode.ATTENTION


# The alarms of the process that holds a fleet's lease, so that `status` on other hosts sees them.
HOLDERS_ALARMS = DocumentKind("alarm", Alarm)
CUT_SHORT = DocumentKind("cut_short", Alarm)  # by machine id, until the machine is healthy

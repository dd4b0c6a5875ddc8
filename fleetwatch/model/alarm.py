"""Something that keeps fleetwatch itself from doing its job."""

from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.exit_code import ExitCode
from fleetwatch.model.papers import Folder


class Cause(StrEnum):
    BUG = "bug"  # a task has failed, and is being tried again
    STORE = "store"  # it cannot be written, as on a full disk
    STORE_AWAY = "store_away"  # the database does not answer, which no restart would mend
    LOG = "log"  # the event log is behind; repairs go on
    COMMAND = "command"  # a `move` or `reboot` command was cut short


@dataclass(frozen=True, slots=True)
class Alarm:
    fleet: str | None  # None: all that the process holds
    cause: Cause
    message: str
    machine_ids: frozenset[str] = frozenset()  # of those that nobody watches meanwhile

    @property
    def stops_work(self) -> bool:
        return self.cause in (Cause.BUG, Cause.STORE, Cause.STORE_AWAY)

    @property
    def exit_code(self) -> ExitCode:
        is_store = self.cause in (Cause.STORE, Cause.STORE_AWAY)
        return ExitCode.UNREACHABLE if is_store else ExitCode.ATTENTION


# Those of a fleet's holder, for `status` on other hosts. They end with their process.
HOLDERS_ALARMS = Folder("alarm", Alarm)
CUT_SHORT = Folder("cut_short", Alarm)  # by machine id, until it is well again

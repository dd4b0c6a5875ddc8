"""Why something that is needed is not being done."""

from dataclasses import dataclass
from enum import StrEnum


class BlockCode(StrEnum):
    """The values are stored, and are the public `code` of events (docs/events.md)."""

    # Of any action
    HOLD = "hold"
    OVERLAP = "overlap"  # another fleet selects the machine too
    OBSERVE = "observe"  # observe mode, or a dry run
    CANNOT = "cannot"  # the cloud or the config does not allow it
    CLOUD = "cloud"  # the cloud cannot be read
    RESTART_IF = "restart_if"  # that hook said no
    DOWN = "down"  # a person wants the machines off

    # Of a repair
    OWN_MACHINE = "own_machine"  # fleetwatch runs on it
    HANDOVER = "handover"  # likewise, but the engine can pass the fleet to another replica
    PARKED = "parked"
    MASS_STOP = "mass_stop"  # perhaps stopped on purpose, so the audit log is awaited
    RESTARTS = "restarts"  # it keeps going off after each start
    BUSY = "busy"  # running work survives the fault
    CONFIRMING = "confirming"  # it ends within moments, so it is neither stored nor logged
    REFUSED = "refused"  # by the cloud
    COMES_BACK = "comes_back"  # the cloud will start it again by itself
    STORM = "storm"
    CAPACITY = "capacity"  # it can still work, and its like cannot be started
    LIMIT = "limit"  # the disruption budget is spent
    BUDGET = "budget"  # no longer given; the first release stored it for a machine we now park

    # Of a launch that would fill a vacancy
    DELETED = "deleted"  # by a person
    CAUSE_UNKNOWN = "cause_unknown"  # so a person may have deleted it

    # Of a job
    SIZE = "size"  # too few machines are fit for work
    UNATTENDED = "unattended"  # this process will not stay to see it through
    UNCONFIRMED = "unconfirmed"  # a member may still be running
    SILENT = "silent"  # a member does not answer
    UNSEARCHED = "unsearched"  # a machine that does not answer may be running it
    DUPLICATE = "duplicate"  # another copy of it is running
    FOREIGN = "foreign"  # another fleet runs a job of this name
    RENAMED = "renamed"  # its command still runs under its old name
    REMOVED = "removed"  # from the config
    RETRIES = "retries"  # none is left

    @property
    def is_queued(self) -> bool:
        """Whether it ends when another machine's repair does."""
        return self in (BlockCode.LIMIT, BlockCode.STORM, BlockCode.CAPACITY)


@dataclass(frozen=True, slots=True)
class Block:
    """A guard's refusal: a code for programs, and a reason for people."""

    code: BlockCode
    reason: str

"""A job's progress on one member, and the evidence that is kept when it stalls."""

from dataclasses import dataclass
from typing import Any

OUTPUT = "output"  # the value of `progress` that means the command's own output


@dataclass(frozen=True, slots=True)
class ProcessState:
    """One of a job's processes, as /proc shows it."""

    pid: int
    name: str
    state: str  # the kernel's letter, such as R, S, D or T
    waits_in: str = ""  # the kernel function, if it sleeps in one


@dataclass(frozen=True, slots=True)
class ProgressReading:
    """One look at a member that answered."""

    mark: str  # changes whenever the member makes progress; empty while there is no file
    uptime: float  # the machine's, which no setting of its clock moves
    age: float = 0  # of the last change, by the machine's clock; never used to declare a stall
    processes: tuple[ProcessState, ...] = ()
    last_output: str = ""
    problem: str = ""  # why the file cannot be read


@dataclass(frozen=True, slots=True)
class Progress:
    """What the readings of one member have shown so far."""

    mark: str
    since: float  # when this mark was first read
    since_uptime: float
    read_at: float
    changed_at: float  # our best estimate of when the mark changed, to tell who stopped first
    changes: int = 0
    quiet: float = 0  # for how long the mark is known to have stayed the same
    is_read: bool = True  # False: the latest attempt to read it failed
    problem: str = ""


@dataclass(frozen=True, slots=True)
class Stall:
    """One member as it was when its stall was declared, before it was signalled."""

    quiet: float
    processes: tuple[ProcessState, ...] = ()
    last_output: str = ""
    suspicion: str = ""  # why it seems to have stopped first; completes "on this machine, ..."

    def as_json(self) -> dict[str, Any]:
        return {
            "quiet_s": round(self.quiet),
            "processes": [
                {
                    "pid": process.pid,
                    "name": process.name,
                    "state": process.state,
                    "waits_in": process.waits_in or None,
                }
                for process in self.processes
            ],
            "last_output": self.last_output,
            "suspicion": self.suspicion or None,
        }

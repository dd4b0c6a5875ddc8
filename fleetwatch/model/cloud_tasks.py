"""A task of a cloud's own scheduler, such as Azure Batch, and the nodes that ran it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TaskPlacement:
    """One node's part in a task. Times are by the cloud's wall clock."""

    machine_id: str  # only a prefix, if the node was gone before this process saw it
    machine: str  # its name
    subtask: int  # 0 is the primary
    began: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class CloudTask:
    """A task. We store it for `why`, because the scheduler deletes a task along with its job."""

    job: str
    id: str
    pool: str
    state: str  # as Batch names it
    began: float | None = None  # its latest run
    ended: float | None = None
    exit_code: int | None = None
    failure: str | None = None  # set if it has ended and failed: Batch's code and message
    retries: int = 0
    placements: tuple[TaskPlacement, ...] = ()  # once stored, those of earlier runs too

    @property
    def key(self) -> str:
        return f"{self.job}/{self.id}"

"""A task of a cloud's own scheduler, such as Azure Batch, and the nodes that ran it."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class TaskPlacement:
    """One node's part in a task. Times are by the cloud's wall clock."""

    machine_id: str  # only the start of it, if the node had gone before this process saw it
    machine: str  # its name
    subtask: int  # 0 is the primary
    began: float | None = None
    ended: float | None = None
    exit_code: int | None = None
    failure: str | None = None


@dataclass(frozen=True, slots=True)
class CloudTask:
    """Stored because the scheduler forgets a task with its job, and `why` is asked later."""

    job: str
    id: str
    pool: str
    state: str  # Batch's own word
    began: float | None = None  # its latest run
    ended: float | None = None
    exit_code: int | None = None
    failure: str | None = None  # set if it has ended and failed: Batch's code and message
    retries: int = 0
    placements: tuple[TaskPlacement, ...] = ()  # once stored, those of earlier runs too

    @property
    def key(self) -> str:
        return f"{self.job}/{self.id}"

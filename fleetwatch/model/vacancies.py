"""The place that a deleted machine has left in its fleet."""

from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.cloud_calls import CloudFailure
from fleetwatch.model.documents import DocumentKind
from fleetwatch.model.repair import Attempt, BlockCode, CallState


class VacancyCause(StrEnum):
    """Why a place is empty."""

    EVICTED = "evicted"
    PLATFORM = "platform"
    REPLACED = "replaced"  # we gave it up for its faults
    REQUESTED = "requested"  # a person deleted it
    UNKNOWN = "unknown"
    UNRECORDED = "unrecorded"  # the audit log has had time to catch up, and names nobody
    FORSAKEN = "forsaken"  # the service that owned the machine has not replaced it
    SHORT = "short"  # no machine was lost, but the fleet is below its size

    @property
    def may_be_intended(self) -> bool:
        """Whether a person may want the place left empty."""
        return self in (
            VacancyCause.REQUESTED,
            VacancyCause.UNKNOWN,
            VacancyCause.UNRECORDED,
            VacancyCause.FORSAKEN,
        )


@dataclass(frozen=True, slots=True)
class Vacancy:
    """An empty place in a fleet, and the launch or `replace` command that is to fill it."""

    key: str  # the lost machine's id, if we watched it go
    name: str
    loss: VacancyCause
    since: float
    machine_id: str | None = None
    ref: str = ""  # in lower case; on Azure, a recreated machine has the same ref
    ordered: bool = False  # a person ordered the replacement, so observe mode does not block it
    spot: bool = False  # it was a spot machine, and we had seen it running
    owner: str = ""  # the service that fills it, if we do not
    codes: tuple[str, ...] = ()  # of the faults that the machine was replaced for
    attempts: tuple[Attempt, ...] = ()  # its successor carries on with the same count of repairs

    call: CallState = CallState.NONE
    called_at: float = 0
    tries: int = 0
    # Selects the launch request and its token. It grows only once the last launch is known to have
    # left no machine.
    choice: int = 0
    failure: CloudFailure | None = None
    failures_told: tuple[str, ...] = ()  # the cloud's codes, so that each is logged once
    retry_at: float = 0
    successor: str | None = None
    block: BlockCode | None = None  # the last one logged
    holds_slot: bool = False  # it counts as a repair under way


VACANCIES = DocumentKind("vacancy", Vacancy)

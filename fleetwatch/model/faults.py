"""The record of past faults, which finds repeat offenders and supplies facts for support."""

from dataclasses import dataclass
from enum import StrEnum

from fleetwatch.model.documents import DocumentKind


@dataclass(frozen=True, slots=True)
class FaultyCard:
    """A card that a fault names. What nvidia-smi could no longer read is left empty."""

    uuid: str
    bus_id: str
    identity: str | None  # None for a vGPU
    serial: str = ""
    model: str = ""
    vbios: str = ""
    volatile_errors: int | None = None  # uncorrectable, since the driver loaded
    lifetime_errors: int | None = None


@dataclass(frozen=True, slots=True)
class FaultDetail:
    """One finding of a fault."""

    code: str
    message: str
    line: str = ""  # of the log that showed it


@dataclass(frozen=True, slots=True)
class FaultRecord:
    """What was wrong with one boot of a machine, and the hardware that it was on."""

    machine_id: str
    machine: str
    ref: str
    scope: str
    size: str
    boot_id: str
    found: float
    # When the machine was first found faulty. Boots with no fit probe between them share it, and
    # count as one fault.
    began: float
    details: tuple[FaultDetail, ...] = ()
    cards: tuple[FaultyCard, ...] = ()
    physical_host: str | None = None
    driver: str = ""

    @property
    def key(self) -> str:
        return f"{self.machine_id}/{self.boot_id}"


FAULTS = DocumentKind("fault", FaultRecord, is_history=True)


class OffenderKind(StrEnum):
    """What faults are counted by. The values are public."""

    CARD = "card"
    HOST = "host"
    MACHINE = "machine"


@dataclass(frozen=True, slots=True)
class Offender:
    """A machine, card or physical host that has had several faults lately."""

    kind: OffenderKind
    id: str
    faults: int
    last_found: float
    machines: tuple[str, ...]  # the names of those that had the faults, latest first
    codes: tuple[str, ...]

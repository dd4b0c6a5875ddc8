"""Whether a machine is fit for work, and if not, why.

There is one list of objections. `wait`, a job and a queue each ignore the few that do not matter to
their kind of work. A hold is not an objection: it stops fleetwatch, not the machine's work.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from fleetwatch.model.hostfile import private_address
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord


class Unfit(StrEnum):
    """Why a machine is not fit. The codes that apply to a queue are public, in docs/web.md."""

    GONE = "gone"
    REPAIRING = "repairing"
    NOT_RUNNING = "not_running"
    UNJUDGED = "unjudged"
    FAULTY = "faulty"
    EVICTING = "evicting"
    NOT_READY = "not_ready"
    FAILS_FAST = "fails_fast"
    WINDOWS = "windows"
    NO_ADDRESS = "no_address"
    NO_BOOT_ID = "no_boot_id"


@dataclass(frozen=True, slots=True)
class Objection:
    """One reason not to give a machine work."""

    code: Unfit
    reason: str


class Use(Enum):
    """What the machine is wanted for."""

    QUEUE = auto()  # a queue asks whether to give its worker a task
    HOST_FILE = auto()  # `wait` and `hosts` hand over its address
    JOB = auto()  # fleetwatch launches a job on it


_OVERLOOKED: Mapping[Use, set[Unfit]] = {
    # The worker connects to the queue, so nothing needs to reach the machine.
    Use.QUEUE: {Unfit.WINDOWS, Unfit.NO_ADDRESS, Unfit.NO_BOOT_ID},
    # A queue's counts apply only to that queue's work, and only a job needs a boot id.
    Use.HOST_FILE: {Unfit.FAILS_FAST, Unfit.NO_BOOT_ID},
    Use.JOB: {Unfit.FAILS_FAST},
}


def is_fit_for(record: MachineRecord, use: Use) -> bool:
    return why_unfit(record, use) is None


def why_unfit(record: MachineRecord, use: Use) -> Objection | None:
    relevant = (
        objection for objection in _objections(record) if objection.code not in _OVERLOOKED[use]
    )
    return next(relevant, None)


def _objections(record: MachineRecord) -> Iterator[Objection]:
    """Every objection to the machine, the most informative first."""
    machine, repair = record.machine, record.repair
    if record.departed:
        yield Objection(Unfit.GONE, "it is no longer in its fleet")
    if repair and repair.need.remedy.is_limited:
        yield Objection(Unfit.REPAIRING, f"it is under repair: {repair.need.reason}")
    if machine.power is not Power.RUNNING:
        yield Objection(Unfit.NOT_RUNNING, f"its power state is {machine.power}")
    elif record.findings is None:
        yield Objection(Unfit.UNJUDGED, "this boot has not been probed yet")
    elif not record.is_fit:
        code = Unfit.FAULTY if record.faults else Unfit.UNJUDGED
        yield Objection(code, record.findings[0].message)
    if record.faces_eviction:
        yield Objection(Unfit.EVICTING, "it has been given notice of eviction")
    if repair or record.order or record.down or record.undone_stop:
        yield Objection(Unfit.REPAIRING, "it is being started, stopped or repaired")
    if record.unready:
        yield Objection(Unfit.NOT_READY, "it is drained, or is waiting for its ready hook")
    if record.cordon:
        yield Objection(Unfit.NOT_READY, "it is cordoned")
    # These count whatever verdict the config gives them.
    for finding in record.findings or ():
        if finding.code == "work.fails_fast":
            yield Objection(Unfit.FAILS_FAST, finding.message)
        elif finding.is_ssh_failure:
            yield Objection(Unfit.UNJUDGED, finding.message)
    if machine.is_windows:
        yield Objection(Unfit.WINDOWS, "it runs Windows, and is watched by API alone")
    if not private_address(machine):
        yield Objection(Unfit.NO_ADDRESS, "it has no private address")
    if not record.boot_id:
        yield Objection(Unfit.NO_BOOT_ID, "no probe has read its boot id")

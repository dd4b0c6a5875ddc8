"""Whether a worker should be given work, and the names that a queue may know it by."""

from dataclasses import dataclass

from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.placeholders import private_address
from fleetwatch.model.record import Record


@dataclass(frozen=True, slots=True)
class Objection:
    code: str
    reason: str


def objection(record: Record) -> Objection | None:
    """A hold is none: it stops fleetwatch, not the machine's work."""
    power, findings = record.machine.power, record.findings or ()
    if record.departed:
        return Objection("gone", "it is no longer in its fleet")
    if record.repair and record.repair.need.remedy.is_limited:
        return Objection("repairing", f"it is under repair: {record.repair.need.reason}")
    if power is not Power.RUNNING:
        return Objection("not_running", f"its power state is {power}")
    if record.findings is None:
        return Objection("unjudged", "this boot has not been probed yet")
    if not record.is_fit:
        return Objection("faulty" if record.faults else "unjudged", findings[0].message)
    if record.faces_eviction:
        return Objection("evicting", "it has been given notice of eviction")
    if record.repair or record.order or record.down or record.undone_stop:
        return Objection("repairing", "it is being started, stopped or repaired")
    if record.unready:
        return Objection("not_ready", "it is drained, or is owed its ready hook")
    # These may be mere warnings, since they justify no repair. They do justify caution.
    for finding in findings:
        if finding.code == "work.fails_fast":
            return Objection("fails_fast", finding.message)
        if finding.is_ssh_failure:
            return Objection("unjudged", finding.message)
    return None


def aliases(machine: Machine) -> set[str]:
    names = (machine.name, machine.id, machine.private_address, machine.public_address)
    return {name.lower() for name in (*names, private_address(machine)) if name}


def spellings(worker: str) -> list[str]:
    """Best first. A worker often gives its host name with the domain on."""
    whole = worker.strip().lower()
    host = whole.partition(".")[0]
    return [whole] if host.isdigit() else [whole, host]

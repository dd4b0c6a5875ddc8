"""A repaired machine is not fit for work until each check with `every = "repair"` has passed.

The record says that the checks are owed, so they outlast the repair, an eviction and this process.
"""

from collections.abc import Iterator

from fleetwatch.config.settings import Fleet
from fleetwatch.model.events import Change
from fleetwatch.model.health import ProbeResult, Symptom
from fleetwatch.model.machine_record import MachineRecord


def require(change: Change, faulty_boot: str | None, fleet: Fleet) -> Change:
    """Have the checks run in the boot that follows `faulty_boot`."""
    has_checks = any(check.every == "repair" for check in fleet.check)
    if not has_checks or change.record.machine.is_windows:
        return change
    return change.set(checks_owed_after=faulty_boot or "")


def note_passes(change: Change, result: ProbeResult, fleet: Fleet) -> Change:
    if _are_owed(change.record, result) and not _unpassed(result, fleet):
        return change.set(checks_owed_after=None)
    return change


def find_symptoms(result: ProbeResult, record: MachineRecord, fleet: Fleet) -> Iterator[Symptom]:
    for name in _unpassed(result, fleet) if _are_owed(record, result) else ():
        message = f"it has been repaired, but has yet to pass the check {name}"
        yield Symptom("probe.check_pending", message, {"part": name})


def _are_owed(record: MachineRecord, result: ProbeResult) -> bool:
    return record.checks_owed_after is not None and result.boot_id not in (
        None,
        record.checks_owed_after,
    )


def _unpassed(result: ProbeResult, fleet: Fleet) -> list[str]:
    names = (check.name for check in fleet.check if check.every == "repair")
    return [name for name in names if name not in result.passed_checks]

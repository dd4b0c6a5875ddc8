"""What a machine needs, before asking whether it may be done."""

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import Verdict
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Need, Remedy


def need(record: Record, fleet: Fleet) -> Need | None:
    if record.machine.power in (Power.STOPPED, Power.HALTED):
        return restart(record, fleet)
    if record.findings and record.verdict in (Verdict.MOVE, Verdict.REBOOT):
        finding = record.findings[0]
        return Need(_remedy(record), finding.code, finding.message, finding.evidence)
    return None


def restart(record: Record, fleet: Fleet) -> Need | None:
    outage = record.outage
    if outage is None or fleet.restart == "never":
        return None
    if outage.cause is StopCause.EVICTED:
        return Need(Remedy.START, "evicted", "it was evicted")
    if fleet.restart == "always":
        return Need(Remedy.START, "off", 'it is off, and restart = "always"')
    if fleet.restart == "spot" and record.machine.spot and outage.witnessed and not outage.stop:
        return Need(Remedy.START, "probably_evicted", "it was probably evicted")
    return None


def _remedy(record: Record) -> Remedy:
    """The mildest remedy that has not just failed."""
    can = record.machine.can
    last = record.attempts[-1] if record.attempts and not record.attempts[-1].cured else None
    if record.verdict is Verdict.REBOOT and (last is None or Action.STOP not in can):
        return Remedy.REBOOT
    if last and last.remedy is Remedy.MOVE and last.same_hardware and Action.REDEPLOY in can:
        return Remedy.REDEPLOY
    return Remedy.MOVE

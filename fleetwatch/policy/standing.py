"""How a machine stands: what is going on, whether a person should look, whether to wait for it."""

from dataclasses import dataclass

from fleetwatch.config.settings import Fleet
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Repair, Step
from fleetwatch.policy import calls, limit, plan

_DOING = {
    Step.STOP: "stopping, to be started on new hardware",
    Step.START: "starting",
    Step.REBOOT: "rebooting",
    Step.REDEPLOY: "redeploying",
    Step.VERIFY: "waiting for the new boot to be probed",
}


@dataclass(frozen=True, slots=True)
class Standing:
    record: Record
    needs_attention: bool
    note: str


def standing(record: Record, fleet: Fleet, rivals: tuple[str, ...]) -> Standing:
    machine, outage = record.machine, record.outage
    if record.repair:
        return Standing(record, True, _repair_note(record, record.repair))
    if machine.power is Power.GONE:
        stop = machine.stop
        lost = stop.cause is not StopCause.REQUESTED if stop else machine.spot
        return Standing(record, lost, stop.detail if stop else "the cloud no longer has it")
    if need := plan.need(record, fleet):
        if record.block is None:
            return Standing(record, True, f"{need.reason}; needs a {need.remedy}")
        verb = "would" if record.block.code == "observe" else "will not"
        note = f"{need.reason}; {verb} {need.remedy} it: {record.block.reason}"
        return Standing(record, True, note)
    if overlap := limit.overlap(rivals):
        return Standing(record, True, overlap.reason)
    if record.verdict:
        unprobed = "not probed yet" if record.findings is None else ""
        note = record.findings[0].message if record.findings else unprobed
        return Standing(record, not record.verdict.is_fit, note)
    if machine.power is Power.UNKNOWN:
        return Standing(record, True, "the cloud gives no power state")
    if outage and machine.power is not Power.STARTING:
        why = outage.stop.detail if outage.stop else "the cloud has not said why it is off"
        return Standing(record, False, f"{why}; left off")
    return Standing(record, False, "")


def abandoned(record: Record) -> Standing:
    return Standing(
        record,
        True,
        f"stopped by fleetwatch and owed a start, but fleet {record.fleet} is no longer in the "
        "config; put it back for one sweep",
    )


def _repair_note(record: Record, repair: Repair) -> str:
    owed = "stopped by fleetwatch and owed a start" if repair.owes_start else "off"
    state = owed if repair.step is Step.START else _DOING[repair.step]
    if record.block:
        return f"{state}; on pause: {record.block.reason}"
    if limit.awaits_capacity(record):
        return f"{state}; waiting for capacity"
    if repair.failure:
        return f"{state}; the {repair.step} failed: {repair.failure.message}"
    return _DOING[repair.step]


def is_under_way(record: Record) -> bool:
    """Whether waiting a little will change things, as opposed to waiting for capacity or people."""
    repair = record.repair
    if repair is None:
        if record.block and record.block.code == "refused" and record.refusal:
            return calls.may_pass_soon(record.refusal.failure, record.refusal.times)
        return record.booting_since is not None
    if record.block:
        return record.block.code == "cloud" and repair.owes_start
    if repair.failure is None or repair.token or not repair.retry_at:
        return True
    return calls.may_pass_soon(repair.failure, repair.tries)

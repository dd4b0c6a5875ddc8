"""How a machine stands: what is going on, whether a person should look, whether to wait for it."""

from dataclasses import dataclass

from fleetwatch.model.block import BlockCode
from fleetwatch.model.health import Finding, Verdict
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Call, Need, Remedy, Repair, Step
from fleetwatch.model.text import span
from fleetwatch.policy import calls, census, limit, orders, plan
from fleetwatch.policy.news import STILL_BILLED
from fleetwatch.policy.situation import Situation

_STUCK = 30 * 60
_VERBS = {Remedy.DOWN: "stop", Remedy.RESUME: "start"}
_DOING = {
    Step.DRAIN: "draining",
    Step.STOP: "stopping",
    Step.START: "starting",
    Step.REBOOT: "rebooting",
    Step.REDEPLOY: "redeploying",
    Step.REPLACE: "being replaced",
    Step.VERIFY: "waiting for the new boot to be probed",
}


@dataclass(frozen=True, slots=True)
class Standing:
    record: Record
    needs_attention: bool
    note: str

    @property
    def findings(self) -> tuple[Finding, ...]:
        if self.record.machine.power is Power.HALTED:
            return (Finding("cloud.still_billed", Verdict.WARN, STILL_BILLED),)
        return self.record.findings or ()


def standing(record: Record, situation: Situation) -> Standing:
    machine, now = record.machine, situation.now
    if record.repair:
        return Standing(record, True, _repair_note(record, record.repair))
    if machine.power is Power.GONE:
        stop = machine.stop
        lost = stop.cause is not StopCause.REQUESTED if stop else machine.spot
        routine = situation.fleet.by_api_alone or situation.fleet.fills_vacancies
        return Standing(
            record, lost and not routine, stop.detail if stop else "the cloud no longer has it"
        )
    fleet, order = situation.fleet, record.order
    need = orders.need(order, record, fleet) if order else plan.need(record, fleet, now)
    if need:
        # A start that the owner has put off is no fault, unless it is one that we owe.
        is_put_off = _block_code(record) in (BlockCode.HOLD, BlockCode.RESTART_IF)
        chosen = need.remedy is Remedy.START and is_put_off
        return Standing(record, not chosen, _need_note(record, need))
    if overlap := limit.overlap(situation.rivals):
        return Standing(record, True, overlap.reason)
    needs_attention, note = _condition(record, situation)
    if hold := limit.hold(record, situation):
        note = f"{note}; {hold.reason}" if note else hold.reason
    return Standing(record, needs_attention, note)


def abandoned(record: Record) -> Standing:
    debt = "stopped by fleetwatch and owed a start"
    if not record.owed_start and record.machine.power is Power.RUNNING:
        debt = "drained by fleetwatch and not returned to work"
    note = f"{debt}, but fleet {record.fleet} is no longer in the config; put it back for one sweep"
    return Standing(record, True, note)


def _block_code(record: Record) -> BlockCode | None:
    return record.block.code if record.block else None


def _condition(record: Record, situation: Situation) -> tuple[bool, str]:
    power, outage, unready = record.machine.power, record.outage, record.unready
    if record.is_fit and unready and not record.faces_eviction:
        if unready.failure:
            return True, f"not ready for work: its ready hook {unready.failure}"
        if not situation.fleet.ready and unready.drained:
            return True, "drained, with no ready hook; resume it, then run `fleetwatch up` on it"
        if unready.drained:
            return True, "drained, and owed its ready hook"
    if record.verdict:
        unprobed = "not probed yet" if record.findings is None else ""
        return not record.is_fit, record.findings[0].message if record.findings else unprobed
    if power is Power.UNKNOWN:
        return True, "the cloud gives no power state"
    if power in (Power.STARTING, Power.STOPPING) and situation.now > record.power_since + _STUCK:
        return True, f"it has been {power} for {span(situation.now - record.power_since)}"
    if record.down:
        return False, "down by order"
    if power is Power.HALTED:
        return False, STILL_BILLED
    if outage and power is not Power.STARTING:
        why = outage.stop.detail if outage.stop else "the cloud has not said why it is off"
        owner = record.machine.owner
        return False, f"{why}; {f'left to {owner}' if owner else 'left off'}"
    return False, ""


def _need_note(record: Record, need: Need) -> str:
    verb = _VERBS.get(need.remedy, need.remedy)
    if record.block is None:
        return f"{need.reason}; yet to {verb} it"
    if record.block.code is BlockCode.BUSY:
        return f"{need.reason}; will {verb} it once it is idle: {record.block.reason}"
    will = "would" if record.block.code is BlockCode.OBSERVE else "will not"
    return f"{need.reason}; {will} {verb} it: {record.block.reason}"


def _repair_note(record: Record, repair: Repair) -> str:
    owed = "stopped by fleetwatch and owed a start" if repair.owes_start else "off"
    state = owed if repair.step is Step.START else _DOING[repair.step]
    if record.block:
        return f"{state}; on pause: {record.block.reason}"
    if census.awaits_capacity(record):
        return f"{state}; waiting for capacity"
    if repair.failure:
        return f"{state}; the {repair.step} failed: {repair.failure.message}"
    return _DOING[repair.step]


def awaits_smi(record: Record) -> bool:
    """Whether a slow nvidia-smi is still running in the background."""
    is_slow = any("running_s" in finding.evidence for finding in record.findings or ())
    return is_slow and not record.has("smi.hung")


def is_under_way(record: Record) -> bool:
    """Whether waiting a little will change things, as opposed to waiting for capacity or people."""
    repair = record.repair
    if repair is None:
        if _block_code(record) is BlockCode.REFUSED and record.refusal:
            return calls.may_pass_soon(record.refusal.failure, record.refusal.times)
        if record.machine.power in (Power.STARTING, Power.STOPPING):
            return record.order is not None
        if record.machine.power in plan.OFF:
            return record.outage is None  # the next listing will tell of it
        return record.verdict is not None and record.booting_since is not None
    if record.block:
        return record.block.code is BlockCode.CLOUD and repair.owes_start
    if repair.failure is None or repair.call is not Call.NONE or not repair.retry_at:
        return True
    return calls.may_pass_soon(repair.failure, repair.tries)

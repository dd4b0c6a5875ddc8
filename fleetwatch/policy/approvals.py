"""Ask mode: which repairs wait for `fleetwatch approve`, and how long an approval lasts.

An approval travels through the inbox like an order, and is kept in the machine's record. It lifts
only `guards.check_mode`: holds, storms, the limits and the wait for idle still apply.
"""

import shlex

from fleetwatch.config.settings import Fleet
from fleetwatch.model.approvals import Approval, ApprovalRequest
from fleetwatch.model.events import Change
from fleetwatch.model.health import Urgency
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.modes import Mode
from fleetwatch.model.repair import BlockCode, Need, Remedy
from fleetwatch.policy import idle, plan
from fleetwatch.policy.findings import fault_key
from fleetwatch.policy.situation import Situation


def approval_for(record: MachineRecord, need: Need, by: str) -> Approval:
    fault = "/".join(str(part) for part in fault_key(need) if part is not None)
    return Approval(by, need.remedy, fault, record.boot_id, record.up_since)


def is_approved(record: MachineRecord, need: Need) -> bool:
    given = record.approval
    return given is not None and given == approval_for(record, need, given.by)


def accept(change: Change, approval: Approval, fleet: Fleet, now: float) -> Change:
    """Take an approval from the inbox. The machine may have changed since it was given."""
    record = change.record
    if record.repair:
        is_repeat = record.approval is not None and record.approval.fault == approval.fault
        return change if is_repeat else _log_lapse(change, approval, "another repair has begun")
    if why := _why_lapsed(record, approval, fleet, now):
        return _log_lapse(change, approval, why)
    return change.set(approval=approval, block=None)


def review(change: Change, situation: Situation) -> Change:
    """Drop the approval of a repair that has not begun, if it no longer fits the machine."""
    approval = change.record.approval
    if approval is None or situation.dry_run:
        return change
    why = _why_lapsed(change.record, approval, situation.fleet, situation.now)
    return _log_lapse(change.set(approval=None), approval, why) if why else change


def _why_lapsed(record: MachineRecord, approval: Approval, fleet: Fleet, now: float) -> str | None:
    if not fleet.mode.may_repair:
        return f"the fleet is in {fleet.mode} mode"
    if record.machine.power is not Power.RUNNING:
        return "it is no longer running"
    if (record.boot_id, record.up_since) != (approval.boot_id, approval.up_since):
        return "it has rebooted since"
    need = plan.find_need(record, fleet, now)
    if need is None:
        # A probe that fails shows no fault, but does not show that the fault is gone.
        return "the fault no longer shows" if record.is_fit else None
    if approval != approval_for(record, need, approval.by):
        return f"it now needs a {need.remedy} for {need.code}"
    return None


def _log_lapse(change: Change, approval: Approval, why: str) -> Change:
    evidence = {"by": approval.by, "fault": approval.fault}
    return change.log("approval.lapsed", why, remedy=Remedy(approval.remedy), evidence=evidence)


def request(record: MachineRecord, need: Need, fleet: Fleet) -> ApprovalRequest | None:
    """The request to show, if the repair waits for approval, or would once the machine is idle."""
    if fleet.mode is not Mode.ASK or need.order or not need.remedy.is_limited:
        return None
    is_blocked = record.block and record.block.code not in (BlockCode.APPROVAL, BlockCode.BUSY)
    if is_blocked or is_approved(record, need):
        return None
    losses, typed = would_lose(record, need, fleet), command(record.machine, fleet)
    return ApprovalRequest(need.remedy, need.code, need.reason, losses, typed)


def command(machine: Machine, fleet: Fleet) -> str:
    """The command that approves this machine's repair, safe to paste in any folder."""
    # Notifications and terminals change unusual characters, so such a name is not used.
    is_plain = shlex.quote(machine.name) == machine.name and machine.name[0].isalnum()
    by_name = fleet.has_unique_names and is_plain and "@" not in machine.name
    config = ["--config", str(fleet.config_file)] if fleet.config_file else []
    return shlex.join(["fleetwatch", "approve", machine.name if by_name else machine.id, *config])


def would_lose(record: MachineRecord, need: Need, fleet: Fleet) -> str:
    """What this remedy costs on this machine, as the object of "would lose"."""
    machine, remedy = record.machine, need.remedy
    losses = ["the work that is running on it" if record.busy else "any work on it"]
    if need.urgency is Urgency.IDLE and not idle.is_due(record):  # its work is waited for
        losses = ["any work that outlasts max_wait"] if fleet.limits.max_wait else []
    if remedy is Remedy.REPLACE:
        losses.append("the machine itself with its disks")
    elif remedy is not Remedy.REBOOT:
        losses.append("its OS disk and scratch disks" if machine.ephemeral else "its scratch disks")
        if remedy is not Remedy.REDEPLOY:
            losses.append("perhaps its capacity")
    *others, last = losses or ["only the time of a boot"]
    return f"{', '.join(others)} and {last}" if others else last

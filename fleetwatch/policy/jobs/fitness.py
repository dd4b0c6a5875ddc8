"""What a machine's record means for a job: is it on its way, is it lost, is it surely off."""

from fleetwatch.model.health import Urgency
from fleetwatch.model.job import Loss
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.record import Record
from fleetwatch.model.repair import Remedy
from fleetwatch.policy import plan

# The machine still runs, so the work on it would go on if we did not end it.
FORESEEN = (Loss.NOTICE, Loss.CONDEMNED, Loss.GONE, Loss.DOWN)


def is_on_its_way(record: Record) -> bool:
    booting = record.machine.power is Power.RUNNING and (record.booting_since or record.unready)
    return bool(booting) or record.machine.power is Power.STARTING


def is_off(record: Record) -> bool:
    """One that is stopping may still be writing. One in an outage has been seen off."""
    return record.machine.power in (*plan.OFF, Power.GONE) or record.outage is not None


def is_put_down(record: Record) -> bool:
    """By a person, through fleetwatch or behind its back."""
    order, repair = record.order, record.repair
    if record.down or (order and order.kind is OrderKind.DOWN):
        return True
    if repair or record.owed_start:
        return repair is not None and repair.need.remedy is Remedy.DOWN
    return _stop_cause(record) is StopCause.REQUESTED


def is_in_repair(record: Record) -> bool:
    ordered = record.order and record.order.kind in (OrderKind.MOVE, OrderKind.REBOOT)
    repairing = record.repair and record.repair.need.remedy.is_limited
    return bool(ordered or repairing or record.owed_start or record.is_drained)


def loss(record: Record) -> tuple[Loss, str] | None:
    """With a clause that completes "the machine ...". A new boot is not told here."""
    machine = record.machine
    if _stop_cause(record) is StopCause.EVICTED:
        return Loss.EVICTED, "was evicted"
    if record.departed:
        return Loss.GONE, "was deleted" if machine.power is Power.GONE else "left the fleet"
    if is_put_down(record):
        return Loss.DOWN, "was stopped by a person"
    if record.faces_eviction:
        return Loss.NOTICE, "is about to be evicted"
    if fault := _fault(record):
        return Loss.CONDEMNED, f"was condemned: {fault}"
    if is_in_repair(record):
        why = f": {record.repair.need.reason}" if record.repair else ""
        return Loss.CONDEMNED, f"is being repaired{why}"
    if is_off(record) or machine.power is Power.STOPPING:
        return Loss.OFF, "went off, probably evicted" if machine.spot else "went off"
    return None


def _fault(record: Record) -> str | None:
    """For a fault that work survives, a `member` worker is ended only when the repair begins."""
    return next((fault.message for fault in record.faults if fault.urgency is Urgency.NOW), None)


def _stop_cause(record: Record) -> StopCause | None:
    if record.outage:
        return record.outage.cause
    stop = record.machine.stop
    is_current = stop and stop.logged_at is None and record.machine.power is not Power.RUNNING
    return stop.cause if stop and is_current else None

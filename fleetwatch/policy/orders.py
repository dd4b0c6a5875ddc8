"""A person's orders. They act in any mode, and outrank parking, storms and budgets."""

from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.events import Change
from fleetwatch.model.machine import Action, Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import Need, Remedy
from fleetwatch.policy.evidence import NEVER_UP
from fleetwatch.policy.plan import OFF, first_fault, remedy_to_leave_host

_REMEDIES = {
    OrderKind.MOVE: Remedy.MOVE,
    OrderKind.REBOOT: Remedy.REBOOT,
    OrderKind.DOWN: Remedy.DOWN,
    OrderKind.UP: Remedy.START,
}


def accept(record: MachineRecord, order: Order) -> Change:
    change = Change(record).set(order=order, refusal=None, block=None)
    is_up = order.kind is OrderKind.UP
    return change.set(vouched_at=order.at, undone_stop=None) if is_up else change


def need_for(order: Order, record: MachineRecord, fleet: Fleet) -> Need:
    is_move = order.kind is OrderKind.MOVE
    remedy = (is_move and remedy_to_leave_host(record.machine, fleet)) or _REMEDIES[order.kind]
    # Under the engine's own code, so that this is the one reboot that silence gets.
    code = NEVER_UP if order.for_silence else "ordered"
    fault = first_fault(record) if remedy.is_limited else None
    evidence = {"fault": fault.code, "finding": fault.message} if fault else {}
    return Need(remedy, code, f"{order.by} ordered it", evidence, order)


def settle(change: Change, order: Order, fleet: Fleet) -> Change:
    """End an order that needs no call, or that no call can fulfil."""
    record = change.record
    power = record.machine.power
    if order.for_silence and power is Power.RUNNING and not record.is_unreachable:
        return fail(change, order, "it is no longer known to be silent")
    if order.kind is OrderKind.UP and power is Power.RUNNING:
        # Someone vouches for it: try `ready` again at once or, with no such hook, stop waiting.
        unready = record.unready and replace(record.unready, ordered=True, retry_at=0)
        change = change.set(unready=unready if fleet.ready else None, down=False)
        return complete(change, order, "it is running")
    if order.kind is OrderKind.DOWN and power is Power.STOPPED and not comes_back(record):
        return complete(change.set(down=True, parking=None, ours_until=0), order, "it is off")
    if order.kind in (OrderKind.MOVE, OrderKind.REBOOT) and power in OFF:
        return fail(change, order, "it is off; `fleetwatch up` starts it")
    return change


def comes_back(record: MachineRecord) -> bool:
    """EC2 restarts what it evicted, and cannot be told not to without losing the disk."""
    evicted = record.outage is not None and record.outage.cause is StopCause.EVICTED
    return evicted and Action.START not in record.machine.can


def complete(change: Change, order: Order, reason: str) -> Change:
    return _end(change, order, "order.done", reason)


def fail(change: Change, order: Order, reason: str) -> Change:
    return _end(change, order, "order.failed", reason)


def _end(change: Change, order: Order, event: str, reason: str) -> Change:
    if change.record.order != order:
        return change  # a later order has taken its place
    return change.set(order=None, block=None).log(event, reason, code=order.kind)

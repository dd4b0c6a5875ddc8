"""What a machine needs, before the guards are asked whether it may be done.

`find_need` chooses the remedy for a fault or an outage. A machine that repairs do not fix is
parked, and tried again after ever longer rests. A person's order is a need too: it acts in any
mode, and outranks parking and storms.
"""

from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.drill import DRILL
from fleetwatch.model.events import Change
from fleetwatch.model.health import Finding, Urgency, Verdict
from fleetwatch.model.machine import Action, Machine, Power, StopCause
from fleetwatch.model.machine_record import MachineRecord, Parking
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import Attempt, Need, Remedy, RepairEnding
from fleetwatch.policy import idle, slurm
from fleetwatch.policy.evidence import NEVER_UP
from fleetwatch.policy.findings import is_first_hand, rule_of
from fleetwatch.util.backoff import backoff
from fleetwatch.util.text import duration, plural

# A machine that keeps going off, and not by eviction, gets this many starts within the window.
MAX_RESTARTS = 3
RESTART_WINDOW = 6 * 3600
_RECENT = 6 * 3600  # how long a repair bears on the choice of the next remedy
_FIRST_REST = 3600
_LONGEST_REST = 24 * 3600

OFF = (Power.STOPPED, Power.HALTED)

# Codes of needs that no finding gives rise to.
UNDONE_STOP = "undone_stop"  # we started what a person had stopped
PROBABLY_EVICTED = "probably_evicted"
OFF_WITH_RESTART_ALWAYS = "off"

DRILL_LAPSED = "the drill's time ran out before the machine was touched"

_WAYS_OFF_HOST = {  # cheapest first
    Action.STOP: Remedy.MOVE,
    Action.REDEPLOY: Remedy.REDEPLOY,
    Action.REPLACE: Remedy.REPLACE,
}
_ORDERED_REMEDIES = {
    OrderKind.MOVE: Remedy.MOVE,
    OrderKind.REBOOT: Remedy.REBOOT,
    OrderKind.DOWN: Remedy.DOWN,
    OrderKind.UP: Remedy.START,
}


def find_need(record: MachineRecord, fleet: Fleet, now: float) -> Need | None:
    """What the machine needs by our own judgement. For a person's order, see `need_for_order`."""
    if fleet.by_api_alone:
        return None
    if record.undone_stop and record.machine.power is Power.RUNNING:
        reason = f"fleetwatch started it, but the records now show that it was {record.undone_stop}"
        return Need(Remedy.DOWN, UNDONE_STOP, reason)
    if record.machine.power in OFF:
        if record.undone_stop:
            return None
        if record.owed_start:
            return Need(Remedy.RESUME, "owed", "fleetwatch stopped it, and owes it a start")
        return need_to_restart(record, fleet)
    fault = first_fault(record)
    if fault is None or record.verdict is None:
        return None
    parking = record.parking
    rests = parking and now < parking.until and not parking.stays_on and _is_worth_stopping(record)
    remedy = Remedy.PARK if rests else _choose_remedy(record, fault, fleet, now)
    reason = "; ".join(filter(None, (fault.message, idle.why_work_ends(record))))
    return Need(remedy, fault.code, reason, fault.evidence, urgency=fault.urgency)


def first_fault(record: MachineRecord) -> Finding | None:
    """The fault that decides the repair: the most urgent, and of those the worst."""
    if not record.findings:
        return None
    return min(record.faults, key=lambda fault: fault.urgency is not Urgency.NOW, default=None)


def _choose_remedy(record: MachineRecord, fault: Finding, fleet: Fleet, now: float) -> Remedy:
    """The order is reboot, move, redeploy. Take the first that has not just failed."""
    can, attempts = allowed_actions(record.machine, fleet), recent_attempts(record, now)
    way, rule = remedy_to_leave_host(record.machine, fleet), rule_of(fault.code)
    tried = [attempt.ending for attempt in attempts if attempt.code == fault.code]
    if fault.verdict is Verdict.REBOOT:
        recurs = any(ending is not RepairEnding.CANCELLED for ending in tried)
        # A machine is never moved for silence alone, or if it has never answered.
        stays = fault.code == NEVER_UP or record.booted_at is None
        if not recurs or rule.on_disk or way is None or stays:
            return Remedy.REBOOT
    if way is None:
        # Unless a reboot may help, ask for the forbidden move anyway, so that a guard reports why.
        may_reboot = Action.REBOOT in can and RepairEnding.FAILED not in tried
        return Remedy.REBOOT if may_reboot and _reboot_would_help(record, fault) else Remedy.MOVE
    last = attempts[-1] if attempts else None
    if last and last.remedy is Remedy.MOVE and last.same_hardware and Action.REDEPLOY in can:
        return Remedy.REDEPLOY
    return way


def _reboot_would_help(record: MachineRecord, first: Finding) -> bool:
    """Whether a reboot would cure any of the faults that are as urgent as the first."""
    return any(
        fault.verdict is Verdict.REBOOT or rule_of(fault.code).reset_cures
        for fault in record.faults
        if fault.urgency is first.urgency
    )


def remedy_to_leave_host(machine: Machine, fleet: Fleet) -> Remedy | None:
    """The cheapest remedy that gets this machine off its host, of those that are allowed."""
    can = allowed_actions(machine, fleet)
    return next((remedy for action, remedy in _WAYS_OFF_HOST.items() if action in can), None)


def remedy_to_drill(machine: Machine) -> Remedy:
    """The fullest remedy that keeps the machine's disks, whatever `allow_replace` permits."""
    if Action.STOP in machine.can:
        return Remedy.MOVE
    return Remedy.REDEPLOY if Action.REDEPLOY in machine.can else Remedy.REBOOT


def allowed_actions(machine: Machine, fleet: Fleet) -> frozenset[Action]:
    """What may be done to the machine. Actions that lose its OS disk need `allow_replace`."""
    if not fleet.allow_replace:
        return machine.can
    if machine.owner or fleet.fills_vacancies:  # so it would get a successor
        return machine.can | machine.can_at_a_loss
    return machine.can | (machine.can_at_a_loss - {Action.REPLACE})


def recent_attempts(record: MachineRecord, now: float) -> tuple[Attempt, ...]:
    return tuple(attempt for attempt in record.attempts if now - attempt.began < _RECENT)


def counted_attempts(record: MachineRecord, fleet: Fleet, now: float) -> tuple[Attempt, ...]:
    """The repairs that count against `per_machine`."""
    return tuple(attempt for attempt in record.attempts if now - attempt.began < fleet.limits.per)


def attempts_to_keep(record: MachineRecord, fleet: Fleet, now: float) -> tuple[Attempt, ...]:
    return max(recent_attempts(record, now), counted_attempts(record, fleet, now), key=len)


def need_to_restart(record: MachineRecord, fleet: Fleet) -> Need | None:
    """Whether the fleet's `restart` setting wants this machine, which is off, started."""
    outage = record.outage
    if outage is None or record.down or record.undone_stop or fleet.restart == "never":
        return None
    if slurm.is_left_to_power_saving(record, fleet):
        return None
    if outage.cause is StopCause.EVICTED:
        return Need(Remedy.START, "evicted", "it was evicted")
    if fleet.restart == "always":
        return Need(Remedy.START, OFF_WITH_RESTART_ALWAYS, 'it is off, and restart = "always"')
    if fleet.restart == "spot" and record.machine.spot and outage.witnessed and not outage.stop:
        return Need(Remedy.START, PROBABLY_EVICTED, "it was probably evicted")
    return None


def may_be_evicted(record: MachineRecord) -> bool:
    cause = record.outage.cause if record.outage else None
    return cause is StopCause.EVICTED or (cause is None and record.machine.spot)


def recent_restarts(record: MachineRecord, now: float) -> tuple[float, ...]:
    return tuple(at for at in record.restarts if now - at < RESTART_WINDOW)


def review_parking(change: Change, fleet: Fleet, now: float) -> Change:
    """Park a machine that has used up its repairs, and unpark one that is fit for work."""
    record, parking = change.record, change.record.parking
    attempts, limits = counted_attempts(record, fleet, now), fleet.limits
    if record.is_fit:
        if parking:
            change = change.set(parking=None).log("machine.unparked", f"it is {record.verdict}")
        return change if attempts else change.set(times_parked=0)
    is_out_of_tries = parking.tried if parking else len(attempts) >= limits.per_machine
    if not (record.faults and is_out_of_tries and idle.is_due(record)):
        return change
    why = (
        "one more try did not fix it"
        if parking
        else f"it has had {plural(len(attempts), 'repair')} in {duration(limits.per)}"
    )
    return _park(change, why, record.faults[0].code, record.faults[0].message, now, off=False)


def park_off(change: Change, now: float) -> Change:
    """Park a machine that we stopped, and that will not stay on."""
    why = "it goes off again whenever it is started"
    return _park(change, why, "stays_off", why, now, off=True)


def _park(change: Change, why: str, code: str, finding: str, now: float, *, off: bool) -> Change:
    times = change.record.times_parked
    rest = round(backoff(times, first=_FIRST_REST, longest=_LONGEST_REST))
    return change.set(parking=Parking(now + rest, off), times_parked=times + 1).log(
        "machine.parked",
        f"{why}; it gets one more try in {duration(rest)}",
        code=code,
        evidence={"rest_s": rest, "finding": finding},
    )


def _is_worth_stopping(record: MachineRecord) -> bool:
    """Whether a parked machine should rest switched off: our own rules show bad hardware."""
    if Action.STOP not in record.machine.can:
        return False
    return any(
        fault.verdict is rule_of(fault.code).verdict is Verdict.MOVE and is_first_hand(fault.code)
        for fault in record.faults
    )


def accept_order(record: MachineRecord, order: Order) -> Change:
    change = Change(record).set(order=order, refusal=None, block=None)
    if not (order.because and record.down):  # what a person had stopped stays their choice
        change = change.set(down_because=order.because)
    if order.kind is OrderKind.DOWN:
        change = change.set(idle_stop=None)  # from now on it is off by their choice
    is_up = order.kind is OrderKind.UP
    return change.set(vouched_at=order.at, undone_stop=None) if is_up else change


def need_for_order(order: Order, record: MachineRecord, fleet: Fleet) -> Need:
    if order.drill:
        if order.drill.evicts:
            return Need(Remedy.MOVE, DRILL, f"{order.by} ordered a drill by eviction", order=order)
        remedy = remedy_to_drill(record.machine)
        return Need(remedy, DRILL, f"{order.by} ordered a drill", order=order)
    remedy = _ORDERED_REMEDIES[order.kind]
    if order.kind is OrderKind.MOVE:
        remedy = remedy_to_leave_host(record.machine, fleet) or remedy
    # With the automatic reboot's code, it counts as the one reboot that a silent boot gets.
    code = NEVER_UP if order.for_silence else "ordered"
    fault = first_fault(record) if remedy.is_limited else None
    evidence = {"fault": fault.code, "finding": fault.message} if fault else {}
    return Need(remedy, code, order.reason("ordered it"), evidence, order)


def settle_order(change: Change, order: Order, fleet: Fleet) -> Change:
    """End an order that needs no call, or that no call can fulfil."""
    record = change.record
    power = record.machine.power
    if order.for_silence and power is Power.RUNNING and not record.is_unreachable:
        return fail_order(change, order, "it is no longer known to be silent")
    if order.kind is OrderKind.UP and power is Power.RUNNING:
        # A person wants it in service: retry `ready` and `uncordon` now or, with no such hook,
        # stop waiting.
        unready = record.unready and replace(record.unready, ordered=True, retry_at=0)
        change = change.set(unready=unready if fleet.ready else None, down=False)
        cordon = record.cordon and replace(record.cordon, ordered=True, retry_at=0)
        change = change.set(cordon=cordon if fleet.has_uncordon else None)
        return complete_order(change, order, "it is running")
    if order.kind is OrderKind.DOWN and power is Power.STOPPED and not _comes_back(record):
        return complete_order(change.set(down=True, parking=None, ours_until=0), order, "it is off")
    if order.kind in (OrderKind.MOVE, OrderKind.REBOOT) and power in OFF:
        return fail_order(change, order, "it is off; `fleetwatch up` starts it")
    return change


def _comes_back(record: MachineRecord) -> bool:
    """Whether the cloud will restart it.

    EC2 does after an eviction, unless the disk is given up.
    """
    evicted = record.outage is not None and record.outage.cause is StopCause.EVICTED
    return evicted and Action.START not in record.machine.can


def complete_order(change: Change, order: Order, reason: str) -> Change:
    return _end_order(change, order, "order.done", reason)


def fail_order(change: Change, order: Order, reason: str) -> Change:
    return _end_order(change, order, "order.failed", reason)


def _end_order(change: Change, order: Order, event: str, reason: str) -> Change:
    if change.record.order != order:
        return change  # a later order has taken its place
    return change.set(order=None, block=None).log(event, reason, code=order.kind)

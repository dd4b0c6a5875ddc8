"""For `wait` and `hosts`: which machines are fit, what the others lack, and stragglers' repairs.

A straggler is running, but has not answered SSH since it booted. The engine leaves one alone
below repair mode, or if its boot is of unknown age and so may have been given work. But when a
person waits for the fleet, we can assume that it has no work yet.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from fleetwatch.config.settings import Fleet
from fleetwatch.model.events import Change
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.health import Symptom
from fleetwatch.model.hooks import Hook
from fleetwatch.model.hostfile import in_order, private_address
from fleetwatch.model.machine import Power
from fleetwatch.model.machine_record import MachineRecord, PendingReady
from fleetwatch.model.orders import Hold, Order, OrderKind
from fleetwatch.model.repair import Remedy, RepairEnding
from fleetwatch.policy import cordons, evidence, fleet_counts, guards, hooks, plan, readiness
from fleetwatch.policy.disruption_budget import (
    AWAITING_CAPACITY,
    REPAIRING,
    SET_ASIDE,
    is_out_of_work,
    repair_limit,
)
from fleetwatch.policy.evidence import NEVER_UP
from fleetwatch.policy.findings import judge
from fleetwatch.policy.situation import Restrictions, Situation
from fleetwatch.policy.status import is_under_way, machine_status
from fleetwatch.util.text import duration, plain

_ORDERED_BY = "fleetwatch wait"
_REPAIRS_FOR_SILENCE = (NEVER_UP, "ssh.impaired", "ordered")
_UNANSWERED = ("ssh.unreachable", "ssh.no_address", "ssh.not_allowed", "ssh.config")


@dataclass(frozen=True, slots=True)
class WaitContext:
    """A fleet at one moment, and what the person who waits for it has allowed and seen."""

    fleet: Fleet
    now: float
    records: Sequence[MachineRecord]
    holds: Sequence[Hold] = ()
    fleets: Sequence[Fleet] = ()  # every fleet in the config
    waiting_since: float | None = None  # None: nobody waits, so nothing is done
    may_repair: bool = False
    answered: Collection[tuple[str, float | None]] = ()  # each boot seen to answer, by `boot_of`

    def situation(self, record: MachineRecord) -> Situation:
        restrictions = Restrictions(self.fleet, self.fleets, self.holds)
        return Situation(self.fleet, self.now, machine=record.machine, restrictions=restrictions)


@dataclass(frozen=True, slots=True)
class FleetReadiness:
    """Which machines are fit for work, and whether they are enough."""

    needed: int
    fit: Sequence[MachineRecord]  # in the order of the host file
    unfit: Sequence[tuple[MachineRecord, str]]  # each with what it lacks
    orders: Mapping[str, Order]  # the orders that are due, by machine id

    @property
    def is_enough(self) -> bool:
        return len(self.fit) >= self.needed

    @property
    def unlisted(self) -> int:
        return max(self.needed - len(self.fit) - len(self.unfit), 0)


def assess_fleet(context: WaitContext, at_least: int | None = None) -> FleetReadiness:
    """Sort the machines into fit and unfit, and order what repairs the budget allows."""
    present = (record for record in context.records if not record.departed)
    records = in_order(record for record in present if record.machine.power is not Power.GONE)
    counts = Counter(
        category for record in records for category in fleet_counts.categories_of(record)
    )
    # Order no more than can start now: a queued order might run long after its reason has gone.
    taken = sum(is_out_of_work(record) or bool(record.order) for record in records)
    free_slots = repair_limit(counts, context.fleet) - taken + counts[SET_ASIDE]
    fit, unfit = [], []
    due: dict[str, Order] = {}
    for record in records:
        if readiness.is_fit_for(record, readiness.Use.HOST_FILE):
            fit.append(record)
        elif not _is_straggler(record):
            unfit.append((record, plain(_what_it_lacks(record, context))))
        else:
            order, outlook = _straggler_order(record, context, counts)
            unfit.append(
                (record, plain(f"offers no SSH; {outlook}" if outlook else "offers no SSH"))
            )
            keeps_its_slot = is_out_of_work(record) and not counts[REPAIRING] and not due
            if order and (len(due) < free_slots or keeps_its_slot):
                due[record.machine.id] = order
    return FleetReadiness(at_least or context.fleet.size or len(records) or 1, fit, unfit, due)


def is_mid_repair(context: WaitContext) -> bool:
    """Whether a machine that we stopped or drained is about to return to work."""
    return any(
        is_under_way(record)
        or hooks.outside_repairs(Change(record), context.situation(record)).hook is Hook.READY
        or cordons.outside_repairs(Change(record), context.situation(record)).hook is Hook.UNCORDON
        for record in context.records
        if record.owed_start or record.is_drained or record.cordon
    )


def has_answered(record: MachineRecord) -> bool:
    """Whether the machine has answered SSH. A refused login counts as an answer."""
    return record.findings is not None and not any(map(record.has, _UNANSWERED))


def boot_of(record: MachineRecord) -> tuple[str, float | None]:
    return record.machine.id, record.up_since


def with_pending_work(
    seen: MachineRecord, stored: MachineRecord | None, fleet: Fleet, state: FleetRecord
) -> MachineRecord:
    """Add to a record from a read-only pass any work that the acting process has yet to do."""
    owes_hook = stored and ((stored.unready and fleet.ready) or stored.cordon)
    if stored and (stored.repair or stored.order or owes_hook):
        return stored
    is_new_boot = seen.boot_id != (stored.boot_id if stored else None)
    if is_new_boot and fleet.ready and fleet.mode.acts and state.repairing_since:
        return replace(seen, unready=seen.unready or PendingReady())
    return seen


def _what_it_lacks(record: MachineRecord, context: WaitContext) -> str:
    power, note = record.machine.power, machine_status(record, context.situation(record)).note
    if record.repair:
        return f"under repair: {note}"
    if record.order:
        return note
    if power is not Power.RUNNING:
        return f"is {power}: {note}" if note else f"is {power}"
    if record.is_fit and record.unready and not (record.unready.drained or record.unready.failure):
        return "is waiting for its ready hook"
    if record.is_fit and not private_address(record.machine):
        return "has no private address"
    return note or "is not ready for work"


# Stragglers


def _is_straggler(record: MachineRecord) -> bool:
    running = record.machine.power is Power.RUNNING
    return running and record.is_unreachable and not (record.repair or record.order)


def _straggler_order(
    record: MachineRecord, context: WaitContext, counts: Counter[str]
) -> tuple[Order | None, str]:
    """The order that is due, if any, and what is to become of the machine."""
    if context.waiting_since is None:
        return None, ""
    fleet, situation = context.fleet, context.situation(record)
    tried = _failed_remedies(record, context.now)
    kind = OrderKind.MOVE if tried else OrderKind.REBOOT
    # Every process builds the same order, so that two `wait` commands do not order it twice.
    order = Order(kind, _ORDERED_BY, record.up_since or 0, for_silence=True)
    booted_at = record.unanswered_since
    if tried - {Remedy.REBOOT} or (tried and record.replaces):
        return None, "a move has not helped"
    if why_not := _why_left_alone(record, order, context, situation, counts):
        return None, f"may not be {'moved' if tried else 'rebooted'}: {why_not}"
    since = booted_at or max(context.waiting_since, record.up_since or 0)
    grace = evidence.allowed_boot_time(record, fleet)
    is_due = context.now > since + grace
    # The engine reboots a silent machine once. Only the person who waits can authorise a move.
    engine_reboots = booted_at is not None and not record.rebooted_for_silence
    left_to_engine = fleet.mode.repairs_unasked and (engine_reboots or bool(record.faults))
    outlook = "a reboot has not helped, so it is to be moved"
    if not tried:
        outlook = f"is to be rebooted once silent for {duration(grace)}"
    return (order if is_due and not left_to_engine else None), outlook


def _why_left_alone(
    record: MachineRecord,
    order: Order,
    context: WaitContext,
    situation: Situation,
    counts: Counter[str],
) -> str | None:
    if not context.may_repair:
        return f"the fleet is in {context.fleet.mode} mode, and --repair was not given"
    if (record.boot_id and not record.unanswered_since) or boot_of(record) in context.answered:
        return "it has answered in this boot, and may be working"
    need = plan.need_for_order(order, record, context.fleet)
    if block := guards.check_forbidden(record, need, situation):
        return block.reason
    if not judge(Symptom(NEVER_UP, ""), context.fleet).verdict.is_fault:
        return f"the config overrides {NEVER_UP}"
    if not fleet_counts.most_machines_answer(counts):
        return "most of the fleet is silent, so the fault may be in this host's network"
    if record.refusal and context.now < record.refusal.retry_at:
        return f"the cloud refused: {record.refusal.failure.message}"
    parked = record.parking is not None and context.now < record.parking.until
    attempts = plan.counted_attempts(record, context.fleet, context.now)
    if parked or len(attempts) >= context.fleet.limits.per_machine:
        return "it has had too many recent repairs"
    if order.kind is OrderKind.MOVE and counts[AWAITING_CAPACITY]:
        return "others are waiting for capacity"
    return None


def _failed_remedies(record: MachineRecord, now: float) -> set[Remedy]:
    """The remedies that have failed to end this silence, whoever ordered them."""
    tried: set[Remedy] = set()
    for attempt in plan.recent_attempts(record, now):
        if attempt.ending is RepairEnding.SUCCEEDED:
            tried.clear()
        elif attempt.ending is RepairEnding.FAILED and attempt.code in _REPAIRS_FOR_SILENCE:
            tried.add(attempt.remedy)
    return tried

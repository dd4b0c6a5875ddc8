"""Which machines may be handed over for work, what the others lack, and what to do for a straggler.

A straggler runs, but has not offered SSH in this boot. The engine leaves one alone in observe mode,
or if its boot is of unknown age and so may have been given work. A person who waits for the fleet
has told us that it has none yet.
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
from fleetwatch.policy import evidence, fleet_counts, guards, hooks, plan, readiness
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

ORDERED_BY = "fleetwatch wait"

_FOR_SILENCE = (NEVER_UP, "ssh.impaired", "ordered")
_UNANSWERED = ("ssh.unreachable", "ssh.no_address", "ssh.not_allowed", "ssh.config")


@dataclass(frozen=True, slots=True)
class WaitContext:
    """A fleet at one moment, and what the person who waits for it has allowed and seen."""

    fleet: Fleet
    now: float
    records: Sequence[MachineRecord]
    holds: Sequence[Hold] = ()
    fleets: Sequence[Fleet] = ()  # all that the config has
    waiting_since: float | None = None  # None: nobody waits, so nothing is done
    may_repair: bool = False
    answered: Collection[tuple[str, float | None]] = ()  # each boot seen to answer, by `boot_of`

    def situation(self, record: MachineRecord) -> Situation:
        restrictions = Restrictions(self.fleet, self.fleets, self.holds)
        return Situation(self.fleet, self.now, machine=record.machine, restrictions=restrictions)


@dataclass(frozen=True, slots=True)
class FleetReadiness:
    needed: int
    fit: Sequence[MachineRecord]  # in the order of the host file
    unfit: Sequence[tuple[MachineRecord, str]]  # each with what it lacks
    orders: Mapping[str, Order]  # that are due, by machine id

    @property
    def is_enough(self) -> bool:
        return len(self.fit) >= self.needed

    @property
    def unlisted(self) -> int:
        return max(self.needed - len(self.fit) - len(self.unfit), 0)


def assess_fleet(scene: WaitContext, at_least: int | None = None) -> FleetReadiness:
    present = (each for each in scene.records if not each.departed)
    records = in_order(each for each in present if each.machine.power is not Power.GONE)
    counts = Counter(label for record in records for label in fleet_counts.categories_of(record))
    # An order that had to queue might be carried out long after its grounds had gone.
    taken = sum(is_out_of_work(record) or bool(record.order) for record in records)
    room = repair_limit(counts) - taken + counts[SET_ASIDE]
    fit, unfit = [], []
    due: dict[str, Order] = {}
    for record in records:
        if readiness.is_fit_for(record, readiness.Use.HOST_FILE):
            fit.append(record)
        elif not _is_silent(record):
            unfit.append((record, plain(_lack(record, scene))))
        else:
            order, outlook = _for_silence(record, scene, counts)
            unfit.append((record, plain(f"offers no SSH{outlook and '; '}{outlook}")))
            has_place = is_out_of_work(record) and not counts[REPAIRING] and not due
            if order and (len(due) < room or has_place):
                due[record.machine.id] = order
    return FleetReadiness(at_least or scene.fleet.size or len(records) or 1, fit, unfit, due)


def is_mid_repair(scene: WaitContext) -> bool:
    """Whether a machine that we have put out of work would soon be back at it."""
    return any(
        is_under_way(each)
        or hooks.outside_repairs(Change(each), scene.situation(each)).hook is Hook.READY
        for each in scene.records
        if each.owed_start or each.is_drained
    )


def has_answered(record: MachineRecord) -> bool:
    """A refused login is an answer."""
    return record.findings is not None and not any(map(record.has, _UNANSWERED))


def boot_of(record: MachineRecord) -> tuple[str, float | None]:
    return record.machine.id, record.up_since


def with_pending_work(
    seen: MachineRecord, stored: MachineRecord | None, fleet: Fleet, state: FleetRecord
) -> MachineRecord:
    """A record from a look that acts on nothing, with what those who do act have yet to do."""
    if stored and (stored.repair or stored.order or (stored.unready and fleet.ready)):
        return stored
    is_new_boot = seen.boot_id != (stored.boot_id if stored else None)
    if is_new_boot and fleet.ready and fleet.mode == "repair" and state.repairing_since:
        return replace(seen, unready=seen.unready or PendingReady())
    return seen


def _is_silent(record: MachineRecord) -> bool:
    running = record.machine.power is Power.RUNNING
    return running and record.is_unreachable and not (record.repair or record.order)


def _lack(record: MachineRecord, scene: WaitContext) -> str:
    power, note = record.machine.power, machine_status(record, scene.situation(record)).note
    if record.repair:
        return f"under repair: {note}"
    if record.order:
        return note
    if power is not Power.RUNNING:
        return f"is {power}{note and ': '}{note}"
    if record.is_fit and record.unready and not (record.unready.drained or record.unready.failure):
        return "is owed its ready hook"
    if record.is_fit and not private_address(record.machine):
        return "has no private address"
    return note or "is not ready for work"


def _for_silence(
    record: MachineRecord, scene: WaitContext, counts: Counter[str]
) -> tuple[Order | None, str]:
    """The order that is due, if any, and what is to become of the machine."""
    if scene.waiting_since is None:
        return None, ""
    fleet, situation = scene.fleet, scene.situation(record)
    tried = _tried(record, scene.now)
    kind = OrderKind.MOVE if tried else OrderKind.REBOOT
    # The same from any process, so that the orders of two waits are one order.
    order = Order(kind, ORDERED_BY, record.up_since or 0, for_silence=True)
    dated = record.unanswered_since
    if tried - {Remedy.REBOOT} or (tried and record.replaces):
        return None, "a move has not helped"
    if why_not := _why_not(record, order, scene, situation, counts):
        return None, f"may not be {'moved' if tried else 'rebooted'}: {why_not}"
    since = dated or max(scene.waiting_since, record.up_since or 0)
    grace = evidence.allowed_boot_time(record, fleet)
    is_due = scene.now > since + grace
    # The engine gives silence one reboot. A move rests on the word of the person who waits.
    engine_reboots = dated is not None and not record.rebooted_for_silence
    left_to_engine = fleet.mode == "repair" and (engine_reboots or bool(record.faults))
    outlook = "a reboot has not helped, so it is to be moved"
    if not tried:
        outlook = f"is to be rebooted once silent for {duration(grace)}"
    return order if is_due and not left_to_engine else None, outlook


def _why_not(
    record: MachineRecord,
    order: Order,
    scene: WaitContext,
    situation: Situation,
    counts: Counter[str],
) -> str | None:
    if not scene.may_repair:
        return "the fleet is in observe mode, and --repair was not given"
    if (record.boot_id and not record.unanswered_since) or boot_of(record) in scene.answered:
        return "it has answered in this boot, and may be working"
    if block := guards.check_forbidden(
        record, plan.need_for_order(order, record, scene.fleet), situation
    ):
        return block.reason
    if not judge(Symptom(NEVER_UP, ""), scene.fleet).verdict.is_fault:
        return f"the config overrides {NEVER_UP}"
    if not fleet_counts.most_machines_answer(counts):
        return "most of the fleet is silent, so the fault may be on this side"
    if record.refusal and scene.now < record.refusal.retry_at:
        return f"the cloud refused: {record.refusal.failure.message}"
    parked = record.parking is not None and scene.now < record.parking.until
    if parked or len(plan.recent_attempts(record, scene.now)) >= plan.MAX_ATTEMPTS:
        return "it has had too many repairs of late"
    if order.kind is OrderKind.MOVE and counts[AWAITING_CAPACITY]:
        return "others are waiting for capacity"
    return None


def _tried(record: MachineRecord, now: float) -> set[Remedy]:
    """What has failed to end this silence, whoever asked for it."""
    tried: set[Remedy] = set()
    for attempt in plan.recent_attempts(record, now):
        if attempt.ending is RepairEnding.SUCCEEDED:
            tried.clear()
        elif attempt.ending is RepairEnding.FAILED and attempt.code in _FOR_SILENCE:
            tried.add(attempt.remedy)
    return tried

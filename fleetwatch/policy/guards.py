"""The guards: everything that can block an action. Each returns a `Block`, or None to allow it.

`check_before_repair` and `check_before_step` ask them in order, and the first block is the one that
is reported. The repair limit is in `disruption_budget`, and the guard for storms in `storms`.
"""

from fleetwatch.config.settings import Fleet
from fleetwatch.model.health import Urgency
from fleetwatch.model.machine import Action, Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import Block, BlockCode, Need, Remedy
from fleetwatch.model.rules import EvidenceSource
from fleetwatch.policy import approvals, daily_limit, disruption_budget, idle, plan, slurm, storms
from fleetwatch.policy.findings import rule_of
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration

_WOULD_BE = {Action.STOP: "moved", Action.REDEPLOY: "redeployed", Action.REPLACE: "replaced"}


def check_before_repair(
    record: MachineRecord, need: Need, situation: Situation, *, waits_for_work: bool = True
) -> Block | None:
    """May this repair begin? Fewer guards apply to a person's order.

    The mode is checked late, so that the log shows only what would really have been done.
    """
    if need.order:
        return (
            check_forbidden(record, need, situation)
            or slurm.check_node(record, need, situation)
            or check_observe_mode(situation, ordered=True)
            or _handover(need.remedy.actions[0], situation)
            or _cloud_unreadable(situation)
            or _recent_refusal(record, need, situation.now)
            or disruption_budget.check_limit(record, need, situation)
        )
    return (
        check_forbidden(record, need, situation)
        or slurm.check_node(record, need, situation)
        or _parked(record, need, situation.now)
        or _awaiting_audit_log(record, need, situation.now)
        or _restart_limit(record, need, situation.now)
        or (_running_work(record, need) if waits_for_work else None)
        or _awaiting_peers(record, need)
        or check_mode(record, need, situation)
        or _handover(need.remedy.actions[0], situation)
        or _cloud_unreadable(situation)
        or _recent_refusal(record, need, situation.now)
        or daily_limit.check_daily_limit(need, situation)
        or (storms.check_storm(record, need, situation) if need.remedy.is_limited else None)
        or disruption_budget.check_capacity(record, need, situation)
        or disruption_budget.check_limit(record, need, situation)
    )


def check_before_step(
    record: MachineRecord, action: Action | None, situation: Situation
) -> Block | None:
    """May a repair under way make its next call? `action` is None for its drain hook."""
    assert record.repair
    need = record.repair.need
    owed = action is Action.START and record.repair.owes_start
    has_left_work = action is Action.START or record.machine.power is not Power.RUNNING
    return (
        check_observe_mode(situation, ordered=need.order is not None)
        # Any mode that acts brings back a machine that is on its way off.
        or (None if has_left_work else check_mode(record, need, situation))
        or check_hold(record, situation)
        or (None if owed else check_overlap(situation.overlapping_fleets))
        or _cloud_allows(record, [action] if action else [], situation.fleet)
        or check_own_machine(action, situation)
        or _handover(action, situation)
        or (None if record.repair.has_touched else _successor(record, need, situation))
        or _cloud_unreadable(situation)
        or _awaiting_audit_log(record, need, situation.now)
        or (None if has_left_work else _awaiting_peers(record, need))
        or (None if has_left_work else _running_work(record, need))
        or (None if has_left_work else disruption_budget.check_capacity(record, need, situation))
    )


def check_forbidden(record: MachineRecord, need: Need, situation: Situation) -> Block | None:
    """The guards that no order overrides, and that waiting is unlikely to lift."""
    return (
        check_hold(record, situation)
        or (None if need.remedy is Remedy.RESUME else check_overlap(situation.overlapping_fleets))
        or _cloud_allows(record, need.remedy.actions, situation.fleet)
        or check_own_machine(need.remedy.actions[0], situation)
        or _successor(record, need, situation)
    )


def check_own_machine(action: Action | None, situation: Situation) -> Block | None:
    """Never take down the machine that this process runs on, with no replica to bring it back."""
    if not situation.is_own_machine or action is Action.START or situation.next_replica:
        return None
    return Block(
        BlockCode.OWN_MACHINE,
        "fleetwatch itself runs on it, and nothing would be left to bring it back; "
        "run fleetwatch elsewhere, or add a replica",
    )


def _handover(action: Action | None, situation: Situation) -> Block | None:
    """If this process runs on the machine, leave the action to the replica that takes over."""
    if not situation.is_own_machine or action is Action.START:
        return None
    return Block(
        BlockCode.HANDOVER,
        f"this replica runs on it, so the fleet goes to {situation.next_replica}",
    )


def check_overlap(overlapping_fleets: tuple[str, ...]) -> Block | None:
    if not overlapping_fleets:
        return None
    return Block(
        BlockCode.OVERLAP,
        f"fleet {overlapping_fleets[0]} selects it too; narrow one of the selectors",
    )


def check_hold(record: MachineRecord, situation: Situation) -> Block | None:
    if situation.hold is None and has_hold_tag(record.machine):
        return Block(BlockCode.HOLD, "it has the tag fleetwatch=hold")
    return check_ordered_hold(situation)


def check_ordered_hold(situation: Situation) -> Block | None:
    """A hold by `fleetwatch hold`, as opposed to one by a tag."""
    held = situation.hold
    if held is None:
        return None
    return Block(BlockCode.HOLD, f"{held.by} holds it{f' ({held.reason})' if held.reason else ''}")


def has_hold_tag(machine: Machine) -> bool:
    tags = {key.lower(): value.strip().lower() for key, value in machine.tags.items()}
    return tags.get("fleetwatch") == "hold"


def check_mode(record: MachineRecord, need: Need, situation: Situation) -> Block | None:
    """Whether the fleet's mode allows this remedy. Only some take a running machine out of work."""
    if need.is_idle_stop and not situation.fleet.mode.repairs_unasked:
        return Block(BlockCode.OBSERVE, f"the fleet is in {situation.fleet.mode} mode")
    if need.order or not need.remedy.is_limited:
        return check_observe_mode(situation, ordered=need.order is not None)
    if block := check_may_repair(situation):
        return block
    fleet = situation.fleet
    if fleet.mode.repairs_unasked or approvals.is_approved(record, need):
        return None
    command = approvals.command(record.machine, fleet)
    return Block(BlockCode.APPROVAL, f"it waits for approval, which `{command}` gives")


def check_may_repair(situation: Situation) -> Block | None:
    """Block what takes a faulty machine out of work, such as a drain, below ask mode."""
    mode = situation.fleet.mode
    if mode.may_repair or situation.dry_run:
        return check_observe_mode(situation)
    return Block(BlockCode.OBSERVE, f"the fleet is in {mode} mode")


def check_observe_mode(situation: Situation, ordered: bool = False) -> Block | None:
    """Block any automatic change to a cloud or a guest in observe mode, and all in a dry run."""
    if situation.dry_run:
        return Block(BlockCode.OBSERVE, "this is a dry run")
    if ordered or situation.fleet.mode.acts:
        return None
    return Block(BlockCode.OBSERVE, "the fleet is in observe mode")


def _cloud_allows(record: MachineRecord, actions: list[Action], fleet: Fleet) -> Block | None:
    machine = record.machine
    if plan.allowed_actions(machine, fleet).issuperset(actions):
        return None
    reason = machine.why_not or "its cloud does not allow it"
    if machine.can_at_a_loss and Action.START in actions and Action.STOP in actions:
        way = next(way for action, way in _WOULD_BE.items() if action in machine.can_at_a_loss)
        has_successor = way != "replaced" or machine.owner or fleet.fills_vacancies
        needs = "allow_replace = true" + ("" if has_successor else ", size and a launch_template")
        reason += f"; with {needs}, which risks its disks, it would be {way}"
    elif machine.can_at_a_loss.issuperset(actions):
        reason += "; allow_replace = true accepts that"
    return Block(BlockCode.CANNOT, reason)


def _successor(record: MachineRecord, need: Need, situation: Situation) -> Block | None:
    """Block a replacement if no new machine would be launched in its place."""
    if need.remedy is not Remedy.REPLACE or record.machine.owner:
        return None
    order, listed, size = situation.state.order, situation.state.size or 0, situation.fleet.size
    if order and order.kind is OrderKind.DOWN:
        why = (
            f"{order.reason('ordered the fleet down')}, and `fleetwatch up` on the fleet ends that"
        )
    elif size and listed > size:
        why = f"with {listed} machines the fleet is above its size of {size}"
    else:
        return None
    return Block(BlockCode.CANNOT, f"it would get no successor: {why}")


def _parked(record: MachineRecord, need: Need, now: float) -> Block | None:
    rests = need.remedy in (Remedy.PARK, Remedy.DOWN)
    if record.parking is None or now >= record.parking.until or rests:
        return None
    return Block(
        BlockCode.PARKED, f"it is parked for another {duration(record.parking.until - now)}"
    )


def _awaiting_audit_log(record: MachineRecord, need: Need, now: float) -> Block | None:
    """Do not restart on a guess while the audit log may yet show that a person stopped it."""
    outage = record.outage
    if need.code != plan.PROBABLY_EVICTED or not outage or outage.stop or now >= outage.wait_until:
        return None
    return Block(
        BlockCode.MASS_STOP,
        "it went off with many others, or while a person stops machines, so perhaps on purpose; "
        f"waiting up to {duration(outage.wait_until - now)} for the cloud's records",
    )


def _running_work(record: MachineRecord, need: Need) -> Block | None:
    """Running work is not ended for a fault that it survives."""
    if need.urgency is not Urgency.IDLE or idle.is_due(record):
        return None
    if (cordon := record.cordon) and cordon.delays_repair:
        state = f"its cordon hook {cordon.failure}" if cordon.failure else "it is still working"
        return Block(BlockCode.BUSY, f"running work survives this fault, and {state}")
    if idle.awaits_second_probe(record):
        return Block(BlockCode.CONFIRMING, "a second probe must find it idle")
    state = "it cannot be shown to be idle" if record.busy is None else "it is in use"
    return Block(BlockCode.BUSY, f"running work survives this fault, and {state}")


def _awaiting_peers(record: MachineRecord, need: Need) -> Block | None:
    if record.awaits_peers and rule_of(need.code).source is EvidenceSource.ABSENCE:
        return Block(BlockCode.CONFIRMING, "its peers must be probed first")
    return None


def _restart_limit(record: MachineRecord, need: Need, now: float) -> Block | None:
    restarts = plan.recent_restarts(record, now)
    if need.remedy is not Remedy.START or len(restarts) < plan.MAX_RESTARTS:
        return None
    if plan.may_be_evicted(record):
        return None
    next_at = restarts[-plan.MAX_RESTARTS] + plan.RESTART_WINDOW
    return Block(
        BlockCode.RESTARTS,
        f"it has gone off again after each of {len(restarts)} starts; the next is in "
        f"{duration(next_at - now)}, or by `fleetwatch up`",
    )


def _cloud_unreadable(situation: Situation) -> Block | None:
    failure = situation.cloud_failure
    if failure is None:
        return None
    return Block(BlockCode.CLOUD, f"the cloud cannot be read: {failure.message}")


def _recent_refusal(record: MachineRecord, need: Need, now: float) -> Block | None:
    """Back off after the cloud has refused a first call. A start has its own retries."""
    refusal = record.refusal
    if need.remedy.actions[0] is Action.START or refusal is None or now >= refusal.retry_at:
        return None
    return Block(BlockCode.REFUSED, f"the cloud refused: {refusal.failure.message}")

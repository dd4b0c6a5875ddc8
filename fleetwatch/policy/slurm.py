"""Which Slurm node a machine is, and what that node's state means for the machine.

Draining and resuming are the built-in `cordon` and `uncordon`, so `cordons` decides when they run.
"""

import ipaddress
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fleetwatch.config.settings import Fleet
from fleetwatch.config.values import parse_host
from fleetwatch.model.cordons import Cordon
from fleetwatch.model.events import Change, Entry, Event
from fleetwatch.model.fleet_record import FleetRecord
from fleetwatch.model.health import Urgency
from fleetwatch.model.hooks import Hook
from fleetwatch.model.machine import Machine, Power
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block, BlockCode, Need, Remedy
from fleetwatch.model.slurm import UNEXPECTED_REBOOT, NodeMatch, SlurmHookResult, SlurmNode
from fleetwatch.policy import idle
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import name_list

NO_NODE = "no Slurm node has its instance id, address or name"


# Matching


def match_nodes(
    machines: Sequence[Machine], nodes: Sequence[SlurmNode], fleet: Fleet
) -> dict[str, NodeMatch]:
    """By machine id. A match that is not unique both ways is refused."""
    by_instance, by_host = defaultdict(list), defaultdict(list)
    for node in nodes:
        by_instance[node.instance_id.lower()].append(node)
        for host in (node.name, node.hostname, node.address):
            by_host[_short(host)].append(node)

    def candidates(machine: Machine) -> list[SlurmNode]:
        named = (node for host in _hosts_of(machine, fleet) for node in by_host.get(host, ()))
        return by_instance.get(machine.id.lower()) or list(dict.fromkeys(named))

    found = {machine.id: candidates(machine) for machine in machines}
    claims = Counter(node.name for matching in found.values() for node in matching)

    def match(matching: list[SlurmNode]) -> NodeMatch:
        names = sorted(node.name for node in matching)
        if not names:
            return NodeMatch(problem=NO_NODE)
        if len(names) > 1:
            return NodeMatch(problem=f"it matches several Slurm nodes: {name_list(names)}")
        if claims[names[0]] > 1:
            return NodeMatch(problem=f"another machine matches its Slurm node {names[0]} too")
        return NodeMatch(matching[0])

    return {machine_id: match(matching) for machine_id, matching in found.items()}


def _hosts_of(machine: Machine, fleet: Fleet) -> Iterator[str]:
    """What slurm.conf may call the machine."""
    if not fleet.has_cloud:
        yield _short(parse_host(machine.name).host)
        return
    yield _short(machine.name)
    yield from filter(None, (machine.private_address, machine.public_address))
    if machine.private_address:  # a common default host name, as in ip-10-0-0-7
        yield f"ip-{machine.private_address.replace('.', '-')}"


def _short(host: str) -> str:
    """An address as it is, and a name without its domain."""
    try:
        return str(ipaddress.ip_address(host))
    except ValueError:
        return host.partition(".")[0].lower()


# A reading of all nodes


def apply_nodes(
    records: Sequence[MachineRecord], nodes: Sequence[SlurmNode], situation: Situation
) -> Iterator[Change]:
    """Store each machine's node, and owe an uncordon for any that we have left out of service."""
    matches = match_nodes([record.machine for record in records], nodes, situation.fleet)
    by_name = {node.name: node for node in nodes}
    for record in records:
        match = _keep_node(record, matches[record.machine.id], by_name)
        resumed_boot = record.slurm.resumed_boot if record.slurm else None
        change = Change(record).set(slurm=replace(match, resumed_boot=resumed_boot))
        may_act = situation.fleet.mode.acts and not situation.dry_run
        if may_act and match.node and not record.cordon and _is_owed_a_resume(change.record):
            # As after a lost store, or for the successor of a machine that we replaced.
            change = change.set(cordon=Cordon(Urgency.IDLE, "slurm.drained", match.node.reason))
        yield change


def _keep_node(
    record: MachineRecord, match: NodeMatch, by_name: Mapping[str, SlurmNode]
) -> NodeMatch:
    known = record.slurm and record.slurm.node
    if not known:
        return match
    # A cloud may list no address for a machine that is off.
    has_lost_address = match.problem == NO_NODE and not record.machine.private_address
    # And the node that we drained is the one to resume.
    if known.name in by_name and (has_lost_address or record.cordon):
        return NodeMatch(by_name[known.name])
    if known.power_saving and match.node is None:
        return NodeMatch(known)  # Slurm hides a cloud node, or resets its address, once it is off
    return match


def _is_owed_a_resume(record: MachineRecord) -> bool:
    node = record.slurm and record.slurm.node
    return bool(node and not node.power_saving and (node.is_drained_by_us or _fell_back(record)))


def _fell_back(record: MachineRecord) -> bool:
    """Whether Slurm learned of our reboot only after we resumed the node, and so set it down."""
    match = record.slurm
    if not (match and match.node and record.boot_id and match.resumed_boot == record.boot_id):
        return False
    return match.node.is_down_for_absence and match.node.reason == UNEXPECTED_REBOOT


def note_reading(
    state: FleetRecord, fleet: str, problem: str | None
) -> tuple[FleetRecord, list[Event]]:
    """Store whether Slurm could be read, and log each change of that."""
    events = []
    if problem and not state.slurm_problem:
        events.append(Event("fleet.slurm_unreadable", fleet, reason=problem))
    if state.slurm_problem and not problem:
        events.append(Event("fleet.slurm_readable", fleet, reason="its nodes were read"))
    return replace(state, slurm_problem=problem), events


# What a node means for its machine


def node_of(record: MachineRecord, fleet: Fleet) -> SlurmNode | None:
    return record.slurm.node if fleet.slurm and record.slurm else None


def is_left_to_power_saving(record: MachineRecord, fleet: Fleet) -> bool:
    node = node_of(record, fleet)
    return node is not None and node.power_saving


def awaits_first_reading(record: MachineRecord, situation: Situation) -> bool:
    """Until Slurm has been asked, we cannot know the machine's node, or who owns it."""
    return bool(situation.fleet.slurm and not record.slurm and not situation.peers.was_slurm_asked)


def check_node(record: MachineRecord, need: Need, situation: Situation) -> Block | None:
    """The guard for a fleet that Slurm schedules. It never delays a start that we owe."""
    if not situation.fleet.slurm or need.remedy is Remedy.RESUME:
        return None
    if awaits_first_reading(record, situation):
        return Block(BlockCode.CONFIRMING, "Slurm must be asked first")
    node = node_of(record, situation.fleet)
    if node and node.power_saving and not need.order:
        return Block(BlockCode.CANNOT, "Slurm's power saving owns its node")
    if node and node.has_jobs and need.is_idle_stop:
        return Block(BlockCode.BUSY, "Slurm has a job on its node")
    waits = need.urgency is Urgency.IDLE and not idle.has_outlasted_max_wait(record, situation)
    if node or not waits:
        return None
    if record.slurm:
        return Block(BlockCode.CANNOT, f"its jobs cannot be waited for: {record.slurm.problem}")
    return Block(BlockCode.BUSY, "running work survives this fault, and Slurm cannot be read")


def node_condition(record: MachineRecord, fleet: Fleet) -> tuple[bool, str] | None:
    """For a machine that is fit for work: whether its node needs attention, and a note."""
    if not (fleet.slurm and record.slurm):
        return None
    node = record.slurm.node
    if node is None:
        return record.slurm.problem != NO_NODE, record.slurm.problem or ""
    if not node.is_out_of_service:
        return None
    state = "down" if node.has("DOWN") else "drained"
    said = f"Slurm has node {node.name} {state}: {node.reason or 'no reason is given'}"
    if node.is_drained_by_administrator or node.power_saving:
        return False, said
    return True, f"{said}; `scontrol update NodeName={node.name} State=RESUME` returns it"


# The built-in hooks


def hook_facts(record: MachineRecord) -> Entry:
    """What the built-in hooks need to know, besides what any hook is told."""
    machine = record.machine
    return {
        "match": record.slurm,
        "is_off": machine.power in (Power.STOPPED, Power.HALTED),
        "booted_at": record.booted_at and record.booted_at + machine.skew,
    }


def after_hook(change: Change, hook: Hook, result: SlurmHookResult) -> Change:
    """Store the node as the hook left it, and log each job that it requeued."""
    record = change.record
    if record.slurm and result.node:
        is_resumed = hook is Hook.UNCORDON and result.succeeded
        resumed_boot = record.boot_id if is_resumed else record.slurm.resumed_boot
        change = change.set(slurm=NodeMatch(result.node, resumed_boot=resumed_boot))
    for job in result.requeued:
        evidence = {"slurm_job": job.id, "began": job.began, "nodes": job.nodes}
        reason = f"Slurm job {job.id} was requeued"
        change = change.log("machine.job_requeued", reason, evidence=evidence)
    return change

"""What a node's latest state and boot tell of its past. Batch keeps no log of either."""

from collections.abc import Iterator

from fleetwatch.clouds.batch.fleet import BatchFleet
from fleetwatch.clouds.batch.nodes import Node
from fleetwatch.clouds.batch.survey import Survey
from fleetwatch.clouds.batch.tasks import read_tasks
from fleetwatch.model.trace import Actor, Happening, Trace

# A first boot comes minutes after the allocation, so a later time alone shows no restart.
_LATEST_FIRST_BOOT = 3600
_BY_STATE = {
    "preempted": (Happening.EVICTED, Actor.PLATFORM, "preempted by Azure"),
    "rebooting": (Happening.REBOOTED, Actor.UNKNOWN, "rebooted"),
    "reimaging": (Happening.REIMAGED, Actor.UNKNOWN, "reimaged"),
    "upgradingos": (Happening.REIMAGED, Actor.PLATFORM, "given an OS upgrade by Batch"),
    "unusable": (Happening.HOST_FAILED, Actor.UNKNOWN, "marked unusable by Batch"),
    "deallocating": (Happening.STOPPED, Actor.CALLER, "deallocated through Batch"),
    "deallocated": (Happening.STOPPED, Actor.CALLER, "deallocated through Batch"),
    "leavingpool": (Happening.DELETED, Actor.UNKNOWN, "removed from its pool"),
}


async def read_traces(survey: Survey, fleet: BatchFleet, since: float) -> list[Trace]:
    nodes = await survey.selected(fleet)
    boots = {
        node.machine.id: (node, booted)
        for node in nodes
        if (booted := node.machine.started_at) and booted >= since
    }
    restarted = {
        key
        for key, (node, booted) in boots.items()
        if booted - node.allocated_at > _LATEST_FIRST_BOOT
        or (survey.roster.recall(node.machine).first_boot_seen or booted) < booted
    }
    if boots.keys() - restarted:
        restarted.update(
            part.machine_id
            for task in await read_tasks(survey, fleet, since)
            for part in task.placements
            if part.began and part.machine_id in boots and part.began < boots[part.machine_id][1]
        )
    traces = (trace for node in nodes for trace in _of(node, node.machine.id in restarted))
    return sorted((trace for trace in traces if trace.at >= since), key=lambda trace: trace.at)


def _of(node: Node, restarted: bool) -> Iterator[Trace]:
    machine = node.machine

    def trace(at: float, what: Happening, actor: Actor, detail: str) -> Trace:
        return Trace(machine.ref.lower(), machine.name, at, what, actor, detail, "Batch")

    yield trace(node.allocated_at, Happening.CREATED, Actor.PLATFORM, "added to its pool")
    if machine.started_at and restarted:
        detail = "restarted or reprovisioned"
        yield trace(machine.started_at, Happening.REBOOTED, Actor.UNKNOWN, detail)
    elif machine.started_at:
        yield trace(machine.started_at, Happening.STARTED, Actor.UNKNOWN, "started")
    if node.state in _BY_STATE and node.state_since:
        what, actor, detail = _BY_STATE[node.state]
        errors = f" ({node.errors})" if node.errors else ""
        yield trace(node.state_since, what, actor, detail + errors)

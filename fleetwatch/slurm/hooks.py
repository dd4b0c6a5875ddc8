"""The built-in `cordon` and `uncordon`: drain a machine's node, and resume it.

Slurm has no compare-and-set, so each reads the node just before it changes it, and again after.
"""

import asyncio
import re

from fleetwatch.config.settings import Fleet
from fleetwatch.model.cordons import STILL_WORKING
from fleetwatch.model.events import Entry
from fleetwatch.model.health import Urgency
from fleetwatch.model.hooks import Hook, HookResult, hook_result
from fleetwatch.model.slurm import REASON_PREFIX, NodeMatch, SlurmHookResult, SlurmJob, SlurmNode
from fleetwatch.slurm.client import SlurmClient, SlurmError
from fleetwatch.util.aio import monotonic
from fleetwatch.util.text import plain, plural

_LONGEST_REASON = 160
_SLURMD_AWAITED_INTERVALS = 5
_SLURMD_POLLED_EVERY = 2


async def run_hook(slurm: SlurmClient, hook: Hook, fleet: Fleet, facts: Entry) -> HookResult:
    """`facts` are those of any hook, with `policy.slurm.hook_facts`."""
    match: NodeMatch | None = facts["match"]
    if match is None:
        return HookResult(1, "failed: Slurm's nodes have not been read")
    if match.node is None:
        status = 1 if hook is Hook.CORDON else 0
        return HookResult(status, f"found no node to change: {match.problem}")
    timeout = fleet.timeout_for(hook)
    try:
        async with asyncio.timeout(timeout):
            node = await slurm.node(match.node.name)
            if hook is Hook.CORDON:
                return await _drain(slurm, node, facts)
            patience = min(timeout / 2, fleet.interval * _SLURMD_AWAITED_INTERVALS)
            return await _resume(slurm, node, facts, patience)
    except TimeoutError:
        return hook_result(None, "", timeout)
    except SlurmError as error:
        return HookResult(1, f"failed: {error}")


async def _drain(slurm: SlurmClient, node: SlurmNode, facts: Entry) -> HookResult:
    if node.power_saving:
        return SlurmHookResult(1, f"left node {node.name} to Slurm's power saving", node=node)
    # scontrol gives quotes a meaning, and the reason may come from a guest.
    unquoted = re.sub(r"[\"']", "", facts["reason"])
    reason = plain(f"{REASON_PREFIX} {unquoted}", _LONGEST_REASON)
    if node.may_take_our_reason and not (node.is_drained_by_us and node.has("DRAIN")):
        await slurm.update(node.name, "DRAIN", reason)
        node = await slurm.node(node.name)

    requeued: list[SlurmJob] = []
    if facts["urgency"] is Urgency.NOW and node.has_jobs:
        requeued = await slurm.requeue(await slurm.jobs_on(node.name))
        node = await slurm.node(node.name)
    if facts["is_off"] and node.is_drained_by_us and node.has_jobs:
        # Or its jobs could not start elsewhere until SlurmdTimeout has passed.
        await slurm.update(node.name, "DOWN", reason)
        node = await slurm.node(node.name)

    summary = f"drained node {node.name}" if node.is_drained_by_us else _left_alone(node)
    if requeued:
        summary += f", and requeued {plural(len(requeued), 'job')}"
    status = STILL_WORKING if node.has_jobs and facts["urgency"] is Urgency.IDLE else 0
    return SlurmHookResult(status, summary, node=node, requeued=tuple(requeued))


async def _resume(slurm: SlurmClient, node: SlurmNode, facts: Entry, patience: float) -> HookResult:
    def is_ours(node: SlurmNode) -> bool:
        # If we could not drain it in time, our repair has left it down with Slurm's own reason.
        return not node.power_saving and (node.is_drained_by_us or node.is_down_for_absence)

    # If slurmd reports a new boot after the resume, Slurm sets the node down again. The wait is
    # bounded because the node's clock may be wrong.
    deadline = monotonic() + patience
    while is_ours(node) and not _has_registered(node, facts) and monotonic() < deadline:
        await asyncio.sleep(_SLURMD_POLLED_EVERY)
        node = await slurm.node(node.name)
    if not is_ours(node):
        return SlurmHookResult(0, _left_alone(node), node=node)
    if node.has("NOT_RESPONDING"):
        return SlurmHookResult(1, f"found that slurmd does not respond on {node.name}", node=node)
    # RESUME would also cancel a reboot that an administrator has asked for.
    await slurm.update(node.name, "RESUME" if node.has("DOWN") else "UNDRAIN")
    node = await slurm.node(node.name)
    if is_ours(node):
        return SlurmHookResult(1, f"left node {node.name} {node.state}", node=node)
    return SlurmHookResult(0, f"resumed node {node.name}", node=node)


def _has_registered(node: SlurmNode, facts: Entry) -> bool:
    is_of_this_boot: bool = (node.slurmd_started or 0) >= int(facts["booted_at"] or 0)
    return is_of_this_boot and not node.has("NOT_RESPONDING")


def _left_alone(node: SlurmNode) -> str:
    reason = f" ({node.reason})" if node.reason else ""
    return f"left node {node.name} as it is: {node.state}{reason}"

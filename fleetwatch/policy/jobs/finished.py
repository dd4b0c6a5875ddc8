"""Under restart = "member": the ranks that have exited 0 while others still work.

A worker exits 0 when it finds its queue empty, and the queue may fill again a moment later.
"""

from fleetwatch.model.jobs import Member
from fleetwatch.model.machine import Power
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy import retries
from fleetwatch.policy.jobs import members
from fleetwatch.policy.jobs.situation import JobUpdate
from fleetwatch.util.text import duration


def ranks_to_relaunch(update: JobUpdate) -> list[Member]:
    """With retries = "forever", the finished ranks for which there seems to be more work.

    The sign is a worker that has run for longer than the finished one did. On an empty queue none
    does, so the workers cannot keep relaunching each other, and the job ends.
    """
    working = [member for member in update.members if _is_seen_working(member)]
    if update.spec.retries != "forever" or not working:
        return []
    longest_run = update.situation.at.wall - min(member.began for member in working)
    due = []
    for member in update.members:
        if member.is_finished and not member.is_live:
            wait = retries.retry_delay(_finishes_in_a_row(member))
            has_waited = update.has_reached(member.retry_at + wait)
            if has_waited and longest_run > min(member.ran_for, members.GOOD_RUN) + wait:
                due.append(member)
    return due


def finishes_of_successor(member: Member) -> int:
    """The `finishes` of the launch that takes over this member's rank."""
    return _finishes_in_a_row(member) if member.is_finished else member.finishes


def _finishes_in_a_row(member: Member) -> int:
    return 1 if member.ran_for >= members.GOOD_RUN else member.finishes + 1


def report_unused_machines(update: JobUpdate) -> None:
    """Ask for a person once machines have stood unused for `patience`, as they are still billed."""
    if update.spec.retries == "forever" or not any(map(_is_seen_working, update.members)):
        return
    situation, patience = update.situation, update.spec.patience
    used = {member.machine_id for member in update.members if member.is_live}
    used |= {*situation.taken, *situation.blocked}
    unused = [
        member
        for member in update.members
        if member.is_finished and update.now >= member.retry_at + patience
        if (record := situation.records.get(member.machine_id)) and member.machine_id not in used
        if record.machine.power is Power.RUNNING and not record.departed
    ]
    if unused:
        reason = (
            f"it exited 0 on {members.machine_names(unused)} over {duration(patience)} ago, and "
            'still runs elsewhere; set retries = "forever" to launch it there again, or stop '
            "those machines with `fleetwatch down`"
        )
        update.need_attention(Block(BlockCode.UNUSED, reason))


def _is_seen_working(member: Member) -> bool:
    return member.is_working and member.silent_since is None

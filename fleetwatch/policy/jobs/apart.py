"""restart = "member": each rank is kept running by itself, within one long generation."""

from dataclasses import replace

from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.job import Cause, JobEvent, Member
from fleetwatch.model.record import Record
from fleetwatch.model.text import count
from fleetwatch.policy import census
from fleetwatch.policy.jobs import ending, fitness, members, starting
from fleetwatch.policy.jobs.scene import Draft


def advance(draft: Draft) -> None:
    _take_losses(draft)
    generation = draft.generation
    for member in draft.members:
        if member.loss or member.exited or generation.cause:
            members.stop(draft, member)
    if generation.cause:
        if not any(member.is_live for member in draft.members):
            ending.end(draft, generation.cause, generation.reason)
        return

    for member in draft.members:
        if member.exit_seen_at is not None and not member.is_live:
            _judge_failure(draft, member, member.exit_seen_at)
    _fill(draft)

    spent = [member for member in draft.members if _is_spent(draft, member)]
    reason = f"{spent[0].machine} {spent[0].detail}" if spent else "it exited 0"
    over = len(spent) + sum(each.is_finished and not each.is_live for each in draft.members)
    if over >= max(len(draft.members), generation.size or 0):
        ending.end(draft, Cause.FAILED if spent else Cause.DONE, reason)
        if spent:
            ending.give_up(draft)
        return
    if not (draft.to_check or draft.wake_at):
        draft.set(ordered=False)
    if spent:
        said = f"no retry is left on {members.names(spent)}: {reason}; `job start` tries again"
        draft.worry(Block(BlockCode.RETRIES, said))


def _take_losses(draft: Draft) -> None:
    """A fault that many machines share must not stop them all at once."""
    unsettled = [each for each in draft.members if each.is_live or each.exit_seen_at is not None]
    foreseen = members.note_losses(draft, unsettled)
    if not foreseen:
        return
    situation, records = draft.scene.situation, draft.scene.records
    working = {each.machine_id for each in draft.members if each.is_live and not each.loss}
    idle = sum(
        key not in working and bool(record.faults or census.is_out(record))
        for key, record in records.items()
    )
    room = census.slots(situation.census) - idle
    for member, how in foreseen:
        record = records[member.machine_id]
        if block := draft.protected():
            reason = f"{member.machine} {how[1]}; its part would be stopped, but {block.reason}"
            draft.wait(Block(block.code, reason))
            continue
        in_storm = any(fault.code in situation.state.storms for fault in record.faults)
        if in_storm and not fitness.is_in_repair(record):
            room -= 1
            if room < 0:
                continue
        members.lose(draft, member, how)


def _judge_failure(draft: Draft, member: Member, seen_at: float) -> None:
    if members.is_to_blame(draft, [member], seen_at):
        ran_for = (member.ended or 0) - member.began
        failures, retry_at = members.next_try(member.failures, ran_for, draft.now)
        if draft.job.ordered:  # a start has come since, with a new budget
            failures, retry_at = 0, draft.now
        draft.set_member(member.rank, exit_seen_at=None, failures=failures, retry_at=retry_at)


def _is_spent(draft: Draft, member: Member) -> bool:
    return not member.is_live and member.failures > draft.spec.retries


def _is_vacant(draft: Draft, member: Member) -> bool:
    settled = member.is_live or member.is_finished or _is_spent(draft, member)
    return not settled and member.exit_seen_at is None


def _fill(draft: Draft) -> None:
    size, slots = draft.generation.size, draft.members
    vacant = [member for member in slots if _is_vacant(draft, member)]
    finished = {member.machine_id for member in slots if member.is_finished}
    # With no size it takes in every new machine, until an exit of 0 shows the work running out.
    ranks = size or (len(slots) if finished else starting.listed(draft))
    if not vacant and ranks <= len(slots):
        return

    pool = starting.free(draft)
    for member in slots:
        if member.is_live or not (member.is_finished or _is_vacant(draft, member)):
            pool.pop(member.machine_id, None)
    own = {each.rank: pool.pop(each.machine_id, None) for each in vacant if not each.loss}
    if not size:  # every machine is wanted, so each may as well come back to its rank
        own |= {each.rank: pool.pop(each.machine_id, None) for each in vacant if each.loss}
    spares = iter(sorted(pool.values(), key=lambda each: each.machine.id in finished))
    wanted = [*(member.rank for member in vacant), *range(len(slots), ranks)]
    found = {rank: record for rank in wanted if (record := own.get(rank) or next(spares, None))}

    needs = draft.spec.min_size or size or 1
    if (has := len(slots) - len(vacant) + len(found)) < needs:
        starting.fall_short(draft, has, needs)
    if found and starting.may_launch(draft, f"on {count(len(found), 'more machine')}"):
        _launch(draft, found)


def _launch(draft: Draft, found: dict[int, Record]) -> None:
    slots = draft.members
    launch = max(member.launch for member in slots)
    known = len(slots)
    for rank, record in found.items():
        since = slots[rank].retry_at if rank < known else 0
        if not (draft.is_due(since) and starting.are_fresh(draft, [record], since)):
            continue
        launch += 1
        if rank < known:
            member = starting.enlist(draft, record, rank, launch)
            member = slots[rank] = replace(member, failures=slots[rank].failures)
        else:
            slots.append(member := starting.enlist(draft, record, len(slots), launch))
        draft.log(JobEvent.MEMBER_STARTED, f"rank {member.rank} on {member.machine}", member)

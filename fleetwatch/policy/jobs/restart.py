"""restart = "all": the members live and die as one."""

from dataclasses import replace

from fleetwatch.model.jobs import EndCause, JobEvent, JobPhase, Member, MemberStage
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy.disruption_budget import is_out_of_work, repair_limit
from fleetwatch.policy.jobs import members, placement
from fleetwatch.policy.jobs.situation import JobUpdate
from fleetwatch.util.text import plural

# PART jobs.ending
# Close a generation whose members are all dead.


def end_generation(draft: JobUpdate, cause: EndCause, reason: str) -> None:
    assert not any(member.is_live for member in draft.members)
    ended = max(member.ended or member.began for member in draft.members)
    draft.set_generation(ended=ended, cause=cause, reason=reason)
    generation = draft.generation
    draft.ended.append(generation)
    said = f"generation {generation.number} is over: {reason}"
    draft.log(JobEvent.ENDED, said, code=cause.value, evidence=generation.as_json())
    draft.set(retry_at=draft.now)
    if cause is EndCause.DONE:
        draft.log(JobEvent.DONE, reason, evidence={"generation": generation.number})
        if not _is_wanted_again(draft):
            owes_down = draft.spec.on_done == "down"
            draft.set(phase=JobPhase.DONE, failures=0, ordered=False, owes_down=owes_down)
    elif cause is EndCause.STOPPED and not draft.job.ordered:
        draft.set(phase=JobPhase.STOPPED)


def _is_wanted_again(draft: JobUpdate) -> bool:
    """A start that was typed after the command had exited, however late we learned of the exit."""
    order, exits = draft.job.order, (each.ended or each.began for each in draft.generation.runners)
    return bool(draft.job.ordered and order and max(exits) < draft.scene.at.to_wall(order.at))


def _give_up(draft: JobUpdate) -> None:
    generation = draft.generation
    draft.set(phase=JobPhase.FAILED)
    reason = f"{generation.reason}, and no retry is left"
    draft.log(JobEvent.FAILED, reason, evidence={"generation": generation.number})


# PART jobs.together


def advance_restart_all(draft: JobUpdate) -> None:
    _lose_members_together(draft)
    verdict = _end_cause(draft)
    if verdict is None:
        draft.set(ordered=False)  # it runs, which is all that a start asks
        for member in draft.members:
            if member.exited:
                members.mark_stopping(draft, member)  # whatever its command left behind
        return

    cause, reason = verdict
    was_stopping = any(member.stop_since for member in draft.members if not member.is_finished)
    draft.set_generation(cause=cause, reason=reason)
    for member in draft.members:
        members.mark_stopping(draft, member)
    is_stopping = any(member.stage is MemberStage.STOPPING for member in draft.members)
    if is_stopping and not was_stopping and cause in (EndCause.LOST, EndCause.FAILED):
        code = "exited" if cause is EndCause.FAILED else cause.value
        evidence = {"generation": draft.generation.number}
        draft.log(JobEvent.STOPPING, reason, code=code, evidence=evidence)
    if any(member.is_live for member in draft.members):
        return
    if cause is EndCause.FAILED:
        _judge_generation_failure(draft, reason)
    else:
        end_generation(draft, cause, reason)


def _lose_members_together(draft: JobUpdate) -> None:
    foreseen = members.note_losses(draft, draft.members)
    if not foreseen:
        return
    # If any member may not be stopped, to stop the rest would end the work and gain nothing.
    bars = (draft.scene.barred.get(each.machine_id) for each in draft.members if each.is_live)
    block = draft.protected() or next(filter(None, bars), None)
    if block and _end_cause(draft) is None:
        member, (_, detail) = foreseen[0]
        reason = f"{member.machine} {detail}; the job would be stopped, but {block.reason}"
        draft.wait(Block(block.code, reason))
        return
    for member, how in foreseen:
        members.mark_lost(draft, member, how)


def _end_cause(draft: JobUpdate) -> tuple[EndCause, str] | None:
    generation = draft.generation
    if generation.cause is EndCause.STOPPED:
        return EndCause.STOPPED, generation.reason
    if all(member.is_finished for member in generation.runners):
        return EndCause.DONE, "it exited 0"
    unfinished = [member for member in draft.members if not member.is_finished]
    if lost := [member for member in unfinished if member.loss]:
        first = min(lost, key=lambda member: member.retry_at)
        return EndCause.LOST, f"{first.machine} {first.detail}"
    if failed := [member for member in unfinished if member.exited]:
        first = min(failed, key=lambda member: member.ended or member.began)
        return EndCause.FAILED, f"{first.machine} {first.detail}"
    return (generation.cause, generation.reason) if generation.cause else None


def _judge_generation_failure(draft: JobUpdate, reason: str) -> None:
    seen_at = min(each.exit_seen_at for each in draft.members if each.exit_seen_at is not None)
    suspects = [member for member in draft.members if not member.is_finished]
    if not members.failed_by_itself(draft, suspects, seen_at):
        if (verdict := _end_cause(draft)) and verdict[0] is EndCause.LOST:
            end_generation(draft, *verdict)
        return
    end_generation(draft, EndCause.FAILED, f"{reason}, and no machine was lost")
    if draft.job.ordered:
        return  # a start has come since, with a new budget
    generation = draft.generation
    ran_for = (generation.ended or 0) - generation.began
    failures, retry_at = members.next_try(draft.job.failures, ran_for, draft.now)
    draft.set(failures=failures, retry_at=retry_at)
    if failures > draft.spec.retries:
        _give_up(draft)


# PART jobs.apart
# restart = "member": each rank is kept running by itself, within one long generation.


def advance_restart_member(draft: JobUpdate) -> None:
    _lose_members_singly(draft)
    generation = draft.generation
    for member in draft.members:
        if member.loss or member.exited or generation.cause:
            members.mark_stopping(draft, member)
    if generation.cause:
        if not any(member.is_live for member in draft.members):
            end_generation(draft, generation.cause, generation.reason)
        return

    for member in draft.members:
        if member.exit_seen_at is not None and not member.is_live:
            _judge_member_failure(draft, member, member.exit_seen_at)
    _fill_ranks(draft)

    spent = [member for member in draft.members if _is_out_of_retries(draft, member)]
    reason = f"{spent[0].machine} {spent[0].detail}" if spent else "it exited 0"
    over = len(spent) + sum(each.is_finished and not each.is_live for each in draft.members)
    if over >= max(len(draft.members), generation.size or 0):
        end_generation(draft, EndCause.FAILED if spent else EndCause.DONE, reason)
        if spent:
            _give_up(draft)
        return
    if not (draft.to_check or draft.wake_at):
        draft.set(ordered=False)
    if spent:
        said = (
            f"no retry is left on {members.machine_names(spent)}: {reason}; `job start` tries again"
        )
        draft.worry(Block(BlockCode.RETRIES, said))


def _lose_members_singly(draft: JobUpdate) -> None:
    """A fault that many machines share must not stop them all at once."""
    unsettled = [each for each in draft.members if each.is_live or each.exit_seen_at is not None]
    foreseen = members.note_losses(draft, unsettled)
    if not foreseen:
        return
    situation, records = draft.scene.situation, draft.scene.records
    working = {each.machine_id for each in draft.members if each.is_live and not each.loss}
    idle = sum(
        key not in working and bool(record.faults or is_out_of_work(record))
        for key, record in records.items()
    )
    room = repair_limit(situation.counts) - idle
    for member, how in foreseen:
        record = records[member.machine_id]
        if block := draft.protected():
            reason = f"{member.machine} {how[1]}; its part would be stopped, but {block.reason}"
            draft.wait(Block(block.code, reason))
            continue
        in_storm = any(fault.code in situation.state.storms for fault in record.faults)
        if in_storm and not members.is_in_repair(record):
            room -= 1
            if room < 0:
                continue
        members.mark_lost(draft, member, how)


def _judge_member_failure(draft: JobUpdate, member: Member, seen_at: float) -> None:
    if members.failed_by_itself(draft, [member], seen_at):
        ran_for = (member.ended or 0) - member.began
        failures, retry_at = members.next_try(member.failures, ran_for, draft.now)
        if draft.job.ordered:  # a start has come since, with a new budget
            failures, retry_at = 0, draft.now
        draft.set_member(member.rank, exit_seen_at=None, failures=failures, retry_at=retry_at)


def _is_out_of_retries(draft: JobUpdate, member: Member) -> bool:
    return not member.is_live and member.failures > draft.spec.retries


def _is_vacant(draft: JobUpdate, member: Member) -> bool:
    settled = member.is_live or member.is_finished or _is_out_of_retries(draft, member)
    return not settled and member.exit_seen_at is None


def _fill_ranks(draft: JobUpdate) -> None:
    size, slots = draft.generation.size, draft.members
    vacant = [member for member in slots if _is_vacant(draft, member)]
    finished = {member.machine_id for member in slots if member.is_finished}
    # With no size it takes in every new machine, until an exit of 0 shows the work running out.
    ranks = size or (len(slots) if finished else placement.count_machines(draft))
    if not vacant and ranks <= len(slots):
        return

    pool = placement.free_machines(draft)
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
        placement.report_shortage(draft, has, needs)
    if found and placement.may_launch(draft, f"on {plural(len(found), 'more machine')}"):
        _launch_ranks(draft, found)


def _launch_ranks(draft: JobUpdate, found: dict[int, MachineRecord]) -> None:
    slots = draft.members
    launch = max(member.launch for member in slots)
    known = len(slots)
    for rank, record in found.items():
        since = slots[rank].retry_at if rank < known else 0
        if not (draft.is_due(since) and placement.are_fresh(draft, [record], since)):
            continue
        launch += 1
        if rank < known:
            member = placement.new_member(draft, record, rank, launch)
            member = slots[rank] = replace(member, failures=slots[rank].failures)
        else:
            slots.append(member := placement.new_member(draft, record, len(slots), launch))
        draft.log(JobEvent.MEMBER_STARTED, f"rank {member.rank} on {member.machine}", member)

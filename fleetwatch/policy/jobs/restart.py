"""What a loss or an exit relaunches, and when a generation ends.

Under restart = "all" the members end together, and `placement` starts the next generation.
Under restart = "member" each rank is relaunched by itself, within one long generation.
"""

from dataclasses import replace

from fleetwatch.model.jobs import EndCause, JobEvent, JobPhase, Member, MemberStage
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy.disruption_budget import is_out_of_work, repair_limit
from fleetwatch.policy.jobs import finished, members, placement, stalls
from fleetwatch.policy.jobs.situation import FINAL_PHASES, JobUpdate
from fleetwatch.util.text import plural

# With retries = "forever", a job needs attention after so many failures in a row (about ten minutes
# of them), until a launch has lasted for _RECOVERED_AFTER seconds.
_MANY_FAILURES = 7
_RECOVERED_AFTER = 300


def advance_restart_all(update: JobUpdate) -> None:
    """Once any member is lost or fails, stop them all, and then end the generation."""
    _lose_members_together(update)
    stalls.watch_progress(update)
    ending = _end_cause(update)
    if ending is None:
        update.set(ordered=False)  # the job runs, so any `job start` has been carried out
        for member in update.members:
            if member.exited:
                # End any processes that its command left behind.
                members.mark_stopping(update, member)
        return

    cause, reason = ending
    was_stopping = any(member.stop_since for member in update.members if not member.is_finished)
    update.set_generation(cause=cause, reason=reason)
    for member in update.members:
        members.mark_stopping(update, member)
    is_stopping = any(member.stage is MemberStage.STOPPING for member in update.members)
    if is_stopping and not was_stopping and cause in (EndCause.LOST, EndCause.FAILED):
        failure = "stalled" if any(member.stall for member in update.members) else "exited"
        code = failure if cause is EndCause.FAILED else cause.value
        evidence = {"generation": update.generation.number}
        update.log(JobEvent.STOPPING, reason, code=code, evidence=evidence)
    if any(member.is_live for member in update.members):
        return
    if cause is EndCause.FAILED:
        _judge_generation_failure(update, reason)
    else:
        end_generation(update, cause, reason)


def _lose_members_together(update: JobUpdate) -> None:
    foreseen = members.note_losses(update, update.members)
    if not foreseen:
        return
    # If any member may not be stopped, stopping the others would end the work and gain nothing.
    live = (member for member in update.members if member.is_live)
    blocks = (update.situation.blocked.get(member.machine_id) for member in live)
    block = update.check_may_end_work() or next(filter(None, blocks), None)
    if block and _end_cause(update) is None:
        member, loss = foreseen[0]
        reason = f"{member.machine} {loss.detail}; the job would be stopped, but {block.reason}"
        update.wait(Block(block.code, reason))
        return
    for member, loss in foreseen:
        members.mark_lost(update, member, loss)


def _end_cause(update: JobUpdate) -> tuple[EndCause, str] | None:
    """Why the generation must end, or None. A loss outranks a failure, which it may have caused."""
    generation = update.generation
    if generation.cause is EndCause.STOPPED:
        return EndCause.STOPPED, generation.reason
    if all(member.is_finished for member in generation.runners):
        return EndCause.DONE, "it exited 0"
    unfinished = [member for member in update.members if not member.is_finished]
    if lost := [member for member in unfinished if member.loss]:
        first = min(lost, key=lambda member: member.retry_at)
        return EndCause.LOST, f"{first.machine} {first.detail}"
    if stalled := stalls.stall_reason(unfinished):
        return EndCause.FAILED, stalled
    if failed := [member for member in unfinished if member.exited]:
        first = min(failed, key=lambda member: member.ended or member.began)
        return EndCause.FAILED, f"{first.machine} {first.detail}"
    return (generation.cause, generation.reason) if generation.cause else None


def _judge_generation_failure(update: JobUpdate, reason: str) -> None:
    """Spend a retry, unless a lost machine explains the exit."""
    seen_at = min(
        (member.exit_seen_at for member in update.members if member.exit_seen_at is not None),
        default=0,
    )
    suspects = [member for member in update.members if not member.is_finished]
    if not members.failed_by_itself(update, suspects, seen_at):
        if (ending := _end_cause(update)) and ending[0] is EndCause.LOST:
            end_generation(update, *ending)
        return
    end_generation(update, EndCause.FAILED, f"{reason}, and no machine was lost")
    if update.job.ordered:
        return  # a `job start` has since reset the retries
    generation = update.generation
    quiet = min((member.stall.quiet for member in update.members if member.stall), default=0)
    ran_for = (generation.ended or 0) - generation.began - quiet
    failures, retry_at = members.next_try(update.job.failures, ran_for, update.now)
    update.set(failures=failures, retry_at=retry_at)
    if not update.spec.may_retry(failures):
        _give_up(update)


def advance_restart_member(update: JobUpdate) -> None:
    """Stop each member that is lost, has exited or has stalled, and fill the free ranks."""
    _lose_members_singly(update)
    stalls.watch_progress(update)
    generation = update.generation
    for member in update.members:
        if member.loss or member.exited or member.stall or generation.cause:
            members.mark_stopping(update, member)
    if generation.cause:
        if not any(member.is_live for member in update.members):
            end_generation(update, generation.cause, generation.reason)
        return

    for member in update.members:
        if member.exit_seen_at is not None and not member.is_live:
            _judge_member_failure(update, member, member.exit_seen_at)
    _fill_ranks(update)

    spent = [member for member in update.members if _is_out_of_retries(update, member)]
    reason = f"{spent[0].machine} {spent[0].detail}" if spent else "it exited 0"
    done = [member for member in update.members if member.is_finished and not member.is_live]
    if len(spent) + len(done) >= max(len(update.members), generation.size or 0):
        end_generation(update, EndCause.FAILED if spent else EndCause.DONE, reason)
        if spent:
            _give_up(update)
        return
    # If no launch is pending, any `job start` has been carried out.
    if not (update.to_check or update.wake_at):
        update.set(ordered=False)
    if spent:
        where = members.machine_names(spent)
        summary = f"no retry is left on {where}: {reason}; `job start` tries again"
        update.need_attention(Block(BlockCode.RETRIES, summary))
    finished.report_unused_machines(update)


def report_endless_failures(update: JobUpdate) -> None:
    """A job that is retried forever never fails, so this is how its owner hears of the trouble."""
    job, wall = update.job, update.situation.at.wall
    if update.spec.retries != "forever" or job.phase in FINAL_PHASES:
        return
    failing = [
        member
        for member in update.members
        if max(job.failures, member.failures) >= _MANY_FAILURES and not member.is_finished
        if member.stall or not (member.is_live and wall >= member.began + _RECOVERED_AFTER)
    ]
    if failing:
        count = max(job.failures, *(member.failures for member in failing))
        where = "" if job.failures else f" on {members.machine_names(failing)}"
        reason = f"it has failed {count} times in a row{where}, and is still retried"
        update.need_attention(Block(BlockCode.FAILING, f"{reason}; read `job logs`"))


def _lose_members_singly(update: JobUpdate) -> None:
    """In a storm, workers are stopped only within the disruption budget."""
    unsettled = [
        member for member in update.members if member.is_live or member.exit_seen_at is not None
    ]
    foreseen = members.note_losses(update, unsettled)
    if not foreseen:
        return
    fleet_situation, records = update.situation.fleet_situation, update.situation.records
    working = {member.machine_id for member in update.members if member.is_live and not member.loss}
    out_of_work = sum(
        machine_id not in working and bool(record.faults or is_out_of_work(record))
        for machine_id, record in records.items()
    )
    budget = repair_limit(fleet_situation.counts, fleet_situation.fleet) - out_of_work
    for member, loss in foreseen:
        record = records[member.machine_id]
        if block := update.check_may_end_work():
            what = f"{member.machine} {loss.detail}; its part would be stopped"
            update.wait(Block(block.code, f"{what}, but {block.reason}"))
            continue
        in_storm = any(fault.code in fleet_situation.state.storms for fault in record.faults)
        if in_storm and not members.is_in_repair(record):
            budget -= 1
            if budget < 0:
                continue
        members.mark_lost(update, member, loss)


def _judge_member_failure(update: JobUpdate, member: Member, seen_at: float) -> None:
    if members.failed_by_itself(update, [member], seen_at):
        failures, retry_at = members.next_try(member.failures, member.ran_for, update.now)
        if update.job.ordered:  # a `job start` has since reset the retries
            failures, retry_at = 0, update.now
        update.set_member(member.rank, exit_seen_at=None, failures=failures, retry_at=retry_at)


def _is_out_of_retries(update: JobUpdate, member: Member) -> bool:
    return not member.is_live and not update.spec.may_retry(member.failures)


def _is_vacant(update: JobUpdate, member: Member) -> bool:
    """Whether its rank is to be launched again."""
    settled = member.is_live or member.is_finished or _is_out_of_retries(update, member)
    return not settled and member.exit_seen_at is None


def _fill_ranks(update: JobUpdate) -> None:
    size, known = update.generation.size, len(update.members)
    vacant = [member for member in update.members if _is_vacant(update, member)]
    # A job with no size grows onto every new machine, until a member exits 0, which shows that the
    # work is running out.
    is_running_out = any(member.is_finished for member in update.members)
    ranks = size or (known if is_running_out else placement.count_machines(update))
    again = finished.ranks_to_relaunch(update)
    if not (vacant or again) and ranks <= known:
        return

    chosen = placement.choose_for_vacant_ranks(update, vacant + again, range(known, ranks))
    filled = chosen.keys() - {member.rank for member in again}
    has, needs = known - len(vacant) + len(filled), update.spec.min_size or size or 1
    if has < needs:
        placement.report_shortage(update, has, needs)
    if chosen and placement.may_launch(update, f"on {plural(len(chosen), 'more machine')}"):
        _launch_ranks(update, chosen)


def _launch_ranks(update: JobUpdate, chosen: dict[int, MachineRecord]) -> None:
    launch = max(member.launch for member in update.members)
    known = len(update.members)
    for rank, record in chosen.items():
        since = update.members[rank].retry_at if rank < known else 0
        if not (update.has_reached(since) and placement.are_fresh(update, [record], since)):
            continue
        launch += 1
        if rank < known:
            member = placement.new_member(update, record, rank, launch)
            before = update.members[rank]
            member = update.members[rank] = replace(
                member,
                failures=0 if before.is_finished else before.failures,
                finishes=finished.finishes_of_successor(before),
            )
        else:  # take the next free rank, so that a machine that is not yet checked leaves no gap
            member = placement.new_member(update, record, len(update.members), launch)
            update.members.append(member)
        update.log(JobEvent.MEMBER_STARTED, f"rank {member.rank} on {member.machine}", member)


def end_generation(update: JobUpdate, cause: EndCause, reason: str) -> None:
    """Every member must be dead."""
    assert not any(member.is_live for member in update.members)
    ended = max(member.ended or member.began for member in update.members)
    update.set_generation(ended=ended, cause=cause, reason=reason)
    generation = update.generation
    update.ended.append(generation)
    summary = f"generation {generation.number} is over: {reason}"
    update.log(JobEvent.ENDED, summary, code=cause.value, evidence=generation.as_json())
    update.set(retry_at=update.now)
    if cause is EndCause.DONE:
        update.log(JobEvent.DONE, reason, evidence={"generation": generation.number})
        if not _is_wanted_again(update):
            owes_down = update.spec.on_done == "down"
            update.set(phase=JobPhase.DONE, failures=0, ordered=False, owes_down=owes_down)
    elif cause is EndCause.STOPPED and not update.job.ordered:
        update.set(phase=JobPhase.STOPPED)


def _is_wanted_again(update: JobUpdate) -> bool:
    """Whether `job start` was typed after the command exited, however late we saw the exit."""
    order, exits = (
        update.job.order,
        (member.ended or member.began for member in update.generation.runners),
    )
    return bool(update.job.ordered and order and max(exits) < update.situation.at.to_wall(order.at))


def _give_up(update: JobUpdate) -> None:
    generation = update.generation
    update.set(phase=JobPhase.FAILED, retry_at=update.now, owes_down=update.spec.on_fail == "down")
    reason = f"{generation.reason}, and no retry is left"
    update.log(JobEvent.FAILED, reason, evidence={"generation": generation.number})

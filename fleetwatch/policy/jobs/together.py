"""restart = "all": the members live and die as one."""

from fleetwatch.model.block import Block
from fleetwatch.model.job import Cause, JobEvent, Stage
from fleetwatch.policy.jobs import ending, members
from fleetwatch.policy.jobs.scene import Draft


def advance(draft: Draft) -> None:
    _take_losses(draft)
    verdict = _verdict(draft)
    if verdict is None:
        draft.set(ordered=False)  # it runs, which is all that a start asks
        for member in draft.members:
            if member.exited:
                members.stop(draft, member)  # whatever its command left behind
        return

    cause, reason = verdict
    was_stopping = any(member.stop_since for member in draft.members if not member.is_finished)
    draft.set_generation(cause=cause, reason=reason)
    for member in draft.members:
        members.stop(draft, member)
    is_stopping = any(member.stage is Stage.STOPPING for member in draft.members)
    if is_stopping and not was_stopping and cause in (Cause.LOST, Cause.FAILED):
        code = "exited" if cause is Cause.FAILED else cause.value
        evidence = {"generation": draft.generation.number}
        draft.log(JobEvent.STOPPING, reason, code=code, evidence=evidence)
    if any(member.is_live for member in draft.members):
        return
    if cause is Cause.FAILED:
        _judge_failure(draft, reason)
    else:
        ending.end(draft, cause, reason)


def _take_losses(draft: Draft) -> None:
    foreseen = members.note_losses(draft, draft.members)
    if not foreseen:
        return
    # If any member may not be stopped, to stop the rest would end the work and gain nothing.
    bars = (draft.scene.barred.get(each.machine_id) for each in draft.members if each.is_live)
    block = draft.protected() or next(filter(None, bars), None)
    if block and _verdict(draft) is None:
        member, (_, detail) = foreseen[0]
        reason = f"{member.machine} {detail}; the job would be stopped, but {block.reason}"
        draft.wait(Block(block.code, reason))
        return
    for member, how in foreseen:
        members.lose(draft, member, how)


def _verdict(draft: Draft) -> tuple[Cause, str] | None:
    generation = draft.generation
    if generation.cause is Cause.STOPPED:
        return Cause.STOPPED, generation.reason
    if all(member.is_finished for member in generation.runners):
        return Cause.DONE, "it exited 0"
    unfinished = [member for member in draft.members if not member.is_finished]
    if lost := [member for member in unfinished if member.loss]:
        first = min(lost, key=lambda member: member.retry_at)
        return Cause.LOST, f"{first.machine} {first.detail}"
    if failed := [member for member in unfinished if member.exited]:
        first = min(failed, key=lambda member: member.ended or member.began)
        return Cause.FAILED, f"{first.machine} {first.detail}"
    return (generation.cause, generation.reason) if generation.cause else None


def _judge_failure(draft: Draft, reason: str) -> None:
    seen_at = min(each.exit_seen_at for each in draft.members if each.exit_seen_at is not None)
    suspects = [member for member in draft.members if not member.is_finished]
    if not members.is_to_blame(draft, suspects, seen_at):
        if (verdict := _verdict(draft)) and verdict[0] is Cause.LOST:
            ending.end(draft, *verdict)
        return
    ending.end(draft, Cause.FAILED, f"{reason}, and no machine was lost")
    if draft.job.ordered:
        return  # a start has come since, with a new budget
    generation = draft.generation
    ran_for = (generation.ended or 0) - generation.began
    failures, retry_at = members.next_try(draft.job.failures, ran_for, draft.now)
    draft.set(failures=failures, retry_at=retry_at)
    if failures > draft.spec.retries:
        ending.give_up(draft)

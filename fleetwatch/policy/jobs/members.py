"""What becomes of one member: what its guest says, what its record shows, whose fault it was."""

from collections.abc import Mapping, Sequence

from fleetwatch.model.health import Urgency
from fleetwatch.model.jobs import (
    EndCause,
    JobEvent,
    LaunchKey,
    LaunchState,
    Member,
    MemberCall,
    MemberLoss,
    MemberReply,
    MemberStage,
)
from fleetwatch.model.machine import Power, StopCause
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.orders import OrderKind
from fleetwatch.model.repair import Block, BlockCode, Remedy
from fleetwatch.policy import plan, retries
from fleetwatch.policy.jobs.situation import JobUpdate
from fleetwatch.util.text import and_more, duration, plain

# PART jobs.fitness
# What a machine's record means for a job: is it on its way, is it lost, is it surely off.

# The machine still runs, so the work on it would go on if we did not end it.
_FORESEEN = (MemberLoss.NOTICE, MemberLoss.CONDEMNED, MemberLoss.GONE, MemberLoss.DOWN)


def is_on_its_way(record: MachineRecord) -> bool:
    booting = record.machine.power is Power.RUNNING and (record.booting_since or record.unready)
    return bool(booting) or record.machine.power is Power.STARTING


def is_seen_off(record: MachineRecord) -> bool:
    """One that is stopping may still be writing. One in an outage has been seen off."""
    return record.machine.power in (*plan.OFF, Power.GONE) or record.outage is not None


def is_put_down(record: MachineRecord) -> bool:
    """By a person, through fleetwatch or behind its back."""
    order, repair = record.order, record.repair
    if record.down or (order and order.kind is OrderKind.DOWN):
        return True
    if repair or record.owed_start:
        return repair is not None and repair.need.remedy is Remedy.DOWN
    return _stop_cause(record) is StopCause.REQUESTED


def is_in_repair(record: MachineRecord) -> bool:
    ordered = record.order and record.order.kind in (OrderKind.MOVE, OrderKind.REBOOT)
    repairing = record.repair and record.repair.need.remedy.is_limited
    return bool(ordered or repairing or record.owed_start or record.is_drained)


def _loss_of(record: MachineRecord) -> tuple[MemberLoss, str] | None:
    """With a clause that completes "the machine ...". A new boot is not told here."""
    machine = record.machine
    if _stop_cause(record) is StopCause.EVICTED:
        return MemberLoss.EVICTED, "was evicted"
    if record.departed:
        return MemberLoss.GONE, "was deleted" if machine.power is Power.GONE else "left the fleet"
    if is_put_down(record):
        return MemberLoss.DOWN, "was stopped by a person"
    if record.faces_eviction:
        return MemberLoss.NOTICE, "is about to be evicted"
    if fault := _urgent_fault(record):
        return MemberLoss.CONDEMNED, f"was condemned: {fault}"
    if is_in_repair(record):
        why = f": {record.repair.need.reason}" if record.repair else ""
        return MemberLoss.CONDEMNED, f"is being repaired{why}"
    if is_seen_off(record) or machine.power is Power.STOPPING:
        return MemberLoss.OFF, "went off, probably evicted" if machine.spot else "went off"
    return None


def _urgent_fault(record: MachineRecord) -> str | None:
    """For a fault that work survives, a `member` worker is ended only when the repair begins."""
    return next((fault.message for fault in record.faults if fault.urgency is Urgency.NOW), None)


def _stop_cause(record: MachineRecord) -> StopCause | None:
    if record.outage:
        return record.outage.cause
    stop = record.machine.stop
    is_current = stop and stop.logged_at is None and record.machine.power is not Power.RUNNING
    return stop.cause if stop and is_current else None


# PART jobs.members

_SETTLE = 10  # a peer's exit can come this long before the cloud shows the loss that caused it
_LONG_SILENCE = 30
_GOOD_RUN = 3600  # after which earlier failures are forgiven
_REBOOTED = (MemberLoss.REBOOTED, "rebooted")


def apply_replies(draft: JobUpdate, words: Mapping[LaunchKey, MemberReply]) -> None:
    generation = draft.generation
    for member in draft.members:
        if member.is_live and (word := words.get(generation.key_of(member))):
            _apply_reply(draft, member, word)


def _apply_reply(draft: JobUpdate, member: Member, word: MemberReply) -> None:
    rank, wall = member.rank, draft.scene.at.wall
    if word.found is LaunchState.SILENT:
        draft.set_member(rank, silent_since=member.silent_since or draft.now)
        return
    member = draft.set_member(rank, silent_since=None)
    if word.status is not None and member.status is None:
        ended = max(wall - word.age, member.began)
        member = draft.set_member(rank, status=word.status, signalled=word.signalled, ended=ended)
        by_us = word.signalled and member.stop_since is not None
        if not by_us and not (word.signalled and word.found is LaunchState.REBOOTED):
            said = f"exited {word.status}{' on a signal' * word.signalled}"
            member = _mark_exited(draft, member, said)
    match word.found:
        case LaunchState.RUNNING if member.stage is MemberStage.LAUNCHING:
            draft.set_member(rank, stage=MemberStage.RUNNING)
        case LaunchState.REBOOTED:
            record = draft.scene.records.get(member.machine_id)
            mark_lost(draft, member, (record and _loss_of(record)) or _REBOOTED)
            mark_dead(draft, member)
        case LaunchState.OVER:
            runs = rank == 0 or (draft.job.generation and draft.job.generation.on == "each")
            if (runs or word.detail) and not member.exited and member.stop_since is None:
                _mark_exited(draft, member, word.detail or "ended with no exit status")
            mark_dead(draft, member)


def _mark_exited(draft: JobUpdate, member: Member, said: str) -> Member:
    member = draft.set_member(member.rank, exited=True, detail=member.detail or said)
    if not (member.is_finished or member.loss):
        member = draft.set_member(member.rank, exit_seen_at=draft.now)
    draft.log(JobEvent.MEMBER_EXITED, f"{member.machine} {said}", member)
    return member


def mark_dead(draft: JobUpdate, member: Member) -> None:
    ended = draft.members[member.rank].ended or draft.scene.at.wall
    draft.set_member(member.rank, stage=MemberStage.DEAD, ended=ended, silent_since=None)


def mark_lost(draft: JobUpdate, member: Member, how: tuple[MemberLoss, str]) -> None:
    member, (loss, detail) = draft.members[member.rank], how
    if member.loss is MemberLoss.OFF and loss in (MemberLoss.EVICTED, MemberLoss.DOWN):
        draft.set_member(member.rank, loss=loss, detail=detail)  # the cloud has now said why
    elif not (member.loss or member.is_finished):
        member = draft.set_member(
            member.rank, loss=loss, detail=detail, exit_seen_at=None, retry_at=draft.now
        )
        draft.log(JobEvent.MEMBER_LOST, f"{member.machine} {detail}", member, code=loss.value)


def note_losses(
    draft: JobUpdate, among: Sequence[Member]
) -> list[tuple[Member, tuple[MemberLoss, str]]]:
    """Returns those that are only foreseen, since to act on them is to end running work."""
    foreseen = []
    for member in among:
        record = draft.scene.records.get(member.machine_id)
        if record is None:
            continue
        how, is_off = _loss_of(record), is_seen_off(record)
        if is_off and member.is_live and not _is_surely_off(draft, member, record):
            continue
        if not how and not member.is_live and record.boot_id not in (None, member.boot_id):
            how = _REBOOTED  # a live one is asked first: it may have finished before that
        if how and how[0] in _FORESEEN and member.is_live and not is_off:
            if not (member.loss or member.exited or member.machine_id in draft.scene.barred):
                foreseen.append((member, how))
        elif how:
            mark_lost(draft, member, how)
        if is_off and member.is_live:
            mark_dead(draft, member)
    return foreseen


def _is_surely_off(draft: JobUpdate, member: Member, record: MachineRecord) -> bool:
    """A listing can be stale, so one that answered when last asked is read by itself."""
    if record.departed or member.silent_since is not None:
        return True
    since = record.outage.since if record.outage else record.power_since
    return draft.are_checked([member.machine_id], since)


def failed_by_itself(draft: JobUpdate, suspects: Sequence[Member], exit_seen_at: float) -> bool:
    """Whether a read and a probe, made well after an exit, show these machines as they were."""
    since, scene = exit_seen_at + _SETTLE, draft.scene
    if not draft.is_due(since):
        return False
    if not draft.are_checked([each.machine_id for each in suspects], since):
        if any(each.machine_id in scene.unreadable for each in suspects):
            draft.wait(
                Block(BlockCode.CLOUD, "the cloud cannot be asked whether a machine was lost")
            )
        return False
    silent = [
        each
        for each in suspects
        if (record := scene.records.get(each.machine_id)) is None
        or record.findings is None
        or record.is_unreachable
    ]
    for member in silent:
        mark_lost(draft, member, (MemberLoss.SILENT, "stopped answering"))
    return not silent


def next_try(failures: int, ran_for: float, now: float) -> tuple[int, float]:
    """The failures in a row, with one more, and when to try again. Settling was the first wait."""
    failures = 1 if ran_for >= _GOOD_RUN else failures + 1
    return failures, now + retries.retry_delay(failures, _SETTLE) - _SETTLE


def mark_stopping(draft: JobUpdate, member: Member) -> None:
    if member.stage in (MemberStage.LAUNCHING, MemberStage.RUNNING) and _may_call(
        draft, member, MemberCall.STOP
    ):
        draft.set_member(member.rank, stage=MemberStage.STOPPING, stop_since=draft.now)


def next_call(draft: JobUpdate, member: Member) -> MemberCall:
    generation = draft.job.generation
    assert generation
    if member.stage is MemberStage.LAUNCHING and not (generation.cause or member.loss):
        return (
            MemberCall.LAUNCH if _may_call(draft, member, MemberCall.LAUNCH) else MemberCall.WATCH
        )
    if member.stage is not MemberStage.STOPPING or not _may_call(draft, member, MemberCall.STOP):
        return MemberCall.WATCH
    # While the head lives it can start more processes on the others, so they are cleared after it.
    follows = generation.on == "head" and member.rank and draft.members[0].is_live
    return MemberCall.WATCH if follows else MemberCall.STOP


def _may_call(draft: JobUpdate, member: Member, call: MemberCall) -> bool:
    assert draft.job.generation
    stops = call is MemberCall.STOP
    ordered = draft.job.generation.cause is EndCause.STOPPED if stops else member.ordered
    block = draft.scene.barred.get(member.machine_id) or draft.withheld(ordered=ordered)
    if block:
        what = f"it would be {'stopped' if stops else 'launched'} on {member.machine}"
        draft.wait(Block(block.code, f"{what}, but {block.reason}"))
    return block is None


def report_silence(draft: JobUpdate, among: Sequence[Member]) -> None:
    silent = [each for each in among if each.is_live and each.silent_since is not None]
    if silent:
        awaited = [each for each in silent if each.stage is MemberStage.STOPPING]
        block = Block(
            BlockCode.UNCONFIRMED if awaited else BlockCode.SILENT,
            f"no answer from {machine_names(awaited or silent)}, where it may still run; nothing takes its "
            "place until SSH, a new boot or the cloud shows it dead",
        )
        if awaited:
            draft.wait(block)
        if draft.now >= min(each.silent_since or 0 for each in silent) + _LONG_SILENCE:
            draft.worry(block)
    limit = 2 * (draft.spec.stop_timeout + _LONG_SILENCE)  # the head's stop, and then the others'
    stuck = [
        each
        for each in among
        if each.is_live and draft.now > (each.stop_since or draft.now) + limit
    ]
    if stuck:
        reason = f"it has been stopping for over {duration(limit)}, and still runs on {machine_names(stuck)}"
        draft.worry(Block(BlockCode.UNCONFIRMED, reason))


def machine_names(members: Sequence[Member]) -> str:
    return plain(", ".join(member.machine for member in members[:3]) + and_more(len(members) - 3))

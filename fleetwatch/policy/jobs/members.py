"""One member of a job: what its replies and its machine's record show, and the next call to it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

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

# Losses in which the machine may still be running, so the member keeps working until we stop it.
_FORESEEN = (MemberLoss.NOTICE, MemberLoss.CONDEMNED, MemberLoss.GONE, MemberLoss.DOWN)
_LOSS_LAG = 10  # a peer's exit can come this long before the cloud shows the loss that caused it
_LONG_SILENCE = 30  # seconds of silence after which the job needs attention
GOOD_RUN = 3600  # a run this long restores the retry budget


class Loss(NamedTuple):
    """How a member's machine was lost."""

    kind: MemberLoss
    detail: str  # completes "the machine ..."


_REBOOTED = Loss(MemberLoss.REBOOTED, "rebooted")


def apply_replies(update: JobUpdate, replies: Mapping[LaunchKey, MemberReply]) -> None:
    generation = update.generation
    for member in update.members:
        if member.is_live and (reply := replies.get(generation.key_of(member))):
            _apply_reply(update, member, reply)


def _apply_reply(update: JobUpdate, member: Member, reply: MemberReply) -> None:
    rank = member.rank
    if reply.state is LaunchState.SILENT:
        update.set_member(rank, silent_since=member.silent_since or update.now)
        return
    member = update.set_member(rank, silent_since=None)
    if reply.status is not None and member.status is None:
        member = _apply_exit_status(update, member, reply)
    match reply.state:
        case LaunchState.RUNNING if member.stage is MemberStage.LAUNCHING:
            update.set_member(rank, stage=MemberStage.RUNNING)
        case LaunchState.REBOOTED:
            record = update.situation.records.get(member.machine_id)
            mark_lost(update, member, (record and _loss_of(record)) or _REBOOTED)
            mark_dead(update, member)
        case LaunchState.OVER:
            is_runner = rank == 0 or (update.job.generation and update.job.generation.on == "each")
            if (is_runner or reply.detail) and not member.exited and member.stop_since is None:
                _mark_exited(update, member, reply.detail or "ended with no exit status")
            mark_dead(update, member)


def _apply_exit_status(update: JobUpdate, member: Member, reply: MemberReply) -> Member:
    """Record the exit status. A command killed by our stop or a reboot did not exit by itself."""
    ended = max(update.situation.at.wall - reply.age, member.began)
    member = update.set_member(
        member.rank, status=reply.status, signalled=reply.signalled, ended=ended
    )
    if not reply.signalled:
        return _mark_exited(update, member, f"exited {reply.status}")
    if member.stop_since is not None or reply.state is LaunchState.REBOOTED:
        return member
    return _mark_exited(update, member, f"exited {reply.status} on a signal")


def note_losses(update: JobUpdate, among: Sequence[Member]) -> list[tuple[Member, Loss]]:
    """Mark the members whose machines are lost.

    A loss whose machine still runs (a "foreseen" loss) is returned instead of marked, because
    acting on it would end running work.
    """
    foreseen = []
    for member in among:
        record = update.situation.records.get(member.machine_id)
        if record is None:
            continue
        loss, is_off = _loss_of(record), is_seen_off(record)
        if is_off and member.is_live and not _is_surely_off(update, member, record):
            continue
        if not loss and not member.is_live and record.boot_id not in (None, member.boot_id):
            loss = _REBOOTED  # a live member is asked first: it may have finished before the reboot
        if loss and loss.kind in _FORESEEN and member.is_live and not is_off:
            if not (member.loss or member.exited or member.machine_id in update.situation.blocked):
                foreseen.append((member, loss))
        elif loss:
            mark_lost(update, member, loss)
        if is_off and member.is_live:
            mark_dead(update, member)
    return foreseen


def _is_surely_off(update: JobUpdate, member: Member, record: MachineRecord) -> bool:
    """A listing can be stale, so a member that still answers needs a direct read."""
    if record.departed or member.silent_since is not None:
        return True
    since = record.outage.since if record.outage else record.power_since
    return update.are_checked([member.machine_id], since)


def failed_by_itself(update: JobUpdate, suspects: Sequence[Member], exit_seen_at: float) -> bool:
    """Whether a read and a probe, made well after an exit, show that no machine was lost."""
    since, situation = exit_seen_at + _LOSS_LAG, update.situation
    if not update.has_reached(since):
        return False
    if not update.are_checked([member.machine_id for member in suspects], since):
        if any(member.machine_id in situation.unreadable for member in suspects):
            reason = "the cloud cannot be asked whether a machine was lost"
            update.wait(Block(BlockCode.CLOUD, reason))
        return False
    silent = [
        member for member in suspects if not _answers(situation.records.get(member.machine_id))
    ]
    for member in silent:
        mark_lost(update, member, Loss(MemberLoss.SILENT, "stopped answering"))
    return not silent


def _answers(record: MachineRecord | None) -> bool:
    return record is not None and record.findings is not None and not record.is_unreachable


def next_try(failures: int, ran_for: float, now: float) -> tuple[int, float]:
    """Count one more failure in a row. Returns the new count, and when to try again."""
    failures = 1 if ran_for >= GOOD_RUN else failures + 1
    # We have already waited _LOSS_LAG for a sign of a loss, and that counts towards the delay.
    return failures, now + retries.retry_delay(failures, _LOSS_LAG) - _LOSS_LAG


def next_call(update: JobUpdate, member: Member) -> MemberCall:
    generation = update.job.generation
    assert generation
    if member.stage is MemberStage.LAUNCHING and not (generation.cause or member.loss):
        may_launch = _may_call(update, member, MemberCall.LAUNCH)
        return MemberCall.LAUNCH if may_launch else MemberCall.WATCH
    if member.stage is not MemberStage.STOPPING or not _may_call(update, member, MemberCall.STOP):
        return MemberCall.WATCH
    # A live head can start more processes on the other machines, so the head is stopped first.
    awaits_head = generation.on == "head" and member.rank and update.members[0].is_live
    return MemberCall.WATCH if awaits_head else MemberCall.STOP


def _may_call(update: JobUpdate, member: Member, call: MemberCall) -> bool:
    assert update.job.generation
    stops = call is MemberCall.STOP
    ordered = update.job.generation.cause is EndCause.STOPPED if stops else member.ordered
    block = update.situation.blocked.get(member.machine_id) or update.check_may_act(ordered=ordered)
    if block:
        what = f"it would be {'stopped' if stops else 'launched'} on {member.machine}"
        update.wait(Block(block.code, f"{what}, but {block.reason}"))
    return block is None


def report_silence(update: JobUpdate, among: Sequence[Member]) -> None:
    """Report the members that may still be running: they do not answer, or do not stop."""
    live = [member for member in among if member.is_live]
    if silent := [member for member in live if member.silent_since is not None]:
        stopping = [member for member in silent if member.stage is MemberStage.STOPPING]
        block = Block(
            BlockCode.UNCONFIRMED if stopping else BlockCode.SILENT,
            f"no answer from {machine_names(stopping or silent)}, where it may still run; "
            "nothing takes its place until SSH, a new boot or the cloud shows it dead",
        )
        if stopping:
            update.wait(block)
        if update.now >= min(member.silent_since or 0 for member in silent) + _LONG_SILENCE:
            update.need_attention(block)
    timeout = 2 * (update.spec.stop_timeout + _LONG_SILENCE)  # the head's stop, then the others'
    stuck = [member for member in live if update.now > (member.stop_since or update.now) + timeout]
    if stuck:
        where = machine_names(stuck)
        reason = f"it has been stopping for over {duration(timeout)}, and still runs on {where}"
        update.need_attention(Block(BlockCode.UNCONFIRMED, reason))


def machine_names(members: Sequence[Member]) -> str:
    return plain(", ".join(member.machine for member in members[:3]) + and_more(len(members) - 3))


# Changes to a member's stored state.


def _mark_exited(update: JobUpdate, member: Member, detail: str) -> Member:
    member = update.set_member(member.rank, exited=True, detail=member.detail or detail)
    if member.is_finished:
        member = update.set_member(member.rank, retry_at=update.now, exit_seen_at=None)
    elif not member.loss:
        member = update.set_member(member.rank, exit_seen_at=update.now)
    update.log(JobEvent.MEMBER_EXITED, f"{member.machine} {detail}", member)
    return member


def mark_lost(update: JobUpdate, member: Member, loss: Loss) -> None:
    """A lost member may still be running: only `mark_dead` frees its rank."""
    member, (kind, detail) = update.members[member.rank], loss
    if member.loss is MemberLoss.OFF and kind in (MemberLoss.EVICTED, MemberLoss.DOWN):
        update.set_member(member.rank, loss=kind, detail=detail)  # the cloud has now said why
    elif not (member.loss or member.is_finished):
        member = update.set_member(
            member.rank, loss=kind, detail=detail, exit_seen_at=None, retry_at=update.now
        )
        update.log(JobEvent.MEMBER_LOST, f"{member.machine} {detail}", member, code=kind.value)


def mark_stopping(update: JobUpdate, member: Member) -> None:
    may_be_stopped = member.stage in (MemberStage.LAUNCHING, MemberStage.RUNNING)
    if may_be_stopped and _may_call(update, member, MemberCall.STOP):
        update.set_member(member.rank, stage=MemberStage.STOPPING, stop_since=update.now)


def mark_dead(update: JobUpdate, member: Member) -> None:
    ended = update.members[member.rank].ended or update.situation.at.wall
    update.set_member(member.rank, stage=MemberStage.DEAD, ended=ended, silent_since=None)


# What a machine's record means for a job.


def _loss_of(record: MachineRecord) -> Loss | None:
    """How the machine was lost, if it was. Callers detect a reboot, from the member's boot id."""
    machine = record.machine
    if _stop_cause(record) is StopCause.EVICTED:
        return Loss(MemberLoss.EVICTED, "was evicted")
    if record.departed:
        return Loss(
            MemberLoss.GONE, "was deleted" if machine.power is Power.GONE else "left the fleet"
        )
    if is_put_down(record):
        why = f"because {record.down_because}" if record.down_because else "by a person"
        return Loss(MemberLoss.DOWN, f"was stopped {why}")
    if record.faces_eviction:
        return Loss(MemberLoss.NOTICE, "is about to be evicted")
    if fault := _urgent_fault(record):
        return Loss(MemberLoss.CONDEMNED, f"has an urgent fault: {fault}")
    if is_in_repair(record):
        why = f": {record.repair.need.reason}" if record.repair else ""
        return Loss(MemberLoss.CONDEMNED, f"is being repaired{why}")
    if is_seen_off(record) or machine.power is Power.STOPPING:
        return Loss(MemberLoss.OFF, "went off, probably evicted" if machine.spot else "went off")
    return None


def _urgent_fault(record: MachineRecord) -> str | None:
    """A fault that running work survives does not count as a loss until its repair begins."""
    return next((fault.message for fault in record.faults if fault.urgency is Urgency.NOW), None)


def _stop_cause(record: MachineRecord) -> StopCause | None:
    if record.outage:
        return record.outage.cause
    stop = record.machine.stop
    is_current = stop and stop.logged_at is None and record.machine.power is not Power.RUNNING
    return stop.cause if stop and is_current else None


def is_on_its_way(record: MachineRecord) -> bool:
    booting = record.machine.power is Power.RUNNING and (record.booting_since or record.unready)
    return bool(booting) or record.machine.power is Power.STARTING


def is_seen_off(record: MachineRecord) -> bool:
    """A stopping machine may still be writing, so it is not off. One with an outage counts."""
    return record.machine.power in (*plan.OFF, Power.GONE) or record.outage is not None


def is_put_down(record: MachineRecord) -> bool:
    """Whether a person stopped the machine, through fleetwatch or through its cloud."""
    order, repair = record.order, record.repair
    if not order and (record.is_stopped_for_idleness or record.is_stopping_for_idleness):
        return False  # a job that needs it has it started
    if record.down or (order and order.kind is OrderKind.DOWN):
        return True
    if repair or record.owed_start:
        return repair is not None and repair.need.remedy is Remedy.DOWN
    return _stop_cause(record) is StopCause.REQUESTED


def is_in_repair(record: MachineRecord) -> bool:
    ordered = record.order and record.order.kind in (OrderKind.MOVE, OrderKind.REBOOT)
    repairing = record.repair and record.repair.need.remedy.is_limited
    return bool(ordered or repairing or record.owed_start or record.is_drained)

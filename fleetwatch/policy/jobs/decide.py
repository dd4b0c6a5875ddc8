"""What to do next about a job, and about its fleet once it is over."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from fleetwatch.config.settings import JobSettings
from fleetwatch.model.events import Event
from fleetwatch.model.jobs import (
    EndCause,
    Generation,
    JobEvent,
    JobOrder,
    JobPhase,
    JobRecord,
    LaunchKey,
    MemberCall,
    MemberLoss,
    MemberReply,
)
from fleetwatch.model.orders import Order, OrderKind
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy import guards
from fleetwatch.policy.jobs import adoption, members, placement, restart
from fleetwatch.policy.jobs.situation import FINAL_PHASES, JobSituation, JobUpdate
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import duration


@dataclass(frozen=True, slots=True)
class JobDecision:
    """The result of a decision. Its record and events are stored together, before any call."""

    job: JobRecord
    events: Sequence[Event]
    ended: Sequence[Generation]
    calls: Mapping[int, MemberCall]  # by rank
    stray_calls: Sequence[tuple[Generation, MemberCall]]
    to_check: set[str]  # machines to read and probe afresh
    wake_at: float | None  # when to decide again, even if nothing changes
    stop_timeout: float


def decide_job(
    job: JobRecord,
    spec: JobSettings | None,
    situation: JobSituation,
    replies: Mapping[LaunchKey, MemberReply],
    order: JobOrder | None,
    token: str,
) -> JobDecision:
    """`spec` is None for a job that has left the config. `token` is for a new generation."""
    update = JobUpdate(job, spec, situation)
    if job.is_live:
        members.apply_replies(update, replies)
    adoption.apply_stray_replies(update, replies)
    placement.note_unsearched(update)
    placement.stop_awaiting_if_accounted_for(update)
    if order and _is_order_due(order, update):
        _apply_order(update, order)
    if job.is_live and update.generation.restart == "all":
        adoption.await_missing(update)
        restart.advance_restart_all(update)
    elif job.is_live:
        restart.advance_restart_member(update)
    if spec and not update.job.is_live and update.job.phase not in FINAL_PHASES:
        placement.start_generation(update, token)

    calls = {
        member.rank: members.next_call(update, member)
        for member in update.members
        if member.is_live
    }
    members.report_silence(update, update.members)
    stray_calls = adoption.stop_strays(update)
    placement.report_unconfirmed_stop(update)
    _report_long_shortage(update)
    restart.report_endless_failures(update)
    _report_fleet_left_running(update)
    _set_phase(update)
    _log_blocks(update)
    return JobDecision(
        update.job,
        update.events,
        update.ended,
        calls,
        stray_calls,
        update.to_check,
        update.wake_at,
        update.spec.stop_timeout,
    )


def _is_order_due(order: JobOrder, update: JobUpdate) -> bool:
    """Whether to apply the order now.

    A start or --assume-dead waits until the members' state has been checked. A plain stop does not.
    """
    last = update.job.order
    is_plain_stop = order.kind == "stop" and not order.assume_dead
    may_be_running = update.job.strays or any(member.is_live for member in update.members)
    is_known = update.situation.is_current or not may_be_running
    return (last is None or order.at > last.at) and (is_plain_stop or is_known)


def _apply_order(update: JobUpdate, order: JobOrder) -> None:
    starts = order.kind == "start"
    update.set(order=order, ordered=starts and update.is_configured, owes_down=False, failures=0)
    placement.set_owed_stops(update, stops=not starts)
    if order.assume_dead:
        placement.stop_awaiting_unsearched(update)
        adoption.assume_silent_strays_dead(update)
    for member in update.members if update.job.is_live else ():
        if order.assume_dead and member.is_live and member.silent_since is not None:
            members.mark_lost(
                update, member, members.Loss(MemberLoss.SILENT, f"was declared dead by {order.by}")
            )
            members.mark_dead(update, member)
        if starts:
            retry_at = min(member.retry_at, update.now)
            update.set_member(member.rank, failures=0, retry_at=retry_at, ordered=True)
    if not update.job.is_live:
        update.set(phase=JobPhase.WAITING if starts else JobPhase.STOPPED, retry_at=update.now)
    elif not starts:
        reason = f"{order.by} stopped it"
        update.set_generation(cause=EndCause.STOPPED, reason=reason)
        evidence = {"generation": update.generation.number}
        update.log(JobEvent.STOPPING, reason, code=EndCause.STOPPED.value, evidence=evidence)


def _report_long_shortage(update: JobUpdate) -> None:
    short_since = (update.job.short_since or update.now) if update.is_short else None
    update.set(short_since=short_since)
    if update.block and short_since and update.now >= short_since + update.spec.patience:
        waited = f"it has been short of machines for over {duration(update.spec.patience)}"
        update.need_attention(Block(BlockCode.SIZE, f"{waited}; {update.block.reason}"))


def _report_fleet_left_running(update: JobUpdate) -> None:
    """`up` does not launch a job that is done, so it leaves machines running with no work."""
    job, situation = update.job, update.situation.fleet_situation
    order = situation.state.order
    is_up_since = order and order.kind is OrderKind.UP and order.at >= job.done_at
    if job.phase is not JobPhase.DONE or update.spec.on_done != "down" or not is_up_since:
        return
    is_on = any(record.verdict for record in update.situation.records.values())
    if is_on and not situation.peers.has_unfinished_job:
        reason = (
            f"it is done, but its fleet has been started since; `fleetwatch job start {job.name}` "
            f"runs it again, and `fleetwatch job stop {job.name}` says that you do not want that"
        )
        update.need_attention(Block(BlockCode.UNUSED, reason))


def _set_phase(update: JobUpdate) -> None:
    if not update.job.is_live:
        if update.job.phase not in FINAL_PHASES:
            update.set(phase=JobPhase.WAITING)
        return
    generation = update.generation
    if not update.is_configured and generation.cause is not EndCause.STOPPED:
        reason = "it still runs, but is no longer in the config; `fleetwatch job stop` ends it"
        update.need_attention(Block(BlockCode.REMOVED, reason))
    if generation.cause:
        phase = JobPhase.STOPPING
    elif any(member.is_live for member in update.members):
        phase = JobPhase.RUNNING
    else:
        phase = JobPhase.WAITING
    update.set(generation=generation, phase=phase)


def _log_blocks(update: JobUpdate) -> None:
    """Log what the job waits for, and why it needs a person, each only when it changes."""
    job, block, attention = update.job, update.block, update.attention
    if block and block.code not in (BlockCode.UNATTENDED, job.block and job.block.code):
        name = JobEvent.PLANNED if block.code is BlockCode.OBSERVE else JobEvent.WAITING
        update.log(name, block.reason, code=block.code)
    if attention and attention.code != (job.concern and job.concern.code):
        update.log(JobEvent.ATTENTION, attention.reason, code=attention.code)
    update.set(block=block, concern=attention)


def may_go_down(done: JobRecord, jobs: Collection[JobRecord], situation: Situation) -> bool:
    """Whether an ended job may stop the fleet: not while a job runs or waits, or a hold is set."""
    configured = {spec.name for spec in situation.fleet.supervised}
    busy = any(
        job.may_be_running or (job.name in configured and _is_waiting(job, done)) for job in jobs
    )
    return not (busy or situation.hold or situation.orders_only)


def _is_waiting(job: JobRecord, done: JobRecord) -> bool:
    """A job stopped after `done` finished also counts as waiting: `job start` often follows."""
    is_paused = job.phase is JobPhase.STOPPED and job.order and job.order.at > done.done_at
    return bool(is_paused) or job.phase not in FINAL_PHASES


def cancel_owed_down(job: JobRecord, situation: Situation) -> tuple[JobRecord, list[Event]] | None:
    """Cancel the `down` that a finished job owes, or return None if the `down` is still owed.

    Observe mode cancels it, or a later change of mode would stop the fleet by surprise.
    """
    is_wanted = any(
        (spec.on_fail if job.phase is JobPhase.FAILED else spec.on_done) == "down"
        for spec in situation.fleet.supervised
        if spec.name == job.name
    )
    # A person's later `up` wins, and our own `down` is not repeated after a crash.
    last_order = situation.state.order
    is_wanted = is_wanted and not (last_order and last_order.at >= job.done_at)
    block = guards.check_observe_mode(situation)
    if is_wanted and not block:
        return None
    events = []
    if is_wanted and block:
        reason = f"it {_ending_of(job)}, so the fleet would be stopped, but {block.reason}"
        events.append(Event(JobEvent.PLANNED, job.fleet, job=job.name, code="down", reason=reason))
    return replace(job, owes_down=False), events


def order_down(job: JobRecord, now: float) -> tuple[Order, Event]:
    """The `down` that a job owes, and its event."""
    because = f"job {job.name} {_ending_of(job)}"
    key = "on_fail" if job.phase is JobPhase.FAILED else "on_done"
    kind, reason = OrderKind.DOWN, f'{because}, and has {key} = "down"'
    event = Event("order.given", job.fleet, job=job.name, code=kind, reason=reason)
    return Order(kind, f"job {job.name}", now, because=because), event


def _ending_of(job: JobRecord) -> str:
    return "has failed" if job.phase is JobPhase.FAILED else "is done"

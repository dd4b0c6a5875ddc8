"""The one entry point for "what now?" of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy.jobs import adoption, members, placement, restart
from fleetwatch.policy.jobs.situation import FINAL_PHASES, JobSituation, JobUpdate
from fleetwatch.util.text import duration


@dataclass(frozen=True, slots=True)
class JobDecision:
    """The record and the events are stored as one. Only then are the visits made."""

    job: JobRecord
    events: Sequence[Event]
    ended: Sequence[Generation]
    visits: Mapping[int, MemberCall]  # by rank
    stray_visits: Sequence[tuple[Generation, MemberCall]]
    to_check: set[str]
    wake_at: float | None
    stop_timeout: float


def decide_job(
    job: JobRecord,
    spec: JobSettings | None,
    scene: JobSituation,
    words: Mapping[LaunchKey, MemberReply],
    order: JobOrder | None,
    token: str,
) -> JobDecision:
    """`spec` is None for a job that has left the config. `token` is for a new generation."""
    draft = JobUpdate(job, spec, scene)
    if job.is_live:
        members.apply_replies(draft, words)
    adoption.apply_stray_replies(draft, words)
    placement.note_silent(draft)
    placement.waive_if_accounted_for(draft)
    if order and _is_order_due(order, draft):
        _apply_order(draft, order)
    if job.is_live and draft.generation.restart == "all":
        adoption.await_missing(draft)
        restart.advance_restart_all(draft)
    elif job.is_live:
        restart.advance_restart_member(draft)
    if spec and not draft.job.is_live and draft.job.phase not in FINAL_PHASES:
        placement.start_generation(draft, token)

    visits = {each.rank: members.next_call(draft, each) for each in draft.members if each.is_live}
    members.report_silence(draft, draft.members)
    stray_visits = adoption.stop_strays(draft)
    placement.report_unconfirmed_stop(draft)
    _set_phase(draft)
    _log_block_and_alert(draft)
    waits = (draft.to_check, draft.wake_at, draft.spec.stop_timeout)
    return JobDecision(draft.job, draft.events, draft.ended, visits, stray_visits, *waits)


def _is_order_due(order: JobOrder, draft: JobUpdate) -> bool:
    """What a start means, and who is silent, depends on how the members stand now."""
    last = draft.job.order
    is_plain_stop = order.kind == "stop" and not order.assume_dead
    may_be_running = draft.job.strays or any(each.is_live for each in draft.members)
    knows = draft.scene.is_current or not may_be_running
    return (last is None or order.at > last.at) and (is_plain_stop or knows)


def _apply_order(draft: JobUpdate, order: JobOrder) -> None:
    starts = order.kind == "start"
    draft.set(order=order, ordered=starts and draft.is_configured, owes_down=False, failures=0)
    placement.apply_order(draft, stops=not starts)
    if order.assume_dead:
        placement.waive(draft)
        adoption.assume_silent_strays_dead(draft)
    for member in draft.members if draft.job.is_live else ():
        if order.assume_dead and member.is_live and member.silent_since is not None:
            members.mark_lost(draft, member, (MemberLoss.SILENT, f"is dead, says {order.by}"))
            members.mark_dead(draft, member)
        if starts:
            retry_at = min(member.retry_at, draft.now)
            draft.set_member(member.rank, failures=0, retry_at=retry_at, ordered=True)
    if not draft.job.is_live:
        draft.set(phase=JobPhase.WAITING if starts else JobPhase.STOPPED, retry_at=draft.now)
    elif not starts:
        reason = f"{order.by} stopped it"
        draft.set_generation(cause=EndCause.STOPPED, reason=reason)
        evidence = {"generation": draft.generation.number}
        draft.log(JobEvent.STOPPING, reason, code=EndCause.STOPPED.value, evidence=evidence)


def _set_phase(draft: JobUpdate) -> None:
    job = draft.job
    short_since = (job.short_since or draft.now) if draft.is_short else None
    draft.set(short_since=short_since)
    if draft.block and short_since and draft.now >= short_since + draft.spec.patience:
        waited = f"it has been short of machines for over {duration(draft.spec.patience)}"
        draft.worry(Block(BlockCode.SIZE, f"{waited}; {draft.block.reason}"))
    if not job.is_live:
        return draft.set(phase=job.phase if job.phase in FINAL_PHASES else JobPhase.WAITING)
    generation = draft.generation
    if not draft.is_configured and generation.cause is not EndCause.STOPPED:
        reason = "it still runs, but is no longer in the config; `fleetwatch job stop` ends it"
        draft.worry(Block(BlockCode.REMOVED, reason))
    runs = any(member.is_live for member in draft.members)
    phase = (
        JobPhase.STOPPING if generation.cause else JobPhase.RUNNING if runs else JobPhase.WAITING
    )
    return draft.set(generation=generation, phase=phase)


def _log_block_and_alert(draft: JobUpdate) -> None:
    """Each cause is logged once."""
    job, block, concern = draft.job, draft.block, draft.concern
    if block and block.code not in (BlockCode.UNATTENDED, job.block and job.block.code):
        name = JobEvent.PLANNED if block.code is BlockCode.OBSERVE else JobEvent.WAITING
        draft.log(name, block.reason, code=block.code)
    if concern and concern.code != (job.concern and job.concern.code):
        draft.log(JobEvent.ATTENTION, concern.reason, code=concern.code)
    draft.set(block=block, concern=concern)

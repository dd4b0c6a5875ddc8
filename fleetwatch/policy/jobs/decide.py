"""The one entry point for "what now?" of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fleetwatch.config.jobs import Job
from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.event import Event
from fleetwatch.model.job import (
    Cause,
    Generation,
    JobEvent,
    JobOrder,
    JobRecord,
    LaunchKey,
    Loss,
    Phase,
)
from fleetwatch.model.text import span
from fleetwatch.model.visit import Visit, Word
from fleetwatch.policy.jobs import adoption, apart, members, starting, strays, together, unsearched
from fleetwatch.policy.jobs.scene import AT_REST, Draft, Scene


@dataclass(frozen=True, slots=True)
class Step:
    """The record and the events are stored as one. Only then are the visits made."""

    job: JobRecord
    events: Sequence[Event]
    ended: Sequence[Generation]
    visits: Mapping[int, Visit]  # by rank
    stray_visits: Sequence[tuple[Generation, Visit]]
    to_check: set[str]
    wake_at: float | None
    stop_timeout: float


def step(
    job: JobRecord,
    spec: Job | None,
    scene: Scene,
    words: Mapping[LaunchKey, Word],
    order: JobOrder | None,
    token: str,
) -> Step:
    """`spec` is None for a job that has left the config. `token` is for a new generation."""
    draft = Draft(job, spec, scene)
    if job.is_live:
        members.take_words(draft, words)
    strays.take_words(draft, words)
    unsearched.note(draft)
    unsearched.settle(draft)
    if order and _is_due(order, draft):
        _obey(draft, order)
    if job.is_live and draft.generation.restart == "all":
        adoption.await_missing(draft)
        together.advance(draft)
    elif job.is_live:
        apart.advance(draft)
    if spec and not draft.job.is_live and draft.job.phase not in AT_REST:
        starting.begin(draft, token)

    visits = {each.rank: members.visit_due(draft, each) for each in draft.members if each.is_live}
    members.tell_of_silence(draft, draft.members)
    stray_visits = strays.stop(draft)
    unsearched.tell_if_stopped(draft)
    _sum_up(draft)
    _tell(draft)
    waits = (draft.to_check, draft.wake_at, draft.spec.stop_timeout)
    return Step(draft.job, draft.events, draft.ended, visits, stray_visits, *waits)


def _is_due(order: JobOrder, draft: Draft) -> bool:
    """What a start means, and who is silent, depends on how the members stand now."""
    last = draft.job.order
    is_plain_stop = order.kind == "stop" and not order.assume_dead
    may_run = draft.job.strays or any(each.is_live for each in draft.members)
    knows = draft.scene.is_current or not may_run
    return (last is None or order.at > last.at) and (is_plain_stop or knows)


def _obey(draft: Draft, order: JobOrder) -> None:
    starts = order.kind == "start"
    draft.set(order=order, ordered=starts and draft.is_configured, owes_down=False, failures=0)
    unsearched.take_order(draft, stops=not starts)
    if order.assume_dead:
        unsearched.waive(draft)
        strays.assume_dead(draft)
    for member in draft.members if draft.job.is_live else ():
        if order.assume_dead and member.is_live and member.silent_since is not None:
            members.lose(draft, member, (Loss.SILENT, f"is dead, says {order.by}"))
            members.bury(draft, member)
        if starts:
            retry_at = min(member.retry_at, draft.now)
            draft.set_member(member.rank, failures=0, retry_at=retry_at, ordered=True)
    if not draft.job.is_live:
        draft.set(phase=Phase.WAITING if starts else Phase.STOPPED, retry_at=draft.now)
    elif not starts:
        reason = f"{order.by} stopped it"
        draft.set_generation(cause=Cause.STOPPED, reason=reason)
        evidence = {"generation": draft.generation.number}
        draft.log(JobEvent.STOPPING, reason, code=Cause.STOPPED.value, evidence=evidence)


def _sum_up(draft: Draft) -> None:
    job = draft.job
    short_since = (job.short_since or draft.now) if draft.is_short else None
    draft.set(short_since=short_since)
    if draft.block and short_since and draft.now >= short_since + draft.spec.patience:
        waited = f"it has been short of machines for over {span(draft.spec.patience)}"
        draft.worry(Block(BlockCode.SIZE, f"{waited}; {draft.block.reason}"))
    if not job.is_live:
        return draft.set(phase=job.phase if job.phase in AT_REST else Phase.WAITING)
    generation = draft.generation
    if not draft.is_configured and generation.cause is not Cause.STOPPED:
        reason = "it still runs, but is no longer in the config; `fleetwatch job stop` ends it"
        draft.worry(Block(BlockCode.REMOVED, reason))
    runs = any(member.is_live for member in draft.members)
    phase = Phase.STOPPING if generation.cause else Phase.RUNNING if runs else Phase.WAITING
    return draft.set(generation=generation, phase=phase)


def _tell(draft: Draft) -> None:
    """Each cause is logged once."""
    job, block, concern = draft.job, draft.block, draft.concern
    if block and block.code not in (BlockCode.UNATTENDED, job.block and job.block.code):
        name = JobEvent.PLANNED if block.code is BlockCode.OBSERVE else JobEvent.WAITING
        draft.log(name, block.reason, code=block.code)
    if concern and concern.code != (job.concern and job.concern.code):
        draft.log(JobEvent.ATTENTION, concern.reason, code=concern.code)
    draft.set(block=block, concern=concern)

"""Whether a person's order is still being carried out, so that it is worth waiting for."""

from collections.abc import Sequence

from fleetwatch.model.block import BlockCode
from fleetwatch.model.job import JobOrder, JobRecord, Stage
from fleetwatch.model.record import Record
from fleetwatch.policy import standing

_QUEUED = (BlockCode.LIMIT, BlockCode.HANDOVER)


def is_in_progress(record: Record) -> bool:
    """The machine is being worked on, waits its turn, or is about to run its `ready` hook."""
    if standing.is_under_way(record):
        return True
    if record.order:
        return record.repair is None and (record.block is None or record.block.code in _QUEUED)
    unready = record.unready
    return record.is_fit and unready is not None and unready.ordered and not unready.retry_at


def is_blocked_by_cloud(record: Record) -> bool:
    return record.block is not None and record.block.code is BlockCode.CLOUD


def job_has_taken(job: JobRecord, order: JobOrder) -> bool:
    """Its record holds this order, or a later one."""
    return job.order is not None and job.order.at >= order.at


def job_has_obeyed(job: JobRecord, order: JobOrder) -> bool:
    if not job_has_taken(job, order):
        return False
    if order.kind == "stop":
        return not (job.may_run or (job.block and job.block.code is BlockCode.UNSEARCHED))
    members = job.generation.members if job.generation else ()
    return not job.ordered and not any(member.stage is Stage.LAUNCHING for member in members)


def job_has_settled(job: JobRecord, order: JobOrder) -> bool:
    """The order that it took is obeyed, replaced by another, or stuck."""
    is_hindered = job.concern or (job.block and job.block.code is not BlockCode.UNCONFIRMED)
    is_stuck = bool(is_hindered) and not _is_launching_or_stopping(job)
    return job_has_obeyed(job, order) or job.order != order or is_stuck


def job_is_out_of_reach(job: JobRecord, fleet: str, records: Sequence[Record]) -> bool:
    """It runs in a fleet that has left the config, on none of this one's machines."""
    members = job.generation.members if job.generation and job.is_live else ()
    ours = {record.machine.id for record in records if not record.departed}
    runs_on_ours = any(member.machine_id in ours for member in members)
    return job.fleet != fleet and bool(members) and not runs_on_ours


def _is_launching_or_stopping(job: JobRecord) -> bool:
    """Whether a launch or a stop is on its way to a member that answers, and is not held back."""
    is_held_back = job.block and job.block.code is not BlockCode.UNSEARCHED
    generations = [] if is_held_back else filter(None, [job.generation, *job.strays])
    return any(
        member.stage in (Stage.LAUNCHING, Stage.STOPPING) and member.silent_since is None
        for generation in generations
        for member in generation.members
    )

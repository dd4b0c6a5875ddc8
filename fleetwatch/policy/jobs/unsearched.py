"""Machines that could not be searched. A store may be out of date, so each may run a copy."""

from dataclasses import replace

from fleetwatch.model.block import Block, BlockCode
from fleetwatch.model.jobs import JobPhase, UnsearchedMachine
from fleetwatch.policy.jobs.situation import JobUpdate
from fleetwatch.util.text import and_more, duration, plain

_WAIT = 300  # unless there is a sign that the store is out of date: then there is no limit
_SEARCH_TAKES = 0.25
_HINT = "`fleetwatch job {} {} --assume-dead` says that it does not"


def note_silent(draft: JobUpdate, *, is_outdated: bool = False) -> None:
    """`is_outdated`: a launch was found that the store did not know."""
    search, before = draft.scene.search, draft.job.unsearched
    silent = {key: UnsearchedMachine(draft.now + _WAIT) for key in search.silent}
    noted = silent | {key: before[key] for key in before if key in silent or key in search.pending}
    if is_outdated:
        noted |= {key: replace(it, until=None) for key, it in noted.items() if it.until != 0}
    draft.set(unsearched=noted)


def waive(draft: JobUpdate) -> None:
    noted = draft.job.unsearched
    draft.set(unsearched={key: replace(it, until=0) for key, it in noted.items()})


def apply_order(draft: JobUpdate, *, stops: bool) -> None:
    noted = draft.job.unsearched.items()
    draft.set(unsearched={key: replace(it, owes_stop=stops and it.until != 0) for key, it in noted})


def waive_if_accounted_for(draft: JobUpdate) -> None:
    """End the wait if what we have seen running leaves no room for a later launch."""
    generation = draft.job.generation
    if generation is None or not draft.job.unsearched:
        return
    if generation.restart == "all":
        is_whole = not any(member.is_missing for member in draft.members)
        is_latest = is_whole and any(map(draft.has_seen_running, draft.generation.runners))
    else:
        is_full = len(draft.members) >= (generation.size or len(draft.members) + 1)
        is_latest = is_full and not _has_rank_in_doubt(draft)
    if is_latest:
        waive(draft)


def awaited(draft: JobUpdate) -> list[str]:
    return [
        key
        for key, noted in draft.job.unsearched.items()
        if noted.until is None or draft.now < noted.until
    ]


def holds_back_launch(draft: JobUpdate, *, adds_rank: bool) -> bool:
    if draft.scene.search.pending:
        return not draft.is_due(draft.now + _SEARCH_TAKES)
    # A member's machine runs no other launch of the job, and its silence is told as a member's.
    own = {member.machine_id for member in draft.members if member.is_live}
    keys = [key for key in awaited(draft) if key not in own]
    if not keys or (draft.job.is_live and not (adds_rank or _has_vacancy_in_doubt(draft))):
        return False
    report_wait(draft, keys, "start")
    return True


def report_unconfirmed_stop(draft: JobUpdate) -> None:
    """A stop is not done while a machine may run a launch that the store never had."""
    job = draft.job
    keys = [
        key
        for key in awaited(draft)
        if job.unsearched[key].owes_stop and (not job.generation or not job.unsearched[key].until)
    ]
    if keys and job.phase is JobPhase.STOPPED:
        report_wait(draft, keys, "stop")


def report_wait(draft: JobUpdate, keys: list[str], order: str) -> None:
    records = draft.scene.records
    names = sorted(records[key].machine.name for key in keys if key in records)
    more = and_more(len(names) - 3)
    reason = f"no answer from {plain(', '.join(names[:3]))}{more}, where it may be running"
    cure = _HINT.format(order, draft.job.name)
    ends = [draft.job.unsearched[key].until for key in keys]
    if None in ends:
        block = Block(BlockCode.UNSEARCHED, f"{reason}, as the state was out of date; {cure}")
        draft.worry(block)
    else:
        draft.is_due(max(filter(None, ends)))
        block = Block(
            BlockCode.UNSEARCHED, f"{reason}; the wait is {duration(_WAIT)} at most; {cure}"
        )
    draft.wait(block)


def _has_rank_in_doubt(draft: JobUpdate) -> bool:
    return not all(member.is_finished or draft.has_seen_running(member) for member in draft.members)


def _has_vacancy_in_doubt(draft: JobUpdate) -> bool:
    """A rank that this process has seen running cannot have moved without its knowledge."""
    vacant = (member for member in draft.members if not (member.is_live or member.is_finished))
    return not all(map(draft.has_seen_running, vacant))

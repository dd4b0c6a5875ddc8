"""Which machines run a job, which of them is its head, and when it may be launched."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace

from fleetwatch.config.settings import JobSettings
from fleetwatch.model.health import Verdict
from fleetwatch.model.hostfile import HostfileEntry, HostfileFormat, host_of, in_order
from fleetwatch.model.jobs import (
    Generation,
    JobEvent,
    JobPhase,
    JobRecord,
    Member,
    UnsearchedMachine,
)
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy import readiness
from fleetwatch.policy.jobs import members
from fleetwatch.policy.jobs.situation import JobSituation, JobUpdate
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import and_more, duration, plain, plural

# The longest wait for a silent machine, unless the store has proved to be out of date.
_UNSEARCHED_WAIT = 300
_SEARCH_TAKES = 0.25  # a launch that waits for a search checks again after this long
_ASSUME_DEAD_HINT = "`fleetwatch job {} {} --assume-dead` says that it does not"
_FRESH_FOR = 60  # a launch needs a cloud read and a probe about this recent
_GATHER_FOR = 60  # the longest wait for booting machines
# A job keeps its machines this long between generations, so that another job that is waiting cannot
# take them during a failover.
_KEPT_FOR = 60


def start_generation(update: JobUpdate, token: str) -> None:
    """Begin the next generation, or say what it waits for."""
    spec = update.spec
    if former_name := update.situation.former_name:
        hint = f"`fleetwatch job stop {former_name}` ends that"
        return update.wait(
            Block(BlockCode.RENAMED, f"its command still runs as job {former_name}; {hint}")
        )
    if update.situation.foreign and update.job.generation is None:
        return _report_foreign(update)
    size = spec.size or update.situation.fleet.size
    wanted = size or count_machines(update)
    fewest = spec.min_size or (max(wanted, 1) if spec.restart == "all" else 1)
    chosen = choose_head_and_ranks(update, max(wanted, fewest))
    if len(chosen) < fewest:
        update.set(enough_since=None)
        return report_shortage(update, len(chosen), fewest)
    if not may_launch(update, f"on {plural(len(chosen), 'machine')}"):
        return None
    if len(chosen) < wanted and spec.restart == "all" and _waits_for_more(update):
        return None
    retry_at = update.job.retry_at
    if not (update.has_reached(retry_at) and are_fresh(update, chosen, retry_at)):
        return None

    update.members = [
        new_member(update, record, rank, rank + 1) for rank, record in enumerate(chosen)
    ]
    generation = Generation(
        spec.name,
        update.job.highest_number + 1,
        spec.command,
        spec.on,
        spec.restart,
        update.situation.at.wall,
        tuple(update.members),
        token,
        size=size,
        hostfile=HostfileFormat(spec.hostfile),
        fleet=update.job.fleet,
        progress=spec.progress if spec.stall_after else "",
    )
    update.set(generation=generation, ordered=False, enough_since=None)
    where = f"{plural(len(chosen), 'machine')}, with {chosen[0].machine.name} as its head"
    reason = f"generation {generation.number} on {where}"
    return update.log(JobEvent.STARTED, reason, evidence=generation.as_json())


def choose_head_and_ranks(update: JobUpdate, wanted: int) -> list[MachineRecord]:
    """The machines of a new generation, by rank. The first, rank 0, is the job's head.

    Survivors of the last generation keep their ranks, so a head that survives stays the head.
    Spares fill the gaps in the order of `_free_machines`, and a lost or suspect machine comes last.
    If the spares run out, the ranks close up.
    """
    free = _free_machines(update)
    survivors = [
        None if _prefers_spare(member) else free.pop(member.machine_id, None)
        for member in update.members
    ]
    used_before = {member.machine_id for member in update.members}
    spares = iter(sorted(free.values(), key=lambda record: record.machine.id in used_before))
    by_rank = [survivor or next(spares, None) for survivor in survivors]
    return [*filter(None, by_rank), *spares][:wanted]


def _prefers_spare(member: Member) -> bool:
    return bool(member.loss or (member.stall and member.stall.suspicion))


def choose_for_vacant_ranks(
    update: JobUpdate, vacant: Sequence[Member], new_ranks: range
) -> dict[int, MachineRecord]:
    """Under restart = "member": choose a machine for each of these ranks, while any are free.

    A rank stays on its machine unless the machine was lost, or the rank stalled there. Machines on
    which a member has already finished or stalled are used last.
    """
    free, vacant_ranks = _free_machines(update), [member.rank for member in vacant]
    refilled = set(vacant_ranks)
    for member in update.members:
        if member.is_live or not (member.is_finished or member.rank in refilled):
            free.pop(member.machine_id, None)
    moving = [member for member in vacant if member.loss or member.stall]
    staying = [member for member in vacant if not (member.loss or member.stall)]
    own = {member.rank: free.pop(member.machine_id, None) for member in staying}
    if not update.generation.size:  # every machine is wanted, so a lost one may return to its rank
        own |= {member.rank: free.pop(member.machine_id, None) for member in moving}
    used = {member.machine_id for member in update.members if member.is_finished or member.stall}
    spares = iter(sorted(free.values(), key=lambda record: record.machine.id in used))
    chosen = {rank: own.get(rank) or next(spares, None) for rank in (*vacant_ranks, *new_ranks)}
    return {rank: record for rank, record in chosen.items() if record}


def _free_machines(update: JobUpdate) -> dict[str, MachineRecord]:
    """The machines that the job could use, keyed by id.

    They are in name order, but those with warnings come later, and repeat offenders last.
    """
    situation = update.situation
    excluded = {*situation.blocked, *situation.unreadable, *situation.taken, *situation.foreign}
    unclaimed = (
        record for machine_id, record in situation.records.items() if machine_id not in excluded
    )
    fit = (record for record in unclaimed if readiness.is_fit_for(record, readiness.Use.JOB))
    ranked = sorted(
        in_order(fit), key=lambda record: (record.repeat_faults, record.verdict is Verdict.WARN)
    )
    return {record.machine.id: record for record in ranked}


def taken_by_others(
    spec: JobSettings | None, jobs: Collection[JobRecord], situation: Situation
) -> set[str]:
    """The machines that other jobs hold.

    Jobs with a size never share a machine. A job with no size runs everywhere, beside any other.
    """
    if spec is None or spec.size is None:
        return set()
    unsized = {other.name for other in situation.fleet.supervised if other.size is None}
    taken = set()
    for job in jobs:
        if job.name == spec.name or job.name in unsized or job.generation is None:
            continue
        returning = job.phase is JobPhase.WAITING and situation.now < job.retry_at + _KEPT_FOR
        if job.is_live or returning:
            taken |= {
                member.machine_id
                for member in job.generation.members
                if member.is_live or not member.loss
            }
    return taken


def count_machines(update: JobUpdate) -> int:
    return sum(not record.departed for record in update.situation.records.values())


def new_member(update: JobUpdate, record: MachineRecord, rank: int, launch: int) -> Member:
    """A member that is about to be launched, on a machine that is fit for work."""
    if update.job.is_live:  # never reuse a launch number that a search has found
        launch = max(launch, update.generation.highest_launch + 1)
    member = member_on(update, record, rank, launch)
    assert member.address
    assert member.boot_id
    return member


def member_on(update: JobUpdate, record: MachineRecord, rank: int, launch: int) -> Member:
    """A member on this machine. For an adopted launch, the address or boot id may be missing."""
    machine, host = record.machine, host_of(record, update.spec.slots) or HostfileEntry("")
    return Member(
        machine.id,
        machine.name,
        host.address,
        rank,
        record.boot_id or "",
        update.situation.at.wall,
        launch,
        ordered=update.job.ordered,
        slots=host.slots,
        user=update.situation.fleet.ssh.user,
        seen=replace(machine, tags={}, symptoms=(), can=frozenset(), why_not=""),
    )


# When a launch must wait, and what the job reports meanwhile.


def may_launch(update: JobUpdate, where: str) -> bool:
    """Whether to launch now. If not, the job waits. `where` ends "it would be launched ..."."""
    failure = update.situation.fleet_situation.cloud_failure
    if block := update.check_may_act():
        update.wait(Block(block.code, f"it would be launched {where}, but {block.reason}"))
    elif failure:
        update.wait(Block(BlockCode.CLOUD, f"the cloud cannot be read: {failure.message}"))
    if block or failure or update.job.strays:
        return False
    return not _waits_for_search(update, adds_rank=_adds_rank(update))


def _adds_rank(update: JobUpdate) -> bool:
    """Whether a generation that runs would now grow."""
    if not update.job.is_live:
        return False
    if size := update.generation.size:
        return len(update.members) < size
    working = {member.machine_id for member in update.members if member.is_live}
    return len(_free_machines(update).keys() | working) > len(update.members)


def are_fresh(update: JobUpdate, records: Collection[MachineRecord], since: float) -> bool:
    """Whether all were read and probed recently, and after `since`. Requests any missing check."""
    max_age = _FRESH_FOR + len(records) / 2  # a cloud's rate limit spreads many reads out
    return update.are_checked(
        [record.machine.id for record in records], max(since, update.now - max_age)
    )


def _waits_for_more(update: JobUpdate) -> bool:
    """Whether to wait briefly for booting machines: a restart = "all" generation cannot grow.

    A failover does not wait for the machine that it has just lost.
    """
    records = update.situation.records
    coming = {machine_id for machine_id in records if members.is_on_its_way(records[machine_id])}
    has_waited = update.job.block or update.job.enough_since
    if update.now < update.job.retry_at + _GATHER_FOR and not has_waited:
        coming -= {member.machine_id for member in update.members if member.loss}
    if not coming:
        return False
    since = update.job.enough_since or update.now
    update.set(enough_since=since)
    return not update.has_reached(since + _GATHER_FOR)


def _report_foreign(update: JobUpdate) -> None:
    """Report another fleet's job of this name, which blocks our first launch.

    It could be our own job, from before the fleet was renamed and the command was edited.
    """
    records = update.situation.records
    name = min(records[machine_id].machine.name for machine_id in update.situation.foreign)
    block = Block(
        BlockCode.FOREIGN,
        f"{plain(name)} runs a job of this name for another fleet, with another command; "
        "rename this job, or to adopt that one give the fleet its name or the job its command",
    )
    update.wait(block)
    update.need_attention(block)


def report_shortage(update: JobUpdate, has: int, needs: int) -> None:
    """A shortage that a person has chosen, by `down` or by a hold, never needs attention."""
    situation = update.situation
    ours = {member.machine_id for member in update.members if member.is_live}
    others = [
        record
        for machine_id, record in situation.records.items()
        if machine_id not in ours and not record.departed
    ]
    down = [record for record in others if members.is_put_down(record)]
    held = [record for record in others if record.machine.id in situation.blocked]
    shortage = f"it has {has:,} of the {plural(needs, 'machine')} that it needs"
    if down and (has + len(down) >= needs or len(down) == len(others)):
        reason = f"{shortage}, and {len(down):,} were stopped by a person"
        if because := down[0].down_because:
            reason = (
                f"{shortage}, and {len(down):,} were stopped because {because}; "
                f"`fleetwatch up {shlex.quote(update.job.fleet)}` starts them"
            )
        update.wait(Block(BlockCode.DOWN, reason))
    elif held and has + len(down) + len(held) >= needs:
        block = situation.blocked[held[0].machine.id]
        update.wait(Block(block.code, f"{shortage}; {plain(held[0].machine.name)}: {block.reason}"))
    else:
        update.wait(Block(BlockCode.SIZE, f"{shortage}{_describe_unusable(situation, others)}"))
        update.is_short = True


def _describe_unusable(situation: JobSituation, others: Sequence[MachineRecord]) -> str:
    taken, clauses = {*situation.taken, *situation.foreign}, []
    for record in others:
        machine = record.machine
        if why := _why_unusable(record, machine.id in taken, machine.id in situation.unreadable):
            clauses.append(f"{machine.name} {why}")
    more = f", and {len(clauses) - 3:,} more" if len(clauses) > 3 else ""
    return plain(f": {', '.join(sorted(clauses)[:3])}{more}") if clauses else ""


def _why_unusable(record: MachineRecord, is_taken: bool, is_unreadable: bool) -> str | None:
    if is_taken:
        return "runs another job"
    if is_unreadable:
        return "cannot be read from the cloud"
    if not (objection := readiness.why_unfit(record, readiness.Use.JOB)):
        return None
    if record.verdict is None:
        return f"is {record.machine.power}"
    if not record.is_fit:
        return f"is not fit ({record.findings[0].code})" if record.findings else "is not probed yet"
    if record.down or record.undone_stop:
        return "is to be stopped"
    if objection.code is readiness.Unfit.UNJUDGED:  # an SSH failure that the config tolerates
        return f"cannot be logged in to ({objection.reason})"
    return "is not ready for work"


# Machines that could not be searched. The store may be out of date, so each may run a copy.


def _waits_for_search(update: JobUpdate, *, adds_rank: bool) -> bool:
    if update.situation.search.pending:
        update.wake_by(update.now + _SEARCH_TAKES)
        return True
    # A live member's machine runs no other launch of the job, and `members.report_silence` reports
    # it if it is silent.
    own = {member.machine_id for member in update.members if member.is_live}
    machine_ids = [machine_id for machine_id in awaited_machines(update) if machine_id not in own]
    if not machine_ids or (update.job.is_live and not (adds_rank or _has_vacancy_in_doubt(update))):
        return False
    report_unsearched(update, machine_ids, "start")
    return True


def awaited_machines(update: JobUpdate) -> list[str]:
    """The ids of the unsearched machines that a launch still waits for."""
    return [
        machine_id
        for machine_id, wait in update.job.unsearched.items()
        if wait.until is None or update.now < wait.until
    ]


def note_unsearched(update: JobUpdate, *, is_outdated: bool = False) -> None:
    """Store which machines are silent. `is_outdated`: a launch was found that the store lacked."""
    search = update.situation.search
    deadline = update.now + _UNSEARCHED_WAIT
    waits = {machine_id: UnsearchedMachine(deadline) for machine_id in search.silent}
    for machine_id, wait in update.job.unsearched.items():
        if machine_id in search.silent or machine_id in search.pending:
            waits[machine_id] = wait
    for machine_id, wait in waits.items():
        if is_outdated and wait.until != 0:
            waits[machine_id] = replace(wait, until=None)
    update.set(unsearched=waits)


def stop_awaiting_unsearched(update: JobUpdate) -> None:
    waits = update.job.unsearched.items()
    update.set(unsearched={machine_id: replace(wait, until=0) for machine_id, wait in waits})


def stop_awaiting_if_accounted_for(update: JobUpdate) -> None:
    """Stop waiting for unsearched machines if the running members rule out a newer launch."""
    generation = update.job.generation
    if generation is None or not update.job.unsearched:
        return
    if generation.restart == "all":
        is_whole = not any(member.is_missing for member in update.members)
        is_latest = is_whole and any(map(update.has_seen_running, update.generation.runners))
    else:
        is_full = bool(generation.size and len(update.members) >= generation.size)
        is_latest = is_full and not _has_rank_in_doubt(update)
    if is_latest:
        stop_awaiting_unsearched(update)


def set_owed_stops(update: JobUpdate, *, stops: bool) -> None:
    """After `job stop`, what is found on a silent machine is to be stopped, and not adopted."""
    waits = {
        machine_id: replace(wait, owes_stop=stops and wait.until != 0)
        for machine_id, wait in update.job.unsearched.items()
    }
    update.set(unsearched=waits)


def report_unconfirmed_stop(update: JobUpdate) -> None:
    """Report a stop as unfinished while a silent machine may run a launch unknown to the store."""
    job, machine_ids = update.job, []
    for machine_id in awaited_machines(update):
        wait = job.unsearched[machine_id]
        if wait.owes_stop and not (job.generation and wait.until):
            machine_ids.append(machine_id)
    if machine_ids and job.phase is JobPhase.STOPPED:
        report_unsearched(update, machine_ids, "stop")


def report_unsearched(update: JobUpdate, machine_ids: list[str], order: str) -> None:
    records = update.situation.records
    names = sorted(
        records[machine_id].machine.name for machine_id in machine_ids if machine_id in records
    )
    more = and_more(len(names) - 3)
    reason = f"no answer from {plain(', '.join(names[:3]))}{more}, where it may be running"
    hint = _ASSUME_DEAD_HINT.format(order, update.job.name)
    deadlines = [update.job.unsearched[machine_id].until for machine_id in machine_ids]
    if None in deadlines:
        block = Block(BlockCode.UNSEARCHED, f"{reason}, as the state was out of date; {hint}")
        update.need_attention(block)
    else:
        update.wake_by(max(filter(None, deadlines)))
        longest = duration(_UNSEARCHED_WAIT)
        block = Block(BlockCode.UNSEARCHED, f"{reason}; the wait is {longest} at most; {hint}")
    update.wait(block)


def _has_rank_in_doubt(update: JobUpdate) -> bool:
    return not all(
        member.is_finished or update.has_seen_running(member) for member in update.members
    )


def _has_vacancy_in_doubt(update: JobUpdate) -> bool:
    """Whether a vacant rank may be running on a machine that has not been searched.

    A rank that this process has seen running cannot have moved without its knowledge.
    """
    vacant = (member for member in update.members if not (member.is_live or member.is_finished))
    return not all(map(update.has_seen_running, vacant))

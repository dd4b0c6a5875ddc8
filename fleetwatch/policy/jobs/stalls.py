"""When a job has stalled, and which member stopped first.

A stall is timed from the first reading of a mark to the latest reading of the same mark, and never
from a file's date. So it holds between sweeps and across a restart, whatever a wall clock does.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fleetwatch.model.jobs import JobEvent, Member
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.model.stalls import OUTPUT, Progress, ProgressReading, Stall
from fleetwatch.policy.jobs import members
from fleetwatch.policy.jobs.situation import JobUpdate
from fleetwatch.util.text import duration

_FINISHED = "finished"  # the mark of a member that has exited 0, which is progress too
_CLEAR_LEAD = 5  # seconds by which one member's progress must end before that of all the others
_STUCK_STATES = {
    "T": "was stopped by a signal",
    "t": "was stopped by a debugger",
    "D": "was in an uninterruptible wait, as for a disk or a driver",
}


def watch_progress(update: JobUpdate) -> None:
    """Take in a round of readings, if one has come, and mark the members that have stalled."""
    spec, generation = update.spec, update.generation
    # A new command may have a new file, which the old command would never write.
    if spec.stall_after and spec.command == generation.command:
        update.set_generation(progress=spec.progress)
    if not (spec.stall_after and update.generation.progress) or generation.cause:
        return
    readings = _apply_readings(update)
    running = [member for member in update.members if member.is_working]
    if unreadable := [member for member in running if member.progress and member.progress.problem]:
        _report_unreadable(update, unreadable)
    if generation.restart == "all":
        groups = [update.members] if running else []
    else:
        groups = [[member] for member in running]
    for group in groups:
        if all(_quiet_for(update, member) >= spec.stall_after for member in group):
            _declare(update, [member for member in group if member.is_working], readings)


def _apply_readings(update: JobUpdate) -> dict[int, ProgressReading]:
    """Returns the readings of this round, by rank."""
    generation, latest, by_rank = update.generation, update.situation.readings, {}
    for member in update.members:
        key, now = generation.key_of(member), update.now
        if member.is_finished and not (member.progress and member.progress.mark == _FINISHED):
            update.set_member(member.rank, progress=Progress(_FINISHED, now, 0, now, now))
        elif member.is_working and key in latest:
            update.set_member(member.rank, progress=_after(member.progress, latest[key], now))
            if reading := latest[key]:
                by_rank[member.rank] = reading
    return by_rank


def _after(before: Progress | None, reading: ProgressReading | None, now: float) -> Progress | None:
    if reading is None:
        return before and replace(before, quiet=0, is_read=False)
    first = Progress(reading.mark, now, reading.uptime, now, now)
    if reading.problem:
        return replace(first, is_read=False, problem=reading.problem)
    if before is None or before.problem:
        return first
    if reading.mark != before.mark:
        changed_at = min(max(now - reading.age, before.read_at), now)
        return replace(first, changed_at=changed_at, changes=before.changes + 1)
    # Both clocks must agree: ours can leap when its host reboots, and a guest's is not trusted.
    quiet = min(now - before.since, reading.uptime - before.since_uptime)
    # A member that was cut off gets until the next round to carry on.
    return replace(before, read_at=now, quiet=quiet if before.is_read else 0, is_read=True)


def _quiet_for(update: JobUpdate, member: Member) -> float:
    if member.progress is None or member.silent_since is not None:
        return 0
    if member.is_finished:
        return update.now - member.progress.since
    return member.progress.quiet if member.is_working else 0


def _report_unreadable(update: JobUpdate, unreadable: Sequence[Member]) -> None:
    assert unreadable[0].progress
    reason = (
        f"a stall would go unnoticed, because its progress file cannot be read on "
        f"{members.machine_names(unreadable)} ({unreadable[0].progress.problem}); "
        "correct `progress`, or the file's permissions"
    )
    update.need_attention(Block(BlockCode.PROGRESS, reason))


def _declare(
    update: JobUpdate, group: Sequence[Member], readings: Mapping[int, ProgressReading]
) -> None:
    """Mark these members as stalled, which has `restart` stop them and spend a retry."""
    generation = update.generation
    is_alone = generation.restart == "member"
    what = _describe(update, group)
    holds = (update.situation.blocked.get(member.machine_id) for member in group)
    if block := update.check_may_end_work() or next(filter(None, holds), None):
        who = group[0].machine if is_alone else "it"
        reason = f"{who} {what}; it would be relaunched, but {block.reason}"
        update.wait(Block(block.code, reason))
        update.need_attention(Block(BlockCode.STALLED, reason))
        return
    if not all(member.rank in readings for member in group):
        return  # work is ended only on readings that have just been taken

    suspicions = _find_suspects(group, readings)
    for member in group:
        reading = readings[member.rank]
        quiet, suspicion = _quiet_for(update, member), suspicions.get(member.rank, "")
        stall = Stall(quiet, reading.processes, reading.last_output, suspicion)
        update.set_member(member.rank, stall=stall, detail=what, exit_seen_at=update.now)
    if is_alone:
        member = update.members[group[0].rank]
        update.log(JobEvent.STALLED, f"{member.machine} {what}", member)
    else:
        evidence = update.generation.as_json()
        update.log(JobEvent.STALLED, stall_reason(update.members), evidence=evidence)


def stall_reason(among: Sequence[Member]) -> str:
    """Why a restart = "all" generation ends, if any of these members has stalled."""
    stalled = [member for member in among if member.stall]
    suspects = [member for member in stalled if member.stall and member.stall.suspicion]
    first = f" ({members.machine_names(suspects)} stopped first)" if suspects else ""
    return f"it {stalled[0].detail}{first}" if stalled else ""


def _describe(update: JobUpdate, group: Sequence[Member]) -> str:
    assert update.spec.stall_after
    source, length = update.generation.progress, duration(update.spec.stall_after)
    if source == OUTPUT:
        return f"wrote no output for {length}"
    if any(member.progress and member.progress.mark for member in group):
        return f"did not change {source} for {length}"
    return f"did not create {source} in {length}"


def _find_suspects(
    group: Sequence[Member], readings: Mapping[int, ProgressReading]
) -> dict[int, str]:
    """The ranks that the evidence sets apart from the rest, each with that evidence."""
    for state, meaning in _STUCK_STATES.items():
        stuck = {
            member.rank: f"process {process.pid} ({process.name}) {meaning}"
            for member in group
            for process in reversed(readings[member.rank].processes)
            if process.state == state
        }
        # A state that most members share, as when a file server hangs, points at none of them.
        if stuck and (2 * len(stuck) <= len(group) or len(group) == 1):
            return stuck
    return _first_to_stop(group)


def _first_to_stop(group: Sequence[Member]) -> dict[int, str]:
    """A member that showed progress about as often as any, and stopped well before all others."""
    shown = {member.rank: member.progress for member in group if member.progress}
    most = max(progress.changes for progress in shown.values())
    regular = sorted(
        (progress.changed_at, rank)
        for rank, progress in shown.items()
        if 2 * progress.changes > most
    )
    if len(regular) < 2 or (lead := regular[1][0] - regular[0][0]) < _CLEAR_LEAD:
        return {}
    return {regular[0][1]: f"progress ended {duration(lead)} before it did on any other member"}

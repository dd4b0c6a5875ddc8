"""Update a job's record to match the launches that a search of its machines has found.

The store may be out of date, or empty, so a launch found running is adopted as the live generation.
Any other live launch (a second copy, or what is left of an older generation) is a stray, and is
stopped.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

from fleetwatch.config.settings import JobSettings
from fleetwatch.model.hostfile import HostfileFormat
from fleetwatch.model.jobs import (
    EndCause,
    FoundLaunch,
    Generation,
    JobEvent,
    JobPhase,
    JobRecord,
    LaunchKey,
    LaunchState,
    Member,
    MemberCall,
    MemberLoss,
    MemberReply,
    MemberStage,
)
from fleetwatch.model.machine_record import MachineRecord
from fleetwatch.model.repair import Block, BlockCode
from fleetwatch.policy.jobs import members, placement, restart
from fleetwatch.policy.jobs.situation import FINAL_PHASES, JobSituation, JobUpdate
from fleetwatch.policy.situation import Situation
from fleetwatch.util.text import plural

_ENDED = (LaunchState.OVER, LaunchState.REBOOTED)
_Located = tuple[MachineRecord, FoundLaunch]  # a launch, and the machine that it is on


class _Wholeness(IntEnum):
    BROKEN = 0
    MAYBE_WHOLE = 1  # its other members may be on machines that do not answer
    WHOLE = 2


class _Score(NamedTuple):
    """Of two generations that run, the one with the higher score is kept."""

    wholeness: _Wholeness
    live_members: int
    number: int


def adopt(
    job: JobRecord,
    spec: JobSettings | None,
    situation: JobSituation,
    launches: Mapping[str, Sequence[FoundLaunch]],
    fresh: Collection[str],
) -> JobUpdate:
    """Adopt the best running generation, and mark the other live launches as strays.

    `launches` is by machine id. Only the machines in `fresh` have just been searched.
    """
    update = JobUpdate(job, spec, situation)
    by_origin = _group_by_origin(job, situation, launches, fresh)
    just_found = [
        found
        for group in by_origin.values()
        for record, found in group
        if record.machine.id in fresh
    ]
    is_outdated = any(_is_unknown(found, job) for found in just_found)
    placement.note_unsearched(update, is_outdated=is_outdated)
    update.set(last_number=max([job.last_number, *(found.generation for found in just_found)]))

    if job.generation:
        own = by_origin.pop(job.generation.origin, [])
        _merge(update, [(record, found) for record, found in own if record.machine.id in fresh])
    others = [group for group in by_origin.values() if any(found.is_live for _, found in group)]
    owes_stop = any(
        wait.owes_stop for machine_id, wait in job.unsearched.items() if machine_id in fresh
    )
    eligible = [] if owes_stop else [group for group in others if _is_eligible(group, job)]
    best = max(eligible, key=lambda group: _score(update, group), default=None)
    if best and (not job.is_live or _score(update, best) > _score_of_stored(update)):
        _end_stored(update, fresh, successor=best[0][1].generation)
        _take_over(update, best)
        others.remove(best)
    for group in others:
        generation = _generation_of(update, group)
        for record, found in group:
            if found.is_live:
                _add_stray(update, generation, _member_of(update, record, found))
    if update.job.generation:
        update.set(generation=update.generation)
    return update


def _group_by_origin(
    job: JobRecord,
    situation: JobSituation,
    launches: Mapping[str, Sequence[FoundLaunch]],
    fresh: Collection[str],
) -> dict[tuple[int, str], list[_Located]]:
    """This job's launches, by generation. Only those on `fresh` machines count as live.

    A launch that an earlier search found may have ended since.
    """
    groups: dict[tuple[int, str], list[_Located]] = defaultdict(list)
    for machine_id, on_machine in launches.items():
        for found in on_machine:
            is_ours = found.job == job.name and not is_foreign(found, job, situation)
            if is_ours and machine_id in situation.records:
                current = replace(found, is_live=found.is_live and machine_id in fresh)
                groups[found.origin].append((situation.records[machine_id], current))
    return groups


def _is_unknown(found: FoundLaunch, job: JobRecord) -> bool:
    stored = job.generation
    if stored and stored.origin == found.origin:
        return found.launch > stored.highest_launch
    return found.is_live or found.generation > job.highest_number


def _is_eligible(group: Sequence[_Located], job: JobRecord) -> bool:
    """Whether the group may be adopted. An older generation or a stray revives no ended job."""
    stored, (_, found) = job.generation, group[0]
    if stored is None or not (job.phase in FINAL_PHASES or stored.cause is EndCause.STOPPED):
        return True
    is_stray = any(stray.origin == found.origin for stray in job.strays)
    return found.generation >= stored.number and not is_stray


def _score(update: JobUpdate, group: Sequence[_Located]) -> _Score:
    generation = _generation_of(update, group)
    launches = [found for _, found in _by_rank(group).values()]
    if generation.restart == "member":
        wholeness = _Wholeness.WHOLE
    elif any(_is_cut_short(found) or found.status for found in launches):
        wholeness = _Wholeness.BROKEN
    elif len(launches) >= _rank_count(generation, group):
        wholeness = _Wholeness.WHOLE
    elif placement.awaited_machines(update):
        wholeness = _Wholeness.MAYBE_WHOLE
    else:
        wholeness = _Wholeness.BROKEN
    live = sum(found.is_live or not found.is_runner for found in launches)
    return _Score(wholeness, live, generation.number)


def _score_of_stored(update: JobUpdate) -> _Score:
    generation, silent = update.generation, update.situation.search.silent
    due = [member for member in generation.runners if not member.is_finished]
    running = [member for member in due if member.is_live and update.has_seen_running(member)]
    unknown = [member for member in due if member.is_live and member.machine_id in silent]
    if generation.restart == "member":
        is_whole, may_be_whole = bool(running), bool(unknown)
    else:
        is_whole, may_be_whole = len(running) == len(due), len(running + unknown) == len(due)
    if generation.cause or not (is_whole or may_be_whole):
        return _Score(_Wholeness.BROKEN, 0, generation.number)
    # Under on = "head", if the head runs then every member counts as live.
    live = len(update.members) if generation.on == "head" and running else len(running)
    return _Score(_Wholeness.WHOLE if is_whole else _Wholeness.MAYBE_WHOLE, live, generation.number)


def _end_stored(update: JobUpdate, searched: Collection[str], successor: int) -> None:
    """End the stored generation. A member that is not known to be dead becomes a stray."""
    if not update.job.is_live:
        return
    for member in update.members:
        if member.is_live:
            _make_stray_unless_dead(update, member, searched)
            members.mark_dead(update, member)
    restart.end_generation(
        update, EndCause.LOST, f"generation {successor} was found running in its place"
    )


def _take_over(update: JobUpdate, group: Sequence[_Located]) -> None:
    """Make these launches the live generation."""
    generation = _generation_of(update, group)
    update.members = [
        _missing_member(update, rank) for rank in range(_rank_count(generation, group))
    ]
    others = tuple(stray for stray in update.job.strays if stray.origin != generation.origin)
    update.set(generation=generation, strays=others, phase=JobPhase.RUNNING, failures=0)
    update.set(owes_down=False, enough_since=None, retry_at=update.now)
    _assign_ranks(update, group)
    running = sum(member.is_live for member in update.members)
    reason = f"generation {generation.number} already runs on {plural(running, 'machine')}"
    evidence = update.generation.as_json()
    update.log(JobEvent.ADOPTED, reason, evidence=evidence)


def _merge(update: JobUpdate, group: Sequence[_Located]) -> None:
    """Merge in the stored generation's own launches, which may be newer than the store's."""
    for member in _assign_ranks(update, group):
        reason = f"rank {member.rank} already runs on {member.machine}"
        update.log(JobEvent.ADOPTED, reason, member)


def _assign_ranks(update: JobUpdate, group: Sequence[_Located]) -> list[Member]:
    """Give each rank its latest launch, preferring a live one. Returns the new live members."""
    generation, placed = update.generation, []
    for rank, (record, found) in _by_rank(group).items() if update.job.is_live else ():
        if generation.restart == "member":
            update.members += [
                _missing_member(update, gap) for gap in range(len(update.members), rank + 1)
            ]
        if rank < len(update.members) and _displaces(update, found, update.members[rank]):
            if update.members[rank].is_live:
                _make_stray_unless_dead(
                    update, update.members[rank], update.situation.search.answered
                )
            update.members[rank] = _member_of(update, record, found)
            if found.is_live:
                placed.append(update.members[rank])
    live = {(member.machine_id, member.launch) for member in update.members if member.is_live}
    for record, found in group:
        if found.is_live and (record.machine.id, found.launch) not in live:
            _add_stray(update, generation, _member_of(update, record, found))
    last_launch = max((found.launch for _, found in group), default=0)
    if last_launch > update.generation.highest_launch:
        update.set_generation(last_launch=last_launch)
    return placed


def _displaces(update: JobUpdate, found: FoundLaunch, member: Member) -> bool:
    """Whether a launch that was found takes the rank of the stored member."""
    if member.is_missing:
        return True
    if update.generation.restart == "all" or found.launch == member.launch:
        return False
    runs = member.is_live and update.has_seen_running(member)
    return (found.is_live, found.launch) > (runs, member.launch)


def await_missing(update: JobUpdate) -> None:
    """Under restart = "all", mark missing ranks as lost, unless they may be on a silent machine."""
    missing = [member for member in update.members if member.is_missing and not member.loss]
    if not missing:
        return
    awaited = placement.awaited_machines(update)
    has_failed = any(member.exited and not member.is_finished for member in update.members)
    if awaited and not (has_failed or update.generation.cause):
        placement.report_unsearched(update, awaited, "start")
        return
    for member in missing:
        update.set_member(member.rank, loss=MemberLoss.GONE, retry_at=update.now)


# Which job a launch belongs to.


def is_foreign(found: FoundLaunch, job: JobRecord, situation: JobSituation) -> bool:
    """Whether the launch belongs to another config's job of the same name.

    A launch is ours if it has our fleet's name or our command.
    """
    fleet = situation.fleet
    if job.generation and job.generation.origin == found.origin:
        return False
    if any(map(found.is_from, _known_commands(job, situation))):
        return False
    if not any(spec.name == job.name for spec in fleet.supervised):
        return True
    return found.spec is not None and found.spec.fleet not in ("", fleet.name)


def _known_commands(job: JobRecord, situation: JobSituation) -> list[str]:
    """The commands that this job's launches may have. For a renamed job, any in the config."""
    specs = situation.fleet.supervised
    own = [spec for spec in specs if spec.name == job.name]
    stored = [job.generation.command] if job.generation else []
    return [*(spec.command for spec in own or specs), *stored]


def former_name(
    spec: JobSettings | None, jobs: Collection[JobRecord], situation: Situation
) -> str | None:
    """The name of a job that has left the config, but still runs this job's command."""
    configured = {other.name for other in situation.fleet.supervised}
    commands = {
        job.generation.command: job.name
        for job in jobs
        if job.generation and job.is_live and job.name not in configured
    }
    return commands.get(spec.command) if spec else None


def former_names(launches: Iterable[FoundLaunch], situation: Situation) -> set[str]:
    """The names of running jobs that are not in the config, but run one of its commands."""
    specs = situation.fleet.supervised
    return {
        found.job
        for found in launches
        if found.is_live and any(found.is_from(spec.command) for spec in specs)
    } - {spec.name for spec in specs}


# Records, rebuilt from what a search found.


def _generation_of(update: JobUpdate, group: Sequence[_Located]) -> Generation:
    """The group's generation, without members. If the launches saved no spec, use the config."""
    launches = [found for _, found in group if found.size]
    first = next(found for found in launches if found.is_live)
    commands = _known_commands(update.job, update.situation)
    specs = update.situation.fleet.supervised
    known = next(filter(first.is_from, commands), None)
    spec = next((spec for spec in specs if spec.command == known), update.spec)
    spec = update.spec if update.is_configured else spec
    if kept := first.spec:
        on, restarts, size, hostfile = kept.on, kept.restart, kept.size, kept.hostfile
    else:
        on, restarts, hostfile = spec.on, spec.restart, HostfileFormat(spec.hostfile)
        size = spec.size or update.situation.fleet.size
        if ranks := [found for found in launches if found.rank]:
            on = "each" if any(found.is_runner for found in ranks) else "head"
    if on == "head":
        restarts = "all"
    # Later members are launched from this command, and a guest must not choose what others run.
    reported = kept.command if kept else first.script
    command = known or (commands[0] if restarts == "member" else reported)
    began = update.situation.at.wall - max(found.age for found in launches)
    generation = Generation(
        first.job, first.generation, command, on, restarts, began, (), first.token
    )
    return replace(generation, size=size, hostfile=hostfile, fleet=update.job.fleet)


def _member_of(update: JobUpdate, record: MachineRecord, found: FoundLaunch) -> Member:
    """An exited launch is recorded as running, so that the next watch handles its exit as usual."""
    wall = update.situation.at.wall
    member = placement.member_on(update, record, found.rank, found.launch)
    began, boot_id = wall - found.age, found.boot_id
    member = replace(member, stage=MemberStage.RUNNING, began=began, boot_id=boot_id, ordered=False)
    if not _is_cut_short(found):
        return member
    member = replace(member, loss=MemberLoss.GONE, detail="had left the job", retry_at=update.now)
    return member if found.is_live else replace(member, stage=MemberStage.DEAD, ended=wall)


def _missing_member(update: JobUpdate, rank: int) -> Member:
    wall = update.situation.at.wall
    member = Member("", f"rank {rank}", "", rank, "", wall, 0, MemberStage.DEAD, wall)
    return replace(member, detail="was not found on any machine")


def _by_rank(group: Sequence[_Located]) -> dict[int, _Located]:
    """Each rank's best launch. One with no size was stopped before it began, and has no rank."""
    in_order = sorted(group, key=lambda pair: (pair[1].rank, pair[1].is_live, pair[1].launch))
    return {found.rank: (record, found) for record, found in in_order if found.size}


def _rank_count(generation: Generation, group: Sequence[_Located]) -> int:
    ranks = max(found.rank for _, found in group) + 1
    reported = max(found.size for _, found in group)
    return max(ranks, reported) if generation.restart == "all" else ranks


def _is_cut_short(found: FoundLaunch) -> bool:
    """Whether the launch was signalled, or vanished with no exit status, as in a shutdown."""
    vanished = found.is_runner and not found.is_live and found.status is None
    return found.signalled or vanished


# Strays. Each is stored as a generation with one member.


def stop_strays(update: JobUpdate) -> list[tuple[Generation, MemberCall]]:
    """Return the next call for each stray: a stop, or a watch if it may not be stopped yet."""
    heads = {stray.origin for stray in update.job.strays if stray.members[0].rank == 0}
    calls = []
    for stray in update.job.strays:
        (member,) = stray.members
        where = f"generation {stray.number} has a second copy or a remnant on {member.machine}"
        if block := _stray_stop_block(update, member):
            reason = f"{where}; it would be stopped, but {block.reason}"
            update.wait(Block(block.code, reason))
            update.need_attention(Block(BlockCode.DUPLICATE, reason))
        elif member.stage is not MemberStage.STOPPING:
            member = replace(member, stage=MemberStage.STOPPING, stop_since=update.now)
            stray = replace(stray, members=(member,))
            evidence = {"generation": stray.number, **member.as_json()}
            update.log(JobEvent.STOPPING, where, code="duplicate", evidence=evidence)
        # A live head can start more processes on this machine, so the head is stopped first.
        awaits_head = stray.on == "head" and member.rank and stray.origin in heads
        calls.append((stray, MemberCall.WATCH if block or awaits_head else MemberCall.STOP))
    update.set(strays=tuple(stray for stray, _ in calls))
    members.report_silence(update, [stray.members[0] for stray, _ in calls])
    return calls


def _stray_stop_block(update: JobUpdate, member: Member) -> Block | None:
    job = update.job
    is_stopping = job.is_live and job.generation and job.generation.cause is EndCause.STOPPED
    ordered = bool(is_stopping) or job.phase is JobPhase.STOPPED
    block = update.check_may_act(ordered=True) if ordered else update.check_may_end_work()
    return update.situation.blocked.get(member.machine_id) or block


def apply_stray_replies(update: JobUpdate, replies: Mapping[LaunchKey, MemberReply]) -> None:
    """Forget the strays that are known to be dead."""
    kept = []
    for stray in update.job.strays:
        (member,) = stray.members
        reply = replies.get(stray.key_of(member))
        if reply and reply.state is LaunchState.SILENT:
            member = replace(member, silent_since=member.silent_since or update.now)
        elif reply:
            member = replace(member, silent_since=None)
        record = update.situation.records.get(member.machine_id)
        is_off = record and members.is_seen_off(record) and member.silent_since is not None
        if not (is_off or (reply and reply.state in _ENDED)):
            kept.append(replace(stray, members=(member,)))
    update.set(strays=tuple(kept))


def assume_silent_strays_dead(update: JobUpdate) -> None:
    answering = (stray for stray in update.job.strays if stray.members[0].silent_since is None)
    update.set(strays=tuple(answering))


def _make_stray_unless_dead(update: JobUpdate, member: Member, searched: Collection[str]) -> None:
    record = update.situation.records.get(member.machine_id)
    # A search made as a different SSH user would not have seen the member's processes.
    was_seen = member.machine_id in searched and member.user == update.situation.fleet.ssh.user
    is_dead = record and (was_seen or members.is_seen_off(record))
    if not is_dead or update.has_seen_running(member):
        _add_stray(update, update.generation, member)


def _add_stray(update: JobUpdate, generation: Generation, member: Member) -> None:
    known = {stray.key_of(stray.members[0]) for stray in update.job.strays}
    if generation.key_of(member) not in known:
        stray = replace(generation, members=(replace(member, stage=MemberStage.RUNNING),))
        update.set(strays=(*update.job.strays, stray))

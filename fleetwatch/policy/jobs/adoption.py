"""Bring a job's record into line with the launches that a search has found.

The store may be older than the machines, or new. What runs is adopted as the live generation, and
any other live launch becomes a stray.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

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
from fleetwatch.util.text import plural

# PART jobs.strays
# Launches beside the live generation: a second copy, or what is left of an older one.

_ENDED = (LaunchState.OVER, LaunchState.REBOOTED)


def _add_stray(draft: JobUpdate, generation: Generation, member: Member) -> None:
    known = {stray.key_of(stray.members[0]) for stray in draft.job.strays}
    if generation.key_of(member) not in known:
        stray = replace(generation, members=(replace(member, stage=MemberStage.RUNNING),))
        draft.set(strays=(*draft.job.strays, stray))


def apply_stray_replies(draft: JobUpdate, words: Mapping[LaunchKey, MemberReply]) -> None:
    kept = []
    for stray in draft.job.strays:
        (member,) = stray.members
        if word := words.get(stray.key_of(member)):
            since = (member.silent_since or draft.now) if word.found is LaunchState.SILENT else None
            member = replace(member, silent_since=since)
        record = draft.scene.records.get(member.machine_id)
        is_off = record and members.is_seen_off(record) and member.silent_since is not None
        if not (is_off or (word and word.found in _ENDED)):
            kept.append(replace(stray, members=(member,)))
    draft.set(strays=tuple(kept))


def assume_silent_strays_dead(draft: JobUpdate) -> None:
    answering = (stray for stray in draft.job.strays if stray.members[0].silent_since is None)
    draft.set(strays=tuple(answering))


def stop_strays(draft: JobUpdate) -> list[tuple[Generation, MemberCall]]:
    """Returns the visit that is due to each."""
    heads = {stray.origin for stray in draft.job.strays if stray.members[0].rank == 0}
    visits = []
    for stray in draft.job.strays:
        (member,) = stray.members
        where = f"generation {stray.number} has a second copy or a remnant on {member.machine}"
        if block := _stray_stop_block(draft, member):
            reason = f"{where}; it would be stopped, but {block.reason}"
            draft.wait(Block(block.code, reason))
            draft.worry(Block(BlockCode.DUPLICATE, reason))
        elif member.stage is not MemberStage.STOPPING:
            member = replace(member, stage=MemberStage.STOPPING, stop_since=draft.now)
            stray = replace(stray, members=(member,))
            evidence = {"generation": stray.number, **member.as_json()}
            draft.log(JobEvent.STOPPING, where, code="duplicate", evidence=evidence)
        # While its head lives, that can start more processes here.
        follows = stray.on == "head" and member.rank and stray.origin in heads
        visits.append((stray, MemberCall.WATCH if block or follows else MemberCall.STOP))
    draft.set(strays=tuple(stray for stray, _ in visits))
    members.report_silence(draft, [stray.members[0] for stray, _ in visits])
    return visits


def _stray_stop_block(draft: JobUpdate, member: Member) -> Block | None:
    job = draft.job
    is_stopping = job.is_live and job.generation and job.generation.cause is EndCause.STOPPED
    ordered = bool(is_stopping) or job.phase is JobPhase.STOPPED
    block = draft.withheld(ordered=True) if ordered else draft.protected()
    return draft.scene.barred.get(member.machine_id) or block


# PART jobs.adoption

_Located = tuple[MachineRecord, FoundLaunch]


def adopt(
    job: JobRecord,
    spec: JobSettings | None,
    scene: JobSituation,
    found: Mapping[str, Sequence[FoundLaunch]],
    fresh: Collection[str],
) -> JobUpdate:
    """`found` is by machine. Only the `fresh` machines' sightings may still be taken for live."""
    draft = JobUpdate(job, spec, scene)
    by_origin: dict[tuple[int, str], list[_Located]] = defaultdict(list)
    for key, sightings in found.items():
        for sighting in sightings:
            is_ours = sighting.job == job.name and not is_foreign(sighting, job, scene)
            if is_ours and key in scene.records:
                is_live = sighting.is_live and key in fresh
                sighted = scene.records[key], replace(sighting, is_live=is_live)
                by_origin[sighting.origin].append(sighted)
    news = [
        it for group in by_origin.values() for record, it in group if record.machine.id in fresh
    ]
    owes_stop = any(job.unsearched[key].owes_stop for key in job.unsearched if key in fresh)
    placement.note_silent(draft, is_outdated=any(_is_unknown(sighting, job) for sighting in news))
    draft.set(last_number=max([job.last_number, *(sighting.generation for sighting in news)]))

    if job.generation:
        own = by_origin.pop(job.generation.origin, [])
        _merge(draft, [(record, it) for record, it in own if record.machine.id in fresh])
    others = [group for group in by_origin.values() if any(it.is_live for _, it in group)]
    eligible = [] if owes_stop else [group for group in others if _is_eligible(group, job)]
    best = max(eligible, key=lambda group: _score(draft, group), default=None)
    if best and (not job.is_live or _score(draft, best) > _score_of_stored(draft)):
        _retire(draft, fresh, best[0][1].generation)
        _take_over(draft, best)
        others.remove(best)
    for group in others:
        generation = _generation_of(draft, group)
        for record, sighting in group:
            if sighting.is_live:
                _add_stray(draft, generation, _member_of(draft, record, sighting))
    if draft.job.generation:
        draft.set(generation=draft.generation)
    return draft


def is_foreign(sighting: FoundLaunch, job: JobRecord, scene: JobSituation) -> bool:
    """Another config's job may have this name. Ours has our fleet's name, or our command."""
    fleet = scene.situation.fleet
    if job.generation and job.generation.origin == sighting.origin:
        return False
    if any(map(sighting.runs, _known_commands(job, scene))):
        return False
    if not any(spec.name == job.name for spec in fleet.supervised):
        return True
    return sighting.terms is not None and sighting.terms.fleet not in ("", fleet.name)


def await_missing(draft: JobUpdate) -> None:
    """A missing rank of restart = "all" is lost, unless a machine that is silent may have it."""
    missing = [member for member in draft.members if member.is_missing and not member.loss]
    if not missing:
        return
    keys = placement.awaited(draft)
    has_failed = any(member.exited and not member.is_finished for member in draft.members)
    if keys and not (has_failed or draft.generation.cause):
        placement.report_wait(draft, keys, "start")
        return
    for member in missing:
        draft.set_member(member.rank, loss=MemberLoss.GONE, retry_at=draft.now)


def _known_commands(job: JobRecord, scene: JobSituation) -> list[str]:
    """Those that a launch of this job may have come from. A renamed job has another's."""
    specs = scene.situation.fleet.supervised
    own = [spec for spec in specs if spec.name == job.name]
    stored = [job.generation.command] if job.generation else []
    return [*(spec.command for spec in own or specs), *stored]


def _is_unknown(sighting: FoundLaunch, job: JobRecord) -> bool:
    stored = job.generation
    if stored and stored.origin == sighting.origin:
        return sighting.launch > stored.highest_launch
    return sighting.is_live or sighting.generation > job.highest_number


def _is_eligible(group: Sequence[_Located], job: JobRecord) -> bool:
    """What is older than the end of a job does not bring it back."""
    stored, (_, sighting) = job.generation, group[0]
    if stored is None or not (job.phase in FINAL_PHASES or stored.cause is EndCause.STOPPED):
        return True
    is_stray = any(stray.origin == sighting.origin for stray in job.strays)
    return sighting.generation >= stored.number and not is_stray


def _score(draft: JobUpdate, group: Sequence[_Located]) -> tuple[int, int, int]:
    """A generation that is whole (2) beats one that may be (1); then the larger, then the later."""
    generation, ranks = _generation_of(draft, group), _by_rank(group)
    live = sum(sighting.is_live or not sighting.is_runner for _, sighting in ranks.values())
    if generation.restart == "member":
        return 2, live, generation.number
    if any(_is_cut_short(sighting) or sighting.status for _, sighting in ranks.values()):
        return 0, live, generation.number
    is_whole = len(ranks) >= _rank_count(generation, group)
    return 2 if is_whole else int(bool(placement.awaited(draft))), live, generation.number


def _score_of_stored(draft: JobUpdate) -> tuple[int, int, int]:
    generation, search = draft.generation, draft.scene.search
    due = [member for member in generation.runners if not member.is_finished]
    running = [member for member in due if member.is_live and draft.has_seen_running(member)]
    unknown = [member for member in due if member.is_live and member.machine_id in search.silent]
    live = len(running) * (len(draft.members) if generation.on == "head" else 1)
    if generation.cause:
        wholeness = 0
    elif generation.restart == "member":
        wholeness = 2 if running else int(bool(unknown))
    else:
        wholeness = 2 if len(running) == len(due) else int(len(running + unknown) == len(due))
    return wholeness, live if wholeness else 0, generation.number


def _retire(draft: JobUpdate, searched: Collection[str], successor: int) -> None:
    """End the stored generation. A member that is not known to be dead becomes a stray."""
    if not draft.job.is_live:
        return
    for member in draft.members:
        if member.is_live:
            _set_aside(draft, member, searched)
            members.mark_dead(draft, member)
    restart.end_generation(
        draft, EndCause.LOST, f"generation {successor} was found running in its place"
    )


def _set_aside(draft: JobUpdate, member: Member, searched: Collection[str]) -> None:
    record, user = draft.scene.records.get(member.machine_id), draft.scene.situation.fleet.ssh.user
    was_seen = member.machine_id in searched and member.user == user
    is_dead = record and (was_seen or members.is_seen_off(record))
    if not is_dead or draft.has_seen_running(member):
        _add_stray(draft, draft.generation, member)


def _take_over(draft: JobUpdate, group: Sequence[_Located]) -> None:
    generation = _generation_of(draft, group)
    draft.members = [_missing_member(draft, rank) for rank in range(_rank_count(generation, group))]
    others = tuple(stray for stray in draft.job.strays if stray.origin != generation.origin)
    draft.set(generation=generation, strays=others, phase=JobPhase.RUNNING, failures=0)
    draft.set(owes_down=False, enough_since=None, retry_at=draft.now)
    _assign_ranks(draft, group)
    found = sum(member.is_live for member in draft.members)
    reason = f"generation {generation.number} already runs on {plural(found, 'machine')}"
    evidence = draft.generation.as_json()
    draft.log(JobEvent.ADOPTED, reason, evidence=evidence)


def _merge(draft: JobUpdate, group: Sequence[_Located]) -> None:
    """Launches of the stored generation, some of which may be later than the store."""
    for member in _assign_ranks(draft, group):
        reason = f"rank {member.rank} already runs on {member.machine}"
        draft.log(JobEvent.ADOPTED, reason, member)


def _assign_ranks(draft: JobUpdate, group: Sequence[_Located]) -> list[Member]:
    """Give each rank its latest launch, a live one first. Returns the live ones that are new."""
    generation, placed = draft.generation, []
    for rank, (record, sighting) in _by_rank(group).items() if draft.job.is_live else ():
        if generation.restart == "member":
            draft.members += [
                _missing_member(draft, gap) for gap in range(len(draft.members), rank + 1)
            ]
        if rank < len(draft.members) and _displaces(draft, sighting, draft.members[rank]):
            if draft.members[rank].is_live:
                _set_aside(draft, draft.members[rank], draft.scene.search.answered)
            draft.members[rank] = _member_of(draft, record, sighting)
            placed += [draft.members[rank]] if sighting.is_live else []
    live = {(member.machine_id, member.launch) for member in draft.members if member.is_live}
    for record, sighting in group:
        if sighting.is_live and (record.machine.id, sighting.launch) not in live:
            _add_stray(draft, generation, _member_of(draft, record, sighting))
    launches = (sighting.launch for _, sighting in group)
    if (last_launch := max(launches, default=0)) > draft.generation.highest_launch:
        draft.set_generation(last_launch=last_launch)
    return placed


def _displaces(draft: JobUpdate, sighting: FoundLaunch, member: Member) -> bool:
    if member.is_missing:
        return True
    if draft.generation.restart == "all" or sighting.launch == member.launch:
        return False
    runs = member.is_live and draft.has_seen_running(member)
    return (sighting.is_live, sighting.launch) > (runs, member.launch)


def _by_rank(group: Sequence[_Located]) -> dict[int, _Located]:
    in_order = sorted(group, key=lambda pair: (pair[1].rank, pair[1].is_live, pair[1].launch))
    return {sighting.rank: (record, sighting) for record, sighting in in_order if sighting.size}


def _rank_count(generation: Generation, group: Sequence[_Located]) -> int:
    ranks = max(sighting.rank for _, sighting in group) + 1
    told = max(sighting.size for _, sighting in group)
    return max(ranks, told) if generation.restart == "all" else ranks


def _generation_of(draft: JobUpdate, group: Sequence[_Located]) -> Generation:
    """With no members yet. Where the launches kept no terms, the config's are taken."""
    sightings = [sighting for _, sighting in group if sighting.size]
    first = next(sighting for sighting in sightings if sighting.is_live)
    commands, specs = (
        _known_commands(draft.job, draft.scene),
        draft.scene.situation.fleet.supervised,
    )
    known = next(filter(first.runs, commands), None)
    spec = next((spec for spec in specs if spec.command == known), draft.spec)
    spec = draft.spec if draft.is_configured else spec
    if terms := first.terms:
        on, restart, size, hostfile = terms.on, terms.restart, terms.size, terms.hostfile
    else:
        on, restart, hostfile = spec.on, spec.restart, HostfileFormat(spec.hostfile)
        size = spec.size or draft.scene.situation.fleet.size
        if ranks := [sighting for sighting in sightings if sighting.rank]:
            on = "each" if any(sighting.is_runner for sighting in ranks) else "head"
    if on == "head":
        restart = "all"
    # Later members are launched from this command, and a guest must not choose what others run.
    told = terms.command if terms else first.script
    command = known or (commands[0] if restart == "member" else told)
    began = draft.scene.at.wall - max(sighting.age for sighting in sightings)
    generation = Generation(
        first.job, first.generation, command, on, restart, began, (), first.token
    )
    return replace(generation, size=size, hostfile=hostfile, fleet=draft.job.fleet)


def _is_cut_short(sighting: FoundLaunch) -> bool:
    """It was told to end, or its machine went down under it."""
    vanished = sighting.is_runner and not sighting.is_live and sighting.status is None
    return sighting.signalled or vanished


def _member_of(draft: JobUpdate, record: MachineRecord, sighting: FoundLaunch) -> Member:
    """One that has exited is taken as running, so that a watch reads its end as any other's."""
    wall = draft.scene.at.wall
    member = placement.member_on(draft, record, sighting.rank, sighting.launch)
    began, boot_id = wall - sighting.age, sighting.boot_id
    member = replace(member, stage=MemberStage.RUNNING, began=began, boot_id=boot_id, ordered=False)
    if not _is_cut_short(sighting):
        return member
    member = replace(member, loss=MemberLoss.GONE, detail="had left the job", retry_at=draft.now)
    return member if sighting.is_live else replace(member, stage=MemberStage.DEAD, ended=wall)


def _missing_member(draft: JobUpdate, rank: int) -> Member:
    wall = draft.scene.at.wall
    member = Member("", f"rank {rank}", "", rank, "", wall, 0, MemberStage.DEAD, wall)
    return replace(member, detail="was not found on any machine")
